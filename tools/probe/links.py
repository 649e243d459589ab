"""Notes who hands things to whom, so that a wait can be followed to those that end it.

Queues, futures, events and semaphores all wait on a `threading.Condition`, so one thread feeds
another if it notifies a condition on which the other waits. Between processes the link is a pipe,
known by its inode. The training thread's links are kept for each line at which it waits.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from threading import get_ident, get_native_id
from types import CodeType
from typing import Any, Union

from . import stacks
from .hooks import around

Site = tuple[CodeType, int]
# A thread's native ID, or the name of a channel between processes.
Source = Union[int, str]

_MAX_LINKS = 2048
_WAKERS = "_stoker_wakers"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_threads: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]

sources: dict[Site | int, set[Source]] = {}
training_thread: int | None = None
# Not empty while the job reads a loader that is measured in its own way, and needs no links.
muted: list[bool] = []


def follow_threads() -> None:
    _follow_conditions()
    if loops := sys.modules.get("asyncio.base_events"):
        _follow_event_loops(loops)
    if futures := sys.modules.get("concurrent.futures._base"):
        _follow_hand_over(futures.Future, "result", "_condition")
    if queues := sys.modules.get("queue"):
        _follow_hand_over(queues.Queue, "get", "not_empty")


@functools.cache  # once
def _follow_conditions() -> None:
    around(threading.Condition, "notify", _note_waker, unless=muted)
    around(threading.Condition, "wait", lambda condition, *_: condition, _note_woken, unless=muted)


@functools.cache  # once
def _follow_event_loops(module: Any) -> None:
    around(module.BaseEventLoop, "call_soon_threadsafe", _note_loop_waker)


@functools.cache  # once for each
def _follow_hand_over(owner: type, method: str, condition: str) -> None:
    """Link a taker that never waits, as one whose feeders keep the GIL finds all ready."""
    around(owner, method, lambda taken, *_: getattr(taken, condition), _note_woken, unless=muted)


def _note_waker(condition: Any, *_: Any) -> None:
    # A thread that only says that it has started is not listed yet.
    if get_ident() in _threads:
        _add(vars(condition).setdefault(_WAKERS, set()), [get_native_id()])


def _note_woken(condition: Any, error: BaseException | None) -> None:
    if wakers := vars(condition).get(_WAKERS):
        note(wakers)


def _note_loop_waker(loop: Any, *_: Any) -> None:
    if thread := _threads.get(loop._thread_id):
        _link(_native_id(thread), [get_native_id()])


def note(feeders: Iterable[Source]) -> None:
    """Note that the calling thread has got something from these."""
    waiter = calling_site() if get_ident() == training_thread else get_native_id()
    if waiter is not None:
        _link(waiter, feeders)


def _link(waiter: Site | int, feeders: Iterable[Source]) -> None:
    if len(sources) >= _MAX_LINKS:
        sources.clear()  # those in use come back at once
    _add(sources.setdefault(waiter, set()), feeders)


def _add(known: set[Source], more: Iterable[Source]) -> None:
    if len(known) >= _MAX_LINKS:
        known.clear()
    known.update(more)


@functools.lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_standard or file.startswith((stacks.PROBE_FOLDER, "<frozen"))


def calling_site() -> Site | None:
    """Return the calling thread's innermost line outside the standard library and the probe."""
    frame: Any = sys._getframe()
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lineno)


def linked_sites() -> list[Site]:
    return [waiter for waiter in list(sources) if not isinstance(waiter, int)]


def site_of(raw_stack: stacks.RawStack) -> Site | None:
    return next((site for site in raw_stack if not is_plumbing(site[0].co_filename)), None)


def live_threads() -> dict[int, threading.Thread]:
    """Return the threads by native ID, without the training thread."""
    threads = list(_threads.items())
    return {_native_id(thread): thread for ident, thread in threads if ident != training_thread}


def _native_id(thread: threading.Thread) -> int:
    # After a fork, the main thread's object may keep its parent's ID.
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def upstream(first: Iterable[Source]) -> tuple[dict[int, threading.Thread], set[str]]:
    """Return the threads and channels that feed a wait, at any remove."""
    live, found = live_threads(), {}
    channels, pending = set(), list(first)
    held = {number: _simple_queues(thread) for number, thread in live.items()}
    while pending:
        source = pending.pop()
        if isinstance(source, str):
            channels.add(source)
        elif source in live and source not in found:
            found[source] = live[source]
            pending += list(sources.get(source, ()))
            # A SimpleQueue is native and tells nothing, so those that share one count as linked.
            pending += [other for other in live if held[source] & held[other]]
    return found, channels


def simple_queue_fillers() -> list[Source]:
    """Return the threads that run the user's code, hold a SimpleQueue and call `put`."""
    return [
        number
        for number, thread in live_threads().items()
        if (code := getattr(_function_of(thread), "__code__", None))
        and not is_plumbing(code.co_filename)
        and {"put", "put_nowait"}.intersection(code.co_names)
        and _simple_queues(thread)
    ]


def _function_of(thread: threading.Thread) -> Any:
    return getattr(thread, "_target", None) or thread.run


def _simple_queues(thread: threading.Thread) -> set[int]:
    kind = getattr(sys.modules.get("_queue"), "SimpleQueue", None)
    return {id(value) for value in _held_by(thread) if type(value) is kind}


def _held_by(thread: threading.Thread) -> Iterator[Any]:
    function = _function_of(thread)
    yield from getattr(thread, "_args", ())
    yield from list(getattr(getattr(function, "__self__", None), "__dict__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not set yet
            continue
    if code := getattr(function, "__code__", None):
        yield from map(getattr(function, "__globals__", {}).get, code.co_names)


def pool_name(thread: threading.Thread) -> str:
    """Return a name that the threads of one pool share."""
    function = _function_of(thread)
    if getattr(function, "__module__", "") == "concurrent.futures.thread":
        return "executor " + thread.name.rpartition("_")[0].rstrip("0123456789-")
    return str(getattr(function, "__qualname__", type(function).__name__))


def forget() -> None:
    global training_thread
    training_thread = None
    sources.clear()
    muted.clear()
