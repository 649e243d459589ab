"""What the adapters of libraries that run their own threads or processes share.

They only time each draw and name the settings. `feeders` finds the work behind the wait.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .. import FOLDER, LIBRARY_NOTE, leave_note, links, stacks, step_events
from ..loaders import Identity
from ..process import lifecycle
from . import LoaderAdapter

MAX_STAGES = 64


class PipelineAdapter(LoaderAdapter):
    library = ""
    # What a draw raises at the end of a pass.
    ends_with: type[BaseException] = StopIteration

    def __init__(self) -> None:
        self._identities: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()
        leave_note(FOLDER, LIBRARY_NOTE)

    def inspect(self, loader: Any) -> tuple[dict[str, Any], list[str]]:
        """Return a loader's settings, and its stages from the output backwards."""
        raise NotImplementedError

    def describe(self, loader: Any) -> dict[str, Any]:
        settings, stages = self.inspect(loader)
        return {
            "library": self.library,
            "settings": {name: _plain(value) for name, value in settings.items()},
            "stages": [{"name": name} for name in stages[:MAX_STAGES]],
            "built_at": stacks.here(),
        }

    def register(self, drawn_from: Any, loader: Any) -> None:
        """Have the draws from one object timed, as those of the loader that it stands for."""
        links.follow_threads()
        self._identities[drawn_from] = Identity(self.describe(loader))

    def begin_draw(self, drawn_from: Any, *_: Any) -> Any:
        identity = self._identities.get(drawn_from)
        # A library's own worker process draws from a copy of the pipeline, and never trains.
        if identity and lifecycle.is_undecided and _is_child():
            return None
        token = identity and step_events.begin_draw(identity, drawn_from not in self._started)
        if not token:
            return None
        self._started.add(drawn_from)
        return drawn_from, token

    def end_draw(self, token: Any, error: BaseException | None) -> None:
        drawn_from, wait = token
        if isinstance(error, self.ends_with):
            self._started.discard(drawn_from)
            error = StopIteration()
        step_events.end_wait(wait, error)


def _is_child() -> bool:
    processes = sys.modules.get("multiprocessing.process")
    return bool(processes and processes.parent_process())


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, str)):
        return value
    return int(value) if hasattr(value, "__index__") else type(value).__name__
