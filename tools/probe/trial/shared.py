"""Finds the objects that workers get a copy of, and the names that the job knows them by."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import gc
import numbers
import os
import sys
from collections import deque
from collections.abc import Container, Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import loaders, stacks

_MAX_OBJECTS = 50_000
# The items of a long container are alike.
_MAX_ITEMS = 200
_HOLDER_DEPTH = 3
_CONSTANTS = (str, bytes, numbers.Number, type(None), range, frozenset, enum.Enum, os.PathLike)


def describe(loader: Any, *_: Any) -> dict[str, Any]:
    """Returns what the loader's workers get a copy of, and the job's names for it.

    It is called on the training thread, in the middle of the job's loop.
    """
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    # A change to the line that builds this loader reaches these too.
    siblings = loaders.built_beside(loader)
    roots = [(each.dataset, each.collate_fn, each.worker_init_fn) for each in siblings]
    links = list(_walk([("", root) for root in roots], _MAX_OBJECTS))
    shared = {_identity(value): value for _, value in links if _can_change(value)}
    variables = [(f.f_code, *item) for f in frames for item in list(f.f_locals.items())]
    modules = [each for each in list(sys.modules.values()) if _is_users(each)]
    named = [("", *item) for module in modules for item in list(vars(module).items())]
    named += [(code.co_name, name, value) for code, name, value in variables if _is_users(code)]
    holders = [("", value) for *_, value in named + variables]

    def leads_there(value: Any) -> bool:
        return any(_identity(each) in shared for each in (value, *_items(value)))

    def attributes(closed: Container[int]) -> list[str]:
        found = _walk(holders, _HOLDER_DEPTH, closed)
        return sorted({name for name, value in found if name and leads_there(value)})

    functions = [value.__code__ for _, value in links if _is_users(value, FunctionType)]
    classes = {owner for _, value in links for owner in type(value).__mro__ if _is_users(owner)}
    stream = sys.modules["torch.utils.data"].IterableDataset
    return {
        "shared": {
            "files": sorted({os.path.abspath(str(module.__file__)) for module in modules}),
            "stack": [stacks.frames[number] for number in stacks.here()],
            "variables": [(at, name) for at, name, value in named if leads_there(value)],
            "attributes": attributes(()),
            "outer_attributes": attributes(shared),
            "constants": sorted(
                {name for name, _ in links} - {name for name, each in links if _can_change(each)}
            ),
            "free_names": sorted({name for code in functions for name in _free_names(code)}),
            "read_names": sorted({name for code in functions for name in _read_names(code)}),
            "functions": sorted({code.co_name for code in functions}),
            "classes": sorted(owner.__name__ for owner in classes),
            "takes_epoch": any(hasattr(type(value), "set_epoch") for _, value in links),
            "builds_other_streams": any(
                isinstance(each.dataset, stream) and each.dataset is not loader.dataset
                for each in siblings
            ),
        }
    }


def reachable(roots: tuple[Any, ...]) -> Iterator[Any]:
    """Yields the objects that these hold, and those that the user's code in them refers to."""
    return (value for _, value in _walk([("", root) for root in roots], _MAX_OBJECTS))


