"""Lists and opens a data set's files, and tells a damaged file from one that is out of reach."""

import errno
import io
import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import BinaryIO

from stoker.tools.datasets.metering import LimitReached
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.dataset import DELTA_LAKE
from stoker.tools.storage import patterns
from stoker.tools.storage.object_clients import StoredObject
from stoker.tools.storage.objects import Bucket, is_object_url
from stoker.tools.walk import walk

LISTING_LIMIT_S = 6.0
LISTING_LIMIT_FILES = 3_000_000
LISTING_LIMIT_PAGES = 20
BUCKET_LIMIT_REQUESTS = 3000
BUCKET_LIMIT_BYTES = 500_000_000
# Folders in which a table format records which of its files are live.
TABLE_LOGS = {"_delta_log": DELTA_LAKE, ".hoodie": "Apache Hudi"}
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "lost+found", *TABLE_LOGS}
_NEIGHBOURS_CHECKED = 2000
_ADVICE = {PermissionError: " Check its permissions.", FileNotFoundError: " Check the path."}
_DIGITS = re.compile(r"\d+")

# Says what is being done. A call is also the sign of life that shows storage has not stalled.
Say = Callable[[str], None]

_MAX_PROBLEM_CHARS = 200


class Store(ABC):
    in_bucket: bool
    # The names came from a table's log, so none is of a file that the table has dropped.
    follows_log = False

    def __init__(self, location: str, root: str, say: Say) -> None:
        self.location, self.say = location, say
        # Names are relative to this folder.
        self.root = root
        self.names: list[str] = []
        # Why the data set may have more files than these.
        self.gaps: list[str] = []
        self.table: str | None = None

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    @abstractmethod
    def size_bytes(self, name: str) -> int: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO: ...


def open_store(location: str, say: Say, whole: bool = False, bucket: Bucket | None = None) -> Store:
    """Lists a path or URL. `whole` lifts the limits on listing and reading, for a conversion.

    `bucket` is one already connected to `location`, whose requests so far count against the cap.
    """
    store: Store
    if is_object_url(location):
        store = BucketStore(location, say, whole, bucket)
    elif "://" in location:
        raise UsageError("Give a path, or a URL that starts with s3:// or gs://.")
    else:
        store = LocalStore(os.path.abspath(os.path.expanduser(location)), say, whole)
    if not store.names:
        raise StokerError(f"{store.location} holds no files. {' '.join(store.gaps)}".strip())
    if any(name.endswith(".metadata.json") and "metadata/" in name for name in store.names):
        store.table = "Apache Iceberg"
    return store


class LocalStore(Store):
    in_bucket = False

    def __init__(self, location: str, say: Say, whole: bool) -> None:
        root, pattern = patterns.split_local(location)
        super().__init__(location, root, say)
        with readable(location):
            mode = os.stat(root).st_mode
            if stat.S_ISDIR(mode):
                self._list(self._matches(pattern) if pattern else self._walk(""), whole)
                if pattern:  # its parts may overlap
                    self.names = list(dict.fromkeys(self.names))
            elif stat.S_ISREG(mode):
                self._take_one_file()
            else:
                raise StokerError(f"{location} is neither a file nor a folder.")
        folder = self.root
        while folder != (folder := os.path.dirname(folder)):  # one partition of a table
            for log, table in TABLE_LOGS.items():
                self.table = table if os.path.isdir(os.path.join(folder, log)) else self.table

    def size_bytes(self, name: str) -> int:
        return os.stat(self.path(name)).st_size

    def open(self, name: str) -> BinaryIO:
        return open(f"{self.root}/{name}", "rb")  # a race would time os.path.join

    def _take_one_file(self) -> None:
        self.root, name = os.path.split(self.location)
        self.names = [name]
        if not os.access(self.root, os.R_OK):
            return
        with os.scandir(self.root) as entries:
            near = {entry.name for entry in islice(entries, _NEIGHBOURS_CHECKED)} - {name}
        if _DIGITS.sub("0", name) in {_DIGITS.sub("0", other) for other in near}:
            self.gaps.append(f"{name} has others like it beside it. Name their folder to see all.")

    def _list(self, batches: Iterator[None], whole: bool) -> None:
        """Runs `batches`, each of which adds to the names, until they end or pass a limit."""
        deadline_s = time.monotonic() + LISTING_LIMIT_S
        for _ in batches:
            self.say(f"Listing files: about {round(len(self.names), -4):,} so far")
            late = time.monotonic() > deadline_s
            if not whole and (late or len(self.names) >= LISTING_LIMIT_FILES):
                self.gaps.append(_cut_short(len(self.names)))
                return

    def _matches(self, pattern: str) -> Iterator[None]:
        for name in patterns.local_matches(self.root, pattern):
            if os.path.isfile(self.path(name)):
                self.names.append(name)
                yield None
            else:
                yield from self._walk(os.path.join(name, ""))

    def _walk(self, start: str) -> Iterator[None]:
        """Adds the names below `start`. A `stat` for each file would take ten times as long."""
        skipped = []

        def skip(prefix: str, error: OSError) -> None:
            if not start + prefix:
                raise error
            skipped.append(f"{start}{prefix} ({error.strerror})")

        for batch in walk(self.path(start), "breadth_first", skip_repeats=True, on_error=skip):
            try:
                skipped += self._add_names(batch.entries, start + batch.prefix, batch.to_enter)
            except OSError as error:  # where a listing gives no types, and `stat` is refused
                skip(batch.prefix, error)
            yield None
        if skipped:
            self.gaps.append(f"Not listed: {skipped[0]}, one of {len(skipped):,} such entries.")

    def _add_names(
        self, entries: list[os.DirEntry[str]], prefix: str, folders: list[str]
    ) -> list[str]:
        """Adds files to the names, and subfolders to `folders`. Returns the broken links."""
        broken = []
        for entry in entries:
            name = entry.name
            if name[0] == "." or name in _TOOL_FOLDERS:
                self.table = TABLE_LOGS.get(name, self.table)
            elif entry.is_symlink() and not os.path.exists(entry.path):
                broken.append(f"{prefix}{name} (a broken link)")
            elif entry.is_file():
                self.names.append(prefix + name)
            elif entry.is_dir():
                folders.append(name)
        return broken


