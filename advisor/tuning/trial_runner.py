"""Runs trials on one job's training loader, and keeps their record."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.report.tuning import Stage, Trial
from stoker.advisor.tuning import timing
from stoker.advisor.tuning.late_writes import LateWrite, LateWrites
from stoker.advisor.tuning.settings import POOL_VARIABLES, MemoryBudget, TrialSettings
from stoker.advisor.tuning.timing import Timing
from stoker.advisor.tuning.worker_samples import SameData, judge_samples
from stoker.advisor.units import counted
from stoker.tools.evidence.stacks import Frame
from stoker.tools.evidence.trials import RankResult, TrialRequest, TrialResult
from stoker.tools.trials.session import Session

CEILING_LABEL = "free input (ceiling)"

_WINDOW_S = {"ceiling": 0.6, "search": 0.8}
_STREAM_READING_S = 1.5
_CHECKED_SAMPLES = 64
_CACHE_PASS_S = 0.3


class TrialRunner:
    def __init__(
        self, session: Session, job: JobProfile, pipeline: Pipeline, say: Callable[[str], None]
    ) -> None:
        self.baseline = TrialSettings.of(pipeline)
        self.memory = MemoryBudget.of(job)
        self.trials: list[Trial] = []
        self.ceilings: list[Timing] = []
        # The part of an epoch that goes to starting it.
        self.start_shares: dict[TrialSettings, float] = {}
        # What persistent workers would miss, and what any worker would.
        self.between_epochs: LateWrite | None = LateWrite("The job's source could not be read.")
        self._within_epoch: LateWrite | None = None
        self.builds_other_streams = False
        self.threads_set_at: Frame | None = None
        self.pass_batches = _pass_batches(pipeline)
        self._session = session
        self._pipeline = pipeline
        self._say = say
        self._between_passes_s: list[float] = []
        self._timings: dict[TrialSettings, list[Timing]] = defaultdict(list)
        self._checks: dict[int, SameData] = {}

    @property
    def timed_settings(self) -> dict[TrialSettings, Timing]:
        return {settings: pooled(found) for settings, found in self._timings.items() if found}

    def timing_of(self, settings: TrialSettings) -> Timing | None:
        """Returns the step time under these settings, running a trial if needed.

        None if it fails or would not fit in memory.
        """
        if settings not in self._timings:
            if why := self.memory.why_not(settings):
                self._timings[settings] = []
                self._note(settings, "search", "skipped", why)
            else:
                self.time(settings, "search")
        return self.timed_settings.get(settings)

    def time(self, settings: TrialSettings, stage: Stage) -> Timing | None:
        """Runs one trial, and returns its step time if it finished."""
        label = CEILING_LABEL if stage == "ceiling" else settings.label(self.baseline)
        self._say(f"Trying: {label}")
        shape = settings.but(num_workers=0) if stage == "ceiling" else settings
        burst = self._pipeline.ledger.longest_burst
        pass_batches = None if stage == "ceiling" else self.pass_batches
        window = timing.plan_window(
            shape, burst, _WINDOW_S[stage], self._expected_s(settings, stage), pass_batches
        )
        request = self._request("replay" if stage == "ceiling" else "steps", settings, *window)
        result = self._session.carry_out(request)
        self._learn(result)
        round_steps = timing.round_of(shape, burst)
        ranks = [
            timing.read_timing(rank, request, round_steps, self._restart_s(rank, shape))
            for rank in result.answers
        ]
        found = max(filter(None, ranks), default=None)
        if found and stage == "search":
            restart_s = self._restart_s(result.answers[0], settings)
            self.start_shares[settings] = restart_s / found.step_s
        kept = self.ceilings if stage == "ceiling" else self._timings[settings]
        if found:
            kept.append(found)
        failure = "ended" if result.status == "done" else result.status
        self.trials.append(
            Trial(
                stage=stage,
                label=label,
                settings=settings.changes_from(self.baseline),
                status="done" if found else failure,
                step_ms=found and round(found.step_s * 1000, 3),
                detail=None if found else result.detail or "Too few of its steps could be timed.",
                other_programs_cores=result.other_programs_cores,
            )
        )
        return found

    def same_data(self, settings: TrialSettings) -> SameData:
        if settings.num_workers == self.baseline.num_workers == 0:
            return SameData("verified")  # the same code makes the batches in the same process
        if settings.num_workers not in self._checks:
            self._say(f"Checking the samples: {counted(settings.num_workers, 'worker')}")
            workers = self.baseline.but(num_workers=settings.num_workers)
            request = self._request(
                "samples", workers, timed=max(_CHECKED_SAMPLES, 4 * settings.num_workers)
            )
            if self._within_epoch and not self.baseline.num_workers:
                why = f"Workers copy the data set once an epoch, and {self._within_epoch.why}"
                found = SameData("failed", why)
            else:
                found = judge_samples(self._session.carry_out(request), self._pipeline.loader)
            self._checks[settings.num_workers] = found
            if found.status != "verified":
                self._note(workers, "search", "rejected", found.why)
        return self._checks[settings.num_workers]

    def has_checked_samples(self, settings: TrialSettings) -> bool:
        found = self._checks.get(settings.num_workers)
        return found is not None and found.status == "verified"

    @property
    def doubt(self) -> tuple[int, SameData] | None:
        """The fewest workers whose samples did not pass, with the reason."""
        doubts = [
            (count, found)
            for count, found in self._checks.items()
            if found.status == "failed"
            or (found.status == "unknown" and count != self.baseline.num_workers)
        ]
        return min(doubts, default=None)

    @property
    def between_epochs_s(self) -> float | None:
        """Each step's part of the time between epochs. None if no epoch was seen to end."""
        if not (self._between_passes_s and self.pass_batches):
            return None
        return statistics.median(self._between_passes_s) / self.pass_batches

    def would_go_stale(self, settings: TrialSettings) -> bool:
        adds_persistence = settings.persistent_workers > self.baseline.persistent_workers
        return bool(self.between_epochs) and adds_persistence

    def read_source(self, files: Mapping[Path, bytes | None]) -> bool:
        """Finds what the job writes, once it trains, of all that its workers read.

        Returns False if the job ran without handing its loader to the trial.
        """
        result = self._session.carry_out(TrialRequest(kind="shared"))
        if state := next((rank_result.shared for rank_result in result.answers), None):
            self.builds_other_streams = state.builds_other_streams
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                source = LateWrites(state, files)
                self.between_epochs = source.between_epochs()
                self._within_epoch = source.within_epoch()
        return bool(result.answers) or result.status not in ("ended", "hung")

    def compare_caches(self) -> RankResult | None:
        self._say("Comparing a cold page cache with a warm one")
        batches = min(max(round(_CACHE_PASS_S / (self._pipeline.fetch_s or 1)), 1), 32)
        result = self._session.carry_out(self._request("caches", self.baseline, timed=batches))
        return next((rank_result for rank_result in result.answers if rank_result.warm), None)

    def _request(
        self,
        kind: Literal["steps", "replay", "samples", "caches"],
        settings: TrialSettings,
        skipped: int = 0,
        timed: int = 0,
        whole_passes: bool = False,
    ) -> TrialRequest:
        worker_counts = [settings.num_workers]
        if kind == "samples":
            worker_counts.append(self.baseline.num_workers)
        return TrialRequest(
            kind=kind,
            settings=settings.loader_changes_from(self.baseline),
            torch_threads=settings.changes_from(self.baseline).get("torch_threads"),
            variables=dict.fromkeys(POOL_VARIABLES, "1") if settings.pool_threads else {},
            skipped=skipped,
            timed=timed,
            whole_passes=whole_passes,
            seconds=_STREAM_READING_S,
            forks=any(worker_counts),
            reads_in_trainer=not all(worker_counts),
        )

    def _expected_s(self, settings: TrialSettings, stage: Stage) -> float:
        if stage == "ceiling":
            return self._pipeline.rest_s
        if known := self.timed_settings.get(settings):
            return known.step_s
        # At best: erring towards a longer window.
        batch_interval_s = self._pipeline.fetch_s / (settings.num_workers or 1)
        return min(max(self._pipeline.rest_s, batch_interval_s), self._pipeline.step_s)

    def _restart_s(self, rank_result: RankResult, settings: TrialSettings) -> float:
        if not (settings.num_workers and self.pass_batches and rank_result.first_wait_s):
            return 0
        if settings.persistent_workers:
            return min(self._pipeline.fetch_s, rank_result.first_wait_s) / self.pass_batches
        return rank_result.first_wait_s / self.pass_batches

    def _learn(self, result: TrialResult) -> None:
        self.memory.worker_bytes = max(self.memory.worker_bytes, result.worker_bytes or 0)
        for rank_result in result.answers:
            self.memory.batch_bytes = max(self.memory.batch_bytes, rank_result.batch_bytes or 0)
            self._between_passes_s += rank_result.between_passes_s
            if rank_result.changes_dataset and not self.between_epochs:
                self.between_epochs = LateWrite("The job was seen to change its data set.", True)
            self.threads_set_at = rank_result.threads_set_at or self.threads_set_at
            self.pass_batches = self.pass_batches or rank_result.batches_in_pass

    def _note(
        self,
        settings: TrialSettings,
        stage: Stage,
        status: Literal["rejected", "skipped"],
        why: str,
    ) -> None:
        changes, label = settings.changes_from(self.baseline), settings.label(self.baseline)
        self.trials.append(
            Trial(stage=stage, label=label, settings=changes, status=status, detail=why)
        )


def pooled(timings: list[Timing]) -> Timing:
    mean_s = statistics.fmean(each.step_s for each in timings)
    return Timing(mean_s, statistics.fmean(each.error_share for each in timings))


def _pass_batches(pipeline: Pipeline) -> float | None:
    """Returns the batches that the job draws in a pass, which may be fewer than its loader has."""
    ledger = pipeline.ledger
    passes = max(ledger.finished_passes, ledger.restarts)
    return ledger.batches / passes if passes else None
