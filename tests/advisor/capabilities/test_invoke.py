"""Every front end runs a capability through `invoke`, or through a `Task`."""

import sys

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import SIZE
from stoker.advisor.capabilities.catalog.files import RUNS, SHOW
from stoker.advisor.capabilities.catalog.jobs import PROBE_EXPORT, RUN
from stoker.advisor.capabilities.invoke import Call, Task, invoke
from stoker.tools.errors import StokerError

ENDLESS_JOB = """
import time, torch

for _ in torch.utils.data.DataLoader(range(10**6)):
    time.sleep(0.01)
"""


def test_only_the_very_call_that_was_approved_runs(tmp_path):
    asked, other = (Call.parse(PROBE_EXPORT, {"folder": str(tmp_path / n)}) for n in "ab")
    context = Context(approved={asked.approval})

    with pytest.raises(StokerError, match="not approved"):
        invoke(other, context)
    invoke(asked, context)

    assert (tmp_path / "a" / "watch").exists()
    assert not (tmp_path / "b").exists()


def test_a_new_run_is_saved_and_a_look_up_is_not():
    figures = {"gpus": 8, "sample_bytes": "100k", "batch": 32, "step_ms": 100}
    sized = invoke(Call.parse(SIZE, figures), Context(approved=()))

    assert invoke(Call.parse(SHOW, {"id": "last"}), Context()) == sized
    assert [run.id for run in invoke(Call.parse(RUNS, {}), Context()).runs] == [sized.id]


async def test_a_task_raises_what_its_call_raised():
    with pytest.raises(StokerError, match="No saved run is named 'nothing'"):
        await Task(Call.parse(SHOW, {"id": "nothing"}), Context()).result()


async def test_a_task_gives_heartbeats_and_reports_once_it_is_cancelled(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS_JOB)
    values = {"command": f"{sys.executable} train.py", "cwd": str(tmp_path), "seconds": 200}
    task = Task(Call.parse(RUN, values), Context())

    async for progress in task.progress():
        if progress.heartbeats and progress.heartbeats[0].steps > 20:
            break
    task.cancel()
    report = await task.result()

    [heartbeat] = progress.heartbeats
    assert f"{heartbeat.steps} steps" in progress.text
    assert report.id
    assert report.steps.count >= heartbeat.steps
