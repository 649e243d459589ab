"""Tells data that differs only by chance, in its order or its random draws, from other data.

The baseline is the yardstick throughout: a change must repeat itself no more than the baseline
does, mix its samples as well, and lie no further from it than its own other draws do.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain
from statistics import median

import numpy as np

from stoker.advisor.proving.same_data import (
    NORM,
    TOLERANCE,
    Table,
    counterpart,
    distances,
    rows_apart,
    sketches,
)
from stoker.tools.evidence.step_logs import Field, Step
from stoker.tools.trials.logged_launch import LaunchLog

Sample = tuple[int, ...]

# In standard errors. Chance passes it for about one tensor in 200, over all of its measures.
_SURE = 3.9
LEAST_BATCHES = 24
_LEAST_MIXING_SHARE = 0.75
_LINED_UP_SHARE = 0.8
_GROUP_ROWS = 16
_LEAST_POOL_SAMPLES = 100


def have_same_draws(baseline: LaunchLog, other: LaunchLog) -> bool:
    """Returns whether the other launch has so far drawn just the baseline's random numbers."""
    rates = [log.draws.total() / max(log.step_count, 1) for log in (baseline, other)]
    return other.draws.keys() <= baseline.draws.keys() and rates[1] >= rates[0] / 2


def outruns(baseline: LaunchLog, other: LaunchLog) -> bool:
    """Returns whether the other launch goes through the baseline's random numbers faster.

    One that draws twice as many stays among the baseline's for half of the way. The draws of
    several ranks have no common order.
    """
    places = [place for place, state in enumerate(baseline.draws) if state in other.draws]
    return len(baseline.ranks) == 1 and max(places, default=0) > 1.5 * len(places) + 1


def lost_randomness(baseline: LaunchLog, patched: LaunchLog) -> str | None:
    """Returns how the change has made the data less random, or otherwise shuffled, if it has."""
    old_jumps, new_jumps = _jump_shares(baseline), _jump_shares(patched)
    if old_jumps and new_jumps:
        before, after = median(old_jumps), median(new_jumps)
        if max(before, after) > 4 * min(before, after) + 0.02:
            direction = "less" if after < before else "more"
            return f"The samples are shuffled far {direction} than before."
    count = min(baseline.step_count, patched.step_count)
    for field in first_fields(baseline):
        old, new = ([f.digests for f in column(log, field, count)] for log in (baseline, patched))
        if _repeats_more(Counter(chain.from_iterable(old)), Counter(chain.from_iterable(new))):
            return (
                f"Samples of `{field.name}` come again unchanged, where they were new each time. "
                "A random augmentation may be cached, or gone."
            )
        if _repeats_more(_batch_counts(old), _batch_counts(new)):
            return "Whole batches come again, where each epoch had its own shuffle."
    copies = [max(log.first_draws.values(), default=1) for log in (baseline, patched)]
    if _repeats_more(baseline.draws, patched.draws) or copies[0] == 1 < copies[1]:
        return "Workers or epochs draw the same random numbers, where each had its own."
    return None


def _jump_shares(log: LaunchLog) -> list[float]:
    return [share for rank in log.ranks.values() for share in rank.jump_shares]


def _batch_counts(batches: Sequence[Sequence[int]]) -> Counter[tuple[int, ...]]:
    """Counts the batches that hold the same samples, in whatever order."""
    return Counter(tuple(sorted(digests)) for digests in batches)


def _repeats_more(baseline: Counter, patched: Counter) -> bool:  # type: ignore[type-arg]
    """Returns whether the change has a larger share of repeats than chance explains."""
    count = min(baseline.total(), patched.total())
    if not count:
        return False
    before, after = (1 - len(side) / side.total() for side in (baseline, patched))
    return _is_larger(after, before, count)


def _is_larger(share: float, other_share: float, count: int) -> bool:
    """Returns whether one share of that many is above another by more than chance explains."""
    mean = (share + other_share) / 2
    return bool((share - other_share) * count > _SURE * (2 * mean * (1 - mean) * count) ** 0.5 + 3)


def first_fields(log: LaunchLog) -> list[Field]:
    return log.first_rank.steps[0].fields


def _steps(log: LaunchLog, count: int | None = None) -> Iterator[Step]:
    """Yields each step of every rank, in the order of training."""
    ranks = [log.ranks[number].steps[:count] for number in sorted(log.ranks)]
    return (step for steps in zip(*ranks, strict=False) for step in steps)


def column(log: LaunchLog, field: Field, count: int | None = None) -> list[Field]:
    """Returns the tensor that stands at the field's place in each step that has one."""
    return [found for step in _steps(log, count) if (found := counterpart(field, step))]


def differing_steps(first: LaunchLog, second: LaunchLog, field: Field) -> list[bool]:
    count = min(first.step_count, second.step_count)
    pairs = zip(column(first, field, count), column(second, field, count), strict=False)
    return [bool(rows_apart(*pair)) for pair in pairs]


