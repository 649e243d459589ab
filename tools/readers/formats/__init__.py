"""The readers of text, a module for each family of tools, and the evidence that they all build.

A reader returns its evidence, or None if the text holds none of its kind, and raises StokerError
if it holds some that cannot be read. One log may hold several kinds.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from stoker.tools.evidence.job import VERDICT_SHARE, JobEvidence, Recording
from stoker.tools.evidence.processes import CpuLimits, Ledger, TrainerRecord
from stoker.tools.evidence.readings import Cost, Readings, StepTimes
from stoker.tools.evidence.stacks import Frame, Sample
from stoker.tools.readers.content import Document

# A text of this strength is of no other kind, whatever it quotes.
WHOLE_FILE = 100

Reader = Callable[[Document], JobEvidence | None]

MAX_COSTS = 40
_SAVING = Frame("/torch/serialization.py", 0, "save")


class Format(NamedTuple):
    kind: str
    read: Reader
    # Settles which kind names a file that holds several, though one with steps comes first.
    strength: int
    # It averages over rows, and so can be given evenly spread blocks of a long log.
    is_series: bool


_FORMATS: list[Format] = []


def reads(kind: str, *, strength: int, is_series: bool = False) -> Callable[[Reader], Reader]:
    """Registers the decorated function as the reader of one kind of text."""

    def register(read: Reader) -> Reader:
        _FORMATS.append(Format(kind, read, strength, is_series))
        return read

    return register


@cache
def formats() -> dict[str, Format]:
    """Returns every format by its kind, strongest first."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {each.kind: each for each in sorted(_FORMATS, key=lambda f: (-f.strength, f.kind))}


def evidence_of(readings: Readings, gaps: Sequence[str] = ()) -> JobEvidence:
    return JobEvidence(recording=Recording(), readings=readings, gaps=list(gaps))


def timed_steps(
    times: StepTimes,
    steps: int | None,
    total_s: float,
    phases_s: Mapping[str, float],
    readings: Readings,
    gaps: Sequence[str] = (),
) -> JobEvidence:
    recording = Recording(trainers=[trainer_of(times.source, steps, total_s, phases_s)])
    return replace(evidence_of(replace(readings, step_times=times), gaps), recording=recording)


def trainer_of(
    source: str,
    steps: int | None,
    total_s: float,
    phases_s: Mapping[str, float],
    rank: int | None = None,
) -> TrainerRecord:
    """Returns a record like the probe's. What the phases leave of the total is "between"."""
    seconds = {phase: spent_s for phase, spent_s in phases_s.items() if spent_s > 0}
    seconds["between"] = max(total_s - sum(seconds.values()), 0)
    ledger = Ledger(
        # The loader's settings and its use of the CPU are unknown, and its rules need both.
        loader=None,
        steps=steps,
        seconds=seconds,
        samples=[Sample("saving", (0,), 1, 0)] if "saving" in seconds else [],
    )
    return TrainerRecord(
        host=source,
        rank=rank,
        pid=0,
        finished=True,
        cpu_limits=CpuLimits(),
        ledgers=[ledger],
        frames=[_SAVING],
    )


def doubt_about_rest(total_s: float, phases_s: Mapping[str, float]) -> str | None:
    rest = 1 - sum(phases_s.values()) / total_s
    if rest < VERDICT_SHARE:
        return None
    return f"{rest:.0%} of the time is neither the loader's nor the model's"


def costliest(costs: Iterable[Cost]) -> list[Cost]:
    ranked = sorted(costs, key=lambda cost: -(cost.total_s or cost.total_bytes or 0))
    return [replace(cost, name=cost.name[:120]) for cost in ranked[:MAX_COSTS]]
