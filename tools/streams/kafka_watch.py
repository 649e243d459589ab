"""Watches a topic's offsets and a group's, while one consumer reads at full speed."""

import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import Any, TypeVar

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
    admin,
)

from stoker.tools.errors import StokerError
from stoker.tools.evidence.streams import Offsets, Reading, TopicEvidence
from stoker.tools.streams.kafka_settings import Address, Properties

# Together these keep any error within 15 s.
CONNECT_TIMEOUT_S = 7.0
REQUEST_TIMEOUT_S = 4.0
_REFUSALS = (KafkaError._AUTHENTICATION, KafkaError._SSL)
_ClientT = TypeVar("_ClientT")

# More than Python can count. Older records than it needs are left alone: they are on slower disks.
_MOST_RECORDS_PER_S = 2_000_000
_READER_SETTINGS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",  # retention may overtake it
    "fetch.wait.max.ms": 20,
    "fetch.queue.backoff.ms": 10,  # by default, a full queue stops fetching for a second
}
_UNREADABLE = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError._BAD_COMPRESSION,
    KafkaError._NOT_IMPLEMENTED,
)

_LEAST_GAP_S = 0.1
_LONGEST_GAP_S = 1
_USUAL_LOOKS = 600
_FAILURES_IN_A_ROW = 2
_CLOSING_S = 1.5


class Cluster:
    def __init__(self, address: Address, properties: Properties) -> None:
        self.address = address
        self._properties = properties
        self._errors: list[KafkaError] = []
        self._advertised = ""
        self._partitions: list[TopicPartition] = []
        self._admin = self.client(admin.AdminClient, {"error_cb": self._errors.append})

    def client(self, kind: Callable[[Any], _ClientT], settings: dict[str, Any]) -> _ClientT:
        ours = {
            "bootstrap.servers": self.address.brokers,
            "allow.auto.create.topics": False,
            "enable.metrics.push": False,
            "log_level": 0,  # the library writes to the terminal, and may quote settings
        }
        try:
            return kind({"client.id": "stoker", **self._properties.connection, **ours, **settings})
        except KafkaException as error:
            reason = re.sub(r"^Failed to create .*?: ", "", self.error_text(error.args[0]))
            if "mechanism GSSAPI" in reason:
                reason = (
                    "it was built without Kerberos (GSSAPI), which is the default. Set "
                    "sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER"
                )
            elif ".location" in reason:
                reason += ". Check that the file is there, and its format and password"
            raise StokerError(f"The Kafka client refuses these properties: {reason}.") from None

    def error_text(self, error: KafkaError) -> str:
        text = re.sub(
            r"^\S+/bootstrap: | \(after \d+ms in state .*", "", error.str(), flags=re.DOTALL
        )
        return self._properties.without_secrets(text).strip().rstrip(".")

    def leaders(self) -> list[int]:
        """Returns each partition's broker. This is the first contact with the cluster."""
        topic, brokers = self.address.topic, self.address.brokers
        metadata = self._metadata()
        self._advertised = ", ".join(f"{b.host}:{b.port}" for b in metadata.brokers.values())
        found = metadata.topics[topic]
        if found.error and found.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise StokerError(
                f"Access to the topic {topic} is denied. The client needs Describe and Read on it."
            )
        if found.error or not found.partitions:
            reason = self.error_text(found.error) if found.error else "it has no partitions"
            raise StokerError(
                f"{brokers} has no topic {topic} to read ({reason}). Check the name with "
                "`kafka-topics.sh --list`."
            )
        leaders = [found.partitions[number].leader for number in sorted(found.partitions)]
        self._partitions = [TopicPartition(topic, number) for number in range(len(leaders))]
        if min(leaders) < 0:
            raise StokerError(
                f"Partition {leaders.index(min(leaders))} of {topic} has no leader, so nothing can "
                "read it. Bring its brokers back, and measure again."
            )
        return leaders

    def _metadata(self) -> Any:
        deadline_s, patience_s = time.monotonic() + CONNECT_TIMEOUT_S, 0.5
        while (left_s := deadline_s - time.monotonic()) > 0:
            try:
                return self._admin.list_topics(self.address.topic, min(patience_s, left_s))
            except KafkaException:
                self._admin.poll(0.05)  # delivers the reasons
                if any(error.code() in _REFUSALS for error in self._errors):
                    break
                patience_s *= 2
        raise StokerError(self._why_not_connected())

    def _why_not_connected(self) -> str:
        brokers = self.address.brokers
        reasons = {error.code(): self.error_text(error) for error in self._errors}
        reasons.pop(KafkaError._ALL_BROKERS_DOWN, None)
        if reason := reasons.get(KafkaError._AUTHENTICATION):
            return (
                f"Authentication failed: the broker refused the credentials ({reason}). Check the "
                "user name, the password and sasl.mechanism in the properties file."
            )
        if reason := reasons.get(KafkaError._SSL):
            return (
                f"TLS failed ({reason}). Check that the port speaks TLS, that ssl.ca.location "
                "holds the brokers' CA, and that the URL's host is named in their certificate."
            )
        reason = next(iter(reasons.values()), f"no answer in {CONNECT_TIMEOUT_S:g} s")
        advice = "Check the host and the port, and that this machine can reach them."
        if not re.search("refused|resolve|unreachable", reason):
            protocol = self._properties.connection.get("security.protocol", "PLAINTEXT")
            advice += (
                f" Stoker spoke {protocol}: if the port wants another protocol, set "
                "security.protocol in --properties FILE."
            )
        return f"Cannot reach a Kafka broker at {brokers} ({reason}). {advice}"

    def offsets(self, newest: bool) -> list[int]:
        specs: Any = admin.OffsetSpec  # type: ignore[attr-defined]
        futures = self._admin.list_offsets(
            dict.fromkeys(self._partitions, specs.latest() if newest else specs.earliest()),
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            request_timeout=REQUEST_TIMEOUT_S,
        )
        if reason := self._failure(futures.values()):
            raise StokerError(
                f"The brokers give no offsets for {self.address.topic} ({reason}). They advertise "
                f"themselves as {self._advertised}: check that this machine can reach each."
            )
        found = {key.partition: future.result().offset for key, future in futures.items()}
        return [found[number] for number in range(len(self._partitions))]

    def committed(self, group: str | None) -> list[int | None]:
        """Returns a group's offsets, by an administrator's query that it does not notice."""
        if not group:
            return [None] * len(self._partitions)
        request = ConsumerGroupTopicPartitions(group, self._partitions)
        futures = self._admin.list_consumer_group_offsets(
            [request], request_timeout=REQUEST_TIMEOUT_S
        )
        if reason := self._failure(futures.values()):
            raise StokerError(
                f"The offsets of group {group} could not be read ({reason}). That takes Describe "
                "on the group, and a coordinator that can be reached."
            )
        found = futures[group].result().topic_partitions
        offsets = {each.partition: each.offset for each in found if each.offset >= 0}
        return [offsets.get(number) for number in range(len(self._partitions))]

    def _failure(self, futures: Collection[Future[Any]]) -> str | None:
        """Waits, and returns any error. The library's timeout leaves out finding a broker."""
        if wait(futures, REQUEST_TIMEOUT_S).not_done:
            return f"no answer in {REQUEST_TIMEOUT_S:g} s"
        errors = (error.args[0] for future in futures if (error := future.exception()))
        return next(map(self.error_text, errors), None)


