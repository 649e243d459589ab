"""The step time that a launch shows, and the gain that pairs of launches show."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from stoker.tools.trials.logged_launch import RankLog

# Smaller differences are not worth a change, however sure.
LEAST_GAIN_SHARE = 0.03
# Student's t at 98%, by the number of pairs. Each look is another chance for noise to pass, and
# four looks at 98% let through as much as one at 95%.
_T = {2: 6.965, 3: 3.747, 4: 3.143, 5: 2.896}
# Two launches can agree by luck, and one shows no spread at all.
_LEAST_SPREAD_SHARE = 0.01
_ONE_PAIR_MARGIN = 1.25
_TIGHT_RATIO = 1.3
_LARGE_GAIN = 1.5
_WARM_UP_STEPS = 3
# A job's own prefetching has a depth that nobody states.
_WARM_UP_S = 0.3
_LEAST_STEPS = 8
# More batches before a step are a pass of another kind, such as one for statistics.
_LONGEST_BURST = 64


class Pace(NamedTuple):
    step_s: float
    # How long the steps behind it took.
    timed_s: float
    has_whole_epochs: bool = False


class Gain(NamedTuple):
    baseline_s: float
    patched_s: float
    low: float
    high: float

    @property
    def speedup(self) -> float:
        return self.baseline_s / self.patched_s

    @property
    def is_real(self) -> bool:
        return self.low > 1 and self.speedup > 1 + LEAST_GAIN_SHARE


def burst_of(log: RankLog) -> int:
    """Returns how many batches the job draws at once, as some do to accumulate gradients."""
    totals = [0, *(step.batches for step in log.steps)]
    drawn = [after - before for before, after in pairwise(totals)]
    return max((count for count in drawn if 0 < count <= _LONGEST_BURST), default=1)


def steady_steps_s(log: RankLog) -> list[list[float]]:
    """Returns each epoch's step times, without the prefetched batches and in whole rounds."""
    times_s = [step.at_s for step in log.steps]
    epochs = {0: None, **log.epochs}
    found = []
    for start, end in pairwise([*epochs, len(times_s)]):
        epoch = epochs[start]
        first = start + _WARM_UP_STEPS + (epoch.batches_in_flight if epoch else 0)
        while not start and first < end // 3 and times_s[first] < times_s[0] + _WARM_UP_S:
            first += 1
        steps_s = [after - before for before, after in pairwise(times_s[first:end])]
        workers = (epoch and epoch.workers) or 1
        round_steps = math.lcm(workers, burst_of(log))
        rounds = len(steps_s) // round_steps
        found.append(steps_s[: rounds * round_steps] if rounds >= 2 else [])
    return found


def pace_of(log: RankLog, epochs: slice = slice(None)) -> Pace | None:
    """Returns the mean step time in these epochs: with their restarts, if whole ones were seen."""
    starts, times_s = list(log.epochs), [step.at_s for step in log.steps]
    steps_s = [each for epoch in steady_steps_s(log)[epochs] for each in epoch]
    if len(starts) > 1 and epochs.stop is None and not (log.cut_after and steps_s):
        length = starts[1] - starts[0]
        # From one place in an epoch to the same in another, the prefetched batches cancel out.
        first = starts[1] - 1 - (0 if epochs.start else len(steady_steps_s(log)[0]))
        count = (len(times_s) - 1 - first) // length * length
        if count >= _LEAST_STEPS:
            timed_s = times_s[first + count] - times_s[first]
            return Pace(timed_s / count, timed_s, has_whole_epochs=True)
    if len(steps_s) < _LEAST_STEPS:
        return None
    *others_s, longest_s = sorted(steps_s)
    # One long pause, such as a checkpoint, falls in some launches' steps and not in others'.
    if longest_s > max(5 * others_s[-1], sum(steps_s) / 4) and burst_of(log) <= 2:
        steps_s = others_s
    return Pace(statistics.fmean(steps_s), sum(steps_s))


def restart_share_s(log: RankLog) -> float:
    """Returns each step's part of what comes between two epochs, or 0 if none was seen to end."""
    starts, steady_s = list(log.epochs), steady_steps_s(log)
    if log.cut_after or len(starts) < 2 or not steady_s[1]:
        return 0
    count = _WARM_UP_STEPS + log.epochs[starts[1]].batches_in_flight
    spent_s = log.steps[starts[1] + count].at_s - log.steps[starts[1] - 1].at_s
    return max(spent_s - (count + 1) * statistics.fmean(steady_s[1]), 0) / (starts[1] - starts[0])


def gains_in_turns(
    time_baseline: Callable[[], float],
    time_patched: Callable[[], float],
    may_hurry: Callable[[], bool],
) -> Iterator[Gain]:
    """Yields the gain after each pair of launches that can be judged, until it is settled.

    `may_hurry` says whether a large gain may rest on one pair.
    """
    sides: dict[Callable[[], float], list[float]] = {time_baseline: [], time_patched: []}
    for pair in range(1, max(_T) + 1):
        # Reversing every other pair cancels a steady drift.
        for launch in list(sides) if pair % 2 else reversed(sides):
            sides[launch].append(launch())
        gain = gain_of(*sides.values())
        is_large = not 1 / _LARGE_GAIN < gain.speedup < _LARGE_GAIN
        if pair > 1 or (is_large and may_hurry()):
            yield gain
            is_hopeless = gain.speedup < 1 + LEAST_GAIN_SHARE
            is_settled = pair != 2 or gain.high / gain.low < _TIGHT_RATIO or is_large
            if is_hopeless or (gain.is_real and is_settled):
                return


def gain_of(baseline_s: Sequence[float], patched_s: Sequence[float]) -> Gain:
    """Returns the gain, with a two-sample t interval on the logarithms of the step times."""
    logs = [list(map(math.log, side)) for side in (baseline_s, patched_s)]
    margin = _ONE_PAIR_MARGIN
    if (pairs := len(baseline_s)) > 1:
        spread = math.sqrt(statistics.fmean(map(statistics.variance, logs)))
        margin = math.exp(_T[pairs] * max(spread, _LEAST_SPREAD_SHARE) * math.sqrt(2 / pairs))
    before_s, after_s = (math.exp(statistics.fmean(side)) for side in logs)
    return Gain(before_s, after_s, before_s / after_s / margin, before_s / after_s * margin)
