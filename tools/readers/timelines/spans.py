"""Holds one process's spans in columns of 25 bytes a span, with their roles and intervals."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker.tools.evidence.timeline import TracedStage
from stoker.tools.readers.timelines.roles import Role

Times = NDArray[np.int64]
# Beyond any moment, with room left to subtract one from another.
FOREVER_NS = 2**61
_ROWS_AT_ONCE = 2**18

_MAX_NAME_CHARS = 240
_MAX_LABELS = 500_000
_TYPES = (np.int32, np.uint8, np.int64, np.int64, np.int64, np.int64)


@dataclass(frozen=True, eq=False)
class Intervals:
    """A set of moments, as sorted half-open intervals in ns. None is empty, and no two touch."""

    starts: Times
    ends: Times

    @classmethod
    def of(cls, starts: ArrayLike, ends: ArrayLike, bridge_ns: int = 0) -> "Intervals":
        """Returns the union of spans in any order. Holes of up to `bridge_ns` are filled."""
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        real = last > first
        # Which end belongs to which start makes no difference to a union.
        first, last = _sorted(first[real]), _sorted(last[real])
        edges = np.ones(len(first) + 1, bool)
        edges[1:-1] = first[1:] - last[:-1] > bridge_ns
        return cls(first[edges[:-1]], last[edges[1:]])

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Intervals") -> "Intervals":
        if not self or not other:
            return self or other
        return Intervals.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __and__(self, other: "Intervals") -> "Intervals":
        # Both hold wherever two have begun before the earlier of them ends.
        first = _sorted(np.append(self.starts, other.starts))[1:]
        last = _sorted(np.append(self.ends, other.ends))[:-1]
        both = first < last
        return Intervals(first[both], last[both])

    def __sub__(self, other: "Intervals") -> "Intervals":
        if not self or not other:
            return self
        holes = Intervals(np.append(-FOREVER_NS, other.ends), np.append(other.starts, FOREVER_NS))
        return self & holes

    @property
    def seconds(self) -> float:
        return int((self.ends - self.starts).sum()) / 1e9

    def overlap_ns(self, starts: Times, ends: Times) -> Times:
        """Returns how much of each span lies in the set."""
        if not self:
            return np.zeros(len(starts), np.int64)
        sums_ns = np.append(0, np.cumsum(self.ends - self.starts))
        overlap_ns = np.empty(len(starts), np.int64)
        for first in range(0, len(starts), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            overlap_ns[rows] = self._before_ns(ends[rows], sums_ns)
            overlap_ns[rows] -= self._before_ns(starts[rows], sums_ns)
        return overlap_ns

    def holds(self, moments: Times) -> NDArray[np.bool_]:
        begun = np.searchsorted(self.starts, moments, "right")
        inside: NDArray[np.bool_] = begun != np.searchsorted(self.ends, moments, "right")
        return inside

    def _before_ns(self, moments: Times, sums_ns: Times) -> Times:
        begun = np.searchsorted(self.starts, moments)
        unfinished_ns = np.maximum(self.ends[begun - 1] - moments, 0) * (begun > 0)
        before_ns: Times = sums_ns[begun] - unfinished_ns
        return before_ns


def _sorted(times: Times) -> Times:
    """Sorts times in place. They come in long runs, which a stable sort merges in linear time."""
    times.sort(kind="stable")
    return times


NEVER = Intervals.of([], [])


class Label(NamedTuple):
    role: Role
    name: str
    # A thread's number on the host, or a device's index.
    track: int


class _Columns(NamedTuple):
    label: NDArray[np.int32]
    role: NDArray[np.uint8]
    starts: Times
    ends: Times
    # Few spans have a detail, so only those that do are listed.
    detailed_rows: Times
    details: Times


@dataclass(frozen=True, eq=False)
class Spans:
    """A choice of rows from columns that all choices share. A column is copied when it is read."""

    labels: Sequence[Label]
    _columns: _Columns
    _rows: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: NDArray[Any]) -> "Spans":
        return Spans(self.labels, self._columns, self._rows[rows])

    @property
    def label(self) -> NDArray[np.int32]:
        return self._columns.label[self._rows]

    @property
    def role(self) -> NDArray[np.uint8]:
        return self._columns.role[self._rows]

    @property
    def starts(self) -> Times:
        return self._columns.starts[self._rows]

    @property
    def ends(self) -> Times:
        return self._columns.ends[self._rows]

    @property
    def detail(self) -> Times:
        """A copy's bytes, or one more than the number of an operator's call stack. Else 0."""
        rows, details = self._columns.detailed_rows, self._columns.details
        if not len(rows):
            return np.zeros(len(self), np.int64)
        places = np.minimum(np.searchsorted(rows, self._rows), len(rows) - 1)
        return np.where(rows[places] == self._rows, details[places], 0)

    def of(self, *roles: Role) -> "Spans":
        wanted = np.zeros(len(Role), bool)
        wanted[list(roles)] = True
        return self[wanted[self.role]]

    def on(self, *tracks: int) -> "Spans":
        wanted = np.array([label.track in tracks for label in self.labels], bool)
        return self[wanted[self.label]]

    def named(self, pattern: str) -> "Spans":
        wanted = np.zeros(len(self.labels), bool)
        for number in np.flatnonzero(np.bincount(self.label)).tolist():
            wanted[number] = bool(re.search(pattern, self.labels[number].name))
        return self[wanted[self.label]]

    def during(self, window: Intervals) -> "Spans":
        starts = self.starts  # old traces round short spans down to no length
        return self[window.overlap_ns(starts, np.maximum(self.ends, starts + 1)) > 0]

    def in_order(self) -> "Spans":
        """Returns the spans by their start, each before those that it encloses."""
        return self[np.lexsort((-self.ends, self.starts))]

    def outermost(self) -> "Spans":
        ordered = self.in_order()
        reach = np.maximum.accumulate(ordered.ends)
        return ordered[np.flatnonzero(np.diff(reach, prepend=reach[:1] - 1))]

    @property
    def durations(self) -> Times:
        return self.ends - self.starts

    def covered(self, bridge_ns: int = 0) -> Intervals:
        return Intervals.of(self.starts, self.ends, bridge_ns)

    def name(self, row: int) -> str:
        return self.labels[int(self._columns.label[self._rows[row]])].name

    def counts(self) -> Iterator[tuple[Label, int]]:
        counts = np.bincount(self.label).tolist()
        return ((label, count) for label, count in zip(self.labels, counts, strict=False) if count)

    def tracks(self) -> list[int]:
        return sorted({label.track for label, _ in self.counts()})


class SpanTable:
    """Gathers spans a batch at a time."""

    def __init__(self) -> None:
        self._numbers: dict[Label, int] = {}
        self._roles = bytearray()
        # These grow in place, where joining batches would take twice the memory.
        self._columns = [bytearray() for _ in _TYPES]
        self._count = 0

    def number(self, role: Role, name: str, track: int) -> int:
        label = Label(role, name[:_MAX_NAME_CHARS], track)
        if len(self._roles) >= _MAX_LABELS and role != Role.STEP and label not in self._numbers:
            label = Label(role, "(other names)", track)
        if label not in self._numbers:
            self._numbers[label] = len(self._roles)
            self._roles.append(role)
        return self._numbers[label]

    def add(self, labels: NDArray[np.int32], starts: Times, ends: Times, details: Times) -> None:
        roles = np.array(self._roles, np.uint8)[labels]
        kept = (roles != Role.IGNORED) & (ends >= starts)
        detailed = np.flatnonzero(details[kept])
        batch: list[NDArray[Any]] = [labels[kept], roles[kept], starts[kept], ends[kept]]
        batch += [self._count + detailed, details[kept][detailed]]
        for column, values, kind in zip(self._columns, batch, _TYPES, strict=True):
            column += values.astype(kind, copy=False).tobytes()
        self._count += len(batch[0])

    def finish(self) -> Spans:
        columns = _Columns._make(map(np.frombuffer, self._columns, _TYPES))
        return Spans(list(self._numbers), columns, np.arange(self._count, dtype=np.int32))


@dataclass(frozen=True, kw_only=True)
class TensorFlow:
    """What a TensorFlow profile tells, and spans alone do not."""

    # All that run the model. The first has the steps, and the waits for a batch.
    threads: Sequence[int]
    batch_starts: Times
    uses_device: bool
    # So many of the stages that are to blame for these moments.
    blame: Callable[[Intervals, int], list[TracedStage]]


@dataclass(frozen=True, kw_only=True)
class Process:
    """What any format says of one process."""

    source: str
    spans: Spans
    host: str = ""
    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    # What was taken off the file's times.
    origin_s: float = 0
    device_names: dict[int, str] = field(default_factory=dict)
    call_stacks: Sequence[str] = ()
    gaps: Sequence[str] = ()
    tensorflow: TensorFlow | None = None


def innermost(spans: Spans) -> tuple[Times, Times, Times]:
    """Returns, for one thread's spans in order, their parents and which is innermost when.

    Returns parents, edges, and a row for each pair of neighbouring edges. No span is row -1.
    """
    parents: list[int] = []
    edges: list[int] = []
    rows: list[int] = []
    open_spans: list[tuple[int, int]] = []

    def close(limit_ns: int) -> None:
        edges.append(min(open_spans.pop()[1], limit_ns))
        rows.append(open_spans[-1][0] if open_spans else -1)

    for row, (start, end) in enumerate(
        zip(spans.starts.tolist(), spans.ends.tolist(), strict=True)
    ):
        # Rounding makes neighbours overlap a little, so the middle decides what encloses what.
        while open_spans and 2 * open_spans[-1][1] <= start + end:
            close(start)
        parent, parent_end = open_spans[-1] if open_spans else (-1, end)
        parents.append(parent)
        open_spans.append((row, min(end, parent_end)))
        edges.append(start)
        rows.append(row)
    while open_spans:
        close(open_spans[-1][1])
    return np.array(parents, np.int64), np.array(edges, np.int64), np.array(rows[:-1], np.int64)
