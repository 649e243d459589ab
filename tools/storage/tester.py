"""Runs the read tests, on one rank or on all of a launch at once.

Only a child process touches the storage, so that a stalled mount cannot hang Stoker. It forks a
process for each reader: threads would share one interpreter lock, and measure that.
"""

import gc
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import msgspec

from stoker.tools.children import Cancelled, Child, Died, Silent, beat
from stoker.tools.errors import StokerError
from stoker.tools.evidence.storage import (
    Lustre,
    Measurement,
    Mount,
    ReadTest,
    Spending,
    StorageEvidence,
    Survey,
    Tally,
)
from stoker.tools.storage import mounts
from stoker.tools.storage.mounts import cache_state
from stoker.tools.storage.objects import is_object_url
from stoker.tools.storage.peers import Launch, Peers
from stoker.tools.storage.reads import ReaderSlot, add_up, percentile_ms, time_reads
from stoker.tools.storage.schedule import Request, Schedule, allot, schedule
from stoker.tools.storage.sources import BucketSource, Folder, Source

# Slow storage overruns each test. This much is allowed for that, and for the survey.
_OVERRUN_S = 9.0
_LEAST_TIME_SHARE = 0.3

STALL_S = 15.0
# Longer than a client's own time-outs, whose errors say more.
_BUCKET_STALL_S = 25.0

_WAKE_NS = 500_000
_REHEARSED_READS = 300


def measure_storage(
    request: Request,
    launch: Launch,
    token_file: Path,
    progress: Callable[[str], None],
    cancelled: threading.Event,
) -> StorageEvidence | None:
    """Returns the evidence, or None if cancelled before any. Only rank 0's covers all ranks."""
    with closing(Peers(launch, cancelled)) as peers:
        try:
            peers.join(token_file)
            return _TestRun(request, launch, peers, progress).run(cancelled)
        except Cancelled:
            return None
        except StokerError as error:
            peers.fail(error)
            raise


class _ReadingProcess(Child):
    """The process that reads, which is given up on when storage stops answering."""

    def __init__(self, target: str, cancelled: threading.Event) -> None:
        super().__init__(f"{__name__}:serve")
        self._target, self._cancelled = target, cancelled

    def ask(self, message: object) -> Any:
        stall_s = _BUCKET_STALL_S if is_object_url(self._target) else STALL_S
        self.send(message)
        try:
            return self.receive(stall_s, self._cancelled)
        except Silent:
            raise StokerError(
                f"{self._target} has not answered for {stall_s:g} s, so it seems stalled. "
                "Check its server or daemon, and the network."
            ) from None
        except Died as ending:
            raise StokerError(f"The process that reads {self._target} {ending}.") from None


