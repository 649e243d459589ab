"""Watches a job that is already running, through py-spy, psutil and NVML."""

import math
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence, Launch, Silence
from stoker.tools.evidence.processes import CpuLimits
from stoker.tools.gpu.sampler import GpuSampler, job_devices
from stoker.tools.job.host import HostSampler
from stoker.tools.job.sampled import (
    MAIN_THREAD,
    ObservedProcess,
    StackCounts,
    as_recording,
    outside_frame,
)
from stoker.tools.job.tree import ProcessTree
from stoker.tools.probe import facts

_POLL_S = 0.25
# One stack for less time than this may be a single slow step.
_LEAST_SILENCE_S = 5
_RATE_HZ = 50
_PATIENCE_S = 5
_THREAD_NAME = re.compile(r'Process (\d+) Thread (\w+)( "MainThread")?')


def watch_from_outside(
    pid: int, seconds: float, on_time: Callable[[float], None], cancelled: threading.Event
) -> JobEvidence:
    try:
        root = psutil.Process(pid)
        command, cwd = root.cmdline(), root.cwd()
    except psutil.NoSuchProcess as error:
        raise StokerError(
            f"No process has PID {pid}. Find the job's with: pgrep -af python"
        ) from error
    except psutil.AccessDenied as error:
        raise StokerError(ptrace_refusal(pid)) from error
    tree = ProcessTree(pid)
    host = HostSampler(tree)
    observed: dict[int, ObservedProcess] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gpus = stack.enter_context(GpuSampler())
        # Only a second recording, without idle threads, tells a blocked line from a busy one.
        spies = []
        for name, with_idle in (("all", True), ("running", False)):
            spies.append(PySpy(pid, seconds, folder / f"{name}.json", with_idle))
            stack.callback(spies[-1].stop)
        started_unix_s = time.time()
        while time.time() - started_unix_s < seconds and spies[0].is_running():
            host.sample_if_due()
            for process in tree.members():
                with suppress(psutil.Error, OSError):
                    _observe(process, observed)
            on_time(time.time() - started_unix_s)
            if cancelled.wait(_POLL_S):
                break
        window_unix_s = (started_unix_s, time.time())
        for spy in spies:
            spy.stop()
        everything, running = (spy.counts(cwd) for spy in spies)
    recording = as_recording(everything, running, observed, window_unix_s)
    watched_s = window_unix_s[1] - window_unix_s[0]
    if not recording.trainers:
        raise StokerError(
            f"No PyTorch or JAX training was seen under PID {pid} in {watched_s:.0f} s. "
            "Check the PID, or attach again once the job has started to train. A JAX loop that "
            "has no loader, and never waits for the device, can be seen only by `stoker run`."
        )
    frozen = watched_s >= _LEAST_SILENCE_S and any(each.silent_s for each in recording.trainers)
    busy_cores = sum(each.used.process_s for each in observed.values()) / watched_s
    return JobEvidence(
        recording=recording,
        launch=Launch(command=command, cwd=cwd, seconds=watched_s, ended_by="detach"),
        host=host.evidence(),
        gpus=job_devices(gpus.evidence(), (), tree.seen_pids),
        silence=Silence(seconds=watched_s, recording=recording, busy_cores=busy_cores)
        if frozen
        else None,
        gaps=[
            "From outside, steps are not counted, validation is not told from training, and the "
            "loader's line and settings are not seen. `stoker run` measures those."
        ],
    )


def _observe(process: psutil.Process, observed: dict[int, ObservedProcess]) -> None:
    folder = Path(f"/proc/{process.pid}")
    times = process.cpu_times()
    process_s = times.user + times.system
    thread_s, queued_s = facts.scheduler_times_s(str(folder)) or (process_s, 0.0)
    reading = (time.time(), thread_s, process_s, queued_s)
    if process.pid not in observed:
        variables = process.environ()
        rank, world_size = facts.rank_from_launcher(variables)
        mapped = (folder / "maps").read_text(errors="replace")
        observed[process.pid] = ObservedProcess(
            ancestors=[parent.pid for parent in process.parents()],
            rank=rank,
            world_size=world_size,
            uses_cuda="/dev/nvidia" in mapped,
            imports_jax="/jaxlib/" in mapped,
            imports_kafka="/confluent_kafka/" in mapped,
            cpu_limits=CpuLimits(**facts.cpu_limits(process.pid, variables)),
            host=os.uname().nodename,
            first=reading,
            last=reading,
        )
    observed[process.pid].last = reading


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Profile(msgspec.Struct):
    name: str
    samples: list[list[int]]


class _Speedscope(msgspec.Struct):
    profiles: list[_Profile]
    shared: _Shared


class PySpy:
    """A py-spy process that samples a job's Python stacks without pausing it."""

    def __init__(self, pid: int, seconds: float, path: Path, with_idle: bool) -> None:
        beside_stoker = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
        program = beside_stoker or shutil.which("py-spy")
        if program is None:
            raise StokerError("`attach` needs py-spy: pip install py-spy")
        self._pid = pid
        self._path = path
        self._log = path.with_suffix(".log")
        options = f"--pid {pid} --duration {math.ceil(seconds)} --rate {_RATE_HZ} --subprocesses"
        options += " --format speedscope --nonblocking --full-filenames" + " --idle" * with_idle
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [program, "record", *options.split(), "--output", str(path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Interrupt py-spy, which writes what it has once it has said that it has begun."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while self.is_running() and not self._log.stat().st_size and time.monotonic() < deadline_s:
            time.sleep(0.05)
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE_S)
        self._process.kill()
        self._process.wait()

    def counts(self, cwd: str) -> StackCounts:
        try:
            recorded = msgspec.json.decode(self._path.read_bytes(), type=_Speedscope)
        except (OSError, msgspec.DecodeError) as error:
            log = self._log.read_text(errors="replace")
            raise StokerError(explain_failure(self._pid, log)) from error
        frames = [
            outside_frame(each.file, each.line or 0, each.name, cwd) if each.file else None
            for each in recorded.shared.frames
        ]
        counts: StackCounts = defaultdict(Counter)
        for profile in recorded.profiles:
            if name := _THREAD_NAME.match(profile.name):
                for sample in profile.samples:
                    stack = tuple(frame for number in sample if (frame := frames[number]))
                    counts[int(name[1]), MAIN_THREAD if name[3] else name[2]][stack] += 1
        return counts


def explain_failure(pid: int, log: str) -> str:
    if re.search(r"Permission denied|not permitted", log, re.IGNORECASE):
        return ptrace_refusal(pid)
    if "python" in log.lower():
        return (
            f"No Python process that py-spy can read runs as or under PID {pid}. "
            "Give the PID of the training process or of its launcher."
        )
    return f"py-spy could not read process {pid}: {log.strip()[-300:] or 'it gave no reason'}"


def ptrace_refusal(pid: int) -> str:
    scope = "unset"
    with suppress(OSError):
        scope = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    return (
        f"The kernel refused ptrace access to process {pid} (kernel.yama.ptrace_scope is {scope}). "
        "Run `stoker attach` as the job's user where that setting is 0, and with sudo otherwise; "
        "in a container, add the SYS_PTRACE capability. `stoker run` needs no such permission."
    )
