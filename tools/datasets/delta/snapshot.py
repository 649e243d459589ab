"""The newest version's live files, as the deltalake library replays them."""

import os
import re
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from stoker.tools.datasets.delta.addresses import MISREAD
from stoker.tools.datasets.delta.log import DamagedLog, Log
from stoker.tools.datasets.delta.places import Place
from stoker.tools.datasets.extras import require
from stoker.tools.datasets.store import Say
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import SMALL_FILE_BYTES, LiveFiles, Partitions

# With only these, the live files hold exactly the table's rows, under the table's names.
_READABLE = {
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_WRITABLE = {
    *_READABLE,
    *("appendOnly", "changeDataFeed", "checkConstraints", "generatedColumns", "invariants"),
}
_REFUSED_FEATURE = re.compile(r"[Ff]eature '([^']+)' is not supported")
_MAX_PROBLEM_CHARS = 200


class Unsupported(StokerError):
    def __init__(self, root: str, features: list[str]) -> None:
        super().__init__(
            f"The Delta Lake table {root} uses {' and '.join(features)}, which Stoker does not "
            "read. Export a copy without that, with the engine that writes it, and name the copy."
        )
        self.features = features


class LiveFile(NamedTuple):
    name: str
    size_bytes: int
    rows: int | None
    partition: tuple[object, ...]


@dataclass(frozen=True)
class Snapshot:
    open_s: float
    files: list[LiveFile]
    partition_columns: list[str]
    unsupported_features: list[str]
    unwritable_features: list[str]

    def sizes(self) -> LiveFiles:
        sizes = sorted(file.size_bytes for file in self.files) or [0]
        small = _by_partition([file for file in self.files if file.size_bytes < SMALL_FILE_BYTES])
        return LiveFiles(
            count=len(self.files),
            total_bytes=sum(sizes),
            rows=sum(file.rows or 0 for file in self.files) if self._counts_rows else None,
            smallest_bytes=sizes[0],
            median_bytes=statistics.median_high(sizes),
            largest_bytes=sizes[-1],
            small_count=sum(map(len, small.values())),
            surplus_count=sum(len(files) - 1 for files in small.values()),
        )

    def partitions(self) -> Partitions | None:
        if not (self.partition_columns and self.files):
            return None
        groups, by_rows = _by_partition(self.files), self._counts_rows
        loads = {
            values: sum((file.rows or 0) if by_rows else file.size_bytes for file in files)
            for values, files in groups.items()
        }
        largest = max(loads, key=loads.__getitem__)
        others = sum(loads.values()) - loads[largest]
        pairs = zip(self.partition_columns, largest, strict=True)
        return Partitions(
            columns=self.partition_columns,
            count=len(groups),
            median_bytes=statistics.median_high(
                sum(file.size_bytes for file in files) for files in groups.values()
            ),
            largest="/".join(f"{name}={'null' if v is None else v}" for name, v in pairs),
            largest_share=loads[largest] / (sum(loads.values()) or 1),
            skew_factor=loads[largest] * (len(groups) - 1) / others if others else None,
        )

    @property
    def _counts_rows(self) -> bool:
        hidden = "deletionVectors" in self.unsupported_features
        return not hidden and all(file.rows is not None for file in self.files)


def open_snapshot(place: Place, log: Log, say: Say) -> Snapshot:
    require("Opening a Delta Lake table", "deltalake", "pyarrow", extra="delta")
    say("Loading deltalake")
    import deltalake
    import pyarrow

    with place.on_disk(log.needed_files(), say) as (folder, fetch_s):
        if misread := MISREAD.search(real := os.path.realpath(folder)):
            raise StokerError(
                f"deltalake cannot open a table whose path holds {misread[0]}, as {real} does. "
                "Rename that folder."
            )
        say("Replaying the table's log")
        try:
            began_s = time.monotonic()
            # A writer may have committed since the log was listed.
            table = deltalake.DeltaTable(folder, version=log.version)
            open_s = fetch_s + time.monotonic() - began_s
            actions = pyarrow.table(table.get_add_actions(flatten=True))
            metadata, protocol = table.metadata(), table.protocol()
        except Exception as error:  # it raises plain Exception too
            raise _explained(place.root, str(error).replace(folder, place.root)) from error
    unsupported = set(protocol.reader_features or ()) - _READABLE
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        unsupported.add("columnMapping")
    return Snapshot(
        open_s=open_s,
        files=_live_files(actions, metadata.partition_columns),
        partition_columns=metadata.partition_columns,
        unsupported_features=sorted(unsupported),
        unwritable_features=sorted({*unsupported, *(protocol.writer_features or ())} - _WRITABLE),
    )


def _explained(root: str, text: str) -> StokerError:
    if features := _REFUSED_FEATURE.findall(text):
        return Unsupported(root, features)
    problem = " ".join(text.split())[:_MAX_PROBLEM_CHARS].rstrip(".")
    if re.search("unsupported|not supported", problem, re.IGNORECASE):
        return Unsupported(root, [f"a protocol that deltalake refuses ({problem})"])
    if "Permission denied" in text:
        return StokerError(f"Cannot read the log of {root}: {problem}. Check its permissions.")
    return DamagedLog(root, f"deltalake cannot replay it ({problem})")


def _live_files(actions: Any, partition_columns: list[str]) -> list[LiveFile]:
    def column(name: str) -> list[Any]:
        return actions[name].to_pylist() if name in actions.column_names else [None] * len(actions)

    names = ["path", "size_bytes", "num_records", *(f"partition.{c}" for c in partition_columns)]
    return [
        LiveFile(unquote(path), size_bytes, rows, tuple(values))
        for path, size_bytes, rows, *values in zip(*map(column, names), strict=True)
    ]


def _by_partition(files: list[LiveFile]) -> dict[tuple[object, ...], list[LiveFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.partition].append(file)
    return groups
