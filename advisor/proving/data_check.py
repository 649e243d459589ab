"""Decides whether a change keeps the data, in as few launches as the evidence allows.

Both sides first run with the job's own seeds. If their data differs and so do their random
numbers, they run again with a seed for each batch. What still differs is then set against how
the baseline differs from itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.advisor.proving import chance
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import Launcher
from stoker.advisor.proving.same_data import (
    Comparison,
    counterpart,
    describe,
    other_numbers,
    size_of,
)
from stoker.advisor.report.tuning import DataVerdict, Difference, Variation
from stoker.tools.evidence.step_logs import Field
from stoker.tools.trials.logged_launch import LaunchLog

# Another order shows as a difference at least this large, as a share of the norm.
_REORDERED_SIZE = 0.01
_ALL_RANDOM = (
    "The change draws other random numbers, and no part of a sample stays the same under other "
    "draws, so nothing shows that these are the same samples."
)
_TOO_FEW_BATCHES = "Too few batches were seen to compare random draws."
_NOT_BY_SAMPLE = (
    "The samples come in another order, and a tensor that has no row for each sample cannot be "
    "matched up with the baseline's."
)
_NO_WHOLE_EPOCH = (
    "The samples come in another order, and too little of an epoch was seen to match them up, or "
    "to tell that they are still shuffled. Raise --budget, or use a smaller data set."
)
_ONE_PASS = (
    "The same samples come in another order. The job makes only one pass, so nothing shows that "
    "its order is a shuffle, which another may replace. Keep the order, or run two epochs."
)


@dataclass
class DataCheck:
    verdict: DataVerdict
    baseline: LaunchLog
    patched: LaunchLog
    steps: int
    differs_by: list[Variation] = field(default_factory=list)
    difference: Difference | None = None
    reason: str | None = None

    @property
    def has_other_draws(self) -> bool:
        return not chance.have_same_draws(self.baseline, self.patched)


class _Sides:
    """A baseline's launch, and the change's with the same seeds."""

    def __init__(self, launcher: Launcher, change: Change, batch_seed: int | None) -> None:
        self.baseline = launcher.baseline_data(batch_seed)
        self._launcher, self._change, self._batch_seed = launcher, change, batch_seed
        self.run(may_stop_early=batch_seed is None)

    def run(self, may_stop_early: bool) -> None:
        """Launches the change, and compares its steps with the baseline's as they come."""
        self.comparison = Comparison(self.baseline)
        self.was_stopped_early = False

        def has_enough(log: LaunchLog) -> bool:
            self.patched = log
            mismatch = self.comparison.advance(log)
            self.was_stopped_early = may_stop_early and bool(mismatch) and self.is_plain
            if mismatch:
                return self.was_stopped_early or _has_as_many_epochs(self.baseline, log)
            return log.step_count >= self.baseline.step_count + self.baseline.has_finished

        self._launcher.data(self._change, has_enough, self._batch_seed)

    @property
    def is_plain(self) -> bool:
        """Whether the first difference is neither of other draws nor of another order."""
        has_same_draws = chance.have_same_draws(self.baseline, self.patched)
        keeps_pace = has_same_draws and not chance.outruns(self.baseline, self.patched)
        return keeps_pace and self.has_same_workers and not self.may_be_reordered

    @property
    def has_same_workers(self) -> bool:
        logs = (self.baseline, self.patched)
        counts = {epoch.workers for log in logs for epoch in log.first_rank.epochs.values()}
        return len(counts) < 2

    @property
    def may_be_reordered(self) -> bool:
        mismatch = self.comparison.mismatch
        if not (mismatch and mismatch.baseline and mismatch.patched):
            return False
        logs = [log.ranks[mismatch.rank] for log in (self.baseline, self.patched)]
        common = min(len(log.jump_shares) for log in logs)
        has_same_indices = common and logs[0].jump_shares[:common] == logs[1].jump_shares[:common]
        old, new = (log.steps[mismatch.step_index] for log in logs)
        moved = [
            (other := counterpart(each, new)) is None or other.digests != each.digests
            for each in old.fields
            if len(set(each.digests)) > 1 or each is mismatch.baseline
        ]
        is_large = size_of(mismatch.baseline, mismatch.patched) > _REORDERED_SIZE
        return all(moved) and is_large and (self._change.may_reorder or not has_same_indices)

    def conclude(
        self, verdict: DataVerdict, *differs_by: Variation, reason: str | None = None
    ) -> DataCheck:
        mismatch = self.comparison.mismatch
        difference = describe(mismatch, self.baseline, self.patched) if mismatch else None
        rounding: list[Variation] = ["rounding"] if self.comparison.is_rounded else []
        whole = min(self.baseline.step_count, self.patched.step_count)
        return DataCheck(
            verdict="equivalent" if verdict == "identical" and rounding else verdict,
            baseline=self.baseline,
            patched=self.patched,
            steps=self.comparison.steps if verdict == "different" else whole,
            differs_by=[] if verdict in ("different", "unknown") else [*differs_by, *rounding],
            difference=difference,
            reason=reason,
        )


