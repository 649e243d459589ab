"""How long Stoker keeps its user waiting, and how large the probe's files get."""

import statistics
import sys
import time
from pathlib import Path

import msgspec

from stoker.evals.benchmarks.common import benchmark, output, seconds
from stoker.evals.cases import CASES, FOLDER
from stoker.evals.suites.jobs import STOKER
from stoker.tools.evidence.processes import TrainerRecord
from stoker.tools.job.recording import read_records

_RANKS = 1024
_WORKERS = 4


def _case(workload: str) -> list[str]:
    return next(case.command for case in CASES if case.workload == workload)


def _report_delay_s(folder: Path) -> float:
    ended = folder / "ended"
    job = ["sh", "-c", '"$@" && touch "$0"', str(ended), *_case("healthy")]
    output(*STOKER, "run", "--", *job, cwd=FOLDER)
    return time.time() - ended.stat().st_mtime


def _merge_s(folder: Path) -> tuple[float, int]:
    """Returns the time to analyze many ranks' copies of real records, and the largest's bytes."""
    records = []
    for workload in ("slow_rank", "slow_transform"):
        output(*STOKER, "probe", "export", folder / workload)
        output(folder / workload / "watch", *_case(workload), cwd=FOLDER)
        records.append(list(read_records(folder / workload / "recordings").values()))
    trainers = [record for record in records[0] if isinstance(record, TrainerRecord)]
    fast, slow = sorted(trainers, key=lambda record: record.rank or 0)
    worker = next(record for record in records[1] if not isinstance(record, TrainerRecord))
    (folder / "ranks").mkdir()
    for rank in range(_RANKS):
        host, pid = f"node{rank // 8}", 100 * rank
        source = slow if rank == 777 else fast
        copies = [
            msgspec.structs.replace(source, host=host, pid=pid, rank=rank, world_size=_RANKS),
            *(msgspec.structs.replace(worker, host=host, pid=pid + 1 + n) for n in range(_WORKERS)),
        ]
        for copy in copies:
            (folder / "ranks" / f"{copy.pid}.json").write_bytes(msgspec.json.encode(copy))
    largest_bytes = max(path.stat().st_size for path in (folder / "ranks").iterdir())
    return seconds(*STOKER, "analyze", folder / "ranks"), largest_bytes


def main() -> None:
    with benchmark() as bench:
        with bench.part("--help"):
            bare_s = statistics.median(seconds(sys.executable, "-c", "pass") for _ in range(15))
            help_s = statistics.median(seconds(*STOKER, "--help") for _ in range(15))
            print(f"--help: {help_s:.2f} s, {help_s / bare_s:.1f}x an empty Python")
        with bench.part("report"):
            delay_s = statistics.median(_report_delay_s(bench.folder) for _ in range(3))
            print(f"report after the job's end: {delay_s:.2f} s")
        with bench.part("demo"):
            print(f"demo: {seconds(*STOKER, 'demo', cwd=bench.folder):.0f} s")
        with bench.part("ranks"):
            merge_s, largest_bytes = _merge_s(bench.folder)
            print(
                f"{_RANKS:,} ranks and {_RANKS * _WORKERS:,} workers: {merge_s:.1f} s; "
                f"largest file {largest_bytes / 1000:.0f} kB"
            )


if __name__ == "__main__":
    main()
