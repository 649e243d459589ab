"""Has deltalake replay the log to find the live files, and times a scan of them."""

import os
import random
import re
import statistics
import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

from stoker.tools.datasets.delta.log import DamagedLog, Log
from stoker.tools.datasets.delta.places import MISREAD, BucketPlace, Place
from stoker.tools.datasets.metering import LimitedFile, LimitReached
from stoker.tools.datasets.pairing import grouped
from stoker.tools.datasets.store import Damaged, Store, reading
from stoker.tools.errors import StokerError, require
from stoker.tools.evidence.dataset import (
    DELTA_LAKE,
    SMALL_FILE_BYTES,
    Damage,
    LiveFiles,
    Partitions,
    Scan,
)
from stoker.tools.storage.objects import CapReached, NotFound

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
_PARTITION = attrgetter("partition")

_SCAN_LIMIT_S = 2.0
_SCAN_LIMIT_FILES = 200
_SCAN_LIMIT_BYTES = 1_000_000_000
_BUCKET_SCAN_LIMIT_BYTES = 128_000_000
_BUFFER_BYTES = 4 << 20
_BATCH_BYTES = 8_000_000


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
        small = [file for file in self.files if file.size_bytes < SMALL_FILE_BYTES]
        return LiveFiles(
            count=len(self.files),
            total_bytes=sum(sizes),
            rows=sum(file.rows or 0 for file in self.files) if self._counts_rows else None,
            smallest_bytes=sizes[0],
            median_bytes=statistics.median_high(sizes),
            largest_bytes=sizes[-1],
            small_count=len(small),
            surplus_count=len(small) - len(set(map(_PARTITION, small))),
        )

    def partitions(self) -> Partitions | None:
        if not (self.partition_columns and self.files):
            return None
        groups, by_rows = grouped(self.files, _PARTITION), self._counts_rows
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


def open_snapshot(place: Place, log: Log) -> Snapshot:
    require("Opening a Delta Lake table", "deltalake", "pyarrow", extra="delta")
    place.say("Loading deltalake")
    import deltalake
    import pyarrow

    with place.on_disk(log.needed_files()) as (folder, fetch_s):
        if misread := MISREAD.search(real := os.path.realpath(folder)):
            raise StokerError(
                f"deltalake cannot open a table whose path holds {misread[0]}, as {real} does. "
                "Rename that folder."
            )
        place.say("Replaying the table's log")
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


class LiveStore(Store):
    follows_log = True

    def __init__(self, place: Place, files: list[LiveFile]) -> None:
        super().__init__(place.root, place.root, place.say)
        self._place, self.in_bucket, self.table = place, isinstance(place, BucketPlace), DELTA_LAKE
        self._sizes = {file.name: file.size_bytes for file in files if _lies_within(file.name)}
        self.names = sorted(self._sizes)

    def size_bytes(self, name: str) -> int:
        return self._sizes[name]

    def open(self, name: str) -> BinaryIO:
        try:
            return self._place.open(name, self._sizes[name])
        except (FileNotFoundError, NotFound) as error:
            raise Damaged(self.path(name), "the log lists it, but it is missing") from error


def _lies_within(name: str) -> bool:
    """Returns whether a file is in the table's folder, as those of a shallow clone are not."""
    return not (os.path.isabs(name) or ":/" in name or ".." in name.split("/"))


def scan(store: LiveStore) -> tuple[Scan | None, list[Damage]]:
    """Times reading the rows of random files, within limits. Returns the rates and any damage."""
    import pyarrow.parquet

    left_bytes = float(_BUCKET_SCAN_LIMIT_BYTES if store.in_bucket else _SCAN_LIMIT_BYTES)
    files, rows, stored_bytes, seconds, damage = 0, 0, 0.0, 0.0, []
    deadline_s = time.monotonic() + _SCAN_LIMIT_S
    for name in random.Random(1).sample(store.names, min(len(store.names), _SCAN_LIMIT_FILES)):
        store.say(f"Scanning {name}")
        last_s = time.monotonic()
        try:
            with reading(store, name), LimitedFile(store.open(name), int(left_bytes)) as raw:
                file = pyarrow.parquet.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                row_bytes = store.size_bytes(name) / (file.metadata.num_rows or 1)
                batch_rows = min(max(int(_BATCH_BYTES / row_bytes), 1), 65_536)
                files += 1
                for batch in file.iter_batches(batch_rows, use_threads=False):
                    rows += len(batch)
                    stored_bytes += len(batch) * row_bytes
                    seconds += (now_s := time.monotonic()) - last_s
                    if (last_s := now_s) > deadline_s:
                        break
        except Damaged as error:
            damage.append(Damage(file=name, problem=error.problem))
        except (LimitReached, CapReached):
            break
        left_bytes -= store.size_bytes(name)
        if left_bytes <= 0 or time.monotonic() > deadline_s:
            break
    if not rows:
        return None, damage
    rates = {"rows_per_s": rows / seconds, "bytes_per_s": stored_bytes / seconds}
    return Scan(files=files, seconds=seconds, **rates), damage
