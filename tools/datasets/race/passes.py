"""Times a format's cold and warm passes through a real DataLoader, and checks every sample."""

import multiprocessing
import os
import statistics
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from stoker.tools.datasets.formats import ID_FIELD, Sample, encode_field
from stoker.tools.datasets.race.recipes.sharded import ShardedReader
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import Cache, Entrant, Lap, Order
from stoker.tools.evidence.storage import Mount
from stoker.tools.storage.mounts import cache_state, evict, fetched_bytes
from stoker.tools.storage.objects import CapReached

PASS_LIMIT_S = 5.0
_BATCH_SAMPLES = 32

Fingerprint = tuple[bytes, int]

# A sample lies near its file's start, and the rest may be serving a job from the cache.
_EVICTED_BYTES = 512 * 2**20
_MAX_WARMING_PASSES = 2


class Pass(NamedTuple):
    seconds: float
    batches: list[list[Fingerprint]]
    # What the kernel fetched for the workers from a device or a server.
    fetched_bytes: int
    # It was stopped at a limit.
    cut_short: bool

    @property
    def fingerprints(self) -> list[Fingerprint]:
        return [fingerprint for batch in self.batches for fingerprint in batch]


def fingerprint(sample: Sample) -> Fingerprint:
    """Returns a sample's ID and checksum. Like decoding, it touches every byte in the worker."""
    checksum = 0
    # Parquet's reader gives a list of numbers as a list, under its plain name.
    lists = {name for name, value in sample.items() if not isinstance(value, bytes)}
    stored = {name: content for name, content in sample.items() if name not in lists}
    stored |= {f"{name}.npy": encode_field(sample[name])[1] for name in lists}
    for name, content in sorted(stored.items()):
        checksum = zlib.crc32(b"%s %d" % (name.encode(), len(content)), checksum)
        checksum = zlib.crc32(content, checksum)
    return sample.get(ID_FIELD, b""), checksum


class PassRunner:
    """Runs passes over one reader. Its workers persist, so no timed pass pays to start them."""

    def __init__(self, name: str, reader: ShardedReader, workers: int) -> None:
        self._name, self._reader, self._epoch = name, reader, 0
        self._dataset = _Metered(reader)
        self._loader = DataLoader(
            self._dataset,
            batch_size=_BATCH_SAMPLES,
            num_workers=workers,
            persistent_workers=True,
            multiprocessing_context="fork",
            collate_fn=list,
        )
        self.run(limit_s=0)

    def run(self, limit_s: float = PASS_LIMIT_S) -> Pass:
        dataset = self._dataset
        dataset.limit_s.value, dataset.fetched_bytes.value, dataset.cut_short.value = limit_s, 0, 0
        self._reader.set_epoch(self._epoch)
        self._epoch += 1
        began_s = time.perf_counter()
        try:
            batches = list(self._loader)
        except Exception as error:  # the loader repeats a worker's error, with its traceback
            cause = str(error).strip().rpartition("\n")[2]
            raise StokerError(f"Reading {self._name} in a DataLoader failed: {cause}") from error
        seconds = time.perf_counter() - began_s
        return Pass(seconds, batches, dataset.fetched_bytes.value, bool(dataset.cut_short.value))


class _Metered(IterableDataset[Fingerprint]):
    def __init__(self, reader: ShardedReader) -> None:
        self._reader = reader
        shared = multiprocessing.get_context("fork").Value
        self.limit_s, self.fetched_bytes, self.cut_short = shared("d"), shared("q"), shared("b")

    def __iter__(self) -> Iterator[Fingerprint]:
        deadline_s = time.perf_counter() + self.limit_s.value
        before_bytes, finished = fetched_bytes(), False
        with suppress(CapReached):
            for sample in self._reader:
                yield fingerprint(sample)
                if time.perf_counter() > deadline_s:
                    break
            else:
                finished = True
        with self.fetched_bytes.get_lock():
            self.fetched_bytes.value += fetched_bytes() - before_bytes
            self.cut_short.value |= not finished


def shuffle_quality(passes: list[Pass], stored: list[Fingerprint]) -> float | None:
    """Returns how far apart a batch's neighbours are stored, as a share of a random order's."""
    places = {each: place for place, each in enumerate(stored)}
    distances = [
        abs(places[one] - places[other])
        for each in passes
        for batch in each.batches
        for one, other in pairwise(batch)
        if one in places and other in places
    ]
    return min(sum(distances) / len(distances) / (len(stored) / 3), 1) if distances else None


@dataclass
class FormatTimings:
    """One format's passes, cold and warm, and what they add up to."""

    format: str
    reader: ShardedReader
    paths: list[str]
    # None for a bucket, which has no cache to control, and charges for each pass.
    mount: Mount | None
    stored_bytes: int | None
    # The least that a whole pass fetches when nothing is cached.
    cold_bytes: float
    _passes: dict[tuple[Order, bool], list[Pass]] = field(default_factory=lambda: defaultdict(list))

    def run_round(self, runner: PassRunner, order: Order) -> None:
        cold, warm = self._passes[order, False], self._passes[order, True]
        if cold and (not self.mount or cold[-1].cut_short):
            return
        if self.mount and self.mount.kind != "memory":
            self._evict()
        cold.append(runner.run())
        if self.mount:
            # A pass that was cut short has cached only a part of the sample.
            for _ in range(_MAX_WARMING_PASSES if cold[-1].cut_short else 0):
                if not runner.run().cut_short:
                    break
            warm.append(runner.run())

    def result(self, stored: list[Fingerprint]) -> Entrant:
        laps: dict[tuple[Order, Cache], Lap] = {}
        for (order, warm), passes in self._passes.items():
            rates = [len(each.fingerprints) / each.seconds for each in passes]
            states = [self._cache(each, warm, len(stored)) for each in passes]
            # One pass that is known to be cold is worth more than several that may not be.
            cache: Cache = next((state for state in states if state != "unknown"), "unknown")
            rates = [rate for rate, state in zip(rates, states, strict=True) if state == cache]
            if rates and all(rates) and not (warm and cache == "unknown"):
                laps[order, cache] = Lap(
                    order=order,
                    cache=cache,
                    passes=len(rates),
                    samples_per_s=statistics.median(rates),
                    slowest_samples_per_s=min(rates),
                    fastest_samples_per_s=max(rates),
                )
        shuffled = self._passes["shuffled", False] + self._passes["shuffled", True]
        return Entrant(
            format=self.format,
            stored_bytes=self.stored_bytes,
            laps=list(laps.values()),
            shuffle_quality=shuffle_quality(shuffled, stored),
            same_data=self._same_data(Counter(stored)),
        )

    def _same_data(self, wanted: Counter[Fingerprint]) -> Literal["verified", "failed", "unknown"]:
        passes = [each for some in self._passes.values() for each in some]
        for each in passes:
            got = Counter(each.fingerprints)
            if not (got <= wanted if each.cut_short else got == wanted):
                return "failed"
        return "unknown" if all(each.cut_short for each in passes) else "verified"

    def _cache(self, done: Pass, warm: bool, samples: int) -> Cache:
        if not self.mount:
            return "unknown"
        read_bytes = self.cold_bytes * len(done.fingerprints) / samples
        return cache_state(self.mount, warm, done.fetched_bytes / max(read_bytes, 1))

    def _evict(self) -> None:
        unflushed = not any(self._passes.values())
        for path in self.paths:
            with open(path, "rb", buffering=0) as file:
                if unflushed:  # pages that wait to be written cannot be dropped
                    with suppress(OSError):
                        os.fdatasync(file.fileno())
                evict(file.fileno(), 0, _EVICTED_BYTES)
