"""Follows each tf.data pipeline through its passes, and sums what its stages and waits cost.

The costs come from the model that the autotuner keeps of each iterator, so nothing is added to it.
That holds the pipeline as it runs, after tf.data's own rewrites, with each node's time and count
of elements, and the times between the latest 100 requests for a batch.
"""

from __future__ import annotations

import importlib
import os
import re
import sys
import weakref
from collections.abc import Iterator
from itertools import count
from time import perf_counter
from types import CodeType
from typing import Any

from .. import facts, stacks
from ..loaders import Identity
from . import load

_MAX_PIPELINES = 64
_MAX_LINES = 200
_FIRST_TIMING_GAP_S = 0.1
_LAST_TIMING_GAP_S = 5
# tf.data leaves longer gaps between requests out of its list.
_LONGEST_LISTED_GAP_S = 10
_INTERLEAVING = (1, 2)  # NodeClass: the first input gives the files, and the others read them
_HAS_BUFFER = re.compile("Prefetch|Parallel|AndBatch|DataService")
# A node's name, and the kinds of stage that it can stand for. Its time goes to the last listed.
_STANDS_FOR = (
    ("MapAndBatch", [("batch",), ("map",)]),
    ("Interleave|FlatMap", [("interleave", "flat_map", "reader", "generator")]),
    ("Map", [("map",)]),
    ("Filter", [("filter",)]),
    ("Batch", [("batch",)]),
    ("Shuffle", [("shuffle",)]),
    ("Cache.*Impl", [("cache",)]),
    ("DataService", [("service",)]),
)

# Puts in order the making of data sets and the first reading of pipelines.
serials = count()


class _PythonLines:
    """Sums the seconds that a pipeline's Python code is seen in each call of the user's."""

    def __init__(self, rows: list[list[Any]]) -> None:
        self._rows = rows
        self._by_line: dict[stacks.Stack, list[Any]] = {}

    def sample(self, seconds: float) -> None:
        for raw_stack in stacks.capture_threads():
            entry = next((n for n, (code, _) in enumerate(raw_stack) if _calls_users(code)), None)
            if entry is None:
                continue
            called = stacks.number(raw_stack[:entry])
            users = [depth for depth, n in enumerate(called) if stacks.frames[n].is_users]
            line = called[users[-1] :] if users else ()
            if line not in self._by_line and len(self._rows) >= _MAX_LINES / 2:
                line = line[:1]  # a library's many stacks must leave room for the user's lines
            if line not in self._by_line and len(self._rows) < _MAX_LINES:
                self._rows.append(self._by_line.setdefault(line, [line, 0.0]))
            if line in self._by_line:
                self._by_line[line][1] += seconds


def _calls_users(code: CodeType) -> bool:
    """Return whether tf.data, or a worker of a Keras PyDataset, enters the job's Python here."""
    if code.co_name == "get_index":
        return code.co_filename.endswith("/py_dataset_adapter.py")
    return code.co_name == "__call__" and code.co_filename.endswith("/ops/script_ops.py")


