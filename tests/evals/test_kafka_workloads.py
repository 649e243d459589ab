import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import STREAM
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.evals.cases import FOLDER, GROUP, KAFKA_CASES, TOPIC
from support import jobs

pytestmark = [pytest.mark.alone, pytest.mark.long]


@pytest.mark.parametrize("case", KAFKA_CASES, ids=lambda case: case.job.name)
def test_the_limit_the_cause_and_the_line(case, tmp_path):
    with case.brokers() as servers:
        env = {"KAFKA_SERVERS": servers}
        result = jobs.run(tmp_path, *case.job.command, options=["--full"], cwd=FOLDER, env=env)
        values = {"url": f"kafka://{servers}/{TOPIC}", "group": GROUP, "seconds": 1.5}
        report = invoke(Call(STREAM, STREAM.parse(values | {"job": "last"})), Context())
    run = result.report

    assert run.verdict == case.job.verdict, result.stderr
    assert not any(item.settings for item in run.plan)
    assert not {"worker_overhead", "slow_batch_code"} & set(jobs.causes(run))
    assert not any("local disk" in each.change for each in run.predictions.changes)
    assert "storage" not in {each.next_limit for each in run.predictions.changes}
    if case.job.cause:
        assert jobs.finding(run, case.job.cause).location.line in case.job.culprit_lines
        assert any("stoker stream" in item.action for item in run.plan)
        assert "stoker storage" not in result.stderr

    against = report.stream.kafka.job
    assert against.limit == case.limit, (report.summary, report.findings, result.stderr)
    assert against.rebalance_risk is (case.cause == "rebalance_risk")
    if case.cause is None:
        assert set(jobs.causes(run)) <= {"cpu_limit"}
        assert set(jobs.causes(report)) <= {"consumer_lag"}
    else:
        location = jobs.finding(report, case.cause).location
        assert location.file.endswith(f"{case.job.workload}.py")
        assert location.line in case.job.culprit_lines
