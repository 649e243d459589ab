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


def round_of(settings: TrialSettings, burst: int) -> int:
    """Returns the number of steps after which the pattern of waits repeats.

    Batches arrive a round of workers at a time, and some jobs draw several at once.
    """
    return math.lcm(settings.num_workers or 1, burst or 1)


def plan_window(
    settings: TrialSettings, burst: int, seconds: float, step_s: float, pass_batches: float | None
) -> Window:
    """Returns how many steps a trial skips, and how many it times.

    The prefetch queue fills while training starts, so its batches say nothing of the pace.
    """
    skipped = settings.batches_in_flight + _WARM_UP_STEPS
    round_steps = round_of(settings, burst)
    wanted = max(min(seconds / step_s, _MOST_STEPS), 2 * settings.batches_in_flight, _LEAST_STEPS)
    timed = math.ceil(wanted / round_steps) * round_steps
    return Window(skipped, timed, pass_batches is not None and pass_batches <= skipped + timed)


def read_timing(
    rank_result: RankResult, request: TrialRequest, round_steps: int, restart_s: float
) -> Timing | None:
    """Returns a rank's step time, or None if too few of its steps were timed.

    `restart_s` is each step's part of starting an epoch, for a window that holds no start.
    """
    starts = [n for n, step in enumerate(rank_result.steps) if n and not step.position]
    steady = [step for step in rank_result.steps if step.position >= request.skipped]
    if len(starts) > 1 and (request.whole_passes or len(steady) < request.timed):
        round_steps, restart_s = starts[1] - starts[0], 0
        steps = rank_result.steps[starts[0] : starts[-1]]
    else:
        steps = steady[: len(steady) // round_steps * round_steps]
        if len(steps) < 2 * round_steps:
            return None
    if len(steps) < _LEAST_STEPS or not (seconds := _step_seconds(steps)):
        return None
    mean_s = statistics.fmean(seconds)
    size = max(len(seconds) // round_steps // _PIECES, 1) * round_steps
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
