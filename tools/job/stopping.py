"""Ends a watched job: passes signals on to it, or stops it without cutting a file short."""

import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from stoker.tools.evidence.job import Silence
from stoker.tools.job import tree
from stoker.tools.job.heartbeats import HeartbeatMonitor, collect_silence, tell_probes
from stoker.tools.probe.output import STOP_WORD
from stoker.tools.probe.writes import LONGEST_WAIT_S, WriteTracker

# How long a job may take to reach the end of its step, and to end after SIGTERM.
_PARKING_S = _GRACE_S = 3
# A save of several files has none open for a moment. So has a job that saves again and again,
# which is stopped in such a pause once it has had its time.
_PAUSE_S, _SEVERAL_FILES_S = 1, 30
_POLL_S = 0.05
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


class JobStopper:
    """Stops a job between its steps. `is_saving` tells from stacks of a save with no open file."""

    def __init__(
        self,
        job: tree.ProcessTree,
        heartbeats: HeartbeatMonitor,
        is_saving: Callable[[Silence], bool],
        on_waiting: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._folder = heartbeats.folder
        self._heartbeats = heartbeats
        self._processes = partial(job.members_and_strays, self._folder)
        self._is_saving = is_saving
        self._on_waiting = on_waiting
        self._writes = WriteTracker(str(self._folder))
        self._began_s = time.monotonic()
        self._patience_s = LONGEST_WAIT_S
        self._busy_until_s = 0.0
        self._unfinished: dict[str, bool] = {}

    def end_job(self) -> list[str]:
        """End every process, and return the files that may have been cut short."""
        self._park()
        cut = set(self._unfinished)
        parked = {heartbeat.pid for heartbeat in self._heartbeats.read() if heartbeat.parked}
        # Paused trainers are killed outright: their exit handlers would save a half-trained model.
        tree.kill([each for each in self._processes() if each.pid in parked], wait_s=0)
        tree.call_each(self._processes(), tree.Process.terminate)
        deadline_s = time.monotonic() + _GRACE_S
        while (self._is_writing() or time.monotonic() < deadline_s) and self._processes():
            time.sleep(_POLL_S)
        tree.kill(self._processes())
        return sorted(cut.union(self._unfinished))

    def end_trial(self) -> None:
        """Kill every process after its last record. What a trial writes is thrown away."""
        self._patience_s = 0
        self._park()
        tree.kill_together(self._processes())

    def _park(self) -> None:
        """Have the trainers pause between two steps, and wait until nothing is being written."""
        tell_probes(self._folder, STOP_WORD)
        deadline_s = time.monotonic() + (0 if self._heartbeats.is_hung else _PARKING_S)
        while self._is_writing() or not all(
            heartbeat.parked for heartbeat in self._heartbeats.read()
        ):
            if time.monotonic() > deadline_s:
                tell_probes(self._folder, STOP_WORD)  # unless reminded, a paused trainer goes on
                is_saving = self._is_saving(collect_silence(self._folder, self._processes(), 0))
                if not (self._is_writing() or (is_saving and self._may_wait())):
                    return
                deadline_s = time.monotonic() + _PARKING_S
            time.sleep(_POLL_S)

    def _is_writing(self) -> bool:
        # The probes report for the job's other nodes.
        elsewhere = {
            heartbeat.writing: True for heartbeat in self._heartbeats.read() if heartbeat.writing
        }
        self._unfinished = elsewhere | self._writes.unfinished_files(
            each.pid for each in self._processes()
        )
        awaited = [path for path, is_awaited in self._unfinished.items() if is_awaited]
        if awaited and self._may_wait():
            self._busy_until_s = time.monotonic() + _PAUSE_S
            self._on_waiting(awaited[0])
            return True
        return time.monotonic() < self._busy_until_s and self._may_wait(_SEVERAL_FILES_S)

    def _may_wait(self, seconds: float = LONGEST_WAIT_S) -> bool:
        return time.monotonic() < self._began_s + min(seconds, self._patience_s)


class SignalRelay:
    """Passes signals on exactly once to a job, which stays in Stoker's process group.

    Ctrl+C, or a scheduler, signals every process; `kill PID` signals Stoker alone. An idle witness
    process tells the two apart: if the signal ended it, the job has had that signal too.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self.reached_everyone = False
        self._received: deque[int] = deque()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _RELAYED:
            # An ignored signal stays ignored, for the job to inherit, as under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._receive)
        self._witness = _start_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._witness.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        self._received.append(number)
        self.interrupted |= number in _ENDING

    def relay(self, job: subprocess.Popen[bytes]) -> None:
        while self._received:
            number = self._received.popleft()
            try:
                self._witness.wait(0.15)
            except subprocess.TimeoutExpired:
                job.send_signal(number)
            else:
                self.reached_everyone = True
                self._received.clear()
                self._witness.communicate()
                self._witness = _start_witness()


def _start_witness() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", "ulimit -c 0; read line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
