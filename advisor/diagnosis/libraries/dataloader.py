"""PyTorch's DataLoader, as the probe or py-spy saw it."""

import math
from collections.abc import Iterator, Mapping

from stoker.advisor.diagnosis.cores import Cores, FetchTime
from stoker.advisor.diagnosis.feed import Explanation, Feed, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.libraries.dataset_remedies import remedies_in
from stoker.advisor.diagnosis.libraries.kafka import COUNT_PARTITIONS, Kafka
from stoker.advisor.diagnosis.pipeline import Pipeline, is_safe_to_add_workers
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import Tally
from stoker.advisor.diagnosis.stages import StageName
from stoker.advisor.diagnosis.step_model import (
    HAND_OVER_S,
    HEADROOM,
    Costs,
    affordable_workers,
    costs_with_loader,
    costs_without_loader,
    costs_without_stage,
    step_with_workers_s,
    step_without_workers_s,
)
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Location, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, duration

NO_WORKERS = "The DataLoader has no workers, so training stops while each batch is made."
_ONE_THREAD = "The DataLoader has no workers, so the one thread that drains it makes every batch."
RANDOM_STREAMS_RISK = "Another worker count changes the random streams of augmentations."
PERSISTENCE_RISK = (
    "Persistent workers miss later changes to the data set object, and change the order of a "
    "seeded shuffle from the second epoch on."
)
_SHORT_EPOCH_S = 60
_EVERY_BATCH = 0.9


