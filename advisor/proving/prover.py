"""Proves changes to one job. Only this module calls a gain measured, or data the same."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.advisor.proving import gain as gains
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.data_check import DataCheck, check_data
from stoker.advisor.proving.gain import Gain
from stoker.advisor.proving.launcher import Broken, Launcher, OutOfTime, Stopped, TrialLimits
from stoker.advisor.proving.loading import require_loading, unseen_files
from stoker.advisor.proving.same_data import other_loss
from stoker.advisor.report.tuning import Proof, ProofResult, Trial
from stoker.advisor.units import in_ms
from stoker.tools.evidence.step_logs import LogRequest
from stoker.tools.job.host import available_memory_bytes
from stoker.tools.trials.logged_launch import LaunchLog
from stoker.tools.trials.sandbox import Sandbox

# Two for the data, two to four for the gain, and one to see what limits the job next.
PROOF_LAUNCHES = 6
_TIMED_S = 2.5
_LEAST_TIMED_STEPS = 16
# Later epochs count as different where a step's time changes by this factor.
_CACHED_RATIO = 1.25
# A second pair sharpens a gain that is already clear, so it is left out of a proof this long.
_HURRIED_S = 28
_START_NOISE_S = 1.5
_FIRST_EPOCH = slice(1)
_LATER_EPOCHS = slice(1, None)
_ALL_EPOCHS = slice(None)


@dataclass
class _Timing:
    """How the timed launches of one change go, and what they have shown."""

    check: DataCheck
    has_later_epochs: bool
    trials: list[Trial] = field(default_factory=list)
    # False is the key of the baseline, and True that of the change.
    first_epoch_s: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    start_s: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})

    def paces(self, log: LaunchLog) -> list[gains.Pace]:
        """Returns each rank's pace, or nothing until every rank has one."""
        epochs = _LATER_EPOCHS if self.has_later_epochs else _ALL_EPOCHS
        paces = [gains.pace_of(rank, epochs) for rank in log.ranks.values()]
        return list(filter(None, paces)) if log.has_every_rank and all(paces) else []

    def has_enough(self, log: LaunchLog) -> bool:
        paces = self.paces(log)
        return bool(paces) and all(
            pace.timed_s > max(_TIMED_S, _LEAST_TIMED_STEPS * pace.step_s) for pace in paces
        )


