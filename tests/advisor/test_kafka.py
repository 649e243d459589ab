"""`stoker stream` on librdkafka's mock cluster."""

import socket
import threading
from contextlib import closing

import pytest
from confluent_kafka import Consumer, KafkaError, TopicPartition

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import STREAM
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.evals.workloads.kafka_cluster import MockCluster
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.streams import kafka_watch
from support import jobs, kafka_doors

FETCH, LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR, API_VERSIONS = 1, 2, 3, 9, 10, 18


@pytest.fixture
def cluster():
    with closing(MockCluster()) as cluster:
        cluster.fill("clicks", [3000, 300, 0], b"x" * 100)
        yield cluster


def measure(servers, topic="clicks", context=None, **options):
    values = {"url": f"kafka://{servers}/{topic}", "seconds": 0.3, **options}
    return invoke(Call(STREAM, STREAM.parse(values)), context or Context())


def consumer_of(cluster, **settings):
    ours = {"bootstrap.servers": cluster.servers, "group.id": "train", "enable.auto.commit": False}
    return closing(Consumer(ours | settings))


def commit(cluster, *offsets):
    with consumer_of(cluster) as consumer:
        at = [TopicPartition("clicks", number, offset) for number, offset in enumerate(offsets)]
        consumer.commit(offsets=at, asynchronous=False)


def write_properties(folder, text):
    (folder / "client.properties").write_text(text)
    return str(folder / "client.properties")


def test_partitions_skew_lag_and_rate_from_the_command_line(cluster, tmp_path):
    commit(cluster, 1000, 100)
    url, path = f"kafka://{cluster.servers}/clicks", tmp_path / "report.json"
    result = jobs.stoker("stream", url, "--group", "train", "--seconds", 2, "--json", path)

    assert result.returncode == 0, result.stderr
    report = jobs.read_report(path.read_text())
    stream, topic = report.stream, report.stream.kafka
    assert (stream.partitions, stream.lag, topic.produced_per_s) == (3, 2200, 0)
    assert [each.lag for each in topic.partitions] == [2000, 200, None]
    assert (topic.records_read, topic.mean_record_bytes) == (3300, 100)
    assert topic.bytes_per_s == pytest.approx(100 * stream.records_per_s)
    assert topic.skew == pytest.approx(3000 / 1100)
    assert topic.oldest_unread_age_s >= 2
    assert jobs.causes(report) == ["consumer_lag", "partition_skew"]
    assert "2,200 records behind" in result.stdout


@pytest.mark.parametrize(("group", "gap"), [(None, "--group"), ("nobody", "committed no offsets")])
def test_lag_is_null_without_committed_offsets(cluster, group, gap):
    report = measure(cluster.servers, group=group)
    assert report.stream.lag is None
    assert gap in report.gaps[0]


def test_an_empty_topic_has_no_rate_until_producers_cap_it():
    with closing(MockCluster(brokers=3)) as cluster:
        cluster.fill("clicks", [0, 0, 0], b"")
        report = measure(cluster.servers)
        assert (report.stream.records_per_s, report.stream.kafka.skew) == (None, None)

        producer, written = cluster.producer(), threading.Event()

        def write_once_watched(progress):
            if progress.text.startswith("Reading") and not written.is_set():
                written.set()
                producer.produce("clicks", b"x")
                producer.flush()

        report = measure(cluster.servers, context=Context(write_once_watched), seconds=2)
    assert report.stream.kafka.rate_capped_by == "producers"
    assert 0 < report.stream.kafka.produced_per_s <= 0.5


def test_a_live_group_is_neither_joined_nor_moved(cluster, tmp_path):
    properties = write_properties(
        tmp_path, "group.id=train\nenable.auto.commit=true\nauto.commit.interval.ms=10\n"
    )
    events = []
    with consumer_of(cluster, **{"auto.offset.reset": "earliest"}) as member:
        member.subscribe(
            ["clicks"],
            on_assign=lambda *_: events.append("assigned"),
            on_revoke=lambda *_: events.append("revoked"),
        )
        jobs.wait_until(lambda: member.poll(0.1))
        before = member.commit(asynchronous=False)
        identity = member.memberid()
        cluster.control("start_request_tracking")

        report = measure(cluster.servers, group="train", properties=properties)

        heartbeat, telemetry = 12, 71  # the member's own
        reads = {FETCH, LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR, API_VERSIONS}
        assert {OFFSET_FETCH} < cluster.requests() <= reads | {heartbeat, telemetry}
        member.poll(0)
        assert (events, member.memberid()) == (["assigned"], identity)
        after = member.committed(member.assignment(), timeout=30)
        assert [each.offset for each in after] == [each.offset for each in before]
    assert report.stream.lag in (2999, 299)


