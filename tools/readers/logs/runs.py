"""Splits a table's training rows into runs and ranks, and adds up each one's steps."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from stoker.tools.evidence.readings import LogColumns
from stoker.tools.readers.logs.fields import POSITION, RUNNING_MEAN, Role
from stoker.tools.readers.logs.table import CLOCK, IS_EVALUATION, Row, Table

# Windowed means still hold the first batch, which waits for the workers to start.
_WARM_UP_STEPS = 20
# By now that batch is a small part of a running mean; sooner, if the latest wait bears it out.
_SETTLED_STEPS = 500
_CONFIRMED_STEPS = 100

_DAY_S = 86400


class Line(NamedTuple):
    epoch: float
    step: float | None
    time_s: float
    data_s: float
    # Since the epoch began.
    mean_time_s: float | None
    mean_data_s: float | None
    # How many rows of evaluation came before it.
    evaluations: int


class Totals(NamedTuple):
    steps: int
    time_s: float
    wait_s: float
    # How many lines stand for those steps, where no running mean covers the steps between them.
    lines: int | None = None

    @property
    def step_ms(self) -> float:
        return 1000 * self.time_s / max(self.steps, 1)

    @property
    def wait_share(self) -> float:
        return self.wait_s / (self.time_s or 1)


def totals_of(lines: Sequence[Line]) -> Totals:
    epochs = _epochs(lines)
    spans = int(sum((epoch[-1].step or 0) - (epoch[0].step or 0) for epoch in epochs))
    has_every_step = _WARM_UP_STEPS < spans < len(lines)
    means = None if has_every_step else _from_running_means(epochs)
    return means or _from_each_line(epochs, spans, has_every_step)


def _epochs(lines: Sequence[Line]) -> list[list[Line]]:
    """Splits the lines where the counter starts again, and order each part by that counter."""
    epochs = [[lines[0]]]
    for before, line in pairwise(lines):
        step, step_before = line.step or 0, before.step or 0
        if step < step_before / 2 or (line.epoch > before.epoch and step <= step_before):
            epochs.append([])
        epochs[-1].append(line)
    return [sorted(each, key=lambda line: line.step or 0) for each in epochs]


def _from_running_means(epochs: Sequence[Sequence[Line]]) -> Totals | None:
    """Returns totals from the running means, which also cover the steps that no line shows."""
    if any(None in line for epoch in epochs for line in epoch):
        return None
    counts_from_zero = any(epoch[0].step == 0 for epoch in epochs)

    def so_far(line: Line) -> tuple[float, float, float]:
        steps = (line.step or 0) + counts_from_zero
        return steps, steps * (line.mean_time_s or 0), steps * (line.mean_data_s or 0)

    ends = [so_far(epoch[-1]) for epoch in epochs]
    warm_up = so_far(epochs[0][0])
    steps, total_s, wait_s = (sum(end[n] for end in ends) - warm_up[n] for n in range(3))
    # In an excerpt from late in an epoch, that difference is mostly the means' rounding.
    first, last = epochs[0][0], epochs[-1][-1]
    is_settled = math.isclose(first.mean_time_s or 0, last.mean_time_s or 0, rel_tol=0.05)
    least = _CONFIRMED_STEPS if 2 * last.data_s >= (last.mean_data_s or 0) else _SETTLED_STEPS
    if is_settled and warm_up[0] >= least and 0.001 * warm_up[0] > 0.02 * total_s:
        steps, total_s, wait_s = steps + warm_up[0], total_s + warm_up[1], wait_s + warm_up[2]
    # The means are rounded, which can leave a wait of nothing a little below zero.
    rounding_s = 0.001 * (steps + 2 * warm_up[0])
    return Totals(int(steps), total_s, max(wait_s, 0)) if total_s > rounding_s > -wait_s else None


def _from_each_line(epochs: Sequence[Sequence[Line]], spans: int, has_every_step: bool) -> Totals:
    """Returns totals from the lines. An epoch's first, which waits for workers, counts once."""
    first, *later = epochs
    opened = [len(each) > 1 and (each[0].step or 0) <= 1 for each in later]
    openings = [each[0] for each, is_opened in zip(later, opened, strict=True) if is_opened]
    openings = [line for line in openings if line.step is not None]
    rest = [line for each, skip in zip(later, opened, strict=True) for line in each[skip:]]
    lines = [*first[1:], *rest]
    warm = [*_warm(first[1:]), *(rest if has_every_step else _warm(rest))]
    lines = warm if len(warm) >= 5 else lines
    # A few lines are weak evidence, however many steps lie between them.
    steps = max(spans, len(lines)) if len(lines) >= 3 else len(lines)
    lines = lines or [*first]
    time_s = statistics.fmean([line.time_s for line in lines]) * max(steps, 1)
    data_s = statistics.fmean([line.data_s for line in lines]) * max(steps, 1)
    return Totals(
        steps + len(openings),
        time_s + sum(line.time_s for line in openings),
        data_s + sum(line.data_s for line in openings),
        sum(map(len, epochs)),
    )


