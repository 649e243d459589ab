"""The `stream` section, of a Kafka topic or a tf.data service, as blocks."""

from collections.abc import Iterator

from stoker.advisor.report.stream import DataService, KafkaJob, KafkaPartition, KafkaStream, Stream
from stoker.advisor.units import amount, counted, duration, number, rate
from stoker.advisor.views.blocks import Bar, Bars, Block, Notes, Table

_SHOWN_PARTITIONS = 8


def blocks(stream: Stream) -> Iterator[Block]:
    if stream.kafka:
        yield from _topic_blocks(stream, stream.kafka)
    if stream.service:
        yield from _service_blocks(stream, stream.service)


def _topic_blocks(stream: Stream, topic: KafkaStream) -> Iterator[Block]:
    yield Notes(f"{stream.url}, over {duration(topic.watched_s)}", list(_rates(stream, topic)))
    shown, title = topic.partitions, "Partitions"
    if len(shown) > _SHOWN_PARTITIONS:
        title += f", the {_SHOWN_PARTITIONS} {'most lagging' if stream.lag else 'fullest'}"
        title += f" of {len(shown)}"
        shown = sorted(shown, key=lambda each: (each.lag or 0, each.kept_offsets), reverse=True)
    if topic.skew and len(shown) > 1:
        title += f" (skew {topic.skew:.1f}; 1 is even)"
    header = ["partition", "broker", "records", "written/s", "lag"][: 4 + (stream.lag is not None)]
    yield Table(title, header, [_row(each)[: len(header)] for each in shown[:_SHOWN_PARTITIONS]])
    if topic.job:
        yield Notes(f"The job ({topic.job.run})", list(_job_lines(topic.job)))


def _row(partition: KafkaPartition) -> list[str]:
    return [
        str(partition.partition),
        str(partition.leader),
        f"{partition.kept_offsets:,}",
        "?" if partition.produced_per_s is None else number(partition.produced_per_s),
        "?" if partition.lag is None else f"{partition.lag:,}",
    ]


def _rates(stream: Stream, topic: KafkaStream) -> Iterator[str]:
    if topic.produced_per_s is not None:
        yield f"Producers: {number(topic.produced_per_s)} records/s."
    if stream.lag is not None:
        facts = [f"lag {'at least ' * bool(topic.without_lag)}{stream.lag:,}"]
        if topic.lag_trend in ("growing", "shrinking"):
            facts.append(f"{topic.lag_trend} by {number(abs(topic.lag_growth_per_s or 0))}/s")
        elif topic.lag_trend:
            facts.append(topic.lag_trend)
        if topic.consumed_per_s is not None:
            facts.insert(0, f"{number(topic.consumed_per_s)} records/s")
        yield f"Group {topic.group}: {', '.join(facts)}."
    if stream.records_per_s:
        yield (
            f"One consumer: {'at least ' * bool(topic.rate_capped_by)}"
            f"{number(stream.records_per_s)} records/s, {rate(topic.bytes_per_s or 0)}, "
            f"{amount(topic.mean_record_bytes or 0)} a record."
        )


def _job_lines(job: KafkaJob) -> Iterator[str]:
    if job.records_per_s and job.needed_records_per_s:
        yield (
            f"With {counted(job.consumers, 'consumer')} it got {number(job.records_per_s)} "
            f"records/s, and could train on {number(job.needed_records_per_s)}."
        )
    if job.rebalance_risk is False and job.longest_pause_s and job.max_poll_interval_s:
        yield (
            f"No rebalance risk was seen: its longest pause was {duration(job.longest_pause_s)}, "
            f"of {duration(job.max_poll_interval_s)} allowed."
        )


def _service_blocks(stream: Stream, service: DataService) -> Iterator[Block]:
    yield Notes("tf.data service", list(_service_facts(service)))
    if stream.records_per_s and service.demand and (needed := service.demand.records_per_s):
        yield Bars(
            "Elements a second",
            [
                Bar("delivered", stream.records_per_s, number(stream.records_per_s), True),
                Bar("the job needs", needed, number(needed)),
            ],
        )


def _service_facts(service: DataService) -> Iterator[str]:
    if service.dataset_id is None:
        yield "Read: random bytes, which measure transport and not your preprocessing."
    else:
        yield f"Read: data set {service.dataset_id}, in a job of Stoker's own, without sharding."
    if service.records and service.seconds and service.record_bytes is not None:
        yield (
            f"Timed: {service.records:,} elements of {amount(service.record_bytes)} in "
            f"{duration(service.seconds)}, past warm-up."
        )
    if service.first_element_ms is not None:
        yield f"The first element took {duration(service.first_element_ms / 1000)}."
    if service.reader_busy_cores is not None:
        yield f"Receiving kept {counted(service.reader_busy_cores, 'core')} of this machine busy."
    if service.left_behind:
        yield f"Left behind: {service.left_behind}"
