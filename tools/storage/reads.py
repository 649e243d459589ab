"""Reads files for one reader of a test, times any reader's reads, and adds up the tallies.

Files are opened for reading only. Cold reads use O_DIRECT, which neither needs nor disturbs the
page cache. Where that is refused, a reader drops from the cache just what it is about to read.
"""

import errno
import itertools
import math
import mmap
import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple

import msgspec

from stoker.tools.children import beat
from stoker.tools.errors import StokerError
from stoker.tools.evidence.storage import SMALL_FILE_BYTES, ReadTest, Tally
from stoker.tools.storage.mounts import evict, fetched_bytes

_ALIGNMENT_BYTES = 4096
_FILE_BLOCK_BYTES = 2**20
_MAX_OPEN_FILES = 200
_ENOUGH_BYTES = 16 * 2**30
# All of a rank's readers together bring no more than this into the cache.
_WARM_BYTES = 256 * 2**20
_PREPARE_S = 0.15
# A prime, so that drawing does not keep falling on the reads that are timed.
_MAX_DRAWN_READS = 251

# Bins are 1.6% wide, and reach past an hour.
_BINS_PER_E = 64
_BINS = 30 * _BINS_PER_E
_BEAT_NS = 250_000_000
_BATCH_NS = 50_000_000
# Remote reads can turn from cached to very slow within a batch, which cannot be cut short.
_MAX_LOCAL_READS, _MAX_REMOTE_READS = 512, 8
_TIMED_READS = 32


class ReaderSlot(NamedTuple):
    """One reader's place among those of all ranks, so that each can read other data."""

    number: int
    total: int


class _Span(NamedTuple):
    descriptor: int
    offsets: range