def varies(log: LaunchLog, field: Field) -> bool:
    """Returns whether the field has a row for each sample, and not the same in every step."""
    found = column(log, field)
    has_rows = len(field.digests) == max(len(each.digests) for each in first_fields(log))
    return has_rows and any(each.digests != found[0].digests for each in found)


def has_loose_fields(baseline: LaunchLog, patched: LaunchLog) -> bool:
    """Returns whether a tensor differs that cannot be split by sample, as a list of boxes cannot.

    Under another order, nothing shows that it is right. A single number follows from the others.
    """
    loose = [each for each in first_fields(baseline) if not varies(baseline, each)]
    return any(
        math.prod(each.shape) > 1 and any(differing_steps(baseline, patched, each))
        for each in loose
    )


def have_same_fields(baseline: LaunchLog, patched: LaunchLog) -> bool:
    """Returns whether the same tensors meet the weights on both sides."""
    old, new = (
        {each.key for step in _steps(log) for each in step.fields if each.meets_weights}
        for log in (baseline, patched)
    )
    return old == new


def whole_epochs(log: LaunchLog, baseline: LaunchLog) -> int:
    """Returns how many of the log's first steps hold the samples of the baseline's whole epochs."""
    if any(rank.cut_after for rank in baseline.ranks.values()):
        return 0
    if baseline.has_finished:
        return log.step_count if log.has_finished else 0
    wanted = _samples_before_steps(baseline)[max(baseline.first_rank.epochs, default=0)]
    seen = _samples_before_steps(log)
    return bisect_left(seen, wanted) if seen[-1] >= wanted else 0


def _samples_before_steps(log: LaunchLog) -> list[int]:
    """Returns how many samples came before each step, and then how many came in all."""
    steps = log.first_rank.steps
    sizes = [max((len(each.digests) for each in step.fields), default=0) for step in steps]
    return [0, *accumulate(sizes)]


def samples_of(log: LaunchLog, baseline: LaunchLog, fields: Sequence[Field]) -> list[list[Sample]]:
    """Returns each batch of the whole epochs, with each sample as its digests in these fields."""
    columns = [column(log, field, whole_epochs(log, baseline)) for field in fields]
    return [
        list(zip(*(field.digests for field in step), strict=False))
        for step in zip(*columns, strict=False)
    ]


