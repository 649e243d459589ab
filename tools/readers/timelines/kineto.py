"""Reads PyTorch profiler traces: Kineto's, and those of the autograd profiler before it.

The JSON is decoded a block at a time, so that memory does not follow its size. The list of events
is cut where one seems to end. A cut inside a string or a nested list cannot decode, so a piece
that does decode was cut rightly; one that does not waits for the next block.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from stoker.tools.errors import StokerError
from stoker.tools.readers.content import BLOCK_BYTES, check_size, unpacked
from stoker.tools.readers.timelines import roles
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import FOREVER_NS, Process, SpanTable

# For one event, and for what stands before or after the events.
MAX_PIECE_BYTES = 32 * 2**20

_NEAR_BYTES = 2**14
_EVENTS_BEGIN = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BOUNDARIES = (
    re.compile(rb'(?s:.*)\}\s*(,)\s*\{[^{}]*"ph"'),
    re.compile(rb"(?s:.*)\}\s*(,)\s*\{"),
)

_Id = int | str | None
_Key = tuple[str | None, str | None, _Id, _Id]

# By category in lower case, or by process where the autograd profiler wrote no category.
_ROLE_OF: dict[str, Callable[[str], Role]] = {
    **dict.fromkeys(("cpu_op", "operator", "user_annotation"), roles.host_role),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), roles.call_role),
    **dict.fromkeys(("kernel", "cuda functions"), roles.kernel_role),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), roles.copy_role),
    **dict.fromkeys(("gpu_memset", "memset"), lambda _: Role.MEMSET),
    "python_function": lambda _: Role.PYTHON,
    # In 2020 operators had no "aten::".
    "cpu functions": lambda name: (
        Role.OPERATOR if re.fullmatch("[a-z0-9_]+", name) else roles.host_role(name)
    ),
}
_WITH_DETAIL = (*roles.COPIES, Role.LOADER, Role.COPY_OPERATOR)
_READS_BACK = ("aten::item", "aten::is_nonzero", "aten::nonzero")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# In the file's own name, or as the whole name of its folder.
_RANK_IN_NAME = re.compile(
    r".*(?:(?<![a-z0-9])rank[-_=]?|(?:^|/)worker)(\d{1,6})(?!\d)[^/]*$"
    r"|(?:.*/)?rank[-_=]?(\d{1,6})/[^/]*$",
    re.IGNORECASE,
)
_MAX_CACHED_KEYS = 100_000


class Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: Raw = Raw()


class _Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class _DeviceProperties(Struct):
    id: int = 0
    name: str = ""


class Trace(Struct):
    events: list[Event] = field(name="traceEvents")
    distributed: _Distributed | None = field(name="distributedInfo", default=None)
    devices: list[_DeviceProperties] | None = field(name="deviceProperties", default=None)
    host_name: str | None = None


_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_document = msgspec.json.Decoder(Trace | list[Event], strict=False).decode


def read_events(path: Path, name: str, take: Callable[[list[Event]], None]) -> Trace:
    """Hands the events to `take` in batches, and returns what surrounds them."""
    try:
        return _decode_blocks(_blocks(path, name), name, take)
    except RecursionError as error:
        raise StokerError(f"{name} nests its JSON too deeply: over 500 levels.") from error
    except UnicodeError as error:
        raise StokerError(
            f"{name} has bytes that are not valid text ({error}). Export the trace again."
        ) from error
    except msgspec.DecodeError as error:
        # Its positions count from a piece's start, so they would mislead.
        cause = re.sub(r" \(byte \d+\)|(?<=\[)\d+(?=\])", "", str(error))
        if "truncated" in cause:
            raise StokerError(
                f"{name} is cut off: its JSON ends early. Let the profiler finish writing, "
                "or copy the file again."
            ) from error
        raise StokerError(f"{name} is not a valid trace ({cause}). Export it again.") from error


def _blocks(path: Path, name: str) -> Iterator[bytes]:
    with unpacked(path, name) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        stream: Any = file if encoding == "utf-8" else codecs.EncodedFile(file, "utf-8", encoding)
        while block := stream.read(BLOCK_BYTES):
            check_size(file.tell(), name)
            yield block


def _decode_blocks(
    blocks: Iterator[bytes], name: str, take: Callable[[list[Event]], None]
) -> Trace:
    opening = b""
    pending = bytearray()
    fault: str | None = None
    for block in blocks:
        pending += block
        if not opening:
            if pending.lstrip()[:1] not in b"{[":
                raise StokerError(f"{name} has other text before its JSON. Remove that text.")
            if begin := _EVENTS_BEGIN.search(pending):
                opening = bytes(pending[: begin.end() - 1]) + b"["
                del pending[: begin.end() - 1]
        # From here on `pending` starts with the list's bracket.
        if opening and (cut := _last_boundary(pending, len(block))):
            pending[cut] = ord("]")
            try:
                take(_decode_events(memoryview(pending)[: cut + 1]))
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError as error:
                fault, pending[cut] = str(error), ord(",")
            else:
                fault, pending = None, bytearray(b"[") + pending[cut + 1 :]
        if len(pending) > MAX_PIECE_BYTES:
            if fault:
                raise msgspec.DecodeError(fault)
            raise StokerError(
                f"{name} has over {MAX_PIECE_BYTES // 2**20} MiB in one event, or outside its "
                "list of events, which is past the limit."
            )
    rest = _decode_document(opening[:-1] + pending)
    document = rest if isinstance(rest, Trace) else Trace(rest)
    take(document.events)
    return document


def _last_boundary(pending: bytearray, fresh_bytes: int) -> int | None:
    """Returns the place of a late comma that seems to part two events."""
    for reach_bytes, boundary in product((min(_NEAR_BYTES, fresh_bytes), fresh_bytes), _BOUNDARIES):
        if match := boundary.match(pending, max(len(pending) - reach_bytes, 0)):
            return match.start(1)
    return None


class _Arguments(msgspec.Struct):
    bytes: int = 0
    call_stack: str = msgspec.field(name="Call stack", default="")


_decode_arguments = msgspec.json.Decoder(_Arguments, strict=False).decode
_key_of = attrgetter("cat", "name", "pid", "tid")


class _Reader(dict[_Key, int]):
    """Maps what an event says of itself to its label's number."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self.table = SpanTable()
        self.threads: dict[tuple[str, str], int] = {}
        self.call_stacks: dict[str, int] = {}
        self.origin_us: float | None = None
        self.timed_by_events = False
        self._detailed: set[int] = set()

    def __missing__(self, key: _Key) -> int:
        category, name, pid, tid = key
        name = _ADDRESS.sub("", name or "")
        role_of = _ROLE_OF.get(
            str(pid if pid in ("CPU functions", "CUDA functions") else category).lower()
        )
        role = role_of(name) if role_of else Role.IGNORED
        if role in roles.ON_DEVICE:
            self.timed_by_events |= pid == "CUDA functions"
            track = _number(tid if pid == "CUDA functions" else pid)
        else:
            track = self.threads.setdefault((str(pid), str(tid)), len(self.threads))
        number = self[key] = self.table.number(role, name if role else "", track)
        if role in _WITH_DETAIL or name in _READS_BACK:
            self._detailed.add(number)
        return number

    def take(self, events: list[Event]) -> None:
        self._tick()
        events = [event for event in events if event.ph == "X"]
        if len(self) > _MAX_CACHED_KEYS:  # Python's calls are named with their objects' addresses
            self.clear()
        labels = np.fromiter(map(self.__getitem__, map(_key_of, events)), np.int32, len(events))
        # Always microseconds: displayTimeUnit only tells a viewer how to show them.
        starts_us = np.array([event.ts for event in events], float)
        lengths_us = np.array([event.dur for event in events], float)
        sound = (np.abs(starts_us) < FOREVER_NS / 1000) & (np.abs(lengths_us) < 1e12)
        if not sound.any():
            return
        if self.origin_us is None:
            self.origin_us = float(starts_us[sound][0])
        details = np.zeros(len(events), np.int64)
        for row in np.flatnonzero(np.isin(labels, list(self._detailed))).tolist():
            details[row] = self._detail(events[row])
        starts = np.rint((starts_us[sound] - self.origin_us) * 1000).astype(np.int64)
        ends = starts + np.rint(lengths_us[sound] * 1000).astype(np.int64)
        self.table.add(labels[sound], starts, ends, details[sound])

    def _detail(self, event: Event) -> int:
        try:
            arguments = _decode_arguments(event.args)
        except msgspec.DecodeError:  # none, or not of the usual form
            return 0
        if arguments.call_stack:
            return self.call_stacks.setdefault(arguments.call_stack, len(self.call_stacks) + 1)
        return arguments.bytes if 0 < arguments.bytes < 2**50 else 0


