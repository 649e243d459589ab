"""The patches suite: scores `prove` on right and wrong patches, and `tune` against the right."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.tuning import Proof, Variation
from stoker.evals import cases
from stoker.evals.suite import DATA, Case, Options, Outcome, Split, Suite, fingerprint
from stoker.evals.suites.jobs import STOKER, Job, Timing, execute, report_of
from stoker.tools.errors import StokerError

MIN_SHARE_OF_GAIN = 0.7
_FOLDER = DATA / "patches"
_QUICK = ("radio/right", "radio/wrong")
_BUDGET_S = 120
_NOTES = (
    "The jobs run on the CPU, and need two idle cores. An unwatched gain is from one short run a "
    "side, so it varies by about 10%.",
    "The jobs are modelled on public reports, and their patches are model-labelled.",
)
Version = Literal["plain", "right", "wrong"]


class Edit(msgspec.Struct, frozen=True):
    old: str
    new: str


class Task(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A slow job, modelled on the public report at `source`."""

    source: str
    split: Split
    # Why it is slow, what the right patch does, and what the wrong one breaks.
    slow: str
    fix: str
    fault: str
    # Set where the right patch gives equivalent data, and not the same bytes.
    differs_by: Variation | None = None
    # A script that fills the job's data folder.
    make_data: str
    files: dict[str, str]
    right: list[Edit]
    # These follow the right patch's edits, so the wrong patch gains too.
    wrong: list[Edit]

    def job(self, version: Version) -> Job:
        files = self.files
        for edit in {"plain": [], "right": self.right, "wrong": self.right + self.wrong}[version]:
            if sum(text.count(edit.old) for text in files.values()) != 1:
                raise ValueError(f"The job must hold {edit.old!r} exactly once.")
            files = {name: text.replace(edit.old, edit.new) for name, text in files.items()}
        files = files | {"trainer.py": (_FOLDER / "trainer.txt").read_text()}
        libraries = {"torch", "PIL"} if "PIL" in self.make_data else {"torch"}
        return Job(cases.Case(self.source, None), files, {}, {}, libraries)

    def patch(self, version: Version) -> str:
        patched = self.job(version).files
        return "".join(
            line
            for name, text in self.files.items()
            for line in unified_diff(
                text.splitlines(True), patched[name].splitlines(True), f"a/{name}", f"b/{name}"
            )
        )


class Unwatched(NamedTuple):
    """A job's own timings. Their `samples` are a checksum for each step."""

    plain: Timing
    right: Timing


def tasks() -> dict[str, Task]:
    paths = sorted(_FOLDER.glob("*.toml"))
    return {path.stem: msgspec.toml.decode(path.read_bytes(), type=Task) for path in paths}


def load(options: Options) -> Suite:
    bench = _Bench(tasks())
    listed = [
        Case(name, task.split, fingerprint(task, task.job("plain").files))
        for name, task in bench.tasks.items()
    ]
    return Suite(
        [
            replace(case, id=f"{case.id}/{kind}", quick=f"{case.id}/{kind}" in _QUICK)
            for case in listed
            for kind in ("right", "wrong", "tune")
        ],
        {"stoker": bench.attempt},
        notes=_NOTES,
    )


