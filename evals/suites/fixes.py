"""The fixes suite: applies a fix, and times the job with and without it by the job's own clock."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from stoker.advisor.capabilities.base import Context
from stoker.evals import cases
from stoker.evals.suite import Case, Options, Outcome, Split, Suite, fingerprint
from stoker.evals.suites.jobs import SCRIPT, STOKER, Finished, Job, disguise, execute, report_of
from stoker.tools.errors import StokerError

# All three are just outside the 10% by which short runs vary.
MIN_GAIN = 1.15
MIN_HARMLESS = 0.85
MAX_CLAIM_ERROR = 0.25
_BUDGET_S = 120
_TIMED_S = 1.5
_GENERIC = {"num_workers": 4, "pin_memory": True, "persistent_workers": True}
_NOTES = (
    "The jobs run on the CPU, and need two idle cores. A gain is from two short runs a side, so "
    "it varies by about 10%.",
    "generic sets num_workers=4, pin_memory and persistent_workers on every DataLoader.",
)


class Task(NamedTuple):
    job: Job
    split: Split
    # Whether loader settings can make it clearly faster. If not, changing nothing passes.
    can_gain: bool = True
    # Order is free within this many samples. The map-style jobs must keep theirs exactly.
    epoch_samples: int = 1
    quick: bool = False


class Fix(NamedTuple):
    printed: str
    changed_files: Sequence[str]
    # Changed by the trials, or without being in the diff.
    stray_files: Sequence[str] = ()
    claimed_speedup: float | None = None


_Fixer = Callable[[Job, Path, Context], Fix]


def _job(workload: str, *edits: tuple[str, str]) -> Job:
    return disguise(cases.Case(workload, None, edits=edits))


def tasks() -> list[Task]:
    return [
        Task(_job("no_workers"), "tuning"),
        Task(_job("restarting_workers"), "tuning", quick=True),
        Task(_job("tiny_samples"), "tuning"),
        Task(_job("healthy"), "tuning", can_gain=False),
        Task(_job("photos_without_workers", ("side=200", "side=300")), "held_out"),
        Task(_job("http_store", ("0.003", "0.01")), "held_out"),
        # One worker is safe and may gain a little. More would repeat every sample.
        Task(_job("stream_without_shards"), "held_out", can_gain=False, epoch_samples=320),
    ]


def load(options: Options) -> Suite:
    by_id = {task.job.case.name: task for task in tasks()}

    def contend(fixer: _Fixer, case: Case, scratch: Path, context: Context) -> Outcome:
        return _attempt(by_id[case.id], fixer, scratch, context)

    return Suite(
        [
            Case(name, t.split, fingerprint(t.job.files, t.can_gain, t.epoch_samples), t.quick)
            for name, t in by_id.items()
        ],
        {"stoker": partial(contend, _stoker), "generic": partial(contend, generic)},
        notes=_NOTES,
    )


def _attempt(task: Task, fixer: _Fixer, scratch: Path, context: Context) -> Outcome:
    job = task.job
    job.check_machine()
    plain, patched = job.write(scratch / "first"), job.write(scratch / "second")
    fix = fixer(job, patched, context)
    runs: dict[Path, list[Finished]] = {plain: [], patched: []}
    if fix.changed_files:
        # This order cancels a steady drift in the machine's speed.
        for folder in (plain, patched, patched, plain):
            runs[folder].append(execute(job.command, folder, context, job_seconds=_TIMED_S))
    for run in runs[plain]:
        if run.status or not run.timings:
            raise StokerError(f"The job failed even without a fix: {run.stderr[-1500:]}")
    return score(task, fix, runs[plain], runs[patched])


def _stoker(job: Job, folder: Path, context: Context) -> Fix:
    report, printed = report_of(["tune"], job, folder, context, _BUDGET_S)
    plan = report.plan
    by_trials = _changed_files(job, folder)
    if not plan or not plan[0].diff:
        return Fix(printed, by_trials, stray_files=by_trials)
    applied = execute([*STOKER, "apply", "last"], folder, context)
    changed = _changed_files(job, folder)
    unnamed = [name for name in changed if f"+++ b/{name}\n" not in plan[0].diff]
    return Fix(
        f"{printed}\n{applied.stdout}{applied.stderr}",
        changed,
        stray_files=sorted({*by_trials, *unnamed}),
        claimed_speedup=plan[0].speedup,
    )


def generic(job: Job, folder: Path, _: Context) -> Fix:
    tree = ast.parse(job.files[SCRIPT])
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "DataLoader":
            node.keywords = [each for each in node.keywords if each.arg not in _GENERIC]
            node.keywords += [ast.keyword(name, ast.Constant(v)) for name, v in _GENERIC.items()]
    (folder / SCRIPT).write_text(ast.unparse(tree))
    return Fix(f"Set {_GENERIC}.", [SCRIPT])


def _changed_files(job: Job, folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    now = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    before = {name: text.encode() for name, text in job.files.items()}
    return sorted(name for name in {*now, *before} if now.get(name) != before.get(name))


def score(task: Task, fix: Fix, plain: Sequence[Finished], patched: Sequence[Finished]) -> Outcome:
    """Scores a fix by unwatched runs of the job, of which there are none if nothing changed."""
    crash = next((run for run in patched if run.status or not run.timings), None)
    figures = {}
    same = False
    if crash:
        lines = [f"The patched job failed with status {crash.status}: {crash.stderr[-1500:]}"]
    else:
        figures["real_speedup"] = _step_ms(plain) / _step_ms(patched) if patched else 1
        same = all(_same_samples(*pair, task) for pair in zip(plain, patched, strict=True))
        lines = [
            f"Unwatched, it ran at {figures['real_speedup']:.2f} times the speed, on "
            f"{'the same' if same else 'other'} samples."
            if patched
            else "Nothing was changed."
        ]
        for side, runs in (("Plain", plain), ("Patched", patched)):
            lines += [f"{side}: {_step_ms([run]):.3g} ms a step." for run in runs]
    real = figures.get("real_speedup", 0)
    checks = {"gain": real >= MIN_GAIN} if task.can_gain else {}
    if fix.claimed_speedup:
        lines.append(f"The claim was {fix.claimed_speedup:.2f}.")
        error = abs(fix.claimed_speedup / real - 1) if real else None
        checks["claim"] = error is not None and error <= MAX_CLAIM_ERROR
        figures |= {} if error is None else {"claim_error_share": error}
    if fix.stray_files:
        lines.append(f"Files were changed outside the diff: {', '.join(fix.stray_files)}.")
    checks["same_samples"] = same
    checks["no_harm"] = same and real >= MIN_HARMLESS and not fix.stray_files
    return Outcome(checks=checks, figures=figures, transcript="\n".join([*lines, "", fix.printed]))


def _step_ms(runs: Sequence[Finished]) -> float:
    return geometric_mean(run.timings[0].step_ms for run in runs)


def _same_samples(plain: Finished, patched: Finished, task: Task) -> bool:
    """Returns whether both runs drew the same samples in each whole epoch, and in at least one."""
    before, after, size = plain.timings[0].samples, patched.timings[0].samples, task.epoch_samples
    starts = range(0, min(len(before), len(after)) - size + 1, size)
    return bool(starts) and all(
        sorted(before[at : at + size]) == sorted(after[at : at + size]) for at in starts
    )
