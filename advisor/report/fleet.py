"""The report's `identity` and `fleet` sections: which job a run was, and what many jobs lose."""

from msgspec import Struct

from stoker.advisor.report.location import Location


class Identity(Struct, frozen=True, kw_only=True):
    """Which job was measured, as its first rank saw it."""

    # The same in every report of one launch.
    launch: str
    # Slurm's name for the job, or its pod's.
    name: str | None
    command: str | None
    script: str | None
    # Those that were recorded.
    ranks: int
    uses_gpus: bool
    # The time of the steps that were measured.
    training_s: float | None
    last_seen_unix_s: float


class FleetJob(Struct, frozen=True, kw_only=True):
    """One job, over all of its runs."""

    name: str | None
    command: str
    script: str | None
    runs: int = 1
    # 0 for a job without GPUs, whose `gpu_hours_lost` are rank-hours.
    gpus: int
    ranks: int
    hours: float
    input_wait_share: float | None
    gpu_hours_lost: float | None
    money_lost: float | None = None
    # These three are of the run that lost most. `stoker analyze` takes the source.
    cause: str | None
    location: Location | None
    source: str


class Loss(Struct, frozen=True, kw_only=True):
    """What all the runs with one cause, or with one line, lose together."""

    cause: str | None
    location: Location | None
    runs: int
    gpu_hours_lost: float
    money_lost: float | None


class Fleet(Struct, frozen=True, kw_only=True):
    # Each list has the worst first. The totals leave out jobs without GPUs, unless no job has any.
    jobs: list[FleetJob]
    by_cause: list[Loss]
    by_line: list[Loss]
    has_gpus: bool
    gpu_hours: float
    gpu_hours_lost: float
    money_lost: float | None

    @property
    def unit(self) -> str:
        return "GPU-hours" if self.has_gpus else "rank-hours"
