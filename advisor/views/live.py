"""A running job as blocks: its pace, its costliest line, its ranks and its GPUs."""

from collections.abc import Iterator, Sequence

from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import shortened
from stoker.advisor.units import duration, gibibytes, milliseconds, or_missing, percent
from stoker.advisor.views import job
from stoker.advisor.views.blocks import Block, Field, Fields, Headline, Series, Table
from stoker.advisor.views.gpu import spark
from stoker.tools.evidence.job import Pace

_TEXT_COLUMNS = 26
_MOST_RANKS = 64
_COMMAND_CHARS = 140


def blocks(report: Report, columns: int = 80) -> Iterator[Block]:
    yield Headline(None, report.summary or "")
    if who := report.identity:
        command = shortened(who.command or "", _COMMAND_CHARS)
        rows = [Field("Job", f"{who.name}: {command}" if who.name else command)]
        rows += _pace_rows(report.pace[-max(columns - _TEXT_COLUMNS, 1) :])
        yield Fields("", [*rows, *_line_rows(report)])
    if report.pace:
        steps = [(p.step_ms, p.step_ms * (p.input_wait_share or 0)) for p in report.pace]
        yield Series("Step time", "ms", steps, ("step", "waiting for a batch"))
    if report.ranks:
        yield job.rank_block(report.ranks, _MOST_RANKS)
    if report.gpus:
        cells = [
            [
                f"{gpu.index} {gpu.name or ''}",
                percent(gpu.utilization_share),
                or_missing(gibibytes, gpu.peak_memory_bytes),
                "".join(map(spark, gpu.utilization_timeline[-20:])),
            ]
            for gpu in report.gpus
        ]
        yield Table("GPUs", ("GPU", "busy", "memory", "lately"), cells)
    elif who:
        note = "No readings. They are taken only on the machine where `stoker run` runs."
        yield Fields("", [Field("GPUs", note, "faint")])


def _pace_rows(points: Sequence[Pace]) -> Iterator[Field]:
    if not points:
        return
    now, top_ms = points[-1], max(point.step_ms for point in points) or 1
    steps = "".join(spark(point.step_ms / top_ms) for point in points)
    waits = "".join(spark(point.input_wait_share) for point in points)
    yield Field("Step", f"{milliseconds(now.step_ms):<8}", "mark", steps)
    yield Field("Wait", f"{percent(now.input_wait_share):<8}", "bad", waits)
    span = duration(max(now.unix_s - points[0].unix_s, 0))
    scale = f"; the last {span}, from 0 to {milliseconds(top_ms)} and to 100%" * (len(points) > 1)
    yield Field("", f"At step {now.step:,}{scale}", "faint")


def _line_rows(report: Report) -> Iterator[Field]:
    if found := next((each for each in report.findings if each.location), None):
        entry = job.finding_entry(found, None)
        yield Field("Cause", entry.text, entry.tone, entry.remark)
        yield Field("Line", entry.place, "mark")
        yield Field("", f"  {entry.source}")
    lines = [line for stage in report.pipeline for line in stage.lines]
    top = max(lines, key=lambda line: line.share, default=None)
    if top and report.verdict == "input" and not (found and found.location == top.location):
        at = job.where(top.location, None)
        yield Field("Batch", f"{top.share:.0%} of making one is at", "mark", at)
        yield Field("", f"  {top.location.source}")
