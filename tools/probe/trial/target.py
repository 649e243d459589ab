"""Picks out the loader that the trials are for."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .. import loaders, stacks


class Target:
    """The loader that is tried.

    One line may build several loaders, so the first that feeds a backward pass is kept.
    """

    def __init__(self, rules: dict[str, Any]) -> None:
        self.loader: Any = None
        self.has_drawn = False
        self.trains = rules["target"]["trains"]
        self.has_trained = not self.trains
        self.built_since: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wanted = rules["target"]
        self._shadows = rules["shadows"]
        self._state: dict[str, Any] | None = None

    def accepts(self, loader: Any) -> bool:
        frames = [stacks.frames[number] for number in loaders.built_at(loader)]
        built_at = [[f.file.removeprefix(self._shadows), f.line] for f in frames if f.is_users]
        if (
            built_at != self._wanted["built_at"]
            or type(loader.dataset).__name__ != self._wanted["dataset"]
            or (self.trains and not sys.modules["torch"].is_grad_enabled())
        ):
            return False
        if self.loader is None or loader is self.loader:
            return True
        # With no batch drawn yet, the two are read side by side, as by zip().
        return self.has_drawn and (not self.has_trained or loader in self.built_since)

    def begin_pass(self, loader: Any) -> bool:
        """Returns whether the job has changed the data set since the last pass."""
        if loader is not self.loader:
            self.built_since.clear()
        earlier = self._state if self.has_trained else None
        self.loader, self.has_drawn = loader, False
        self.note_dataset()
        return earlier not in (None, self._state)

    def note_dataset(self) -> None:
        self._state = _state(self.loader.dataset)


def _state(dataset: Any) -> dict[str, Any]:
    """Returns a snapshot of the attributes of the data set, and of one that it wraps.

    That is enough to notice set_epoch(), or a new image size.
    """
    attributes = getattr(dataset, "__dict__", {})
    state = {
        name: value if isinstance(value, (int, float, str)) else id(value)
        for name, value in attributes.items()
    }
    return {**state, "dataset": _state(attributes["dataset"])} if "dataset" in state else state
