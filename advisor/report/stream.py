"""The report's `stream` section, for a Kafka topic or a tf.data service.

In Kafka, lag and the rates of producers and of the group count offsets, as its own tools do. In
a tf.data service, a record is one element.
"""

from typing import Literal

from msgspec import Struct

KafkaLimit = Literal[
    "producers",
    "partitions",
    "fetch_settings",
    "brokers",
    "commits",
    "deserialization",
    "not_kafka",
    "unknown",
]


class KafkaPartition(Struct, frozen=True, kw_only=True):
    partition: int
    leader: int
    start_offset: int
    end_offset: int
    committed_offset: int | None
    lag: int | None
    produced_per_s: float | None

    @property
    def kept_offsets(self) -> int:
        return self.end_offset - self.start_offset


class KafkaJob(Struct, frozen=True, kw_only=True):
    """A topic's supply, compared with what a measured job needs."""

    run: str
    limit: KafkaLimit
    # Ranks times workers.
    consumers: int
    # Over all ranks, taking a sample to be one record: as measured, and with free input.
    records_per_s: float | None
    needed_records_per_s: float | None
    # The longest time between two polls.
    longest_pause_s: float | None
    max_poll_interval_s: float | None
    rebalance_risk: bool | None


class KafkaStream(Struct, frozen=True, kw_only=True):
    topic: str
    group: str | None
    watched_s: float
    partitions: list[KafkaPartition]
    # The fullest partition's offsets over the mean: 1 is even.
    skew: float | None
    produced_per_s: float | None
    consumed_per_s: float | None
    # Both are taken just after commits, so that the rise between two of them plays no part.
    least_lag: int | None
    lag_growth_per_s: float | None
    lag_trend: Literal["growing", "steady", "shrinking"] | None
    oldest_unread_age_s: float | None
    # Deleted by retention before the group read them.
    expired_offsets: int | None
    # The rest is what Stoker's own consumer saw. Bytes are those of values, uncompressed.
    records_read: int | None
    bytes_per_s: float | None
    mean_record_bytes: float | None
    # Below 1 with compaction or transactions.
    records_per_offset: float | None
    # Set where `records_per_s` is only a lower bound.
    rate_capped_by: Literal["short_topic", "producers"] | None
    job: KafkaJob | None = None

    @property
    def without_lag(self) -> list[KafkaPartition]:
        """The partitions that hold records but have no known lag, so the total omits them."""
        return [each for each in self.partitions if each.lag is None and each.kept_offsets]


class ServiceDemand(Struct, frozen=True, kw_only=True):
    """What a job would draw if it never waited, over all its ranks."""

    batches_per_s: float
    # These three need the job's own data set, and to know how many elements make a batch.
    records_per_s: float | None = None
    supply_ratio: float | None = None
    workers_needed: int | None = None


class DataService(Struct, frozen=True, kw_only=True):
    # None where a synthetic pipeline was read, which has no preprocessing.
    dataset_id: str | None = None
    # Those that answered.
    workers: int | None = None
    unreachable_workers: list[str] = []
    # Tasks that the workers already held, whether or not anyone was reading them.
    other_tasks: int | None = None
    first_element_ms: float | None = None
    # The stretch that the rates are of, which leaves out warm-up.
    seconds: float | None = None
    records: int | None = None
    # Of the tensors, after any compression is undone.
    bytes_per_s: float | None = None
    record_bytes: float | None = None
    reader_busy_cores: float | None = None
    demand: ServiceDemand | None = None
    left_behind: str | None = None


class Stream(Struct, frozen=True, kw_only=True):
    url: str
    # A topic's number of partitions, and a group's lag over all of them, in records.
    partitions: int | None = None
    lag: int | None = None
    # What one consumer can read.
    records_per_s: float | None = None
    kafka: KafkaStream | None = None
    service: DataService | None = None
