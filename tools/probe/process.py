"""This process as a trainer, a DataLoader worker or a helper: its record and its sampler."""

from __future__ import annotations

import atexit
import contextlib
import gc
import math
import os
import sys
import time
from collections import Counter, deque
from threading import get_ident, get_native_id
from time import perf_counter
from typing import Any

from . import FOLDER, STEPS_VARIABLE, facts, links, stacks, writes
from .feeders import Feeders
from .hooks import describe_error, safely
from .ledger import Fetches
from .output import Output
from .sampler import Sampler, ThreadClocks
from .timeline import Timeline

_MAX_PARKED_S = 20
# Settings are checked at every early backward pass, then at one in this many.
_EARLY_BACKWARDS = 20
_SETTINGS_CHECK_EVERY = 61
_LONG_WAIT_S = 0.5
# Two samples this close show what the GPU did as the thread left a line.
_JUST_LEFT_S = 0.012
# Forked workers reuse file names, so that a job with many short epochs leaves a bounded number.
_WORKER_SLOTS = 256
_MAX_CHANNELS = 64
_LARGE_SHARE = 0.25
_RECENT_SAMPLES = 30


class Process:
    role = ""

    def __init__(self, folder: str, name: str) -> None:
        self.clocks = ThreadClocks()
        self.error: str | None = None
        self.finished = False
        self.output = Output(folder, name, self.record, self.heartbeat)
        self._pid_space = facts.pid_space()
        self._raw_stack: stacks.RawStack = []
        self._cpu_s = self.clocks.cpu_s()
        self._moved_s = perf_counter()
        self._recently_idle: deque[bool] = deque(maxlen=_RECENT_SAMPLES)

    def on_sample(self, raw_stack: stacks.RawStack, seconds: float) -> None:
        raise NotImplementedError

    def _state_at(self, raw_stack: stacks.RawStack) -> int:
        """Note the stack, and return the thread's `sleep_state`. It may change phase meanwhile."""
        self._raw_stack = raw_stack
        blocked, cpu_s = self.clocks.state(), self.clocks.cpu_s()
        if cpu_s != self._cpu_s or not blocked:
            self._cpu_s, self._moved_s = cpu_s, perf_counter()
        return blocked

    def _pace_samples(self, is_idle: bool, has_loss: bool = False) -> None:
        """Keep samples frequent while the thread or its device often idles, or loses time."""
        self._recently_idle.append(is_idle)
        idles = sum(self._recently_idle) >= _LARGE_SHARE * len(self._recently_idle)
        self.clocks.wants_samples = idles or has_loss

    def record(self) -> dict[str, Any]:
        return {
            "role": self.role,
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "pid_space": self._pid_space,
            "thread": self.clocks.ident,
            "written_unix_s": time.time(),
            "finished": self.finished,
            "error": self.error,
            "imports_kafka": "confluent_kafka" in sys.modules,
            "stack": stacks.number(self._raw_stack),
            "still_s": perf_counter() - self._moved_s,
            "peak_memory_bytes": facts.peak_memory_bytes(),
            **self._details(),
            # Last, so that it holds every frame named above.
            "frames": list(stacks.frames),
        }

    def _details(self) -> dict[str, Any]:
        raise NotImplementedError

    def heartbeat(self) -> dict[str, Any] | None:
        """Return the live figures, which only a trainer has."""
        return None

    def finish(self) -> None:
        self.finished = True
        self.output.write_record()


class Worker(Process):
    role = "worker"

    def __init__(self, folder: str, name: str, forked: bool) -> None:
        super().__init__(folder, name)
        self.fetches = Fetches()
        self.phase: str | None = "start"
        self._samples = stacks.Samples()
        self._forked = forked
        links.muted[:] = [True]

    def on_sample(self, raw_stack: stacks.RawStack, seconds: float) -> None:
        phase = self.phase
        state = self._state_at(raw_stack)
        self._pace_samples(bool(phase and state), has_loss=phase == "start")
        if phase:
            self._samples.add(phase, stacks.number(raw_stack), seconds, state)

    def _details(self) -> dict[str, Any]:
        info = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
        return {
            "worker_id": info.id if info else None,
            "forked": self._forked,
            "fetches": self.fetches.as_json(),
            "samples": self._samples.as_json(),
        }


class Helper(Process):
    """Any other process that keeps sending something, which a trainer may be waiting for."""

    role = "helper"

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, name)
        self.channels: set[str] = set()
        self.senders: set[links.Source] = set()
        self._feeders = Feeders()

    def on_sample(self, raw_stack: stacks.RawStack, seconds: float) -> None:
        self._feeders.sample(list(self.senders), "ahead", seconds)
        self.clocks.wants_samples = False

    def _details(self) -> dict[str, Any]:
        return {"feeds": sorted(self.channels), "feeders": self._feeders.as_json()}


