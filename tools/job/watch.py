"""Launches a job with the probe, watches it to its end or to a limit, and returns the evidence."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.tools.evidence.job import GpuEvidence, JobEvidence, Launch, Silence
from stoker.tools.gpu.sampler import GpuSampler, job_devices
from stoker.tools.job import tree
from stoker.tools.job.command import Command, LaunchError
from stoker.tools.job.heartbeats import Heartbeat, HeartbeatMonitor
from stoker.tools.job.host import HostSampler
from stoker.tools.job.recording import final_recording, free_reserve_if_full
from stoker.tools.job.stopping import JobStopper, SignalRelay
from stoker.tools.probe.output import CONTROL_FILE
from stoker.tools.probe.stacks import as_text

_POLL_S = 0.1
_HEARTBEAT_GAP_S = 0.25
# Python's own helpers, such as its resource tracker, end a moment after the job.
_LINGERING_S = 1
_ROOM_CHECK_GAP_S = 30
# A shell dies of Ctrl+C at once, while its trainer may still save, and write its last record.
_LAST_RECORD_S = 30
_OUTPUT_TAIL_BYTES = 4000

Ending = Literal["exit", "limit", "interrupt"]


@dataclass(frozen=True)
class Limits:
    seconds: float | None
    steps: int | None
    hang_after_s: float
    # No process gets to run a handler when the job is stopped.
    kills_outright: bool = False

    def may_end_job(self, shares_terminal: bool) -> bool:
        """Return whether Stoker may end the job. One on a terminal with no limit is left alone."""
        return bool(self.seconds or self.steps or not shares_terminal)


@dataclass(frozen=True)
class Observer:
    """What the watch tells its caller, and asks of the caller's rules."""

    on_heartbeats: Callable[[float, Sequence[Heartbeat]], None]
    report_if_hung: Callable[[Silence], bool]
    is_saving: Callable[[Silence], bool]
    cancelled: threading.Event
    # Gets the command's process ID.
    on_start: Callable[[int], None] = lambda _: None
    # Gets the path of a file that the stop waits for.
    on_waiting: Callable[[str], None] = lambda _: None
    # Gets the readings so far of all the machine's GPUs, after each round of heartbeats.
    on_gpus: Callable[[GpuEvidence], None] = lambda _: None