class Pipeline:
    """A data set, and those that the job builds in its place for later epochs."""

    def __init__(
        self, description: dict[str, Any], trains: bool = True, distributed: bool = False
    ) -> None:
        self.stages = stages = description["tf_data"]["stages"]
        self.read_at_serial = next(serials)
        self.use: dict[str, Any] = {
            **dict.fromkeys(("wait_s", "wait_cpu_s", "mixed_s", "running_s", "queued_s"), 0.0),
            "timed_batches": 0,
            "stage_s": [0.0] * len(stages),
            "stage_calls": [0.0] * len(stages),
            "python_lines": [],
        }
        measured = {**description["tf_data"], "distributed": distributed, "use": self.use}
        self.identity = Identity({**description, "tf_data": measured})
        self.identity.with_grad = trains
        if any(stage["python"] for stage in stages):
            self.identity.sample_threads = _PythonLines(self.use["python_lines"]).sample
        # What one batch took to train on, when that was last seen inside a graph.
        self.training_s: float | None = None
        self._started_s = self._timed_s = perf_counter()
        self._timings = 0
        self._threads: dict[str, tuple[float, float]] = {}

    def add_wait(self, wait_s: float, cpu_s: float, mixed_s: float = 0) -> None:
        """Add a wait, and the CPU that the process used in it and in `mixed_s` of training."""
        self.use["wait_s"] += wait_s
        self.use["wait_cpu_s"] += cpu_s
        self.use["mixed_s"] += mixed_s

    def is_due(self) -> bool:
        now_s = perf_counter()
        gap_s = min(_FIRST_TIMING_GAP_S + (now_s - self._started_s) / 50, _LAST_TIMING_GAP_S)
        if now_s - self._timed_s < gap_s:
            return False
        self._timed_s = now_s
        self._timings += 1
        if self._timings.bit_length() > (self._timings - 1).bit_length():  # ever more seldom
            self._read_threads()
        return True

    def _read_threads(self) -> None:
        times_s = {folder: facts.scheduler_times_s(folder) for folder in facts.thread_folders()}
        earlier, self._threads = self._threads, {key: s for key, s in times_s.items() if s}
        for thread in earlier.keys() & self._threads.keys():
            self.use["running_s"] += self._threads[thread][0] - earlier[thread][0]
            self.use["queued_s"] += self._threads[thread][1] - earlier[thread][1]

    def add_stage_costs(self, earlier: Any, model: Any) -> None:
        batches = _delivered(model) - (_delivered(earlier) if earlier else 0)
        self.use["works_ahead"] = any(_HAS_BUFFER.search(n.name) for n in model.nodes.values())
        self.use["timed_batches"] += batches
        for position, seconds, calls in _stage_costs(self.stages, earlier, model):
            self.use["stage_s"][position] += seconds * batches
            self.use["stage_calls"][position] = calls


class Pass:
    """One iterator's pass. It holds no reference to the iterator, whose threads would live on."""

    def __init__(self, pipeline: Pipeline, has_model: bool) -> None:
        self.pipeline = pipeline
        self.has_model = has_model
        self.starting = True
        self._timed_model: Any = None
        self._last_call: tuple[Any, float] | None = None

    def after_draw(self, iterator: Any) -> None:
        self._last_call = None
        if self.pipeline.is_due() and self.has_model:
            self._time_stages(_read_model(iterator))

    def _time_stages(self, model: Any) -> None:
        self.pipeline.add_stage_costs(self._timed_model, model)
        self._timed_model = model

    def before_call(self, iterator: Any) -> Any:
        """Return the autotuner's model as it stands before a graph reads the iterator."""
        if not self.has_model:
            return None
        return self._last_call[0] if self._last_call else _read_model(iterator)

    def after_call(self, iterator: Any, earlier: Any, started_s: float) -> tuple[int, float | None]:
        """Return the batches that a graph drew, and its seconds of waiting if that can be told."""
        ended_s = perf_counter()
        if earlier is None:
            return 1, None
        model = _read_model(iterator)
        last_call, self._last_call = self._last_call, (model, ended_s)
        if self.pipeline.is_due():
            self._time_stages(model)
        batches = _delivered(model) - _delivered(earlier)
        gaps_s = _new_gaps_s(earlier, model)
        if not batches:
            return 0, ended_s - started_s
        between_s = started_s - last_call[1] if last_call else _LONGEST_LISTED_GAP_S
        if len(gaps_s) >= batches and between_s < _LONGEST_LISTED_GAP_S / 2:
            # A graph may ask for its next batch while it trains on the last, and such a wait
            # costs nothing. Only the first gap, which spans two calls, is sure to hold a step.
            self.pipeline.training_s = gaps_s[0] - between_s
            training_s = max(sum(gaps_s) - between_s, batches * self.pipeline.training_s)
            # That gap began in the last call, so one wait may be negative. Their sum is right.
            least_s = 0 if batches > 1 else started_s - ended_s - gaps_s[0]
            return batches, max(ended_s - started_s - training_s, least_s)
        if self.pipeline.training_s is None:
            return batches, None
        return batches, max(ended_s - started_s - batches * self.pipeline.training_s, 0)


_by_dataset: weakref.WeakKeyDictionary[Any, dict[Any, Pipeline]] = weakref.WeakKeyDictionary()
_by_description: dict[str, Pipeline] = {}


def pipeline_of(dataset: Any, distributed: bool, made_serial: int) -> Pipeline:
    """Return the pipeline that a data set belongs to. `made_serial` tells when it was made."""
    trains = not _keras_evaluates()
    use = (distributed, trains)
    known = _by_dataset.setdefault(dataset, {})
    if use not in known:
        description = load("tf_data").describe(dataset)
        key = repr((description["tf_data"]["stages"], use))
        earlier = _by_description.get(key)
        # One made before its like was ever read is another split of the data, not a new epoch.
        if earlier is None or made_serial < earlier.read_at_serial:
            if len(_by_description) >= _MAX_PIPELINES:
                _by_description.clear()
            earlier = _by_description[key] = Pipeline(description, trains, distributed)
        known[use] = earlier
    return known[use]


