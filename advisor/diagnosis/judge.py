"""From a job's evidence to its report."""

from collections.abc import Iterator, Sequence

import msgspec

from stoker.advisor.diagnosis import files, sections, timelines
from stoker.advisor.diagnosis.grouping import separate_jobs
from stoker.advisor.diagnosis.predictions import predict
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.request import resource_request
from stoker.advisor.diagnosis.rules import apply_rules
from stoker.advisor.diagnosis.unmeasured import gaps_of, why_no_steps
from stoker.advisor.judging import judge as judging
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Job, NotAdvised, PlanItem, Report, StepTime, Verdict
from stoker.advisor.report.text import place
from stoker.advisor.units import in_ms
from stoker.tools.evidence.job import VERDICT_SHARE, JobEvidence

_MAX_REMEDIES = 8
_MAX_NAMED_JOBS = 20
_STORAGE_CAUSES = (Cause.STORAGE_LATENCY, Cause.STORAGE_BANDWIDTH)
_TEST_THE_STORAGE = PlanItem(
    action="If the job reads files or a bucket, `stoker storage PATH --job last` sets its needs "
    "against what the storage gives, and `stoker dataset PATH` checks the layout. "
    "`stoker size --job last --gpus N` sizes storage for a cluster.",
    guides=["storage-latency"],
)


def judge(evidence: JobEvidence, command: str, gpu_price: float | None = None) -> Report:
    """Returns the report of the job. Of several, that of the worst, which names the others."""
    jobs = [JobProfile(each) for each in separate_jobs(evidence)]
    return _worst_of([(job, judge_profile(job, command, gpu_price)) for job in jobs])


def judge_profile(job: JobProfile, command: str, gpu_price: float | None = None) -> Report:
    evidence = job.evidence
    results = list(apply_rules(job))
    diagnoses = judging.ranked(each for each in results if isinstance(each, Diagnosis))
    verdict, summary = _verdict(job, diagnoses)
    if doubt := files.why_unknown(job, verdict):
        verdict, summary = "unknown", doubt
    measured = bool(job.ranks)
    if verdict == "hang" and measured and job.most_starved_rank.steps is None:
        # Watched from outside, the hang is all that was sampled: it says nothing of speed.
        diagnoses = [diagnosis for diagnosis in diagnoses if diagnosis.breaks_job]
        measured = False
    if verdict == "unknown" and job.is_traced and job.most_starved_rank.steps is None:
        # What start-up spends its time on is no fault of the steps.
        diagnoses = [diagnosis for diagnosis in diagnoses if diagnosis.finding.cost_share is None]
    gaps = list(gaps_of(job))
    logs_a_crash = bool(evidence.readings.errors) and any(each.breaks_job for each in diagnoses)
    input_keeps_up = measured and job.most_input_share < NOTABLE_SHARE and not logs_a_crash
    closing = _closing_advice(job, diagnoses, verdict == "compute" and input_keeps_up)
    findings, plan = judging.judge(diagnoses, closing=closing, max_remedies=_MAX_REMEDIES)
    if verdict == "unknown":
        gaps.insert(0, summary)
        if files.is_weak(evidence):
            plan += files.what_would_settle_it(evidence, plan)
    # Traces and logs have neither each step's wait nor the CPU times that predictions rest on.
    was_watched = verdict not in ("hang", "unknown") and not (
        job.is_traced or evidence.readings.step_times
    )
    not_advised = [each for each in results if isinstance(each, NotAdvised) and was_watched]
    return Report(
        command=command,
        verdict=verdict,
        summary=summary,
        job=msgspec.convert(evidence.launch, Job | None, from_attributes=True),
        steps=sections.steps(job) or files.paced_steps(evidence.readings),
        breakdown=sections.breakdown(job) if measured else [],
        pipeline=sections.pipeline(job) if measured else [],
        batch_cpu_ms=sections.batch_cpu_ms(job) if was_watched else None,
        findings=findings,
        plan=plan,
        not_advised=[*not_advised, *job.library.not_advised(input_keeps_up)],
        predictions=predict(job, gpu_price) if was_watched else None,
        timeline=_timeline(job) if was_watched else [],
        loaders=sections.loaders(job),
        ranks=sections.ranks(job),
        resources=sections.resources(job),
        request=resource_request(job) if was_watched else None,
        identity=sections.identity(job),
        stacks=sections.stacks(evidence.silence) if evidence.silence else [],
        gpus=sections.gpus(job),
        trace=timelines.trace_section(job),
        readings=evidence.readings if files.has_readings(evidence) else None,
        storage=files.storage_section(evidence.readings),
        gaps=gaps,
    )


