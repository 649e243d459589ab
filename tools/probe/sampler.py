"""Samples one thread's stack and clocks from another thread.

A plain sampling thread gets the GIL mostly when native code lets go of it, and so misses Python
code. This one shortens the interpreter's switch interval just before each sample, which makes the
job hand over the GIL wherever it is. Unlike a signal, that interrupts no system call.
"""

from __future__ import annotations

import _thread
import os
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from time import perf_counter

from . import stacks
from .facts import read_text, scheduler_times_s, stat_fields
from .hooks import safely

_QUICK_SWITCH_S = 0.00005
# The thread wakes this early, as getting the GIL can take the usual 5 ms switch interval.
_LEAD_S = 0.006
# It wakes earlier once it has been starved of the GIL, and forgets that from sample to sample.
_LEAD_KEPT_SHARE = 0.99
_SPARE_SLEEPS = 2
_FIRST_GAP_S = 0.004
_LAST_GAP_S = 0.2
# Gaps reach their last length in this long. Samples of a thread that runs cost it time, so they
# stay frequent only while it often sleeps, or while there is a loss to explain.
_SETTLING_S, _QUICK_SETTLING_S = 60, 5
# A running thread stands still for about this long while it hands over the GIL.
_HAND_OVER_S = 0.0003
_SLOW_WAKE_S = 0.001
_FUTEX_CALL = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(os.uname().machine)


def sleep_state(task: str) -> int:
    """Return whether the thread of a /proc folder is RUNNING, BLOCKED or LOCKED."""
    # Reading lets go of the GIL, so a lone thread that only waited for the GIL reads as running.
    call = read_text(f"{task}/syscall").partition(" ")[0].strip()
    if not call:  # not every kernel tells
        return stacks.BLOCKED if stat_fields(task)[:1] in (["S"], ["D"]) else stacks.RUNNING
    if call == "running":
        return stacks.RUNNING
    return stacks.LOCKED if call == _FUTEX_CALL else stacks.BLOCKED


class ThreadClocks:
    """The CPU clocks of the thread that makes this. Any thread may read them."""

    def __init__(self) -> None:
        self.feeds_gpu = False
        self.wants_samples = True
        # From 0 to 1: how far the gaps between its samples have grown.
        self.settled = 0.0
        self.ident = threading.get_ident()
        self._task = f"/proc/{os.getpid()}/task/{threading.get_native_id()}"
        self._cpu_clock = None
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self.ident)
        self.mark()

    def mark(self) -> None:
        self._mark = (perf_counter(), self.cpu_s())
        self._marked_process_s = time.process_time()

    def was_passed_over(self) -> bool:
        """Return whether other threads of the process ran since the mark, and hardly this one."""
        elapsed_s, own_s, others_s = self._since_mark()
        return elapsed_s > 3 * _HAND_OVER_S and own_s < elapsed_s / 2 < others_s

    def state(self) -> int:
        """Return the thread's `sleep_state`. A busy one is spared /proc, which costs it the GIL."""
        elapsed_s, own_s, others_s = self._since_mark()
        if own_s > max(elapsed_s - _HAND_OVER_S, 0.8 * elapsed_s):
            return stacks.RUNNING
        state = sleep_state(self._task)
        # Where a virtual core wakes slowly, the thread may still be waiting for the sampler's GIL.
        if state == stacks.LOCKED and own_s > max(elapsed_s / 4, 2 * others_s):
            time.sleep(_SLOW_WAKE_S)
            if self._since_mark()[1] > own_s:
                return stacks.RUNNING
        return state

    def _since_mark(self) -> tuple[float, float, float]:
        """Return seconds of wall time, of the thread's CPU, and of the other threads' CPU."""
        marked_s, marked_cpu_s = self._mark
        own_s = (self.cpu_s() or 0) - (marked_cpu_s or 0)
        others_s = time.process_time() - self._marked_process_s - own_s
        return perf_counter() - marked_s, own_s, others_s

    def cpu_s(self) -> float | None:
        try:
            return None if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        except OSError:  # the thread has ended
            return None

    def read(self) -> tuple[float, float, float, float | None]:
        """Return seconds of wall time, thread CPU, process CPU and queueing. Call on the thread."""
        _, delay_s = scheduler_times_s(self._task) or (None, None)
        return perf_counter(), time.thread_time(), time.process_time(), delay_s


