"""Whether a loader gives the same samples with another worker count."""

import os
from collections import defaultdict
from itertools import combinations
from typing import Literal, NamedTuple

from stoker.tools.evidence.processes import LoaderRecord
from stoker.tools.evidence.trials import SampleReading, TrialResult
from stoker.tools.trials.launch import last_error

Rows = list[tuple[str, ...]]

_LEAST_SAMPLES = 4
_SURELY_UNIQUE = 12
# Library classes that split their shards among the workers before they shuffle.
_SHARDING_CLASSES = ("WebDataset", "IterableDataset", "StreamingDataset")
_SHARD = "Split the stream by torch.utils.data.get_worker_info(), before any shuffle."


class SameData(NamedTuple):
    status: Literal["verified", "failed", "unknown"]
    why: str = ""
    # As when there are more workers than shards.
    fewer_may_pass: bool = False


def judge_samples(result: TrialResult, loader: LoaderRecord) -> SameData:
    if result.status != "done":
        status: Literal["failed", "unknown"] = "unknown" if result.status == "ended" else "failed"
        return SameData(status, f"Reading samples did not finish. {result.detail}", True)
    verdicts = []
    for rank_result in result.answers:
        if not (rank_result.tried and rank_result.again and rank_result.reference):
            error = last_error(rank_result.error or "") or "an error."
            return SameData("failed", f"Reading samples raised {error}", True)
        if rank_result.tried.shared_files:
            name = os.path.basename(rank_result.tried.shared_files[0])
            return SameData(
                "failed",
                f"Workers read {name} through one handle, opened before they start, so they move "
                "each other's place in it and get wrong samples. Open it in each worker, on "
                "first use.",
            )
        compare = _compare_streams if loader.iterable else _compare_by_index
        verdicts.append(
            compare(rank_result.tried, rank_result.again, rank_result.reference, loader)
        )
    return min(verdicts, key=lambda each: ("failed", "unknown", "verified").index(each.status))


def _columns(rows: Rows) -> list[tuple[str, ...]]:
    return list(zip(*rows, strict=False))


def _compare_by_index(
    tried: SampleReading, again: SampleReading, reference: SampleReading, loader: LoaderRecord
) -> SameData:
    """Returns whether workers give the reference's sample for each index.

    The reference read each index twice. A field that differed then is random, seeds or no.
    """
    rows = _rows(reference)
    count = len(rows) // 2
    if len(tried.samples) != count:
        return SameData("failed", f"{len(tried.samples)} of {count} samples arrived.")
    compared = False
    readings = (rows[:count], rows[count:], _rows(tried), _rows(again))
    for first, second, theirs, theirs_again in zip(*map(_columns, readings), strict=False):
        if first == second:
            if wrong := sum(mine != other for mine, other in zip(first, theirs, strict=True)):
                return SameData(
                    "failed",
                    f"{wrong} of {count} samples differ under the same index and seeds. Look for "
                    "state, a connection or a buffer that the workers share or lack.",
                )
            compared |= set(first) != {"?"}
        elif (_is_unique(first) and len(set(theirs)) < 0.7 * count) or (
            theirs == theirs_again and not loader.settings.num_workers
        ):
            return SameData(
                "failed",
                "Workers would repeat each other, or the last epoch: each starts from a copy of a "
                "counter, an iterator or a random generator in the data set. Derive it from the "
                "index, or from torch.initial_seed() in each worker.",
            )
    if not compared:
        return SameData(
            "unknown", "No field of a sample is the same twice, even under fixed seeds."
        )
    return SameData("verified")


def _compare_streams(
    tried: SampleReading,
    seeded_alike: SampleReading,
    reference: SampleReading,
    loader: LoaderRecord,
) -> SameData:
    workers, alike = _by_worker(tried), _by_worker(seeded_alike)
    if any(_share_samples(*pair) for pair in combinations(workers.values(), 2)):
        return SameData(
            "failed",
            "Workers yield the same samples, so steps look faster while the epoch repeats "
            f"itself. {_SHARD}",
        )
    has, had = len(tried.samples), len(reference.samples)
    if (reference.finished and has > had) or (tried.finished and has < had):
        counts = [f"{'' if r.finished else 'over '}{len(r.samples)}" for r in (tried, reference)]
        why = f"An epoch has {counts[0]} samples, not {counts[1]}."
        return SameData("failed", why, fewer_may_pass=has < had)
    if tried.finished and reference.finished:
        return SameData("verified")
    if any(_start_alike(*pair) for pair in combinations(alike.values(), 2)):
        return SameData(
            "failed",
            "Under equal seeds, workers yield the same samples. Unless the stream is endless and "
            f"drawn at random, each repeats the epoch. {_SHARD}",
        )
    keeps_its_part = all(_overlap(rows, alike.get(worker, [])) for worker, rows in workers.items())
    if keeps_its_part or loader.dataset in _SHARDING_CLASSES:
        return SameData("verified")
    return SameData(
        "unknown",
        "The stream is too long to read whole, and chance decides which samples each worker "
        "gets, so some may come twice and others never.",
    )


def _rows(reading: SampleReading) -> Rows:
    return [sample.fields for sample in reading.samples]


def _by_worker(reading: SampleReading) -> dict[int, Rows]:
    rows = defaultdict(list)
    for sample in reading.samples:
        rows[sample.worker].append(sample.fields)
    return rows


def _is_unique(column: tuple[str, ...]) -> bool:
    """Returns False for values that recur by themselves, as labels do, and so prove nothing."""
    return len(set(column)) > 0.9 * len(column)


def _share_samples(mine: Rows, theirs: Rows) -> bool:
    """Returns whether two workers yield the same samples.

    That must happen far more often than one repeats itself, in a field that tells samples apart.
    """
    for a, b in zip(_columns(mine), _columns(theirs), strict=False):
        repeats = len(a) - len(set(a)) + len(b) - len(set(b))
        common = len(set(a) & set(b))
        # Among a few samples, a label can look unique.
        least = max(_LEAST_SAMPLES + 5 * repeats, min(_SURELY_UNIQUE, 0.9 * min(len(a), len(b))))
        if _is_unique(a) and common >= least:
            return True
    return False


def _start_alike(mine: Rows, theirs: Rows) -> bool:
    count = min(len(mine), len(theirs))
    return count >= _LEAST_SAMPLES and mine[:count] == theirs[:count]


def _overlap(first: Rows, second: Rows) -> bool:
    return any(
        _is_unique(a) and len(set(a) & set(b)) > 0.8 * min(len(a), len(b))
        for a, b in zip(_columns(first), _columns(second), strict=False)
    )
