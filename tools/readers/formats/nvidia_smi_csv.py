"""`nvidia-smi --query-gpu`, with or without its header and units."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.gpu.nvml import THROTTLE_BITS
from stoker.tools.readers.content import NUMBER, Document, csv_cells, number, whole_number
from stoker.tools.readers.formats import reads
from stoker.tools.readers.formats.gpu_logs import MIB, Row, figures_in, gpu_evidence, kept_rows

_COLUMNS = {
    "utilization.gpu": ("utilization_share", 0.01),
    "memory.used": ("memory_used_bytes", MIB),
    "memory.total": ("memory_total_bytes", MIB),
    "power.draw.instant": ("power_w", 1),
    "power.draw.average": ("power_w", 1),
    "power.draw": ("power_w", 1),
    "enforced.power.limit": ("power_limit_w", 1),
    "power.limit": ("power_limit_w", 1),
    "power.default_limit": ("default_power_limit_w", 1),
    "temperature.gpu": ("temperature_c", 1),
    "clocks.sm": ("sm_clock_mhz", 1),
    "clocks.current.sm": ("sm_clock_mhz", 1),
    "clocks.max.sm": ("max_sm_clock_mhz", 1),
}
_IDENTITIES = ("index", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id")
_QUERY = re.compile(r"--query-gpu[= ][\"']?([\w.,]+)")
_FIGURE = re.compile(rf"({NUMBER}|\d[\d,.' ]{{1,20}}?) ?(%|MiB|W|MHz)?")
_NO_VALUE = re.compile(r"\[?(?:N/A|Not Supported|Unknown Error|Insufficient Permissions)\]?")
_TIMESTAMP = re.compile(r"\d{4}/\d\d/\d\d (\d\d):(\d\d):(\d\d[.,]\d{3})")
_DEVICE = re.compile(r"GPU-[\da-f-]{36}|[\dA-F]{8}:[\dA-F:.]{7}")
_NAME = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro) [\w -]{2,40}")
_UNIT_OR_TIME = re.compile(r" (?:%|MiB)|/\d\d [\d:]{8}\.")
_COMMA = re.compile(r",(?:(?!\d)|(?<!\d,))")
_NAMED = re.compile(r"\.[A-Za-z]")


@reads("nvidia_smi_csv", strength=22, is_series=True)
def read_nvidia_smi_csv(document: Document) -> JobEvidence | None:
    has_names = document.mentions(r"utilization\.gpu", r"memory\.used", r"power\.draw")
    if not has_names and not document.mentions(r" %(?!\w)", r" mib", r"/\d\d [\d:]{8}\."):
        return None
    headings: list[str] = []
    table: list[dict[str, str]] = []
    gaps, damaged, has_header = [], 0, False
    for line in document.lines if has_names else ():
        cells = _cells(line)
        if "--query-gpu" in line and (query := _QUERY.search(line)):
            headings = query[1].split(",") if _COLUMNS.keys() & query[1].split(",") else []
        elif _NAMED.search(line) and _COLUMNS.keys() & (names := list(map(_heading, cells))):
            headings, has_header = names, True
        elif headings and any(map(_is_value, reversed(cells))):
            if len(cells) < len(headings):  # a spreadsheet's column has no space before it
                cells = [cell.strip() for cell in line.split(",")]
            row = dict(zip(headings, cells, strict=False))
            if len(headings) <= len(cells) and not any(cells[len(headings) :]) and _is_whole(row):
                table.append(row)
            else:
                damaged += 1
    if not headings:
        rows = list(filter(_is_bare_row, map(_cells, filter(_UNIT_OR_TIME.search, document.lines))))
        if not rows:
            return None
        table = _without_header(document, rows)
        damaged = len(rows) - len(table)
        gaps.append(
            f"{document.name} has no header: its first column in % is taken for GPU utilization. "
            "With the --query-gpu names on its first line, memory and clocks are read too."
        )
    elif not table and not has_header:
        return None  # only the command, as in a job's script
    elif not table and damaged:
        raise document.fault("has no row that fits its header: it is cut off or was edited")
    _refuse_fractions(document, table)
    present = set().union(*table)
    columns = {heading: column for heading, column in _COLUMNS.items() if heading in present}
    # Of the rows that a long log does not keep, only the utilization counts.
    busy = lru_cache(4096)(lambda gpu, cell: _row(columns, gpu, {"utilization.gpu": cell}))
    kept = set(kept_rows(len(table)))
    readings = [
        _row(columns, gpu, row) if place in kept else busy(gpu, row.get("utilization.gpu", ""))
        for place, (gpu, row) in enumerate(zip(_gpu_numbers(table), table, strict=True))
    ]
    if len(table) > 1 and not present & {*_IDENTITIES, "timestamp"}:
        gaps.append(f"{document.name} has no index column, so all its rows are taken for one GPU.")
    return gpu_evidence(document, readings, gaps + document.skipped_rows(damaged))


def _heading(cell: str) -> str:
    return re.sub(r" ?\[.*", "", cell).lower()


def _cells(line: str) -> list[str]:
    """Splits a row. nvidia-smi puts a space after each comma, which a decimal one lacks."""
    delimiter = "\t" if "\t" in line else ";" if ";" in line else "|" if "|" in line else ","
    if delimiter == "," and ", " in line and '"' not in line:
        has_other_commas = line.count(",") > line.count(", ")
        return list(map(str.strip, _COMMA.split(line) if has_other_commas else line.split(",")))
    return csv_cells(line.strip("|"), delimiter)


def _refuse_fractions(document: Document, table: Sequence[dict[str, str]]) -> None:
    """Raises if utilization is given in fractions, as a spreadsheet may save 95 % as 0.95."""
    cells = dict.fromkeys(row.get("utilization.gpu", "") for row in table)
    values = list(filter(None, map(number, cells)))
    if values and min(values) < 1 and max(values) <= 1:
        raise document.fault(
            f"has a utilization.gpu of {values[0]:g}, which may mean {values[0]:g}% or "
            f"{values[0]:.0%}. Save that column in percent, with the % sign"
        )


def _is_whole(row: dict[str, str]) -> bool:
    return any(map(_is_value, filter(None, map(row.get, _COLUMNS))))


@lru_cache(4096)
def _is_value(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(cell) or _NO_VALUE.fullmatch(cell))


@lru_cache(4096)
def _figure(heading: str, cell: str) -> float | None:
    figure = _FIGURE.fullmatch(cell)
    # Memory and clocks are whole, so a separator in them groups thousands.
    if figure and heading.startswith(("memory", "clocks")) and whole_number(figure[1]):
        return whole_number(figure[1])
    return number(figure[1]) if figure else None


def _row(columns: dict[str, tuple[str, float]], gpu: int, cells: dict[str, str]) -> Row:
    figures = {name: _figure(name, cells.get(name, "")) for name in columns}
    mask = cells.get("clocks_event_reasons.active") or cells.get("clocks_throttle_reasons.active")
    reasons = None
    if mask and re.fullmatch(r"0x[\da-fA-F]+", mask):
        reasons = tuple(name for name, bits in THROTTLE_BITS.items() if int(mask, 16) & bits)
    return Row(
        gpu,
        figures_in(figures, columns),
        name=cells.get("name") or cells.get("gpu_name"),
        uuid=cells.get("uuid") or cells.get("gpu_uuid"),
        throttle_reasons=reasons,
    )


def _without_header(document: Document, rows: list[list[str]]) -> list[dict[str, str]]:
    width = Counter(map(len, rows)).most_common(1)[0][0]
    rows = [cells for cells in rows if len(cells) == width]
    headings = _guess_headings(list(zip(*rows, strict=True)))
    if "utilization.gpu" not in headings:
        raise document.fault(
            "looks like nvidia-smi's CSV, but has neither a header nor a column in %, so "
            "utilization cannot be told from the rest. Put the --query-gpu names on its first line"
        )
    return [dict(zip(headings, cells, strict=True)) for cells in rows]


def _is_bare_row(cells: Sequence[str]) -> bool:
    marked = any(_TIMESTAMP.fullmatch(c) or re.fullmatch(r"\d+ (%|MiB)", c) for c in cells)
    values = sum(map(_is_value, cells))
    identities = sum(bool(p.fullmatch(c)) for c in cells for p in (_TIMESTAMP, _DEVICE, _NAME))
    return marked and values > 0 and values + identities > len(cells) / 2


def _guess_headings(columns: Sequence[Sequence[str]]) -> list[str]:
    """Names a column only where its values leave little doubt."""
    headings = [""] * len(columns)

    def ending(unit: str) -> list[int]:
        return [n for n, cells in enumerate(columns) if any(c.endswith(unit) for c in cells[:50])]

    for place, cells in enumerate(columns):
        for heading, pattern in (
            ("timestamp", _TIMESTAMP),
            ("name", _NAME),
            ("pci.bus_id", _DEVICE),
        ):
            if pattern.fullmatch(cells[0]):
                headings[place] = heading
        cycle = list(dict.fromkeys(cells))
        is_index = all(re.fullmatch(r"1?\d", cell) for cell in cycle) and "index" not in headings
        is_index = is_index and (len(cycle) > 1 or place < min(ending("%"), default=0))
        if is_index and all(cell == cycle[n % len(cycle)] for n, cell in enumerate(cells)):
            headings[place] = "index"
    for place in ending("%")[:1]:
        headings[place] = "utilization.gpu"
    for place in ending(" W")[:1]:
        headings[place] = "power.draw" if len(set(columns[place])) > 1 else ""
    return headings


def _gpu_numbers(table: Sequence[dict[str, str]]) -> list[int]:
    key = next((key for key in _IDENTITIES if all(row.get(key) for row in table)), None)
    if key is None:
        count = _rows_a_round([row.get("timestamp", "") for row in table])
        return [position % count for position in range(len(table))]
    seen = {value: n for n, value in enumerate(dict.fromkeys(row[key] for row in table))}
    stated = {value: whole_number(value) for value in seen}
    return [seen[row[key]] if (n := stated[row[key]]) is None else n for row in table]


def _rows_a_round(timestamps: Sequence[str]) -> int:
    """Counts the GPUs of a log without an index, from its bursts of rows of one length."""
    clocks = [clock for text in timestamps if (clock := _TIMESTAMP.fullmatch(text))]
    times_s = [int(c[1]) * 3600 + int(c[2]) * 60 + (number(c[3]) or 0) for c in clocks]
    pauses_s = [(later - earlier) % 86400 for earlier, later in pairwise(times_s)]
    for count in range(2, min(16, len(pauses_s)) + 1):
        within_s = [s for n, s in enumerate(pauses_s, 1) if n % count]
        if max(within_s) < min(min(pauses_s[count - 1 :: count]) / 3, 0.5):
            return count
    return 1