def test_an_unknown_topic_is_an_error_and_is_not_created(cluster, tmp_path):
    properties = write_properties(tmp_path, "allow.auto.create.topics=true")
    with pytest.raises(StokerError, match="has no topic clikcs"):
        measure(cluster.servers, "clikcs", properties=properties)
    assert list(cluster.producer().list_topics(timeout=30).topics) == ["clicks"]


def test_a_forbidden_topic(cluster):
    cluster.control("topic_set_error", "clicks", KafkaError.TOPIC_AUTHORIZATION_FAILED)
    with pytest.raises(StokerError, match="Describe and Read"):
        measure(cluster.servers)


@pytest.mark.parametrize(("listens", "message"), [(False, "refused"), (True, "PLAINTEXT")])
def test_a_port_that_is_closed_or_silent(monkeypatch, listens, message):
    assert kafka_watch.CONNECT_TIMEOUT_S + kafka_watch.REQUEST_TIMEOUT_S < 13
    monkeypatch.setattr(kafka_watch, "CONNECT_TIMEOUT_S", 0.7)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        with pytest.raises(StokerError, match=f"Cannot reach a Kafka broker.*{message}"):
            measure(f"127.0.0.1:{port.getsockname()[1]}")


def test_brokers_that_go_down_leave_what_was_seen(cluster, monkeypatch):
    monkeypatch.setattr(kafka_watch, "REQUEST_TIMEOUT_S", 0.7)

    def fail_once_watched(progress):
        if progress.text.startswith("Reading"):
            cluster.control("broker_set_down", 1)

    report = measure(cluster.servers, context=Context(fail_once_watched), seconds=120)
    assert report.stream.partitions == 3
    assert "ended early" in report.failures[0]


def test_cancelling_leaves_what_was_seen(cluster):
    def cancel_once_watched(progress):
        if progress.text.startswith("Reading"):
            context.cancelled.set()

    context = Context(cancel_once_watched)
    assert measure(cluster.servers, context=context, seconds=3600).stream.partitions == 3


def test_refused_credentials_show_no_secret(tmp_path, capfd):
    properties = write_properties(
        tmp_path,
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\ndebug=all\n"
        'sasl.jaas.config=a.PlainLoginModule required \\\n username="me" password="open sesame";',
    )
    logins = []
    with (
        kafka_doors.refusing_door(logins) as port,
        pytest.raises(StokerError, match="refused the credentials") as refusal,
    ):
        measure(f"127.0.0.1:{port}", properties=properties)
    assert logins[0] == ("me", "open sesame")
    assert "sesame" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_tls_works_only_with_the_brokers_certificate(cluster, tmp_path):
    certificate, key = kafka_doors.write_certificate(tmp_path)
    inline = certificate.read_text().strip().replace("\n", " \\\n  ")
    with kafka_doors.tls_door(certificate, key, cluster.servers) as port:
        cluster.control("broker_set_host_port", 1, "127.0.0.1", port)
        for trust in (f"location={certificate}", f"certificates={inline}"):
            path = write_properties(tmp_path, f"security.protocol=SSL\nssl.truststore.{trust}\n")
            assert measure(f"127.0.0.1:{port}", properties=path).stream.partitions == 3
        path = write_properties(tmp_path, "security.protocol=SSL")
        with pytest.raises(StokerError, match=r"TLS failed.*ssl\.ca\.location"):
            measure(f"127.0.0.1:{port}", properties=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SSL\nssl.ca.location=gone.pem", "ssl.ca.location.*the file is there"),
        ("SASL_PLAINTEXT\nsasl.username=me\nsasl.password=sesame", "Set sasl.mechanism"),
        ("SSL", "TLS failed|spoke SSL"),
    ],
)
def test_a_slip_in_the_properties_says_what_to_change(
    cluster, tmp_path, monkeypatch, text, message
):
    monkeypatch.setattr(kafka_watch, "CONNECT_TIMEOUT_S", 1.5)
    path = write_properties(tmp_path, f"security.protocol={text}")
    with pytest.raises(StokerError, match=message):
        measure(cluster.servers, properties=path)


def test_a_report_of_no_job_is_refused(cluster):
    with pytest.raises(UsageError, match="watched no job"):
        measure(cluster.servers, job=measure(cluster.servers).id)