class DataLoader(Library):
    name = "torch"
    title = "the DataLoader"

    @property
    def pipeline(self) -> Pipeline:
        assert self.job.pipeline
        return self.job.pipeline

    def feed(self) -> Feed:
        pipeline, split = self.pipeline, self.job.wait_split
        if split is None:
            return Feed(self)
        return Feed(
            self,
            wait_share=split.making + split.delivering,
            location=pipeline.location,
            rank=self.job.starved_alone,
            pools=[self._workers(split.making)],
            restart_share=split.restarting,
            hand_over_share=split.delivering - pipeline.stage_s("sampler") / pipeline.step_s,
        )

    def _workers(self, wait_share: float) -> WorkerPool:
        pipeline, cores, count = self.pipeline, self.job.cores, self.pipeline.settings.num_workers
        helps = would_help(pipeline, cores)
        best_s = 0.0
        if helps and count:
            best_s = step_with_workers_s(pipeline, cores, best_count(pipeline, cores))
        times = (
            f"A batch takes {duration(pipeline.fetch_s)} to make, "
            f"and {duration(pipeline.rest_s)} to train on."
        )
        allowed = f"This rank may use {counted(cores.for_rank, 'core')}."
        now = self.costs() if pipeline.is_counted and pipeline.stages else None
        return WorkerPool(
            wait_share=wait_share,
            size=count,
            evidence=[times, allowed] if pipeline.is_counted else [allowed],
            stages=[self._stage(name, tally, now) for name, tally in pipeline.stages.items()],
            has_every_stage=True,
            blocked_share=pipeline.fetch.blocked_share,
            starved_share=0
            if _is_slow_on_any_machine(pipeline, cores)
            else pipeline.fetch.starved_share,
            more_workers=[_more_workers(self.job, pipeline)] if helps else None,
            winnable_share=1 - best_s / pipeline.step_s,
            summary=None if count else _ONE_THREAD if pipeline.ledger.is_drained else NO_WORKERS,
            more_prefetch=_deeper_prefetch(pipeline) if count and pipeline.is_uneven else None,
        )

    def _stage(self, name: StageName, tally: Tally, now: Costs | None) -> Stage:
        pipeline = self.pipeline
        apart = name.kind == "sampler" and pipeline.settings.num_workers
        freed = costs_without_stage(now, pipeline, name) if now else None
        return Stage(
            kind=name.kind,
            name=name.name,
            share=tally.seconds / pipeline.fetch_s,
            seconds=tally.seconds if pipeline.is_counted else None,
            location=tally.location(),
            lines=tally,
            cost_share=min(tally.seconds, pipeline.wait_s) / pipeline.step_s if apart else None,
            evidence=list(_use_of_time(pipeline.fetch)),
            own_fixes=remedies_in(name, tally, (stack for stack, _ in pipeline.fetch_stacks())),
            blocked_share=pipeline.blocked_share_of(name) if name.kind == "collate" else 0,
            speedup_if_free=now.step_s / freed.step_s if now and freed else None,
        )

    def costs(self) -> Costs | None:
        if self.job.wait_split and not self.pipeline.serial_s:
            return costs_with_loader(self.job.wait_split, self.job.cores)
        hides_pace = self.job.wait_split or self.pipeline.fed_by
        return None if hides_pace else costs_without_loader(self.rank)

    def diagnose(self) -> Iterator[Diagnosis]:
        """Yields the wait for a stream, some of whose workers have nothing to read."""
        pipeline, count = self.pipeline, self.pipeline.settings.num_workers
        share = pipeline.wait_s / pipeline.step_s
        if not pipeline.idle_workers or share < NOTABLE_SHARE:
            return
        cause, noun = Cause.TOO_FEW_SHARDS, "shard"
        fix = PlanItem(
            action=f"Split {pipeline.loader.dataset} into at least {count * self.job.world_size} "
            "shards, so that each worker of each rank has one. Until then, more workers cannot "
            "help.",
            guides=["iterable-sharding"],
            needs=[Need.FORMAT],
        )
        if isinstance(self.job.source, Kafka):
            cause, noun, fix = Cause.TOO_FEW_PARTITIONS, "partition", COUNT_PARTITIONS
        summary = (
            f"{pipeline.idle_workers} of the {count} workers made no batches, as when there is no "
            f"{noun} left for them."
        )
        yield Diagnosis.of(cause, summary, fix, location=pipeline.location, cost_share=share)

    def explain_restart(self, share: float) -> Explanation:
        pipeline = self.pipeline
        evidence, location, fixes = [], None, []
        if pipeline.restarts_per_batch:
            each_s = share * pipeline.step_s / pipeline.restarts_per_batch
            count = round(1 / pipeline.restarts_per_batch)
            batches = "batch" if count == 1 else counted(count, "batch")
            evidence.append(f"That is {duration(each_s)} for every {batches}.")
            for line, seconds in pipeline.start_up().lines()[:1]:
                if seconds > max(each_s / 3, pipeline.fetch_s):
                    evidence.append(f"Each new worker spends {duration(seconds)} at {place(line)}.")
            for line, seconds in pipeline.start_up(before_fetching=True).lines()[:1]:
                if seconds > each_s / 3:
                    location = line
                    fixes.append(
                        f"Make {line.function} ({place(line)}) quicker, or do its work once in "
                        "the training process: every new worker runs it before its first batch."
                    )
        where = place(pipeline.location)
        if pipeline.restarts_per_batch > _EVERY_BATCH and not pipeline.ledger.exhausted:
            summary = "A new pass over the loader is started for every batch, and then dropped."
            remedy: PlanItem | str = PlanItem(
                action=f"Make one iterator over the loader at {where} and keep it: "
                "next(iter(loader)) starts over each time, and throws away what was prefetched.",
                risk="The job then goes through its data in turn. Until now it has drawn each "
                "pass's first batch, which without shuffling is always the same.",
                guides=["persistent-workers"],
            )
        elif pipeline.settings.persistent_workers or not pipeline.settings.num_workers:
            summary = "Each pass over the loader is slow to start."
            remedy = (
                f"Build the loader at {where} once, and start fewer passes over it: lengthen "
                "the epoch with a sampler that repeats, and keep set-up out of __iter__."
            )
        else:
            summary = (
                "Workers are started and stopped for every epoch; more of them would be slower."
            )
            remedy = PlanItem(
                action=f"Set persistent_workers=True on the DataLoader at {where}, and build that "
                "loader only once.",
                settings={"persistent_workers": True},
                speedup=round(1 / (1 - share), 2),
                basis="predicted",
                risk=PERSISTENCE_RISK,
                guides=["persistent-workers"],
            )
        return Explanation(summary, [remedy, *fixes], evidence, location)

    def explain_hand_over(self, share: float) -> Explanation:
        pipeline, settings = self.pipeline, self.pipeline.settings
        where = place(pipeline.location)
        evidence = [f"The workers are busy {pipeline.worker_busy_share:.0%} of the time."]
        if pipeline.is_counted:
            evidence.append(
                f"A batch takes {duration(pipeline.fetch_s)} to make, yet training waits "
                f"{duration(pipeline.wait_s)} for it."
            )
        cause, summary = None, "Passing batches from the workers to training is slow."
        burst = pipeline.ledger.longest_burst
        depth = math.ceil(burst / settings.num_workers)
        made_late = pipeline.fetch_s / settings.num_workers > pipeline.wait_s / 2
        if depth > (settings.prefetch_factor or depth) and made_late:
            cause = Cause.TOO_LITTLE_PREFETCH
            summary = f"Training draws {burst} batches at once, which is more than are prefetched."
            remedy = PlanItem(
                action=f"Set prefetch_factor={depth} on the DataLoader at {where}.",
                settings={"prefetch_factor": depth},
                risk="Each batch in flight takes shared memory.",
                guides=["prefetch"],
                kind=FixKind.MORE_PREFETCH,
            )
        elif pipeline.stage_s("pin") > 0.7 * pipeline.step_s:
            summary = "One thread pins every batch, and it cannot keep up."
            remedy = PlanItem(
                action=f"Make the batches of the loader at {where} smaller in bytes: keep them "
                "as uint8, and convert on the GPU.",
                guides=["pin-memory"],
            )
        elif pipeline.fetch_s < pipeline.wait_s:
            summary = "Passing a batch from a worker costs more than making it."
            then_s = step_without_workers_s(pipeline, self.job.cores)
            remedy = PlanItem(
                action=f"Set num_workers=0 on the DataLoader at {where}, and remove "
                "prefetch_factor and persistent_workers if they are set.",
                settings={"num_workers": 0},
                speedup=round(pipeline.step_s / then_s, 2),
                basis="predicted",
                risk=RANDOM_STREAMS_RISK,
                guides=["worker-overhead"],
                needs=[Need.FEWER_WORKERS],
                kind=FixKind.FEWER_WORKERS,
            )
        else:
            remedy = PlanItem(
                action=f"Have the loader at {where} return a few large tensors for each batch, "
                "not many small ones, arrays or Python objects.",
                guides=["worker-overhead"],
            )
        return Explanation(summary, [remedy], evidence, cause=cause)


