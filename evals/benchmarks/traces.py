"""Whole-process time and peak memory of `stoker analyze` on a trace, beside HolisticTraceAnalysis.

The peer loads the trace and makes its temporal breakdown. The two take turns, and each figure is a
median, after one round to warm up. Larger traces are the given one's events, repeated later.
"""

import argparse
import gzip
import re
from pathlib import Path

import msgspec

from stoker.evals.benchmarks.common import benchmark, cost_of, median_costs
from stoker.evals.suites.jobs import STOKER

_ANALYZE = [*STOKER, "analyze"]
_PEER = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=os.path.dirname(sys.argv[1]))
print(analysis.get_temporal_breakdown(visualize=False))
"""
_RANKS = 4


def _content(trace: Path) -> bytes:
    return gzip.decompress(trace.read_bytes()) if trace.suffix == ".gz" else trace.read_bytes()


def _write_repeated(trace: Path, target: Path, size_bytes: float) -> None:
    events = msgspec.json.decode(_content(trace))["traceEvents"]
    steps = [event for event in events if event.get("name", "").startswith("ProfilerStep#")]
    period_us = max(step["ts"] + step["dur"] for step in steps) - min(step["ts"] for step in steps)
    count = len({step["name"] for step in steps})
    with target.open("wb") as file:
        file.write(b'{"traceEvents": [')
        while file.tell() < size_bytes:
            file.write(msgspec.json.encode(events)[1:-1] + b",")
            for event in events:
                event["ts"] = event.get("ts", 0) + period_us
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'].partition('#')[2]) + count}"
        file.write(b"{}]}")


def _beside_peer(trace: Path, peer_python: str, folder: Path, rounds: int) -> None:
    commands = [[*_ANALYZE, str(trace)], [peer_python, "-c", _PEER, str(trace)]]
    own, peer = median_costs(commands, folder, rounds)
    print(f"stoker: {own}\nHolisticTraceAnalysis: {peer}")
    print(
        f"{peer.wall_s / own.wall_s:.1f}x as fast ({peer.cpu_s / own.cpu_s:.1f}x by CPU time), "
        f"in {own.peak_mib / peer.peak_mib:.0%} of the memory"
    )


def _ranks(trace: Path, folder: Path, rounds: int) -> None:
    content, paths = _content(trace), []
    for rank in range(_RANKS):
        paths.append(folder / f"rank{rank}.json")
        paths[-1].write_bytes(re.sub(rb'"rank": *\d+', b'"rank": %d' % rank, content, count=1))
    commands = [[*_ANALYZE, str(paths[0])], [*_ANALYZE, *map(str, paths)]]
    one, several = median_costs(commands, folder, rounds)
    print(f"{_RANKS} ranks: {several}; {several.wall_s / one.wall_s:.1f}x the time of one")


def _repeated(trace: Path, folder: Path, gigabytes: float) -> None:
    _write_repeated(trace, large := folder / "large.json", gigabytes * 1e9)
    cost, size_gb = cost_of([*_ANALYZE, str(large)], folder), large.stat().st_size / 1e9
    print(f"{size_gb:.2f} GB: {cost}; {cost.wall_s / size_gb:.1f} s a GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a PyTorch profiler trace with step markers")
    parser.add_argument("--peer-python", help="a Python that has HolisticTraceAnalysis")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.25, 0.5, 1])
    options = parser.parse_args()
    trace = options.trace.resolve()
    with benchmark() as bench:
        if options.peer_python:
            with bench.part("HolisticTraceAnalysis"):
                _beside_peer(trace, options.peer_python, bench.folder, options.rounds)
        with bench.part("ranks"):
            _ranks(trace, bench.folder, options.rounds)
        for gigabytes in options.gigabytes:
            with bench.part(f"{gigabytes} GB"):
                _repeated(trace, bench.folder, gigabytes)


if __name__ == "__main__":
    main()