def watch(
    command: Command, limits: Limits, observer: Observer, folder: Path, shares_terminal: bool
) -> JobEvidence:
    """Run and measure a command. `folder` takes the probe's files, from other nodes too."""
    with ExitStack() as stack:
        (folder / CONTROL_FILE).write_text(f"{os.uname().nodename}\n")
        gpus = stack.enter_context(GpuSampler())
        relay = stack.enter_context(SignalRelay()) if shares_terminal else None
        log = None if shares_terminal else stack.enter_context((folder / "output").open("ab+"))
        try:
            job = subprocess.Popen(
                command.words,
                cwd=command.cwd,
                env=command.environment(folder, limits.steps),
                stdin=None if shares_terminal else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=not shares_terminal,
                start_new_session=not shares_terminal,
            )
        except OSError as error:
            raise LaunchError(command, error) from error
        run = _Run(job, folder, limits, observer, relay, gpus)
        ended_by = run.watch_to_end()
        recording = final_recording(folder)
        uuids = [trainer.gpu_uuid for trainer in recording.trainers if trainer.gpu_uuid]
        tail = None
        if log:
            if log.seek(max(log.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES, 0)):
                log.readline(_OUTPUT_TAIL_BYTES // 2)  # half a line may be half a secret
            tail = log.read().decode(errors="replace")
        return JobEvidence(
            recording=recording,
            launch=Launch(
                command=command.shown,
                cwd=str(command.cwd),
                seconds=run.seconds,
                ended_by=ended_by,
                exit_status=run.exit_status,
                output_tail=tail,
                programs=sorted(run.tree.programs),
            ),
            host=run.host.evidence(),
            gpus=job_devices(gpus.evidence(), uuids, run.tree.seen_pids),
            silence=run.heartbeats.silence,
            gaps=run.gaps,
        )


@dataclass
class _Run:
    """Polls a launched job until it ends or reaches a limit, and keeps what was seen."""

    job: subprocess.Popen[bytes]
    folder: Path
    limits: Limits
    observer: Observer
    relay: SignalRelay | None
    gpus: GpuSampler

    def __post_init__(self) -> None:
        self.tree = tree.ProcessTree(self.job.pid)
        self.host = HostSampler(self.tree)
        self.heartbeats = HeartbeatMonitor(self.folder)
        self.seconds = 0.0
        self.exit_status: int | None = None
        self.gaps: list[str] = []
        self._may_end = self.limits.may_end_job(shares_terminal=self.relay is not None)
        self._started_s = time.monotonic()
        self._next_search_s = self._next_room_check_s = 0.5
        self._next_heartbeats_s = 0.0

    def watch_to_end(self) -> Ending:
        try:
            self.observer.on_start(self.job.pid)
            ended_by = self._poll()
        except BaseException:
            if self._may_end:
                self._end_everything()
            raise
        self.seconds = time.monotonic() - self._started_s
        self.heartbeats.read()
        if self.job.returncode is None:
            self._end_everything()
            return ended_by
        status = self.job.returncode
        self.exit_status = status if status >= 0 else 128 - status
        if not status:
            self.heartbeats.end_silence()
        if self.relay:
            self.relay.relay(self.job)
        interrupted = self.relay is not None and self.relay.interrupted
        if self.relay and self.relay.reached_everyone and (status or interrupted):
            members = self.tree.members_and_strays(self.folder)
            trainers = [each for each in members if each.pid in self.heartbeats.pids]
            tree.wait_for_end(trainers, _LAST_RECORD_S)
        if self._may_end and (status or interrupted):
            self._end_everything()
        elif left := self._pythons_left_running():
            self.gaps.append(
                f"The command ended while Python processes that it started still ran (PID {left}), "
                "and they were left running. If training is among them, use `stoker attach`."
            )
        return "interrupt" if interrupted else "exit"

    def _poll(self) -> Ending:
        while True:
            with self._failure_as_gap():
                self.host.sample_if_due()
            time.sleep(_POLL_S)
            if self.job.poll() is not None:
                return "exit"
            if self.relay:
                self.relay.relay(self.job)
            elapsed_s = time.monotonic() - self._started_s
            if self.observer.cancelled.is_set():
                return "interrupt"
            if self.limits.seconds and elapsed_s >= self.limits.seconds:
                return "limit"
            if elapsed_s >= self._next_heartbeats_s:
                self._next_heartbeats_s = elapsed_s + _HEARTBEAT_GAP_S
                running = self.heartbeats.read()
                with self._failure_as_gap():
                    self._follow(elapsed_s, running)
                # A launcher may have looked at the data before it started the ranks.
                training = [heartbeat for heartbeat in running if heartbeat.trains] or running
                if training and all(heartbeat.reached_limit for heartbeat in training):
                    return "limit"

    def _follow(self, elapsed_s: float, running: Sequence[Heartbeat]) -> None:
        # Until the trainers are known, look for them outside the command's own tree too.
        if elapsed_s >= self._next_search_s:
            self._next_search_s = 1.5 * elapsed_s
            if not running or any(
                heartbeat.pid not in self.tree.seen_pids for heartbeat in running
            ):
                self.tree.members_and_strays(self.folder)
        # This check writes to the disk, so it grows as rare as the probe's own writing does.
        if elapsed_s >= self._next_room_check_s:
            self._next_room_check_s = elapsed_s + min(elapsed_s / 20, _ROOM_CHECK_GAP_S)
            if (gap := free_reserve_if_full(self.folder)) and gap not in self.gaps:
                self.gaps.append(gap)
        self.observer.on_heartbeats(elapsed_s, running)
        self.observer.on_gpus(self.gpus.evidence())
        hang_after_s, report_if_hung = self.limits.hang_after_s, self.observer.report_if_hung
        self.heartbeats.check_for_silence(hang_after_s, self.tree, report_if_hung)

    @contextmanager
    def _failure_as_gap(self) -> Iterator[None]:
        """Turn an error, such as a full disk, into a gap: it must not end a job on a terminal."""
        try:
            yield
        except Exception as error:
            if self.relay is None:
                raise
            if not self.gaps:
                self.gaps.append(
                    f"Watching failed at times, and may have missed a hang: {error!r}."
                )

    def _end_everything(self) -> None:
        observer = self.observer
        stop = JobStopper(self.tree, self.heartbeats, observer.is_saving, observer.on_waiting)
        if self.limits.kills_outright:
            stop.end_trial()
        elif cut := stop.end_job():
            self.gaps.append(
                "The job was ended with these files open for writing, so they may be cut short: "
                f"{as_text(', '.join(cut))}."
            )
        with suppress(subprocess.TimeoutExpired):
            self.job.wait(1)

    def _pythons_left_running(self) -> str:
        left = self.tree.members_and_strays(self.folder)
        tree.wait_for_end(left, _LINGERING_S)
        names = tree.call_each(tree.alive(left), tree.Process.name)
        pythons = [process for process, name in names.items() if "python" in name]
        return ", ".join(str(process.pid) for process in pythons[:8])
