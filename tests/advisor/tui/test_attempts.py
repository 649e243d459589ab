"""A model's attempts on the screen, and the key that applies the best."""

import os
from pathlib import Path

from stoker.advisor.agent.events import ToolFinished, ToolStarted, UserSaid
from stoker.advisor.proving.diffs import make_diff
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Job, PlanItem, Report
from stoker.advisor.report.tuning import Proof


def attempt(name, speedup):
    diff = make_diff("data.py", "size = slow\n", f"size = {name}\n")
    item = PlanItem(action="Apply the edits.", basis="measured", speedup=speedup, diff=diff)
    report = Report(
        command="prove",
        summary=f"Result of {name}.",
        job=Job(command=["python", "train.py"], cwd=os.getcwd(), seconds=1, ended_by="limit"),
        proof=Proof(result="improved" if speedup else "changes_data"),
        plan=[item] if speedup else [],
        tried_diff=diff,
    )
    return [ToolStarted("prove edits"), ToolFinished(saved.save(report), True, True)]


async def test_each_attempt_shows_its_diff_and_one_key_offers_the_best(open_chat):
    Path("data.py").write_text("size = slow\n")
    earlier = [UserSaid("before"), *attempt("stale", 9), UserSaid("make it faster")]
    earlier += [*attempt("best", 3), *attempt("good", 2), *attempt("wrong", None)]
    async with open_chat((80, 100), earlier=earlier) as chat:
        await chat.shows("+size = good", "Result of wrong.", "+size = wrong", "Apply the best")
        colours = {
            segment.text[0]: segment.style.color
            for strip in chat.app.screen._compositor.render_strips()
            for segment in strip
            if segment.text.startswith(("+size", "-size"))
        }
        assert colours["+"] != colours["-"]
        await chat.press("ctrl+g")
        await chat.approval()
        await chat.press("y")
        await chat.idle()
        assert Path("data.py").read_text() == "size = best\n"
        assert chat.app.conversation.transcript.winner() is None
