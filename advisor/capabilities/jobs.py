"""Measuring a live job."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.jobs import AttachArguments, RunArguments
from stoker.advisor.diagnosis import sections
from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.rules import hang
from stoker.advisor.folders import state_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.units import counted, duration
from stoker.advisor.views.job import stack_lines
from stoker.tools.evidence.job import JobEvidence, Silence
from stoker.tools.job.attach import watch_from_outside
from stoker.tools.job.command import Command
from stoker.tools.job.heartbeats import Heartbeat
from stoker.tools.job.recording import recording_folder
from stoker.tools.job.watch import Limits, Observer, watch
from stoker.tools.job.watchdog import job_watchdog


def run(arguments: RunArguments, context: Context) -> Report:
    command = Command.parse(arguments.command, arguments.cwd)
    patience_s = min(hang.DEFAULT_PATIENCE_S, (arguments.seconds or float("inf")) / 2)
    limits = Limits(arguments.seconds, arguments.steps, arguments.hang_after or patience_s)
    return _reported(_watch(command, limits, context), "run", arguments.gpu_price)


def attach(arguments: AttachArguments, context: Context) -> Report:
    def on_time(elapsed_s: float) -> None:
        context.progress(Progress(f"Watching: {elapsed_s:.0f} of {arguments.seconds:g} s"))

    evidence = watch_from_outside(arguments.pid, arguments.seconds, on_time, context.cancelled)
    return _reported(evidence, "attach")


def _reported(evidence: JobEvidence, command: str, gpu_price: float | None = None) -> Report:
    return saved.save(judge(evidence, command, gpu_price), evidence)


def _watch(command: Command, limits: Limits, context: Context) -> JobEvidence:
    def report_if_hung(silence: Silence) -> bool:
        found = hang.explain(silence)
        if found:
            lines = [
                f"The job seems to hang. {found.finding.summary}",
                *(item.action for item in found.remedies),
                *stack_lines(sections.stacks(silence), str(command.cwd)),
            ]
            context.progress(Progress("\n".join(lines), alert=True))
        return found is not None

    def start_watchdog(pid: int) -> None:
        if limits.may_end_job(context.shares_terminal):
            stack.enter_context(job_watchdog(pid, folder, hang.is_saving))

    @cache  # once for each file
    def say_waiting(path: str) -> None:
        context.progress(Progress(f"Stopping once the job has written {path}", alert=True))

    observer = Observer(
        on_heartbeats=lambda elapsed_s, pulses: context.progress(
            Progress(_live(elapsed_s, pulses))
        ),
        report_if_hung=report_if_hung,
        is_saving=hang.is_saving,
        cancelled=context.cancelled,
        on_start=start_watchdog,
        on_waiting=say_waiting,
    )
    gaps: list[str] = []
    # Under the home folder, which a cluster's nodes usually share.
    with recording_folder(state_folder() / "recordings", gaps) as folder, ExitStack() as stack:
        evidence = watch(command, limits, observer, folder, context.shares_terminal)
    return replace(evidence, gaps=[*gaps, *evidence.gaps])


def _live(elapsed_s: float, pulses: Sequence[Heartbeat]) -> str:
    pulse = max(pulses, key=lambda each: each.wait_share or 0, default=None)
    if pulse is None or not pulse.steps:
        return f"{elapsed_s:.0f} s: {'warming up' if pulse else 'waiting for the first batch'}"
    wait = "" if pulse.wait_share is None else f", {pulse.wait_share:.0%} waiting for data"
    step = duration(pulse.seconds / pulse.steps)
    return f"{elapsed_s:.0f} s: {counted(pulse.steps, 'step')}, {step} each{wait}"
