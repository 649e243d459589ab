"""Adapts multiprocessing's pipes, which carry its queues and pools too, to link processes."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import links
from ..hooks import around
from . import LoaderAdapter

# A child that only reports a result or two is not worth a sampler.
_SENDS_BEFORE_SAMPLING = 3
_MAX_PIPES = 1024
# The two ends of a duplex pipe are sockets, each with an inode of its own.
_other_end: dict[str, str] = {}
_sends = 0


class PipesAdapter(LoaderAdapter):
    def patch(self, module: Any) -> None:
        links.follow_threads()  # before a queue's thread keeps hold of the methods as they were
        around(module, "Pipe", lambda *_: True, _note_ends, with_result=True)
        around(module.Connection, "_recv_bytes", _note_receiving, unless=links.muted)
        around(module.Connection, "_send_bytes", _note_sending, unless=links.muted)


ADAPTER = PipesAdapter()


def _name(connection: Any) -> str:
    known: dict[str, str] = vars(connection)
    if "_stoker_name" not in known:
        try:
            known["_stoker_name"] = f"pipe {os.fstat(connection._handle).st_ino}"
        except (OSError, TypeError):  # closed, which the call itself will say
            return ""
    return known["_stoker_name"]


def _note_ends(_: Any, error: BaseException | None, ends: Any = None) -> None:
    if ends:
        if len(_other_end) >= _MAX_PIPES:
            _other_end.clear()
        first, second = map(_name, ends)
        _other_end.update({first: second, second: first})


def _note_receiving(connection: Any, *_: Any) -> None:
    name = _name(connection)
    links.note([_other_end.get(name, name)])


def _note_sending(connection: Any, *_: Any) -> None:
    global _sends
    if sys.modules["multiprocessing.process"].parent_process() is None:
        return
    _sends += 1
    if _sends >= _SENDS_BEFORE_SAMPLING:
        from ..process import lifecycle

        lifecycle.note_feeding(_name(connection))
