"""Compares what two launches trained on, step by step, and describes the first difference."""

import io
import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.advisor.report.tuning import Difference
from stoker.advisor.units import counted
from stoker.tools.evidence.step_logs import Field, Step
from stoker.tools.trials.logged_launch import LaunchLog

Table = NDArray[np.float64]

# Of a sample's norm. float32 rounds by 1e-7 in each operation, and float16 by 2e-4.
TOLERANCE = 1e-5
# Enough to show another optimizer, and too few for a GPU's own rounding to add up.
_LOSS_STEPS = 8
NORM, MEAN, LEAST, MOST, ROUGHNESS = range(5)
_PROJECTIONS = slice(5, None)


class Mismatch(NamedTuple):
    rank: int
    step_index: int
    # None where that side has no such tensor, or no such step.
    baseline: Field | None = None
    patched: Field | None = None


def sketches(field: Field) -> Table:
    return np.frombuffer(field.sketches).reshape(len(field.digests), -1)


def distances(first: Table, second: Table) -> Table:
    """Returns about how far each row's sample lies from the other table's."""
    gaps = first[:, _PROJECTIONS] - second[:, _PROJECTIONS]
    return np.asarray(np.sqrt((gaps**2).mean(axis=1)))


def _have_same_shape(first: Field, second: Field) -> bool:
    return first.shape == second.shape and len(first.digests) == len(second.digests)


def rows_apart(first: Field, second: Field) -> list[int]:
    """Returns the rows that differ by more than rounding. Whole numbers must be equal."""
    if not _have_same_shape(first, second):
        return list(range(len(first.digests)))
    differ = np.not_equal(first.digests, second.digests)
    if differ.any() and first.is_float and second.is_float:
        mine, theirs = sketches(first), sketches(second)
        differ &= distances(mine, theirs) > TOLERANCE * mine[:, NORM]
    return [int(row) for row in np.flatnonzero(differ)]


def size_of(first: Field, second: Field) -> float:
    """Returns how far apart the first differing sample is, as a share of its norm."""
    if not _have_same_shape(first, second):
        return 1
    row = rows_apart(first, second)[0]
    before, after = (sketches(each)[row : row + 1] for each in (first, second))
    return float(distances(before, after)[0] / (before[0, NORM] or after[0, NORM] or 1))


def counterpart(field: Field, step: Step) -> Field | None:
    """Returns the other side's tensor at the same place in the computation."""
    found = next((each for each in step.fields if each.key == field.key), None)
    is_comparable = found and (field.meets_weights or found.item_bytes == field.item_bytes)
    return found if is_comparable else None


class Comparison:
    """Follows a launch's log as it grows, up to its first difference from the baseline's."""

    def __init__(self, baseline: LaunchLog) -> None:
        self.baseline = baseline
        self.mismatch: Mismatch | None = None
        self.is_rounded = False
        self.steps = 0

    def advance(self, other: LaunchLog) -> Mismatch | None:
        ranks = self.baseline.ranks
        while not self.mismatch and self.steps < self.baseline.step_count:
            if any(n not in other.ranks or len(other.ranks[n].steps) <= self.steps for n in ranks):
                return self._end_too_soon(other) if other.has_finished else None
            for number in sorted(ranks, reverse=True):
                steps = (log.ranks[number].steps[self.steps] for log in (self.baseline, other))
                if pair := self._differing_fields(*steps):
                    self.mismatch = Mismatch(number, self.steps, *pair)
            self.steps += 1
        if not self.mismatch and self.baseline.has_finished and other.step_count > self.steps:
            self.mismatch = Mismatch(min(ranks), self.steps)
        return self.mismatch

    def focus_on(self, other: LaunchLog, fields: Sequence[Field]) -> None:
        """Moves the first difference to the first in these fields, if they have one."""
        for index in range(min(self.baseline.step_count, other.step_count)):
            for number, field in product(sorted(self.baseline.ranks), fields):
                steps = (log.ranks[number].steps[index] for log in (self.baseline, other))
                old, new = (counterpart(field, step) for step in steps)
                if old and new and rows_apart(old, new):
                    self.mismatch, self.steps = Mismatch(number, index, old, new), index + 1
                    return

    def _end_too_soon(self, other: LaunchLog) -> Mismatch:
        self.mismatch = Mismatch(min(self.baseline.ranks), other.step_count)
        return self.mismatch

    def _differing_fields(
        self, base: Step, other: Step
    ) -> tuple[Field | None, Field | None] | None:
        """Returns the first pair of tensors that differ. A side that lacks the tensor has None."""
        at_weights = [field for field in other.fields if field.meets_weights]
        unmatched = at_weights
        for field in base.fields:
            same_place = counterpart(field, other)
            # A patch may spell the loss with other calls, which gives its tensors other places.
            elsewhere = at_weights if field.meets_weights else []
            candidates = [same_place] if same_place else elsewhere
            alike = [each for each in candidates if not rows_apart(field, each)]
            if not alike and (field.meets_weights or same_place):
                return field, same_place
            self.is_rounded |= bool(alike) and alike[0].digests != field.digests
            matched = [each.digests for each in alike]
            unmatched = [each for each in unmatched if each.digests not in matched]
        return (None, unmatched[0]) if unmatched else None


