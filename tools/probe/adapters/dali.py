"""Adapts DALI's PyTorch iterators: their pipelines, their threads and the parts of each wait.

DALI calls a serial external source inside the iterator's __next__, on the training thread, so the
samples of the wait hold the source's lines. Neither callbacks nor Pipeline's constructor are
wrapped: DALI reads their signatures, and pickles the callbacks.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
import weakref
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from .. import stacks, step_events
from ..facts import read_text, scheduler_times_s, stat_fields, thread_folders
from ..hooks import around
from ..ledger import WARM_UP_STEPS
from ..loaders import Identity
from . import LoaderAdapter

_MAX_LOADERS = 64
# Module, class and method, and the part of a wait that it is. The rest is "hand_over".
_TIMED = (
    ("pipeline", "Pipeline", "share_outputs", "operators"),
    ("pipeline", "Pipeline", "schedule_run", "operators"),
    ("pipeline", "Pipeline", "_iter_setup", "serial_source"),
    ("external_source", "_ExternalSourceGroup", "schedule_and_receive", "parallel_source"),
    ("external_source", "_ExternalDataBatch", "feed", "hand_over"),
)
_MAX_OPERATORS = 200
# Findings point at these. Others' arguments can be as large as a list of every file.
_LOCATED = re.compile(r"decoder|python_?function", re.IGNORECASE)
_ORIGIN = re.compile(r"^ *_origin_stack_(filename|lineno|name): \[(.*), \]$", re.MULTILINE)
_WAIT_PARTS = ("operators", "serial_source", "parallel_source", "hand_over", "rebuilding")
# DALI names its threads. The first match counts.
_THREAD_KINDS = (("[DALI][TP", "pool"), ("[DALI]", "executor"), ("PrefetchWorker", "readers"))
_READING_GAP_S = (0.05, 2.0)


class _Loader:
    """An iterator, and those that the job builds in its place for later epochs."""

    def __init__(self, description: dict[str, Any]) -> None:
        pipeline = description["dali"]
        self.meter = ThreadMeter(pipeline["num_threads"] * pipeline["pipelines"])
        self.clock = WaitClock()
        measured = {**pipeline, "use": self.meter.sums, "waits": self.clock.sums}
        self.identity = Identity({**description, "dali": measured})
        self.starting_pass = True

    def begin_wait(self, part: str, for_batch: bool) -> Any:
        self.starting_pass |= not for_batch
        token = step_events.begin_draw(self.identity, self.starting_pass, for_batch)
        if token is None:
            return None
        if for_batch:
            self.starting_pass = False
            # Now, while DALI's threads are still at whatever holds this batch up.
            self.meter.count_draw()
        if self.meter.draws > WARM_UP_STEPS:
            self.clock.start(part)
        return self, token


_by_iterator: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
_by_description: dict[str, _Loader] = {}
_by_place: dict[stacks.Stack, _Loader] = {}


class DaliAdapter(LoaderAdapter):
    def patch(self, module: Any) -> None:
        # DALIClassificationIterator is a DALIGenericIterator, and old releases have no ragged one.
        for name in ("DALIGenericIterator", "DALIRaggedIterator"):
            if iterator_class := getattr(module, name, None):
                around(iterator_class, "__init__", _begin_construction, _end_construction)
                around(iterator_class, "__next__", _begin_next, _end_wait)
                around(iterator_class, "reset", _begin_reset, _end_wait)
        for module_name, class_name, method, part in _TIMED:
            owner = getattr(sys.modules[f"nvidia.dali.{module_name}"], class_name)
            around(owner, method, lambda *_, part=part: WaitClock.enter(part), WaitClock.leave)

    def describe(self, loader: Any) -> dict[str, Any]:
        """Describe an iterator as its constructor returns, by the first of its like pipelines."""
        first = loader._pipes[0]
        settings = {
            "pipelines": len(loader._pipes),
            "batch_size": int(first.max_batch_size),
            "num_threads": int(first.num_threads),
            "prefetch_queue_depth": int(first.cpu_queue_size),
            "runs_ahead": bool(first.exec_async),
        }
        # A pipeline that was deserialized has no graph in Python.
        instances = {_name_and_device(each): each for each in reversed(first._ops or ())}
        operators = [
            {
                "name": name,
                "device": device,
                "declared_at": _declared_at(instance) if _LOCATED.search(name) else None,
            }
            for (name, device), instance in list(reversed(instances.items()))[:_MAX_OPERATORS]
        ]
        groups = sorted(first._input_callbacks or (), key=lambda group: group.instances[0].id)
        sources = [_source(group, first) for group in groups]
        return {
            "library": "dali",
            "settings": settings,
            "stages": [{"name": each["name"]} for each in reversed(operators)],
            "built_at": stacks.here(),
            "dataset": type(loader).__name__,
            "dali": {**settings, "operators": operators, "sources": sources},
        }


ADAPTER = DaliAdapter()


def _begin_construction(iterator: Any, *_: Any) -> Any:
    """Time the constructor's wait for a batch, unless it is this line's first: that is start-up."""
    place = stacks.here()
    earlier = _by_place.get(place)
    return iterator, place, earlier and earlier.begin_wait("rebuilding", for_batch=False)


def _end_construction(token: Any, error: BaseException | None) -> None:
    iterator, place, wait = token
    if wait:
        _end_wait(wait, error)
    if error is not None:
        return
    description = ADAPTER.describe(iterator)
    if len(_by_description) >= _MAX_LOADERS:
        _by_description.clear()
        _by_place.clear()
    # One line may build both the training and the validation loader, which differ in size.
    key = repr((description, iterator.size))
    loader = _by_description.setdefault(key, _Loader(description))
    loader.meter.follow([pid for p in iterator._pipes if p._py_pool for pid in p._py_pool.pids()])
    _by_iterator[iterator] = _by_place[place] = loader


def _begin_reset(iterator: Any) -> Any:
    loader = _by_iterator.get(iterator)
    return loader and loader.begin_wait("hand_over", for_batch=False)


def _begin_next(iterator: Any) -> Any:
    loader = _by_iterator.get(iterator)
    if loader is None:  # its constructor is still running
        return None
    if loader.starting_pass:
        loader.identity.with_grad = sys.modules["torch"].is_grad_enabled()
    return loader.begin_wait("hand_over", for_batch=True)


def _end_wait(token: Any, error: BaseException | None) -> None:
    loader, wait = token
    loader.clock.stop()
    loader.starting_pass |= isinstance(error, StopIteration)
    step_events.end_wait(wait, error)


def _name_and_device(instance: Any) -> tuple[str, str]:
    operator = instance._op
    named = getattr(operator, "_operator_name", None)
    name = named() if named else type(operator).__name__
    return re.sub(r"^nvidia\.dali\.(fn\.|ops\.)?", "", name), str(operator.device)


def _source(group: Any, pipeline: Any) -> dict[str, Any]:
    is_iterator = group.source_desc.kind.name != "CALLABLE"
    return {
        "gives": "iterator" if is_iterator else "batches" if group.batch else "samples",
        "py_num_workers": int(pipeline.py_num_workers) if group.parallel else 0,
        "prefetch_queue_depth": int(group.prefetch_queue_depth) if group.parallel else 0,
        "declared_at": _declared_at(group.instances[0]),
    }


def _declared_at(instance: Any) -> stacks.Frame | None:
    """Return the user's line that made an operator, from the text that DALI keeps for errors."""
    origin = {key: values.split(", ") for key, values in _ORIGIN.findall(str(instance.spec))}
    if len(origin) < 3 or len({len(values) for values in origin.values()}) > 1:
        return None
    frames = zip(origin["filename"], map(int, origin["lineno"]), origin["name"])
    for file, line, function in reversed(list(frames)):
        path = file if file.startswith("<") else os.path.abspath(file)
        if stacks.is_users(path):
            source = linecache.getline(file, line).strip()[:200]
            return stacks.Frame(path, line, function, True, source, function)
    return None


