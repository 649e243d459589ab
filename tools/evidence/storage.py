"""What was found at a path or URL, and how fast it could be read."""

from typing import Literal

from msgspec import Struct

Pattern = Literal["sequential", "random", "files"]
Cache = Literal["cold", "warm", "unknown"]
StorageKind = Literal[
    "local", "overlay", "memory", "nfs", "lustre", "gpfs", "wekafs", "network",
    "bucket_mount", "fuse", "object_store", "other",
]  # fmt: skip

# They keep caches of their own, of which the kernel knows nothing.
OPAQUE_KINDS = ("gpfs", "wekafs", "fuse", "bucket_mount", "object_store")
# The pattern `files` reads no more of one file than this.
SMALL_FILE_BYTES = 8 * 2**20


class Mount(Struct, frozen=True, kw_only=True):
    filesystem: str
    kind: StorageKind
    point: str | None = None


class Contents(Struct, frozen=True, kw_only=True):
    """The files at a path. Sizes are those of a random sample of the ones listed."""

    files: int
    # False where the listing was cut short, so that `files` and `total_bytes` are lower bounds.
    complete: bool
    total_bytes: int
    mean_bytes: float
    median_bytes: int
    largest_bytes: int
    # In the files that come near the largest in size, which sequential and random tests read.
    large_files_bytes: int
    # Those named as files of many samples are: .tar, .parquet, -00003-of-00128 and the like.
    shard_files: int


class MetadataCost(Struct, frozen=True, kw_only=True):
    """What listing and opening cost, one call at a time. Times are medians."""

    listed_per_s: float | None
    stat_ms: float | None = None
    open_ms: float | None = None
    # From asking an object store for one byte to having it.
    first_byte_ms: float | None = None


class CacheDisk(Struct, frozen=True, kw_only=True):
    """A mounted local NVMe drive, or an array of them."""

    point: str
    free_bytes: int
    writable: bool


class Lustre(Struct, frozen=True, kw_only=True):
    # Of the largest file; with a composite layout, of its widest component in use.
    stripe_count: int | None = None
    stripe_bytes: int | None = None
    # How far this client's counters moved during the tests, whoever moved them.
    counters: dict[str, int] = {}


class Survey(Struct, frozen=True, kw_only=True):
    mount: Mount
    contents: Contents
    metadata: MetadataCost
    lustre: Lustre | None = None
    gaps: list[str] = []


class ReadTest(Struct, frozen=True, kw_only=True):
    """One read test, as each rank is to run it."""

    pattern: Pattern
    block_bytes: int | None
    readers: int
    warm: bool = False
    seconds: float = 0
    # This test's part of an object store's caps.
    max_requests: int = 0
    max_bytes: int = 0


class Tally(Struct, frozen=True, kw_only=True):
    """What some readers did at the same time."""

    seconds: float
    reads: int
    read_bytes: int
    # Reads in each bin of tools/storage/reads.py; scaled up from a sample where reads are fast.
    latency_bins: dict[int, float]
    # What the kernel counted as coming from a device or server, and not from its cache.
    fetched_bytes: int
    # Summed over the readers: all their time, and that on a CPU or queued for one.
    reader_s: float
    runnable_s: float
    direct: bool = False
    unreadable_files: int = 0
    requests: int = 0
    requested_bytes: int = 0
    throttled_requests: int = 0


class Measurement(Struct, frozen=True, kw_only=True):
    test: ReadTest
    # Summed over the ranks.
    tally: Tally
    cache: Cache
    p50_ms: float | None
    p99_ms: float | None
    rank_bytes_per_s: list[float]


class Spending(Struct, frozen=True, kw_only=True):
    """The requests made to an object store, over all ranks, with the listing and retries."""

    requests: int
    requested_bytes: int
    throttled_requests: int
    max_requests: int
    max_bytes: int


class StorageEvidence(Struct, frozen=True, kw_only=True):
    target: str
    # Rank 0's.
    survey: Survey
    # One for each rank.
    hosts: list[str]
    measurements: list[Measurement]
    cache_disks: list[CacheDisk] = []
    spending: Spending | None = None
    gaps: list[str] = []
    # What ended the tests, after some had been completed.
    failure: str | None = None
