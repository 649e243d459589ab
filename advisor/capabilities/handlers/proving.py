"""`stoker prove` and `stoker apply`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.advisor.capabilities.base import Context, NewRun
from stoker.advisor.capabilities.catalog.tuning import (
    ApplyArguments,
    ProveArguments,
    TrialArguments,
)
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.conclusion import prove_and_report, summary_of
from stoker.advisor.proving.diffs import DoesNotApply, apply_diff, content_of, files_after
from stoker.advisor.proving.launcher import TrialLimits
from stoker.advisor.proving.prover import Prover
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.report.tuning import Proof
from stoker.tools.errors import UsageError
from stoker.tools.job.command import Command
from stoker.tools.job.watchdog import sandbox_folder
from stoker.tools.trials.sandbox import Sandbox

_MAX_PATCH_BYTES = 10_000_000


def prove(arguments: ProveArguments, context: Context) -> NewRun:
    if sum(each is not None for each in (arguments.patch, arguments.against, arguments.words)) != 1:
        raise UsageError(
            "Give one of a patch file, --against REV or --with WORDS, and then the job's command "
            "after --. For example: stoker prove fix.patch -- python train.py"
        )
    folder = Command.parse(arguments.command, arguments.cwd).cwd
    if arguments.words is not None:
        change = Change.of_words(arguments.words)
        return proven(change, f"Add {change.label} to the job's command.", arguments, context)
    if arguments.against is not None:
        baseline = Change.back_to(arguments.against, folder)
        action = f"Keep the changes since {arguments.against}."
        return proven(Change("working tree"), action, arguments, context, baseline)
    try:
        files = files_after(_read_patch(arguments.patch or ""), folder)
    except DoesNotApply as error:
        return _failed(f"The patch does not apply. {error}")
    if all(content == content_of(path) for path, content in files.items()):
        raise UsageError("The patch leaves every file as it is, so there is nothing to prove.")
    names = ", ".join(os.path.relpath(path, folder.resolve()) for path in files)
    return proven(Change("patched", files), f"Apply the patch to {names}.", arguments, context)


def _failed(reason: str) -> NewRun:
    proof = Proof(result="failed", reason=reason)
    report = Report(command="prove", summary=summary_of(proof, 0), proof=proof, failures=[reason])
    return NewRun(report)


def proven(
    change: Change,
    action: str,
    arguments: TrialArguments,
    context: Context,
    baseline: Change | None = None,
) -> NewRun:
    """Proves a change in a sandbox. `action` is what the plan tells the user, if it gains."""
    with sandbox_for(arguments) as sandbox:
        prover = Prover(sandbox, limits_for(arguments, context), baseline)
        return NewRun(prove_and_report(prover, change, action))


@contextmanager
def sandbox_for(arguments: TrialArguments) -> Iterator[Sandbox]:
    command = Command.parse(arguments.command, arguments.cwd)
    names = (arguments.allow_server or "").split(",")
    servers = tuple(name.strip() for name in names if name.strip())
    with sandbox_folder() as scratch:
        yield Sandbox.choose(command, arguments.isolation, arguments.allow_remote, scratch, servers)


def limits_for(arguments: TrialArguments, context: Context) -> TrialLimits:
    return TrialLimits(arguments.budget, context.cancelled.is_set, context.say)


def apply(arguments: ApplyArguments, context: Context) -> Report:
    report = saved.load(arguments.id)
    folder, diff = saved.proven_diff(report)
    return Report(command="apply", summary=what_changed(apply_diff(diff, folder), report))


def what_changed(names: list[str], report: Report) -> str:
    sentences = [f"Changed {', '.join(names)}."]
    if report.tuning and report.tuning.outside_the_diff:
        sentences += ["The gain also needs this:", *report.tuning.outside_the_diff]
    return " ".join(sentences)


def _read_patch(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            content = file.read(_MAX_PATCH_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the patch {name}: {error.strerror}. The job's command goes after --."
        ) from error
    if len(content) > _MAX_PATCH_BYTES:
        raise UsageError(f"The patch is over {_MAX_PATCH_BYTES // 10**6} MB, which is the limit.")
    # PowerShell's > writes UTF-16.
    is_wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")
