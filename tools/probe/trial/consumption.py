"""Finds the tensors that training consumes, wherever they come from.

Data is whatever meets the model's weights on its way to the loss: inputs, labels, masks and
weights of samples. Each such tensor is copied at that call, and the copy is tied to the call's
node in the autograd graph. The backward pass then collects the copies that its loss depends on.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import re
import zlib
from collections import Counter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .arrays import arrays_in, users_name

_NODE_KEY = "stoker"
# Their other arguments are running statistics, which follow the weights.
_NORMALIZERS = ("batch_norm", "instance_norm", "SyncBatchNorm")
_MOVES = ("to", "cuda", "pin_memory")
_READS = ("tolist", "numpy", "item", "__array__")
_MAX_INPUTS_OF_A_TENSOR = 4
# Through these, a label, a length or a weight can reach the loss without ever being a tensor.
_TAKES_NUMBERS = re.compile(r"_*r?(getitem|narrow|select|split|mul|div|add|sub)_*")


class Copy:
    """A tensor as it was when the model used it."""

    _numbers = itertools.count()

    def __init__(self, tensor: Any, name: str | None) -> None:
        self.value = tensor.detach().clone()
        self.name = name
        self.number = next(self._numbers)


class Use(NamedTuple):
    copy: Copy
    # The call in which it met the weights or, until then, a digest of the calls on its way.
    path: str
    meets_weights: bool


class _Origin(NamedTuple):
    """What a tensor outside the autograd graph was computed from."""

    follows_weights: bool
    uses: list[Use]


tensors_in = functools.partial(arrays_in, torch.Tensor)


def _numbers_in(value: Any) -> list[float]:
    """Returns the numbers in a call's arguments or index, without those of its tensors."""
    if type(value) is slice:
        value = [value.start, value.stop, value.step]
    if type(value).__name__ == "ndarray":
        value = value.tolist()
    if isinstance(value, (tuple, list)):
        return [number for item in value for number in _numbers_in(item)]
    return [float(value)] if isinstance(value, numbers.Real) else []


