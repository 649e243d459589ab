"""HDF5 files: arrays whose first axis counts samples, or else one small array for each sample."""

import math
import re
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from stoker.tools.datasets.formats import Sample, Shard, ShardFacts, make_sample
from stoker.tools.datasets.metering import decoding_speed
from stoker.tools.datasets.pairing import Unpaired, label_words
from stoker.tools.datasets.recognition import training_split
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import Chunking, Compression, Images

# A file with more arrays than this does not keep its samples along an axis.
_MAX_COLUMNS = 64
_MAX_BLOCK_BYTES = 256_000_000
_MIN_IMAGE_SIDE = 16
_SHUFFLE_AND_CHECKSUM_FILTERS = (2, 3)
_FILTERS = {1: "gzip", 4: "szip", 307: "bzip2", 32000: "lzf", 32001: "blosc", 32004: "lz4"}


class Hdf5Shard(Shard):
    format = "hdf5"
    access = "index"
    suffixes = (".h5", ".hdf5", ".he5")
    libraries = ("h5py",)

    @staticmethod
    def recognises(head: bytes) -> bool:
        return head.startswith(b"\x89HDF\r\n\x1a\n")

    def facts(self, budget_bytes: int) -> ShardFacts:
        if not self._columns:
            gap = "The HDF5 arrays share no sample axis, so samples and chunks were not judged."
            return ShardFacts(None, may_hold_media=False, gaps=[gap])
        main = max(self._columns.values(), key=_array_bytes)
        gaps = [f"Samples were taken to lie along the first axis of {main.name}."]
        if others := sorted(set(self._array_names(_MAX_COLUMNS)) - set(self._columns)):
            gaps.append(f"Arrays of other lengths or splits, such as {others[0]}, were not judged.")
        if self._missing_filter:
            gaps.append(self._missing_filter)
        if main.is_virtual:
            gaps.append(f"{main.name} is virtual: inspect the files that it maps for their chunks.")
        return ShardFacts(
            len(main),
            chunking=_chunking(main),
            compression=self._compression(main, budget_bytes),
            images=_images(main),
            may_hold_media=main.dtype.kind in "OSV" and not self._missing_filter,
            gaps=gaps,
        )

    def samples(self) -> Iterator[Sample]:
        """Yields the samples, reading a chunk's rows at once so that it is decompressed once."""
        if not self._columns:
            yield from map(self.sample_at, range(len(self._all_names)))
            return
        main = max(self._columns.values(), key=_array_bytes)
        rows = main.chunks[0] if main.chunks and not main.dtype.hasobject else 1
        rows = max(min(rows, _MAX_BLOCK_BYTES * len(main) // max(main.nbytes, 1)), 1)
        for start in range(0, len(main), rows):
            blocks = self._read(slice(start, start + rows))
            for row in range(min(rows, len(main) - start)):
                fields = [(name, _plain(block[row])) for name, block in blocks.items()]
                yield make_sample(f"{self.name}/{start + row}", fields)

    def whole_samples(self) -> Iterator[Sample]:
        names = training_split(self._all_names)
        rows = max(map(len, self._columns.values()), default=0)
        if not rows and len({re.sub(r"\d+", "", name) for name in names}) > 1:
            raise Unpaired(f"the arrays of {self.name}, such as {names[0]}, share no sample axis")
        unread = {name: self._file[name] for name in names if rows and name not in self._columns}
        for name in ["/", *names[:_MAX_COLUMNS]]:
            for item in (self._file[name], self._file[name].parent):
                unread |= {f"the attribute {key}": value for key, value in item.attrs.items()}
        for name, value in unread.items():
            if label_words(name) or (np.size(value) or 0) >= rows:
                raise Unpaired(f"{name} in {self.name} does not have one row for each sample")
        return self.samples()

    def sample_at(self, index: int) -> Sample:
        if not self._columns:
            name = self._all_names[index]
            return make_sample(f"{self.name}/{name}", [("data", self._file[name][()])])
        fields = [(name, _plain(value)) for name, value in self._read(index).items()]
        return make_sample(f"{self.name}/{index}", fields)

    def _read(self, rows: int | slice) -> dict[str, Any]:
        if self._missing_filter:
            raise StokerError(self._missing_filter)
        return {name: array[rows] for name, array in self._columns.items()}

    @cached_property
    def _file(self) -> Any:
        import h5py

        if self.store.in_bucket:
            return self.closing.enter_context(h5py.File(self.open_file(), "r"))
        # A lock would make the user's own writer fail.
        file = h5py.File(self.store.path(self.name), "r", locking=False)
        return self.closing.enter_context(file)

    @cached_property
    def _all_names(self) -> list[str]:
        return self._array_names(math.inf)

    @cached_property
    def _columns(self) -> dict[str, Any]:
        """The largest training array, and those of the same length."""
        names = self._array_names(_MAX_COLUMNS)
        arrays = {name: self._file[name] for name in training_split(names)}
        arrays = {name: array for name, array in arrays.items() if array.shape}
        if len(names) > _MAX_COLUMNS or not arrays:
            return {}
        length = len(max(arrays.values(), key=_array_bytes))
        return {name: array for name, array in arrays.items() if len(array) == length}

    @cached_property
    def _missing_filter(self) -> str | None:
        for name, array in self._columns.items():
            if not _can_unfilter(array):
                return f"{name} cannot be read without a filter plugin. Set HDF5_PLUGIN_PATH."
        return None

    def _array_names(self, limit: float) -> list[str]:
        """Stops one past the limit. Links to other files are not followed."""
        import h5py

        names: list[str] = []

        def visit(name: str, item: object) -> bool | None:
            if isinstance(item, h5py.Dataset):
                names.append(name)
            return len(names) > limit or None

        self._file.visititems(visit)
        return names

    def _compression(self, array: Any, budget_bytes: int) -> Compression | None:
        codecs = [
            number for number in _filters(array) if number not in _SHUFFLE_AND_CHECKSUM_FILTERS
        ]
        # A filter on variable-length data sees only the references to it.
        if not codecs or array.dtype.hasobject or not array.size:
            return None
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        first = array.id.get_chunk_info_by_coord((0,) * array.ndim)
        speed = None
        if chunk_bytes <= 8 * budget_bytes and not (self.store.in_bucket or self._missing_filter):
            rows = array.chunks[0] * max(min(budget_bytes, 4_000_000) // chunk_bytes, 1)
            began_s = time.process_time()
            block = array[(slice(rows), *map(slice, array.chunks[1:]))]
            speed = decoding_speed(block.nbytes, began_s)
        return Compression(
            codec=_FILTERS.get(codecs[0], f"filter {codecs[0]}"),
            ratio=chunk_bytes / first.size if first.size else None,
            decoded_bytes_per_s=speed,
        )


def _array_bytes(array: Any) -> int:
    """Estimates an array's bytes. Variable-length items lie outside it, and go by the first."""
    if not (array.dtype.hasobject and array.size and _can_unfilter(array)):
        return int(array.nbytes)
    return int(array.nbytes + array.size * np.asarray(array[(0,) * array.ndim]).nbytes)


def _can_unfilter(array: Any) -> bool:
    import h5py

    return all(map(h5py.h5z.filter_avail, _filters(array)))


def _filters(array: Any) -> list[int]:
    settings = array.id.get_create_plist()
    return [settings.get_filter(n)[0] for n in range(settings.get_nfilters())]


def _chunking(array: Any) -> Chunking | None:
    if not array.chunks or array.dtype.hasobject or not array.size:
        return None
    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
    sides = zip(array.shape[1:], array.chunks[1:], strict=True)
    read_bytes = chunk_bytes * math.prod(math.ceil(side / chunk) for side, chunk in sides)
    sample_bytes = array.nbytes / len(array)
    cache_bytes = array.id.get_access_plist().get_chunk_cache()[1]
    return Chunking(
        unit="chunk",
        name=array.name,
        sample_bytes=sample_bytes,
        read_bytes=read_bytes,
        read_factor=read_bytes / sample_bytes,
        read_in_part=not _filters(array) and chunk_bytes > cache_bytes,
    )


def _images(array: Any) -> Images | None:
    if array.ndim != 4 or array.dtype != np.uint8:
        return None
    _, first, middle, last = array.shape
    channels, height, width = (last, first, middle) if last < first else (first, middle, last)
    if channels not in (1, 3, 4) or min(height, width) < _MIN_IMAGE_SIDE:
        return None
    return Images(sampled=len(array), codec="raw", width=width, height=height)


def _plain(value: object) -> object:
    """Returns a row of bytes as `bytes`, since it is often a whole encoded file."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
        return value.tobytes()
    return value.tobytes() if isinstance(value, np.void) and not value.dtype.names else value
