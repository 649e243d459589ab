"""Screens drawn from a fixed report. UPDATE_SNAPSHOTS=1 rewrites those in snapshots/."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.console import Console

from stoker.advisor.agent.events import ReplyText, ToolFinished, ToolStarted, UserSaid
from stoker.advisor.report import saved, schema
from stoker.advisor.report.gpu import Gpu
from stoker.advisor.report.tuning import Tuning
from stoker.advisor.tui.tool_card import digest_view, history_views

SNAPSHOTS = Path(__file__).with_name("snapshots")
DIFF = """--- a/job.py
+++ b/job.py
@@ -1 +1 @@
-loader = DataLoader(photos)
+loader = DataLoader(photos, num_workers=4)
"""
GPU = Gpu(
    index=0,
    uuid=None,
    name="H100",
    utilization_share=0.3,
    utilization_timeline=[0.0, 0.1, None, 1.0, 0.4],
)
REPORT = schema.Report(
    command="tune",
    id="1",
    verdict="input",
    summary="Training waits for data 70% of the time.",
    job=schema.Job(command=["python", "job.py"], cwd="/job", seconds=9, ended_by="limit"),
    steps=schema.Steps(count=50, mean_ms=100, input_wait_share=0.7),
    breakdown=[
        schema.Part(name="waiting for a batch", group="input", share=0.7, ms=70),
        schema.Part(name="backward", group="compute", share=0.3, ms=30),
    ],
    findings=[
        schema.Finding(
            cause="too_few_workers",
            summary="The DataLoader has no workers.",
            evidence=["A batch takes 70 ms to make."],
            location=schema.Location(file="/job/job.py", line=1, function="main"),
        )
    ],
    plan=[
        schema.PlanItem(
            action="Use num_workers=4.",
            speedup=3.1,
            basis="measured",
            same_data="verified",
            risk="Augmentations get other random streams.",
            diff=DIFF,
            guides=["num-workers"],
        ),
        schema.PlanItem(action="Decode [b]smaller[/b] photos, " + "and smaller still, " * 3),
    ],
    tuning=Tuning(result="improved", isolation="overlay", seconds=60, launches=5),
    timeline=[schema.StepTime(ms=30 + wait, wait_ms=wait) for wait in (70, 0, 170, 40)],
    resources=schema.Resources(
        usable_cores=8,
        busy_cores=1.2,
        other_programs_cores=2,
        peak_memory_bytes=None,
        read_bytes_per_s=None,
        disk_read_bytes_per_s=None,
        write_bytes_per_s=None,
        peak_processes=1,
    ),
    gpus=[GPU],
    gaps=["Cold loading was not measured."],
)


def turn(report=REPORT):
    finished = ToolFinished(report, drawn=True, measurement=True)
    return [UserSaid("tune it"), ToolStarted("tune python job.py"), finished]


def text_of(*views):
    console = Console(width=76, color_system=None)
    with console.capture() as capture:
        console.print(*views)
    return capture.get()


def trimmed(screen):
    return "\n".join(line.rstrip() for line in screen.splitlines()).strip("\n") + "\n"


def snapshot(name, screen):
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(trimmed(screen), encoding="utf-8")
    return path.read_text(encoding="utf-8")


async def looks_like(chat, name):
    """Layout takes a few frames, so this waits for the screen to get there."""
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await chat.pause(1)
    expected = snapshot(name, chat.screen())
    try:
        await chat.until(lambda: trimmed(chat.screen()) == expected, seconds=20)
    except TimeoutError:
        assert trimmed(chat.screen()) == expected


@pytest.mark.parametrize(
    ("size", "no_color"), [((80, 24), False), ((80, 24), True), ((132, 24), False)]
)
async def test_a_report_and_its_plan(open_chat, monkeypatch, size, no_color):
    monkeypatch.delenv("NO_COLOR", raising=False)
    if no_color:
        monkeypatch.setenv("NO_COLOR", "1")
    async with open_chat(size, earlier=turn()) as chat:
        await looks_like(chat, f"report-{size[0]}")
        if size[0] == 80:
            await chat.press("ctrl+p")
            await looks_like(chat, "plan")


def test_charts():
    charts = text_of(*history_views(REPORT))
    assert trimmed(charts) == snapshot("charts", charts)


def test_what_was_not_measured_is_not_drawn_as_zero():
    unread = replace(GPU, utilization_share=None, utilization_timeline=[])
    resources = replace(REPORT.resources, busy_cores=None)
    text = text_of(digest_view(replace(REPORT, gpus=[unread], resources=resources)))
    assert "GPU 0 not measured" in text
    assert "CPU" not in text
    gpus = [GPU, unread, replace(GPU, index=2, utilization_share=0.9)]
    assert "60% busy, mean of 2; least: GPU 0, 30%" in text_of(
        digest_view(replace(REPORT, gpus=gpus))
    )


def test_a_short_report_hides_no_failure():
    job = replace(REPORT.job, ended_by="exit", exit_status=3)
    plan = [replace(REPORT.plan[0], same_data="failed")]
    text = text_of(digest_view(replace(REPORT, job=job, plan=plan, failures=["No room."])))
    assert all(part in text for part in ("status 3", "No room.", "NOT the same data"))


async def test_a_card_opens_and_folds_by_key_and_by_mouse(open_chat):
    async with open_chat((80, 80), earlier=turn()) as chat:
        await chat.press("ctrl+o")
        await chat.shows("A batch takes 70 ms")
        await chat.press("shift+tab", "enter")
        await chat.until(lambda: "▶ ✓ tune" in chat.screen() and "█" not in chat.screen())
        await chat.shows("Verdict: input")
        await chat.press("h", "i")
        assert chat.prompt.text == "hi"
        await chat.click(".heading")
        await chat.shows("GPU busy over time")


@pytest.mark.parametrize("answer", ["y", "n"])
async def test_the_plan_is_applied_only_after_approval(open_chat, answer):
    script = Path("job.py")
    script.write_text("loader = DataLoader(photos)\n")
    report = saved.save(replace(REPORT, job=replace(REPORT.job, cwd=os.getcwd())))
    async with open_chat(earlier=turn(report)) as chat:
        await chat.press("ctrl+p", "c")
        assert chat.app.clipboard == DIFF
        await chat.press("a")
        await chat.approval()
        assert "num_workers" not in script.read_text()
        await chat.press(answer)
        await chat.idle()
    assert ("num_workers=4" in script.read_text()) == (answer == "y")


async def test_a_plan_without_a_diff_shows_all_of_its_code_and_copies_it(open_chat):
    code = f"load({'argument, ' * 12}last_one)\n"
    report = replace(REPORT, plan=[schema.PlanItem(action="Use DALI.", code=code)])
    async with open_chat(earlier=turn(report)) as chat:
        await chat.press("ctrl+p")
        await chat.shows("last_one)", "Copy code")
        await chat.press("c")
        assert chat.app.clipboard == code


async def test_a_long_conversation_draws_only_its_end(open_chat):
    earlier = [UserSaid(f"message {number}") for number in range(25)]
    async with open_chat((80, 60), earlier=[*earlier, ReplyText("Done.")]) as chat:
        await chat.shows("Done.")
        await chat.shows("5 turns not shown")
        assert "message 4" not in chat.screen()
