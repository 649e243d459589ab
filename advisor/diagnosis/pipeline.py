"""One rank's DataLoader: what a batch takes to make, and what each worker did and yielded."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.cores import Cores, FetchTime
from stoker.advisor.diagnosis.feeders import Seen, awaited_feeders, work_of
from stoker.advisor.diagnosis.rank import MIN_STEPS, RankProfile
from stoker.advisor.diagnosis.stacks import Tally, locate_loader
from stoker.advisor.diagnosis.stages import (
    PINNING,
    StageName,
    Upstreams,
    inside_loader,
    stage_in_fetch,
    stage_in_trainer,
)
from stoker.tools.evidence.processes import (
    Fetches,
    Ledger,
    LoaderRecord,
    ProcessRecord,
    WorkerRecord,
)
from stoker.tools.evidence.stacks import Sample, Stack, inside_fetch, users_frame

_DATASET_CALLS = {"<listcomp>", "__getitem__", "__getitems__", "next", "__next__", "__iter__"}

# Workers or threads that are busy less than this could keep up.
SATURATED_SHARE = 0.65
_RESTLESS_SHARE = 0.9
# Workers that queue this much for a CPU finish out of turn, and so only look idle.
_QUEUED_SHARE = 0.6

_MIN_SAMPLES = 4


class Pipeline:
    """One rank's DataLoader. Times are per batch or, if none were counted, for the whole watch."""

    def __init__(
        self,
        rank: RankProfile,
        ledger: Ledger,
        loader: LoaderRecord,
        workers: Sequence[WorkerRecord],
        cores: Cores | None,
        upstreams: Upstreams,
    ) -> None:
        self.rank = rank
        self.ledger = ledger
        self.loader = loader
        self.workers = workers
        self._cores = cores
        self._upstreams = upstreams
        self.settings = loader.settings
        self.location = locate_loader(rank.trainer, loader)
        self.is_counted = ledger.steps is not None
        self._batches = ledger.steps or 1
        self._fetches = [worker.fetches for worker in workers] or [ledger.fetches]
        self.step_s = rank.seconds / self._batches

    def _lost_s(self, phase: str) -> float:
        seconds = self.ledger.lost_s(phase) / self._batches
        return min(seconds, self.step_s * self.rank.group_share("input"))

    @property
    def wait_s(self) -> float:
        """Seconds that a step loses waiting for a batch, without restarts between epochs."""
        return self._lost_s("wait")

    @property
    def rest_s(self) -> float:
        """Seconds that a step would take if this loader cost nothing."""
        return max(self.step_s - self.wait_s - self._lost_s("restart"), self.step_s / 1000)

    @property
    def restarts_per_batch(self) -> float:
        return self.ledger.restarts / self._batches

    @cached_property
    def fetch_s(self) -> float:
        """Wall time to make one batch. Zero if no fetch was seen."""
        if not (self.settings.num_workers or self.ledger.is_drained):
            return self.ledger.seconds.get("wait", 0) / self._batches
        batches = sum(fetches.batches for fetches in self._fetches)
        firsts = [fetches.first_s for fetches in self._fetches if fetches.first_s is not None]
        if firsts and not batches:
            return statistics.fmean(firsts)
        return sum(fetches.seconds for fetches in self._fetches) / (batches or 1)

    @property
    def is_uneven(self) -> bool:
        """Whether a few batches take far longer than the others."""
        batches = sum(fetches.batches for fetches in self._fetches)
        squares = sum(fetches.squared_seconds for fetches in self._fetches)
        return batches > 0 and squares / batches > 2 * self.fetch_s**2

    @cached_property
    def idle_workers(self) -> int:
        """The number of a stream's workers that made no batches, while the others made many."""
        batches: Counter[int | None] = Counter()
        for worker in self.workers:
            batches[worker.worker_id] += worker.fetches.batches
        if not self.loader.iterable or batches.total() < MIN_STEPS * len(batches):
            return 0
        return sum(not count for number, count in batches.items() if number is not None)

    @property
    def worker_busy_share(self) -> float:
        """The share of an epoch that workers spend on batches: near 1 if they cannot keep up."""
        working = max(self.settings.num_workers - self.idle_workers, 1)
        return self.fetch_s / working / (self.rest_s + self.wait_s)

    @cached_property
    def fetch(self) -> FetchTime:
        return FetchTime(
            seconds=self.fetch_s,
            step_s=self.step_s,
            in_workers=bool(self.workers),
            clocks=[fetches.cpu for fetches in self._fetches],
            samples=[(inside_fetch(p.resolve(s.stack)), s) for p, s in self._fetch_samples],
            trainer_clock=self.rank.trainer.cpu,
            machine=self._cores,
        )

    @property
    def serial_s(self) -> float:
        """What a batch takes however many workers there are, as they share a lock or a Manager."""
        share, workers = self.fetch.contended_share, self.settings.num_workers
        return self.fetch_s / workers if share and workers > 1 else self.fetch_s * share

    @cached_property
    def _fetch_samples(self) -> list[tuple[ProcessRecord, Sample]]:
        if self.ledger.is_drained and not self.settings.num_workers:
            return [(self.rank.trainer, s) for stack, s in self._thread_work if inside_fetch(stack)]
        if not self.settings.num_workers:
            return [(self.rank.trainer, s) for s in self.ledger.samples if s.phase == "wait"]
        samples = [(worker, sample) for worker in self.workers for sample in worker.samples]
        # In very short epochs, a worker's first batch is its only one.
        return [pair for pair in samples if pair[1].phase == "fetch"] or [*samples]

    @cached_property
    def _thread_work(self) -> list[Seen]:
        """What the threads between a drained loader and training do."""
        feeders = awaited_feeders(self.rank) if self.ledger.is_drained else None
        samples = [sample for pool in feeders.pools for sample in pool.samples] if feeders else []
        return work_of(self.rank.trainer, samples)

    @cached_property
    def waits_for_its_thread(self) -> bool:
        """Whether the thread that drains it is slowed by work of its own, not by the loader."""
        feeders = awaited_feeders(self.rank) if self.ledger.is_drained else None
        own_s = sum(
            each.seconds
            for each in self._thread_work
            if each.sample.phase == "awaited" and inside_loader(each.stack) == each.stack
        )
        return bool(feeders and own_s > feeders.seconds.get("awaited", 0) / 2)

    def blocked_share_of(self, name: StageName) -> float:
        """Returns the share of a stage's time in which nothing computes for it."""
        idle_s = whole_s = 0.0
        for stack, sample in self.fetch_stacks():
            if self._stage(stack, True, sample) == name:
                idle_s += sample.blocked_s * self.fetch.idle_share(stack)
                whole_s += sample.running_s + sample.blocked_s
        return idle_s / (whole_s or 1)

    @cached_property
    def stages(self) -> dict[StageName, Tally]:
        """The time that each stage takes to make one batch, costliest first."""
        sampled: dict[StageName, Tally] = defaultdict(Tally)
        for process, sample in self._fetch_samples:
            whole = process.resolve(sample.stack)
            if stack := inside_fetch(whole):
                idle_s = sample.blocked_s * self.fetch.idle_share(stack)
                working_s = sample.running_s + sample.blocked_s - idle_s
                for blocked, seconds in ((False, working_s), (True, idle_s)):
                    sampled[self._stage(stack, blocked, sample)].add(users_frame(stack), seconds)
            elif not self.workers and (name := stage_in_trainer(whole, False, self._upstreams)):
                frame = users_frame(inside_loader(whole))
                sampled[name].add(frame, sample.running_s + sample.blocked_s)
        scale = self.fetch_s / (sum(tally.seconds for tally in sampled.values()) or 1)
        found: dict[StageName, Tally] = defaultdict(Tally)
        for name, tally in sampled.items():
            found[name].absorb(tally, scale)
        _charge_garbage_to_its_maker(found)
        if self.settings.num_workers:
            self._add_trainer_stages(found)
        ranked = sorted(found.items(), key=lambda item: -item[1].seconds)
        return {name: tally for name, tally in ranked if tally.seconds > 0}

    def _stage(self, stack: Stack, blocked: bool, sample: Sample) -> StageName:
        name = stage_in_fetch(stack, blocked, self._upstreams, sample.is_locked)
        # A trace has no source lines to tell collation by, only what the fetcher called.
        called = {frame.function for frame in stack[1:3]}
        collates = self.rank.timeline and called and not called & _DATASET_CALLS
        return name._replace(kind="collate") if collates else name

    def _add_trainer_stages(self, found: dict[StageName, Tally]) -> None:
        trainer = self.rank.trainer
        samples = [sample for sample in self.ledger.samples if sample.phase == "wait"]
        sampled_s = sum(sample.running_s + sample.blocked_s for sample in samples) or 1
        scale = self.ledger.seconds.get("wait", 0) / self._batches / sampled_s
        # A worker that never rests is slow to answer, as it is making the next batch meanwhile.
        are_busy = self.worker_busy_share >= _RESTLESS_SHARE
        for sample in samples:
            stack = inside_loader(trainer.resolve(sample.stack))
            if name := stage_in_trainer(stack, True, self._upstreams):
                blocked_s = 0 if are_busy and name.kind == "hand-over" else sample.blocked_s
                found[name].add(users_frame(stack), scale * (sample.running_s + blocked_s))
        if self.settings.pin_memory and trainer.recent_pinning_s:
            found[PINNING].add(None, statistics.median(trainer.recent_pinning_s))

    @property
    def fed_by(self) -> str | None:
        """The library that most of the wait is for, if this loader only passes its batches on."""
        if self.waits_for_its_thread:
            return "a thread"
        half_s = self.ledger.seconds.get("wait", 0) / self._batches / 2
        kinds = (stage.kind for stage in self._upstreams.values())
        return next((kind for kind in kinds if self.stage_s(kind) > half_s), None)

    def fetch_stacks(self) -> Iterator[tuple[Stack, Sample]]:
        return ((stack, sample) for stack, sample in self.fetch.samples if stack)

    def stage_s(self, *wanted: str) -> float:
        return sum(tally.seconds for name, tally in self.stages.items() if name.kind in wanted)

    def start_up(self, before_fetching: bool = False) -> Tally:
        """Returns the user's code that workers run up to their first batch, per restart."""
        tally = Tally()
        for worker in self.workers:
            for sample in worker.samples:
                if sample.phase == "start" and not (
                    before_fetching and inside_fetch(worker.resolve(sample.stack))
                ):
                    seconds = (sample.running_s + sample.blocked_s) / len(self.workers)
                    tally.add(users_frame(worker.own_stack(sample.stack)), seconds)
        return tally


