"""What the benchmarks share: a scratch folder, a stopwatch, and parts that fail alone."""

import os
import signal
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import which
from typing import NamedTuple

from stoker.tools.errors import StokerError

# A child inherits its parent's peak memory, so a small process starts each and measures it.
_METER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, use = os.wait4(child.pid, 0)
print(use.ru_utime + use.ru_stime, use.ru_maxrss / 1024)
sys.exit(bool(status))
"""


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failed: list[str] = []

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Runs one part of a benchmark. A failure is printed, and the next part still runs."""
        try:
            yield
        except Exception as error:
            self.failed.append(name)
            reason = error if isinstance(error, StokerError) else traceback.format_exc()
            print(f"{name}: failed. {reason}")
        sys.stdout.flush()


@contextmanager
def benchmark() -> Iterator[Bench]:
    """Yields a Bench whose runs are not the user's, and exits with status 1 if a part failed."""
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(XDG_DATA_HOME=name, XDG_STATE_HOME=name)
        # py-spy is installed beside Stoker.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        # Stopped from outside, it still ends the jobs that it started.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield (bench := Bench(Path(name)))
        finally:
            signal.signal(signal.SIGTERM, before)
    if bench.failed:
        sys.exit(f"Failed: {'; '.join(bench.failed)}")


def is_at_hand(tool: str) -> bool:
    found = tool == "stoker" or which(tool) is not None
    if not found:
        print(f"{tool}: not on PATH, so not measured")
    return found


def output(*command: str | Path, cwd: Path | None = None, **variables: str) -> bytes:
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True)
    if result.returncode:
        said = result.stderr[-1500:].decode(errors="replace")
        raise StokerError(f"{command[0]} ended with status {result.returncode}: {said}")
    return result.stdout


def seconds(*command: str | Path, cwd: Path | None = None) -> float:
    started_s = time.perf_counter()
    output(*command, cwd=cwd)
    return time.perf_counter() - started_s


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s, {self.cpu_s:.2f} s of CPU, {self.peak_mib:.0f} MiB"


def cost_of(command: list[str], folder: Path) -> Cost:
    started_s = time.perf_counter()
    printed = output(
        *(sys.executable, "-S", "-c", _METER, *command),
        # Both keep their bytecode, as installed packages do, even where a checkout is told not to.
        PYTHONDONTWRITEBYTECODE="",
        PYTHONPYCACHEPREFIX=str(folder / "bytecode"),
    )
    return Cost(time.perf_counter() - started_s, *map(float, printed.split()))


def median_costs(commands: list[list[str]], folder: Path, rounds: int) -> list[Cost]:
    """Returns each command's median cost. They take turns, after a round to warm up."""
    costs = [[cost_of(command, folder) for command in commands] for _ in range(rounds + 1)][1:]
    return [
        Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*costs, strict=True)
    ]


def traceml_run(script: str, run_name: str) -> list[str]:
    """Returns the command that runs a script under TraceML, on free loopback ports."""
    with (
        socket.create_server(("127.0.0.1", 0)) as master,
        socket.create_server(("127.0.0.1", 0)) as aggregator,
    ):
        return [
            *("traceml", "run", script, "--run-name", run_name, "--master-addr", "127.0.0.1"),
            *("--master-port", str(master.getsockname()[1])),
            *("--aggregator-port", str(aggregator.getsockname()[1])),
        ]
