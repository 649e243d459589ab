"""Parquet files. Their footers say nearly everything."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, flattened, make_sample
from stoker.tools.datasets.metering import decoding_speed
from stoker.tools.evidence.dataset import Chunking, Compression

_MAX_GROUPS = 200
_BATCH_ROWS = 32


class ParquetShard(Shard):
    format = "parquet"
    access = "stream"
    suffixes = (".parquet", ".parq", ".pq")
    libraries = ("pyarrow",)

    @staticmethod
    def recognises(head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def facts(self, budget_bytes: int) -> ShardFacts:
        file = self._open()
        footer = file.metadata
        numbers = range(0, footer.num_row_groups, footer.num_row_groups // _MAX_GROUPS + 1)
        groups = {n: group for n in numbers if (group := footer.row_group(n)).num_rows}
        if not groups:
            return ShardFacts(0, pieces=0)
        # The group in which the median row lies, since a file's last group is often short.
        half_rows = sum(group.num_rows for group in groups.values()) / 2
        for number in sorted(groups, key=lambda n: groups[n].num_rows):
            if (half_rows := half_rows - groups[number].num_rows) <= 0:
                break
        group = groups[number]
        columns = [group.column(n) for n in range(group.num_columns)]
        plain_bytes = sum(column.total_uncompressed_size for column in columns)
        codecs: Counter[str] = Counter()
        for column in columns:
            codecs[column.compression.lower()] += column.total_uncompressed_size
        speed = None
        if plain_bytes <= budget_bytes:  # reading it also shows damage that the footer does not
            began_s = time.process_time()
            file.read_row_group(number, use_threads=False)
            speed = decoding_speed(plain_bytes, began_s)
        [(codec, _)] = codecs.most_common(1)
        compression = Compression(
            codec=codec,
            ratio=plain_bytes / sum(column.total_compressed_size for column in columns),
            decoded_bytes_per_s=None if self.store.in_bucket else speed,
        )
        return ShardFacts(
            footer.num_rows,
            pieces=footer.num_row_groups,
            chunking=Chunking(
                unit="row group",
                sample_bytes=plain_bytes / group.num_rows,
                read_bytes=plain_bytes,
                read_factor=group.num_rows,
            ),
            compression=None if codec == "uncompressed" else compression,
            may_hold_media=any(column.physical_type == "BYTE_ARRAY" for column in columns),
        )

    def samples(self) -> Iterator[Sample]:
        file, number = self._open(), 0
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                for row in python_rows(batch):
                    yield make_sample(f"{self.name}/{number}", flattened(row))
                    number += 1

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self.open_file(),
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def python_rows(batch: Any) -> list[dict[str, object]]:
    import pyarrow as pa

    try:
        # Python's own times cannot hold nanoseconds.
        columns = [c.cast("string") if pa.types.is_temporal(c.type) else c for c in batch.columns]
        rows: list[dict[str, object]] = pa.record_batch(columns, batch.schema.names).to_pylist()
    except (ValueError, OverflowError) as error:  # the pages were read, so this is no damage
        cause = str(error).partition(". ")[0]
        raise NotImplementedError(f"a value in it has no form in Python ({cause})") from error
    return rows
