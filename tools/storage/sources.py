"""Lists a bounded sample of a folder or a bucket, times its metadata, and makes its readers."""

import itertools
import os
import random
import re
import stat
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.tools.children import beat
from stoker.tools.errors import StokerError
from stoker.tools.evidence.storage import (
    SMALL_FILE_BYTES,
    Contents,
    Lustre,
    MetadataCost,
    Mount,
    ReadTest,
    Survey,
    Tally,
)
from stoker.tools.storage import mounts, patterns
from stoker.tools.storage.object_clients import StoredObject
from stoker.tools.storage.objects import Bucket, CapReached, Throttled
from stoker.tools.storage.reads import FileReader, ReaderSlot
from stoker.tools.walk import is_folder, walk

MAX_LISTED_FILES = 200_000
_MAX_SIZED_FILES = 50_000
_MAX_OPENED_FILES = 200
_BEAT_ENTRIES = 64
_LIST_S, _STAT_S, _OPEN_S = 2.0, 1.0, 0.3
_T = TypeVar("_T")

_MAX_PAGES = 3
_FIRST_BYTE_READS = 9
_FIRST_BYTE_S = 1.5

# Files far smaller than the largest would be read over and over.
_LARGE_FILE_SHARE = 1 / 16
# Fewer would time the start of a listing, and not its pace.
_LEAST_TIMED_FILES = 100
_SHARD_NAME = re.compile(
    r"(\.(tar|tgz|parquet|arrow|h5|hdf5|mdb|tfrec|tfrecords?|rec|jsonl|mds|zip)|-of-\d+(\.\w+)?)"
    r"(\.(gz|bz2|xz|zstd?))?$",
    re.IGNORECASE,
)


