"""Time that the training process spends on anything but the model and the loader."""

from collections import defaultdict
from collections.abc import Iterator
from operator import methodcaller
from typing import NamedTuple

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.exposure import BETWEEN_OPERATIONS, DISPATCHING, SENDING
from stoker.advisor.diagnosis.feeders import input_samples
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import locate
from stoker.advisor.diagnosis.stages import HELPERS, blocked_kind, is_idle, wait_in
from stoker.advisor.judging.causes import CAUSES, Cause
from stoker.advisor.judging.fixes import FixKind, Need, alternatives
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Location
from stoker.advisor.report.text import place
from stoker.advisor.units import duration
from stoker.tools.evidence.job import VERDICT_SHARE


class Advice(NamedTuple):
    """What to say of one part of the step. In an action, {at} stands for its line."""

    cause: Cause
    subject: str
    action: str
    least_share: float = NOTABLE_SHARE
    gains_from_larger_batches: bool = False
    # If not the cause's own.
    guide: str | None = None


_ADVICE = {
    parts.BATCH_CODE: Advice(
        Cause.SLOW_BATCH_CODE,
        "With no DataLoader, getting each batch ready in the loop",
        "Speed up the batch code{at}: index whole arrays at once, or move it into a "
        "Dataset behind a DataLoader, so that it overlaps with training.",
    ),
    parts.PREPARING: Advice(
        Cause.SLOW_BATCH_CODE,
        "Code between the loader and the model",
        "Move the work{at} into the data set or collate_fn, or do it as tensor "
        "operations on the device.",
    ),
    parts.COPY: Advice(
        Cause.HOST_TO_DEVICE,
        "Copying batches to the GPU",
        "Use pinned batches (pin_memory=True) with non_blocking=True{at}, and copy fewer "
        "bytes: send uint8, and convert on the GPU.",
    ),
    parts.CHECKPOINTS: Advice(
        Cause.CHECKPOINT,
        "Saving checkpoints",
        "Save less often{at}, or in the background from a copy on the CPU.",
        least_share=0.05,
    ),
    parts.LOGGING: Advice(
        Cause.LOGGING,
        "Logging",
        "Log every N steps{at}, not every one, and flush seldom.",
    ),
    parts.SYNCS: Advice(
        Cause.SYNC_POINT,
        "Reading values out of tensors",
        "Keep the values{at} as tensors, and read them back once every N steps.",
    ),
    parts.GARBAGE: Advice(
        Cause.GARBAGE_COLLECTION,
        "Garbage collection",
        "Call gc.freeze() after set-up, so that collections skip long-lived objects, and keep "
        "gc.collect() out of the step{at}.",
        least_share=0.05,
    ),
    parts.OWN_CODE: Advice(
        Cause.HOST_CODE,
        "Code in the loop that is neither the model nor the loader",
        "Take the work{at} off the step: do it every N steps, as tensor operations, or in "
        "another process.",
    ),
    parts.LAUNCHES: Advice(
        Cause.KERNEL_LAUNCH,
        "Waiting for the host to launch the model's kernels",
        "Launch fewer, larger kernels{at}, with torch.compile or CUDA graphs.",
        gains_from_larger_batches=True,
    ),
    # Only a TensorFlow profile has these.
    SENDING: Advice(
        Cause.HOST_TO_DEVICE,
        "Copying data to the GPU",
        "Copy fewer bytes (send uint8, and convert in the model), or copy ahead with "
        "tf.data.experimental.prefetch_to_device.",
        guide="tf-data",
    ),
    BETWEEN_OPERATIONS: Advice(
        Cause.HOST_CODE,
        "Code in the loop that is neither TensorFlow's operations nor tf.data",
        "Take logging, callbacks and other Python off the step: do them every N steps, or set "
        "steps_per_execution in Keras. `stoker run` names the line.",
        guide="checkpoints-and-logging",
    ),
    DISPATCHING: Advice(
        Cause.KERNEL_LAUNCH,
        "Waiting for the host to dispatch the model's operations",
        "Launch fewer, larger kernels: put the step in a tf.function, with jit_compile=True.",
        gains_from_larger_batches=True,
    ),
}
_WITHOUT_TF_DATA = "With no tf.data pipeline, getting each batch ready in the loop"
_TENSORFLOW_ACTIONS = {
    parts.BATCH_CODE: "Speed up the batch code{at}: index whole arrays at once, or move it "
    "into a tf.data pipeline that ends in prefetch, so that it overlaps with training.",
    parts.PREPARING: "Move the work{at} into a map of the tf.data pipeline, or into the "
    "model's tf.function.",
    parts.COPY: "Copy fewer bytes{at}: send uint8, and convert on the GPU. Or end the "
    "pipeline with tf.data.experimental.prefetch_to_device.",
    parts.LAUNCHES: "Launch fewer, larger kernels{at}: use tf.function with jit_compile=True.",
}
_COPY_LESS = (
    "The copies{at} are pinned already: copy fewer bytes (send uint8, and convert on the "
    "GPU), or copy the next batch on a stream of its own while this one trains."
)
# Where the batch code of a loop without a loader does not compute, by what it waits for.
_WAITING_BATCH_CODE = {
    "queue": Advice(
        Cause.SLOW_BATCH_CODE,
        "Waiting for a queue that another thread or process fills",
        "Speed up what fills the queue{at}, or run more of it. Stoker could not see what does.",
    ),
    "blocked": Advice(
        Cause.STORAGE_LATENCY,
        "With no loader, waiting for storage or the network in the loop",
        "Prefetch the reads{at} in the background, and read a batch's samples in parallel: with "
        "a thread pool, or with a loader that has workers.",
    ),
    "sleep": Advice(
        Cause.SLOW_BATCH_CODE,
        "Sleeping while the loop gets each batch ready",
        "Remove or shorten the sleep{at}.",
    ),
    "inner_lock": Advice(
        Cause.CONTENTION,
        "Waiting for a lock while the loop gets each batch ready",
        "Find the thread that holds the lock{at}, and have it hold that for less time.",
        guide="loader-threads",
    ),
}
_JAX_ACTIONS = {
    parts.BATCH_CODE: "Speed up the batch code{at}: index whole arrays at once, or make batches "
    "ahead with Grain or a thread, so that it overlaps with training.",
    parts.PREPARING: "Move the work{at} into the loader, or into the jitted step.",
}
_LARGER_BATCH = "Use a larger batch, which spreads each step's fixed costs over more samples."
_RIVALS = (*(kind for kind in _ADVICE if kind != SENDING), parts.UNEXPLAINED)


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    if job.ranks:
        yield from _debug_modes(job)
        yield from _costly_parts(job)


