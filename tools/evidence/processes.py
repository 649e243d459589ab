"""What was recorded in each process of a job. The probe's files decode into these."""

from typing import Literal

from msgspec import Struct, field

from stoker.tools.evidence.pipelines import DaliPipeline, TfPipeline
from stoker.tools.evidence.stacks import Frame, FrameNumbers, Sample, Stack

# Stands for the class's name, which is not seen from outside or in a trace.
UNNAMED_DATASET = "the data set"


class CpuUse(Struct, frozen=True, kw_only=True):
    """How one thread spent some wall time: on a CPU, queued for one, or else blocked."""

    wall_s: float = 0
    thread_s: float = 0
    # All of the process's threads.
    process_s: float = 0
    queued_s: float | None = None


class CpuLimits(Struct, frozen=True, kw_only=True):
    # None in a trace, which says nothing of cores.
    machine_cores: int | None = None
    allowed_cpus: list[int] | None = None
    quota_cores: float | None = None
    under_slurm: bool = False
    slurm_cpus_per_task: int | None = None


class Fetches(Struct, frozen=True, kw_only=True):
    """The cost of making batches. The first is kept apart, as it pays for lazy opening."""

    batches: int = 0
    seconds: float = 0
    squared_seconds: float = 0
    first_s: float | None = None
    cpu: CpuUse = field(default_factory=CpuUse)
    asked_for_worker_info: bool = False
    # Digests: one for each index, and one for each field of each sample.
    first_indices: list[str] = []
    first_samples: list[list[str]] = []


class LoaderSettings(Struct, frozen=True, kw_only=True):
    num_workers: int
    batch_size: int | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    drop_last: bool | None = None
    in_order: bool | None = None


class LoaderStage(Struct, frozen=True, kw_only=True):
    name: str
    built_at: FrameNumbers = ()


class LoaderRecord(Struct, frozen=True, kw_only=True):
    """One loader, as its adapter described it."""

    dataset: str
    # None where the job was only seen from outside, and its stacks did not tell.
    iterable: bool | None
    # A DataLoader's. For another library, these say only that it has no DataLoader workers.
    settings: LoaderSettings
    built_at: FrameNumbers = ()
    # Read it through `library`: older recordings lack it.
    recorded_library: str = field(default="torch", name="library")
    # Another library's settings by their own names, and its stages from the output backwards.
    own_settings: dict[str, bool | int | float | str | None] = {}
    stages: list[LoaderStage] = []
    # How many shards a stream has that splits them among workers by itself.
    shards: int | None = None
    # Those on which other processes feed it, where no pipe shows that.
    channels: list[str] = []
    # What these two adapters measure besides.
    dali: DaliPipeline | None = None
    tf_data: TfPipeline | None = None

    @property
    def library(self) -> str:
        return "dali" if self.dali else "tf.data" if self.tf_data else self.recorded_library


class ListedStep(Struct, frozen=True, array_like=True, gc=False):
    batch: int
    seconds: float
    wait_s: float


class TracedTime(Struct, frozen=True, array_like=True, gc=False):
    """The training thread's time in one phase and stack, and what the device did meanwhile.

    A trace has two more phases than the probe: "sync" and "upload", for calls that block.
    """

    phase: str
    stack: FrameNumbers
    seconds: float
    # Nothing ran on the device; only a collective did; only a copy from the host did.
    idle_s: float
    collective_s: float
    upload_s: float


class DeviceCopy(Struct, frozen=True, array_like=True, gc=False):
    """Time for which the copies from the host at one place held up the compute stream."""

    phase: str
    stack: FrameNumbers
    is_pinned: bool
    seconds: float


class ThreadPool(Struct, frozen=True, kw_only=True):
    """Threads that run the same function. Their samples add up, so may exceed the wall time."""

    name: str
    samples: list[Sample] = []
    cpu_s: float = 0
    queued_s: float = 0


class Feeders(Struct, frozen=True, kw_only=True):
    """The threads behind one wait, and the channels on which other processes feed those."""

    # The training thread's innermost frame outside the standard library.
    waited_at: FrameNumbers = ()
    # The wall time that was sampled, by phase: "awaited" while training waits, else "ahead".
    seconds: dict[str, float] = {}
    pools: list[ThreadPool] = []
    channels: list[str] = []

    @property
    def stacks(self) -> list[FrameNumbers]:
        return [self.waited_at, *(sample.stack for pool in self.pools for sample in pool.samples)]


