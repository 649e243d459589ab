"""Finds what a reply cites, and its figures that nothing the model was given supports."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# The group holds the list of names, each between backticks.
CITATION = re.compile(r"\bgui(?:de|a)s?:? (`[\w-]+`(?:(?:, | and | e )`[\w-]+`)*)", re.IGNORECASE)


@dataclass(frozen=True)
class _Unit:
    dimension: str
    scale: float = 1


_PLAIN = _Unit("plain")
_COUNT = _Unit("count")
_UNITS = {
    **dict.fromkeys(["%", "percent", "por cento"], _Unit("share", 0.01)),
    **dict.fromkeys(["x", "\N{MULTIPLICATION SIGN}", "times", "vezes"], _Unit("ratio")),
    **dict.fromkeys(["ms", "milliseconds", "milissegundos"], _Unit("time", 1e-3)),
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], _Unit("time", 1e-6)),
    **dict.fromkeys(
        ["s", "sec", "second", "secs", "seconds", "segundo", "segundos"], _Unit("time")
    ),
    **dict.fromkeys(["min", "minute", "mins", "minutes", "minuto", "minutos"], _Unit("time", 60)),
    **dict.fromkeys(["h", "hour", "hr", "hrs", "hours", "hora", "horas"], _Unit("time", 3600)),
    **dict.fromkeys(["day", "days", "dia", "dias"], _Unit("time", 86400)),
    "bytes": _Unit("size"),
    **{f"{prefix}b": _Unit("size", 1000**power) for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": _Unit("size", 1024**power) for power, prefix in enumerate("kmgt", 1)},
}
_MULTIPLIERS = {"k": 1e3, "thousand": 1e3, "mil": 1e3, "m": 1e6, "million": 1e6, "milhões": 1e6}
# A report's field names carry their units.
_FIELD_UNITS = {
    "share": _Unit("share"),
    "speedup": _Unit("ratio"),
    "ms": _Unit("time", 1e-3),
    "seconds": _Unit("time"),
    "bytes": _Unit("size"),
}
_SUFFIXES = "|".join(sorted([*_UNITS, *_MULTIPLIERS], key=len, reverse=True))
_FIGURE = re.compile(
    r'(?:"(?P<field>\w+)": )?(?<![\w.])(?P<number>\d{1,18}(?:[.,]\d{1,18})*)'
    rf"(?:\s?(?P<unit>{_SUFFIXES}))?(?!\w|[.,]\d)",
    re.IGNORECASE,
)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_NOT_CLAIMS = re.compile(r"^ *\d+[.)] |https?://\S+", re.MULTILINE)
# "Two causes" and "try 4 workers" claim no measurement.
_MAX_SMALL_COUNT = 10


@dataclass(frozen=True)
class _Figure:
    text: str
    number: float
    unit: _Unit
    # How far from `number` a value can lie and still be written this way.
    rounding: float

    def follows_from(self, known: "_Figure") -> bool:
        if self.unit.dimension == known.unit.dimension:
            candidates = [known.number * known.unit.scale / self.unit.scale]
        elif self.unit == _PLAIN:
            candidates = [known.number, known.number * known.unit.scale]
        elif known.unit == _PLAIN and self.unit.dimension == "share" and known.number < 1:
            candidates = [known.number / self.unit.scale]
        else:
            return False
        return any(abs(value - self.number) <= self.rounding + 1e-9 for value in candidates)


def unsupported_figures(reply: str, evidence: Iterable[str]) -> list[str]:
    known = {figure for text in evidence for figure in _figures(text)}
    reply = _NOT_CLAIMS.sub(" ", reply)
    claims = [
        *(figure for figure in _figures(_CODE.sub(" ", reply)) if not _is_small_count(figure)),
        # Code holds settings to try; only a figure with a unit claims something there.
        *(figure for figure in _figures(" ".join(_CODE.findall(reply))) if figure.unit != _PLAIN),
    ]
    supported = {claim.text for claim in claims if any(map(claim.follows_from, known))}
    return list(dict.fromkeys(claim.text for claim in claims if claim.text not in supported))


def _is_small_count(figure: _Figure) -> bool:
    return figure.unit == _PLAIN and figure.text.isdigit() and figure.number <= _MAX_SMALL_COUNT


def _figures(text: str) -> Iterator[_Figure]:
    for match in _FIGURE.finditer(text):
        times = _MULTIPLIERS.get((match["unit"] or "").lower(), 1)
        for digits in _readings(match):
            number = float(digits)
            whole, _, decimals = digits.partition(".")
            rounding = 0.5 * 10.0 ** -len(decimals)
            if not decimals:
                # "About 120 ms" is fair for 118, but "100 ms" is not for 140.
                zeros = len(whole) - len(whole.rstrip("0"))
                rounding = max(rounding, min(0.5 * 10**zeros, 0.03 * number))
            written = text[match.start("number") : match.end()]
            yield _Figure(written, number * times, _unit(match), rounding * times)


def _readings(match: re.Match[str]) -> Iterator[str]:
    """Yields a number's readings: 1.500 is also 1500, to a Brazilian. A version has none."""
    digits = re.sub(r"(?<!^0),(?=\d{3}(?!\d))", "", match["number"]).replace(",", ".")
    if digits.count(".") <= 1:
        yield digits
    if not match["field"] and re.fullmatch(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?", match["number"]):
        yield match["number"].replace(".", "").replace(",", ".")


def _unit(match: re.Match[str]) -> _Unit:
    if match["unit"]:
        return _UNITS.get(match["unit"].lower(), _PLAIN)
    if match["field"]:
        words = match["field"].split("_")
        return next((_FIELD_UNITS[word] for word in words if word in _FIELD_UNITS), _COUNT)
    return _PLAIN


def cited_guides(reply: str) -> list[str]:
    """Returns the IDs of the guides that a reply cites, each once, in order."""
    return list(dict.fromkeys(re.findall("`(.+?)`", " ".join(CITATION.findall(reply)))))
