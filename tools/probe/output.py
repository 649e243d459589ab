"""Writes one process's files, and reads Stoker's requests.

    NAME.json    everything so far; replaced whole, so a killed job leaves a valid one
    NAME.pulse   a few live figures, rewritten in place
    NAME.stack   where faulthandler writes when Stoker sends STACK_SIGNAL

The last two exist only while Stoker watches. It says so with the control file, whose first line is
its host's name, and adds to that file to ask for fresh records.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
from collections.abc import Callable
from threading import get_native_id
from time import perf_counter, thread_time
from typing import Any

from .writes import WriteTracker

FORMAT = 1
CONTROL_FILE = "control"
STOP_WORD = "stop"
# Ignored by default, so it cannot kill a process that never registered it.
STACK_SIGNAL = signal.SIGURG
_HEARTBEAT_BYTES = 2048
_CONTROL_GAP_S = 0.2
_HEARTBEAT_GAP_S = (0.2, 1.0)
_RECORD_GAP_S = (0.1, 30.0)
_MAX_WRITING_SHARE = 0.002
_EARLY_RECORD_GAP_S = 0.5

_stack_descriptor: int | None = None


class Output:
    def __init__(
        self,
        folder: str,
        name: str,
        record: Callable[[], dict[str, Any]],
        heartbeat: Callable[[], dict[str, Any] | None],
    ) -> None:
        self.stop_requested = False
        # Set on a node whose open files Stoker cannot see, once the job is told to stop.
        self.writes: WriteTracker | None = None
        self._path = os.path.join(folder, name)
        self._control = os.path.join(folder, CONTROL_FILE)
        self._watched = os.path.exists(self._control)
        self._control_bytes = 0
        self._record = record
        self._heartbeat = heartbeat
        self._heartbeat_descriptor: int | None = None
        self._started_s = perf_counter()
        self._record_due_s = self._heartbeat_due_s = self._control_due_s = 0.0
        if self._watched:
            self._offer_stacks()

    def tick(self) -> None:
        now_s = perf_counter()
        if self._watched and now_s >= self._control_due_s:
            self._control_due_s = now_s + _CONTROL_GAP_S
            self._read_control()
        if now_s >= self._heartbeat_due_s:
            self._heartbeat_due_s = now_s + _within(
                _HEARTBEAT_GAP_S, (now_s - self._started_s) / 20
            )
            self.write_heartbeat()
        if now_s >= self._record_due_s:
            self.write_record()

    def write_record(self) -> None:
        cpu_s = thread_time()
        text = json.dumps({"format": FORMAT, **self._record()}, separators=(",", ":"))
        # The sampler and the training thread both write when the job is told to stop.
        partial = f"{self._path}.{get_native_id()}.partial"
        try:
            with open(partial, "w", encoding="ascii") as file:
                file.write(text)
            os.replace(partial, f"{self._path}.json")
        except OSError:  # a job that is out of descriptors or disk may recover
            pass
        # A killed job loses its last twentieth. If its record is slow to write, it loses up to a
        # fifth, or in its first seconds up to a third.
        age_s = perf_counter() - self._started_s
        longest_s = max(age_s / 5, min(age_s / 2, _EARLY_RECORD_GAP_S))
        gap_s = _within((age_s / 20, longest_s), (thread_time() - cpu_s) / _MAX_WRITING_SHARE)
        self._record_due_s = perf_counter() + _within(_RECORD_GAP_S, gap_s)

    def write_heartbeat(self) -> None:
        heartbeat = self._heartbeat() if self._watched else None
        if heartbeat is None:
            return
        with contextlib.suppress(OSError):
            if self._heartbeat_descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT
                self._heartbeat_descriptor = os.open(f"{self._path}.pulse", flags, 0o666)
            os.pwrite(
                self._heartbeat_descriptor,
                json.dumps(heartbeat).ljust(_HEARTBEAT_BYTES).encode(),
                0,
            )

    def _read_control(self) -> None:
        try:
            if os.stat(self._control).st_size == self._control_bytes:
                return
            with open(self._control, "rb") as file:
                content = file.read()
        except OSError:
            return
        self._control_bytes = len(content)
        stokers_host, _, words = content.partition(b"\n")
        self.stop_requested = STOP_WORD.encode() in words
        is_remote = os.fsdecode(stokers_host) != os.uname().nodename
        if self.stop_requested and is_remote and self.writes is None:
            self.writes = WriteTracker(os.path.dirname(self._path))
        self._record_due_s = self._heartbeat_due_s = 0

    def _offer_stacks(self) -> None:
        """Let Stoker get stacks by a signal, for when native code holds the GIL."""
        global _stack_descriptor
        if signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC
        inherited, _stack_descriptor = (
            _stack_descriptor,
            os.open(f"{self._path}.stack", flags, 0o666),
        )
        faulthandler.register(STACK_SIGNAL, _stack_descriptor, all_threads=True)
        if inherited is not None:
            os.close(inherited)


def _within(bounds: tuple[float, float], value: float) -> float:
    return min(max(value, bounds[0]), bounds[1])
