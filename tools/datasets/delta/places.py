"""Finds the table that a path names, and reads files below its root."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.tools.datasets.store import LISTING_LIMIT_PAGES, Say, readable
from stoker.tools.errors import StokerError
from stoker.tools.storage import patterns
from stoker.tools.storage.object_clients import StoredObject
from stoker.tools.storage.objects import Bucket, CapReached, Denied, NotFound

LOG = "_delta_log"
# Growth is taken from this many of the newest commits, at most.
GROWTH_COMMITS = 500
_FETCHERS = 16
_BUFFER_BYTES = 256 * 1024

# deltalake reads these as parts of a URL however they are quoted, and so opens another folder.
MISREAD = re.compile(r"%[0-9A-Fa-f]{2}|\\")


class Place:
    """A table's folder on a disk. Names are relative to it, and those of the log to the log's."""

    def __init__(self, root: str, inside: str, say: Say) -> None:
        self.root, self.say = root, say
        # The part of the user's path below the root.
        self.inside = inside
        self.storage_options: dict[str, str] = {}

    def list_log(self) -> dict[str, int]:
        """Returns the size of each file of the log. In a bucket, the oldest may be left out."""
        sizes, folder = {}, os.path.join(self.root, LOG)
        with readable(folder):
            for entry in os.scandir(folder):
                self.say("Listing the table's log")
                with suppress(FileNotFoundError):  # a writer's temporary file
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def open(self, name: str, size_bytes: int) -> BinaryIO:
        """Opens a file of the table. Raises FileNotFoundError or NotFound if it is missing."""
        return open(os.path.join(self.root, name), "rb")

    def read_log(self, sizes: dict[str, int]) -> Iterator[bytes]:
        """Yields the content of these files of the log, in order."""
        for name in sizes:
            self.say("Reading the table's log")
            with readable(path := os.path.join(self.root, LOG, name)):
                yield Path(path).read_bytes()

    @contextmanager
    def on_disk(self, sizes: dict[str, int]) -> Iterator[tuple[str, float]]:
        """Gives a local root that has these files of the log, and the seconds to fetch them."""
        yield self.root, 0.0


def find_table(location: str, bucket: Bucket | None, log_copy: str, say: Say) -> Place | None:
    """Returns the table that a path or URL names or lies in, if there is one."""
    if bucket:
        with suppress(Denied):  # reading one object needs no right to list
            for root, inside in _roots(bucket.path):
                if (place := BucketPlace(bucket, root, inside, log_copy, say)).first_page.objects:
                    return place
    elif "://" not in location:
        path, _ = patterns.split_local(os.path.abspath(os.path.expanduser(location)))
        for root, inside in _roots(path) if os.path.exists(path) else ():
            if os.path.isdir(os.path.join(root, LOG)):
                return Place(root, inside, say)
    return None


def _roots(path: str) -> Iterator[tuple[str, str]]:
    """Yields each possible root with the rest of the path, going up past partitions and files."""
    parts = path.rstrip("/").split("/")
    end = parts.index(LOG) if LOG in parts else len(parts)
    while True:
        yield "/".join(parts[:end]), "/".join(parts[end:])
        if not end or not ("=" in parts[end - 1] or parts[end - 1].endswith(".parquet")):
            return
        end -= 1


class BucketPlace(Place):
    """A table in a bucket. Its log is copied to disk, as deltalake's own client knows no caps."""

    def __init__(self, bucket: Bucket, root: str, inside: str, copy: str, say: Say) -> None:
        super().__init__(bucket.url_of(root).rstrip("/"), inside, say)
        self.bucket, self._prefix, self._copy = bucket, os.path.join(root, ""), copy
        self._log, began_s = f"{self._prefix}{LOG}/", time.monotonic()
        self.first_page = bucket.list_under(self._log, 1)
        self._listing_s = time.monotonic() - began_s
        # No request is spent twice: a file's content, and its share of the time to fetch it.
        self._fetched: dict[str, tuple[bytes, float]] = {}
        self.storage_options = bucket.deltalake_options(with_keys=False)

    def list_log(self) -> dict[str, int]:
        self.say("Listing the table's log")
        listing = self.first_page
        if not listing.complete:
            after = self._log + self._recent_name()
            listing = self.bucket.list_under(self._log, LISTING_LIMIT_PAGES, after)
        if not listing.complete:
            raise StokerError(
                f"The log of {self.root} has over {len(listing.objects):,} recent files, which is "
                "past the limit of a listing. Checkpoint the table, and try again."
            )
        return {each.key.removeprefix(self._log): each.size_bytes for each in listing.objects}

    def open(self, name: str, size_bytes: int) -> BinaryIO:
        file = self.bucket.open(StoredObject(self._prefix + name, size_bytes), _BUFFER_BYTES)
        file.peek()  # shows that it is there, and fetches all of a small file
        return file

    def read_log(self, sizes: dict[str, int]) -> Iterator[bytes]:
        names = list(sizes)
        with ThreadPoolExecutor(_FETCHERS) as pool:
            for start in range(0, len(names), _FETCHERS):
                self.say("Reading the table's log")
                batch, began_s = names[start : start + _FETCHERS], time.monotonic()
                new = [name for name in batch if name not in self._fetched]
                contents = list(
                    pool.map(lambda name: self.bucket.read(self._log + name, 0, sizes[name]), new)
                )
                for name, content in zip(new, contents, strict=True):
                    self._fetched[name] = content, (time.monotonic() - began_s) / len(new)
                yield from (self._fetched[name][0] for name in batch)

    @contextmanager
    def on_disk(self, sizes: dict[str, int]) -> Iterator[tuple[str, float]]:
        bucket, new = self.bucket, sizes.keys() - self._fetched.keys()
        if (
            bucket.requests + len(new) > bucket.max_requests
            or bucket.requested_bytes + sum(sizes[name] for name in new) > bucket.max_bytes
        ):
            raise CapReached(
                f"Opening {self.root} takes {len(sizes):,} files of its log "
                f"({sum(sizes.values()) / 1e6:,.0f} MB), which is past the cap on a bucket. "
                "Checkpoint the table, or name it on a mount."
            )
        try:
            self._write_copy(sizes)
            yield self._copy, self._listing_s + sum(self._fetched[name][1] for name in sizes)
        finally:
            shutil.rmtree(self._copy, ignore_errors=True)

    def _write_copy(self, sizes: dict[str, int]) -> None:
        try:
            os.mkdir(self._copy, 0o700)
            for name, content in zip(sizes, self.read_log(sizes), strict=True):
                path = Path(self._copy, LOG, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except OSError as error:
            raise StokerError(
                f"Cannot copy the log of {self.root} to {os.path.dirname(self._copy)}: "
                f"{error.strerror}. Name another folder in TMPDIR."
            ) from error

    def _recent_name(self) -> str:
        """Returns the name to list from, so that old commits before the checkpoint cost nothing."""
        try:
            hint = self.bucket.read(f"{self._log}_last_checkpoint", 0, _BUFFER_BYTES)
            return f"{max(int(json.loads(hint)['version']) - GROWTH_COMMITS, 0):020d}"
        except (NotFound, ValueError, KeyError, TypeError):
            return ""


def address_of(root: str) -> str | None:
    """Returns the root as deltalake must be given it. None if no spelling leads it there."""
    if MISREAD.search(root):
        return None
    return root.replace("#", "%23").replace("?", "%3F") if "://" in root else root
