"""Starts the launches of a proof within its limits, and keeps those of the baseline."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from stoker.advisor.proving.chance import LEAST_BATCHES
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.same_data import Comparison
from stoker.tools.evidence.step_logs import LogRequest
from stoker.tools.trials.logged_launch import LaunchLog, launch_logged
from stoker.tools.trials.sandbox import Sandbox

HasEnough = Callable[[LaunchLog], bool]

_LEAST_STEPS, _USUAL_STEPS = 8, 64
_UNTRAINED_SHARE = 1 / 3
_LEAST_PATIENCE_S = 60


class Stopped(Exception):
    """Says why no conclusion can be reached."""


class OutOfTime(Stopped):
    pass


class Broken(Exception):
    """Says how a change failed: it was not loaded, or it broke the job."""


@dataclass(frozen=True)
class TrialLimits:
    budget_s: float
    is_cancelled: Callable[[], bool] = lambda: False
    show_progress: Callable[[str], None] = lambda _: None
    started_s: float = field(default_factory=time.monotonic)

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self.started_s

    @property
    def left_s(self) -> float:
        return self.budget_s - self.spent_s

    def say(self, text: str) -> None:
        self.show_progress(f"{self.spent_s:.0f} s: {text}")

    def check(self) -> None:
        """Raises Stopped once the work must end."""
        if self.is_cancelled():
            raise Stopped("It was interrupted.")
        if self.left_s < 0:
            raise OutOfTime("The time ran out.")


class Launcher:
    def __init__(
        self, sandbox: Sandbox, limits: TrialLimits, baseline: Change, longest_epoch_s: float
    ) -> None:
        self.sandbox, self.limits, self.baseline = sandbox, limits, baseline
        self.seconds: list[float] = []
        self.step: Literal["backward", "batch"] = "backward"
        self._longest_epoch_s = longest_epoch_s
        self._baselines: dict[int | None, LaunchLog] = {}
        self._again: LaunchLog | None = None

    @property
    def cut_after(self) -> dict[int, int]:
        ranks = self._baselines[None].ranks.items() if self._baselines else ()
        return {number: rank.cut_after for number, rank in ranks if rank.cut_after}

    def shorten_epochs(self, longest_s: float) -> None:
        """Has less of each epoch compared, unless the baseline has been read already."""
        self._longest_epoch_s = min(self._longest_epoch_s, longest_s)

    def baseline_data(self, batch_seed: int | None = None) -> LaunchLog:
        """Returns the baseline's data, into its third epoch. Each seed is launched once."""
        if not self._baselines:
            self._baselines[None] = self._first_baseline()
        if batch_seed not in self._baselines:
            self._baselines[batch_seed] = self.data(self.baseline, self._is_level, batch_seed)
        return self._baselines[batch_seed]

    def baseline_again(self, agreed_steps: int | None = None) -> LaunchLog:
        """Returns a second launch with the same seeds, which ends once that many steps agree."""
        comparison = Comparison(self.baseline_data())

        def has_enough(log: LaunchLog) -> bool:
            if agreed_steps and not comparison.advance(log) and comparison.steps >= agreed_steps:
                return True
            return self._is_level(log)

        if not (self._again and (self._again.has_finished or has_enough(self._again))):
            comparison = Comparison(self.baseline_data())
            self._again = self.data(self.baseline, has_enough)
        return self._again

    def data(
        self, change: Change, has_enough: HasEnough, batch_seed: int | None = None
    ) -> LaunchLog:
        """Launches the job, and records what it trains on."""
        self.limits.say(f"Reading the data: {change.label}")
        # Under a shadow the real files are still in reach, and must not be what runs.
        paths = [*change.files, *(self.baseline.files if change is not self.baseline else ())]
        watched = {str(each) for path in paths for each in (path, self.sandbox.path_in_trial(path))}
        request = LogRequest(
            compares=True,
            batch_seed=batch_seed,
            longest_pass_s=None if self._baselines else self._longest_epoch_s,
            cut_after=self.cut_after,
            watched_files=sorted(watched),
        )
        return self.launch(change, request, has_enough)

    def launch(self, change: Change, request: LogRequest, has_enough: HasEnough) -> LaunchLog:
        """Runs the job with the change until it has enough, and returns its log.

        Raises Broken if the change fails or hangs, and Stopped if the baseline does.
        """
        failure = Stopped if change is self.baseline else Broken
        subject = "The job as it is" if change is self.baseline else "The changed job"
        first = self._baselines.get(None)
        patience_s = _LEAST_PATIENCE_S + 5 * first.seconds if first else self.limits.budget_s

        def is_over(log: LaunchLog) -> bool:
            self.limits.check()
            if log.seconds > log.last_event_s + patience_s and log.start_s is not None:
                raise failure(f"{subject} made no step for {patience_s:.0f} s.")
            return has_enough(log)

        request = replace(request, step=self.step, settings=change.settings, dataset=change.dataset)
        began_s = self.limits.spent_s
        try:
            log = launch_logged(change.in_sandbox(self.sandbox), request, is_over)
        finally:
            self.seconds.append(self.limits.spent_s - began_s)
        if log.ending and log.ending.status != "ended":
            raise failure(f"{subject} failed: {log.ending.detail}")
        # A job that is stopped before a write keeps the steps before it.
        if log.ending and first and not log.has_finished and not has_enough(log):
            is_as_before = first.ending and log.step_count >= first.step_count
            if not is_as_before and (request.compares or log.step_count < _LEAST_STEPS):
                raise Stopped(f"{subject} did not get far enough. {log.ending.detail}")
        return log

    def _first_baseline(self) -> LaunchLog:
        def is_untrained(log: LaunchLog) -> bool:
            # A loop without a backward pass may only come before training, so it gets its time.
            batches = max((rank.batches for rank in log.ranks.values()), default=0)
            has_waited = log.ending or log.seconds > self.limits.budget_s * _UNTRAINED_SHARE
            return log.step_count < _LEAST_STEPS < batches / 2 and bool(has_waited)

        log = self.data(self.baseline, lambda log: is_untrained(log) or self._has_two_epochs(log))
        if is_untrained(log):
            self.step = "batch"
            log = self.data(self.baseline, self._has_two_epochs)
        if log.step_count < _LEAST_STEPS:
            why = log.ending.detail if log.ending and not log.has_finished else ""
            why = why or "A proof needs torch's backward(), JAX's grad, or a DataLoader."
            raise Stopped(f"Too little training was seen: {log.step_count} steps. {why}")
        if not log.first_rank.steps[0].fields:
            raise Stopped("No data was seen to reach the loss, so there is nothing to compare.")
        return log

    def _has_two_epochs(self, log: LaunchLog) -> bool:
        if log.start_s is None or log.step_count <= LEAST_BATCHES:
            return False
        is_overdue = log.seconds - log.start_s > self._longest_epoch_s
        epochs = [len(rank.epochs) for rank in log.ranks.values()]
        if not max(epochs):
            return is_overdue
        return min(epochs) > 2 and (log.step_count >= _USUAL_STEPS or is_overdue)

    def _is_level(self, log: LaunchLog) -> bool:
        """Returns whether the launch has the first one's steps, and one more if that finished."""
        first = self._baselines[None]
        return log.step_count >= first.step_count + first.has_finished
