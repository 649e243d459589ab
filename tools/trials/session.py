"""Carries out requests in as few launches as is sound: real jobs take minutes to start."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec
import psutil
from msgspec.structs import replace

from stoker.tools.evidence.trials import RankResult, Target, TrialRequest, TrialResult
from stoker.tools.trials.launch import POLL_S, Launch, OthersLoad
from stoker.tools.trials.sandbox import Sandbox

# In patiences: how long other loaders, such as validation's, may keep a trial waiting.
_LONGEST_DETOUR = 8


@dataclass(frozen=True)
class Patience:
    """How long a job may go without a batch."""

    starting_s: float
    running_s: float


class Session:
    def __init__(
        self,
        sandbox: Sandbox,
        target: Target,
        ranks: int,
        patience: Patience,
        drawn_batches: int,
        on_poll: Callable[[], None],
    ) -> None:
        # `on_poll` may raise, to give up. `drawn_batches` are in the page cache already.
        self.launches = 0
        self._sandbox = sandbox
        self._target = target
        self._ranks = ranks
        self._patience = patience
        self._on_poll = on_poll
        self._launch: Launch | None = None
        self._requests = 0
        self._drawn_before = drawn_batches
        self._drawn_now = 0
        self._has_read_in_trainer = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_launch()

    def carry_out(self, request: TrialRequest) -> TrialResult:
        # A data set that opens its files on first use would hand them on to forked workers.
        unsound = request.forks and self._has_read_in_trainer
        if self._launch and (unsound or request.variables != self._launch.variables):
            self._end_launch()
        if self._launch is None:
            self.launches += 1
            command = self._sandbox.prepare(self._target, self._drawn_before)
            self._launch, self._requests = Launch(self._sandbox, command, request.variables), 0
        self._requests += 1
        path = self._sandbox.folder / f"order-{self._requests}"
        path.write_bytes(msgspec.json.encode(request))
        path.rename(path.with_suffix(".json"))
        outcome = self._wait_for_result(self._launch)
        self._has_read_in_trainer |= request.reads_in_trainer
        self._drawn_now = max([self._drawn_now, *(each.drawn_batches for each in outcome.answers)])
        # Describing the job draws no batch, so even a stream's launch can go on.
        is_done = outcome.status == "done"
        can_go_on = is_done and (outcome.answers[0].can_switch or request.kind == "shared")
        if not can_go_on:
            self._end_launch()
        if outcome.status in ("ended", "failed") and self._requests > 1:
            return self.carry_out(request)  # the requests before it may have used the job up
        return outcome

    def _wait_for_result(self, launch: Launch) -> TrialResult:
        results: list[RankResult] = []
        load: OthersLoad | None = None
        moved_s = stepped_s = time.monotonic()
        while True:
            time.sleep(POLL_S)
            self._on_poll()
            ending = launch.ending()
            earlier, results = results, self._read_results()
            now_s = time.monotonic()
            if results != earlier:
                moved_s = now_s
            if [len(each.steps) for each in results] != [len(each.steps) for each in earlier]:
                stepped_s = now_s
            stepping = any(len(result.steps) > 1 for result in results)
            if stepping and load is None:
                load = OthersLoad(launch.processes)
            if sum(result.done for result in results) >= self._ranks:
                return TrialResult(
                    status="done",
                    answers=results,
                    other_programs_cores=load.others_cores() if load else None,
                    worker_bytes=_largest_worker_bytes(results),
                )
            if ending:
                return replace(ending, answers=results) if ending.status == "ended" else ending
            # The first step of a launch may compile the model; its first batch has no such excuse.
            awaits_batch = any(result.first_wait_s is None for result in results)
            is_under_way = self._requests > 1 or stepping or awaits_batch
            limit_s = self._patience.running_s if is_under_way else self._patience.starting_s
            if now_s > moved_s + limit_s:
                return TrialResult(status="hung", detail=f"It made no batch for {limit_s:.0f} s.")
            if now_s > stepped_s + _LONGEST_DETOUR * limit_s:
                detail = "The job left this loader."
                return TrialResult(status="ended", answers=results, detail=detail)

    def _read_results(self) -> list[RankResult]:
        paths = sorted(self._sandbox.folder.glob(f"answer-{self._requests}-*.json"))
        contents = [self._sandbox.with_real_paths(path.read_bytes()) for path in paths]
        return [msgspec.json.decode(content, type=RankResult) for content in contents]

    def _end_launch(self) -> None:
        if self._launch:
            self._launch.kill()
        self._launch = None
        self._drawn_before += self._drawn_now
        self._drawn_now = 0
        self._has_read_in_trainer = False


def _largest_worker_bytes(results: list[RankResult]) -> int | None:
    sizes = []
    for pid in results[0].worker_pids[:2]:
        with suppress(psutil.Error):
            sizes.append(psutil.Process(pid).memory_full_info().uss)
    return max(sizes, default=None)
