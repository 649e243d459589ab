"""Logs and tables of metrics that time a step, and perhaps its wait for data."""

import copy
import statistics
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stoker.tools.evidence.job import VERDICT_SHARE, JobEvidence, Recording
from stoker.tools.evidence.readings import LogColumns, Pace, PaceBasis, Readings, StepTimes
from stoker.tools.readers.content import Document
from stoker.tools.readers.formats import evidence_of, reads, trainer_of
from stoker.tools.readers.logs.choice import LEAST_ROWS, choose_columns
from stoker.tools.readers.logs.fields import Role, unit_of
from stoker.tools.readers.logs.runs import Run, Totals, lines_of, runs_of, totals_of
from stoker.tools.readers.logs.table import CLOCK, Table

# A longer step may be one in milliseconds that does not say so.
_LIKELY_STEP_S = 20
_CLOCKED_ROWS = 2000
_BASES: dict[Role, PaceBasis] = {Role.EPOCH_TIME: "epochs", Role.CLOCK: "timestamps"}


@reads("step_log", strength=40, is_series=True)
def read_step_log(document: Document) -> JobEvidence | None:
    table = Table(document)
    columns = choose_columns(document, table)
    if not columns or not (runs := list(filter(None, runs_of(table, columns)))):
        return None
    lines = next(iter(runs[-1].values()))
    if lines[0].epoch != lines[-1].epoch and all(line.step in (0, 1) for line in lines):
        raise document.fault(
            "logs only each epoch's first batch, which waits for the workers to start. "
            "Log more often"
        )
    ranks = _longest_wait_first(runs[-1])
    worst, role = ranks[0][1], table.roles[columns.step or ""]
    gaps = [*_gaps_on_runs(columns, runs[:-1]), *_gaps_on_lines(table, columns, worst)]
    doubt = columns.wait and _doubt_from_timestamps(table, columns, worst)
    if role is Role.WORK:
        columns = replace(columns, step=f"{columns.step}+{columns.wait}")
    if columns.wait is None:
        pace = Pace(
            source=document.name,
            iterations=worst.steps,
            mean_ms=round(worst.step_ms, 3),
            basis=_BASES.get(role, "column"),
        )
        return evidence_of(Readings(columns=[columns], paces=[pace]), gaps)
    if not worst.time_s or worst.wait_share > 1.02:
        raise document.fault(
            "logs more time for data than for the step, so what each covers is unclear. If the "
            f"step leaves out its wait, add --step-column '{columns.step}+{columns.wait}'"
        )
    trainers = [
        trainer_of(document.name, steps, time_s, {"wait": min(wait_s, time_s)}, rank)
        for rank, (steps, time_s, wait_s, _) in ranks
    ]
    times = StepTimes(source=document.name, doubt=doubt)
    readings = Readings(columns=[columns], step_times=times)
    return JobEvidence(recording=Recording(trainers=trainers), readings=readings, gaps=gaps)


def _longest_wait_first(run: Run) -> list[tuple[int | None, Totals]]:
    ranks = [(rank, totals_of(lines)) for rank, lines in run.items()]
    return sorted(ranks, key=lambda each: -each[1].wait_share)


def _doubt_from_timestamps(table: Table, columns: LogColumns, totals: Totals) -> str | None:
    """Says if the timestamps show much more time than the lines do, as when workers restart."""
    recent = copy.copy(table)
    recent.rows = table.rows[-_CLOCKED_ROWS:]
    *_, run = runs_of(recent, replace(columns, step=CLOCK, wait=None))
    if len(times_ms := [1000 * line.time_s for own in run.values() for line in own]) < 5:
        return None
    # A pause raises the mean, and a clock in whole seconds the median.
    clock_ms = min(statistics.fmean(times_ms), statistics.median(times_ms))
    logged = [line.time_s for _, line in lines_of(recent, columns)]
    if clock_ms < 1.5 * max(totals.step_ms, 1000 * statistics.fmean(logged or [0])):
        return None
    return f"by its timestamps a step takes {clock_ms:,.0f} ms, and not {totals.step_ms:,.0f} ms"


def _gaps_on_runs(columns: LogColumns, earlier: Sequence[Run]) -> Iterator[str]:
    figures = [
        f"{each.step_ms:,.0f} ms a step"
        + f" and a wait of {each.wait_share:.0%}" * bool(columns.wait)
        for each in (_longest_wait_first(run)[0][1] for run in earlier[:-4:-1])
    ]
    if figures:
        yield (
            f"{columns.source} holds {len(earlier) + 1} runs, as its counter goes back, and the "
            f"last is judged. The runs before it, latest first, had {'; '.join(figures)}."
        )


def _gaps_on_lines(table: Table, columns: LogColumns, totals: Totals) -> Iterator[str]:
    source = columns.source
    lines = (line for _, line in lines_of(table, columns, of_evaluation=True))
    shares = [min(line.data_s / line.time_s, 1) for line in lines if line.time_s]
    # By the median, as each pass opens with the wait for its workers.
    if len(shares) >= LEAST_ROWS and (share := statistics.median(shares)) >= VERDICT_SHARE:
        yield (
            f"Validation and test batches in {source} are not judged, and wait for data "
            f"{share:.0%} of their time."
        )
    if columns.wait and totals.lines and totals.lines < totals.steps:
        yield (
            f"{source} has {totals.lines} lines for {totals.steps} steps, and the steps between "
            "them may wait more or less."
        )
    has_unit = unit_of(step := columns.step or "") or table.roles[step] in _BASES
    if totals.step_ms > 1000 * _LIKELY_STEP_S and not has_unit:
        yield f"Any time without a unit in {source} was taken for seconds."
