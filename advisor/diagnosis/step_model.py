"""Predicts a step's time from the measured cost of each of its parts."""

import math
import re
from dataclasses import dataclass, replace

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.cores import Cores
from stoker.advisor.diagnosis.pipeline import Pipeline, WaitSplit
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import passes_through
from stoker.advisor.diagnosis.stages import WAITING_KINDS, StageName
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report.schema import Limit

_MAX_WORKERS = 32
# About what it costs the training process to receive one batch from a worker.
HAND_OVER_S = 0.001
# Batches vary, so workers should be able to run this much ahead.
HEADROOM = 1.25
# The kinds of stage that a change to the job's code can remove, and those that no worker runs.
_REMOVABLE_KINDS = ("transform", "decode", "collate", "read", "program")
_TRAINERS_KINDS = ("hand-over", "pin", "sampler")
_SHARING_MEMORY = re.compile(r"/torch/storage\.py:_new_shared$")


@dataclass(frozen=True)
class Costs:
    """Seconds for one step of one rank."""

    model_s: float
    host_s: float = 0
    communication_s: float = 0
    # Making a batch: on a CPU, and blocked.
    making_s: float = 0
    blocked_s: float = 0
    # Input costs that the training thread pays whatever the workers do.
    serial_input_s: float = 0
    # The part of a batch that workers make one at a time, as they share a lock or a Manager.
    locked_s: float = 0
    # The wait for each epoch's first batch, spread over the epoch's steps.
    restart_s: float = 0
    workers: float = 0
    cores: float = math.inf
    # The CPU time of the trainer and the workers together. If None, the next two fields give it.
    cpu_s: float | None = None
    # Cores that the training process keeps busy while it does not wait, and that a fetch does.
    trainer_cores: float = 1
    fetch_cores: float = 1
    # How many times slower than modelled the workers, or the cores, were seen to be.
    workers_factor: float = 1
    cores_factor: float = 1

    def step(self) -> tuple[float, Limit]:
        """Returns the step's seconds and its limit: the trainer, the workers or their cores."""
        trainer: dict[Limit, float] = {
            "model": self.model_s,
            "host code": self.host_s,
            "communication": self.communication_s,
            "making batches": self.serial_input_s + (0 if self.workers else self.making_s),
            "storage": 0 if self.workers else self.blocked_s,
        }
        busy_s = sum(trainer.values())
        bounds: list[tuple[float, Limit]] = [(busy_s, max(trainer, key=trainer.__getitem__))]
        if self.workers:
            fetch_s = max((self.making_s + self.blocked_s) / self.workers, self.locked_s)
            cpu_s = self.cpu_s
            if cpu_s is None:
                cpu_s = self.making_s * self.fetch_cores + busy_s * self.trainer_cores
            waits_most = self.blocked_s > self.making_s
            bounds += [
                (self.workers_factor * fetch_s, "storage" if waits_most else "making batches"),
                (self.cores_factor * cpu_s / self.cores, "CPU cores"),
            ]
        steady_s, limit = max(bounds, key=lambda bound: bound[0])
        return steady_s + self.restart_s, limit

    @property
    def step_s(self) -> float:
        return self.step()[0]


def affordable_workers(needed: int, cores: Cores, cores_each: float) -> int:
    """Returns `needed`, or as many as the cores allow. A blocked worker needs only part of one."""
    return min(needed, round(cores.for_rank / max(cores_each, 0.01)), _MAX_WORKERS)


def costs_without_loader(rank: RankProfile) -> Costs:
    """Returns a rank's costs as it ran, with all of its input on the training thread."""
    step_s = rank.step_s or 0
    making_s = step_s * rank.share(parts.BATCH_CODE)
    return Costs(
        model_s=step_s * rank.group_share("compute"),
        host_s=step_s * rank.group_share("host"),
        communication_s=step_s * rank.group_share("communication"),
        making_s=making_s,
        serial_input_s=step_s * rank.group_share("input") - making_s,
    )


