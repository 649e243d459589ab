"""A topic's rates and a group's progress, from offsets that move only in jumps."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from stoker.advisor.report.stream import KafkaPartition, KafkaStream
from stoker.tools.evidence.streams import Offsets, TopicEvidence

# Clients commit every 5 s by default. This allows for a late one.
AUTO_COMMIT_S = 7.0
# A consumer that keeps up is still up to this far behind, by a different amount at each commit.
IN_FLIGHT_S = 2
_IN_FLIGHT_CHANGE_SHARE = 0.25
_LEAST_CHANGE_SHARE = 0.05
_LEAST_CHANGE_OFFSETS = 50
# More than this much production, written at once, is a burst.
_BURST_S = 1
_SHORTEST_READ_S = 1


@dataclass(frozen=True)
class GroupProgress:
    lag: int
    least_lag: int
    has_committed: bool
    consumed_per_s: float | None = None
    growth_per_s: float | None = None
    trend: Literal["growing", "steady", "shrinking"] | None = None


def topic_section(evidence: TopicEvidence, group: GroupProgress | None) -> KafkaStream:
    last, reading = evidence.watch[-1], evidence.reading
    partitions = [
        KafkaPartition(
            partition=index,
            leader=leader,
            start_offset=evidence.starts[index],
            end_offset=last.ends[index],
            committed_offset=last.committed[index],
            lag=lag_of(evidence, last, index),
            produced_per_s=produced_per_s(evidence, index),
        )
        for index, leader in enumerate(evidence.leaders)
    ]
    kept = [each.kept_offsets for each in partitions]
    expired = [
        max(each.start_offset - each.committed_offset, 0)
        for each in partitions
        if each.committed_offset is not None
    ]
    read = reading if reading and reading.records else None
    is_short = read and read.reached_end and read.seconds < _SHORTEST_READ_S
    follows = read and read.followed_producers
    unread_unix_s = evidence.oldest_unread_unix_s
    return KafkaStream(
        topic=evidence.topic,
        group=evidence.group,
        watched_s=last.at_s,
        partitions=partitions,
        skew=max(kept) * len(kept) / sum(kept) if sum(kept) > 0 else None,
        produced_per_s=produced_per_s(evidence, *range(len(partitions))),
        consumed_per_s=group.consumed_per_s if group else None,
        least_lag=group.least_lag if group else None,
        lag_growth_per_s=group.growth_per_s if group else None,
        lag_trend=group.trend if group else None,
        oldest_unread_age_s=unread_unix_s and max(evidence.ended_unix_s - unread_unix_s, 0),
        expired_offsets=sum(expired) if expired else None,
        records_read=reading.records if reading else None,
        bytes_per_s=read.value_bytes / read.seconds if read else None,
        mean_record_bytes=read.value_bytes / read.records if read else None,
        records_per_offset=read.records / max(read.offsets_passed, read.records) if read else None,
        rate_capped_by="producers" if follows else "short_topic" if is_short else None,
    )


def lag_of(evidence: TopicEvidence, look: Offsets, partition: int) -> int | None:
    """Returns a partition's lag, without what retention has deleted. None if it is unknown."""
    if (committed := look.committed[partition]) is None or committed > look.ends[partition]:
        return None
    return max(look.ends[partition] - max(committed, evidence.starts[partition]), 0)


def produced_per_s(evidence: TopicEvidence, *partitions: int) -> float | None:
    """Returns the rate of writing, from one burst's end to another's so that periods are whole."""
    watch = evidence.watch
    bursts = [
        look
        for before, look, after in zip(watch, watch[1:], watch[2:], strict=False)
        if _written(before, look, partitions) and not _written(look, after, partitions)
    ]
    period_s = max((b.at_s - a.at_s for a, b in pairwise(bursts)), default=0)
    start, end = _whole_periods(watch, bursts, period_s and period_s + 2 * _look_gap_s(evidence))
    return None if start is end else _written(start, end, partitions) / (end.at_s - start.at_s)


