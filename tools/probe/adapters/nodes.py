"""Adapts torchdata.nodes at its Loader, as every stage shares `BaseNode.__next__`."""

from __future__ import annotations

from typing import Any

from ..hooks import around
from .pipelines import MAX_STAGES, PipelineAdapter, name_of


class NodesAdapter(PipelineAdapter):
    library = "torchdata.nodes"

    def patch(self, module: Any) -> None:
        around(module.Loader, "__init__", lambda loader, *_: [loader], self._note_built)
        around(module.LoaderIterator, "next", self._begin_next, self.end_draw)

    def _note_built(self, token: Any, error: BaseException | None) -> None:
        if error is None:
            self.register(token[0], token[0])

    def _begin_next(self, iterator: Any) -> Any:
        # `has_next` draws a batch early, and that draw was timed.
        return self.begin_draw(iterator.loader) if iterator._cached_item is None else None

    def inspect(self, loader: Any) -> tuple[dict[str, Any], list[str]]:
        settings: dict[str, Any] = {}
        stages: list[str] = []
        node = loader.root
        while node is not None and len(stages) < MAX_STAGES:
            stages.append(type(node).__name__)
            if getattr(node, "num_workers", 0) and hasattr(node, "map_fn"):
                name = name_of(getattr(node.map_fn, "map_fn", node.map_fn))
                settings[f"{name}.num_workers"] = node.num_workers
                settings[f"{name}.method"] = getattr(node, "method", None)
            for key in ("batch_size", "prefetch_factor"):
                if hasattr(node, key):
                    settings.setdefault(key, getattr(node, key))
            node = getattr(node, "source", None)
        return settings, stages


ADAPTER = NodesAdapter()
