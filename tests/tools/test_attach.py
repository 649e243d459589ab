import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from stoker.tools.job.attach import explain_failure
from support import jobs

pytestmark = pytest.mark.alone

JOB = """
    class Mixed(Slow):
        def __getitem__(self, index):
            sum(range(30_000))
            return super().__getitem__(index)
    for number, batch in enumerate(DataLoader(Mixed(seconds={seconds}), 4, num_workers={workers})):
        for _ in range({repeats}):
            step(batch)
        if number == 3:
            print("training", flush=True)
"""


@contextlib.contextmanager
def running(*command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        yield process
    finally:
        os.killpg(process.pid, 9)
        process.communicate()


def attach(tmp_path, **values):
    script = jobs.write_job(tmp_path, JOB.format(**values))
    with running("sh", "-c", f"{sys.executable} {script}; true") as process:
        jobs.read_until(process.stdout, "training")
        result = jobs.stoker("attach", process.pid, "--seconds", 3, "--json", "-")
        assert psutil.Process(process.pid).children()[0].status() != psutil.STATUS_STOPPED
    if "refused ptrace" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    return script, jobs.read_report(result.stdout)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_running_job_gets_a_verdict_and_a_line(workers, tmp_path):
    script, report = attach(tmp_path, seconds=0.01, workers=workers, repeats=1)

    assert (report.verdict, report.steps.count) == ("input", None)
    assert report.steps.input_wait_share > 0.55
    assert report.loaders[0].settings["num_workers"] == workers
    assert jobs.finding(report, "storage_latency").location.line == jobs.line_of(script, "# slow")


def test_a_healthy_job_raises_no_alarm(tmp_path):
    _, report = attach(tmp_path, seconds=0, workers=2, repeats=12)

    assert (report.verdict, report.findings) == ("compute", [])


def test_a_stuck_job_is_a_hang_and_gets_no_advice_on_speed(tmp_path):
    script = jobs.write_job(
        tmp_path,
        """
        import threading
        class Stuck(Slow):
            def __getitem__(self, index):
                print("stuck", flush=True) or threading.Event().wait()  # waits
        next(iter(DataLoader(Stuck(), num_workers=1)))
        """,
    )
    with running(sys.executable, script) as process:
        jobs.read_until(process.stdout, "stuck")
        result = jobs.stoker("attach", process.pid, "--seconds", 6, "--json", "-")
    if "refused ptrace" in result.stderr:
        pytest.skip(result.stderr)

    report = jobs.read_report(result.stdout)
    assert (report.verdict, jobs.causes(report)) == ("hang", ["deadlock"])
    assert report.findings[0].location.line == jobs.line_of(script, "# waits")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sh", "-c", "echo started; sleep 60"], "No Python process"),
        ([sys.executable, "-uc", "import time; print('started'); time.sleep(60)"], "No PyTorch"),
    ],
)
def test_a_process_that_is_not_training(command, message):
    with running(*command) as process:
        jobs.read_until(process.stdout, "started")
        result = jobs.stoker("attach", process.pid, "--seconds", 1)

    assert result.returncode == 1
    assert message in result.stderr or "refused ptrace" in result.stderr


def test_a_ptrace_refusal_is_explained():
    message = explain_failure(7, "Permission Denied: Try running again with elevated permissions")

    assert "ptrace_scope" in message
    assert "SYS_PTRACE" in message
