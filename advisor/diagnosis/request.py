"""Works out the cores and memory that would let a CPU-bound pipeline keep up."""

import math

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.step_model import HEADROOM
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report.schema import Request
from stoker.tools.evidence.processes import ProcessRecord

# A pipeline that computes for less of its time than this is held up by something else.
_CPU_BOUND_SHARE = 0.5
_GIB = 2**30


def resource_request(job: JobProfile) -> Request | None:
    """Returns what to ask a scheduler for. None unless training waits for CPU work on input."""
    if not (needs := _loader_needs(job) if job.wait_split else _process_needs(job)):
        return None
    loader_cores, workers = needs
    cores = math.ceil(HEADROOM * loader_cores) + 1  # one is the training process's
    memory_bytes, is_bound = _memory_bytes(job, workers)
    gib = memory_bytes and math.ceil(HEADROOM * memory_bytes / _GIB)
    ranks = job.cores.ranks_on_host
    if job.most_starved_rank.trainer.uses_cuda:
        slurm = f"--cpus-per-gpu={cores}" + (f" --mem-per-gpu={gib}G" if gib else "")
    else:
        slurm = f"--cpus-per-task={cores}" + (f" --mem={gib * ranks}G" if gib else "")
    pod = f"cpu: {cores * ranks}" + (f", memory: {gib * ranks}Gi" if gib else "")
    return Request(
        cores_per_gpu=cores,
        loader_cores_per_gpu=round(loader_cores, 2),
        workers=workers,
        memory_bytes_per_gpu=gib and gib * _GIB,
        memory_is_upper_bound=is_bound,
        gpus_per_node=ranks,
        slurm=f"#SBATCH {slurm}",
        kubernetes=f"resources: {{requests: {{{pod}}}}}",
    )


def _loader_needs(job: JobProfile) -> tuple[float, int] | None:
    """Returns a DataLoader's busy cores and its workers, at the pace of a step that never waits."""
    split = job.wait_split
    if not split or split.making < NOTABLE_SHARE or split.pipeline.fetch.contended_share:
        return None
    fetch, free_step_s = split.pipeline.fetch, split.pipeline.rest_s
    if not fetch.cpu_s or fetch.cpu_s < _CPU_BOUND_SHARE * fetch.unstarved_s:
        return None
    return fetch.cpu_s / free_step_s, math.ceil(HEADROOM * fetch.unstarved_s / free_step_s)


def _process_needs(job: JobProfile) -> tuple[float, None] | None:
    """Returns the same for another library's threads, from the CPU time of the whole job."""
    pools = [pool for pool in job.feed.pools if pool.lacks_cores or pool.more_workers]
    if sum(pool.cost_share for pool in pools) < NOTABLE_SHARE:
        return None
    clock, cores = job.most_starved_rank.trainer.cpu, job.cores
    used = clock.process_s / (clock.wall_s or 1) + (cores.used_beside(clock) or 0)
    if used < _CPU_BOUND_SHARE or any(p.blocked_share > _CPU_BOUND_SHARE for p in pools):
        return None
    return used / max(1 - job.losses["input"], 0.001), None


def _memory_bytes(job: JobProfile, workers: int | None) -> tuple[int | None, bool]:
    """Returns a rank's memory with that many workers, and whether shared pages count many times."""
    trainer, host = job.most_starved_rank.trainer, job.evidence.host
    histories = host.processes if host and host.name == trainer.host else []

    def own_bytes(process: ProcessRecord) -> int:
        samples = [s for each in histories if each.pid == process.pid for s in each.samples]
        return max((sample.pss_bytes or 0 for sample in samples), default=0)

    if not (trainer_bytes := trainer.peak_memory_bytes or own_bytes(trainer)):
        return None, False
    seen = job.pipeline.workers if job.pipeline else []
    if not workers:
        return trainer_bytes + sum(map(own_bytes, seen)), False
    if worker_bytes := max(map(own_bytes, seen), default=0):
        return trainer_bytes + workers * worker_bytes, False
    # A forked worker may come to copy all that its parent holds.
    worker_bytes = max((each.peak_memory_bytes or 0 for each in seen), default=0) or trainer_bytes
    return trainer_bytes + workers * worker_bytes, True
