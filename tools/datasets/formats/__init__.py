"""The data formats, a module for each, and the one shape that all give their samples.

A module here defines a subclass of `Shard`. A sample is named fields of bytes.
"""

import base64
import importlib
import io
import json
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO, ClassVar, Literal, Self, cast

import numpy as np

from stoker.tools.datasets.metering import LimitedFile
from stoker.tools.datasets.store import Store
from stoker.tools.errors import require
from stoker.tools.evidence.dataset import Chunking, Compression, Images

Sample = dict[str, bytes]
# Where the sample came from. For a folder of files this path often holds the label.
ID_FIELD = "stoker_id"


class NumberList(bytes):
    """A list of numbers, such as tokens, as a .npy file. A format with lists stores it as one."""


def make_sample(origin: str, fields: Iterable[tuple[str, object]]) -> Sample:
    """Returns the fields as bytes, under names that suit every format. A pickle stays unopened."""
    sample = {ID_FIELD: _text(origin)}
    for name, value in fields:
        if value is None:
            continue
        suffix, content = encode_field(value)
        name = _plain_name(name) + suffix
        while name in sample:
            name += "_"
        sample[name] = content
    return sample


def flattened(row: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields a row's fields with structs opened, as Hugging Face stores an image in one."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def sample_bytes(sample: Sample) -> int:
    return sum(map(len, sample.values()))


def looks_pickled(content: bytes) -> bool:
    return content[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") and (
        content.endswith(b".")
    )


# Both are cached, so that a race does not charge the original for them.
@lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9_.]", "_", name.lower()).strip("_.")[:60] or "data"


@lru_cache(maxsize=4096)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def encode_field(value: object) -> tuple[str, bytes]:
    if isinstance(value, bytes):
        return "", bytes(value)
    if isinstance(value, str):
        return ".txt", _text(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return ".npy", _npy_header(value.dtype, value.shape) + value.tobytes()
    if isinstance(value, list) and (kinds := set(map(type, value))) in ({int}, {float}, set()):
        with suppress(OverflowError):
            array = np.array(value, np.float64 if float in kinds else np.int64)
            return ".npy", NumberList(encode_field(array)[1])
    return ".json", json.dumps(value, default=_jsonable).encode()


def _jsonable(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _text(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JSON can hold half of a surrogate pair
        return text.encode(errors="surrogatepass")


@dataclass(frozen=True)
class ShardFacts:
    """What one shard's headers say of its samples, and of how they are stored."""

    samples: float | None
    # False where `samples` was scaled up from the file's start.
    exact: bool = True
    pieces: int = 1
    chunking: Chunking | None = None
    compression: Compression | None = None
    # Set where images are stored as plain arrays, whose shape says all.
    images: Images | None = None
    # False where samples are plain numbers, so that reading some would show nothing.
    may_hold_media: bool = True
    gaps: list[str] = field(default_factory=list)


class Shard(ABC):
    """One open file of a data set. Damage may raise anything."""

    format: ClassVar[str]
    access: ClassVar[Literal["index", "stream"]]
    suffixes: ClassVar[tuple[str, ...]]
    libraries: ClassVar[tuple[str, ...]] = ()
    # The names of files in this format that only repeat the data.
    by_products: ClassVar[re.Pattern[str] | None] = None

    def __init__(self, store: Store, name: str, limit_bytes: int | None = None) -> None:
        require(f"Reading {self.format}", *self.libraries)
        self.store, self.name, self._limit_bytes = store, name, limit_bytes
        self.closing = ExitStack()

    @staticmethod
    @abstractmethod
    def recognises(head: bytes) -> bool:
        """Whether a file that starts so, once decompressed, is of this format."""

    @abstractmethod
    def facts(self, budget_bytes: int) -> ShardFacts:
        """Reads about that much, at most."""

    @abstractmethod
    def samples(self) -> Iterator[Sample]: ...

    def whole_samples(self) -> Iterator[Sample]:
        """Returns the samples for a conversion. Raises `Unpaired` if they may lack their labels."""
        return self.samples()

    def sample_at(self, index: int) -> Sample:
        """Returns the sample at that place of `samples()`, in a format that is read by index."""
        raise TypeError(f"{self.format} is read as a stream")

    def open_file(self) -> BinaryIO:
        file = self.store.open(self.name)
        if self._limit_bytes is not None:
            file = cast(BinaryIO, LimitedFile(file, self._limit_bytes))
        return self.closing.enter_context(file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.close()


def all_formats() -> list[type[Shard]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Shard.__subclasses__(), key=lambda each: each.format)