def _charge_garbage_to_its_maker(stages: dict[StageName, Tally]) -> None:
    """Counts collections as part of a costly function whose allocations set them off."""
    garbage = next((name for name in stages if name.kind == "garbage"), None)
    where = stages[garbage].location() if garbage else None
    if garbage is None or where is None or "collect(" in where.source:
        return
    for name, tally in stages.items():
        line = tally.location()
        is_there = line and (line.file, line.function) == (where.file, where.function)
        if name != garbage and is_there and tally.seconds > stages[garbage].seconds / 3:
            tally.absorb(stages.pop(garbage))
            return


@dataclass(frozen=True)
class WaitSplit:
    """A loader's wait as shares of the step, split by cause so that the rules do not overlap."""

    pipeline: Pipeline
    # Starting and stopping workers, beyond the time that the first batch takes to make.
    restarting: float
    # Waiting while batches are being made.
    making: float
    # Waiting though the workers have time to spare.
    delivering: float


def split_wait(pipeline: Pipeline, rotating_input_share: float) -> WaitSplit:
    waiting = pipeline.wait_s / pipeline.step_s + rotating_input_share
    at_epoch_ends = pipeline.rank.share(parts.RESTART)
    first_batches = min(
        pipeline.restarts_per_batch * pipeline.fetch_s / pipeline.step_s, at_epoch_ends
    )
    saturated = (
        not pipeline.settings.num_workers
        or pipeline.worker_busy_share >= SATURATED_SHARE
        or (pipeline.fetch.starved_share >= _QUEUED_SHARE and pipeline.fetch_s > pipeline.wait_s)
        or (pipeline.is_uneven and pipeline.fetch_s > pipeline.wait_s)
    )
    return WaitSplit(
        pipeline=pipeline,
        restarting=at_epoch_ends - first_batches,
        making=first_batches + (waiting if saturated else 0),
        delivering=0 if saturated else waiting,
    )


