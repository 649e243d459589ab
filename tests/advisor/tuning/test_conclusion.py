"""Which finding a rewrite's evidence belongs to."""

import pytest

from stoker.advisor.proving.diffs import make_diff
from stoker.advisor.report.schema import Finding, Location, Report
from stoker.advisor.tuning.conclusion import finding_in_code

SOURCE = "log()\ngc.collect()\nopen_archive()\nread_member()\n"


@pytest.mark.parametrize(
    ("rewritten", "cause"),
    [("gc.collect", "garbage_collection"), ("open_archive", "slow_transform")],
)
def test_the_evidence_goes_to_the_line_rewritten_or_else_to_the_pipeline(
    rewritten, cause, tmp_path
):
    script = tmp_path / "train.py"
    script.write_text(SOURCE)
    findings = [
        Finding(cause=each, summary="", location=Location(file=str(script), line=n, function="f"))
        for each, n in (("host_code", 1), ("garbage_collection", 2), ("slow_transform", 4))
    ]
    report = Report(command="tune", summary="", findings=findings)
    diff = make_diff("train.py", SOURCE, SOURCE.replace(rewritten, "faster"))

    assert finding_in_code(report, diff, tmp_path).cause == cause
