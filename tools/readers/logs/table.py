"""Reads lines, JSON rows, CSV rows and TensorBoard's events into one table of named values."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from io import BufferedIOBase
from itertools import accumulate, chain
from typing import Any, NamedTuple

from stoker.tools.errors import StokerError
from stoker.tools.readers.content import Document, csv_cells, whole_number, zeroed
from stoker.tools.readers.logs import fields
from stoker.tools.readers.logs.fields import DURATIONS, FIGURE, MARK, Field, Role

# Values by their names. Times are in seconds.
Row = dict[str, float]
# Names that no log uses: that a row is evaluation's, that it has a loss or a learning rate, and
# its time of day in seconds.
IS_EVALUATION, IS_TRAINING, CLOCK = "(evaluation)", "(training)", "(timestamps)"

_MAX_LINE_CHARS = 20_000
_HEADER_WITHIN_LINES = 30
_MAY_HOLD_STEPS = re.compile(r"time|step|it|batch|epoch|loss|data|val|test|\0/ *\0|[bd]t")
_TIMERS_HEADING = re.compile(r"\btimes?\b[a-z ]{1,20}\((ms|s)\)(?: \||:\s*$)")
# Each would give its line a shape of its own.
_HASH = re.compile(r"\b(?=[0-]*[a-f])[0a-f][0a-f-]{11,}\b")
_CLOCK = re.compile(r"(?:^|\[|\0[ T_-]|\0[/-]|\] )(?=\0:\0:\0)")
_DECIMAL = re.compile(r"(?:0|\d+(?![.,]\d{3}$))([.,])\d+")
_GROUPING = {".": "[, ']", ",": "[. ']"}
_EVALUATION = re.compile(fields.EVALUATION, re.I)
_COUNTERS = (Role.COUNTER, Role.POSITION)
_KEY_ROLES = {*DURATIONS, Role.GPU} - {Role.OTHER_TIME}

# A record is its length and that length's checksum, then its content and the content's checksum.
_FRAME = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_MAX_SCALARS_BYTES = 10**6
_FLOAT = 1
_BLOCK_LINES = 500


class _Layout(NamedTuple):
    """How to read the rows of one shape."""

    # Each value's name, its place in the line or among the cells, and what converts it.
    cells: list[tuple[str, Any, Callable[[str], float | None]]]
    marks: Row
    has_counter: bool


class Table:
    """The values of a log that have a role, or that the user named."""

    def __init__(self, document: Document) -> None:
        named = document.columns
        step, adds_wait, _ = (named.step or "").partition("+")
        roles = [Role.WORK if adds_wait else Role.STEP, Role.WAIT, Role.COUNTER, Role.RANK]
        wanted = zip([step, named.wait, named.counter, named.rank], roles, strict=True)
        self.named = {name.strip().lower(): role for name, role in wanted if name}
        self.roles = {CLOCK: Role.CLOCK}
        text = re.sub(r"\}, ?\{", "}\n{", document.text)  # a JSON list on one line
        lines = [line[:_MAX_LINE_CHARS] for line in text.split("\n") if line]
        self.rows = list(self._csv_rows(lines))
        if not _KEY_ROLES.intersection(self.roles.values()):
            self.rows = self._text_rows(lines)

    def _layout(self, found: Iterable[Field]) -> _Layout:
        cells, marks = {}, {}
        for name, place, role, unit in found:
            role = self.named.get(name.lower(), role)
            if role is Role.TRAINING:
                marks[IS_TRAINING] = 1.0
            elif role and name not in cells:
                self.roles[name] = role
                cells[name] = name, place, _converter(name, role, unit)
        return _Layout([*cells.values()], marks, any(self.roles[n] in _COUNTERS for n in cells))

    def _text_rows(self, lines: list[str]) -> list[Row]:
        rows: list[Row] = []
        latest: dict[float | None, Row] = {}
        by_shape = lru_cache(4096)(self._line_layout)

        @lru_cache(4096)
        def by_digits(line: str, unit: str | None) -> tuple[_Layout | None, str | None]:
            """Returns the layout of the lines that differ from this one only in their digits."""
            pieces = FIGURE.split(_HASH.sub(lambda found: "#" * len(found[0]), line))
            layout, unit = by_shape(MARK.join(pieces[::2]), unit)
            if layout is None:
                return None, unit
            ends = list(accumulate(map(len, pieces)))
            cells = []
            for name, place, convert in layout.cells:
                last = place + 2 if name == CLOCK else place  # a clock is three figures
                cells.append((name, slice(ends[2 * place], ends[2 * last + 1]), convert))
            return _Layout(cells, layout.marks, layout.has_counter), unit

        heading_unit = None
        for line in lines:
            layout, heading_unit = by_digits(zeroed(line), heading_unit)
            if layout is None:
                continue
            row = _row(layout, line)
            before = latest.get(row.get("rank"), {})
            # A line without a counter goes on from the one before, unless it repeats a name.
            if not layout.has_counter and before and _continues(row, before):
                before.update(row | before)
            else:
                rows.append(row)
                latest[row.get("rank")] = row
        return rows

    def _line_layout(self, shape: str, unit: str | None) -> tuple[_Layout | None, str | None]:
        """Returns the layout, if the line says anything, and the unit for the timers below it."""
        heading = _TIMERS_HEADING.search(shape)
        unit = heading[1] if heading else unit if "..: " in shape else None
        if not self.named and not unit and not _MAY_HOLD_STEPS.search(shape.lower()):
            return None, None
        found = fields.fields_of(shape, unit)
        layout = self._layout(found)
        if fields.is_evaluation(shape, found):
            layout.marks[IS_EVALUATION] = 1
        if not layout.marks and all(name == "rank" for name, _, _ in layout.cells):
            return None, unit
        if clock := _CLOCK.search(shape[:80]):
            layout.cells.append((CLOCK, shape.count(MARK, 0, clock.end()), _time_of_day_s))
        return layout, unit

    def _csv_rows(self, lines: list[str]) -> Iterator[Row]:
        header, records = split_csv(lines)
        lower = [heading.lower() for heading in header]
        keys = [lower.index(key) for key in ("key", "metric", "tag", "name") if key in lower]
        if keys and {"value", "step"} <= {*lower}:
            yield from self._pivoted(records, lower, keys[0])
            return
        found = [Field(name, place, fields.role_of(name)) for place, name in enumerate(header)]
        cells = self._layout(found)._replace(marks={})
        marked = [field.place for field in found if field.role is Role.TRAINING]
        labels = [n for n, name in enumerate(lower) if name in fields.PHASES]
        for record in records:
            row = _row(cells, record)
            if any(record[place] for place in marked):
                row[IS_TRAINING] = 1
            if any(_EVALUATION.fullmatch(record[place]) for place in labels):
                row[IS_EVALUATION] = 1
            yield row

    def _pivoted(self, records: Iterable[list[str]], header: list[str], key: int) -> Iterable[Row]:
        """Gathers a table with one value a row into a row for each step, run after run."""
        step, value = header.index("step"), header.index("value")
        run_places = [place for place, name in enumerate(header) if name.startswith("run")]
        layout_of = cache(lambda name: self._layout([Field(name, value, fields.role_of(name))]))
        counter = self._layout([Field("step", step, Role.COUNTER)])
        runs: dict[str, dict[int, Row]] = defaultdict(dict)
        latest: dict[tuple[str, str], tuple[Row, set[str]]] = {}
        for record in records:
            if not (values := _row(layout_of(name := record[key]), record)):
                continue
            place = "".join(record[each] for each in run_places), record[step]
            if place not in latest or name in latest[place][1]:
                latest[place] = _row(counter, record), set()
            row, seen = latest[place]
            row.update(values)
            seen.add(name)
            # Other values may count samples or epochs as their step, and so do not set the order.
            if self.roles.get(name) in _KEY_ROLES:
                runs[place[0]][id(row)] = row
        return [row for rows in runs.values() for row in rows.values()]


def split_csv(lines: list[str]) -> tuple[list[str], Iterator[list[str]]]:
    """Returns a CSV's header and its whole rows, or nothing if the text is no such table."""
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        split = partial(csv_cells, delimiter=max(",;\t|", key=line.count))
        header = split(line)
        roles = enumerate(map(fields.role_of, header))
        known = [n for n, role in roles if role not in (None, Role.TRAINING)]
        below = [*map(split, lines[number + 1 : number + _HEADER_WITHIN_LINES])] if known else []
        if any(_amount(row[n]) for row in below if len(row) == len(header) > 1 for n in known):
            rows = (row for row in map(split, lines[number + 1 :]) if len(row) == len(header))
            return header, _ungrouped(rows, [*chain(*below)])
    return [], iter(())


