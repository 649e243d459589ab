"""The `fleet` section, as blocks and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from stoker.advisor.report.fleet import Fleet, FleetJob, Loss
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import place, printable, shortened
from stoker.advisor.units import counted, duration, money, number, percent
from stoker.advisor.views.blocks import Bar, Bars, Block, ByMedium, Table
from stoker.advisor.views.job import where

_JOBS_IN_TERMINAL, _JOBS_IN_FILES = 10, 500
_BARS = 8
_LABEL_CHARS = 40
_COLUMNS = (
    *("name", "command", "runs", "gpus", "ranks", "hours", "input_wait_share"),
    *("gpu_hours_lost", "money_lost", "cause", "location", "source"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def blocks(fleet: Fleet) -> Iterator[Block]:
    if not fleet.jobs:
        return
    worst = [
        Bar(shortened(job.name or job.command, _LABEL_CHARS), job.gpu_hours_lost, _loss(job))
        for job in fleet.jobs[:_BARS]
        if job.gpu_hours_lost
    ]
    if worst:
        yield ByMedium(Bars(f"Lost {fleet.unit}, by job", worst), None)
    yield ByMedium(_jobs(fleet, _JOBS_IN_FILES, 400), _jobs(fleet, _JOBS_IN_TERMINAL, 70))
    for title, losses in (("cause", fleet.by_cause), ("line", fleet.by_line)):
        if losses:
            yield Bars(f"Lost {fleet.unit}, by {title}", list(map(_bar, losses[:_BARS])))


def _loss(of: FleetJob | Loss) -> str:
    hours = "unknown" if of.gpu_hours_lost is None else number(of.gpu_hours_lost)
    return hours if of.money_lost is None else f"{hours} (costs {money(of.money_lost)})"


def _bar(loss: Loss) -> Bar:
    # Many teams have a train.py, so a line's source tells which one is meant.
    at = loss.location
    label = f"{place(at)} {at.source}".strip() if at else loss.cause or "no single cause"
    text = f"{_loss(loss)}, {counted(loss.runs, 'run')}"
    return Bar(shortened(label, _LABEL_CHARS), loss.gpu_hours_lost, text)


def _jobs(fleet: Fleet, most: int, command_chars: int) -> Table:
    rows = [
        [
            _lines(job.name, shortened(job.command, command_chars)),
            str(job.runs),
            str(job.gpus or counted(job.ranks, "rank")),
            duration(job.hours * 3600) if job.hours else "",
            percent(job.input_wait_share),
            _loss(job).replace(" ", "\n", 1),
            _lines(job.cause, place(job.location) if job.location else None),
        ]
        for job in fleet.jobs[:most]
    ]
    title = "Jobs"
    if len(fleet.jobs) > most:
        title = f"The worst {most} of {len(fleet.jobs):,} jobs (--csv and --json have all)"
    return Table(title, ("job", "runs", "GPUs", "time", "wait", "hours lost", "cause"), rows)


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def report_csv(report: Report) -> bytes:
    """Returns a row for each job. No cell can be taken for a spreadsheet's formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    jobs: Sequence[FleetJob] = report.fleet.jobs if report.fleet else []
    for job in jobs:
        cells = asdict(job) | {"location": where(job.location, None)}
        writer.writerow(_as_text(cells[name]) for name in _COLUMNS)
    return text.getvalue().encode()


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after each.
    parts = " ".join(printable(cell).split()).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_STARTS) + part for part in parts)
