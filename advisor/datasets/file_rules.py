"""Rules on a data set's files: damaged ones, and too many, too few or uneven ones."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.units import amount, counted
from stoker.tools.evidence.dataset import SMALL_FILE_BYTES, DatasetEvidence, Layout

_ASSUMED_WORKERS = 4
_NAMED_FILES = 3

# The busiest reader's bytes over the mean. A short last shard stays below this.
_UNEVEN_FACTOR = 1.4
_SHARDS_FOR_EACH_READER = 4
_GUIDES = {
    "webdataset": "webdataset-shards",
    "tfrecord": "tfrecord",
    "parquet": "parquet-row-groups",
}

# Fewer than this stay in any cache.
_MIN_FILES = 1000
_MIN_SHARDS = 300
_SMALL_ON_DISK_BYTES = 500_000


@dataclass(frozen=True)
class Training:
    """What the user said of the job that will read the data."""

    ranks: int | None = None
    workers: int | None = None
    image_size: int | None = None

    @property
    def readers_of_a_rank(self) -> int:
        return _ASSUMED_WORKERS if self.workers is None else max(self.workers, 1)

    @property
    def readers(self) -> int:
        return (self.ranks or 1) * self.readers_of_a_rank

    @property
    def is_assumed(self) -> bool:
        return self.ranks is None or self.workers is None

    @property
    def is_unknown(self) -> bool:
        return self.ranks is None and self.workers is None

    def __str__(self) -> str:
        return f"{counted(self.ranks or 1, 'rank')} x {counted(self.readers_of_a_rank, 'worker')}"


def damage(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds files that cannot be read, which stop training or lose samples in silence."""
    layout = evidence.layout
    if not layout.damage:
        return
    finding = Finding(
        cause=Cause.CORRUPT_FILE if layout.format == "files" else Cause.CORRUPT_SHARD,
        summary=f"{len(layout.damage)} of the {counted(layout.inspected_files, 'file')} "
        "opened could not be read.",
        evidence=[f"{each.file}: {each.problem}." for each in layout.damage[:_NAMED_FILES]],
    )
    remedy = PlanItem(
        action="Copy or write the damaged files again, and check the rest of the data set "
        "against its source. A reader that skips errors drops their samples in silence.",
        guides=["data-formats"],
    )
    yield Diagnosis(finding, [remedy], breaks_job=True)


