"""What was measured of a Kafka topic, and of a tf.data service."""

from msgspec import Struct


class Offsets(Struct, frozen=True, kw_only=True):
    """A topic's offsets at one moment. Its lists, like the topic's, are indexed by partition."""

    # Since the watch began.
    at_s: float
    ends: list[int]
    # The group's. None for a partition in which it has committed nothing, or with no group.
    committed: list[int | None]


class Reading(Struct, frozen=True, kw_only=True):
    """What one Kafka consumer read while doing nothing but count."""

    records: int
    # Of the values, uncompressed.
    value_bytes: int
    # Compaction and transactions leave offsets that hold no record.
    offsets_passed: int
    seconds: float
    reached_end: bool
    # The topic was empty, so it read records as they were written.
    followed_producers: bool
    newest_unix_s: float | None


class ClientSetting(Struct, frozen=True, kw_only=True):
    """A consumer setting of the user's, under librdkafka's name."""

    name: str
    # None where code computes it.
    value: int | None
    origin: str


class TopicEvidence(Struct, frozen=True, kw_only=True):
    url: str
    topic: str
    group: str | None
    leaders: list[int]
    # The oldest offsets still kept.
    starts: list[int]
    watch: list[Offsets]
    reading: Reading | None
    # When the first record past the group's offset was written, in its most lagging partition.
    oldest_unread_unix_s: float | None = None
    ended_unix_s: float
    gaps: list[str] = []
    failures: list[str] = []


class ServiceWorker(Struct, frozen=True, kw_only=True):
    address: str
    # Tasks that it held beforehand, whether or not anyone reads them. None if it did not answer.
    tasks: int | None


class Tally(Struct, frozen=True, kw_only=True):
    """What a tf.data service has delivered since its reader asked for the first element."""

    seconds: float
    elements: int
    # Of the tensors, after any compression is undone.
    bytes: int
    cpu_s: float


class ServiceEvidence(Struct, frozen=True, kw_only=True):
    address: str
    # None where the synthetic pipeline was read.
    dataset_id: str | None
    workers: list[ServiceWorker]
    # The first is taken at the first element, and each of the others as an element arrives.
    tallies: list[Tally] = []
    # The distinct lengths of the first element's tensors, with 0 for a scalar.
    element_lengths: list[int] = []
    ran_out: bool = False
    # From the last element to the end of the reading, if the reader had to be killed.
    stalled_s: float | None = None
    reader_cores: int = 1
    failure: str | None = None
