"""Splits a ledger's timed phases into named parts, by the stacks sampled within each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from stoker.advisor.diagnosis.stacks import Activity, Tally, activity_of, passes_through
from stoker.advisor.diagnosis.stages import GIL_CORES, blocked_kind, is_idle
from stoker.advisor.report.schema import Group
from stoker.tools.evidence.processes import Feeders, Ledger, TrainerRecord
from stoker.tools.evidence.stacks import Stack, runs_before, users_frame


class Kind(NamedTuple):
    """A part of the step, as the report's breakdown names it."""

    name: str
    group: Group


WAIT = Kind("waiting for a batch", "input")
RESTART = Kind("starting epochs", "input")
BATCH_CODE = Kind("making the batch", "input")
GIL_WAIT = Kind("waiting for the GIL, which loading threads keep", "input")
COPY = Kind("copying to the GPU", "input")
LATE_RANKS = Kind("waiting for another rank's batch", "input")
COLLECTIVES = Kind("waiting for other ranks", "communication")
PREPARING = Kind("preparing the batch", "host")
OWN_CODE = Kind("other Python code", "host")
CHECKPOINTS = Kind("checkpoints", "host")
LOGGING = Kind("logging", "host")
SYNCS = Kind("reading tensors back", "host")
GARBAGE = Kind("garbage collection", "host")
ANOMALY_CHECKS = Kind("anomaly detection", "host")
LAUNCHES = Kind("launching kernels", "host")
# In a trace with no loader spans, where it could as well be input.
UNEXPLAINED = Kind("outside the model", "host")
FORWARD = Kind("forward", "compute")
BACKWARD = Kind("backward", "compute")
OPTIMIZER = Kind("optimizer", "compute")
GRAPH_STEP = Kind("the model's graph", "compute")
# A TensorFlow graph that draws its own batches, where its wait for them could not be told.
OPAQUE = Kind("the graph and its input", "compute")
COMPILING = Kind("compiling", "compute")
OTHER_COMPUTE = Kind("other model work", "compute")
DEVICE_WORK = Kind("work on the GPU", "compute")

Parts = defaultdict[Kind, Tally]

_BY_PHASE = {
    "wait": WAIT,
    "restart": RESTART,
    "forward": FORWARD,
    "backward": BACKWARD,
    "reduce": COLLECTIVES,
    "update": OPTIMIZER,
    "step": GRAPH_STEP,
    "opaque": OPAQUE,
    "between": OTHER_COMPUTE,
}
BY_ACTIVITY = {
    Activity.GARBAGE: GARBAGE,
    Activity.COMPILING: COMPILING,
    Activity.ANOMALY_CHECKS: ANOMALY_CHECKS,
    Activity.CHECKPOINT: CHECKPOINTS,
    Activity.COLLECTIVE: COLLECTIVES,
    # Outside a wait, that is a loader being built, or shut down after a `break`.
    Activity.LOADER: RESTART,
    Activity.LOGGING: LOGGING,
}
MODEL_WORK = (Activity.MODEL, Activity.TRAINING_LIBRARY)


_MODEL_SHARE = 0.75
_NO_GRAD = re.compile(r"/torch/utils/_contextlib\.py:decorate_context$")
_LIGHTNING_STEP = re.compile(r"lightning.*/strategies/\w+\.py:training_step$")
_ASSIGNMENT = re.compile(r"([\w\s,.()]+?)=(?!=)(.*)")
_CALLED = re.compile(r"(\w+)\(")
_VARIABLE = re.compile(r"(?<![\w.'\"])[A-Za-z_][\w.]*+(?!\()")


class Seen(NamedTuple):
    """A sampled stack, with its share of the time that the phase's timer measured."""

    stack: Stack
    activity: Activity
    seconds: float
    # Of those, with an idle GPU.
    idle_share: float = 0
    # And at a lock, such as the GIL.
    locked_share: float = 0


class Evaluation(NamedTuple):
    # Under calls that do little but run a model: what else they do is no part of making a batch.
    stacks: set[Stack]
    # Under calls that cannot be part of training's forward pass.
    untrained: set[Stack]


