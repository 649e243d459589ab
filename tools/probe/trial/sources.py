"""Where a trial's batches come from: the job's loader under other settings, or a replay."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_REPLAYED_BATCHES = 4
_MAX_SKIPPED_BATCHES = 20_000


def apply_settings(loader: Any, settings: dict[str, Any]) -> None:
    # Past __setattr__, which refuses some of these once the loader is built.
    vars(loader).update(settings)
    if loader.num_workers:
        vars(loader)["prefetch_factor"] = loader.prefetch_factor or 2
    else:
        vars(loader).update(
            prefetch_factor=None,
            persistent_workers=False,
            timeout=0,
            _DataLoader__multiprocessing_context=None,
        )


def copy_of(loader: Any, settings: dict[str, Any], indices: Iterable[Any] | None = None) -> Any:
    """Returns a plain DataLoader over the same data set, with `indices` as its sampler if given."""
    twin = object.__new__(sys.modules["torch.utils.data"].DataLoader)
    vars(twin).update(vars(loader), _iterator=None)
    if indices is not None:
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    apply_settings(twin, settings)
    return twin


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def batches_in_pass(loader: Any) -> int | None:
    return length_of(loader._index_sampler)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class BatchSource:
    """One stream of indices for all of a launch's trials, so that none rereads another's samples.

    It ends each pass after as many batches as the job's own sampler would have, whatever was
    prefetched and thrown away: ranks that disagree on that fall out of step.
    """

    def __init__(self, loader: Any, skipped: int) -> None:
        self._loader = loader
        self.left: int | None = None
        self.drawn = 0
        self._stream: Iterator[Any] = self._endless()
        skipped = min(skipped % (batches_in_pass(loader) or sys.maxsize), _MAX_SKIPPED_BATCHES)
        next(itertools.islice(self._stream, skipped, skipped), None)
        self.drawn = 0

    def take(self, count: int) -> list[Any]:
        return list(itertools.islice(self._stream, count))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._stream, self.left)

    def _endless(self) -> Iterator[Any]:
        drawn_before = -1
        while self.drawn != drawn_before:  # a sampler that works only once
            drawn_before = self.drawn
            for indices in self._loader._index_sampler:
                self.drawn += 1
                yield indices


def batch_source_for(
    loader: Any, iterate: Any, earlier: BatchSource | None, skipped: int
) -> BatchSource | None:
    """Returns the loader's BatchSource, or None if it cannot be resumed under other settings.

    A stream cannot, nor a loader of unknown length, nor torchdata's, which keeps state of its own.
    """
    data, length = sys.modules["torch.utils.data"], batches_in_pass(loader)
    is_plain = iterate.__module__ == data.DataLoader.__module__
    if not (is_plain and length) or isinstance(loader.dataset, data.IterableDataset):
        return None
    return BatchSource(loader, skipped + (earlier.drawn if earlier else 0))


def replay(iterator: Iterator[Any]) -> Iterator[Any]:
    """Keeps a few batches, stops the workers, and gives those batches for ever."""
    kept = [_keep(batch) for batch in itertools.islice(iterator, _REPLAYED_BATCHES)]
    stop_workers(iterator)
    return (fresh() for fresh in itertools.cycle(kept))


def size_bytes(batch: Any) -> int | None:
    try:
        content, arrays = _split(batch)
    except Exception:  # a batch can be anything
        return None
    return len(content) + sum(getattr(array, "nbytes", 0) for array in arrays)


def _keep(batch: Any) -> Callable[[], Any]:
    """Returns a function that gives the batch afresh.

    Copying large tensors would cost the step time, so only those that the job changed are.
    """
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # a batch that is already on the device
            batch = torch.utils.data._utils.pin_memory.pin_memory(batch)
    content, arrays = _split(batch)
    originals = copy.deepcopy(arrays)
    versions = [getattr(array, "_version", None) for array in arrays]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            array = arrays[number]
            if getattr(array, "_version", None) != versions[number]:
                array = arrays[number] = originals[number].clone()
                versions[number] = array._version
            return array

    return lambda: Unpickler(io.BytesIO(content)).load()


def _split(batch: Any) -> tuple[bytes, list[Any]]:
    """Returns the batch's containers, pickled, and its tensors and arrays."""
    kinds = (sys.modules["torch"].Tensor, getattr(sys.modules.get("numpy"), "ndarray", ()))
    arrays: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, kinds):
                return None
            arrays.append(value)
            return len(arrays) - 1

    content = io.BytesIO()
    Pickler(content).dump(batch)
    return content.getvalue(), arrays
