"""The settings that a trial may change, and whether they fit in memory."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.units import size

POOL_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
THREAD_SETTINGS = ("torch_threads", "pool_threads")
_USUAL_PREFETCH = 2
# Batches vary in size, and workers grow.
_USABLE_SHARE = 0.7
# Beside those in flight: the one in training, the one before it, and one on its way.
_HELD_BATCHES = 3


@dataclass(frozen=True)
class TrialSettings:
    num_workers: int
    prefetch_factor: int = _USUAL_PREFETCH
    persistent_workers: bool = False
    pin_memory: bool = False
    in_order: bool = True
    torch_threads: int = 1
    # The size of libraries' thread pools, set through the environment. 0 leaves it alone.
    pool_threads: int = 0

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        settings = pipeline.settings
        return cls(
            num_workers=settings.num_workers,
            prefetch_factor=settings.prefetch_factor or _USUAL_PREFETCH,
            persistent_workers=bool(settings.persistent_workers),
            pin_memory=bool(settings.pin_memory),
            in_order=settings.in_order is not False,
            torch_threads=pipeline.rank.trainer.torch_threads or 1,
        )

    def but(self, **changes: Any) -> Self:
        changed = replace(self, **changes)
        if changed.num_workers:
            return changed
        return replace(changed, prefetch_factor=_USUAL_PREFETCH, persistent_workers=False)

    @property
    def batches_in_flight(self) -> int:
        return self.num_workers * self.prefetch_factor

    def changes_from(self, other: Self) -> dict[str, int | bool]:
        theirs = asdict(other)
        changes = {name: value for name, value in asdict(self).items() if value != theirs[name]}
        if not self.num_workers:
            changes.pop("prefetch_factor", None)
        return changes

    def loader_changes_from(self, other: Self) -> dict[str, int | bool]:
        changes = self.changes_from(other)
        return {name: value for name, value in changes.items() if name not in THREAD_SETTINGS}

    def label(self, baseline: Self) -> str:
        words = []
        for name, value in self.changes_from(baseline).items():
            short = name.removeprefix("num_").removesuffix("_factor").replace("_", " ")
            short = short.removesuffix(" workers")
            if isinstance(value, bool):
                words.append(short if value else f"not {short}")
            else:
                words.append(f"{short} {value}")
        return ", ".join(words) or "as it is"


@dataclass
class MemoryBudget:
    """The memory and /dev/shm that are free with no loader running, for all ranks together."""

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

    def why_not(self, settings: TrialSettings) -> str | None:
        """Returns why these settings would not fit, or None if they would."""
        if not settings.num_workers:
            return None
        shared = self.ranks * (settings.batches_in_flight + _HELD_BATCHES) * self.batch_bytes
        private = self.ranks * settings.num_workers * self.worker_bytes
        for name, needed, free in (
            ("/dev/shm", shared, self.shm_bytes),
            ("memory", shared + private, self.memory_bytes),
        ):
            if free is not None and needed > _USABLE_SHARE * free:
                return f"It needs about {size(needed)} of the {size(max(free, 0))} free in {name}."
        return None
