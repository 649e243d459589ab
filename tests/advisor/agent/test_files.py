import json
from pathlib import Path

import pytest

from stoker.advisor.agent import patterns
from stoker.advisor.agent.builtin import intent
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.events import ToolFailed, ToolFinished, ToolStarted
from stoker.advisor.agent.messages import read_attachment
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.catalog.tuning import TUNE
from stoker.advisor.report.schema import Job, Report, Steps
from support.endpoint import Reply
from support.files import sample
from support.jobs import stoker

FILLER = "a line that no reader knows\n" * 100


def analysis(user):
    return user.saw(ToolFinished)[0].report


async def test_attachments_and_a_paste_make_one_diagnosis(user):
    Path("gpu.csv").write_text(sample("nvidia_smi_csv"), encoding="utf-16")
    Path("logs").mkdir()
    Path("logs/disks.txt").write_text(sample("iostat"))

    answer = await user.say(f"@gpu.csv why is it slow?\n```\n{sample('step_log')}```", ["logs"])

    kinds = [source.kind for source in analysis(user).sources]
    assert kinds == ["iostat", "nvidia_smi_csv", "step_log"]
    assert "waits for data 50%" in answer
    assert not user.asked
    assert "The main cause" in await user.say("what should I do?")


async def test_a_reply_does_not_repeat_the_report_on_screen(user):
    user.conversation = Conversation(None, Transcript.new(), reports_on_screen=True)
    assert (await user.say(f"why?\n{sample('step_log')}")).startswith("**Start here:**")
    assert "waits for data 50%" in await user.say("what should I do?")


async def test_a_script_is_read_before_it_is_offered_for_a_run(user):
    Path("train.py").write_text(sample("script"))
    answer = await user.say("why is @train.py slow?")
    assert "train.py" in user.asked[0]
    assert "train.py:15" in answer
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [("job.sh", "nvidia-smi --query-gpu=utilization.gpu -l 1 &"), ("new.py", "import torch\n$")],
)
async def test_a_script_that_cannot_be_read_is_still_offered(user, name, text):
    Path(name).write_text(text)
    await user.say(f"@{name} is slow")
    assert name in user.asked[0]


async def test_an_error_that_no_rule_knows_is_looked_up(user):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
    answer = await user.say(
        f'Traceback (most recent call last):\n File "a.py", line 1, in f\n{error}'
    )
    assert "(guide `" in answer


async def test_an_ambiguous_paste_is_explained_and_the_turn_goes_on(user):
    assert await user.say("low GPU utilization?\n" + "2025/01/02 10:00:00.000, 70, 10\n" * 5)
    assert "neither a header" in user.saw(ToolFailed)[0].reason


async def test_words_on_several_lines_are_not_analyzed(user):
    await user.say("My GPU-Util is 30 %, and Data time is long.\nDevice 0 idles between epochs.")
    assert [event.title.split()[0] for event in user.saw(ToolStarted)] == ["guides"]


@pytest.mark.parametrize("how", ["attached", "pasted"])
async def test_a_model_gets_the_report_and_not_the_file(user, endpoint, how):
    text = f"{FILLER}MIDDLE\n{sample('step_log')}{FILLER}"
    Path("job.log").write_text(text)
    endpoint.script = [Reply("It waits for data.")]

    await user.say("why? @job.log" if how == "attached" else f"why?\n{text}")

    sent = endpoint.requests[0]["messages"][-1]["content"]
    assert '"verdict": "input"' in sent
    assert "MIDDLE" not in sent


def test_ask_reports_a_bad_attachment_and_reads_the_others():
    Path("job.log").write_text(sample("step_log"))
    Path("fio.json").write_text(sample("fio")[:300])
    done = stoker("ask", "why?", "--attach", "job.log", "--attach", "fio.json", "--json", "-")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (1, "input")
    assert "fio.json" in report["failures"][0]


def run(name):
    job = Job(command=["python", "a b.py"], cwd="/project", seconds=1, ended_by="exit")
    steps = Steps(count=9, mean_ms=1, input_wait_share=0.5)
    return Report(command="run", id=name, verdict="input", job=job, steps=steps)


@pytest.mark.parametrize("text", ["tune it", "fix it", "ok, prove it!", "try the fix please"])
async def test_tuning_is_offered_after_a_run(user, text):
    assert "need its command" in await user.say(text)
    user.conversation.transcript.add(ToolFinished(run("1"), True, True))
    await user.say(text)
    assert user.asked == [intent.repeat_call([run("1")], TUNE).approval]
    assert "'a b.py'" in user.asked[0]


async def test_measure_again_means_the_latest_job_and_not_an_older_refusal(user):
    await user.say("python declined.py is slow")
    user.conversation.transcript.add(ToolFinished(run("1"), True, True))
    latest = [intent.repeat_call([run("1")]).approval]
    await user.say("measure again")
    assert user.asked == latest

    await user.say("tune it")
    await user.say("measure again")
    assert user.asked == latest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_both_ends_of_a_long_file_are_read(encoding):
    Path("notes.txt").write_text(f"início\n{FILLER * 10}término", encoding=encoding)
    start, end = read_attachment("notes.txt").text.split("[middle left out]")
    assert start.startswith("início")
    assert end.endswith("término")


def test_runs_are_compared_and_sized():
    runs = [run("1"), Report(command="gpu"), run("2")]
    assert intent.is_request(patterns.COMPARE, "did it help?")
    assert intent.compare_call(runs).title == "compare 1 2"
    sized = intent.size_call("what would 64 GPUs need?", runs).arguments
    assert (sized.gpus, sized.job) == (64, "2")
    assert intent.apply_call(runs) is None
    assert intent.size_call("my 8 GPUs are idle", runs) is None
