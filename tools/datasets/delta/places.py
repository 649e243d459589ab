"""Finds the table that a path names, and reads files below its root."""

import json
import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.tools.datasets.store import LISTING_LIMIT_PAGES, Say, unreadable
from stoker.tools.errors import StokerError
from stoker.tools.storage import patterns
from stoker.tools.storage.objects import Bucket, CapReached, Denied, Listing, NotFound, StoredObject

LOG = "_delta_log"
# Growth is taken from this many of the newest commits, at most.
GROWTH_COMMITS = 500
_FETCHERS = 16
_BUFFER_BYTES = 256 * 1024

# deltalake reads these as parts of a URL however they are quoted, and so opens another folder.
MISREAD = re.compile(r"%[0-9A-Fa-f]{2}|\\")


class Place(ABC):
    """Names are relative to the table's root, and those of the log to its folder."""

    def __init__(self, root: str, inside: str) -> None:
        self.root = root
        # The part of the user's path below the root.
        self.inside = inside
        self.storage_options: dict[str, str] = {}

    @abstractmethod
    def list_log(self, say: Say) -> dict[str, int]:
        """Each file's size. The oldest of a very long log may be left out."""

    @abstractmethod
    def open(self, name: str, size_bytes: int) -> BinaryIO:
        """Raises FileNotFoundError or NotFound if it is missing."""

    @abstractmethod
    def read_log(self, sizes: dict[str, int], say: Say) -> Iterator[bytes]:
        """Each file's content, in order."""

    @abstractmethod
    def on_disk(self, sizes: dict[str, int], say: Say) -> AbstractContextManager[tuple[str, float]]:
        """A local root with at least those files of the log, and the seconds to fetch them."""


def find_table(location: str, bucket: Bucket | None, log_copy: str) -> Place | None:
    if bucket:
        with suppress(Denied):  # reading one object needs no right to list
            for root, inside in _roots(bucket.path):
                began_s = time.monotonic()
                listing = bucket.list_under(os.path.join(root, LOG, ""), 1)
                if listing.objects:
                    listing_s = time.monotonic() - began_s
                    return BucketPlace(bucket, root, inside, listing, listing_s, log_copy)
    elif "://" not in location:
        path, _ = patterns.split_local(os.path.abspath(os.path.expanduser(location)))
        for root, inside in _roots(path) if os.path.exists(path) else ():
            if os.path.isdir(os.path.join(root, LOG)):
                return LocalPlace(root, inside)
    return None


def _roots(path: str) -> Iterator[tuple[str, str]]:
    """The path, and its parents for as long as it may be a log, a partition or a data file."""
    parts = path.rstrip("/").split("/")
    end = parts.index(LOG) if LOG in parts else len(parts)
    while True:
        yield "/".join(parts[:end]), "/".join(parts[end:])
        if not end or not ("=" in parts[end - 1] or parts[end - 1].endswith(".parquet")):
            return
        end -= 1


class LocalPlace(Place):
    def list_log(self, say: Say) -> dict[str, int]:
        sizes, folder = {}, os.path.join(self.root, LOG)
        try:
            for entry in os.scandir(folder):
                say("Listing the table's log")
                with suppress(FileNotFoundError):  # a writer's temporary file
                    sizes[entry.name] = entry.stat().st_size
        except OSError as error:
            raise unreadable(folder, error) from error
        return sizes

    def open(self, name: str, size_bytes: int) -> BinaryIO:
        return open(os.path.join(self.root, name), "rb")

    def read_log(self, sizes: dict[str, int], say: Say) -> Iterator[bytes]:
        for name in sizes:
            say("Reading the table's log")
            path = Path(self.root, LOG, name)
            try:
                content = path.read_bytes()
            except OSError as error:
                raise unreadable(str(path), error) from error
            yield content

    def on_disk(self, sizes: dict[str, int], say: Say) -> AbstractContextManager[tuple[str, float]]:
        return nullcontext((self.root, 0.0))


class BucketPlace(Place):
    """The live files come from a copy of the log, as deltalake's own client knows no caps."""

    def __init__(
        self,
        bucket: Bucket,
        root: str,
        inside: str,
        first_page: Listing,
        listing_s: float,
        copy: str,
    ) -> None:
        super().__init__(bucket.url_of(root).rstrip("/"), inside)
        self.bucket, self._prefix = bucket, os.path.join(root, "")
        self._log = f"{self._prefix}{LOG}/"
        self._first_page, self._listing_s, self._copy = first_page, listing_s, copy
        # No request is spent twice: a file's content, and its share of the time to fetch it.
        self._fetched: dict[str, tuple[bytes, float]] = {}
        self.storage_options = bucket.deltalake_options(with_keys=False)

    def list_log(self, say: Say) -> dict[str, int]:
        say("Listing the table's log")
        listing = self._first_page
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

    def read_log(self, sizes: dict[str, int], say: Say) -> Iterator[bytes]:
        names = list(sizes)
        with ThreadPoolExecutor(_FETCHERS) as pool:
            for start in range(0, len(names), _FETCHERS):
                say("Reading the table's log")
                batch, began_s = names[start : start + _FETCHERS], time.monotonic()
                new = [name for name in batch if name not in self._fetched]
                contents = list(
                    pool.map(lambda name: self.bucket.read(self._log + name, 0, sizes[name]), new)
                )
                for name, content in zip(new, contents, strict=True):
                    self._fetched[name] = content, (time.monotonic() - began_s) / len(new)
                yield from (self._fetched[name][0] for name in batch)

    @contextmanager
    def on_disk(self, sizes: dict[str, int], say: Say) -> Iterator[tuple[str, float]]:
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
            self._write_copy(sizes, say)
            yield self._copy, self._listing_s + sum(self._fetched[name][1] for name in sizes)
        finally:
            shutil.rmtree(self._copy, ignore_errors=True)

    def _write_copy(self, sizes: dict[str, int], say: Say) -> None:
        try:
            os.mkdir(self._copy, 0o700)
            for name, content in zip(sizes, self.read_log(sizes, say), strict=True):
                path = Path(self._copy, LOG, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except OSError as error:
            raise StokerError(
                f"Cannot copy the log of {self.root} to {os.path.dirname(self._copy)}: "
                f"{error.strerror}. Name another folder in TMPDIR."
            ) from error

    def _recent_name(self) -> str:
        """Where to list from, so that a month of commits before the checkpoint costs nothing."""
        try:
            hint = self.bucket.read(f"{self._log}_last_checkpoint", 0, _BUFFER_BYTES)
            return f"{max(int(json.loads(hint)['version']) - GROWTH_COMMITS, 0):020d}"
        except (NotFound, ValueError, KeyError, TypeError):
            return ""


def address_of(root: str) -> str | None:
    """None where no spelling leads deltalake to this table."""
    if MISREAD.search(root):
        return None
    return root.replace("#", "%23").replace("?", "%3F") if "://" in root else root