class Reader:
    """A consumer that joins no group: it is assigned its partitions, and commits nothing."""

    def __init__(self, cluster: Cluster, stop: threading.Event) -> None:
        self._cluster = cluster
        self._topic = cluster.address.topic
        self._stop = stop
        # The library insists on a group's name. Nobody has this one, and it is never joined.
        group = {"group.id": f"stoker-{secrets.token_hex(8)}"}
        self._consumer = cluster.client(Consumer, _READER_SETTINGS | group)

    def connect(self, leaders: Sequence[int]) -> None:
        """Connects to each leader, so that the time to connect is no part of the rate."""
        for number in {leader: number for number, leader in enumerate(leaders)}.values():
            with suppress(KafkaException):
                partition = TopicPartition(self._topic, number)
                self._consumer.get_watermark_offsets(partition, REQUEST_TIMEOUT_S / 4)

    def read(self, starts: Sequence[int], ends: Sequence[int], seconds: float) -> Reading:
        """Reads up to `ends`. An empty topic is followed for the whole time instead."""
        unfinished = {n for n, end in enumerate(ends) if end > starts[n]}
        follows = not unfinished
        depth = int(_MOST_RECORDS_PER_S * seconds / (len(unfinished) or 1))
        firsts = {n: max(starts[n], ends[n] - depth) for n in unfinished or range(len(ends))}
        positions = dict(firsts)
        records = value_bytes = newest_ms = 0
        began_s = last_s = time.perf_counter()
        self._consumer.assign([TopicPartition(self._topic, *each) for each in firsts.items()])
        while (follows or unfinished) and self._has_time(began_s + seconds):
            latest: dict[int, Message] = {}
            for message in self._consumer.consume(2000, 0.005):
                if error := message.error():
                    self._check(error)
                    if error.code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition() or 0)
                else:
                    records += 1
                    value_bytes += len(message)
                    latest[message.partition() or 0] = message
            for number, message in latest.items():
                last_s = time.perf_counter()
                newest_ms = max(newest_ms, message.timestamp()[1])
                positions[number] = (message.offset() or 0) + 1
                if positions[number] >= ends[number]:
                    unfinished.discard(number)
        self._consumer.unassign()
        reached_end = not (follows or unfinished)
        return Reading(
            records=records,
            value_bytes=value_bytes,
            offsets_passed=sum(positions.values()) - sum(firsts.values()),
            seconds=(last_s if reached_end else time.perf_counter()) - began_s,
            reached_end=reached_end,
            followed_producers=follows,
            newest_unix_s=newest_ms / 1000 if newest_ms > 0 else None,
        )

    def written_unix_s(self, partition: int, offset: int) -> float | None:
        """Returns the timestamp of the first record at or past an offset."""
        self._consumer.assign([TopicPartition(self._topic, partition, offset)])
        deadline_s = time.perf_counter() + REQUEST_TIMEOUT_S / 2
        while self._has_time(deadline_s):
            if (message := self._consumer.poll(0.05)) is None:
                continue
            if not (error := message.error()):
                written_ms = message.timestamp()[1]
                return written_ms / 1000 if written_ms > 0 else None
            if error.code() == KafkaError._PARTITION_EOF:
                break
        return None

    def close(self) -> None:
        self._consumer.close()

    def _has_time(self, deadline_s: float) -> bool:
        return time.perf_counter() < deadline_s and not self._stop.is_set()

    def _check(self, error: KafkaError) -> None:
        """Raises if records cannot be read. The library retries after any other error."""
        if error.code() in _UNREADABLE:
            reason = self._cluster.error_text(error)
            raise StokerError(f"The records of {self._topic} could not be read ({reason}).")