class Prover:
    """Compares each change with one baseline: first its data, and then its speed."""

    def __init__(
        self,
        sandbox: Sandbox,
        limits: TrialLimits,
        baseline: Change | None = None,
    ) -> None:
        # An epoch is compared whole if it takes no longer than the budget bears.
        allowed_s = min(limits.budget_s / 5, max(20, limits.budget_s / 45))
        self.launcher = Launcher(sandbox, limits, baseline or Change(), allowed_s)
        self.gaps: list[str] = []
        self._limits = limits
        self._checks: list[tuple[Change, DataCheck]] = []
        self._read_batches = 0

    def check(self, change: Change) -> DataCheck:
        """Compares the change's data with the baseline's, once. Raises Broken or Stopped."""
        if found := next((check for each, check in self._checks if each == change), None):
            return found
        found = check_data(self.launcher, change)
        if found.verdict == "unknown" and change.has_checked_samples and found.difference:
            found.verdict, found.differs_by, found.reason = "equivalent", ["order"], None
        if found.verdict != "different":
            require_loading(self.launcher, change, found.patched)
        self._checks.append((change, found))
        return found

    def prove(self, change: Change) -> Proof:
        proof, began_s = Proof(result="inconclusive"), self._limits.spent_s
        try:
            for proof in self._ever_surer(change):  # noqa: B007 - the last one is kept
                pass
        except Broken as error:
            proof = replace(proof, result="failed", reason=str(error))
        except Stopped as stop:
            proof = replace(proof, result="inconclusive", reason=self.explain(stop))
        seconds = round(self._limits.spent_s - began_s, 1)
        return replace(proof, launches=len(self.launcher.seconds), seconds=seconds)

    def explain(self, stop: Stopped, launch_s: float = 0) -> str:
        """Returns why the work stopped, with the budget that would do if that was the reason."""
        if not isinstance(stop, OutOfTime):
            return str(stop)
        longest_s = max([launch_s, *self.launcher.seconds])
        needed_s = self._limits.spent_s + 2 * PROOF_LAUNCHES * longest_s
        return f"{stop} About --budget {60 * math.ceil(needed_s / 60)} would do."

    def _ever_surer(self, change: Change) -> Iterator[Proof]:
        """Yields the proof as it grows, since the time may run out at any launch."""
        check = self.check(change)
        proof = _proof_of_data(check)
        yield proof
        if check.verdict in ("different", "unknown"):
            return
        self.gaps = list(self._gaps(change, check))
        timing = _Timing(check, _differs_later(check))
        rough = rough_speedup(check)
        for gain in gains.gains_in_turns(
            lambda: self._time(self.launcher.baseline, timing),
            lambda: self._time(change, timing),
            # The launches that compared the data are a second witness.
            lambda: self._limits.spent_s > _HURRIED_S and not 1 / 1.2 < rough < 1.2,
        ):
            proof = _with_gain(proof, gain, timing)
            yield proof
        saved_s = check.baseline.step_count * (gain.baseline_s - gain.patched_s)
        start_costs_more = (proof.start_added_s or 0) > max(saved_s, _START_NOISE_S)
        if check.baseline.has_finished and start_costs_more and gain.is_real:
            why = "The steps are faster, but the job loses more than that before its first."
            yield replace(proof, result="no_gain", reason=why)
        else:
            yield replace(proof, result=_result(gain))

    def _time(self, change: Change, timing: _Timing) -> float:
        """Launches the job with nothing but a clock in it, and returns its seconds a step."""
        self._limits.say(f"Timing: {change.label}")
        is_patched = change is not self.launcher.baseline
        compared = timing.check.patched if is_patched else timing.check.baseline
        log = self._launch_timed(change, timing, compared)
        paces = timing.paces(log)
        if not paces:
            raise Stopped("The job has too few steps to be timed.")
        restart_s = gains.restart_share_s(compared.first_rank)
        step_s = max(pace.step_s + (0 if pace.has_whole_epochs else restart_s) for pace in paces)
        if first_epoch := gains.pace_of(log.first_rank, _FIRST_EPOCH):
            timing.first_epoch_s[is_patched].append(first_epoch.step_s + restart_s)
        timing.start_s[is_patched].append(log.start_s or 0)
        trial = Trial(
            stage="confirm",
            label=f"{change.label}, later epochs" if timing.has_later_epochs else change.label,
            status="done",
            step_ms=in_ms(step_s),
            other_programs_cores=log.other_programs_cores,
        )
        timing.trials.append(trial)
        return step_s

    def _launch_timed(self, change: Change, timing: _Timing, compared: LaunchLog) -> LaunchLog:
        """Runs one timed launch. `compared` is the launch that read this side's data."""
        cut_after = self.launcher.cut_after
        # A long epoch's files may not stay in the page cache, so each launch reads fresh ones.
        self._read_batches = max(self._read_batches, compared.step_count)
        request = LogRequest(
            compares=False,
            cut_after=cut_after if timing.has_later_epochs else {},
            skipped_batches=self._read_batches if cut_after else 0,
        )
        log = self.launcher.launch(change, request, timing.has_enough)
        self._read_batches += log.step_count
        return log

    def _gaps(self, change: Change, check: DataCheck) -> Iterator[str]:
        old, new = (log.first_rank for log in (check.baseline, check.patched))
        if check.verdict == "identical" and (drift := other_loss(old.steps, new.steps)):
            yield f"{drift}: the change reaches the training too, which a proof does not check."
        if unseen := unseen_files(self.launcher, change, check.patched):
            more = f" and {len(unseen) - 3} more" if len(unseen) > 3 else ""
            yield f"The job was not seen to load {', '.join(unseen[:3])}{more}."
        if self.launcher.step == "batch":
            yield "No backward pass was seen, so the loader's batches were compared and timed."
        if not (old.epochs or check.baseline.has_finished):
            yield "No epoch was seen to end, so a fault that shows only in the next one is missed."
        if old.cut_after:
            yield "No epoch ended, so the gain is of training steps, without validation."
        if old.cut_after and _differs_later(check):
            yield (
                f"Later epochs were timed on {old.cut_after} batches. A job of one epoch, or "
                "a cache that holds less than the whole data set, would gain less."
            )
        if "distribution" in check.differs_by:
            yield "Other draws are compared by statistics, which can miss a few wrong samples."


