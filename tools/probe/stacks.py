"""Captures stacks, and numbers their frames for the recording."""

from __future__ import annotations

import gc
import linecache
import os
import re
import sys
from collections.abc import Callable
from itertools import zip_longest
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .imports import transparent
from .redaction import redact

MAX_DEPTH = 128
MAX_STACKS = 4000

# In allocations. Unlike gc.disable(), it cannot be confused with what the job does meanwhile.
_COLLECTION_DELAY = 100_003
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_GENERATED = re.compile(r"/__autograph_generated_file|/torchinductor_[^/]*/")
PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# A thread runs or wants to, or sleeps, or sleeps at a lock. The GIL is one.
RUNNING, BLOCKED, LOCKED = range(3)

# Numbers of frames, outermost first.
Stack = tuple[int, ...]
# Code and line, innermost first.
RawStack = list[tuple[CodeType, int]]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    is_users: bool
    source: str
    qualified_name: str


frames: list[Frame] = []
_numbers: dict[tuple[str, int, str], int] = {}


def capture(frame: FrameType | None) -> RawStack:
    """Return a frame's stack. It makes no call that waits, so the thread cannot move on."""
    raw_stack = []
    while frame is not None:
        raw_stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return raw_stack


def capture_thread(ident: int) -> RawStack:
    return _without_collection(lambda: capture(sys._current_frames().get(ident)))


def capture_threads() -> list[RawStack]:
    """Return the stack of every thread that runs Python, even one that native code started."""
    return _without_collection(lambda: list(map(capture, sys._current_frames().values())))


def _without_collection(read: Callable[[], list[Any]]) -> list[Any]:
    """Call `read` with garbage collection held off.

    Before Python 3.12, making a frame object can start a collection, which can let go of the GIL.
    The other thread then leaves the frame that is half read, and the process crashes.
    """
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] + _COLLECTION_DELAY)
    try:
        return read()
    finally:
        if gc.get_threshold()[0] == usual[0] + _COLLECTION_DELAY:  # unless the job has set its own
            gc.set_threshold(usual[0])


def number(raw_stack: RawStack) -> Stack:
    """Return a captured stack as indexes into `frames`, without the probe's own."""
    numbers = []
    for code, line in reversed(raw_stack):
        key = (code.co_filename, line or code.co_firstlineno, code.co_name)
        known = _numbers.get(key)
        if known is None:
            name = getattr(code, "co_qualname", code.co_name)
            known = _numbers[key] = _describe(_file_of(code), *key[1:], name)
        if known >= 0:
            numbers.append(known)
    if len(numbers) > MAX_DEPTH:
        del numbers[MAX_DEPTH // 2 : -MAX_DEPTH // 2]
    return tuple(numbers)


def _file_of(code: CodeType) -> str:
    """Return the code's file. cloudpickle drops that of a function which it sends to a worker."""
    script: str = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    if code.co_filename != "<dynamic-code>" or not script:
        return code.co_filename
    first = code.co_firstlineno  # a decorator's, if it has any
    text = "".join(linecache.getline(script, line) for line in range(first, first + 4))
    begins = f"def {code.co_name}(" if code.co_name.isidentifier() else "for "
    return (
        script if ("lambda" if code.co_name == "<lambda>" else begins) in text else code.co_filename
    )


def here() -> Stack:
    return number(capture(sys._getframe()))


def _describe(file: str, line: int, function: str, qualified_name: str) -> int:
    """Add a frame to `frames` and return its number, or -1 for the probe's own frames."""
    if file.startswith(PROBE_FOLDER) or file.endswith("stoker probe>"):
        if function != "collecting_garbage":
            return -1
        frame = Frame("<garbage collector>", 0, "collect", False, "", "collect")
    else:
        path = file if file.startswith("<") else os.path.abspath(file)
        source, users = linecache.getline(file, line).strip(), is_users(path)
        source = redact(source[:2000]) if users else source
        frame = Frame(as_text(path), line, function, users, source[:200], qualified_name)
    frames.append(frame)
    # Not len(): the sampler and the job's thread both add frames.
    return next(n for n in range(len(frames) - 1, -1, -1) if frames[n] is frame)


def as_text(path: str) -> str:
    """Return a path as valid UTF-8, which JSON needs and file names need not be."""
    return path.encode(errors="replace").decode()


def is_users(path: str) -> bool:
    if path.startswith("<"):
        # Outside `python -c`, it is code that a library wrote, as for a dataclass or a proxy.
        return path == "<stdin>" or (path == "<string>" and sys.argv[:1] == ["-c"])
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if _GENERATED.search(path) or (compiled and path.startswith(os.path.join(compiled, ""))):
        return False
    # The script that was started, and those beside it, count even if they are installed.
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    folder = os.path.dirname(os.path.abspath(script))
    if script and path.startswith(folder + os.sep) and _INSTALLED.search(folder):
        return True
    # torch may be a source checkout.
    torch_folders = [
        folder + os.sep for folder in getattr(sys.modules.get("torch"), "__path__", ())
    ]
    return not (_INSTALLED.search(path) or path.startswith((_STANDARD_LIBRARY, *torch_folders)))


@transparent
def collecting_garbage(phase: str, info: Any) -> None:
    """Mark a collection: it holds the GIL until this callback, so the sampler finds it here."""


class Samples:
    """Sums by phase and stack: seconds running and blocked, three for a GPU, then at a lock."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, Stack], list[float]] = {}

    def add(self, phase: str, stack: Stack, seconds: float, state: int, *device: float) -> None:
        amounts = [0.0, seconds, *device] if state else [seconds, 0.0, *device]
        if state == LOCKED:
            amounts += [*[0.0] * (3 - len(device)), seconds]
        self._add((phase, stack), amounts)

    def update(self, other: Samples) -> None:
        for key, amounts in list(other._sums.items()):
            self._add(key, amounts)

    def _add(self, key: tuple[str, Stack], amounts: list[float]) -> None:
        if key in self._sums or len(self._sums) < MAX_STACKS:
            pairs = zip_longest(self._sums.get(key, ()), amounts, fillvalue=0.0)
            self._sums[key] = [total + more for total, more in pairs]

    def as_json(self) -> list[Any]:
        return [
            (*key, *(round(each, 5) for each in sums)) for key, sums in list(self._sums.items())
        ]