def _walk(
    roots: list[tuple[str, Any]], depth: int, closed: Container[int] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields each value that can be reached from the roots, with the name that leads to it."""
    waiting = deque((*root, depth) for root in roots)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        name, value, left = waiting.popleft()
        yield name, value
        if left and not (id(value) in seen or id(value) in closed or _is_constant(value)):
            seen[id(value)] = value
            with contextlib.suppress(Exception):  # a value can be anything
                waiting += [(*part, left - 1) for part in _parts(value)]


def _items(value: Any) -> list[Any]:
    """Returns what a plain container holds, or what an optimizer changes."""
    if issubclass(type(value), sys.modules["torch"].optim.Optimizer):
        return [each for group in getattr(value, "param_groups", ()) for each in group["params"]]
    return [each for _, each in _parts(value)] if type(value) in (list, tuple, dict) else []


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)  # isinstance() would wake a lazy object
    if issubclass(kind, (ModuleType, type, FunctionType)) and not _is_users(value):
        # A library's decorator may hide the user's function.
        return [("", vars(value).get("__wrapped__"))] if kind is FunctionType else []
    if issubclass(kind, FunctionType):
        names = _free_names(value.__code__) & value.__globals__.keys()
        bound = gc.get_referents(*value.__closure__ or ())
        parts = [("", each) for each in (*bound, *(value.__defaults__ or ()))]
        parts += [("", sys.modules.get(name)) for name in _loaded(value.__code__, "IMPORT_NAME")]
        return parts + [(name, value.__globals__[name]) for name in names]
    parts = []
    if issubclass(kind, dict):
        items = islice(dict.items(value), _MAX_ITEMS)
        parts = [(key if isinstance(key, str) else "", item) for key, item in items]
    elif issubclass(kind, (list, tuple, set, deque)):
        parts = [("", item) for item in islice(value, _MAX_ITEMS)]
    elif issubclass(kind, MethodType):
        parts = [("", value.__self__), ("", value.__func__)]
    elif issubclass(kind, functools.partial):
        parts = [("", value.func), ("", value.args), ("", value.keywords)]
    elif issubclass(kind, (property, staticmethod, classmethod)):
        parts = [("", getattr(value, "fget", None) or getattr(value, "__func__", None))]
    elif _is_users(kind):
        parts = [(name, getattr(value, name, None)) for name in vars(kind).get("__slots__", ())]
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    skipped = ("__init__", "__builtins__")
    parts += [(name, each) for name, each in list(attributes.items()) if name not in skipped]
    return parts + [("", owner) for owner in kind.__mro__ if _is_users(owner)]


def _free_names(code: CodeType) -> set[str]:
    """Returns the globals and the outer variables that code reads."""
    return _loaded(code, "LOAD_GLOBAL").union(code.co_freevars)


def _read_names(code: CodeType) -> set[str]:
    """Returns the attributes and the keys that code reads."""
    return _loaded(code, "LOAD_ATTR") | _loaded(code, "LOAD_CONST")


@functools.cache
def _loaded(code: CodeType, operation: str) -> set[str]:
    values = [each.argval for each in dis.get_instructions(code) if each.opname == operation]
    inner = (_loaded(each, operation) for each in code.co_consts if isinstance(each, CodeType))
    names = {v for v in values if isinstance(v, str) and v.replace(".", "").isidentifier()}
    return names.union(*inner)


def _is_users(value: Any, wanted: type = object) -> bool:
    """Returns whether it is a module, class, function or code object from the user's own files."""
    kind = type(value)
    if issubclass(kind, type):
        return wanted is object and _is_users(sys.modules.get(value.__module__))
    path = None
    if issubclass(kind, ModuleType):
        path = object.__getattribute__(value, "__dict__").get("__file__")
    elif issubclass(kind, (FunctionType, CodeType)):
        path = getattr(value, "__code__", value).co_filename
    if not (issubclass(kind, wanted) and isinstance(path, str) and os.path.isabs(path)):
        return False
    return stacks.is_users(str(path)) and not str(path).startswith(stacks.PROBE_FOLDER)


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _CONSTANTS) or kind.__name__ in ("device", "dtype", "Logger")


def _can_change(value: Any) -> bool:
    if issubclass(type(value), (ModuleType, type)):
        return _is_users(value)
    if _is_users(value, FunctionType):
        return bool(vars(value))
    is_function = "function" in type(value).__name__
    is_fixed = type(value) is tuple and all(map(_is_constant, value))
    return not (_is_constant(value) or is_function or is_fixed)


def _identity(value: Any) -> int:
    """Returns a number that is equal for values that are one thing.

    Views of one array are one thing, as are a tensor and the array that it wraps.
    """
    if type(value) is sys.modules["torch"].Tensor and not value.is_sparse:
        return int(value.untyped_storage().data_ptr()) or id(value)
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    if issubclass(type(value), array):
        is_view = isinstance(value.base, array)
        return _identity(value.base) if is_view else int(value.ctypes.data)
    return id(value)
