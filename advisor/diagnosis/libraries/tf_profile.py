"""A tf.data pipeline as a TensorFlow profile shows it: the stages that training waits for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.feed import Explanation, Feed, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.timelines import stage_name
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import DOMINANT_SHARE, NOTABLE_SHARE
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.units import counted, duration
from stoker.tools.evidence.timeline import TracedStage

_READERS = re.compile("TFRecord|TextLine|FixedLengthRecord|CSV|ReadFile|MatchingFiles")
_PREFETCH = PlanItem(
    action="End the pipeline with .prefetch(2), so that the next batch is made "
    "while the model runs.",
    guides=["tf-data"],
)
_FIND_THE_STAGE = PlanItem(
    action="Run the job under `stoker run`, which sees how its pipeline is built, or move "
    ".take(1).cache().repeat() up the pipeline until the steps slow down.",
    guides=["tf-data"],
)


class _Advice(NamedTuple):
    # The kind of stage. None where it has too few calls or workers.
    kind: str | None
    doing: str
    action: str
    guides: tuple[str, ...] = ("tf-data",)
    risk: str | None = None
    needs: tuple[Need, ...] = ()


class ProfiledTfData(Library):
    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        return job.is_traced and job.most_starved_rank.trainer.framework == "tensorflow"

    def feed(self) -> Feed:
        rank, timeline = self.rank, self.rank.timeline
        share = rank.share(parts.WAIT) + self.job.rotating_input_share
        if not (timeline and timeline.loader_s):
            return Feed(self)
        waits = f"Getting a batch takes {duration(timeline.loader_s / (rank.steps or 1))} a step."
        slow = [stage for stage in timeline.stages if stage.wait_share >= DOMINANT_SHARE]
        summary = "The tf.data pipeline cannot keep up, and no one stage of it stands out."
        whole = WorkerPool(
            wait_share=share, unexplained=Explanation(summary, [_FIND_THE_STAGE], [waits])
        )
        in_step = sum(stage.wait_share for stage in timeline.stages if not stage.runs_ahead)
        # Prefetching hides no more than the rest of the step takes.
        hidden = min(share * in_step, 1 - share)
        return Feed(
            self,
            wait_share=share,
            rank=self.job.singled_out(rank, lambda each: each.share(parts.WAIT)),
            pools=[_calls_of(stage, share, waits) for stage in slow] or [whole],
            unprefetched_share=hidden if hidden >= NOTABLE_SHARE else None,
        )

    def explain_no_prefetch(self, share: float) -> Explanation:
        return super().explain_no_prefetch(share)._replace(fixes=[_PREFETCH])


def _calls_of(stage: TracedStage, wait_share: float, waits: str) -> WorkerPool:
    kind, doing, action, guides, risk, needs = _advice(stage)
    fixes = [PlanItem(action=action, risk=risk, guides=list(guides), needs=list(needs))]
    summary = f"{stage.wait_share:.0%} of the wait for tf.data goes to {doing}."
    evidence = [waits, *_evidence(stage)]
    pool = WorkerPool(wait_share=wait_share, part=stage.wait_share)
    if kind is None:
        return replace(pool, summary=summary, evidence=evidence, more_workers=fixes)
    return replace(pool, stages=[Stage(kind=kind, summary=summary, evidence=evidence, fixes=fixes)])


def _evidence(stage: TracedStage) -> Iterator[str]:
    calls = f", with {counted(stage.parallelism, 'call')} at a time" if stage.parallelism else ""
    yield f"The stage is {stage_name(stage)}{calls}."
    if stage.operation and (stage.operation_share or 0) >= DOMINANT_SHARE:
        yield f"{stage.operation[:100]} runs for {stage.operation_share:.0%} of that time."
    if _reads(stage):
        yield "A profile does not tell waiting for storage from decompressing."


def _main_operation(stage: TracedStage) -> str:
    return stage.operation or "" if (stage.operation_share or 0) >= 0.5 else ""


def _reads(stage: TracedStage) -> bool:
    return bool(_READERS.search(f"{stage.name} {_main_operation(stage)}"))


def _advice(stage: TracedStage) -> _Advice:
    if "DataService" in stage.name:
        return _Advice(
            kind=None,
            doing="the tf.data service",
            action="Measure the service with `stoker stream grpc://HOST:PORT/DATASET_ID --job "
            "last`, and add workers unless the network is the limit.",
            guides=("tf-data-service",),
            needs=(Need.WORKERS, Need.HARDWARE),
        )
    if stage.name == "Generator":
        return _Advice(
            kind="transform",
            doing="a Python generator",
            action="Replace the generator with TensorFlow's own readers and operations, mapped "
            "with num_parallel_calls=tf.data.AUTOTUNE. Give a Keras PyDataset workers.",
            guides=("tf-data", "keras-generators"),
        )
    if _reads(stage):
        return _reading_advice(stage)
    if "Map" in stage.name and stage.name != "FlatMap":
        return _mapping_advice(stage)
    if "Shuffle" in stage.name:
        action = "Shuffle before decoding, where elements are small, with a smaller buffer."
        return _Advice("other", "shuffling", action, ("shuffle-buffers", "tf-data"))
    if "atch" in stage.name:
        return _Advice(
            kind="collate",
            doing="putting elements into batches",
            action="Batch earlier and in a compact type such as uint8, and pass "
            "num_parallel_calls=tf.data.AUTOTUNE to batch().",
        )
    return _Advice("other", f"its {stage.name[:100]} stage", _FIND_THE_STAGE.action)


def _reading_advice(stage: TracedStage) -> _Advice:
    action = (
        "Read several files at once, with interleave(..., num_parallel_calls=tf.data.AUTOTUNE)."
    )
    risk: str | None = "It changes the order of the records."
    if "Map" in stage.name:
        action = (
            "Read more files at once: raise num_parallel_calls on that map and, past the number "
            "of cores, threading.private_threadpool_size in tf.data.Options."
        )
        risk = None
    elif any("ParallelInterleave" in name for name in stage.consumers):
        action = "Raise the interleave's cycle_length, and set deterministic=False if it is not."
    return _Advice("blocked", "reading files", action, ("tfrecord", "tf-data"), risk)


def _mapping_advice(stage: TracedStage) -> _Advice:
    parallel = "Pass num_parallel_calls=tf.data.AUTOTUNE to that map"
    if "PyFunc" in _main_operation(stage):
        action = "Rewrite its py_function or numpy_function in TensorFlow operations."
        if stage.parallelism == 1:
            action += f" {parallel}: that alone helps only if the Python waits, or frees its lock."
        return _Advice("transform", "a map that runs Python", action)
    if stage.parallelism == 1:
        return _Advice(
            kind=None,
            doing="a map that takes one element at a time",
            action=f"{parallel}. It needs idle cores, which a profile does not show.",
            risk="Random operations may then draw their numbers in another order.",
        )
    return _Advice(
        kind="transform",
        doing="a map",
        action="Make that map cheaper: apply it to whole batches, or cache() its result if it is "
        "not random. With every core busy, move it to the tf.data service.",
        guides=("tf-data", "tf-data-service"),
    )
