"""Adapts tf.data, and the tapes and tf.functions that mark each step. It adds no op to any graph.

The wrappers carry the module names of what they wrap, so AutoGraph takes them for TensorFlow's.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterator
from time import perf_counter, process_time
from types import CodeType
from typing import Any

from .. import FOLDER, LIBRARY_NOTE, facts, leave_note, stacks, step_events
from ..hooks import around
from . import LoaderAdapter
from .tf_timing import Pass, Pipeline, autotunes, keeps_model, pipeline_of, pool_threads, serials

_MAX_STAGES = 100
_MAX_PREFETCH_WARM_UP = 16
# By class name. The first match counts.
_KINDS = (
    ("service", "DataService"),
    ("reader", "TFRecord|TextLine|FixedLengthRecord"),
    ("interleave", "^_?(Parallel)?Interleave"),
    ("flat_map", "FlatMap"),
    ("map", "Map"),
    ("filter", "Filter"),
    ("batch", "Batch"),
    ("shuffle", "Shuffle"),
    ("repeat", "Repeat"),
    ("take", "TakeDataset"),
    ("cache", "Cache"),
    ("prefetch", "Prefetch"),
)
_RANDOM_OP = re.compile(r"Random(?!Dataset)|TruncatedNormal|Multinomial|SampleDistorted|Rng")
_RANDOM_NAME = re.compile(r"rand|rng|augment|uniform|normal$|choice|shuffle|permut", re.IGNORECASE)
_LIGHT_OP = re.compile(
    "Placeholder|Identity|NoOp|Const|Cast|RealDiv|Mul|AddV2|Sub|FloorMod|OneHot|Pack|Shape|Reshape"
    "|EnsureShape|ExpandDims|Squeeze|StridedSlice"
)
_SHARDING = ("OFF", "DYNAMIC", "FILE", "DATA", "FILE_OR_DATA", "HINT")

# For each data set: when and where it was made, and the stages that a service runs for it.
_origins: weakref.WeakKeyDictionary[Any, tuple[int, stacks.Stack, list[Any]]]
_origins = weakref.WeakKeyDictionary()


def _is_eager() -> bool:
    return bool(sys.modules["tensorflow.python.eager.context"].executing_eagerly())


class _Graph:
    """What a tf.function was seen to do while it was traced."""

    def __init__(self) -> None:
        self.trains = False
        self.draws = False
        self.captured: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unseen_input: Pass | None = None


_passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
_graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
# Those being called. A strategy traces on other threads, so this is not kept for each thread.
_open_graphs: list[_Graph] = []


class TfDataAdapter(LoaderAdapter):
    def patch(self, module: Any) -> None:
        name = module.__name__.rpartition(".")[2]
        if name == "dataset_ops":
            leave_note(FOLDER, LIBRARY_NOTE)
            around(module.DatasetV2, "__init__", _note_dataset)
            # AutoGraph turns a loop over a data set into this.
            around(module.DatasetV2, "reduce", _note_traced_draw)
        elif name == "iterator_ops":
            owned = module.OwnedIterator
            around(owned, "_create_iterator", _begin_local_pass, step_events.end_wait)
            _patch_draws(owned, "_next_internal")
            if hasattr(owned, "_restore_from_tensors"):
                around(owned, "_restore_from_tensors", _note_restoring)
        elif name == "input_lib":
            for kind in (module.DistributedDataset, module.DistributedDatasetsFromFunction):
                around(kind, "__iter__", _begin_strategy_pass, _end_strategy_pass, with_result=True)
            _patch_draws(module.DistributedIteratorBase, "get_next")
        elif name == "backprop":
            around(module.GradientTape, "gradient", _begin_gradient, step_events.end_backward)
        elif name == "polymorphic_function":
            around(module.Function, "__call__", _begin_call, _end_call)
            around(module.func_graph_module, "func_graph_from_py_func", step_events.note_tracing)
        elif name == "server_lib":
            config, native = module.service_config_pb2.WorkerConfig, module._pywrap_server_lib
            around(native, "TF_DATA_NewWorkerServer", lambda c: _note_worker(config.FromString(c)))

    def describe(self, loader: Any) -> dict[str, Any]:
        """Describe a data set. None stands for one that a graph makes and reads by itself."""
        stages, settings = [], {}
        if loader is not None:
            stages = _stages(loader)
            settings = {"autotunes": autotunes(loader), "pool_threads": pool_threads(loader)}
        buffers = [stage["size"] or 0 for stage in stages if stage["kind"] == "prefetch"]
        return {
            "library": "tf.data",
            "settings": settings,
            "stages": [{"name": stage["kind"], "built_at": stage["built_at"]} for stage in stages],
            "built_at": stages[0]["built_at"] if stages else stacks.here(),
            "dataset": "tf.data.Dataset",
            "restarts_cost": True,
            "batches_made_ahead": min(max(buffers, default=0), _MAX_PREFETCH_WARM_UP),
            "tf_data": {**settings, "stages": stages},
        }


ADAPTER = TfDataAdapter()


def _note_worker(config: Any) -> None:
    facts.service_workers[f"{config.protocol}://{config.dispatcher_address}"] += 1


def _note_dataset(dataset: Any, *_: Any) -> None:
    if _is_eager():
        remote = _sent_to_service() if _kind(dataset) == "service" else []
        _origins[dataset] = (next(serials), stacks.here(), remote)


def _patch_draws(iterator_class: type, get_next: str) -> None:
    around(iterator_class, get_next, _begin_draw, _end_draw)
    around(iterator_class, "get_next_as_optional", _begin_draw, _end_optional, with_result=True)


def _begin_local_pass(iterator: Any, dataset: Any) -> Any:
    if not _is_eager() or not step_events.is_between_waits():
        return None
    pipeline = pipeline_of(dataset, False, _origins.get(dataset, (0,))[0])
    _passes[iterator] = Pass(pipeline, keeps_model(dataset))
    return _begin_restart(pipeline)


def _note_restoring(iterator: Any, *_: Any) -> None:
    """Note that an iterator from a checkpoint has no autotuner model: asking for one raises."""
    if each := _passes.get(iterator):
        each.has_model = False


def _begin_strategy_pass(dataset: Any) -> Any:
    if not _is_eager() or not step_events.is_between_waits():
        return None
    written = getattr(dataset, "_original_dataset", None)
    written = getattr(dataset, "_datasets", [None])[0] if written is None else written
    if written is None:
        return None
    pipeline = pipeline_of(written, True, _origins.get(written, (0,))[0])
    wait = _begin_restart(pipeline)
    return wait and (pipeline, wait)


def _end_strategy_pass(token: Any, error: BaseException | None, iterator: Any = None) -> None:
    pipeline, wait = token
    if error is None:
        _passes[iterator] = Pass(pipeline, has_model=False)
    step_events.end_wait(wait, error)


def _begin_restart(pipeline: Pipeline) -> Any:
    return step_events.begin_draw(pipeline.identity, starting_pass=True, for_batch=False)


def _begin_draw(iterator: Any, *_: Any) -> Any:
    if not _is_eager():
        return _note_traced_draw(iterator)
    each = _passes.get(iterator)
    wait = each and step_events.begin_draw(each.pipeline.identity, each.starting)
    return wait and (iterator, wait, perf_counter(), process_time())


def _end_draw(token: Any, error: BaseException | None) -> None:
    iterator, wait, started_s, started_cpu_s = token
    each = _passes[iterator]
    if not each.starting:
        each.pipeline.add_wait(perf_counter() - started_s, process_time() - started_cpu_s)
    step_events.end_wait(wait, _as_python(error))
    if error is None and not each.starting:
        each.after_draw(iterator)
    each.starting = False


def _end_optional(token: Any, error: BaseException | None, optional: Any = None) -> None:
    _end_draw(token, error or (None if optional.has_value() else StopIteration()))


def _as_python(error: BaseException | None) -> BaseException | None:
    return StopIteration() if type(error).__name__ == "OutOfRangeError" else error


def _note_traced_draw(source: Any, *_: Any) -> None:
    if _is_eager():
        return
    for graph in _open_graphs:
        graph.draws = True
        if source in _passes:
            graph.captured.add(source)


def _begin_gradient(*_: Any) -> Any:
    if _is_eager():
        return step_events.begin_gradients("tensorflow", "backward")
    for graph in _open_graphs:
        graph.trains = True
    return None


def _begin_call(function: Any, *args: Any) -> Any:
    """Start timing a tf.function. Its first call traces it, which tells what later calls do."""
    graph = _graphs.get(function) or _graphs.setdefault(function, _Graph())
    timed = None
    if not _is_eager():
        for outer in _open_graphs:
            outer.trains |= graph.trains
            outer.draws |= graph.draws
            outer.captured |= graph.captured
    elif not step_events.is_between_waits():
        return None
    elif graph.draws:
        timed = _begin_drawing_call(graph, args)
    elif graph.trains:
        timed = step_events.begin_gradients("tensorflow", "step")
    _open_graphs.append(graph)
    return graph, graph.draws, timed


def _end_call(token: Any, error: BaseException | None) -> None:
    graph, draws, timed = token
    _open_graphs.remove(graph)
    if timed and draws:
        _end_drawing_call(graph, error, *timed)
    elif timed:
        step_events.end_backward(timed, error)


def _begin_drawing_call(graph: _Graph, args: tuple[Any, ...]) -> Any:
    given = sys.modules["tensorflow.python.util.nest"].flatten(args)
    iterators = {each for each in given if hasattr(each, "get_next") and each in _passes}
    iterators.update(graph.captured)
    iterator = next(iter(iterators), None)
    if iterator is None and graph.unseen_input is None:
        graph.unseen_input = Pass(Pipeline(ADAPTER.describe(None)), has_model=False)
    each: Any = graph.unseen_input if iterator is None else _passes[iterator]
    wait = step_events.begin_draw(each.pipeline.identity, each.starting)
    if wait is None:
        return None
    trainer, _ = wait
    trainer.timeline.activity = "backward"
    # Two iterators may wait side by side, so their waits do not add up.
    model = each.before_call(iterator) if len(iterators) == 1 else None
    return trainer, iterator, each, model, perf_counter(), process_time()


def _end_drawing_call(graph: _Graph, error: BaseException | None, trainer: Any, *call: Any) -> None:
    iterator, each, model, started_s, started_cpu_s = call
    call_s, cpu_s = perf_counter() - started_s, process_time() - started_cpu_s
    batches, wait_s = each.after_call(iterator, model, started_s)
    if wait_s is not None and not each.starting:
        each.pipeline.add_wait(wait_s, cpu_s, call_s - wait_s)
    if batches > 1:
        each.pipeline.use["batches_per_call"] = batches
    each.starting = False
    exhausted = isinstance(_as_python(error), StopIteration) or not batches
    trainer.timeline.end_graph_call(batches, wait_s, graph.trains, exhausted)
    if graph.trains:
        trainer.check_settings_if_due()


def _sent_to_service() -> list[dict[str, Any]]:
    """Return the stages that `distribute` registers. Only its frame still has their data set."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_apply_fn":
        frame = frame.f_back
    dataset = frame and frame.f_locals.get("dataset")
    return [] if dataset is None else [{**stage, "remote": True} for stage in _stages(dataset)]


