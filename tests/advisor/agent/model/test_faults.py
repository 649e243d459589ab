"""What a model's server can refuse, what it can get wrong, and a Stoker that is killed."""

import subprocess
import sys
import threading

import pytest

from stoker.advisor.agent.briefing import _shrink, brief_report
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.events import (
    Notice,
    TokensUsed,
    TurnFailed,
    UnknownGuides,
    UnsupportedFigures,
)
from stoker.advisor.agent.model.advisor import CUT_SHORT
from stoker.advisor.agent.model.guardrails import OVERFLOWED
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.config import load_model_settings
from stoker.advisor.report.schema import Report, StepTime
from support import jobs
from support.endpoint import Reply, call


@pytest.mark.parametrize(
    "refusal", ["context_length_exceeded", "This model's maximum context length is 4096 tokens"]
)
async def test_an_overflow_is_retried_with_this_turn_and_the_constraints(user, endpoint, refusal):
    endpoint.script = ["Noted.", Reply(refusal, status=400), "Short."]
    await user.say("we can't change the format")
    assert await user.say("second") == "Short."
    assert Notice(OVERFLOWED) in user.events
    assert endpoint.sent("user") == ["second"]
    assert "- we can't change the format" in endpoint.sent("system")[0]


async def test_a_server_that_cannot_count_tokens_still_answers(user, endpoint):
    endpoint.script = [Reply("Unknown field: stream_options", status=400), "Hello."]
    assert await user.say("hi") == "Hello."
    assert "stream_options" not in endpoint.requests[-1]
    assert user.saw(TokensUsed) == [TokensUsed(None, None)]
    assert user.conversation.transcript.tokens() is None


async def test_a_timeout_is_explained(user, endpoint, monkeypatch):
    endpoint.script = [Reply("Well", stalls=True)] * 3
    monkeypatch.setattr("stoker.advisor.agent.model.client.REQUEST_TIMEOUT_S", 0.5)
    await user.say("first")
    assert "did not answer in time" in user.saw(TurnFailed)[0].reason


async def test_half_a_reply_is_checked_too(user, endpoint):
    endpoint.script = [Reply("It waits 83% (guide `prefetch`; guide `magic-fix`)", drops=True)]
    await user.say("why?")
    assert user.saw(UnsupportedFigures) == [UnsupportedFigures(["83%"])]
    assert user.saw(UnknownGuides) == [UnknownGuides(["magic-fix"])]


def test_the_model_is_not_sent_the_timeline():
    report = Report(command="run", timeline=[StepTime(ms=77, wait_ms=1)])
    assert "77" not in brief_report(report)


def test_the_model_is_told_a_data_formats_name_but_not_a_reports_version():
    entrants = [{"format": "lmdb"}]

    assert _shrink({"format": 1, "entrants": entrants}) == {"entrants": entrants}


async def test_the_conversation_survives_kill_9(user, endpoint):
    endpoint.script = [call("list_runs"), Reply("Well", stalls=True), "Still here."]
    command = [sys.executable, "-m", "stoker.advisor.cli.main", "ask", "first"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as stoker:
        assert stoker.stdout.read(4) == b"Well"
        stoker.kill()

    user.conversation = Conversation(load_model_settings(), Transcript.last())
    assert await user.say("second") == "Still here."
    assert endpoint.sent("user")[0] == "first"
    assert len(endpoint.sent("tool")) == 1


async def test_a_reply_that_the_server_cut_short_is_said_to_be(user, endpoint):
    endpoint.script = [Reply("Raise the", finish_reason="length"), "Whole."]

    await user.say("why is it slow?")
    assert Notice(CUT_SHORT) in user.events
    await user.say("and?")
    assert Notice(CUT_SHORT) not in user.events


async def test_no_connection_outlives_its_turn(user, endpoint):
    endpoint.keeps_alive, endpoint.script = True, ["Raise the workers."]

    assert await user.say("why is it slow?") == "Raise the workers."
    jobs.wait_until(lambda: not endpoint.open_connections, seconds=20)


async def test_no_thread_of_a_turn_can_keep_an_interrupted_stoker_alive(user, endpoint):
    def name_lasting_threads(_):
        lasting = [each.name for each in threading.enumerate() if not each.daemon]
        return f"Threads: {lasting}"

    endpoint.script = [name_lasting_threads]

    reply = await user.say("why is my job slow?")

    assert "MainThread" in reply
    assert "connection" not in reply
