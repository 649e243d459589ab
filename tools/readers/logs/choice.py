"""Decides which of a table's columns time the steps, and which of its rows are training."""

import operator
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise

from stoker.tools.evidence.readings import LogColumns
from stoker.tools.readers.content import Document, UnknownKind
from stoker.tools.readers.logs.fields import DURATIONS, POSITION, RUNNING_MEAN, Role
from stoker.tools.readers.logs.table import CLOCK, IS_EVALUATION, IS_TRAINING, Row, Table

# Fewer rows than this may be a sentence about a log.
LEAST_ROWS = 3
_LONGEST_LIKELY_STEP_S = 100
LINE_HINT = (
    "A line needs a counter, the step's time and its wait for data, as in "
    "`step: 20 step_time: 0.52 data_time: 0.21`"
)


def choose_columns(document: Document, table: Table) -> LogColumns | None:
    """Returns the columns that time training. Raise where they are ambiguous or misleading."""
    if table.rows and (missing := table.named.keys() - {name.lower() for name in table.roles}):
        raise document.fault(f"has no column named `{min(missing)}`. {_time_names(table)}")
    rows = [row for row in table.rows if IS_EVALUATION not in row]
    waits = _candidates(table, rows, Role.WAIT_PERCENT, Role.WAIT)
    waiting = _having(rows, waits[0]) if waits else []
    is_bare = waits and waits[0].lower() == "data"
    if is_bare and all(row[waits[0]] % 1 == 0 < row[waits[0]] for row in waiting):
        waiting = []  # counts, not times
    steps = _candidates(table, waiting, Role.STEP, Role.RATE, Role.PLAIN_TIME, Role.WORK)
    # A rare time for data is a total, or that of start-up.
    is_common = steps and 4 * len(waiting) >= len(_having(rows, steps[0]))
    has_waits = len(waiting) >= LEAST_ROWS
    paced = None if is_common and has_waits else _pace_column(document, table, rows)
    if has_waits and not steps and paced in (None, CLOCK):
        raise document.fault(
            f"logs a time for data, but none that is plainly the whole step's. {_time_names(table)}"
            f". Name the step's with --step-column. {LINE_HINT}"
        )
    if paced:
        step, wait = paced, None
    elif is_common:
        step = _unambiguous(document, rows, steps, "step")
        wait = _unambiguous(document, rows, waits, "wait")
    elif not waits and _candidates(table, table.rows[LEAST_ROWS - 1 :], Role.WAIT):
        raise document.fault("times only validation or test batches, and no training step")
    else:
        return None
    timed = _having(rows, step)
    if wait and _is_total(timed, step):
        raise document.fault("logs a time that keeps growing, so it is a total and not a step's")
    if step != CLOCK:
        _mark_evaluation(timed)
        timed = [row for row in timed if IS_EVALUATION not in row]
    return LogColumns(
        source=document.name,
        step=step,
        wait=wait,
        counter=_counter_column(table, timed, step),
        epoch=next(iter(_candidates(table, rows, Role.EPOCH)), None),
        rank=_rank_column(table, timed),
    )


def _pace_column(document: Document, table: Table, rows: Sequence[Row]) -> str | None:
    """Chooses the column that gives the pace of a log without a wait, the most direct first."""
    needs_no_counter = table.named or _candidates(table, rows, Role.EPOCH)
    for role in (Role.STEP, Role.RATE, Role.CLOCK, Role.PLAIN_TIME, Role.EPOCH_TIME):
        names = _candidates(table, rows, role)
        timed = _having(rows, names[0]) if names else []
        timed = _having(timed, IS_TRAINING) if role is Role.CLOCK else timed
        if len(timed) < LEAST_ROWS or (role is not Role.CLOCK and _is_total(timed, names[0])):
            continue
        _check_not_iterator(document, table, timed, names[0])
        counter = _counter_column(table, timed, names[0])
        if role is Role.CLOCK:
            if counter and timed[0][CLOCK] != timed[-1][CLOCK]:
                return CLOCK
        elif role is Role.PLAIN_TIME and counter and statistics.median(_rises(timed, counter)) > 1:
            raise UnknownKind(
                f"{document.name} logs `{names[0]}`, which may cover one step or all since the "
                f"line before. If it is one step's, add --step-column '{names[0]}'. {LINE_HINT}."
            )
        elif counter or role is Role.EPOCH_TIME or (role is Role.STEP and needs_no_counter):
            return _unambiguous(document, rows, names, "step")
    return None


