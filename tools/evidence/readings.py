"""What users' files say, where a live run has no type for it. `source` names the file."""

from typing import Literal

from msgspec import Struct


class CodeLine(Struct, frozen=True, kw_only=True):
    file: str
    line: int
    function: str
    source: str = ""


class GpuLog(Struct, frozen=True, kw_only=True):
    """A summary of a GPU log, whose readings are in GpuEvidence."""

    source: str
    gpus: int
    rows: int
    # Over every row, whichever GPU it is of.
    utilization_share: float | None
    driver: str | None = None


class Disk(Struct, frozen=True, kw_only=True):
    """One disk's means over a log's intervals. The first report counts only if it is alone."""

    name: str
    reports: int
    utilization_share: float | None
    utilization_share_with_first_report: float | None
    peak_utilization_share: float | None
    read_bytes_per_s: float | None
    write_bytes_per_s: float | None
    reads_per_s: float | None
    read_wait_ms: float | None


class DiskLog(Struct, frozen=True, kw_only=True):
    source: str
    reports: int
    iowait_share: float | None
    # Busiest first.
    disks: list[Disk]


class DiskTest(Struct, frozen=True, kw_only=True):
    """One fio job, with its clones summed. Latencies are those of the slowest clone's reads."""

    source: str
    version: str
    name: str
    # fio's own word, such as "randread".
    mode: str | None
    block_bytes: int | None
    concurrency: int
    direct: bool
    read_bytes_per_s: float
    reads_per_s: float
    write_bytes_per_s: float
    writes_per_s: float
    p50_ms: float | None
    p99_ms: float | None
    failed: bool


class Cost(Struct, frozen=True, kw_only=True):
    name: str
    total_s: float | None = None
    calls: int | None = None
    total_bytes: int | None = None


class Profile(Struct, frozen=True, kw_only=True):
    """A profiler's table of totals."""

    source: str
    title: str
    # The costliest, first. They may nest, and so need not add up.
    costs: list[Cost]
    total_s: float | None = None
    device_s: float | None = None
    calls: int | None = None
    samples: int | None = None


# With "epochs", each iteration is a whole epoch.
PaceBasis = Literal["column", "bar", "timestamps", "epochs"]


class Pace(Struct, frozen=True, kw_only=True):
    """How long an iteration takes, from a log that does not time its wait for data."""

    source: str
    iterations: int
    mean_ms: float
    basis: PaceBasis = "bar"


class LogColumns(Struct, frozen=True, kw_only=True):
    """Which of a log's named values were taken for what."""

    source: str = ""
    step: str | None = None
    wait: str | None = None
    counter: str | None = None
    epoch: str | None = None
    rank: str | None = None


class StepTimes(Struct, frozen=True, kw_only=True):
    """Says how far to trust a recording that was made from times taken on the host."""

    source: str
    # Whether the training process made its own batches, where the file tells.
    without_workers: bool | None = None
    # Whether the wait for the workers to start is in the totals.
    includes_first_batch: bool = False
    device_busy_share: float | None = None
    # The costliest of the user's code for making a batch, and its share of that work.
    batch_code: CodeLine | None = None
    batch_code_share: float | None = None
    # Why a short wait for input does not show that the model sets the pace.
    doubt: str | None = None


class LoggedError(Struct, frozen=True, kw_only=True):
    source: str
    text: str
    rank: int | None = None
    raised_at: CodeLine | None = None


class ThreadDump(Struct, frozen=True, kw_only=True):
    source: str
    # The thread's own number, where the dump names no process.
    pid: int
    thread: str
    # Outermost first.
    frames: list[CodeLine]
    users_line: CodeLine | None
    in_loader: bool


class ScriptLoader(Struct, frozen=True, kw_only=True):
    """A DataLoader in a script's source. A setting is None where only running it would tell."""

    built_at: CodeLine
    for_evaluation: bool
    num_workers: int | None
    pin_memory: bool | None
    # Its samples are tensors in memory, or are put on the GPU: workers or pinning may do harm.
    is_resident: bool = False


Habit = Literal[
    "sync_each_step",
    "save_each_step",
    "collect_each_step",
    "debug_mode",
    "unsharded_stream",
    "handle_opened_early",
]


class ScriptHabit(Struct, frozen=True, kw_only=True):
    habit: Habit
    at: CodeLine


class Script(Struct, frozen=True, kw_only=True):
    source: str
    uses_cuda: bool
    loaders: list[ScriptLoader]
    habits: list[ScriptHabit]


class Readings(Struct, frozen=True, kw_only=True):
    gpu_logs: list[GpuLog] = []
    disk_logs: list[DiskLog] = []
    disk_tests: list[DiskTest] = []
    profiles: list[Profile] = []
    paces: list[Pace] = []
    errors: list[LoggedError] = []
    dumps: list[ThreadDump] = []
    scripts: list[Script] = []
    step_times: StepTimes | None = None
    columns: list[LogColumns] = []
    # Those of runs before a log's last one, or that training went on after. They are not judged.
    earlier_errors: list[LoggedError] = []
