"""Jobs that share a probe folder are judged apart."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.tools.job.command import export_probe
from support import jobs
from support.files import analyze

TWO_RANKS = Path(__file__).parents[2] / "fixtures" / "format1" / "recordings"
LOOP = """
    model.seconds = {}
    for batch in DataLoader(Slow({}, {}), batch_size=4):
        step(batch)
"""


def test_a_starved_job_is_not_hidden_by_a_longer_one_that_is_fine(tmp_path):
    export_probe(tmp_path / "probe")
    scripts = [
        jobs.write_job(tmp_path, LOOP.format(0.05, 200, 0), "fine.py"),
        jobs.write_job(tmp_path, LOOP.format(0.002, 80, 0.01), "starved.py"),
    ]
    running = [subprocess.Popen([tmp_path / "probe/watch", sys.executable, s]) for s in scripts]
    assert [each.wait() for each in running] == [0, 0]

    report = analyze(tmp_path / "probe")

    assert report.verdict == "input"
    assert report.steps.input_wait_share > 0.7
    assert "starved.py" in report.summary
    assert "fine.py" in report.gaps[0]
    assert "The data pipeline is fine" in report.gaps[0]


@pytest.mark.parametrize(
    "other",
    [{"job_key": "b", "pid_space": "2"}, {"host": "another"}],
    ids=["in a container with the same PIDs", "recorded without a key"],
)
def test_the_ranks_of_two_jobs_are_not_mixed(other, tmp_path):
    for path in TWO_RANKS.glob("*.json"):
        record = json.loads(path.read_text())
        (tmp_path / path.name).write_text(json.dumps(record))
        record["written_unix_s"] += 1000
        for ledger in record.get("ledgers", ()):
            ledger["seconds"] = {"forward": 100}
        (tmp_path / f"other-{path.name}").write_text(json.dumps(record | other))

    report, alone = analyze(tmp_path), analyze(TWO_RANKS)

    assert (report.ranks, report.findings) == (alone.ranks, alone.findings)
    assert "one of 2 recorded jobs. Input holds back 1 of them." in report.summary