class Trainer(Process):
    role = "trainer"

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, name)
        limit = os.environ.get(STEPS_VARIABLE)
        self.timeline = Timeline(self.clocks, int(limit) if limit else None)
        links.training_thread = get_ident()
        self.anomaly_switch: stacks.Stack = ()
        self.pinning = False
        self.pinning_s: deque[float] = deque(maxlen=64)
        self._facts = facts.describe_process(self.timeline.framework)
        self._job_key = facts.job_key()
        self._origin = facts.origin()
        self._cpu_limits = facts.cpu_limits(os.getpid(), os.environ)
        self._debug_modes: Counter[str] = Counter()
        self._checks = 0
        self._earlier_error = getattr(sys, "last_value", None)  # as of a notebook's earlier cell
        self._last_busy: tuple[stacks.RawStack, float] = ([], -math.inf)

    def on_sample(self, raw_stack: stacks.RawStack, seconds: float) -> None:
        sample: list[Any] = [raw_stack, seconds, False]
        if device := self.timeline.device:
            is_idle, (busy_at, busy_s) = device.is_idle(), self._last_busy
            sample += [seconds * is_idle]
            if busy_at != raw_stack and perf_counter() - busy_s < _JUST_LEFT_S:
                self.timeline.uncharged.append([busy_at, 0, False, 0, 1, is_idle])
            self._last_busy = (raw_stack, -math.inf if is_idle else perf_counter())
        elif self.timeline.device_is_idle:
            sample += [seconds * self.timeline.device_is_idle()]
        self.timeline.uncharged.append(sample)
        loader = self.timeline.current.owner() if self.timeline.activity == "waiting" else None
        if loader and loader.sample_threads:
            loader.sample_threads(seconds)
        sample[2] = self._state_at(raw_stack)
        ledger = self.timeline.current
        may_lack_gil = not sample[2] and ledger.hides_its_feeders and links.linked_sites()
        if may_lack_gil and self.clocks.was_passed_over():
            sample[2] = stacks.LOCKED  # it keeps waking to ask for the GIL, and so reads as running
        self._pace_samples(any(sample[2:]), ledger.share_outside_model > _LARGE_SHARE)
        links.muted[:] = [True] if ledger.steps and not ledger.hides_its_feeders else []
        if ledger.steps and ledger.hides_its_feeders and not self.timeline.reached_limit:
            ledger.waits.sample(raw_stack, seconds, sample[2])

    def check_settings_if_due(self) -> None:
        backwards = self.timeline.current.backwards
        if backwards >= _EARLY_BACKWARDS and backwards % _SETTINGS_CHECK_EVERY:
            return
        framework = self.timeline.framework
        self._checks += 1
        self.timeline.has_peers = facts.distributed() is not None
        self._facts = facts.describe_process(framework)
        self._debug_modes.update(facts.debug_modes(framework))

    def park(self) -> None:
        """Pause between two steps, where no checkpoint is half written, to be ended there."""
        self.timeline.close_last_step()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        writes.flush_open_files()
        self.timeline.activity = "saving"
        while facts.is_saving_in_background():
            time.sleep(0.1)
        self.timeline.activity = "parked"
        self.output.write_record()
        self.output.write_heartbeat()
        while self.output.stop_requested:  # Stoker asks again while it waits for a file
            self.output.stop_requested = False
            for _ in range(_MAX_PARKED_S):
                time.sleep(1)
                writes.flush_open_files()  # or a thread that fills a buffer would seem to be done
        self.timeline.activity = "running"

    def finish(self) -> None:
        self.timeline.close_last_step(if_trained=True)
        error = getattr(sys, "last_value", None)
        if error is not None and error is not self._earlier_error:
            self.error = describe_error(error)
        super().finish()
        self.output.write_heartbeat()

    def heartbeat(self) -> dict[str, Any]:
        timeline = self.timeline
        ledger = max(timeline.ledgers, key=lambda ledger: (ledger.backwards, ledger.steps))
        seconds = dict(ledger.on_device.seconds or ledger.seconds)
        wait_s = max(seconds.get("wait", 0.0) + seconds.get("restart", 0.0), 0)
        files = (
            self.output.writes.unfinished_files(writes.family(os.getpid()))
            if self.output.writes
            else {}
        )
        return {
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "finished": self.finished,
            "progress": timeline.progress,
            "trains": ledger.backwards > 0,
            "steps": ledger.steps,
            "seconds": sum(list(ledger.seconds.values())),
            "wait_share": wait_s / sum(seconds.values())
            if wait_s and "opaque" not in seconds
            else None,
            "reached_limit": timeline.reached_limit,
            "parked": timeline.activity == "parked",
            "writing": next((stacks.as_text(path)[-250:] for path in files if files[path]), None),
        }

    def _details(self) -> dict[str, Any]:
        timeline = self.timeline
        silent_s = perf_counter() - timeline.mark_s
        return {
            **self._facts,
            "job_key": self._job_key,
            "origin": self._origin,
            "cpu_limits": self._cpu_limits,
            "cpu": timeline.cpu.as_json(),
            "asks_device": timeline.device_is_idle is not None,
            "gpu_uuid": timeline.device.uuid if timeline.device else None,
            # A profiler that is on for a few steps is no fault.
            "debug_modes": [
                mode for mode, seen in list(self._debug_modes.items()) if seen > 0.8 * self._checks
            ],
            "recent_pinning_s": [round(seconds, 6) for seconds in list(self.pinning_s)],
            "anomaly_switch": self.anomaly_switch,
            "activity": timeline.activity,
            "starting_pass": timeline.starting_pass,
            "silent_s": silent_s,
            "pipeline_stack": facts.pipeline_stack() if silent_s > _LONG_WAIT_S else (),
            "service_workers": dict(facts.service_workers),
            "current_ledger": next(
                (n for n, ledger in enumerate(timeline.ledgers) if ledger is timeline.current), 0
            ),
            "ledgers": [ledger.as_json() for ledger in timeline.ledgers],
        }


