"""A constraint holds wherever a plan is shown, and in what `tune` tries."""

import sys

import pytest

from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.events import ToolFinished, UserSaid
from stoker.advisor.judging.fixes import within
from stoker.advisor.report.schema import PlanItem, Report
from support import jobs

SCRIPT = """
import torch
loader = torch.utils.data.DataLoader(Photos(), batch_size=8, shuffle=True)
for batch in loader:
    model(batch).backward()
"""


def shown_plan(user):
    [finished] = user.saw(ToolFinished)
    return " ".join(item.action for item in finished.report.plan)


async def test_a_report_on_screen_keeps_to_a_constraint_until_it_is_lifted(user, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    await user.say("/analyze train.py")
    assert "num_workers=4" in shown_plan(user)

    await user.say("We can't add more workers")
    await user.say("/analyze train.py")
    assert "num_workers" not in shown_plan(user)
    assert "as you said" in await user.say("what should I do?")

    assert "num_workers=4" in await user.say("ok, we can add more workers")


@pytest.mark.parametrize(
    ("words", "fixed"),
    [
        ("We can't add more workers", {"workers"}),
        ("não podemos aumentar os workers", {"workers"}),
        ("We can't change num_workers", {"workers", "fewer_workers"}),
    ],
)
def test_fewer_workers_are_ruled_out_only_if_the_count_is_fixed(words, fixed):
    assert [each.subjects for each in constraints_of([UserSaid(words)])] == [fixed]


def test_an_item_is_judged_by_its_needs_and_not_by_its_words():
    lock = PlanItem(action="Remove the lock. More workers would only queue for it.")
    more = PlanItem(action="Go wider.", needs=["workers"])

    report = within(Report(command="run", plan=[more, lock]), {"workers"})

    assert (report.plan, report.ruled_out) == ([lock], [more])


@pytest.mark.long
@pytest.mark.thorough
async def test_tune_tries_no_workers_that_were_ruled_out(user, tmp_path):
    body = """
    for batch in DataLoader(Slow(9000, 0.01), batch_size=4):
        step(batch)
    """
    await user.say("We can't add more workers")

    await user.say(f"/tune {sys.executable} {jobs.write_job(tmp_path, body)}")

    [finished] = user.saw(ToolFinished)
    assert finished.report.tuning.trials
    assert not any("workers" in trial.label for trial in finished.report.tuning.trials)
    assert not any(item.settings.get("num_workers") for item in finished.report.plan)