def rough_speedup(check: DataCheck) -> float:
    """Returns the gain in the launches that compared the data, which slows both sides."""
    epochs = _LATER_EPOCHS if _differs_later(check) else _ALL_EPOCHS
    old, new = (gains.pace_of(log.first_rank, epochs) for log in (check.baseline, check.patched))
    return old.step_s / new.step_s if old and new else 1


def gains_only_later(check: DataCheck) -> bool:
    """Returns whether the change gains far more in later epochs than in the first."""
    old = gains.pace_of(check.baseline.first_rank, _FIRST_EPOCH)
    new = gains.pace_of(check.patched.first_rank, _FIRST_EPOCH)
    return bool(old and new and rough_speedup(check) > _CACHED_RATIO * old.step_s / new.step_s)


def _differs_later(check: DataCheck) -> bool:
    """Returns whether either side's later epochs run at another pace, and can be expected to."""
    ratios = []
    for log in (check.baseline, check.patched):
        epochs = gains.steady_steps_s(log.first_rank)
        first = [step_s for epoch in epochs[_FIRST_EPOCH] for step_s in epoch]
        later = [step_s for epoch in epochs[_LATER_EPOCHS] for step_s in epoch]
        if first and later:
            ratios.append(statistics.fmean(first) / statistics.fmean(later))
    if _is_too_large_to_cache(check):
        return False
    return any(not 1 / _CACHED_RATIO < ratio < _CACHED_RATIO for ratio in ratios)


def _is_too_large_to_cache(check: DataCheck) -> bool:
    """Returns whether the epoch was cut short, and no cache could hold the whole of it."""
    rank = check.baseline.first_rank
    if not rank.cut_after:
        return False
    fields = [each for each in rank.steps[0].fields if each.meets_weights]
    batch_bytes = sum(math.prod(each.shape) * each.item_bytes for each in fields)
    added_bytes = check.patched.peak_memory_bytes - check.baseline.peak_memory_bytes
    kept_bytes = max(batch_bytes * len(check.baseline.ranks), added_bytes / rank.cut_after)
    batches = next(iter(rank.epochs.values())).batches or math.inf
    return kept_bytes * batches > available_memory_bytes(os.getpid())


def _proof_of_data(check: DataCheck) -> Proof:
    rank = check.baseline.first_rank
    epoch_ends = list(rank.epochs)[1:]
    if check.baseline.has_finished:
        epoch_ends.append(len(rank.steps))
    old_bytes, new_bytes = check.baseline.peak_memory_bytes, check.patched.peak_memory_bytes
    is_different, difference = check.verdict == "different", check.difference
    is_same = check.verdict in ("identical", "equivalent")
    return Proof(
        result="changes_data" if is_different else "inconclusive",
        reason=check.reason or (difference.detail if difference and is_different else None),
        data=check.verdict,
        differs_by=check.differs_by,
        batches_compared=check.steps,
        epochs_compared=sum(end <= check.steps for end in epoch_ends) if rank.epochs else None,
        epoch_cut_after=rank.cut_after,
        fields=list(dict.fromkeys(each.name for each in rank.steps[0].fields)),
        first_difference=None if is_same else difference,
        memory_added_bytes=new_bytes - old_bytes if is_same and old_bytes and new_bytes else None,
    )


def _with_gain(proof: Proof, gain: Gain, timing: _Timing) -> Proof:
    first_epoch = None
    if timing.has_later_epochs and all(timing.first_epoch_s.values()):
        before_s, after_s = map(statistics.geometric_mean, timing.first_epoch_s.values())
        if not 0.9 < before_s / after_s / gain.speedup < 1.1:
            first_epoch = before_s / after_s
    return replace(
        proof,
        baseline_ms=in_ms(gain.baseline_s),
        patched_ms=in_ms(gain.patched_s),
        speedup=round(gain.speedup, 2),
        speedup_interval=(round(gain.low, 3), round(gain.high, 3)),
        first_epoch_speedup=first_epoch and round(first_epoch, 2),
        start_added_s=round(min(timing.start_s[True]) - min(timing.start_s[False]), 1),
        trials=list(timing.trials),
    )


def _result(gain: Gain) -> ProofResult:
    if gain.is_real:
        return "improved"
    return "slower" if gain.high < 1 and gain.speedup < 1 - gains.LEAST_GAIN_SHARE else "no_gain"
