"""Tries rewrites of the job's code in rounds, and keeps those that gain."""

from typing import Literal

from libcst import CSTValidationError

from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.proving.data_check import DataCheck
from stoker.advisor.proving.launcher import Broken
from stoker.advisor.proving.prover import gains_only_later, rough_speedup
from stoker.advisor.report.tuning import Trial
from stoker.advisor.tuning import unwritten
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.proposers import proposals
from stoker.advisor.tuning.state import TuningState
from stoker.advisor.tuning.study import Study

_MAX_REWRITES = 4
_MAX_TRIES = 4
# A further rewrite must be worth a longer patch. The gain is that in the launches which compare
# the data, whose times are rough.
_LEAST_FIRST_GAIN = 1.08
_LEAST_FURTHER_GAIN = 1.2


class Rewriter:
    def __init__(self, state: TuningState) -> None:
        self._state = state
        # The last study's rewrites. None once the job has changed since.
        self._untried: list[Proposal] | None = None

    def run(self, follows_settings: bool) -> None:
        """Keeps the first rewrite that gains, looks at the job again, and so goes on."""
        state = self._state
        while state.is_held_back and len(state.kept) < _MAX_REWRITES and state.has_spare_time():
            if self._untried is None:
                self._untried = self._study()
            turn = [each for each in self._untried if follows_settings or not each.follows_settings]
            self._untried = [each for each in self._untried if each not in turn]
            if not any(self._keeps(each) for each in turn[:_MAX_TRIES] if state.has_spare_time()):
                return
            self._untried = None
            if not state.gains_later:
                self._look_again()

    def _study(self) -> list[Proposal]:
        state = self._state
        found = state.found
        try:
            study = Study(state.prover.launcher, state.change, state.job)
        except (Broken, SyntaxError, ValueError, RecursionError, CSTValidationError) as error:
            found.gaps.append(f"No rewrite was tried, as its lines could not be watched. {error}")
            return []
        found.advice = unwritten.advice(study)
        if not state.kept and (untouched := unwritten.untouched_fields(study)):
            found.evidence.append(untouched)
        proposed = proposals(study)
        found.gaps += study.gaps
        return proposed

    def _keeps(self, proposal: Proposal) -> bool:
        """Compares a rewrite's data, and keeps it if that is the same and the job is faster."""
        state = self._state
        change, found = state.change.then(proposal.change), state.found
        status: Literal["failed", "rejected"] = "rejected"
        try:
            check = state.prover.check(change)
        except Broken as error:
            status, why = "failed", str(error)
        else:
            speedup = rough_speedup(check)
            least_gain = _LEAST_FURTHER_GAIN if state.kept else _LEAST_FIRST_GAIN
            if not _has_same_values(check):
                detail = check.difference and check.difference.detail
                why = check.reason or detail or "It draws other random numbers."
            elif speedup < least_gain * (found.rough_speedup or 1):
                why = "It keeps the data, and gains too little."
            else:
                state.keep(proposal, speedup)
                state.gains_later = gains_only_later(check)
                found.advice = None
                return True
        found.trials.append(
            Trial(stage="search", label=proposal.change.label, status=status, detail=why)
        )
        return False

    def _look_again(self) -> None:
        state = self._state
        state.job = state.look_at(state.change)
        state.found.changed_report = judge_profile(state.job, "tune")
        state.limits.check()


def _has_same_values(check: DataCheck) -> bool:
    """Returns whether the bytes are kept.

    Only a job that is random whatever its seed is excused.
    """
    is_as_random = check.differs_by and not check.has_other_draws
    return check.verdict == "identical" or (check.verdict == "equivalent" and bool(is_as_random))
