"""One adapter for each loading library, and the table that says when to load it.

Every Python process under the job's command imports this file, so it imports no adapter itself.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

# Each adapter's file in this package, and the modules that it patches as the job imports them.
PATCHED_MODULES = {
    "dali": ["nvidia.dali.plugin.pytorch"],
    "grain": ["grain._src.python.dataset.dataset"],
    "jax": ["jax"],
    "nodes": ["torchdata.nodes.loader"],
    "pipes": ["multiprocessing.connection"],
    "ray_data": [
        "ray.data._internal.block_batching.iter_batches",
        "ray.data._internal.execution.operators.map_transformer",
    ],
    "spdl": ["spdl.pipeline._build"],
    "tf_data": [
        "tensorflow.python.data.experimental.service.server_lib",
        "tensorflow.python.data.ops.dataset_ops",
        "tensorflow.python.data.ops.iterator_ops",
        "tensorflow.python.distribute.input_lib",
        "tensorflow.python.eager.backprop",
        "tensorflow.python.eager.polymorphic_function.polymorphic_function",
    ],
    "torch": [
        "torch.autograd",
        "torch.autograd.anomaly_mode",
        "torch.cuda.graphs",
        "torch.optim.optimizer",
        "torch.utils.data._utils.fetch",
        "torch.utils.data._utils.pin_memory",
        "torch.utils.data._utils.signal_handling",
        "torch.utils.data._utils.worker",
        "torch.utils.data.dataloader",
        "torchdata.stateful_dataloader.stateful_dataloader",
    ],
}


class LoaderAdapter:
    """Connects one loading library to the probe. An adapter's file names its instance ADAPTER."""

    def patch(self, module: Any) -> None:
        """Wrap the calls in one of the adapter's modules, which the job has just imported.

        Wrap with `hooks.around`. Report each draw with `step_events.begin_draw` and `end_wait`,
        under one `Identity(self.describe(loader))` for as long as the loader lives.
        """
        raise NotImplementedError

    def describe(self, loader: Any) -> dict[str, Any]:
        """Return what the recording says of a loader, in values that JSON can hold.

        library    any name
        settings   numbers, strings and flags, by the library's own names
        stages     from the output back to the source: a `name` each, and `built_at` if known
        built_at   the stack that built it, from `stacks.here()`

        `loaders.Identity` lists the optional keys.
        """
        raise NotImplementedError


def load(name: str) -> LoaderAdapter:
    """Return the adapter of this name in the table, importing it on first use."""
    adapter: LoaderAdapter = importlib.import_module(f".{name}", __name__).ADAPTER
    return adapter
