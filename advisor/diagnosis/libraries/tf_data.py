"""A tf.data pipeline as the probe saw it: which stage holds training up, and why."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from stoker.advisor.diagnosis.feed import Explanation, Feed, Fixes, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.libraries.tf_fixes import (
    cheaper,
    in_parallel,
    misplaced_stages,
    more_service_workers,
    overlap_reads,
    service_would_not_help,
    weigh_service,
)
from stoker.advisor.diagnosis.libraries.tf_times import TfTimes, TimedStage
from stoker.advisor.diagnosis.stages import BLOCKED_CORES, CONTENDED_SHARE, is_at_lock
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report import schema
from stoker.advisor.report.schema import NotAdvised, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, duration, in_ms
from stoker.tools.evidence.processes import LoaderRecord

_CAN_RUN_IN_PARALLEL = ("map", "interleave", "reader", "batch")


class TfData(Library):
    name = "tf.data"
    title = "tf.data"

    @cached_property
    def times(self) -> TfTimes:
        ledger = self.rank.slowest_ledger
        assert ledger.loader
        assert ledger.loader.tf_data
        return TfTimes(self.rank, ledger, ledger.loader.tf_data, self.job.cores)

    def feed(self) -> Feed:
        times, share = self.times, self.times.wait_share
        if not times.is_sure_of_wait:
            return Feed(self, share)
        stops = share >= NOTABLE_SHARE and not times.prefetches
        return Feed(
            self,
            wait_share=share,
            location=times.location,
            pools=list(self._pools()) if self._is_too_slow else (),
            restart_share=times.restart_share,
            unprefetched_share=min(share, 1 - share) if stops else None,
        )

    @property
    def _is_too_slow(self) -> bool:
        """Whether training would wait even with a prefetch."""
        times, share = self.times, self.times.wait_share
        return (
            times.is_sure_of_wait and share >= NOTABLE_SHARE and (times.prefetches or share > 0.5)
        )

    @cached_property
    def _service(self) -> PlanItem | NotAdvised | None:
        """The advice for or against the tf.data service, where the stages are too slow."""
        return weigh_service(self.times) if self._is_too_slow and not _at_lock(self.times) else None

    def _pools(self) -> Iterator[WorkerPool]:
        times = self.times
        if stage := _at_lock(times):
            yield WorkerPool(wait_share=times.wait_share, stages=[stage])
        elif times.slow_stages:
            for slow in times.slow_stages:
                yield from _calls_of(times, slow)
        else:
            yield _as_a_whole(times, self.more_cores())

    def diagnose(self) -> Iterator[Diagnosis]:
        return misplaced_stages(self.times)

    def more_cores(self) -> Fixes:
        return [self._service] if isinstance(self._service, PlanItem) else []

    def explain_no_prefetch(self, share: float) -> Explanation:
        fills_cores = self.times.fills_cores
        fix = PlanItem(
            action=f"End the pipeline with .prefetch(2), after {place(self.times.location)}.",
            speedup=None if fills_cores else round(1 / (1 - share), 2),
            basis="guide" if fills_cores else "predicted",
            guides=["tf-data"],
        )
        evidence = ["tf.data adds a prefetch by itself, but this job's options turn that off."]
        return super().explain_no_prefetch(share)._replace(fixes=[fix], evidence=evidence)

    def explain_restart(self, share: float) -> Explanation:
        times = self.times
        shuffles = [s for s in times.stages if s.record.kind == "shuffle" and s.is_users]
        refills = ", and fills its shuffle buffer," if shuffles else ""
        fewer = " Shuffle file names ahead of the costly stages, or cache them." if shuffles else ""
        action = (
            "Keep one iterator for all epochs: put repeat() ahead of the prefetch, and count the "
            f"steps of an epoch (steps_per_epoch in Keras).{fewer}"
        )
        if times.keras_input:
            action = "Run fewer, longer epochs: Keras builds an iterator anew for each one."
        first_s = share * self.rank.seconds / max(times.ledger.restarts, 1)
        return Explanation(
            f"Each epoch starts the pipeline afresh{refills} while training waits.",
            [PlanItem(action=action, guides=["tf-data", "shuffle-buffers"])],
            [f"Between two epochs it waits {duration(first_s)} more than for a batch."],
            shuffles[0].location if shuffles else None,
        )

    def not_advised(self, input_keeps_up: bool) -> list[NotAdvised]:
        if input_keeps_up and not self.times.record.service:
            return [service_would_not_help("training does not wait for data")]
        return [self._service] if isinstance(self._service, NotAdvised) else []

    def timed_stages(self) -> list[schema.Stage]:
        timed = [stage for stage in self.times.stages if stage.seconds]
        whole_s = sum(stage.seconds for stage in timed)
        return [
            schema.Stage(
                kind="tf.data",
                name=stage.name,
                share=stage.seconds / whole_s,
                ms=in_ms(stage.seconds),
                location=stage.location,
            )
            for stage in sorted(timed, key=lambda stage: -stage.seconds)
        ]

    def gaps(self) -> Iterator[str]:
        times = self.times
        if not times.is_timed and times.wait_share >= NOTABLE_SHARE and not times.keras_input:
            yield (
                "tf.data did not time its stages. It does not with autotuning off, under a "
                "tf.distribute strategy, in an iterator restored from a checkpoint, or in old "
                "releases."
            )
        if times.use.batches_per_call > 1:
            yield (
                "A graph draws several batches a call, so the wait is a lower bound: it may be "
                "longer by the cost of one call, about 1 ms, for each batch."
            )
        if service := times.record.service:
            if service.sharding == "DYNAMIC":
                yield (
                    "DYNAMIC sharding gives each sample at most once: a worker that restarts "
                    "loses the rest of its split. Lost samples were not counted."
                )
            elif service.sharding == "OFF" and times.service_workers is None:
                yield (
                    "With sharding OFF each of the service's workers gives every sample, and "
                    f"their number is not known. `stoker stream {service.address}` counts them."
                )

    @staticmethod
    def settings(loader: LoaderRecord) -> dict[str, Setting]:
        return loader.tf_data.settings() if loader.tf_data else {}


def _at_lock(times: TfTimes) -> Stage | None:
    """Returns the wait for a shared lock, if that is what slows a Python stage."""
    share, location = times.python_wait(is_at_lock)
    stage = next((stage for stage in times.slow_stages if stage.record.python), None)
    if stage is None or share < CONTENDED_SHARE:
        return None
    action = (
        f"Remove the lock at {place(location)} by giving each thread its own file or client "
        "(threading.local), or hold it for less time. More parallel calls would only queue for it."
    )
    return Stage(
        kind="lock",
        summary="The pipeline's Python code waits for a shared lock.",
        evidence=[f"That takes {share:.0%} of its time.", *_evidence(times, stage)],
        location=location,
        fixes=[PlanItem(action=action, guides=["tf-data"])],
    )


def _calls_of(times: TfTimes, stage: TimedStage) -> Iterator[WorkerPool]:
    """Yields a slow stage's calls as a pool, and then tf.data's threads if they lack cores."""
    record, cores, subject = stage.record, times.cores.for_rank, f"The {stage.name}"
    tunable = stage.is_users and record.kind in _CAN_RUN_IN_PARALLEL
    # tf.data makes a map parallel by itself, unless it has state.
    serial = stage.calls <= 1 and (record.parallel_calls or 1) == 1
    at_once = "one element at a time" if serial else f"{stage.calls:g} elements at a time"
    if given := times.keras_input:
        subject = "Cutting batches from the arrays" if given == "arrays" else f"The {given}"
        at_once = "in too few workers" if times.has_keras_workers else "one batch at a time"
    share = stage.pace_s / sum(each.pace_s for each in times.slow_stages) if times.is_timed else 1
    evidence, line = list(_evidence(times, stage)), times.python_line(stage)
    # Too few calls are found where the stage is declared, and slow work in its own code.
    pool = WorkerPool(
        wait_share=times.wait_share,
        part=share,
        location=stage.location,
        evidence=evidence,
        summary=f"{subject} works on {at_once}.",
    )

    def work(kind: str, summary: str, fix: PlanItem) -> list[Stage]:
        return [Stage(kind=kind, summary=summary, evidence=evidence, location=line, fixes=[fix])]

    summary = f"{subject} is the slowest stage of the pipeline."
    # With workers of its own, a PyDataset may compute in other processes, whose CPU is not counted.
    if times.state == "blocked" and (not times.has_keras_workers or line):
        in_order = ", in order" if record.ordered and not serial else ""
        summary = f"{subject} waits for storage, the network or a sleep, {at_once}{in_order}."
        if serial and tunable and record.kind == "map":
            yield replace(pool, more_workers=[])
        yield replace(pool, stages=work("blocked", summary, overlap_reads(times, stage)))
        return
    if times.state == "unknown" and times.is_crowded:
        action = "Give the job cores of its own (`top` shows who uses them), and measure again."
        fix = PlanItem(action=action, guides=["cpu-limits"])
        yield replace(pool, unexplained=Explanation(summary, [fix], evidence, line))
        return
    held_back = serial or 0 < (record.parallel_calls or 0) < cores
    if tunable and held_back and cores >= 1.5 and not times.fills_cores:
        if serial or not record.python:
            yield replace(pool, more_workers=[in_parallel(times, stage)])
        if not record.python:
            return
    if record.python and times.helper_cores >= BLOCKED_CORES:
        summary = f"{subject} waits for another process, which is busy on a CPU."
    elif record.python and times.state == "computing" and not times.fills_cores:
        summary = f"{subject} runs Python code, which the GIL holds to one core."
    yield replace(pool, stages=work("transform", summary, cheaper(times, stage)))
    if times.fills_cores and times.state == "computing" and stage is times.slow_stages[0]:
        yield replace(pool, lacks_cores=True)


def _evidence(times: TfTimes, stage: TimedStage) -> Iterator[str]:
    if stage.seconds:
        yield (
            f"It takes {duration(stage.seconds)} for each batch, and training takes "
            f"{duration(times.training_s)}."
        )
    else:
        yield "It was not timed, but no other stage does much work."
    if stage.record.kind == "map" and stage.record.parallel_calls is None and stage.calls > 1:
        yield f"tf.data has made it parallel by itself, with {stage.calls:g} calls at a time."
    if stage.calls == times.record.pool_threads and stage.calls < (
        stage.record.parallel_calls or 0
    ):
        yield (
            f"It asks for {stage.record.parallel_calls} calls at a time, but tf.data's pool has "
            f"only {counted(stage.calls, 'thread')}."
        )
    if times.state != "unknown":
        yield (
            f"While training waits, the job uses {times.busy_cores:.1f} of "
            f"{counted(times.cores.for_rank, 'core')}."
        )
    if times.is_crowded and times.state != "blocked":
        untold = ", and hides whether it computes or waits" * (times.state == "unknown")
        yield f"Other programs use {times.cores.used_by_others:.1f} cores, which slows it{untold}."
    if any(times.stages[n].record.kind == "cache" for n in times.record.consumers(stage.position)):
        yield "A cache follows it, so this stops once one pass has been read to its end."


def _as_a_whole(times: TfTimes, service: Fixes) -> WorkerPool:
    """Returns the service's workers or, with no stage to blame, the whole pipeline as a pool."""
    remote = next((stage for stage in times.stages if stage.record.service), None)
    if remote and remote.record.service and (times.is_timed or not times.suspects):
        arrives, trains = duration(times.step_s), duration(times.training_s)
        return WorkerPool(
            wait_share=times.wait_share,
            size=times.service_workers,
            summary="The tf.data service does not deliver batches as fast as training uses them.",
            evidence=[f"One arrives every {arrives}, and training takes {trains}."],
            location=remote.location,
            more_workers=[more_service_workers(times, remote.record.service.address)],
        )
    suspects = dict.fromkeys(f"{each.name} ({place(each.location)})" for each in times.suspects)
    evidence = [f"The stages that do work are {', '.join(suspects)}."] if suspects else []
    needs: list[str] = [Need.BATCH_SIZE] if times.is_timed else []
    action = (
        "Find the slow stage: run once with autotuning on and no tf.distribute strategy, or move "
        ".take(1).cache().repeat() up the pipeline."
    )
    if times.is_timed:
        stages_s = sum(stage.seconds for stage in times.stages)
        evidence = [f"Its stages were timed at only {duration(stages_s)} for each batch."]
        action = (
            "Try larger batches, since handing each one over has a fixed cost. If the wait stays, "
            "give `stoker analyze` a TensorFlow profile."
        )
    summary = "The tf.data pipeline gives batches more slowly than training uses them."
    fixes = [PlanItem(action=action, guides=["tf-data"], needs=needs), *service]
    return WorkerPool(
        wait_share=times.wait_share, unexplained=Explanation(summary, fixes, evidence)
    )
