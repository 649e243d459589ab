import csv
import json
import os
import time
from pathlib import Path

import pytest

from stoker.advisor.cli.main import main
from stoker.advisor.fleet import reading
from support.jobs import read_report

STORED = Path(__file__).parents[1] / "fixtures" / "format1"


def record(folder, name="a", *, number=1, days_ago=0, cuda=False, slower=1):
    """Copies a recording of two ranks as another launch."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (STORED / "recordings").glob("*.json"):
        fields = json.loads(path.read_text())
        fields |= {"written_unix_s": time.time() - days_ago * 86400, "uses_cuda": cuda}
        fields["origin"] = {
            "command": f"python {name}.py",
            "name": name,
            "scheduler_id": str(number),
            "started_unix_s": number,
        }
        for ledger in fields.get("ledgers", []):
            ledger["seconds"] = {phase: slower * s for phase, s in ledger["seconds"].items()}
            if cuda:
                ledger["device_seconds"] = {"wait": 900.0, "rest": 2700.0}
                ledger["device_steps"] = ledger["steps"]
                ledger["detailed_seconds"] = {"backward": 2700.0}
                ledger["detailed_steps"] = ledger["steps"]
        (folder / f"{number}{path.name}").write_text(json.dumps(fields))


@pytest.fixture
def fleet(capsys):
    def fleet(*words):
        assert main(["fleet", "--json", "-", *map(str, words)]) == 0
        return read_report(capsys.readouterr().out)

    return fleet


def test_repeats_are_grouped_and_the_loss_is_totalled(tmp_path, fleet):
    record(tmp_path / "ann" / "1", "long", number=1, slower=100)
    # The same host and PIDs, in one folder.
    record(tmp_path / "bob", "short", number=2)
    record(tmp_path / "bob", "short", number=3, days_ago=9)
    found = fleet(tmp_path, tmp_path / "bob", "--gpu-price", 2).fleet
    assert [(job.name, job.runs, job.ranks, job.gpus) for job in found.jobs] == [
        ("long", 1, 2, 0),
        ("short", 2, 2, 0),
    ]
    long, short = found.jobs
    assert long.hours == pytest.approx(50 * short.hours)
    assert long.gpu_hours_lost == pytest.approx(2 * long.hours * long.input_wait_share)
    assert found.money_lost == pytest.approx(2 * (long.gpu_hours_lost + short.gpu_hours_lost))
    for totals in (found.by_cause, found.by_line):
        assert sum(each.gpu_hours_lost for each in totals) == pytest.approx(found.gpu_hours_lost)
    assert [job.runs for job in fleet(tmp_path, "--since", "7d").fleet.jobs] == [1, 1]


def test_jobs_without_gpus_stay_out_of_the_totals_of_those_with(tmp_path, fleet):
    record(tmp_path / "cpu", "cpu", number=1)
    record(tmp_path / "gpu", "gpu", number=2, cuda=True)
    found = fleet(tmp_path, "--gpu-price", 3).fleet
    assert (found.gpu_hours, found.gpu_hours_lost) == pytest.approx((2, 0.5), rel=0.01)
    assert [job.money_lost for job in found.jobs] == [pytest.approx(1.5, rel=0.01), None]


def test_a_launch_that_was_analyzed_twice_is_one_run(tmp_path, fleet, capsys):
    record(tmp_path)
    for _ in range(2):
        main(["analyze", str(tmp_path)])
    capsys.readouterr()
    assert [job.runs for job in fleet().fleet.jobs] == [1]


def test_damage_is_named_and_only_changed_folders_are_read_again(tmp_path, fleet, monkeypatch):
    record(tmp_path / "good")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "node-12-abcdef.json").write_text('{"format":1,"role":"trainer","ho')
    (tmp_path / "bad" / "config.json").write_text("{}")
    os.mkfifo(tmp_path / "bad" / "pipe.json")
    first = fleet(tmp_path)
    [skipped] = [gap for gap in first.gaps if gap.startswith("Skipped")]
    assert "node-12-abcdef.json" in skipped
    read, original = [], reading._read_folder
    monkeypatch.setattr(reading, "_read_folder", lambda *a: read.append(a[0]) or original(*a))
    assert fleet(tmp_path) == first
    record(tmp_path / "good", "other", number=2)
    assert len(fleet(tmp_path).fleet.jobs) == 2
    assert read == [str(tmp_path / "good")]


def test_names_stay_text_in_a_spreadsheet_and_a_page(tmp_path, fleet):
    record(tmp_path / "jobs", " =1+1;@A1<script>\x1b")
    for _ in range(2):  # its own files may be replaced
        fleet(tmp_path / "jobs", "--csv", tmp_path / "f.csv", "--html", tmp_path / "f.html")
    [row] = csv.DictReader((tmp_path / "f.csv").read_text().splitlines())
    assert row["name"] == "'=1+1;'@A1<script>\\x1b"
    page = (tmp_path / "f.html").read_text()
    assert "<script>" not in page
    assert page.count('class="chart bars"') == 3


def test_bad_arguments_are_misuse(tmp_path):
    assert main(["fleet", "--since", "soon"]) == main(["fleet", str(tmp_path / "none")]) == 2


@pytest.mark.parametrize(("share", "status"), [(0.02, 0), (0.1, 0), (0.9, 1), (None, 1)])
def test_the_gate_fails_on_a_long_or_unknown_wait_at_an_equal_step(tmp_path, share, status):
    for name, wait in (("before", 0.02), ("after", share)):
        steps = {"count": 50, "mean_ms": 100, "input_wait_share": wait}
        report = {"format": 1, "command": "run", "id": None, "verdict": "compute", "steps": steps}
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
    files = [str(tmp_path / f"{name}.json") for name in ("before", "after")]
    assert main(["compare", *files, "--max-slowdown", "5", "--max-input-wait", "10"]) == status
    assert main(["analyze", files[1], "--max-input-wait", "10"]) == status
