import pytest

from stoker.advisor.capabilities.base import Context
from stoker.evals.cases import CASES
from stoker.evals.suites.diagnosis import score, watch
from stoker.evals.suites.jobs import disguise
from stoker.knowledge.library import load_guides
from support import jobs
from support.marks import first_of_each

pytestmark = [pytest.mark.alone, pytest.mark.long]

PROBE_MS_A_STEP = 0.3
GUIDES = {guide.id for guide in load_guides()}


@pytest.mark.parametrize("case", first_of_each(CASES))
def test_the_verdict_the_cause_the_line_and_the_rank(case, tmp_path):
    job = disguise(case)
    report, finished = watch(job, tmp_path, Context())
    outcome = score(job, report, finished.stderr)

    # Any other load adds a finding, so a faulty job's false alarms are left to the suite.
    excused = {"no_false_alarm"} if case.cause else set()
    assert all(outcome.checks[name] for name in outcome.checks.keys() - excused), outcome.transcript
    assert all(item.guides and set(item.guides) <= GUIDES for item in report.plan)
    if case.cause is None:
        assert "data pipeline is fine" in report.summary
        assert not any(item.settings for item in report.plan)
    if case.verdict == "hang":
        assert "seems to hang" in finished.stderr
        assert report.job.ended_by == "interrupt"
    if report.breakdown:
        assert sum(part.share for part in report.breakdown) == pytest.approx(1, abs=0.01)
    # The job's own timer does not leave validation out.
    if finished.timings and not case.distributed and "validation" not in case.name:
        [own] = finished.timings
        # It also counts the probe's own work around each batch as waiting, which Stoker does not.
        error = max(0.05, PROBE_MS_A_STEP / own.step_ms)
        if case.workload == "slow_batch_code":
            error = 0.1  # with no loader to time, the share rests on a few hundred stack samples
        assert report.steps.input_wait_share == pytest.approx(own.wait_share, abs=error)
    if case.workload == "slow_transform":
        splits_python_from_native(report, job.names)
    EXTRA_CHECKS.get(case.workload, lambda _: None)(report)


def splits_python_from_native(report, names):
    shares = {stage.name: stage.share for stage in report.pipeline}
    native, python = shares[names["first"]], shares[names["second"]]
    assert python / (native + python) == pytest.approx(0.75, abs=0.1)


def advises_more_workers_than_cores(report):
    assert report.plan[0].settings["num_workers"] > 2
    assert report.plan[0].basis == "predicted"
    assert "stoker storage PATH" in report.plan[-1].action
    local, faster = report.predictions.changes[0], report.predictions.changes[-1]
    assert ("local disk" in local.change, local.speedup > 2) == (True, True)
    assert (faster.speedup, faster.next_limit) == (1, "storage")


def advises_persistence_and_no_more_workers(report):
    assert report.plan[0].settings == {"persistent_workers": True}
    assert "too_few_workers" not in jobs.causes(report)


def advises_no_workers(report):
    assert report.plan[0].settings == {"num_workers": 0}


def advises_no_setting(report):
    assert not any(item.settings for item in report.plan)


def blames_the_loader_and_not_the_network(report):
    assert "collective" not in jobs.causes(report)
    assert report.ranks[0].communication_wait_share > 0.3
    assert report.steps.exposed_communication_share < 0.15


def keeps_validation_apart(report):
    assert [loader.role for loader in report.loaders] == ["training", "other"]
    assert report.steps.count == 68


def says(text):
    def check(report):
        assert any(text in " ".join([each.summary, *each.evidence]) for each in report.findings)

    return check


def shows_every_stack(report):
    assert sorted(stack.role for stack in report.stacks) == ["trainer", "worker 0", "worker 1"]
    says("forked")(report)


EXTRA_CHECKS = {
    "healthy_with_slow_validation": keeps_validation_apart,
    "remote_storage": advises_more_workers_than_cores,
    "restarting_workers": advises_persistence_and_no_more_workers,
    "tiny_samples": advises_no_workers,
    "slow_rank": blames_the_loader_and_not_the_network,
    "unsharded_stream": advises_no_setting,
    "inherited_lock": shows_every_stack,
    "uneven_ranks": says("ran out of data"),
    "leaking_workers": says("runs out in"),
    "python_index": says("has copied"),
}
