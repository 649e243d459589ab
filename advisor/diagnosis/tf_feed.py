"""A tf.data pipeline's record, worked into what the rules ask about."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.activities import after_users_code
from stoker.advisor.diagnosis.cores import Cores
from stoker.advisor.diagnosis.places import Tally, locate
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.waits import BLOCKED_CORES, HELPERS, wait_in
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
class Stage:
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
class TfFeed:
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
    def stages(self) -> list[Stage]:
        return stages_of(self.rank.trainer, self.record)

    @cached_property
    def keras_input(self) -> str | None:
        """What `fit` was given, where Keras made the pipeline and the user has none to change."""
        stack = self.rank.trainer.resolve(self.record.stages[-1].built_at) if self.stages else ()
        files = (frame.file.rpartition("/data_adapters/")[2] for frame in after_users_code(stack))
        return next((_KERAS_INPUTS[file] for file in files if file in _KERAS_INPUTS), None)

    @property
    def has_keras_workers(self) -> bool:
        """Keras turns autotuning off for a PyDataset with workers, which have their own queue."""
        return self.keras_input == "PyDataset" and not self.record.autotunes

    def python_line(self, stage: Stage) -> Location | None:
        """The slowest in a stage's Python code. Samples do not tell two such stages apart."""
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
        """The share of its Python code's time that is in such stacks, and where most of it is."""
        tally = Tally()
        for numbers, seconds in self.use.python_lines:
            if matches(stack := self.rank.trainer.resolve(numbers)):
                tally.add(users_frame(stack), seconds)
        sampled_s = sum(seconds for _, seconds in self.use.python_lines)
        return tally.seconds / (sampled_s or 1), tally.location()

    @cached_property
    def helper_cores(self) -> float:
        """Of the job's other processes, unless its Python code was seen not to wait for them."""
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
        """On a GPU that was not watched, the host's wait may have cost nothing."""
        rank = self.rank
        return not rank.trainer.uses_cuda or rank.has_device_clock or rank.busy_share is not None

    @property
    def restart_share(self) -> float:
        """What the first batch of each pass takes, beyond the wait for any other."""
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
        """A strategy adds a prefetch, and so does tf.data while it autotunes."""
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
        """While training waits. Inside a graph, the most that it can be."""
        use = self.use
        return use.wait_cpu_s / use.wait_s + self.helper_cores if use.wait_s > 0 else 0

    @property
    def wanted_cores(self) -> float:
        """With the time that its threads queued for a CPU."""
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
        """Other programs take cores that the pipeline's threads want."""
        return (self.cores.used_by_others or 0) >= 0.5 and self.wanted_cores > 1.5 * self.busy_cores

    @property
    def fills_cores(self) -> bool:
        return self.busy_cores >= _FULL_SHARE * self.cores.for_rank

    @property
    def batch_cpu_s(self) -> float:
        """A pipeline that holds training up works for the whole step as it does in the wait."""
        use = self.rank.trainer.cpu
        average_cores = use.process_s / use.wall_s if use.wall_s else self.busy_cores
        return min(self.busy_cores, average_cores + self.helper_cores) * self.step_s

    @cached_property
    def suspects(self) -> list[Stage]:
        """The stages whose function could be slow."""
        return [
            stage
            for stage in self.stages
            if stage.record.kind in _WORKING_KINDS
            and not stage.record.remote
            and (stage.record.kind == "reader" or not stage.record.light)
        ]

    @cached_property
    def slow_stages(self) -> list[Stage]:
        """Slowest first. Untimed, a stage is named only if no other does any work."""
        if not self.is_timed:
            return self.suspects if len(self.suspects) == 1 and not self.record.service else []
        local = [stage for stage in self.stages if stage.record.kind != "service"]
        if sum(stage.seconds for stage in local) < 0.5 * self.wait_share * self.step_s:
            return []
        ranked = sorted(local, key=lambda stage: -stage.pace_s)
        return [stage for stage in ranked[:2] if stage.pace_s >= 0.6 * ranked[0].pace_s]


def stages_of(trainer: TrainerRecord, pipeline: TfPipeline) -> list[Stage]:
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
            Stage(
                position=position,
                record=record,
                location=locate(stack),
                is_users=not any(map(_is_helper, after_users_code(stack))),
                seconds=seconds / (use.timed_batches or 1),
                calls=calls,
            )
        )
    return stages


def filling_cache(trainer: TrainerRecord) -> Stage | None:
    """A cache() keeps each element until its first pass ends, and that looks like a leak."""
    for ledger in trainer.ledgers:
        pipeline = ledger.loader.tf_data if ledger.loader else None
        if pipeline and ledger.finished_passes < 2:
            for stage in stages_of(trainer, pipeline):
                if stage.record.kind == "cache" and not stage.record.remote:
                    return stage
    return None


def _is_helper(frame: Frame) -> bool:
    return "/tensorflow/python/" not in frame.file or frame.function == "list_files"
