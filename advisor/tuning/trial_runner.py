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
        self.room = MemoryBudget.of(job)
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
        return {setup: pooled(found) for setup, found in self._timings.items() if found}

    def timing_of(self, setup: TrialSettings) -> Timing | None:
        """Returns the step time under these settings, running a trial if needed.

        None if it fails or would not fit in memory.
        """
        if setup not in self._timings:
            if why := self.room.why_not(setup):
                self._timings[setup] = []
                self._note(setup, "search", "skipped", why)
            else:
                self.time(setup, "search")
        return self.timed_settings.get(setup)

    def time(self, setup: TrialSettings, stage: Stage) -> Timing | None:
        """Runs one trial, and returns its step time if it finished."""
        label = CEILING_LABEL if stage == "ceiling" else setup.label(self.baseline)
        self._say(f"Trying: {label}")
        shape = setup.but(num_workers=0) if stage == "ceiling" else setup
        burst = self._pipeline.ledger.longest_burst
        pass_batches = None if stage == "ceiling" else self.pass_batches
        window = timing.plan_window(
            shape, burst, _WINDOW_S[stage], self._expected_s(setup, stage), pass_batches
        )
        order = self._order("replay" if stage == "ceiling" else "steps", setup, *window)
        outcome = self._session.carry_out(order)
        self._learn(outcome)
        each = timing.round_of(shape, burst)
        ranks = [
            timing.read_timing(answer, order, each, self._restart_s(answer, shape))
            for answer in outcome.answers
        ]
        found = max(filter(None, ranks), default=None)
        if found and stage == "search":
            self.start_shares[setup] = self._restart_s(outcome.answers[0], setup) / found.step_s
        kept = self.ceilings if stage == "ceiling" else self._timings[setup]
        kept += [found] if found else []
        self.trials.append(
            Trial(
                stage=stage,
                label=label,
                settings=setup.changes_from(self.baseline),
                status="done" if found else "ended" if outcome.status == "done" else outcome.status,
                step_ms=found and round(found.step_s * 1000, 3),
                detail=None if found else outcome.detail or "Too few of its steps could be timed.",
                other_programs_cores=outcome.other_programs_cores,
            )
        )
        return found

    def same_data(self, setup: TrialSettings) -> SameData:
        if setup.num_workers == self.baseline.num_workers == 0:
            return SameData("verified")  # the same code makes the batches in the same process
        if setup.num_workers not in self._checks:
            self._say(f"Checking the samples: {setup.num_workers} workers")
            workers = self.baseline.but(num_workers=setup.num_workers)
            order = self._order(
                "samples", workers, timed=max(_CHECKED_SAMPLES, 4 * setup.num_workers)
            )
            if self._within_epoch and not self.baseline.num_workers:
                why = f"Workers copy the data set once an epoch, and {self._within_epoch.why}"
                found = SameData("failed", why)
            else:
                found = judge_samples(self._session.carry_out(order), self._pipeline.loader)
            self._checks[setup.num_workers] = found
            if found.status != "verified":
                self._note(workers, "search", "rejected", found.why)
        return self._checks[setup.num_workers]

    def has_checked_samples(self, setup: TrialSettings) -> bool:
        found = self._checks.get(setup.num_workers)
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

    def would_go_stale(self, setup: TrialSettings) -> bool:
        return (
            bool(self.between_epochs)
            and setup.persistent_workers > self.baseline.persistent_workers
        )

    def read_source(self, files: Mapping[Path, bytes | None]) -> bool:
        """Finds what the job writes, once it trains, of all that its workers read.

        Returns False if the job ran without handing its loader to the trial.
        """
        outcome = self._session.carry_out(TrialRequest(kind="shared"))
        if state := next((answer.shared for answer in outcome.answers), None):
            self.builds_other_streams = state.builds_other_streams
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                source = LateWrites(state, files)
                self.between_epochs = source.between_epochs()
                self._within_epoch = source.within_epoch()
        return bool(outcome.answers) or outcome.status not in ("ended", "hung")

    def compare_caches(self) -> RankResult | None:
        self._say("Comparing a cold page cache with a warm one")
        batches = min(max(round(_CACHE_PASS_S / (self._pipeline.fetch_s or 1)), 1), 32)
        outcome = self._session.carry_out(self._order("caches", self.baseline, timed=batches))
        return next((answer for answer in outcome.answers if answer.warm), None)

    def _order(
        self,
        kind: Literal["steps", "replay", "samples", "caches"],
        setup: TrialSettings,
        skipped: int = 0,
        timed: int = 0,
        whole_passes: bool = False,
    ) -> TrialRequest:
        worker_counts = [setup.num_workers] + [self.baseline.num_workers] * (kind == "samples")
        return TrialRequest(
            kind=kind,
            settings=setup.loader_changes_from(self.baseline),
            torch_threads=setup.changes_from(self.baseline).get("torch_threads"),
            variables=dict.fromkeys(POOL_VARIABLES, "1") if setup.pool_threads else {},
            skipped=skipped,
            timed=timed,
            whole_passes=whole_passes,
            seconds=_STREAM_READING_S,
            forks=any(worker_counts),
            reads_in_trainer=not all(worker_counts),
        )

    def _expected_s(self, setup: TrialSettings, stage: Stage) -> float:
        if stage == "ceiling":
            return self._pipeline.rest_s
        if known := self.timed_settings.get(setup):
            return known.step_s
        # At best: erring towards a longer window.
        supply_s = self._pipeline.fetch_s / (setup.num_workers or 1)
        return min(max(self._pipeline.rest_s, supply_s), self._pipeline.step_s)

    def _restart_s(self, answer: RankResult, setup: TrialSettings) -> float:
        if not (setup.num_workers and self.pass_batches and answer.first_wait_s):
            return 0
        if setup.persistent_workers:
            return min(self._pipeline.fetch_s, answer.first_wait_s) / self.pass_batches
        return answer.first_wait_s / self.pass_batches

    def _learn(self, outcome: TrialResult) -> None:
        self.room.worker_bytes = max(self.room.worker_bytes, outcome.worker_bytes or 0)
        for answer in outcome.answers:
            self.room.batch_bytes = max(self.room.batch_bytes, answer.batch_bytes or 0)
            self._between_passes_s += answer.between_passes_s
            if answer.changes_dataset and not self.between_epochs:
                self.between_epochs = LateWrite("The job was seen to change its data set.", True)
            self.threads_set_at = answer.threads_set_at or self.threads_set_at
            self.pass_batches = self.pass_batches or answer.batches_in_pass

    def _note(
        self, setup: TrialSettings, stage: Stage, status: Literal["rejected", "skipped"], why: str
    ) -> None:
        settings, label = setup.changes_from(self.baseline), setup.label(self.baseline)
        self.trials.append(
            Trial(stage=stage, label=label, settings=settings, status=status, detail=why)
        )


def pooled(timings: list[Timing]) -> Timing:
    mean_s = statistics.fmean(each.step_s for each in timings)
    return Timing(mean_s, statistics.fmean(each.error_share for each in timings))


def _pass_batches(pipeline: Pipeline) -> float | None:
    """Returns the batches that the job draws in a pass, which may be fewer than its loader has."""
    ledger = pipeline.ledger
    passes = max(ledger.finished_passes, ledger.restarts)
    return ledger.batches / passes if passes else None
