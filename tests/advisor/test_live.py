import asyncio
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from stoker.advisor.capabilities.handlers.live import LiveJob
from stoker.advisor.cli.main import main
from stoker.advisor.tui.live import LiveApp
from stoker.tools.evidence.job import GpuEvidence, GpuRecord, GpuSample, Pace
from stoker.tools.job.pace import PaceRecorder, PaceSeries, Totals
from stoker.tools.job.trackers import Tracker
from support.jobs import finish, line_of, read_report, start, wait_until, write_job

RECORDINGS = Path(__file__).parents[1] / "fixtures" / "format1" / "recordings"
POINTS = [Pace(unix_s=1e9 + n, step=10 * n, step_ms=40, input_wait_share=n / 4) for n in (1, 2)]


@pytest.fixture(autouse=True)
def no_tracking_server(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def track(name, folder):
    problems = []
    with closing(Tracker(name, str(folder), problems.append)) as tracker:
        for point in POINTS:
            tracker.add(point)
    return problems


def test_a_point_is_of_the_latest_steps_of_the_rank_that_waited_most():
    series = PaceSeries()
    series.add({0: Totals(100, 10, 0.02), 1: Totals(100, 10, 0.02)})
    point = series.add({0: Totals(110, 12, 0.2 / 12), 1: Totals(110, 12, 1.2 / 12)})
    assert (point.step, point.step_ms, point.input_wait_share) == pytest.approx((110, 200, 0.5))
    assert series.add({0: Totals(110, 12, 0.1)}) is None
    assert series.add({0: Totals(120, 13, None)}).input_wait_share is None


@pytest.mark.parametrize("columns", [80, 160])
async def test_the_screen_shows_ranks_gpus_and_the_line_from_files_alone(tmp_path, columns):
    folder = shutil.copytree(RECORDINGS, tmp_path / "recordings")
    samples = [GpuSample(unix_s=n, utilization_share=0.37) for n in range(9)]
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"gpu_uuid": "ab"}))
    gpu = GpuRecord(index=0, uuid="GPU-ab", name="H100", samples=samples)
    PaceRecorder(folder, print).record_if_due(GpuEvidence(devices=[gpu]))
    app = LiveApp(LiveJob(str(tmp_path)))
    async with app.run_test(size=(columns, 30)) as pilot:
        while "H100" not in (screen := app.export_screenshot()):
            await asyncio.sleep(0.05)
        assert all(word in screen for word in ("ranks.py:", "Ranks", "37%", "Wait", "ended"))
        await pilot.press("q")


def test_with_no_run_in_progress_live_says_what_to_do(capsys):
    assert main(["live"]) == 1
    assert "stoker live PATH" in capsys.readouterr().err


@pytest.mark.long
def test_a_real_job_is_seen_live_tracked_gated_sized_and_ranked(tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    body = """
        class Busy(Slow):
            def __getitem__(self, index):
                began_s = time.thread_time()
                while time.thread_time() - began_s < 0.01: pass  # costly
                return torch.zeros(4)
        for batch in DataLoader(Busy(), batch_size=4):
            step(batch)
            if os.path.exists("stop"):
                break
    """
    script = write_job(tmp_path, body)
    monkeypatch.setenv("SLURM_JOB_NAME", "resnet")
    options = ["--track", "tensorboard", "--track-dir", "board", "--max-input-wait", "20"]
    job = start(tmp_path, sys.executable, script, "--token", "s3cr3tvalue", options=options)

    def is_seen():
        if main(["live", "--json", "-"]):
            return False
        seen = read_report(capsys.readouterr().out)
        lines = [each.location.line for each in seen.pipeline if each.location]
        return len(seen.pace) > 2 and seen.state == "running" and line_of(script, "costly") in lines

    try:
        wait_until(is_seen)
        wait_until(lambda: any(tmp_path.glob("board/*")))
        assert not any("s3cr3t" in p.read_text() for p in LiveJob(None).folder.glob("*.json"))
    finally:
        (tmp_path / "stop").touch()
        result = finish(job, tmp_path)
    assert (result.returncode, result.report.job.exit_status) == (1, 0)
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert max(each.value for each in events.Scalars("stoker/input_wait_share")) > 0.5
    assert max(each.value for each in events.Scalars("stoker/step_ms")) > 40

    request, steps = result.report.request, result.report.steps
    free_ms = steps.mean_ms * (1 - steps.input_wait_share)
    assert request.loader_cores_per_gpu == pytest.approx(40 / free_ms, rel=0.3)
    assert f"--cpus-per-task={request.cores_per_gpu} --mem=" in result.stderr
    main(["fleet", "--json", "-"])
    assert [each.name for each in read_report(capsys.readouterr().out).fleet.jobs] == ["resnet"]


def test_a_tracker_that_cannot_write_leaves_the_job_and_its_status_alone(tmp_path):
    (tmp_path / "file").touch()
    options = ["--track", "tensorboard", "--track-dir", "file/in", "--max-input-wait", "5"]
    result = finish(start(tmp_path, "sh", "-c", "echo hi; exit 7", options=options), tmp_path)
    assert (result.returncode, result.stdout) == (7, "hi\n")
    assert any("Writing to tensorboard stopped" in gap for gap in result.report.gaps)


@pytest.mark.long
def test_mlflow_gets_a_run_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "the-jobs-own")
    assert track("mlflow", tmp_path) == []
    [series] = tmp_path.glob("*/*/metrics/stoker/input_wait_share")
    assert [line.split()[1:3] for line in series.read_text().splitlines()] == [
        ["0.25", "10"],
        ["0.5", "20"],
    ]


@pytest.mark.long
def test_wandb_gets_a_run_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "jobsown")
    assert track("wandb", tmp_path) == []
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert "jobsown" not in str(log)
    assert log.read_bytes().count(b"stoker/input_wait_share") >= len(POINTS)
