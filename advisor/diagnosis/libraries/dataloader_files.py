"""A loader as a PyTorch trace or a log shows it: with no cores, and nothing inside workers."""

from collections.abc import Iterator
from dataclasses import replace

from stoker.advisor.diagnosis import files, parts
from stoker.advisor.diagnosis.feed import Explanation, Feed, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.libraries.dataloader import NO_WORKERS, some_workers
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally, as_location
from stoker.advisor.diagnosis.stages import SHARED, inside_loader
from stoker.advisor.diagnosis.timelines import waits_only_at_start
from stoker.advisor.judging.fixes import FixKind
from stoker.advisor.report.schema import Location, PlanItem
from stoker.advisor.report.text import place
from stoker.advisor.units import duration
from stoker.tools.evidence.stacks import users_frame
from stoker.tools.evidence.timeline import Timeline

_LOOK_INSIDE = PlanItem(
    action="Run the job under `stoker run`, which times the loader's own stages, to tell too few "
    "workers or cores from slow storage or a slow transform.",
    guides=["gpu-starvation", "num-workers"],
    kind=FixKind.MEASURE_THE_JOB,
)
_FIND_THE_STAGE = PlanItem(
    action="Find the slow stage with `stoker run -- COMMAND`: it splits the making of a batch "
    "into reading, decoding and transforms, and says whether more workers would help.",
    guides=["gpu-starvation"],
    kind=FixKind.MEASURE_THE_JOB,
)
# Without CPU times, a trace cannot tell what is blocked, or collecting garbage.
_TRACED_KINDS = (
    "collate",
    "sampler",
    "transform",
    "decode",
    "read",
    "program",
    "producer",
    *SHARED,
)


class TracedLoader(Library):
    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        return job.is_traced and job.most_starved_rank.trainer.framework != "tensorflow"

    def feed(self) -> Feed:
        job, rank, timeline = self.job, self.rank, self.rank.timeline
        assert timeline
        share = rank.share(parts.WAIT) + job.rotating_input_share
        tells = timeline.loader_s is not None and not waits_only_at_start(rank)
        return Feed(
            self,
            wait_share=share,
            rank=job.singled_out(rank, lambda each: each.share(parts.WAIT)),
            pools=self._pools(timeline, share) if tells else (),
            restart_share=rank.share(parts.RESTART),
        )

    def _pools(self, timeline: Timeline, share: float) -> list[WorkerPool]:
        evidence = []
        if timeline.step_count:
            each_s = (timeline.loader_s or 0) / timeline.step_count
            evidence.append(f"It takes {duration(each_s)} a step.")
        if timeline.device:
            evidence.append(
                f"The GPU idles in it for {self.rank.share(parts.WAIT):.0%} of the time."
            )
        if self.job.rotating_input_share >= 0.01:
            evidence.append("A different rank is late at each step, and the others wait for it.")
        summary = "The loader cannot keep up with training."
        if timeline.loader == "workers":
            summary = (
                "The DataLoader's workers do not deliver batches as fast as training uses them."
            )
        why = Explanation(summary, [_LOOK_INSIDE], evidence)
        whole = _pool(share, timeline.loader == "in_process", why)
        # The loop's line does not stand in for a stage's.
        stages = WorkerPool(wait_share=share, stages=list(self._stages()))
        return [replace(whole, location=_loop(self.rank)), stages]

    def _stages(self) -> Iterator[Stage]:
        pipeline = self.job.pipeline
        if pipeline is None:
            return
        for name, tally in pipeline.stages.items():
            if name.kind in _TRACED_KINDS:
                share = tally.seconds / pipeline.fetch_s
                doubt = "A trace does not tell CPU time from waiting for storage."
                yield _stage(name.kind, name.name, share, tally.location(), doubt)

    def explain_restart(self, share: float) -> Explanation:
        location = self.rank.parts[parts.RESTART].location()
        action = (
            f"Build the loader{self.rank.at(location)} once, and set persistent_workers=True if it "
            "has workers. If epochs are long, profile steps from the middle of one instead."
        )
        summary = f"Starting and ending passes over the loader takes {share:.0%} of the trace."
        return Explanation(summary, [action], location=location)


class LoggedLoader(Library):
    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        return job.evidence.readings.step_times is not None

    def feed(self) -> Feed:
        job, times, share = (
            self.job,
            self.job.evidence.readings.step_times,
            self.job.losses["input"],
        )
        if times is None or files.why_unknown(job, "input"):
            return Feed(self, share)
        step_s = self.rank.step_s
        amount = f"{duration(share * step_s)} a step" if step_s else f"{share:.0%} of the time"
        evidence = [f"In {times.source}, getting the next batch takes {amount}."]
        summary = "Batches arrive more slowly than training uses them."
        if (rank := job.starved_alone if len(job.ranks) > 1 else None) is not None:
            summary = f"Batches arrive too slowly on rank {rank}, which holds up the other ranks."
        why = Explanation(summary, [_FIND_THE_STAGE], evidence)
        pools = [_pool(share, bool(times.without_workers), why)]
        if line := times.batch_code:
            kind = "collate" if "collate" in line.function else "transform"
            doubt = "The profile does not say whether it computes or waits for storage."
            stage = _stage(
                kind, line.function, times.batch_code_share or 0, as_location(line), doubt
            )
            pools.append(WorkerPool(wait_share=share, stages=[stage]))
        return Feed(self, share, rank=rank, pools=pools)


def _pool(share: float, without_workers: bool, why: Explanation) -> WorkerPool:
    """Returns a pool whose wait is unexplained, unless it is known to have no workers."""
    if not without_workers:
        return WorkerPool(wait_share=share, unexplained=why)
    fixes = [some_workers()]
    return WorkerPool(
        wait_share=share, size=0, summary=NO_WORKERS, evidence=why.evidence, more_workers=fixes
    )


def _stage(kind: str, name: str, share: float, location: Location | None, doubt: str) -> Stage:
    where = f" ({place(location)})" if location else ""
    action = (
        f"Make {name}{where} cheaper: use array operations, or cache what is not random. If it "
        "waits for reads, test their storage with `stoker storage`."
    )
    return Stage(
        kind=kind, name=name, share=share, location=location, evidence=[doubt], fixes=[action]
    )


def _loop(rank: RankProfile) -> Location | None:
    """Returns the user's line that draws the batches."""
    tally = Tally()
    for sample in rank.counted[0].samples:
        stack = rank.trainer.resolve(sample.stack)
        outside = stack[: len(stack) - len(inside_loader(stack))] or stack
        tally.add(users_frame(outside), sample.running_s)
    return tally.location()