def split_phases(
    trainer: TrainerRecord,
    ledger: Ledger,
    trains: bool,
    while_idle: bool = False,
    at_gil: Kind | None = None,
) -> dict[str, Parts]:
    """Returns the parts of each phase of the training thread's time, or of the GPU's idle time.

    With `at_gil`, the loop's Python only seems slow as it waits its turn, and counts as that kind.
    """
    seen = _scaled_samples(trainer, ledger, while_idle)
    namer = _Namer(trainer, ledger, seen, trains, while_idle)
    for samples in seen.values() if while_idle else ():
        samples[:] = [each._replace(seconds=each.seconds * each.idle_share) for each in samples]
    phases: dict[str, Parts] = {}
    loses_gil = any(share_the_gil(trainer, ledger, feeders) for feeders in ledger.feeders)
    for phase, seconds in ledger.seconds.items():
        parts = phases[phase] = defaultdict(Tally)
        for kind, sample in namer.name(phase, seen[phase]):
            if loses_gil and kind.group != "input":
                parts[GIL_WAIT].add(None, sample.seconds * sample.locked_share)
                sample = sample._replace(seconds=sample.seconds * (1 - sample.locked_share))
            if at_gil and kind in (OWN_CODE, PREPARING):
                parts[at_gil].add(None, sample.seconds)
            else:
                parts[kind].add(users_frame(sample.stack), sample.seconds)
        if not (seen[phase] or while_idle):
            parts[usual_kind(phase)].add(None, seconds)
    return phases


def share_the_gil(trainer: TrainerRecord, ledger: Ledger, feeders: Feeders) -> bool:
    """Returns whether the threads keep one core busy between them, and queue for their turns."""
    running_s = queueing_s = 0.0
    for sample in (sample for pool in feeders.pools for sample in pool.samples):
        stack = trainer.resolve(sample.stack)
        if not is_idle(stack, sample.is_locked):
            running_s += sample.running_s
            queueing_s += sample.locked_s * (blocked_kind(stack, True) != "inner_lock")
    wall_s = sum(feeders.seconds.values())
    # A thread that waits for the GIL keeps waking to ask for it, and so often reads as running.
    if queueing_s:
        ready_s = sum(pool.cpu_s + pool.queued_s for pool in feeders.pools)
        ready_cores = max(ready_s / (sum(ledger.seconds.values()) or 1), 1)
        queueing_s += max(running_s - ready_cores * wall_s, 0)
    return min(running_s, queueing_s) > GIL_CORES * wall_s


def usual_kind(phase: str) -> Kind:
    return _BY_PHASE.get(phase, OTHER_COMPUTE)


def _scaled_samples(
    trainer: TrainerRecord, ledger: Ledger, while_idle: bool
) -> dict[str, list[Seen]]:
    sampled_s: dict[str, float] = defaultdict(float)
    for sample in ledger.samples:
        sampled_s[sample.phase] += sample.running_s + sample.blocked_s
    seen = defaultdict(list)
    for sample in ledger.samples:
        stack = trainer.resolve(sample.stack)
        own_s = sample.running_s + sample.blocked_s
        if not own_s:
            continue
        # Lightning runs the whole training step as the optimizer's closure.
        in_closure = sample.phase == "forward" and any(f.function == "closure" for f in stack)
        told_by = tuple(f for f in stack if "/torch/optim/" not in f.file) if in_closure else stack
        activity = activity_of(told_by, trainer.world_size > 1, trainer.uses_cuda, while_idle)
        seconds = own_s / sampled_s[sample.phase] * ledger.seconds.get(sample.phase, 0)
        seen[sample.phase].append(
            Seen(stack, activity, seconds, sample.idle_s / own_s, sample.locked_s / own_s)
        )
    return seen


