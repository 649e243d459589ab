"""What a profiler's timeline shows of one process. Starts count from its first step's start."""

from typing import Literal

from msgspec import Struct

from stoker.tools.evidence.stacks import Frame

StepSource = Literal["markers", "batches", "optimizer"]
# "other" is a range that the job itself named, which does not tell how batches are made.
LoaderKind = Literal["in_process", "workers", "other"]


class TracedStep(Struct, frozen=True, kw_only=True):
    number: int
    start_s: float
    seconds: float
    input_wait_s: float | None
    device_busy_s: float | None


class Total(Struct, frozen=True, kw_only=True):
    """All the kernels, operators or copies of one name."""

    name: str
    count: int
    seconds: float
    bytes: int | None = None


class SyncPoint(Struct, frozen=True, kw_only=True):
    """Calls in which the host waited for the device."""

    call: str
    operator: str | None
    count: int
    seconds: float
    frame: Frame | None = None


class IdleGap(Struct, frozen=True, kw_only=True):
    start_s: float
    seconds: float
    step: int | None
    # The host's phase for most of it, and the innermost span that covers half of it.
    phase: str
    host_span: str | None
    frame: Frame | None = None


class DeviceUse(Struct, frozen=True, kw_only=True):
    """One GPU's work. Kernels are counted over the whole file, and busy time over the window."""

    index: int
    name: str | None
    kernels: int
    kernel_s: float
    first_to_last_kernel_s: float
    busy_s: float


class DeviceTime(Struct, frozen=True, kw_only=True):
    """How the GPUs spent the window. With several, a time counts if any was so engaged."""

    busy_s: float
    communication_s: float
    # Work that was still queued when the last step ended on the host.
    after_window_s: float
    devices: list[DeviceUse] = []
    kernels: list[Total] = []
    copies: list[Total] = []
    sync_points: list[SyncPoint] = []
    idle_gaps: list[IdleGap] = []


class TracedStage(Struct, frozen=True, kw_only=True):
    """A stage of a tf.data pipeline, as TensorFlow names it after its own rewrites."""

    name: str
    # The stages that its elements go through, nearest first.
    consumers: list[str]
    # How often training waited for it.
    waits: int
    # Of the time in the loader: spent in this stage itself, and not in waiting for its input.
    wait_share: float
    # It or a consumer has a thread and a buffer, and so works while the model does.
    runs_ahead: bool
    parallelism: int | None
    ordered: bool | None
    # The kind of operation that ran for most of that time, and for how much of it.
    operation: str | None
    operation_share: float | None


class Timeline(Struct, frozen=True, kw_only=True):
    """What one process's trace shows. Its TrainerRecord has the same `trace_id`."""

    trace_id: str
    source: str
    rank: int | None = None
    world_size: int | None = None
    # On the process's own clock, which is never compared with another's.
    started_s: float = 0
    window_s: float
    # None, with no steps, where the window is the whole trace.
    steps_from: StepSource | None = None
    step_count: int = 0
    steps_s: float = 0
    first_steps: list[TracedStep] = []
    # None, with its two times, where the training thread has no loader spans.
    loader: LoaderKind | None = None
    loader_s: float | None = None
    input_wait_s: float | None = None
    exposed_communication_s: float | None = None
    device: DeviceTime | None = None
    # The job used a device, yet the profiler recorded none of its work.
    device_is_missing: bool = False
    has_stacks: bool = False
    # By their own time, without the operators that they call. Only a closer look fills this.
    operators: list[Total] = []
    stages: list[TracedStage] = []