def _ungrouped(rows: Iterator[list[str]], cells: list[str]) -> Iterator[list[str]]:
    """Takes out what groups thousands. Cells such as 0,5 show which mark is the decimal one."""
    decimals = {found[1] for found in map(_DECIMAL.fullmatch, cells) if found}
    mark = re.compile(_GROUPING.get("".join(decimals), "[ ']"))
    grouped = re.compile(rf"[1-9]\d?\d?(?:{mark.pattern}\d{{3}})+(?:[.,]\d+)?")
    for row in rows:
        has_mark = mark.search("".join(row))
        yield [mark.sub("", c) if grouped.fullmatch(c) else c for c in row] if has_mark else row


def _row(layout: _Layout, cells: Sequence[str]) -> Row:
    row = layout.marks.copy()
    for name, place, convert in layout.cells:
        if (value := convert(cells[place])) is not None:
            row[name] = value
    return row


def _time_of_day_s(clock: str) -> float | None:
    try:
        hours, minutes, seconds = clock.split(":")
        # A comma may join the date to the hour.
        return 3600 * float(hours[-2:]) + 60 * float(minutes) + float(seconds.replace(",", "."))
    except ValueError:
        return None


def _continues(row: Row, before: Row) -> bool:
    shared = row.keys() & before.keys()
    # A line with nothing but a loss is one more part of it.
    is_new = shared <= {"rank", CLOCK} or row.keys() <= {"rank", CLOCK, IS_TRAINING}
    return is_new and IS_EVALUATION not in row and IS_EVALUATION not in before