def other_loss(baseline: Sequence[Step], other: Sequence[Step]) -> str | None:
    """Returns the first of the early steps whose loss differs, in words."""
    for count, steps in enumerate(zip(baseline[:_LOSS_STEPS], other, strict=False), 1):
        before, after = (step.loss or 0 for step in steps)
        if not math.isclose(before, after, rel_tol=1e-3, abs_tol=1e-6):
            return f"The loss of step {count} is {after:.4g}, not {before:.4g}"
    return None


def other_numbers(baseline: LaunchLog, other: LaunchLog) -> str | None:
    """Returns where labels, lengths or weights that are no tensors change the loss, if they do.

    Other numbers alone may be another spelling, and another loss alone may be another model.
    """
    for number in sorted(baseline.ranks.keys() & other.ranks.keys()):
        pairs = zip(baseline.ranks[number].steps, other.ranks[number].steps, strict=False)
        for count, (old, new) in enumerate(pairs, 1):
            if math.isclose(old.loss or 0, new.loss or 0, rel_tol=TOLERANCE, abs_tol=1e-7):
                continue
            if old.numbers.keys() == new.numbers.keys() and old.numbers != new.numbers:
                return (
                    f"At step {count} the tensors are the same, but other Python numbers index or "
                    f"scale the model's values. The loss is {new.loss:.6g}, not {old.loss:.6g}."
                )
            break
    return None


def describe(mismatch: Mismatch, baseline: LaunchLog, patched: LaunchLog) -> Difference:
    """Returns the mismatch as the report shows it."""
    rank, index, old, new = mismatch
    rows = rows_apart(old, new) if old and new else []
    size = None
    pictures: list[bytes | None] = [None, None]
    if old and new and _have_same_shape(old, new):
        size = float(f"{size_of(old, new):.2g}")
        detail = _detail_of_values(old, rows, size)
        detail += _note_of_rearranging(old, new, rows[0])
        detail += _note_of_repeat(new, rows[0], patched.ranks[rank].steps[:index])
        pictures = _pictures((baseline, patched), rank, (old, new), rows[0])
    else:
        detail = _detail_of_structure(mismatch, baseline)
    starts = baseline.ranks[rank].epochs
    return Difference(
        step=index + 1,
        epoch=sum(start <= index for start in starts) or None,
        rank=rank,
        field=next((each.name for each in (old, new) if each), None),
        size=size,
        samples=len(rows) or None,
        detail=detail,
        baseline_picture=pictures[0],
        patched_picture=pictures[1],
    )


def _detail_of_values(field: Field, rows: list[int], size: float) -> str:
    differ = "differ, the first" if len(rows) > 1 else "differs,"
    return (
        f"{len(rows)} of {counted(len(field.digests), 'sample')} in `{field.name}` "
        f"{differ} by about {100 * size:g}% of its norm."
    )


def _note_of_rearranging(old: Field, new: Field, row: int) -> str:
    """Returns a sentence to add if the row holds its old values, as after a flip."""
    before, after = (sketches(each)[row, [NORM, MEAN, LEAST, MOST]] for each in (old, new))
    are_same = np.allclose(before, after, rtol=1e-12, atol=0)
    return " It has the same values in other places." if are_same else ""


def _note_of_repeat(field: Field, row: int, earlier_steps: list[Step]) -> str:
    """Returns a sentence to add if the row's sample came before, and "" otherwise."""
    step = _step_with(field.digests[row], field.key, earlier_steps)
    are_distinct = len(set(field.digests)) == len(field.digests)
    if step and are_distinct and field.is_float:
        return f" It repeats a sample of step {step}."
    return ""


def _detail_of_structure(mismatch: Mismatch, baseline: LaunchLog) -> str:
    """Describes another shape, or a tensor or a step that only one side has."""
    _, index, old, new = mismatch
    if old and new:
        return f"`{old.name}` has the shape {list(new.shape)}, not {list(old.shape)}."
    if old:
        return f"`{old.name}` no longer reaches the loss."
    if new:
        return f"`{new.name}` now reaches the loss."
    if index < baseline.step_count:
        return f"The job ends after {counted(index, 'step')}, where it went on before."
    return f"The job goes on after step {index}, where it ended before."


def _step_with(digest: int, key: str, steps: list[Step]) -> int | None:
    numbered = ((number, field) for number, step in enumerate(steps, 1) for field in step.fields)
    return next((n for n, field in numbered if field.key == key and digest in field.digests), None)


def _pictures(
    logs: Sequence[LaunchLog], rank: int, fields: Sequence[Field], row: int
) -> list[bytes | None]:
    """Returns each side's thumbnail of a sample, on one scale of brightness."""
    ends = np.array([sketches(field)[row] for field in fields])[:, [LEAST, MOST]]
    scaled = (ends - ends.min()) / (np.ptp(ends) or 1)
    return [
        _picture(log, rank, field, row, own_ends)
        for log, field, own_ends in zip(logs, fields, scaled, strict=True)
    ]


def _picture(log: LaunchLog, rank: int, field: Field, row: int, ends: Table) -> bytes | None:
    """Returns a sample's thumbnail as PNG. `ends` are its darkest and brightest, from 0 to 1."""
    if not field.picture:
        return None
    shape = field.picture.height, field.picture.width, field.picture.channels
    count = int(np.prod(shape))
    path = log.folder / f"pictures-{rank}"
    pixels = np.fromfile(path, np.uint8, count, offset=field.picture.offset + row * count)
    levels = (255 * ends[0] + pixels * (ends[1] - ends[0])).round().astype(np.uint8)
    png = io.BytesIO()
    Image.fromarray(levels.reshape(shape).squeeze()).save(png, "PNG")
    return png.getvalue()
