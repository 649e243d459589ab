"""Progress bars, as of tqdm, Keras and Ultralytics. They give the pace, and no more."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import Pace, Readings
from stoker.tools.readers.content import Document, zeroed
from stoker.tools.readers.formats import evidence_of, reads
from stoker.tools.readers.logs.fields import STEP, UNITS_S

# Not a date, which the time of day follows.
_COUNT = re.compile(r"(?<![\d.])(\d{1,12})(?:/(\d{1,12}|Unknown)|it) (?=[\[━=\d-])(?!\d\d:\d\d:)")
_RATE = re.compile(rf" (\d{{1,9}}(?:[.,]\d+)?) ?(?:{STEP}/s|([mu]?s)/{STEP})")
_RATE_UNITS = (rf"s/{STEP}", "it/s", "iter/s", "steps?/s", "batch(es)?/s")
_ELAPSED = re.compile(r"[\[ ]((?:\d{1,5}:)?\d\d?:\d\d|\d{1,9}(?=(?:[.,]\d)?s\b(?!/)))")
# In a bar's label: a chore, or evaluation anywhere but in the name of a score.
_NOT_TRAINING = re.compile(
    r"^[^a-z]*(?:sanity|predict|load|download|fetch|filter|token|scan|extract|cache|infer)"
    r"|\b(?!\w*(?:train|tun|learn|warn|fitt|runn|start))[a-z]{2,20}ing\b"
    r"|\bmap(?:\b|\d)(?![:=] ?\d\.)"
    r"|(?<![\w./-])(?:val|eval|test)[a-z]*+(?![ _/]?(?:loss|acc)|[:=] ?\d*\.\d)|^epochs?: +\d+%",
    re.I,
)
_EPOCH = re.compile(r"(?:epoch\W{0,4}|^(?=\d+/\d+ ))(\d{1,9})", re.I)
_HEADING = re.compile(r"Epoch (\d{1,9})/\d+")
# The elapsed time is in whole seconds.
_LONG_ENOUGH_S = 20


@dataclass
class _Pass:
    """One bar, from its start to its end."""

    began_full: bool
    count: int = 0
    elapsed_s: int = 0
    latest_step_s: float = 0
    is_rate_exact: bool = False
    # Between updates that another bar came between, such as that of an evaluation.
    interrupted_count: int = 0
    interrupted_s: int = 0

    @property
    def seconds(self) -> float:
        own_s = self.elapsed_s - self.interrupted_s
        step_s = own_s / max(self.count - self.interrupted_count, 1)
        # The rate is of the last moments only. A resumed bar, though, did not count up from zero.
        is_whole = own_s >= _LONG_ENOUGH_S and step_s > self.latest_step_s / 3
        return self.count * (step_s if is_whole and not self.is_rate_exact else self.latest_step_s)


@reads("tqdm", strength=10, is_series=True)
def read_tqdm(document: Document) -> JobEvidence | None:
    if not document.mentions(*_RATE_UNITS):
        return None
    bars, runs = _bars(document.lines)
    if not (bars := [bar for bar in bars if not _counts_epochs(bar, bars)] or bars):
        return None
    # Evaluation's bar may have no label, but training's runs for longer.
    first, *later = max(bars, key=lambda bar: sum(max(p.seconds, p.elapsed_s) for p in bar))
    # The first epoch pays for start-up, and fills the caches.
    has_later = 2 * sum(each.count for each in later) >= first.count
    passes = later if has_later else [first, *later]
    count = sum(each.count for each in passes)
    mean_ms = round(1000 * sum(each.seconds for each in passes) / count, 3)
    gaps = [f"{document.name} holds {runs} runs, as its epochs go back, and the last is judged."]
    pace = Pace(source=document.name, iterations=count, mean_ms=mean_ms)
    return evidence_of(Readings(paces=[pace]), gaps * (runs > 1))


def _counts_epochs(bar: list[_Pass], bars: list[list[_Pass]]) -> bool:
    """Returns whether a bar counts up only once, and no further than another bar has passes."""
    counts = {each.count for each in bar}
    most_passes = max((len(other) for other in bars if other is not bar), default=0)
    return len(counts) == len(bar) and max(counts) <= most_passes + 1


def _bars(lines: list[str]) -> tuple[list[list[_Pass]], int]:
    """Returns the passes of each bar of the last run that may be training's, and the run count."""
    bars: dict[str, list[_Pass]] = defaultdict(list)
    runs, last_epoch, last_number, last_pass = 1, 0, 0, None
    heading, starts_again = 0, False
    for number, line in enumerate(lines):
        if not (places := _places(zeroed(line))):
            # Keras prints the epoch above its bar.
            if line.startswith("Epoch ") and (found := _HEADING.fullmatch(line)):
                starts_again |= bool(bars) and int(found[1]) < heading - 1
                heading = int(found[1])
            continue
        count, total, elapsed, rate, unit, epoch = (line[place] for place in places)
        if not (value := float(rate.replace(",", "."))) or not int(count or 0):
            last_pass = None
            continue
        if starts_again or (epoch and int(epoch) < last_epoch - 1):
            bars.clear()
            runs, starts_again = runs + 1, False
        passes = bars[total]
        # Where only finished bars are printed, a line between two of them shows a new epoch.
        is_adjacent = passes and passes[-1] is last_pass and number == last_number + 1
        is_apart = passes and passes[-1].began_full and not is_adjacent
        is_next_epoch = int(epoch) > last_epoch if epoch else is_apart
        if not passes or is_next_epoch or int(count) < passes[-1].count / 2:
            passes.append(last_pass := _Pass(began_full=count == total))
        current, elapsed_s = passes[-1], _elapsed_s(elapsed)
        if current is not last_pass and int(count) <= current.count:
            continue  # drawn again, after an evaluation
        if current is not last_pass:
            current.interrupted_count += int(count) - current.count
            current.interrupted_s += elapsed_s - current.elapsed_s
        current.count, current.elapsed_s = int(count), elapsed_s
        current.latest_step_s = value * UNITS_S[unit] if unit else 1 / value
        current.is_rate_exact = unit in ("ms", "us")  # Keras gives the whole epoch's mean
        last_epoch, last_number, last_pass = int(epoch or last_epoch), number, current
    return [*bars.values()], runs


@lru_cache(4096)
def _places(line: str) -> list[slice] | None:
    """Finds a bar's count, total, elapsed time, rate, unit and epoch. A chore gets no count."""
    rate = _RATE.search(line)
    *_, count = None, *_COUNT.finditer(line, 0, rate.start() + 2 if rate else 0)
    if not rate or not count or not (elapsed := _ELAPSED.search(line, count.end() - 1)):
        return None
    label = line[: count.start()]
    epoch = _EPOCH.search(label)
    spans = [
        (0, 0) if _NOT_TRAINING.search(label) else count.span(1),
        *(count.span(2), elapsed.span(1), rate.span(1), rate.span(2)),
        epoch.span(1) if epoch else (0, 0),
    ]
    return [slice(*span) for span in spans]


def _elapsed_s(clock: str) -> int:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