class FileReader:
    def __init__(
        self, test: ReadTest, slot: ReaderSlot, paths: Sequence[str], cached: bool
    ) -> None:
        self._block_bytes = test.block_bytes or _FILE_BLOCK_BYTES
        self._direct = not cached and _accepts_direct(paths)
        self._evicts = not cached and not self._direct
        self._flags = os.O_RDONLY | (os.O_DIRECT if self._direct else 0)
        # O_DIRECT moves whole pages, as the cache would. Only the bytes asked for are counted.
        self._stride = self._block_bytes + (-self._block_bytes % _ALIGNMENT_BYTES) * self._direct
        self._buffers = [mmap.mmap(-1, self._stride, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)]
        self._unreadable: set[str] = set()
        self._warm_bytes = _WARM_BYTES // test.readers
        mine = paths[slot.number % len(paths) :: slot.total]
        if test.pattern == "files":
            self.reads = self._whole_files(self._warm_files(mine) if test.warm else mine)
            return
        # Readers that share a file start at different places in it.
        spans = self._open(mine, slot.number // len(paths) / -(-slot.total // len(paths)))
        if test.warm:
            spans = self._warm_spans(spans)
        runs = self._scattered(spans) if test.pattern == "random" else self._in_order(spans)
        self.reads = itertools.chain.from_iterable(runs)
        if self._stride > self._block_bytes:
            self.reads = (min(size, self._block_bytes) for size in self.reads)

    def completed(self, tally: Tally) -> Tally:
        return msgspec.structs.replace(
            tally, direct=self._direct, unreadable_files=len(self._unreadable)
        )

    def _open(self, paths: Sequence[str], start_share: float) -> list[_Span]:
        spans: list[_Span] = []
        deadline_s, total_bytes = time.monotonic() + _PREPARE_S, 0
        # From a random file on, so that one test does not warm a server's cache for the next.
        first = random.randrange(len(paths))
        for path in [*paths[first:], *paths[:first]][:_MAX_OPEN_FILES]:
            if (descriptor := self._try_open(path)) is None:
                continue
            size_bytes = os.fstat(descriptor).st_size
            offsets = range(0, size_bytes - self._block_bytes + 1, self._stride)
            cut = int(len(offsets) * start_share)
            spans += [_Span(descriptor, part) for part in (offsets[cut:], offsets[:cut]) if part]
            total_bytes += size_bytes
            if total_bytes >= _ENOUGH_BYTES or time.monotonic() > deadline_s:
                break
        return spans

    def _try_open(self, path: str) -> int | None:
        try:
            return os.open(path, self._flags)
        except (FileNotFoundError, PermissionError):
            self._unreadable.add(path)
            return None

    def _in_order(self, spans: list[_Span]) -> Iterator[Iterator[int]]:
        for descriptor, offsets in itertools.cycle(spans):
            if self._evicts:
                evict(descriptor, offsets.start, len(offsets) * offsets.step)
            yield map(os.preadv, repeat(descriptor), repeat(self._buffers), offsets)

    def _scattered(self, spans: list[_Span]) -> Iterator[Iterator[int]]:
        for descriptor, _ in spans:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        read = _read_evicted if self._evicts else os.preadv
        ends = list(itertools.accumulate(len(offsets) for _, offsets in spans))
        while spans:
            for descriptor, offsets in random.choices(spans, cum_weights=ends, k=16):
                # Many are drawn at once from a large file, as drawing one costs microseconds.
                count = min(len(offsets) // 16 + 1, _MAX_DRAWN_READS)
                words = memoryview(random.randbytes(8 * count)).cast("Q")
                blocks, start, step = len(offsets), offsets.start, offsets.step
                drawn = [start + word % blocks * step for word in words]
                yield map(read, repeat(descriptor), repeat(self._buffers), drawn)

    def _whole_files(self, paths: Sequence[str]) -> Iterator[int]:
        for path in itertools.cycle(paths):
            if (size := self._read_file(path)) is not None:
                yield size
            elif len(self._unreadable) >= len(paths):
                return

    def _read_file(self, path: str) -> int | None:
        if (descriptor := self._try_open(path)) is None:
            return None
        try:
            if self._evicts:
                evict(descriptor, 0, SMALL_FILE_BYTES)
            offset = 0
            while offset < SMALL_FILE_BYTES:
                size = os.preadv(descriptor, self._buffers, offset)
                offset += size
                if size < self._stride:
                    break
            return offset
        except OSError as error:
            raise StokerError(
                f"Cannot read {path}: {error.strerror}. Check its storage."
            ) from error
        finally:
            os.close(descriptor)

    def _warm_files(self, paths: Sequence[str]) -> list[str]:
        warmed = []
        deadline_s, left_bytes = time.monotonic() + _PREPARE_S, self._warm_bytes
        for path in paths:
            if (size := self._read_file(path)) is not None:
                warmed.append(path)
                left_bytes -= size
                if left_bytes <= 0 or time.monotonic() > deadline_s:
                    break
        return warmed

    def _warm_spans(self, spans: list[_Span]) -> list[_Span]:
        warmed: list[_Span] = []
        deadline_s, left_bytes = time.monotonic() + 2 * _PREPARE_S, self._warm_bytes
        for descriptor, offsets in spans:
            for count, offset in enumerate(offsets, 1):
                left_bytes -= os.preadv(descriptor, self._buffers, offset)
                if left_bytes <= 0 or time.monotonic() > deadline_s:
                    return [*warmed, _Span(descriptor, offsets[:count])]
            warmed.append(_Span(descriptor, offsets))
        return warmed


def _accepts_direct(paths: Sequence[str]) -> bool:
    """Tries a read with O_DIRECT. Some file systems refuse the flag, and some only the read."""
    try:
        descriptor = os.open(random.choice(paths), os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [mmap.mmap(-1, _ALIGNMENT_BYTES)], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.EOPNOTSUPP)
    beat()
    return True


def _read_evicted(descriptor: int, buffers: list[mmap.mmap], offset: int) -> int:
    evict(descriptor, offset, len(buffers[0]))
    return os.preadv(descriptor, buffers, offset)


def time_reads(reads: Iterator[int], seconds: float, started_ns: int, is_local: bool) -> Tally:
    """Times `reads`, which does one read for each item and gives its size, for `seconds`.

    Whatever runs between two reads finds the CPU's caches cold, and slows 4 KiB reads by a tenth
    or more. So fast reads are taken in batches, inside C iterators, and only some are timed.
    """
    clock, log = time.monotonic_ns, math.log
    timed = zip(reads, iter(clock, None), strict=False)
    bins, read_bytes, batch_reads = [0.0] * _BINS, 0, 1
    most_reads = _MAX_LOCAL_READS if is_local else _MAX_REMOTE_READS
    fetched_before_bytes = fetched_bytes()
    deadline_ns = started_ns + int(seconds * 1e9)
    runnable_before_s = _runnable_s()
    ended_ns = began_ns = woke_ns = beat_ns = clock()
    while sample := list(itertools.islice(timed, min(batch_reads, _TIMED_READS))):
        untimed = list(itertools.islice(reads, batch_reads - len(sample)))
        ended_ns, last_ns = clock(), began_ns
        read_bytes += sum(untimed)
        weight = 1 + len(untimed) / len(sample)
        for size, read_ns in sample:
            bins[int(log(read_ns - last_ns + 1) * _BINS_PER_E)] += weight
            read_bytes += size
            last_ns = read_ns
        if ended_ns >= deadline_ns:
            break
        if ended_ns - beat_ns > _BEAT_NS:
            beat()
            beat_ns = ended_ns
        fitting = min(_BATCH_NS, deadline_ns - ended_ns) * batch_reads // (ended_ns - began_ns + 1)
        batch_reads = max(min(fitting, 2 * batch_reads, most_reads), 1)
        began_ns = clock()
    return Tally(
        seconds=(ended_ns - started_ns) / 1e9,
        reads=round(sum(bins)),
        read_bytes=read_bytes,
        latency_bins={number: count for number, count in enumerate(bins) if count},
        fetched_bytes=fetched_bytes() - fetched_before_bytes,
        reader_s=(clock() - woke_ns) / 1e9,
        runnable_s=_runnable_s() - runnable_before_s,
    )


def _runnable_s() -> float:
    with suppress(OSError), open("/proc/self/schedstat") as counters:
        return time.process_time() + int(counters.read().split()[1]) / 1e9
    return time.process_time()


def add_up(tallies: Sequence[Tally]) -> Tally:
    """Sums the tallies. Readers start together, so the time is the longest of theirs."""
    bins: defaultdict[int, float] = defaultdict(float)
    for tally in tallies:
        for number, count in tally.latency_bins.items():
            bins[number] += count
    combined = {
        "seconds": max(tally.seconds for tally in tallies),
        "latency_bins": dict(bins),
        "direct": all(tally.direct for tally in tallies),
    }
    counts = set(Tally.__struct_fields__) - combined.keys()
    sums = {name: sum(getattr(tally, name) for tally in tallies) for name in counts}
    return msgspec.structs.replace(tallies[0], **combined, **sums)


def percentile_ms(tally: Tally, share: float) -> float | None:
    left = share * tally.reads
    for number, count in sorted(tally.latency_bins.items()):
        left -= count
        if left <= 0:
            return math.exp((number + 0.5) / _BINS_PER_E) / 1e6
    return None