class Folder:
    """A folder, one file, or what a pattern names."""

    def __init__(self, path: str) -> None:
        self._gaps: list[str] = []
        self._unlisted_folders = 0
        started_s = time.monotonic()
        root, pattern = patterns.split_local(path)
        is_file = stat.S_ISREG(os.stat(root).st_mode)
        found = self._matches(root, pattern) if pattern else self._walk(root)
        self._paths, complete = ([path], True) if is_file else self._list(found)
        listed_per_s = _listing_rate(len(self._paths), started_s)
        # The same order on every rank.
        self._paths = sorted(set(self._paths))
        random.Random(0).shuffle(self._paths)
        self._sizes, stat_ms = _timed(os.path.getsize, self._paths[:_MAX_SIZED_FILES], _STAT_S)
        if not any(self._sizes.values()):
            raise StokerError(f"There is no data to read in {path}. Name your data set's folder.")
        # Files that no stat has looked up come first.
        unseen_first = self._paths[len(self._sizes) :] + self._paths
        _, open_ms = _timed(_open_and_close, unseen_first[:_MAX_OPENED_FILES], _OPEN_S)
        self._drop_unreadable_files()
        contents = _contents(self._paths, list(self._sizes.values()), complete)
        mount = self._mount()
        self.survey = Survey(
            mount=mount,
            contents=contents,
            metadata=MetadataCost(listed_per_s=listed_per_s, stat_ms=stat_ms, open_ms=open_ms),
            lustre=self._striping() if mount.kind == "lustre" else None,
            gaps=self._gaps,
        )
        # Files that were not looked at come first, as their metadata is the least likely cached.
        most_bytes = _whole_file_limit_bytes(contents)
        self._small = [p for p in self._paths[::-1] if 0 < self._sizes.get(p, 1) <= most_bytes]

    def reader(self, test: ReadTest, slot: ReaderSlot) -> FileReader:
        cached = test.warm or self.survey.mount.kind == "memory"
        if test.pattern == "files":
            return FileReader(test, slot, self._small, cached)
        least_bytes = max(test.block_bytes or 1, max(self._sizes.values()) * _LARGE_FILE_SHARE)
        large = [path for path, size in self._sizes.items() if size >= least_bytes]
        return FileReader(test, slot, large, cached)

    def advance(self, test: ReadTest, tally: Tally, ranks: int) -> None:
        if test.pattern == "files":
            used = tally.reads * ranks % len(self._small)
            self._small = self._small[used:] + self._small[:used]

    def _list(self, entries: Iterator[os.DirEntry[str] | Path]) -> tuple[list[str], bool]:
        found: list[str] = []
        deadline_s = time.monotonic() + _LIST_S
        complete = True
        for number, entry in enumerate(entries):
            if not number % _BEAT_ENTRIES:
                beat()
            with suppress(OSError):
                if entry.is_file():
                    found.append(os.fspath(entry))
            late_s = time.monotonic() - deadline_s
            if len(found) >= MAX_LISTED_FILES or late_s > (0 if found else 2 * _LIST_S):
                complete = False
                break
        if self._unlisted_folders:
            self._gaps.append(f"Folders that could not be listed: {self._unlisted_folders}.")
        return found, complete and not self._unlisted_folders

    def _matches(self, root: str, pattern: str) -> Iterator[os.DirEntry[str] | Path]:
        for name in patterns.local_matches(root, pattern):
            path = Path(root, name)
            yield from self._walk(str(path)) if path.is_dir() else [path]

    def _walk(self, root: str) -> Iterator[os.DirEntry[str]]:
        """Yields entries depth first in random order, following links. Hidden ones are left out."""
        for batch in walk(
            root, "shuffled", batch_entries=_BEAT_ENTRIES, skip_repeats=True, on_error=self._skip
        ):
            for entry in batch.entries:
                if not entry.name.startswith("."):
                    if is_folder(entry, follow_links=True):
                        batch.to_enter.append(entry.name)
                    yield entry

    def _skip(self, prefix: str, error: OSError) -> None:
        if not prefix:
            raise error
        self._unlisted_folders += 1

    def _drop_unreadable_files(self) -> None:
        """Tries to open the largest files, on which the sequential and random tests depend."""
        by_size = sorted(filter(self._sizes.get, self._sizes), key=lambda p: -self._sizes[p])
        tried, refusals = 0, []
        for path in _for_a_while(by_size[:_MAX_OPENED_FILES], _OPEN_S):
            tried += 1
            try:
                _open_and_close(path)
            except PermissionError as error:
                refusals.append(error)
                del self._sizes[path]
        if len(refusals) == tried:
            raise refusals[0]
        if refusals:
            self._gaps.append("Some files may not be read by this user, and were left out.")

    def _mount(self) -> Mount:
        """Returns the mount of the files themselves, as a data folder often holds only links."""
        table = mounts.read_mounts()
        sample = _for_a_while(list(self._sizes)[:20], _OPEN_S)
        found = Counter(mounts.mount_of(os.path.realpath(path), table) for path in sample)
        if len(found) > 1:
            points = ", ".join(str(mount.point) for mount in found)
            self._gaps.append(f"The files lie on several mounts ({points}): the figures mix them.")
        return found.most_common(1)[0][0]

    def _striping(self) -> Lustre:
        layout = mounts.lustre_striping(max(self._sizes, key=self._sizes.__getitem__))
        if layout is None:
            self._gaps.append("Lustre's striping is unknown: `lfs getstripe` gave no layout.")
            return Lustre()
        return Lustre(stripe_count=layout[0], stripe_bytes=layout[1])


def _open_and_close(path: str) -> None:
    os.close(os.open(path, os.O_RDONLY))


def _timed(
    call: Callable[[str], _T], paths: list[str], seconds: float
) -> tuple[dict[str, _T], float | None]:
    """Returns the call's result for each path that it got to in time, and its median time in ms."""
    results, times_s = {}, []
    for path in _for_a_while(paths, seconds):
        started_s = time.perf_counter()
        with suppress(FileNotFoundError, PermissionError):
            results[path] = call(path)
            times_s.append(time.perf_counter() - started_s)
    return results, _median_ms(times_s)


def _for_a_while(items: Iterable[_T], seconds: float) -> Iterator[_T]:
    deadline_s = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > deadline_s:
            break
    beat()


