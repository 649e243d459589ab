"""Calls back when the job imports a module, so that the probe never imports it first."""

from __future__ import annotations

import sys
from types import ModuleType

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from importlib.machinery import ModuleSpec
    from typing import Any, TypeVar

    FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def when_imported(names: Container[str], callback: Callable[[ModuleType], None]) -> None:
    sys.meta_path.insert(0, _Finder(names, callback))


def transparent(function: FunctionT) -> FunctionT:
    """Keep a function out of the job's warnings and away from torch.compile.

    Both pass over the frames of Python's import machinery, which they know by file name.
    """
    name = "<frozen importlib._bootstrap: stoker probe>"
    function.__code__ = function.__code__.replace(co_filename=name)
    return function


class _Finder:
    def __init__(self, names: Container[str], callback: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
