"""Finds what a reply cites, and its figures that nothing the model was given supports."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations

# The group holds the list of names, each between backticks.
CITATION = re.compile(r"\bgui(?:de|a)s?:? (`[\w-]+`(?:(?:, | and | e )`[\w-]+`)*)", re.IGNORECASE)


@dataclass(frozen=True)
class _Unit:
    dimension: str
    scale: float = 1


_PLAIN = _Unit("plain")
_COUNT = _Unit("count")
_MONEY = _Unit("money")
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
    **dict.fromkeys(["usd", "eur", "brl", "dollars", "dólares", "euros", "reais", "€"], _MONEY),
    **dict.fromkeys(["cents", "centavos"], _Unit("money", 0.01)),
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
    "shares": _Unit("share"),
    "s": _Unit("time"),
    "seconds": _Unit("time"),
    "hours": _Unit("time", 3600),
    "bytes": _Unit("size"),
    "money": _MONEY,
    "price": _MONEY,
}
# A reply may calculate with these, in the latest reports, without stating them.
_HEADLINE_FIELDS = ("mean_ms", "input_wait_share", "ceiling_ms", "baseline_ms", "patched_ms")
_MAX_OPERANDS = 16
_INTERVAL = re.compile(r'("\w+": )\[([\d.]+), ([\d.]+)\]')
_SUFFIXES = "|".join(sorted([*_UNITS, *_MULTIPLIERS], key=len, reverse=True))
_FIGURE = re.compile(
    r'(?:"(?P<field>\w+)": )?(?P<figure>(?P<currency>(?:US|R)?[$€£] ?)?(?<![\w.])'
    r"(?P<number>\d{1,18}(?:[.,]\d{1,18})*)"
    rf"(?:\s?(?P<unit>{_SUFFIXES}))?)(?!\w|[.,]\d)",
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
    rounding: float = 0
    field: str | None = None

    @property
    def value(self) -> float:
        return self.number * self.unit.scale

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
    """Returns the figures that neither the evidence holds, nor one step of arithmetic gives."""
    given = [each for text in evidence for each in _figures(_INTERVAL.sub(r"\1\2, \1\3", text))]
    known = set(given)
    reply = _NOT_CLAIMS.sub(" ", reply)
    code = " ".join(_CODE.findall(reply))
    claims = [
        *(figure for figure in _figures(_CODE.sub(" ", reply)) if not _is_small_count(figure)),
        # Code holds settings to try; only a figure with a unit claims something there.
        *(each for each in _figures(code) if each.unit not in (_PLAIN, _MONEY)),
    ]
    stated = [claim for claim in claims if any(map(claim.follows_from, known))]
    # From all of a report's figures, arithmetic could reach any number.
    operands = [e for name in _HEADLINE_FIELDS for e in [f for f in given if f.field == name][-2:]]
    operands += list(dict.fromkeys(stated))[:_MAX_OPERANDS]
    derived = [_Figure("", value, _Unit(dimension)) for dimension, value in _arithmetic(operands)]
    supported = {claim.text for claim in stated}
    supported |= {claim.text for claim in claims if any(map(claim.follows_from, derived))}
    return list(dict.fromkeys(claim.text for claim in claims if claim.text not in supported))


def _arithmetic(operands: list[_Figure]) -> Iterator[tuple[str, float]]:
    """Yields the dimension and the value of each sum, product and ratio that means something."""
    operands = [each for each in operands if each.value]
    for each in operands:
        if each.unit.dimension == "share" and each.value < 1:
            yield from [("share", 1 - each.value), ("ratio", 1 / (1 - each.value))]
        elif each.unit.dimension == "ratio":
            yield from [("share", each.value - 1), ("share", 1 - 1 / each.value)]
    for first, second in permutations(operands, 2):
        kind, other, a, b = first.unit.dimension, second.unit.dimension, first.value, second.value
        is_amount = kind in ("time", "size", "money")
        if first.text == second.text:
            continue
        if kind == other and (is_amount or kind == "share"):
            yield from [(kind, a + b), (kind, a - b)]
        if kind == other and is_amount:
            yield from [("ratio", a / b), ("share", 1 - a / b)] + [("share", a / b)] * (a < b)
        elif is_amount and other == "share":
            yield from [(kind, a * b), (kind, a * (1 - b))]
        elif is_amount and other in ("ratio", "plain"):
            yield from [(kind, a * b), (kind, a / b)]
        elif other == "time" and kind in ("plain", "size"):
            yield kind, a / b
        elif other == "time" and kind == "money":  # an hourly price
            yield kind, a * b / 3600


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
            yield _Figure(
                match["figure"], number * times, _unit(match), rounding * times, match["field"]
            )


def _readings(match: re.Match[str]) -> Iterator[str]:
    """Yields a number's readings: 1.500 is also 1500, to a Brazilian. A version has none."""
    digits = re.sub(r"(?<!^0),(?=\d{3}(?!\d))", "", match["number"]).replace(",", ".")
    if digits.count(".") <= 1:
        yield digits
    if not match["field"] and re.fullmatch(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?", match["number"]):
        yield match["number"].replace(".", "").replace(",", ".")


def _unit(match: re.Match[str]) -> _Unit:
    if match["currency"]:
        return _MONEY
    if match["unit"]:
        return _UNITS.get(match["unit"].lower(), _PLAIN)
    if match["field"]:
        # The last unit counts, as in gpu_hour_price, and a rate has that of its amount.
        words = reversed(match["field"].partition("_per_")[0].split("_"))
        return next((_FIELD_UNITS[word] for word in words if word in _FIELD_UNITS), _COUNT)
    return _PLAIN


def cited_guides(reply: str) -> list[str]:
    """Returns the IDs of the guides that a reply cites, each once, in order."""
    return list(dict.fromkeys(re.findall("`(.+?)`", " ".join(CITATION.findall(reply)))))
