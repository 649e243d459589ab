"""Adds what a tuning showed to the diagnosis."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.diagnosis.libraries.dataloader import PERSISTENCE_RISK
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.causes import OUTSIDE_THE_PIPELINE
from stoker.advisor.judging.fixes import FixKind, Need, worker_needs
from stoker.advisor.proving.conclusion import load_gaps, proven_item, summary_of
from stoker.advisor.proving.diffs import removed_lines
from stoker.advisor.report.schema import Finding, PlanItem, Report
from stoker.advisor.report.text import place
from stoker.advisor.report.tuning import Tuning
from stoker.advisor.tuning.search import CEILING_SHARE
from stoker.advisor.tuning.state import SettingsSearch, TuningResult
from stoker.advisor.tuning.trial_runner import pooled
from stoker.advisor.units import counted, duration, in_ms
from stoker.tools.job.command import Command


def conclude(
    report: Report, tuning: Tuning, job: JobProfile, found: TuningResult, command: Command
) -> Report:
    proof, search = found.proof, found.settings
    is_improved = found.result == "improved"
    ceiling_s = pooled(search.runner.ceilings).step_s if search and search.runner.ceilings else None
    if not search and report.steps and report.steps.mean_ms and not job.pipeline:
        ceiling_s = report.steps.mean_ms / 1000 * (1 - job.losses["input"])
    if is_improved and found.best and found.best.evidence:  # the rest was advice on the old code
        changed = found.changed_report or replace(report, plan=[], request=None)
        further = [item for item in changed.plan if item.kind != FixKind.KEEP_THE_PIPELINE]
        report = replace(report, plan=further, request=changed.request)
    if proof and proof.first_epoch_speedup:  # the diagnosis is of the first epoch
        report = replace(report, predictions=None, plan=[])
    tuning = replace(
        tuning,
        result=found.result,
        launches=tuning.launches + found.launches,
        baseline_ms=proof and proof.baseline_ms,
        tuned_ms=proof and proof.patched_ms,
        speedup=proof.speedup if proof and is_improved else None,
        speedup_interval=proof and proof.speedup_interval,
        first_epoch_speedup=proof and proof.first_epoch_speedup,
        outside_the_diff=found.best.by_hand if found.best and is_improved else [],
        trials=found.trials,
    )
    ceiling = f" With free input a step takes {duration(ceiling_s)}." if ceiling_s else ""
    return replace(
        report,
        summary=f"{report.summary} {_summary(found, job)}{ceiling}",
        ceiling_ms=in_ms(ceiling_s),
        tuning=_with_trials_figures(tuning, search) if search else tuning,
        proof=proof,
        findings=_explained(report, found, command.cwd),
        plan=list(_plan(report.plan, found, command)),
        gaps=[*load_gaps(found.trials, job.cores.for_job), *_gaps(found), *report.gaps],
    )


def finding_in_code(report: Report, diff: str, folder: Path) -> Finding | None:
    """Returns the finding on a line that the diff rewrites, or else the pipeline's first."""
    loaders = [loader.location for loader in report.loaders]
    found = [each for each in report.findings if each.location and each.location not in loaders]
    rewritten = removed_lines(diff, folder)
    mended = [f for f in found if f.location and (f.location.file, f.location.line) in rewritten]
    in_pipeline = [each for each in found if each.cause not in OUTSIDE_THE_PIPELINE]
    return next(iter(mended or in_pipeline or found), None)


def _explained(report: Report, found: TuningResult, folder: Path) -> list[Finding]:
    """Returns the findings, with the study's evidence on the code's own fault.

    Where a rewrite mends that fault, it comes first, and says why its line is slow.
    """
    reasons = found.best.evidence if found.best else []
    diff = found.best.change.diff(folder) if found.best and reasons else None
    guilty = finding_in_code(report, diff or "", folder)
    if guilty is None:
        return report.findings
    lines = [*reasons, guilty.summary, *found.evidence, *guilty.evidence]
    explained = replace(guilty, summary=lines[0], evidence=lines[1:])
    findings = [explained if each is guilty else each for each in report.findings]
    return sorted(findings, key=lambda f: not (f.is_urgent or (reasons and f is explained)))


