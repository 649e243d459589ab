"""`stoker run`, `attach`, `gpu` and `probe export`: measure a live job, or its GPUs."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, NewRun, Progress, full_path
from stoker.advisor.capabilities.catalog.jobs import (
    AttachArguments,
    ExportArguments,
    GpuArguments,
    RunArguments,
)
from stoker.advisor.diagnosis import sections
from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rules import hang
from stoker.advisor.folders import recordings_folder
from stoker.advisor.report.gate import gated
from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.advisor.report.schema import Report
from stoker.advisor.units import counted, duration
from stoker.advisor.views.job import stack_lines
from stoker.tools.evidence.job import JobEvidence, Pace, Silence
from stoker.tools.gpu.sampler import GpuSampler
from stoker.tools.job.attach import watch_from_outside
from stoker.tools.job.command import Command, export_probe
from stoker.tools.job.heartbeats import Heartbeat
from stoker.tools.job.pace import PaceRecorder
from stoker.tools.job.recording import recording_folder
from stoker.tools.job.trackers import Tracker
from stoker.tools.job.watch import Limits, Observer, watch
from stoker.tools.job.watchdog import job_watchdog

# Without persistence mode, the driver takes seconds to wake each GPU.
_DRIVER_TIMEOUT_S = 30.0
_CANCEL_CHECK_S = 0.1
_PROGRESS_EVERY_S = 1.0


def run(arguments: RunArguments, context: Context) -> NewRun:
    command = Command.parse(arguments.command, arguments.cwd)
    patience_s = min(hang.DEFAULT_PATIENCE_S, (arguments.seconds or float("inf")) / 2)
    limits = Limits(arguments.seconds, arguments.steps, arguments.hang_after or patience_s)
    gaps: list[str] = []
    with _tracking(arguments, context, gaps) as on_pace:
        evidence = _watch(command, limits, context, on_pace)
    evidence = replace(evidence, gaps=[*gaps, *evidence.gaps])
    report = judge(evidence, "run", arguments.gpu_price)
    if any(item.settings for item in report.plan):
        # It reads the job's source, with a parser that is slow to import.
        from stoker.advisor.tuning.loader_settings import in_users_terms

        report = in_users_terms(report, JobProfile(evidence))
    return NewRun(gated(report, arguments.max_input_wait), evidence)


def attach(arguments: AttachArguments, context: Context) -> NewRun:
    def on_time(elapsed_s: float) -> None:
        context.say(f"Watching: {elapsed_s:.0f} of {arguments.seconds:g} s")

    evidence = watch_from_outside(arguments.pid, arguments.seconds, on_time, context.cancelled)
    return NewRun(judge(evidence, "attach"), evidence)


@contextmanager
def _tracking(
    arguments: RunArguments, context: Context, gaps: list[str]
) -> Iterator[Callable[[Pace], None]]:
    """Yields what takes the job's pace. A tracker's failure is only said, and added to `gaps`."""

    def on_failure(problem: str) -> None:
        gaps.append(problem)
        context.say(problem, alert=True)

    if not arguments.track:
        yield lambda _: None
        return
    folder = arguments.track_dir and full_path(arguments.track_dir)
    with closing(Tracker(arguments.track, folder, on_failure)) as tracker:
        yield tracker.add


def _watch(
    command: Command, limits: Limits, context: Context, on_pace: Callable[[Pace], None]
) -> JobEvidence:
    def report_if_hung(silence: Silence) -> bool:
        found = hang.explain(silence)
        if found:
            lines = [
                f"The job seems to hang. {found.finding.summary}",
                *(item.action for item in found.remedies),
                *stack_lines(sections.stacks(silence), str(command.cwd)),
            ]
            context.say("\n".join(lines), alert=True)
        return found is not None

    def start_watchdog(pid: int) -> None:
        if limits.may_end_job(context.shares_terminal):
            stack.enter_context(job_watchdog(pid, folder, hang.is_saving))

    @cache  # once for each file
    def say_waiting(path: str) -> None:
        context.say(f"Stopping once the job has written {path}", alert=True)

    def on_heartbeats(elapsed_s: float, heartbeats: Sequence[Heartbeat]) -> None:
        pace.heartbeats = heartbeats or pace.heartbeats
        context.progress(_live(elapsed_s, heartbeats))

    gaps: list[str] = []
    with recording_folder(recordings_folder(), gaps) as folder, ExitStack() as stack:
        pace = PaceRecorder(folder, on_pace)
        observer = Observer(
            on_heartbeats=on_heartbeats,
            report_if_hung=report_if_hung,
            is_saving=hang.is_saving,
            cancelled=context.cancelled,
            on_start=start_watchdog,
            on_waiting=say_waiting,
            on_gpus=pace.record_if_due,
        )
        evidence = watch(command, limits, observer, folder, context.shares_terminal)
        pace.record()
    return replace(evidence, gaps=[*gaps, *evidence.gaps])


def _live(elapsed_s: float, heartbeats: Sequence[Heartbeat]) -> Progress:
    """Returns every rank's heartbeat, with a line about the rank that waits most."""
    starved = max(heartbeats, key=lambda each: each.wait_share or 0, default=None)
    state = "warming up" if starved else "waiting for the first batch"
    if starved and starved.steps:
        state = (
            f"{counted(starved.steps, 'step')}, {duration(starved.seconds / starved.steps)} each"
        )
        if starved.wait_share is not None:
            state += f", {starved.wait_share:.0%} waiting for data"
    return Progress(f"{elapsed_s:.0f} s: {state}", heartbeats=tuple(heartbeats))


