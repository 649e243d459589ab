"""Makes the same batches with the page cache cold and warm. The difference is the fetching."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from typing import Any

from . import sources

# A larger file may be warm for other jobs' sake, and would take long to read again.
_MAX_EVICTED_BYTES = 2_000_000_000


def compare(
    loader: Any, batch_source: sources.BatchSource | None, request: dict[str, Any]
) -> dict[str, Any]:
    """Returns a batch's cost with the page cache warm, and cold if that read more from disk."""
    indices = (batch_source or sources.BatchSource(loader, 0)).take(request["timed"] + 1)
    settings = {
        "num_workers": min(loader.num_workers, 1),
        "persistent_workers": False,
        "pin_memory": False,
        "collate_fn": _Meter(loader.collate_fn, len(indices) - 1),
    }
    # One batch to open what is opened lazily; then the others: as found, warm, and evicted.
    passes = list(sources.copy_of(loader, settings, indices + indices[1:] * 2))
    first, warm, evicted = (each for each in passes if each)
    cold = max(first, evicted, key=lambda reading: reading["disk_bytes"])
    return {"warm": warm, "cold": cold if cold["disk_bytes"] > warm["disk_bytes"] else None}


class _Meter:
    """Wraps collate_fn, which ends each fetch in whichever process makes the batches."""

    def __init__(self, collate: Any, batches: int) -> None:
        self._collate = collate
        self._batches = batches
        self._made = 0
        self._opened: set[Any] | None = None

    def __call__(self, data: Any) -> dict[str, float] | None:
        self._collate(data)
        passes, place = divmod(self._made, self._batches)
        self._made += 1
        if place:
            return None
        now = _counters()
        reading = None
        if passes:
            reading = {name: (now[name] - self._before[name]) / self._batches for name in now}
        else:
            self._opened = set()
            sys.addaudithook(self._note_opening)
        if passes == 2:
            opened, self._opened = self._opened or set(), None
            _evict([*opened, *(f"/dev/fd/{number}" for number in os.listdir("/dev/fd"))])
        self._before: dict[str, float] = _counters()
        return reading

    def _note_opening(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and self._opened is not None and not isinstance(args[0], int):
            self._opened.add(args[0])


def _counters() -> dict[str, float]:
    disk_bytes = 0
    with contextlib.suppress(OSError), open("/proc/self/io") as file:
        disk_bytes = int(dict(line.split() for line in file)["read_bytes:"])
    return {"wall_s": time.perf_counter(), "cpu_s": time.thread_time(), "disk_bytes": disk_bytes}


def _evict(paths: list[Any]) -> None:
    room_bytes = _MAX_EVICTED_BYTES
    for path in paths:
        with contextlib.suppress(OSError, AttributeError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= room_bytes:
                room_bytes -= status.st_size
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
