"""Reads a file within limits, gzipped or not, and cleans its text into what the program printed."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

from stoker.tools.errors import StokerError
from stoker.tools.evidence.readings import LogColumns

MAX_UNPACKED_BYTES = 8 * 10**9
BLOCK_BYTES = 2**20

# Of a longer log, blocks are kept that are evenly spread over it, and its two ends.
MAX_LOG_CHARS = 16 * 10**6
BLOCK_CHARS = 16_000
# Between those ends, this many blocks that name an error are kept too.
_ERROR_BLOCKS = 100
# Short lines take longer to read than their length says, and more memory.
_LEAST_LINE_CHARS = 100
# What cannot be read in parts: a profile in JSON or cProfile's own format, or a report.
MAX_WHOLE_BYTES = 200 * 10**6

# No line of a table or a log that is read is longer, and so no pattern can take long over one.
MAX_LINE_CHARS = 2000
NUMBER = r"\d{1,15}(?:[.,]\d{1,15})?(?:[eE][-+]?\d{1,2})?"

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,300}\x07|\(B)")
_PLAIN = {"\r\n": "\n", "\r": "\n"} | dict.fromkeys("\xa0\u2007\u2009\u202f", " ")
_INVISIBLE = dict.fromkeys("\ufeff\u200b\x1a\0\b", "")
# What quoting, `docker logs -t`, `srun --label` and torchrun put before every line.
_LABELS = re.compile(
    r"(?:> ?){0,3}(?:\d{4}-\d\d-\d\dT[\d:.]+Z )?(?: {0,4}\d{1,5}: )?(?:\[[a-z]+\d+\]: ?){0,2}"
)
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,.' ]\d{3})+")


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def check_size(count_bytes: int, name: str) -> None:
    if count_bytes > MAX_UNPACKED_BYTES:
        raise StokerError(
            f"{name} is over the limit of {MAX_UNPACKED_BYTES / 10**9:g} GB unpacked. "
            "Profile fewer steps: ten are enough."
        )


@contextmanager
def unpacked(path: Path, name: str) -> Iterator[BufferedIOBase]:
    """Faults in reading become StokerErrors, wherever in the block they come."""
    try:
        check_size(path.stat().st_size, name)
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise StokerError(f"{name} is cut off: its gzip data ends early. Copy it again.") from error
    except (zlib.error, gzip.BadGzipFile) as error:
        raise StokerError(f"{name} has damaged gzip data ({error}). Copy it again.") from error
    except OSError as error:
        raise StokerError(f"Cannot read {name}: {error.strerror}.") from error


class Log(NamedTuple):
    text: str
    # Set where the text is only a sample of the log, with the share of the log that it is.
    ends: str | None = None
    share: float = 1


def read_whole(path: Path, name: str) -> bytes:
    with unpacked(path, name) as stream:
        content = stream.read(MAX_WHOLE_BYTES + 1)
    if len(content) > MAX_WHOLE_BYTES:
        raise StokerError(
            f"{name} is over the limit of {MAX_WHOLE_BYTES // 10**6} MB for its kind."
        )
    return content


def as_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace")


def text_blocks(stream: BufferedIOBase, head: bytes) -> Iterator[str]:
    """Yields a file's text in blocks of whole lines."""
    with io.TextIOWrapper(stream, json.detect_encoding(head), "replace") as text:  # type: ignore[type-var]
        while block := text.read(BLOCK_CHARS):
            yield block + text.readline(10 * BLOCK_CHARS)