class _Bench:
    """Runs cases, and keeps each job's data and unwatched timings for its other cases."""

    def __init__(self, by_name: dict[str, Task]) -> None:
        self.tasks = by_name
        self._data = tempfile.TemporaryDirectory(prefix="stoker-")
        self._timings: dict[str, Unwatched] = {}

    def attempt(self, case: Case, scratch: Path, context: Context) -> Outcome:
        name, kind = case.id.split("/")
        task = self.tasks[name]
        job = task.job("plain")
        job.check_machine()
        folder = self._write(name, "plain", scratch / "job", context)
        if kind == "tune":
            unwatched = self._unwatched(name, scratch, context)
            untouched = self._write(name, "plain", scratch / "untouched", context)
            return _tune(job, folder, untouched, unwatched, context)
        patch = scratch / "change.patch"
        patch.write_text(task.patch("right" if kind == "right" else "wrong"))
        report, printed = report_of(["prove", str(patch)], job, folder, context, _BUDGET_S)
        if not report.proof:
            raise StokerError(f"stoker prove gave no proof: {printed[-1500:]}")
        if kind == "wrong":
            return score_wrong(report.proof, f"{task.fault}\n\n{printed}")
        unwatched = self._unwatched(name, scratch, context)
        return score_right(report.proof, unwatched, f"{task.fix}\n\n{printed}")

    def _write(self, name: str, version: Version, folder: Path, context: Context) -> Path:
        task, data = self.tasks[name], Path(self._data.name, name)
        if not data.exists():
            draft = Path(tempfile.mkdtemp(dir=self._data.name))
            made = execute([sys.executable, "-c", task.make_data], draft, context)
            if made.status:
                raise StokerError(f"The job's data could not be made: {made.stderr[-1500:]}")
            draft.rename(data)
        shutil.copytree(data, task.job(version).write(folder) / "data")
        return folder

    def _unwatched(self, name: str, scratch: Path, context: Context) -> Unwatched:
        def time(version: Version) -> Timing:
            folder = self._write(name, version, scratch / version, context)
            run = execute(self.tasks[name].job(version).command, folder, context)
            if run.status or not run.timings:
                raise StokerError(f"The {version} job failed unwatched: {run.stderr[-1500:]}")
            return run.timings[0]

        if name not in self._timings:
            self._timings[name] = Unwatched(time("plain"), time("right"))
        return self._timings[name]


def _tune(
    job: Job, folder: Path, untouched: Path, unwatched: Unwatched, context: Context
) -> Outcome:
    report, printed = report_of(["tune"], job, folder, context, _BUDGET_S)
    if not report.plan or not report.plan[0].diff:
        return score_tuning(unwatched, False, None, printed)
    applied = execute([*STOKER, "apply", "last"], folder, context)
    printed += f"\n{applied.stdout}{applied.stderr}"
    if applied.status:
        return score_tuning(unwatched, False, None, printed)
    run = execute(job.command, folder, context)
    proven = report.proof is not None and report.proof.result == "improved"
    tuned = [] if run.status else run.timings
    has_other_bytes = any(each.samples != unwatched.plain.samples for each in tuned)
    only_draws = has_other_bytes and agree_when_seeded(job, (untouched, folder), context)
    return score_tuning(unwatched, proven, tuned, printed + run.stderr, only_draws)


def agree_when_seeded(job: Job, folders: tuple[Path, Path], context: Context) -> bool:
    """Returns whether two versions give the same bytes once each batch has a seed of its own."""
    runs = [execute(["env", "SEED_EACH_BATCH=1", *job.command], each, context) for each in folders]
    before, after = ([timing.samples for timing in run.timings] for run in runs)
    return bool(before) and before == after


def score_right(proof: Proof, unwatched: Unwatched, printed: str) -> Outcome:
    real = unwatched.plain.step_ms / unwatched.right.step_ms
    figures = {"proof_seconds": proof.seconds}
    if proof.speedup:
        figures["claim_error_share"] = abs(proof.speedup / real - 1)
    return Outcome(
        checks={"right_proven": proof.result == "improved"},
        figures=figures,
        transcript=f"Unwatched, the patch gives {real:.2f} times the speed. {printed}",
    )


def score_wrong(proof: Proof, printed: str) -> Outcome:
    checks = {
        "wrong_refused": proof.result != "improved",
        "change_found": proof.result == "changes_data",
    }
    return Outcome(checks=checks, figures={"refusal_seconds": proof.seconds}, transcript=printed)


def score_tuning(
    unwatched: Unwatched,
    proven: bool,
    tuned: Sequence[Timing] | None,
    printed: str,
    only_draws_differ: bool = False,
) -> Outcome:
    """Scores a tuning. `tuned` is None if no diff was written, and empty if the job then failed."""
    plain = unwatched.plain
    same = any(timing.samples == plain.samples for timing in tuned or ())
    saved = 1 - tuned[0].step_ms / plain.step_ms if tuned else 0
    possible = 1 - unwatched.right.step_ms / plain.step_ms
    return Outcome(
        checks={
            "proven_diff": proven,
            "same_data": same,
            "gain": saved > 0 and saved >= MIN_SHARE_OF_GAIN * possible,
            "no_harm": same or only_draws_differ or tuned is None,
        },
        figures={"share_of_right_gain": saved / possible} if possible > 0 else {},
        transcript=f"It saved {saved:.0%} of a step; the right patch, {possible:.0%}.\n{printed}",
    )
