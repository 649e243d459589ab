"""The course of a tuning: rewrites of the code, then loader settings, and then the proof."""

from typing import Literal

from stoker.advisor.proving.conclusion import with_next_limit
from stoker.advisor.proving.launcher import OutOfTime, Stopped
from stoker.advisor.report.tuning import Proof, Trial
from stoker.advisor.tuning.proposal import combined
from stoker.advisor.tuning.rewriter import Rewriter
from stoker.advisor.tuning.search import CEILING_SHARE
from stoker.advisor.tuning.settings_tuner import SettingsTuner
from stoker.advisor.tuning.state import TuningResult, TuningState


class Tuner:
    def __init__(self, state: TuningState, may_reorder: bool, fixed: frozenset[str]) -> None:
        """Prepares a tuning. `fixed` holds each Need that the user has ruled out."""
        self._state = state
        self._rewriter = Rewriter(state)
        self._settings_tuner = SettingsTuner(state, may_reorder, fixed)

    def tune(self) -> TuningResult:
        """Runs every stage, and returns what they showed, however far they got."""
        state = self._state
        found, launcher = state.found, state.prover.launcher
        try:
            launcher.step = "backward" if state.job.most_starved_rank.trains else "batch"
            self._rewriter.run(follows_settings=False)
            if self._settings_tuner.may_gain():
                self._settings_tuner.run()
            if not (found.settings and found.best and found.best.item.settings):
                self._rewriter.run(follows_settings=True)
            self._prove()
        except Stopped as stop:
            found.result = "inconclusive"
            found.why_inconclusive = state.prover.explain(stop, state.launch_s)
        found.launches += len(launcher.seconds)
        return found

    def _prove(self) -> None:
        """Proves all that was kept. If that fails, it tries without the latest part."""
        state = self._state
        found = state.found
        job = state.job
        is_fed = not found.settings and job.ranks and job.losses["input"] < CEILING_SHARE
        if found.result != "at_ceiling":
            found.result = "at_ceiling" if is_fed and not state.kept else "no_gain"
        if state.has_run_short and not state.kept and found.result == "no_gain":
            raise OutOfTime("There was no time to try rewrites.")
        doubt = None
        while state.kept:
            found.best = combined(state.kept)
            found.proof = proof = state.prover.prove(found.best.change)
            found.trials += proof.trials
            if proof.result == "improved":
                found.result = "improved"
                found.gaps += state.prover.gaps
                if found.changed_report and not state.gains_later:
                    found.proof = with_next_limit(proof, found.changed_report)
                return
            # A difference that cannot be judged rules the change out. All else ends the tuning.
            if proof.result == "inconclusive" and not proof.first_difference:
                raise Stopped(proof.reason)
            if proof.reason:
                found.trials.append(_refuted_trial(found.best.change.label, proof))
            if proof.result in ("failed", "inconclusive"):
                doubt = f"`{found.best.change.label}` could not be proven. {proof.reason}"
            state.kept.pop()
            found.changed_report = None
        found.best = None
        if doubt:  # it may well be faster, so "no gain" would be untrue
            raise Stopped(doubt)


def _refuted_trial(label: str, proof: Proof) -> Trial:
    status: Literal["failed", "rejected"] = "failed" if proof.result == "failed" else "rejected"
    return Trial(stage="confirm", label=label, status=status, detail=proof.reason)
