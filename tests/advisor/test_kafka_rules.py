"""The conclusions, from offsets and reports that a mock cluster cannot be made to give."""

import re
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from stoker.advisor.diagnosis.libraries.kafka import work_of
from stoker.advisor.report.schema import Finding, Loader, Location, Report, Steps, StepTime
from stoker.advisor.streams.kafka_job import consuming_job
from stoker.advisor.streams.kafka_report import kafka_report
from stoker.tools.evidence.stacks import Frame
from stoker.tools.evidence.streams import ClientSetting, Offsets, Reading, TopicEvidence
from support.jobs import causes

NOW = 1_800_000_000
READING = Reading(
    records=10**6,
    value_bytes=10**8,
    offsets_passed=10**6,
    seconds=2,
    reached_end=True,
    followed_producers=False,
    newest_unix_s=NOW,
)


def watched(written=1000, read=1000, behind=0, phases=(1.03, 1.33), seconds=10, **more):
    """Two partitions, whose consumers commit every 5 s. Rates and `behind` are for each."""
    looks = []
    for at_s in (tenth / 10 for tenth in range(10 * seconds + 1)):
        committed_s = [at_s - (at_s - phase) % 5 for phase in phases]
        committed = [round(10**6 - behind + (read or 0) * each) for each in committed_s]
        ends = [round(10**6 + written * at_s)] * 2
        looks.append(
            Offsets(at_s=at_s, ends=ends, committed=[None] * 2 if read is None else committed)
        )
    fields = {"starts": [0, 0], "reading": READING, "group": None if read is None else "g", **more}
    return TopicEvidence(
        url="u", topic="t", leaders=[1, 1], watch=looks, ended_unix_s=NOW, **fields
    )


@pytest.mark.parametrize("phases", [(1.03, 1.33), (0.05, 4.95), (2.5, 2.5)])
def test_the_sawtooth_of_auto_commits_is_no_trend(phases):
    report = kafka_report(watched(phases=phases), None, [])
    assert report.stream.lag > 1000
    assert report.stream.kafka.lag_trend == "steady"
    assert report.stream.kafka.consumed_per_s == pytest.approx(2000, rel=0.03)
    assert report.findings == []


def test_a_little_more_in_flight_is_no_trend():
    report = kafka_report(watched(read=900, behind=200), None, [])
    assert (report.stream.kafka.lag_trend, report.findings) == ("steady", [])


def test_one_tooth_is_no_trend_either():
    report = kafka_report(watched(phases=(4, 4), seconds=3), None, [])
    assert (report.stream.kafka.lag_trend, report.findings) == (None, [])
    assert "two commits" in report.gaps[0]


@pytest.mark.parametrize(
    ("evidence", "trend", "words"),
    [
        (watched(read=700), "growing", "grows by 600 a second"),
        (watched(read=0), "growing", "committed nothing"),
        (watched(behind=500_000), "steady", "not catching up"),
        (watched(read=2000, behind=500_000), "shrinking", "to catch up"),
        (watched(0, 0, 500, starts=[999_900] * 2), "steady", "retention has deleted 800"),
    ],
)
def test_lag_that_grows_or_is_large(evidence, trend, words):
    report = kafka_report(evidence, None, [])
    assert (report.stream.kafka.lag_trend, causes(report)) == (trend, ["consumer_lag"])
    assert words in report.findings[0].summary


def test_offsets_without_records_and_a_short_topic_are_said():
    reading = replace(READING, offsets_passed=4 * 10**6, seconds=0.1)
    report = kafka_report(watched(reading=reading), None, [])
    assert "at least" in report.summary
    assert ["short" in report.gaps[0], "25% of the offsets" in report.gaps[1]] == [True, True]


def edited(evidence, **offsets):
    """Each keyword is a field of the looks, as a function of the look."""
    looks = [replace(look, **{k: f(look) for k, f in offsets.items()}) for look in evidence.watch]
    return replace(evidence, watch=looks)


