"""Turns what was seen of a topic, and of a job that reads it, into the report."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import Diagnosis, judge
from stoker.advisor.report.schema import Finding, PlanItem, Report
from stoker.advisor.report.stream import KafkaJob, KafkaStream, Stream
from stoker.advisor.streams.kafka_job import (
    ConsumingJob,
    poll_interval,
    rebalance_diagnosis,
    risks_rebalance,
    why_risk_is_unknown,
)
from stoker.advisor.streams.kafka_limit import find_limit
from stoker.advisor.streams.kafka_topic import (
    AUTO_COMMIT_S,
    GroupProgress,
    burst_offsets,
    group_progress,
    topic_section,
)
from stoker.advisor.units import counted, duration, number
from stoker.tools.evidence.streams import ClientSetting, TopicEvidence

_LARGE_LAG = 1000
_LARGE_LAG_S = 30
_LEAST_LAG = 100
_FAR_MORE_LAG = 3
_SPARSE = 0.95

_SKEWED_FACTOR = 1.8
# Fewer records are uneven by chance.
_LEAST_OFFSETS = 1000
_LEAST_EXCESS_OFFSETS = 100
# A sticky partitioner favours some partitions for a while, but seldom by this much.
_HOT_SHARE = 0.5
_NEW_KEY = PlanItem(
    action="Have the producers use a key with many more values, or none.",
    risk="Records keep their order only within a partition.",
    guides=["kafka"],
)
_OLD_RECORDS = PlanItem(
    action="New records are spread evenly, as after partitions are added. To train on the stored "
    "ones with every consumer busy, copy them to a new topic without keys.",
    risk="The copy does not keep the records' order.",
    guides=["kafka"],
)


def kafka_report(
    evidence: TopicEvidence, job: ConsumingJob | None, settings: Sequence[ClientSetting]
) -> Report:
    group, reading = group_progress(evidence), evidence.reading
    topic = topic_section(evidence, group)
    records_per_s = reading.records / reading.seconds if reading and reading.records else None
    fault = group and _lag_fault(topic, group)
    diagnoses = [_lagging(topic, group, fault)] if group and fault else []
    gaps = list(_topic_gaps(evidence, topic, group))
    summary = _summary(topic, records_per_s, group.lag if group else None)
    if job:
        limit = find_limit(job, evidence, topic, group, settings)
        interval = poll_interval(settings)
        risk = risks_rebalance(job.pause, interval)
        summary, of_job = limit.summary, list(limit.diagnoses)
        if risk and job.pause:
            of_job.append(rebalance_diagnosis(job.pause, interval))
            summary += " Its pauses risk a rebalance."
        elif risk is None:
            gaps.append(why_risk_is_unknown(job.pause, interval))
        # A job that `stoker run` has ended leaves its group standing, through no fault of Kafka's.
        has_ended = job.report.command == "run" and group and not group.has_committed
        if has_ended and limit.name in ("not_kafka", "producers") and not topic.expired_offsets:
            diagnoses = []
        # The usual advice on lag is to measure the job, which has been done.
        diagnoses = of_job + [Diagnosis(each.finding) for each in diagnoses]
        against = KafkaJob(
            run=job.name,
            limit=limit.name,
            consumers=job.consumers,
            records_per_s=job.records_per_s,
            needed_records_per_s=job.needed_records_per_s,
            longest_pause_s=job.pause.seconds if job.pause else None,
            max_poll_interval_s=interval.value / 1000 if interval.value else None,
            rebalance_risk=risk,
        )
        topic = replace(topic, job=against)
    diagnoses += _skew_diagnoses(evidence, topic)
    findings, plan = judge(diagnoses)
    return Report(
        command="stream",
        summary=summary,
        stream=Stream(
            url=evidence.url,
            partitions=len(topic.partitions),
            lag=group.lag if group else None,
            records_per_s=records_per_s,
            kafka=topic,
        ),
        findings=findings,
        plan=plan,
        gaps=gaps,
        failures=evidence.failures,
    )


def _summary(topic: KafkaStream, records_per_s: float | None, lag: int | None) -> str:
    sentences = [f"The topic {topic.topic} has {counted(len(topic.partitions), 'partition')}."]
    if records_per_s:
        at_least = "at least " if topic.rate_capped_by else ""
        sentences.append(f"One consumer reads {at_least}{number(records_per_s)} records a second.")
    if lag is not None:
        trend = f", and {topic.lag_trend}" if topic.lag_trend and lag else ""
        at_least = "at least " if topic.without_lag else ""
        sentences.append(f"The lag of group {topic.group} is {at_least}{lag:,}{trend}.")
    return " ".join(sentences)


def _lag_fault(topic: KafkaStream, group: GroupProgress) -> str | None:
    behind = f"Group {topic.group} is {counted(group.lag, 'record')} behind"
    produced_per_s, growth_per_s = topic.produced_per_s or 0, group.growth_per_s or 0
    if topic.expired_offsets:
        return f"{behind}, and retention has deleted {topic.expired_offsets:,} that it never read."
    if not group.has_committed:
        least = _LEAST_LAG if produced_per_s else _LARGE_LAG
        if group.lag < max(least, AUTO_COMMIT_S * produced_per_s):
            return None
        growing = f", growing by {number(produced_per_s)} a second" if produced_per_s else ""
        return f"{behind}{growing}, and committed nothing in {duration(topic.watched_s)}."
    if group.trend == "growing" and group.least_lag >= max(_LEAST_LAG, produced_per_s / 2):
        return f"{behind}, and that grows by {number(growth_per_s)} a second."
    if group.least_lag < max(_LARGE_LAG, _LARGE_LAG_S * produced_per_s):
        return None
    if group.trend != "shrinking":
        return f"{behind}{', and is not catching up' if group.trend else ''}."
    left_s = group.least_lag / -growth_per_s
    return f"{behind}, and needs {duration(left_s)} to catch up." if left_s > _LARGE_LAG_S else None


def _lagging(topic: KafkaStream, group: GroupProgress, summary: str) -> Diagnosis:
    evidence = []
    worst = max(topic.partitions, key=lambda each: each.lag or 0)
    others = [each.lag for each in topic.partitions if each is not worst and each.lag is not None]
    if others and (worst.lag or 0) > _FAR_MORE_LAG * max(others):
        evidence.append(f"Partition {worst.partition} has {worst.lag:,} of them.")
    if topic.oldest_unread_age_s:
        evidence.append(f"The oldest unread one is {duration(topic.oldest_unread_age_s)} old.")
    action = (
        "Find what holds the consumers back: `stoker run -- python train.py`, then this command "
        f"with --job last. At most {counted(len(topic.partitions), 'consumer')} can share the work."
    )
    if not group.has_committed:
        action = (
            f"Check that the consumers of {topic.group} are running. If they commit only now and "
            "then, as with checkpoints, the lag overstates: watch for longer with --seconds."
        )
    return Diagnosis(
        Finding(cause=Cause.CONSUMER_LAG, summary=summary, evidence=evidence),
        [PlanItem(action=action, guides=["kafka"])],
    )


def _topic_gaps(
    evidence: TopicEvidence, topic: KafkaStream, group: GroupProgress | None
) -> Iterator[str]:
    yield from evidence.gaps
    if is_past_end := any((p.committed_offset or 0) > p.end_offset for p in topic.partitions):
        yield (
            "The lag is unknown where the group's offset is past a partition's end, as after a "
            "topic is made anew."
        )
    if not topic.group:
        yield "No lag was read: name the consumer group with --group."
    elif group:
        yield from _group_gaps(topic, group)
    elif not evidence.gaps and not is_past_end:
        yield (
            f"Group {topic.group} has committed no offsets in {topic.topic}, so its lag is "
            "unknown. Check the name. A job that keeps offsets in checkpoints has none in Kafka."
        )
    if (burst := burst_offsets(evidence, *range(len(topic.partitions)))) >= _LEAST_LAG:
        yield (
            f"The producers write in bursts, of up to {burst:,} records, so rates are rough. "
            "Watch for several bursts with --seconds."
        )
    if topic.records_read == 0:
        reason = "the topic is empty" if topic.skew is None else "no record came in time"
        yield f"One consumer's rate is unknown: {reason}."
    if topic.rate_capped_by == "short_topic":
        yield "The topic is short: one consumer read it in under a second, and may reach more."
    if topic.rate_capped_by == "producers":
        yield "The topic was empty, so the producers capped the consumer's rate. It may reach more."
    if topic.records_per_offset and topic.records_per_offset < _SPARSE:
        yield (
            f"Only {topic.records_per_offset:.0%} of the offsets read hold a record, as with "
            "compaction or transactions. Lag and the producers' and group's rates count offsets."
        )


def _group_gaps(topic: KafkaStream, group: GroupProgress) -> Iterator[str]:
    if unclaimed := [each for each in topic.without_lag if each.committed_offset is None]:
        held = sum(each.kept_offsets for each in unclaimed)
        yield (
            f"The lag leaves out {counted(len(unclaimed), 'partition')}, with "
            f"{counted(held, 'record')}, in which the group has never committed."
        )
    if group.trend is None:
        yield (
            "The lag's trend is unknown: it takes two commits, which are 5 s apart by default. "
            "Watch for longer with --seconds."
        )


def _skew_diagnoses(evidence: TopicEvidence, topic: KafkaStream) -> Iterator[Diagnosis]:
    count = len(topic.partitions)
    written = [(each.produced_per_s or 0) * topic.watched_s for each in topic.partitions]
    # A whole burst may go to one partition by chance.
    writes_tell = sum(written) >= _LEAST_OFFSETS and not burst_offsets(evidence, *range(count))
    hot = _outlier(written) if writes_tell else None
    if fullest := _outlier([each.kept_offsets for each in topic.partitions]):
        (partition, share), what = fullest, "holds {:.0%} of the topic"
    elif hot and hot[1] >= _HOT_SHARE:
        (partition, share), what = hot, "gets {:.0%} of the new records"
    else:
        return
    finding = Finding(
        cause=Cause.PARTITION_SKEW,
        summary=f"Partition {partition} {what.format(share)}, {share * count:.1f} times an "
        "even share.",
        evidence=[f"One consumer reads it, so {count} of them do the work of {1 / share:.1f}."],
    )
    yield Diagnosis(finding, [_OLD_RECORDS if writes_tell and not hot else _NEW_KEY])


def _outlier(offsets: list[float]) -> tuple[int, float] | None:
    """Returns the partition that has far more than the others, and its share."""
    most, mean = max(offsets), sum(offsets) / len(offsets)
    if sum(offsets) < _LEAST_OFFSETS or most < max(
        _SKEWED_FACTOR * mean, mean + _LEAST_EXCESS_OFFSETS
    ):
        return None
    return offsets.index(most), most / sum(offsets)
