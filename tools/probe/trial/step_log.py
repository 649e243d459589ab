"""The probe's part in a proof: seeds the job, and logs each step's time or its data.

steps-RANK.jsonl   the events of tools/evidence/step_logs.py
pictures-RANK      thumbnails of the images among the data
draws              the generators' states after each batch or step that drew from them
first-draws        the state of each of the data set's own generators as a worker began to use it
loaded-N           the Nth watched file was loaded
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import numbers
import os
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep
from types import ModuleType
from typing import IO, Any

from .. import leave_note
from ..imports import transparent, when_imported
from . import chance, sites, sources
from .fingerprints import fingerprint
from .passes import Indices, Pass
from .stopwatch import Clock, Moment

_WRITING_GAP_S = 0.1
_SIGN_OF_LIFE_S = 0.5
_LAST_COLLECTIVE_S = 0.5


def install(folder: str, request: dict[str, Any]) -> None:
    log = StepLog(folder, request)
    seed = int(os.environ.get("RANK") or 0)
    random.seed(seed)
    patches: dict[str, Callable[[ModuleType], Any]] = {
        "numpy.random": lambda module: chance.seed_numpy(module, seed),
        "torch": lambda module: log.patch_torch(module, seed),
        "jax": lambda _: log.patch_jax(),
    }
    when_imported(patches, lambda module: patches[module.__name__](module))
    if request["sites"]:
        sites.install(folder, request["sites"], lambda: log.has_begun)
    if request["watched_files"]:
        sys.addaudithook(functools.partial(_note_loading, folder, request["watched_files"]))


def _note_loading(folder: str, files: list[str], event: str, args: tuple[Any, ...]) -> None:
    """Leaves a note when a watched file is loaded.

    A module counts once it runs, as a job may read its own source only to keep a copy.
    """
    if event == "exec":
        path = getattr(args[0], "co_filename", "")
    elif event == "open" and isinstance(args[0], (str, os.PathLike)):
        path = os.fsdecode(args[0])
    else:
        return
    is_use = path.endswith(".py") == (event == "exec")
    if is_use and any(file.endswith(os.path.basename(path)) for file in files):
        for number, file in enumerate(files):
            if file == os.path.realpath(path):
                leave_note(folder, f"loaded-{number}")


class _Thread(threading.local):
    # Whether it is making a batch or running a backward pass, rather than a forward pass.
    is_aside = False


class StepLog:
    def __init__(self, folder: str, request: dict[str, Any]) -> None:
        self.request = request
        self.steps = 0
        self.cut_after: int | None = None
        self.rank = 0
        self._folder = folder
        self._batches = self._samples = self._fetches = 0
        self._thread = _Thread()
        self._clock = Clock()
        self._unwritten: deque[tuple[Moment | None, dict[str, Any]]] = deque()
        self._events: IO[str] | None = None
        self._writing = threading.RLock()
        self._written_s = 0.0
        self._indices: weakref.WeakKeyDictionary[Any, Indices] = weakref.WeakKeyDictionary()
        self._states: set[int] = set()

    def patch_torch(self, torch: Any, seed: int) -> None:
        torch.manual_seed(seed)
        self._torch, data = torch, torch.utils.data
        backward, iterate = torch.autograd.backward, data.DataLoader.__iter__
        sampler_of = data.DataLoader._index_sampler.fget

        @transparent
        def logged_backward(*args: Any, **kwargs: Any) -> Any:
            if self.request["step"] == "backward" and not self._thread.is_aside:
                self.aside(lambda: self._note_backward(args[0] if args else kwargs["tensors"]))
            return self.aside(lambda: backward(*args, **kwargs))

        def begin_pass(loader: Any) -> Any:
            trains = torch.is_grad_enabled() or self.request["step"] == "batch"
            if not trains or self._thread.is_aside or data.get_worker_info():
                return iterate(loader)
            if type(loader.dataset).__name__ == self.request["dataset"]:
                self._inject_settings(loader)
            if not isinstance(loader.dataset, data.IterableDataset):
                indices = self._indices.setdefault(loader, Indices(loader.generator, self))
                indices.sampler = sampler_of(loader)
            return Pass(loader, iterate, self._indices.get(loader), self)

        def indices_of(loader: Any) -> Any:
            return self._indices[loader] if loader in self._indices else sampler_of(loader)

        torch.autograd.backward = functools.wraps(backward)(logged_backward)
        data.DataLoader.__iter__, data.DataLoader._index_sampler = begin_pass, property(indices_of)
        if self.request["compares"]:
            from .consumption import Consumption

            self._patch_fetcher(data._utils.fetch._MapDatasetFetcher, by_indices=True)
            self._patch_fetcher(data._utils.fetch._IterableDatasetFetcher, by_indices=False)
            self._consumption = Consumption(self._thread)
            if self.request["step"] == "backward":
                self._consumption.start()

    def patch_jax(self) -> None:
        if self.request["step"] == "backward":
            # A torch job may import a JAX whose insides differ, and must still run.
            with contextlib.suppress(ImportError, AttributeError):
                from .jax_steps import JaxSteps

                JaxSteps(self).start()

    @property
    def is_aside(self) -> bool:
        return self._thread.is_aside

    @property
    def has_begun(self) -> bool:
        """Whether the job is past its set-up."""
        return bool(self.steps or self._fetches)

    def aside(self, action: Callable[[], Any]) -> Any:
        """Runs what is no part of a step's forward pass."""
        was_aside, self._thread.is_aside = self._thread.is_aside, True
        try:
            return action()
        finally:
            self._thread.is_aside = was_aside

    def note_pass(self, loader: Any, batches: int | None, cut_after: int | None) -> None:
        self._samples = sources.length_of(loader.dataset) or 0
        self._note(
            "Pass",
            batches=batches,
            samples=self._samples or None,
            workers=int(loader.num_workers),
            batches_in_flight=int(loader.num_workers * (loader.prefetch_factor or 0)),
            cut_after=cut_after,
        )

    def note_order(self, indices: list[Any]) -> None:
        if self._samples and all(isinstance(each, numbers.Integral) for each in indices):
            jumps = sorted(abs(int(a) - int(b)) for a, b in zip(indices, indices[1:]))
            self._note("Shuffle", jump_share=jumps[len(jumps) // 2] / self._samples)

    def note_batch(self, batch: Any) -> None:
        self._batches += 1
        self._reseed("batch", self._batches)
        if self.request["step"] == "batch":
            self.note_step(self._consumption.of_batch(batch) if self.request["compares"] else [])
            return
        if self.request["sites"]:
            self._consumption.follow_batch(batch)
        if monotonic() > self._written_s + _SIGN_OF_LIFE_S:
            self._note("Alive", batches=self._batches)

    def _note_backward(self, losses: Any) -> None:
        loss = losses[0] if isinstance(losses, (tuple, list)) else losses
        if loss.is_cuda:
            self._clock.device = loss.device
        if not self.request["compares"]:
            return self.note_step([])
        value = float(loss.detach().float().mean().nan_to_num())
        untouched = sorted(self._consumption.batch_fields - self._consumption.touched_fields)
        tensors, given = self._consumption.collect(losses), self._consumption.take_numbers()
        return self.note_step(tensors, loss=value, untouched=untouched, numbers=given)

    def note_step(
        self, tensors: list[tuple[Any, dict[str, Any]]], moment: Moment | None = None, **more: Any
    ) -> None:
        self.steps += 1
        self._open_files()
        samples = next((len(tensor) for tensor, _ in tensors if tensor.ndim), 0) or 1
        fields = [
            {**fingerprint(each, samples, self._pictures), **names} for each, names in tensors
        ]
        if self.request["compares"]:
            self._note_draws()
            self._reseed("step", self.steps)
        more.update(batches=self._batches, world_size=self._rank_and_size()[1], fields=fields)
        self._note("Step", moment or self._clock.now(), **more)

    def _inject_settings(self, loader: Any) -> None:
        settings = dict(self.request["settings"])
        if threads := settings.pop("torch_threads", None):
            self._torch.set_num_threads(threads)
        sources.apply_settings(loader, settings)

    def _patch_fetcher(self, fetcher_class: Any, by_indices: bool) -> None:
        fetch = fetcher_class.fetch

        def logged_fetch(fetcher: Any, indices: Any) -> Any:
            worker = self._torch.utils.data.get_worker_info()
            if is_first := not hasattr(fetcher, "has_fetched"):
                fetcher.has_fetched = True
                chance.find_own(fetcher.dataset, fetcher.collate_fn)
            started = chance.own_states() if is_first and worker else []
            self._note_draws(are_the_jobs=worker is None)  # a worker has only been seeded
            self._fetches += 1
            self._reseed(indices if by_indices else (worker and worker.id, self._fetches))
            batch = self.aside(lambda: fetch(fetcher, indices))
            self._note_draws()
            self._append("first-draws", {*started}.difference(chance.own_states()))
            return batch

        fetcher_class.fetch = logged_fetch

    def _reseed(self, *occasion: Any) -> None:
        if self.request["batch_seed"] is not None:
            chance.seed_all(self.request["batch_seed"], os.environ.get("RANK"), *occasion)
            chance.seed_own(self.request["batch_seed"], os.environ.get("RANK"), *occasion)
            self._note_draws(are_the_jobs=False)

    def _note_draws(self, are_the_jobs: bool = True) -> None:
        before, self._states = self._states, chance.states()
        if are_the_jobs and before:
            self._append("draws", self._states - before)

    def _append(self, name: str, states: set[int]) -> None:
        if states:
            with open(os.path.join(self._folder, name), "a", encoding="ascii") as file:
                file.write("".join(f"{state}\n" for state in states))

    def _rank_and_size(self) -> tuple[int, int]:
        group = sys.modules.get("torch.distributed")
        if group and group.is_available() and group.is_initialized():
            return group.get_rank(), group.get_world_size()
        return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0), 1

    def _open_files(self) -> IO[str]:
        if self._events is None:
            self.rank = self._rank_and_size()[0]
            self.cut_after = self.request["cut_after"].get(str(self.rank))
            path = os.path.join(self._folder, f"steps-{self.rank}.jsonl")
            # They stay open until the process ends.
            self._events = open(path, "a", encoding="ascii")  # noqa: SIM115
            self._pictures = open(os.path.join(self._folder, f"pictures-{self.rank}"), "ab", 0)  # noqa: SIM115
            if self._rank_and_size()[1] > 1:
                # Gloo aborts a rank whose Python shuts down before a thread drops its last work.
                atexit.register(sleep, _LAST_COLLECTIVE_S)
            atexit.register(self._write, is_last=True)
        return self._events

    def _note(self, kind: str, moment: Moment | None = None, **event: Any) -> None:
        self._unwritten.append((moment, {"type": kind, **event}))
        if self.request["compares"] or monotonic() > self._written_s + _WRITING_GAP_S:
            self._write()

    def _write(self, is_last: bool = False) -> None:
        """Writes the events that the GPU has reached."""
        with self._writing:
            events, self._written_s = self._open_files(), monotonic()
            if is_last:
                self._clock.drain()
                self._unwritten.append((None, {"type": "Alive", "batches": self._batches}))
            self._clock.read()
            while self._unwritten:
                moment, event = self._unwritten[0]
                if moment and moment.seconds is None:
                    break
                events.write(json.dumps({**event, "at_s": moment and moment.seconds}) + "\n")
                self._unwritten.popleft()
            events.flush()
