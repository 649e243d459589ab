"""`stoker tune`, `stoker apply`, and the demo that shows them off."""

import importlib.util
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor import demo as demo_package
from stoker.advisor.capabilities.base import Arguments, Context, NewRun, Progress
from stoker.advisor.capabilities.catalog.tuning import ApplyArguments, TuneArguments
from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.predictions import with_proven
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rules.gpu_preprocessing import after_tuning
from stoker.advisor.judging.fixes import Need
from stoker.advisor.report import saved
from stoker.advisor.report.saved import proven_diff
from stoker.advisor.report.schema import Report
from stoker.advisor.report.tuning import Tuning
from stoker.advisor.tuning import first_look
from stoker.advisor.tuning.conclusion import conclude
from stoker.advisor.tuning.diffs import apply_diff
from stoker.advisor.tuning.tuner import Terms, try_changes
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.job.command import Command
from stoker.tools.job.watchdog import sandbox_folder
from stoker.tools.trials.launch import is_blocked_write, last_error
from stoker.tools.trials.sandbox import SEVERAL_NODES, Sandbox

_NO_MORE_WORKERS = "More workers were not tried, as you ruled them out."


def tune(arguments: TuneArguments, context: Context) -> NewRun:
    command = Command.parse(arguments.command, arguments.cwd)
    servers = tuple(filter(None, map(str.strip, (arguments.allow_server or "").split(","))))
    with sandbox_folder() as scratch:
        sandbox = Sandbox.choose(
            command, arguments.isolation, arguments.allow_remote, scratch, servers
        )
        report, evidence = _tuned(sandbox, arguments, context)
    if arguments.apply and not context.cancelled.is_set():
        report = _applied(report, command.cwd)
    return NewRun(report, evidence)


def apply(arguments: ApplyArguments, context: Context) -> Report:
    report = saved.load(arguments.id)
    folder, diff = proven_diff(report)
    return Report(command="apply", summary=_what_changed(apply_diff(diff, folder), report.tuning))


def demo(_: Arguments, context: Context) -> NewRun:
    if importlib.util.find_spec("torch") is None:
        raise StokerError("The demo trains a model, so it needs torch: pip install torch")
    from stoker.advisor.demo.photos import write_photos

    with sandbox_folder() as scratch:
        photos = scratch / "photos"
        photos.mkdir()
        context.progress(Progress("Writing JPEG files"))
        write_photos(photos)
        source = Path(demo_package.__file__).parent
        command = Command([sys.executable, "train.py", str(photos)], source)
        try:
            sandbox = Sandbox.choose(command, None, False, scratch)
        except StokerError:  # this job writes nothing, and reaches no server
            sandbox = Sandbox.choose(command, "none", True, scratch)
        report, evidence = _tuned(sandbox, TuneArguments(""), context)
    return NewRun(replace(report, command="demo"), evidence)


def _tuned(
    sandbox: Sandbox, arguments: TuneArguments, context: Context
) -> tuple[Report, JobEvidence]:
    started_s = time.monotonic()
    terms = Terms(
        deadline_s=started_s + arguments.budget,
        may_reorder=arguments.allow_reorder,
        is_cancelled=context.cancelled.is_set,
        say=lambda text: context.progress(
            Progress(f"{time.monotonic() - started_s:.0f} s: {text}")
        ),
        fixed=context.fixed,
    )
    evidence = first_look.look(sandbox, terms)
    refusal = sandbox.refusal()
    job = JobProfile(evidence)
    if job.ranks and len(job.all_ranks) < job.world_size:
        raise UsageError(SEVERAL_NODES)
    report = judge_profile(job, "tune", arguments.gpu_price)
    # Trials take the place of predictions, and nothing untried is proposed beside them.
    plan = [item for item in report.plan if not (item.settings or Need.WORKERS in item.needs)]
    report = replace(report, plan=plan, gaps=[*report.gaps, *sandbox.not_covered])
    tuning = Tuning(result="inconclusive", isolation=sandbox.isolation, seconds=0, launches=1)
    pipeline = job.pipeline if job.has_every_rank and report.verdict != "hang" else None
    if pipeline and not context.cancelled.is_set():
        causes = {finding.cause for finding in report.findings}
        findings = try_changes(sandbox, job, pipeline, causes, terms)
        report = conclude(report, tuning, job, pipeline, findings)
        tuning = report.tuning or tuning
        if Need.WORKERS in context.fixed:
            report = replace(report, gaps=[_NO_MORE_WORKERS, *report.gaps])
        predictions = with_proven(report.predictions, tuning.speedup)
        report = replace(after_tuning(report), predictions=predictions)
    else:
        report = _untried(report, refusal, out_of_time=time.monotonic() > terms.deadline_s)
    tuning = replace(tuning, seconds=round(time.monotonic() - started_s, 1))
    return replace(report, tuning=tuning), evidence


def _untried(report: Report, refusal: str | None, out_of_time: bool) -> Report:
    assert report.job
    error = last_error(report.job.output_tail or "") or ""
    if refusal:
        return replace(report, summary="Nothing was tried.", failures=[refusal], gaps=[])
    if report.job.exit_status and is_blocked_write(error):
        advice = (
            f"The job failed in the sandbox: {error.rstrip('.')}. If it was writing there, point "
            "its output at a folder below the working one."
        )
        return replace(report, failures=[advice])
    if report.job.exit_status or report.verdict == "hang":
        return replace(report, failures=["Nothing was tried: the job must run first."])
    if report.breakdown and not report.loaders:
        return replace(report, summary=f"{report.summary} It has no DataLoader to tune.")
    if out_of_time:
        why = "The tuning is inconclusive. The time ran out before the job trained: raise --budget."
        return replace(report, summary=why, gaps=report.gaps[1:])
    return replace(report, failures=["Nothing was tried: too little training was seen."])


def _applied(report: Report, folder: Path) -> Report:
    assert report.tuning
    diff = report.plan[0].diff if report.plan else None
    if not diff:
        return replace(report, summary=f"{report.summary} No file was changed: there is no diff.")
    try:
        names = apply_diff(diff, folder)
    except StokerError as error:
        return replace(report, failures=[str(error)])
    return replace(
        report,
        summary=f"{report.summary} {_what_changed(names, report.tuning)}",
        tuning=replace(report.tuning, changed_files=names),
    )


def _what_changed(names: list[str], tuning: Tuning | None) -> str:
    sentences = [f"Changed {', '.join(names)}."]
    if tuning and tuning.outside_the_diff:
        sentences += ["The gain also needs this:", *tuning.outside_the_diff]
    return " ".join(sentences)
