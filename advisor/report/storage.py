"""The report's `storage` and `sizing` sections, and what they call each storage and read."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from stoker.advisor.units import block, number, rate
from stoker.tools.evidence.storage import (
    SMALL_FILE_BYTES,
    CacheDisk,
    Contents,
    Lustre,
    MetadataCost,
    Spending,
    StorageKind,
)

_LEAST_SAMPLE_FILES = 32
# Each shard may have a few indexes and tables of statistics beside it.
_MOST_SHARD_SHARE = 0.1
Access = Literal["files", "shards", "random"]
OptionName = Literal["object storage", "parallel file system", "local NVMe cache"]


class StorageTest(Struct, frozen=True, kw_only=True):
    """One timed run. With the pattern `files`, a read is one whole file: open, read and close."""

    pattern: Literal["sequential", "random", "files"]
    # None where whole files are read.
    block_bytes: int | None
    concurrency: int | None
    cache: Literal["cold", "warm", "unknown"]
    bytes_per_s: float | None
    reads_per_s: float | None
    p50_ms: float | None = None
    p99_ms: float | None = None
    # Whether reads bypassed the page cache, with O_DIRECT.
    direct: bool | None = None
    seconds: float | None = None
    reads: int | None = None
    # The share of requests that an object store answered with 429 or 503.
    throttled_share: float | None = None
    # The readers' time on a CPU or queued for one. Near 1, storage was not the limit.
    cpu_share: float | None = None


class Sweep(Struct, frozen=True, kw_only=True):
    """One kind of read, over the numbers of readers that were tried."""

    pattern: Literal["sequential", "random", "files"]
    block_bytes: int | None
    peak: StorageTest
    # The fewest readers that got 90% of the peak. None if the sweep ended while still rising.
    knee: int | None


class Demand(Struct, frozen=True, kw_only=True):
    """What a job would read if it never waited for input, on as many nodes as were tested."""

    pattern: Literal["sequential", "random", "files"]
    samples_per_s: float
    bytes_per_s: float
    # None unless each sample is a file.
    opens_per_s: float | None
    # Loader workers, or training processes where there are none.
    readers: int
    basis: str
    # Supply over demand: at the best concurrency, and at the job's own.
    peak_supply_ratio: float | None = None
    job_supply_ratio: float | None = None


class Storage(Struct, frozen=True, kw_only=True):
    # The mount's type as the kernel gives it, or `s3` or `gs`.
    filesystem: str | None = None
    tests: list[StorageTest] = []
    # The path or URL that was read.
    target: str | None = None
    kind: StorageKind | None = None
    mount_point: str | None = None
    # With several ranks, rates and concurrency are totals over them.
    ranks: int | None = None
    nodes: int | None = None
    sweeps: list[Sweep] = []
    demand: Demand | None = None
    contents: Contents | None = None
    metadata: MetadataCost | None = None
    lustre: Lustre | None = None
    cache_disks: list[CacheDisk] = []
    spending: Spending | None = None


def points(tests: Sequence[StorageTest], sweep: Sweep) -> list[StorageTest]:
    """Returns the tests of one sweep, the fewest readers first."""
    found: dict[int, StorageTest] = {}
    for test in tests:
        alike = (test.pattern, test.block_bytes) == (sweep.pattern, sweep.block_bytes)
        if alike and test.reads_per_s and (test.cache == "warm") == (sweep.peak.cache == "warm"):
            found.setdefault(test.concurrency or 1, test)
    return [found[readers] for readers in sorted(found)]


def matching_sweep(demand: Demand, storage: Storage) -> Sweep | None:
    """Returns the sweep whose reads are most like the job's."""
    sample_bytes = demand.bytes_per_s / demand.samples_per_s
    if demand.pattern == "sequential" or sample_bytes > SMALL_FILE_BYTES:
        alike = [sweep for sweep in storage.sweeps if sweep.pattern == "sequential"]
    else:
        alike = [sweep for sweep in storage.sweeps if sweep.pattern == demand.pattern]
    return min(
        alike,
        key=lambda sweep: abs(math.log((sweep.block_bytes or 1) / sample_bytes)),
        default=None,
    )


def holds_loose_samples(contents: Contents) -> bool:
    """Returns whether a folder holds a file for each sample, rather than shards."""
    return (
        contents.files >= _LEAST_SAMPLE_FILES
        and contents.shard_files < _MOST_SHARD_SHARE * contents.files
    )


class Kind(NamedTuple):
    name: str
    guide: str
    remote: bool


