"""JSON Lines, plain or compressed: a sample on each line."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, flattened, make_sample
from stoker.tools.datasets.metering import codec_of, decompressed, stream_compression

_MAX_LINE_BYTES = 256_000_000
_MAX_COUNTED_BYTES = 16_000_000
_ENDINGS = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")
_TWO_OBJECTS = re.compile(rb'(?:\xef\xbb\xbf)?\{ ?"[^\n]*\}\r?\n\{')


class JsonlShard(Shard):
    format = "jsonl"
    access = "stream"
    # C4 and Dolma name their shards .json.gz.
    suffixes = (
        *(name + ending for name in (".jsonl", ".ndjson") for ending in _ENDINGS),
        *(".json" + ending for ending in _ENDINGS[1:]),
    )

    @staticmethod
    def recognises(head: bytes) -> bool:
        return _TWO_OBJECTS.match(head) is not None

    def facts(self, budget_bytes: int) -> ShardFacts:
        file = self.open_file()
        codec = codec_of(file)
        compression = stream_compression(file, codec) if codec else None
        plain_bytes = self.store.size_bytes(self.name) * ((compression and compression.ratio) or 1)
        facts = ShardFacts(None, compression=compression, may_hold_media=False)
        rows, is_named = 0, re.search(r"\.(jsonl|ndjson)", self.name.lower())
        try:
            for rows, (seen_bytes, _) in enumerate(_rows(decompressed(file, codec)), 1):
                if seen_bytes > min(budget_bytes, _MAX_COUNTED_BYTES) and (rows > 1 or is_named):
                    return replace(
                        facts, samples=rows * max(plain_bytes / seen_bytes, 1), exact=False
                    )
        except ValueError:
            if rows:
                raise
            is_named = None  # not even its first line is a value
        if rows > 1 or is_named:
            return replace(facts, samples=rows)
        return replace(facts, gaps=[f"Stoker does not read {self.name}, which is not JSON Lines."])

    def samples(self) -> Iterator[Sample]:
        file = self.open_file()
        for number, (_, row) in enumerate(_rows(decompressed(file, codec_of(file)))):
            yield make_sample(f"{self.name}/{number}", flattened(row))


def _rows(stream: BinaryIO) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields each line's fields, after the number of bytes up to its end."""
    if isinstance(stream, io.RawIOBase):  # it would read lines a byte at a time
        stream = io.BufferedReader(stream)
    end_bytes = 0
    for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_BYTES), b""), 1):
        end_bytes += len(line)
        if len(line) == _MAX_LINE_BYTES:
            raise NotImplementedError(f"line {number} is over {_MAX_LINE_BYTES // 10**6} MB")
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError:
                raise ValueError(f"line {number:,} is not valid JSON") from None
            yield end_bytes, row if isinstance(row, dict) else {"data": row}
