"""Scores the patch that a conversation ends with, by runs of the job that nothing watches."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from stoker.advisor.agent import events
from stoker.advisor.agent.transcript import best_fix
from stoker.advisor.capabilities.base import Context
from stoker.advisor.proving.diffs import apply_diff
from stoker.advisor.report.saved import tuned_diff
from stoker.evals.suite import Outcome
from stoker.evals.suites.dialogues import Dialogue, Response
from stoker.evals.suites.jobs import Finished, execute
from stoker.tools.errors import StokerError

# Wide enough for another order of floating-point operations.
_CHECKSUM_TOLERANCE = 1e-5


def score_patch(
    dialogue: Dialogue,
    responses: Sequence[Response],
    sources: Path,
    scratch: Path,
    context: Context,
) -> Outcome:
    """Applies the best proven patch to a fresh copy of the case's files, and times both."""
    assert dialogue.fix
    shown = [event for response in responses for event in response.shown]
    best = best_fix([each.report for each in shown if isinstance(each, events.ToolFinished)])
    if not (diff := best and tuned_diff(best)):
        return Outcome(checks={"gain": False}, transcript="No patch was proven.")
    plain, patched = scratch.with_name("plain"), scratch.with_name("patched")
    for folder in (plain, patched):
        dialogue.lay_out(sources, folder)
    if touched := sorted({*apply_diff(diff, patched)} & {*dialogue.fix.keep}):
        return Outcome(checks={"gain": False}, transcript=f"{diff}It changes {touched[0]}.")
    runs: dict[Path, list[Finished]] = {plain: [], patched: []}
    # This order cancels a steady drift in the machine's speed.
    for folder in (plain, patched, patched, plain):
        run = execute(shlex.split(dialogue.fix.command), folder, context)
        if run.status or not run.timings:
            if folder == plain:
                raise StokerError(f"Unpatched, the job printed no timing: {run.stderr[-1500:]}")
            return Outcome(checks={"gain": False}, transcript=f"{diff}{run.stderr[-1500:]}")
        runs[folder].append(run)
    before, after = ([run.timings[0] for run in side] for side in runs.values())
    speedup = geometric_mean(a.step_ms / b.step_ms for a, b in zip(before, after, strict=True))
    is_same = all(_same_sums(before[0].samples, each.samples) for each in after)
    return Outcome(
        checks={"gain": speedup >= dialogue.fix.least_speedup, "same_checksum": is_same},
        figures={"real_speedup": speedup},
        transcript=f"{diff}Unwatched, it ran at {speedup:.2f} times the speed.",
    )


def _same_sums(before: Sequence[float], after: Sequence[float]) -> bool:
    return 0 < len(before) == len(after) and all(
        math.isclose(*pair, rel_tol=_CHECKSUM_TOLERANCE) for pair in zip(before, after, strict=True)
    )
