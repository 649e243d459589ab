"""`stoker storage` beside fio, on one file."""

import argparse
import json
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.advisor.report.saved import decode_report
from stoker.evals.benchmarks.common import benchmark
from stoker.evals.suites.jobs import STOKER
from stoker.tools.storage.mounts import evict

# Half is freed, which is more than Stoker's processes take.
_FRAGMENTED_BYTES = 2**30
_READS = (("sequential", 2**20), ("random", 4096), ("random", 128 * 1024))
# Stoker gives its warm test this part of the cold one's time.
_WITH_WARM = 1.3


def _fio_bytes_per_s(
    path: Path, pattern: str, block_bytes: int, readers: int, seconds: float
) -> float:
    options = {
        "name": "peer",
        "filename": path,
        "ioengine": "psync",
        "direct": 1,
        "rw": "read" if pattern == "sequential" else "randread",
        "bs": block_bytes,
        "numjobs": readers,
        "runtime": f"{seconds * 1000:.0f}ms",
        "output-format": "json",
    }
    if pattern == "sequential":  # as in Stoker, each reader starts in a part of its own
        options["size"] = options["offset_increment"] = (
            f"{path.stat().st_size // 2**20 // readers}m"
        )
    flags = [f"--{name}={value}" for name, value in options.items()]
    output = subprocess.check_output(
        ["fio", "--readonly", *flags, "--time_based", "--group_reporting"]
    )
    return float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])


def _stoker_bytes_per_s(
    path: Path, pattern: str, block_bytes: int, readers: int, seconds: float
) -> float:
    flags = f"--pattern {pattern} --block {block_bytes} --concurrency {readers} --json - "
    flags += f"--seconds {seconds * _WITH_WARM}"
    command = [*STOKER, "storage", str(path)]
    storage = decode_report(subprocess.check_output(command + flags.split()), "The output").storage
    if not storage or not storage.tests[0].direct or not storage.tests[0].bytes_per_s:
        sys.exit(f"{path.parent} does not take direct reads. Name a folder on a disk.")
    return storage.tests[0].bytes_per_s


def _write(path: Path, file_mib: int) -> None:
    with path.open("wb") as file:
        for _ in range(file_mib):
            file.write(os.urandom(2**20))
        os.fsync(file.fileno())


@contextmanager
def _fragmented_memory() -> Iterator[None]:
    """Fragments free memory for the block, so that a new buffer gets no neighbouring pages.

    A virtual disk can read several times faster into contiguous memory. Linux hands out its loose
    pages first, so the larger program, which uses them up, would get the better buffers.
    """
    cores, page = os.sched_getaffinity(0), mmap.PAGESIZE
    with mmap.mmap(-1, _FRAGMENTED_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[::page] = bytes(len(memory) // page)
        offsets = range(0, len(memory), 2 * page)
        for number, core in enumerate(cores):  # each keeps the pages that it frees
            os.sched_setaffinity(0, [core])
            for offset in offsets[number :: len(cores)]:
                memory.madvise(mmap.MADV_DONTNEED, offset, page)
        os.sched_setaffinity(0, cores)
        yield


def _compare(
    path: Path, pattern: str, block_bytes: int, readers: int, options: argparse.Namespace
) -> str:
    ours: list[float] = []
    theirs: list[float] = []
    turns = [(ours, _stoker_bytes_per_s), (theirs, _fio_bytes_per_s)]
    for _ in range(options.rounds):
        for rates, measure in turns:
            # Or fio would spend its own time on dropping what Stoker's warm test left.
            with path.open("rb") as file:
                evict(file.fileno(), 0, 0)
            with _fragmented_memory():
                rates.append(measure(path, pattern, block_bytes, readers, options.seconds))
        turns.reverse()
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return (
        f"{statistics.median(ratios):.2f}x fio ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"fio {statistics.median(theirs) / 1e6:,.0f} MB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="The defaults take about 3 minutes.")
    parser.add_argument(
        "folder", nargs="?", help="on the disk to test (default: the temporary one)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--readers", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--file-mib", type=int, default=2048)
    options = parser.parse_args()
    if not shutil.which("fio"):
        sys.exit("This benchmark needs fio: apt-get install fio")
    with benchmark(), tempfile.TemporaryDirectory(dir=options.folder) as name:
        _write(path := Path(name, "data"), options.file_mib)
        for pattern, block_bytes in _READS:
            for readers in options.readers:
                outcome = _compare(path, pattern, block_bytes, readers, options)
                print(f"{pattern} {block_bytes // 1024} KiB x {readers}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
