"""Wraps a library's calls so that they report to the probe. A fault turns off only the probe."""

from __future__ import annotations

import functools
import signal
import sys
import traceback
from collections.abc import Callable, Sized
from typing import Any

from . import FAULT_NOTE, FOLDER, leave_note
from .imports import transparent
from .redaction import redact

_off = False
_set_compiler: Callable[[Any], Any] = lambda _: None  # noqa: E731 - until torch is imported


def find_compiler_switch() -> None:
    global _set_compiler
    _set_compiler = sys.modules["torch._C"]._dynamo.eval_frame.set_eval_frame


@transparent
def safely(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the probe's. After any fault, call nothing and return None."""
    global _off
    if _off:
        return None
    # Under torch.compile, any Python function that runs is offered to the compiler.
    compiler = _set_compiler(None)
    try:
        return function(*args)
    except Exception as error:
        if _came_from_signal_handler(error):
            raise
        _off = True
        leave_note(FOLDER, FAULT_NOTE, f"{function.__name__} raised {describe_error(error)}")
        return None
    finally:
        _set_compiler(compiler)


def describe_error(error: BaseException) -> str:
    """Return an error as one redacted line. A worker's has its cause on the last line."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
    return redact(f"{type(error).__name__}: {text}"[:2000])[:500].encode(errors="replace").decode()


def _came_from_signal_handler(error: BaseException) -> bool:
    """Return whether one of the job's handlers raised it: they can run even in here."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def around(
    owner: Any,
    name: str,
    before: Callable[..., Any],
    after: Callable[..., None] | None = None,
    with_result: bool = False,
    unless: Sized = (),
) -> None:
    """Wrap `owner.name` so that `before` and `after` run around each call.

    `before` gets the positional arguments. Unless it returns None, `after` gets what it returned,
    the call's error, and with `with_result` the call's result. Neither runs while `unless` holds
    anything, which costs far less than a `before` that declines.
    """
    original = getattr(owner, name)

    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = None if unless else safely(before, *args)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if after and token is not None:
                safely(after, token, error)
            if error.__traceback__:
                error.__traceback__ = error.__traceback__.tb_next
            raise
        if after and token is not None:
            if with_result:
                safely(after, token, None, result)
            else:
                safely(after, token, None)
        return result

    setattr(owner, name, functools.wraps(original)(wrapper))
