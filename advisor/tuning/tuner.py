"""The course of a tuning: rewrites of the code, then loader settings, and then the proof."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.gain import LEAST_GAIN_SHARE
from stoker.advisor.proving.launcher import OutOfTime, Stopped, TrialLimits
from stoker.advisor.proving.prover import PROOF_LAUNCHES, Prover
from stoker.advisor.report.schema import Report
from stoker.advisor.report.tuning import Proof, Result, Trial
from stoker.advisor.tuning import loader_settings
from stoker.advisor.tuning.proposal import Proposal, combined
from stoker.advisor.tuning.search import Search, is_at_ceiling
from stoker.advisor.tuning.settings import TrialSettings
from stoker.advisor.tuning.trial_runner import TrialRunner, pooled
from stoker.tools.evidence.trials import RankResult, Target
from stoker.tools.trials.sandbox import Sandbox
from stoker.tools.trials.session import Patience, Session

_CEILING_PAIRS = 3
# So far above the ceiling, one pair of trials settles that there is room.
_CLEAR_RATIO = 1.3
_LEAST_PATIENCE_S = 15
# Settings change no code, and a trial has read their samples, so less of an epoch is compared.
_SETTINGS_EPOCH_S = 5


@dataclass
class SettingsSearch:
    """What the trials of one loader's settings showed."""

    job: JobProfile
    pipeline: Pipeline
    runner: TrialRunner
    winner: TrialSettings | None = None
    wants_persistence: bool = False
    caches: RankResult | None = None
    was_cut_short: bool = False


@dataclass
class TuningResult:
    """What a tuning showed, however far it got."""

    result: Result = "inconclusive"
    why_inconclusive: str = ""
    # The best so far. It is proven only if the result is `improved`.
    best: Proposal | None = None
    # How much faster the best ran in the trials that chose it.
    rough_speedup: float | None = None
    proof: Proof | None = None
    settings: SettingsSearch | None = None
    trials: list[Trial] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    launches: int = 0