def watch_topic(
    address: Address,
    properties: Properties,
    group: str | None,
    seconds: float,
    on_time: Callable[[float | None], None],
    cancelled: threading.Event,
) -> TopicEvidence | None:
    """Watches and reads for `seconds`. Returns None if cancelled before anything was seen.

    `on_time` gets None while it connects. The clients live and die in a thread that can be left
    behind, since closing one waits for any name lookup that is under way.
    """
    watch = _Watch(group, seconds)
    outcomes: queue.SimpleQueue[TopicEvidence | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            watch.run(Cluster(address, properties), outcomes.put)
        except StokerError as error:
            outcomes.put(StokerError(str(error)))  # its traceback would keep the clients alive
        except Exception as error:
            outcomes.put(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        while watch.looks or not cancelled.is_set():
            if cancelled.is_set():
                watch.stop.set()
            on_time(watch.looks[-1].at_s if watch.looks else None)
            with suppress(queue.Empty):
                if isinstance(outcome := outcomes.get(timeout=0.2), Exception):
                    raise outcome
                return outcome
        return None
    finally:
        watch.stop.set()
        thread.join(_CLOSING_S)


class _Watch:
    def __init__(self, group: str | None, seconds: float) -> None:
        self.looks: list[Offsets] = []
        self.stop = threading.Event()
        self._group = group
        self._seconds = seconds
        self._began_s = 0.0
        self._gaps: list[str] = []
        self._failures: list[str] = []

    def run(self, cluster: Cluster, deliver: Callable[[TopicEvidence], None]) -> None:
        leaders = cluster.leaders()
        starts = cluster.offsets(newest=False)
        group = self._group
        try:
            cluster.committed(group)
        except StokerError as error:
            group = None
            self._gaps.append(str(error))
        with closing(Reader(cluster, self.stop)) as reader, ThreadPoolExecutor(1) as pool:
            reader.connect(leaders)
            self._look(cluster, group)
            looking = pool.submit(self._keep_looking, cluster, group)
            try:
                reading = reader.read(starts, self.looks[0].ends, self._seconds)
            except StokerError as error:
                reading = None
                self._failures.append(str(error))
            looking.result()
            ended_unix_s = time.time()
            unread = (
                _most_lagging(self.looks[-1], starts) if reading and not self._failures else None
            )
            deliver(
                TopicEvidence(
                    url=cluster.address.url,
                    topic=cluster.address.topic,
                    group=self._group,
                    leaders=leaders,
                    starts=starts,
                    watch=self.looks,
                    reading=reading,
                    oldest_unread_unix_s=reader.written_unix_s(*unread) if unread else None,
                    ended_unix_s=ended_unix_s,
                    gaps=self._gaps,
                    failures=self._failures,
                )
            )

    def _look(self, cluster: Cluster, group: str | None) -> None:
        # In this order, so that no commit is ahead of its partition's end.
        committed = cluster.committed(group)
        ends = cluster.offsets(newest=True)
        now_s = time.monotonic()
        self._began_s = self._began_s or now_s
        self.looks.append(Offsets(at_s=now_s - self._began_s, ends=ends, committed=committed))

    def _keep_looking(self, cluster: Cluster, group: str | None) -> None:
        gap_s = min(max(self._seconds / _USUAL_LOOKS, _LEAST_GAP_S), _LONGEST_GAP_S)
        failures = 0
        while self.looks[-1].at_s < self._seconds and not self.stop.wait(gap_s):
            try:
                self._look(cluster, group)
                failures = 0
            except StokerError as error:
                failures += 1
                if failures == _FAILURES_IN_A_ROW:
                    self._failures.append(f"The watch ended early. {error}")
                    self.stop.set()


def _most_lagging(look: Offsets, starts: list[int]) -> tuple[int, int] | None:
    """Returns the partition that lags most, and its first offset that is kept and unread."""
    unread = {n: max(at, starts[n]) for n, at in enumerate(look.committed) if at is not None}
    behind = [(number, at) for number, at in unread.items() if at < look.ends[number]]
    return max(behind, key=lambda each: look.ends[each[0]] - each[1], default=None)