class BucketSource:
    def __init__(self, url: str, max_requests: int, max_bytes: int) -> None:
        self.bucket = bucket = Bucket(url, max_requests=max_requests, max_bytes=max_bytes)
        beat()
        started_s = time.monotonic()
        listing = bucket.list(max(min(_MAX_PAGES, max_requests // 10), 1))
        listed_per_s = _listing_rate(len(listing.objects), started_s)
        self._objects = [stored for stored in listing.objects if stored.size_bytes]
        if not self._objects:
            raise StokerError(f"There is no data to read in {url}: its objects are empty.")
        random.Random(0).shuffle(self._objects)
        keys, sizes = zip(*self._objects, strict=True)
        self.survey = Survey(
            mount=Mount(filesystem=bucket.scheme, kind="object_store"),
            contents=_contents(keys, sizes, listing.complete),
            metadata=MetadataCost(listed_per_s=listed_per_s, first_byte_ms=self._first_byte_ms()),
        )
        # Each forked reader must make a connection of its own.
        bucket.disconnect()

    def reader(self, test: ReadTest, slot: ReaderSlot) -> "_ObjectReader":
        if test.pattern == "files":
            most_bytes = _whole_file_limit_bytes(self.survey.contents)
            fitting = [each for each in self._objects if each.size_bytes <= most_bytes]
        else:
            fitting = [each for each in self._objects if each.size_bytes >= (test.block_bytes or 0)]
        return _ObjectReader(self.bucket, test, slot, fitting)

    def advance(self, test: ReadTest, tally: Tally, ranks: int) -> None:
        used = tally.reads * ranks % len(self._objects)
        self._objects = self._objects[used:] + self._objects[:used]

    def _first_byte_ms(self) -> float | None:
        times_s: list[float] = []
        tries = min(_FIRST_BYTE_READS, self.bucket.max_requests // 10)
        for stored in itertools.islice(itertools.cycle(self._objects), tries):
            beat()
            started_s, requests = time.perf_counter(), self.bucket.requests
            self.bucket.read(stored.key, 0, 1)
            if self.bucket.requests == requests + 1:  # a retry's pause is not latency
                times_s.append(time.perf_counter() - started_s)
            if sum(times_s) > _FIRST_BYTE_S:
                break
        return _median_ms(times_s)


class _ObjectReader:
    """One reader of objects, with its process's copy of the bucket and its part of the caps."""

    def __init__(
        self, bucket: Bucket, test: ReadTest, slot: ReaderSlot, objects: list[StoredObject]
    ) -> None:
        self._bucket = bucket
        bucket.requests = bucket.requested_bytes = bucket.throttled_requests = 0
        bucket.max_requests = test.max_requests // test.readers
        bucket.max_bytes = test.max_bytes // test.readers
        mine = objects[slot.number % len(objects) :: slot.total]
        # Connecting is not timed, as a loader keeps its connections.
        next(self._read([(mine[0], 0, 1)]), None)
        self.reads = self._read(_ranges(test, mine))

    def completed(self, tally: Tally) -> Tally:
        return msgspec.structs.replace(
            tally,
            requests=self._bucket.requests,
            requested_bytes=self._bucket.requested_bytes,
            throttled_requests=self._bucket.throttled_requests,
        )

    def _read(self, ranges: Iterable[tuple[StoredObject, int, int]]) -> Iterator[int]:
        with suppress(CapReached, Throttled):
            for stored, start, length in ranges:
                yield len(self._bucket.read(stored.key, start, length))


def _ranges(test: ReadTest, objects: list[StoredObject]) -> Iterator[tuple[StoredObject, int, int]]:
    length = test.block_bytes or 1
    for stored in itertools.cycle(objects):
        starts = range(0, max(stored.size_bytes - length, 0) + 1, length)
        if test.pattern == "files":
            yield stored, 0, min(stored.size_bytes, SMALL_FILE_BYTES)
        elif test.pattern == "random":
            yield stored, random.choice(starts), length
        else:
            yield from (
                (stored, start, length) for start in starts[random.randrange(len(starts)) :]
            )


Source = Folder | BucketSource


def _contents(names: Sequence[str], sampled_sizes: Sequence[int], complete: bool) -> Contents:
    mean_bytes, largest_bytes = statistics.fmean(sampled_sizes), max(sampled_sizes)
    return Contents(
        files=len(names),
        complete=complete,
        total_bytes=round(mean_bytes * len(names)),
        mean_bytes=mean_bytes,
        median_bytes=statistics.median_high(size for size in sampled_sizes if size),
        largest_bytes=largest_bytes,
        large_files_bytes=sum(s for s in sampled_sizes if s >= _LARGE_FILE_SHARE * largest_bytes),
        shard_files=sum(1 for name in names if _SHARD_NAME.search(name[-32:])),
    )


def _whole_file_limit_bytes(contents: Contents) -> int:
    """Returns the largest file for the pattern `files`: a small one, unless those are rare."""
    return SMALL_FILE_BYTES if contents.median_bytes <= SMALL_FILE_BYTES else contents.largest_bytes


def _listing_rate(files: int, started_s: float) -> float | None:
    return files / (time.monotonic() - started_s) if files >= _LEAST_TIMED_FILES else None


def _median_ms(times_s: Sequence[float]) -> float | None:
    return statistics.median(times_s) * 1000 if times_s else None
