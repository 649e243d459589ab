"""Times the copies from the host that hold up the compute stream.

A pinned copy returns at once, so only events can show its cost. One on another stream costs as
long as the compute stream then waits for that stream.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import stacks
from .hooks import around, safely
from .imports import transparent

# A smaller copy takes the device no longer than a launch does.
_LEAST_BYTES = 65536
_MAX_SPANS = 512


class Copies:
    """Wraps torch's copies and stream waits. `timeline` gives None off the training thread."""

    def __init__(self, timeline: Callable[[], Any]) -> None:
        self._timeline = timeline
        # By each side stream's handle, the name of the last copy on it.
        self._on_side_streams: dict[int, Any] = {}
        torch = sys.modules["torch"]
        for name in ("to", "cuda", "copy_"):
            self._wrap(torch.Tensor, name)
        around(torch.cuda.Stream, "wait_stream", self._begin_wait, self._end)
        around(torch.cuda.Stream, "wait_event", self._begin_wait, self._end)

    def _wrap(self, tensor_class: Any, name: str) -> None:
        original = getattr(tensor_class, name)
        plain = (tensor_class, sys.modules["torch"].nn.Parameter)
        overrides = sys.modules["torch"].overrides.has_torch_function

        @transparent
        def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            source = args[0] if name == "copy_" and args else tensor
            token = None
            if type(source) is tensor_class and not source.is_cuda:
                target = tensor if name == "copy_" else args[0] if args else kwargs.get("device")
                token = safely(self._begin_copy, source, "cuda" if name == "cuda" else target)
            # A subclass is handed the method that the class has now, and may not know this one.
            if hides := type(tensor) not in plain and overrides((tensor,)):
                setattr(tensor_class, name, original)
            try:
                return original(tensor, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if hides:
                    setattr(tensor_class, name, wrapper)
                if token:
                    safely(self._end, token, None)

        setattr(tensor_class, name, functools.wraps(original)(wrapper))

    def _begin_copy(self, source: Any, target: Any) -> Any:
        timeline = self._timeline()
        is_upload = type(target) is int or "cuda" in str(getattr(target, "device", target))
        if not (timeline and is_upload and source.numel() * source.element_size() >= _LEAST_BYTES):
            return None
        device, name = timeline.device, None
        if timeline.detail_weight:
            name = (stacks.here(), source.is_pinned())
        stream = device.cuda.current_stream(device.device)
        if stream.cuda_stream != device.stream.cuda_stream:
            self._on_side_streams[stream.cuda_stream] = name or self._on_side_streams.get(
                stream.cuda_stream
            )
            return None
        return self._begin(timeline, name)

    def _begin_wait(self, stream: Any, other: Any = None) -> Any:
        timeline = self._on_side_streams and self._timeline()
        if not timeline or timeline.device.is_copying:  # wait_stream() calls wait_event()
            return None
        if stream.cuda_stream != timeline.device.stream.cuda_stream:
            return None
        name = self._on_side_streams.get(getattr(other, "cuda_stream", -1))
        # An event does not tell its stream, and among ranks it is more often a collective's.
        if not hasattr(other, "cuda_stream") and not timeline.has_peers:
            name = next(iter(self._on_side_streams.values()))
        return self._begin(timeline, name)

    def _begin(self, timeline: Any, name: Any) -> Any:
        timeline.device.is_copying = True
        is_timed = name and timeline.detail_weight and len(timeline.device.copies) < _MAX_SPANS
        return timeline, name, timeline.device.event() if is_timed else None

    def _end(self, token: Any, _: BaseException | None) -> None:
        timeline, name, start = token
        if start is not None:
            timeline.device.copies.append((name, start, timeline.device.event()))
        timeline.device.is_copying = False
