"""Arrow files, as Hugging Face Datasets saves and caches them. It maps them, and reads by index."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, flattened, make_sample
from stoker.tools.datasets.formats.parquet import python_rows

_FILE_START, _STREAM_START = b"ARROW1", b"\xff\xff\xff\xff"
_MAX_BATCHES = 2000
_BATCH_ROWS = 32


class ArrowShard(Shard):
    format = "arrow"
    access = "index"
    suffixes = (".arrow", ".feather")
    libraries = ("pyarrow",)
    # What `map` and `shuffle` leave beside the data.
    by_products = re.compile(r"(?:^|/)cache-[^/]*\.arrow$")

    @staticmethod
    def recognises(head: bytes) -> bool:
        # A stream's first message has a small length, and then its table's small offset.
        is_stream = head.startswith(_STREAM_START) and head[7:8] + head[9:12] == bytes(4)
        return head.startswith(_FILE_START) or (is_stream and any(head[4:7]))

    def facts(self, budget_bytes: int) -> ShardFacts:
        source, reader = self._open()
        rows = decoded_bytes = 0
        for number, batch in enumerate(_batches(reader), 1):
            rows, decoded_bytes = rows + batch.num_rows, decoded_bytes + batch.nbytes
            if count := getattr(reader, "num_record_batches", 0):
                read_share = number / count
            else:
                read_share = source.tell() / self.store.size_bytes(self.name)
            # A mapped stream's batches cost nothing to pass over.
            is_costly = (self.store.in_bucket or count) and decoded_bytes > budget_bytes
            if (is_costly or number == _MAX_BATCHES) and read_share < 1:
                return ShardFacts(rows / read_share, exact=False)
        return ShardFacts(rows)

    def samples(self) -> Iterator[Sample]:
        number = 0
        for batch in _batches(self._open()[1]):
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for row in python_rows(batch.slice(start, _BATCH_ROWS)):
                    yield make_sample(f"{self.name}/{number}", flattened(row))
                    number += 1

    def sample_at(self, index: int) -> Sample:
        [row] = python_rows(self._table.slice(index, 1).to_batches()[0])
        return make_sample(f"{self.name}/{index}", flattened(row))

    @cached_property
    def _table(self) -> Any:
        return self._open()[1].read_all()

    def _open(self) -> tuple[Any, Any]:
        import pyarrow as pa

        source: Any = self.open_file()
        is_file = source.read(len(_FILE_START)) == _FILE_START
        source.seek(0)
        if not self.store.in_bucket:
            source = self.closing.enter_context(pa.memory_map(str(self.store.path(self.name))))
        return source, (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)


def _batches(reader: Any) -> Iterator[Any]:
    if hasattr(reader, "num_record_batches"):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader
