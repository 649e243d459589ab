"""Inspects a table step by step, so that a failure keeps what the steps before it found."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from stoker.tools.datasets.delta.log import GROWTH_UNKNOWN, Log, growth_of
from stoker.tools.datasets.delta.places import LOG, BucketPlace, Place, address_of
from stoker.tools.datasets.delta.snapshot import LiveStore, Unsupported, open_snapshot, scan
from stoker.tools.datasets.formats.parquet import ParquetShard
from stoker.tools.datasets.inspection import inspect
from stoker.tools.datasets.recognition import Selection
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import DELTA_LAKE, DatasetEvidence, DeltaTable, Layout, LiveFiles
from stoker.tools.storage.objects import CapReached

_UNOPENED = f"The {DELTA_LAKE} log was not replayed, so the live files are not known."
_COPIED = (
    "The time to open is that of fetching the log once and replaying a copy. deltalake's own "
    "client was not timed, and may take two or three times as long."
)

_OPENING_LIMIT_S = 20
# Its requests cannot be counted. deltalake 1.7 fetches each file twice, and lists the log.
_FETCHES_OF_A_FILE = 4
_OTHER_REQUESTS = 100


class TableInspection:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._delta = DeltaTable(root=place.root, storage_options=place.storage_options)
        self._layout = Layout(
            path=place.root,
            format=ParquetShard.format,
            access="stream",
            in_bucket=isinstance(place, BucketPlace),
            table=DELTA_LAKE,
            all_files_known=False,
            listed_files=None,
            inspected_files=0,
            median_file_bytes=None,
        )
        self._gaps: list[str] = []
        if place.inside and LOG not in place.inside:
            self._gaps.append(f"{place.inside} is part of a table, which was judged as a whole.")
        if not address_of(place.root):
            self._gaps.append("deltalake would misread the table's path, so no code is given.")
        # Set once there are rows that a race could read.
        self.rows: Selection | None = None

    def steps(self) -> Iterator[DatasetEvidence]:
        try:
            log = Log(self._place)
            self._read_log(log)
            yield self._evidence()  # replaying a very long log may outlast the wait for a word
            self._read_files(log)
            # Last, as it takes much of what is left of a bucket's cap.
            if isinstance(self._place, BucketPlace) and (open_s := _time_opening(self._place, log)):
                self._record(open_s=open_s, open_is_estimated=False)
        except StokerError as error:
            features = error.features if isinstance(error, Unsupported) else []
            self._record(problem=str(error), unsupported_features=features)
        yield self._evidence()

    def _read_log(self, log: Log) -> None:
        self._record(version=log.version, checkpoint_version=log.checkpoint_version)
        self._record(commits_since_checkpoint=log.commits_since_checkpoint())
        self._record(growth=(found := growth_of(log.newest_commits()[::-1])))
        if not found:
            self._gaps.append(GROWTH_UNKNOWN)
        elif found.rows_per_s is None or found.bytes_per_s is None:
            self._gaps.append("Growth is known in part: the log does not count every file changed.")
        if found and found.may_be_one_load:
            self._gaps.append("Growth was seen for under a minute, so it may be that of one load.")

    def _read_files(self, log: Log) -> None:
        snapshot = open_snapshot(self._place, log)
        files = snapshot.sizes()
        self._record(
            open_s=snapshot.open_s,
            open_is_estimated=self._layout.in_bucket,
            files=files,
            partitions=snapshot.partitions(),
            unwritable_features=snapshot.unwritable_features,
        )
        if snapshot.unsupported_features:
            self._gaps.append("No rows were read, so the scan rate is not known.")
            raise Unsupported(self._place.root, snapshot.unsupported_features)
        store = LiveStore(self._place, snapshot.files)
        if outside := files.count - len(store.names):
            self._gaps.append(f"Live files outside the table's folder ({outside:,}) were not read.")
        if store.names:
            self._read_rows(store, is_whole=not outside)

    def _read_rows(self, store: LiveStore, is_whole: bool) -> None:
        scanned, damage = scan(store)
        self._record(scan=scanned)
        if not scanned:
            self._gaps.append("No rows could be read within the limits, so no scan was timed.")
        selection = Selection(store, ParquetShard, ParquetShard.format, store.names)
        evidence = inspect(selection)
        layout = evidence.layout
        by_file = {each.file: each for each in [*layout.damage, *damage]}
        opened = max(layout.inspected_files, (scanned.files if scanned else 0), len(by_file))
        self._layout = replace(layout, damage=list(by_file.values()), inspected_files=opened)
        if not is_whole:
            self._layout = replace(self._layout, samples=None, pieces=None)
        self._gaps += evidence.gaps
        self.rows = selection

    def _record(self, **facts: Any) -> None:
        self._delta = replace(self._delta, **facts)

    def _evidence(self) -> DatasetEvidence:
        layout, files = replace(self._layout, delta=self._delta), self._delta.files
        if files is None:
            return DatasetEvidence(layout=layout, gaps=[*self._gaps, _UNOPENED])
        gaps = self._gaps + [_COPIED] * self._delta.open_is_estimated
        return DatasetEvidence(layout=_with_totals(layout, files), gaps=gaps)


def _with_totals(layout: Layout, files: LiveFiles) -> Layout:
    """Returns the layout with the log's exact totals, in place of those that were scaled up."""
    exact = {"total_bytes"} if files.rows is None else {"total_bytes", "samples"}
    return replace(
        layout,
        all_files_known=True,
        listed_files=files.count,
        median_file_bytes=files.median_bytes if files.count else None,
        total_bytes=files.total_bytes,
        samples=layout.samples if files.rows is None else files.rows,
        estimated=[name for name in layout.estimated if name not in exact],
    )


def _time_opening(place: BucketPlace, log: Log) -> float | None:
    """Returns the seconds that deltalake's own client takes to open a table on S3, as a job would.

    None where it may pass the cap, fails or takes too long. The caller has an estimate.
    """
    import deltalake

    address, options = address_of(place.root), place.bucket.deltalake_options(with_keys=True)
    if not (address and options):
        return None
    sizes = log.needed_files()
    try:
        place.bucket.charge(
            _FETCHES_OF_A_FILE * sum(sizes.values()),
            requests=_FETCHES_OF_A_FILE * len(sizes) + _OTHER_REQUESTS,
        )
    except CapReached:
        return None
    times_s = []

    def open_table() -> None:
        with suppress(Exception):  # it raises plain Exception too
            began_s = time.monotonic()
            deltalake.DeltaTable(address, storage_options={**options, "max_retries": "0"})
            times_s.append(time.monotonic() - began_s)

    place.say("Opening the table with deltalake's own client")
    thread = threading.Thread(target=open_table, daemon=True)
    thread.start()
    thread.join(_OPENING_LIMIT_S)
    return times_s[0] if times_s else None
