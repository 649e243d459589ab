"""Whether a setup fits in memory and /dev/shm, for all ranks together."""

from dataclasses import dataclass
from typing import Self

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.tuning.setups import Setup
from stoker.advisor.units import size

# Batches vary in size, and workers grow.
_USABLE_SHARE = 0.7
# Beside those in flight: the one in training, the one before it, and one on its way.
_HELD_BATCHES = 3


@dataclass
class Room:
    """What is free with no loader running."""

    ranks: int
    memory_bytes: float | None
    shm_bytes: float | None
    worker_bytes: float
    batch_bytes: float = 0

    @classmethod
    def of(cls, job: JobProfile) -> Self:
        host, ranks = job.evidence.host, len(job.ranks)
        if not host or not host.samples:
            return cls(ranks, None, None, 0)
        trainers = {rank.trainer.pid for rank in job.ranks}
        trainer_bytes = max(
            (s.rss_bytes for each in host.processes if each.pid in trainers for s in each.samples),
            default=0,
        )
        first = host.samples[0]
        return cls(
            ranks=ranks,
            memory_bytes=first.available_memory_bytes - ranks * trainer_bytes,
            shm_bytes=host.shm_total_bytes and host.shm_total_bytes - (first.shm_used_bytes or 0),
            # In time a forked worker copies much of its parent, which no short trial shows.
            worker_bytes=trainer_bytes / 2,
        )

    def why_not(self, setup: Setup) -> str | None:
        if not setup.num_workers:
            return None
        shared = self.ranks * (setup.batches_in_flight + _HELD_BATCHES) * self.batch_bytes
        private = self.ranks * setup.num_workers * self.worker_bytes
        for name, needed, free in (
            ("/dev/shm", shared, self.shm_bytes),
            ("memory", shared + private, self.memory_bytes),
        ):
            if free is not None and needed > _USABLE_SHARE * free:
                return f"It needs about {size(needed)} of the {size(max(free, 0))} free in {name}."
        return None
