"""What a tuning has found so far, and the state that its stages share."""

from dataclasses import dataclass, field

from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.causes import Cause
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import TrialLimits
from stoker.advisor.proving.look import look
from stoker.advisor.proving.prover import PROOF_LAUNCHES, Prover
from stoker.advisor.report.schema import PlanItem, Report
from stoker.advisor.report.tuning import Proof, Result, Trial
from stoker.advisor.tuning.proposal import Proposal, combined
from stoker.advisor.tuning.settings import TrialSettings
from stoker.advisor.tuning.trial_runner import TrialRunner
from stoker.tools.evidence.trials import RankResult
from stoker.tools.trials.sandbox import Sandbox

# The share of its time that a job must lose for a first change to be tried, and for a further one.
_LEAST_FIRST_LOSS_SHARE = 0.1
LEAST_FURTHER_LOSS_SHARE = 0.2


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
    # Set where the job was seen to override the worker count that it is given.
    is_overridden: bool = False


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


class TuningState:
    """The changes kept so far, the job as last seen, and the time that is left."""

    def __init__(
        self, sandbox: Sandbox, limits: TrialLimits, job: JobProfile, report: Report
    ) -> None:
        self.sandbox = sandbox
        self.limits = limits
        self.job = job
        self.launch_s = job.evidence.launch.seconds if job.evidence.launch else 0
        self.prover = Prover(sandbox, limits)
        self.found = TuningResult(changed_report=report)
        self.kept: list[Proposal] = []
        # Set by a cache that fills in the first epoch, which is all that a look at the job sees.
        self.gains_later = False
        self.has_run_short = False

    @property
    def change(self) -> Change:
        return combined(self.kept).change

    def look_at(self, change: Change) -> JobProfile:
        """Watches the job with a change for a few seconds, in a launch of its own."""
        evidence = look(change.in_sandbox(self.sandbox), self.limits, change.label)
        self.found.launches += 1
        return JobProfile(evidence)

    def keep(self, proposal: Proposal, rough_speedup: float | None) -> None:
        self.kept.append(proposal)
        self.found.best = combined(self.kept)
        self.found.rough_speedup = rough_speedup

    @property
    def is_held_back(self) -> bool:
        """Whether the job as last seen loses enough to its own code for a rewrite to pay."""
        report = self.found.changed_report
        if self.gains_later or not (report and self.job.ranks and self.job.has_every_rank):
            return False
        is_debugging = any(each.cause == Cause.DEBUG_MODE for each in report.findings)
        least_share = LEAST_FURTHER_LOSS_SHARE if self.kept else _LEAST_FIRST_LOSS_SHARE
        return is_debugging or self.job.losses["input"] + self.job.losses["host"] >= least_share

    def has_spare_time(self) -> bool:
        """Returns whether there is time for more than the proof, and remembers if there is not."""
        has_time = self.limits.left_s > (PROOF_LAUNCHES + 2) * self.launch_s
        self.has_run_short |= not has_time
        return has_time
