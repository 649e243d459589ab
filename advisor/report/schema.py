"""The report that every command returns. Shares run from 0 to 1; None is not measured."""

from typing import Literal

from msgspec import Struct

from stoker.advisor.report.dataset import Dataset
from stoker.advisor.report.fleet import Fleet, Identity
from stoker.advisor.report.gpu import Gpu
from stoker.advisor.report.location import Location as Location
from stoker.advisor.report.scores import Scores
from stoker.advisor.report.storage import Sizing, Storage
from stoker.advisor.report.stream import Stream
from stoker.advisor.report.trace import Trace
from stoker.advisor.report.tuning import Proof, Tuning
from stoker.tools.evidence.job import Pace
from stoker.tools.evidence.readings import Readings

FORMAT = 1

Verdict = Literal["input", "communication", "host", "compute", "hang", "unknown"]
Group = Literal["input", "communication", "host", "compute"]
JobState = Literal["starting", "running", "stuck", "silent", "ended"]
Setting = int | bool | str | None
# Only for runs saved before `Finding.urgent`, so no cause is ever added.
_URGENT_IN_OLD_RUNS = (
    *("deadlock", "duplicated_samples", "file_descriptors"),
    *("misplaced_cache", "shared_memory", "worker_killed"),
)
Limit = Literal[
    "model", "making batches", "storage", "Kafka", "CPU cores", "host code", "communication"
]


class Steps(Struct, frozen=True, kw_only=True):
    """The training steps past warm-up, of the rank that waits most for input."""

    count: int | None
    mean_ms: float | None
    input_wait_share: float | None
    device_busy_share: float | None = None
    exposed_communication_share: float | None = None
    median_ms: float | None = None
    p99_ms: float | None = None


class StepTime(Struct, frozen=True, kw_only=True):
    ms: float
    # Both are on the GPU's clock, where there is one.
    wait_ms: float


class Part(Struct, frozen=True, kw_only=True):
    """A slice of the training step."""

    name: str
    group: Group
    share: float
    ms: float | None
    location: Location | None = None


class LineShare(Struct, frozen=True, kw_only=True):
    location: Location
    share: float


class Stage(Struct, frozen=True, kw_only=True):
    """A slice of the work that makes one batch, wherever it runs."""

    kind: str
    name: str
    share: float
    ms: float | None
    location: Location | None = None
    # Its costliest lines, each with its share of the whole batch.
    lines: list[LineShare] = []


class Finding(Struct, frozen=True, kw_only=True):
    # A judging.causes.Cause.
    cause: str
    summary: str
    evidence: list[str] = []
    location: Location | None = None
    rank: int | None = None
    # The share of the step that is lost to it.
    cost_share: float | None = None
    # Read from a script, and not measured.
    suspected: bool = False
    # A hang, a crash or wrong data, present or coming: it matters whatever time it costs.
    urgent: bool | None = None

    @property
    def is_urgent(self) -> bool:
        return self.cause in _URGENT_IN_OLD_RUNS if self.urgent is None else self.urgent


class PlanItem(Struct, frozen=True, kw_only=True):
    action: str
    settings: dict[str, Setting] = {}
    speedup: float | None = None
    basis: Literal["measured", "predicted", "guide"] = "guide"
    same_data: Literal["verified", "failed", "unknown"] = "unknown"
    risk: str | None = None
    diff: str | None = None
    # The job's command with the fix in it, where that is a flag, an override or a variable.
    command: str | None = None
    # Python to start from, where the change is too large for a diff.
    code: str | None = None
    guides: list[str] = []
    # What the user must be free to change: each a judging.fixes.Need.
    needs: list[str] = []
    # A judging.fixes.FixKind, for a fix that another could repeat or contradict.
    kind: str | None = None


class NotAdvised(Struct, frozen=True, kw_only=True):
    """A change that a user might think of, and why it would not pay."""

    reason: str
    guide: str


class Loader(Struct, frozen=True, kw_only=True):
    role: Literal["training", "other"]
    dataset: str
    iterable: bool | None
    # The loading library's name, such as "torch" or "tf.data".
    library: str = "torch"
    settings: dict[str, Setting]
    location: Location | None
    batches: int | None
    mean_wait_ms: float | None


class Rank(Struct, frozen=True, kw_only=True):
    rank: int
    host: str
    steps: int | None
    mean_ms: float | None
    input_wait_share: float
    # A log gives neither.
    communication_wait_share: float | None
    host_share: float | None


class Resources(Struct, frozen=True, kw_only=True):
    """What the job's whole process tree used on this machine."""

    usable_cores: float | None
    busy_cores: float | None
    other_programs_cores: float | None
    peak_memory_bytes: int | None
    read_bytes_per_s: float | None
    disk_read_bytes_per_s: float | None
    write_bytes_per_s: float | None
    peak_processes: int


