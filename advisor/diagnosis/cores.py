"""How much CPU a rank may have, who else uses it, and how much making a batch gets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stoker.advisor.diagnosis.stages import CONTENDED_SHARE, HELPERS, SHARED, Wait, wait_in
from stoker.tools.evidence.job import HostEvidence, TreeSample
from stoker.tools.evidence.processes import CpuUse, TrainerRecord
from stoker.tools.evidence.stacks import Sample, Stack

Restriction = Literal["affinity", "quota", "slurm"]

# How far the sampled share of blocked time may fall short of the true one.
_SAMPLING_ERROR = 0.1
# A trickle beside a worker's own thread is the probe's, and grows with time, not work.
_LEAST_POOL_CORES = 0.1


@dataclass(frozen=True)
class Cores:
    """How many cores a job and each of its ranks may use, and how many are in use."""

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
        """Whether the cores are all busy, and not merely with other programs."""
        own = self.used_by_job or 0
        return own > self.for_job / 4 and own + (self.used_by_others or 0) > 0.85 * self.for_job

    @property
    def free_for_rank(self) -> float:
        return self.for_rank * max(1 - (self.used_by_others or 0) / self.for_job, 0.25)

    def used_beside(self, trainer: CpuUse) -> float | None:
        """Returns the cores that a rank's other processes use: its workers and its programs."""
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


@dataclass(frozen=True)
class FetchTime:
    """How the `seconds` to make a batch divide: on a CPU, queued for one, or blocked."""

    seconds: float
    step_s: float
    in_workers: bool
    clocks: Sequence[CpuUse]
    # The stack is empty for a sample outside the fetcher.
    samples: Sequence[tuple[Stack, Sample]]
    trainer_clock: CpuUse
    machine: Cores | None

    @property
    def running_share(self) -> float:
        return min(self._clock_share("thread_s"), 1)

    @cached_property
    def blocked_share(self) -> float:
        """The share of the time spent neither on a CPU nor wanting one."""
        by_clocks = 1 - self.cores - self._clock_share("queued_s")
        if self._sampled:  # some kernels count neither a quota's pauses nor stolen time as queued
            margin = -self.helpers_share if self._helpers_queue else _SAMPLING_ERROR
            by_clocks = min(by_clocks, sum(self._sampled.values()) + margin)
        return max(by_clocks, 0)

    @property
    def starved_share(self) -> float:
        """The share of the time spent ready to run, with no CPU to run on."""
        return max(1 - self.cores - self.blocked_share, self._clock_share("queued_s"), 0)

    @property
    def unstarved_s(self) -> float:
        return self.seconds * (1 - self.starved_share)

    @property
    def own_cores(self) -> float:
        """The cores that its process uses. In the trainer, only threads that it waits for count."""
        counts_threads = self.in_workers or self.helpers_share
        return max(self._clock_share("process_s") if counts_threads else 0, self.running_share)

    @cached_property
    def cores(self) -> float:
        """The cores that a fetch keeps busy, with those of the programs that it waits for."""
        return self.own_cores + (self._other_processes_cores if self.helpers_share else 0)

    @property
    def cpu_s(self) -> float:
        has_more = self.cores - self.running_share > _LEAST_POOL_CORES
        return self.seconds * (self.cores if has_more else self.running_share)

    @property
    def runs_pools(self) -> bool:
        """Whether each worker runs a pool of threads."""
        in_pools = self.own_cores - self.running_share
        return in_pools > max(0.4 * self.running_share, _LEAST_POOL_CORES)

    @cached_property
    def helpers_share(self) -> float:
        """The share of the time spent waiting for a program, a pool, or what fills a queue."""
        share = sum(self._sampled.get(wait, 0) for wait in HELPERS)
        return share if share > _SAMPLING_ERROR else 0

    @property
    def contended_share(self) -> float:
        """The share spent waiting for what all workers share, if that sets their pace."""
        share = sum(self._sampled.get(wait, 0) for wait in SHARED)
        return share if share >= CONTENDED_SHARE else 0

    def idle_share(self, stack: Stack) -> float:
        """Returns the share of the time blocked there in which nothing computes for the fetch."""
        if self.blocked_share <= _SAMPLING_ERROR:
            return 0
        if not self.helpers_share or wait_in(stack) not in HELPERS:
            return 1
        elsewhere = sum(self._sampled.values()) - self.helpers_share
        return min(max((self.blocked_share - elsewhere) / self.helpers_share, 0), 1)

    def _clock_share(self, field: str) -> float:
        seconds: float = sum(getattr(clock, field) or 0 for clock in self.clocks)
        return seconds / (sum(clock.wall_s for clock in self.clocks) or 1)

    @cached_property
    def _sampled(self) -> dict[Wait | None, float]:
        """The share that is blocked on each thing."""
        sampled_s = sum(sample.running_s + sample.blocked_s for _, sample in self.samples)
        shares: dict[Wait | None, float] = defaultdict(float)
        for stack, sample in self.samples if sampled_s else ():
            shares[wait_in(stack)] += sample.blocked_s / sampled_s
        return shares

    @property
    def _other_processes_cores(self) -> float:
        """The cores that its programs use. If not measured, a program is taken to compute."""
        left = self.machine.used_beside(self.trainer_clock) if self.machine else None
        if left is None or not self.seconds:
            return self._sampled.get("program", 0)
        in_worker = self.own_cores if self.in_workers else 0
        return max(left * self.step_s / self.seconds - in_worker, 0)

    @property
    def _helpers_queue(self) -> bool:
        """Whether its helpers queue for a CPU. No clock shows that, but full cores do."""
        machine = self.machine
        if not (self.helpers_share and machine and machine.used_by_job and machine.are_full):
            return False
        for_rank = (self.cores - self.running_share) * self.seconds / self.step_s
        return for_rank * machine.ranks_on_host > machine.used_by_job / 2
