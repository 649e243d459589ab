"""What a reader of Portuguese is told of a report."""

import re
from typing import get_args

import pytest

from stoker.advisor.agent.builtin import answers
from stoker.advisor.agent.builtin.answers import ReplyOptions, after_measurement, what_to_do
from stoker.advisor.report.schema import Finding, Location, PlanItem, Report, Steps, Verdict
from stoker.advisor.report.tuning import Result

REPORT = Report(
    command="run",
    verdict="input",
    summary="ENGLISH",
    steps=Steps(count=50, mean_ms=10, input_wait_share=0.62),
    findings=[
        Finding(
            cause="too_few_workers",
            summary="ENGLISH",
            location=Location(file="/project/train.py", line=15, function="main"),
        ),
        Finding(cause="from_the_future", summary="ENGLISH", rank=0),
    ],
    plan=[
        PlanItem(
            action="ENGLISH",
            settings={"num_workers": 4},
            speedup=2.5,
            basis="predicted",
            risk="ENGLISH",
            guides=["num-workers"],
        )
    ],
    failures=["ENGLISH"],
)


@pytest.mark.parametrize("reply", [after_measurement, what_to_do])
def test_the_answer_is_built_from_typed_fields(reply):
    answer = reply(REPORT, ReplyOptions("pt"))
    assert "ENGLISH" not in answer
    for part in ("62%", "Poucos workers", "linha 15 de `train.py`", "`from_the_future` no rank 0"):
        assert part in answer
    assert "`num_workers=4`" in answer
    assert "ganho previsto é de 2,5x" in answer
    assert set(re.findall(r"\d+(?:,\d+)?", answer)) == {"62", "15", "0", "1", "4", "2,5"}


def test_what_was_not_measured_has_no_figure():
    steps = Steps(count=None, mean_ms=None, input_wait_share=None)
    report = Report(command="analyze", verdict="unknown", steps=steps, gaps=["ENGLISH"])
    assert not re.search(r"\d|ENGLISH", after_measurement(report, ReplyOptions("pt")))


def test_every_verdict_and_tuning_result_has_a_wording():
    assert set(answers.VERDICTS) == set(get_args(Verdict))
    assert set(answers.TUNING_RESULTS) == set(get_args(Result))


@pytest.mark.parametrize("suspected", [True, False])
def test_what_was_only_read_from_a_script_is_called_a_suspicion(suspected):
    finding = Finding(cause="sync_point", summary="ENGLISH", suspected=suspected)

    paragraphs = answers.overview_pt(Report(command="analyze", findings=[finding]))

    assert ("É uma suspeita" in paragraphs[0]) == suspected
