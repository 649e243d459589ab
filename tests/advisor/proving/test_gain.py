"""The arithmetic behind a launch's step time and a gain's interval."""

import random
from itertools import accumulate

import pytest

from stoker.advisor.proving.conclusion import was_disturbed
from stoker.advisor.proving.gain import gain_of, gains_in_turns, pace_of, restart_share_s
from stoker.advisor.report.tuning import Trial
from stoker.tools.evidence.step_logs import Pass, Step
from stoker.tools.trials.logged_launch import RankLog


def log_of(*epochs_s, workers=0):
    log, times_s = RankLog(), accumulate(each for epoch in epochs_s for each in epoch)
    for epoch in epochs_s:
        log.add(Pass(batches=40, samples=40, workers=workers, batches_in_flight=2 * workers))
        for _ in epoch:
            log.add(Step(at_s=next(times_s), batches=0, world_size=1))
    return log


def test_prefetched_batches_are_left_out_and_only_whole_rounds_count():
    # Eight batches are ready at the start; then four come at once, every 160 ms.
    steps_s = [0.124 if n >= 8 and n % 4 == 0 else 0.012 for n in range(39)]

    assert pace_of(log_of(steps_s, workers=4)).step_s == pytest.approx(0.04)


def test_a_whole_epoch_counts_its_restart_once():
    epoch_s = [0.41, *[0.01] * 39]
    log = log_of(epoch_s, epoch_s)

    assert pace_of(log) == pytest.approx((0.02, 0.8, True))
    assert restart_share_s(log) == pytest.approx(0.01)


def test_later_epochs_are_timed_apart_from_the_first():
    log = log_of([0.05] * 40, [0.01] * 40)

    assert pace_of(log, slice(1)).step_s == pytest.approx(0.05)
    assert pace_of(log, slice(1, None)).step_s == pytest.approx(0.01)


def test_a_gain_within_noise_is_none():
    clear = gain_of([40, 42, 41], [20, 21, 20.5])

    assert clear.is_real
    assert (clear.low, clear.speedup, clear.high) == pytest.approx((1.856, 2, 2.155), abs=0.001)
    assert not gain_of([40, 48, 44], [37, 45, 40]).is_real
    assert not gain_of([40, 40], [39.5, 39.5]).is_real


def share_confirmed(speedup, noise_share, proofs=4000):
    draw = random.Random(0)

    def noisy(step_s):
        return lambda: step_s * draw.lognormvariate(0, noise_share)

    def is_witnessed():
        return noisy(speedup)() / noisy(1)() > 1.2

    gains = [list(gains_in_turns(noisy(speedup), noisy(1), is_witnessed)) for _ in range(proofs)]
    return sum(each[-1].is_real for each in gains) / proofs


@pytest.mark.parametrize("noise_share", [0.05, 0.1, 0.15])
def test_noise_is_confirmed_no_more_often_than_the_interval_allows(noise_share):
    # 2.5%, with room for the error of 4,000 draws.
    assert share_confirmed(1, noise_share) < 0.033


def test_a_clear_gain_is_confirmed_through_noise():
    assert share_confirmed(1.3, 0.05) > 0.99
    assert share_confirmed(2, 0.2) > 0.97


@pytest.mark.parametrize(
    ("speedup", "may_hurry", "pairs"), [(3, True, 1), (3, False, 2), (1.2, True, 2)]
)
def test_only_a_large_gain_may_rest_on_one_pair(speedup, may_hurry, pairs):
    launches = []

    list(gains_in_turns(lambda: launches.append(1) or speedup, lambda: 1, lambda: may_hurry))

    assert len(launches) == pairs


@pytest.mark.parametrize(
    ("search_cores", "confirm_cores", "expected"),
    [
        ([0], [1.0, 0.9, 1.1, None], True),
        ([1.5, 1.5], [0, 0, 1.0, 0.1], False),
        ([1.5], [None, None], False),
    ],
)
def test_only_lasting_load_on_the_timed_launches_casts_doubt_on_a_gain(
    search_cores, confirm_cores, expected
):
    trials = [
        Trial(stage=stage, label="", settings={}, status="done", other_programs_cores=cores)
        for stage, loads in (("search", search_cores), ("confirm", confirm_cores))
        for cores in loads
    ]

    assert was_disturbed(trials, cores=2) is expected
