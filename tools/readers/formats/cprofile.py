"""Reads cProfile's totals for each function, from its text or its binary file.

That file is in marshal's format, and marshal is not safe on damaged data: it builds code objects,
and allocates whatever length it is told. So the few types that pstats writes are decoded here.
"""

import math
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import Cost, Profile, Readings, StepTimes
from stoker.tools.evidence.stacks import Frame
from stoker.tools.readers import frames
from stoker.tools.readers.content import NUMBER, Document, number
from stoker.tools.readers.formats import (
    costliest,
    doubt_about_rest,
    evidence_of,
    reads,
    timed_steps,
)
from stoker.tools.readers.formats.profiler_tables import LIGHTNING_FETCH, lightning_evidence
from stoker.tools.readers.frames import frame_of

_ACTION = re.compile(r"Profile stats for: (.+?)(?: rank: \d+)?$")
_TOTALS = re.compile(
    rf"(?<!\d)(\d{{1,18}}) function calls (?:\(\d+ primitive calls\) )?in ({NUMBER}) "
)
_ROW = re.compile(
    rf"(\d{{1,18}})(?:/\d+)?\s+(?:{NUMBER}\s+){{2}}({NUMBER})\s+(?:{NUMBER}\s+)?(\S.*)"
)
_PROFILER = re.compile(r"(?:advanced|profilers)\.py$")
_PLACE = re.compile(r"(.+):(\d{1,9})\((.+)\)")

_REMEMBERED = 0x80
_MAX_DEPTH = 8
_END = object()


class Function(NamedTuple):
    frame: Frame
    calls: int
    # With all that it called.
    total_s: float


@dataclass
class _Section:
    action: str | None
    calls: int
    total_s: float
    functions: dict[str, Function] = field(default_factory=dict)

    @property
    def runs(self) -> int | None:
        """How often a Lightning action ran, by the profiler's `stop`. None if it was paused."""
        stops = (f for f in self.functions.values() if f.frame.function == "stop")
        return next((f.calls for f in stops if _PROFILER.search(f.frame.file)), None)


@reads("cprofile", strength=50)
def read_cprofile(document: Document) -> JobEvidence | None:
    """Reads what pstats prints, alone or for each action of Lightning's advanced profiler."""
    if " function calls " not in document.text or not (sections := _sections(document)):
        return None
    if not any(section.functions for section in sections):
        raise document.fault("has cProfile's heading but no function: it is cut off")
    if any(section.action for section in sections):
        return _lightning(document.name, sections)
    longest = max(sections, key=lambda section: section.total_s)
    # The same profile is often printed twice, in two orders.
    functions = {
        name: function
        for section in sections
        if (section.calls, section.total_s) == (longest.calls, longest.total_s)
        for name, function in section.functions.items()
    }
    return calls_evidence(document.name, [*functions.values()], longest.total_s, longest.calls)


def _sections(document: Document) -> list[_Section]:
    sections: list[_Section] = []
    action = None
    for line in document.lines:
        if sections and (row := _ROW.fullmatch(line)):
            place = _PLACE.fullmatch(row[3])
            frame = (
                frame_of(place[1], int(place[2]), place[3]) if place else frame_of("~", 0, row[3])
            )
            sections[-1].functions[row[3]] = Function(frame, int(row[1]), number(row[2]) or 0)
        elif named := _ACTION.search(line):
            action = named[1]
        elif totals := _TOTALS.search(line):
            sections.append(_Section(action, int(totals[1]), number(totals[2]) or 0))
            action = None
    return sections


def _lightning(source: str, sections: list[_Section]) -> JobEvidence:
    actions = [Cost(name=s.action or "", total_s=s.total_s, calls=s.runs) for s in sections]
    fetches = [s for s in sections if LIGHTNING_FETCH.search(s.action or "")]
    fetch = max(fetches, key=lambda section: section.total_s, default=_Section(None, 0, 0))
    functions = list(fetch.functions.values())
    steps = fetch.runs or count_batches(functions) or None
    times = step_times(source, functions, None)
    return lightning_evidence("Lightning's advanced profiler", actions, steps, times)


def is_pstats(head: bytes) -> bool:
    """Returns whether a file starts as pstats does: a dictionary keyed by tuples of three."""
    return len(head) > 3 and head[0] & 0x7F == ord("{") and head[1:3] in (b")\x03", b"\xa9\x03")


def read_pstats(content: bytes, name: str) -> JobEvidence:
    functions, total_s = [], 0.0
    try:
        for (file, line, function), (_, calls, own_s, all_s, _) in _Unmarshaller(content).value():
            shaped = list(map(type, (file, line, function, calls))) == [str, int, str, int]
            if not shaped or not all(math.isfinite(s) and abs(s) < 1e12 for s in (own_s, all_s)):
                raise ValueError("an entry is not a function's")
            functions.append(Function(frame_of(file, line, function), max(calls, 0), max(all_s, 0)))
            total_s += max(own_s, 0)
    except (ValueError, TypeError, IndexError, struct.error) as error:
        raise StokerError(f"{name} is a cProfile file that is cut off or damaged.") from error
    return calls_evidence(name, functions, total_s, sum(each.calls for each in functions))


