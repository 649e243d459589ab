"""A loader that Stoker does not know needs one file in libraries/, and no rule of its own."""

import sys

import msgspec
import pytest

from stoker.advisor.diagnosis import feed, libraries
from stoker.advisor.diagnosis.judge import judge
from stoker.tools.evidence.job import JobEvidence

LIBRARY = """
from stoker.advisor.diagnosis.feed import Feed, Library, Stage, WorkerPool
from stoker.advisor.report.schema import Location, PlanItem

def line(number):
    return Location(file="/job/train.py", line=number, function="main")

class Conveyor(Library):
    @classmethod
    def feeds(cls, job):
        return True

    def feed(self):
        share = self.rank.group_share("input")
        stages = [
            Stage(kind="{kind}", name="load", share=0.8, location=line(5)),
            Stage(kind="collate", name="stack", share=0.2, location=line(9)),
        ]
        pool = WorkerPool(
            wait_share=share,
            size=2,
            stages=stages,
            blocked_share={blocked_share},
            more_workers=[PlanItem(action="Set belts=8.", settings={{"belts": 8}})],
        )
        return Feed(self, share, location=line(20), pools=[pool])
"""


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Returns a function that adds the library, and judges a job with 1 s of compute."""

    def run(wait_s, kind, blocked_share):
        source = LIBRARY.format(kind=kind, blocked_share=blocked_share)
        (tmp_path / "conveyor.py").write_text(source)
        monkeypatch.setattr(libraries, "__path__", [*libraries.__path__, str(tmp_path)])
        feed.libraries.cache_clear()
        ledger = dict.fromkeys(("batches", "backwards", "steps"), 100)
        ledger |= {"loader": None, "seconds": {"wait": wait_s, "backward": 1}}
        trainer = {"role": "trainer", "host": "a", "pid": 1, "ledgers": [ledger]}
        trainer |= {"cpu_limits": {"machine_cores": 8}}
        return judge(msgspec.convert({"recording": {"trainers": [trainer]}}, JobEvidence), "run")

    yield run
    feed.libraries.cache_clear()
    sys.modules.pop(f"{libraries.__name__}.conveyor", None)


def found(report):
    return [(each.cause, each.location.line, round(each.cost_share, 2)) for each in report.findings]


def test_busy_workers_are_too_few_and_their_main_stage_is_named(judged):
    report = judged(3, "decode", 0)

    assert found(report) == [("too_few_workers", 20, 0.75), ("slow_transform", 5, 0.6)]
    assert report.plan[0].settings == {"belts": 8}
    assert report.plan[1].action.startswith("Decode less at train.py:5")


def test_blocked_workers_wait_for_storage_and_more_of_them_come_first(judged):
    report = judged(3, "blocked", 0.8)

    assert found(report) == [("storage_latency", 5, 0.6)]
    assert report.plan[0].settings == {"belts": 8}


def test_a_short_wait_is_no_finding(judged):
    report = judged(0.05, "decode", 0)

    assert (report.verdict, report.findings) == ("compute", [])
