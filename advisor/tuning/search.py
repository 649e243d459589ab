"""Looks for the cheapest fast settings, starting where the diagnosis points."""

import math
from collections.abc import Callable, Collection

from stoker.advisor.diagnosis.cores import Cores
from stoker.advisor.diagnosis.libraries import dataloader
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.judging.fixes import worker_needs
from stoker.advisor.proving.gain import LEAST_GAIN_SHARE
from stoker.advisor.tuning.settings import TrialSettings
from stoker.advisor.tuning.timing import Timing
from stoker.advisor.tuning.trial_runner import TrialRunner, pooled

CEILING_SHARE = 0.05

_WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MAX_NOISE_SHARE = 0.06
_SHORT_EPOCH_S = 3
_CHEAP_SHARE = 0.3


class Search:
    def __init__(
        self,
        runner: TrialRunner,
        pipeline: Pipeline,
        cores: Cores,
        causes: Collection[str],
        may_reorder: bool,
        fixed: frozenset[str],
        has_time: Callable[[], bool],
    ) -> None:
        self.was_cut_short = False
        self._runner = runner
        self._baseline = runner.baseline
        self._pipeline = pipeline
        self._cores = cores
        self._causes = causes
        self._may_reorder = may_reorder and pipeline.settings.in_order is not None
        self._fixed = fixed
        self._has_time = has_time
        self._allowed_counts = range(max(_WORKER_COUNTS) + 1)

    def run(self) -> TrialSettings:
        # Each trial of a stream is a launch, and most streams fail this.
        while self._pipeline.loader.iterable and not self._keeps_samples(self._start()):
            pass
        self._explore(self._start())
        while not self._keeps_samples(winner := self._cheapest()):
            self._explore(self._start())
        return winner

    def best_so_far(self) -> TrialSettings:
        """Returns the best settings yet, whose samples may not have been checked."""
        return self._cheapest() if self._baseline in self._runner.timed_settings else self._baseline

    @property
    def has_short_epochs(self) -> bool:
        epoch_s = (self._runner.pass_batches or math.inf) * self._pipeline.rest_s
        return epoch_s < _SHORT_EPOCH_S or "worker_startup" in self._causes

    def _keeps_samples(self, settings: TrialSettings) -> bool:
        """Returns whether the settings are safe for the data. If not, fewer counts are left."""
        if settings == self._baseline:
            return True
        count, found = settings.num_workers, self._runner.same_data(settings)
        if found.status == "verified":
            return True
        self._allowed_counts = range(1, count // 2 + 1 if found.fewer_may_pass else 1)
        # With as many workers as before, it is no worse than before.
        return count == self._baseline.num_workers

    def _start(self) -> TrialSettings:
        count = self._baseline.num_workers
        if "worker_overhead" in self._causes and self._pipeline.fetch_s < self._pipeline.wait_s:
            count = 0
        elif "too_many_workers" in self._causes or "worker_startup" not in self._causes:
            count = dataloader.best_count(self._pipeline, self._cores)
        count = min(self._counts(), key=lambda each: (abs(each - count), -each))
        settings = self._baseline.but(num_workers=count)
        # Without persistence, short epochs would make more workers look worse than they are.
        if self.has_short_epochs and not self._runner.between_epochs:
            settings = settings.but(persistent_workers=True)
        memory = self._runner.memory
        while memory.why_not(settings) and settings.num_workers > self._baseline.num_workers:
            self._runner.timing_of(settings)  # records why it was skipped
            fewer = max(n for n in self._counts() if n < settings.num_workers)
            settings = settings.but(num_workers=fewer)
        return settings

    def _counts(self) -> list[int]:
        """Returns the worker counts to try. Workers that wait for storage need no core."""
        most = 2 * self._cores.for_rank / max(1 - self._pipeline.fetch.blocked_share, 0.01)
        counts = {count for count in _WORKER_COUNTS if count <= max(most, 2)}
        counts.intersection_update(self._allowed_counts)
        now = self._baseline.num_workers
        return sorted(n for n in counts | {now} if self._fixed.isdisjoint(worker_needs(now, n)))

    def _explore(self, start: TrialSettings) -> None:
        best = start if self._timing(start) else self._baseline
        # Batches may cost less to make than to pass on.
        known = self._timing(best)
        if 0 in self._counts() and known and self._pipeline.fetch_s < _CHEAP_SHARE * known.step_s:
            best = self._as_good(best, best.but(num_workers=0))
        spare_cores = max(int(self._cores.for_rank) - best.num_workers, 1)
        if best.torch_threads > spare_cores:
            best = self._better(best, best.but(torch_threads=spare_cores))
        if "thread_oversubscription" in self._causes and best.num_workers:
            best = self._better(best, best.but(pool_threads=1))
        best = self._climb(best)
        if self._runner.start_shares.get(best, 0) > LEAST_GAIN_SHARE:
            best = self._better(best, best.but(persistent_workers=True))
        if self._pipeline.rank.trainer.uses_cuda:
            best = self._better(best, best.but(pin_memory=not best.pin_memory))
        if self._pipeline.is_uneven or self._pipeline.ledger.longest_burst > 1:
            best = self._deepen(best)
        if self._may_reorder and best.num_workers > 1:
            best = self._better(best, best.but(in_order=False))
        best = self._descend(best)
        for name in best.changes_from(self._baseline):
            if name != "num_workers":
                best = self._as_good(best, best.but(**{name: getattr(self._baseline, name)}))

    def _climb(self, best: TrialSettings) -> TrialSettings:
        for count in (count for count in self._counts() if count > best.num_workers):
            tried = best.but(num_workers=count)
            if (best := self._better(best, tried)) != tried:
                break
        return best

    def _deepen(self, best: TrialSettings) -> TrialSettings:
        for _ in range(3):
            tried = best.but(prefetch_factor=2 * best.prefetch_factor)
            if (best := self._better(best, tried)) != tried:
                break
        return best

    def _descend(self, best: TrialSettings) -> TrialSettings:
        for count in [count for count in reversed(self._counts()) if count < best.num_workers]:
            tried = best.but(num_workers=count)
            # So few could not keep up even if nothing else took time.
            batch_interval_s = self._pipeline.fetch.unstarved_s / (count or 1)
            known = self._timing(best)
            if known and batch_interval_s > 1.3 * known.step_s:
                break
            if (best := self._as_good(best, tried)) != tried:
                break
        return best

    def _better(self, best: TrialSettings, other: TrialSettings) -> TrialSettings:
        known = self._timing(best)
        if known and self._runner.ceilings and is_at_ceiling(known, pooled(self._runner.ceilings)):
            return best
        found = None if self._runner.would_go_stale(other) else self._timing(other)
        return other if found and (not known or not _is_within_noise(known, found)) else best

    def _as_good(self, best: TrialSettings, other: TrialSettings) -> TrialSettings:
        known, found = self._timing(best), self._timing(other)
        return other if found and (not known or _is_within_noise(found, known)) else best

    def _timing(self, settings: TrialSettings) -> Timing | None:
        if settings not in self._runner.timed_settings and not self._has_time():
            self.was_cut_short = True
            return None
        return self._runner.timing_of(settings)

    def _cheapest(self) -> TrialSettings:
        allowed = {
            settings: found
            for settings, found in self._runner.timed_settings.items()
            if settings.num_workers in self._counts() and not self._runner.would_go_stale(settings)
        }
        fastest = min(allowed.values())
        near = [settings for settings, found in allowed.items() if _is_within_noise(found, fastest)]
        if self._baseline in near:
            return self._baseline
        return min(near, key=self._cost)

    def _cost(self, settings: TrialSettings) -> tuple[int, int]:
        return settings.batches_in_flight, len(settings.changes_from(self._baseline))


def is_at_ceiling(found: Timing, ceiling: Timing) -> bool:
    return found.step_s <= (1 + CEILING_SHARE) * ceiling.step_s


def _is_within_noise(found: Timing, best: Timing) -> bool:
    """Returns whether `found` is as fast as `best` within their errors, or faster."""
    noise_share = min(found.error_share + best.error_share, _MAX_NOISE_SHARE)
    return found.step_s <= best.step_s * (1 + max(noise_share, LEAST_GAIN_SHARE))