def burst_offsets(evidence: TopicEvidence, *partitions: int) -> int:
    """Returns the most offsets written at once, or 0 if the producers write steadily."""
    per_s = produced_per_s(evidence, *partitions) or 0
    # A burst may straddle a look.
    return max(
        (
            written
            for start, end in zip(evidence.watch, evidence.watch[2:], strict=False)
            if (written := _written(start, end, partitions))
            > per_s * (end.at_s - start.at_s + _BURST_S)
        ),
        default=0,
    )


def _written(start: Offsets, end: Offsets, partitions: tuple[int, ...]) -> int:
    return sum(max(end.ends[number] - start.ends[number], 0) for number in partitions)


def _look_gap_s(evidence: TopicEvidence) -> float:
    return evidence.watch[-1].at_s / (len(evidence.watch) - 1)


def group_progress(evidence: TopicEvidence) -> GroupProgress | None:
    last = evidence.watch[-1]
    looks = {
        number: [look for look in evidence.watch if look.committed[number] is not None]
        for number in range(len(last.ends))
        if lag_of(evidence, last, number) is not None
    }
    if not looks:
        return None
    commits = {number: _just_after_commits(evidence, number) for number in looks}
    lag = sum(lag_of(evidence, last, number) or 0 for number in looks)
    # Without a commit to go by, the lag has only risen since the watch began.
    least_lag = sum(
        lag_of(evidence, (commits[number] or seen[:1])[-1], number) or 0
        for number, seen in looks.items()
    )
    has_committed = any(commits.values())
    gaps_s = [b.at_s - a.at_s for each in commits.values() for a, b in pairwise(each)]
    if not last.at_s or not (
        gaps_s or not lag or (not has_committed and last.at_s > AUTO_COMMIT_S)
    ):
        return GroupProgress(lag, least_lag, has_committed)

    look_gap_s = _look_gap_s(evidence)
    period_s = statistics.median(gaps_s) + 2 * look_gap_s if gaps_s else 0
    consumed_per_s = growth_per_s = doubt_per_s = 0.0
    for number, seen in looks.items():
        start, end = _whole_periods(seen, commits[number], period_s)
        if span_s := end.at_s - start.at_s:
            consumed = max((end.committed[number] or 0) - (start.committed[number] or 0), 0)
            before, after = (lag_of(evidence, look, number) or 0 for look in (start, end))
            written_per_s, growth = produced_per_s(evidence, number) or 0, float(after - before)
            if burst := burst_offsets(evidence, number):
                # The lag then has a second sawtooth, and one burst in flight is no arrears.
                growth = written_per_s * span_s - consumed if max(before, after) > burst else 0
            consumed_per_s += consumed / span_s
            growth_per_s += growth / span_s
            # A commit is seen up to one look late, and more is written meanwhile.
            doubt_share = max(2 * look_gap_s / span_s, _LEAST_CHANGE_SHARE)
            if max(before, after) <= IN_FLIGHT_S * written_per_s:
                doubt_share = max(doubt_share, _IN_FLIGHT_CHANGE_SHARE)
            doubt_per_s += doubt_share * written_per_s
    is_steady = abs(growth_per_s) <= max(doubt_per_s, _LEAST_CHANGE_OFFSETS / last.at_s)
    return GroupProgress(
        lag,
        least_lag,
        has_committed,
        # One commit covers an unknown time before the watch.
        consumed_per_s if gaps_s or not has_committed else None,
        growth_per_s,
        "steady" if is_steady else "growing" if growth_per_s > 0 else "shrinking",
    )


def _just_after_commits(evidence: TopicEvidence, partition: int) -> list[Offsets]:
    return [
        look
        for before, look in pairwise(evidence.watch)
        if look.committed[partition] not in (None, before.committed[partition])
    ]


def _whole_periods(
    looks: list[Offsets], jumps: list[Offsets], period_s: float
) -> tuple[Offsets, Offsets]:
    """Returns the first and last jump, or the watch's own end where offsets long stood still."""
    start, end = looks[0], looks[-1]
    if jumps and jumps[0].at_s - start.at_s <= period_s:
        start = jumps[0]
    if jumps and end.at_s - jumps[-1].at_s <= period_s:
        end = jumps[-1]
    return (looks[0], looks[-1]) if start is end else (start, end)
