"""Reads a table's log without replaying it: its version, checkpoint and rate of growth."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

import msgspec

from stoker.tools.datasets.delta.places import GROWTH_COMMITS, Place
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import Growth

_COMMIT = re.compile(r"(\d{20})\.json")
# In one file, in numbered parts, or named by a UUID and pointing to sidecars.
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[\w-]{36})?\.(parquet|json)")
_SIDECAR = re.compile(r"_sidecars/\w[\w.-]*")
_READING_LIMIT_S = 4.0
_READING_LIMIT_BYTES = 100_000_000

_MIN_COMMITS = 3
_MIN_SPAN_S = 1
# A start that is this short, and doubles the rate, was a backfill.
_START_SHARE = 0.1
GROWTH_UNKNOWN = (
    f"Growth is not known: it takes {_MIN_COMMITS} recent commits that change data, "
    f"with timestamps at least {_MIN_SPAN_S} s apart from first to last."
)


class _Deletions(msgspec.Struct):
    cardinality: int


class FileAction(msgspec.Struct, rename="camel"):
    path: str
    data_change: bool = True
    size: int | None = None
    stats: str | None = None
    deletion_vector: _Deletions | None = None


class _CommitInfo(msgspec.Struct, rename="camel"):
    timestamp: float | None = None
    in_commit_timestamp: float | None = None
    operation: str | None = None


class _Action(msgspec.Struct, rename="camel"):
    add: FileAction | None = None
    remove: FileAction | None = None
    commit_info: _CommitInfo | None = None


@dataclass(frozen=True)
class Commit:
    # Since 1970. A writer need not record it.
    time_s: float | None
    operation: str | None
    added: list[FileAction]
    removed: list[FileAction]


class DamagedLog(StokerError):
    def __init__(self, root: str, problem: str) -> None:
        super().__init__(
            f"The log of the Delta Lake table {root} is damaged: {problem}. "
            "Restore _delta_log from a copy, or write the table again."
        )


class Log:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._sizes = place.list_log()
        self._commits = {int(m[1]): m[0] for m in map(_COMMIT.fullmatch, self._sizes) if m}
        checkpoints = dict(self._checkpoints())
        self.checkpoint_version = max(checkpoints, default=None)
        self._checkpoint = checkpoints[max(checkpoints)] if checkpoints else []
        self._first_replayed = 0 if self.checkpoint_version is None else self.checkpoint_version + 1
        self.version = max(self._commits, default=self.checkpoint_version)

    def commits_since_checkpoint(self) -> int:
        """Raises if the log cannot be replayed from there."""
        if self.version is None:
            raise StokerError(
                f"The Delta Lake table {self._place.root} has no commits in _delta_log. "
                "Check that its first write finished, or that it was copied whole."
            )
        replayed = range(self._first_replayed, self.version + 1)
        if (missing := next((n for n in replayed if n not in self._commits), None)) is not None:
            raise DamagedLog(self._place.root, f"commit {missing} is missing")
        return len(replayed)

    def needed_files(self) -> dict[str, int]:
        """Returns the size of each file that a reader fetches to open the newest version."""
        names = [name for version, name in self._commits.items() if version >= self._first_replayed]
        names += self._checkpoint
        if self.checkpoint_version in self._commits:
            names.append(self._commits[self.checkpoint_version])
        if self._checkpoint:
            names += filter(_SIDECAR.fullmatch, self._sizes)
        return {name: self._sizes[name] for name in names}

    def newest_commits(self) -> list[Commit]:
        """Returns the commits, newest first and with none skipped, up to a limit."""
        newest = self.version or 0
        sizes, left_bytes = {}, _READING_LIMIT_BYTES
        versions = range(newest, newest - GROWTH_COMMITS, -1)
        for version in takewhile(self._commits.__contains__, versions):
            name = self._commits[version]
            if (left_bytes := left_bytes - self._sizes[name]) < 0:
                break
            sizes[name] = self._sizes[name]
        commits, deadline_s = [], time.monotonic() + _READING_LIMIT_S
        for name, content in zip(sizes, self._place.read_log(sizes), strict=True):
            try:
                commits.append(_commit(content))
            except (ValueError, msgspec.DecodeError) as error:
                if int(name.partition(".")[0]) < self._first_replayed:
                    break  # no reader of the newest version needs it
                raise DamagedLog(self._place.root, f"{name} is no commit ({error})") from error
            if time.monotonic() > deadline_s:
                break
        return commits

    def _checkpoints(self) -> Iterator[tuple[int, list[str]]]:
        """Yields the version and files of each checkpoint whose parts are all written."""
        parts: dict[tuple[int, int], list[str]] = defaultdict(list)
        for match in filter(None, map(_CHECKPOINT.fullmatch, self._sizes)):
            parts[int(match[1]), int(match[2] or 1)].append(match[0])
        return ((version, names) for (version, n), names in parts.items() if len(names) >= n)


def _commit(content: bytes) -> Commit:
    if not (actions := msgspec.json.Decoder(_Action).decode_lines(content)):
        raise ValueError("it is empty")
    info = next((each.commit_info for each in actions if each.commit_info), _CommitInfo())
    time_ms = info.in_commit_timestamp or info.timestamp
    return Commit(
        time_s=time_ms / 1000 if time_ms else None,
        operation=info.operation,
        added=[each.add for each in actions if each.add],
        removed=[each.remove for each in actions if each.remove],
    )


class _Statistics(msgspec.Struct, rename="camel"):
    num_records: int | None = None


def growth_of(commits: list[Commit]) -> Growth | None:
    """Returns the table's growth over commits, given oldest first, without an opening backfill."""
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
    """Returns the net rates of these commits. The first only starts the clock."""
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
