"""Time added to a 10 ms step by Stoker, py-spy and TraceML, each beside the bare job.

A machine's speed drifts by more than the effect, so watched and bare copies of one job stay alive
together and take turns of 20 steps. Each pair of launches gives one figure, its median ratio; the
interval is over the pairs. With --from-start, each job instead runs its first 500 steps at once.
"""

import argparse
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stoker.evals.benchmarks.common import benchmark, is_at_hand, traceml_run
from stoker.evals.cases import FOLDER
from stoker.evals.suites.jobs import STOKER, end_group
from stoker.tools.errors import StokerError

_TOOLS = ("stoker", "py-spy", "traceml")
_SCRIPT = "timed_job.py"
# Milliseconds of work in the model and in the worker, by which of them sets the pace.
_WORK_MS = {"model": ["8.5", "0"], "worker": ["0", "9.5"]}
# More pairs are measured in further lots, so that memory and background load stay the same.
_PAIRS_AT_ONCE = 6
# For a 95% interval, by the number of pairs.
_STUDENT_T = {6: 2.571, 12: 2.201, 24: 2.069, 48: 2.012, 96: 1.985}
_ROUNDS = 16
# Stoker's sampler reaches its steady rate after this long.
_SETTLING_S = 60
_PATIENCE_S = 120


class Pair(NamedTuple):
    """The mean step time in each turn, of a bare job and of a watched one."""

    bare_s: list[float]
    watched_s: list[float]

    @property
    def added_share(self) -> float:
        return statistics.median(watched / bare - 1 for bare, watched in zip(*self, strict=True))


def _command(tool: str, arguments: list[str], number: int) -> list[str]:
    if tool == "traceml":
        return [*traceml_run(_SCRIPT, f"run{number}"), "--args", *arguments, tool]
    watcher = {
        "bare": [],
        "stoker": [*STOKER, "run", "--"],
        "py-spy": [tool, "record", "--subprocesses", "--output", f"{number}.svg", "--"],
    }[tool]
    return [*watcher, sys.executable, _SCRIPT, *arguments]


@contextmanager
def _launched(command: list[str], folder: Path, server: socket.socket) -> Iterator[socket.socket]:
    """Starts a job and yields its connection. The job ends once that is closed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        try:
            try:
                job = server.accept()[0]
            except TimeoutError:
                log.seek(0)
                raise StokerError(f"The job never began: {log.read()[-1500:]}") from None
            with job:
                job.settimeout(_PATIENCE_S)
                yield job
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_S / 4)
            end_group(process)


def _turn(job: socket.socket, block: bytes = b"+") -> float:
    job.sendall(block)
    return float(job.recv(64))


def _one_lot(tool: str, arguments: list[str], from_start: bool) -> list[Pair]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copy(FOLDER / "workloads" / _SCRIPT, folder)
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(folder / "turns"))
        server.listen()
        server.settimeout(_PATIENCE_S)
        times_s: dict[socket.socket, list[float]] = {}
        firsts_s = []
        for number, name in enumerate(["bare", tool] * _PAIRS_AT_ONCE):
            command = _command(name, [str(folder / "turns"), *arguments], number)
            if from_start:
                with _launched(command, folder, server) as job:
                    firsts_s.append([_turn(job, b"*")])
                continue
            job = stack.enter_context(_launched(command, folder, server))
            times_s[job] = []
            _turn(job)
        if tool == "stoker" and not from_start:
            time.sleep(_SETTLING_S)
        for number in range(_ROUNDS):
            for job in reversed(times_s) if number % 2 else times_s:
                times_s[job].append(_turn(job))
    each = firsts_s or list(times_s.values())
    return list(map(Pair, each[::2], each[1::2]))


def summary(pairs: Sequence[Pair]) -> str:
    added = [pair.added_share for pair in pairs]
    margin = _STUDENT_T[len(added)] * statistics.stdev(added) / len(added) ** 0.5
    step_ms = 1000 * statistics.median(time_s for pair in pairs for time_s in pair.bare_s)
    return f"{statistics.fmean(added):+.2%} ± {margin:.2%} on {step_ms:.1f} ms, {len(added)} pairs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=_TOOLS, default=_TOOLS)
    parser.add_argument("--pace", nargs="+", choices=list(_WORK_MS), default=list(_WORK_MS))
    parser.add_argument(
        "--pairs",
        type=int,
        choices=list(_STUDENT_T),
        default=_PAIRS_AT_ONCE,
        help="four times as many halve the interval; under Stoker, each six take 2.5 minutes",
    )
    parser.add_argument("--from-start", action="store_true", help="time the first 500 steps")
    parser.add_argument("--idle-threads", type=int, default=0, help="start that many in each job")
    options = parser.parse_args()
    with benchmark() as bench:
        for tool in filter(is_at_hand, options.tools):
            for pace in options.pace:
                with bench.part(name := f"{tool}, the {pace} sets the pace"):
                    pairs: list[Pair] = []
                    while len(pairs) < options.pairs:
                        pairs += _one_lot(
                            tool, [*_WORK_MS[pace], str(options.idle_threads)], options.from_start
                        )
                    print(f"{name}: {summary(pairs)}")


if __name__ == "__main__":
    main()
