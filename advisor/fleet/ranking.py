"""Turns each run's report into a row, groups repeats, and totals their losses."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from stoker.advisor.judging.causes import input_finding
from stoker.advisor.report.fleet import Fleet, FleetJob, Identity, Loss
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import first_few

# The others measure no job, or only trials of one.
_JOB_COMMANDS = ("run", "attach", "analyze")
# What a repeat adds to a name: a number, or the letters that Kubernetes makes up for a pod.
_REPEAT_SUFFIX = re.compile(r"(?:-(?:\d{1,12}|[bcdfghj-np-tv-xz24-9]{5})){1,3}$")


class Run(Struct, frozen=True):
    launch: str
    last_seen_unix_s: float
    job: FleetJob


def run_of(report: Report, source: str) -> Run | None:
    """Returns the report's row, or None if it is not of a job."""
    steps = report.steps
    if report.command not in _JOB_COMMANDS or not (steps or report.job):
        return None
    who = report.identity or _inferred_identity(report, source)
    hours = (who.training_s or 0) / 3600
    share = steps.input_wait_share if steps and hours and report.verdict != "unknown" else None
    finding = input_finding(report)
    job = FleetJob(
        name=who.name,
        command=shlex.join(report.job.command) if report.job else who.command or source,
        script=who.script,
        gpus=who.ranks * who.uses_gpus,
        ranks=who.ranks,
        hours=hours,
        input_wait_share=share,
        gpu_hours_lost=None if share is None else who.ranks * hours * share,
        cause=finding.cause if finding else None,
        location=finding.location if finding else None,
        source=source,
    )
    return Run(who.launch, who.last_seen_unix_s, job)


def _inferred_identity(report: Report, source: str) -> Identity:
    """Returns what a report of logs or traces, or an older Stoker's, shows of its job."""
    steps, paths = report.steps, [each.path for each in report.sources]
    step_s = steps and steps.count and steps.mean_ms and steps.count * steps.mean_ms / 1000
    is_attached = report.job and report.job.ended_by == "detach"
    return Identity(
        launch=repr((paths, steps)) if paths else report.id or source,
        name=None,
        command=first_few(paths, 2),
        script=report.job.cwd if report.job else None,
        ranks=len(report.ranks) or 1,
        uses_gpus=bool(report.gpus or (steps and steps.device_busy_share is not None)),
        training_s=step_s or (report.job.seconds if report.job and is_attached else None),
        last_seen_unix_s=(
            datetime.fromisoformat(report.created).timestamp()
            if report.created
            else os.path.getmtime(source)
        ),
    )


def rank_jobs(runs: Iterable[Run], gpu_price: float | None) -> Fleet:
    # A launch may have been analyzed several times, and counts once, by its longest record.
    ordered = sorted(runs, key=lambda run: run.job.hours)
    rows = list({run.launch: run.job for run in ordered}.values())
    has_gpus = any(row.gpus for row in rows)
    totalled = [row for row in rows if (row.gpus or not has_gpus) and _is_known(row)]

    def money(hours: float | None) -> float | None:
        return None if gpu_price is None or hours is None else hours * gpu_price

    def losses(some: Iterable[FleetJob], key: Callable[[FleetJob], Hashable]) -> list[Loss]:
        return [
            Loss(
                cause=group[0].cause,
                location=group[0].location,
                runs=len(group),
                gpu_hours_lost=_lost(group),
                money_lost=money(_lost(group)),
            )
            for group in _grouped(some, key)
        ]

    jobs = map(_merged, _grouped(rows, _same_job))
    return Fleet(
        jobs=[
            replace(job, money_lost=money(job.gpu_hours_lost)) if job.gpus or not has_gpus else job
            for job in jobs
        ],
        by_cause=[replace(each, location=None) for each in losses(totalled, lambda row: row.cause)],
        by_line=losses((row for row in totalled if row.location), _same_line),
        has_gpus=has_gpus,
        gpu_hours=sum(row.ranks * row.hours for row in totalled),
        gpu_hours_lost=_lost(totalled),
        money_lost=money(_lost(totalled)),
    )


def _is_known(row: FleetJob) -> bool:
    return row.gpu_hours_lost is not None


def _lost(rows: Iterable[FleetJob]) -> float:
    return sum(row.gpu_hours_lost or 0 for row in rows)


def _same_job(row: FleetJob) -> Hashable:
    return _REPEAT_SUFFIX.sub("", row.name or ""), row.command, row.script, row.ranks, row.gpus


def _same_line(row: FleetJob) -> Hashable:
    """Returns a key that a line shares with its copies in other checkouts."""
    at = row.location
    return at and (os.path.basename(at.file) if at.source else at.file, at.line, at.source)


def _grouped(rows: Iterable[FleetJob], key: Callable[[FleetJob], Hashable]) -> list[list[FleetJob]]:
    """Returns the groups, and each one's rows, with the greatest loss first."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: (not _is_known(row), -_lost([row]))):
        groups[key(row)].append(row)
    return sorted(groups.values(), key=_lost, reverse=True)


def _merged(rows: Sequence[FleetJob]) -> FleetJob:
    known = list(filter(_is_known, rows))
    hours = sum(row.hours for row in known or rows)
    return replace(
        rows[0],
        runs=len(rows),
        hours=hours,
        input_wait_share=_lost(known) / rows[0].ranks / hours if known else None,
        gpu_hours_lost=_lost(known) if known else None,
    )
