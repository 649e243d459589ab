"""Adds what the trials showed to the diagnosis."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.diagnosis.libraries.dataloader import (
    PERSISTENCE_RISK,
    RANDOM_STREAMS_RISK,
    spell,
)
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.fixes import Need, worker_needs
from stoker.advisor.report.schema import PlanItem, Report
from stoker.advisor.report.text import place
from stoker.advisor.report.tuning import Trial, Tuning
from stoker.advisor.tuning.bench import pooled
from stoker.advisor.tuning.confirm import Gain
from stoker.advisor.tuning.handover import Handover
from stoker.advisor.tuning.search import CEILING_SHARE, LEAST_GAIN_SHARE
from stoker.advisor.tuning.setups import POOL_VARIABLES, Setup
from stoker.advisor.tuning.tuner import Findings
from stoker.advisor.units import counted, duration, in_ms

_DISTURBING_SHARE = 0.15
_GUIDES = {
    "num_workers": "num-workers",
    "prefetch_factor": "prefetch",
    "persistent_workers": "persistent-workers",
    "pin_memory": "pin-memory",
    "in_order": "prefetch",
    "torch_threads": "thread-pools",
    "pool_threads": "thread-pools",
}


def conclude(
    report: Report, tuning: Tuning, job: JobProfile, pipeline: Pipeline, findings: Findings
) -> Report:
    bench, gain = findings.bench, findings.gains[-1] if findings.gains else None
    baseline = bench.timed_setups.get(bench.baseline)
    ceiling_s = pooled(bench.ceilings).step_s if bench.ceilings else None
    proven = gain if findings.result == "improved" else None
    plan = []
    by_hand: list[str] = []
    if proven and findings.winner:
        item, by_hand = _proven_item(report, job, pipeline, findings, findings.winner, proven)
        plan.append(item)
    if bench.doubt:
        count, doubt = bench.doubt
        action = (
            f"Do not give the loader at {place(pipeline.location)} {counted(count, 'worker')} yet."
        )
        guide = "iterable-sharding" if pipeline.loader.iterable else "num-workers"
        plan.append(
            PlanItem(action=f"{action} {doubt.why}", same_data=doubt.status, guides=[guide])
        )
    plan += _offered_apart(findings, pipeline)
    warm, cold = (findings.caches.warm, findings.caches.cold) if findings.caches else (None, None)
    tuning = replace(
        tuning,
        result=findings.result,
        launches=tuning.launches + findings.launches,
        baseline_ms=in_ms(gain.baseline_s if gain else baseline and baseline.step_s),
        tuned_ms=in_ms(gain and gain.tuned_s),
        speedup=proven and round(proven.speedup, 2),
        speedup_interval=gain and (round(gain.low, 3), round(gain.high, 3)),
        first_epoch_speedup=findings.first_epoch and round(findings.first_epoch.speedup, 2),
        warm_batch_ms=in_ms(warm.wall_s if warm else None),
        cold_batch_ms=in_ms(cold.wall_s if cold else None),
        between_epochs_ms=in_ms(bench.between_epochs_s),
        outside_the_diff=by_hand,
        trials=bench.trials,
    )
    is_doubtful = proof_was_disturbed(bench.trials, job.cores.for_job)
    return replace(
        report,
        summary=f"{report.summary} {_summary(findings, gain, ceiling_s, is_doubtful)}",
        ceiling_ms=in_ms(ceiling_s),
        tuning=tuning,
        # They rest on the first epoch.
        predictions=None if findings.first_epoch else report.predictions,
        plan=plan + ([] if findings.first_epoch and not proven else report.plan),
        gaps=[*_gaps(job, pipeline, findings), *report.gaps],
    )


def proof_was_disturbed(trials: Sequence[Trial], cores: float) -> bool:
    loads = _loads([trial for trial in trials if trial.stage == "confirm"])
    return bool(loads) and statistics.median(loads) > _DISTURBING_SHARE * cores


def _loads(trials: Sequence[Trial]) -> list[float]:
    return [t.other_programs_cores for t in trials if t.other_programs_cores is not None]


def _summary(
    findings: Findings, gain: Gain | None, ceiling_s: float | None, is_doubtful: bool
) -> str:
    ceiling = f" With free input a step takes {duration(ceiling_s)}." if ceiling_s else ""
    if findings.result == "at_ceiling":
        return (
            f"It is within {CEILING_SHARE:.0%} of its ceiling: change no loader setting.{ceiling}"
        )
    if findings.result == "inconclusive":
        return f"The tuning is inconclusive. {findings.why_inconclusive}{ceiling}"
    if gain is None:
        return f"No setting that keeps its samples makes it faster.{ceiling}"
    interval = f"95% interval {gain.low:.2f} to {gain.high:.2f}"
    if findings.first_epoch:
        ceiling = (
            f" Its samples are cached once read, so that is of the epochs after the first.{ceiling}"
        )
    if findings.result == "no_gain" and gain.high < 1:
        slower = f"{1 / gain.speedup:.1f} times as long"
        return f"Change nothing: with the best setting found, a step takes {slower}.{ceiling}"
    if findings.result == "no_gain":
        return f"The best setting's gain is within noise ({interval}), so there is none.{ceiling}"
    if gain.between_epochs_s > LEAST_GAIN_SHARE * gain.tuned_s:
        ceiling = f" That gain counts the time between epochs, which stays.{ceiling}"
    measured = (
        f"{gain.speedup:.2f}x as fast ({interval}), from {duration(gain.baseline_s)} a step to "
        f"{duration(gain.tuned_s)}."
    )
    if is_doubtful:
        return (
            f"Measured beside other programs: {measured} On a quiet machine the gain may be "
            f"smaller, or none.{ceiling}"
        )
    return f"Proven: {measured}{ceiling}"


def _offered_apart(findings: Findings, pipeline: Pipeline) -> Iterator[PlanItem]:
    """Yields the changes that gain only on a condition which no trial can check."""
    bench, winner, where = findings.bench, findings.winner, place(pipeline.location)
    if not winner:
        return
    if findings.first_epoch and findings.result == "no_gain":
        yield PlanItem(
            action=f"Only if the job runs one epoch, or its cache holds little of the data, try "
            f"{winner.label(bench.baseline)} for the loader at {where}.",
            risk="That is faster on fresh samples alone. Each worker has a cache of its own, and "
            "loses it at the end of an epoch unless it persists.",
            guides=["num-workers"],
            needs=worker_needs(bench.baseline.num_workers, winner.num_workers),
        )
    elif findings.wants_persistence and bench.between_epochs and not winner.persistent_workers:
        workers = "" if winner.num_workers else "workers and "
        yield PlanItem(
            action=f"Epochs are short, so {workers}persistent_workers=True at {where} may gain "
            "more. Add it only if the job changes nothing that the workers read once it trains. "
            f"{bench.between_epochs.why}",
            settings={"persistent_workers": True} if winner.num_workers else {},
            risk=PERSISTENCE_RISK,
            guides=["persistent-workers"],
            needs=[] if winner.num_workers else [Need.WORKERS],
        )


def _proven_item(
    report: Report,
    job: JobProfile,
    pipeline: Pipeline,
    findings: Findings,
    winner: Setup,
    gain: Gain,
) -> tuple[PlanItem, list[str]]:
    """Also returns the part of the action that the diff does not cover."""
    bench, launch = findings.bench, job.evidence.launch
    assert launch
    changes = winner.changes_from(bench.baseline)
    settings = winner.loader_changes_from(bench.baseline)
    built_at = pipeline.rank.trainer.resolve(pipeline.loader.built_at)
    handover = Handover(launch.command, Path(launch.cwd))
    if bench.builds_other_streams and "num_workers" in settings:
        handover.instructions.append(
            "Set it for the training loader alone: that line also builds one over a stream, "
            "whose samples more workers may repeat."
        )
    else:
        handover.set_on_loader(built_at, settings)
    sentences = [f"Use {spell(settings)} for the loader at {place(pipeline.location)}."]
    sentences = sentences if settings else []
    if "torch_threads" in changes:
        handover.set_threads(winner.torch_threads, bench.threads_set_at, built_at)
        sentences.append(f"Give torch {counted(winner.torch_threads, 'thread')}.")
    if "pool_threads" in changes:
        variables = " ".join(f"{name}=1" for name in POOL_VARIABLES)
        handover.instructions.append(f"Set {variables} in the job's environment.")
    is_shared = sum(loader.location == pipeline.location for loader in report.loaders) > 1
    item = PlanItem(
        action=" ".join([*sentences, *handover.instructions]),
        settings=dict(settings),
        speedup=round(gain.speedup, 2),
        basis="measured",
        same_data=bench.same_data(winner).status,
        risk=" ".join(_risks(changes, pipeline, job, is_shared)) or None,
        diff=handover.diff(),
        guides=list(dict.fromkeys(_GUIDES[name] for name in changes)),
        needs=worker_needs(bench.baseline.num_workers, winner.num_workers),
    )
    return item, handover.instructions


def _risks(
    changes: dict[str, int | bool], pipeline: Pipeline, job: JobProfile, is_shared: bool
) -> Iterator[str]:
    if "num_workers" in changes:
        yield RANDOM_STREAMS_RISK
        if not changes["num_workers"]:
            yield "With no workers, a worker_init_fn no longer runs."
        elif pipeline.loader.iterable:
            yield "It changes the stream's order too, and each worker has its own last batch."
        elif not pipeline.settings.num_workers:
            yield "What the data set caches or counts then stays in the workers."
        if changes["num_workers"] > job.cores.for_rank and pipeline.fetch.blocked_share > 0.5:
            yield "The storage gets that many requests at once from each rank."
        if changes["num_workers"] > job.cores.for_job:
            yield "PyTorch may warn that these are more workers than cores."
    if changes.get("persistent_workers"):
        yield PERSISTENCE_RISK
    if "in_order" in changes:
        yield "Batches arrive in another order on every run, with the quick ones first."
    if "torch_threads" in changes or "pool_threads" in changes:
        yield "Another thread count can change the last digits of sums."
    if is_shared:
        yield "That line builds other loaders too, which were not tried."


def _gaps(job: JobProfile, pipeline: Pipeline, findings: Findings) -> Iterator[str]:
    bench = findings.bench
    loads = _loads(bench.trials)
    if disturbed := [load for load in loads if load > _DISTURBING_SHARE * job.cores.for_job]:
        yield (
            f"Other programs disturbed {len(disturbed)} of {counted(len(loads), 'trial')}, using "
            f"{statistics.fmean(disturbed):.1f} of {counted(job.cores.for_job, 'core')}. That can "
            "hide a gain, or inflate one: tune again on a quiet machine."
        )
    if findings.search_was_cut_short and findings.result == "improved":
        yield "The search was cut short, to leave time for the proof. Raise --budget."
    if findings.result == "improved" and bench.between_epochs_s is None:
        yield "No epoch ended in a trial, so the gain is of training steps, without validation."
    if findings.caches and not findings.caches.cold:
        yield "Cold loading was not measured: no batch could be made to come from a local disk."
    if pipeline.loader.iterable and findings.winner:
        yield "Each trial read the start of the stream, so later ones may have found it cached."