def read_log(
    path: Path,
    name: str,
    blocks_of: Callable[[BufferedIOBase], Iterator[str]],
    on_progress: Callable[[float], None],
) -> Log:
    """Goes through a log in flat memory. `on_progress` gets the share done, and may raise."""
    start: list[str] = []
    end: deque[str] = deque(maxlen=MAX_LOG_CHARS // BLOCK_CHARS // 4)
    errors: list[str] = []
    spread: list[str] = []
    stride, kept_chars, all_chars = 1, 0, 0
    with unpacked(path, name) as stream:
        on_disk = stream.fileobj if isinstance(stream, gzip.GzipFile) else stream
        for number, block in enumerate(blocks_of(stream)):
            if len(end) == end.maxlen and len(errors) < _ERROR_BLOCKS and _has_error(end[0]):
                errors.append(end[0])
            (start if 4 * all_chars < MAX_LOG_CHARS else end).append(block)
            all_chars += len(block)
            if number % stride:
                continue
            spread.append(block)
            kept_chars += _weight(block)
            if kept_chars > MAX_LOG_CHARS:
                spread, stride = spread[::2], 2 * stride
                kept_chars = sum(map(_weight, spread))
            if stride > 1:
                on_progress(done := on_disk.tell() / path.stat().st_size)  # type: ignore[union-attr]
                # From how far it has swollen so far, so that a bomb is refused early.
                check_size(int(stream.tell() / done) if stride > 4 else 0, name)
    if stride == 1:
        return Log("".join(spread))
    last = "" if spread[-1] is block else block
    text = "".join([*spread, last])
    return Log(text, "".join([*start, *errors, *end]), len(text) / all_chars)


def _has_error(block: str) -> bool:
    return "Error: " in block or "Watchdog caught" in block


def _weight(block: str) -> int:
    return max(len(block), _LEAST_LINE_CHARS * block.count("\n"))


class UnknownKind(StokerError):
    """A file is of no kind that Stoker reads. In a folder, it is passed over."""


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    # Those that the user named.
    columns: LogColumns = field(default_factory=LogColumns)

    @classmethod
    def of(cls, name: str, text: str, columns: LogColumns) -> "Document":
        text = _TERMINAL_CODE.sub("", text)
        for odd, plain in (_INVISIBLE | _PLAIN).items():
            text = text.replace(odd, plain)
        return cls(name, text, columns)

    @cached_property
    def labelled_lines(self) -> list[str]:
        return [line[:MAX_LINE_CHARS] for line in self.text.split("\n") if line.strip()]

    @cached_property
    def lines(self) -> list[str]:
        """The lines that are not blank, stripped of labels and of spaces at their ends."""
        labels = map(_LABELS.match, self.labelled_lines)
        return [line for label in labels if label and (line := label.string[label.end() :].strip())]

    @cached_property
    def _lowercase(self) -> str:
        return self.text.lower()

    def mentions(self, *patterns: str) -> bool:
        """Searches the lowercase text for any pattern. One that starts with a literal is quick."""
        return any(re.search(pattern, self._lowercase) for pattern in patterns)

    def json_objects(self, what: str) -> Iterator[Any]:
        """Yields the JSON objects that start a line, whatever stands around them."""
        end = 0
        for start in re.finditer(r'(?m)^[ \t]{0,8}(?=\{\s{0,80}")', self.text):
            if start.end() < end:
                continue
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, start.end())
            except ValueError as error:
                raise self.fault(f"is {what} that is cut off or damaged ({error})") from error
            except RecursionError as error:
                raise self.fault("nests too deeply to be read") from error
            yield value

    def skipped_rows(self, count: int) -> list[str]:
        gap = f"Rows of {self.name} that are cut off or damaged were left out: {count}."
        return [gap] if count else []

    def fault(self, cause: str) -> StokerError:
        return StokerError(f"{self.name} {cause}.")


def zeroed(line: str) -> str:
    """Returns the line with 0 for each digit, as a key to what lines of one make have in common."""
    return line.encode(errors="replace").translate(_ZEROS).decode()


def csv_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


@lru_cache(4096)
def number(word: str) -> float | None:
    """Parses a figure with a decimal point or comma. None for N/A, a dash or anything else."""
    if not re.fullmatch(NUMBER, word := word.strip()):
        return None
    value = float(word.replace(",", "."))
    return value if math.isfinite(value) else None


def whole_number(word: str) -> int | None:
    """Parses a count, whose separators can only group thousands. pandas may add ".0" to it."""
    word = word.strip().removesuffix(".0")
    digits = re.sub(r"\D", "", word) if _GROUPED.fullmatch(word) else word
    return int(digits) if re.fullmatch(r"[0-9]{1,18}", digits) else None
