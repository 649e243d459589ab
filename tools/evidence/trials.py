"""What a trial is told to do, and what it finds."""

from typing import Literal

from msgspec import Struct

from stoker.tools.evidence.stacks import Frame

Isolation = Literal["overlay", "landlock", "none"]


class Target(Struct, frozen=True, kw_only=True):
    """The loader to try settings on."""

    # File and line of each of the user's frames that led to its construction.
    built_at: list[tuple[str, int]]
    dataset: str
    trains: bool


class TrialRequest(Struct, frozen=True, kw_only=True):
    kind: Literal["steps", "replay", "samples", "caches", "shared"]
    settings: dict[str, int | bool] = {}
    torch_threads: int | None = None
    # A launch of its own is needed for these.
    variables: dict[str, str] = {}
    # Batches to leave out after the workers start, and batches (or samples) to measure.
    skipped: int = 0
    timed: int = 0
    whole_passes: bool = False
    # For reading a stream.
    seconds: float = 0
    # Whether batches are made in workers, and whether any are made in the training process.
    forks: bool = False
    reads_in_trainer: bool = False


class TimedStep(Struct, frozen=True, array_like=True, gc=False):
    # Since the pass or the workers began.
    position: int
    wait_s: float
    # None where validation or the end of an epoch followed.
    rest_s: float | None


class ReadSample(Struct, frozen=True, array_like=True, gc=False):
    worker: int
    # A digest for each field; "?" for one that has none.
    fields: tuple[str, ...]


class SampleReading(Struct, frozen=True, kw_only=True):
    samples: list[ReadSample]
    finished: bool
    # Files that the workers read through a handle inherited from the training process.
    shared_files: list[str]


class BatchCost(Struct, frozen=True, kw_only=True):
    wall_s: float
    cpu_s: float
    disk_bytes: float


class SharedState(Struct, frozen=True, kw_only=True):
    """The names by which the job knows the objects that its workers get a copy of."""

    # The user's modules, and where the training thread stood.
    files: list[str]
    stack: list[Frame]
    # Each with its function's name, or "" for a global.
    variables: list[tuple[str, str]]
    # Attributes and keys that hold such an object, and those within one that hold a constant.
    attributes: list[str]
    constants: list[str]
    # Those of `attributes` that belong to none of these objects.
    outer_attributes: list[str]
    # The user's code that workers may run, with the variables, attributes and keys that it reads.
    functions: list[str]
    classes: list[str]
    free_names: list[str]
    read_names: list[str]
    # One of the objects has set_epoch(), which frameworks call.
    takes_epoch: bool
    # The line that builds the loader also builds one over another IterableDataset.
    builds_other_streams: bool


class RankResult(Struct, frozen=True, kw_only=True):
    """One rank's result."""

    pid: int
    done: bool
    written_s: float
    error: str | None = None
    steps: list[TimedStep] = []
    first_wait_s: float | None = None
    # Validation, checkpoints and whatever else came between two passes.
    between_passes_s: list[float] = []
    can_switch: bool = False
    batches_in_pass: int | None = None
    drawn_batches: int = 0
    batch_bytes: int | None = None
    worker_pids: list[int] = []
    # The job changed its data set object between two passes.
    changes_dataset: bool = False
    threads_set_at: Frame | None = None
    tried: SampleReading | None = None
    reference: SampleReading | None = None
    again: SampleReading | None = None
    warm: BatchCost | None = None
    # None where no batch could be seen to come from a disk.
    cold: BatchCost | None = None
    shared: SharedState | None = None


class TrialResult(Struct, frozen=True, kw_only=True):
    # "ended": the job stopped by itself, or was stopped before a write, with the order unfinished.
    status: Literal["done", "ended", "failed", "hung", "out_of_memory"]
    answers: list[RankResult] = []
    detail: str | None = None
    other_programs_cores: float | None = None
    # The most private memory that one worker held.
    worker_bytes: int | None = None
