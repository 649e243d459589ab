"""Adapts Ray Data: the iterator that training reads, and the tasks and actors on this node.

Blocks travel through the object store, which leaves no link. So every process that runs a map
feeds one channel, on which every iterator waits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import links
from ..hooks import around, safely
from ..imports import transparent
from ..process import lifecycle
from .pipelines import PipelineAdapter

_CHANNEL = "ray data"


class RayDataAdapter(PipelineAdapter):
    library = "ray.data"

    def patch(self, module: Any) -> None:
        if hasattr(module, "MapTransformer"):
            around(module.MapTransformer, "apply_transform", _note_mapping)
            return
        iterator_class = module.BatchIterator
        around(iterator_class, "before_epoch_start", lambda each: self.register(each, each))
        original = iterator_class.get_next_batch_context

        # The wait lies between the context's entry and its exit.
        @contextlib.contextmanager
        @transparent
        def timed(iterator: Any) -> Iterator[None]:
            token = safely(self.begin_draw, iterator)
            try:
                with original(iterator):
                    yield
            finally:
                if token:
                    safely(self.end_draw, token, None)

        iterator_class.get_next_batch_context = timed

    def describe(self, loader: Any) -> dict[str, Any]:
        return {**super().describe(loader), "channels": [_CHANNEL]}

    def inspect(self, loader: Any) -> tuple[dict[str, Any], list[str]]:
        names = ("batch_size", "prefetch_batches", "shuffle_buffer_min_size")
        return {name: getattr(loader, f"_{name}", None) for name in names}, []


ADAPTER = RayDataAdapter()


def _note_mapping(*_: Any) -> None:
    links.follow_threads()  # an actor runs the user's class on a thread of its own
    lifecycle.note_feeding(_CHANNEL)
