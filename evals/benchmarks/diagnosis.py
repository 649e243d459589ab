"""Stoker, TraceML and py-spy on held-out jobs, each scored only on what it offers.

TraceML gives a verdict and no line. py-spy gives lines and no verdict. A profiler cannot name a
loader's argument, so lines are scored only where the fault is code that runs.
"""

import argparse
import ast
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stoker.advisor.capabilities.base import Context
from stoker.evals.benchmarks.common import Bench, benchmark, is_at_hand, traceml_run
from stoker.evals.cases import HELD_OUT
from stoker.evals.suites.diagnosis import score, watch
from stoker.evals.suites.jobs import SCRIPT, Finished, Job, disguise, execute
from stoker.tools.errors import StokerError

_JOBS = (
    "healthy_photos-near",
    "photos_without_workers-mild",
    "lightning_spectrograms-severe",
    "median_filter-mild",
    "whole_shard_parsed-severe",
    "tokenising_collate-mild",
    "http_store-severe",
    "balancing_sampler-mild",
    "python_metric-severe",
    "rank_with_large_photos-mild",
)
_TRACEML_VERDICTS = {
    "INPUT_BOUND": "input",
    "INPUT_STRAGGLER": "input",
    "H2D_BOUND": "input",
    "RESIDUAL_HEAVY": "host",
    "COMPUTE_BOUND": "compute",
    "NO_CLEAR_PERFORMANCE_BOTTLENECK": "compute",
}
_USER_FRAME = re.compile(r"(\S+) \((?:.*/)?(train|kit|kit_data)\.py:(\d+)\)")


class Answer(NamedTuple):
    said: str
    # None where the tool offers none, or the job has none to find.
    verdict_right: bool | None = None
    line_right: bool | None = None


def _has_line(job: Job) -> bool:
    return job.case.cause not in (None, "too_few_workers")


def _stoker(job: Job, scratch: Path) -> Answer:
    report, _ = watch(job, scratch, Context())
    checks = score(job, report).checks
    said = ", ".join([str(report.verdict), *(finding.cause for finding in report.findings)])
    return Answer(said, checks["verdict"], checks["line"] if _has_line(job) else None)


def _traceml(job: Job, scratch: Path) -> Answer:
    # It needs no added lines under Lightning.
    if "lightning" not in job.libraries:
        job = replace(job, files={**job.files, "kit.py": _with_traced_step(job.files["kit.py"])})
    folder = job.write(scratch / "job")
    words = [*traceml_run(SCRIPT, "run"), "--nproc-per-node", "2" if job.case.distributed else "1"]
    summary = _output(folder / "logs/run/final_summary.json", execute(words, folder, Context()))
    kind = json.loads(summary)["primary_diagnosis"]["kind"]
    return Answer(kind, verdict_right=_TRACEML_VERDICTS.get(kind) == job.case.verdict)


def _with_traced_step(source: str) -> str:
    """Wraps the loop's whole body for TraceML, as its README does, so it sees host code too."""
    tree = ast.parse(f"import traceml_ai as traceml\ntraceml.init(mode='auto')\n{source}")
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and ast.unparse(node.iter) == "watch.batches(loader)":
            traced = ast.withitem(ast.parse("traceml.trace_step(model)", mode="eval").body)
            node.body = [ast.With([traced], node.body)]
    return ast.unparse(ast.fix_missing_locations(tree))


def _py_spy(job: Job, scratch: Path) -> Answer:
    """Answers with the hottest line in the script's functions, as a reader of py-spy would."""
    if not _has_line(job):
        return Answer("no line to find")
    folder = job.write(scratch / "job")
    words = ["py-spy", "record", "--subprocesses", "--idle", "--format", "raw", "--output", "out"]
    stacks = _output(folder / "out", execute([*words, "--", *job.command], folder, Context()))
    samples: Counter[int] = Counter()
    for row in stacks.splitlines():
        stack, count = row.rsplit(" ", 1)
        frames = [found for each in stack.split(";") if (found := _USER_FRAME.fullmatch(each))]
        if frames and frames[-1][2] == "train" and frames[-1][1] != "<module>":
            samples[int(frames[-1][3])] += int(count)
    line = max(samples, key=samples.__getitem__, default=None)
    return Answer(f"line {line}", line_right=any(line in s for s in job.culprit_lines.values()))


def _output(path: Path, finished: Finished) -> str:
    if not path.exists():
        raise StokerError(f"It wrote no {path.name}: {finished.stderr[-500:]}")
    return path.read_text()


_TOOLS: dict[str, Callable[[Job, Path], Answer]] = {
    "stoker": _stoker,
    "traceml": _traceml,
    "py-spy": _py_spy,
}


def _measure(tool: str, jobs: list[Job], bench: Bench) -> None:
    answers = []
    started_s = time.monotonic()
    for job in jobs:
        name = f"{tool}, {job.case.name}"
        with bench.part(name), tempfile.TemporaryDirectory() as scratch:
            job.check_machine()
            answers.append(answer := _TOOLS[tool](job, Path(scratch)))
            print(f"  {name}: {answer.said}{' WRONG' if False in answer else ''}")
    verdicts = _tally([answer.verdict_right for answer in answers])
    lines = _tally([answer.line_right for answer in answers])
    print(f"{tool}: verdict {verdicts}, line {lines}, in {time.monotonic() - started_s:.0f} s")


def _tally(marks: list[bool | None]) -> str:
    scored = [mark for mark in marks if mark is not None]
    return f"{sum(scored)} of {len(scored)}" if scored else "not scored"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=list(_TOOLS), default=list(_TOOLS))
    parser.add_argument("--jobs", nargs="+", choices=_JOBS, default=_JOBS, metavar="JOB")
    options = parser.parse_args()
    jobs = [disguise(case) for case in HELD_OUT if case.name in options.jobs]
    with benchmark() as bench:
        for tool in filter(is_at_hand, options.tools):
            _measure(tool, jobs, bench)


if __name__ == "__main__":
    main()
