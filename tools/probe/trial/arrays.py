"""Finds arrays in the job's values, and the names that the user's code has for them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from .. import stacks

_MAX_DEPTH = 4


def arrays_in(
    kind: Any, value: Any, name: str = "", depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yields the arrays of a class in a value, each with the expression that reaches it."""
    if issubclass(type(value), kind):
        yield name, value
    elif depth and issubclass(type(value), (tuple, list)):
        # The items of a long list are alike.
        if len(value) < 16 or next(arrays_in(kind, value[0], "", depth - 1), None):
            for number, item in enumerate(value):
                yield from arrays_in(kind, item, f"{name}[{number}]", depth - 1)
    elif depth and issubclass(type(value), Mapping) and len(value) < 256:
        for key, item in list(value.items()):
            yield from arrays_in(kind, item, f"{name}[{key!r}]", depth - 1)


def users_name(kind: Any, *arrays: Any) -> str | None:
    """Returns the nearest variable of the user's that holds one of the arrays."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if stacks.is_users(file) and not file.startswith(stacks.PROBE_FOLDER):
            for variable, value in list(frame.f_locals.items()):
                for name, each in arrays_in(kind, value, variable, 1):
                    if any(each is array for array in arrays):
                        return name
        frame = frame.f_back
    return None
