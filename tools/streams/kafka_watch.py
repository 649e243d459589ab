"""Watches a topic's offsets and a group's, while one consumer reads at full speed."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from stoker.tools.errors import StokerError
from stoker.tools.evidence.streams import Offsets, TopicEvidence
from stoker.tools.streams.kafka_cluster import Cluster, Reader
from stoker.tools.streams.kafka_properties import Properties
from stoker.tools.streams.kafka_settings import Address

_LEAST_GAP_S = 0.1
_LONGEST_GAP_S = 1
_USUAL_LOOKS = 600
_FAILURES_IN_A_ROW = 2
_CLOSING_S = 1.5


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
        count = len(leaders)
        starts = cluster.offsets(count, newest=False)
        group = self._group
        try:
            if group:
                cluster.committed(group, count)
        except StokerError as error:
            group = None
            self._gaps.append(str(error))
        with closing(Reader(cluster, self.stop)) as reader, ThreadPoolExecutor(1) as pool:
            reader.connect(leaders)
            self._look(cluster, group, count)
            looking = pool.submit(self._keep_looking, cluster, group, count)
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

    def _look(self, cluster: Cluster, group: str | None, count: int) -> None:
        # In this order, so that no commit is ahead of its partition's end.
        committed: list[int | None] = cluster.committed(group, count) if group else [None] * count
        ends = cluster.offsets(count, newest=True)
        now_s = time.monotonic()
        self._began_s = self._began_s or now_s
        self.looks.append(Offsets(at_s=now_s - self._began_s, ends=ends, committed=committed))

    def _keep_looking(self, cluster: Cluster, group: str | None, count: int) -> None:
        gap_s = min(max(self._seconds / _USUAL_LOOKS, _LEAST_GAP_S), _LONGEST_GAP_S)
        failures = 0
        while self.looks[-1].at_s < self._seconds and not self.stop.wait(gap_s):
            try:
                self._look(cluster, group, count)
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