def sample_gpus(arguments: GpuArguments, context: Context) -> Report:
    context.say("Looking for GPUs")
    with GpuSampler() as sampler:
        _wait_for_driver(sampler, context)
        began_s = time.monotonic()
        if sampler.evidence().devices:
            _wait_while_sampling(arguments.seconds, context)
        sampled_s = time.monotonic() - began_s
    evidence = sampler.evidence()
    gpus = [summarize_gpu(record) for record in evidence.devices]
    return Report(
        command="gpu", summary=_gpu_summary(gpus, sampled_s), gpus=gpus, gaps=evidence.gaps
    )


def _wait_for_driver(sampler: GpuSampler, context: Context) -> None:
    deadline_s = time.monotonic() + _DRIVER_TIMEOUT_S
    while not sampler.wait_until_settled(_CANCEL_CHECK_S):
        if context.cancelled.is_set() or time.monotonic() > deadline_s:
            return


def _wait_while_sampling(seconds: float, context: Context) -> None:
    deadline_s = time.monotonic() + seconds
    while (left_s := deadline_s - time.monotonic()) > 0:
        context.say(f"Sampling GPUs: {seconds - left_s:.0f} of {seconds:g} s")
        if context.cancelled.wait(min(left_s, _PROGRESS_EVERY_S)):
            return


def _gpu_summary(gpus: Sequence[Gpu], sampled_s: float) -> str:
    if not gpus:
        return "No GPU could be measured."
    shares = {gpu.index: gpu.utilization_share for gpu in gpus if gpu.utilization_share is not None}
    if not shares:
        clauses = ["GPU utilization could not be measured"]
    elif len(shares) == 1:
        [(index, share)] = shares.items()
        clauses = [f"GPU {index} was busy {share:.0%} of the time"]
    else:
        mean = sum(shares.values()) / len(shares)
        clauses = [
            f"{len(shares)} GPUs were busy {mean:.0%} of the time on average "
            f"({min(shares.values()):.0%} to {max(shares.values()):.0%})"
        ]
    if throttled := sum(bool(gpu.throttle_shares) for gpu in gpus):
        clauses.append(f"{throttled} {'GPU was' if throttled == 1 else 'GPUs were'} throttled")
    return f"Over {sampled_s:.1f} s, {', and '.join(clauses)}."


def export(arguments: ExportArguments, context: Context) -> Report:
    folder = Path(full_path(arguments.folder))
    variables = export_probe(folder)
    lines = [
        "Wrote the probe. Put its wrapper before the job's command:",
        f"  {shlex.quote(str(folder / 'watch'))} python train.py",
        "or set these for the job, keeping what PYTHONPATH already holds:",
        *(f"  {name}={shlex.quote(value)}" for name, value in variables.items()),
        "Then, during the job or after it:",
        f"  stoker analyze {shlex.quote(str(folder / 'recordings'))}",
        "In a notebook, run this once, and then start a training cell with %%stoker:",
        f"  %run {shlex.quote(str(folder / 'notebook.py'))}",
    ]
    return Report(command="probe export", summary="\n".join(lines))
