"""Sums the steps of one loader, and the cost of making its batches, in bounded memory."""

from __future__ import annotations

import hashlib
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

from .feeders import Waits
from .imports import transparent
from .sampler import CpuUse, ThreadClocks
from .stacks import Samples, Stack

WARM_UP_STEPS = 2
MAX_LISTED_STEPS = 300
MAX_LISTED_WORKERS = 256
BUCKETS_PER_DOUBLING = 16
_BUCKETED_AT_ONCE = 128
_MAX_COPY_PLACES = 256
# A last, shorter batch or a first validation is late warm-up. Tracing that goes on is a cost.
_MAX_TRACED_STEPS = 4
FINGERPRINTED_SAMPLES = 12
_MAX_FIELDS = 6
_VALUES_PER_FIELD = 256
# CPU clocks are read around every early batch, then around one in this many.
_EARLY_BATCHES = 100
_CLOCKED_ONE_IN = 13


class Step:
    """One step's seconds by phase, from the end of one batch's update to the end of the next's."""

    samples: Samples | None = None
    batches = 0
    backwards = 0
    restarts = 0
    # TensorFlow traced a function in it.
    traced = False

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def wait_s(self) -> float:
        return self.seconds.get("wait", 0.0) + self.seconds.get("restart", 0.0)


class StepTimes:
    """A histogram of the steps' times, and a list of the first ones."""

    def __init__(self) -> None:
        self._histogram: Counter[float] = Counter()
        self._unbucketed_s: list[float] = []
        # Each one's number, time and wait.
        self.first: list[tuple[int, float, float]] = []

    def add(self, batches: int, total_s: float) -> bool:
        """Count a step in the histogram, and return whether `first` has room for it too."""
        self._unbucketed_s += [total_s / batches] * batches
        if len(self._unbucketed_s) >= _BUCKETED_AT_ONCE:
            self._histogram, self._unbucketed_s = self._whole_histogram(), []
        return len(self.first) < MAX_LISTED_STEPS

    def _whole_histogram(self) -> Counter[float]:
        exponents = (math.log2(max(seconds, 1e-6)) for seconds in list(self._unbucketed_s))
        buckets = (round(each * BUCKETS_PER_DOUBLING) / BUCKETS_PER_DOUBLING for each in exponents)
        return self._histogram + Counter(2**bucket for bucket in buckets)

    def as_json(self) -> dict[str, Any]:
        histogram = sorted(self._whole_histogram().items())
        return {"step_histogram": histogram, "first_steps": list(self.first)}


