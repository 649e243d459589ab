"""A watched job computes, prints and exits as it would have."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from stoker.tools.probe.hooks import safely
from support import jobs

ENDLESS = """
    loader = DataLoader(Slow(), batch_size=4, num_workers=2)
    for number, batch in enumerate(loader):
        step(batch)
        if number == 120:
            print("pids", os.getpid(), flush=True)
"""


def family(process):
    """Every process under Stoker, once the job is under way."""
    jobs.read_until(process.stdout, "pids")
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    assert len(processes) >= 3
    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []


def test_results_random_numbers_warnings_and_tracebacks_are_the_same(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text("MARK = 'chained'\n")
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "mine.py").write_text("NAME = 'own tools folder'\n")
    script = jobs.write_job(
        tmp_path,
        """
        import copy, ctypes, pickle, random, signal, sitecustomize, threading
        from tools.mine import NAME
        random.seed(0), torch.manual_seed(0)
        model = Net(4, 1)
        class Noisy(Slow):
            def __getitem__(self, index):
                if index == 999:
                    raise ValueError("bad sample")
                return torch.randn(4) + random.random()
        optimizer = torch.optim.Adam(model.parameters())
        for workers in (0, 2):
            loader = DataLoader(Noisy(40), 4, shuffle=True, num_workers=workers, pin_memory=True)
            batches = iter(loader)
            print(type(batches), len(batches), sorted(vars(copy.copy(loader))))
            for batch in batches:
                step(batch)
                optimizer.step()
                assert ctypes.CDLL(None).usleep(20_000) == 0, "a system call was interrupted"
        print(model.weight.tolist(), random.random(), torch.rand(1), len(pickle.dumps(optimizer)))
        print(sys.stdin.read(), sys.argv[1:], sys.path, sitecustomize.MARK, NAME)
        print(threading.main_thread().name, signal.getsignal(signal.SIGALRM))
        list(DataLoader(Noisy(), sampler=[999]))
        """,
    )
    command = [sys.executable, script, "--steps", "two words", "&&", "--"]
    env = {"PYTHONPATH": str(site)}
    bare = subprocess.run(
        command, env=os.environ | env, cwd=tmp_path, input="typed", capture_output=True, text=True
    )

    watched = jobs.run(tmp_path, *command, env=env, input="typed")

    assert "ValueError: bad sample" in bare.stderr
    assert "chained own tools folder" in bare.stdout
    assert (watched.returncode, watched.stdout) == (1, bare.stdout)
    assert watched.stderr.startswith(bare.stderr)
    assert watched.report.steps.count >= 10


def test_a_job_in_another_environment_needs_nothing_installed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    # A path in a .pth file brings torch, but not the .pth files beside it that bring Stoker.
    (packages / "torch.pth").write_text(os.path.dirname(torch.__path__[0]))
    script = jobs.write_job(
        tmp_path,
        """
        import importlib.util
        try:
            assert importlib.util.find_spec("stoker.tools") is None
        except ModuleNotFoundError:
            pass
        for batch in DataLoader(Slow(120), batch_size=8):
            step(batch)
        sys.exit(7)
        """,
    )

    result = jobs.run(tmp_path, "sh", "-c", f"{tmp_path}/env/bin/python {script}")

    assert result.returncode == 7
    assert result.report.verdict == "input"
    assert result.report.loaders[0].location.line == jobs.line_of(script, "in DataLoader")
    assert result.report.resources.peak_memory_bytes > 50e6


def test_ctrl_c_on_a_terminal_reaches_the_job_once_and_gives_a_report(tmp_path):
    script = jobs.write_job(
        tmp_path,
        """
        import signal
        received = []
        signal.signal(signal.SIGINT, lambda *_: received.append(1))
        print("typed", input(), sys.stdin.isatty(), sys.stdout.isatty())
        for number, batch in enumerate(DataLoader(Slow(), batch_size=4)):
            step(batch)
            if number == 20:
                print("ready")
            if received:
                break
        time.sleep(0.6)
        print("interrupts", len(received))
        sys.exit(3)
        """,
    )
    terminal, job_end = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *jobs.STOKER, "run", "--", sys.executable, script]
    process = subprocess.Popen(command, stdin=job_end, stdout=job_end, stderr=job_end)
    os.close(job_end)

    with open(terminal, errors="replace") as screen:
        os.write(terminal, b"hello\n")
        assert "hello True True" in jobs.read_until(screen, "typed")
        jobs.read_until(screen, "ready")
        os.write(terminal, b"\x03")
        assert "interrupts 1" in jobs.read_until(screen, "interrupts")
        assert "input" in jobs.read_until(screen, "Verdict")
        assert process.wait(30) == 3


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c to the group", "kill to stoker alone"],
)
def test_a_signal_ends_a_job_with_a_limit_and_leaves_nothing_behind(send, number, tmp_path):
    command = ["sh", "-c", f"{sys.executable} {jobs.write_job(tmp_path, ENDLESS)}; true"]
    process = jobs.start(tmp_path, *command, options=["--seconds", "200"])
    processes = family(process)

    send(process.pid, number)
    result = jobs.finish(process, tmp_path)

    assert result.returncode == 128 + number
    assert result.report.job.ended_by == "interrupt"
    assert result.report.steps.count >= 5
    assert_gone(processes)


def test_a_killed_job_is_still_reported_and_its_workers_are_ended(tmp_path):
    script = jobs.write_job(tmp_path, ENDLESS)
    process = jobs.start(tmp_path, sys.executable, script, options=["--seconds", "200"])
    processes = family(process)

    [trainer] = [p for p in processes if p.ppid() == process.pid and p.cmdline()[-1] == str(script)]
    trainer.kill()
    result = jobs.finish(process, tmp_path)

    assert result.returncode == 137
    assert result.report.steps.count >= 5
    assert_gone(processes)


def test_the_step_limit_counts_past_warm_up_and_exits_with_zero(tmp_path):
    script = jobs.write_job(tmp_path, ENDLESS)
    process = jobs.start(tmp_path, sys.executable, script, options=["--steps", "320"])
    processes = family(process)

    result = jobs.finish(process, tmp_path)

    assert (result.returncode, result.report.steps.count) == (0, 320)
    assert result.report.job.ended_by == "limit"
    assert_gone(processes)


@pytest.mark.parametrize("how", ["run", "start"], ids=["in the loop", "in the background"])
def test_a_limit_lets_a_checkpoint_finish_and_runs_no_exit_handler(how, tmp_path):
    result = jobs.run_job(
        tmp_path,
        f"""
        import atexit, signal, threading
        atexit.register(open, "saved on exit", "w")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        class Heavy:
            def __reduce__(self):
                time.sleep(5)
                return int, (42,)
        for number, batch in enumerate(DataLoader(Slow(), batch_size=4)):
            step(batch)
            if number == 12:
                print("buffered")
                threading.Thread(target=torch.save, args=(Heavy(), "last.pt")).{how}()
        """,
        options=["--steps", "10"],
    )

    assert torch.load(tmp_path / "last.pt", weights_only=False) == 42
    assert not (tmp_path / "saved on exit").exists()
    assert (result.returncode, result.stdout) == (0, "buffered\n")


@pytest.mark.alone
def test_the_step_limit_is_not_spent_on_a_pass_before_training(tmp_path):
    result = jobs.run_job(
        tmp_path,
        """
        import multiprocessing
        def train():
            sum(batch.mean() for batch in loader)
            while True:
                for batch in loader:
                    step(batch)
        model.seconds = 0.02  # a fetch that does nothing can still take 1 ms
        loader = DataLoader(Slow(400, 0))
        next(iter(loader))
        multiprocessing.get_context("fork").Process(target=train).start()
        """,
        options=["--steps", "20"],
    )

    assert (result.report.steps.count, result.report.verdict) == (20, "compute")
    assert not any("No backward pass" in gap for gap in result.report.gaps)


def test_the_step_limit_also_ends_a_loop_that_never_trains(tmp_path):
    result = jobs.run_job(tmp_path, "list(DataLoader(Slow()))", options=["--steps", "20"])

    assert (result.returncode, result.report.steps.count) == (0, 20)


def test_a_fault_in_the_probe_turns_off_the_probe_and_not_the_job(tmp_path):
    result = jobs.run_job(
        tmp_path,
        """
        for number, batch in enumerate(DataLoader(Slow(40), batch_size=4)):
            step(batch)
            sys.modules["_stoker_probe.timeline"].perf_counter = None
        print("done", number)
        """,
    )

    assert (result.returncode, result.stdout) == (0, "done 9\n")
    assert result.report.verdict == "unknown"
    assert "turned itself off" in result.report.summary


def test_an_error_from_the_jobs_signal_handler_is_never_swallowed():
    def time_out(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            safely(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_collection_during_a_sample_does_not_crash_the_job():
    """Before Python 3.12 it could start while another thread's frame was half read."""
    script = """if True:
        import gc, sys, threading, time
        from stoker.tools.probe import stacks

        main, sightings = threading.get_ident(), []
        gc.callbacks.append(lambda *_: threading.get_ident() != main and time.sleep(0.0001))
        gc.set_threshold(5)
        sys.setswitchinterval(0.000005)

        def sample():
            while len(sightings) < 3000:
                sightings.append(stacks.capture_thread(main))

        def descend(depth):
            return depth and descend(depth - 1)

        sampler = threading.Thread(target=sample)
        sampler.start()
        while sampler.is_alive():
            descend(time.monotonic_ns() % 400)
        print(gc.get_threshold()[0], max(map(len, sightings)) > 100)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.returncode, result.stdout) == (0, "5 True\n")