def _is_slow_on_any_machine(pipeline: Pipeline, cores: Cores) -> bool:
    """Returns whether training would wait even without the other programs that crowd it."""
    is_crowded = (cores.used_by_others or 0) >= 0.3 * cores.for_job
    working = min(max(pipeline.settings.num_workers, 1), cores.for_rank)
    return is_crowded and pipeline.fetch.unstarved_s / working > pipeline.rest_s


def best_count(pipeline: Pipeline, cores: Cores) -> int:
    """Returns the number of workers that keeps up with training, as far as the cores allow."""
    fetch_s = pipeline.fetch.unstarved_s
    cores_each = pipeline.fetch_s * pipeline.fetch.cores / (fetch_s or 1)
    needed = max(math.ceil(HEADROOM * fetch_s / max(pipeline.rest_s, pipeline.serial_s)), 2)
    if shards := pipeline.loader.shards:
        needed = min(needed, max(shards // pipeline.rank.trainer.world_size, 1))
    return affordable_workers(needed, cores, cores_each)


def would_help(pipeline: Pipeline, cores: Cores) -> bool:
    """Returns whether more workers would shorten the step enough to advise them."""
    count, now = best_count(pipeline, cores), pipeline.settings.num_workers
    if count <= now or pipeline.idle_workers or pipeline.fetch_s < 2 * HAND_OVER_S:
        return False
    if not now:
        return count > 1
    if now > 1 and pipeline.serial_s:  # they queue for a lock or a Manager already
        return False
    return pipeline.step_s / step_with_workers_s(pipeline, cores, count) > 1.1


def some_workers(location: Location | None = None) -> PlanItem:
    """Returns the advice to add workers where neither the cores nor a batch's cost is known."""
    where = f" at {place(location)}" if location else ""
    return PlanItem(
        action=f"Give the DataLoader{where} workers: start with num_workers=4, or the cores that "
        "one rank has if they are fewer. `stoker tune -- COMMAND` finds the best count.",
        settings={"num_workers": 4},
        risk="An IterableDataset must split its samples among workers, or each repeats them all. "
        "Open files in each worker. The random streams of augmentations change.",
        guides=["num-workers"],
        needs=[Need.WORKERS],
        kind=FixKind.MORE_WORKERS,
    )


def _more_workers(job: JobProfile, pipeline: Pipeline) -> PlanItem:
    """Returns the advice to use the best count of workers, or to check first that it is safe."""
    if isinstance(job.source, Kafka):
        return COUNT_PARTITIONS
    cores = job.cores
    where = f" at {place(pipeline.location)}" if pipeline.location else ""
    if not is_safe_to_add_workers(pipeline):
        return PlanItem(
            action=f"Make sure that {pipeline.loader.dataset} splits its samples by "
            f"torch.utils.data.get_worker_info(), and only then add workers{where}.",
            risk="Each worker replays the whole of an IterableDataset that does not shard: steps "
            "look faster while every sample is trained on several times.",
            guides=["iterable-sharding"],
            needs=[Need.WORKERS],
            kind=FixKind.MORE_WORKERS,
        )
    count = best_count(pipeline, cores)
    settings: dict[str, Setting] = {"num_workers": count}
    risk = RANDOM_STREAMS_RISK
    if not pipeline.settings.num_workers:
        risk += " Open files and connections in each worker, not in the data set's __init__."
    short_epochs = pipeline.restarts_per_batch * _SHORT_EPOCH_S > pipeline.step_s
    if short_epochs and not pipeline.settings.persistent_workers:
        settings["persistent_workers"] = True
        risk += f" {PERSISTENCE_RISK}"
    action = f"Set {spell(settings)} on the DataLoader{where}."
    if shards := pipeline.loader.shards:
        action += f" The stream shares its {counted(shards, 'shard')} among workers by itself."
    if count > cores.for_rank:
        action += " That is more than the cores, as these workers mostly wait."
        risk += " The gain holds only if the storage serves that many requests at once."
    speedup = pipeline.step_s / step_with_workers_s(pipeline, cores, count)
    return PlanItem(
        action=action,
        settings=settings,
        speedup=round(speedup, 2) if speedup > 1.05 else None,
        basis="predicted" if speedup > 1.05 else "guide",
        risk=risk,
        guides=["num-workers"],
        needs=[Need.WORKERS],
        kind=FixKind.MORE_WORKERS,
    )


def spell(settings: Mapping[str, Setting]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _use_of_time(fetch: FetchTime) -> Iterator[str]:
    running = 1 - fetch.blocked_share - fetch.starved_share
    running = max(running, 0) if fetch.helpers_share else fetch.running_share
    yield (
        f"While making batches, {running:.0%} of the time is on a CPU, "
        f"{fetch.blocked_share:.0%} blocked and {fetch.starved_share:.0%} queued for a CPU."
    )
    if fetch.helpers_share:
        yield "That counts the programs or threads that it waits for."


def _deeper_prefetch(pipeline: Pipeline) -> PlanItem:
    depth = 4 * (pipeline.settings.prefetch_factor or 2)
    return PlanItem(
        action=f"Set prefetch_factor={depth} at {place(pipeline.location)}, so that finished "
        "batches cover for a slow one.",
        settings={"prefetch_factor": depth},
        risk="Each batch in flight takes shared memory. It cannot lift the workers' mean rate.",
        guides=["prefetch"],
        kind=FixKind.MORE_PREFETCH,
    )
