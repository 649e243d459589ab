"""Carries out Stoker's requests on the job's training loader, one after another."""

from __future__ import annotations

import atexit
import itertools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from .. import stacks
from . import caches, samples, shared, sources
from .stopwatch import Stopwatch
from .target import Target

_WRITING_GAP_S = 0.25
_POLL_S = 0.01
_CHECKS = {"samples": samples.read, "caches": caches.compare, "shared": shared.describe}

Iterate = Callable[[Any], Iterator[Any]]


class Runner:
    def __init__(self) -> None:
        self.is_fetching = False
        # The loss's, once it has been on a GPU.
        self.device: Any = None
        self.set_threads: Callable[[int], None] = lambda _: None
        self.threads_set_at: stacks.Frame | None = None
        self._pid: int | None = None
        self._request: dict[str, Any] = {}
        self._number = 0
        self._result: dict[str, Any] = {}
        self._written_s = 0.0
        self._stopwatch: Stopwatch | None = None
        self._batch_source: sources.BatchSource | None = None
        self._twin: Any = None
        self._replay: Iterator[Any] | None = None
        self.source: Iterator[Any] = iter(())

    def configure(self, folder: str, rules: dict[str, Any]) -> None:
        self._folder, self._skipped_batches = folder, rules["skipped_batches"]
        self.target = Target(rules)

    def begin_pass(self, loader: Any, iterate: Iterate) -> Iterator[Any]:
        if self.is_fetching or not self.target.accepts(loader):
            if self._stopwatch and not self.is_fetching:
                self._stopwatch.lose_track()
            return iterate(loader)
        if self._stopwatch:
            self._stopwatch.end_pass()
        if loader is not self.target.loader:
            self._drop_source()  # no workers outlive a loader that the job rebuilds
            self._batch_source = sources.batch_source_for(
                loader, iterate, self._batch_source, self._skipped_batches
            )
        self._iterate = iterate
        if self.target.begin_pass(loader):
            self._result["changes_dataset"] = True
        if self._pid is None:
            self._begin_launch()
        if self._batch_source:
            self._batch_source.left = sources.batches_in_pass(loader)
        self._open_source()
        return _Pass(self, loader)

    def draw(self) -> Any:
        stopwatch = self._stopwatch
        assert stopwatch
        stopwatch.device = self.device
        stopwatch.end_step()
        if stopwatch.has_enough:
            stopwatch.drain()
            self._write_result(done=True)
            self._take_requests()
            self._open_source()
            stopwatch = self._stopwatch
            assert stopwatch
        self.show_life()
        try:
            batch = self._timed(lambda: next(self.source))
        finally:
            if not self._result.get("worker_pids"):  # a data set may change itself as it is read
                self.target.note_dataset()
        self.target.has_drawn = True
        if self._batch_source and self._batch_source.left:
            self._batch_source.left -= 1
        is_first = stopwatch.first_wait_s is None
        # A pass that only takes the data's statistics is not training.
        stopwatch.deliver(counts=self.target.has_trained)
        if is_first:
            self._result["batch_bytes"] = sources.size_bytes(batch)
        if is_first or len(stopwatch.steps) == 2:  # Stoker is less patient after each of these
            self._write_result()
        return batch

    def show_life(self) -> None:
        if self._pid == os.getpid() and time.monotonic() > self._written_s + _WRITING_GAP_S:
            self._write_result()

    def _begin_launch(self) -> None:
        self._pid = os.getpid()
        self._usual_threads = sys.modules["torch"].get_num_threads()
        atexit.register(self._write_result)
        self._take_requests()

    def _take_requests(self) -> None:
        """Carries out requests for checks, and returns at the first request to time steps."""
        while True:
            self._request = self._next_request()
            self._stopwatch = None
            self._drop_source()
            self._result = {}
            self._write_result()
            if self._request["kind"] not in _CHECKS:
                break
            self._run_check()
        self._stopwatch = Stopwatch(self._request)
        cuda = sys.modules["torch"].cuda
        if self.device is None and not self.target.trains and cuda.is_initialized():
            self.device = cuda.current_device()
        self._stopwatch.device = self.device
        threads = self._request["torch_threads"] or self._usual_threads
        if threads != sys.modules["torch"].get_num_threads():
            self.set_threads(threads)

    def _run_check(self) -> None:
        check = _CHECKS[self._request["kind"]]
        self.is_fetching = True
        try:
            self._result = check(self.target.loader, self._batch_source, self._request)
        except Exception:  # the job's own code failed under these settings
            self._result = {"error": traceback.format_exc()}
        self.is_fetching = False
        self._write_result(done=True)

    def _next_request(self) -> dict[str, Any]:
        path = os.path.join(self._folder, f"order-{self._number + 1}.json")
        while not os.path.exists(path):
            time.sleep(_POLL_S)
        self._number += 1
        with open(path, encoding="utf-8") as file:
            request: dict[str, Any] = json.load(file)
        return request

    def _open_source(self) -> None:
        assert self._stopwatch
        self._stopwatch.begin_pass()
        self.source = iter(())  # the last pass's workers end here, unless they persist
        self.source = self._timed(self._new_source)

    def _new_source(self) -> Iterator[Any]:
        left = self._batch_source.left if self._batch_source else None
        if self._replay:
            return itertools.islice(self._replay, left)
        loader, settings = self.target.loader, self._request["settings"]
        if self._batch_source:
            if self._twin is None:
                self._twin = sources.copy_of(loader, settings, self._batch_source)
            loader = self._twin
        else:
            sources.apply_settings(loader, settings)
        source = self._iterate(loader) if left != 0 else iter(())
        self._result["worker_pids"] = [worker.pid for worker in getattr(source, "_workers", ())]
        if self._request["kind"] == "replay" and left != 0:
            self._replay = sources.replay(source)
            return itertools.islice(self._replay, left)
        return source

    def _drop_source(self) -> None:
        sources.stop_workers(self.source)
        self._twin = self._replay = None

    def _timed(self, action: Callable[[], Any]) -> Any:
        assert self._stopwatch
        self._stopwatch.begin_wait()
        self.is_fetching = True
        try:
            return action()
        finally:
            self.is_fetching = False
            self._stopwatch.end_wait()

    def _write_result(self, done: bool = False) -> None:
        self._written_s = time.monotonic()
        result = {
            **self._result,
            "pid": self._pid,
            "done": done,
            "written_s": self._written_s,
            **(self._stopwatch.as_json() if self._stopwatch else {}),
            "can_switch": self._batch_source is not None,
            "batches_in_pass": sources.batches_in_pass(self.target.loader),
            "drawn_batches": self._batch_source.drawn if self._batch_source else 0,
            "threads_set_at": self.threads_set_at,
        }
        path = os.path.join(self._folder, f"answer-{self._number}-{self._pid}")
        with open(path, "w", encoding="ascii") as file:
            file.write(json.dumps(result))
        os.replace(path, f"{path}.json")


class _Pass:
    """What the job gets from iter(loader)."""

    def __init__(self, runner: Runner, loader: Any) -> None:
        self._runner = runner
        self._loader = loader

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        return self._runner.draw()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner.source, name)
