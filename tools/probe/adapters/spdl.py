"""Adapts SPDL. A pipeline does not keep its configuration, so it is read as that is built."""

from __future__ import annotations

import sys
from typing import Any

from ..hooks import around
from .pipelines import PipelineAdapter, name_of


class SpdlAdapter(PipelineAdapter):
    library = "spdl"
    ends_with = EOFError

    def patch(self, module: Any) -> None:
        around(module, "_build_pipeline", lambda *given: given, self._note_built, with_result=True)
        pipeline = sys.modules["spdl.pipeline._pipeline"].Pipeline
        around(pipeline, "get_item", self.begin_draw, self.end_draw)

    def _note_built(self, given: Any, error: BaseException | None, pipeline: Any = None) -> None:
        if pipeline is not None:
            self.register(pipeline, given[0] if given else None)

    def inspect(self, loader: Any) -> tuple[dict[str, Any], list[str]]:
        pipes = [each._args for each in getattr(loader, "pipes", ()) if hasattr(each, "_args")]
        settings = {f"{name_of(pipe.op)}.concurrency": pipe.concurrency for pipe in pipes}
        return settings, [name_of(pipe.op) for pipe in reversed(pipes)]


ADAPTER = SpdlAdapter()
