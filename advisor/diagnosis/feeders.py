"""The threads and processes behind a wait, in pools: how busy each is, and with what."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally, as_location
from stoker.advisor.diagnosis.stages import GIL_CORES, StageName, is_idle, stage_in_fetch, wait_in
from stoker.advisor.report.schema import Location
from stoker.tools.evidence.processes import Feeders, HelperRecord, ProcessRecord, ThreadPool
from stoker.tools.evidence.stacks import Sample, Stack, users_frame

INPUT_PARTS = (parts.WAIT, parts.RESTART, parts.BATCH_CODE, parts.GIL_WAIT)
# Where a thread's or a process's own frames begin. A forked one's outer frames are its parent's.
_ENTRY = re.compile(r"/(threading|multiprocessing/process)\.py:_bootstrap|/ray/.*:main_loop$")
# A process that works less than this, beside the busiest, is a spare.
_SPARE_SHARE = 0.1
_LEAST_GIL_SHARE = 0.03


class Seen(NamedTuple):
    stack: Stack
    sample: Sample

    @property
    def seconds(self) -> float:
        return self.sample.running_s + self.sample.blocked_s


@dataclass(frozen=True)
class FeederPool:
    """Threads or processes that do the same work, or the training thread doing it."""

    kind: Literal["thread", "process", "inline"]
    name: str
    size: int
    # The samples in which they neither waited for work nor to pass it on.
    work: Sequence[Seen]
    # The wall time that was sampled, by phase.
    seconds: dict[str, float]
    # Of the time that they were ready to run, the share without a CPU.
    queued_share: float = 0
    # Their CPU time within the wall time that was sampled.
    cpu_s: float = 0

    @cached_property
    def work_s(self) -> float:
        return sum(each.seconds for each in self.work)

    @property
    def at_work(self) -> float:
        """How many of them are at work, on average."""
        return min(self.work_s / (sum(self.seconds.values()) or 1), self.size)

    def busy_share(self, phase: str) -> float:
        """Returns the share of them at work in that phase. A process knows of no phases."""
        if phase not in self.seconds or self.kind == "process":
            return self.at_work / self.size
        work_s = sum(each.seconds for each in self.work if each.sample.phase == phase)
        return min(work_s / self.seconds[phase] / self.size, 1)

    @cached_property
    def gil_share(self) -> float:
        """The share of their work spent waiting for the GIL, which one thread holds at a time."""
        locked_s = sum(map(_unexplained_lock_s, self.work))
        running_s = sum(each.sample.running_s for each in self.work)
        wall_s = sum(self.seconds.values())
        if self.size < 2 or running_s < GIL_CORES * wall_s:
            return 0
        # A thread that waits for it keeps waking to ask, and on a busy machine then looks ready.
        if self.kind == "thread" and locked_s > _LEAST_GIL_SHARE * self.work_s:
            locked_s += max(running_s - max(wall_s, self.cpu_s), 0)
        return locked_s / self.work_s

    @property
    def _ready_share(self) -> float:
        return max(1 - self.blocked_share - self.gil_share, 0)

    @property
    def running_share(self) -> float:
        return self._ready_share * (1 - self.queued_share)

    @property
    def starved_share(self) -> float:
        return self._ready_share * self.queued_share

    @property
    def blocked_share(self) -> float:
        waiting_s = sum(tally.seconds for name, tally in self.stages.items() if name.is_waiting)
        return waiting_s / (self.work_s or 1)

    @cached_property
    def stages(self) -> dict[StageName, Tally]:
        """The sampled seconds of each stage, costliest first."""
        found: dict[StageName, Tally] = defaultdict(Tally)
        for each in self.work:
            stack, sample = each
            # A program or a native pool that it waits for is taken to compute.
            blocked_s = 0 if wait_in(stack) in ("program", "pool") else sample.blocked_s
            # A lone thread is also caught now and then as it takes the GIL back from the sampler.
            if self.gil_share or sample.running_s > sample.locked_s:
                blocked_s = max(blocked_s - _unexplained_lock_s(each), 0)
            # Queueing for a CPU is no work of the stage's.
            running_s = (each.seconds - blocked_s) * (1 - self.queued_share)
            for blocked, seconds in ((False, running_s), (True, blocked_s)):
                if seconds > 0:
                    name = stage_in_fetch(_from_work_on(stack), blocked, {}, sample.is_locked)
                    found[name].add(users_frame(stack), seconds)
        return dict(sorted(found.items(), key=lambda item: -item[1].seconds))

    def share_of(self, seconds: float) -> float:
        """Returns those seconds of a stage as a share of all the stages'."""
        return seconds / sum(tally.seconds for tally in self.stages.values())

    @property
    def functions(self) -> set[str]:
        """The names of the user's functions, and of their classes, that it runs."""
        frames = {frame for each in self.work for frame in each.stack if frame.is_users}
        return {name for f in frames for name in (f.qualified_name or f.function).split(".")}