class BucketStore(Store):
    in_bucket = True

    def __init__(self, location: str, say: Say, whole: bool, bucket: Bucket | None) -> None:
        self._limits = (2**62, 2**62) if whole else (BUCKET_LIMIT_REQUESTS, BUCKET_LIMIT_BYTES)
        self._connect(location, bucket)
        listing = self._bucket.list(2**62 if whole else LISTING_LIMIT_PAGES)
        path = self._bucket.path
        one_object = listing.objects[0].key == path
        folder = os.path.dirname(path) if one_object else path.removesuffix("/")
        prefix = f"{folder}/" if folder else ""
        super().__init__(location, self._bucket.url_of(prefix), say)
        self._objects: dict[str, StoredObject] = {}
        for stored in listing.objects:
            name = stored.key.removeprefix(prefix)
            aside = [part for part in name.split("/") if part[:1] == "." or part in _TOOL_FOLDERS]
            if aside:
                self.table = TABLE_LOGS.get(aside[0], self.table)
            else:
                self._objects[name] = stored
        self.names = list(self._objects)
        if not listing.complete:
            self.gaps.append(_cut_short(len(self.names)))
        if one_object:
            self.gaps.append("One object was named. Name its folder to see any others.")

    def share_limits(self, processes: int) -> None:
        """Divides one more allowance among that many forks, as each counts its own requests."""
        self._limits = (self._limits[0] // processes, self._limits[1] // processes)

    def size_bytes(self, name: str) -> int:
        return self._objects[name].size_bytes

    def open(self, name: str) -> io.BufferedReader:
        if self._pid != os.getpid():  # a client's connections cannot cross a fork
            self._connect(self.location)
        return self._bucket.open(self._objects[name], buffer_bytes=256 * 1024)

    def _connect(self, location: str, bucket: Bucket | None = None) -> None:
        self._pid = os.getpid()
        self._bucket = bucket or Bucket(
            location, max_requests=self._limits[0], max_bytes=self._limits[1]
        )


@contextmanager
def readable(path: str | None = None) -> Iterator[None]:
    """Turns an OSError into advice on that path, or else on the file that the error names."""
    try:
        yield
    except OSError as error:
        raise _unreadable(path or error.filename, error) from error


def _unreadable(path: str, error: OSError) -> StokerError:
    advice = _ADVICE.get(type(error), "")
    return StokerError(f"Cannot read {path}: {error.strerror or error}.{advice}")


def _cut_short(files: int) -> str:
    return f"The listing stopped at its limit, after {files:,} files, so totals are not known."


class Damaged(StokerError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path} is damaged: {problem}. Write it again, or leave it out.")
        self.problem = problem


def system_cause(error: Exception, *codes: int) -> str | None:
    """Returns the system's words for one of those error codes, if a library's error quotes them."""
    return next((text for text in map(os.strerror, codes) if text in str(error)), None)


@contextmanager
def reading(store: Store, name: str) -> Iterator[None]:
    """Turns errors in reading a file into advice. Any that is not the system's means damage."""
    try:
        yield
    except (StokerError, LimitReached):
        raise
    except (ImportError, MemoryError, NotImplementedError) as error:
        cause = str(error) or "memory ran out"
        raise StokerError(f"Stoker cannot read {store.path(name)}: {cause}.") from error
    except Exception as error:
        # PyAV's errors are OSErrors too.
        if isinstance(error, OSError) and error.errno and type(error).__module__ == "builtins":
            raise _unreadable(store.path(name), error) from error
        if lack := system_cause(error, errno.ENOMEM, errno.EMFILE):
            raise StokerError(f"Stoker cannot read {store.path(name)}: {lack}.") from error
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        problem = " ".join(text.replace(store.path(name), "").split()).strip(" .:")
        raise Damaged(store.path(name), problem[:_MAX_PROBLEM_CHARS]) from error