def _keras_evaluates() -> bool:
    return any(
        code.co_name in ("evaluate", "predict") and "keras/" in code.co_filename
        for code, _ in stacks.capture(sys._getframe())
    )


def autotunes(dataset: Any) -> bool:
    return dataset.options().autotune.enabled is not False


def pool_threads(dataset: Any) -> int:
    """Return the size of the pool that runs a data set's functions, waiting or not."""
    context = sys.modules["tensorflow.python.eager.context"].context()
    variable = os.environ.get("TF_NUM_INTEROP_THREADS", "")
    sizes = (
        dataset.options().threading.private_threadpool_size or 0,
        context.inter_op_parallelism_threads,
        int(variable) if variable.isdecimal() else 0,
    )
    return next((size for size in sizes if size > 0), len(os.sched_getaffinity(0)))


def keeps_model(dataset: Any) -> bool:
    """Return whether the autotuner keeps a model. Asking for a missing one prints a line."""
    return hasattr(_ops(), "iterator_get_model_proto") and autotunes(dataset)


def _ops() -> Any:
    return sys.modules["tensorflow.python.ops.gen_experimental_dataset_ops"]


def _read_model(iterator: Any) -> Any:
    messages = importlib.import_module("tensorflow.core.framework.model_pb2")
    content = _ops().iterator_get_model_proto(iterator._iterator_resource).numpy()
    return messages.ModelProto.FromString(content)


def _delivered(model: Any) -> int:
    return int(model.nodes[model.output].num_elements) if model.output in model.nodes else 0


def _new_gaps_s(earlier: Any, model: Any) -> list[float]:
    """Return the gaps between requests that follow the sliding list's overlap with the earlier."""
    before, now = list(earlier.gap_times), list(model.gap_times)
    kept = next(
        n for n in range(min(len(before), len(now)), -1, -1) if now[:n] == before[len(before) - n :]
    )
    return [gap_us / 1e6 for gap_us in now[kept:]]


def _stage_costs(
    stages: list[dict[str, Any]], earlier: Any, model: Any
) -> Iterator[tuple[int, float, float]]:
    """Yield each running stage's position, its seconds for one batch, and its calls at once."""
    local = [n for n, stage in enumerate(stages) if not stage.get("remote")]
    # tf.data drops a map that does nothing.
    left = [n for n in local if not stages[n].get("no_op")]
    for node, seconds in _costs(model, earlier, model.output, 1):
        wanted = next((kinds for name, kinds in _STANDS_FOR if re.search(name, node.name)), [])
        position = None
        for kinds in wanted:
            position = next((n for n in left if stages[n]["kind"] in kinds), None)
            left = [n for n in left if position is None or n > position]
        if position is not None:
            calls = [each.state_value for each in node.parameters if each.name == "parallelism"]
            yield position, seconds, max([1, *calls])


def _costs(model: Any, earlier: Any, number: int, per_batch: float) -> Iterator[tuple[Any, float]]:
    """Yield each node's seconds per batch, from its cost per element: counts restart each pass."""
    if number not in model.nodes:
        return
    node = model.nodes[number]
    elements, time_ns = node.num_elements, node.processing_time
    if earlier is not None and number in earlier.nodes:
        elements -= earlier.nodes[number].num_elements
        time_ns -= earlier.nodes[number].processing_time
    seconds = time_ns / 1e9 / elements if elements > 0 else 0
    inputs = [each for each in node.inputs if each in model.nodes]
    if node.node_class in _INTERLEAVING:
        inputs, readers = inputs[:1], inputs[1:]
        seconds += _seconds_per_element(model, readers) if elements > 0 else 0
    yield node, seconds * per_batch
    for each in inputs:
        ratio = node.ratio or model.nodes[each].num_elements / max(node.num_elements, 1)
        yield from _costs(model, earlier, each, per_batch * ratio)


def _seconds_per_element(model: Any, readers: list[int]) -> float:
    counts = {number: model.nodes[number].num_elements for number in readers}
    total_s = sum(s for each, n in counts.items() for _, s in _costs(model, None, each, n))
    return total_s / max(int(sum(counts.values())), 1)
