"""What the probe recorded of DALI and tf.data pipelines."""

from typing import Literal

from msgspec import Struct, field

from stoker.tools.evidence.stacks import Frame, FrameNumbers

AUTOTUNE = -1

StageKind = Literal[
    "source",
    "generator",
    "reader",
    "interleave",
    "flat_map",
    "map",
    "filter",
    "batch",
    "shuffle",
    "repeat",
    "take",
    "cache",
    "prefetch",
    "service",
    "other",
]


class DaliOperator(Struct, frozen=True, kw_only=True):
    # As the job calls it, such as "decoders.image".
    name: str
    # "cpu", "mixed" or "gpu".
    device: str
    # Only for decoders and Python functions.
    declared_at: Frame | None = None


class DaliSource(Struct, frozen=True, kw_only=True):
    """An external source that calls the job's Python code."""

    # A callable gives samples or batches.
    gives: Literal["samples", "batches", "iterator"]
    # Both are 0 for a serial source, which runs on the training thread.
    py_num_workers: int = 0
    prefetch_queue_depth: int = 0
    declared_at: Frame | None = None


class TaskTime(Struct, frozen=True, kw_only=True):
    """Seconds that some threads or processes spent on a CPU, and queued for one."""

    cpu_s: float = 0
    queued_s: float = 0


class DaliUse(Struct, frozen=True, kw_only=True):
    """What DALI's threads used over `batches` batches: 0 where the kernel does not tell."""

    batches: int = 0
    # The threads that num_threads counts.
    pool: TaskTime = field(default_factory=TaskTime)
    # These schedule the operators, run Python functions, and decode if the pool has one thread.
    executor: TaskTime = field(default_factory=TaskTime)
    readers: TaskTime = field(default_factory=TaskTime)
    source_workers: TaskTime = field(default_factory=TaskTime)
    # Looks at the threads, and those that found one blocked on storage.
    readings: int = 0
    readings_in_io: int = 0


class WaitTime(Struct, frozen=True, kw_only=True):
    wall_s: float = 0
    cpu_s: float = 0


class DaliWaits(Struct, frozen=True, kw_only=True):
    """The training thread's time in the iterator, past warm-up."""

    operators: WaitTime = field(default_factory=WaitTime)
    serial_source: WaitTime = field(default_factory=WaitTime)
    parallel_source: WaitTime = field(default_factory=WaitTime)
    # Feeding the pipeline, and turning its outputs into torch's tensors.
    hand_over: WaitTime = field(default_factory=WaitTime)
    # In the constructor of an iterator that takes the place of an earlier one.
    rebuilding: WaitTime = field(default_factory=WaitTime)


class DaliPipeline(Struct, frozen=True, kw_only=True):
    """An iterator's pipelines. The settings are those of one, and `use` covers all."""

    pipelines: int = 1
    batch_size: int
    num_threads: int
    prefetch_queue_depth: int
    # DALI's exec_async.
    runs_ahead: bool = True
    # Each kind once. Empty for a pipeline that was deserialized.
    operators: list[DaliOperator] = []
    sources: list[DaliSource] = []
    use: DaliUse = field(default_factory=DaliUse)
    waits: DaliWaits = field(default_factory=DaliWaits)

    @property
    def runs_python(self) -> bool:
        """Whether an operator runs Python on a thread of DALI's, taking the GIL from training."""
        return any("pythonfunction" in op.name.lower().replace("_", "") for op in self.operators)

    def settings(self) -> dict[str, int | bool | str | None]:
        modes = {"parallel" if source.py_num_workers else "serial" for source in self.sources}
        return {
            "batch_size": self.batch_size,
            "num_threads": self.num_threads,
            "prefetch_queue_depth": self.prefetch_queue_depth,
            "pipelines": self.pipelines,
            "external_source": " and ".join(sorted(modes)) or None,
            "py_num_workers": max((s.py_num_workers for s in self.sources), default=0) or None,
            **{f"{device}_operators": self._names_on(device) for device in ("cpu", "mixed", "gpu")},
        }

    def _names_on(self, device: str) -> str | None:
        return " ".join(each.name for each in self.operators if each.device == device) or None


class TfService(Struct, frozen=True, kw_only=True):
    address: str
    sharding: str


class TfStage(Struct, frozen=True, kw_only=True):
    kind: StageKind
    built_at: FrameNumbers = ()
    # How many places earlier in the list its consumer stands.
    feeds: int = 1
    # The batch size, count, cycle length or buffer size.
    size: int | None = None
    # As written: None if not given.
    parallel_calls: int | None = None
    ordered: bool = True
    # It starts a thread for each call, outside the pipeline's pool.
    own_threads: bool = False
    # Its function calls Python; has only cheap ops; returns its arguments.
    python: bool = False
    light: bool = False
    no_op: bool = False
    # It gives something else on each pass; or it may, to judge by its ops and names.
    random: bool = False
    may_be_random: bool = False
    seeded: bool = False
    # The service's workers run it.
    remote: bool = False
    service: TfService | None = None


class TfUse(Struct, frozen=True, kw_only=True):
    """What a tf.data pipeline's waits and stages cost, summed over the whole run."""

    # Waits, and the process's CPU time in them. Inside a graph that includes `mixed_s` of training.
    wait_s: float = 0
    wait_cpu_s: float = 0
    mixed_s: float = 0
    # The process's threads on a CPU, and queued for one.
    running_s: float = 0
    queued_s: float = 0
    # From tf.data's own model: each stage's time over so many batches, and its calls at once.
    timed_batches: int = 0
    stage_s: list[float] = []
    stage_calls: list[float] = []
    # Whether it prefetches, if only because tf.data added that.
    works_ahead: bool | None = None
    batches_per_call: int = 1
    # Where its Python code was while training waited: from the user's innermost frame, if any.
    python_lines: list[tuple[FrameNumbers, float]] = []


class TfPipeline(Struct, frozen=True, kw_only=True):
    # From the output back to the sources. Empty where a graph makes its own iterator.
    stages: list[TfStage] = []
    # By a tf.distribute strategy.
    distributed: bool = False
    autotunes: bool = True
    pool_threads: int | None = None
    use: TfUse = field(default_factory=TfUse)

    @property
    def service(self) -> TfService | None:
        return next((stage.service for stage in self.stages if stage.service), None)

    def consumers(self, position: int) -> list[int]:
        """Return the positions that a stage's elements pass through, nearest first."""
        found = []
        while position > 0:
            position -= max(self.stages[position].feeds, 1)
            found.append(max(position, 0))
        return found

    def settings(self) -> dict[str, int | bool | str | None]:
        # The last one counts: an earlier one is of another input, or is undone by unbatch.
        sizes = (stage.size for stage in self.stages if stage.kind == "batch")
        return {
            "batch_size": next(sizes, None),
            "autotune": self.autotunes,
            "service": self.service.address if self.service else None,
            "sharding": self.service.sharding if self.service else None,
        }