def _has_as_many_epochs(baseline: LaunchLog, log: LaunchLog) -> bool:
    """Returns whether the launch has come as far as the baseline.

    A stream's workers each have a last batch, so its epochs may have more steps than before.
    """
    wanted, begun = (len(each.first_rank.epochs) for each in (baseline, log))
    is_level = log.step_count >= baseline.step_count and not baseline.has_finished
    return (is_level and not 0 < begun < wanted) or log.step_count > 1.5 * baseline.step_count


def check_data(launcher: Launcher, change: Change) -> DataCheck:
    """Returns whether the change keeps the baseline's data, and how it differs."""
    sides = _Sides(launcher, change, None)
    baseline, mismatch = sides.baseline, sides.comparison.mismatch
    if cut := _trouble_with_cut(sides):
        return cut
    if not mismatch:
        if _numbers_differ(launcher, sides, baseline):  # they may only have been drawn otherwise
            return _with_batch_seeds(launcher, change, sides)
        return sides.conclude("identical")
    if sides.was_stopped_early:
        if _repeats_itself(launcher, baseline, mismatch.step_index + 1):
            return sides.conclude("different")
        sides.run(may_stop_early=False)
    if loss := chance.lost_randomness(baseline, sides.patched):
        return sides.conclude("different", reason=loss)
    fields = _shared_fields(sides)
    has_same_fields = chance.have_same_fields(baseline, sides.patched)
    is_by_sample = has_same_fields and not chance.has_loose_fields(baseline, sides.patched)
    if sides.may_be_reordered and is_by_sample and _has_other_order(sides, fields, change):
        return sides.conclude("equivalent", "order")
    if chance.have_same_draws(baseline, sides.patched):
        return _against_chance(sides, launcher.baseline_again(), change)
    return _with_batch_seeds(launcher, change, sides)


def _with_batch_seeds(launcher: Launcher, change: Change, unseeded: _Sides) -> DataCheck:
    seeded = _Sides(launcher, change, batch_seed=0)
    if seeded.comparison.mismatch:
        found = _against_chance(seeded, launcher.baseline_data(batch_seed=1), change)
    elif why := _numbers_differ(launcher, seeded, unseeded.baseline):
        found = seeded.conclude("different", reason=why)
    else:
        found = seeded.conclude("equivalent", "draws")
    # Their times are the job's own.
    found.baseline, found.patched = unseeded.baseline, unseeded.patched
    return found


def _numbers_differ(launcher: Launcher, sides: _Sides, unseeded: LaunchLog) -> str | None:
    """Returns how the sides' Python numbers differ, unless the baseline's never repeat anyway."""
    why = other_numbers(sides.baseline, sides.patched)
    return None if not why or other_numbers(unseeded, launcher.baseline_again()) else why


def _trouble_with_cut(sides: _Sides) -> DataCheck | None:
    """Compares the lengths of epochs that were not seen whole."""
    old, new = (log.first_rank for log in (sides.baseline, sides.patched))
    mismatch = sides.comparison.mismatch
    if not old.cut_after or (mismatch and mismatch.step_index < old.cut_after):
        return None
    if not new.cut_after:
        why = "An epoch is too long to wait for, and the changed job has no DataLoader to restart."
        return sides.conclude("unknown", reason=why)
    before, after = (next(iter(log.epochs.values())).batches for log in (old, new))
    if before and after and before != after:
        return sides.conclude("different", reason=f"An epoch has {after} batches, not {before}.")
    return None


def _repeats_itself(launcher: Launcher, baseline: LaunchLog, steps: int) -> bool:
    """Returns whether another launch of the baseline gives the same data for that many steps."""
    again = launcher.baseline_again(agreed_steps=steps)
    mismatch = Comparison(baseline).advance(again)
    return not mismatch or mismatch.step_index >= steps


def _shared_fields(sides: _Sides) -> list[Field]:
    """Returns the tensors of the baseline's first step that are to be compared.

    One that only leads up to the weights counts if the change has one in its place.
    """
    fields = chance.first_fields(sides.baseline)
    return [each for each in fields if each.meets_weights or chance.column(sides.patched, each, 1)]