def _warm(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.step is None or line.step >= _WARM_UP_STEPS]


Run = dict[int | None, Sequence[Line]]


def runs_of(table: Table, columns: LogColumns) -> list[Run]:
    """Splits a log where training goes back, further than ranks that print out of turn do."""
    runs: list[dict[int | None, list[Line]]] = [defaultdict(list)]
    reached: dict[int | None, list[tuple[float, float]]] = defaultdict(list)
    # Where no epoch is logged, such a counter starts again with each.
    counts_batches = columns.counter == POSITION or "batch" in (columns.counter or "").lower()
    may_restart = columns.epoch or not counts_batches
    for row, line in lines_of(table, columns):
        rank = int(row[columns.rank]) if columns.rank in row else None
        place, places = (line.epoch, line.step or 0), reached[rank]
        if may_restart and len(places) > 2 and place < places[-3] and place[1] <= places[-1][1]:
            runs.append(defaultdict(list))
            reached.clear()
        elif not places or place > places[-1]:
            places.append(place)
        runs[-1][rank].append(line)
    cleaned = _between_timestamps if columns.step == CLOCK else _own_steps
    return [{rank: own for rank in run if (own := cleaned(run[rank]))} for run in runs]


def lines_of(
    table: Table, columns: LogColumns, of_evaluation: bool = False
) -> Iterator[tuple[Row, Line]]:
    """Yields the timed rows of training, or of evaluation, each with what it says."""
    step, wait, counter = columns.step or "", columns.wait or "", columns.counter or ""
    is_percent, is_work = table.roles.get(wait) is Role.WAIT_PERCENT, table.roles[step] is Role.WORK
    mean_step, mean_wait = step + RUNNING_MEAN, wait + RUNNING_MEAN
    needed = set(filter(None, [step, wait, not of_evaluation and counter]))
    epoch, evaluations = 0.0, 0
    for row in table.rows:
        evaluations += IS_EVALUATION in row
        if (IS_EVALUATION in row) != of_evaluation:
            continue
        epoch = row.get(columns.epoch or "", epoch) // 1
        if needed <= row.keys():
            data_s = row.get(wait, 0) * (row[step] / 100 if is_percent else 1)
            time_s = row[step] + data_s * is_work
            means_s = None if is_work else row.get(mean_step), row.get(mean_wait) if wait else 0
            yield row, Line(epoch, row.get(counter), time_s, data_s, *means_s, evaluations)


def _own_steps(lines: Sequence[Line]) -> Sequence[Line]:
    """Leaves out each line whose times may hold a validation. A new epoch starts its clock anew."""
    clean = [
        line
        for before, line in pairwise([lines[0], *lines])
        if line.evaluations == before.evaluations or line.epoch != before.epoch
    ]
    lines = clean if 2 * len(clean) > len(lines) else lines
    with_means = [line for line in lines if line.mean_time_s and line.mean_data_s is not None]
    lines = with_means if 2 * len(with_means) > len(lines) else lines  # the rest are cut off
    return _longest_waits(lines)


def _longest_waits(lines: Sequence[Line]) -> Sequence[Line]:
    """Keeps the slowest of ranks that all log each step without a label."""
    if len(lines) < 2 or lines[0].step is None or lines[0][:2] != lines[1][:2]:
        return lines
    steps = [[*same] for _, same in groupby(lines, key=lambda line: line[:2])]
    times_s = ([line.time_s for line in same] for same in steps)
    # Ranks wait for each other, so their steps take alike. Accumulated batches do not.
    if statistics.median(min(each) / (max(each) or 1) for each in times_s) < 0.8:
        return lines
    return [max(same, key=lambda line: line.mean_data_s or line.data_s) for same in steps]


def _between_timestamps(lines: Sequence[Line]) -> Sequence[Line]:
    """Turns each line's time of day into the time of a step since the line before."""
    paced = []
    for before, line in pairwise(lines):
        steps = (line.step or 0) - (before.step or 0)
        seconds = (line.time_s - before.time_s) % _DAY_S
        if steps > 0 and seconds < _DAY_S / 2 and line.evaluations == before.evaluations:
            paced.append(line._replace(time_s=seconds / steps))
    return paced
