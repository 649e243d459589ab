"""Adapts torch: its DataLoader, and the backward passes and updates that mark each step."""

from __future__ import annotations

import sys
from typing import Any

from .. import FOLDER, LIBRARY_NOTE, batch_events, leave_note, loaders, step_events
from ..hooks import around, find_compiler_switch, safely
from ..process import lifecycle
from . import LoaderAdapter

_SETTINGS = (
    "batch_size",
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "drop_last",
    "in_order",
)


class TorchAdapter(LoaderAdapter):
    def patch(self, module: Any) -> None:
        find_compiler_switch()
        name = module.__name__.rpartition(".")[2]
        if name == "dataloader":
            leave_note(FOLDER, LIBRARY_NOTE)
            _patch_loader_class(module.DataLoader)
            iterator_class = module._BaseDataLoaderIter
            around(iterator_class, "__init__", loaders.note_iterator)
            around(iterator_class, "__next__", step_events.begin_next, step_events.end_wait)
        elif name == "stateful_dataloader":
            # It subclasses DataLoader, yet calls neither of the patched methods there.
            _patch_loader_class(module.StatefulDataLoader)
        elif name == "fetch":
            for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
                around(fetcher, "fetch", batch_events.begin_fetch, batch_events.end_fetch)
        elif name == "pin_memory":
            around(module, "pin_memory", batch_events.begin_pinning, batch_events.end_pinning)
        elif name == "signal_handling":
            # The first thing that a worker does, under any start method, in torch and in torchdata.
            around(module, "_set_worker_signal_handlers", lifecycle.begin_worker)
        elif name == "worker":
            around(module, "get_worker_info", batch_events.note_worker_info)
        elif name == "autograd":
            around(module, "backward", step_events.begin_backward, step_events.end_backward)
        elif name == "graphs":
            around(module.CUDAGraph, "capture_begin", step_events.begin_capture)
            around(module.CUDAGraph, "capture_end", lambda graph: graph, step_events.end_capture)
            around(module.CUDAGraph, "replay", step_events.begin_replay, step_events.end_replay)
        elif name == "anomaly_mode":
            around(module.set_detect_anomaly, "__init__", step_events.note_anomaly_switch)
            around(module.detect_anomaly, "__enter__", step_events.note_anomaly_switch)
        elif name == "optimizer":
            _hook_optimizers(module)

    def describe(self, loader: Any) -> dict[str, Any]:
        settings = {key: _plain(getattr(loader, key)) for key in _SETTINGS if hasattr(loader, key)}
        if loader.batch_size is None:
            settings["batch_size"] = _plain(getattr(loader.batch_sampler, "batch_size", None))
        workers = settings["num_workers"]
        return {
            "library": "torch",
            "settings": settings,
            "stages": [],  # it declares none: stack samples find them
            "built_at": loaders.built_at(loader),
            "dataset": type(loader.dataset).__name__,
            "iterable": isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset),
            "shards": _own_shards(loader.dataset),
            "restarts_cost": bool(workers),
            "batches_made_ahead": workers * (settings.get("prefetch_factor") or 0),
        }


ADAPTER = TorchAdapter()


def _patch_loader_class(loader_class: type) -> None:
    around(loader_class, "__init__", lambda loader, *_: loader, loaders.note_construction)
    around(loader_class, "__iter__", step_events.begin_iter, step_events.end_wait)


def _hook_optimizers(module: Any) -> None:
    torch = sys.modules["torch"]

    # torch.compile traces this hook, so it must be able to see that the hook does nothing then.
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        # torch 2.1 and 2.2 have only the private spelling.
        owner = torch.compiler if hasattr(torch.compiler, "is_compiling") else torch._utils
        if not owner.is_compiling():
            safely(step_events.end_optimizer_step, id(optimizer))

    module.register_optimizer_step_post_hook(after_step)


def _own_shards(dataset: Any) -> int | None:
    """Return the shard count of a stream that is known to split them among workers itself."""
    splitter = getattr(sys.modules.get("webdataset"), "split_by_worker", None)
    stages = getattr(dataset, "pipeline", None) if splitter else None
    # After with_epoch(), each worker yields a whole epoch.
    if isinstance(stages, list) and splitter in stages and getattr(dataset, "nsamples", 1) <= 0:
        return len(getattr(stages[0], "urls", ())) or None
    if type(dataset).__name__ == "IterableDatasetShard":  # Accelerate's wrapper
        dataset = dataset.dataset
    stream = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())
    return int(dataset.n_shards) if isinstance(dataset, stream) else None


def _plain(value: Any) -> Any:
    """Return a setting as JSON can hold it: it may arrive as a NumPy integer."""
    if value is None or isinstance(value, (bool, int)):
        return value
    return int(value) if hasattr(value, "__index__") else bool(value)
