"""CPU time and peak memory of `stoker analyze` on logs, beside awk that is told their columns."""

from stoker.evals.benchmarks.common import benchmark, median_costs
from stoker.evals.suites.jobs import STOKER

_STEP = (
    "2024/05/01 10:00:00 - mmengine - INFO - Iter(train) [{n:7d}/9000000]  lr: 1.9820e-03  "
    "eta: 8:01:02  time: 0.5{noise:03}  data_time: 0.2{noise:03}  loss: 1.{noise}\n"
)
_GPU = "2024/05/01 10:00:00.{noise:03}, {gpu}, NVIDIA A100-SXM4-80GB, 95 %, 40000 MiB, 3{noise} W\n"
_GPU_HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB], power.draw [W]\n"
_LOGS = {
    "steps": ("", _STEP, "{time += $(NF-4); data += $(NF-2)} END {print data / time}"),
    "GPUs": (_GPU_HEADER, _GPU, "{busy += $6} END {print busy / NR}"),
}
# The first is read whole, and the others in evenly spread blocks.
_ROWS = (100_000, 1_000_000, 5_000_000)


def main() -> None:
    with benchmark() as bench:
        path = bench.folder / "log"
        for name, (header, line, program) in _LOGS.items():
            for rows in _ROWS:
                with bench.part(f"{name}, {rows} rows"), path.open("w") as file:
                    file.write(header)
                    file.writelines(line.format(n=n, noise=n % 997, gpu=n % 8) for n in range(rows))
                    file.flush()
                    commands = [[*STOKER, "analyze", str(path)], ["awk", program, str(path)]]
                    own, peer = median_costs(commands, bench.folder, rounds=3)
                    size_mb = file.tell() / 1e6
                    print(
                        f"{name}, {size_mb:.0f} MB: {own}; {size_mb / own.cpu_s:.0f} MB/s with "
                        f"start-up, {own.cpu_s / peer.cpu_s:.1f}x awk's CPU time"
                    )


if __name__ == "__main__":
    main()
