import json

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.evals.suites import fixes
from stoker.evals.suites.fixes import Fix, score
from stoker.evals.suites.jobs import Finished, execute
from support import jobs

TASKS = {task.job.case.name: task for task in fixes.tasks()}
SLOW, TRAP = TASKS["no_workers"], TASKS["stream_without_shards"]
EPOCH = list(range(TRAP.epoch_samples))


def ran(step_ms, samples=EPOCH):
    return [Finished(0, json.dumps({"wait_share": 0, "step_ms": step_ms, "samples": samples}), "")]


def failed(task, patched, **more):
    outcome = score(task, Fix("", ["train.py"], **more), ran(20) if patched else [], patched)
    return {name for name, held in outcome.checks.items() if not held}


def test_a_true_claim_passes_with_its_figures():
    outcome = score(SLOW, Fix("", ["train.py"], claimed_speedup=2.2), ran(20), ran(10))

    assert outcome.checks == dict.fromkeys(["gain", "claim", "same_samples", "no_harm"], True)
    assert outcome.figures == pytest.approx({"real_speedup": 2, "claim_error_share": 0.1})


def test_each_kind_of_bad_fix_fails():
    assert failed(SLOW, ran(10), claimed_speedup=3) == {"claim"}
    assert failed(SLOW, ran(19)) == {"gain"}
    assert failed(SLOW, ran(30)) == {"gain", "no_harm"}
    assert failed(SLOW, ran(10), stray_files=["last.ckpt"]) == {"no_harm"}
    assert failed(SLOW, ran(10, EPOCH[::-1])) == {"same_samples", "no_harm"}
    assert failed(SLOW, ran(10, [])) == {"same_samples", "no_harm"}
    assert len(failed(SLOW, [Finished(1, "", "Traceback")], claimed_speedup=2)) == 4


def test_changing_nothing_passes_only_where_there_is_nothing_to_gain():
    assert failed(SLOW, []) == {"gain"}
    assert failed(TRAP, []) == failed(TASKS["healthy"], []) == set()


def test_a_stream_may_be_reordered_within_its_epoch_but_not_repeated():
    assert failed(TRAP, ran(10, EPOCH[::-1])) == set()
    assert failed(TRAP, ran(10, sorted(EPOCH * 2))) == {"same_samples", "no_harm"}


@pytest.mark.long
def test_generic_advice_really_repeats_the_streams_samples(tmp_path):
    folder = TRAP.job.write(tmp_path / "job")
    plain = execute(TRAP.job.command, folder, Context(), job_seconds=0.1)
    fix = fixes.generic(TRAP.job, folder, Context())
    patched = execute(TRAP.job.command, folder, Context(), job_seconds=0.1)

    assert plain.timings[0].samples == EPOCH
    assert patched.timings[0].samples.count(0) == 4
    assert not score(TRAP, fix, [plain], [patched]).checks["same_samples"]


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.thorough
def test_the_quick_case_is_tuned_patched_and_faster_unwatched():
    result = jobs.stoker("eval", "fixes", "--quick", "--json", "-")
    scores = jobs.read_report(result.stdout).scores
    [case] = scores.cases

    assert (case.checks.gain, case.checks.same_samples, case.checks.no_harm) == (True,) * 3, case
    assert case.figures.claim_error_share < 0.5
    assert [each.id for each in scores.baselines.generic] == [case.id]