class _TestRun:
    def __init__(
        self, request: Request, launch: Launch, peers: Peers, progress: Callable[[str], None]
    ) -> None:
        self._request, self._launch, self._peers, self._progress = request, launch, peers, progress
        self._started_s = time.monotonic()
        self._hosts = peers.broadcast(peers.gather(socket.gethostname(), str), list[str])
        self._node_ranks = self._hosts.count(socket.gethostname())
        self._measurements: list[Measurement] = []
        self._gaps: list[str] = []
        self._overhead_s = 0.0
        # Requests, their bytes, and those that were throttled.
        self._spent: list[tuple[int, int, int]] = []

    def run(self, cancelled: threading.Event) -> StorageEvidence:
        request = self._request
        target = mounts.as_text(request.target)
        # A launcher may have given each rank cores of its own.
        cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) / self._node_ranks)
        with closing(_ReadingProcess(target, cancelled)) as worker:
            self._progress(f"Listing {target}")
            survey, spent = worker.ask((request, self._launch))
            self._spent = self._peers.gather(spent, tuple[int, int, int])
            plan = self._peers.broadcast(
                schedule(request, survey, cores, self._node_ranks), Schedule
            )
            counters = mounts.lustre_counters() if survey.lustre else None
            failure = None
            try:
                self._run_tests(worker, survey, plan.tests)
            except Cancelled:
                self._gaps.append("The tests were interrupted.")
            except StokerError as error:
                if self._launch.rank or not self._measurements:
                    raise
                self._peers.fail(error)
                failure = str(error)
        if counters is not None:
            moved = dict(mounts.lustre_counters() - counters)
            layout = msgspec.structs.replace(survey.lustre or Lustre(), counters=moved)
            survey = msgspec.structs.replace(survey, lustre=layout)
        return StorageEvidence(
            target=target,
            survey=survey,
            hosts=self._hosts,
            measurements=self._measurements,
            cache_disks=mounts.cache_disks(),
            spending=self._spending() if survey.mount.kind == "object_store" else None,
            gaps=[*survey.gaps, *plan.gaps, *self._gaps],
            failure=failure,
        )

    def _run_tests(self, worker: _ReadingProcess, survey: Survey, tests: list[ReadTest]) -> None:
        deadline_s = self._started_s + sum(test.seconds for test in tests) + _OVERRUN_S
        # If time runs out, every pattern has at least been tried.
        waiting = sorted(tests, key=lambda test: (test.warm, test.readers))
        for number in range(len(tests)):
            chosen = self._choose(waiting[number:], survey, deadline_s if number else math.inf)
            for test in self._peers.broadcast([chosen] if chosen else [], list[ReadTest]):
                self._progress(
                    f"Test {number + 1} of {len(tests)}: {test.pattern}, "
                    f"{test.readers * self._launch.ranks} at a time"
                )
                due_s = time.monotonic() + test.seconds
                worker.ask(test)
                self._peers.barrier()
                self._record(survey.mount, test, self._peers.gather(worker.ask("go"), Tally))
                self._overhead_s = max(time.monotonic() - due_s, 0)

    def _choose(self, tests: list[ReadTest], survey: Survey, deadline_s: float) -> ReadTest | None:
        test: ReadTest | None = tests[0]
        gap = "Some tests were left out, as time ran short. Raise --seconds."
        if (left_s := deadline_s - time.monotonic()) <= 0:
            test = None
        elif survey.mount.kind == "object_store":
            spent, ranks = self._spending(), self._launch.ranks
            left = (spent.max_requests - spent.requests, spent.max_bytes - spent.requested_bytes)
            test = allot(tests, survey.contents, left[0] // ranks, left[1] // ranks)
            gap = "Some tests were left out to keep within --max-requests and --max-bytes."
        if test is None and gap not in self._gaps:
            self._gaps.append(gap)
        # The tests to come share what time is left, after the cost of starting each.
        share = (left_s - len(tests) * self._overhead_s) / sum(each.seconds for each in tests)
        share = min(max(share, _LEAST_TIME_SHARE), 1)
        return test and msgspec.structs.replace(test, seconds=test.seconds * share)

    def _record(self, mount: Mount, test: ReadTest, tallies: list[Tally]) -> None:
        tally = add_up(tallies)
        self._spent.append((tally.requests, tally.requested_bytes, tally.throttled_requests))
        states = {
            cache_state(mount, test.warm, t.fetched_bytes / max(t.read_bytes, 1)) for t in tallies
        }
        self._measurements.append(
            Measurement(
                test=test,
                tally=tally,
                cache=states.pop() if len(states) == 1 else "unknown",
                p50_ms=percentile_ms(tally, 0.5),
                p99_ms=percentile_ms(tally, 0.99),
                rank_bytes_per_s=[each.read_bytes / each.seconds for each in tallies],
            )
        )

    def _spending(self) -> Spending:
        requests, requested_bytes, throttled = map(sum, zip(*self._spent, strict=True))
        return Spending(
            requests=requests,
            requested_bytes=requested_bytes,
            throttled_requests=throttled,
            max_requests=self._request.max_requests,
            max_bytes=self._request.max_bytes,
        )


def serve(stoker: Connection) -> None:
    """Answers a request with a survey, and each test with None once ready, then with a tally."""
    request, launch = stoker.recv()
    with _explaining_errors(request.target):
        source: Source
        if is_object_url(request.target):
            caps = (request.max_requests // launch.ranks, request.max_bytes // launch.ranks)
            source = BucketSource(request.target, *caps)
            bucket = source.bucket
            spent = (bucket.requests, bucket.requested_bytes, bucket.throttled_requests)
        else:
            source, spent = Folder(request.target), (0, 0, 0)
        stoker.send((source.survey, spent))
        gc.disable()  # a collection would copy every page into each reader
        while True:
            test = stoker.recv()
            tally = _run_readers(source, test, request.target, launch, stoker)
            source.advance(test, tally, launch.ranks)
            stoker.send(tally)


def _run_readers(
    source: Source, test: ReadTest, target: str, launch: Launch, stoker: Connection
) -> Tally:
    readers: dict[int, Connection] = {}
    for number in range(test.readers):
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            try:
                for inherited in (ours, *readers.values()):
                    inherited.close()
                slot = ReaderSlot(number * launch.ranks + launch.rank, test.readers * launch.ranks)
                with _explaining_errors(target):
                    _run_reader(source, test, slot, theirs)
            except StokerError as error:
                theirs.send(error)
            finally:
                os._exit(0)
        theirs.close()
        readers[pid] = ours
    for reader in readers.values():
        _answer(reader)
    stoker.send(None)
    stoker.recv()
    # A little ahead, or the first readers would keep the CPU from waking the last.
    started_ns = time.monotonic_ns() + test.readers * _WAKE_NS
    for reader in readers.values():
        reader.send(started_ns)
    tallies = [_answer(reader) for reader in readers.values()]
    for pid, reader in readers.items():
        reader.close()
        os.waitpid(pid, 0)
    return add_up(tallies)


def _run_reader(source: Source, test: ReadTest, slot: ReaderSlot, worker: Connection) -> None:
    reader = source.reader(test, slot)
    is_local = source.survey.mount.kind in ("local", "overlay", "memory")
    # A rehearsal, so that the page faults which follow a fork are not timed.
    time_reads(iter(range(_REHEARSED_READS)), 1, time.monotonic_ns(), is_local)
    worker.send(None)
    started_ns = worker.recv()
    time.sleep(max(started_ns - time.monotonic_ns(), 0) / 1e9)
    tally = time_reads(reader.reads, test.seconds, started_ns, is_local)
    # Reporting and exiting would take CPU time from those that still read.
    time.sleep(test.readers * _WAKE_NS / 1e9)
    worker.send(reader.completed(tally))
    worker.poll(None)


def _answer(reader: Connection) -> Any:
    try:
        answer = reader.recv()
    except EOFError:
        raise StokerError("A reader was killed. Try a lower --concurrency or --block.") from None
    if isinstance(answer, StokerError):
        raise answer
    beat()
    return answer


@contextmanager
def _explaining_errors(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = {
            FileNotFoundError: "Check the path, and that its file system is mounted.",
            NotADirectoryError: "Name a folder or a regular file.",
            PermissionError: "Run as a user who may read it.",
        }.get(type(error), "Check the storage and its mount.")
        raise StokerError(
            f"Cannot read {error.filename or target}: {error.strerror}. {advice}"
        ) from error
