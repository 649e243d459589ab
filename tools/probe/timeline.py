"""Cuts the training thread's time into phases, and charges them to the loader in use.

A span is named for what ends it:

    between   ends when the next batch is asked for
    wait      ends when the batch arrives ("restart" at either end of an epoch)
    forward   ends when backward is called
    backward  ends with the last gradient
    reduce    ends when backward returns, having waited for other ranks
    update    ends with the optimizer's step
    step      ends with a tf.function or a CUDA graph that holds the last three ("opaque" if it
              also holds a wait that could not be told from them)
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from . import loaders, stacks
from .device import DeviceClock, Span
from .ledger import Ledger, Step
from .sampler import CpuUse, ThreadClocks

_FRAMEWORKS = ("torch", "tensorflow", "jax")
_MAX_LEDGERS = 32
# After this many backward passes on one batch, the data comes from somewhere else.
_MAX_BACKWARDS_PER_BATCH = 16
_MAX_UNCHARGED_SAMPLES = 2000
_CPU_READING_GAP_S = 0.4
# The GPU times every step and every wait. It times each phase and copy of the first steps, and
# then of one step in a prime number, which cannot fall in step with gradient accumulation.
_DETAILED_STEPS, _DETAILED_ONE_IN = 200, 17
# A loop with no backward pass may only come before training, to take statistics or to validate.
# Past the step limit it gets this long to end, with gradients on and off.
_PATIENCE_S = {True: 8, False: 60}


class Timeline:
    def __init__(self, clocks: ThreadClocks, step_limit: int | None) -> None:
        self.clocks = clocks
        self.loop = Ledger(None)
        self.ledgers = [self.loop]
        self.current = self.loop
        self.activity = "running"
        self.framework = next((name for name in _FRAMEWORKS if name in sys.modules), "")
        self.progress = 0
        self.starting_pass = False
        self.reached_limit = False
        self.cpu = CpuUse()
        self.has_peers = False
        self.device: DeviceClock | None = None
        # For a device that has no clock to read, and can only say whether it is at work.
        self.device_is_idle: Callable[[], bool] | None = None
        # How many steps the present one stands for, if it is timed in detail, and its spans.
        self.detail_weight = 1
        self._device_spans: list[Span] = []
        self._device_steps = 0
        self.uncharged: deque[Any] = deque(maxlen=_MAX_UNCHARGED_SAMPLES)
        self._step_limit = step_limit
        self._trained: Ledger | None = None
        self._by_loader: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.mark_s = perf_counter()
        self._cpu_reading: Any = None
        self._last_drawn: tuple[Any, Ledger] = (lambda: None, self.loop)
        self._burst = 0
        self._first_optimizer: int | None = None
        self._filled_s = 0.0
        self._updates = 0
        self._phase = "backward"

    def begin_draw(self, identity: loaders.Identity, starting_pass: bool) -> None:
        self._begin_wait(self._ledger_for(identity), starting_pass)

    def begin_next(self, iterator: Any) -> bool:
        """Start a wait for a DataLoader's iterator. Return False if its loader is not known."""
        starting_pass = not iterator._num_yielded
        known, ledger = self._last_drawn
        if starting_pass or known() is not iterator:
            identity = loaders.identity_of(iterator)
            if identity is None:
                return False
            ledger = self._ledger_for(identity)
            self._last_drawn = (weakref.ref(iterator), ledger)
            ledger.note_workers([worker.pid for worker in getattr(iterator, "_workers", ())])
        self._begin_wait(ledger, starting_pass)
        return True

    def known_ledger(self, identity: loaders.Identity) -> Ledger | None:
        """Return a loader's ledger if it has one. Any thread may ask."""
        ledgers: dict[bool, Ledger] = self._by_loader.get(identity, {})
        return ledgers.get(identity.with_grad)

    def _ledger_for(self, identity: loaders.Identity) -> Ledger:
        """Return a loader's ledger. It has a second one for passes without gradients."""
        ledgers: dict[bool, Ledger] = self._by_loader.setdefault(identity, {})
        if identity.with_grad not in ledgers:
            ledgers[identity.with_grad] = ledger = self._new_ledger(identity)
            ledger.owner = weakref.ref(identity)
        return ledgers[identity.with_grad]

    def _new_ledger(self, identity: loaders.Identity) -> Ledger:
        full = len(self.ledgers) >= _MAX_LEDGERS
        for ledger in self.ledgers:
            # A loader that is rebuilt each epoch carries on where the last one stopped.
            alike = (ledger.loader, ledger.with_grad) == (identity.description, identity.with_grad)
            if alike and (full or ledger.owner() is None):
                return ledger
        ledger = Ledger(identity.description, identity.with_grad)
        if not full:
            self.ledgers.append(ledger)
        return ledger

    def _begin_wait(self, ledger: Ledger, starting_pass: bool) -> None:
        if self.device:  # on its clock, a step ends where the next wait begins
            self._mark_device("between")
        self.close_step()
        self._mark("between", on_device=False)
        if ledger is not self.current:
            ledger.turns += 1
            self.current = ledger
            self._burst = 0
        self.activity = "waiting"
        self.starting_pass = starting_pass

    def end_wait(self, delivered: bool, exhausted: bool) -> None:
        ledger = self.current
        restarting = self.starting_pass or exhausted
        self._mark("restart" if restarting and ledger.restarts_cost else "wait")
        self.activity = "running"
        if exhausted or ledger.exhausted:
            ledger.note_exhaustion(exhausted)
        if delivered:
            ledger.step.batches = 1
            ledger.step.restarts += restarting
            ledger.batches += not self.reached_limit
            self._burst += 1
            self.progress += 1
        elif exhausted and self._trained:
            self.current = self._trained  # what follows validation is part of training

    def end_graph_call(
        self, batches: int, wait_s: float | None, trains: bool, exhausted: bool
    ) -> None:
        """End the wait for a tf.function that both drew its batches and worked on them."""
        ledger, step = self.current, self.current.step
        self._mark("opaque" if wait_s is None else "step")
        if wait_s is not None:
            phase = "restart" if self.starting_pass else "wait"
            step.seconds["step"] -= wait_s
            step.seconds[phase] = step.seconds.get(phase, 0.0) + wait_s
        self.activity = "running"
        self.progress += 1
        step.batches = batches
        step.restarts += self.starting_pass
        ledger.batches += 0 if self.reached_limit else batches
        ledger.note_exhaustion(exhausted)
        if trains:
            self.framework, self._trained = "tensorflow", ledger
            step.backwards += batches

    def begin_backward(self, loss: Any, framework: str = "torch", phase: str = "backward") -> None:
        self.framework, self._phase = framework, phase
        step = self.current.step
        if self.current.loader and step.backwards >= max(
            _MAX_BACKWARDS_PER_BATCH, 2 * self.current.longest_burst
        ):
            self.close_step()
            self.current = self.loop
        if self.device is None and getattr(loss, "is_cuda", False):
            self.device, self.clocks.feeds_gpu = DeviceClock(loss.device), True
        if self.device:
            self.device.follow_current_stream()
        self._mark("forward")
        self.activity = "backward"
        ledger = self._trained = self.current
        ledger.backward_at = ledger.backward_at or stacks.here()
        if ledger.backwards:
            ledger.longest_burst = max(ledger.longest_burst, self._burst)
        self._burst = 0

    def end_gradients(self) -> None:
        self._mark("backward")
        self._phase = "reduce"

    def end_backward(self) -> None:
        self._mark(self._phase)
        self.activity = "running"
        self.current.step.backwards += 1
        self.progress += 1
        if self.current is self.loop and self._first_optimizer is None:
            self._close_loop_step(1)

    def end_optimizer_step(self, optimizer_id: int) -> None:
        self._mark("update")
        self._updates += 1
        self._first_optimizer = self._first_optimizer or optimizer_id
        if self.current is self.loop and (
            self._first_optimizer == optimizer_id or self._updates > _MAX_BACKWARDS_PER_BATCH
        ):
            # Accumulation runs several batches to an update; a GAN runs several updates to a batch.
            self._first_optimizer = optimizer_id
            batches = max(self.loop.step.backwards // self._updates, 1)
            self._updates = 0
            self.progress += 1
            if self.loop.step.backwards or not self.loop.backwards:
                self._close_loop_step(batches)

    def _close_loop_step(self, batches: int) -> None:
        self.loop.step.batches = batches
        self.loop.batches += batches
        if not self.detail_weight:
            self._mark_device("between")
        self.close_step()

    def close_last_step(self, if_trained: bool = False) -> None:
        if self.current.step.backwards or not if_trained:
            self._mark_device("between")
            self.close_step()
        if self.device:
            self.device.read_rest()

    def close_step(self) -> None:
        ledger = self.current
        if not ledger.step.batches or self.reached_limit:
            return
        is_full = self._step_limit and ledger.steps >= self._step_limit
        if is_full and not (self._trained or ledger.step.backwards):
            ledger.step = Step()
            self.reached_limit = self.mark_s - self._filled_s > _PATIENCE_S[ledger.with_grad]
            return
        step, spans = ledger.close_step(), self._device_spans
        if spans:
            self._device_spans = []
        if step is None:
            return
        if self.device and spans:
            batches = (ledger.batches, step.batches, self.detail_weight)
            self.device.read_later(spans, functools.partial(ledger.on_device.add_step, *batches))
            self._device_steps += 1
            is_early = self._device_steps < _DETAILED_STEPS
            is_due = self._device_steps % _DETAILED_ONE_IN == 0
            self.detail_weight = 1 if is_early else _DETAILED_ONE_IN * is_due
        if not self._cpu_reading or self.mark_s - self._cpu_reading[0] > _CPU_READING_GAP_S:
            earlier, self._cpu_reading = self._cpu_reading, self.clocks.read()
            if earlier:
                self.cpu.add(earlier, self._cpu_reading)
        if self._step_limit and ledger.steps >= self._step_limit:
            self.reached_limit = ledger.backwards > 0
            self._filled_s = self.mark_s

    def _mark_device(self, phase: str) -> None:
        if (
            self.device
            and not self.reached_limit
            and len(self._device_spans) < _MAX_UNCHARGED_SAMPLES
        ):
            is_wanted = bool(self.detail_weight) or phase in ("between", "wait", "restart")
            self._device_spans += self.device.end_span(phase, is_wanted)

    def _mark(self, phase: str, on_device: bool = True) -> None:
        now_s = perf_counter()
        step = self.current.step
        step.seconds[phase] = step.seconds.get(phase, 0.0) + now_s - self.mark_s
        self.mark_s = now_s
        while self.uncharged:
            step.samples = step.samples or stacks.Samples()
            raw_stack, *amounts = self.uncharged.popleft()
            step.samples.add(phase, stacks.number(raw_stack), *amounts)
        if self.device and on_device:
            self._mark_device(phase)