def costs_with_loader(split: WaitSplit, cores: Cores) -> Costs:
    """Returns the costs of a DataLoader's job as it ran."""
    pipeline, plain = split.pipeline, costs_without_loader(split.pipeline.rank)
    workers, step_s = pipeline.settings.num_workers, pipeline.step_s
    # Without workers, only the part that a busy GPU did not hide can be won.
    fetch_s = pipeline.fetch.unstarved_s if workers else pipeline.wait_s
    blocked_s = min(pipeline.fetch_s * pipeline.fetch.blocked_share, fetch_s)
    making_s = min(fetch_s - blocked_s, pipeline.fetch.cpu_s) if workers else fetch_s - blocked_s
    threads = pipeline.rank.trainer.torch_threads or 1
    making_wait_s = step_s * split.making if workers else fetch_s
    costs = replace(
        plain,
        making_s=making_s,
        blocked_s=blocked_s,
        serial_input_s=max(plain.serial_input_s - making_wait_s, HAND_OVER_S / 2 if workers else 0),
        workers=workers - pipeline.idle_workers,
        cores=cores.free_for_rank,
        trainer_cores=min(_trainer_cpu_s(pipeline) / pipeline.rest_s, threads),
        fetch_cores=max(pipeline.fetch.cpu_s / making_s, 1) if making_s else 1,
    )
    if not workers or split.making < NOTABLE_SHARE:
        return costs
    modelled_s, limit = costs.step()
    factor = max(step_s / modelled_s, 1)
    return (
        replace(costs, cores_factor=factor)
        if limit == "CPU cores"
        else replace(costs, workers_factor=factor)
    )


def costs_without_stage(now: Costs, pipeline: Pipeline, name: StageName) -> Costs | None:
    """Returns the costs if a stage were free. None for one that no change of code would remove."""
    if name.kind not in _REMOVABLE_KINDS:
        return None
    others = (*WAITING_KINDS, *(_TRAINERS_KINDS if now.workers else ()))
    working_s = sum(t.seconds for each, t in pipeline.stages.items() if each.kind not in others)
    stage_s = pipeline.stages[name].seconds
    # Collation is one stage, whether it computes or waits.
    waits_s = stage_s * pipeline.blocked_share_of(name)
    return replace(
        now,
        making_s=now.making_s * (1 - stage_s / working_s),
        blocked_s=max(now.blocked_s - waits_s, 0),
    )


def _trainer_cpu_s(pipeline: Pipeline) -> float:
    use = pipeline.rank.trainer.cpu
    return pipeline.step_s * use.process_s / use.wall_s if use.wall_s else pipeline.rest_s


def step_with_workers_s(pipeline: Pipeline, cores: Cores, workers: int) -> float:
    """Returns the step of a DataLoader's job with that many workers, which is one or more."""
    trainer_cpu_s = _trainer_cpu_s(pipeline)
    if not pipeline.settings.num_workers:
        trainer_cpu_s -= pipeline.fetch_s * pipeline.fetch.own_cores
    # Idle OpenMP threads spin, which is not work that has to be done.
    trainer_cpu_s = min(trainer_cpu_s, pipeline.rest_s * (pipeline.rank.trainer.torch_threads or 1))
    return Costs(
        model_s=pipeline.rest_s,
        making_s=pipeline.fetch.unstarved_s,
        serial_input_s=HAND_OVER_S + pipeline.stage_s("sampler"),
        locked_s=pipeline.serial_s,
        restart_s=pipeline.restarts_per_batch * pipeline.fetch.unstarved_s,
        workers=workers,
        cores=cores.free_for_rank,
        cpu_s=pipeline.fetch_s * pipeline.fetch.cores + trainer_cpu_s + HAND_OVER_S,
    ).step_s


def step_without_workers_s(pipeline: Pipeline, cores: Cores) -> float:
    """Returns the step without workers, which also ends their shared memory and their crowding."""
    # Only a worker collates into shared memory.
    sampled_s = sharing_s = 0.0
    for stack, sample in pipeline.fetch_stacks():
        sampled_s += sample.running_s + sample.blocked_s
        if passes_through(stack, _SHARING_MEMORY):
            sharing_s += sample.running_s + sample.blocked_s
    # And nothing of the job's own will keep the training thread from a CPU.
    trainer, queued = pipeline.rank.trainer, 0.0
    fits = (trainer.torch_threads or 1) <= cores.for_rank
    if fits and trainer.cpu.queued_s and not trainer.uses_cuda:
        queued = trainer.cpu.queued_s / (trainer.cpu.queued_s + trainer.cpu.thread_s)
        queued *= max(1 - (cores.used_by_others or 0) / cores.for_job, 0)
    making_s = pipeline.fetch_s * (1 - sharing_s / (sampled_s or 1))
    model_s, sampler_s = pipeline.rest_s * (1 - queued), pipeline.stage_s("sampler")
    return Costs(model_s=model_s, making_s=making_s, serial_input_s=sampler_s).step_s
