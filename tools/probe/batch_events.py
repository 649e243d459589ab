"""What the patches report of making a batch: fetching it, in any process, and pinning it."""

from __future__ import annotations

import sys
from threading import get_ident
from time import perf_counter
from typing import Any

from . import drained
from .ledger import Fetches
from .process import Trainer, Worker, lifecycle

# Between note_worker_info and the job's call stand `safely` and the wrapper.
_CALLER_DEPTH = 3


def begin_fetch(fetcher: Any, index: Any = None) -> Any:
    process, fetches = lifecycle.process, _fetches()
    if process is None or fetches is None or fetches.in_progress:
        return None
    if isinstance(process, Worker):
        lifecycle.keep_sampling(process)
        process.phase = "start" if fetches.first_s is None else "fetch"
    return fetches, fetches.begin(fetcher, index, drained.this_thread.clocks or process.clocks)


def end_fetch(token: Any, error: BaseException | None) -> None:
    fetches, fetch = token
    fetches.end(fetch, failed=error is not None)
    if isinstance(lifecycle.process, Worker):
        lifecycle.process.phase = None


def note_worker_info() -> None:
    # Collation asks too, but only to choose where to put the batch.
    caller = sys._getframe(_CALLER_DEPTH).f_globals.get("__name__", "")
    if not caller.endswith("_utils.collate") and (fetches := _fetches()):
        fetches.asked_for_worker_info = True


def _fetches() -> Fetches | None:
    process = lifecycle.process
    if process is None:
        return None
    if process.clocks.ident != get_ident():
        ledger = drained.this_thread.ledger
        return ledger.fetches if ledger else None
    if isinstance(process, Trainer):
        timeline = process.timeline
        return timeline.current.fetches if timeline.activity == "waiting" else None
    return process.fetches if isinstance(process, Worker) else None


def begin_pinning(*_: Any) -> Any:
    """Start timing the pinning thread. The training thread's own pinning shows in its samples."""
    trainer = lifecycle.process
    if not isinstance(trainer, Trainer) or trainer.clocks.ident == get_ident():
        return None
    if trainer.pinning:  # it calls itself for each part of a batch
        return None
    trainer.pinning = True
    return trainer, perf_counter()


def end_pinning(token: Any, error: BaseException | None) -> None:
    trainer, started_s = token
    trainer.pinning = False
    trainer.pinning_s.append(perf_counter() - started_s)
