"""What the built-in advisor makes of questions that follow a measurement."""

import pytest

from stoker.advisor.agent.builtin import intent
from stoker.advisor.agent.builtin.answers import ReplyOptions, after_measurement
from stoker.advisor.report.schema import NotAdvised, Part, PlanItem, Report, Steps


def measured(verdict, wait, not_advised=()):
    return Report(
        command="run",
        verdict=verdict,
        steps=Steps(count=50, mean_ms=10, input_wait_share=wait),
        breakdown=[Part(name="forward", group="compute", share=1, ms=10)],
        plan=[PlanItem(action="Copy the data.")],
        not_advised=[NotAdvised(reason=each, guide="gpu-preprocessing") for each in not_advised],
    )


@pytest.mark.parametrize(
    ("question", "verdict", "wait", "start"),
    [
        ("So should I raise num_workers to 16?", "compute", 0.02, "No: the job waits"),
        ("Would an NVMe disk help?", "host", 0.05, "No: the job waits"),
        ("Would a faster GPU help?", "input", 0.7, "Not much"),
        ("Should I raise num_workers?", "input", 0.7, None),
        ("Should I raise num_workers?", "host", 0.3, None),
        ("Should I raise num_workers?", "unknown", 0.02, None),
        ("What does prefetch_factor do?", "compute", 0.02, None),
        ("Would mixed precision help?", "compute", 0.02, None),
    ],
)
def test_only_a_change_that_cannot_gain_much_is_turned_down(question, verdict, wait, start):
    opening = intent.what_if_answer(question, measured(verdict, wait), "en")

    assert opening.startswith(start) if start else opening is None


def test_a_question_about_dali_is_answered_from_the_report():
    def answer(*reasons):
        return after_measurement(
            measured("input", 0.5, reasons), ReplyOptions(), "would DALI help?"
        )

    assert "DALI will not help: storage" in answer("DALI will not help: storage.")
    assert "DALI would not help" in answer()


@pytest.mark.parametrize(
    "text",
    [
        "What do 64 GPUs need, with 150 KB samples, batch 256 and 200 ms a step?",
        "Size it for 64 H100s: images are 150 KB, batch_size=256, a step takes 200 ms, 20 TB total",
    ],
)
def test_a_cluster_is_sized_from_the_figures_in_a_message(text):
    given = intent.size_call(text, []).arguments

    assert (given.gpus, given.sample_bytes, given.batch, given.step_ms) == (64, "150 KB", 256, 200)
    assert intent.size_call(text.replace("200 ms", "a while"), []) is None


async def test_consent_can_come_turns_after_a_refusal_but_a_bare_yes_cannot(user):
    await user.say("python train.py is slow")
    offered = user.asked
    await user.say("what does pin_memory do?")

    await user.say("yes")
    assert not user.asked
    await user.say("OK, you can run it now.")
    assert user.asked == offered
