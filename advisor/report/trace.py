"""The report's `trace` section. Shares are of the window, from the first step to the last."""

from msgspec import Struct

from stoker.tools.evidence.timeline import LoaderKind, StepSource


class TraceRank(Struct, frozen=True, kw_only=True):
    source: str
    rank: int | None
    window_ms: float
    steps_from: StepSource | None
    steps: int | None
    mean_ms: float | None
    loader: LoaderKind | None
    # In the loader at all; and in it while the device idled.
    loader_span_share: float | None
    input_wait_share: float | None
    device_busy_share: float | None
    # In collectives at all; and in them with no compute alongside.
    communication_share: float | None
    exposed_communication_share: float | None


class TraceStep(Struct, frozen=True, kw_only=True):
    number: int
    start_ms: float
    ms: float
    input_wait_ms: float | None
    device_busy_ms: float | None


class TraceTotal(Struct, frozen=True, kw_only=True):
    name: str
    count: int
    ms: float
    share: float
    bytes: int | None = None
    # FILE:LINE in FUNCTION, of the user's code.
    place: str | None = None


class TraceGap(Struct, frozen=True, kw_only=True):
    start_ms: float
    ms: float
    step: int | None
    host_activity: str
    place: str | None


class TraceDevice(Struct, frozen=True, kw_only=True):
    """One GPU in a trace. Its kernel figures cover the whole file, not only the window."""

    rank: int | None
    index: int
    name: str | None
    busy_share: float
    kernels: int
    kernel_ms: float
    first_to_last_kernel_ms: float


class Trace(Struct, frozen=True, kw_only=True):
    """What traces show. The lists after `shown_rank` are of that rank, costliest first."""

    # The report's `steps`, with its device busy share, came from a trace and not from NVML.
    gave_steps: bool = False
    ranks: list[TraceRank] = []
    devices: list[TraceDevice] = []
    shown_rank: int | None = None
    idle_gaps: list[TraceGap] = []
    sync_points: list[TraceTotal] = []
    copies: list[TraceTotal] = []
    operators: list[TraceTotal] = []
    kernels: list[TraceTotal] = []
    # Of tf.data, each with the part of the time in the loader that is its own.
    stages: list[TraceTotal] = []
    steps: list[TraceStep] = []
