"""`stoker trace`, which is also the agent's tool."""

import pytest

from stoker.advisor.agent.briefing import MAX_REPORT_CHARS, brief_report
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import TRACE
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.tools.errors import StokerError
from support.jobs import stoker
from support.traces import NO_WORKERS, kernel, training, write_trace


@pytest.fixture
def path(tmp_path):
    return write_trace(tmp_path / "trace.json", training())


def look(path, context=None, **values):
    return invoke(Call(TRACE, TRACE.parse({"path": str(path), **values})), context or Context())


def test_one_step(path):
    trace = look(path, step=3).trace
    assert [step.number for step in trace.steps] == [3]
    assert [(total.name, total.count, total.ms) for total in trace.kernels] == [("gemm", 1, 60)]
    own_ms = {total.name: total.ms for total in trace.operators}
    assert (own_ms[NO_WORKERS], own_ms["aten::linear"]) == pytest.approx((40, 19.9))


def test_a_stretch_cuts_the_spans_at_its_ends(path):
    trace = look(path, start_ms=130, end_ms=150).trace
    assert (trace.ranks[0].window_ms, trace.kernels[0].ms) == (20, 10)
    assert [(gap.start_ms, gap.ms, gap.step) for gap in trace.idle_gaps] == [(130, 10, 2)]


def test_the_model_gets_a_bounded_answer(tmp_path):
    kernels = [kernel(100 + n, 0.5, f"{n}{'x' * 5000}") for n in range(300)]
    report = look(write_trace(tmp_path / "trace.json", training(steps=400) + kernels), top=50)
    assert len(report.trace.kernels) == 50
    assert len(brief_report(report)) < MAX_REPORT_CHARS


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"step": 9}, "from 1 to 5"),
        ({"start_ms": 900}, "0 to 500"),
        ({"end_ms": 0}, "empty"),
        ({"step": 1, "end_ms": 5}, "not both"),
        ({"rank": 2}, "no rank 2"),
        ({"top": 51}, "up to 50"),
    ],
)
def test_misuse(path, values, message):
    with pytest.raises(StokerError, match=message):
        look(path, **values)


def test_other_paths_and_cancelling(path):
    for other, message in ((path.parent, "not a file"), (path.with_name("no"), "Cannot read")):
        with pytest.raises(StokerError, match=message):
            look(other)
    context = Context()
    context.cancelled.set()
    with pytest.raises(StokerError, match="Interrupted"):
        look(path, context)


def test_names_stay_text_in_the_terminal(path):
    write_trace(path, [*training(), kernel(100, 5, "\x1b[2J[bold]k")])
    result = stoker("trace", path, "--step", 1, "--full")
    assert "\\x1b[2J[bold]k" in result.stdout, result.stderr
