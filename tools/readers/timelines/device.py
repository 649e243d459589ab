"""Measures a window's kernels, copies, syncs and idle gaps, with the Python stack behind each."""

import re
from collections import Counter, defaultdict
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stoker.tools.evidence.stacks import Frame, Stack
from stoker.tools.evidence.timeline import DeviceTime, DeviceUse, IdleGap, SyncPoint, Total
from stoker.tools.readers.frames import is_installed, starts_with_library
from stoker.tools.readers.timelines import roles
from stoker.tools.readers.timelines.phases import Phases, Steps
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import (
    FOREVER_NS,
    Intervals,
    Process,
    Spans,
    Times,
    innermost,
)

# Past this, the shortest calls' time stays with their callers.
MAX_CALLS = 500_000
_MAX_DEPTH = 128

_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_BUILT_IN = re.compile(r"<built-in (?:function|method) (\w*)(?: of (\S+) object)?")

_MAX_DEVICES = 64


@lru_cache(maxsize=100_000)
def frame_of(name: str) -> Frame:
    if name.startswith("nn.Module: "):  # the profiler's name for this frame
        return Frame(".../torch/nn/modules/module.py", 0, "_call_impl")
    if native := _BUILT_IN.match(name):
        call = f"{native[2]}.{native[1]}()" if native[2] else f"{native[1]}()"
        return Frame("<built-in>", 0, native[1], source=call)
    if not (match := _FUNCTION.fullmatch(name)):
        return Frame("<unknown>", 0, name)
    file, line, function = match[1].replace("\\", "/"), int(match[2]), match[3]
    if starts_with_library(file):
        return Frame(f".../{file}", line, function)
    return Frame(file, line, function, not is_installed(file))


class PythonStacks:
    """The training thread's Python stacks, as nodes of a tree of calls. Node 0 is the empty one."""

    def __init__(self, process: Process, thread: int) -> None:
        # Each node's parent, and its frame's name.
        self._nodes: dict[tuple[int, str], int] = {(0, ""): 0}
        calls = process.spans.of(Role.PYTHON).on(thread)
        if len(calls):
            if len(calls) > MAX_CALLS:
                calls = calls[np.argpartition(-calls.durations, MAX_CALLS)[:MAX_CALLS]]
            edges, nodes = self._from_calls(calls.in_order())
        else:
            edges, nodes = self._from_operators(process, thread)
        self._edges = np.concatenate([[-FOREVER_NS], edges, [FOREVER_NS]]).astype(np.int64)
        self._innermost = np.concatenate([[0], nodes, [0]]).astype(np.int64)[: len(edges) + 1]
        self._tree = list(self._nodes)
        # Of every call, by its first line. Otherwise of blocking operators, by the running line.
        self.are_complete = len(calls) > 0

    def __bool__(self) -> bool:
        return len(self._tree) > 1

    def _node(self, parent: int, name: str) -> int:
        return self._nodes.setdefault((parent, name), len(self._nodes))

    def _from_calls(self, calls: Spans) -> tuple[Times, Times]:
        parents, edges, rows = innermost(calls)
        nodes: list[int] = []
        for parent, label in zip(parents.tolist(), calls.label.tolist(), strict=True):
            nodes.append(self._node(nodes[parent] if parent >= 0 else 0, calls.labels[label].name))
        return edges, np.array([*nodes, 0])[rows]

    def _from_operators(self, process: Process, thread: int) -> tuple[Times, Times]:
        """Builds the tree from the stacks that early versions gave operators, innermost first."""
        nodes = [0]
        for text in process.call_stacks:
            nodes.append(0)
            for name in filter(None, reversed(text.split(";"))):
                nodes[-1] = self._node(nodes[-1], name)
        spans = process.spans.of(Role.LOADER, Role.COPY_OPERATOR, Role.OPERATOR)
        # Those inside the loader would tell of its few operators, and not of its Python.
        spans = spans[(spans.detail > 0) & (spans.detail < len(nodes))].on(thread).outermost()
        _, edges, rows = innermost(spans)
        return edges, np.array(nodes)[np.append(spans.detail, 0)[rows]]

    def seconds_by_node(self, moments: Intervals) -> NDArray[np.float64]:
        overlap_ns = moments.overlap_ns(self._edges[:-1], self._edges[1:])
        return np.bincount(self._innermost, overlap_ns, len(self._tree)) / 1e9

    def nodes_at(self, moments_ns: Times) -> Times:
        return self._innermost[np.searchsorted(self._edges, moments_ns, "right") - 1]

    def stack(self, node: int) -> Stack:
        frames: list[Frame] = []
        while node and len(frames) < _MAX_DEPTH:
            node, name = self._tree[node]
            frames.append(frame_of(name))
        return tuple(reversed(frames))

    def users_frame(self, node: int) -> Frame | None:
        own = (frame for frame in reversed(self.stack(node)) if frame.is_users)
        return next((frame for frame in own if not frame.function.endswith("comp>")), None)