class CpuUse:
    """Sums the differences between pairs of `ThreadClocks` readings."""

    def __init__(self) -> None:
        self._sums: list[float | None] = [0.0, 0.0, 0.0, 0.0]

    def add(self, start: tuple[float | None, ...], end: tuple[float | None, ...]) -> None:
        self._sums = [
            None if total is None or first is None or last is None else total + last - first
            for total, first, last in zip(self._sums, start, end)
        ]

    def as_json(self) -> dict[str, float | None]:
        return dict(zip(("wall_s", "thread_s", "process_s", "queued_s"), self._sums))


class Sampler:
    """A thread that samples often while the job is young, then five times a second."""

    def __init__(
        self,
        clocks: ThreadClocks,
        on_sample: Callable[[stacks.RawStack, float], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._clocks = clocks
        self._aged_s = perf_counter()
        self._lead_s = _LEAD_S
        self._counts = (0.0, 0.0)
        self._on_sample = on_sample
        self._on_tick = on_tick
        self._random = random.Random()  # never the job's generator
        self._keep_going = _thread.allocate_lock()
        self._alive = _thread.allocate_lock()
        self._keep_going.acquire()
        self._alive.acquire()
        # Not a threading.Thread, which the job would see among its own.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._keep_going.release()
        self._alive.acquire(timeout=5)

    def _run(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while safely(self._sample_once):
                pass
        finally:
            self._alive.release()

    def _sample_once(self) -> bool:
        now_s = perf_counter()
        settling_s = _SETTLING_S if self._clocks.wants_samples else _QUICK_SETTLING_S
        self._clocks.settled += (now_s - self._aged_s) / settling_s
        self._aged_s = now_s
        mean_gap_s = min(_FIRST_GAP_S + _LAST_GAP_S * self._clocks.settled, _LAST_GAP_S)
        # Gaps with no memory cannot fall in step with the loop, even where the GIL delays samples.
        gap = min(self._random.expovariate(1), 3)
        if self._clocks.feeds_gpu:  # fairly even ones miss fewer of the device's idle moments
            gap = self._random.uniform(0.5, 1.5)
        due_s = now_s + mean_gap_s * gap
        wake_s = max(due_s - self._lead_s, now_s)
        if self._stopped_by(wake_s):
            return False
        usual_s, waited_s = sys.getswitchinterval(), perf_counter() - wake_s
        self._lead_s = max(_LEAD_KEPT_SHARE * self._lead_s, _LEAD_S)
        if waited_s > _LEAD_S and self._was_starved(waited_s, usual_s):
            self._lead_s = max(self._lead_s, 2 * waited_s)
            if perf_counter() > due_s:  # the job is now at whichever call let this thread in
                self._counts = self._read_counts()
                self._on_tick()
                return True
        sys.setswitchinterval(_QUICK_SWITCH_S)
        quick_s = sys.getswitchinterval()
        try:
            if self._stopped_by(due_s - _LEAD_S):
                return False
            self._clocks.mark()
            if self._stopped_by(due_s):
                return False
            raw_stack = stacks.capture_thread(self._clocks.ident)
            # Native code that holds the GIL delays the sample, and owns the delay.
            weight_s = mean_gap_s + max(perf_counter() - due_s, 0)
            self._on_sample(raw_stack, weight_s)
            self._counts = self._read_counts()  # from here on, this thread can be starved again
        finally:
            if sys.getswitchinterval() == quick_s:
                sys.setswitchinterval(usual_s)
        self._on_tick()
        return True

    def _was_starved(self, waited_s: float, interval_s: float) -> bool:
        """Return whether the job's thread kept the GIL by letting go of it often and briefly.

        Each such moment wakes a waiter too late, and restarts its switch interval. Native code
        that holds the GIL wakes it only once in each interval.
        """
        sleeps, cpu_s = (now - then for now, then in zip(self._read_counts(), self._counts))
        return cpu_s > waited_s / 2 and sleeps > waited_s / interval_s + _SPARE_SLEEPS

    def _read_counts(self) -> tuple[float, float]:
        """Return how often this thread has slept, and the CPU seconds of the job's thread."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, self._clocks.cpu_s() or 0

    def _stopped_by(self, deadline_s: float) -> bool:
        return self._keep_going.acquire(timeout=max(deadline_s - perf_counter(), 0))