def too_few_shards(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds readers that get no shard, since a stream deals out whole ones."""
    layout = evidence.layout
    if layout.pieces is None or layout.samples == 0:
        return
    if layout.samples is None and layout.format == "jsonl" and not layout.damage:
        return  # a JSON document, which is loaded whole
    if layout.delta and training.is_unknown:  # a table is often read whole, by one process
        return
    if layout.pieces < training.readers:
        noun = layout.chunking.unit if layout.chunking else "shard"
        idle = training.readers - layout.pieces
        finding = Finding(
            cause=Cause.TOO_FEW_SHARDS,
            summary=f"{counted(layout.pieces, noun)} cannot feed {training}"
            f"{' (assumed)' * training.is_assumed}.",
            evidence=[
                f"{idle:,} of {training.readers:,} readers get nothing, or repeat another's."
            ],
        )
        yield Diagnosis(finding, [_reshard(layout, training, noun)])


def uneven_shards(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds shards whose sizes leave one reader working while the others wait."""
    layout, sizes = evidence.layout, evidence.shard_bytes
    # Row groups let a reader take part of a file.
    if layout.delta or layout.pieces != len(sizes):
        return
    if layout.samples == 0 or len(sizes) < training.readers:
        return
    # Dealt in turn to ranks, then to each rank's workers, as WebDataset does.
    loads = [sum(sizes[reader :: training.readers]) for reader in range(training.readers)]
    factor = max(loads) * len(loads) / (sum(loads) or 1)
    # Equal shards that do not divide among a guessed number of readers are no fault.
    if training.is_assumed and max(sizes) < 2 * statistics.median(sizes):
        return
    if factor >= _UNEVEN_FACTOR:
        finding = Finding(
            cause=Cause.UNEVEN_SHARDS,
            summary=f"With {training}{' (assumed)' * training.is_assumed}, the busiest reader gets "
            f"{factor:.1f}x the mean, and the others wait for it at each epoch's end.",
            evidence=[
                f"The {len(sizes):,} shards run from {amount(min(sizes))} to {amount(max(sizes))}.",
                "Ranks with unequal numbers of batches can hang.",
            ],
        )
        yield Diagnosis(finding, [_reshard(layout, training, "shard")])


def _reshard(layout: Layout, training: Training, noun: str) -> PlanItem:
    # No shard should pass a gigabyte.
    each = max(
        _SHARDS_FOR_EACH_READER, math.ceil((layout.total_bytes or 0) / training.readers / 1e9)
    )
    if layout.samples is not None:
        each = min(each, layout.samples // training.readers)
    action = f"Use fewer readers: there are too few samples to give each a {noun}."
    if count := each * training.readers:
        action = (
            f"Rewrite the data as {count:,} equal {noun}s "
            f"of about {amount((layout.total_bytes or 0) / count)}, {each} for each reader."
        )
    if (layout.total_bytes or 0) < 1e9:
        action += " A data set this small can instead be loaded into memory and read by index."
    guides = [_GUIDES.get(layout.format, "data-formats"), "iterable-sharding"]
    return PlanItem(
        action=action, guides=guides, needs=[Need.FORMAT if count else Need.FEWER_WORKERS]
    )


def small_files(evidence: DatasetEvidence, training: Training) -> Iterator[Diagnosis]:
    """Finds so many small files that opening them costs more than reading them."""
    layout = evidence.layout
    is_loose = layout.format == "files"
    many = _MIN_FILES if is_loose else max(_MIN_SHARDS, _SHARDS_FOR_EACH_READER * training.readers)
    small_bytes = SMALL_FILE_BYTES if layout.in_bucket else _SMALL_ON_DISK_BYTES
    if layout.table or layout.listed_files is None or layout.median_file_bytes is None:
        return
    if layout.listed_files < many or layout.median_file_bytes >= small_bytes:
        return
    cost = "a request" if layout.in_bucket else "a lookup and an open"
    facts = []
    if layout.median_file_bytes:
        facts.append(f"Reading 100 MB takes {1e8 / layout.median_file_bytes:,.0f} of them.")
    if not layout.in_bucket:
        facts.append("That hurts on network storage, and hardly on a local SSD or once cached.")
    # A race has measured what packing gains, and gives that advice.
    packing = [] if is_loose and evidence.race else [_packing(layout)]
    finding = Finding(
        cause=Cause.SMALL_FILES,
        summary=f"{'' if layout.all_files_known else 'At least '}{layout.listed_files:,} files "
        f"of about {amount(layout.median_file_bytes)}: each costs {cost}, every epoch.",
        evidence=facts,
    )
    yield Diagnosis(finding, [*packing, *(_in_the_same_format(layout) if is_loose else ())])


def _packing(layout: Layout) -> PlanItem:
    action = "Merge the shards into ones of 100 MB or more, keeping several for each worker."
    if layout.format == "files":
        action = "Pack the files into shards. `stoker dataset PATH --race formats` shows the gain."
    return PlanItem(
        action=action,
        risk="A stream of shards is shuffled less well, so shuffle while packing.",
        guides=["small-files", "object-storage" if layout.in_bucket else "data-formats"],
        needs=[Need.FORMAT],
        kind=FixKind.PACK_INTO_SHARDS,
    )


def _in_the_same_format(layout: Layout) -> Iterator[PlanItem]:
    """Yields the fixes that keep the files. They have no gain, as nothing was timed."""
    where = "" if layout.in_bucket else " and they lie on network storage"
    room = f" The samples take about {amount(layout.total_bytes)}." if layout.total_bytes else ""
    yield PlanItem(
        action=f"If the files must stay as they are{where}, copy them to a local SSD when the job "
        f"starts, or cache them there as they are read.{room}",
        risk="The gain was not measured. The first read still pays for every file, on each node.",
        guides=["local-cache"],
        needs=[Need.LOCAL_DISK],
        kind=FixKind.COPY_TO_LOCAL_DISK,
    )
    yield PlanItem(
        action="Keep more reads in flight, as with threads in each worker. "
        "`stoker storage PATH --pattern files` shows whether this storage gains from that.",
        guides=["storage-latency"],
    )
    yield PlanItem(
        action="If the job lists the files when it starts, save the file list once and load that. "
        "This shortens the start of every rank, and not the epochs.",
        risk="A saved list misses files that are added later.",
        guides=["small-files"],
    )
