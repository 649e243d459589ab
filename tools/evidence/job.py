"""Everything measured about one job. A saved run keeps this, so that it can be judged again."""

from typing import Literal

from msgspec import Struct, field

from stoker.tools.evidence.processes import HelperRecord, TrainerRecord, WorkerRecord
from stoker.tools.evidence.readings import Readings
from stoker.tools.evidence.timeline import Timeline

# A loss of this share of the step makes a verdict.
VERDICT_SHARE = 0.15


class GpuSample(Struct, frozen=True, kw_only=True):
    unix_s: float
    utilization_share: float | None = None
    sm_activity_share: float | None = None
    memory_used_bytes: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    sm_clock_mhz: int | None = None
    pcie_rx_bytes_per_s: float | None = None
    pcie_tx_bytes_per_s: float | None = None
    # Among "power_cap", "thermal", "hardware_slowdown" and "power_brake".
    throttle_reasons: tuple[str, ...] | None = None


class GpuProcess(Struct, frozen=True, kw_only=True):
    pid: int
    user: str | None = None
    name: str | None = None
    # The most it was seen to hold.
    memory_bytes: int | None = None
    # False where the PID may be another namespace's, as the host's is from inside a container.
    local: bool = True


class GpuRecord(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str | None = None
    name: str | None = None
    memory_total_bytes: int | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    max_sm_clock_mhz: int | None = None
    samples: list[GpuSample] = []
    # Those seen at any time during the sampling.
    processes: list[GpuProcess] | None = None
    mig_uuids: list[str] = []
    # This device's part of GpuEvidence.gaps, kept so that it can be dropped with the device.
    gaps: list[str] = []


class GpuEvidence(Struct, frozen=True, kw_only=True):
    devices: list[GpuRecord] = []
    gaps: list[str] = []


class TreeSample(Struct, frozen=True, kw_only=True):
    """The job's processes at one moment. Counters are totals, and include ended processes."""

    unix_s: float
    processes: int
    cpu_s: float
    # Busy time of each of the machine's CPUs, whoever used it.
    machine_cpu_s: list[float]
    stoker_cpu_s: float
    read_bytes: int | None
    disk_read_bytes: int | None
    write_bytes: int | None
    memory_bytes: int | None
    available_memory_bytes: int
    shm_used_bytes: int | None


class ProcessSample(Struct, frozen=True, array_like=True, gc=False):
    unix_s: float
    # Resident without shared memory; proportional; private.
    rss_bytes: int
    pss_bytes: int | None
    uss_bytes: int | None
    descriptors: int


class ProcessHistory(Struct, frozen=True, kw_only=True):
    pid: int
    descriptor_limit: int | None
    samples: list[ProcessSample]


class HostEvidence(Struct, frozen=True, kw_only=True):
    name: str
    shm_total_bytes: int | None
    samples: list[TreeSample]
    processes: list[ProcessHistory]


class Recording(Struct, frozen=True, kw_only=True):
    trainers: list[TrainerRecord] = []
    workers: list[WorkerRecord] = []
    helpers: list[HelperRecord] = []
    saw_python: bool = True
    saw_torch: bool = True
    # Why the probe turned itself off, if it did.
    fault: str | None = None


class Silence(Struct, frozen=True, kw_only=True):
    """The job's state after it had gone `seconds` without a batch."""

    seconds: float
    recording: Recording
    # CPU use of the whole process tree, where that could be read.
    busy_cores: float | None = None
    # It made progress afterwards.
    ended: bool = False


class Launch(Struct, frozen=True, kw_only=True):
    command: list[str]
    cwd: str
    seconds: float
    ended_by: Literal["exit", "limit", "interrupt", "detach"]
    exit_status: int | None = None
    output_tail: str | None = None
    # The names of the programs that were seen under the command.
    programs: list[str] = []


class Pace(Struct, frozen=True, kw_only=True):
    """A running job's steps since the point before, of the rank that waited most in them."""

    unix_s: float
    # Counted from the end of warm-up.
    step: int
    step_ms: float
    input_wait_share: float | None


class JobEvidence(Struct, frozen=True, kw_only=True):
    format: int = 1
    recording: Recording
    launch: Launch | None = None
    host: HostEvidence | None = None
    gpus: GpuEvidence = field(default_factory=GpuEvidence)
    silence: Silence | None = None
    timelines: list[Timeline] = []
    readings: Readings = field(default_factory=Readings)
    gaps: list[str] = []
