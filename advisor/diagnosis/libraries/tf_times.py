"""A tf.data pipeline's record, worked into times and cores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.cores import Cores
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally, after_users_code, locate
from stoker.advisor.diagnosis.stages import BLOCKED_CORES, HELPERS, wait_in
from stoker.advisor.report.schema import Location
from stoker.tools.evidence.pipelines import TfPipeline, TfStage, TfUse
from stoker.tools.evidence.processes import Ledger, TrainerRecord
from stoker.tools.evidence.stacks import Frame, Stack, users_frame

_NAMES = {"reader": "file reader", "other": "stage"}
_WORKING_KINDS = ("map", "filter", "interleave", "flat_map", "reader", "generator")
_FULL_SHARE = 0.75
# With less, the time that its threads queue for a CPU says more of the machine than of them.
_LEAST_TELLING_CORES = 0.25
_LEAST_HELPER_SHARE = 0.25
_KERAS_INPUTS = {
    "array_data_adapter.py": "arrays",
    "py_dataset_adapter.py": "PyDataset",
    "generator_data_adapter.py": "generator",
}

# What the pipeline does while training waits for it.
State = Literal["blocked", "computing", "unknown"]


@dataclass(frozen=True)
class TimedStage:
    """A stage of the pipeline, with its line and its time."""

    position: int
    record: TfStage
    location: Location | None
    # False for one that a library, such as Keras, added under the user's line.
    is_users: bool
    # For one batch, summed over its calls. 0 if it was not timed.
    seconds: float
    calls: float

    @property
    def name(self) -> str:
        return _NAMES.get(self.record.kind, self.record.kind)

    @property
    def pace_s(self) -> float:
        """The least time between two batches that it allows."""
        return self.seconds / self.calls


@dataclass(frozen=True)
class TfTimes:
    """One rank's tf.data pipeline: its stages, and its use of the CPU while training waits."""

    rank: RankProfile
    ledger: Ledger
    record: TfPipeline
    cores: Cores

    @property
    def use(self) -> TfUse:
        return self.record.use

    @property
    def is_timed(self) -> bool:
        return self.use.timed_batches > 0

    @property
    def location(self) -> Location | None:
        return self.stages[0].location if self.stages else None

    @cached_property
    def stages(self) -> list[TimedStage]:
        return stages_of(self.rank.trainer, self.record)

    @cached_property
    def keras_input(self) -> str | None:
        """What `fit` was given, where Keras made the pipeline and the user has none to change."""
        stack = self.rank.trainer.resolve(self.record.stages[-1].built_at) if self.stages else ()
        files = (frame.file.rpartition("/data_adapters/")[2] for frame in after_users_code(stack))
        return next((_KERAS_INPUTS[file] for file in files if file in _KERAS_INPUTS), None)

    @property
    def has_keras_workers(self) -> bool:
        """Whether a PyDataset has workers, told by Keras turning autotuning off for it."""
        return self.keras_input == "PyDataset" and not self.record.autotunes

    def python_line(self, stage: TimedStage) -> Location | None:
        """Returns the slowest line of a stage's Python code, unless another's samples blur it."""
        rivals = [each for each in self.stages if each.record.python and each is not stage]
        if stage.record.kind not in ("map", "generator") or not stage.record.python:
            return None
        if rivals and stage.seconds <= 3 * sum(each.seconds for each in rivals):
            return None
        tally = Tally()
        for stack, seconds in self.use.python_lines:
            tally.add(users_frame(self.rank.trainer.resolve(stack)), seconds)
        in_users_code = sum(seconds for _, seconds in tally.lines()) > tally.seconds / 2
        return tally.location() if in_users_code else None

    def python_wait(self, matches: Callable[[Stack], bool]) -> tuple[float, Location | None]:
        """Returns the share of its Python code's time in such stacks, and their main line."""
        tally = Tally()
        for numbers, seconds in self.use.python_lines:
            if matches(stack := self.rank.trainer.resolve(numbers)):
                tally.add(users_frame(stack), seconds)
        sampled_s = sum(seconds for _, seconds in self.use.python_lines)
        return tally.seconds / (sampled_s or 1), tally.location()

    @cached_property
    def helper_cores(self) -> float:
        """The cores of the job's other processes, if its Python code may wait for them."""
        share, _ = self.python_wait(lambda stack: wait_in(stack) in (*HELPERS, "manager"))
        may_wait = share >= _LEAST_HELPER_SHARE or not self.use.python_lines
        if may_wait and any(stage.record.python for stage in self.slow_stages):
            return self.cores.used_beside(self.rank.trainer.cpu) or 0
        return 0

    @property
    def service_workers(self) -> int | None:
        service = self.record.service
        return self.rank.trainer.service_workers.get(service.address) if service else None

    @property
    def step_s(self) -> float:
        return self.rank.step_s or 0

    @property
    def is_sure_of_wait(self) -> bool:
        """Whether the wait is a loss: on a GPU that was not watched, it may have cost nothing."""
        rank = self.rank
        return not rank.trainer.uses_cuda or rank.has_device_clock or rank.busy_share is not None

    @property
    def restart_share(self) -> float:
        """The share of the step that each pass's first batch takes, beyond the usual wait."""
        steps, restarts = self.ledger.steps or 0, self.ledger.restarts
        usual = self.rank.share(parts.WAIT) * restarts / max(steps - restarts, 1)
        return max(self.rank.share(parts.RESTART) - usual, 0)

    @property
    def wait_share(self) -> float:
        return self.rank.share(parts.WAIT, parts.RESTART) - self.restart_share

    @property
    def free_step_s(self) -> float:
        return self.step_s * (1 - self.wait_share)

    @property
    def training_s(self) -> float:
        """The step without any wait, not even that at the start of an epoch."""
        return self.step_s * (1 - self.rank.share(parts.WAIT, parts.RESTART))

    @property
    def prefetches(self) -> bool:
        """Whether batches are made ahead. A strategy adds a prefetch, and so does autotuning."""
        if (
            self.record.distributed
            or self.has_keras_workers
            or any(
                stage.kind in ("prefetch", "service") or stage.parallel_calls
                for stage in self.record.stages
            )
        ):
            return True
        return self.record.autotunes if self.use.works_ahead is None else self.use.works_ahead

    @property
    def busy_cores(self) -> float:
        """The cores in use while training waits. Inside a graph, an upper bound."""
        use = self.use
        return use.wait_cpu_s / use.wait_s + self.helper_cores if use.wait_s > 0 else 0

    @property
    def wanted_cores(self) -> float:
        """The cores that it would use if its threads never queued for one."""
        use = self.use
        queued = use.queued_s / use.running_s if use.running_s else 0
        return self.busy_cores + (self.busy_cores - self.helper_cores) * queued

    @property
    def state(self) -> State:
        use = self.use
        if use.wait_s <= 0:
            return "unknown"
        # On a loaded machine even a thread that mostly sleeps queues each time that it wakes.
        if self.busy_cores < BLOCKED_CORES and self.wanted_cores < _FULL_SHARE:
            return "blocked"
        # Training inside the same graph may have used every core.
        own = self.wanted_cores - self.cores.for_rank * use.mixed_s / use.wait_s
        tells = self.busy_cores >= _LEAST_TELLING_CORES
        return "computing" if tells and own >= BLOCKED_CORES else "unknown"

    @property
    def is_crowded(self) -> bool:
        """Whether other programs take cores that the pipeline's threads want."""
        return (self.cores.used_by_others or 0) >= 0.5 and self.wanted_cores > 1.5 * self.busy_cores

    @property
    def fills_cores(self) -> bool:
        return self.busy_cores >= _FULL_SHARE * self.cores.for_rank

    @property
    def batch_cpu_s(self) -> float:
        """A batch's CPU time, given that a slow pipeline works all step as it does in the wait."""
        use = self.rank.trainer.cpu
        average_cores = use.process_s / use.wall_s if use.wall_s else self.busy_cores
        return min(self.busy_cores, average_cores + self.helper_cores) * self.step_s

    @cached_property
    def suspects(self) -> list[TimedStage]:
        """The stages whose function could be slow."""
        return [
            stage
            for stage in self.stages
            if stage.record.kind in _WORKING_KINDS
            and not stage.record.remote
            and (stage.record.kind == "reader" or not stage.record.light)
        ]

    @cached_property
    def slow_stages(self) -> list[TimedStage]:
        """The stages that set the pace, slowest first. If untimed, only a lone suspect."""
        if not self.is_timed:
            return self.suspects if len(self.suspects) == 1 and not self.record.service else []
        local = [stage for stage in self.stages if stage.record.kind != "service"]
        if sum(stage.seconds for stage in local) < 0.5 * self.wait_share * self.step_s:
            return []
        ranked = sorted(local, key=lambda stage: -stage.pace_s)
        return [stage for stage in ranked[:2] if stage.pace_s >= 0.6 * ranked[0].pace_s]


