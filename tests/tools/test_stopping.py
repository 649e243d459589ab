"""No file is cut short by a limit, and without one nothing is ended."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile

import numpy
import pytest

from stoker.tools.job import tree
from stoker.tools.probe import writes
from support import jobs

SAVERS = """
    import multiprocessing, pickle, shutil, subprocess, threading, numpy
    class Source:
        left = 40
        def read(self, _):
            time.sleep(0.1)
            self.left -= 1
            return bytes(100_000) * (self.left >= 0)
    class Heavy:
        def __reduce__(self):
            time.sleep(4)
            return int, (42,)
    def copy(name):
        with open(name, "wb") as target:
            shutil.copyfileobj(Source(), target)
    def dump():
        with open("pickled", "wb") as target:
            pickle.dump([bytes(100_000), Heavy()], target)
    def shards():
        for number in range(5):
            with open(f"shard{number}", "wb") as target:
                time.sleep(0.7)
                numpy.save(target, numpy.arange(9))
            time.sleep(0.2)
    def log(name, mode):
        with open(name, mode) as file:
            while True:
                print("still here", file=file, flush=True)
                time.sleep(0.05)
    def background(function, *words):
        threading.Thread(target=function, args=words).start()
    def train(at_step_ten):
        for number, batch in enumerate(DataLoader(Slow(), batch_size=4)):
            step(batch)
            if number == 10:
                at_step_ten()