def _number(text: _Id) -> int:
    digits = re.search(r"\d{1,9}", str(text))
    return int(digits[0]) if digits else 0


def rank_in_name(name: str) -> int | None:
    match = _RANK_IN_NAME.match(name)
    return int(match[1] or match[2]) if match else None


def read_process(path: Path, name: str, tick: Callable[[], None]) -> Process:
    reader = _Reader(tick)
    document = read_events(path, name, reader.take)
    spans = reader.table.finish()
    if not len(spans.of(Role.STEP, Role.LOADER, *roles.OPERATORS, *roles.ON_DEVICE)):
        raise StokerError(
            f"{name} is a trace with no PyTorch operators and no GPU work in it. "
            "Record some training steps with torch.profiler."
        )
    pids = [pid for pid, _ in reader.threads]
    working = {pids[track] for track in spans.of(*roles.OPERATORS, *roles.CALLS).tracks()}
    stepping = {pids[track] for track in spans.of(Role.STEP).tracks()}
    if len(working & stepping) > 1:
        raise StokerError(
            f"{name} holds the steps of {len(working & stepping)} processes, as a merged trace "
            "does. Give each rank's own file."
        )
    info = document.distributed
    gaps = [f"{name} times operators by CUDA events, which overstates the GPU's busy time."]
    return Process(
        source=name,
        spans=spans,
        host=document.host_name or "",
        pid=_number(min(working & stepping or working or stepping, default=None)),
        rank=info.rank if info and info.rank is not None and info.rank >= 0 else rank_in_name(name),
        world_size=info.world_size if info else None,
        origin_s=(reader.origin_us or 0) / 1e6,
        device_names={device.id: device.name for device in document.devices or ()},
        call_stacks=list(reader.call_stacks),
        gaps=gaps if reader.timed_by_events else [],
    )