class Lifecycle:
    """Makes this process a trainer or a worker, and keeps its sampler going through forks."""

    def __init__(self) -> None:
        self.process: Process | None = None
        # Empty while nothing is to be recorded, as between a notebook's measured cells.
        self.folder = FOLDER
        self._sampler: Sampler | None = None
        self._name = _unique_name()
        self._forks = 0
        self._worker_name: str | None = None
        self._inherited: list[Process | None] = []
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_forked_child)

    @property
    def is_undecided(self) -> bool:
        """Whether it may yet become a trainer or a worker. Either may use a pipe first."""
        return self.process is None or isinstance(self.process, Helper)

    def trainer(self, may_start: bool) -> Trainer | None:
        """Return the trainer if called on its thread. `may_start` makes this process one."""
        if may_start and self.is_undecided and self.folder:
            links.follow_threads()
            self._start(Trainer(self.folder, self._name))
        process = self.process
        if not isinstance(process, Trainer) or process.clocks.ident != get_ident():
            return None
        if self._sampler is None:
            self.keep_sampling(process)
        return process

    def begin_worker(self) -> None:
        if self.is_undecided and self.folder:
            forked = self._worker_name is not None
            self._start(Worker(self.folder, self._worker_name or self._name, forked))

    def note_feeding(self, channel: str) -> None:
        """Note that this thread sends on a channel, which makes an undecided process a helper."""
        if self.process is None and self.folder:
            links.follow_threads()
            self._start(Helper(self.folder, self._worker_name or self._name))
        if isinstance(self.process, Helper) and len(self.process.channels) < _MAX_CHANNELS:
            self.process.channels.add(channel)
            if len(self.process.senders) < _MAX_CHANNELS:
                self.process.senders.add(get_native_id())
            self.keep_sampling(self.process)

    def begin_again(self, folder: str) -> None:
        """End this process's record, and let the next one begin in another folder."""
        self._finish()
        links.forget()
        self.process, self.folder = None, folder

    def keep_sampling(self, process: Process) -> None:
        if self._sampler is None and not process.finished:
            self._sampler = Sampler(process.clocks, process.on_sample, process.output.tick)

    def _start(self, process: Process) -> None:
        self._stop_sampling()  # a helper's
        self.process = process
        process.output.write_record()
        if stacks.collecting_garbage not in gc.callbacks:
            gc.callbacks.append(stacks.collecting_garbage)
        atexit.register(safely, self._finish)
        # Children of multiprocessing skip atexit, but run these.
        finalize = getattr(sys.modules.get("multiprocessing.util"), "Finalize", None)
        if finalize:
            finalize(None, safely, (self._finish,), exitpriority=100)
        self.keep_sampling(process)

    def _stop_sampling(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.stop()

    def _finish(self) -> None:
        self._stop_sampling()
        if self.process and not self.process.finished:
            self.process.finish()

    def _before_fork(self) -> None:
        """Stop the sampler, as no thread may be alive across a fork. The next event restarts it."""
        self._forks += 1
        self._stop_sampling()

    def _in_forked_child(self) -> None:
        # A fork server is no trainer, and its children inherit nothing of the job's.
        from_trainer = isinstance(self.process, Trainer)
        self._worker_name = f"{self._name}-{self._forks % _WORKER_SLOTS}" if from_trainer else None
        self._name = _unique_name()
        # Freeing the parent's CUDA events would call CUDA, which aborts a forked process.
        self._inherited.append(self.process)
        self.process = self._sampler = None
        links.forget()


def _unique_name() -> str:
    # Containers can share both a host name and a process ID.
    return f"{os.uname().nodename}-{os.getpid()}-{os.urandom(3).hex()}"


lifecycle = Lifecycle()