class Tuner:
    def __init__(
        self, sandbox: Sandbox, limits: TrialLimits, may_reorder: bool, fixed: frozenset[str]
    ) -> None:
        """`fixed` holds each Need that the user has ruled out."""
        self._sandbox, self._limits = sandbox, limits
        self._may_reorder, self._fixed = may_reorder, fixed
        self._prover = Prover(sandbox, limits)
        self._found = TuningResult()
        self._kept: list[Proposal] = []

    def tune(self, job: JobProfile, report: Report) -> TuningResult:
        found = self._found
        self._launch_s = job.evidence.launch.seconds if job.evidence.launch else 0
        try:
            self._search_settings(job, {finding.cause for finding in report.findings})
            self._prove()
        except Stopped as stop:
            found.result = "inconclusive"
            found.why_inconclusive = self._prover.explain(stop, self._launch_s)
        found.launches += len(self._prover.launcher.seconds)
        return found

    @property
    def _change(self) -> Change:
        return combined(self._kept).change

    def _keep(self, proposal: Proposal, rough_speedup: float) -> None:
        self._kept.append(proposal)
        self._found.best, self._found.rough_speedup = combined(self._kept), rough_speedup

    def _search_settings(self, job: JobProfile, causes: Collection[str]) -> None:
        """Tries settings on the job with the changes kept so far, and keeps the best."""
        pipeline, found = job.pipeline, self._found
        assert pipeline
        running_s = _LEAST_PATIENCE_S + 10 * max(pipeline.step_s, pipeline.fetch_s)
        # Workers that are spawned import the job all over again.
        patience = Patience(4 * running_s + 3 * self._launch_s, running_s + self._launch_s)
        drawn = pipeline.ledger.batches + TrialSettings.of(pipeline).batches_in_flight
        sandbox, target = self._change.in_sandbox(self._sandbox), _target(pipeline)
        with Session(
            sandbox, target, len(job.ranks), patience, drawn, self._limits.check
        ) as session:
            runner = TrialRunner(session, job, pipeline, self._limits.say)
            found.settings = trials = SettingsSearch(job, pipeline, runner)
            search = Search(
                runner,
                pipeline,
                job.cores,
                causes,
                self._may_reorder,
                self._fixed,
                self._may_search,
            )
            try:
                self._find_winner(trials, search, sandbox)
            finally:
                found.launches += session.launches
                found.trials += runner.trials
                trials.was_cut_short = search.was_cut_short
                self._keep_winner(trials, trials.winner or search.best_so_far(), sandbox)

    def _find_winner(self, trials: SettingsSearch, search: Search, sandbox: Sandbox) -> None:
        runner = trials.runner
        runner.read_source(sandbox.files)
        if _reaches_ceiling(runner):
            self._found.result = "at_ceiling"
            return
        if not trials.pipeline.loader.iterable:
            trials.caches = runner.compare_caches()
        trials.winner = search.run()
        start_share = runner.start_shares.get(trials.winner, 0)
        trials.wants_persistence = search.has_short_epochs or start_share > LEAST_GAIN_SHARE
        if trials.winner == runner.baseline and not self._kept:
            if search.was_cut_short:
                raise OutOfTime("The time ran out.")
            untimed = [trial for trial in runner.trials if trial.status == "ended"]
            if untimed and len(runner.timed_settings) == 1:
                raise Stopped(f"No other setting could be timed. {untimed[-1].detail}")

    def _keep_winner(self, trials: SettingsSearch, winner: TrialSettings, sandbox: Sandbox) -> None:
        runner, times = trials.runner, trials.runner.timed_settings
        if winner != runner.baseline and self._found.result != "at_ceiling":
            if not self._kept:
                self._prover = Prover(self._sandbox, self._limits, None, _SETTINGS_EPOCH_S)
            speedup = times[runner.baseline].step_s / times[winner].step_s
            proposal = loader_settings.propose(trials.job, trials.pipeline, runner, winner, sandbox)
            self._keep(proposal, speedup * (self._found.rough_speedup or 1))

    def _may_search(self) -> bool:
        """Returns False once more trials would take the time that a proof of the best needs."""
        assert self._found.settings
        needed_s = (PROOF_LAUNCHES + 1) * self._launch_s
        has_candidate = self._kept or len(self._found.settings.runner.timed_settings) > 1
        return not (has_candidate and needed_s / 2 < self._limits.left_s < needed_s)

    def _prove(self) -> None:
        """Proves all that was kept. If that fails, it tries without the latest part."""
        found = self._found
        found.result = found.result if found.result == "at_ceiling" else "no_gain"
        while self._kept:
            found.best = combined(self._kept)
            found.proof = proof = self._prover.prove(found.best.change)
            found.trials += proof.trials
            if proof.result == "improved":
                found.result, found.gaps = "improved", self._prover.gaps
                return
            # A difference that cannot be judged rules the change out. All else ends the tuning.
            if proof.result == "inconclusive" and not proof.first_difference:
                raise Stopped(proof.reason)
            if proof.reason:
                status: Literal["failed", "rejected"] = (
                    "failed" if proof.result == "failed" else "rejected"
                )
                label = found.best.change.label
                found.trials.append(
                    Trial(stage="confirm", label=label, status=status, detail=proof.reason)
                )
            self._kept.pop()
        found.best = None


def _reaches_ceiling(runner: TrialRunner) -> bool:
    for _ in range(_CEILING_PAIRS):
        if not runner.time(runner.baseline, "search"):
            raise Stopped(f"The job as it is could not be timed. {runner.trials[-1].detail}")
        if not runner.time(runner.baseline, "ceiling"):
            return False
        baseline, ceiling = runner.timed_settings[runner.baseline], pooled(runner.ceilings)
        if baseline.step_s > _CLEAR_RATIO * ceiling.step_s:
            return False
    return is_at_ceiling(baseline, ceiling)


def _target(pipeline: Pipeline) -> Target:
    frames = pipeline.rank.trainer.resolve(pipeline.loader.built_at)
    return Target(
        built_at=[(frame.file, frame.line) for frame in frames if frame.is_users],
        dataset=pipeline.loader.dataset,
        trains=pipeline.rank.trains,
    )
