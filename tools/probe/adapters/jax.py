"""Adapts JAX: a step is a call of a compiled function in whose tracing a gradient was taken.

Compiled functions are native, and stay unwrapped. JAX calls one hook after each, which it keeps for
`jax_debug_nans`. A gradient that is taken outside any of them is timed as a backward pass.
"""

from __future__ import annotations

import dis
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from .. import FOLDER, LIBRARY_NOTE, leave_note, links, stacks, step_events
from ..hooks import around, safely
from ..imports import transparent
from . import LoaderAdapter

_LOOPING = {"FOR_ITER", "JUMP_BACKWARD", "JUMP_ABSOLUTE"}
# The frames in which JAX traces a function, and the variable that holds it.
_TRACING = {"cache_miss": "fun", "jit_trace": "jit_func"}
_MAX_FUNCTIONS = 256

_training_ids: set[int] = set()
# A function that was compiled ahead of time keeps only its name.
_training_names: set[str] = set()
_last_outputs: list[Any] = []


class JaxAdapter(LoaderAdapter):
    def patch(self, module: Any) -> None:
        leave_note(FOLDER, LIBRARY_NOTE)
        links.follow_threads()
        gradients = sys.modules["jax._src.interpreters.ad"]
        for name in ("backward_pass", "backward_pass3"):
            if hasattr(gradients, name):
                around(gradients, name, _begin_gradient, step_events.end_backward)
        around(sys.modules["jax._src.compiler"], "compile_or_get_cached", _note_compiling)
        call_after_each(_after_call)


ADAPTER = JaxAdapter()


def call_after_each(hook: Any) -> None:
    """Have JAX call the hook after each compiled function, unless it has one already."""
    api: Any = sys.modules["jax._src.api"]
    if not hasattr(api, "_post_hook_state"):
        if (state := api.jax_jit.global_state()).post_hook is None:
            state.post_hook = hook
    elif not isinstance(state := api._post_hook_state, SimpleNamespace):
        # JAX clears the hook whenever it leaves `debug_nans`, as its own logsumexp does.
        api._post_hook_state = SimpleNamespace(
            set_global=lambda other: state.set_global(other or hook),
            set_local=lambda other: state.set_local(other or hook),
        )
        api._post_hook_state.set_global(state.value)


def _note_compiling(*_: Any) -> None:
    step_events.note_tracing()
    call_after_each(_after_call)  # in older JAX, turning jax_debug_nans off clears it


def _begin_gradient(*_: Any) -> Any:
    frame: Any = sys._getframe()
    traced = []
    while frame is not None:
        variable = _TRACING.get(frame.f_code.co_name)
        if variable and frame.f_code.co_filename.endswith("/jax/_src/pjit.py"):
            traced.append(frame.f_locals.get(variable))
        frame = frame.f_back
    if not traced:
        return _begin_step("backward")
    if len(_training_ids) < _MAX_FUNCTIONS:
        _training_ids.update(id(getattr(each, "_fun", each)) for each in traced)
        names = [getattr(each, "__name__", "") for each in traced]
        _training_names.update(names, (f"jit({name})" for name in names))
    return None


@transparent
def _after_call(function: Any, args: Any, kwargs: Any, output: Any) -> None:
    # This runs after every operation of jax.numpy too.
    inner = getattr(function, "_fun", None)
    if inner is None:
        safely(_note_compiled_call, sys._getframe().f_back, output)
    elif id(inner) in _training_ids:
        safely(_note_step, output)


def _note_compiled_call(caller: Any, output: Any) -> None:
    if caller and caller.f_code.co_filename.endswith("/jax/_src/stages.py"):
        executable = getattr(caller.f_locals.get("self"), "_executable", None)
        if getattr(getattr(executable, "unsafe_call", None), "name", None) in _training_names:
            _note_step(output)


def _note_step(output: Any) -> None:
    token = _begin_step("step")
    if token is None:
        return
    leaves = sys.modules["jax"].tree_util.tree_leaves
    # The last of several results is usually the loss, which is far quicker to walk than the state.
    arrays = (type(output) is tuple and leaves(output[-1:])) or leaves(output)
    _last_outputs[:] = [weakref.ref(each) for each in arrays[:1] + arrays[-1:]]
    token[0].timeline.device_is_idle = _is_idle
    step_events.end_backward(token, None)


def _begin_step(phase: str) -> Any:
    token = step_events.begin_gradients("jax", phase)
    if token and token[0].timeline.current.loop_depth is None:
        raw_stack = stacks.capture(sys._getframe())
        loops = (n for n, (code, _) in enumerate(raw_stack) if _is_users_loop(code))
        token[0].timeline.current.loop_depth = len(stacks.number(raw_stack[next(loops, 0) :]))
    return token


def _is_users_loop(code: Any) -> bool:
    if links.is_plumbing(code.co_filename) or not stacks.is_users(code.co_filename):
        return False
    return any(each.opname in _LOOPING for each in dis.get_instructions(code))


def _is_idle() -> bool:
    """Return whether the device has finished the latest step. It never waits for the device."""
    for reference in list(_last_outputs):
        try:
            if (array := reference()) is not None:
                return bool(array.is_ready())
        except Exception:  # donated to the next step, which is being dispatched
            continue
    return True