def have_same_samples(baseline: LaunchLog, other: LaunchLog, fields: Sequence[Field]) -> bool:
    """Returns whether whole epochs hold the same samples, in batches of the same size."""
    batches = [samples_of(log, baseline, fields) for log in (baseline, other)]
    if not all(batches) or len({max(map(len, side)) for side in batches}) > 1:
        return False
    old, new = (Counter(sample for batch in side for sample in batch) for side in batches)
    whole = whole_epochs(baseline, baseline)
    epochs = [each for start, each in baseline.first_rank.epochs.items() if start < whole]
    # drop_last leaves out other samples after each shuffle.
    dropped = max(((each.samples or 0) - old.total() // len(epochs) for each in epochs), default=0)
    is_remainder = 0 < dropped < len(batches[0][0]) * len(baseline.ranks)
    spared = dropped * len(epochs) if is_remainder else 0
    return old.total() == new.total() and (old - new).total() <= spared


def mixing(batches: list[list[Sample]]) -> Table | None:
    """Returns how far samples move between epochs, and how their batches break up, from 0 to 1.

    None if no sample came twice.
    """
    places = defaultdict(list)
    for number, batch in enumerate(batches):
        for sample in batch:
            places[sample].append(number)
    repeated = [numbers for numbers in places.values() if len(numbers) > 1]
    moves = np.array([(numbers[0], numbers[len(numbers) // 2]) for numbers in repeated])
    if len(moves) < LEAST_BATCHES:
        return None
    spread = np.std(moves[:, 1] - moves[:, 0]) / (np.ptp(moves[:, 0]) + 1)
    return np.array([spread, len(np.unique(moves, axis=0)) / len(moves)])


def mixes_as_well(before: Table, after: Table) -> bool:
    """Returns whether the baseline shuffles, and the change about as well.

    An order that was fixed is part of the data, so only a shuffle may give way to another.
    """
    return bool(before[0] > 0 and (after >= _LEAST_MIXING_SHARE * before).all())


def draw_from_one_pool(logs: Sequence[LaunchLog], fields: Sequence[Field]) -> bool:
    """Returns whether the change meets the baseline's samples as often as its other draws do.

    That shows the same samples where each batch is drawn afresh, as from a replay buffer. The
    field with the most values names a sample, and the other fields must come with it as before.
    `logs` are the baseline, its other draws, and the change.
    """
    count = min(log.step_count for log in logs)
    columns = [[column(log, field, count) for log in logs] for field in fields]
    digests = [[[d for each in side for d in each.digests] for side in sides] for sides in columns]
    if len({len(side) for sides in digests for side in sides}) != 1:
        return False
    base, *others = max(digests, key=lambda sides: len({*sides[0]} & {*sides[1]}))
    if len({*base} & {*others[0]}) < _LEAST_POOL_SAMPLES:
        return False
    rows = {digest: row for row, digest in enumerate(base)}
    met = [np.array([(rows[d], n) for n, d in enumerate(side) if d in rows]) for side in others]
    if _is_larger(len(met[0]) / len(base), len(met[1]) / len(base), len(base)):
        return False
    for sides in columns:
        table, *tables = (np.concatenate([sketches(each) for each in side]) for side in sides)
        by_chance, changed = (
            distances(table[pairs[:, 0]], other[pairs[:, 1]]).mean()
            for pairs, other in zip(met, tables, strict=True)
        )
        if changed > 1.5 * by_chance + TOLERANCE * table[:, NORM].mean():
            return False
    return True


class Draws:
    """One random field in three launches: the baseline, its other draws, and the change."""

    def __init__(
        self, logs: Sequence[LaunchLog], field: Field, sorted_by: Collection[Field]
    ) -> None:
        """Lines up the launches' rows: by step, or by the `sorted_by` fields if reordered."""
        self.field = field
        if sorted_by:
            tables = [_sorted_table(log, logs[0], field, list(sorted_by)) for log in logs]
            count = min(map(len, tables))
            groups = [
                [t[n : n + _GROUP_ROWS] for t in tables] for n in range(0, count, _GROUP_ROWS)
            ]
        else:
            count = min(log.step_count for log in logs)
            steps = zip(*(column(log, field, count) for log in logs), strict=False)
            # A batch that comes again with the same seed is no further evidence.
            fresh = {tuple(step[1].digests): step for step in steps}
            groups = [[sketches(each) for each in step] for step in fresh.values()]
        groups = [group for group in groups if len({len(table) for table in group}) == 1]
        self.batches = len(groups)
        self._starts = np.cumsum([0, *(len(group[0]) for group in groups[:-1])])
        self._base, self._other, self._patched = (
            np.concatenate([group[side] for group in groups] or [sketches(field)])
            for side in range(3)
        )

    @property
    def line_up(self) -> bool:
        """Whether the change made the baseline's own draws, so that chance explains nothing."""
        by_chance = distances(self._base, self._other)
        drawn = by_chance > TOLERANCE * self._base[:, NORM]
        close = distances(self._base, self._patched)[drawn] < by_chance[drawn] / 10
        return bool(drawn.any() and close.mean() > _LINED_UP_SHARE)

    @property
    def tell_samples_apart(self) -> bool:
        """Whether two draws of one sample are far more alike than draws of two samples."""
        own, others = (np.abs(self._base - np.roll(self._other, n, axis=0)) for n in (0, 1))
        return bool((own.mean(axis=0) < others.mean(axis=0) / 2).any())

    @property
    def are_alike(self) -> bool:
        """Whether the change and the baseline could swap places, as seen from the other draws."""
        old, new = (self._measures(side) for side in (self._base, self._patched))
        noise = 10 * TOLERANCE * np.median(self._other[:, NORM])
        sums = np.add.reduceat(_beyond_noise(new - old, noise), self._starts)
        # One draw for a whole batch moves all of its samples the same way.
        old_shift, new_shift = (
            np.abs(np.add.reduceat(side - self._other, self._starts))
            for side in (self._base, self._patched)
        )
        sums = np.hstack([sums, _beyond_noise(new_shift - old_shift, noise)])
        is_biased = np.abs(sums.sum(axis=0)) > _SURE * np.sqrt((sums**2).sum(axis=0))
        old_furthest = np.abs(self._base - self._other).max(axis=0)
        new_furthest = np.abs(self._patched - self._other).max(axis=0)
        has_outlier = new_furthest > 3 * old_furthest + noise
        return not (is_biased.any() or has_outlier.any())

    def _measures(self, table: Table) -> Table:
        centre = np.median(self._other, axis=0)
        return np.hstack([table, np.abs(table - self._other), np.abs(table - centre)])


def _beyond_noise(gaps: Table, noise: float | np.floating) -> Table:
    """Returns the gaps, with 0 for each that is within the noise."""
    return np.where(np.abs(gaps) > noise, gaps, 0)


def _sorted_table(log: LaunchLog, baseline: LaunchLog, field: Field, steady: list[Field]) -> Table:
    samples = [sample for batch in samples_of(log, baseline, [*steady, field]) for sample in batch]
    steps = whole_epochs(log, baseline)
    table = np.concatenate([sketches(each) for each in column(log, field, steps)])
    return table[sorted(range(len(samples)), key=samples.__getitem__)]
