"""From "python train.py is slow" to a verdict and a plan, with a real job underneath."""

import re

from support.endpoint import call

TALL = (80, 150)


def quote_the_wait(request):
    share = re.search(r'"input_wait_share": ([\d.]+)', request["messages"][-1]["content"])[1]
    return f"It waits **{float(share):.0%}** of the time, and could be 977x faster."


async def test_with_a_model_and_then_continued(open_chat, endpoint):
    endpoint.script = [call("profile_job", command="python train.py"), quote_the_wait, "Workers."]
    async with open_chat(TALL) as chat:
        await chat.send("python train.py is slow")
        await chat.approval()
        await chat.shows("• Run: python train.py")
        await chat.press("y")
        await chat.shows("• Send source code from")
        await chat.approval()
        await chat.press("y")
        await chat.idle()
        report = chat.app.conversation.transcript.last_measurement()
        texts = [report.summary[:40], "Approved. Run:", "It waits ", "or your messages: 977x "]
        await chat.shows(*texts)
    assert report.verdict == "input"
    assert "def __len__(self): return 80" in endpoint.sent("tool")[0]
    assert '<data source="job output">\nfinished training' in endpoint.sent("tool")[0]

    async with open_chat(TALL, continue_last=True) as chat:
        await chat.shows(*texts)
        await chat.send("and the fix?")
        await chat.idle()
    assert endpoint.sent("user") == ["python train.py is slow", "and the fix?"]
    assert "input_wait_share" in endpoint.sent("tool")[0]


async def test_without_a_model_and_then_continued(open_chat):
    async with open_chat(TALL) as chat:
        await chat.send("python train.py is slow")
        await chat.approval()
        await chat.press("y", "h", "i")
        assert chat.app.busy
        assert chat.prompt.text == "hi"
        await chat.idle()
        report = chat.app.conversation.transcript.last_measurement()
        assert report.verdict == "input"
        await chat.shows("Start here")

    async with open_chat(TALL, continue_last=True) as chat:
        await chat.send("what should I do?")
        await chat.idle()
        await chat.shows("The main cause")
        assert chat.screen().count("No language model") == 1
        await chat.send("measure again")
        await chat.approval()
        await chat.shows("• Run: python train.py")
