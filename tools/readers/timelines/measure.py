"""Measures a whole timeline as evidence, or one step or stretch of it in more detail."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.job import JobEvidence, Recording
from stoker.tools.evidence.processes import (
    UNNAMED_DATASET,
    CpuLimits,
    Ledger,
    ListedStep,
    LoaderRecord,
    LoaderSettings,
    TracedTime,
    TrainerRecord,
)
from stoker.tools.evidence.stacks import Frame, Sample
from stoker.tools.evidence.timeline import LoaderKind, Timeline, Total, TracedStep
from stoker.tools.readers.content import unpacked
from stoker.tools.readers.timelines import (
    HEAD_BYTES,
    NSYS_SQLITE,
    TENSORFLOW,
    kineto,
    nsys,
    roles,
    timeline_kind,
    xplane,
)
from stoker.tools.readers.timelines.device import PythonStacks, device_time, totals
from stoker.tools.readers.timelines.phases import Phases, Steps, find_steps, training_thread
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import Intervals, Process, Spans, Times, innermost

_LISTED_ITEMS = 5
_MAX_LISTED_STEPS = 300
_MAX_STACKS_A_PHASE = 500
_BLOCKING_PHASES = ("wait", "upload", "sync")
_LOADER_MARKS: tuple[tuple[str, LoaderKind], ...] = (
    ("MultiProcessing", "workers"),
    ("SingleProcess", "in_process"),
    ("", "other"),
)

# Outermost operators are taken this many at a time, which bounds memory.
_TREES_AT_ONCE = 20_000


class SteppedProcess:
    """One process, whose steps have been found."""

    def __init__(self, process: Process) -> None:
        self.process = process
        tensorflow = process.tensorflow
        self.thread = tensorflow.threads[0] if tensorflow else training_thread(process.spans)
        self.steps = find_steps(process.spans, self.thread, tensorflow)
        if not self.steps.window and tensorflow:
            raise StokerError(f"{process.source} holds no training step. Profile ten or so.")
        if not self.steps.window:
            raise StokerError(
                f"{process.source} holds no training step. Record some, and give the profiler's "
                "schedule repeat=1: without it, a new cycle can replace the one that was recorded."
            )
        self.stacks = PythonStacks(process, self.thread)

    def phases(self, window: Intervals) -> Phases:
        return Phases(self.process.spans, self.thread, window, self.process.tensorflow)

    def timeline(self, phases: Phases, top: int) -> Timeline:
        process, steps, tensorflow = self.process, self.steps, self.process.tensorflow
        has_device = len(phases.device) > 0 and not phases.device_is_missing
        loader = _loader_kind(phases)
        stalled = phases.of_host["wait"] & phases.idle
        knows_stalls = loader is not None and not phases.device_is_missing
        exposed = phases.only_communicating | (phases.of_host["reduce"] & phases.idle)
        started_s = process.origin_s + int(steps.window.starts[0]) / 1e9
        rows = np.flatnonzero(phases.window.overlap_ns(steps.starts, steps.ends))
        listed = _listed_steps(
            steps, rows, stalled if knows_stalls else None, phases.busy if has_device else None
        )
        return Timeline(
            trace_id=f"{process.host}/{process.pid}/{process.rank}/{started_s:.6f}"
            f"/{len(process.spans)}/{steps.window.seconds}",
            source=process.source,
            rank=process.rank,
            world_size=process.world_size,
            started_s=started_s,
            window_s=phases.window.seconds,
            steps_from=steps.source,
            step_count=len(rows),
            steps_s=int((steps.ends - steps.starts)[rows].sum()) / 1e9,
            first_steps=list(listed),
            loader=loader,
            loader_s=phases.of_host["wait"].seconds if loader else None,
            input_wait_s=stalled.seconds if knows_stalls else None,
            exposed_communication_s=exposed.seconds if has_device or exposed else None,
            device=device_time(phases, steps, self.stacks, process.device_names, top)
            if has_device
            else None,
            device_is_missing=phases.device_is_missing,
            has_stacks=bool(self.stacks),
            stages=tensorflow.blame(phases.of_host["wait"], top) if tensorflow else [],
        )


def _read_processes(path: Path, kind: str, name: str, tick: Callable[[], None]) -> list[Process]:
    """Reads a timeline of that kind. `tick` is called after each batch, and may raise to stop."""
    if kind == NSYS_SQLITE:
        return nsys.read_processes(path, name, tick)
    return [(xplane if kind == TENSORFLOW else kineto).read_process(path, name, tick)]


def read_timeline(path: Path, kind: str, name: str) -> JobEvidence:
    """Returns the evidence in a regular file, perhaps gzipped, which messages call `name`."""
    trainers, timelines, gaps = [], [], []
    for process in _read_processes(path, kind, name, lambda: None):
        measured = SteppedProcess(process)
        phases = measured.phases(measured.steps.window)
        timelines.append(measured.timeline(phases, _LISTED_ITEMS))
        trainers.append(_trainer_record(measured, phases, timelines[-1]))
        gaps += [*process.gaps, *measured.steps.gaps]
        if measured.stacks.are_complete:
            gaps.append("A trace gives a function's first line, not the line that was running.")
    return JobEvidence(
        recording=Recording(trainers=trainers), timelines=timelines, gaps=list(dict.fromkeys(gaps))
    )


def _loader_kind(phases: Phases) -> LoaderKind | None:
    spans = phases.loader
    for mark, kind in _LOADER_MARKS:
        marked = spans.named(mark)
        if marked and 2 * marked.covered().seconds >= spans.covered().seconds:
            return kind
    return None


def _listed_steps(
    steps: Steps, rows: Times, stalled: Intervals | None, busy: Intervals | None
) -> Iterator[TracedStep]:
    rows = rows[:_MAX_LISTED_STEPS]
    starts, ends = steps.starts[rows], steps.ends[rows]
    waits_s, busy_s = (
        [None] * len(rows) if each is None else (each.overlap_ns(starts, ends) / 1e9).tolist()
        for each in (stalled, busy)
    )
    for place, number in enumerate(steps.numbers[rows].tolist()):
        yield TracedStep(
            number=number,
            start_s=int(starts[place] - steps.window.starts[0]) / 1e9,
            seconds=int(ends[place] - starts[place]) / 1e9,
            input_wait_s=waits_s[place],
            device_busy_s=busy_s[place],
        )


def _trainer_record(measured: SteppedProcess, phases: Phases, timeline: Timeline) -> TrainerRecord:
    process, steps = measured.process, measured.steps
    frames: dict[Frame, int] = {}
    traced = list(_traced_times(phases, measured.stacks, frames))
    loader = LoaderRecord(
        dataset=UNNAMED_DATASET, iterable=None, settings=LoaderSettings(num_workers=0)
    )
    lengths_s = (float(f"{length / 1e9:.4g}") for length in (steps.ends - steps.starts).tolist())
    ledger = Ledger(
        # Of a loader with workers a trace tells no setting, not even their number.
        loader=loader if timeline.loader == "in_process" else None,
        batches=timeline.step_count,
        backwards=timeline.step_count or 1 if len(phases.backward) else 0,
        steps=timeline.step_count or None,
        seconds={phase: moments.seconds for phase, moments in phases.of_host.items() if moments},
        samples=[Sample("wait", t.stack, t.seconds, 0) for t in traced if t.phase == "wait"],
        step_histogram=sorted(Counter(lengths_s).items()),
        first_steps=[
            ListedStep(step.number, step.seconds, step.input_wait_s or 0)
            for step in timeline.first_steps
        ],
        traced=traced,
    )
    return TrainerRecord(
        host=process.host,
        pid=process.pid,
        finished=True,
        rank=process.rank,
        world_size=process.world_size or 1,
        framework="tensorflow" if process.tensorflow else "torch",
        uses_cuda=timeline.device is not None or timeline.device_is_missing,
        cpu_limits=CpuLimits(),
        frames=list(frames),
        ledgers=[ledger],
        trace_id=timeline.trace_id,
    )


def _traced_times(
    phases: Phases, stacks: PythonStacks, frames: dict[Frame, int]
) -> Iterator[TracedTime]:
    states = (phases.window, phases.idle, phases.only_communicating, phases.only_uploading)
    for phase, moments in phases.of_host.items():
        if not moments:
            continue
        seconds = np.array([stacks.seconds_by_node(moments & state) for state in states]).T
        # The cheapest stacks are folded into the empty one, so that the sums stay exact.
        kept = _MAX_STACKS_A_PHASE if stacks.are_complete or phase in _BLOCKING_PHASES else 0
        cheap = 1 + np.argsort(-seconds[1:, 0], kind="stable")[kept:]
        seconds[0] += seconds[cheap].sum(axis=0)
        seconds[cheap] = 0
        for node in np.flatnonzero(seconds[:, 0]).tolist():
            stack = tuple(frames.setdefault(frame, len(frames)) for frame in stacks.stack(node))
            yield TracedTime(phase, stack, *seconds[node].tolist())


def kind_of(path: Path, name: str) -> str:
    if path.exists() and not path.is_file():
        raise UsageError(f"{name} is not a file. Name one trace; `stoker analyze` takes folders.")
    with unpacked(path, name) as file:
        kind = timeline_kind(file.read(HEAD_BYTES), name)
    if kind is None:
        raise StokerError(
            f"{name} is neither a PyTorch profiler trace, a TensorFlow profile nor an Nsight "
            "Systems SQLite export. `stoker analyze` reads other kinds."
        )
    return kind


def open_process(
    path: Path, kind: str, name: str, rank: int | None, tick: Callable[[], None]
) -> SteppedProcess:
    processes = _read_processes(path, kind, name, tick)
    for process in processes:
        if rank is None or process.rank == rank:
            return SteppedProcess(process)
    ranks = ", ".join(str(process.rank) for process in processes if process.rank is not None)
    raise UsageError(f"{name} has no rank {rank}. It has {ranks or 'no numbered rank'}.")


def step_window(steps: Steps, number: int) -> Intervals:
    rows = np.flatnonzero(steps.numbers == number)[:1]
    if len(rows):
        return Intervals.of(steps.starts[rows], steps.ends[rows])
    if steps.source is None:
        raise UsageError("The trace has no steps. Give a start and an end instead.")
    raise UsageError(
        f"The trace has no step {number}: its steps run from {steps.numbers.min()} to "
        f"{steps.numbers.max()}."
    )


def time_window(steps: Steps, start_s: float, end_s: float | None) -> Intervals:
    origin_ns = int(steps.window.starts[0])
    length_s = (int(steps.window.ends[-1]) - origin_ns) / 1e9
    edges_s = (min(start_s, length_s), length_s if end_s is None else min(end_s, length_s))
    start_ns, end_ns = (origin_ns + round(edge_s * 1e9) for edge_s in edges_s)
    if window := steps.window & Intervals.of([start_ns], [end_ns]):
        return window
    raise UsageError(f"That stretch is empty: the trace runs from 0 to {length_s * 1000:.3f} ms.")


def closer_look(measured: SteppedProcess, window: Intervals, top: int) -> Timeline:
    phases = measured.phases(window)
    operators = _own_times(phases.host.during(window), window, top)
    return replace(measured.timeline(phases, top), operators=operators)


def _own_times(host: Spans, window: Intervals, top: int) -> list[Total]:
    spans = host.of(*roles.OPERATORS, *roles.CALLS, Role.LOADER).in_order()
    own_ns = np.zeros(len(spans), np.int64)
    tracks = np.array([label.track for label in spans.labels])[spans.label]
    for track in spans.tracks():
        rows = np.flatnonzero(tracks == track)
        roots = np.flatnonzero(
            spans.starts[rows][1:] >= np.maximum.accumulate(spans.ends[rows])[:-1]
        )
        for part in np.split(rows, roots[_TREES_AT_ONCE::_TREES_AT_ONCE] + 1):
            _, edges, inner = innermost(spans[part])
            overlap_ns = window.overlap_ns(edges[:-1], edges[1:])
            np.add.at(own_ns, part[inner[inner >= 0]], overlap_ns[inner >= 0])
    return totals(spans, own_ns, top)
