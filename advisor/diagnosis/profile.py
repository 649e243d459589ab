"""A job's evidence, worked into what the rules ask about."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from stoker.advisor.diagnosis.cores import Cores, count_cores
from stoker.advisor.diagnosis.feed import Feed, Library, libraries, library_of
from stoker.advisor.diagnosis.grouping import join_cycles
from stoker.advisor.diagnosis.parts import UNEXPLAINED, Kind
from stoker.advisor.diagnosis.pipeline import Pipeline, WaitSplit, split_wait
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stages import StageName
from stoker.advisor.report.schema import Group
from stoker.tools.evidence.job import JobEvidence, Recording
from stoker.tools.evidence.processes import Ledger, TrainerRecord, WorkerRecord


class JobProfile:
    """A job's ranks, what they lose, and the loader that they wait for."""

    def __init__(self, evidence: JobEvidence) -> None:
        self.evidence = evidence = join_cycles(evidence)
        timelines = {timeline.trace_id: timeline for timeline in evidence.timelines}
        self.workers_of = WorkerIndex(evidence.recording)
        by_rank = defaultdict(list)
        for trainer in evidence.recording.trainers:
            here = evidence.host is None or evidence.host.name == trainer.host
            gpus = evidence.gpus.devices if here else []
            timeline = timelines.get(trainer.trace_id or "")
            by_rank[trainer.rank].append(RankProfile(trainer, gpus, timeline, _gil_wait))
        if len(by_rank) > 1:
            by_rank.pop(None, None)  # a launcher that looked at the data before starting its ranks
        # A rank may have been restarted, or a script may run several jobs in turn.
        self.all_ranks = [
            max(attempts, key=lambda rank: (not _is_blind(rank), rank.trains, rank.seconds))
            for _, attempts in sorted(by_rank.items(), key=lambda item: item[0] or 0)
        ]
        self.ranks = [rank for rank in self.all_ranks if rank.has_enough_steps]
        if self._hides_collectives and self._late_share:
            for rank in self.ranks:
                rank.charge_to_late_ranks(self._late_share)

    @property
    def is_traced(self) -> bool:
        """Whether the rank whose steps are reported was read from a profiler's timeline."""
        return bool(self.ranks) and self.most_starved_rank.timeline is not None

    @property
    def world_size(self) -> int:
        traced = sum(rank.timeline is not None for rank in self.all_ranks)
        return max(traced, *(rank.trainer.world_size for rank in self.all_ranks), 1)

    @property
    def has_every_rank(self) -> bool:
        if self.ranks and all(r.timeline and r.timeline.world_size is None for r in self.ranks):
            # No trace says how many there are. Collectives show that there may be more.
            return not any(rank.group_share("communication") for rank in self.ranks)
        return len(self.ranks) >= self.world_size

    @cached_property
    def most_starved_rank(self) -> RankProfile:
        return max(self.ranks, key=lambda rank: rank.group_share("input"))

    @cached_property
    def slowest(self) -> RankProfile:
        """The rank that the others wait for."""
        return min(self.ranks, key=lambda rank: rank.group_share("communication"))

    @cached_property
    def _hides_collectives(self) -> bool:
        """Whether collectives lie among the model's kernels: on a GPU only DDP's are seen."""
        files = (frame.file for rank in self.ranks for frame in rank.trainer.frames)
        has_events = all(rank.has_device_clock and not rank.timeline for rank in self.ranks)
        return has_events and not any(
            file.endswith("/nn/parallel/distributed.py") for file in files
        )

    @cached_property
    def rotating_input_share(self) -> float:
        """The share lost as a different rank is late at each step, beyond any one rank's wait."""
        if self._hides_collectives or not self._late_share:
            return self._late_share
        return min(self._late_share, self.slowest.group_share("communication"))

    @cached_property
    def _late_share(self) -> float:
        waits: dict[int, list[float]] = defaultdict(list)
        steps_s: dict[int, float] = {}
        for rank in self.ranks:
            for step in rank.counted[0].first_steps:
                waits[step.batch].append(step.wait_s)
                steps_s[step.batch] = step.seconds
        shared = [batch for batch, seen in waits.items() if len(seen) == len(self.ranks)]
        if len(self.ranks) < 2 or not shared:
            return 0
        worst_each_step_s = sum(max(waits[batch]) for batch in shared)
        worst_rank_s = max(map(sum, zip(*(waits[batch] for batch in shared), strict=True)))
        return (worst_each_step_s - worst_rank_s) / (sum(steps_s[batch] for batch in shared) or 1)

    @cached_property
    def losses(self) -> dict[Group, float]:
        """Each group's share of the step. Waiting for a late rank is charged to what held it up."""
        uncharged = 0 if self._hides_collectives else self.rotating_input_share
        return {
            "input": self.most_starved_rank.group_share("input") + uncharged,
            "communication": self.slowest.group_share("communication") - uncharged,
            "host": max(rank.group_share("host") for rank in self.ranks),
        }

    @property
    def most_input_share(self) -> float:
        """The most that input can cost, with what a trace without loader spans leaves open."""
        return self.losses["input"] + max(rank.share(UNEXPLAINED) for rank in self.ranks)

    def singled_out(self, rank: RankProfile, share: Callable[[RankProfile], float]) -> int | None:
        """Returns the rank's number, unless the other ranks suffer nearly as much."""
        others = [share(other) for other in self.ranks if other is not rank]
        alike = others and statistics.median(others) > 0.7 * share(rank)
        return None if alike else rank.trainer.rank

    @property
    def starved_alone(self) -> int | None:
        """The number of the most starved rank, unless the others wait nearly as much."""
        return self.singled_out(self.most_starved_rank, lambda rank: rank.group_share("input"))

    def pipeline_of(self, rank: RankProfile) -> Pipeline | None:
        """Returns the training loader that the rank waits for most, if that is a DataLoader."""
        ledger = rank.slowest_ledger
        if ledger.loader is None or ledger.loader.library != "torch":
            return None
        workers = self.workers_of(rank.trainer, ledger)
        cores = self.cores if self.ranks else None
        upstreams = {
            each.drawn_in: StageName(each.name, f"the {each.title} pipeline")
            for each in libraries()
            if each.drawn_in
        }
        return Pipeline(rank, ledger, ledger.loader, workers, cores, upstreams)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        return self.pipeline_of(self.most_starved_rank) if self.ranks else None

    @cached_property
    def wait_split(self) -> WaitSplit | None:
        """The wait for a DataLoader that makes its own batches. None for a trace: no CPU times."""
        pipeline = self.pipeline
        if self.is_traced or not pipeline or not pipeline.fetch_s or pipeline.fed_by:
            return None
        return split_wait(pipeline, self.rotating_input_share)

    @cached_property
    def library(self) -> Library:
        """The library of the loader that training waits for most. The plain one if unknown."""
        return next((each for each in libraries() if self.ranks and each.feeds(self)), Library)(
            self
        )

    @cached_property
    def feed(self) -> Feed:
        return replace(self.library.feed(), upstream=self._upstream)

    @cached_property
    def _upstream(self) -> Feed | None:
        chain = None
        for library in reversed(libraries()) if self.ranks else ():
            if feed := library.upstream_of(self):
                chain = replace(feed, upstream=chain)
        return chain

    @property
    def source(self) -> Library:
        """The library furthest upstream, which gets the data in the first place."""
        library, feed = self.library, self._upstream
        while feed:
            library, feed = feed.library, feed.upstream
        return library

    @property
    def waits_upstream(self) -> bool:
        """Whether most of the wait for a DataLoader's batches is for what it draws from."""
        upstream, split = self._upstream, self.wait_split
        return bool(upstream and split and upstream.wait_share > split.making / 2)

    @property
    def is_tensorflow(self) -> bool:
        return any(rank.trainer.framework == "tensorflow" for rank in self.all_ranks)

    @cached_property
    def cores(self) -> Cores:
        trainers = [rank.trainer for rank in self.ranks]
        rank = self.most_starved_rank
        return count_cores(rank.trainer, trainers, self.evidence.host, rank.window_unix_s)


def _gil_wait(ledger: Ledger) -> Kind | None:
    return library_of(ledger.loader).gil_wait(ledger) if ledger.loader else None


def _is_blind(rank: RankProfile) -> bool:
    return rank.timeline is not None and rank.timeline.device_is_missing


class WorkerIndex:
    """Finds the records of a loader's workers."""

    def __init__(self, recording: Recording) -> None:
        self._workers = {(worker.host, worker.pid): worker for worker in recording.workers}

    def __call__(self, trainer: TrainerRecord, ledger: Ledger) -> Sequence[WorkerRecord]:
        keys = [(trainer.host, pid) for pid in dict.fromkeys(ledger.worker_pids)]
        return [self._workers[key] for key in keys if key in self._workers]
