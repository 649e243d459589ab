"""One launch of a job in the sandbox, and why it ended."""

import os
import re
import subprocess
import time
from contextlib import suppress
from signal import strsignal

import psutil

from stoker.tools.evidence.trials import TrialResult
from stoker.tools.job import tree
from stoker.tools.job.command import Command
from stoker.tools.job.host import available_memory_bytes, busy_seconds
from stoker.tools.trials.sandbox import Sandbox

POLL_S = 0.1
# Ended this far before the kernel would choose a victim, which might be another program.
_MEMORY_RESERVE_SHARE = 0.05
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of (shared )?memory|Cannot allocate memory|[Bb]us error|signal: Killed"
    r"|unable to allocate shared memory"
)
_BLOCKED_WRITE = re.compile(r"Permission denied|Read-only file system|cannot be opened")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
# Of torchrun's last lines, for a rank that ended without an exception.
_FIRST_FAILED_RANK = re.compile(r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", re.DOTALL)
_TAIL_BYTES = 20_000


class Launch:
    def __init__(self, sandbox: Sandbox, command: Command, variables: dict[str, str]) -> None:
        """Starts a command that the sandbox has prepared."""
        self.variables = variables
        self._sandbox = sandbox
        self._log = sandbox.scratch / "output"
        self._least_memory_bytes = _MEMORY_RESERVE_SHARE * available_memory_bytes(os.getpid())
        with self._log.open("wb") as log:
            self._job = subprocess.Popen(
                command.words,
                cwd=command.cwd,
                env=command.environment(sandbox.folder, None) | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes = tree.ProcessTree(self._job.pid)

    @property
    def has_finished(self) -> bool:
        """Whether the job ran to its end without an error."""
        return self._job.poll() == 0

    def ending(self) -> TrialResult | None:
        """Returns why the launch is over, or None while it can go on."""
        if refusal := self._sandbox.refusal():
            return TrialResult(status="ended", detail=refusal)
        if self.has_finished:
            return TrialResult(status="ended", detail="The job ended too soon.")
        if self._job.returncode is not None:
            return self._failure()
        if available_memory_bytes(self._job.pid) < self._least_memory_bytes:
            return TrialResult(status="out_of_memory", detail="It was about to use up the memory.")
        return None

    def kill(self) -> None:
        while members := self.processes.members_and_strays(self._sandbox.folder):
            tree.kill_together(members)
            if tree.alive(members):  # stuck in the kernel
                break
        with suppress(subprocess.TimeoutExpired):
            self._job.wait(1)

    def _failure(self) -> TrialResult:
        with self._log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            tail = self._sandbox.with_real_paths(log.read()).decode(errors="replace")
        last_line = tail.strip().rpartition("\n")[2][-300:]
        who, status = "It", self._job.returncode
        if rank := _FIRST_FAILED_RANK.search(tail):
            who, status, last_line = f"Rank {rank[1]}", int(rank[2]), ""
        how = (
            f"got a signal: {strsignal(-status)}" if status < 0 else f"exited with status {status}"
        )
        detail = last_error(tail) or f"{who} {how}. {last_line}"
        if _OUT_OF_MEMORY.search(tail) or status == -9:
            return TrialResult(status="out_of_memory", detail=detail.strip())
        if is_blocked_write(detail):
            return TrialResult(status="ended", detail=detail.strip())
        return TrialResult(status="failed", detail=detail.strip())


def last_error(output: str) -> str | None:
    """Returns the last line of the output that names an exception."""
    # A launcher's own error comes last, and says only that a rank failed.
    lines = [line for line in _ERROR_LINE.findall(output) if "ChildFailedError" not in line]
    return lines[-1].strip()[:300] if lines else None


def is_blocked_write(error: str) -> bool:
    return _BLOCKED_WRITE.search(error) is not None


class OthersLoad:
    """What other programs take of the CPUs that the job may use."""

    def __init__(self, job: tree.ProcessTree) -> None:
        self._job = job
        self._began_s, self._before_s, self._own_s = self._reading()
        self._cores: float | None = None

    def others_cores(self) -> float | None:
        """Returns the mean since the start, up to the last reading that had all of the job."""
        now_s, others_s, own_s = self._reading()
        # The kernel counts in ticks of 10 ms, and a process that ends takes its time with it.
        if now_s - self._began_s > 0.3 and own_s >= self._own_s:
            self._own_s = own_s
            self._cores = max(others_s - self._before_s, 0) / (now_s - self._began_s)
        return self._cores

    def _reading(self) -> tuple[float, float, float]:
        """Returns the time, and the CPU seconds of other programs and of the job."""
        members, cpus = self._job.members(), set()
        own_s = time.process_time() + tree.cpu_s(members)
        for process in members:
            with suppress(psutil.Error, AttributeError):
                cpus.update(process.cpu_affinity())
        machine = enumerate(psutil.cpu_times(percpu=True))
        busy_s = sum(busy_seconds(times) for cpu, times in machine if cpu in cpus or not cpus)
        return time.monotonic(), busy_s - own_s, own_s
