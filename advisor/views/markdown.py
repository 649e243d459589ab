"""Draws blocks as Markdown. Nothing in a user's text becomes a link, a tag or a heading."""

import re
import statistics
from collections.abc import Iterable, Sequence

from stoker.advisor.report.text import printable
from stoker.advisor.views import blocks as b

_BAR_CELLS = 20
# An underscore inside a word, as in num_workers, means nothing to Markdown.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?=\s)"
)


def page(title: str, blocks: Iterable[b.Block]) -> bytes:
    parts = [f"# {_text(title)}"]
    for block in b.in_files(blocks):
        parts += [f"## {_text(block.title)}", _body(block)]
    return ("\n\n".join(parts) + "\n").encode()


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip(chr(10))}\n{fence}"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _body(block: b.OnPage) -> str:
    match block:
        case b.Notes(bulleted=True):
            return "\n".join(f"- {_text(line)}" for line in block.lines)
        case b.Notes():
            return "\n\n".join(_text(line) for line in block.lines if line.strip())
        case b.Table():
            return _table(block.header, block.rows)
        case b.Code():
            return fenced(printable(block.text), block.language)
        case b.Entries():
            entries = [each.as_parts(f"{n}. ") for n, each in enumerate(block.entries, 1)]
            return "\n\n".join(_body(part) for parts in entries for part in parts)
        case b.Breakdown():
            return "\n\n".join(map(_body, block.as_parts()))
        case b.Appendix():
            return "\n\n".join(
                f"### {_text(label)}\n\n{fenced(printable(text), 'text')}"
                for label, text in block.texts
            )
        case b.Pictures():
            return "The HTML report shows both pictures."
        case b.Bars():
            longest = max((bar.value for bar in block.bars), default=0) or 1
            rows = [
                [bar.label, "█" * round(_BAR_CELLS * bar.value / longest), bar.text]
                for bar in block.bars
            ]
            return _table(["", "", ""], rows)
        case b.Shares():
            groups = list(block.rows[0][1])
            rows = [[label, *(f"{row[g]:.0%}" for g in groups)] for label, row in block.rows]
            return _table(["", *groups], rows)
        case b.Series():
            values = [whole for whole, _ in filter(None, block.columns)]
            figures = (min(values), statistics.median(values), max(values))
            row = [block.legend[0], *(f"{figure:.1f} {block.unit}" for figure in figures)]
            return _table(["", "Least", "Median", "Most"], [row])