def _stages(dataset: Any) -> list[dict[str, Any]]:
    """Return the stages from the output back. `feeds` says how far back each one's consumer is."""
    stages: list[dict[str, Any]] = []
    pending = [(dataset, 0)]
    while pending and len(stages) < _MAX_STAGES:
        dataset, consumer = pending.pop()
        if type(dataset).__name__ == "DatasetV1Adapter" or hasattr(dataset, "_wrapped"):
            dataset = dataset._dataset
        _, built_at, remote = _origins.get(dataset, (0, (), []))
        position = len(stages)
        stages.append({**_stage(dataset), "built_at": built_at, "feeds": position - consumer})
        stages += [{**stage, "feeds": stage["feeds"] or 1} for stage in remote]
        pending += [(each, position) for each in reversed(dataset._inputs())]
    return stages


def _kind(dataset: Any) -> str:
    name = type(dataset).__name__
    return next((kind for kind, pattern in _KINDS if re.search(pattern, name)), "other")


def _stage(dataset: Any) -> dict[str, Any]:
    kind = _kind(dataset)
    functions = dataset._functions()
    ops = {op for each in functions for op in _ops(each.function.graph)}
    if kind == "flat_map" and "GeneratorDataset" in ops:
        kind = "generator"
    elif kind == "other" and not dataset._inputs():
        kind = "source"
    python = any("PyFunc" in op for op in ops)
    stage = {
        "kind": kind,
        "size": _value(dataset, "_batch_size", "_count", "_cycle_length", "_buffer_size"),
        "parallel_calls": _value(dataset, "_num_parallel_calls", "_num_parallel_reads"),
        "ordered": getattr(dataset, "_deterministic", None) != "false",
        "own_threads": bool(getattr(dataset, "_use_unbounded_threadpool", False)),
        "python": python,
        "light": all(map(_LIGHT_OP.fullmatch, ops)),
    }
    if kind == "map":
        graph = functions[0].function.graph
        passed = [id(each.op.inputs[0]) for each in graph.outputs if each.op.type == "Identity"]
        stage["no_op"] = passed == list(map(id, graph.inputs)) and stage["light"]
        # A stateless op is as fixed as its seed, unless that is kept in a variable, as by Keras.
        advances = any(op.startswith("Assign") for op in ops)
        stage["random"] = any(
            _RANDOM_OP.search(op) and (advances or not op.startswith("Stateless")) for op in ops
        )
        stage["may_be_random"] = any(map(_RANDOM_OP.search, ops)) or (
            python and any(map(_RANDOM_NAME.search, _names(functions[0]._func, depth=3)))
        )
    elif kind == "shuffle":
        stage["random"] = getattr(dataset, "_reshuffle_each_iteration", None) is not False
        stage["seeded"] = bool(_value(dataset, "_seed") or _value(dataset, "_seed2"))
    elif kind == "service":
        stage["service"] = _service(dataset)
    return stage