def _costly_parts(job: JobProfile) -> Iterator[Diagnosis]:
    for kind, advice in _ADVICE.items():
        rank = max(job.ranks, key=lambda each: each.share(kind))
        share = rank.share(kind)
        # Several small parts can make a host verdict together; then the largest is named.
        decides = kind.group == "host" and rank.group_share("host") >= VERDICT_SHARE
        if share < advice.least_share and not (decides and max(_RIVALS, key=rank.share) == kind):
            continue
        if job.source.explains(rank.parts[kind]):
            continue
        location = rank.parts[kind].location()
        evidence = [f"That is {duration(share * rank.step_s)} a step."] if rank.step_s else []
        pinned = kind == parts.COPY and _uploads_are_pinned(rank)
        if kind == parts.BATCH_CODE and (wait := _wait_at(rank, location)):
            advice = _WAITING_BATCH_CODE[wait]
        elif rank.trainer.framework == "jax" and kind in _JAX_ACTIONS:
            advice = advice._replace(action=_JAX_ACTIONS[kind], guide="jax-input")
        elif job.is_tensorflow and kind in _TENSORFLOW_ACTIONS:
            advice = advice._replace(
                subject=_WITHOUT_TF_DATA if kind == parts.BATCH_CODE else advice.subject,
                action=_TENSORFLOW_ACTIONS[kind],
                guide=None if kind == parts.LAUNCHES else "tf-data",
            )
        ways: dict[FixKind | Need | None, str] = {None: _COPY_LESS if pinned else advice.action}
        if advice.gains_from_larger_batches:
            ways[Need.BATCH_SIZE] = _LARGER_BATCH
        whole = "trace" if rank.timeline and not rank.steps else "step"
        yield Diagnosis.of(
            advice.cause,
            f"{advice.subject} takes {share:.0%} of the {whole}.",
            *alternatives(ways, advice.guide or CAUSES[advice.cause].guide, at=rank.at(location)),
            evidence=evidence,
            location=location,
            rank=job.singled_out(rank, methodcaller("share", kind)),
            cost_share=share,
        )


def _wait_at(rank: RankProfile, location: Location | None) -> str | None:
    """Returns what the batch code waits for on that line. None if it mostly computes."""
    seconds: dict[str | None, float] = defaultdict(float)
    for stack, sample in input_samples(rank):
        if locate(stack) == location:
            wait: str | None = blocked_kind(stack, sample.is_locked)
            if is_idle(stack, sample.is_locked):
                wait = "queue"
            elif wait_in(stack) in HELPERS or (wait == "blocked" and sample.is_locked):
                wait = None  # other threads or programs compute for it
            seconds[wait] += sample.blocked_s
            seconds[None] += sample.running_s
    return max(seconds, key=seconds.__getitem__, default=None)


def _uploads_are_pinned(rank: RankProfile) -> bool:
    device = rank.timeline.device if rank.timeline else None
    uploads = [copy.name for copy in device.copies if "HtoD" in copy.name] if device else []
    timed = [copy for ledger in rank.ledgers for copy in ledger.copies]
    if longest := max(timed, key=lambda copy: copy.seconds, default=None):
        return longest.is_pinned
    return bool(uploads) and "Pinned" in uploads[0]


def _debug_modes(job: JobProfile) -> Iterator[Diagnosis]:
    ranks = {mode: rank for rank in job.ranks for mode in rank.trainer.debug_modes}
    for mode, rank in ranks.items():
        location = cost = None
        evidence = ["Its cost is spread over the step, and was not measured."]
        if mode == "anomaly detection":
            location = locate(rank.trainer.resolve(rank.trainer.anomaly_switch))
            cost = rank.share(parts.ANOMALY_CHECKS)
            evidence = [
                f"Its tracebacks take {cost:.0%} of the step; its checks slow backward too."
            ]
        where = f" at {place(location)}" if location else ""
        yield Diagnosis.of(
            Cause.DEBUG_MODE,
            f"The job trains with {mode} on.",
            f"Turn off {mode}{where}.",
            evidence=evidence,
            location=location,
            cost_share=cost,
        )
