"""The time of `stoker fleet` on 10,000 different jobs: at first, and once they have been read."""

import json
import os
import sys
from pathlib import Path

from stoker.evals.benchmarks.common import benchmark, cost_of, median_costs, output
from stoker.evals.suites.jobs import STOKER

_JOBS = 10_000


def _copy_as_jobs(recordings: Path, cluster: Path, jobs: int) -> None:
    records = {path.name: json.loads(path.read_bytes()) for path in recordings.glob("*.json")}
    for number in range(jobs):
        folder = cluster / f"user{number % 50}" / str(number)
        folder.mkdir(parents=True)
        command = f"python train.py --config configs/sweep/{number}.yaml --seed {number}"
        origin = {"command": command, "name": f"sweep{number}", "started_unix_s": number + 1}
        for name, record in records.items():
            (folder / name).write_text(json.dumps(record | {"origin": origin}))


def main() -> None:
    jobs = int(sys.argv[1]) if sys.argv[1:] else _JOBS
    with benchmark() as bench, bench.part("fleet"):
        os.environ["XDG_CACHE_HOME"] = str(bench.folder)
        probe, cluster = bench.folder / "probe", bench.folder / "cluster"
        output(*STOKER, "probe", "export", probe)
        output(probe / "watch", sys.executable, "-m", "stoker.evals.workloads.slow_transform")
        _copy_as_jobs(probe / "recordings", cluster, jobs)
        command = [*STOKER, "fleet", str(cluster), "--csv", str(bench.folder / "jobs.csv")]
        print(f"{jobs:,} jobs, at first: {cost_of(command, bench.folder)}")
        print(f"{jobs:,} jobs, once read: {median_costs([command], bench.folder, rounds=3)[0]}")


if __name__ == "__main__":
    main()
