"""Keeps track of the job's loaders: which is which, and where the user built each."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import adapters, stacks

_MAX_DATASETS = 256


class Identity:
    """Stands for a loader while it or one of its iterators lives, and keeps neither alive.

    It is made from an adapter's `describe`, which may also give:

        dataset              a name for what the loader reads
        iterable             False if it reads its samples by index
        restarts_cost        True if each pass starts workers, or starts with empty buffers
        channels             those on which other processes feed it, where no pipe shows that
        batches_made_ahead   how many batches it makes during a slow first step
    """

    def __init__(self, described: dict[str, Any]) -> None:
        self.description = {
            "dataset": described["library"],
            "iterable": True,
            "restarts_cost": False,
            "batches_made_ahead": 0,
            **described,
        }
        if described["library"] != "torch":  # in a recording, "settings" are a DataLoader's
            self.description.update(settings={"num_workers": 0}, own_settings=described["settings"])
        self.with_grad = True
        # Called with each sample's seconds while training waits, to look at the loader's threads.
        self.sample_threads: Callable[[float], None] | None = None


# Kept beside the job's objects, not on them: the job may copy or pickle those.
_built_at: weakref.WeakKeyDictionary[Any, stacks.Stack] = weakref.WeakKeyDictionary()
_identities: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()
_users_site_by_dataset: dict[int, stacks.Stack] = {}


def note_construction(loader: Any, error: BaseException | None) -> None:
    if error is not None:
        return
    stack = stacks.here()
    callers = [stacks.frames[number] for number in stack]
    # Lightning has a wrapper of its own around the constructor.
    callers = [frame for frame in callers if frame.function != "wrapper"]
    dataset = id(loader.dataset)
    if callers and callers[-1].is_users:
        if len(_users_site_by_dataset) >= _MAX_DATASETS:
            _users_site_by_dataset.clear()
        _users_site_by_dataset[dataset] = stack
    # Accelerate and Lightning rebuild the user's loader; the user's line is the one to change.
    _built_at[loader] = _users_site_by_dataset.get(dataset, stack)


def built_at(loader: Any) -> stacks.Stack:
    return _built_at.get(loader, ())


def built_beside(loader: Any) -> list[Any]:
    """Return the live loaders that the same line of the user's code built, this one included."""

    def line_of(stack: stacks.Stack) -> list[int]:
        return [number for number in stack if stacks.frames[number].is_users][-1:]

    wanted = line_of(built_at(loader))
    return [each for each, stack in list(_built_at.items()) if line_of(stack) == wanted]


def begin_pass(loader: Any) -> Identity:
    """Return a DataLoader's identity as a pass starts. Changed settings make a new one."""
    description = adapters.load("torch").describe(loader)
    identity = _identities.get(loader)
    if identity is None or identity.description != description:
        identity = _identities[loader] = Identity(description)
    identity.with_grad = sys.modules["torch"].is_grad_enabled()
    return identity


def note_iterator(iterator: Any, loader: Any = None) -> None:
    if loader is not None:
        _identities[iterator] = begin_pass(loader)


def identity_of(iterator: Any) -> Identity | None:
    return _identities.get(iterator)