class _Unmarshaller:
    """Decodes marshal's format. A dictionary becomes a list of pairs, so nothing is hashed."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0
        self._remembered: list[Any] = []

    def value(self, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        code = self._unpack("B")
        if not code & _REMEMBERED:
            return self._of_type(chr(code), depth)
        place = len(self._remembered)
        self._remembered.append(None)
        self._remembered[place] = self._of_type(chr(code ^ _REMEMBERED), depth)
        return self._remembered[place]

    def _of_type(self, code: str, depth: int) -> Any:
        match code:
            case "r":
                return self._remembered[self._unpack("<I")]
            case "i" | "g":
                return self._unpack("<i" if code == "i" else "<d")
            case "l":
                digits = self._unpack(f"{2 * min(self._unpack('<I'), 4)}s")
                return sum(d << 15 * n for n, (d,) in enumerate(struct.iter_unpack("<H", digits)))
            case "z" | "Z" | "a" | "A" | "u" | "t":
                length = self._unpack("B" if code in "zZ" else "<I")
                return self._unpack(f"{length}s").decode(errors="replace")
            case ")":
                return tuple(self.value(depth + 1) for _ in range(self._unpack("B")))
            case "{":
                return list(self._pairs(depth + 1))
            case "0":
                return _END
        raise ValueError(f"type {code!r}")

    def _pairs(self, depth: int) -> Iterator[tuple[Any, Any]]:
        while (key := self.value(depth)) is not _END:
            yield key, self.value(depth)

    def _unpack(self, layout: str) -> Any:
        (value,) = struct.unpack_from(layout, self._content, self._position)
        self._position += struct.calcsize(layout)
        return value


def calls_evidence(
    source: str, functions: Sequence[Function], total_s: float, calls: int
) -> JobEvidence:
    costs = costliest(
        Cost(name=_name(f.frame), calls=f.calls, total_s=f.total_s) for f in functions
    )
    profile = Profile(source=source, title="cProfile", total_s=total_s, calls=calls, costs=costs)
    readings = Readings(profiles=[profile])
    batches = count_batches(functions)
    if not batches or not total_s:
        gap = f"{source} lists no DataLoader.__next__, so it does not show the wait for input."
        return evidence_of(readings, [gap])
    phases_s = _phase_seconds(functions)
    imports_s = max(
        (f.total_s for f in functions if f.frame.function == "_find_and_load"), default=0
    )
    loop_s = max(total_s - imports_s, phases_s["wait"])
    if not loop_s:
        return evidence_of(readings)
    # Modules that a data set or an optimizer's closure calls are counted twice.
    model_s = sum(phases_s.get(phase, 0) for phase in ("forward", "backward", "update"))
    room_s = max(loop_s - phases_s["wait"] - phases_s.get("saving", 0), 0)
    for phase in {"forward", "backward", "update"} & phases_s.keys():
        phases_s[phase] *= min(room_s / (model_s or 1), 1)
    times = step_times(source, functions, doubt_about_rest(loop_s, phases_s))
    gap = "cProfile slows Python code, and its totals include set-up and validation."
    return timed_steps(times, batches, loop_s, phases_s, readings, [gap])


def _phase_seconds(functions: Sequence[Function]) -> dict[str, float]:
    """Sums each phase's seconds, counting only the longest function of each name.

    Without folders, a user's own dataloader.py reads as torch's, whose `__next__` it wraps.
    """
    longest_s: dict[tuple[str, str], float] = {}
    for function in functions:
        if phase := frames.phase_of(function.frame):
            key = (phase, function.frame.function)
            longest_s[key] = max(longest_s.get(key, 0), function.total_s)
    phases_s: dict[str, float] = {}
    for (phase, _), total_s in longest_s.items():
        phases_s[phase] = phases_s.get(phase, 0) + total_s
    return phases_s


def count_batches(functions: Sequence[Function]) -> int:
    """Counts the calls for a batch, including the one that ends each epoch."""
    nexts = [f for f in functions if frames.is_next_batch(f.frame)]
    return max((f.calls for f in nexts if f.frame.function == "__next__"), default=0)


def step_times(source: str, functions: Sequence[Function], doubt: str | None) -> StepTimes:
    fetch_s = sum(f.total_s for f in functions if frames.is_fetch(f.frame))
    receive_s = sum(f.total_s for f in functions if f.frame.function == "_try_get_data")
    makers = [
        function
        for function in functions
        if function.frame.is_users
        and (
            function.frame.function.startswith("__getitem") or "collate" in function.frame.function
        )
        and function.total_s <= fetch_s
    ]
    maker = max(makers, key=lambda function: function.total_s) if makers and fetch_s else None
    return StepTimes(
        source=source,
        without_workers=fetch_s > receive_s if fetch_s or receive_s else None,
        batch_code=frames.code_line(maker.frame) if maker else None,
        batch_code_share=maker.total_s / fetch_s if maker else None,
        includes_first_batch=True,
        doubt=doubt,
    )


def _name(frame: Frame) -> str:
    if frame.file == "~":
        return frame.function
    return f"{os.path.basename(frame.file)}:{frame.line}({frame.function})"