class Consumption:
    def __init__(self, thread: Any) -> None:
        # Nothing is watched while `thread.is_aside` is set.
        self._thread = thread
        self._trainer = get_ident()
        self._is_in_model = False
        self._has_met_weights = False
        self._origins: Any = WeakIdKeyDictionary()
        self._copies: Any = WeakIdKeyDictionary()
        self._fields: Any = WeakIdKeyDictionary()
        self.batch_fields: set[str] = set()
        self.touched_fields: set[str] = set()
        self._numbers_given: dict[str, int] = {}

    def start(self) -> None:
        """Watches every torch call of this thread from now on."""
        watch, call_module = self._watch, vars(torch.nn.Module)["_call_impl"]
        apply = vars(torch.autograd.Function)["apply"]  # a class method, native since torch 2.14

        class Watching(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, function: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return watch(getattr(function, "__name__", ""), function, args, kwargs or {})

        def apply_watched(cls: Any, *args: Any, **kwargs: Any) -> Any:
            return watch(cls.__name__, apply.__get__(None, cls), args, kwargs)

        def call_watched(module: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_model or not self._is_watching():
                return call_module(module, *args, **kwargs)
            return self._call_model(call_module.__get__(module), args, kwargs)

        torch.autograd.Function.apply = classmethod(apply_watched)  # type: ignore[assignment]
        torch.nn.Module._call_impl = call_watched  # type: ignore[assignment]
        Watching().__enter__()  # type: ignore[no-untyped-call]

    def collect(self, losses: Any) -> list[tuple[Any, dict[str, Any]]]:
        """Returns each copy that the losses depend on, in the order of use, with its names."""
        roots = [loss for _, loss in tensors_in(losses)]
        uses = [use for loss in roots for use in self._origin(loss).uses]
        waiting, seen = [loss.grad_fn for loss in roots], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                uses += node.metadata.pop(_NODE_KEY, ())
                waiting += [parent for parent, _ in node.next_functions]
        found, counts = [], Counter[str]()
        uses.sort(key=lambda use: (use.copy.number, not use.meets_weights, use.path))
        for copy, path, meets in uses:
            if copy.value is not None:
                counts[path] += 1
                name = copy.name or f"an argument of {path}"
                key = f"{path} {counts[path]}"
                found.append((copy.value, {"name": name, "key": key, "meets_weights": meets}))
                copy.value = None
        self._copies.clear()
        return found

    def take_numbers(self) -> dict[str, int]:
        """Returns, by call, a digest of the Python numbers that met the weights since last time."""
        found, self._numbers_given = self._numbers_given, {}
        return found

    def of_batch(self, batch: Any) -> list[tuple[Any, dict[str, Any]]]:
        """Returns a batch's tensors and arrays with their names, for a job that never trains."""
        found = tensors_in(vars(torch.utils.data)["default_convert"](batch), "batch")
        return [(each, {"name": name, "key": name, "meets_weights": True}) for name, each in found]

    def follow_batch(self, batch: Any) -> None:
        """Notes from now on which of the batch's tensors are used at all."""
        for name, tensor in tensors_in(batch, "batch"):
            self.batch_fields.add(name)
            self._fields[tensor] = name

    def _note_touch(self, call: str, given: Any, outputs: list[Any]) -> None:
        for name in filter(None, (self._fields.get(each) for _, each in tensors_in(given))):
            if call in _MOVES and outputs:
                self._fields[outputs[0]] = name
            elif outputs or call in _READS:
                self.touched_fields.add(name)

    def _is_watching(self) -> bool:
        return not self._thread.is_aside and get_ident() == self._trainer

    def _watch(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self._is_watching():
            outputs = [each for _, each in tensors_in(args[0] if name == "__setitem__" else result)]
            if self.batch_fields:
                self._note_touch(name, (args, kwargs), outputs)
            if _TAKES_NUMBERS.fullmatch(name):
                self._paused(self._note_numbers, name, args, outputs)
            if outputs:
                given = args[:1] if name in _NORMALIZERS else (args, kwargs)
                self._paused(self._follow, name, [each for _, each in tensors_in(given)], outputs)
        return result

    def _note_numbers(self, call: str, args: Any, outputs: list[Any]) -> None:
        if any(each.grad_fn for each in outputs) and (plain := _numbers_in(args)):
            digest = self._numbers_given.get(call, 0)
            self._numbers_given[call] = zlib.crc32(repr(plain).encode(), digest)

    def _paused(self, action: Any, *args: Any) -> Any:
        self._thread.is_aside = True
        try:
            return action(*args)
        finally:
            self._thread.is_aside = False

    def _follow(self, call: str, operands: list[Any], outputs: list[Any]) -> None:
        """Passes on to a call's outputs what its operands were computed from."""
        origins = [self._origin(each) for each in operands]
        follows_weights = any(origin.follows_weights for origin in origins)
        meets = follows_weights or any(each.grad_fn for each in outputs)
        uses = []
        for operand, origin in zip(operands, origins):
            earlier = [use for use in origin.uses if use.copy.value is not None]
            is_frozen = isinstance(operand, torch.nn.Parameter)
            is_output = any(operand is each for each in outputs)
            if not (origin.follows_weights or is_frozen or is_output):
                name = earlier[0].copy.name if earlier else None
                if meets:
                    uses.append(Use(self._copy(operand, name), call, True))
                elif earlier and outputs[0].numel() < operand.numel():
                    # What a model cuts from its input is still part of that input.
                    earlier.append(Use(self._copy(operand, name), "", False))
            if origin.follows_weights:
                uses += earlier
                continue
            for use in earlier[:_MAX_INPUTS_OF_A_TENSOR]:
                path = str(zlib.crc32(f"{use.path} {call}".encode()))
                uses.append(use._replace(path=path))
        self._has_met_weights |= meets and bool(uses)
        uses = list({use.copy: use for use in reversed(uses)}.values())[::-1]
        if not (meets or uses):
            return
        for output in outputs:
            if output.grad_fn is None:
                self._origins[output] = _Origin(meets, uses)
            elif uses:
                output.grad_fn.metadata.setdefault(_NODE_KEY, []).extend(uses)

    def _call_model(self, call: Any, args: Any, kwargs: Any) -> Any:
        """Calls an outermost module, whose inputs are followed from here."""
        inputs = self._paused(self._take_inputs, args, kwargs)
        self._is_in_model, self._has_met_weights = True, False
        try:
            result = call(*args, **kwargs)
        finally:
            self._is_in_model = False
        outputs = [each for _, each in tensors_in(result)]
        # No call is seen inside TorchScript, or on DataParallel's threads.
        if not self._has_met_weights and any(each.grad_fn for each in outputs):
            self._paused(self._follow, "the model", inputs, outputs)
        return result

    def _take_inputs(self, args: Any, kwargs: Any) -> list[Any]:
        inputs = []
        for _, each in tensors_in((args, kwargs)):
            if not self._origin(each).follows_weights:
                self._origins[each] = _Origin(False, [Use(self._copy(each, "input"), "", False)])
                inputs.append(each)
            elif each.requires_grad and each.is_leaf and type(each) is torch.Tensor:
                # The job wants the gradient of its input, which is data all the same.
                self._origins[each] = _Origin(True, [Use(self._copy(each, "input"), "input", True)])
        return inputs

    def _origin(self, tensor: Any) -> _Origin:
        origin = self._origins.get(tensor) or _Origin(False, [])
        return _Origin(True, origin.uses) if tensor.requires_grad else origin

    def _copy(self, tensor: Any, fallback_name: str | None) -> Copy:
        """Returns one copy for all of a step's uses of a tensor, such as a mask's in each layer."""
        version = 0 if tensor.is_inference() else tensor._version
        known = self._copies.get(tensor)
        if known is None or known[0] != version:
            name = users_name(torch.Tensor, tensor, tensor._base) or fallback_name
            known = self._copies[tensor] = version, Copy(tensor, name)
        copy: Copy = known[1]
        return copy
