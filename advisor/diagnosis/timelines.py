"""What a profiler's timelines tell, and what they cannot."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.exposure import SENDING
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import MIN_STEPS, RankProfile
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.redaction import redact
from stoker.advisor.report.schema import Group
from stoker.advisor.report.text import shortened
from stoker.advisor.report.trace import (
    Trace,
    TraceDevice,
    TraceGap,
    TraceRank,
    TraceStep,
    TraceTotal,
)
from stoker.advisor.units import counted, duration
from stoker.tools.evidence.job import VERDICT_SHARE
from stoker.tools.evidence.stacks import Frame
from stoker.tools.evidence.timeline import (
    DeviceTime,
    IdleGap,
    SyncPoint,
    Timeline,
    Total,
    TracedStage,
)

_MEASURE = "Run the job under `stoker run`"

_NO_DEVICE = DeviceTime(busy_s=0, communication_s=0, after_window_s=0)
_MAX_NAME_CHARS = 120
_HOST_PHASES = {
    "wait": "waiting for a batch",
    "upload": "copying to the GPU",
    "sync": "waiting for the GPU",
    "reduce": "waiting for other ranks",
    "update": "optimizer",
    "between": "outside the model",
}


class _Words(NamedTuple):
    loader: str
    record_kernels: str
    mark_steps: str
    no_stacks: str


_PYTORCH = _Words(
    "DataLoader",
    "The job used a GPU, but the trace holds none of its kernels, so the host's waits may have "
    "cost nothing. Profile with ProfilerActivity.CUDA, and look for CUPTI errors.",
    "marked by profiler.step() or by an NVTX range named step",
    "The trace has no Python stacks to name your lines (torch.profiler: with_stack=True).",
)
_TENSORFLOW = _Words(
    "tf.data",
    "The profile holds no GPU kernels, though the job's work runs apart from its Python, so the "
    "host's waits may have cost nothing. On a GPU, look for CUPTI errors in the job's log. Work on "
    "a TPU, and JAX's on a CPU, is not read.",
    'past the first few, each in tf.profiler.experimental.Trace("train", step_num=step, _r=1)',
    "A TensorFlow profile names stages and operations, not your lines.",
)


def _words(job: JobProfile) -> _Words:
    return _TENSORFLOW if job.is_tensorflow else _PYTORCH


def trace_section(job: JobProfile) -> Trace | None:
    timelines = [rank.timeline for rank in job.all_ranks if rank.timeline]
    timelines = timelines or job.evidence.timelines
    if not timelines:
        return None
    # The rank that the others wait for has the gaps that matter.
    shown = (job.slowest.timeline if job.ranks else None) or timelines[0]
    return replace(describe(timelines, shown), gave_steps=job.is_traced)


def why_unknown(job: JobProfile) -> str | None:
    """Returns why the timelines allow no verdict, if so, and what to measure."""
    if not job.ranks and any(each.device_is_missing for each in job.evidence.timelines):
        return _words(job).record_kernels
    if not job.is_traced:
        return None
    group, loss = max(job.losses.items(), key=lambda each: each[1])
    if loss < VERDICT_SHARE:
        return None
    if all(rank.steps is None for rank in job.ranks):
        rank = job.slowest
        kind = max((kind for kind in rank.parts if kind.group != "compute"), key=rank.share)
        return (
            f"The trace shows no steps, so it may be of start-up. {rank.share(kind):.0%} of it "
            f"goes to {kind.name}. Record several training steps, {_words(job).mark_steps}."
        )
    if group == "input" and waits_only_at_start(job.most_starved_rank):
        return (
            "Only the first step waits for data, and that may be the workers starting. Profile "
            "later steps, with torch.profiler.schedule(wait=20, warmup=2, active=10, repeat=1)."
        )
    rank = max(job.ranks, key=lambda each: each.share(parts.UNEXPLAINED))
    unexplained = rank.share(parts.UNEXPLAINED)
    # It decides if it could make input the largest loss, or if the verdict rests on it.
    rivals = max(job.losses["communication"], rank.group_share("host") - unexplained)
    decides = rivals < VERDICT_SHARE or job.most_input_share > rivals
    if group != "input" and unexplained and decides:
        idle = "the GPU idles while " if rank.trainer.uses_cuda else ""
        return (
            f"For {unexplained:.0%} of the step {idle}the host is outside the model. The trace has "
            f"no {_words(job).loader} spans, so that may be input or other code. {_MEASURE} to "
            "tell which."
        )
    if group == "host" and max(each.share(parts.SYNCS) for each in job.ranks) > loss / 2:
        return (
            "The host waits for a GPU on which the trace shows no work, so another process shares "
            "it or the profiler dropped kernels. Check with `stoker gpu`, and profile fewer steps."
        )
    return None


def waits_only_at_start(rank: RankProfile) -> bool:
    """Returns whether a trace that skipped no step waits for workers only in its first."""
    timeline = rank.timeline
    if timeline is None or timeline.loader != "workers" or not timeline.first_steps:
        return False
    first = timeline.first_steps[0]
    wait_s, first_s = timeline.input_wait_s or 0, first.input_wait_s or 0
    later_s = max(timeline.window_s - first.seconds, 0)
    is_brief_later = wait_s - first_s <= NOTABLE_SHARE * later_s
    return first.number == 0 and first_s > wait_s / 2 and is_brief_later


def summary(job: JobProfile, verdict: Group) -> str:
    """Returns the verdict's sentence, which claims no more than the traces show."""
    share, waiting = job.losses.get(verdict, 0), job.losses["input"]
    copying = job.most_starved_rank.share(parts.COPY, SENDING)
    if verdict == "input":
        what = "data to reach the GPU" if copying > waiting / 2 else "data"
        return f"Training waits for {what} {share:.0%} of the time."
    opening = {
        "compute": "The model's own work sets the pace.",
        "host": f"The training process's own work takes {share:.0%} of the step.",
        "communication": f"Collectives that compute does not hide take {share:.0%} of the step.",
    }[verdict]
    if verdict == "communication" and not job.has_every_rank:
        opening += " That may be the network, or waiting for a rank that was not traced."
    if not job.most_starved_rank.knows_input_wait:
        return f"{opening} The trace has no {_words(job).loader} spans, so input was not measured."
    return f"{opening} Waiting for a batch takes {job.most_starved_rank.input_wait_share:.0%}."


