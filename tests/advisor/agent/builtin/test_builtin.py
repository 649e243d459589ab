import json
from pathlib import Path

import pytest

from stoker.advisor.agent.conversation import MAX_MESSAGE_CHARS, NO_MODEL
from stoker.advisor.agent.events import Attached, Notice, ToolStarted, TurnFailed
from stoker.advisor.agent.transcript import Transcript
from stoker.tools.errors import StokerError

BUS_ERROR = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
RuntimeError: DataLoader worker (pid 4242) is killed by signal: Bus error. Out of shared memory."""


async def test_a_symptom_is_answered_from_a_guide_and_no_model_is_mentioned_once(user):
    answer = await user.say("the GPU idles at the start of every epoch")
    assert "guide `persistent-workers`" in answer
    assert "tell me the command" in answer
    assert Notice(NO_MODEL) in user.events

    assert (await user.say("a good recipe for lasagna?")).startswith("I don't know")
    assert not user.saw(Notice)


async def test_an_error_is_understood_pasted_or_in_a_long_file(user):
    assert "guide `shared-memory`" in await user.say(BUS_ERROR)
    assert not user.asked

    Path("job.log").write_bytes(b"loss 0.5 \xff\n" * 10_000 + BUS_ERROR.encode())
    assert "guide `shared-memory`" in await user.say("job.log")
    assert [event.source.kind for event in user.saw(Attached)] == ["traceback"]


async def test_a_declined_run_is_offered_again_only_on_request(user):
    await user.say("python train.py is slow")
    offered = user.asked
    assert not user.saw(ToolStarted)

    await user.say("yes")
    assert user.asked == offered
    assert not user.saw(ToolStarted)
    assert "not measured anything" in await user.say("my training is slow, what should I do?")


@pytest.mark.parametrize(
    ("text", "reason"),
    [("see @missing.log", "Cannot attach"), ("x" * (MAX_MESSAGE_CHARS + 1), "Save it to a file")],
    ids=["missing", "long"],
)
async def test_bad_input_is_refused(user, text, reason):
    await user.say(text)
    assert reason in user.saw(TurnFailed)[0].reason


async def test_a_secret_is_shown_for_approval_but_not_saved(user):
    await user.say("HF_TOKEN=opensesame python train.py")
    assert "opensesame" in user.asked[0]
    saved = (user.conversation.transcript.folder / "transcript.json").read_text()
    assert "opensesame" not in saved
    assert json.loads(saved)["format"] == 1


async def test_a_conversation_that_cannot_be_saved_goes_on(user, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("file").absolute()))
    assert "Nothing was run" in await user.say("python train.py")
    assert any("not saved" in notice.text for notice in user.saw(Notice))


@pytest.mark.parametrize("content", ['{"format": 2, "events": []}', '{"format": 1, "ev'])
def test_a_transcript_of_another_format_is_refused(content):
    Transcript.new().private_file("transcript.json").write_text(content)
    with pytest.raises(StokerError, match="without -c"):
        Transcript.last()
