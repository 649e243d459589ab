"""Puts a proof into words, and into the report of `stoker prove`."""

import shlex
import statistics
from collections.abc import Iterator, Sequence

import psutil
from msgspec.structs import replace

from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.look import look
from stoker.advisor.proving.prover import Prover
from stoker.advisor.report.schema import Job, PlanItem, Report
from stoker.advisor.report.text import place
from stoker.advisor.report.tuning import Proof, Trial
from stoker.advisor.units import counted, milliseconds
from stoker.tools.job.command import Command

_DISTURBING_SHARE = 0.15
_UNMEASURED = {
    "changes_data": "The change alters what the model is fed.",
    "failed": "The change could not be tried.",
    "inconclusive": "The proof is inconclusive.",
}


def prove_and_report(prover: Prover, change: Change, action: str) -> Report:
    """Returns the report of one change. `action` says how the user would make it."""
    sandbox, limits = prover.launcher.sandbox, prover.launcher.limits
    proof = prover.prove(change)
    if proof.result == "improved" and limits.left_s > max(prover.launcher.seconds):
        evidence = look(change.in_sandbox(sandbox), limits, change.label)
        proof = with_next_limit(proof, judge_profile(JobProfile(evidence), "prove"))
        proof = replace(proof, launches=proof.launches + 1)
    proof = replace(proof, seconds=round(limits.spent_s, 1))
    cores, is_improved = psutil.cpu_count() or 1, proof.result == "improved"
    summary = summary_of(proof, cores)
    reason = proof.reason if proof.reason != summary else None
    item = proven_item(PlanItem(action=action), change, proof, sandbox.command)
    return Report(
        command="prove",
        summary=summary,
        job=Job(
            command=sandbox.command.shown,
            cwd=str(sandbox.command.cwd),
            seconds=proof.seconds,
            ended_by="interrupt" if limits.is_cancelled() else "limit",
        ),
        proof=proof,
        plan=[item] if is_improved else [],
        gaps=[*load_gaps(proof.trials, cores), *prover.gaps, *sandbox.not_covered],
        failures=[] if is_improved else [reason or "No gain was shown."],
    )


def with_next_limit(proof: Proof, changed: Report) -> Proof:
    """Adds the diagnosis of the changed job."""
    if changed.verdict in ("unknown", "hang"):
        return proof
    costs = [each for each in changed.findings if each.cost_share and changed.verdict != "compute"]
    line = next((f" The costliest line is {place(f.location)}." for f in costs if f.location), "")
    when = " That is of its first epoch." if proof.first_epoch_speedup else ""
    return replace(proof, next_limit=f"{changed.summary}{line}{when}")


def proven_item(item: PlanItem, change: Change, proof: Proof, command: Command) -> PlanItem:
    """Returns the item with the change's diff, its command and its measured gain."""
    has_command = change.words or change.variables
    return replace(
        item,
        speedup=proof.speedup,
        basis="measured",
        same_data="verified",
        diff=change.diff(command.cwd),
        command=shlex.join(change.command(command).shown) if has_command else None,
    )


def summary_of(proof: Proof, cores: float) -> str:
    if proof.result in _UNMEASURED:
        return _UNMEASURED[proof.result]
    assert proof.speedup
    assert proof.speedup_interval
    interval = "95% interval {:.2f} to {:.2f}".format(*proof.speedup_interval)
    times = f"from {milliseconds(proof.baseline_ms)} a step to {milliseconds(proof.patched_ms)}"
    later = ""
    if proof.first_epoch_speedup:
        later = f" That is of later epochs; the first runs at {proof.first_epoch_speedup:.2f}x."
    if proof.result == "slower":
        return f"With the change, a step takes {1 / proof.speedup:.2f} times as long.{later}"
    if proof.result == "no_gain":
        return proof.reason or f"The gain is within noise ({interval}), so there is none.{later}"
    measured = f"{proof.speedup:.2f}x as fast ({interval}), {times}, on {proof.data} data.{later}"
    if was_disturbed(proof.trials, cores):
        return (
            f"Measured beside other programs: {measured} On a quiet machine the gain may be "
            "smaller, or none."
        )
    return f"Proven: {measured}"


def was_disturbed(trials: Sequence[Trial], cores: float) -> bool:
    """Returns whether other programs took a lasting share of the cores in the timed launches."""
    loads = _loads([trial for trial in trials if trial.stage == "confirm"])
    return bool(loads) and statistics.median(loads) > _DISTURBING_SHARE * cores


def load_gaps(trials: Sequence[Trial], cores: float) -> Iterator[str]:
    loads = _loads(trials)
    if disturbed := [load for load in loads if load > _DISTURBING_SHARE * cores]:
        yield (
            f"Other programs disturbed {len(disturbed)} of {counted(len(loads), 'trial')}, using "
            f"{statistics.fmean(disturbed):.1f} of {counted(cores, 'core')}. That can hide a "
            "gain, or inflate one: try again on a quiet machine."
        )


def _loads(trials: Sequence[Trial]) -> list[float]:
    return [t.other_programs_cores for t in trials if t.other_programs_cores is not None]
