"""The causes, and how findings are ranked and their remedies merged into a plan."""

import re
from pathlib import Path

import msgspec
import pytest

import stoker.knowledge
from stoker.advisor.judging.causes import CAUSES, Cause
from stoker.advisor.judging.fixes import FixKind, Need, alternatives
from stoker.advisor.judging.judge import Diagnosis, judge
from stoker.advisor.report.schema import Finding, Location, PlanItem, Report

DOCS = Path(__file__).parents[3] / "docs"
LINE = Location(file="train.py", line=7, function="main")


def found(cause, *remedies, cost_share=None, **flags):
    return Diagnosis(Finding(cause=cause, summary="", cost_share=cost_share), remedies, **flags)


def fix(action, kind=None, speedup=None):
    return PlanItem(action=action, kind=kind, speedup=speedup)


def actions(diagnoses, **others):
    return [item.action for item in judge(diagnoses, **others)[1]]


def test_every_cause_has_two_titles_and_a_guide_that_exists():
    guides = Path(stoker.knowledge.__file__).parent / "guides"

    assert set(CAUSES) == set(Cause)
    for about in CAUSES.values():
        assert about.english != about.portuguese
        assert (guides / f"{about.guide}.md").is_file()


def test_the_docs_list_every_cause_once():
    section = (DOCS / "diagnosis.md").read_text().split("## Causes")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|$", section, re.MULTILINE)

    assert sorted(name for row in rows for name in re.findall(r"`(\w+)`", row[0])) == sorted(Cause)
    for name, meaning, last in rows:
        if page := re.fullmatch(r"\[.*\]\((.*)\)", last):
            assert meaning == CAUSES[name.strip("`")].english
            assert (DOCS / page[1]).is_file()


def test_json_has_plain_strings_and_unknown_ones_load():
    findings, plan = judge([found(Cause.CONTENTION, fix("add", FixKind.MORE_WORKERS))])
    stored = msgspec.json.encode(Report(command="run", findings=findings, plan=plan))

    newer = stored.replace(b'"contention"', b'"new"').replace(b'"more_workers"', b'"newer"')
    report = msgspec.json.decode(newer, type=Report)

    assert (report.findings[0].cause, report.plan[0].kind) == ("new", "newer")


def test_what_breaks_the_job_leads_and_then_the_costliest():
    diagnoses = [
        found(Cause.DEBUG_MODE, fix("uncosted")),
        found(Cause.LOGGING, fix("predicted", speedup=1.2), cost_share=0.2),
        found(Cause.SLOW_TRANSFORM, fix("costliest"), cost_share=0.6),
        found(Cause.TOO_FEW_PARTITIONS, fix("limit"), sets_pace=True),
        found(Cause.DEADLOCK, fix("urgent"), breaks_job=True),
    ]

    findings, _ = judge(diagnoses)
    plan = actions(diagnoses, leading=[fix("raced")], closing=[fix("last")], max_remedies=5)

    assert [each.cause for each in findings] == [each.finding.cause for each in diagnoses][::-1]
    assert [each.cause for each in findings if each.urgent] == [Cause.DEADLOCK]
    assert plan == ["urgent", "raced", "predicted", "limit", "costliest", "last"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (FixKind.MORE_WORKERS, FixKind.FEWER_WORKERS),
        (FixKind.FEWER_WORKERS, FixKind.MORE_WORKERS),
        (FixKind.LESS_PREFETCH, FixKind.MORE_PREFETCH),
        (FixKind.PACK_INTO_SHARDS, FixKind.PACK_INTO_SHARDS),
    ],
)
def test_a_plan_neither_contradicts_nor_repeats_itself(earlier, later):
    diagnoses = [
        found(Cause.SLOW_TRANSFORM, fix("later", later, speedup=2), fix("shared"), cost_share=0.5),
        found(Cause.SHARED_MEMORY, fix("earlier", earlier), fix("shared"), breaks_job=True),
    ]

    assert actions(diagnoses) == ["earlier", "shared"]


@pytest.mark.parametrize(
    ("cause", "expected"),
    [(Cause.DUPLICATED_SAMPLES, ["change"]), (Cause.CHECKPOINT, ["change", "leave"])],
)
def test_a_plan_that_changes_the_pipeline_does_not_say_to_leave_it(cause, expected):
    leave = fix("leave", FixKind.KEEP_THE_PIPELINE)

    assert actions([found(cause, fix("change"))], closing=[leave]) == expected


def test_a_suspect_lends_its_line_to_a_measured_finding_or_comes_last():
    def suspect(cause, remedy):
        return Diagnosis(Finding(cause=cause, summary="", location=LINE, suspected=True), [remedy])

    findings, plan = judge(
        [
            suspect(Cause.SYNC_POINT, fix("read back less")),
            suspect(Cause.TOO_FEW_WORKERS, fix("add at line 7", FixKind.MORE_WORKERS)),
            found(Cause.TOO_FEW_WORKERS, fix("add", FixKind.MORE_WORKERS)),
        ]
    )

    assert [(each.cause, each.location, each.suspected) for each in findings] == [
        ("too_few_workers", LINE, False),
        ("sync_point", LINE, True),
    ]
    assert [item.action for item in plan] == ["add at line 7", "read back less"]


def test_an_alternative_needs_what_its_kind_needs():
    ways = {
        None: "a",
        Need.HARDWARE: "b",
        FixKind.PACK_INTO_SHARDS: "c",
        FixKind.LESS_PREFETCH: "d",
    }

    assert [(item.kind, item.needs) for item in alternatives(ways)] == [
        (None, []),
        (None, ["hardware"]),
        ("pack_into_shards", ["format"]),
        ("less_prefetch", []),
    ]
