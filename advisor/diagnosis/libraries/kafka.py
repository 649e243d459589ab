"""What a job loses in its Kafka consumer, told from its stacks, and what to do about it.

kafka-python has frames of its own. confluent-kafka is native, so its calls show only in the text
of a stack's last line.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from stoker.advisor.diagnosis.feed import Feed, Library
from stoker.advisor.diagnosis.pipeline import Pipeline, WaitSplit
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally, after_users_code, passes_through
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, Ways, alternatives
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.report.text import place
from stoker.tools.evidence.processes import ProcessRecord
from stoker.tools.evidence.stacks import Frame, Stack, users_frame

Work = Literal["poll", "commit", "deserialize"]


_CLIENT = re.compile(r"/kafka/consumer/group\.py:(?!<module>)|/deserializing_consumer\.py:poll$")
_CLIENT_COMMIT = re.compile(r"/kafka/consumer/group\.py:commit$")
_CLIENT_DECODING = re.compile(r"/kafka/consumer/fetcher\.py:(_deserialize|_unpack_records)$")
_DECODERS = re.compile(
    r"/(json|fastavro|avro|msgpack|protobuf|schema_registry|confluent_kafka/serialization)/"
    r"|/(pickle|gzip|base64|ast|torch/serialization)\.py"
)
_DECODING_CALL = re.compile(r"\b(loads|unpackb?|(Parse)?FromString|decompress)\(|\.decode\(")
_DECODING_NAME = re.compile(r"(?:^|_)(deseriali[sz]e|decode|parse|unpack)", re.IGNORECASE)
_CALL_ON_VALUE = re.compile(r"(\w+)\(\s*\w+\.value\b")
_ALTERS_SAMPLE = re.compile(r"augment|transform|tokeni[sz]", re.IGNORECASE)
_POLL = re.compile(r"(\w+)\.(?:poll|consume)\((?!\s*self\b)")
# Records are kept, and either waited for with a timeout or named as such.
_POLL_FOR_RECORDS = re.compile(
    r"(=|\b(in|return|yield|from)\b)\s*[\w.]+\.(poll|consume)\([^)]"
    r"|\b(m|msgs?|messages?|records?)\s*:?="
)
# A database has a commit() too, without these arguments.
_COMMIT = re.compile(
    r"(consumer|kafka)\w*\.commit\(|\.commit\(.*\b(asynchronous|message|msg|offsets)\b", re.I
)
_NAMED_CONSUMER = re.compile(r"consumer|kafka", re.IGNORECASE)
# What else has a poll() or a consume().
_NOT_A_CONSUMER = re.compile(r"poll|sock|select|conn|pipe|proc|producer|bucket|limit|^p$", re.I)

_COMMAND = "`stoker stream kafka://HOST:PORT/TOPIC --group NAME --job last`"
COUNT_PARTITIONS = PlanItem(
    action="More workers help only while each, on every rank, has a partition to itself. "
    f"{_COMMAND} counts them.",
    guides=["kafka"],
    needs=[Need.WORKERS],
    kind=FixKind.MORE_WORKERS,
)
_FASTER_PARSING: Ways = {
    Need.LIBRARIES: "Deserialize faster at {place}: use a native parser.",
    Need.FORMAT: "Have the producers send arrays as raw bytes, which numpy.frombuffer reads at "
    "once.",
}


class Kafka(Library):
    """A consumer, which lies behind a loader or is polled by the loop itself."""

    title = "Kafka"
    reads_from = "Kafka"
    # By default librdkafka queues 64 MiB of records, and a fetch of 50 MiB may be on its way.
    read_ahead_bytes = 114 * 2**20

    def __init__(self, job: JobProfile) -> None:
        super().__init__(job)
        rank = self.rank
        found = [
            (work, stack, running, blocked)
            for stack, running, blocked, makes_batch in _step_shares(rank, job.wait_split)
            if (work := work_of(stack)) and (makes_batch or work != "deserialize")
        ]
        # A busy GPU may have hidden some of it.
        lost = rank.group_share("input") + rank.group_share("host") + job.rotating_input_share
        scale = min(lost / (sum(running + blocked for *_, running, blocked in found) or 1), 1)
        # These hold shares of the step, not seconds.
        self._lost: dict[Work, Tally] = defaultdict(Tally)
        for work, stack, running, blocked in found:
            self._lost[work].add(users_frame(stack), scale * (running + blocked))
        self._polls_running = scale * sum(
            running for work, _, running, _ in found if work == "poll"
        )
        self.lines = {line for lost in self._lost.values() for line, _ in lost.lines()}

    @classmethod
    def upstream_of(cls, job: JobProfile) -> Feed | None:
        if job.is_traced or not _has_consumer(job.most_starved_rank, job.pipeline):
            return None
        kafka = cls(job)
        return Feed(kafka, wait_share=sum(lost.seconds for lost in kafka._lost.values()))

    def share(self, work: Work) -> float:
        """Returns the share of the step that is lost to that work."""
        return self._lost[work].seconds

    def explains(self, lines: Tally) -> bool:
        return sum(time for line, time in lines.lines() if line in self.lines) > lines.seconds / 2

    def diagnose(self) -> Iterator[Diagnosis]:
        """Yields the consumer's losses. Why polls wait can be seen only at the brokers."""
        if (share := self.share("poll")) >= NOTABLE_SHARE:
            yield Diagnosis.of(
                Cause.KAFKA_WAIT,
                f"Waiting for records from Kafka takes {share:.0%} of the step.",
                f"While the producers run, {_COMMAND} tells whether they, the partitions or the "
                "fetch settings set the limit.",
                evidence=[f"{self._polls_running / share:.0%} of the time in polls is on a CPU."],
                location=self._lost["poll"].location(),
                cost_share=share,
            )
        if (share := self.share("commit")) >= NOTABLE_SHARE:
            location = self._lost["commit"].location()
            yield Diagnosis.of(
                Cause.SYNCHRONOUS_COMMIT,
                f"Waiting for Kafka to confirm commits takes {share:.0%} of the step.",
                PlanItem(
                    action=f"Commit at {place(location)} every few seconds or with each "
                    "checkpoint, and without waiting: commit(asynchronous=True), or commit_async() "
                    f"in kafka-python. {_COMMAND} then checks the topic.",
                    risk="After a crash, the records since the last commit are read again.",
                    guides=["kafka"],
                ),
                evidence=["Each is a round trip to the group's coordinator."],
                location=location,
                cost_share=share,
            )
        if (share := self.share("deserialize")) >= NOTABLE_SHARE:
            location = self._lost["deserialize"].location()
            yield Diagnosis.of(
                Cause.SLOW_DESERIALIZATION,
                f"Deserializing Kafka records takes {share:.0%} of the step.",
                *alternatives(_FASTER_PARSING, "kafka", place=place(location)),
                COUNT_PARTITIONS,
                location=location,
                cost_share=share,
            )


