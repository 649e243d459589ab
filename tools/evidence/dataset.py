"""A data set's layout, its Delta Lake table, and the races between formats and between decoders."""

from typing import Literal

from msgspec import Struct

DELTA_LAKE = "Delta Lake"
# A request's first byte takes as long as this much does.
SMALL_FILE_BYTES = 4_000_000
Order = Literal["sequential", "shuffled"]
Cache = Literal["cold", "warm", "unknown"]
# The entrant that is the user's own files.
ORIGINAL = "original"


class LiveFiles(Struct, frozen=True, kw_only=True):
    """The files that a Delta Lake table's current version holds."""

    count: int
    total_bytes: int
    # None where the log has no statistics, or deletion vectors may hide rows.
    rows: int | None
    smallest_bytes: int
    median_bytes: int
    largest_bytes: int
    # Under SMALL_FILE_BYTES, and how many of those are not the first in their partition.
    small_count: int
    surplus_count: int


class Partitions(Struct, frozen=True, kw_only=True):
    """A table's partitions. Shares are of rows, or of bytes where the log does not count rows."""

    columns: list[str]
    count: int
    median_bytes: int
    largest: str
    largest_share: float
    # The largest over the mean of the others. None if there are none, or they are empty.
    skew_factor: float | None


class Scan(Struct, frozen=True, kw_only=True):
    """The speed of one reader decoding every column of some files, with the cache as found."""

    files: int
    seconds: float
    rows_per_s: float
    # As stored, before decompression.
    bytes_per_s: float


class Growth(Struct, frozen=True, kw_only=True):
    """How fast a table grows: added less removed, over the newest commits that changed data."""

    commits: int
    span_s: float
    # From the last of them to the inspection.
    idle_s: float
    # None where the log does not say how much a commit removed.
    bytes_per_s: float | None
    rows_per_s: float | None
    files_per_s: float

    @property
    def may_be_one_load(self) -> bool:
        return self.span_s < 60


class DeltaTable(Struct, frozen=True, kw_only=True):
    root: str
    version: int | None = None
    checkpoint_version: int | None = None
    # Without a checkpoint, all of them.
    commits_since_checkpoint: int | None = None
    open_s: float | None = None
    # True where it was timed on a copy of a bucket's log.
    open_is_estimated: bool = False
    files: LiveFiles | None = None
    partitions: Partitions | None = None
    scan: Scan | None = None
    growth: Growth | None = None
    # Those that a plain reader of the live files would get wrong.
    unsupported_features: list[str] = []
    # Those that keep the deltalake library from compacting or checkpointing it.
    unwritable_features: list[str] = []
    # What the deltalake library needs to be told, to reach it as Stoker did.
    storage_options: dict[str, str] = {}
    # Why it could be read only in part.
    problem: str | None = None


class Pace(Struct, frozen=True, kw_only=True):
    """A decoder's speed in its median round, and in the two extremes."""

    images_per_s: float
    slowest_images_per_s: float
    fastest_images_per_s: float
    # Of all the contender's threads, which may spin while they wait for a GPU.
    cpu_s_per_image: float


class Contender(Struct, frozen=True, kw_only=True):
    name: str
    version: str | None = None
    pace: Pace | None = None
    # The mean distance from the reference's pixels, in levels of 255.
    pixel_difference: float | None = None
    same_pixels: bool | None = None
    # Why it has no pace.
    reason: str | None = None


class LeftOut(Struct, frozen=True, kw_only=True):
    image: str
    reason: str


class DecoderRaceEvidence(Struct, frozen=True, kw_only=True):
    images: int
    # How many of them each codec has.
    codecs: dict[str, int]
    encoded_bytes: int
    image_size: int
    threads: int
    rounds: int
    # The contender whose pixels the others' were compared with.
    reference: str
    contenders: list[Contender]
    # Drawn, but given to nobody in the timed rounds.
    left_out: list[LeftOut] = []
    # Those whose shorter side is under `image_size`.
    enlarged_images: int = 0


