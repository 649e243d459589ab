"""Logs a JAX job's steps in a proof. A step is one gradient, taken by `grad` or `value_and_grad`.

Its data is whatever meets the differentiated arguments on the way to the loss, as the function's
own jaxpr shows. A callback hands that over each time the step runs. Callbacks make dispatch
synchronous, so a timed launch has none: it marks the loss, and counts the marks in compiled calls.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING, Any

import jax
import jax.extend.core
import numpy as np
from jax._src import api
from jax._src.core import unsafe_get_axis_names
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import tree_leaves, tree_map

from ..adapters.jax import call_after_each
from .arrays import users_name
from .stopwatch import Moment

if TYPE_CHECKING:
    from .step_log import StepLog

_MARK = "stoker step"
_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray)


class JaxSteps:
    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._steps_in_call: dict[Any, int] = {}
        self._waiter = ThreadPoolExecutor(1)

    def start(self) -> None:
        differentiate = api.value_and_grad

        @functools.wraps(differentiate)
        def value_and_grad(
            fun: Any, argnums: Any = 0, has_aux: bool = False, *more: Any, **options: Any
        ) -> Any:
            compute = differentiate(fun, argnums, has_aux, *more, **options)

            @functools.wraps(compute)
            def logged(*args: Any, **kwargs: Any) -> Any:
                if self._log.is_aside:  # a gradient inside the loss
                    return compute(*args, **kwargs)
                loss, data = fun, []
                if self._log.request["compares"]:
                    loss, data = self._log.aside(lambda: _traced(fun, argnums, args, kwargs))
                gradient = differentiate(loss, argnums, has_aux, *more, **options)
                result = self._log.aside(lambda: gradient(*args, **kwargs))
                self._note_gradient(result[0][0] if has_aux else result[0], data)
                return result

            return logged

        api.value_and_grad = jax.value_and_grad = value_and_grad
        if not self._log.request["compares"]:
            call_after_each(self._after_call)

    def _note_gradient(self, loss: Any, data: list[tuple[Any, dict[str, Any]]]) -> None:
        names = [each for _, each in data]

        def note(device: Any, loss: Any, *values: Any) -> None:
            if device == 0:
                named = list(zip(map(np.asarray, values), names))
                self._log.note_step(named, loss=float(np.nan_to_num(float(loss))))

        if self._log.request["compares"]:
            device, values = 0, [value for value, _ in data]
            # Under pmap or shard_map, devices call back in any order, so the first speaks for all.
            if axes := tuple(each for each in unsafe_get_axis_names() if isinstance(each, str)):
                device = jax.lax.axis_index(axes)
                values = [jax.lax.all_gather(each, axes, tiled=True) for each in values]
            jax.debug.callback(note, device, loss, *values)
        elif isinstance(loss, jax.core.Tracer):
            checkpoint_name(loss, _MARK)
        else:
            self._note_when_ready(loss, 1)

    def _after_call(self, function: Any, args: Any, kwargs: Any, output: Any) -> None:
        if self._log.is_aside or not hasattr(function, "trace"):
            return
        if function not in self._steps_in_call:
            traced = self._log.aside(lambda: function.trace(*args, **kwargs))
            self._steps_in_call[function] = _count_marks(traced.jaxpr.jaxpr)
        if steps := self._steps_in_call[function]:
            smallest = min(tree_leaves(output), key=lambda each: each.size)
            # The job may donate its own array to the next step.
            self._note_when_ready(self._log.aside(smallest.copy), steps)

    def _note_when_ready(self, array: Any, steps: int) -> None:
        moment = Moment(True)

        def wait() -> None:
            array.block_until_ready()
            moment.seconds = perf_counter()

        self._waiter.submit(wait)
        for _ in range(steps):
            self._log.note_step([], moment)


def _count_marks(jaxpr: Any) -> int:
    """Returns how many gradients one run takes. A loop of unknown length counts once."""
    count = 0
    for call in jaxpr.eqns:
        count += call.primitive.name == "name" and call.params["name"] == _MARK
        inner = sum(map(_count_marks, jax.extend.core.jaxprs_in_params(call.params)))
        count += inner * (call.params["length"] if call.primitive.name == "scan" else 1)
    return count


def _traced(
    fun: Callable[..., Any], argnums: Any, args: Any, kwargs: Any
) -> tuple[Callable[..., Any], list[tuple[Any, dict[str, Any]]]]:
    """Returns a function that replays this call of the loss, and the data of that call.

    The loss itself is called only once, as a call may use up state: Flax NNX's does.
    """
    places = [each % len(args) for each in np.atleast_1d(argnums)]
    results = []

    def arrays_of(*weights: Any) -> list[Any]:
        given = dict(zip(places, weights))
        results.append(fun(*(given.get(n, each) for n, each in enumerate(args)), **kwargs))
        return [each for each in tree_leaves(results) if isinstance(each, _ARRAYS)]

    def replay(*given: Any, **_: Any) -> Any:
        weights = tree_leaves([given[each] for each in places])
        arrays = iter(jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *weights))
        return tree_map(lambda x: next(arrays) if isinstance(x, _ARRAYS) else x, results[0])

    try:
        traced = jax.make_jaxpr(arrays_of)(*(args[each] for each in places))
    except jax.errors.JAXTypeError:  # outside jit, the loss may branch on its values
        return fun, []
    return replay, _data_of(traced)


def _data_of(traced: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Returns each array that meets the weights on the way to the first result, with its names."""
    is_loss = [number == 0 for number in range(len(traced.jaxpr.outvars))]
    jaxpr, _ = dce_jaxpr(traced.jaxpr, is_loss, instantiate=True)
    given = dict(zip(jaxpr.constvars, traced.consts))
    meetings = list(_meetings(jaxpr, [each for each in given if _may_be_data(each.aval)]))
    before_weights, _ = dce_jaxpr(
        jaxpr.replace(outvars=[variable for variable, _, _ in meetings]), [True] * len(meetings)
    )
    values = jax.core.eval_jaxpr(before_weights, traced.consts)
    found, counts = [], Counter[str]()
    for value, (_, source, call) in zip(values, meetings):
        counts[call] += 1
        array = given[source]  # outside jit, a view of the user's NumPy array
        name = users_name(_ARRAYS, array, getattr(array, "base", None)) or f"an argument of {call}"
        found.append(
            (value, {"name": name, "key": f"{call} {counts[call]}", "meets_weights": True})
        )
    return found


def _may_be_data(aval: Any) -> bool:
    """Returns False for a number or a random key, from which only schedules and dropout follow."""
    is_raw_key = aval.dtype == np.uint32 and aval.shape == (2,)
    is_key = is_raw_key or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return bool(aval.shape) and not is_key


def _meetings(jaxpr: Any, data: list[Any]) -> Iterator[tuple[Any, Any, str]]:
    """Yields each variable that follows from data and meets the weights, its source, and where."""
    follow_weights, sources = set(jaxpr.invars), {each: each for each in data}
    met = set()
    for call in jaxpr.eqns:
        operands = [each for each in call.invars if isinstance(each, jax.extend.core.Var)]
        from_data = [each for each in operands if each in sources]
        if not follow_weights.isdisjoint(operands):
            follow_weights.update(call.outvars)
            for variable in from_data:
                if variable not in met:
                    met.add(variable)
                    yield variable, sources[variable], call.params.get("name", call.primitive.name)
        elif from_data:
            sources.update(dict.fromkeys(call.outvars, sources[from_data[0]]))
