"""How much CPU a rank may have, and who else uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.tools.evidence.job import HostEvidence, TreeSample
from stoker.tools.evidence.processes import CpuUse, TrainerRecord

Restriction = Literal["affinity", "quota", "slurm"]


@dataclass(frozen=True)
class Cores:
    machine: int
    # For all of the job's ranks on this host, and for one of them.
    for_job: float
    for_rank: float
    ranks_on_host: int
    restriction: Restriction | None
    used_by_others: float | None
    # By all of the job's processes on this host, the programs that they start included.
    used_by_job: float | None = None

    @property
    def are_full(self) -> bool:
        """And not merely of other programs."""
        own = self.used_by_job or 0
        return own > self.for_job / 4 and own + (self.used_by_others or 0) > 0.85 * self.for_job

    @property
    def free_for_rank(self) -> float:
        return self.for_rank * max(1 - (self.used_by_others or 0) / self.for_job, 0.25)

    def used_beside(self, trainer: CpuUse) -> float | None:
        """By a rank's other processes: its workers, and the programs that it runs."""
        if not (self.used_by_job and trainer.wall_s):
            return None
        return max(self.used_by_job / self.ranks_on_host - trainer.process_s / trainer.wall_s, 0)


def count_cores(
    trainer: TrainerRecord,
    trainers: Sequence[TrainerRecord],
    host: HostEvidence | None,
    window_unix_s: tuple[float, float],
) -> Cores:
    limits = trainer.cpu_limits
    neighbours = [other for other in trainers if other.host == trainer.host]
    machine = limits.machine_cores or 0  # a trace has none, and no rule asks it about cores
    everything = range(machine)
    cpus = {cpu for other in neighbours for cpu in other.cpu_limits.allowed_cpus or everything}
    mask: Restriction = "slurm" if limits.under_slurm else "affinity"
    bounds: list[tuple[float, Restriction | None]] = [
        (machine, None),
        (len(cpus), mask),
    ]
    if limits.quota_cores:
        bounds.append((limits.quota_cores, "quota"))
    if limits.slurm_cpus_per_task:
        bounds.append((limits.slurm_cpus_per_task * len(neighbours), "slurm"))
    for_job, restriction = min(bounds, key=lambda bound: bound[0])
    others = own = None
    if host and host.name == trainer.host and (ends := window_ends(host, window_unix_s)):
        # Under a quota, others take nothing from the job until they have filled the spare CPUs.
        others = max(_others_cores(*ends, cpus) - (len(cpus) - for_job), 0)
        own = (ends[1].cpu_s - ends[0].cpu_s) / (ends[1].unix_s - ends[0].unix_s)
    return Cores(
        machine=machine,
        for_job=for_job,
        for_rank=min(for_job / len(neighbours), len(limits.allowed_cpus or everything)),
        ranks_on_host=len(neighbours),
        restriction=restriction,
        used_by_others=others,
        used_by_job=own,
    )


def window_ends(
    host: HostEvidence, window_unix_s: tuple[float, float]
) -> tuple[TreeSample, TreeSample] | None:
    inside = [s for s in host.samples if window_unix_s[0] <= s.unix_s <= window_unix_s[1]]
    return (inside[0], inside[-1]) if len(inside) > 1 else None


def _others_cores(first: TreeSample, last: TreeSample, cpus: set[int]) -> float:
    busy_s = sum(
        after - before
        for cpu, (before, after) in enumerate(
            zip(first.machine_cpu_s, last.machine_cpu_s, strict=False)
        )
        if cpu in cpus
    )
    own_s = last.cpu_s - first.cpu_s + last.stoker_cpu_s - first.stoker_cpu_s
    return (busy_s - own_s) / (last.unix_s - first.unix_s)
