"""Times one trial's steps, and knows when it has enough. It counts, and never reads a clock to
decide: every rank must stop at the same batch."""

from __future__ import annotations

import sys
from collections import deque
from time import perf_counter
from typing import Any


class Moment:
    """When the host got somewhere or, on a GPU, when the device had done all that came before."""

    def __init__(self, event: Any) -> None:
        self.event = event
        self.seconds: float | None = None if event else perf_counter()


class Clock:
    """Gives moments on the host's clock, or on a GPU's without waiting for it."""

    def __init__(self) -> None:
        # That of the job's loss, if it is a GPU.
        self.device: Any = None
        self._origin: tuple[Any, float] | None = None
        self._unread: deque[Moment] = deque()

    def now(self) -> Moment:
        if self.device is None or sys.modules["torch"].cuda.is_current_stream_capturing():
            return Moment(None)
        if self._origin is None:  # it ties the device's clock to the host's
            self.drain()
            self._origin = self._event(), perf_counter()
        self._unread.append(Moment(self._event()))
        return self._unread[-1]

    def drain(self) -> None:
        if self.device is not None:
            sys.modules["torch"].cuda.synchronize(self.device)

    def read(self) -> None:
        """Fills in the seconds of each moment that the device has reached."""
        if not self._unread or sys.modules["torch"].cuda.is_current_stream_capturing():
            return
        while self._origin and self._unread and self._unread[0].event.query():
            moment = self._unread.popleft()
            moment.seconds = self._origin[1] + self._origin[0].elapsed_time(moment.event) / 1000
            moment.event = None

    def _event(self) -> Any:
        cuda = sys.modules["torch"].cuda
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self.device))
        return event


class _Step:
    def __init__(self, position: int, waits: list[tuple[Moment, Moment]]) -> None:
        # Its place since the workers or the pass began.
        self.position = position
        self.waits = waits
        self.delivered = waits[-1][1]
        self.ended: Moment | None = None


class Stopwatch(Clock):
    def __init__(self, request: dict[str, Any]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.first_wait_s: float | None = None
        self._request = request
        self._position = self._steady = 0
        self._pass_starts: list[int] = []
        self._is_in_step = False
        self._waits: list[tuple[Moment, Moment]] = []
        self._host_wait_s = 0.0
        # For each pass that ended: its last two steps, its last waits, and the next one's start.
        self._pass_ends: list[tuple[list[_Step], list[tuple[Moment, Moment]], Moment]] = []

    def end_pass(self) -> None:
        if self._position == 1 and self._is_in_step:  # next(iter(loader)) at every step
            self.end_step()
        elif self._position and len(self.steps) > 1:
            self._pass_ends.append((self.steps[-2:], list(self._waits), self.now()))

    def begin_pass(self) -> None:
        self._position = 0
        self.lose_track()

    def lose_track(self) -> None:
        """What follows this batch is not a step's work: validation, or whatever ends an epoch."""
        self._is_in_step = False

    def end_step(self) -> None:
        if not self._is_in_step:
            return
        self.steps[-1].ended, self._is_in_step = self.now(), False
        # Work that was queued during warm-up would hide the first waits.
        if self._position == self._request["skipped"] - 1 and not self._request["whole_passes"]:
            self.drain()

    def begin_wait(self) -> None:
        self._asked, self._asked_s = self.now(), perf_counter()

    def end_wait(self) -> None:
        self._waits.append((self._asked, self.now()))
        self._host_wait_s += perf_counter() - self._asked_s

    def deliver(self, counts: bool) -> None:
        self.first_wait_s = self.first_wait_s or self._host_wait_s
        if counts:
            if not self._position and self.steps:
                self._pass_starts.append(len(self.steps))
            if self._position >= self._request["skipped"]:
                self._steady += 1
            self.steps.append(_Step(self._position, self._waits))
            self._is_in_step = True
        self._waits = []
        self._position += 1

    @property
    def has_enough(self) -> bool:
        starts, wanted = self._pass_starts, self._request["timed"]
        if len(starts) > 1 and starts[-1] - starts[0] >= wanted:
            return True
        return not self._request["whole_passes"] and self._steady >= wanted

    def as_json(self) -> dict[str, Any]:
        """Returns the times of what the device has finished."""
        self.read()
        between_s = [
            _seconds([(last.delivered, begun)])
            - _seconds(waits)
            - (_rest_s(last) or _rest_s(before) or 0)
            for (before, last), waits, begun in self._pass_ends
            if begun.seconds
        ]
        return {
            "steps": [
                (step.position, _seconds(step.waits), _rest_s(step))
                for step in self.steps
                if step.delivered.seconds
            ],
            "between_passes_s": [max(seconds, 0) for seconds in between_s],
            "first_wait_s": self.first_wait_s,
        }


def _seconds(spans: list[tuple[Moment, Moment]]) -> float:
    return sum((end.seconds or 0) - (start.seconds or 0) for start, end in spans)


def _rest_s(step: _Step) -> float | None:
    return _seconds([(step.delivered, step.ended)]) if step.ended and step.ended.seconds else None
