"""How fast a table grows, by its commits' own timestamps."""

import time
from collections.abc import Callable

import msgspec

from stoker.tools.datasets.delta.log import Commit, FileAction
from stoker.tools.evidence.dataset import Growth

_MIN_COMMITS = 3
_MIN_SPAN_S = 1
# A start that is this short, and doubles the rate, was a backfill.
_START_SHARE = 0.1
UNKNOWN = (
    f"Growth is not known: it takes {_MIN_COMMITS} recent commits that change data, "
    f"with timestamps at least {_MIN_SPAN_S} s apart from first to last."
)


class _Statistics(msgspec.Struct, rename="camel"):
    num_records: int | None = None


def growth_of(commits: list[Commit]) -> Growth | None:
    """`commits` are oldest first. A backfill at their start is no growth."""
    # A removal need not repeat its file's size or statistics.
    written = {file.path: file for each in commits for file in each.added}
    changes = [each for each in commits if _changes_data(each)]
    if not (whole := _growth_over(changes, written)):
        return None
    start_s = (changes[0].time_s or 0) + _START_SHARE * whole.span_s
    early = sum((each.time_s or 0) <= start_s for each in changes)
    later = _growth_over(changes[max(early - 1, 0) :], written)
    return later if later and (whole.bytes_per_s or 0) > 2 * abs(later.bytes_per_s or 0) else whole


def _growth_over(changes: list[Commit], written: dict[str, FileAction]) -> Growth | None:
    """The first change only starts the clock."""
    times_s = [each.time_s for each in changes if each.time_s]
    if len(times_s) < max(len(changes), _MIN_COMMITS):
        return None
    if (span_s := times_s[-1] - times_s[0]) < _MIN_SPAN_S:
        return None
    added = [file for each in changes[1:] for file in each.added if file.data_change]
    removed = [file for each in changes[1:] for file in each.removed if file.data_change]

    def rate(measure: Callable[[FileAction, FileAction], int | None]) -> float | None:
        net = 0
        for sign, files in ((1, added), (-1, removed)):
            for file in files:
                if (amount := measure(file, written.get(file.path, file))) is None:
                    return None
                net += sign * amount
        return net / span_s

    return Growth(
        commits=len(changes),
        span_s=span_s,
        idle_s=max(time.time() - times_s[-1], 0),
        bytes_per_s=rate(lambda file, as_written: file.size or as_written.size),
        rows_per_s=rate(_rows),
        files_per_s=(len(added) - len(removed)) / span_s,
    )


def _changes_data(commit: Commit) -> bool:
    files = [*commit.added, *commit.removed]
    return commit.operation != "OPTIMIZE" and any(file.data_change for file in files)


def _rows(file: FileAction, as_written: FileAction) -> int | None:
    try:
        stats = file.stats or as_written.stats or "{}"
        rows = msgspec.json.decode(stats, type=_Statistics).num_records
    except msgspec.DecodeError:
        return None
    return rows and rows - (file.deletion_vector.cardinality if file.deletion_vector else 0)