KINDS: dict[StorageKind, Kind] = {
    "local": Kind("a local disk", "storage-bandwidth", False),
    "overlay": Kind("a container's overlay", "storage-bandwidth", False),
    "memory": Kind("a RAM disk", "storage-bandwidth", False),
    "nfs": Kind("NFS", "nfs-and-fuse", True),
    "lustre": Kind("Lustre", "parallel-file-systems", True),
    "gpfs": Kind("GPFS", "parallel-file-systems", True),
    "wekafs": Kind("WekaFS", "parallel-file-systems", True),
    "network": Kind("a network file system", "nfs-and-fuse", True),
    "bucket_mount": Kind("a bucket mounted through FUSE", "nfs-and-fuse", True),
    "fuse": Kind("a FUSE mount", "nfs-and-fuse", True),
    "object_store": Kind("an object store", "object-storage", True),
    "other": Kind("an unrecognised file system", "storage-bandwidth", False),
}


def read_name(test: StorageTest | Sweep) -> str:
    """Returns a name for the kind of read, such as "random 4 KiB"."""
    if test.pattern == "files" or not test.block_bytes:
        return "whole files" if test.pattern == "files" else test.pattern
    return f"{test.pattern} {block(test.block_bytes)}"


def speed(test: StorageTest) -> str:
    """Returns a test's rate: in bytes if it is sequential, else in reads or files."""
    if test.pattern == "sequential":
        return rate(test.bytes_per_s or 0)
    noun = "files" if test.pattern == "files" else "reads"
    return f"{number(test.reads_per_s or 0)} {noun}/s"


class Prices(Struct, frozen=True, kw_only=True):
    """The user's prices, all in one currency. None was not given."""

    gpu_hour: float | None = None
    nvme_tb: float | None = None
    object_tb_month: float | None = None
    thousand_reads: float | None = None
    filesystem_tb_month: float | None = None


class Workload(Struct, frozen=True, kw_only=True):
    """The job that storage was sized for. None is not known."""

    gpus: int
    gpus_per_node: int
    sample_bytes: float
    # For one GPU.
    batch: int
    # With free input.
    step_ms: float
    access: Access
    dataset_bytes: float | None = None
    sample_cpu_ms: float | None = None
    # For one GPU.
    workers: int | None = None
    # For one node.
    cache_bytes: float | None = None
    # What the shared storage gives the whole cluster.
    supply_bytes_per_s: float | None = None
    # The share of the time that the GPUs must compute.
    utilization_share: float | None = None
    epochs: int | None = None
    # Each stands in for the supply, for its own option.
    object_bytes_per_s: float | None = None
    filesystem_bytes_per_s: float | None = None
    checkpoint_bytes: float | None = None
    checkpoint_every_s: float | None = None
    prices: Prices = Prices()

    @property
    def checkpoint_bytes_per_s(self) -> float | None:
        return self.checkpoint_every_s and (self.checkpoint_bytes or 0) / self.checkpoint_every_s


class Shards(Struct, frozen=True, kw_only=True):
    # The least that gives each loader worker one.
    readers: int
    count: int | None
    size_bytes: float | None


class CacheSize(Struct, frozen=True, kw_only=True):
    node_bytes: float
    # Each node keeps reading its own part of the data, and shuffles within it.
    pinned_hit_share: float
    # All samples are dealt out afresh each epoch: to a cache that never evicts, and to an LRU one.
    reshuffled_hit_share: float
    reshuffled_lru_hit_share: float
    # To fetch each node's own part; and to fill every cache, as reshuffled hits need.
    warm_up_s: float
    reshuffled_warm_up_s: float | None = None


class Cost(Struct, frozen=True, kw_only=True):
    """What one option costs over all the epochs. None lacks a price or a rate."""

    run_s: float | None = None
    idle_gpu_hours: float | None = None
    idle_gpu_cost: float | None = None
    # A cache's is that of its drives, without the storage behind it.
    storage_cost: float | None = None
    # Against storage that gives the workload's supply, with no cache.
    gpu_saving: float | None = None
    pays: bool | None = None
    # The epoch in which the saving reaches the cost. None if it never does, or is unknown.
    payback_epochs: int | None = None


class StorageOption(Struct, frozen=True, kw_only=True):
    name: OptionName
    fit: Literal["good", "strained", "unknown"]
    needs: str
    reason: str
    cost: Cost | None = None


class Formula(Struct, frozen=True, kw_only=True):
    figure: str
    # The formula, then the same with this workload's numbers.
    working: str


class Sizing(Struct, frozen=True, kw_only=True):
    # For the whole cluster, with no headroom.
    read_bytes_per_s: float
    node_read_bytes_per_s: float
    gpu_read_bytes_per_s: float
    # What just reaches the workload's `utilization_share`.
    least_read_bytes_per_s: float | None
    samples_per_s: float
    reads_per_s: float
    opens_per_s: float | None
    nodes: int
    loader_cores_per_gpu: float | None
    epoch_s: float | None
    shards: Shards
    cache: CacheSize | None
    workload: Workload
    options: list[StorageOption] = []
    formulas: list[Formula] = []
    assumptions: list[str] = []
