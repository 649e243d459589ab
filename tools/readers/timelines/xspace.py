"""Decodes TensorFlow's profile, and finds which tf.data stage training was waiting for.

The file has planes (the host, each device) of lines (threads, streams). A stage's span is one
request for its next element, and is named by the path to it, as in Iterator::Root::Prefetch::Map.
Stages run in many threads, so a span's length says little. The wait is instead followed upstream,
for as long as each stage is itself waiting for its input.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from stoker.tools.errors import StokerError
from stoker.tools.evidence.timeline import TracedStage
from stoker.tools.protobufs import declare
from stoker.tools.readers.content import unpacked
from stoker.tools.readers.timelines.spans import FOREVER_NS, Intervals, Times

MAX_BYTES = 10**9

# Text is taken as bytes, since it need not be UTF-8. So are lines, which are decoded one at a
# time: a decoded line takes several times its size.
MESSAGES = declare(
    Space={
        "planes": (1, "repeated Plane"),
        "errors": (2, "repeated bytes"),
        "warnings": (3, "repeated bytes"),
        "hostnames": (4, "repeated bytes"),
    },
    Plane={
        "name": (2, "bytes"),
        "lines": (3, "repeated bytes"),
        "event_names": (4, "repeated Entry"),
        "stat_names": (5, "repeated Entry"),
        "stats": (6, "repeated Stat"),
    },
    Entry={"key": (1, "int64"), "value": (2, "Named")},
    Named={"name": (2, "bytes")},
    Line={"name": (2, "bytes"), "timestamp_ns": (3, "int64"), "events": (4, "repeated Event")},
    Event={
        "key": (1, "int64"),
        "offset_ps": (2, "int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, "repeated Stat"),
    },
    Stat={
        "key": (1, "int64"),
        "unsigned": (3, "uint64"),
        "signed": (4, "int64"),
        "text": (5, "bytes"),
        # The key of a stat's name that serves as the text.
        "reference": (7, "uint64"),
    },
)

_Path = tuple[str, ...]
_WRAPPERS = ("Root", "Model", "Prefetch", "Options", "PrivateThreadPool", "MaxIntraOpParallelism")
_RUNS_AHEAD = re.compile("Prefetch|Parallel|MapAndBatch|DataService")
_MAX_STAGES = 500


class Events(NamedTuple):
    """The events of one name on one line."""

    name: str
    rows: Times
    starts: Times
    ends: Times


class Line(NamedTuple):
    name: str
    by_name: list[Events]
    messages: Any


def _text(content: bytes) -> str:
    return content.decode(errors="replace")


def _names(entries: Any) -> dict[int, str]:
    return {entry.key: _text(entry.value.name) for entry in entries}


def covered(events: list[Events]) -> Intervals:
    none = np.empty(0, np.int64)
    return Intervals.of(
        np.concatenate([none, *(each.starts for each in events)]),
        np.concatenate([none, *(each.ends for each in events)]),
    )


class Plane:
    def __init__(self, message: Any) -> None:
        self.name = _text(message.name)
        self.message = message
        self._event_names = _names(message.event_names)
        self._stat_names = _names(message.stat_names)

    def stats(self, owner: Any) -> dict[str, str]:
        """Returns the statistics of an event's message, or of the plane's own, by name."""
        return {self._stat_names.get(stat.key, ""): self._value(stat) for stat in owner.stats}

    def _value(self, stat: Any) -> str:
        if stat.reference:
            return self._stat_names.get(stat.reference, "")
        return _text(stat.text) or str(stat.signed or stat.unsigned)

    def lines(self) -> Iterator[Line]:
        for content in self.message.lines:
            line = MESSAGES["Line"].FromString(content)
            if not line.events or abs(line.timestamp_ns) >= FOREVER_NS * 0.99:
                continue
            events = line.events
            keys, offsets_ps, lengths_ps = np.fromiter(
                map(attrgetter("key", "offset_ps", "duration_ps"), events),
                np.dtype((np.int64, 3)),
                len(events),
            ).T
            starts = line.timestamp_ns + offsets_ps // 1000
            ends = starts + np.maximum(lengths_ps, 0) // 1000
            order = np.argsort(keys, kind="stable")
            by_name = [
                Events(
                    self._event_names.get(int(keys[rows[0]]), ""), rows, starts[rows], ends[rows]
                )
                for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
            ]
            yield Line(_text(line.name), by_name, events)


class Space(NamedTuple):
    host: str
    planes: list[Plane]
    complaints: list[str]


@contextmanager
def open_space(path: Path, name: str) -> Iterator[Space]:
    """Opens a profile. Damage becomes a StokerError, wherever in the block it is found."""
    try:
        message = MESSAGES["Space"].FromString(_content(path, name))
        yield Space(
            host=_text(next(iter(message.hostnames), b"")),
            planes=list(map(Plane, message.planes)),
            complaints=list(map(_text, [*message.errors, *message.warnings])),
        )
    except DecodeError as error:
        raise StokerError(
            f"{name} is cut off or damaged: it is no whole TensorFlow profile. Copy it again."
        ) from error


def _content(path: Path, name: str) -> bytes:
    with unpacked(path, name) as file:
        is_too_large = path.stat().st_size > MAX_BYTES
        content = b"" if is_too_large else file.read(MAX_BYTES + 1)
    if is_too_large or len(content) > MAX_BYTES:
        raise StokerError(
            f"{name} is over the limit of {MAX_BYTES / 10**9:g} GB for a TensorFlow profile. "
            "Profile fewer steps: ten are enough."
        )
    if not content:
        raise StokerError(f"{name} is empty. Was the job killed before the profiler stopped?")
    return content


@dataclass
class _Stage:
    spans: list[Events] = field(default_factory=list)
    longest_ns: int = 0
    parallelism: int | None = None
    ordered: bool | None = None


def _only_passes_on(path: _Path) -> bool:
    """Returns whether a stage only passes elements on, as a Generator outside a FlatMap does."""
    return path[-1] in _WRAPPERS or (path[-1] == "Generator" and path[-2:-1] != ("FlatMap",))


class Stages:
    def __init__(self) -> None:
        self._stages: dict[_Path, _Stage] = defaultdict(_Stage)
        self._operations: dict[str, list[Events]] = defaultdict(list)

    def add_stage(self, events: Events, stats: dict[str, str]) -> None:
        path = tuple(re.sub(r"\[\d+\]", "", events.name).split("::")[1:])
        if len(self._stages) >= _MAX_STAGES and path not in self._stages:
            return
        stage = self._stages[path]
        stage.spans.append(events)
        stage.longest_ns = max(stage.longest_ns, int((events.ends - events.starts).max()))
        if re.fullmatch(r"[1-9]\d{0,5}", parallelism := stats.get("parallelism", "")):
            stage.parallelism = int(parallelism)
        elif not _RUNS_AHEAD.search(path[-1]):
            stage.parallelism = 1
        stage.ordered = {"true": True, "false": False}.get(stats.get("deterministic", ""))

    def add_operation(self, kind: str, events: Events) -> None:
        self._operations[kind].append(events)

    def blame(self, waiting: Intervals, top: int) -> list[TracedStage]:
        """Returns the stages that training waited for during those moments, costliest first."""
        active = {path: covered(stage.spans) for path, stage in self._stages.items()}
        waiting = self._fully_recorded(waiting, active) or waiting
        blocking: dict[_Path, Intervals] = {}
        own: dict[_Path, Intervals] = {}
        for path in sorted(active, key=len):
            upwards = (path[:depth] for depth in range(len(path) - 1, 0, -1))
            consumer = next((each for each in upwards if each in blocking), ())
            own[path] = blocking[path] = blocking.get(consumer, waiting) & active[path]
            if consumer:
                own[consumer] -= blocking[path]
        own = {
            path: moments for path, moments in own.items() if moments and not _only_passes_on(path)
        }
        # Branches of a zip, or two pipelines, may be at work at once.
        whole_s = max(waiting.seconds, sum(moments.seconds for moments in own.values()))
        operations = {kind: covered(spans) for kind, spans in self._operations.items()}
        paths = sorted(own, key=lambda path: -own[path].seconds)[:top]
        return [
            self._describe(path, len(blocking[path]), own[path], whole_s, operations)
            for path in paths
        ]

    def _fully_recorded(self, waiting: Intervals, active: dict[_Path, Intervals]) -> Intervals:
        """Requests that were under way as profiling began or ended are not in the file."""
        first, last = -FOREVER_NS, FOREVER_NS
        for path, moments in active.items():
            reach_ns = 2 * self._stages[path].longest_ns
            if waiting and moments and moments.starts[0] - waiting.starts[0] <= reach_ns:
                first = max(first, int(moments.starts[0]))
            if waiting and moments and waiting.ends[-1] - moments.ends[-1] <= reach_ns:
                last = min(last, int(moments.ends[-1]))
        return waiting & Intervals.of([first], [last])

    def _describe(
        self,
        path: _Path,
        waits: int,
        own: Intervals,
        whole_s: float,
        operations: dict[str, Intervals],
    ) -> TracedStage:
        stage = self._stages[path]
        shares = {kind: (own & each).seconds / own.seconds for kind, each in operations.items()}
        costliest = max(filter(shares.get, shares), key=shares.__getitem__, default=None)
        return TracedStage(
            name=path[-1],
            consumers=[name for name in reversed(path[:-1]) if name not in ("Root", "Model")],
            waits=waits,
            wait_share=own.seconds / whole_s,
            runs_ahead=any(map(_RUNS_AHEAD.search, path)),
            parallelism=stage.parallelism,
            ordered=stage.ordered,
            operation=costliest,
            operation_share=shares[costliest] if costliest else None,
        )
