"""Launching, minding and recording a job, with no need of torch."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest

from stoker.tools.errors import UsageError
from stoker.tools.evidence.processes import CpuLimits, Ledger, TrainerRecord, WorkerRecord
from stoker.tools.evidence.stacks import Frame
from stoker.tools.job import tree
from stoker.tools.job.command import Command, export_probe
from stoker.tools.job.recording import gather
from stoker.tools.job.sampled import ObservedProcess, as_recording
from stoker.tools.job.watch import Limits, Observer, watch
from stoker.tools.probe import output, process
from stoker.tools.probe.facts import rank_from_launcher
from stoker.tools.probe.stacks import is_users
from support import jobs

KILLED_STOKER = """
import os
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.capabilities.catalog.jobs import RUN

def die_once_the_job_runs(_):
    if os.path.exists("pid"):
        os.kill(os.getpid(), 9)

command = "sh -c 'echo $$ > new; mv new pid; {work} exec env -i sleep 100'"
context = Context(die_once_the_job_runs, shares_terminal={wraps})
invoke(Call(RUN, RUN.parse(dict(command=command, seconds={seconds}))), context)
"""


def job_of_a_killed_stoker(folder, work="", **values):
    script = KILLED_STOKER.format(work=work, **values)
    assert subprocess.run([sys.executable, "-c", script], cwd=folder).returncode == -9
    return int((folder / "pid").read_text())


def test_a_job_that_is_only_measured_ends_with_a_killed_stoker(tmp_path):
    pid = job_of_a_killed_stoker(tmp_path, wraps=False, seconds=100)

    recordings = Path(os.environ["XDG_STATE_HOME"], "stoker", "recordings")
    jobs.wait_until(lambda: not any(recordings.iterdir()))
    assert not tree.exists(pid)


def test_the_watchdog_of_a_killed_stoker_waits_for_a_file_being_written(tmp_path):
    work = "for n in $(seq 60); do head -c 100000 /dev/zero; sleep 0.1; done > last.pt;"
    pid = job_of_a_killed_stoker(tmp_path, work, wraps=False, seconds=100)

    assert any(watches(each, pid) for each in psutil.process_iter(["cmdline"]))
    jobs.wait_until(lambda: not tree.exists(pid))
    assert (tmp_path / "last.pt").stat().st_size == 6_000_000


def test_a_real_job_outlives_a_killed_stoker(tmp_path):
    pid = job_of_a_killed_stoker(tmp_path, wraps=True, seconds=None)

    watchdogs = [each for each in psutil.process_iter(["cmdline"]) if watches(each, pid)]
    survived = tree.exists(pid)
    os.kill(pid, 9)
    assert (survived, watchdogs) == (True, [])


def watches(other, pid):
    return f"watchdog job {pid} " in " ".join(other.info["cmdline"] or ())


def test_a_failure_of_the_watch_does_not_end_a_wrapped_job(tmp_path):
    def fail(*_):
        (tmp_path / "failed").touch()
        raise OSError("no space left")

    command = Command(["sh", "-c", "until [ -e failed ]; do sleep 0.05; done; exit 7"], tmp_path)
    observer = Observer(fail, bool, bool, threading.Event())

    seen = watch(command, Limits(None, None, 120), observer, tmp_path, shares_terminal=True)

    assert (seen.launch.ended_by, seen.launch.exit_status) == ("exit", 7)
    assert "no space left" in seen.gaps[0]


@pytest.mark.parametrize(
    "rest", ["&& ls", "| tee log", ">log", "2>/dev/null", "&>log", "< in", "&"]
)
def test_what_only_a_shell_could_do_is_refused(rest):
    with pytest.raises(UsageError, match="bash -c"):
        Command.parse(f"python train.py {rest}", ".")


def test_a_tilde_is_expanded_and_quoted_words_are_kept():
    words = Command.parse("python ~/train.py '~/kept' '>5' '&&'", ".").words

    assert words == ["python", os.path.expanduser("~/train.py"), "~/kept", ">5", "&&"]


def test_an_exported_probe_keeps_a_relative_folder_when_the_job_changes_its_own(tmp_path):
    export_probe(tmp_path / "probe")
    command = [tmp_path / "probe" / "watch", "sh", "-c", f"cd / && {sys.executable} -c pass"]

    subprocess.run(command, cwd=tmp_path, env={**os.environ, "STOKER_PROBE_FOLDER": "here"})

    assert (tmp_path / "here" / "saw-python").exists()


def test_two_threads_may_write_the_record_at_once(tmp_path, monkeypatch):
    both_have_written, replace, failures = threading.Barrier(2), os.replace, []

    def replace_together(*paths):
        both_have_written.wait(30)
        try:
            replace(*paths)
        except OSError as error:
            failures.append(error)

    monkeypatch.setattr(output.os, "replace", replace_together)
    files = output.Output(str(tmp_path), "trainer", dict, lambda: None)
    sampler = threading.Thread(target=files.write_record)
    sampler.start()
    files.write_record()
    sampler.join()

    assert failures == []
    assert json.loads((tmp_path / "trainer.json").read_text()) == {"format": output.FORMAT}


def test_kafka_is_seen_however_late_a_worker_imports_it(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "confluent_kafka", raising=False)
    probed = process.Worker(str(tmp_path), "worker", forked=True)
    assert not probed.record()["imports_kafka"]
    monkeypatch.setitem(sys.modules, "confluent_kafka", sys)
    worker = WorkerRecord(host="a", pid=3, imports_kafka=probed.record()["imports_kafka"])
    ledgers = [Ledger(loader=None, worker_pids=[3])]
    trainers = [
        TrainerRecord(host=host, pid=2, cpu_limits=CpuLimits(), ledgers=ledgers) for host in "ab"
    ]

    assert [each.imports_kafka for each in gather([*trainers, worker]).trainers] == [True, False]


def test_from_outside_a_thread_of_autograds_is_not_taken_for_the_trainer():
    loop = Frame("/job/train.py", 9, "<module>", True)
    draw = Frame("/lib/torch/utils/data/dataloader.py", 1, "__next__")
    backward = Frame("/lib/torch/autograd/__init__.py", 1, "backward")
    recompute = Frame("/lib/torch/autograd/function.py", 1, "apply")
    threads = {
        (1, "main"): Counter({(loop, draw): 75, (loop, backward): 25}),
        (1, "autograd"): Counter({(recompute, backward): 25}),
    }
    seen = ObservedProcess("a", [], None, 1, True, CpuLimits(), (0.0,) * 4, (4.0, 1.0, 1.0, 0.0))

    [trainer] = as_recording(threads, {}, {1: seen}, (0, 4)).trainers

    assert trainer.ledgers[0].seconds == pytest.approx({"wait": 3, "backward": 1})


def test_the_compilers_files_are_not_the_users(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/scratch/kernels")
    paths = ["/tmp/torchinductor_me/ab/c.py", "/scratch/kernels/ab/c.py", "/scratch/kernels.py"]

    assert [is_users(path) for path in paths] == [False, False, True]


def test_the_shell_of_srun_pty_is_no_rank():
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_NTASKS": "8"}

    assert rank_from_launcher(step) == (0, 8)
    assert rank_from_launcher(step | {"SLURM_PTY_PORT": "4000"}) == (None, 1)
