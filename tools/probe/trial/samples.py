"""Reads samples under two worker counts, with chance taken out, for Stoker to compare."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from . import chance, sources
from .fingerprints import bytes_of

_MAX_FIELDS = 32
_MAX_STREAMED_SAMPLES = 20_000
_SAMPLES_EACH = 12


class Digests:
    """Wraps collate_fn, so that it travels to the workers under any start method."""

    def __init__(self, loader: Any, by_index: bool) -> None:
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._by_index = by_index

    def seed(self, index: Any) -> None:
        if self._by_index:
            chance.seed_all(index)

    def __call__(self, data: Any) -> str:
        worker = sys.modules["torch.utils.data"].get_worker_info()
        digests = _digests(data[0] if self._batched and isinstance(data, list) else data)
        with contextlib.suppress(Exception):  # it may refuse a batch of one
            digests += _digests(self._collate(data))
        return " ".join([str(worker.id if worker else 0), *digests])


class _EqualSeeds:
    """Wraps worker_init_fn, as a stream may shuffle before any sample is asked for."""

    def __init__(self, initialize: Any) -> None:
        self._initialize = initialize

    def __call__(self, worker_id: int) -> None:
        if self._initialize:
            self._initialize(worker_id)
        chance.seed_all()


def read(
    loader: Any, batch_source: sources.BatchSource | None, request: dict[str, Any]
) -> dict[str, Any]:
    """Returns three readings of the samples: `tried`, `again` and `reference`.

    `again` repeats `tried` with new workers: for a stream, with all of them seeded alike.
    """
    is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    indices = None
    if not is_stream:
        indices = _indices(loader, batch_source or sources.BatchSource(loader, 0), request)
    workers = request["settings"].get("num_workers", loader.num_workers)
    readings = {
        "tried": (workers, indices, False),
        "again": (workers, indices, is_stream),
        # Nothing in it can race. Twice over shows the fields that no seed holds still.
        "reference": (min(loader.num_workers, 1), indices and indices * 2, False),
    }
    # Reading in this process may open files, which workers forked later would inherit.
    in_turn = sorted(readings, key=lambda name: -readings[name][0])
    return {name: _read(loader, *readings[name], request["seconds"]) for name in in_turn}


def _indices(loader: Any, batch_source: sources.BatchSource, request: dict[str, Any]) -> list[Any]:
    if loader.batch_sampler is None:
        return batch_source.take(request["timed"])
    found: dict[str, Any] = {}
    for _ in range(request["timed"]):
        if len(found) < request["timed"]:
            found.update((ascii(index), index) for batch in batch_source.take(1) for index in batch)
    return [[index] for index in found.values()][: request["timed"]]


def _read(
    loader: Any, workers: int, indices: list[Any] | None, seeded: bool, seconds: float
) -> dict[str, Any]:
    initialize = loader.worker_init_fn
    settings = {
        "num_workers": workers,
        "persistent_workers": False,
        "pin_memory": False,
        "in_order": True,
        "drop_last": False,
        "worker_init_fn": _EqualSeeds(initialize) if seeded else initialize,
        "collate_fn": Digests(loader, by_index=indices is not None),
    }
    endless: Any = None if loader.batch_sampler is None else _Endless()
    twin = sources.copy_of(loader, settings, endless if indices is None else indices)
    handles = list(_read_handles()) if workers else []
    found, finished = [], True
    shared: set[str] = set()
    iterator = iter(twin)
    deadline_s = time.monotonic() + seconds
    for line in iterator:
        worker, *digests = line.split(" ")
        found.append((int(worker), digests))
        shared.update(handle.path for handle in handles if handle.has_moved())
        late = time.monotonic() > deadline_s or len(found) >= _MAX_STREAMED_SAMPLES
        if indices is None and late and len(found) >= _SAMPLES_EACH * max(workers, 1):
            finished = False
            break
    sources.stop_workers(iterator)
    return {"samples": found, "finished": finished, "shared_files": sorted(shared)}


class _Endless:
    """A stream's sampler, for batches of one."""

    def __iter__(self) -> Iterator[list[None]]:
        while True:
            yield [None]


class _Handle:
    """A file that is open for reading.

    Forked workers share its offset with this process, so their reads move it here too.
    """

    def __init__(self, descriptor: int) -> None:
        self.path = os.path.realpath(f"/dev/fd/{descriptor}")
        self._descriptor = descriptor
        self._status = os.fstat(descriptor)
        self._offset = os.lseek(descriptor, 0, os.SEEK_CUR)

    def has_moved(self) -> bool:
        try:
            is_same_file = os.path.samestat(self._status, os.fstat(self._descriptor))
            return is_same_file and os.lseek(self._descriptor, 0, os.SEEK_CUR) != self._offset
        except OSError:  # closed since
            return False


def _read_handles() -> Iterator[_Handle]:
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(number).st_mode) and not flags & (os.O_WRONLY | os.O_APPEND):
                yield _Handle(number)


def _digests(value: Any) -> list[str]:
    found = []
    for field in itertools.islice(_fields(value), _MAX_FIELDS):
        try:
            found.append(_digest(field))
        except Exception:  # a field can be anything
            found.append("?")
    return found


def _fields(value: Any, depth: int = 3) -> Iterator[Any]:
    parts = value
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif hasattr(value, "__dict__") and not _is_array(value) and not hasattr(value, "tobytes"):
        parts = list(vars(value).values())
    if depth and isinstance(parts, (tuple, list)) and len(parts) <= _MAX_FIELDS:
        for part in parts:
            yield from _fields(part, depth - 1)
    else:
        yield value


def _is_array(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _digest(value: Any) -> str:
    """Returns a digest of the value, or "?" if its content cannot be had.

    It covers all of the value, as a race may spoil only a few bytes.
    """
    if _is_array(value):
        content = bytes_of(value.detach().cpu().to_dense())
    elif hasattr(value, "tobytes"):
        content = value.tobytes()
    elif isinstance(value, (tuple, list)):
        content = " ".join(map(_digest, value)).encode()
    elif isinstance(value, (str, bytes, int, float, type(None))):
        content = ascii(value).encode()
    else:
        return "?"
    return hashlib.blake2b(content, digest_size=8).hexdigest()
