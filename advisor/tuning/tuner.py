"""The course of a tuning: rewrites of the code, then loader settings, and then the proof."""

from dataclasses import dataclass, field
from typing import Literal

from libcst import CSTValidationError
from msgspec.structs import replace

from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.causes import Cause
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.conclusion import with_next_limit
from stoker.advisor.proving.data_check import DataCheck
from stoker.advisor.proving.gain import LEAST_GAIN_SHARE
from stoker.advisor.proving.launcher import Broken, OutOfTime, Stopped, TrialLimits
from stoker.advisor.proving.look import look
from stoker.advisor.proving.prover import PROOF_LAUNCHES, Prover, gains_only_later, rough_speedup
from stoker.advisor.report.schema import PlanItem, Report
from stoker.advisor.report.tuning import Proof, Result, Trial
from stoker.advisor.tuning import loader_settings, unwritten
from stoker.advisor.tuning.proposal import Proposal, combined
from stoker.advisor.tuning.proposers import proposals
from stoker.advisor.tuning.search import CEILING_SHARE, Search, is_at_ceiling
from stoker.advisor.tuning.settings import TrialSettings
from stoker.advisor.tuning.study import Study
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
_MAX_REWRITES, _MAX_TRIES = 4, 4
# For the first rewrite and for each further one, which must be worth a longer patch. The gain is
# that in the launches which compare the data, whose times are rough.
_LEAST_LOSS_SHARES, _LEAST_ROUGH_GAINS = (0.1, 0.2), (1.08, 1.2)
_WORTH_MORE_CORES = 1.4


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
    # The diagnosis of the job with the best change, if it was seen so.
    changed_report: Report | None = None
    # Settings that would gain a little on top of the best, and what follows where no rewrite fits.
    further: PlanItem | None = None
    advice: PlanItem | None = None
    evidence: list[str] = field(default_factory=list)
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
        # The last study's rewrites. None once the job has changed since.
        self._untried: list[Proposal] | None = None
        # Set by a cache that fills in the first epoch, which is all that a look at the job sees.
        self._gains_later = False
        self._has_run_short = False

    def tune(self, job: JobProfile, report: Report) -> TuningResult:
        found = self._found
        self._launch_s = job.evidence.launch.seconds if job.evidence.launch else 0
        try:
            self._job, found.changed_report = job, report
            self._prover.launcher.step = "backward" if job.most_starved_rank.trains else "batch"
            self._rewrite(follows_settings=False)
            if self._may_gain_by_settings:
                self._search_settings(self._job)
            if not (found.settings and found.best and found.best.item.settings):
                self._rewrite(follows_settings=True)
            self._prove()
        except Stopped as stop:
            found.result = "inconclusive"
            found.why_inconclusive = self._prover.explain(stop, self._launch_s)
        found.launches += len(self._prover.launcher.seconds)
        return found

    @property
    def _change(self) -> Change:
        return combined(self._kept).change

    def _keep(self, proposal: Proposal, rough_speedup: float | None) -> None:
        self._kept.append(proposal)
        self._found.best, self._found.rough_speedup = combined(self._kept), rough_speedup

    def _rewrite(self, follows_settings: bool) -> None:
        """Keeps the first rewrite that gains, looks at the job again, and so goes on."""
        while self._is_held_back and len(self._kept) < _MAX_REWRITES and self._has_spare_time:
            if self._untried is None:
                self._untried = self._study()
            turn = [each for each in self._untried if follows_settings or not each.follows_settings]
            self._untried = [each for each in self._untried if each not in turn]
            if not any(self._keeps(each) for each in turn[:_MAX_TRIES] if self._has_spare_time):
                return
            self._untried = None
            if not self._gains_later:
                self._look_again()

    def _study(self) -> list[Proposal]:
        found = self._found
        try:
            study = Study(self._prover.launcher, self._change, self._job)
        except (Broken, SyntaxError, ValueError, RecursionError, CSTValidationError) as error:
            found.gaps.append(f"No rewrite was tried, as its lines could not be watched. {error}")
            return []
        found.advice = unwritten.advice(study)
        found.evidence += filter(None, [None if self._kept else unwritten.untouched_fields(study)])
        proposed = proposals(study)
        found.gaps += study.gaps
        return proposed

    def _keeps(self, proposal: Proposal) -> bool:
        """Compares a rewrite's data, and keeps it if that is the same and the job is faster."""
        change, found = self._change.then(proposal.change), self._found
        status: Literal["failed", "rejected"] = "rejected"
        try:
            check = self._prover.check(change)
        except Broken as error:
            status, why = "failed", str(error)
        else:
            speedup = rough_speedup(check)
            if not _has_same_values(check):
                why = (
                    check.reason
                    or (check.difference and check.difference.detail)
                    or "It draws other random numbers."
                )
            elif speedup < _LEAST_ROUGH_GAINS[bool(self._kept)] * (found.rough_speedup or 1):
                why = "It keeps the data, and gains too little."
            else:
                self._keep(proposal, speedup)
                self._gains_later, found.advice = gains_only_later(check), None
                return True
        found.trials.append(
            Trial(stage="search", label=proposal.change.label, status=status, detail=why)
        )
        return False

    def _look_again(self) -> None:
        change, found = self._change, self._found
        self._job = JobProfile(look(change.in_sandbox(self._sandbox), self._limits, change.label))
        found.changed_report = judge_profile(self._job, "tune")
        found.launches += 1
        self._limits.check()

    @property
    def _is_held_back(self) -> bool:
        """Whether the job as last seen loses enough to its own code for a rewrite to pay."""
        report = self._found.changed_report
        if self._gains_later or not (report and self._job.ranks and self._job.has_every_rank):
            return False
        is_debugging = any(each.cause == Cause.DEBUG_MODE for each in report.findings)
        return (
            is_debugging
            or self._job.losses["input"] + self._job.losses["host"]
            >= _LEAST_LOSS_SHARES[bool(self._kept)]
        )

    @property
    def _may_gain_by_settings(self) -> bool:
        has_loader = self._job.ranks and self._job.has_every_rank and self._job.pipeline
        is_starved = self._is_held_back and self._job.losses["input"] >= _LEAST_LOSS_SHARES[1]
        return bool(has_loader) and (not self._kept or (is_starved and self._has_spare_time))

    @property
    def _has_spare_time(self) -> bool:
        has_time = self._limits.left_s > (PROOF_LAUNCHES + 2) * self._launch_s
        self._has_run_short |= not has_time
        return has_time

    def _search_settings(self, job: JobProfile) -> None:
        """Tries settings on the job with the changes kept so far, and keeps the best."""
        pipeline, found = job.pipeline, self._found
        assert found.changed_report
        causes = {finding.cause for finding in found.changed_report.findings}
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
        if not runner.read_source(sandbox.files):
            return self._keep_predicted(trials, sandbox)
        if _reaches_ceiling(runner):
            self._found.result = "at_ceiling"
            return None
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
        return None

    def _keep_predicted(self, trials: SettingsSearch, sandbox: Sandbox) -> None:
        """Takes the diagnosis's worker count, for a loader whose settings no trial can switch."""
        found, pipeline = self._found, trials.pipeline
        advice = found.changed_report.plan if found.changed_report else []
        item = next((each for each in advice if "num_workers" in each.settings), None)
        found.gaps.append(
            "No trial could take over the loader, as when its class has an __iter__ of its own, so "
            "only the predicted worker count was tried."
        )
        if item and self._fixed.isdisjoint(item.needs):
            winner = trials.runner.baseline.but(num_workers=item.settings["num_workers"])
            proposal = loader_settings.propose(trials.job, pipeline, trials.runner, winner, sandbox)
            self._prover.launcher.shorten_epochs(_SETTINGS_EPOCH_S)
            self._keep(proposal, None)
            found.changed_report = None

    def _keep_winner(self, trials: SettingsSearch, winner: TrialSettings, sandbox: Sandbox) -> None:
        runner, times = trials.runner, trials.runner.timed_settings
        if winner != runner.baseline and self._found.result != "at_ceiling":
            self._prover.launcher.shorten_epochs(_SETTINGS_EPOCH_S)
            speedup = times[runner.baseline].step_s / times[winner].step_s
            proposal = loader_settings.propose(trials.job, trials.pipeline, runner, winner, sandbox)
            # On top of a rewrite, more cores and other draws must buy more than a little.
            if not self._kept or speedup >= _WORTH_MORE_CORES:
                self._keep(proposal, speedup * (self._found.rough_speedup or 1))
                self._found.changed_report = None
            else:
                self._found.further = replace(
                    proposal.item, speedup=round(speedup, 2), basis="predicted"
                )

    def _may_search(self) -> bool:
        """Returns False once more trials would take the time that a proof of the best needs."""
        assert self._found.settings
        needed_s = (PROOF_LAUNCHES + 1) * self._launch_s
        has_candidate = self._kept or len(self._found.settings.runner.timed_settings) > 1
        return not (has_candidate and needed_s / 2 < self._limits.left_s < needed_s)

    def _prove(self) -> None:
        """Proves all that was kept. If that fails, it tries without the latest part."""
        found = self._found
        is_fed = (
            not found.settings and self._job.ranks and self._job.losses["input"] < CEILING_SHARE
        )
        found.result = (
            "at_ceiling"
            if found.result == "at_ceiling" or (is_fed and not self._kept)
            else "no_gain"
        )
        if self._has_run_short and not self._kept and found.result == "no_gain":
            raise OutOfTime("There was no time to try rewrites.")
        while self._kept:
            found.best = combined(self._kept)
            found.proof = proof = self._prover.prove(found.best.change)
            found.trials += proof.trials
            if proof.result == "improved":
                found.result = "improved"
                found.gaps += self._prover.gaps
                if found.changed_report and not self._gains_later:
                    found.proof = with_next_limit(proof, found.changed_report)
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
            found.changed_report = None
        found.best = None


def _has_same_values(check: DataCheck) -> bool:
    """A rewrite must keep the bytes. Only a job that is random whatever its seed is excused."""
    is_as_random = check.differs_by and not check.has_other_draws
    return check.verdict == "identical" or (check.verdict == "equivalent" and bool(is_as_random))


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