class Ledger(Struct, frozen=True, kw_only=True):
    """The steps of one loader, or of a loop without one. probe/timeline.py names the phases."""

    loader: LoaderRecord | None
    # These six count warm-up too.
    batches: int = 0
    backwards: int = 0
    # How often the job came to this loader from another.
    turns: int = 0
    # The most batches drawn in a row before a backward pass.
    longest_burst: int = 0
    exhausted: bool = False
    finished_passes: int = 0

    # None where steps could not be counted.
    steps: int | None = 0
    restarts: int = 0
    seconds: dict[str, float] = {}
    # On the GPU's clock, over the steps that it has finished: "wait", "restart" and the "rest".
    device_seconds: dict[str, float] = {}
    device_steps: int = 0
    # That rest by phase, and the copies apart from it, from the steps that were timed in detail.
    detailed_seconds: dict[str, float] = {}
    copies: list[DeviceCopy] = []
    detailed_steps: int = 0
    samples: list[Sample] = []
    step_histogram: list[tuple[float, int]] = []
    first_steps: list[ListedStep] = []
    window_unix_s: tuple[float, float] = (0, 0)
    backward_at: FrameNumbers = ()
    fetches: Fetches = field(default_factory=Fetches)
    worker_pids: list[int] = []
    traced: list[TracedTime] = []
    # In JAX, how many frames of `backward_at` lead to the loop's own line.
    loop_depth: int | None = None
    # A background thread draws its batches, and passes them on.
    is_drained: bool = False
    feeders: list[Feeders] = []

    @property
    def total_s(self) -> float:
        """Seconds that all the steps take, on the GPU's clock where there is one."""
        if not self.device_steps:
            return sum(self.seconds.values())
        return sum(self.device_seconds.values()) * (self.steps or 0) / self.device_steps

    def lost_s(self, phase: str) -> float:
        """Return the seconds in "wait" or "restart" that no work on the GPU hid."""
        clock = self.device_seconds if self.device_steps else self.seconds
        copying_s = sum(copy.seconds for copy in self.copies if copy.phase == phase)
        copying_s *= (self.steps or 0) / (self.detailed_steps or 1)
        return max(self.total_s * clock.get(phase, 0) / (sum(clock.values()) or 1) - copying_s, 0)


class Origin(Struct, frozen=True, kw_only=True):
    """How a training process was started. Older recordings do not say."""

    command: str | None = None
    script: str | None = None
    # Slurm's name for the job, or the pod's.
    name: str | None = None
    scheduler_id: str | None = None
    started_unix_s: float | None = None


class ProcessRecord(Struct, frozen=True, kw_only=True, tag_field="role"):
    format: int = 1
    host: str
    pid: int
    # Tells apart containers that share a host's name, and so may share a PID.
    pid_space: str = ""
    thread: int = 0
    # On the process's own clock, which is never compared with another host's.
    written_unix_s: float = 0
    finished: bool = False
    error: str | None = None
    # confluent-kafka, which has no frames to be known by. A trainer's covers its workers too.
    imports_kafka: bool = False
    # Where it stood when last seen, and for how long it had used no CPU by then.
    stack: FrameNumbers = ()
    still_s: float = 0
    # Resident, with the pages that it shares.
    peak_memory_bytes: int | None = None
    frames: list[Frame] = []

    def resolve(self, numbers: FrameNumbers) -> Stack:
        return tuple([self.frames[number] for number in numbers])

    def own_stack(self, numbers: FrameNumbers | None = None) -> Stack:
        """Return a stack without the outer frames that a forked worker has from its parent."""
        stack = self.resolve(self.stack if numbers is None else numbers)
        return stack[next((n for n, f in enumerate(stack) if f.function == "_worker_loop"), 0) :]


class WorkerRecord(ProcessRecord, frozen=True, kw_only=True, tag="worker"):
    worker_id: int | None = None
    forked: bool = False
    fetches: Fetches = field(default_factory=Fetches)
    # Phases: "start" up to the first batch, then "fetch".
    samples: list[Sample] = []

    @property
    def title(self) -> str:
        """The worker's name in a sentence. One that froze at once never recorded its number."""
        return "a worker" if self.worker_id is None else f"worker {self.worker_id}"


class HelperRecord(ProcessRecord, frozen=True, kw_only=True, tag="helper"):
    """A process that is no DataLoader's worker, and keeps sending on some channels."""

    feeds: list[str] = []
    feeders: Feeders = field(default_factory=Feeders)


class TrainerRecord(ProcessRecord, frozen=True, kw_only=True, tag="trainer"):
    rank: int | None = None
    world_size: int = 1
    # A digest that all ranks of one launch share.
    job_key: str = ""
    origin: Origin = field(default_factory=Origin)
    # The one that computes its gradients, such as "torch" or "tensorflow". Empty if none was seen.
    framework: str = "torch"
    torch_threads: int | None = None
    uses_cuda: bool = False
    # Each sample says whether the device was idle, though it has no clock: JAX.
    asks_device: bool = False
    gpu_uuid: str | None = None
    cpu_limits: CpuLimits
    cpu: CpuUse = field(default_factory=CpuUse)
    # What the pinning thread took over each of its latest batches.
    recent_pinning_s: list[float] = []
    debug_modes: list[str] = []
    anomaly_switch: FrameNumbers = ()
    # During a long wait, where a thread of tf.data stood in the job's Python code.
    pipeline_stack: FrameNumbers = ()
    # How many workers each tf.data service that it reads has, by address, where that is known.
    service_workers: dict[str, int] = {}
    activity: Literal["running", "waiting", "backward", "saving", "parked"] = "running"
    # It waits, or last waited, for the first batch of a pass over its loader.
    starting_pass: bool = False
    # Since the current phase began.
    silent_s: float = 0
    current_ledger: int = 0
    ledgers: list[Ledger] = []
    # Set where it was read from a profiler's timeline.
    trace_id: str | None = None