"""


def cut_short(report):
    return "".join(gap for gap in report.gaps if "cut short" in gap)


def test_a_limit_waits_for_every_writer_but_not_for_a_log(tmp_path):
    body = """
    rows = open("rows.csv", "w")
    def begin():
        rows.write("step,loss\\n")
        background(copy, "by a thread")
        background(dump)
        background(shards)
        background(log, "train.log", "w")
        multiprocessing.get_context("fork").Process(target=copy, args=["by a child"]).start()
        slowly = "for n in $(seq 40); do head -c 100000 /dev/zero; sleep 0.1; done > piped"
        subprocess.Popen(slowly, shell=True, start_new_session=True)
    train(begin)
    """

    result = jobs.run_job(tmp_path, SAVERS + body, options=["--steps", "20"])

    for name in ("by a thread", "by a child", "piped"):
        assert (tmp_path / name).stat().st_size == 4_000_000
    assert pickle.loads((tmp_path / "pickled").read_bytes())[1] == 42
    assert numpy.load(tmp_path / "shard4").sum() == 36
    assert (tmp_path / "rows.csv").read_text() == "step,loss\n"
    assert cut_short(result.report).endswith(f"cut short: {tmp_path}/train.log.")
    assert "Stopping once the job has written" in result.stderr


def test_a_limit_waits_for_text_that_is_still_in_a_buffer(tmp_path):
    body = """
    def write():
        with open("scores.csv", "w") as file:
            for _ in range(25):
                file.write("1,2\\n")
                time.sleep(0.2)
    train(lambda: background(write))
    """

    jobs.run_job(tmp_path, SAVERS + body, options=["--steps", "20"])

    assert (tmp_path / "scores.csv").stat().st_size == 100


def test_a_save_to_dev_shm_is_waited_for_and_shared_memory_is_not():
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm") as memory,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        open(f"{folder}/last.pt", "wb") as save,
    ):
        found = writes.WriteTracker("/nowhere").unfinished_files([os.getpid()])

    assert (found[save.name], memory.name in found) == (True, False)


@pytest.mark.long
def test_a_long_save_keeps_the_job_paused_and_a_log_of_any_name_is_given_up(tmp_path):
    body = """
    Source.left = 250
    threading.Timer(22, lambda: print(model.weight.grad[0, 0].item() < 4 * 40 * 4 * 40)).start()
    train(lambda: (background(copy, "last.pt"), background(log, "metrics.jsonl", "w")))
    """

    result = jobs.run_job(
        tmp_path, SAVERS + body, options=["--steps", "20"], env={"PYTHONUNBUFFERED": "1"}
    )

    assert (tmp_path / "last.pt").stat().st_size == 25_000_000
    assert result.stdout == "True\n"
    assert cut_short(result.report).endswith(f"cut short: {tmp_path}/metrics.jsonl.")


@pytest.mark.parametrize(
    ("name", "mode", "content", "seconds", "is_awaited"),
    [
        ("last.pt", "wb", bytes(9), 50, True),
        ("last.pt", "wb", bytes(2_000_000), 1000, True),
        ("predictions.csv", "wb", b"1,2\n" * 500_000, 1000, True),
        ("log-mel.pt", "wb", bytes(9), 50, True),
        ("telemetry.bin", "wb", bytes(9), 61, False),
        ("metrics.csv", "wb", b"1,2\n", 16, False),
        ("chatter.txt", "ab", b"1,2\n" * 500_000, 16, False),
        ("events.out.tfevents.1", "wb", bytes(9), 0, False),
    ],
    ids=lambda value: str(value)[:22],
)
def test_how_long_a_growing_file_is_waited_for(
    name, mode, content, seconds, is_awaited, tmp_path, monkeypatch
):
    watched, began_s = writes.WriteTracker("/nowhere"), writes.time.monotonic()
    with open(tmp_path / name, mode, buffering=0) as file:
        watched.unfinished_files([os.getpid()])
        file.write(content)
        monkeypatch.setattr(writes.time, "monotonic", lambda: began_s + seconds + 0.5)

        assert watched.unfinished_files([os.getpid()])[str(tmp_path / name)] == is_awaited


@pytest.mark.long
def test_another_nodes_probe_says_what_it_is_writing(tmp_path):
    if subprocess.call(["unshare", "-Uru", "true"]):
        pytest.skip("another host's name needs user namespaces")
    script = jobs.write_job(
        tmp_path, SAVERS + "    Source.left = 80; train(lambda: copy('last.pt'))"
    )
    # As srun's tasks on another node are, it is out of Stoker's sight.
    (tmp_path / "node.py").write_text(
        "import os, socket, subprocess, sys\n"
        "socket.sethostname('other-node')\n"
        "lines = open('variables').read().split('\\0')[:-1]\n"
        "variables = dict(line.split('=', 1) for line in lines)\n"
        "variables['STOKER_PROBE_FOLDER'] += '/.'\n"
        f"subprocess.run([sys.executable, {str(script)!r}], env=variables)\n"
    )
    srun = "env -0 > new; mv new variables; sleep 200"
    process = jobs.start(tmp_path, "sh", "-c", srun, options=["--steps", "5"])
    jobs.wait_until((tmp_path / "variables").exists)
    words = ["unshare", "-Uru", sys.executable, "node.py"]
    with subprocess.Popen(words, cwd=tmp_path, start_new_session=True) as node:
        jobs.finish(process, tmp_path)
        os.killpg(node.pid, signal.SIGKILL)

    assert (tmp_path / "last.pt").stat().st_size == 8_000_000


def test_without_a_limit_a_detached_copy_outlives_a_crash(tmp_path):
    body = """
    def crash():
        words = [sys.executable, "-c", "import time; time.sleep(60)"]
        print(subprocess.Popen(words, start_new_session=True, stdout=-3, stderr=-3).pid)
        raise RuntimeError("CUDA out of memory")
    train(crash)
    """

    result = jobs.run_job(tmp_path, SAVERS + body)

    pid = int(result.stdout)
    assert tree.exists(pid)
    os.kill(pid, signal.SIGKILL)
    assert result.returncode == 1
    assert any(f"(PID {pid})" in gap for gap in result.report.gaps)


@pytest.mark.parametrize(
    ("options", "pause_s"),
    [pytest.param([], 35, marks=pytest.mark.long), (["--seconds", "200"], 0)],
    ids=["no limit", "a limit"],
)
def test_a_save_after_sigterm_is_not_cut_short(options, pause_s, tmp_path):
    body = f"""
    import signal
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep({pause_s}), copy("last.pt"), sys.exit()))
    train(lambda: print("ready", flush=True))
    """
    command = f"{sys.executable} {jobs.write_job(tmp_path, SAVERS + body)}; true"
    process = jobs.start(tmp_path, "sh", "-c", command, options=options)
    jobs.read_until(process.stdout, "ready")

    os.killpg(process.pid, signal.SIGTERM)
    jobs.finish(process, tmp_path)

    assert (tmp_path / "last.pt").stat().st_size == 4_000_000


@pytest.mark.parametrize(
    ("size", "before", "in_the_job"),
    [("64k", "cat /dev/zero > small/fill;", ""), ("8m", "", "cat /dev/zero > small/fill;")],
    ids=["from the start", "as the job starts"],
)
def test_a_full_state_disk_is_named_and_the_limit_holds(size, before, in_the_job, tmp_path):
    if subprocess.call(["unshare", "-Urm", "true"]):
        pytest.skip("a small disk needs user namespaces")
    script = jobs.write_job(tmp_path, SAVERS + "    train(lambda: None)")
    mount = f'mkdir small; mount -t tmpfs -o size={size} x small; {before} exec "$@"'
    job = ["sh", "-c", f"{in_the_job} {sys.executable} {script}"]
    words = [*jobs.STOKER, "run", "--steps", "30", "--json", "r.json", "--", *job]

    subprocess.run(
        ["unshare", "-Urm", "sh", "-c", mount, "-", *words],
        cwd=tmp_path,
        env=os.environ | {"XDG_STATE_HOME": str(tmp_path / "small")},
        timeout=100,
    )

    report = jobs.read_report((tmp_path / "r.json").read_text())
    assert (report.job.ended_by, report.steps.count) == ("limit", 30)
    assert any(f"{tmp_path}/small" in gap and "No space left" in gap for gap in report.gaps)