def in_bursts(read_per_s, offset_s):
    """Each partition gets 2,000 records every 4 s, and has done for a minute."""

    def written(at_s):
        return 2000 * int((at_s + 60 + offset_s) // 4)

    def committed(look):
        at_s = look.at_s - (look.at_s - 1.03) % 5
        since_s = (at_s + offset_s) % 4
        keeping_up = min(written(at_s), written(at_s) - 2000 + read_per_s * since_s)
        return [round(keeping_up if read_per_s > 500 else read_per_s * (at_s + 60))] * 2

    return edited(watched(), ends=lambda look: [written(look.at_s)] * 2, committed=committed)


@pytest.mark.parametrize("offset_s", [0.55, 1.55, 2.55, 3.55])
def test_producers_that_write_in_bursts(offset_s):
    healthy, slow = (kafka_report(in_bursts(rate, offset_s), None, []) for rate in (600, 300))
    assert healthy.stream.kafka.produced_per_s == pytest.approx(1000, rel=0.03)
    assert (healthy.stream.kafka.lag_trend, healthy.findings) == ("steady", [])
    assert "bursts, of up to 4,000" in healthy.gaps[0]
    assert slow.stream.kafka.lag_growth_per_s == pytest.approx(400, rel=0.1)
    assert causes(slow) == ["consumer_lag"]


def test_a_partition_that_is_left_behind_is_named():
    stuck = edited(watched(), committed=lambda look: [look.committed[0], 10**6 - 5000])
    assert "Partition 1 has 15,000" in kafka_report(stuck, None, []).findings[0].evidence[0]


@pytest.mark.parametrize(("second", "lag"), [(None, 70), (10**7, 70), (10**7, None)])
def test_a_partition_without_a_usable_offset_has_no_lag(second, lag):
    first = 10**6 - lag if lag else second
    report = kafka_report(edited(watched(0, 0), committed=lambda _: [first, second]), None, [])
    assert (report.stream.lag, report.stream.kafka.partitions[1].lag) == (lag, None)
    assert ("is at least 70" in report.summary) == bool(lag)
    assert [("past a partition's end" if second else "never") in gap for gap in report.gaps] == [
        True
    ]


@pytest.mark.parametrize(
    ("kept", "per_s", "words"),
    [
        ([9000, 9000], [200, 0], "gets 100% of the new records.*use a key"),
        ([90_000, 0], [200, 0], "holds 100% of the topic.*use a key"),
        ([90_000, 0], [200, 200], "holds 98% of the topic.*spread evenly"),
        ([9000, 9000], [20, 0], "^$"),
        ([22] + [10] * 99, [0] * 100, "^$"),
    ],
)
def test_skew_in_what_is_kept_or_in_what_is_written(kept, per_s, words):
    evidence = edited(
        replace(watched(read=None), starts=[0] * len(kept), leaders=[1] * len(kept)),
        ends=lambda look: [round(k + r * look.at_s) for k, r in zip(kept, per_s, strict=True)],
        committed=lambda _: [None] * len(kept),
    )
    report = kafka_report(evidence, None, [])
    said = [each.summary for each in report.findings] + [each.action for each in report.plan]
    assert re.search(words, " ".join(said))


def job(cause="kafka_wait", share=0.8, wait=0.8, workers=1, pause_ms=20):
    """It gets 1,000 records a second, and ended a minute ago."""
    line = Location(file="train.py", line=7, function="__iter__")
    loader = Loader(
        role="training",
        dataset="Topic",
        iterable=True,
        settings={"batch_size": 100, "num_workers": workers},
        location=line,
        batches=300,
        mean_wait_ms=80,
    )
    report = Report(
        command="run",
        created=datetime.fromtimestamp(NOW - 60, UTC).isoformat(),
        steps=Steps(count=300, mean_ms=100, input_wait_share=wait),
        findings=[Finding(cause=cause, summary="", location=line, cost_share=share)],
        loaders=[loader],
        timeline=[StepTime(ms=pause_ms + 80, wait_ms=80)] * 300,
    )
    return consuming_job("run", report, None)


OLD_RECORDS = replace(READING, newest_unix_s=NOW - 1000)
SLOW_READING = replace(READING, records=3000, offsets_passed=3000, reached_end=False)


@pytest.mark.parametrize(
    ("measured", "evidence", "limit"),
    [
        (job(), watched(500, 500), "producers"),
        (job(), watched(500, None), "producers"),
        # The lag has built up since the job ended, and the producers have stopped too.
        (job(), watched(0, 0, 20_000, oldest_unread_unix_s=NOW - 62), "producers"),
        (job(), watched(0, 0, 20_000, oldest_unread_unix_s=NOW - 100), "fetch_settings"),
        (job(), watched(500, 500, 90_000), "fetch_settings"),
        (job(), watched(5000, None), "fetch_settings"),
        (job(), watched(5000, None, reading=SLOW_READING), "brokers"),
        (job(workers=4), watched(5000, None), "partitions"),
        (job(workers=4), watched(500, 500), "producers"),
        # It read a finished topic to its end, slowly.
        (job(), watched(0, 0, reading=OLD_RECORDS), "fetch_settings"),
        (job(), watched(0, None), "unknown"),
        (job(), watched(0, 0), "unknown"),
        (job("storage_latency"), watched(), "unknown"),
        (job("checkpoint", wait=0.01), watched(), "not_kafka"),
        (job(share=0.12), watched(), "not_kafka"),
        (job("synchronous_commit"), watched(), "commits"),
        (job("slow_deserialization"), watched(), "deserialization"),
    ],
)
def test_the_limit(measured, evidence, limit):
    assert kafka_report(evidence, measured, []).stream.kafka.job.limit == limit


def test_a_healthy_job_that_has_ended_is_not_blamed_for_its_lag():
    report = kafka_report(watched(0, 0, 20_000), job("checkpoint", wait=0.01), [])
    assert (report.stream.lag, report.findings) == (40_000, [])


def test_nor_is_one_that_kept_up_with_its_producers():
    report = kafka_report(watched(0, 0, 20_000, oldest_unread_unix_s=NOW - 62), job(), [])
    assert [finding.cause for finding in report.findings] == ["slow_producers"]


@pytest.mark.parametrize(("written", "warned"), [(100, True), (500, False), (0, False)])
def test_a_job_that_lives_on_a_backlog_is_warned_of_its_producers(written, warned):
    report = kafka_report(watched(written, None), job("checkpoint", wait=0.01), [])
    assert ("only 200 records a second" in report.summary) == warned


@pytest.mark.parametrize(
    ("pause_ms", "interval_ms", "risk"),
    [(200_000, (), True), (200_000, (900_000,), False), (20, (), False), (20, (None,), None)],
)
def test_pauses_are_set_against_the_jobs_own_interval(pause_ms, interval_ms, risk):
    given = [ClientSetting(name="max.poll.interval.ms", value=ms, origin="") for ms in interval_ms]
    report = kafka_report(watched(), job(pause_ms=pause_ms), given)
    assert report.stream.kafka.job.rebalance_risk is risk
    assert ("rebalance_risk" in causes(report)) == bool(risk)
    assert any("rebalance is unknown" in gap for gap in report.gaps) == (risk is None)


@pytest.mark.parametrize(
    ("source", "callee", "work"),
    [
        ("msg = self.c.poll(1.0)", None, "poll"),
        ("batch = consumer.consume(64, 1)", None, "poll"),
        ("for m in stream:", "kafka/consumer/group.py:poll", "poll"),
        ("c.commit(asynchronous=False)", None, "commit"),
        ("c.commit()", "kafka/consumer/group.py:commit", "commit"),
        ("row = json.loads(m.value())", "json/decoder.py:raw_decode", "deserialize"),
        ("row = raw.decode().split(',')", None, "deserialize"),
        ("yield prepare(m.value())", "lib.py:prepare", "deserialize"),
        ("yield augment(m.value())", "lib.py:augment", None),
        ("msg = c.poll()", None, "poll"),
        ("tokens.consume(1)", None, None),
        ("ok = self.bucket.consume(1)", None, None),
        ("status = child.poll()", None, None),
        ("events = poller.poll(100)", None, None),
        ("child.poll()", "subprocess.py:poll", None),
        ("db.commit()", None, None),
        ("db.commit(force)", None, None),
        ("x = 1  # consumer.poll(1)", None, None),
    ],
)
def test_a_consumers_calls_are_told_from_others(source, callee, work):
    stack = [Frame("train.py", 1, "main", True, source)]
    if callee:
        file, function = callee.split(":")
        stack.append(Frame(f"/lib/{file}", 1, function))
    assert work_of(tuple(stack)) == work