def _converter(name: str, role: Role, unit: str | None) -> Callable[[str], float | None]:
    if role is Role.RANK:  # mpirun's label is [job,rank]
        return lambda cell: whole_number(cell.rpartition(",")[2])
    if role in _COUNTERS and not unit:
        return lambda cell: _amount(cell) if cell.isdigit() else whole_number(cell) or _amount(cell)
    if role is Role.RATE and not unit:
        return lambda cell: 1 / rate if (rate := _amount(cell)) else None
    factor = 1000 if unit == "k" else fields.UNITS_S.get(unit or fields.unit_of(name) or "", 1)
    if factor == 1 or role not in (*DURATIONS, Role.COUNTER):
        return _amount
    return lambda cell: (amount := _amount(cell)) and amount * factor


def _amount(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        try:
            value = float(cell.replace(",", "" if "." in cell else ".").rstrip(" %"))
        except ValueError:
            return None
    return value if 0 <= value < 1e15 else None


def is_events(head: bytes) -> bool:
    return head[4:8] == bytes(4) and b"brain.Event:" in head[:64]


def scalar_blocks(stream: BufferedIOBase, name: str) -> Iterator[str]:
    """Yields the table's text, some lines at a time. A running job's last record may be cut off."""
    from google.protobuf.message import DecodeError

    from stoker.tools.protobufs import declare

    event = declare(
        Event={"step": (2, "int64"), "summary": (5, "Summary")},
        Summary={"value": (1, "repeated Value")},
        Value={"tag": (1, "string"), "simple_value": (2, "float"), "tensor": (8, "Tensor")},
        Tensor={"dtype": (1, "int32"), "content": (4, "bytes"), "floats": (5, "repeated float")},
    )["Event"]()
    lines = ["tag\tstep\tvalue\n"]
    while len(frame := stream.read(_FRAME.size)) == _FRAME.size:
        [length] = _FRAME.unpack(frame)
        if length > _MAX_SCALARS_BYTES:  # a picture or a graph
            stream.seek(min(length, 2**40) + _CHECKSUM_BYTES, 1)
            continue
        if len(record := stream.read(length + _CHECKSUM_BYTES)) < length + _CHECKSUM_BYTES:
            break
        try:
            event.ParseFromString(record[:length])
        except DecodeError as error:
            raise StokerError(f"{name} is a damaged TensorBoard file. Copy it again.") from error
        for value in event.summary.value:
            if value.HasField("simple_value"):
                numbers = [value.simple_value]
            elif value.tensor.dtype == _FLOAT and len(value.tensor.content) == 4:
                numbers = [*struct.unpack("<f", value.tensor.content)]
            else:
                numbers = value.tensor.floats[:1]
            lines += [f"{value.tag}\t{event.step}\t{number:.7g}\n" for number in numbers]
        if len(lines) >= _BLOCK_LINES:
            yield "".join(lines)
            lines = []
    yield "".join(lines)
