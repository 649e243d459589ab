"""Each planted fault of a tf.data pipeline is found at its line, and healthy jobs raise nothing."""

import pytest

from stoker.evals.cases import FOLDER, TF_CASES
from support.jobs import causes, finding, run
from support.marks import first_of_each


@pytest.mark.alone
@pytest.mark.parametrize("case", first_of_each(TF_CASES, every=3))
def test_diagnosis(case, tmp_path):
    result = run(tmp_path, *case.command, cwd=FOLDER)
    report = result.report
    assert result.returncode == 0, result.stderr
    assert case.verdict in (None, report.verdict), result.stderr
    if case.cause is None:
        assert causes(report) == []
        return
    location = finding(report, case.cause).location
    assert location.file.endswith(f"{case.workload}.py")
    assert [location.line] == case.culprit_lines
    assert "num_workers" not in str(report.plan)