class Request(Struct, frozen=True, kw_only=True):
    """What a CPU-bound pipeline needs to keep up, with headroom. Each rank counts as a GPU."""

    cores_per_gpu: int
    # Those that making batches would keep busy, without headroom.
    loader_cores_per_gpu: float
    # A DataLoader's, for each rank.
    workers: int | None
    memory_bytes_per_gpu: int | None
    # Whether the pages that workers share were counted for each of them.
    memory_is_upper_bound: bool
    # The Kubernetes line is for a pod with this many.
    gpus_per_node: int
    slurm: str
    kubernetes: str


class ProcessStack(Struct, frozen=True, kw_only=True):
    """Where one process stood during a hang, outermost frame first."""

    pid: int
    role: str
    rank: int | None
    frames: list[Location]


class Job(Struct, frozen=True, kw_only=True):
    command: list[str]
    cwd: str
    seconds: float
    ended_by: Literal["exit", "limit", "interrupt", "detach"]
    # As a shell gives it: 128 plus the number for a signal. None if the job did not end itself.
    exit_status: int | None = None
    # The end of the job's output, where it had no terminal to print on.
    output_tail: str | None = None


class Hit(Struct, frozen=True, kw_only=True):
    guide: str
    title: str
    text: str


class Excerpt(Struct, frozen=True, kw_only=True):
    """Lines of the user's code, for a model to read."""

    file: str
    line: int
    text: str
    file_lines: int

    @property
    def last_line(self) -> int:
        return self.line + self.text.count("\n")


class SavedRun(Struct, frozen=True, kw_only=True):
    id: str
    created: str
    command: str
    job: str | None
    verdict: Verdict | None
    input_wait_share: float | None


class Source(Struct, frozen=True, kw_only=True):
    path: str
    kind: str


class Prediction(Struct, frozen=True, kw_only=True):
    change: str
    speedup: float
    basis: Literal["measured", "predicted"] = "predicted"
    # What would set the pace then.
    next_limit: Limit | None = None
    # Of each 24 hours that the job now runs. Money is in the price's currency.
    gpu_hours_saved_per_day: float
    money_saved_per_day: float | None = None


class Predictions(Struct, frozen=True, kw_only=True):
    # One for each rank.
    gpus: int
    gpu_hour_price: float | None = None
    changes: list[Prediction]


class Change(Struct, frozen=True, kw_only=True):
    # A field of the report, such as "steps.mean_ms".
    field: str
    before: float | str | None
    after: float | str | None


class ScoreChange(Struct, frozen=True, kw_only=True):
    """How two evaluations differ on one split, over the unchanged cases that both scored."""

    split: str
    paired: int
    before_share: float
    after_share: float
    # The IDs of the cases.
    better: list[str]
    worse: list[str]
    # Of a two-sided sign test: how often chance alone is this lopsided.
    p_value: float


class Comparison(Struct, frozen=True, kw_only=True):
    before: str
    after: str
    # Old time over new, for each sample where both batch sizes are known, else for each step.
    speedup: float | None
    changes: list[Change]
    causes_gone: list[str]
    causes_new: list[str]
    scores: list[ScoreChange] = []


class Report(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    command: str
    id: str | None = None
    created: str | None = None
    verdict: Verdict | None = None
    summary: str | None = None
    job: Job | None = None
    steps: Steps | None = None
    breakdown: list[Part] = []
    pipeline: list[Stage] = []
    # The CPU time to make one batch. A stage's `ms` also holds its wait for a core.
    batch_cpu_ms: float | None = None
    findings: list[Finding] = []
    plan: list[PlanItem] = []
    # In a chat, the fixes that the user's constraints leave out of the plan.
    ruled_out: list[PlanItem] = []
    not_advised: list[NotAdvised] = []
    ceiling_ms: float | None = None
    tuning: Tuning | None = None
    proof: Proof | None = None
    # A model's edits, whatever their proof found. Only the plan holds a diff to apply.
    tried_diff: str | None = None
    predictions: Predictions | None = None
    comparison: Comparison | None = None
    # The first steps past warm-up.
    timeline: list[StepTime] = []
    loaders: list[Loader] = []
    ranks: list[Rank] = []
    resources: Resources | None = None
    request: Request | None = None
    identity: Identity | None = None
    fleet: Fleet | None = None
    # These two are of `stoker live`. The pace has its oldest point first.
    state: JobState | None = None
    pace: list[Pace] = []
    stacks: list[ProcessStack] = []
    gpus: list[Gpu] = []
    trace: Trace | None = None
    readings: Readings | None = None
    storage: Storage | None = None
    dataset: Dataset | None = None
    sizing: Sizing | None = None
    stream: Stream | None = None
    scores: Scores | None = None
    hits: list[Hit] = []
    code: list[Excerpt] = []
    runs: list[SavedRun] = []
    sources: list[Source] = []
    answer: str | None = None
    unsupported_figures: list[str] = []
    gaps: list[str] = []
    # Why the command exits with status 1, although it has something to report.
    failures: list[str] = []
