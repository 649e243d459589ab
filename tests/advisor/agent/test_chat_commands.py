"""The slash commands that are about the conversation."""

import json
from pathlib import Path

import pytest

from stoker.advisor.agent.events import (
    Notice,
    ReplyText,
    Switched,
    ToolFinished,
    TurnFailed,
    UnsupportedFigures,
)
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.report.schema import PlanItem, Report
from support.endpoint import Reply

PLAN = [
    PlanItem(action="Pack the files into shards", needs=["format"]),
    PlanItem(action="Use num_workers=4", speedup=2.0, basis="measured", diff="-a\n+b\n"),
]


async def test_export_leads_with_the_plan_and_asks_before_overwriting(user):
    await user.say("we can't change the format. HF_TOKEN=opensesame")
    transcript = user.conversation.transcript
    transcript.add(ToolFinished(Report(command="run", verdict="input", plan=PLAN), True, True))
    transcript.add(ReplyText("<script>x</script> ![a](http://127.0.0.1/a.png)\n```"))

    await user.say("/export my plan.md")
    text = Path("my plan.md").read_text()
    plan = text.partition("## Conversation")[0]
    assert "**1.** Use num_workers=4 (2.0x as fast, measured)" in plan
    assert "```diff\n-a\n+b\n```" in plan
    assert "Ruled out by a constraint: Pack" in plan
    assert "opensesame" not in text
    assert not user.asked

    Path("plan.html").write_text("mine")
    await user.say("/export plan.html")
    assert Path("plan.html").read_text() == "mine"
    user.answers = [True]
    await user.say("/export plan.html")
    page = Path("plan.html").read_text()
    assert "<h2>Plan</h2>" in page
    assert not any(tag in page for tag in ("<script", "<img", "<a "))


async def test_without_a_measurement_the_plan_comes_from_the_guides(user):
    await user.say("the GPU idles at the start of every epoch")
    await user.say("/export")
    (path,) = Path().glob("stoker-*.md")
    assert "**1.** Set `persistent_workers=True`" in path.read_text()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("/export missing/plan.md", "Cannot write"),
        ("/export .", "not a file"),
        ("/clear all", "Usage: /clear"),
        ("/resume ../x", "no conversation"),
        ("/model qwen", "OPENAI_BASE_URL"),
    ],
)
async def test_misuse_is_explained(user, text, advice):
    await user.say("hi")
    await user.say(text)
    assert advice in user.saw(TurnFailed)[0].reason


async def test_clear_forgets_and_resume_remembers(user, endpoint):
    endpoint.script = ["One.", "Two.", "Three."]
    await user.say("first")
    first = user.conversation.transcript.id
    await user.say("/clear")
    assert user.events == [Switched()]
    await user.say("/tools")
    assert "profile_job (/run), needs approval" in user.saw(Notice)[0].text
    assert Transcript.last().id == first
    await user.say("second")
    assert endpoint.sent("user") == ["second"]

    await user.say("/resume")
    assert f"{first}  first" in user.saw(Notice)[0].text
    await user.say(f"/resume {first[-6:]}")
    await user.say("third")
    assert endpoint.sent("user") == ["first", "third"]


async def test_compact_keeps_a_digest_and_context_counts_tokens(user, endpoint):
    endpoint.script = [
        Reply("x " * 5000, tokens=(1000, 50)),
        Reply("It waits 83%.", tokens=(2000, 5)),
        "It waits 83%.",
    ]
    await user.say("We can't change the format. Why is it slow?")
    await user.say("and so?")
    await user.say("/context")
    assert "3,000 in, 55 out" in user.saw(Notice)[0].text
    assert "Constraint: We can't change the format" in user.saw(Notice)[0].text

    await user.say("/compact")
    assert await user.say("again?") == "It waits 83%."
    assert user.saw(UnsupportedFigures)
    assert "x x x" not in json.dumps(endpoint.requests[-1])
    assert "Why is it slow?" in endpoint.sent("user")[0]
    assert endpoint.sent("assistant") == ["It waits 83%."]


async def test_the_model_can_be_changed_or_done_without(user, endpoint):
    endpoint.script = ["One.", "Two."]
    await user.say("first")
    await user.say("/model builtin")
    assert "I don't know" in await user.say("a recipe for lasagna?")
    await user.say("/model qwen3:14b")
    assert await user.say("third") == "Two."
    assert endpoint.requests[-1]["model"] == "qwen3:14b"
    assert "lasagna" in endpoint.sent("user")[0]
