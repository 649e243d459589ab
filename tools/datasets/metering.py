"""Files that stop at a limit, and the cost of compressed streams."""

import bz2
import gzip
import io
import lzma
import time
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from stoker.tools.evidence.dataset import Compression

_TIMED_BYTES = 4_000_000
# Below this, the time to set a decoder up would pass for the codec's.
_MIN_TIMED_BYTES = 500_000


class LimitReached(Exception):
    """A file was read past its limit. It is no OSError, which libraries would report as damage."""


class LimitedFile(io.RawIOBase):
    def __init__(self, file: BinaryIO, limit_bytes: int) -> None:
        self._file, self._left_bytes = file, limit_bytes

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left_bytes + 1))
        if len(content) > self._left_bytes:
            raise LimitReached
        self._left_bytes -= len(content)
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()


class _ZlibFile(io.RawIOBase):
    """A zlib stream as a file, which TFRecord needs and the standard library lacks."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._decoder = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content and not self._decoder.eof:
            stored = self._decoder.unconsumed_tail or self._file.read(65536)
            content = self._decoder.decompress(stored, len(buffer))
            if not stored and not content:
                raise EOFError("the compressed stream is cut short")
        buffer[: len(content)] = content
        return len(content)


class _ZstdFile(io.RawIOBase):
    """Zstandard frames as a file. The library's own reader ends in silence where one is cut."""

    def __init__(self, file: BinaryIO) -> None:
        import zstandard

        self._file, self._start_frame = file, zstandard.ZstdDecompressor().decompressobj
        self._frame: Any = None
        self._unused, self._decoded = b"", io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._decoded.readinto(buffer)):
            # Little at a time, since all that it holds comes out at once.
            stored, self._unused = self._unused or self._file.read(4096), b""
            if not stored:
                if self._frame:
                    raise EOFError("the compressed stream is cut short")
                break
            self._frame = self._frame or self._start_frame()
            self._decoded = io.BytesIO(self._frame.decompress(stored))
            if self._frame.eof:
                self._unused, self._frame = self._frame.unused_data, None
        return count


_CODECS: dict[str, tuple[tuple[bytes, ...], Callable[[Any], Any]]] = {
    "gzip": ((b"\x1f\x8b\x08",), gzip.open),
    "bzip2": ((b"BZh",), bz2.open),
    "xz": ((b"\xfd7zXZ",), lzma.open),
    "zstd": ((b"\x28\xb5\x2f\xfd",), lambda file: io.BufferedReader(_ZstdFile(file))),
    "zlib": (
        (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"),
        lambda file: io.BufferedReader(_ZlibFile(file)),
    ),
}


def codec_of(file: BinaryIO, is_plain: Callable[[bytes], bool] | None = None) -> str | None:
    """Names a file's codec by its first bytes, unless `is_plain` knows them as uncompressed."""
    head = file.read(512)
    file.seek(0)
    if is_plain and is_plain(head):
        return None
    return next((name for name, (starts, _) in _CODECS.items() if head.startswith(starts)), None)


def decompressed(file: BinaryIO, codec: str | None) -> BinaryIO:
    return cast(BinaryIO, _CODECS[codec][1](file)) if codec else file


def plain_head(head: bytes) -> bytes:
    """Returns the start of a file, as it is once decompressed."""
    file = io.BytesIO(head)
    try:
        return decompressed(file, codec_of(file)).read(512)
    except Exception:  # each codec has errors of its own
        return head


def stream_compression(file: BinaryIO, codec: str) -> Compression:
    stored = io.BytesIO(file.read(_TIMED_BYTES))
    file.seek(0)
    stream, decoded_bytes, began_s = decompressed(stored, codec), 0, time.process_time()
    try:
        while decoded_bytes < 8 * _TIMED_BYTES and (piece := stream.read(65536)):
            decoded_bytes += len(piece)
    except EOFError:  # only the start was fetched
        pass
    return Compression(
        codec=codec,
        ratio=decoded_bytes / stored.tell() if decoded_bytes else None,
        decoded_bytes_per_s=decoding_speed(decoded_bytes, began_s),
    )


def decoding_speed(decoded_bytes: float, began_cpu_s: float) -> float | None:
    spent_s = time.process_time() - began_cpu_s
    return decoded_bytes / spent_s if spent_s and decoded_bytes >= _MIN_TIMED_BYTES else None