def stages_of(trainer: TrainerRecord, pipeline: TfPipeline) -> list[TimedStage]:
    use = pipeline.use
    timed = dict(enumerate(zip(use.stage_s, use.stage_calls, strict=False)))
    stages = []
    for position, record in enumerate(pipeline.stages):
        stack = trainer.resolve(record.built_at)
        seconds, calls = timed.get(position, (0, 0))
        calls = calls or max(record.parallel_calls or 1, 1)
        # An interleave of file readers has threads of its own.
        if (record.kind == "map" or record.python) and not record.own_threads:
            calls = min(calls, pipeline.pool_threads or calls)
        stages.append(
            TimedStage(
                position=position,
                record=record,
                location=locate(stack),
                is_users=not any(map(_is_helper, after_users_code(stack))),
                seconds=seconds / (use.timed_batches or 1),
                calls=calls,
            )
        )
    return stages


def filling_cache(trainer: TrainerRecord) -> TimedStage | None:
    """Returns a cache() that may still be in its first pass, which looks like a leak."""
    for ledger in trainer.ledgers:
        pipeline = ledger.loader.tf_data if ledger.loader else None
        if pipeline and ledger.finished_passes < 2:
            for stage in stages_of(trainer, pipeline):
                if stage.record.kind == "cache" and not stage.record.remote:
                    return stage
    return None


def _is_helper(frame: Frame) -> bool:
    return "/tensorflow/python/" not in frame.file or frame.function == "list_files"
