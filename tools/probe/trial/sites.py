"""Watches chosen statements and expressions of the job, to learn why they are slow.

Stoker rewrites the trial's copy of the source to pass through `stoker_watch(N)` at site N. Each
process keeps what it has seen in sites-PID.json.
"""

from __future__ import annotations

import builtins
import contextlib
import itertools
import json
import numbers
import operator
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from time import perf_counter, thread_time
from typing import Any

from . import chance

WATCH = "stoker_watch"

_MAX_DETAILED_CALLS = 3000
_FREE_OVERHEAD_S = 0.05
_WRITING_GAP_S = 0.2
_SAMPLED_ITEMS, _SAMPLED_VALUES = 16, 4096
_PLAIN = (str, bytes, numbers.Number, type(None), os.PathLike)


def install(folder: str, names: list[list[list[str]]], is_on: Callable[[], bool]) -> None:
    """Defines the builtin that the rewritten source calls at each site.

    `names` has each site's variables: those that it reads, and those that it sets.
    """
    watches: dict[int, _Watch] = {}

    def visit(number: int) -> _Visit:
        if os.getpid() not in watches:
            watches[os.getpid()] = _Watch(folder, names)
        return _Visit(watches[os.getpid()] if is_on() else None, number, sys._getframe(1))

    setattr(builtins, WATCH, visit)


class _Site:
    def __init__(self, names: list[list[str]]) -> None:
        self.read, self.written = names
        self.seconds = self.detailed_s = self.blocked_s = self.overhead_s = 0.0
        self.calls = self.detailed_calls = 0
        self.draws = self.is_edited_later = self.makes_new = False
        self.inputs: dict[str, dict[str, Any]] = {}
        self.outputs: dict[str, dict[str, Any]] = {}
        self.last: tuple[Any, int] | None = None


class _Watch:
    def __init__(self, folder: str, names: list[list[list[str]]]) -> None:
        self.sites = list(map(_Site, names))
        self.overhead_s = 0.0
        self._path = os.path.join(folder, f"sites-{os.getpid()}")
        self._began_s: float | None = None
        self._written_s = 0.0

    def now_s(self) -> float:
        """Returns the time on a clock that stands still while this module works."""
        self._began_s = self._began_s or perf_counter()
        return perf_counter() - self._began_s - self.overhead_s

    def write_if_due(self) -> None:
        began_s = perf_counter()
        if began_s < self._written_s + _WRITING_GAP_S:
            return
        facts = {
            number: {
                "calls": site.calls,
                "share": min(site.seconds / self.now_s(), 1),
                "mean_s": site.seconds / site.calls,
                "blocked_share": site.blocked_s / (site.detailed_s or 1),
                "draws": site.draws,
                "is_edited_later": site.is_edited_later,
                "makes_new": site.makes_new,
                "inputs": site.inputs,
                "outputs": site.outputs,
            }
            for number, site in enumerate(self.sites)
            if site.calls
        }
        with open(self._path, "w", encoding="ascii") as file:
            file.write(json.dumps(facts))
        os.replace(self._path, f"{self._path}.json")
        self._written_s = perf_counter()
        self.overhead_s += self._written_s - began_s


