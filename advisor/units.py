"""Sizes, rates, times and counts, to and from words."""

import re
from collections.abc import Callable

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+) ?(?:([kmgtp])(i?b?)|b|bytes?)?")
# A link's speed is quoted so, and is an eighth of what the same letters mean in bytes.
_BITS = re.compile(r"[MGT]i?b(it|ps)?$")
_MAX_BYTES = 2**63


def parse_bytes(typed: str | float) -> float:
    """kB, MB and GB count in thousands. KiB and MiB count in 1,024s, as do a bare k and m."""
    text = re.sub(r"_|,(?=\d{3}(?!\d))|/s$", "", str(typed).strip())
    if _BITS.search(text):
        raise ValueError(f"{text[:40]!r} reads as bits. Give bytes, with a capital B")
    if match := _SIZE.fullmatch(text.lower()):
        number, prefix, ending = match.groups()
        power = " kmgtp".index(prefix or " ")
        count_bytes = float(number) * (1000.0 if ending == "b" else 1024.0) ** power
        if 1 <= count_bytes < _MAX_BYTES:
            return count_bytes
    raise ValueError(f"{str(typed)[:40]!r} is not a size such as 4096, 4k, 1MiB or 146.6MB")


def amount(count_bytes: float) -> str:
    """To three figures, which sums on a page need if they are to add up."""
    rounded = float(f"{count_bytes:.3g}")
    power = min(max((len(str(int(rounded))) - 1) // 3, 0), 5)
    return f"{number(rounded / 1000**power)} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def rate(bytes_per_s: float) -> str:
    return f"{amount(bytes_per_s)}/s"


def number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def money(value: float) -> str:
    """In the currency of the user's prices, which Stoker is not told."""
    return f"{value:,.{0 if abs(value) >= 100 else 2}f}"


def block(count_bytes: int) -> str:
    for unit_bytes, unit in ((2**20, "MiB"), (2**10, "KiB")):
        if count_bytes % unit_bytes == 0:
            return f"{count_bytes // unit_bytes} {unit}"
    return amount(count_bytes)


def latency(ms: float) -> str:
    if ms < 1:
        return f"{number(ms * 1000)} µs"
    return f"{number(ms)} ms" if ms < 1000 else f"{number(ms / 1000)} s"


def in_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


def duration(seconds: float) -> str:
    for limit_s, unit_s, unit in ((1, 0.001, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if seconds < limit_s:
            return f"{_figure(seconds / unit_s)} {unit}"
    return f"{_figure(seconds / 3600)} h"


def milliseconds(ms: float | None, missing: str = "") -> str:
    return missing if ms is None else duration(ms / 1000)


def size(count_bytes: float) -> str:
    for unit_bytes, unit in ((1e9, "GB"), (1e6, "MB")):
        if count_bytes >= unit_bytes:
            return f"{_figure(count_bytes / unit_bytes)} {unit}"
    return f"{count_bytes / 1e3:.0f} kB" if count_bytes >= 1e3 else f"{count_bytes:.0f} B"


def percent(share: float | None, missing: str = "n/a") -> str:
    return missing if share is None else f"{share:.0%}"


def gibibytes(count_bytes: float) -> str:
    """As nvidia-smi counts memory."""
    return f"{count_bytes / 2**30:.1f} GiB"


def megabytes_per_s(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.1f} MB/s"


def or_missing(spell: Callable[[float], str], value: float | None) -> str:
    return "n/a" if value is None else spell(value)


def counted(count: float, noun: str) -> str:
    ending = (
        "" if round(count, 1) == 1 else "es" if noun.endswith(("tch", "nch", "ss", "x")) else "s"
    )
    return f"{round(count, 1):,.15g} {noun}{ending}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"
