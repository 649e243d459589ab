"""`stoker tune` beside an exhaustive grid, and its claims beside fresh, unwatched runs."""

import argparse
import itertools
import json
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.jobs import RUN, RunArguments
from stoker.advisor.capabilities.catalog.tuning import TUNE, TuneArguments
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.proving.diffs import apply_diff
from stoker.advisor.report.schema import Report
from stoker.evals.benchmarks.common import Bench, benchmark, output
from stoker.evals.cases import FOLDER
from stoker.evals.suites.jobs import edited
from stoker.tools.errors import StokerError

_GRID_S, _CHECK_S, _CHECKS = 2, 2.5, 4
_GRID: list[dict[str, int | None]] = [{"num_workers": 0, "multiprocessing_context": None}] + [
    {"num_workers": count, "prefetch_factor": depth, "persistent_workers": stay}
    for count, depth, stay in itertools.product((1, 2, 4, 8, 16, 32), (2, 4), (False, True))
]
# Runs a workload with other loader arguments, and without Stoker.
_OVERRIDE = """
import json, runpy, sys
from torch.utils.data import DataLoader
build, settings = DataLoader.__init__, json.loads(sys.argv.pop())
DataLoader.__init__ = lambda *args, **given: build(*args, **{**given, **settings})
runpy.run_module(sys.argv.pop(), run_name="__main__")
"""


class WhatIf(NamedTuple):
    """A predicted change, and the edit to the workload that makes it."""

    change: str
    old: str
    new: str


_WORKLOADS = {
    "no_workers": [
        WhatIf("free or cached", "python_turns(1)", "0"),
        WhatIf(
            "twice as fast", "train(loader,", "from .common import Model\ntrain(loader, Model(5),"
        ),
    ],
    "remote_storage": [WhatIf("local disk", "time.sleep(0.01)", "pass")],
    "restarting_workers": [],
    "tiny_samples": [],
    "slow_transform": [WhatIf("second", "in (first, second)", "in (first,)")],
}


@contextmanager
def _copy() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FOLDER / "workloads", Path(folder, "workloads"))
        yield Path(folder)


def _step_ms(folder: Path, name: str, settings: Mapping[str, object], seconds: float) -> float:
    words = [sys.executable, "-c", _OVERRIDE, f"workloads.{name}", json.dumps(settings)]
    return float(json.loads(output(*words, cwd=folder, WORKLOAD_SECONDS=str(seconds)))["step_ms"])


def _in_turns(
    name: str, sides: Mapping[str, tuple[Path, Mapping[str, object]]]
) -> dict[str, float]:
    times_ms: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(_CHECKS):
        for side, (folder, settings) in sides.items():
            times_ms[side].append(_step_ms(folder, name, settings, _CHECK_S))
    return {side: statistics.fmean(each) for side, each in times_ms.items()}


def _command(name: str) -> str:
    return f"WORKLOAD_SECONDS=600 {shlex.quote(sys.executable)} -m workloads.{name}"


def _against_grid(name: str) -> None:
    with _copy() as plain, _copy() as patched:
        report = invoke(Call(TUNE, TuneArguments(_command(name), str(patched))), Context())
        if not report.tuning or report.failures:
            raise StokerError(f"It was not tuned: {[*report.failures, *report.gaps]}")
        item = report.plan[0] if report.plan else None
        if item and item.diff:
            apply_diff(item.diff, patched)
        started_s = time.monotonic()
        best = min(_GRID, key=lambda settings: _step_ms(plain, name, settings, _GRID_S))
        grid_s = time.monotonic() - started_s
        # The grid's best is timed again, as the least of 25 noisy times flatters it.
        sides = {"plain": (plain, {}), "tuned": (patched, {}), "grid": (plain, best)}
        ms = _in_turns(name, sides)
    print(
        f"{name}: {report.tuning.result} {item.settings if item else None}, grid {best}\n"
        f"  {ms['grid'] / ms['tuned']:.0%} of the grid's throughput, in "
        f"{report.tuning.seconds:.0f} s ({report.tuning.seconds / grid_s:.0%} of its time)\n"
        f"  {_claim('measured', report.tuning.speedup or 1, ms['plain'] / ms['tuned'])}"
    )


def _predictions(name: str, bench: Bench) -> None:
    with _copy() as plain:
        report = invoke(Call(RUN, RunArguments(_command(name), str(plain), seconds=8)), Context())
        for item in report.plan[:1]:
            if item.settings and item.speedup:
                real = _real_speedup(name, plain, plain, item.settings)
                print(f"{name}: {_claim(str(item.settings), item.speedup, real)}")
        for what_if in _WORKLOADS[name]:
            with bench.part(f"{name}, {what_if.change}"):
                _what_if(name, plain, report, what_if)


def _what_if(name: str, plain: Path, report: Report, what_if: WhatIf) -> None:
    changes = report.predictions.changes if report.predictions else []
    predicted = next((each for each in changes if what_if.change in each.change), None)
    if not predicted:
        raise StokerError(f"It is not among the predictions: {[c.change for c in changes]}")
    with _copy() as changed:
        path = changed / "workloads" / f"{name}.py"
        path.write_text(edited(name, [(what_if.old, what_if.new)]))
        real = _real_speedup(name, plain, changed, {})
    print(f"{name}: {_claim(predicted.change, predicted.speedup, real)}")


def _real_speedup(name: str, plain: Path, changed: Path, settings: Mapping[str, object]) -> float:
    ms = _in_turns(name, {"plain": (plain, {}), "changed": (changed, settings)})
    return ms["plain"] / ms["changed"]


def _claim(label: str, claimed: float, real: float) -> str:
    return (
        f"{label}: claimed {claimed:.2f}x, unwatched {real:.2f}x, error {claimed / real - 1:+.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(_WORKLOADS))
    parser.add_argument("--only", choices=("grid", "predictions"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(_WORKLOADS):
        parser.error(f"{min(unknown)} is none of {', '.join(_WORKLOADS)}")
    with benchmark() as bench:
        for name in options.workloads if options.only != "predictions" else ():
            with bench.part(f"{name}, beside the grid"):
                _against_grid(name)
        for name in options.workloads if options.only != "grid" else ():
            with bench.part(f"{name}, predictions"):
                _predictions(name, bench)


if __name__ == "__main__":
    main()