def gaps_of(job: JobProfile) -> Iterator[str]:
    """Yields what was not measured of a job that was judged from traces."""
    rank, timeline, words = job.most_starved_rank, job.most_starved_rank.timeline, _words(job)
    assert timeline
    if not job.has_every_rank:
        traced = f"Only {len(job.ranks)} of {job.world_size} ranks' traces were given"
        if job.world_size == len(job.ranks):
            traced = "The trace does not say how many ranks there are"
        yield f"{traced}, so waiting in collectives may be for a slow rank elsewhere."
    if extra := len(job.evidence.recording.trainers) - len(job.all_ranks):
        yield (
            f"Of processes with the same rank or none, the longest was judged, and "
            f"{counted(extra, 'other')} left out. Put rank0, rank1... in the names of ranks' files."
        )
    if rank.steps and rank.steps < MIN_STEPS:
        yield f"The trace has only {counted(rank.steps, 'step')}, which may not be typical."
    if not rank.trains and not job.is_tensorflow:
        yield "No backward pass was seen, so this may not be training."
    if timeline.loader is None:
        yield f"Input wait is missing: the training thread has no {words.loader} spans."
    if timeline.device is None:
        yield "The trace has no GPU work, so it is judged as a job that runs on CPUs."
    elif len(timeline.device.devices) > 1:
        yield "The process uses several GPUs. It counts as busy while any of them is."
    if timeline.device and timeline.device.after_window_s > 0.1 * timeline.window_s:
        yield (
            f"The host runs ahead: {duration(timeline.device.after_window_s)} of GPU work comes "
            "after the last step, so the mean step is shorter than it is in the long run."
        )
    if not timeline.has_stacks:
        yield words.no_stacks
    yield f"A trace shows no cores, workers or storage, and profiling slows the host. {_MEASURE}."


