"""The arithmetic behind a trial's step time and a prediction."""

import pytest

from stoker.advisor.diagnosis.step_model import Costs
from stoker.advisor.tuning.settings import MemoryBudget, TrialSettings
from stoker.advisor.tuning.timing import plan_window, read_timing
from stoker.tools.evidence.trials import RankResult, TimedStep, TrialRequest


def timing_of(steps, setup, pass_batches=None, restart_s=0):
    window = plan_window(setup, 1, 0.5, 0.04, pass_batches)
    answer = RankResult(pid=1, done=True, written_s=0, steps=[TimedStep(*step) for step in steps])
    order = TrialRequest(kind="steps", **window._asdict())
    return read_timing(answer, order, setup.num_workers, restart_s)


def test_prefetched_batches_are_left_out_and_only_whole_rounds_count():
    # Eight batches are ready at the start; then four come at once, every 160 ms.
    steps = [(n, 0.112 if n >= 8 and n % 4 == 0 else 0, 0.012) for n in range(30)]

    assert timing_of(steps, TrialSettings(4)).step_s == pytest.approx(0.04)
    assert timing_of(steps[:14], TrialSettings(4)) is None


def test_short_epochs_are_timed_whole_with_their_starts_and_without_validation():
    epoch = [(n, 0.5 if n == 0 else 0, None if n == 4 else 0.01) for n in range(5)]

    found = timing_of(epoch * 4, TrialSettings(2), pass_batches=5, restart_s=99)

    assert found.step_s == pytest.approx(0.11)


def test_one_checkpoint_does_not_decide_a_trial_but_regular_pauses_count():
    def with_pauses(*at):
        return timing_of(
            [(n, 0, 1 if n in at else 0.01) for n in range(25)], TrialSettings(1)
        ).step_s

    assert with_pauses(12) == pytest.approx(0.01)
    assert with_pauses(12, 22) == pytest.approx(0.109)


def test_room_is_counted_for_all_ranks_together():
    def room(ranks):
        return MemoryBudget(
            ranks, memory_bytes=64e9, shm_bytes=8e9, worker_bytes=1e9, batch_bytes=1e8
        )

    assert room(1).why_not(TrialSettings(8)) is None
    assert "/dev/shm" in room(8).why_not(TrialSettings(8))
    assert "memory" in MemoryBudget(8, 64e9, 8e9, 1e9, 1e3).why_not(TrialSettings(8))


def test_the_step_is_that_of_the_slowest_of_trainer_workers_and_cores():
    costs = {"model_s": 10, "host_s": 0, "communication_s": 0, "making_s": 30}

    assert Costs(**costs).step() == (40, "making batches")
    assert Costs(**costs, workers=2, cores=8).step() == (15, "making batches")
    assert Costs(**costs, workers=8, cores=2).step() == (20, "CPU cores")
    assert Costs(**costs, workers=8, cores=8).step() == (10, "model")
    assert Costs(**costs, blocked_s=90, workers=4, cores=8).step() == (30, "storage")
    assert Costs(**costs, workers=8, cores=2, cpu_s=50).step() == (25, "CPU cores")
    assert Costs(**costs, workers=8, locked_s=12, restart_s=1).step() == (13, "making batches")