def _closing_advice(
    job: JobProfile, diagnoses: list[Diagnosis], model_sets_pace: bool
) -> Iterator[PlanItem]:
    blames_storage = any(each.finding.cause in _STORAGE_CAUSES for each in diagnoses)
    if blames_storage and job.source.reads_from == "storage":
        yield _TEST_THE_STORAGE
    if model_sets_pace:
        compiler = "tf.function with jit_compile=True" if job.is_tensorflow else "torch.compile"
        if job.most_starved_rank.trainer.framework == "jax":
            compiler = "one jax.jit around the whole step"
        yield PlanItem(
            action="Leave the data pipeline as it is: it keeps up, so little can be gained there. "
            f"Gains are in the model: mixed precision, or {compiler}.",
            guides=["compute-bound"],
            kind=FixKind.KEEP_THE_PIPELINE,
        )


def _timeline(job: JobProfile) -> list[StepTime]:
    return [
        StepTime(ms=in_ms(step.seconds) or 0, wait_ms=in_ms(step.wait_s) or 0)
        for step in job.most_starved_rank.counted[0].first_steps
    ]


def _verdict(job: JobProfile, diagnoses: list[Diagnosis]) -> tuple[Verdict, str]:
    for diagnosis in diagnoses:
        if diagnosis.finding.cause == Cause.DEADLOCK:
            return "hang", diagnosis.finding.summary
    if doubt := timelines.why_unknown(job):
        return "unknown", doubt
    if not job.ranks and files.is_weak(job.evidence):
        failures = [each.finding.summary for each in diagnoses if each.breaks_job]
        return "unknown", failures[0] if failures else files.what_is_known(job)
    if not job.ranks:
        return "unknown", why_no_steps(job)
    group, share = max(job.losses.items(), key=lambda loss: loss[1])
    if job.is_traced:
        group = group if share >= VERDICT_SHARE else "compute"
        return group, timelines.summary(job, group)
    waiting = job.losses["input"]
    pipeline = "The data pipeline is fine" if waiting < NOTABLE_SHARE else "Input is a smaller loss"
    pipeline += f": training waits for it {waiting:.0%} of the time."
    rank = job.most_starved_rank
    if share < VERDICT_SHARE and job.evidence.readings.step_times:
        return "compute", pipeline
    if share < VERDICT_SHARE:
        return "compute", f"The model's own work sets the pace. {pipeline}"
    if group == "communication" and not job.has_every_rank:
        return "unknown", (
            f"The recorded ranks wait {share:.0%} of the step in collectives, either for the "
            "network or for a slow rank that was not recorded. Record every rank."
        )
    if rank.may_hide_waits and rank.busy_share is None:
        return "unknown", (
            f"The host spends {share:.0%} of the step on {group} work, but the GPU may have been "
            "busy meanwhile. Watch it for longer, where NVML can be read."
        )
    return group, {
        "input": f"Training waits for data {share:.0%} of the time.",
        "communication": f"Ranks wait for the network {share:.0%} of the time. {pipeline}",
        "host": f"The training process's own work takes {share:.0%} of the step. {pipeline}",
    }[group]


def _worst_of(judged: Sequence[tuple[JobProfile, Report]]) -> Report:
    """Returns the report of the job that hangs or waits most, with a gap for each of the others."""
    (job, report), *others = sorted(judged, key=lambda each: _trouble(*each), reverse=True)
    # A launcher may have looked at the data before it started the ranks.
    others = [
        (each, its) for each, its in others if its.verdict != "unknown" or each.all_ranks[0].trains
    ]
    if not others:
        return report
    gaps = [f"Another job, {_name(*each)}: {each[1].summary}" for each in others[:_MAX_NAMED_JOBS]]
    starved = sum(each.verdict == "input" for _, each in judged)
    which = (
        f"That is {_name(job, report)}, one of {len(others) + 1} recorded jobs. "
        f"Input holds back {starved or 'none'} of them."
    )
    return msgspec.structs.replace(
        report, summary=f"{report.summary} {which}", gaps=[*gaps, *report.gaps]
    )


def _trouble(job: JobProfile, report: Report) -> tuple[bool, bool, bool, float]:
    trains = any(rank.trains for rank in job.ranks)
    lost_share = max(job.losses.values()) if job.ranks else 0
    return report.verdict == "hang", trains, report.verdict == "input", lost_share


def _name(job: JobProfile, report: Report) -> str:
    trainer = job.all_ranks[0].trainer
    script = next((frame.file for frame in trainer.frames if frame.is_users), None)
    line = next((loader.location for loader in report.loaders if loader.location), None)
    return f"{place(line) if line else script or 'a job'} (PID {trainer.pid} on {trainer.host})"