def describe(timelines: Sequence[Timeline], shown: Timeline) -> Trace:
    """Returns the report's `trace` section, with the details of the `shown` timeline."""
    device = shown.device or _NO_DEVICE
    return Trace(
        ranks=[_rank(timeline) for timeline in timelines],
        devices=[
            TraceDevice(
                rank=timeline.rank,
                index=use.index,
                name=use.name,
                busy_share=use.busy_s / timeline.window_s,
                kernels=use.kernels,
                kernel_ms=_ms(use.kernel_s),
                first_to_last_kernel_ms=_ms(use.first_to_last_kernel_s),
            )
            for timeline in timelines
            for use in (timeline.device or _NO_DEVICE).devices
        ],
        shown_rank=shown.rank,
        idle_gaps=[_gap(gap) for gap in device.idle_gaps],
        sync_points=[_sync(point, shown.window_s) for point in device.sync_points],
        copies=_totals(device.copies, shown.window_s),
        operators=_totals(shown.operators, shown.window_s),
        kernels=_totals(device.kernels, shown.window_s),
        stages=[_stage(stage, shown) for stage in shown.stages],
        steps=[
            TraceStep(
                number=step.number,
                start_ms=_ms(step.start_s),
                ms=_ms(step.seconds),
                input_wait_ms=step.input_wait_s and _ms(step.input_wait_s),
                device_busy_ms=step.device_busy_s and _ms(step.device_busy_s),
            )
            for step in shown.first_steps
        ],
    )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 6)


def _name(text: str) -> str:
    return shortened(redact(text.removeprefix("void ")), _MAX_NAME_CHARS)


def _place(frame: Frame | None) -> str | None:
    return f"{frame.file}:{frame.line} in {frame.function}" if frame else None


def _rank(timeline: Timeline) -> TraceRank:
    def share(seconds: float | None) -> float | None:
        return seconds and seconds / timeline.window_s

    device, count = timeline.device, timeline.step_count
    return TraceRank(
        source=timeline.source,
        rank=timeline.rank,
        window_ms=_ms(timeline.window_s),
        steps_from=timeline.steps_from,
        steps=count or None,
        mean_ms=_ms(timeline.steps_s / count) if count else None,
        loader=timeline.loader,
        loader_span_share=share(timeline.loader_s),
        input_wait_share=share(timeline.input_wait_s),
        device_busy_share=share(device.busy_s) if device else None,
        communication_share=share(device.communication_s) if device else None,
        exposed_communication_share=share(timeline.exposed_communication_s),
    )


def _totals(totals: Sequence[Total], window_s: float) -> list[TraceTotal]:
    return [
        TraceTotal(
            name=_name(total.name),
            count=total.count,
            ms=_ms(total.seconds),
            share=total.seconds / window_s,
            bytes=total.bytes,
        )
        for total in totals
    ]


def stage_name(stage: TracedStage) -> str:
    """Returns a stage's name and the next one's, as several are often of one kind."""
    return _name(" → ".join([stage.name, *stage.consumers[:1]]))


def _stage(stage: TracedStage, timeline: Timeline) -> TraceTotal:
    seconds = stage.wait_share * (timeline.loader_s or 0)
    return TraceTotal(
        name=stage_name(stage),
        count=stage.waits,
        ms=_ms(seconds),
        share=seconds / timeline.window_s,
    )


def _sync(point: SyncPoint, window_s: float) -> TraceTotal:
    return TraceTotal(
        name=_name(f"{point.call} in {point.operator}" if point.operator else point.call),
        count=point.count,
        ms=_ms(point.seconds),
        share=point.seconds / window_s,
        place=_place(point.frame),
    )


def _gap(gap: IdleGap) -> TraceGap:
    activity = _HOST_PHASES.get(gap.phase, gap.phase)
    if gap.host_span and not gap.host_span.startswith("enumerate(DataLoader)"):
        activity += f": {_name(gap.host_span)}"
    return TraceGap(
        start_ms=_ms(gap.start_s),
        ms=_ms(gap.seconds),
        step=gap.step,
        host_activity=activity,
        place=_place(gap.frame),
    )