class DeviceSums:
    """A ledger's steps on the GPU's clock, as far as the device has got."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._steps = self._detailed_steps = 0
        self._detailed: dict[Any, float] = defaultdict(float)
        self._times = StepTimes()

    def add_step(self, number: int, batches: int, weight: int, spans: dict[Any, float]) -> None:
        """Add a step's spans, keyed by phase or by a copy's tuple. `weight` is 0 without detail."""
        wait_s = spans.get("wait", 0.0) + spans.get("restart", 0.0)
        total_s = sum(seconds for name, seconds in spans.items() if isinstance(name, str))
        for name, seconds in spans.items():
            if name in ("wait", "restart"):
                self.seconds[name] += seconds
            elif weight and (name in self._detailed or len(self._detailed) < _MAX_COPY_PLACES):
                self._detailed[name] += weight * seconds
                if isinstance(name, tuple) and name[0] not in ("wait", "restart"):
                    self._detailed[name[0]] -= weight * seconds
        self.seconds["rest"] += total_s - wait_s
        self._steps += batches
        self._detailed_steps += weight * batches
        if self._times.add(batches, total_s):
            self._times.first.append((number, total_s / batches, wait_s / batches))

    def as_json(self) -> dict[str, Any]:
        detailed = list(self._detailed.items())
        return {
            **(self._times.as_json() if self._steps else {}),
            "device_seconds": dict(self.seconds),
            "device_steps": self._steps,
            "detailed_seconds": {name: each for name, each in detailed if isinstance(name, str)},
            "copies": [(*name, each) for name, each in detailed if isinstance(name, tuple)],
            "detailed_steps": self._detailed_steps,
        }


class Ledger:
    """The steps of one loader, or of a loop without one, summed past warm-up."""

    def __init__(self, loader: dict[str, Any] | None, with_grad: bool = True) -> None:
        self.loader = loader
        self.with_grad = with_grad
        self.restarts_cost = loader["restarts_cost"] if loader else False
        self._batches_made_ahead: int = loader["batches_made_ahead"] if loader else 0
        self.owner: Any = lambda: None  # its Identity, while that lives
        self.step = Step()
        self.fetches = Fetches()
        self.worker_pids: list[int] = []
        self.backward_at: Stack = ()
        # In JAX, how many of those frames lead to the loop's own line.
        self.loop_depth: int | None = None
        # A background thread draws its batches, and passes them on.
        self.is_drained = False
        self.batches = 0
        self.backwards = 0
        self.turns = 0
        self.longest_burst = 0
        self.exhausted = False
        self.finished_passes = 0
        self._start_over()

    def _start_over(self) -> None:
        self.steps = 0
        self.seconds: dict[str, float] = {}
        self.on_device = DeviceSums()
        self._samples = Samples()
        self.waits = Waits()
        self._warm_up_steps = 0
        self._traced_steps = 0
        self._restarts = 0
        self._times = StepTimes()
        self._started_unix_s = self._ended_unix_s = 0.0

    def close_step(self) -> Step | None:
        """End the open step, and return it if it counts, that is, if it is past warm-up."""
        step, self.step = self.step, Step()
        if step.backwards and not self.backwards:
            self._start_over()  # whatever came before the first backward was not training
            self.batches = step.batches
        self.backwards += step.backwards
        if step.traced and self.steps and self._traced_steps < _MAX_TRACED_STEPS:
            self._traced_steps += 1
            return None
        total_s = sum(step.seconds.values())
        if not self.steps:
            if self._is_warm_up(step.wait_s(), total_s):
                self._warm_up_steps += step.batches if self.loader else 1
                return None
            self._started_unix_s = time.time() - total_s
        # This runs at every step with cold caches, so it keeps to plain arithmetic.
        self._ended_unix_s = time.time()
        for phase in step.seconds:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + step.seconds[phase]
        self.steps += step.batches
        self._restarts += step.restarts
        if step.samples:
            self._samples.update(step.samples)
        if self._times.add(step.batches, total_s):
            # One call of a TensorFlow graph may train on many batches.
            count = step.batches if self.loader else 1
            self._times.first.append((self.batches, total_s / count, max(step.wait_s(), 0) / count))
        return step

    def _is_warm_up(self, wait_s: float, total_s: float) -> bool:
        if self._warm_up_steps < WARM_UP_STEPS:
            return True
        # Batches prefetched during a slow first step come free; the first real wait ends that.
        return self._warm_up_steps < self._batches_made_ahead and wait_s < 0.1 * total_s

    @property
    def share_outside_model(self) -> float:
        """The share of its steps that timers put outside the model. 1 during warm-up."""
        seconds = dict(self.seconds)
        outside_s = sum(seconds.get(phase, 0.0) for phase in ("between", "wait", "restart"))
        return outside_s / sum(seconds.values()) if seconds else 1

    @property
    def hides_its_feeders(self) -> bool:
        """Whether its waits need following: a loader that is measured in its own way does not."""
        library = self.loader["library"] if self.loader else None
        return self.is_drained or library not in ("torch", "dali", "tf.data")

    def note_exhaustion(self, exhausted: bool) -> None:
        self.finished_passes += exhausted and not self.exhausted
        self.exhausted = exhausted

    def note_workers(self, pids: list[int]) -> None:
        if pids and pids[-1] not in self.worker_pids:
            self.worker_pids = (self.worker_pids + pids)[-MAX_LISTED_WORKERS:]

    def as_json(self) -> dict[str, Any]:
        return {
            "loader": self.loader,
            "batches": self.batches,
            "backwards": self.backwards,
            "turns": self.turns,
            "longest_burst": self.longest_burst,
            "exhausted": self.exhausted,
            "finished_passes": self.finished_passes,
            "steps": self.steps,
            "restarts": self._restarts,
            "seconds": {phase: max(each_s, 0) for phase, each_s in list(self.seconds.items())},
            "samples": self._samples.as_json(),
            **self._times.as_json(),
            **self.on_device.as_json(),
            "window_unix_s": (self._started_unix_s, self._ended_unix_s),
            "backward_at": self.backward_at,
            "loop_depth": self.loop_depth,
            "is_drained": self.is_drained,
            "feeders": self.waits.as_json(),
            "fetches": self.fetches.as_json(),
            "worker_pids": self.worker_pids,
        }


class Fetches:
    """The cost of making batches, in a worker or in the training process."""

    def __init__(self) -> None:
        self.batches = 0
        self.seconds = 0.0
        self.squared_seconds = 0.0
        self.first_s: float | None = None
        self.asked_for_worker_info = False
        self.in_progress = False
        self._cpu = CpuUse()
        self._first_cpu = CpuUse()
        self._indices: list[str] = []
        self._fingerprints: list[list[str]] = []
        self._attempts = 0

    def begin(self, fetcher: Any, index: Any, clocks: ThreadClocks) -> Any:
        self.in_progress = True
        collate = None
        if self._attempts < FINGERPRINTED_SAMPLES and self._fingerprints_wanted():
            self._attempts += 1
            collate = self._watch_collate(fetcher, index)
        clocked = self.batches < _EARLY_BATCHES or self.batches % _CLOCKED_ONE_IN == 0
        return fetcher, collate, clocks, clocks.read() if clocked else None, perf_counter()

    def end(self, token: Any, failed: bool) -> None:
        fetcher, collate, clocks, reading, started_s = token
        seconds = perf_counter() - started_s
        self.in_progress = False
        if collate is not None:
            fetcher.collate_fn = collate
        if failed:
            return
        if reading:
            (self._first_cpu if self.first_s is None else self._cpu).add(reading, clocks.read())
        if self.first_s is None:
            self.first_s = seconds
        else:
            self.batches += 1
            self.seconds += seconds
            self.squared_seconds += seconds * seconds

    def _fingerprints_wanted(self) -> int:
        return FINGERPRINTED_SAMPLES - len(self._fingerprints)

    def _watch_collate(self, fetcher: Any, index: Any) -> Any:
        """Fingerprint the samples of the next collation, and return the function to restore."""
        collate = fetcher.collate_fn

        def fingerprint(data: Any) -> None:
            batched = fetcher.auto_collation and isinstance(data, list)
            room = self._fingerprints_wanted()
            for sample in (data if batched else [data])[:room]:
                self._fingerprints.append([_digest(field) for field in _fields(sample)])
            self._indices += [_digest(each) for each in (index if batched else [index])[:room]]

        @transparent
        def watched(data: Any) -> Any:
            fetcher.collate_fn = collate
            try:
                fingerprint(data)
            except Exception:  # samples can be anything; an odd one only goes unchecked
                self._attempts = FINGERPRINTED_SAMPLES
            try:
                return collate(data)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        fetcher.collate_fn = watched
        return collate

    def as_json(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "seconds": self.seconds,
            "squared_seconds": self.squared_seconds,
            "first_s": self.first_s,
            "cpu": (self._cpu if self.batches else self._first_cpu).as_json(),
            "asked_for_worker_info": self.asked_for_worker_info,
            "first_indices": list(self._indices),
            "first_samples": list(self._fingerprints),
        }


def _fields(sample: Any) -> Iterator[Any]:
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    yield from sample[:_MAX_FIELDS] if isinstance(sample, (tuple, list)) else [sample]


def _digest(value: Any) -> str:
    """Return a short hash, or "" for what can't be compared. Large arrays are thinned first."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, sys.modules["torch"].Tensor):
        if value.device.type != "cpu":
            return ""
        value = _thinned(value.detach().reshape(-1))
    elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        value = _thinned(value.reshape(-1))
    elif isinstance(value, (tuple, list)):
        value = [_digest(item) for item in value[:_VALUES_PER_FIELD]]
    elif not isinstance(value, (str, bytes, int, float)):
        return ""
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.blake2b(content, digest_size=6).hexdigest()


def _thinned(flat: Any) -> Any:
    return flat[:: max(len(flat) // _VALUES_PER_FIELD, 1) | 1].tolist()
