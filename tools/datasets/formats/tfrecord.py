"""Records framed by a length and two checksums, which the `tfrecord` package does not check."""

import struct
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np

from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, make_sample
from stoker.tools.datasets.metering import codec_of, decompressed, stream_compression

_HEADER = struct.Struct("<QI")
_FRAME_BYTES = _HEADER.size + 4
_MAX_RECORDS = 5000
# Protocol buffers can be no larger.
_MAX_RECORD_BYTES = 2**31


class TfRecordShard(Shard):
    format = "tfrecord"
    access = "stream"
    suffixes = (".tfrecord", ".tfrecords", ".tfrec", ".tfrecord.gz", ".tfrecords.gz")
    libraries = ("crc32c", "tfrecord")

    @staticmethod
    def recognises(head: bytes) -> bool:
        if len(head) < _FRAME_BYTES:
            return False
        if find_spec("crc32c"):
            return _is_header(head)
        # Enough to name the missing extra: a likely length, then how an Example starts.
        length, checksum = _HEADER.unpack_from(head)
        return 0 < length < _MAX_RECORD_BYTES and checksum > 0xFFFF and head[12] in b"\x0a\x12"

    def facts(self, budget_bytes: int) -> ShardFacts:
        file, size_bytes = self.open_file(), self.store.size_bytes(self.name)
        codec = codec_of(file, _is_header)
        compression = stream_compression(file, codec) if codec else None
        stream = decompressed(file, codec)
        plain_bytes = size_bytes * ((compression and compression.ratio) or 1)
        records = seen_bytes = 0
        while (length := _next_length(stream)) is not None:
            if records >= _MAX_RECORDS or seen_bytes + length > budget_bytes:
                if codec or self.store.in_bucket or records >= _MAX_RECORDS:
                    mean_bytes = (seen_bytes + length + _FRAME_BYTES) / (records + 1)
                    return ShardFacts(
                        plain_bytes / mean_bytes, exact=False, compression=compression
                    )
                if stream.seek(length + 4, 1) > size_bytes:
                    raise ValueError("it is cut short inside a record")
            else:
                _record(stream, length)
            records, seen_bytes = records + 1, seen_bytes + length + _FRAME_BYTES
        return ShardFacts(records, compression=compression)

    def samples(self) -> Iterator[Sample]:
        file = self.open_file()
        stream, number = decompressed(file, codec_of(file, _is_header)), 0
        while (length := _next_length(stream)) is not None:
            yield make_sample(f"{self.name}/{number}", _fields(_record(stream, length)))
            number += 1


def _next_length(stream: BinaryIO) -> int | None:
    if not (header := stream.read(_HEADER.size)):
        return None
    if len(header) < _HEADER.size:
        raise ValueError("it is cut short inside a record")
    length = int.from_bytes(header[:8], "little")
    if not _is_header(header) or length > _MAX_RECORD_BYTES:
        raise ValueError("a record's length fails its checksum")
    return length


def _is_header(head: bytes) -> bool:
    return int.from_bytes(head[8:12], "little") == _masked_checksum(head[:8])


def _record(stream: BinaryIO, length: int) -> bytes:
    record, checksum = stream.read(length), stream.read(4)
    if len(checksum) < 4:
        raise ValueError("it is cut short inside a record")
    if int.from_bytes(checksum, "little") != _masked_checksum(record):
        raise ValueError("a record fails its checksum")
    return record


def _masked_checksum(content: bytes) -> int:
    from crc32c import crc32c

    checksum = crc32c(content)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _fields(record: bytes) -> list[tuple[str, object]]:
    """Returns an Example's features. Any other record, even a SequenceExample, is kept whole."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet
    from tfrecord.example_pb2 import Example

    try:
        example = Example.FromString(record)
    except DecodeError:
        return [("record", record)]
    if len(UnknownFieldSet(example)) or not example.features.feature:
        return [("record", record)]
    return [(name, _value(feature)) for name, feature in sorted(example.features.feature.items())]


def _value(feature: Any) -> object:
    match feature.WhichOneof("kind"):
        case "bytes_list":
            values = list(feature.bytes_list.value)
            return values[0] if len(values) == 1 else values
        case "float_list":
            return np.array(feature.float_list.value, np.float32)
        case "int64_list":
            return np.array(feature.int64_list.value, np.int64)
    return None
