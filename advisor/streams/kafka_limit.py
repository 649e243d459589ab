"""Finds which part of the way from the producers to the model sets a job's pace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.report.stream import KafkaLimit, KafkaStream
from stoker.advisor.report.text import place
from stoker.advisor.streams.kafka_job import ConsumingJob
from stoker.advisor.streams.kafka_topic import AUTO_COMMIT_S, IN_FLIGHT_S, GroupProgress
from stoker.advisor.units import counted, duration, number
from stoker.tools.evidence.streams import ClientSetting, Reading, TopicEvidence
from stoker.tools.streams.kafka_settings import POLL_INTERVAL

_FAR_FASTER = 2

_ALIKE = 1.3
_IN_FLIGHT_RECORDS = 100


@dataclass(frozen=True)
class Limit:
    name: KafkaLimit
    summary: str
    diagnoses: Sequence[Diagnosis] = ()


def find_limit(
    job: ConsumingJob,
    evidence: TopicEvidence,
    topic: KafkaStream,
    group: GroupProgress | None,
    settings: Sequence[ClientSetting],
) -> Limit:
    idle = [_idle_consumers(job, topic)] if job.consumers > len(topic.partitions) else []
    limiting = [replace(each, sets_pace=True) for each in idle]
    partitions = Limit("partitions", "The number of partitions sets the job's limit.", limiting)
    if job.input_wait_share is None:
        if idle and job.report.verdict == "hang":
            return partitions
        return _unknown("the run timed no training steps", idle)
    if not job.losses:
        if job.input_wait_share < NOTABLE_SHARE:
            waits = f"the job waits for input {job.input_wait_share:.0%} of the time"
            summary = f"Kafka is not the limit: {waits}.{_once_caught_up(job, topic)}"
            return Limit("not_kafka", summary, idle)
        if not job.was_seen_polling:
            return _unknown("the job waits for input, but was not seen in a Kafka consumer", idle)
    in_consumer = sum(each.finding.cost_share or 0 for each in job.losses)
    if in_consumer < job.input_wait_share / 2:
        return partitions if idle else _limit_outside_kafka(job)

    worst = job.losses[0].finding
    own = [_with_partitions_counted(each, job, topic) for each in job.losses]
    if worst.cause == Cause.SYNCHRONOUS_COMMIT:
        return Limit("commits", "Commits set the job's limit.", [own[0], *idle])
    if worst.cause == Cause.SLOW_DESERIALIZATION:
        if idle:
            return replace(partitions, diagnoses=[*limiting, own[0]])
        return Limit("deserialization", "Deserialization sets the job's limit.", own[:1])
    backlog, reason = _had_backlog(job, evidence, topic, group)
    if backlog is None:
        return _unknown(f"the job waits in polls, but {reason}", [Diagnosis(worst), *idle])
    if not backlog:
        starved = _slow_producers(worst, job, topic, reason)
        return Limit("producers", "The producers set the job's limit.", [starved, *idle])
    if idle:
        return partitions
    return _slow_fetching(worst, job, evidence.reading, topic, settings, reason)


def _unknown(reason: str, diagnoses: Sequence[Diagnosis]) -> Limit:
    return Limit("unknown", f"Stoker cannot tell what sets the job's limit: {reason}.", diagnoses)


def _once_caught_up(job: ConsumingJob, topic: KafkaStream) -> str:
    """Returns a warning if the job outruns the producers: a short run reads only the backlog."""
    written_per_s = topic.produced_per_s or 0
    if not (0 < _ALIKE * written_per_s < (job.records_per_s or 0)):
        return ""
    return (
        f" But the producers write only {number(written_per_s)} records a second, so it will wait "
        "for them once it has read the stored ones."
    )


def _limit_outside_kafka(job: ConsumingJob) -> Limit:
    staged = [each.location for each in job.report.pipeline]
    looped = [each.location for each in job.report.breakdown if each.group == "input"]
    line = next(filter(None, [*staged, *looped]), None)
    return Limit(
        "not_kafka",
        "Kafka is not the limit: most of the wait is in the job's own work on each batch "
        f"({place(line)}). See `stoker show {job.name}`.",
        job.losses,
    )


def _with_partitions_counted(found: Diagnosis, job: ConsumingJob, topic: KafkaStream) -> Diagnosis:
    count = len(topic.partitions)
    most = count // job.ranks
    action = (
        f"With {counted(count, 'partition')}, more workers would sit idle: add partitions first."
    )
    if most > max(job.workers, 1):
        action = (
            f"With {counted(count, 'partition')}, up to {most} workers a rank can share the work, "
            "if there are cores for them. Each must make its own consumer, in __iter__."
        )
    capped = PlanItem(
        action=action, guides=["kafka"], needs=[Need.WORKERS], kind=FixKind.MORE_WORKERS
    )
    return Diagnosis(
        found.finding, [capped if item.kind == capped.kind else item for item in found.remedies]
    )


def _idle_consumers(job: ConsumingJob, topic: KafkaStream) -> Diagnosis:
    count = len(topic.partitions)
    action = (
        f"Give the topic {job.consumers} partitions or a multiple: `kafka-topics.sh --alter "
        f"--topic {topic.topic} --partitions {job.consumers}`."
    )
    if count >= job.ranks:
        action += f" Until then, use at most {counted(count // job.ranks, 'worker')} a rank."
    finding = Finding(
        cause=Cause.TOO_FEW_PARTITIONS,
        summary=f"The job has {job.consumers} consumers for {counted(count, 'partition')}, "
        f"which leaves {job.consumers - count} with nothing to read.",
        evidence=[
            f"That is {counted(job.ranks, 'rank')} with {counted(job.workers, 'worker')} each. "
            "A group gives a partition to one consumer."
        ],
        location=job.loader_location,
    )
    remedy = PlanItem(
        action=action,
        risk="It cannot be undone, keys move to other partitions, and the records already "
        "written stay where they are.",
        guides=["kafka"],
    )
    return Diagnosis(finding, [remedy])


def _slow_producers(wait: Finding, job: ConsumingJob, topic: KafkaStream, why: str) -> Diagnosis:
    needed = job.needed_records_per_s
    target = f"to {number(needed)} records a second" if needed else "to what the job can train on"
    finding = Finding(
        cause=Cause.SLOW_PRODUCERS,
        summary=f"The job waits {wait.cost_share:.0%} of the step for records that the "
        f"producers have not yet written to {topic.topic}.",
        evidence=[why],
        location=wait.location,
        cost_share=wait.cost_share,
    )
    remedy = PlanItem(
        action=f"Raise the producers' rate {target}, or fill the wait with stored "
        "records from a replay buffer. No consumer setting or worker can help.",
        risk="Replayed records are trained on more than once.",
        guides=["kafka"],
    )
    return Diagnosis(finding, [remedy])


def _slow_fetching(
    wait: Finding,
    job: ConsumingJob,
    reading: Reading | None,
    topic: KafkaStream,
    settings: Sequence[ClientSetting],
    why: str,
) -> Limit:
    unknown = _unknown(
        "the job waits in polls with records unread, but its consumer could not be compared with "
        "Stoker's. Measure while the job runs, with --group",
        [Diagnosis(wait)],
    )
    if not (reading and reading.records):
        return unknown
    ours_per_s = reading.records / reading.seconds
    rates = f"A consumer with large fetches reads {number(ours_per_s)} records a second here"
    if theirs_per_s := job.records_per_s or topic.consumed_per_s:
        each_per_s = theirs_per_s / job.consumers
        rates += f", and each of the job's gets {number(each_per_s)}"
        is_faster = ours_per_s > _FAR_FASTER * each_per_s
        if not is_faster and topic.rate_capped_by:
            return unknown
    else:
        start_s, end_s = job.training_unix_s or (0, 0)
        # It read the whole topic in a part of the time in which the job did not.
        if not (
            is_faster := reading.reached_end and _FAR_FASTER * reading.seconds < end_s - start_s
        ):
            return unknown
    given = [
        f"{each.name}{'' if each.value is None else f'={each.value}'} ({each.origin})"
        for each in settings
        if each.name != POLL_INTERVAL
    ]
    finding = Finding(
        cause=Cause.FETCH_SETTINGS if is_faster else Cause.SLOW_BROKERS,
        summary=f"The job spends {wait.cost_share:.0%} of the step in polls, though records are "
        "there to be read.",
        evidence=[why, f"{rates}.", *([f"The job sets {', '.join(given)}."] if given else [])],
        location=wait.location,
        cost_share=wait.cost_share,
    )
    if not is_faster:
        action = (
            "Check the brokers' load, the client's quota and the network between. Compress at the "
            "producers, or spread more partitions over more brokers."
        )
        remedy = PlanItem(action=action, guides=["kafka"])
        summary = "The brokers or the network set the job's limit."
        return Limit("brokers", summary, [Diagnosis(finding, [remedy])])
    remedy = PlanItem(
        action="Fetch more at once: max.partition.fetch.bytes=1048576 or more, fetch.min.bytes=1 "
        "and the default fetch.max.bytes. With confluent-kafka, also the default queued.* sizes "
        f"and fetch.queue.backoff.ms=10. At {place(wait.location)}, take many records a call.",
        risk="Each consumer holds more in memory. If the job ran on another machine, its network "
        "may be the cause instead: measure there.",
        guides=["kafka"],
    )
    summary = "The consumer's fetch settings set the job's limit."
    return Limit("fetch_settings", summary, [Diagnosis(finding, [remedy])])


def _had_backlog(
    job: ConsumingJob, evidence: TopicEvidence, topic: KafkaStream, group: GroupProgress | None
) -> tuple[bool | None, str]:
    """Returns whether records were there to be read while the job waited, and a sentence of proof.

    If that cannot be told, it returns None and the reason as a clause. The job has usually ended
    by the time that the topic is measured, so today's lag does not say.
    """
    written_per_s = (topic.produced_per_s or 0) * (topic.records_per_offset or 1)
    if group and group.has_committed:
        pace_per_s = max(topic.produced_per_s or 0, group.consumed_per_s or 0)
        is_behind = group.least_lag > max(IN_FLIGHT_S * pace_per_s, _IN_FLIGHT_RECORDS)
        return is_behind or group.trend == "growing", (
            f"Just after a commit the group is {counted(group.least_lag, 'record')} behind, and "
            f"the producers write {number(written_per_s)} a second."
        )
    rates, ratio = "", None
    if job.records_per_s and written_per_s:
        ratio = job.records_per_s / written_per_s
        rates = (
            f"The producers write {number(written_per_s)} records a second, and the job got "
            f"{number(job.records_per_s)}."
        )
        if 1 / _ALIKE <= ratio <= _ALIKE:
            return False, rates
    told = _backlog_by_timestamps(job, evidence, topic, group)
    if job.training_unix_s and told[0] is not None:
        return told
    if ratio and ratio < 1:
        return True, rates
    return None, (
        "nothing shows whether records were there to be read. Give --group, and measure while the "
        "producers run"
    )


def _backlog_by_timestamps(
    job: ConsumingJob, evidence: TopicEvidence, topic: KafkaStream, group: GroupProgress | None
) -> tuple[bool | None, str]:
    start_s, end_s = job.training_unix_s or (0, 0)
    unread_unix_s, reading = evidence.oldest_unread_unix_s, evidence.reading
    if group and unread_unix_s and unread_unix_s < max(start_s, end_s - AUTO_COMMIT_S):
        age = duration(end_s - unread_unix_s)
        return True, f"When the job ended, it left unread a record that was {age} old."
    newest_unix_s = reading.newest_unix_s if reading and reading.reached_end else None
    if newest_unix_s and newest_unix_s < start_s and not topic.produced_per_s:
        # One long wait would be for the topic's end.
        steps_ms = [step.ms for step in job.report.timeline]
        if steps_ms and max(steps_ms) < sum(steps_ms) / 4:
            return True, "Every record was written before the job began to train."
        return None, ""
    # A group that read on after the job ended says nothing of the job.
    next_unix_s = unread_unix_s if group and group.lag else newest_unix_s
    if group and next_unix_s and next_unix_s < end_s + AUTO_COMMIT_S:
        return False, "When the job ended, its group had read what there was."
    return None, ""
