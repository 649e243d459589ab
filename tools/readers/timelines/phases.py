"""Finds the training thread and its steps, and what the host and device did at each moment."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from stoker.tools.evidence.timeline import StepSource
from stoker.tools.readers.timelines import roles
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import NEVER, Intervals, Spans, TensorFlow, Times

_WORK = (*roles.OPERATORS, Role.LAUNCH_CALL, Role.OPTIMIZER)
# Against the median of the other steps.
_STUB_SHARE = 0.02
_WARM_UP_FACTOR = 3

# A pause this short between operators or launches is the cost of dispatching them.
_DISPATCH_NS = 2_000_000


@dataclass(frozen=True)
class Steps:
    """A trace's steps, and the window that they cover. With none, it is all of the host's work."""

    window: Intervals
    source: StepSource | None = None
    numbers: Times = field(default_factory=lambda: np.empty(0, np.int64))
    starts: Times = field(default_factory=lambda: np.empty(0, np.int64))
    ends: Times = field(default_factory=lambda: np.empty(0, np.int64))
    gaps: tuple[str, ...] = ()

    def only(self, rows: slice) -> "Steps":
        starts, ends = self.starts[rows], self.ends[rows]
        window = self.window & Intervals.of(starts[:1], ends[-1:])
        return replace(self, window=window, numbers=self.numbers[rows], starts=starts, ends=ends)

    def number_at(self, moment_ns: int) -> int | None:
        row = int(np.searchsorted(self.starts, moment_ns, "right")) - 1
        return int(self.numbers[row]) if row >= 0 else None


def training_thread(spans: Spans) -> int:
    """Returns the busiest thread that marks steps, or else that shows the next best sign of it."""
    work: Counter[int] = Counter()
    signs: dict[Role, set[int]] = {Role.STEP: set(), Role.OPTIMIZER: set(), Role.LOADER: set()}
    backward = set()
    for label, count in spans.counts():
        work[label.track] += count * (label.role in (*_WORK, Role.ANNOTATION))
        signs.get(label.role, set()).add(label.track)
        if label.role == Role.BACKWARD:
            backward.add(label.track)
    working = set(+work)
    candidates = next(filter(None, [*signs.values(), working - backward, working]), {0})
    return max(sorted(candidates), key=work.__getitem__)


def find_steps(spans: Spans, thread: int, tensorflow: TensorFlow | None) -> Steps:
    own = spans.on(*tensorflow.threads) if tensorflow else spans.on(thread)
    loading = own.of(Role.LOADER).covered()
    work = own.of(*_WORK)
    work = work[~loading.holds(work.starts)]
    everything = spans.of(*roles.OPERATORS, *roles.CALLS, *roles.NAMED_RANGES, *roles.ON_DEVICE)
    # Devices have been seen to report kernels at time zero.
    host = spans.of(*roles.OPERATORS, *roles.CALLS, *roles.NAMED_RANGES).covered()
    first = host or everything.covered()
    whole = Intervals.of(first.starts[:1], everything.ends.max(keepdims=True) if first else [])
    worked = np.sort(work.starts)
    steps = _marked_steps(own.of(Role.STEP), pauses=not tensorflow)
    if steps is None and tensorflow:
        steps = _steps_by_batches(tensorflow.batch_starts, whole)
    elif steps is None:
        steps = _inferred_steps(own, loading, worked, whole)
    if steps is None:
        return Steps(whole)
    inside = spans.of(*_WORK, Role.HOST_COLLECTIVE).during(steps.window)
    if len(steps.starts) == 1 and loading.holds(inside.starts).all():
        return Steps(NEVER)  # nothing but a stub
    return _trimmed_steps(steps, worked, has_schedule=steps.source == "markers" and not tensorflow)


def _marked_steps(markers: Spans, pauses: bool) -> Steps | None:
    markers = markers[markers.durations > 0]
    if not len(markers):
        return None
    # A job may name both "iteration 3" and, inside it, "step". The longer family is the step.
    families = np.array([re.sub(r"\d", "", markers.name(row)) for row in range(len(markers))])
    family = max(sorted(set(families)), key=lambda f: markers.durations[families == f].sum())
    markers = markers[families == family].outermost()
    digits = [re.findall(r"\d{1,15}", markers.name(row)) for row in range(len(markers))]
    numbers = np.array([int(found[-1]) if found else row for row, found in enumerate(digits)])
    # Between steps that do not follow each other, the profiler was off.
    follows = (np.diff(numbers) <= 1) | (not pauses)
    reach = np.append(np.where(follows, markers.starts[1:], markers.ends[:-1]), markers.ends[-1])
    # A job's own range may leave out the loader, which is part of the step all the same.
    ends = markers.ends if family == "ProfilerStep#" else reach
    return Steps(Intervals.of(markers.starts, reach), "markers", numbers, markers.starts, ends)


def _inferred_steps(
    own: Spans, loading: Intervals, worked: Times, whole: Intervals
) -> Steps | None:
    # Batches drawn with no work between them, as by zip(), belong to one step.
    done = np.searchsorted(worked, loading.starts)
    starts = loading.starts[np.diff(done, prepend=-1) > 0] if len(worked) else loading.starts
    updates = own.of(Role.OPTIMIZER).outermost()
    if len(starts) > 1 or not len(updates):
        return _steps_by_batches(starts, whole)
    ends = updates.ends[updates.label == updates.label[-1]]
    return _steps_between(np.append(whole.starts, ends), "optimizer")


def _steps_by_batches(starts: Times, whole: Intervals) -> Steps | None:
    return _steps_between(np.append(starts, whole.ends), "batches") if len(starts) > 1 else None


def _steps_between(edges: Times, source: StepSource) -> Steps | None:
    window = Intervals.of(edges[:1], edges[-1:])
    return (
        Steps(window, source, np.arange(len(edges) - 1), edges[:-1], edges[1:]) if window else None
    )


def _trimmed_steps(steps: Steps, worked: Times, has_schedule: bool) -> Steps:
    """Leaves out a last step that is a stub, and a first that is warm-up."""
    lengths = steps.ends - steps.starts
    if len(lengths) > 1:
        before, by_end = np.searchsorted(worked, [steps.starts[-1], steps.ends[-1]])
        if 0 < before == by_end or lengths[-1] < _STUB_SHARE * np.median(lengths[:-1]):
            lengths, steps = lengths[:-1], steps.only(slice(-1))
            if steps.source == "markers":
                gap = "The last step is a stub, opened as profiling ended, and was left out."
                steps = replace(steps, gaps=(gap,))
    if len(lengths) < 3 or lengths[0] < _WARM_UP_FACTOR * np.median(lengths[1:]):
        return steps
    if has_schedule:
        gap = "The first step is far longer than the rest. If that is warm-up, profile later steps."
    else:
        gap = "The first step is far longer than the rest, and was left out as warm-up."
        steps = steps.only(slice(1, None))
    return replace(steps, gaps=(*steps.gaps, gap))


class Phases:
    def __init__(
        self, spans: Spans, thread: int, window: Intervals, tensorflow: TensorFlow | None
    ) -> None:
        self.window = window
        self.thread = thread
        self.backward = spans.of(Role.BACKWARD)
        # On a GPU, backward runs in threads of its own while the training thread waits.
        self.threads = sorted({thread, *self.backward.tracks()})
        self._uses_device = len(self.threads) > 1
        if tensorflow:
            self.threads, self._uses_device = list(tensorflow.threads), tensorflow.uses_device
        self.host = spans.of(*roles.OPERATORS, *roles.CALLS, *roles.NAMED_RANGES).on(*self.threads)
        self.device = spans.of(*roles.ON_DEVICE)
        self.loader = self.host.of(Role.LOADER).on(thread)
        self.host_collectives = spans.of(Role.HOST_COLLECTIVE).covered()
        self._launches = spans.of(Role.LAUNCH_CALL)

    @property
    def device_is_missing(self) -> bool:
        if len(self.device.of(*roles.KERNELS)):
            return False
        return len(self._launches) > 0 or self._uses_device

    @property
    def busy(self) -> Intervals:
        return self.window - self.idle

    @cached_property
    def idle(self) -> Intervals:
        return self.window - self.device.covered()

    @cached_property
    def communicating(self) -> Intervals:
        return self.device.of(Role.COLLECTIVE).covered() & self.window

    def _without_compute(self, moments: Intervals) -> Intervals:
        return moments - self.device.of(Role.KERNEL).covered() if moments else moments

    @cached_property
    def only_communicating(self) -> Intervals:
        return self._without_compute(self.communicating)

    @cached_property
    def only_uploading(self) -> Intervals:
        uploads = self.device.of(Role.UPLOAD).covered() & self.window
        return self._without_compute(uploads - self.communicating)

    @cached_property
    def uploading(self) -> Intervals:
        """The host's calls that move data to the device."""
        calls = self.host.of(Role.COPY_OPERATOR, Role.COPY_CALL, Role.SYNC_CALL).outermost()
        calls = calls.named("^(?!.*Synchronize)")
        up, down = (
            self.device.of(role).covered().overlap_ns(calls.starts, calls.ends) > 0
            for role in (Role.UPLOAD, Role.DOWNLOAD)
        )
        return calls[up & ~down].covered()

    @cached_property
    def syncs(self) -> Spans:
        calls = self.host.of(Role.SYNC_CALL, Role.COPY_CALL)
        # An "async" copy into pageable memory returns only once the copy is done.
        done = np.sort(self.device.of(Role.DOWNLOAD).ends)
        waited = np.searchsorted(done, calls.ends, "right") > np.searchsorted(done, calls.starts)
        return calls[(calls.role == Role.SYNC_CALL) | waited]

    @cached_property
    def of_host(self) -> dict[str, Intervals]:
        """The window, split into the host's phases. Where they overlap, the earlier listed wins."""
        operators = self.host.of(*roles.OPERATORS)
        claims = {
            "wait": self.loader.covered(),
            "upload": self.uploading,
            "sync": self.syncs.covered(),
            "reduce": self.host_collectives - operators.covered()
            if self.host_collectives
            else NEVER,
            "backward": self.backward.covered(_DISPATCH_NS) | self._ranges("backward", operators),
            "update": self._updating(),
            "forward": self._running_model(operators) | self._ranges("forward", operators),
            "between": self.window,
        }
        phases, left = {}, self.window
        for phase, claim in claims.items():
            phases[phase], left = left & claim, left - claim
        return phases

    def _running_model(self, operators: Spans) -> Intervals:
        """Returns when the model ran. On a GPU, operators that launch nothing may make a batch."""
        if not self._launches:
            return operators.covered(_DISPATCH_NS)
        launching = self._launches.covered(_DISPATCH_NS)
        return launching | operators.during(self._launches.covered()).covered(_DISPATCH_NS)

    def _ranges(self, word: str, operators: Spans) -> Intervals:
        """Returns the ranges so named, without any long pause on a GPU, which may be a loader."""
        ranges = self.host.of(Role.ANNOTATION).named(f"(?i){word}").covered()
        return ranges & operators.covered(_DISPATCH_NS) if ranges and self._launches else ranges

    def _updating(self) -> Intervals:
        """Returns the optimizer's steps, without the passes that Lightning runs inside them."""
        updates = self.host.of(Role.OPTIMIZER)
        ends = np.sort(self.backward.ends)
        if not len(ends):
            return updates.covered()
        last = ends[np.maximum(np.searchsorted(ends, updates.ends) - 1, 0)]
        starts = np.where(last < updates.ends, np.maximum(last, updates.starts), updates.starts)
        return Intervals.of(starts, updates.ends)