class Chunking(Struct, frozen=True, kw_only=True):
    """The pieces that a format stores whole, and what they cost one sample read by its index."""

    unit: Literal["row group", "chunk"]
    # The array, in a file that holds several.
    name: str | None = None
    # Before compression. One sample may lie in several chunks.
    sample_bytes: float
    read_bytes: float
    read_factor: float
    # True where the library, as set up by default, fetches only the part that was asked for.
    read_in_part: bool = False


class Compression(Struct, frozen=True, kw_only=True):
    codec: str
    # Bytes before compression over bytes stored.
    ratio: float | None
    # Bytes that come out, for each second of one core.
    decoded_bytes_per_s: float | None


class Images(Struct, frozen=True, kw_only=True):
    """A data set's images. The size and codec are the median image's, by its shorter side."""

    sampled: int
    codec: str
    width: int
    height: int
    decode_ms: float | None = None


class Videos(Struct, frozen=True, kw_only=True):
    """A data set's videos, described by the one with the median keyframe spacing."""

    sampled: int
    codec: str
    width: int
    height: int
    keyframe_spacing_frames: float
    # Frames decoded to reach a random one, that one included.
    frames_per_seek: float


class Audio(Struct, frozen=True, kw_only=True):
    """A data set's audio, described by the clip of median length."""

    sampled: int
    codec: str
    sample_rate_hz: int
    channels: int
    seconds: float | None


class Damage(Struct, frozen=True, kw_only=True):
    file: str
    problem: str


class Layout(Struct, frozen=True, kw_only=True):
    path: str
    format: str
    # How its usual reader gets at samples: by "index", or as a "stream" of whole pieces.
    access: Literal["index", "stream"]
    in_bucket: bool = False
    # A table format whose log decides which of the files count.
    table: str | None = None
    # False where the data set has files that were not listed, or listed files that it has dropped.
    all_files_known: bool = True
    # Of a Delta Lake table, the live ones: None if its log could not be replayed.
    listed_files: int | None
    inspected_files: int
    median_file_bytes: int | None
    # The totals are None unless all files are known.
    total_bytes: int | None = None
    samples: int | None = None
    # Shards, or Parquet's row groups: what a stream deals out to its readers.
    pieces: int | None = None
    # The names of the totals that were scaled up from the inspected files.
    estimated: list[str] = []
    chunking: Chunking | None = None
    compression: Compression | None = None
    images: Images | None = None
    videos: Videos | None = None
    audio: Audio | None = None
    damage: list[Damage] = []
    delta: DeltaTable | None = None


class Lap(Struct, frozen=True, kw_only=True):
    """A format's speed over the sample, in one order and one state of the cache."""

    order: Order
    cache: Cache
    passes: int
    # The median pass, and the two extremes.
    samples_per_s: float
    slowest_samples_per_s: float
    fastest_samples_per_s: float


class Entrant(Struct, frozen=True, kw_only=True):
    format: str
    stored_bytes: int | None
    laps: list[Lap]
    # How far apart neighbours in a shuffled pass are stored: 0 is in order, 1 is fully random.
    shuffle_quality: float | None
    same_data: Literal["verified", "failed", "unknown"]


class RaceEvidence(Struct, frozen=True, kw_only=True):
    samples: int
    sample_bytes: int
    workers: int
    scratch: str
    # Whether scratch and the original share a file system, so that only the format differs.
    same_storage: bool
    entrants: list[Entrant]
    # Whether this machine's page cache can keep the whole data set between epochs.
    fits_in_memory: bool = False


class DatasetEvidence(Struct, frozen=True, kw_only=True):
    layout: Layout
    # Every shard's size in name order, or empty where not all are known.
    shard_bytes: list[int] = []
    race: RaceEvidence | None = None
    decoder_race: DecoderRaceEvidence | None = None
    gaps: list[str] = []
