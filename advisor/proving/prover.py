"""Proves changes to one job. Only this module calls a gain measured, or data the same."""

import math
import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.proving import gain as gains
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.data_check import DataCheck, check_data
from stoker.advisor.proving.gain import Gain
from stoker.advisor.proving.launcher import Broken, Launcher, OutOfTime, Stopped, TrialLimits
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
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)")


@dataclass
class _Timing:
    """How the timed launches of one change go, and what they have shown."""

    check: DataCheck
    has_later_epochs: bool
    trials: list[Trial] = field(default_factory=list)
    # For the baseline and for the change.
    first_epoch_s: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    start_s: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})


class Prover:
    def __init__(
        self,
        sandbox: Sandbox,
        limits: TrialLimits,
        baseline: Change | None = None,
    ) -> None:
        """An epoch is compared whole if it takes no longer than the budget bears."""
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
            self._require_loading(change, found.patched)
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
        needed_s = self._limits.spent_s + 2 * PROOF_LAUNCHES * max(
            [launch_s, *self.launcher.seconds]
        )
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
        if (
            check.baseline.has_finished
            and (proof.start_added_s or 0) > max(saved_s, _START_NOISE_S)
            and gain.is_real
        ):
            why = "The steps are faster, but the job loses more than that before its first."
            yield replace(proof, result="no_gain", reason=why)
        else:
            yield replace(proof, result=_result(gain))

    def _time(self, change: Change, timing: _Timing) -> float:
        """Launches the job with nothing but a clock in it, and returns its seconds a step."""
        self._limits.say(f"Timing: {change.label}")
        is_patched = change is not self.launcher.baseline
        compared = timing.check.patched if is_patched else timing.check.baseline
        cut_after = self.launcher.cut_after
        epochs = slice(1 if timing.has_later_epochs else None, None)

        def paces(log: LaunchLog) -> list[gains.Pace]:
            found = [gains.pace_of(rank, epochs) for rank in log.ranks.values()]
            return list(filter(None, found)) if log.has_every_rank and all(found) else []

        def has_enough(log: LaunchLog) -> bool:
            return bool(found := paces(log)) and all(
                pace.timed_s > max(_TIMED_S, _LEAST_TIMED_STEPS * pace.step_s) for pace in found
            )

        # A long epoch's files may not stay in the page cache, so each launch reads fresh ones.
        self._read_batches = max(self._read_batches, compared.step_count)
        request = LogRequest(
            compares=False,
            cut_after=cut_after if timing.has_later_epochs else {},
            skipped_batches=self._read_batches if cut_after else 0,
        )
        log = self.launcher.launch(change, request, has_enough)
        self._read_batches += log.step_count
        if not (found := paces(log)):
            raise Stopped("The job has too few steps to be timed.")
        restart_s = gains.restart_share_s(compared.first_rank)
        step_s = max(pace.step_s + (0 if pace.has_whole_epochs else restart_s) for pace in found)
        first = gains.pace_of(log.first_rank, slice(1))
        timing.first_epoch_s[is_patched] += [first.step_s + restart_s] if first else []
        timing.start_s[is_patched].append(log.start_s or 0)
        timing.trials.append(
            Trial(
                stage="confirm",
                label=change.label + ", later epochs" * timing.has_later_epochs,
                status="done",
                step_ms=in_ms(step_s),
                other_programs_cores=log.other_programs_cores,
            )
        )
        return step_s

    def _require_loading(self, change: Change, log: LaunchLog) -> None:
        """Raises Broken unless the job ran the changed code, and the baseline its own."""
        sandbox, baseline = self.launcher.sandbox, self.launcher.baseline
        for side, seen in ((change, log), (baseline, self.launcher.baseline_data())):
            for path in side.files:
                if sandbox.path_in_trial(path) != path and str(path) in seen.loaded_files:
                    raise Broken(
                        f"The job loaded the real {self._name(path)}, and not the trial's copy. "
                        "It may be installed, or named by its full path."
                    )
        unseen = self._unseen(change, log)
        # A revision may differ in many files that are no part of this job.
        modules = [name for name in unseen if name.endswith(".py") and not _TEST_FILE.search(name)]
        kept = [
            path
            for path, content in (baseline.files | change.files).items()
            if path.exists() or content
        ]
        is_all = unseen and len(unseen) == len(kept) and not (change.words or change.variables)
        if is_all or (modules and not baseline.files):
            raise Broken(
                f"The job never loaded {(modules or unseen)[0]}, so nothing about it is proven."
            )

    def _unseen(self, change: Change, log: LaunchLog) -> list[str]:
        """Returns the changed files that the job was not seen to load."""
        sandbox = self.launcher.sandbox
        paths = [path for path, content in change.files.items() if content is not None]
        paths += [path for path in self.launcher.baseline.files if path.exists()]
        named = {(sandbox.command.cwd / word).resolve() for word in sandbox.command.words}
        return [
            self._name(path)
            for path in paths
            if str(sandbox.path_in_trial(path)) not in log.loaded_files
            and (path.suffix == ".py" or path not in named)  # as a shell script is
        ]

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self.launcher.sandbox.command.cwd.resolve())

    def _gaps(self, change: Change, check: DataCheck) -> Iterator[str]:
        old, new = (log.first_rank for log in (check.baseline, check.patched))
        losses = (old.steps[0].loss or 0, new.steps[0].loss or 0)
        if check.verdict == "identical" and not math.isclose(*losses, rel_tol=1e-3, abs_tol=1e-6):
            yield (
                f"The first step's loss is {losses[1]:.4g}, not {losses[0]:.4g}: the change "
                "reaches the model or the loss too, which a proof does not check."
            )
        if unseen := self._unseen(change, check.patched):
            more = f" and {len(unseen) - 3} more" if unseen[3:] else ""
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
    epochs = slice(1 if _differs_later(check) else None, None)
    old, new = (gains.pace_of(log.first_rank, epochs) for log in (check.baseline, check.patched))
    return old.step_s / new.step_s if old and new else 1


