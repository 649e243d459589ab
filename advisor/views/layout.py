"""A report as blocks: what it shows and in which order, for every medium."""

from collections.abc import Iterator
from typing import Literal

from stoker.advisor.report.schema import Report
from stoker.advisor.views import (
    brief,
    dataset,
    fleet,
    job,
    live,
    readings,
    scores,
    storage,
    stream,
    tuning,
)
from stoker.advisor.views.blocks import Block, ByMedium, Code, Fields, Guide, Headline, Notes
from stoker.advisor.views.gpu import gpu_blocks

Detail = Literal["brief", "full"]


def layout(report: Report, detail: Detail) -> list[Block]:
    """Returns the report's blocks. A report with no short form is whole at either detail."""
    if report.command == "live":
        return list(live.blocks(report))
    whole = list(_whole(report))
    if detail == "brief" and _has_short_form(report):
        return [brief.report_in_short(report, whole)]
    return whole


def _has_short_form(report: Report) -> bool:
    if report.verdict is None:
        return bool(report.proof) or bool(
            report.trace and any(rank.steps_from for rank in report.trace.ranks)
        )
    has_readings = report.readings or report.trace or report.gpus or report.storage
    return bool(report.job or (report.steps and report.steps.mean_ms) or not has_readings)


def _whole(report: Report) -> Iterator[Block]:
    if report.verdict or report.summary:
        yield Headline(report.verdict, report.summary or "")
    # In a terminal, `ask` prints these two as they come.
    if report.answer:
        yield ByMedium(Notes("Answer", report.answer.splitlines()), None)
    if report.unsupported_figures:
        yield ByMedium(Notes("Figures that nothing supports", report.unsupported_figures), None)
    # A page is read from its top, and a terminal shows its end.
    if report.failures:
        yield ByMedium(Notes("Failures", report.failures), None)
    yield from job.time_blocks(report)
    # A diagnosis leads with its advice, and any other report with what was asked for.
    for part in (
        (job.advice_blocks, _sections) if report.verdict else (_sections, job.advice_blocks)
    ):
        yield from part(report)
    if report.request:
        yield Fields("To request", job.request_rows(report.request))
    if report.predictions:
        yield from tuning.prediction_blocks(report.predictions)
    yield from job.process_blocks(report)
    for each in report.gpus:
        yield from gpu_blocks(each)
    if report.runs:
        yield from job.run_blocks(report.runs)
    for hit in report.hits:
        guide = Guide(f"Guide: {hit.title}", hit.text)
        yield ByMedium(guide, guide._replace(title="") if hit is report.hits[0] else None)
    yield from job.small_print(report)
    if report.failures:
        yield ByMedium(None, Notes("", report.failures, tone="bad"))


def _sections(report: Report) -> Iterator[Block]:
    """Yields the sections that only some commands fill."""
    if report.trace:
        yield from readings.trace_blocks(report.trace)
    if report.readings:
        yield from readings.blocks(report.readings)
    if report.storage:
        yield from storage.blocks(report.storage)
    if report.dataset:
        yield from dataset.blocks(report.dataset)
    if report.stream:
        yield from stream.blocks(report.stream)
    if report.fleet:
        yield from fleet.blocks(report.fleet)
    if report.scores:
        yield from scores.blocks(report.scores)
    if report.sizing:
        yield from storage.sizing_blocks(report.sizing)
    if report.tried_diff and not report.plan:
        yield Code("Tried", "diff", report.tried_diff)
    if report.proof:
        yield from tuning.proof_blocks(report.proof, with_trials=not report.tuning)
    if report.tuning:
        yield from tuning.blocks(report.tuning)
    if report.comparison:
        yield from scores.comparison_blocks(report.comparison)
