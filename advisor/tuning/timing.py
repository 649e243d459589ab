"""How many steps a trial needs, and the step time that they show."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from stoker.advisor.tuning.settings import TrialSettings
from stoker.tools.evidence.trials import RankResult, TimedStep, TrialRequest

_WARM_UP_STEPS = 3
_LEAST_STEPS = 8
_MOST_STEPS = 4000
_PIECES = 4


class Timing(NamedTuple):
    step_s: float
    # The standard error, as a share of step_s.
    error_share: float


class Window(NamedTuple):
    skipped: int
    timed: int
    whole_passes: bool


def round_of(setup: TrialSettings, burst: int) -> int:
    """Batches arrive a round of workers at a time, and some jobs draw several at once."""
    return math.lcm(setup.num_workers or 1, burst or 1)


def plan_window(
    setup: TrialSettings, burst: int, seconds: float, step_s: float, pass_batches: float | None
) -> Window:
    """The prefetch queue fills while training starts, so its batches say nothing of the pace."""
    skipped = setup.batches_in_flight + _WARM_UP_STEPS
    each = round_of(setup, burst)
    wanted = max(min(seconds / step_s, _MOST_STEPS), 2 * setup.batches_in_flight, _LEAST_STEPS)
    timed = math.ceil(wanted / each) * each
    return Window(skipped, timed, pass_batches is not None and pass_batches <= skipped + timed)


def read_timing(
    answer: RankResult, order: TrialRequest, each: int, restart_s: float
) -> Timing | None:
    """`restart_s` is each step's part of starting an epoch, for a window that holds no start."""
    starts = [n for n, step in enumerate(answer.steps) if n and not step.position]
    steady = [step for step in answer.steps if step.position >= order.skipped]
    if len(starts) > 1 and (order.whole_passes or len(steady) < order.timed):
        each, restart_s = starts[1] - starts[0], 0
        steps = answer.steps[starts[0] : starts[-1]]
    else:
        steps = steady[: len(steady) // each * each]
        if len(steps) < 2 * each:
            return None
    if len(steps) < _LEAST_STEPS or not (seconds := _step_seconds(steps)):
        return None
    mean_s = statistics.fmean(seconds)
    size = max(len(seconds) // each // _PIECES, 1) * each
    pieces = [statistics.fmean(seconds[n - size : n]) for n in range(size, len(seconds) + 1, size)]
    error_s = statistics.stdev(pieces) / math.sqrt(len(pieces)) if pieces[1:] else 0
    return Timing(mean_s + restart_s, error_s / mean_s)


def _step_seconds(steps: Sequence[TimedStep]) -> list[float]:
    rests = sorted(step.rest_s for step in steps if step.rest_s is not None)
    if len(rests) < 2:
        return []
    usual_s = statistics.median(rests)
    # One long pause, such as a checkpoint, falls in some windows and not in others.
    lone_s = rests[-1] if rests[-1] > max(5 * rests[-2], sum(rests) / 4) else None
    return [s.wait_s + (usual_s if s.rest_s in (None, lone_s) else s.rest_s or 0) for s in steps]