def _with_trials_figures(tuning: Tuning, search: SettingsSearch) -> Tuning:
    runner, caches = search.runner, search.caches
    baseline = runner.timed_settings.get(runner.baseline)
    return replace(
        tuning,
        baseline_ms=tuning.baseline_ms or in_ms(baseline and baseline.step_s),
        warm_batch_ms=in_ms(caches.warm.wall_s if caches and caches.warm else None),
        cold_batch_ms=in_ms(caches.cold.wall_s if caches and caches.cold else None),
        between_epochs_ms=in_ms(runner.between_epochs_s),
    )


def _summary(found: TuningResult, job: JobProfile) -> str:
    proof = found.proof
    if found.result == "at_ceiling":
        return f"It is within {CEILING_SHARE:.0%} of its ceiling: change no loader setting."
    if found.result == "inconclusive":
        return f"The tuning is inconclusive. {found.why_inconclusive}"
    if not (proof and proof.speedup):
        return "No change that was tried is faster on the same samples."
    summary = summary_of(proof, job.cores.for_job)
    return f"Change nothing. {summary}" if found.result == "no_gain" else summary


def _plan(advice: list[PlanItem], found: TuningResult, command: Command) -> Iterator[PlanItem]:
    best, search = found.best, found.settings
    if best and found.proof and found.result == "improved":
        yield proven_item(best.item, best.change, found.proof, command)
        if found.further:
            yield found.further
    elif best and found.rough_speedup:
        has_command = best.change.words or best.change.variables
        yield replace(
            best.item,
            action=f"Unproven: {best.item.action} It ran {found.rough_speedup:.1f}x as fast in a "
            "short trial, and its proof did not finish.",
            command=shlex.join(best.change.command(command).shown) if has_command else None,
        )
    if search:
        yield from _warnings(search, found)
    if found.advice:
        yield found.advice
        # It takes the place of the stock advice on the same guide.
        advice = [item for item in advice if item.settings or item.guides != found.advice.guides]
    # Trials take the place of predictions, unless they came to nothing for want of time.
    has_doubt = search and (search.runner.doubt or search.is_overridden)
    is_untried = found.result == "inconclusive" and not (best or has_doubt)
    for item in advice:
        if is_untried or not (item.settings or Need.WORKERS in item.needs):
            yield item


def _warnings(search: SettingsSearch, found: TuningResult) -> Iterator[PlanItem]:
    """Yields the settings that change the samples, or that gain only on a condition."""
    runner, winner, where = search.runner, search.winner, place(search.pipeline.location)
    if runner.doubt:
        count, doubt = runner.doubt
        yield PlanItem(
            action=f"Do not give the loader at {where} {counted(count, 'worker')} yet. {doubt.why}",
            same_data=doubt.status,
            guides=["iterable-sharding" if search.pipeline.loader.iterable else "num-workers"],
        )
    if not winner:
        return
    if found.proof and (found.proof.first_epoch_speedup or 0) > 1 and found.result == "no_gain":
        yield PlanItem(
            action=f"Only if the job runs one epoch, or its cache holds little of the data, try "
            f"{winner.label(runner.baseline)} for the loader at {where}.",
            risk="That is faster on fresh samples alone. Each worker has a cache of its own, and "
            "loses it at the end of an epoch unless it persists.",
            guides=["num-workers"],
            needs=worker_needs(runner.baseline.num_workers, winner.num_workers),
        )
    elif search.wants_persistence and runner.between_epochs and not winner.persistent_workers:
        workers = "" if winner.num_workers else "workers and "
        yield PlanItem(
            action=f"Epochs are short, so {workers}persistent_workers=True at {where} may gain "
            "more. Add it only if the job changes nothing that the workers read once it trains. "
            f"{runner.between_epochs.why}",
            settings={"persistent_workers": True} if winner.num_workers else {},
            risk=PERSISTENCE_RISK,
            guides=["persistent-workers"],
            needs=[] if winner.num_workers else [Need.WORKERS],
        )


def _gaps(found: TuningResult) -> Iterator[str]:
    yield from found.gaps
    if not (search := found.settings):
        return
    if search.was_cut_short and found.result == "improved":
        yield "The search was cut short, to leave time for the proof. Raise --budget."
    if search.caches and not search.caches.cold:
        yield "Cold loading was not measured: no batch could be made to come from a local disk."
    if search.pipeline.loader.iterable and search.winner:
        yield "Each trial read the start of the stream, so later ones may have found it cached."