@lru_cache(maxsize=20_000)
def work_of(stack: Stack) -> Work | None:
    """Returns the consumer's work that a stack is in, if any."""
    if not stack:
        return None
    if passes_through(stack, _CLIENT_COMMIT):
        return "commit"
    if passes_through(stack, _CLIENT):
        decodes = passes_through(stack, _CLIENT_DECODING) or passes_through(stack, _DECODERS)
        return "deserialize" if decodes or stack[-1].is_users else "poll"
    if _polls(stack[-1]):
        return "poll"
    if _COMMIT.search(_code(stack[-1])):
        return "commit"
    return "deserialize" if _deserializes(stack) else None


def _code(frame: Frame) -> str:
    return frame.source.partition(" #")[0] if frame.is_users else ""


def _polls(frame: Frame) -> bool:
    code = _code(frame)
    return any(
        not _NOT_A_CONSUMER.search(name)
        and (_NAMED_CONSUMER.search(name) or _POLL_FOR_RECORDS.search(code))
        for name in _POLL.findall(code)
    )


def _deserializes(stack: Stack) -> bool:
    last = _code(stack[-1])
    if _DECODING_CALL.search(last) or passes_through(after_users_code(stack), _DECODERS):
        return True
    # One function often both parses a record and alters the sample.
    if any(_ALTERS_SAMPLE.search(frame.function) for frame in stack):
        return False
    return bool(_CALL_ON_VALUE.search(last)) or any(
        callee.function in _CALL_ON_VALUE.findall(_code(caller))
        or (callee.is_users and _DECODING_NAME.search(callee.function))
        for caller, callee in pairwise(stack)
    )


def _has_consumer(rank: RankProfile, pipeline: Pipeline | None) -> bool:
    """Returns whether any frame shows a consumer: polls that never wait leave no timed stack."""
    # The import alone could be a producer's, but not beside a stream's idle workers.
    if rank.trainer.imports_kafka and pipeline and pipeline.idle_workers:
        return True
    workers = pipeline.workers if pipeline else ()
    processes: list[ProcessRecord] = [rank.trainer, *workers]
    return any(
        passes_through([frame], _CLIENT) or _polls(frame) or "commit(asynchronous" in _code(frame)
        for process in processes
        for frame in process.frames
    )


def _step_shares(
    rank: RankProfile, split: WaitSplit | None
) -> Iterator[tuple[Stack, float, float, bool]]:
    """Yields each stack, its running and blocked shares of the step, and if it may make a batch."""
    whole_s = sum(sum(ledger.seconds.values()) for ledger in rank.ledgers) or 1
    for ledger in rank.ledgers:
        sampled_s: dict[str, float] = defaultdict(float)
        for sample in ledger.samples:
            sampled_s[sample.phase] += sample.running_s + sample.blocked_s
        for sample in ledger.samples:
            scale = ledger.seconds.get(sample.phase, 0) / (sampled_s[sample.phase] or 1) / whole_s
            stack = rank.trainer.resolve(sample.stack)
            # A model has its own decode(), and a checkpoint is pickled.
            makes_batch = sample.phase == ("wait" if ledger.loader else "forward") and not any(
                frame.function in ("_call_impl", "save") for frame in stack
            )
            yield stack, scale * sample.running_s, scale * sample.blocked_s, makes_batch
    if split and split.pipeline.settings.num_workers:
        fetches = list(split.pipeline.fetch_stacks())
        # Workers with no partition make the others look as if they had time to spare.
        is_slow = split.pipeline.fetch_s > split.pipeline.wait_s
        waiting = split.making + (split.delivering if is_slow else 0)
        scale = waiting / (sum(s.running_s + s.blocked_s for _, s in fetches) or 1)
        for stack, sample in fetches:
            yield stack, scale * sample.running_s, scale * sample.blocked_s, True
