"""Adapts Grain. Its data sets and its DataLoader all end in one `_OutputIterDataset`."""

from __future__ import annotations

from typing import Any

from ..hooks import around
from .pipelines import MAX_STAGES, PipelineAdapter


class GrainAdapter(PipelineAdapter):
    library = "grain"

    def patch(self, module: Any) -> None:
        self._wrapped: set[type] = set()
        output = module._OutputIterDataset
        around(output, "__iter__", lambda dataset: [dataset], self._note_pass, with_result=True)

    def _note_pass(self, token: Any, error: BaseException | None, iterator: Any = None) -> None:
        if iterator is None:
            return
        self.register(iterator, token[0])
        # The iterator's class varies, and inner stages share it: only this object is timed.
        if type(iterator) not in self._wrapped:
            self._wrapped.add(type(iterator))
            around(type(iterator), "__next__", self.begin_draw, self.end_draw)

    def inspect(self, loader: Any) -> tuple[dict[str, Any], list[str]]:
        settings: dict[str, Any] = {}
        stages = list(loader._parents)
        for stage in stages:
            if len(stages) < MAX_STAGES:
                stages += getattr(stage, "_parents", ())
            if options := getattr(stage, "_read_options", None):
                settings.setdefault("num_threads", options.num_threads)
                settings.setdefault("prefetch_buffer_size", options.prefetch_buffer_size)
            for name in ("batch_size", "worker_count"):
                if hasattr(stage, f"_{name}"):
                    settings.setdefault(name, getattr(stage, f"_{name}"))
        return settings, [type(stage).__name__ for stage in stages]


ADAPTER = GrainAdapter()