class _Namer:
    """Names each sample's part: by its libraries or, failing that, by its place in the loop."""

    def __init__(
        self,
        trainer: TrainerRecord,
        ledger: Ledger,
        seen: dict[str, list[Seen]],
        trains: bool,
        while_idle: bool,
    ) -> None:
        self._trains = trains
        self._on_gpu = trainer.uses_cuda
        self._has_loader = ledger.loader is not None
        self._has_optimizer = "update" in ledger.seconds or trainer.framework != "torch"
        self._backward_at = trainer.resolve(ledger.backward_at)
        # While the GPU idles, no code is the model's merely for being short.
        self._backward_s = 0 if while_idle else ledger.seconds.get("backward", 0)
        in_loop = [] if self._has_loader else seen["forward"] + seen["between"]
        self._evaluation = find_evaluation(in_loop, self._backward_at)
        forward = [each for each in seen["forward"] if each.stack not in self._evaluation.untrained]
        self._model_at = _heaviest(forward, Activity.MODEL) or _heaviest(
            forward, Activity.TENSOR_MATH
        )
        # A compiled JAX function has no frames: the loop's call that leads to it is the model's.
        self._loop_depth = ledger.loop_depth
        if ledger.loop_depth is not None:
            self._model_at = self._backward_at[: ledger.loop_depth]

    def name(self, phase: str, samples: list[Seen]) -> Iterator[tuple[Kind, Seen]]:
        undecided = defaultdict(list)
        for sample in samples:
            if kind := self._kind(phase, sample):
                yield kind, sample
            else:
                frame = users_frame(sample.stack)
                undecided[frame and (frame.file, frame.function)].append(sample)
        # A loss or a model written without modules has a gradient that costs about as much as it
        # does. Code that far outweighs the backward pass is something else.
        whole_model = phase == "forward" and not self._model_at
        allowance_s = self._backward_s * (2 if whole_model else 0.5)
        loose = self._batch_kind() if whole_model else OWN_CODE
        for group in undecided.values():
            fits = sum(sample.seconds for sample in group) <= allowance_s
            kind = OWN_CODE if _in_training_step(group[0].stack) else loose
            yield from ((usual_kind(phase) if fits else kind, sample) for sample in group)

    def _is_in_jax_step(self, stack: Stack) -> bool:
        depth = self._loop_depth
        if depth is None or stack[:depth] != self._model_at:
            return False
        # The same line may also call what makes the batch, as in step(get_batch()).
        callee, steps = stack[depth : depth + 1], self._backward_at[depth : depth + 1]
        return not users_frame(callee) or [f.function for f in callee] == [
            f.function for f in steps
        ]

    def _is_argument_of_jax_step(self, stack: Stack) -> bool:
        """Returns whether code on the step's line feeds it, and is not as in log(step(batch))."""
        depth = self._loop_depth
        if not depth or stack[:depth] != self._model_at or not stack[depth:]:
            return False
        outermost = _CALLED.search(stack[depth - 1].source)
        return not outermost or outermost[1] != stack[depth].function

    def _kind(self, phase: str, sample: Seen) -> Kind | None:
        activity = sample.activity
        if phase in ("wait", "restart", "reduce", "opaque"):
            return usual_kind(phase)
        if activity in BY_ACTIVITY:
            return BY_ACTIVITY[activity]
        if sample.stack in self._evaluation.stacks:
            return OTHER_COMPUTE
        if self._is_in_jax_step(sample.stack):
            return GRAPH_STEP
        follows_update = phase == "between" or (
            not self._has_loader
            and runs_before(self._backward_at, sample.stack)
            and not runs_before(sample.stack, self._backward_at)  # both hold on a shared line
        )
        is_ahead = (
            phase == "forward" and not follows_update and runs_before(sample.stack, self._model_at)
        )
        draws_next = not self._has_loader and draws_next_batch(sample.stack, self._model_at)
        is_ahead |= self._is_argument_of_jax_step(sample.stack)
        leads_model = (is_ahead or draws_next) and activity not in MODEL_WORK
        if activity is Activity.SYNC and (self._on_gpu or not leads_model):
            return SYNCS
        if activity is Activity.COPY and (leads_model or phase == "between"):
            return COPY
        if phase in ("backward", "step") or activity in MODEL_WORK or not self._trains:
            return usual_kind(phase)
        if activity is Activity.TENSOR_MATH and (self._has_loader or not leads_model):
            return usual_kind(phase)
        if activity is Activity.OTHER and _in_training_step(sample.stack):
            frame = users_frame(sample.stack)
            return usual_kind(phase) if frame and frame.function == "training_step" else None
        if leads_model:
            return self._batch_kind()
        if follows_update and (self._has_optimizer or phase == "forward"):
            return OWN_CODE
        return None

    def _batch_kind(self) -> Kind:
        return PREPARING if self._has_loader else BATCH_CODE


