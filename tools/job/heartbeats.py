"""Follows the trainers' heartbeats, and collects each process's stack when the batches stop."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil
from msgspec.structs import replace

from stoker.tools.evidence.job import Silence
from stoker.tools.evidence.processes import ProcessRecord, TrainerRecord
from stoker.tools.evidence.stacks import Frame
from stoker.tools.job import tree
from stoker.tools.job.recording import gather, read_records
from stoker.tools.job.sampled import activity_at, outside_frame
from stoker.tools.probe import FAULT_NOTE
from stoker.tools.probe.output import CONTROL_FILE, STACK_SIGNAL

_ANSWER_TIMEOUT_S = 1.1
_LEAST_WATCH_S = 0.4
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

RecordT = TypeVar("RecordT", bound=ProcessRecord)


class Heartbeat(msgspec.Struct, frozen=True):
    """A trainer's live figures."""

    host: str
    pid: int
    finished: bool
    progress: int
    trains: bool
    steps: int
    seconds: float
    wait_share: float | None
    reached_limit: bool
    parked: bool
    # On another node, once it is told to stop: a file that it or its children are still writing.
    writing: str | None = None


class HeartbeatMonitor:
    """Follows the trainers' heartbeats, and keeps the stacks of a job that fell silent."""

    def __init__(self, folder: Path) -> None:
        self.silence: Silence | None = None
        self.folder = folder
        self._latest: dict[str, Heartbeat] = {}
        self._progressed_s: dict[str, float] = {}
        self._silent: list[str] = []
        self._next_check_s = self._checked_s = 0.0

    @property
    def pids(self) -> set[int]:
        return {heartbeat.pid for heartbeat in self._latest.values()}

    @property
    def is_hung(self) -> bool:
        return self.silence is not None and not self.silence.ended

    def read(self) -> list[Heartbeat]:
        """Return the latest heartbeat of each trainer that still runs."""
        for path in self.folder.glob("*.pulse"):
            try:
                name, heartbeat = path.stem, msgspec.json.decode(path.read_bytes(), type=Heartbeat)
            except (OSError, msgspec.DecodeError):  # caught in the middle of a write
                continue
            if name not in self._latest or heartbeat.progress != self._latest[name].progress:
                self._progressed_s[name] = time.monotonic()
            self._latest[name] = heartbeat
        if self.is_hung and not self._has_been_silent_since_check():
            self.end_silence()
        return [heartbeat for heartbeat in self._latest.values() if _is_running(heartbeat)]

    def end_silence(self) -> None:
        self.silence = self.silence and replace(self.silence, ended=True)

    def check_for_silence(
        self, hang_after_s: float, job: tree.ProcessTree, report_if_hung: Callable[[Silence], bool]
    ) -> None:
        now_s = time.monotonic()
        if now_s < self._next_check_s or self.is_hung:
            return
        if (self.folder / FAULT_NOTE).exists():  # it is the probe that fell silent
            return
        self._silent = [
            name
            for name, heartbeat in self._latest.items()
            if _is_running(heartbeat) and now_s - self._progressed_s[name] >= hang_after_s
        ]
        if not self._silent:
            return
        self._checked_s = now_s
        silence = collect_silence(self.folder, job.members_and_strays(self.folder), hang_after_s)
        self.read()
        if self._has_been_silent_since_check() and report_if_hung(silence):
            self.silence = silence
        self._next_check_s = time.monotonic() + hang_after_s / 4

    def _has_been_silent_since_check(self) -> bool:
        return any(self._progressed_s[name] < self._checked_s for name in self._silent)


def _is_running(heartbeat: Heartbeat) -> bool:
    return not heartbeat.finished and (
        heartbeat.host != os.uname().nodename or tree.exists(heartbeat.pid)
    )


def tell_probes(folder: Path, word: str) -> None:
    """Add a word to the control file. Any word makes each probe write a fresh record."""
    with suppress(OSError), (folder / CONTROL_FILE).open("a") as control:
        control.write(word + "\n")


def collect_silence(folder: Path, members: Sequence[psutil.Process], seconds: float) -> Silence:
    """Return where each process stands, after `seconds` without a batch."""
    here = os.uname().nodename
    processes = {process.pid: process for process in members}
    cpu_before_s = {pid: _cpu_s(process) for pid, process in processes.items()}
    all_before_s = tree.cpu_s(members)
    asked_unix_s = time.time()
    tell_probes(folder, "record")
    while True:
        time.sleep(_LEAST_WATCH_S)
        records = read_records(folder)
        local = {path: record for path, record in records.items() if record.host == here}
        mute = [
            path
            for path, record in local.items()
            if record.pid in processes and record.written_unix_s < asked_unix_s
        ]
        if not mute or time.time() - asked_unix_s > _ANSWER_TIMEOUT_S:
            break
    used_s = {pid: _cpu_s(process) - cpu_before_s[pid] for pid, process in processes.items()}
    busy_cores = (tree.cpu_s(members) - all_before_s) / (time.time() - asked_unix_s)
    for path, record in local.items():
        if record.pid not in processes:
            records[path] = replace(record, finished=True)
        elif path in mute and not record.finished:
            still_s = 0 if used_s[record.pid] > 0 else seconds
            frames = _dump_stack(processes[record.pid], path.with_suffix(".stack"), record.thread)
            records[path] = _with_stack(record, frames, still_s, seconds)
    return Silence(seconds=seconds, recording=gather(records.values()), busy_cores=busy_cores)


def _cpu_s(process: psutil.Process) -> float:
    """Return the main thread's CPU seconds. The probe's sampler uses some even in a hang."""
    try:
        main = [thread for thread in process.threads() if thread.id == process.pid]
        return sum(main[0][1:] if main else process.cpu_times()[:2])
    except psutil.Error:
        return 0


def _dump_stack(process: psutil.Process, path: Path, thread: int) -> list[Frame]:
    """Return a thread's stack through faulthandler, which works while the GIL is held."""
    with suppress(OSError, psutil.Error):
        earlier_bytes = path.stat().st_size
        process.send_signal(STACK_SIGNAL)
        time.sleep(0.1)
        for dump in path.read_bytes()[earlier_bytes:].decode(errors="replace").split("\n\n"):
            if f"{thread:x}" in dump.partition("\n")[0]:
                return [
                    outside_frame(file, int(line), function, process.cwd())
                    for file, line, function in reversed(_DUMPED_FRAME.findall(dump))
                    if "stoker probe>" not in file
                ]
    return []


def _with_stack(record: RecordT, frames: list[Frame], still_s: float, silent_s: float) -> RecordT:
    first = len(record.frames)
    numbers = tuple(range(first, first + len(frames)))
    record = replace(record, frames=record.frames + frames, stack=numbers, still_s=still_s)
    if not isinstance(record, TrainerRecord):
        return record
    # The rest of its record dates from before it froze.
    return replace(record, silent_s=silent_s, activity=activity_at(frames))