def _unexplained_lock_s(seen: Seen) -> float:
    name = stage_in_fetch(seen.stack, True, {}, is_locked=True)
    return 0 if name.kind in ("lock", "inner_lock") else seen.sample.locked_s


def _from_work_on(stack: Stack) -> Stack:
    """Returns the stack, or only its innermost frame to name it by if none is the user's."""
    return stack if users_frame(stack) else stack[-1:]


def input_samples(rank: RankProfile) -> list[Seen]:
    """Returns the training thread's samples in which it gets its batch."""
    ledger = rank.slowest_ledger
    seen = [Seen(rank.trainer.resolve(sample.stack), sample) for sample in ledger.samples]
    if ledger.loader:
        return [each for each in seen if each.sample.phase in ("wait", "restart")]
    # A line of the model's may have a stray sample there too.
    margin_s: dict[Location, float] = defaultdict(float)
    for kind, tally in rank.thread_parts.items():
        for line, seconds in tally.lines():
            margin_s[line] += seconds if kind == parts.BATCH_CODE else -seconds
    lines = {line for line, seconds in margin_s.items() if seconds > 0}
    return [each for each in seen if (f := users_frame(each.stack)) and as_location(f) in lines]


def awaited_feeders(rank: RankProfile) -> Feeders | None:
    """Returns the feeders of the line at which training waits longest for its batch."""
    frames = {frame for each in input_samples(rank) for frame in each.stack}
    found = [
        each
        for each in rank.slowest_ledger.feeders
        if frames.issuperset(rank.trainer.resolve(each.waited_at))
        or parts.share_the_gil(rank.trainer, rank.slowest_ledger, each)
    ]
    return max(found, key=lambda each: each.seconds.get("awaited", 0), default=None)


def work_of(process: ProcessRecord, samples: Iterable[Sample]) -> list[Seen]:
    seen = (Seen(_own_frames(process.resolve(sample.stack)), sample) for sample in samples)
    return [each for each in seen if not is_idle(each.stack, each.sample.is_locked)]


def _own_frames(stack: Stack) -> Stack:
    entries = [n for n, f in enumerate(stack, 1) if _ENTRY.search(f"{f.file}:{f.function}")]
    return stack[max(entries, default=0) :]


def feeder_pools(rank: RankProfile, helpers: Sequence[HelperRecord]) -> list[FeederPool]:
    """Returns the pools that work for the rank's batches, the busiest during its waits first."""
    feeders, loader = awaited_feeders(rank) or Feeders(), rank.slowest_ledger.loader
    sampled_s = sum(feeders.seconds.values()) or 1
    pools = [
        FeederPool(
            "thread",
            pool.name,
            max(round(_sampled_s(pool) / sampled_s), 1),
            work_of(rank.trainer, pool.samples),
            feeders.seconds,
            _queued_share([pool]),
            pool.cpu_s * min(sampled_s / (rank.seconds or 1), 1),
        )
        for pool in feeders.pools
    ]
    beside = [
        each
        for each in helpers
        if (each.host, each.pid_space) == (rank.trainer.host, rank.trainer.pid_space)
    ]
    channels = {*feeders.channels, *(loader.channels if loader else ())}
    pools += _process_pools(_upstream(beside, channels), rank.seconds)
    return sorted((each for each in pools if each.work), key=lambda p: -p.busy_share("awaited"))


def _upstream(helpers: list[HelperRecord], channels: set[str]) -> list[HelperRecord]:
    found = [each for each in helpers if channels.intersection(each.feeds)]
    further = channels.union(*(each.feeders.channels for each in found))
    return found if further == channels else _upstream(helpers, further)


def _process_pools(helpers: Sequence[HelperRecord], window_s: float) -> Iterator[FeederPool]:
    by_name: dict[str, list[tuple[HelperRecord, ThreadPool]]] = defaultdict(list)
    for helper in helpers:
        for pool in helper.feeders.pools:
            by_name[pool.name].append((helper, pool))
    for name, members in by_name.items():
        work = [work_of(helper, pool.samples) for helper, pool in members]
        work_s = Counter({n: sum(each.seconds for each in seen) for n, seen in enumerate(work)})
        least_s = _SPARE_SHARE * max(work_s.values())
        working = [member for n, member in enumerate(members) if work_s[n] >= least_s]
        # Processes may live for one pass each, or from long before training.
        lives_s = [sum(helper.feeders.seconds.values()) for helper, _ in working]
        size = sum(_sampled_s(pool) for _, pool in working) / max(window_s, *lives_s)
        yield FeederPool(
            "process",
            name,
            max(round(size), 1),
            [each for seen in work for each in seen],
            {"ahead": window_s},
            _queued_share([pool for _, pool in members]),
        )


def _sampled_s(pool: ThreadPool) -> float:
    return sum(sample.running_s + sample.blocked_s for sample in pool.samples)


def _queued_share(pools: Sequence[ThreadPool]) -> float:
    queued_s = sum(pool.queued_s for pool in pools)
    return queued_s / (queued_s + sum(pool.cpu_s for pool in pools) + 1e-6)
