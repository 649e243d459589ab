"""The job wants more CPU than it gets, and why."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.advisor.diagnosis.cores import Cores
from stoker.advisor.diagnosis.libraries.dataloader import RANDOM_STREAMS_RISK, would_help
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, alternatives
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.report.text import place
from stoker.advisor.units import counted

_STARVED_SHARE = 0.25
_RESTRICTIONS = {
    "affinity": ("An affinity mask", "Widen or remove the CPU mask (taskset, numactl or cpuset)."),
    "quota": ("A cgroup quota", "Raise the container's CPU limit (--cpus, or limits.cpu)."),
    "slurm": ("The Slurm allocation", "Raise --cpus-per-task, and pass it to srun as well."),
}


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    if not job.ranks:
        return
    split, cores, use = job.wait_split, job.cores, job.most_starved_rank.trainer.cpu
    waited_for = split.pipeline if split and split.making >= NOTABLE_SHARE else None
    evidence = []
    cost = 0.0
    if split and waited_for and waited_for.fetch.blocked_share < 0.5:
        if waited_for.fetch.starved_share >= _STARVED_SHARE:
            cost = split.making * waited_for.fetch.starved_share
            evidence.append(
                f"Making batches waits for a CPU {waited_for.fetch.starved_share:.0%} of the time."
            )
        elif cores.for_rank < 1.5:  # nothing queues, since nothing can run alongside
            cost = min(split.making, 1 - split.making)
            evidence.append("No core is left for a worker to run on while training does.")
    queued = (use.queued_s or 0) / use.wall_s if use.wall_s else 0
    idle = (
        1 - job.most_starved_rank.group_share("compute")
        if job.most_starved_rank.has_device_clock
        else 1
    )
    if queued >= _STARVED_SHARE and idle >= NOTABLE_SHARE:
        cost = max(cost, min(queued, idle))
        evidence.append(f"The training thread waits for a CPU {queued:.0%} of the time.")
    if not evidence:
        return
    reasons = list(_reasons(job, waited_for))
    if waited_for and not reasons:
        reasons = [_full_machine(cores, would_help(waited_for, cores))]
    location, rank = (waited_for.location, job.starved_alone) if waited_for else (None, None)
    for each in reasons:
        finding = replace(
            each.finding, evidence=evidence, location=location, rank=rank, cost_share=cost
        )
        yield Diagnosis(finding, each.remedies)


def _reasons(job: JobProfile, waited_for: Pipeline | None) -> Iterator[Diagnosis]:
    cores, pipeline = job.cores, job.pipeline
    if (cores.used_by_others or 0) >= 0.3 * cores.for_job:
        yield Diagnosis.of(
            Cause.CPU_LIMIT,
            f"Other programs use {cores.used_by_others:.1f} of the job's "
            f"{counted(cores.for_job, 'core')}.",
            "Stop the other programs or give the job cores of its own (`top` shows "
            "them), then measure again.",
        )
    if cores.restriction:
        name, action = _RESTRICTIONS[cores.restriction]
        need = None if cores.restriction == "affinity" else Need.HARDWARE
        yield Diagnosis.of(
            Cause.CPU_LIMIT,
            f"{name} holds the job to {cores.for_job:g} of this machine's {cores.machine} cores.",
            *alternatives({need: action}, "cpu-limits"),
        )
    yield from _thread_pools(job, waited_for)
    fitting = max(math.floor(cores.for_rank), 1)
    if (
        pipeline
        and pipeline.settings.num_workers > 1.5 * fitting
        and pipeline.fetch.blocked_share < 0.3
    ):
        yield Diagnosis.of(
            Cause.TOO_MANY_WORKERS,
            f"{counted(cores.ranks_on_host, 'rank')} x {pipeline.settings.num_workers} workers "
            f"compete for {counted(cores.for_job, 'core')}.",
            PlanItem(
                action=f"Set num_workers={fitting} at {place(pipeline.location)}: the others only "
                "take turns on the same cores, and cost memory.",
                settings={"num_workers": fitting},
                risk=RANDOM_STREAMS_RISK,
                guides=["num-workers"],
                needs=[Need.FEWER_WORKERS],
                kind=FixKind.FEWER_WORKERS,
            ),
        )


def _thread_pools(job: JobProfile, waited_for: Pipeline | None) -> Iterator[Diagnosis]:
    cores, threads = job.cores, job.most_starved_rank.trainer.torch_threads or 1
    if waited_for and waited_for.workers and waited_for.fetch.runs_pools:
        in_pools = 1 - waited_for.fetch.running_share / waited_for.fetch.own_cores
        yield Diagnosis.of(
            Cause.THREAD_OVERSUBSCRIPTION,
            f"Each worker runs a pool of threads, which takes {in_pools:.0%} of its CPU time, "
            "and the pools compete for the cores.",
            "Give each worker one thread: set OMP_NUM_THREADS, OPENBLAS_NUM_THREADS and "
            "MKL_NUM_THREADS to 1, call cv2.setNumThreads(0), and do not raise "
            "torch.set_num_threads in workers.",
        )
    elif threads > math.ceil(cores.for_rank):
        fitting = max(math.floor(cores.for_rank), 1)
        yield Diagnosis.of(
            Cause.THREAD_OVERSUBSCRIPTION,
            f"{counted(cores.ranks_on_host, 'rank')} x {threads} torch threads compete for "
            f"{counted(cores.for_job, 'core')}.",
            f"Set OMP_NUM_THREADS={fitting}, or call torch.set_num_threads({fitting}).",
        )


def _full_machine(cores: Cores, workers_help: bool) -> Diagnosis:
    why = "" if workers_help else ": more workers would only take turns"
    return Diagnosis.of(
        Cause.CPU_LIMIT,
        f"The job has {counted(cores.for_rank, 'core')} for each rank, too few to make batches "
        "and train at once.",
        *alternatives({Need.HARDWARE: f"Run with more cores for each rank{why}."}, "cpu-limits"),
    )