def _in_training_step(stack: Stack) -> bool:
    """Returns whether Lightning has called the user's step, which gets a finished batch."""
    return passes_through(stack, _LIGHTNING_STEP)


def _heaviest(samples: list[Seen], activity: Activity) -> Stack:
    """Returns the user's call, with all below it, in which most of this activity happens."""
    seconds: dict[Stack, float] = defaultdict(float)
    for sample in samples:
        if sample.activity is activity:
            entry = next(
                (n for n, frame in enumerate(sample.stack) if frame.function == "_call_impl"), None
            )
            seconds[sample.stack[:entry]] += sample.seconds
    return max(seconds, key=seconds.__getitem__, default=())


def find_evaluation(samples: Sequence[Seen], backward_at: Stack) -> Evaluation:
    """Returns the stacks of a loop without a loader that evaluate a model, and do not train."""
    found = Evaluation(set(), set())
    for call, seen in _side_calls(samples, backward_at).items():
        stacks = {each.stack for each in seen}
        if _model_s(seen) >= _MODEL_SHARE * sum(each.seconds for each in seen):
            found.stacks.update(stacks)
        _, arguments = _variables(call[-1].source)
        if not arguments or passes_through(seen[0].stack[len(call) :][:1], _NO_GRAD):
            found.untrained.update(stacks)
    return found


def _side_calls(samples: Sequence[Seen], backward_at: Stack) -> dict[Stack, list[Seen]]:
    """Returns the user's calls that run a model, but neither training's nor for its batch."""
    calls: dict[Stack, list[Seen]] = defaultdict(list)
    for sample in samples:
        if (depth := _parting(sample.stack, backward_at)) is not None:
            calls[sample.stack[: depth + 1]].append(sample)
    with_model = [call for call, seen in calls.items() if _model_s(seen)]
    earlier = [call for call in with_model if call[-1].line < backward_at[len(call) - 1].line]
    # Training's own forward pass is the one nearest to the backward pass.
    training = max(earlier, key=lambda call: (len(call), call[-1].line), default=None)
    if training is None:
        return {}
    return {
        call: calls[call]
        for call in with_model
        if call != training
        and not _feeds(call, training)
        and any(_calls_users_function(each.stack, len(call) - 1) for each in calls[call])
    }


def draws_next_batch(stack: Stack, model_at: Stack) -> bool:
    """Returns whether the stack makes the next batch, as `x = get_batch()` after `model(x)`."""
    depth = _parting(stack, model_at)
    return depth is not None and _calls_users_function(stack, depth) and _feeds(stack, model_at)


def _feeds(stack: Stack, model_at: Stack) -> bool:
    """Returns whether its line sets what the model's reads, from nothing that either sets."""
    depth = _parting(stack, model_at)
    if depth is None:
        return False
    sets, reads = _variables(stack[depth].source)
    model_sets, model_reads = _variables(model_at[depth].source)
    return bool(sets & model_reads) and not reads & (sets | model_sets)


def _variables(source: str) -> tuple[set[str], set[str]]:
    """Returns the variables that a line sets, and those that it reads."""
    code = source.partition(" #")[0]
    assignment = _ASSIGNMENT.match(code)
    if not assignment or assignment[1].count("(") != assignment[1].count(")"):  # f(name=value)
        return set(), _names(code)
    return _names(assignment[1]), _names(assignment[2])


def _names(code: str) -> set[str]:
    return set(_VARIABLE.findall(code))


def _parting(stack: Stack, other: Stack) -> int | None:
    """Returns the depth of the function in which the two stacks are on different lines."""
    for depth, (mine, theirs) in enumerate(zip(stack, other, strict=False)):
        if (mine.file, mine.function) != (theirs.file, theirs.function):
            break
        if mine.line != theirs.line:
            return depth
    return None


def _calls_users_function(stack: Stack, depth: int) -> bool:
    """Returns whether it calls the user's code, other than a module's forward."""
    callees = takewhile(lambda frame: frame.function != "_call_impl", stack[depth + 1 :])
    return any(frame.is_users for frame in callees)


def _model_s(samples: Sequence[Seen]) -> float:
    return sum(sample.seconds for sample in samples if sample.activity is Activity.MODEL)
