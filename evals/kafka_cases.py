"""The workloads that read Kafka, the topic that each needs, and the right diagnosis.

The labels are model-labelled.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass

from stoker.advisor.report.stream import KafkaLimit
from stoker.evals.cases import Case
from stoker.evals.workloads.kafka_cluster import MockCluster

# As in workloads/kafka_common.py, which imports torch.
TOPIC = "samples"
GROUP = "train"
_RECORD = bytes(range(256))


@dataclass(frozen=True)
class KafkaCase:
    # What `stoker run` should say, and then `stoker stream --job`.
    job: Case
    limit: KafkaLimit
    cause: str | None
    records_per_partition: int = 3000
    records_per_batch: int = 500
    produced_per_s: int = 0
    round_trip_ms: int = 0
    partitions: int = 2

    @contextmanager
    def brokers(self) -> Iterator[str]:
        """Yields the value for the workload's KAFKA_SERVERS."""
        with closing(MockCluster()) as cluster:
            counts = [self.records_per_partition] * self.partitions
            cluster.fill(TOPIC, counts, _RECORD, self.records_per_batch)
            cluster.control("broker_set_rtt", 1, self.round_trip_ms)
            producing = cluster.producing(TOPIC, self.partitions, self.produced_per_s, _RECORD)
            with producing if self.produced_per_s else nullcontext():
                yield cluster.servers


CASES = (
    KafkaCase(Case("kafka_healthy", "compute"), "not_kafka", None),
    KafkaCase(
        Case("kafka_slow_producers", "input", "kafka_wait"),
        "producers",
        "slow_producers",
        records_per_partition=0,
        produced_per_s=150,
    ),
    KafkaCase(
        Case("kafka_few_partitions", "input", "too_few_partitions"),
        "partitions",
        "too_few_partitions",
    ),
    KafkaCase(
        Case("kafka_small_fetches", "input", "kafka_wait"),
        "fetch_settings",
        "fetch_settings",
        records_per_batch=32,
    ),
    KafkaCase(
        Case("kafka_commit_each_record", "input", "synchronous_commit"),
        "commits",
        "synchronous_commit",
        round_trip_ms=3,
    ),
    KafkaCase(
        Case("kafka_slow_deserialization", "input", "slow_deserialization"),
        "deserialization",
        "slow_deserialization",
    ),
    KafkaCase(Case("kafka_long_pause", "host"), "not_kafka", "rebalance_risk"),
)
