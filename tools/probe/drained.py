"""Times a DataLoader that a background thread drains, at the queue or future that carries it.

A thread that draws a batch and then fills a queue or a future passes that loader on. The training
thread's waits at the other end are then waits for the loader.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any

from . import links, loaders
from .hooks import around
from .ledger import Ledger
from .process import Trainer, lifecycle
from .sampler import ThreadClocks

# A thread that draws more than this for each thing that it passes on uses the batches itself.
_MOST_DRAWS_A_HAND_OVER = 16
_MAX_SITES = 64


class _Drainer(threading.local):
    loader: Any = None  # a weak reference to its Identity
    draws = 0
    ledger: Ledger | None = None
    clocks: ThreadClocks | None = None


this_thread = _Drainer()
_carried: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_carried_to: dict[links.Site | None, Any] = {}


def note_draw(iterator: Any) -> None:
    """Note that a thread other than the training thread draws from a DataLoader's iterator."""
    identity, trainer = loaders.identity_of(iterator), lifecycle.process
    trainer = trainer if isinstance(trainer, Trainer) else None
    if identity is None or not (trainer or lifecycle.is_undecided):
        return
    if trainer and trainer.clocks.ident == threading.get_ident():
        return
    _follow_hand_overs()
    this_thread.loader = weakref.ref(identity)
    this_thread.draws += 1
    this_thread.clocks = this_thread.clocks or ThreadClocks()
    this_thread.ledger = ledger = trainer.timeline.known_ledger(identity) if trainer else None
    if ledger:
        ledger.note_workers([worker.pid for worker in getattr(iterator, "_workers", ())])


@functools.cache  # once
def _follow_hand_overs() -> None:
    queue = sys.modules["queue"].Queue
    around(queue, "put", _note_hand_over)
    around(queue, "get", _begin_taking, _end_taking)
    if futures := sys.modules.get("concurrent.futures._base"):
        around(futures.Future, "set_result", _note_hand_over)
        around(futures.Future, "result", _begin_taking, _end_taking)


def _note_hand_over(carrier: Any, *_: Any) -> None:
    if 0 < this_thread.draws <= _MOST_DRAWS_A_HAND_OVER:
        _carried[carrier] = this_thread.loader
    this_thread.draws = 0


def _begin_taking(carrier: Any, *_: Any) -> Any:
    is_main = threading.get_ident() == threading.main_thread().ident
    trainer = lifecycle.trainer(may_start=is_main and carrier in _carried)
    if trainer is None:
        return carrier, None, None
    if trainer.timeline.activity != "running":
        return None
    # A future, or a new pass's queue, carries nothing yet: the line tells what it will.
    site, loader = links.calling_site(), _carried.get(carrier)
    identity = (loader or _carried_to.get(site) or (lambda: None))()
    if identity is None:
        return carrier, site, None
    if trainer.output.stop_requested:
        trainer.park()
    trainer.timeline.begin_draw(identity, starting_pass=not loader and hasattr(carrier, "put"))
    trainer.timeline.current.is_drained = True
    return carrier, site, trainer


def _end_taking(token: Any, error: BaseException | None) -> None:
    carrier, site, trainer = token
    if trainer:
        trainer.timeline.end_wait(error is None, isinstance(error, StopIteration))
    if error is not None:
        return
    loader = _carried.get(carrier)
    if site is None and loader:  # a second thread on the way
        this_thread.loader = loader
        this_thread.draws += 1
    elif site and (site in _carried_to or (loader and len(_carried_to) < _MAX_SITES)):
        _carried_to[site] = loader
