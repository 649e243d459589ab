"""Each server is a loopback stand-in that enforces one rule from its provider's documentation."""

import asyncio
import json

import pytest

from stoker.advisor.agent.events import Notice, ReplyText, TurnFailed
from stoker.advisor.agent.model.advisor import CUT_SHORT
from stoker.advisor.agent.model.guardrails import CONTEXT_CUT, MAX_CALLS_A_ROUND
from stoker.advisor.config import ModelSettings, config_path
from support.endpoint import Reply, call

RUNS = ("list_runs", "{}")


def calling(request):
    return [message for message in request["messages"] if message.get("tool_calls")]


async def test_deepseek_gets_its_reasoning_back_in_this_turn_and_the_next(user, endpoint):
    def strict(request):
        if calling(request)[0].get("reasoning_content") != "I need the runs.":
            return Reply("The reasoning_content must be passed back to the API.", status=400)
        return "None."

    endpoint.script = [Reply(calls=[RUNS], reasoning="I need the runs."), strict, strict, "Hi."]
    assert await user.say("any runs?") == "None."
    assert await user.say("sure?") == "None."
    await user.say("/model another")
    await user.say("hello")
    assert "reasoning_content" not in json.dumps(endpoint.requests[-1])


async def test_gemini_gets_each_steps_signature_back_on_its_first_call(user, endpoint):
    def strict(request):
        steps = [[each.get("extra_content") for each in m["tool_calls"]] for m in calling(request)]
        first, second = ({"google": {"thought_signature": text}} for text in ("AAA=", "BBB="))
        if steps != [[first, None], [second]]:
            return Reply("Function call is missing a thought_signature.", status=400)
        return "None."

    endpoint.script = [
        Reply(calls=[RUNS, ("read_guide", '{"id": "prefetch"}')], signature="AAA="),
        Reply(calls=[RUNS], signature="BBB="),
        strict,
    ]
    assert await user.say("any runs?") == "None."
    assert "guide prefetch" in endpoint.sent("tool")[1]


@pytest.mark.parametrize(
    ("url", "api", "uses_responses"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://eu.api.openai.com/v1", None, True),
        ("https://api.openai.com/v1", "chat_completions", False),
        ("https://api.openai.com.example/v1", None, False),
        ("http://localhost:11434/v1", None, False),
    ],
)
def test_only_openais_own_host_gets_the_responses_api(url, api, uses_responses):
    assert ModelSettings("m", url, None, api=api).uses_responses == uses_responses


@pytest.fixture
def responses(endpoint):
    config_path().parent.mkdir(parents=True)
    config_path().write_text('api = "responses"\nreasoning_effort = "low"')
    return endpoint


async def test_responses_keeps_nothing_on_the_server_and_gets_its_reasoning_back(user, responses):
    def strict(request):
        def of(kind, field):
            return [item.get(field) for item in request["input"] if item.get("type") == kind]

        if of("reasoning", "encrypted_content") != ["sealed"]:
            return Reply("Items are not persisted when `store` is set to false.", status=404)
        if of("function_call", "call_id") != of("function_call_output", "call_id"):
            return Reply("No tool output found for function call.", status=400)
        return Reply("None.", finish_reason="length")

    too_many = [("list_runs", "{not json")] + [RUNS] * MAX_CALLS_A_ROUND
    responses.script = [Reply(calls=too_many, reasoning="sealed"), strict, strict]
    assert await user.say("any runs?") == "None.", user.saw(TurnFailed)
    assert Notice(CUT_SHORT) in user.events
    assert await user.say("sure?") == "None."
    assert set(responses.paths) == {"/v1/responses"}
    last = responses.requests[-1]
    assert (last["store"], last["reasoning"]) == (False, {"effort": "low"})
    assert not any(tool.get("strict") for tool in last["tools"])


async def test_a_model_that_does_not_reason_is_asked_again_without(user, responses):
    refusal = Reply("Encrypted content is not supported.", status=400, param="include")
    responses.script = [refusal, "Hello."]
    assert await user.say("hi") == "Hello."
    assert "include" not in responses.requests[-1]


@pytest.mark.parametrize(("context_tokens", "warnings"), [(4096, 1), (2048, 1), (32_768, 0)])
async def test_a_server_that_cuts_the_context_is_noticed(user, endpoint, context_tokens, warnings):
    def counting(reply):
        def answer(request):
            texts = [message["content"] or "" for message in request["messages"]]
            chars = len("".join(texts) + json.dumps(request["tools"]))
            reply.tokens = (min(chars // 4, context_tokens), 5)
            return reply

        return answer

    replies = [call("read_guide", id=name) for name in ("prefetch", "collate")]
    endpoint.script = list(map(counting, [*replies, Reply("Done.")]))
    assert await user.say("why is it slow?") == "Done."
    assert user.events.count(Notice(CONTEXT_CUT)) == warnings


async def test_that_warning_does_not_split_a_reply_which_a_slow_screen_still_draws(user, endpoint):
    show = user.show

    async def show_slowly(event):
        await show(event)
        await asyncio.sleep(0.1)

    user.show = show_slowly
    endpoint.script = [Reply("Use more workers.", tokens=(100, 5))]
    await user.say("why is it slow?")

    assert Notice(CONTEXT_CUT) in user.events
    assert user.conversation.transcript.events_of(ReplyText) == [ReplyText("Use more workers.")]