class WaitClock:
    """Times the parts of a wait, charging the training thread to one part at a time.

    Samples would not do: the calls that follow a source let go of the GIL, and so draw its samples.
    """

    running: WaitClock | None = None

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {part: {"wall_s": 0.0, "cpu_s": 0.0} for part in _WAIT_PARTS}
        self._part = "hand_over"
        self._thread = 0
        self._mark = (0.0, 0.0)

    def start(self, part: str) -> None:
        self._part, self._thread, self._mark = part, get_ident(), (perf_counter(), thread_time())
        WaitClock.running = self

    def stop(self) -> None:
        if WaitClock.running is self:
            self._switch("hand_over")
            WaitClock.running = None

    def _switch(self, part: str) -> str:
        left, before = self._part, self._mark
        self._part, self._mark = part, (perf_counter(), thread_time())
        self.sums[left]["wall_s"] += self._mark[0] - before[0]
        self.sums[left]["cpu_s"] += self._mark[1] - before[1]
        return left

    @staticmethod
    def enter(part: str) -> Any:
        clock = WaitClock.running
        if clock is None or clock._thread != get_ident() or clock._part == "rebuilding":
            return None
        return clock, clock._switch(part)

    @staticmethod
    def leave(token: Any, error: BaseException | None) -> None:
        clock, outer = token
        clock._switch(outer)


