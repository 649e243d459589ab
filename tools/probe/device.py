"""Asks the GPU when it is idle, and times steps on its own clock. It never waits for the device.

An event completes when the work queued before it has. The time between the events on either side
of a wait is therefore the part of that wait in which the device had nothing to do. Other phases
also hold kernels, so each stack sample asks whether the stream is empty.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_MAX_UNREAD_STEPS = 2048
_LAST_READING_S = 2

# A name, and the events at its start and its end.
Span = tuple[Any, Any, Any]


class _Capture:
    """Whether a CUDA graph is being captured, which a query from any thread would spoil."""

    lock = threading.Lock()
    is_on = False


def note_capture(is_on: bool) -> None:
    with _Capture.lock:
        _Capture.is_on = is_on


class DeviceClock:
    """Times spans by CUDA events. It is made after a backward pass, so never initializes CUDA."""

    def __init__(self, device: Any) -> None:
        self.cuda = sys.modules["torch"].cuda
        self.device = device
        self.stream = self.cuda.current_stream(device)
        # While the host stages a copy, the stream may be empty, yet that time is the copy's.
        self.is_copying = False
        # Those of the present phase, each named by its stack and whether it was pinned.
        self.copies: list[Span] = []
        self._last_event: Any = None
        self._has_skipped = False
        self._unread: deque[tuple[list[Span], Any]] = deque(maxlen=_MAX_UNREAD_STEPS)
        uuid = getattr(self.cuda.get_device_properties(device), "uuid", None)
        self.uuid = str(uuid) if uuid else _visible_uuid(device.index or 0)

    def follow_current_stream(self) -> None:
        if not _Capture.is_on:
            self.stream = self.cuda.current_stream(self.device)

    def event(self) -> Any:
        """Returns an event behind all that is queued, or None while a graph is being captured."""
        if _Capture.is_on or self.cuda.is_current_stream_capturing():
            return None
        event = self.cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def end_span(self, phase: str, is_wanted: bool) -> list[Span]:
        """Returns the span that ends here, after its copies. One of several phases is "rest"."""
        if not is_wanted:
            self._has_skipped = True
            return []
        start, self._last_event = self._last_event, self.event()
        name, self._has_skipped = "rest" if self._has_skipped else phase, False
        copies, self.copies = self.copies, []
        if start is None or self._last_event is None:
            return []
        return [((name, *place), begun, ended) for place, begun, ended in copies] + [
            (name, start, self._last_event)
        ]

    def is_idle(self) -> bool:
        """Return whether the compute stream is empty. Called on the sampler's thread."""
        with _Capture.lock:
            return not (_Capture.is_on or self.is_copying) and bool(self.stream.query())

    def read_later(self, spans: list[Span], take: Callable[[dict[Any, float]], None]) -> None:
        """Gives `take` the seconds under each name, once the device has passed the spans."""
        self._unread.append((spans, take))
        self._read_passed()

    def read_rest(self) -> None:
        """Wait briefly for the unread steps, as the host may be many ahead when the job ends."""
        deadline_s = time.monotonic() + _LAST_READING_S
        while self._read_passed() and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def _read_passed(self) -> int:
        while self._unread and not _Capture.is_on:
            spans, take = self._unread[0]
            # Each one is asked, as the job may have changed its stream within the step.
            if not all(end.query() for *_, end in reversed(spans)):
                break
            self._unread.popleft()
            seconds: dict[Any, float] = {}
            for name, start, end in spans:
                seconds[name] = seconds.get(name, 0.0) + max(start.elapsed_time(end), 0) / 1000
            take(seconds)
        return len(self._unread)


def _visible_uuid(index: int) -> str | None:
    """Return a GPU's UUID from CUDA_VISIBLE_DEVICES, as torch gives none before 2.5."""
    name = "".join(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[index : index + 1])
    return name.strip()[4:] if name.strip().startswith(("GPU-", "MIG-")) else None