def same_samples(first: Fetches, second: Fetches, any_field: bool = False) -> bool:
    """Returns whether two streams start alike. Constant samples prove nothing.

    With `any_field` one equal field is enough, which sees through augmentation of the others.
    """
    count = min(len(first.first_samples), len(second.first_samples))
    if count < _MIN_SAMPLES or first.first_indices[:count] != second.first_indices[:count]:
        return False
    mine, theirs = (
        list(zip(*fetches.first_samples[:count], strict=False)) for fetches in (first, second)
    )
    if mine == theirs:
        return any(len(set(field)) > count / 2 for field in mine)
    return any_field and any(
        field == other and len(set(field)) > count / 2
        for field, other in zip(mine, theirs, strict=False)
    )


def first_workers(pipeline: Pipeline) -> Sequence[Fetches]:
    """Returns one record for each worker, from the latest epoch in which it made a batch."""
    order = {pid: place for place, pid in enumerate(pipeline.ledger.worker_pids)}
    workers = sorted(pipeline.workers, key=lambda worker: order[worker.pid])
    by_id = {w.worker_id or 0: w.fetches for w in workers if w.fetches.first_samples}
    return [by_id[number] for number in sorted(by_id)]


def workers_repeat(pipeline: Pipeline) -> bool:
    if not pipeline.loader.iterable:
        return False
    return any(
        same_samples(first, second, any_field=not first.asked_for_worker_info)
        for first, second in combinations(first_workers(pipeline)[:8], 2)
    )


def is_safe_to_add_workers(pipeline: Pipeline) -> bool:
    """Returns whether workers would share the samples out. A stream must be seen to shard."""
    if pipeline.loader.iterable is False or pipeline.loader.shards:
        return True
    workers = first_workers(pipeline)
    return (
        len(workers) > 1
        and all(fetches.asked_for_worker_info for fetches in workers)
        and all(a.first_samples != b.first_samples for a, b in combinations(workers, 2))
    )
