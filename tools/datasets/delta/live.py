"""A table's live files as a store, and how fast they scan."""

import os
import random
import time
from typing import BinaryIO

from stoker.tools.datasets.damage import Damaged, reading
from stoker.tools.datasets.delta.places import BucketPlace, Place
from stoker.tools.datasets.delta.snapshot import LiveFile
from stoker.tools.datasets.metering import LimitedFile, LimitReached
from stoker.tools.datasets.store import Say, Store
from stoker.tools.evidence.dataset import DELTA_LAKE, Damage, Scan
from stoker.tools.storage.objects import CapReached, NotFound

_SCAN_LIMIT_S = 2.0
_SCAN_LIMIT_FILES = 200
_SCAN_LIMIT_BYTES = 1_000_000_000
_BUCKET_SCAN_LIMIT_BYTES = 128_000_000
_BUFFER_BYTES = 4 << 20
_BATCH_BYTES = 8_000_000


class LiveStore(Store):
    follows_log = True

    def __init__(self, place: Place, files: list[LiveFile]) -> None:
        super().__init__(place.root, place.root)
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
    """A shallow clone's log names another table's files, by whole paths or URLs."""
    return not (os.path.isabs(name) or ":/" in name or ".." in name.split("/"))


def scan(store: LiveStore, say: Say) -> tuple[Scan | None, list[Damage]]:
    """Files in random order, so that whatever fits in the limits is a fair sample."""
    import pyarrow.parquet

    left_bytes = float(_BUCKET_SCAN_LIMIT_BYTES if store.in_bucket else _SCAN_LIMIT_BYTES)
    files, rows, stored_bytes, seconds, damage = 0, 0, 0.0, 0.0, []
    deadline_s = time.monotonic() + _SCAN_LIMIT_S
    for name in random.Random(1).sample(store.names, min(len(store.names), _SCAN_LIMIT_FILES)):
        say(f"Scanning {name}")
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
