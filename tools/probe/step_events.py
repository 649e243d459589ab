"""What the patches report from the training thread: waits, backward passes and updates.

Each `begin_` function returns a token for its `end_` function, or None where nothing is timed.
"""

from __future__ import annotations

import functools
import sys
import weakref
from threading import get_ident, main_thread
from typing import Any

from . import device, drained, facts, loaders, stacks
from .copies import Copies
from .hooks import describe_error, safely
from .process import Trainer, lifecycle

_anomaly_switch: stacks.Stack = ()
_graph_in_capture: Any = None
# The CUDA graphs that hold a backward pass, with the IDs of the optimizers that step in each.
_training_graphs: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def is_between_waits() -> bool:
    """Return whether this is, or could become, the training thread, with nothing being timed."""
    process = lifecycle.process
    if not isinstance(process, Trainer):
        return lifecycle.is_undecided and get_ident() == main_thread().ident
    return process.clocks.ident == get_ident() and process.timeline.activity == "running"


def begin_iter(loader: Any) -> Any:
    trainer = _trainer_that_may_wait()
    if trainer is None:
        return None
    trainer.timeline.begin_draw(loaders.begin_pass(loader), starting_pass=True)
    return trainer, False


def begin_next(iterator: Any) -> Any:
    trainer = _trainer_that_may_wait()
    if trainer is None:
        drained.note_draw(iterator)
        return None
    return (trainer, True) if trainer.timeline.begin_next(iterator) else None


def begin_draw(identity: loaders.Identity, starting_pass: bool, for_batch: bool = True) -> Any:
    """Start timing a wait for a loader that its adapter has described."""
    trainer = _trainer_that_may_wait()
    if trainer is None:
        return None
    trainer.timeline.begin_draw(identity, starting_pass)
    return trainer, for_batch


def _trainer_that_may_wait() -> Trainer | None:
    """Return the trainer, or None if the loader is nested or drained by another thread."""
    trainer = lifecycle.trainer(lifecycle.is_undecided and get_ident() == main_thread().ident)
    if trainer is None or trainer.timeline.activity != "running":
        return None
    if trainer.output.stop_requested:
        trainer.park()
    return trainer


def end_wait(token: Any, error: BaseException | None) -> None:
    trainer, for_batch = token
    exhausted = isinstance(error, StopIteration)
    if error is not None and not exhausted:
        trainer.error = describe_error(error)
    trainer.timeline.end_wait(for_batch and error is None, exhausted)


def begin_backward(loss: Any = None, *_: Any) -> Any:
    trainer = lifecycle.trainer(may_start=True)
    if trainer is None or trainer.timeline.activity != "running":
        return None
    if _graph_in_capture is not None:
        _training_graphs.setdefault(_graph_in_capture, [])
    if isinstance(loss, (tuple, list)) and loss:
        loss = loss[0]
    timeline = trainer.timeline
    timeline.begin_backward(loss)
    if timeline.device:
        _time_copies()
    trainer.check_settings_if_due()
    trainer.anomaly_switch = _anomaly_switch
    node = getattr(loss, "grad_fn", None) if timeline.has_peers else None
    if node is None or facts.compiles_backward():
        return trainer, None
    engine = sys.modules["torch"].autograd.Variable._execution_engine

    # Queued as backward begins, this runs after the last gradient and before the callbacks in
    # which DDP and FSDP wait for their collectives.
    def queue_mark(_: Any) -> None:
        engine.queue_callback(lambda: safely(timeline.end_gradients))

    return trainer, node.register_prehook(queue_mark)


@functools.cache  # once
def _time_copies() -> Copies:
    def timeline() -> Any:
        trainer = lifecycle.trainer(may_start=False)
        return trainer.timeline if trainer and trainer.timeline.device else None

    return Copies(timeline)


def begin_gradients(framework: str, phase: str) -> Any:
    """Start timing a tape's gradient, or a graph that holds a whole step, as a backward pass."""
    trainer = lifecycle.trainer(may_start=True) if is_between_waits() else None
    if trainer is None:
        return None
    trainer.timeline.begin_backward(None, framework, phase)
    trainer.check_settings_if_due()
    return trainer, None


def end_backward(token: Any, error: BaseException | None) -> None:
    trainer, hook = token
    if hook is not None:
        hook.remove()
    trainer.timeline.end_backward()
    if trainer.output.stop_requested and trainer.timeline.current is trainer.timeline.loop:
        trainer.park()


def end_optimizer_step(optimizer_id: int) -> None:
    if _graph_in_capture is not None and _graph_in_capture in _training_graphs:
        _training_graphs[_graph_in_capture].append(optimizer_id)
    trainer = lifecycle.trainer(may_start=True)
    if trainer is not None and trainer.timeline.activity == "running":
        trainer.timeline.end_optimizer_step(optimizer_id)


def begin_capture(graph: Any, *_: Any) -> None:
    global _graph_in_capture
    _graph_in_capture = graph
    device.note_capture(True)
    _training_graphs.pop(graph, None)


def end_capture(*_: Any) -> None:
    global _graph_in_capture
    _graph_in_capture = None
    device.note_capture(False)


def begin_replay(graph: Any) -> Any:
    """Start timing a CUDA graph's replay, which trains without calling backward."""
    step = graph in _training_graphs and begin_gradients("torch", "step")
    return (step, _training_graphs[graph]) if step else None


def end_replay(token: Any, error: BaseException | None) -> None:
    step, optimizer_ids = token
    end_backward(step, error)
    for optimizer_id in optimizer_ids:
        end_optimizer_step(optimizer_id)


def note_tracing(*_: Any) -> None:
    trainer = lifecycle.trainer(may_start=False)
    if trainer is not None:
        trainer.timeline.current.step.traced = True


def note_anomaly_switch(_: Any, enabled: bool = True, *__: Any) -> None:
    global _anomaly_switch
    if enabled:
        _anomaly_switch = stacks.here()
