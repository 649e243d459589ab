"""Batches that other threads or processes make, with any library or with none."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from stoker.advisor.diagnosis.feed import Explanation, Feed, Fixes, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.feeders import (
    INPUT_PARTS,
    FeederPool,
    awaited_feeders,
    feeder_pools,
    input_samples,
)
from stoker.advisor.diagnosis.libraries.dataset_remedies import remedies_in
from stoker.advisor.diagnosis.parts import GIL_WAIT
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import Tally, locate, locate_loader
from stoker.advisor.diagnosis.stages import is_idle
from stoker.advisor.diagnosis.step_model import HEADROOM, Costs, affordable_workers
from stoker.advisor.judging.fixes import FixKind, Need
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report import schema
from stoker.advisor.report.schema import Location, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, in_ms
from stoker.tools.evidence.processes import LoaderRecord

# A pool that is less busy than this while training waits is not what it waits for.
_LEAST_BUSY_SHARE = 0.3
_STARVED_SHARE = 0.4
_GIL_SHARE = 0.25
_BLOCKED_RISK = "The gain holds only if the storage serves that many requests at once."


class Background(Library):
    """A prefetcher that the user wrote. A library's subclass only has to spell the fixes."""

    title = "the prefetcher"
    guide: ClassVar[str] = "prefetch"
    # How to put work that runs on the training thread into the background, and to leave the GIL.
    prefetching: ClassVar[str] = (
        "Ask for the next batches before the model runs, and keep two or more on their way."
    )
    processes: ClassVar[str] = "Run {work} in processes, such as a DataLoader's workers."

    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        if cls.name or job.is_traced:
            return super().feeds(job)
        if job.most_starved_rank.slowest_ledger.loader:
            return bool(job.pipeline and job.pipeline.waits_for_its_thread)
        feeders = awaited_feeders(job.most_starved_rank)
        return bool(feeders and (feeders.pools or feeders.channels))

    def enlarge(self, pool: FeederPool, count: int) -> tuple[str, dict[str, Setting]]:
        """Returns the action that gives the pool that size, and the settings that it changes."""
        return (
            f"Run {self.work_of(pool)} on {counted(count, pool.kind)}, not {pool.size}, and give "
            "each samples of its own."
        ), {}

    def as_configured(self, pool: FeederPool) -> FeederPool:
        """Returns the pool with no more members than its settings let work at once."""
        return pool

    @property
    def own_settings(self) -> dict[str, Setting]:
        loader = self.rank.slowest_ledger.loader
        return self.settings(loader) if loader else {}

    @staticmethod
    def settings(loader: LoaderRecord) -> dict[str, Setting]:
        given = loader.own_settings.items()
        return {name: str(value) if isinstance(value, float) else value for name, value in given}

    @staticmethod
    def work_of(pool: FeederPool) -> str:
        name, tally = next(iter(pool.stages.items()))
        return f"{name.name} ({place(tally.location())})" if tally.location() else name.name

    @cached_property
    def _inline(self) -> FeederPool:
        """The training thread's own work on its batches."""
        samples = input_samples(self.rank)
        work = [each for each in samples if not is_idle(each.stack, each.sample.is_locked)]
        return FeederPool("inline", "", 1, work, {})

    @cached_property
    def _waited_share(self) -> float:
        """The share of the step that is lost waiting for others."""
        sampled_s = sum(each.seconds for each in input_samples(self.rank))
        lost, at_gil = self.rank.share(*INPUT_PARTS), self.rank.share(GIL_WAIT)
        return lost - (lost - at_gil) * self._inline.work_s / (sampled_s or 1)

    @cached_property
    def _slowest(self) -> FeederPool | None:
        pools = feeder_pools(self.rank, self.job.evidence.recording.helpers)
        first = self.as_configured(pools[0]) if pools else None
        return first if first and first.busy_share("awaited") >= _LEAST_BUSY_SHARE else None

    @cached_property
    def location(self) -> Location | None:
        loader = self.rank.slowest_ledger.loader
        if loader and loader.built_at:
            return locate_loader(self.rank.trainer, loader)
        samples = input_samples(self.rank)
        return locate(max(samples, key=lambda each: each.seconds).stack) if samples else None

    def feed(self) -> Feed:
        lost, waited, slowest = self.rank.share(*INPUT_PARTS), self._waited_share, self._slowest
        pools = [self._pool(slowest, waited) if slowest else self._unseen(waited)]
        if self._inline.work:
            pools.append(self._pool(self._inline, lost - waited))
        # Workers that stand idle while the model runs could have hidden the wait behind it.
        starts_late = slowest and slowest.busy_share("ahead") < slowest.busy_share("awaited") / 3
        hidden = min(waited if starts_late else lost - waited, 1 - lost)
        return Feed(
            self,
            wait_share=lost,
            location=self.location,
            rank=self.job.starved_alone,
            pools=pools,
            unprefetched_share=hidden if hidden >= NOTABLE_SHARE else None,
        )

    def _unseen(self, wait_share: float) -> WorkerPool:
        why = Explanation(
            f"Training waits for {self.title}, and no thread or process on this machine was seen "
            "to be busy for it.",
            [
                "Look for what it waits for: work on other machines, native threads, asyncio "
                "requests, or a start that is paid at each pass."
            ],
        )
        return WorkerPool(wait_share=wait_share, unexplained=why)

    def _pool(self, pool: FeederPool, wait_share: float) -> WorkerPool:
        is_inline, size = pool.kind == "inline", pool.size
        who = "The training thread" if is_inline else counted(size, pool.kind)
        use = (
            f"While making batches, {pool.running_share:.0%} of the time is on a CPU, "
            f"{pool.blocked_share:.0%} blocked and {pool.starved_share:.0%} queued for a CPU."
        )
        evidence = [use]
        if not is_inline:
            busy = pool.busy_share("awaited")
            evidence.insert(0, f"It runs on {who}, busy for {busy:.0%} of training's wait.")
        if pool.gil_share >= _GIL_SHARE:
            evidence.append(f"Another {pool.gil_share:.0%} is spent waiting for the GIL.")
        batch_s = self._batch_s(pool, wait_share)
        stages = [
            Stage(
                kind=name.kind,
                name=name.name,
                share=pool.share_of(tally.seconds),
                seconds=batch_s and batch_s * pool.share_of(tally.seconds),
                location=tally.location(),
                evidence=evidence,
                own_fixes=[
                    *remedies_in(name, tally, (each.stack for each in pool.work)),
                    *self._leave_the_gil(pool),
                ],
                is_in_dataloader=False,
            )
            for name, tally in pool.stages.items()
        ]
        return WorkerPool(
            wait_share=wait_share,
            size=0 if is_inline else size,
            evidence=evidence,
            stages=stages,
            has_every_stage=True,
            blocked_share=pool.blocked_share,
            more_workers=None if is_inline else self._more_workers(pool, wait_share),
            summary=f"{who} cannot make batches as fast as training uses them.",
            winnable_share=wait_share / 2,
            lacks_cores=self._lacks_cores(pool),
        )

    def _lacks_cores(self, pool: FeederPool) -> bool:
        """Returns whether the job fills its cores itself. Others' load must not hide its fault."""
        cores = self.job.cores
        is_starved = pool.starved_share >= _STARVED_SHARE and pool.gil_share < _GIL_SHARE
        return is_starved and cores.are_full and (cores.used_by_others or 0) < 0.3 * cores.for_job

    def _batch_s(self, pool: FeederPool, wait_share: float) -> float | None:
        step_s = self.rank.step_s
        return step_s and step_s * (wait_share if pool.kind == "inline" else pool.at_work)

    def _leave_the_gil(self, pool: FeederPool) -> Iterator[PlanItem]:
        if pool.gil_share >= _GIL_SHARE:
            yield PlanItem(
                action=self.processes.format(work=self.work_of(pool))
                + " More threads would only take turns at the GIL.",
                guides=["loader-threads", self.guide],
                needs=[Need.WORKERS],
                kind=FixKind.MORE_WORKERS,
            )

    def _more_workers(self, pool: FeederPool, wait_share: float) -> Fixes | None:
        """Returns the advice to enlarge a pool, unless the GIL, a lock or the cores forbid it."""
        size, rest = pool.size, max(1 - wait_share, 0.01)
        if pool.gil_share >= _GIL_SHARE or next(iter(pool.stages)).kind.endswith("lock"):
            return None
        needed = math.ceil(HEADROOM * pool.at_work / rest)
        count = affordable_workers(needed, self.job.cores, 1 - pool.blocked_share)
        if count <= size:
            return None
        action, settings = self.enlarge(pool, count)
        waits = pool.blocked_share > 0.5
        risk = _BLOCKED_RISK if waits else "Each takes memory, and may draw other random numbers."
        if pool.kind == "thread" and not waits:
            risk = "Threads help only if that code lets go of the GIL. If not, use processes."
        # Only a pool that waits, and never rests, is sure to gain in proportion to its size.
        is_sure = waits and pool.busy_share("ahead") > 0.5 and self.rank.step_s
        speedup = 1 / Costs(model_s=rest, blocked_s=size, workers=count).step_s
        item = PlanItem(
            action=action,
            settings=settings,
            speedup=round(speedup, 2) if is_sure else None,
            basis="predicted" if is_sure else "guide",
            risk=risk,
            guides=[self.guide],
            needs=[Need.WORKERS],
            kind=FixKind.MORE_WORKERS,
        )
        return [item]

    def explain_no_prefetch(self, share: float) -> Explanation:
        fix = PlanItem(action=self.prefetching, guides=[self.guide], kind=FixKind.MORE_PREFETCH)
        return super().explain_no_prefetch(share)._replace(fixes=[fix])

    def explains(self, lines: Tally) -> bool:
        found = {locate(each.stack) for each in input_samples(self.rank)}
        return sum(time for line, time in lines.lines() if line in found) > lines.seconds / 2

    def costs(self) -> Costs | None:
        return None

    def timed_stages(self) -> list[schema.Stage]:
        lost, waited = self.rank.share(*INPUT_PARTS), self._waited_share
        shares = [(self._slowest, waited), (self._inline, lost - waited)]
        pool, share = max(shares, key=lambda each: each[1] if each[0] else -1)
        if pool is None or share < NOTABLE_SHARE:
            return []
        batch_s = self._batch_s(pool, share)
        return [
            schema.Stage(
                kind=name.kind,
                name=name.name,
                share=pool.share_of(tally.seconds),
                ms=in_ms(batch_s and batch_s * pool.share_of(tally.seconds)),
                location=tally.location(),
                lines=[
                    schema.LineShare(location=line, share=pool.share_of(seconds))
                    for line, seconds in tally.lines()[:5]
                ],
            )
            for name, tally in pool.stages.items()
        ]
