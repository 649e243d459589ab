"""The report's `tuning` and `proof` sections."""

from typing import Literal

from msgspec import Struct

Result = Literal["improved", "at_ceiling", "no_gain", "inconclusive"]
ProofResult = Literal["improved", "no_gain", "slower", "changes_data", "failed", "inconclusive"]
DataVerdict = Literal["identical", "equivalent", "different", "unknown"]
# `distribution` is other draws that could only be compared statistically.
Variation = Literal["rounding", "order", "draws", "distribution"]
Stage = Literal["ceiling", "search", "confirm"]


class Trial(Struct, frozen=True, kw_only=True):
    stage: Stage
    label: str
    # What differs from the job as it is: loader arguments, `torch_threads` and `pool_threads`.
    settings: dict[str, int | bool] = {}
    status: Literal["done", "ended", "failed", "hung", "out_of_memory", "rejected", "skipped"]
    step_ms: float | None = None
    detail: str | None = None
    other_programs_cores: float | None = None


class Tuning(Struct, frozen=True, kw_only=True):
    result: Result
    isolation: Literal["overlay", "landlock", "none"]
    seconds: float
    launches: int
    baseline_ms: float | None = None
    # These three come from the confirming launches. The interval is of the speedup, at 95%.
    tuned_ms: float | None = None
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    # Set where samples are cached after their first reading. The three above are then of later
    # epochs.
    first_epoch_speedup: float | None = None
    # Validation and the like, for each step. The speedup counts it on both sides.
    between_epochs_ms: float | None = None
    # Making one batch, with its files in the page cache and with them read from storage.
    warm_batch_ms: float | None = None
    cold_batch_ms: float | None = None
    trials: list[Trial] = []
    # What the gain needs that the diff does not do, such as a flag.
    outside_the_diff: list[str] = []
    changed_files: list[str] = []


class Difference(Struct, frozen=True, kw_only=True):
    """Where a change first feeds the model something else. Steps and epochs count from 1."""

    step: int
    epoch: int | None
    rank: int
    # The job's own name for the tensor. None where one side has no such step.
    field: str | None
    # About how far the first such sample lies from the baseline's, as a share of its norm.
    size: float | None
    samples: int | None
    detail: str
    # PNG thumbnails of that sample, if it is an image.
    baseline_picture: bytes | None = None
    patched_picture: bytes | None = None


class Proof(Struct, frozen=True, kw_only=True):
    result: ProofResult
    # Why the result is `failed`, `inconclusive` or `changes_data`.
    reason: str | None = None
    data: DataVerdict = "unknown"
    # In which ways `equivalent` data differs.
    differs_by: list[Variation] = []
    # For each rank. A batch is what one backward pass trains on.
    batches_compared: int = 0
    epochs_compared: int | None = None
    # Set where an epoch was too long to wait for. This many of its batches were then drawn twice.
    epoch_cut_after: int | None = None
    fields: list[str] = []
    first_difference: Difference | None = None
    baseline_ms: float | None = None
    patched_ms: float | None = None
    # The interval is at 95%. These four are of later epochs where `first_epoch_speedup` is set.
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    first_epoch_speedup: float | None = None
    # Over the batches that were compared, and before the first of them.
    memory_added_bytes: int | None = None
    start_added_s: float | None = None
    # The diagnosis of the changed job.
    next_limit: str | None = None
    trials: list[Trial] = []
    launches: int = 0
    seconds: float = 0
