"""Searches the training loader's settings, and keeps the best."""

from msgspec.structs import replace

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.proving.gain import LEAST_GAIN_SHARE
from stoker.advisor.proving.launcher import OutOfTime, Stopped
from stoker.advisor.proving.prover import PROOF_LAUNCHES
from stoker.advisor.tuning import loader_settings
from stoker.advisor.tuning.search import Search, is_at_ceiling
from stoker.advisor.tuning.settings import TrialSettings
from stoker.advisor.tuning.state import LEAST_FURTHER_LOSS_SHARE, SettingsSearch, TuningState
from stoker.advisor.tuning.trial_runner import TrialRunner, pooled
from stoker.tools.evidence.trials import Target
from stoker.tools.trials.sandbox import Sandbox
from stoker.tools.trials.session import Patience, Session

_CEILING_PAIRS = 3
# So far above the ceiling, one pair of trials settles that there is room.
_CLEAR_RATIO = 1.3
_LEAST_PATIENCE_S = 15
# Settings change no code, and a trial has read their samples, so less of an epoch is compared.
_SETTINGS_EPOCH_S = 5
_WORTH_MORE_CORES = 1.4


class SettingsTuner:
    def __init__(self, state: TuningState, may_reorder: bool, fixed: frozenset[str]) -> None:
        self._state = state
        self._may_reorder = may_reorder
        self._fixed = fixed

    def may_gain(self) -> bool:
        """Returns whether the job has a loader whose settings are worth a search."""
        state, job = self._state, self._state.job
        if not (job.ranks and job.has_every_rank and job.pipeline):
            return False
        if not state.kept:
            return True
        is_starved = state.is_held_back and job.losses["input"] >= LEAST_FURTHER_LOSS_SHARE
        return is_starved and state.has_spare_time()

    def run(self) -> None:
        """Tries settings on the job with the changes kept so far, and keeps the best."""
        state = self._state
        job, found = state.job, state.found
        pipeline = job.pipeline
        assert found.changed_report
        causes = {finding.cause for finding in found.changed_report.findings}
        assert pipeline
        running_s = _LEAST_PATIENCE_S + 10 * max(pipeline.step_s, pipeline.fetch_s)
        # Workers that are spawned import the job all over again.
        patience = Patience(4 * running_s + 3 * state.launch_s, running_s + state.launch_s)
        drawn = pipeline.ledger.batches + TrialSettings.of(pipeline).batches_in_flight
        sandbox, target = state.change.in_sandbox(state.sandbox), _target(pipeline)
        with Session(
            sandbox, target, len(job.ranks), patience, drawn, state.limits.check
        ) as session:
            runner = TrialRunner(session, job, pipeline, state.limits.say)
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
            self._keep_predicted(trials, sandbox)
            return
        if _reaches_ceiling(runner):
            self._state.found.result = "at_ceiling"
            return
        if not trials.pipeline.loader.iterable:
            trials.caches = runner.compare_caches()
        trials.winner = search.run()
        start_share = runner.start_shares.get(trials.winner, 0)
        trials.wants_persistence = search.has_short_epochs or start_share > LEAST_GAIN_SHARE
        if trials.winner == runner.baseline and not self._state.kept:
            if search.was_cut_short:
                raise OutOfTime("The time ran out.")
            untimed = [trial for trial in runner.trials if trial.status == "ended"]
            if untimed and len(runner.timed_settings) == 1:
                raise Stopped(f"No other setting could be timed. {untimed[-1].detail}")

    def _keep_predicted(self, trials: SettingsSearch, sandbox: Sandbox) -> None:
        """Takes the diagnosis's worker count, for a loader whose settings no trial can switch."""
        state = self._state
        found, pipeline = state.found, trials.pipeline
        advice = found.changed_report.plan if found.changed_report else []
        item = next((each for each in advice if "num_workers" in each.settings), None)
        found.gaps.append(
            "No trial could take over the loader, as when its class has an __iter__ of its own, so "
            "only the predicted worker count was tried."
        )
        if item and self._fixed.isdisjoint(item.needs):
            winner = trials.runner.baseline.but(num_workers=item.settings["num_workers"])
            proposal = loader_settings.propose(trials.job, pipeline, trials.runner, winner, sandbox)
            change = state.change.then(proposal.change)
            changed = state.look_at(change)
            count, seen = pipeline.settings.num_workers, changed.pipeline if changed.ranks else None
            if seen and seen.settings.num_workers == count and not change.settings:
                trials.is_overridden = True
                raise Stopped(
                    f"The job overrides its worker count: asked for {winner.num_workers}, its "
                    f"loader still had {count}. Ultralytics does that on a CPU, for example."
                )
            state.prover.launcher.shorten_epochs(_SETTINGS_EPOCH_S)
            state.keep(proposal, None)
            found.changed_report = None

    def _keep_winner(self, trials: SettingsSearch, winner: TrialSettings, sandbox: Sandbox) -> None:
        state = self._state
        runner, times = trials.runner, trials.runner.timed_settings
        if winner != runner.baseline and state.found.result != "at_ceiling":
            state.prover.launcher.shorten_epochs(_SETTINGS_EPOCH_S)
            speedup = times[runner.baseline].step_s / times[winner].step_s
            proposal = loader_settings.propose(trials.job, trials.pipeline, runner, winner, sandbox)
            # On top of a rewrite, more cores and other draws must buy more than a little.
            if not state.kept or speedup >= _WORTH_MORE_CORES:
                state.keep(proposal, speedup * (state.found.rough_speedup or 1))
                state.found.changed_report = None
            else:
                state.found.further = replace(
                    proposal.item, speedup=round(speedup, 2), basis="predicted"
                )

    def _may_search(self) -> bool:
        """Returns False once more trials would take the time that a proof of the best needs."""
        state = self._state
        assert state.found.settings
        needed_s = (PROOF_LAUNCHES + 1) * state.launch_s
        has_candidate = state.kept or len(state.found.settings.runner.timed_settings) > 1
        return not (has_candidate and needed_s / 2 < state.limits.left_s < needed_s)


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
