"""What was not measured, why, and what to do about it."""

import os
import re
from collections.abc import Iterator

from stoker.advisor.diagnosis import timelines
from stoker.advisor.diagnosis.libraries.tf_times import filling_cache
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import MIN_STEPS
from stoker.advisor.diagnosis.rules.memory import trainer_growth
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, size
from stoker.tools.evidence.job import Launch

_ELSEWHERE = {"docker", "podman", "singularity", "apptainer", "kubectl", "sbatch", "ssh", "srun"}
_ISOLATING_FLAG = re.compile(r"-[BbdOqsuv]*[IES][A-Za-z]*")
_OPAQUE = (
    "A tf.function reads the data itself, and its wait cannot be told from its work. That needs "
    "one iterator that was made outside the function and not restored from a checkpoint, with no "
    "tf.distribute strategy, autotuning left on, and 2 or more calls an epoch of at most 100 "
    "batches each. Pass the function a batch "
    "(in Keras, steps_per_execution=1), or give `stoker analyze` a TensorFlow profile."
)


def why_no_steps(job: JobProfile) -> str:
    recording, launch = job.evidence.recording, job.evidence.launch
    if recording.fault:
        return f"The probe turned itself off, because {recording.fault}. Try `stoker attach PID`."
    if not recording.saw_python:
        return _why_not_loaded(launch)
    if any(rank.is_opaque for rank in job.all_ranks):
        return _OPAQUE
    if job.all_ranks:
        steps = max(rank.steps or 0 for rank in job.all_ranks)
        cause = f"Too few steps: {steps} past warm-up, and a verdict needs {MIN_STEPS}."
    elif recording.saw_torch:
        cause = (
            "The job imported torch, TensorFlow or JAX, but drew no batch from a loader (from "
            "tf.data, none outside a graph), and took no training step."
        )
    else:
        cause = "Python started, but never imported torch, TensorFlow or JAX."
    if launch and launch.exit_status and launch.ended_by == "exit":
        failed = f"The job failed with status {launch.exit_status}"
        if not recording.saw_torch:
            return (
                f"{failed} before it imported torch, TensorFlow or JAX. "
                "Is that the job's own Python and folder?"
            )
        return f"{failed}. {cause} Fix the job's error first."
    if launch and launch.ended_by == "limit":
        return f"{cause} Stoker's limit ended it first: raise --seconds or --steps."
    if not recording.saw_torch:
        return f"{cause} Give Stoker the command that trains."
    return f"{cause} Run it for longer: 30 batches or more."


def _why_not_loaded(launch: Launch | None) -> str:
    if launch is None:
        return "The probe never loaded. Check that the job's PYTHONPATH names its boot folder."
    programs = [os.path.basename(word) for word in launch.command] + launch.programs
    if elsewhere := _ELSEWHERE.intersection(programs):
        return (
            f"The probe never loaded: {min(elsewhere)} starts the job out of Stoker's reach. "
            "Use `stoker probe export DIR`, then `stoker analyze`."
        )
    if not any(re.search(r"\bpython[\d.]*( |$)", word) for word in launch.command + programs):
        return (
            "No Python process started, so there was nothing to measure. "
            "Give Stoker the command that runs training, such as `python train.py`."
        )
    flags = [word for word in launch.command if _ISOLATING_FLAG.fullmatch(word)]
    cause = (
        f"Python's {flags[0]} flag skips it" if flags else "the job resets or ignores PYTHONPATH"
    )
    return (
        f"The probe never loaded: {cause}. Drop -I, -E and -S, and add to PYTHONPATH rather than "
        "replacing it; or start the job and use `stoker attach PID`."
    )


def gaps_of(job: JobProfile) -> Iterator[str]:
    evidence = job.evidence
    yield from evidence.gaps
    yield from evidence.gpus.gaps
    if not job.ranks:
        return
    if job.is_traced:
        yield from timelines.gaps_of(job)
        return
    if times := evidence.readings.step_times:
        if times.device_busy_share is None:
            yield "Waiting was timed on the host, where a busy GPU may have hidden some of it."
        yield (
            f"{times.source} does not tell the model's work from waits for other ranks or from "
            "the loop's own code, so all count as compute. `stoker run` tells them apart."
        )
        return
    rank, pipeline = job.most_starved_rank, job.pipeline
    if evidence.recording.fault:
        yield f"The probe turned itself off, because {evidence.recording.fault}."
    if not job.has_every_rank:
        yield (
            f"Only {len(job.ranks)} of {job.world_size} ranks were recorded, so waiting in "
            "collectives may be for a slow rank elsewhere. Record all with `stoker probe export`."
        )
    if extra := len(evidence.recording.trainers) - len(job.all_ranks):
        yield f"The longest training process was judged, and {counted(extra, 'other')} left out."
    if not rank.trains:
        yield "No backward pass was seen, so the loop's body counts as compute."
    if rank.may_hide_waits:
        bound = "It is capped by NVML's idle time." if rank.busy_share is not None else ""
        yield f"Waiting was timed on the host, where a busy GPU may have hidden it. {bound}".strip()
    if evidence.gpus.devices and rank.busy_share is None:
        yield "Device busy time is missing: NVML needs 2 s of steps on one known GPU."
    if rank.trainer.uses_cuda and job.world_size > 1:
        yield (
            "NCCL collectives inside forward and backward, such as FSDP's, count as compute, "
            "except as far as they wait for another rank's batch."
        )
    if pipeline and pipeline.settings.num_workers and not pipeline.workers:
        yield "No worker left a record, so the time to make a batch is not split into stages."
    yield from job.library.gaps()
    if (growth := trainer_growth(job, rank)) and (cache := filling_cache(rank.trainer)):
        yield (
            f"Memory grows by {size(growth.per_s)} a second while cache() at "
            f"{place(cache.location)} may still be filling, so a leak cannot be told. Run three "
            "whole epochs, and check that one fits in memory."
        )
    if evidence.host is None:
        yield "Memory, I/O and other programs' load are measured only where Stoker itself runs."
