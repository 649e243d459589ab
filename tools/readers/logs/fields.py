"""Names the figures in a line of a log, and tells from each name what role its figure has.

This works on a line's shape, which is the line with a mark in place of each figure. A log has few
shapes, so it is done once for thousands of lines.
"""

import re
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

# RATE is steps a second, or seconds a step. PLAIN_TIME may cover a step or more. WORK is a step
# without its wait. POSITION is a counter with no name, as in [20/500]. TRAINING is a loss or a
# learning rate. CLOCK is the time of day.
Role = Enum(
    "Role",
    "STEP RATE PLAIN_TIME WORK WAIT WAIT_PERCENT EPOCH_TIME OTHER_TIME CLOCK "
    "COUNTER POSITION EPOCH RANK TRAINING GPU",
)
DURATIONS = {Role.STEP, Role.RATE, Role.PLAIN_TIME, Role.WORK, Role.WAIT}
DURATIONS |= {Role.EPOCH_TIME, Role.OTHER_TIME}
UNITS_S = {"ms": 1e-3, "msec": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
UNITS_S |= dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1)
UNIT = rf"(?:{'|'.join(UNITS_S)})\b"
STEP = r"(?:it|iter(?:ation)?|step|batch)(?:e?s)?\b"
EVALUATION = r"(?:test(?:ing)?|val|valid(?:at[a-z]+)?|eval(?:uat[a-z]+)?|inference)"
GPU_UTILIZATION = re.compile(r"system[/.]gpu[._](\d{1,3})[._](?:gpu|utilization_percentage)$", re.I)

_SYNONYMS = {
    "time": rf"times?|timings?|timers?|d?t|cost|duration|took|{UNIT}",
    "step": rf"{STEP}|itr",
    "data": r"data(?:load(?:er|ing)?|time)?|load(?:er|ing)?|reader|fetch",
    "work": r"updt|update|compute",
    "percent": r"%|pct|percent",
    "": r"avg|average|mean|total|elapsed|per|in|this|train(?:ing)?|global|local|idx?|perf"
    r"|completed|cur(?:rent)?",
}
_PHRASES = {"batch generator|(get|next) batch": "data", "end to end|num updates": "step"}
_PHRASES |= {"^bt$": "step time", "^seconds$": "time"}
_ROLES = {
    "step time": Role.STEP,
    "time work": Role.WORK,
    "data time": Role.WAIT,
    "data percent time": Role.WAIT_PERCENT,
    "epoch time": Role.EPOCH_TIME,
    "step": Role.COUNTER,
    "epoch": Role.EPOCH,
    "rank": Role.RANK,
}
_PLAIN_TIME = re.compile(rf"(?:(?:total|avg|average|mean) )?(?:time|dt)(?: avg| {UNIT})?")
_PER = re.compile(rf"/(?={UNIT})|(?:(?<=\bms)|(?<=\bs)|(?<=\bsec))/", re.I)
_TELLING_GROUP = re.compile(rf"tim(?:e|ing|er)s?|loss|data|{EVALUATION}")

FIGURE = re.compile(r"([0-9][0-9]*(?:[.,][0-9]+)*(?:[eE][-+]?[0-9]+)?)")
MARK = "\0"
POSITION = "n/N"
# Names for what a row is of, such as "train" or "val".
PHASES = ("mode", "phase", "split", "stage")
RUNNING_MEAN = " (mean)"