class _Visit:
    """One run of a site: a context manager around a statement, or a call around an expression."""

    def __init__(self, watch: _Watch | None, number: int, frame: Any) -> None:
        self._watch = watch
        if not watch:
            return
        self._site = site = watch.sites[number]
        is_cheap = site.overhead_s < _FREE_OVERHEAD_S + site.seconds
        self._frame = frame if is_cheap and site.detailed_calls < _MAX_DETAILED_CALLS else None
        if self._frame:
            with self._uncounted(watch):
                self._states = chance.states()
                _note(site.inputs, frame.f_locals, site.read)
            self._working_s = _working_s() - watch.overhead_s
        self._began_s = watch.now_s()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        if self._watch:
            self._end(self._watch, lambda frame: frame.f_locals)

    def result(self, value: Any) -> Any:
        if self._watch:
            self._end(self._watch, lambda _: {"": value})
        return value

    def _end(self, watch: _Watch, variables: Callable[[Any], Mapping[str, Any]]) -> None:
        site, seconds = self._site, watch.now_s() - self._began_s
        site.calls += 1
        site.seconds += seconds
        if self._frame:
            with self._uncounted(watch):
                site.detailed_calls += 1
                site.detailed_s += seconds
                site.blocked_s += seconds - (_working_s() - watch.overhead_s - self._working_s)
                site.draws |= chance.states() != self._states
                now = variables(self._frame)
                _note(site.outputs, now, site.written)
                site.is_edited_later |= bool(site.last and _digest(site.last[0]) != site.last[1])
                kept = [now[name] for name in site.written if name in now]
                site.makes_new |= bool(site.last and any(map(operator.is_not, kept, site.last[0])))
                site.last = kept, _digest(kept)
        watch.write_if_due()

    @contextlib.contextmanager
    def _uncounted(self, watch: _Watch) -> Any:
        began_s = perf_counter()
        torch = sys.modules.get("torch")
        unwatched = torch._C.DisableTorchFunction() if torch else contextlib.nullcontext()
        # A value can be anything, and must not break the job.
        with unwatched, contextlib.suppress(Exception):
            yield
        self._site.overhead_s += perf_counter() - began_s
        watch.overhead_s += perf_counter() - began_s


def _working_s() -> float:
    """Returns the thread's time on a CPU or in the queue for one. The rest is blocked."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as file:
        return thread_time() + int(file.read().split()[1]) / 1e9
    return thread_time()


def _note(
    values: dict[str, dict[str, Any]], variables: Mapping[str, Any], names: list[str]
) -> None:
    for name in names:
        if name in variables:
            value, kind = variables[name], type(variables[name])
            known = values.get(name) or {"digests": [], "is_plain": True}
            dtype = str(value.dtype) if _is_array(value) else ""
            known["dtype"] = dtype if known.get("dtype", dtype) == dtype else "mixed"
            known["kind"] = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
            known["digests"].append(_digest(value))
            for key, is_stored in (("size_bytes", False), ("stored_bytes", True)):
                known[key] = max(known.get(key, 0), _size_bytes(value, is_stored))
            known["is_plain"] &= _is_plain(value)
            known["can_close"] = hasattr(kind, "close")
            known["follows_weights"] = any(
                _is_array(each) and getattr(each, "requires_grad", False)
                for each in (value, *_items(value))
            )
            values[name] = known


def _is_array(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("dtype", "shape", "nbytes", "reshape"))


def _is_plain(value: Any) -> bool:
    """Returns whether the value can be the key of a cache."""
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def _items(value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list, dict, set)):
        return []
    items = value.values() if isinstance(value, dict) else value
    return list(itertools.islice(items, _SAMPLED_ITEMS))


def _digest(value: Any, depth: int = 3) -> int:
    """Returns a digest of a sample of the value. Objects of other classes all look alike."""
    content: Any = type(value).__name__
    with contextlib.suppress(Exception):  # a value can be anything
        if isinstance(value, _PLAIN):
            content = value[:_SAMPLED_VALUES] if isinstance(value, (str, bytes)) else value
        elif _is_array(value) and str(getattr(value, "device", "cpu")) == "cpu":
            flat = getattr(value, "flat", None)  # NumPy's reshape might read a whole memory map
            flat = value.detach().reshape(-1) if flat is None else flat
            sample = flat[:: len(flat) // _SAMPLED_VALUES | 1]
            content = zlib.crc32((sample.numpy() if hasattr(sample, "numpy") else sample).tobytes())
        elif depth and _items(value):
            content = len(value), [_digest(each, depth - 1) for each in _items(value)]
    return zlib.crc32(ascii(content).encode())


def _size_bytes(value: Any, is_stored: bool, depth: int = 3) -> int:
    if _is_array(value):
        has_storage = is_stored and hasattr(value, "untyped_storage")
        return int(value.untyped_storage().nbytes() if has_storage else value.nbytes)
    if hasattr(type(value), "getbands"):  # a Pillow image, which may not have been read yet
        return int(value.width * value.height * len(value.getbands()))
    is_container = isinstance(value, (tuple, list, dict, set, type))
    parts = value if is_container else getattr(value, "__dict__", value)
    sizes = [_size_bytes(each, is_stored, depth - 1) for each in _items(parts)] if depth else []
    return sys.getsizeof(value) + (sum(sizes) * len(parts) // len(sizes) if sizes else 0)
