"""One description of a loader, whatever its library and however it was seen.

A `Library` turns its evidence into a `Feed`, which rules/input_wait.py judges. Each subclass in
libraries/ is found by itself.
"""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import msgspec

from stoker.advisor.diagnosis.parts import Kind
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally
from stoker.advisor.diagnosis.step_model import Costs, costs_without_loader
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import Need, Ways, alternatives
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report import schema
from stoker.advisor.report.schema import Limit, Location, NotAdvised, PlanItem, Setting
from stoker.tools.evidence.processes import Ledger, LoaderRecord

if TYPE_CHECKING:
    from stoker.advisor.diagnosis.profile import JobProfile

# As text, a fix refers to the guide of the cause that it is given for.
Fixes = Sequence[PlanItem | str]


class Explanation(NamedTuple):
    """A library's words for one loss, and its fixes for it."""

    summary: str
    fixes: Fixes
    evidence: Sequence[str] = ()
    # By default, the pool's line or the feed's.
    location: Location | None = None
    # Where the library knows better than the rule.
    cause: Cause | None = None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One kind of work on a batch."""

    # A key of STAGE_KINDS in rules/input_wait.py, which gives the cause and the usual fixes.
    kind: str
    name: str = ""
    # Of its pool's time.
    share: float = 1
    # For one batch.
    seconds: float | None = None
    location: Location | None = None
    # The time on each of the user's lines, where they were sampled.
    lines: Tally | None = None
    # The share of the step that it costs, if it runs on the training thread and not in the pool.
    cost_share: float | None = None
    evidence: Sequence[str] = ()
    # In place of the usual ones.
    summary: str | None = None
    fixes: Fixes | None = None
    # Before the usual ones: what its own library offers.
    own_fixes: Sequence[PlanItem] = ()
    is_in_dataloader: bool = True
    # The share of it that is blocked, where its kind does not say.
    blocked_share: float = 0
    # How many times as fast the step would be if it cost nothing.
    speedup_if_free: float | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerPool:
    """Processes or threads that make batches side by side, or the training thread doing so."""

    # The share of the step that training waits for it.
    wait_share: float
    # Its part of that wait, if other pools of the same pipeline have the rest.
    part: float = 1
    # 0 for the training thread itself.
    size: int | None = None
    location: Location | None = None
    evidence: Sequence[str] = ()
    # Costliest first. Of a pool with every stage, the first is named however small its share.
    stages: Sequence[Stage] = ()
    has_every_stage: bool = False
    # Of its time: neither on a CPU nor wanting one; and queued for one.
    blocked_share: float = 0
    starved_share: float = 0
    # How to enlarge it, if it is too small, and the most of the step that this would win.
    more_workers: Fixes | None = None
    winnable_share: float = 1
    # In place of the usual sentence for a pool that is too small.
    summary: str | None = None
    # How to deepen its queue, if a few batches take far longer than the rest.
    more_prefetch: PlanItem | None = None
    # Each is set where that, and not its size, holds training up.
    lacks_cores: bool = False
    short_queue: Explanation | None = None
    unexplained: Explanation | None = None

    @property
    def cost_share(self) -> float:
        return self.wait_share * self.part


@dataclass(frozen=True)
class Feed:
    """One loader as the probe, py-spy, a trace or a log saw it. Shares are of the step."""

    library: Library
    wait_share: float = 0
    location: Location | None = None
    # The rank that waits for it, unless the others wait nearly as much.
    rank: int | None = None
    pools: Sequence[WorkerPool] = ()
    # Lost to the start of each pass, and to passing finished batches to training.
    restart_share: float = 0
    hand_over_share: float = 0
    # What making batches ahead would hide, if nothing does.
    unprefetched_share: float | None = None
    # What it draws from, such as another library's pipeline or a stream.
    upstream: Feed | None = None


class Library:
    """Reads one loading library's evidence and spells its fixes. This plain one knows no loader."""

    # As its adapter records it, and as a sentence calls it.
    name: ClassVar[str] = ""
    title: ClassVar[str] = "the loader"
    # The frames in which its batches are drawn, to tell when it lies behind a DataLoader.
    drawn_in: ClassVar[re.Pattern[str] | None] = None
    # What a blocked read waits for.
    reads_from: ClassVar[Limit] = "storage"
    # What it may come to hold by fetching in the background, which is no leak.
    read_ahead_bytes: ClassVar[int] = 0

    def __init__(self, job: JobProfile) -> None:
        self.job = job

    @property
    def rank(self) -> RankProfile:
        return self.job.most_starved_rank

    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        """Returns whether the loader that training waits for most is this library's."""
        loader = job.most_starved_rank.slowest_ledger.loader
        return bool(loader and loader.library == cls.name and not job.is_traced)

    def feed(self) -> Feed:
        return Feed(self)

    @classmethod
    def upstream_of(cls, job: JobProfile) -> Feed | None:
        """Returns this library's feed, if the job's loader or its loop draws from one."""
        return None

    def diagnose(self) -> Iterable[Diagnosis]:
        """Returns what the rules that hold only for this library find."""
        return ()

    def explain_restart(self, share: float) -> Explanation:
        action = "Build the loader once, and keep its workers from one pass to the next."
        return Explanation("Each pass over the loader is slow to start.", [action])

    def explain_hand_over(self, share: float) -> Explanation:
        action = "Pass a few large arrays for each batch, not many small ones or Python objects."
        return Explanation("Passing batches to training is slow.", [action])

    def explain_no_prefetch(self, share: float) -> Explanation:
        summary = "Nothing prefetches, so training stops while each batch is made."
        return Explanation(summary, ["Make the next batch while the model runs."])

    def more_cores(self) -> Fixes:
        ways: Ways = {
            Need.HARDWARE: "Give each rank more cores of its own.",
            None: "Leave the CPU less to do: more threads or workers would only take turns.",
        }
        return alternatives(ways, "cpu-limits")

    def explains(self, lines: Tally) -> bool:
        """Returns whether its own rules account for most of that time, so that no other need."""
        return False

    def costs(self) -> Costs | None:
        """Returns the step's costs for predictions. None if a background loader hides its pace."""
        return None if self.rank.slowest_ledger.loader else costs_without_loader(self.rank)

    def timed_stages(self) -> list[schema.Stage]:
        """Returns the report's stages, if the library times them itself."""
        return []

    def not_advised(self, input_keeps_up: bool) -> list[NotAdvised]:
        return []

    def gaps(self) -> Iterable[str]:
        """Returns what was not measured of the loader."""
        return ()

    @staticmethod
    def settings(loader: LoaderRecord) -> dict[str, Setting]:
        return msgspec.structs.asdict(loader.settings)

    @staticmethod
    def gil_wait(ledger: Ledger) -> Kind | None:
        """Returns the part of the step that is lost to its threads, if they keep the GIL."""
        return None


@cache
def libraries() -> list[type[Library]]:
    """Returns each `Library` in libraries/, in the order of their files' names."""
    package = importlib.import_module(f"{__package__}.libraries")
    names = [f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__)]
    return [
        each
        for name in names
        for each in vars(importlib.import_module(name)).values()
        if isinstance(each, type) and issubclass(each, Library) and each.__module__ == name
    ]


def library_of(loader: LoaderRecord) -> type[Library]:
    return next((each for each in libraries() if each.name == loader.library), Library)