def _service(dataset: Any) -> dict[str, Any]:
    messages = sys.modules["tensorflow.core.protobuf.data_service_pb2"]
    mode = messages.ProcessingModeDef.FromString(_value(dataset, "_processing_mode"))
    address = b"%b://%b" % (_value(dataset, "_protocol"), _value(dataset, "_address"))
    return {"address": address.decode(), "sharding": _SHARDING[mode.sharding_policy]}


def _value(dataset: Any, *names: str) -> Any:
    """Return the first of these attributes that the data set has, as a number or bytes."""
    value: Any = next((getattr(dataset, name) for name in names if hasattr(dataset, name)), None)
    value = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(value, bytes):
        return value
    return int(value) if type(value).__name__ in ("int", "int32", "int64") else None


def _ops(graph: Any) -> Iterator[str]:
    yield from (operation.type for operation in graph.get_operations())
    for function in graph._functions.values():
        definition = getattr(function, "cached_definition", None) or function.definition
        yield from (node.op for node in definition.node_def)


def _names(function: Any, depth: int) -> Iterator[str]:
    """Yield the names that the user's function and its callees use, as hints of what it does."""
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or not depth or not stacks.is_users(code.co_filename):
        return
    codes = [code, *(each for each in code.co_consts if isinstance(each, CodeType))]
    for name in {name for each in codes for name in each.co_names + each.co_freevars}:
        yield name
        yield from _names(function.__globals__.get(name), depth - 1)