def _check_not_iterator(document: Document, table: Table, timed: Sequence[Row], name: str) -> None:
    """Refuses an iter_time that is less than its train_time. In ESPnet it is the iterator's."""
    whole = name.replace("iter_time", "train_time")
    both = [] if table.named or whole == name else _having(timed, whole)
    if both and all(row[name] < row[whole] for row in both) and not _is_total(both, whole):
        raise document.fault(
            f"logs `{name}`, which is less than `{whole}`, and so may be the wait for data. If so, "
            f"and no batches are accumulated, add --step-column '{whole}' --wait-column '{name}'"
        )


def _candidates(table: Table, rows: Sequence[Row], *roles: Role) -> list[str]:
    """Returns the user's choice, or else the common columns of the first role that has any."""
    if not set(roles).intersection(table.roles.values()):
        return []
    counts = Counter(chain.from_iterable(rows))
    names = [name for name, _ in counts.most_common() if table.roles.get(name) in roles]
    if named := [name for name in names if name.lower() in table.named]:
        return named
    common = [name for name in names if 2 * counts[name] >= counts[names[0]]]
    by_role = ([name for name in common if table.roles[name] is role] for role in roles)
    return next(filter(None, by_role), [])


def _unambiguous(document: Document, rows: Sequence[Row], names: Sequence[str], what: str) -> str:
    """Returns the first of the names, unless another would give a different answer."""
    means = [statistics.fmean(row[name] for row in rows if name in row) for name in names]
    if max(means) > 1.1 * min(means):
        raise document.fault(
            f"has several columns that may be the {what}'s time: {_listed(names)}. "
            f"Name one with --{what}-column"
        )
    return names[0]


def _counter_column(table: Table, rows: Sequence[Row], step: str) -> str | None:
    """Chooses a column that counts up in whole numbers, and so is no batch's size or time."""
    # One without a name may count samples, which a clock's time cannot be divided by.
    names = [] if step == CLOCK else _candidates(table, rows, Role.POSITION)
    # A tracker's own "step" may count its rows, or epochs.
    names += sorted(_candidates(table, rows, Role.COUNTER), key=lambda n: n == "_step")
    names.sort(key=lambda n: (n.lower() not in table.named, not re.search("n/N|global|iter", n)))
    for name in names:
        counted = _having(rows, name)
        if any(round(row[name], 6) % 1 for row in counted[:LEAST_ROWS]):
            continue
        trend = sum((rise > 0) - (rise < 0) for rise in _rises(counted, name))
        may_stand_still = name == POSITION or len(rows) < LEAST_ROWS or counted[-1][name] <= 1
        if 2 * len(counted) >= len(rows) and (trend > 0 or may_stand_still):
            return name
    return None


def _rank_column(table: Table, rows: Sequence[Row]) -> str | None:
    """Chooses a label that most rows have. One that differs on each counts something else."""
    for name in _candidates(table, rows, Role.RANK):
        ranks = [row[name] for row in rows if name in row]
        if 2 * len(set(ranks)) <= len(rows) < 2 * len(ranks):
            return name
    return None


def _mark_evaluation(timed: Sequence[Row]) -> None:
    """Marks the rows that have no loss or learning rate, where training's rows have one."""
    others = [row for row in timed if IS_TRAINING not in row]
    # Where few rows have one, it is only logged less often.
    if len(others) < 0.6 * len(timed):
        for row in others:
            row[IS_EVALUATION] = 1


def _is_total(rows: Sequence[Row], name: str) -> bool:
    """Returns whether a time is a total. It may start again with each epoch."""
    times_s = [row[name] for row in rows]
    rises = sum(map(operator.lt, times_s, times_s[1:]))
    is_no_drift = max(times_s) > 2.5 * min(times_s) or min(times_s) > _LONGEST_LIKELY_STEP_S
    return rises >= max(4, 0.75 * len(rows)) and is_no_drift


def _rises(rows: Sequence[Row], name: str) -> list[float]:
    return [later - earlier for earlier, later in pairwise(r[name] for r in rows if name in r)]


def _having(rows: Sequence[Row], name: str) -> list[Row]:
    return [row for row in rows if name in row]


def _time_names(table: Table) -> str:
    names = [n for n, role in table.roles.items() if role in DURATIONS and RUNNING_MEAN not in n]
    return f"Its times are {_listed(names)}" if names else "No time in it has a known name"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:8])