def _has_other_order(sides: _Sides, fields: Sequence[Field], change: Change) -> bool:
    """Returns whether these fields hold the same samples, in an order that is as good."""
    varying = [each for each in fields if chance.varies(sides.baseline, each)]
    if not (varying and chance.have_same_samples(sides.baseline, sides.patched, varying)):
        return False
    logs = (sides.baseline, sides.patched)
    has_indices = all(log.first_rank.jump_shares for log in logs)
    before, after = (chance.mixing(chance.samples_of(log, sides.baseline, varying)) for log in logs)
    is_unshuffled_stream = not has_indices and (before is None or not before[0])
    if change.may_reorder or (is_unshuffled_stream and not sides.has_same_workers):
        return True  # a stream's workers take turns
    if before is None or after is None:
        return has_indices
    return chance.mixes_as_well(before, after)


def _against_chance(sides: _Sides, again: LaunchLog, change: Change) -> DataCheck:
    """Judges what differs by how the baseline differs from `again`, its other draws."""
    baseline, patched, mismatch = sides.baseline, sides.patched, sides.comparison.mismatch
    fields = _shared_fields(sides)
    if mismatch and not (mismatch.baseline and mismatch.patched):
        return sides.conclude("different")
    if not chance.have_same_fields(baseline, patched):
        return sides.conclude("different", reason="Other tensors reach the loss than before.")
    random = [each for each in fields if any(chance.differing_steps(baseline, again, each))]
    steady = [each for each in fields if each not in random]
    # Anchors are the fields that tell which sample a row is.
    anchors = [each for each in steady if chance.varies(baseline, each)]
    changed = [each for each in fields if any(chance.differing_steps(baseline, patched, each))]
    steady_but_changed = [each for each in steady if each in changed]
    is_reordered = bool(steady_but_changed)
    if not anchors:  # the order itself may be random
        anchors = [each for each in random if chance.have_same_samples(baseline, again, [each])]
        anchors = [each for each in anchors if chance.varies(baseline, each)]
        is_reordered |= bool(anchors)
    if is_reordered:
        if not sides.may_be_reordered:
            sides.comparison.focus_on(patched, steady_but_changed)
            return sides.conclude("different")
        if trouble := _trouble_with_order(sides, anchors, change):
            return trouble
    drawn = [
        chance.Draws((baseline, again, patched), each, anchors if is_reordered else ())
        for each in random
        if each in changed and each not in anchors
    ]
    knows_samples = (
        bool(anchors)
        or any(draws.tell_samples_apart for draws in drawn)
        or chance.draw_from_one_pool((baseline, again, patched), [each.field for each in drawn])
    )
    return _judge_draws(sides, drawn, knows_samples, is_reordered)


def _trouble_with_order(sides: _Sides, anchors: list[Field], change: Change) -> DataCheck | None:
    """Returns the verdict on reordered data, or None if its samples match the baseline's."""
    baseline, patched = sides.baseline, sides.patched
    if not _has_other_order(sides, anchors, change):
        is_seen = anchors and chance.whole_epochs(patched, baseline)
        has_order = len(baseline.first_rank.epochs) > 1
        if is_seen and (has_order or not chance.have_same_samples(baseline, patched, anchors)):
            return sides.conclude("different")
        is_whole = is_seen and baseline.has_finished
        return sides.conclude("unknown", reason=_ONE_PASS if is_whole else _NO_WHOLE_EPOCH)
    if chance.has_loose_fields(baseline, patched):
        return sides.conclude("unknown", reason=_NOT_BY_SAMPLE)
    return None


def _judge_draws(
    sides: _Sides, drawn: list[chance.Draws], knows_samples: bool, is_reordered: bool
) -> DataCheck:
    """Returns the verdict on the random fields that the change has altered."""
    for draws in drawn:
        if draws.line_up and not is_reordered:
            sides.comparison.focus_on(sides.patched, [draws.field])
            return sides.conclude("different")
        if not draws.are_alike:
            why = f"`{draws.field.name}` differs by more than the job's own random draws make it."
            return sides.conclude("different", reason=why)
    if not knows_samples:
        return sides.conclude("unknown", reason=_ALL_RANDOM)
    if any(draws.batches < chance.LEAST_BATCHES for draws in drawn):
        return sides.conclude("unknown", reason=_TOO_FEW_BATCHES)
    if not (drawn or is_reordered):  # it differs in a tensor that the first step does not have
        return sides.conclude("different")
    differs_by: list[Variation] = ["order"] if is_reordered else []
    if drawn:
        differs_by.append("distribution")
    return sides.conclude("equivalent", *differs_by)
