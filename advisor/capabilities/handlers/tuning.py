"""`stoker tune`, and the demo that shows it off."""

import importlib.util
import sys
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor import demo as demo_package
from stoker.advisor.capabilities.base import Arguments, Context, NewRun, Progress
from stoker.advisor.capabilities.catalog.tuning import TuneArguments
from stoker.advisor.capabilities.handlers.proving import limits_for, sandbox_for, what_changed
from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.predictions import with_proven
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rules.gpu_preprocessing import after_tuning
from stoker.advisor.judging.fixes import Need
from stoker.advisor.proving.diffs import apply_diff
from stoker.advisor.proving.look import look
from stoker.advisor.report.saved import tuned_diff
from stoker.advisor.report.schema import Report
from stoker.advisor.report.tuning import Tuning
from stoker.advisor.tuning.conclusion import conclude
from stoker.advisor.tuning.loader_settings import in_users_terms
from stoker.advisor.tuning.state import TuningState
from stoker.advisor.tuning.tuner import Tuner
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.job.command import Command
from stoker.tools.job.watchdog import sandbox_folder
from stoker.tools.trials.launch import is_blocked_write, last_error
from stoker.tools.trials.sandbox import SEVERAL_NODES, Sandbox

_NO_MORE_WORKERS = "More workers were not tried, as you ruled them out."


def tune(arguments: TuneArguments, context: Context) -> NewRun:
    with sandbox_for(arguments) as sandbox:
        report, evidence = _tuned(sandbox, arguments, context)
    if arguments.apply and not context.cancelled.is_set():
        report = _applied(report, sandbox.command.cwd)
    return NewRun(report, evidence)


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
    limits = limits_for(arguments, context)
    evidence = look(sandbox, limits, "as it is")
    refusal = sandbox.refusal()
    job = JobProfile(evidence)
    if job.library.name == "tf.data" or (job.is_tensorflow and not (job.ranks and job.pipeline)):
        raise StokerError(
            "`stoker tune` tunes only PyTorch jobs, and this one uses TensorFlow. "
            "`stoker run -- COMMAND` measures it, and names the tf.data stage to change."
        )
    if job.ranks and len(job.all_ranks) < job.world_size:
        raise UsageError(SEVERAL_NODES)
    report = in_users_terms(judge_profile(job, "tune", arguments.gpu_price), job)
    report = replace(report, gaps=[*report.gaps, *sandbox.not_covered])
    tuning = Tuning(result="inconclusive", isolation=sandbox.isolation, seconds=0, launches=1)
    can_try = job.ranks and job.has_every_rank and report.verdict != "hang"
    if can_try and not context.cancelled.is_set():
        state = TuningState(sandbox, limits, job, report)
        found = Tuner(state, arguments.allow_reorder, context.fixed).tune()
        report = conclude(report, tuning, job, found, sandbox.command)
        tuning = report.tuning or tuning
        if Need.WORKERS in context.fixed:
            report = replace(report, gaps=[_NO_MORE_WORKERS, *report.gaps])
        predictions = with_proven(report.predictions, tuning.speedup)
        report = replace(after_tuning(report), predictions=predictions)
    else:
        report = _untried(report, refusal, out_of_time=limits.left_s <= 0)
    return replace(report, tuning=replace(tuning, seconds=round(limits.spent_s, 1))), evidence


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
    if out_of_time:
        why = "The tuning is inconclusive. The time ran out before the job trained: raise --budget."
        return replace(report, summary=why, gaps=report.gaps[1:])
    return replace(report, failures=["Nothing was tried: too little training was seen."])


def _applied(report: Report, folder: Path) -> Report:
    assert report.tuning
    diff = tuned_diff(report)
    if not diff:
        return replace(report, summary=f"{report.summary} No file was changed: there is no diff.")
    try:
        names = apply_diff(diff, folder)
    except StokerError as error:
        return replace(report, failures=[str(error)])
    return replace(
        report,
        summary=f"{report.summary} {what_changed(names, report)}",
        tuning=replace(report.tuning, changed_files=names),
    )