_SEPARATOR = re.compile(r"[|,;:=\t\[\]{}<>\"']|\s\s|\s-+\s|^\(|\((?![^(]*\))")
# What ends the field before a name, where only a space parts them.
_LEFTOVER = re.compile(
    rf".*(?:[/._]\S*|\b(?:info|debug|nan|inf|none|[kmg]i?b|{UNIT}))\s(?=[a-z])(?!in\b)"
    r"|.*\s(?=\w+[_/.]\w)",
    re.I,
)
_NO_DURATION = re.compile(r"[:/-]\0|/| ?(?:%|(?:[kmg]i?b|min\w*|m|h|hours?)\b(?![_:=]))", re.I)
_AFTER = re.compile(
    rf"(?: ?(?P<unit>{UNIT})(?![:=])(?P<per> ?/ ?{STEP})?| ?(?P<rate>{STEP}/s(?:ec)?\b)(?![:=]))?"
    r"(?P<mean>(?:,\s+\0/s)?\s{0,3}\(\s{0,4}\0(?! ?[%/])(?(unit)|(?! ?m?s)))?",
    re.I,
)
_RANK_LABEL = re.compile(r" *\0: |\[[a-z]+\0\]:|\[\0\]<std")
_BEFORE_POSITION = re.compile(r"(?:/ ?\0(?: \( *\0%\))?)?\]? {0,2}\[ *\0/")
# Not a date, nor OpenCLIP's count of samples.
_OF_STEPS = re.compile(r" ?/ *\0(?!/| \0:| \( *\0%\)\](?!  Loss))")
_BAR = re.compile(r"\0%\||[━─█]|\0/\0 (?:\[[=.\0]|- \0s)")
_EVALUATION_LABEL = re.compile(
    rf"(?<![\w./-]){EVALUATION}(?:\s?[)\[\]|]|\s?:(?! ?-?\0(?! ?[/\[])| ?n/?an?\b)|[\"'][,}}]"
    rf"|[ _](?:epoch|iter|step|batch|done|loss at)\b)|\[{EVALUATION}:",
    re.I,
)
_EVALUATION_VALUE = re.compile(rf"""(?:{"|".join(PHASES)})["']: ?["']{EVALUATION}""", re.I)
_EVALUATION_LOSS = re.compile(rf"""(?<![a-z]){EVALUATION}[ _/]loss["':= ]+\0""", re.I)


@lru_cache(4096)
def role_of(name: str) -> Role | None:
    """Returns what the name stands for. One unknown word, as in "optimizer step time", bars it."""
    if GPU_UTILIZATION.search(name):
        return Role.GPU
    groups, own = _words(name)
    words = [*filter(_TELLING_GROUP.fullmatch, groups.split()), *own.split()]
    meanings = set(map(_meaning, words)) - {""}
    if any(re.fullmatch(EVALUATION, word) for word in words):
        return None
    if meanings & {"loss", "lr"} or "learning rate" in own:
        return Role.TRAINING
    if meanings == {"time"} and _PLAIN_TIME.fullmatch(own):
        return Role.PLAIN_TIME
    if re.search(rf"\bper {UNIT}", own):
        return Role.RATE if meanings == {"step", "time"} else None
    if "data" in meanings:
        meanings -= {"step", "wait"}
    other = Role.OTHER_TIME if "time" in words else None
    return _ROLES.get(" ".join(sorted(meanings)), other)


def unit_of(name: str) -> str | None:
    """Returns the unit of time in a name such as data_time_ms."""
    return next((word for word in _words(name)[1].split() if word in UNITS_S), None)


def _words(name: str) -> tuple[str, str]:
    """Splits a name such as "run-1 - train/dataTime" into its groups' words and its own."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(" - ")[2]).lower()
    *groups, own = re.split(r"[/.]", _PER.sub(" per ", name))
    own = " ".join(re.findall(r"[^\W_]+|%", own))
    for phrase, meaning in _PHRASES.items():
        own = re.sub(phrase, meaning, own)
    return " ".join(groups).replace("_", " "), own


def _meaning(word: str) -> str:
    return next((key for key, words in _SYNONYMS.items() if re.fullmatch(words, word)), word)


class Field(NamedTuple):
    name: str
    # Which of the line's figures it is.
    place: int
    role: Role | None
    # As printed after the figure.
    unit: str | None = None


def fields_of(shape: str, heading_unit: str | None) -> list[Field]:
    """Returns a line's named figures. `heading_unit` is set in a list of timers."""
    pieces, is_bar = shape.split(MARK), bool(_BAR.search(shape))
    fields = [Field("rank", 0, Role.RANK)] if _RANK_LABEL.match(shape) else []
    for place, before in enumerate(pieces[:-1]):
        after = MARK.join(pieces[place + 1 : place + 6])
        name = _name(before, is_first=place == 0)
        if name and heading_unit:
            # Of a pair, the second is the slowest rank's. No timer in a list is the whole step's.
            role = role_of(f"{name} time")
            if role is Role.WAIT:
                fields.append(Field(name, place + after.startswith(", \0)"), role, heading_unit))
        elif counter := _counter(name, before, after):
            fields.append(Field(counter[0], place, counter[1]))
        else:
            fields += _measures(name, place, before, after, is_bar)
    return [_resolved(field, fields) for field in fields]