class _Task(NamedTuple):
    kind: str
    cpu_s: float
    queued_s: float


class _Reading(NamedTuple):
    at_s: float
    draws: int
    all_draws: int
    tasks: dict[str, _Task]


class ThreadMeter:
    """Sums, from /proc, the CPU that DALI's threads and source workers use for one iterator."""

    _all_draws = 0

    def __init__(self, pool_threads: int) -> None:
        # Goes into the record as it is, so it never gains a key while that is being written.
        self.sums: dict[str, Any] = {
            "batches": 0,
            "readings": 0,
            "readings_in_io": 0,
            **{
                kind: {"cpu_s": 0.0, "queued_s": 0.0}
                for kind in ("pool", "executor", "readers", "source_workers")
            },
        }
        self._pool_threads = pool_threads
        self.draws = 0
        self._started_s = perf_counter()
        self._last: _Reading | None = None
        self._kinds: dict[str, str | None] = {}
        self._workers: dict[str, str] = {}

    def follow(self, worker_pids: list[int]) -> None:
        """Start on a newly built pipeline, which has new threads and these source workers."""
        self._last = None
        self._workers = {f"/proc/{pid}": "source_workers" for pid in worker_pids}

    def count_draw(self) -> None:
        self.draws += 1
        ThreadMeter._all_draws += 1
        now_s, last = perf_counter(), self._last
        gap_s = min(max((now_s - self._started_s) / 50, _READING_GAP_S[0]), _READING_GAP_S[1])
        if last is None or now_s - last.at_s >= gap_s:
            self._last = _Reading(now_s, self.draws, ThreadMeter._all_draws, self._tasks())
            if last:
                self._add(last, self._last)

    def _tasks(self) -> dict[str, _Task]:
        known = self._kinds
        self._kinds = {f: known[f] if f in known else _thread_kind(f) for f in thread_folders()}
        tasks = {}
        for folder, kind in {**self._kinds, **self._workers}.items():
            if kind and (times_s := scheduler_times_s(folder)):
                cpu_s = _process_cpu_s(folder) if kind == "source_workers" else times_s[0]
                tasks[folder] = _Task(kind, cpu_s, times_s[1])
        return tasks

    def _add(self, start: _Reading, end: _Reading) -> None:
        batches = end.draws - start.draws
        if end.all_draws - start.all_draws > 3 * batches:  # another iterator had a pass meanwhile
            return
        used = [
            _Task(task.kind, task.cpu_s - before.cpu_s, task.queued_s - before.queued_s)
            for folder, task in end.tasks.items()
            if (before := start.tasks.get(folder))
        ]
        # All pipelines' threads have the same names. The busiest are those of the one in use.
        pool = sorted((task for task in used if task.kind == "pool"), reverse=True)
        if not pool:
            return
        for task in pool[: self._pool_threads] + [task for task in used if task.kind != "pool"]:
            self.sums[task.kind]["cpu_s"] += task.cpu_s
            self.sums[task.kind]["queued_s"] += task.queued_s
        self.sums["batches"] += batches
        self.sums["readings"] += 1
        self.sums["readings_in_io"] += any(
            _is_in_io(folder, task.kind) for folder, task in end.tasks.items()
        )


def _process_cpu_s(folder: str) -> float:
    """Return the CPU seconds of all a process's threads, and of the programs that it has run."""
    return sum(map(int, stat_fields(folder)[11:15])) / os.sysconf("SC_CLK_TCK")


def _thread_kind(folder: str) -> str | None:
    name = read_text(f"{folder}/comm")
    return next((kind for prefix, kind in _THREAD_KINDS if name.startswith(prefix)), None)


def _is_in_io(folder: str, kind: str) -> bool:
    """Return whether a thread waits for storage. Readers map their files, so a decoder may."""
    if kind not in ("pool", "readers"):
        return False
    state = "".join(stat_fields(folder)[:1])
    if kind == "readers" and state == "S":
        # One that is ahead sleeps on a lock. Some kernels do not say where a thread sleeps.
        sleeps_in = read_text(f"{folder}/wchan")
        return sleeps_in not in ("", "0") and "futex" not in sleeps_in
    return state == "D"
