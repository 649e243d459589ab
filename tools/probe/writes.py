"""Finds the files that a job is in the middle of writing, whatever code writes them."""

from __future__ import annotations

import contextlib
import gc
import glob
import io
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator

from .facts import read_text

# No job should be held for longer, even by a file that never stops growing.
LONGEST_WAIT_S = 1800
# For each kind of file: how long it may stand still, as while its writer gathers the next part;
# and after how long it is taken for a log, unless it has grown by that many bytes.
_PATIENCE = {
    "log": (2, 0, math.inf),
    "appended text": (2, 15, math.inf),
    "records": (2, 15, 1e6),
    "whole": (15, 60, 1e6),
}
_LOG_NAME = re.compile(r"\.(log|out|err|wandb)(\.\d+)?$|tfevents|\b(logs?|stdout|stderr)(\.txt)?$")
_BINARY = re.compile("[\0-\x07\x0e-\x1a]")
# Nothing of the user's is lost with these. Ray keeps dozens of logs of its own open.
_NO_CONTENT = re.compile(r"^/(proc|sys)/|\block(\.mdb)?$|-shm$|/ray/session_[^/]+/logs/")


class WriteTracker:
    """Follows open files from the moment at which a job is told to stop."""

    def __init__(self, own_folder: str) -> None:
        self._own_folder = os.path.join(os.path.realpath(own_folder), "")
        # For each path: when it was first seen, and its size then.
        self._first: dict[str, tuple[float, int]] = {}
        # For each path: its size and time stamp, and when those last changed.
        self._latest: dict[str, tuple[tuple[int, int], float]] = {}

    def unfinished_files(self, pids: Iterable[int]) -> dict[str, bool]:
        """Return the files that a stop might cut short, and whether each is worth waiting for."""
        found = {}
        now_s = time.monotonic()
        for path, status, flags in _open_for_writing(pids):
            if path.startswith(self._own_folder) or _NO_CONTENT.search(path):
                continue
            if path.startswith("/dev/") and flags & os.O_RDWR:  # shared memory
                continue
            # A mapped file has its size from the start, and grows only in blocks.
            size_bytes = min(status.st_size, 512 * status.st_blocks or status.st_size)
            stamp = (status.st_size, status.st_mtime_ns)
            if path not in self._latest:
                self._first[path] = now_s, size_bytes
                self._latest[path] = stamp, now_s - max(time.time() - status.st_mtime, 0)
            elif stamp != self._latest[path][0]:
                self._latest[path] = stamp, now_s
            kind, (seen_s, first_bytes) = _kind(path, flags), self._first[path]
            stall_s, wait_s, least_bytes = _PATIENCE[kind]
            is_moving = now_s - self._latest[path][1] < stall_s
            is_log = now_s - seen_s >= wait_s and size_bytes - first_bytes < least_bytes
            if is_moving or (kind == "whole" and flags & os.O_WRONLY):
                found[path] = is_moving and not is_log
        return found


def family(pid: int) -> list[int]:
    """Return the PIDs of a process and all its descendants."""
    lists = map(read_text, glob.glob(f"/proc/{pid}/task/*/children"))
    return [pid, *(each for child in " ".join(lists).split() for each in family(int(child)))]


def flush_open_files() -> None:
    """Write out what this process's Python files still hold in memory."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe could block
                    file.flush()


def _open_for_writing(pids: Iterable[int]) -> Iterator[tuple[str, os.stat_result, int]]:
    for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):
            # The link's own mode tells how it was opened, without touching the file's storage.
            if os.lstat(link).st_mode & stat.S_IWUSR:
                status = os.stat(link)
                flags = re.search(r"flags:\s*(\d+)", read_text(link.replace("/fd/", "/fdinfo/")))
                if flags and stat.S_ISREG(status.st_mode) and status.st_nlink:
                    yield os.readlink(link), status, int(flags[1], 8)


def _kind(path: str, flags: int) -> str:
    if _LOG_NAME.search(os.path.basename(path)):
        return "log"
    # Opening and closing a database would drop this process's locks on it.
    start = "" if flags & os.O_RDWR else read_text(path)
    is_text = "\n" in start and not _BINARY.search(start)
    if flags & os.O_APPEND:
        return "appended text" if is_text else "records"
    return "records" if is_text else "whole"