def gains_only_later(check: DataCheck) -> bool:
    """Returns whether the change gains far more in later epochs than in the first."""
    old, new = (gains.pace_of(log.first_rank, slice(1)) for log in (check.baseline, check.patched))
    return bool(old and new and rough_speedup(check) > _CACHED_RATIO * old.step_s / new.step_s)


def _differs_later(check: DataCheck) -> bool:
    """Returns whether either side's later epochs run at another pace, and can be expected to."""
    ratios = []
    for log in (check.baseline, check.patched):
        rank = log.first_rank
        first, later = (
            [each for epoch in gains.steady_steps_s(rank)[part] for each in epoch]
            for part in (slice(1), slice(1, None))
        )
        ratios += [statistics.fmean(first) / statistics.fmean(later)] if first and later else []
    rank = check.baseline.first_rank
    if rank.cut_after:
        fields = [each for each in rank.steps[0].fields if each.meets_weights]
        batch_bytes = sum(math.prod(each.shape) * each.item_bytes for each in fields)
        added_bytes = check.patched.peak_memory_bytes - check.baseline.peak_memory_bytes
        kept_bytes = max(batch_bytes * len(check.baseline.ranks), added_bytes / rank.cut_after)
        batches = next(iter(rank.epochs.values())).batches or math.inf
        if kept_bytes * batches > available_memory_bytes(os.getpid()):
            return False  # no cache could hold a whole epoch
    return any(not 1 / _CACHED_RATIO < ratio < _CACHED_RATIO for ratio in ratios)


def _proof_of_data(check: DataCheck) -> Proof:
    rank = check.baseline.first_rank
    ends = [*list(rank.epochs)[1:], *([len(rank.steps)] if check.baseline.has_finished else [])]
    is_different, difference = check.verdict == "different", check.difference
    is_whole = check.verdict in ("identical", "equivalent")
    return Proof(
        result="changes_data" if is_different else "inconclusive",
        reason=check.reason or (difference.detail if difference and is_different else None),
        data=check.verdict,
        differs_by=check.differs_by,
        batches_compared=check.steps,
        epochs_compared=sum(end <= check.steps for end in ends) if rank.epochs else None,
        epoch_cut_after=rank.cut_after,
        fields=list(dict.fromkeys(each.name for each in rank.steps[0].fields)),
        first_difference=None if is_whole else difference,
        memory_added_bytes=check.patched.peak_memory_bytes - check.baseline.peak_memory_bytes
        if is_whole and check.patched.peak_memory_bytes and check.baseline.peak_memory_bytes
        else None,
    )


def _with_gain(proof: Proof, gain: Gain, timing: _Timing) -> Proof:
    first_epoch = None
    if timing.has_later_epochs and all(timing.first_epoch_s.values()):
        before_s, after_s = map(statistics.geometric_mean, timing.first_epoch_s.values())
        first_epoch = None if 0.9 < before_s / after_s / gain.speedup < 1.1 else before_s / after_s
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