def device_time(
    phases: Phases, steps: Steps, stacks: PythonStacks, names: dict[int, str], top: int
) -> DeviceTime:
    window = phases.window
    inside = phases.device.during(window)
    kernels, copies = inside.of(*roles.KERNELS), inside.of(*roles.COPIES)
    later = Intervals.of(steps.window.ends[-1:], [FOREVER_NS])
    return DeviceTime(
        busy_s=phases.busy.seconds,
        communication_s=phases.communicating.seconds,
        after_window_s=(phases.device.during(later).covered() & later).seconds,
        devices=[
            _device_use(phases.device.on(index), index, names.get(index), window)
            for index in phases.device.tracks()[:_MAX_DEVICES]
        ],
        kernels=totals(kernels, window.overlap_ns(kernels.starts, kernels.ends), top),
        copies=totals(copies, window.overlap_ns(copies.starts, copies.ends), top, sized=True),
        sync_points=_sync_points(phases, stacks)[:top],
        idle_gaps=_idle_gaps(phases, steps, stacks, top),
    )


def totals(spans: Spans, times_ns: Times, top: int, sized: bool = False) -> list[Total]:
    """Returns the spans' counts and times by name, costliest first."""
    sizes = spans.detail if sized else None
    columns = np.array([np.bincount(spans.label, each) for each in (None, times_ns, sizes)])
    sums: dict[str, Times] = defaultdict(lambda: np.zeros(3, np.int64))
    for number in np.flatnonzero(columns[0]).tolist():
        sums[spans.labels[number].name] += columns[:, number].astype(np.int64)
    found = [
        Total(
            name=name,
            count=int(count),
            seconds=int(time_ns) / 1e9,
            bytes=int(size) if sized and size else None,
        )
        for name, (count, time_ns, size) in sums.items()
    ]
    return sorted(found, key=lambda total: (-total.seconds, total.name))[:top]


def _device_use(work: Spans, index: int, name: str | None, window: Intervals) -> DeviceUse:
    kernels = work.of(*roles.KERNELS)
    extent_ns = int(kernels.ends.max() - kernels.starts.min()) if len(kernels) else 0
    return DeviceUse(
        index=index,
        name=name,
        kernels=len(kernels),
        kernel_s=int(kernels.durations.sum()) / 1e9,
        first_to_last_kernel_s=extent_ns / 1e9,
        busy_s=(work.covered() & window).seconds,
    )


def _sync_points(phases: Phases, stacks: PythonStacks) -> list[SyncPoint]:
    calls = phases.syncs.during(phases.window)
    if not len(calls):
        return []
    middles = (calls.starts + calls.ends) // 2
    operators = phases.host.of(Role.OPERATOR, Role.COPY_OPERATOR).outermost()
    around = np.searchsorted(operators.starts, middles, "right") - 1
    enclosed = np.append(operators.ends, -FOREVER_NS)[around] >= middles
    operator_labels = np.where(enclosed, np.append(operators.label, -1)[around], -1)
    keys = (calls.label, operator_labels, stacks.nodes_at(middles))
    waits_ns = phases.window.overlap_ns(calls.starts, calls.ends)
    frames = {node: stacks.users_frame(node) for node in set(keys[-1].tolist())}
    counts: Counter[tuple[str, str | None, Frame | None]] = Counter()
    times_ns = counts.copy()
    for call, operator, node, wait_ns in zip(
        *(column.tolist() for column in (*keys, waits_ns)), strict=True
    ):
        operator_name = calls.labels[operator].name if operator >= 0 else None
        key = (calls.labels[call].name, operator_name, frames[node])
        counts[key] += 1
        times_ns[key] += wait_ns
    return [
        SyncPoint(
            call=key[0],
            operator=key[1],
            frame=key[2],
            count=counts[key],
            seconds=time_ns / 1e9,
        )
        for key, time_ns in times_ns.most_common()
    ]


def _idle_gaps(phases: Phases, steps: Steps, stacks: PythonStacks, top: int) -> list[IdleGap]:
    idle = phases.idle
    longest = np.argsort(idle.starts - idle.ends, kind="stable")[:top]
    starts, ends = idle.starts[longest], idle.ends[longest]
    by_phase = {name: each.overlap_ns(starts, ends) for name, each in phases.of_host.items()}
    nearby = phases.host.during(Intervals.of(starts, ends))
    gaps = []
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        overlap_ns = np.minimum(nearby.ends, end) - np.maximum(nearby.starts, start)
        covering = nearby[2 * overlap_ns >= end - start]
        node = int(stacks.seconds_by_node(Intervals.of([start], [end])).argmax())
        gaps.append(
            IdleGap(
                start_s=(start - int(steps.window.starts[0])) / 1e9,
                seconds=(end - start) / 1e9,
                step=steps.number_at((start + end) // 2),
                phase=max(by_phase, key=lambda name: by_phase[name][row]),
                host_span=covering.name(int(covering.durations.argmin())) if covering else None,
                frame=stacks.users_frame(node),
            )
        )
    return gaps