def is_evaluation(shape: str, fields: list[Field]) -> bool:
    """Returns whether a label before the line's times, or else its loss, marks validation."""
    first_time = min((field.place for field in fields if field.role in DURATIONS), default=None)
    if first_time is None and _EVALUATION_LOSS.search(shape):
        return True
    start = shape if first_time is None else MARK.join(shape.split(MARK)[: first_time + 1])
    return bool(_EVALUATION_LABEL.search(start) or _EVALUATION_VALUE.search(shape))


def _name(before: str, is_first: bool) -> str:
    words = before[-80:].rstrip(" \t\"':=[(.-")
    *others, name = _SEPARATOR.split(words)
    if not others and not is_first and before[:1] != " ":
        name = name.partition(" ")[2]  # the rest of a word that has a digit in it, or a unit
    return _LEFTOVER.sub("", name.strip(), count=1) if re.search(r"[^\W_]", name) else ""


def _counter(name: str, before: str, after: str) -> tuple[str, Role] | None:
    """Names the counters that have no name of their own, as in "Train: [1/90][20/500]"."""
    opens = before.rstrip().endswith(("[", "|"))
    is_training = name.lower() in ("train", "training")
    if (is_training or (opens and not name)) and _BEFORE_POSITION.match(after):
        return "epoch", Role.EPOCH
    is_unnamed = is_training or (not name and before != "/") or (opens and not role_of(name))
    return (POSITION, Role.POSITION) if is_unnamed and _OF_STEPS.match(after) else None


def _measures(name: str, place: int, before: str, after: str, is_bar: bool) -> Iterator[Field]:
    found = _AFTER.match(after)
    assert found  # every part of it is optional
    unit, mean_place = found["unit"] and found["unit"].lower(), place + found[0].count(MARK)
    if found["per"] or found["rate"]:
        if is_bar:
            return  # formats/tqdm.py knows which bar is training's
        if found["rate"] or role_of(f"{name} time") is not Role.WAIT:
            yield Field("s/step", place, Role.RATE, unit)
            return
    role = role_of(name)
    if (unit or found["mean"]) and role in (None, Role.COUNTER, Role.EPOCH) and name:
        # "Batch" may count the steps on the same line.
        name, role = f"{name} time" if role else name, role_of(f"{name} time")
    if role in (*DURATIONS, None) and (_NO_DURATION.match(after) or before[-1:].isalnum()):
        return
    if role is Role.COUNTER and after.startswith("%"):
        return  # a bar's label
    if found["mean"] and re.fullmatch(r"time \(data\)", name, re.I):
        yield Field(name[:4], place, Role.PLAIN_TIME, unit)
        yield Field(name, mean_place, Role.WAIT, unit)
    elif name:
        # Nobody prints the time of many steps in milliseconds, or with a running mean.
        is_step = role is Role.PLAIN_TIME and (unit == "ms" or found["mean"])
        thousands = "k" if role is Role.COUNTER and re.match(r"[kK]\b", after) else None
        yield Field(name, place, Role.STEP if is_step else role, unit or thousands)
        if found["mean"] and role in DURATIONS:
            yield Field(name + RUNNING_MEAN, mean_place, Role.OTHER_TIME, unit)


def _resolved(field: Field, fields: list[Field]) -> Field:
    """Settles two names by their neighbours. Among other figures "data" is often part of a loss."""
    if field.name.lower() not in ("data", "dt"):
        return field
    steps = [each for each in fields if each.role in (Role.STEP, Role.PLAIN_TIME)]
    if field.name.lower() == "dt":
        is_wait = any(each.name.lower() == "bt" for each in steps)
    else:
        is_wait = any(abs(each.place - field.place) == 1 for each in steps)
    return field._replace(role=Role.WAIT) if is_wait else field
