"""Draws blocks in a terminal. Users' text goes in as plain text, never as markup.

A line of code that is too wide is left for the terminal to wrap, so that a copy of it is still one
line. Rich's tables and Textual would cut such a line off, so there it must be `Folded`.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from stoker.advisor.report.text import printable
from stoker.advisor.views import blocks as b

STYLES: dict[b.Tone, str] = {
    "plain": "",
    "faint": "dim",
    "mark": "cyan",
    "good": "green",
    "warning": "yellow",
    "bad": "red",
}
_GROUP_STYLES = {"input": "red", "communication": "magenta", "host": "yellow", "compute": "green"}
_GROUP_MARKS = {"input": "█", "communication": "▓", "host": "▒", "compute": "░"}
_ASCII_MARKS = {"input": "#", "communication": "=", "host": "+", "compute": "."}
_STEP_CELLS = 76
_BAR_CELLS = 20
_COMMAND = re.compile(r"`[^`]+`")
_WORD = re.compile(rf"(?:{_COMMAND.pattern}|\S)+")


def draw(blocks: Iterable[b.Block]) -> Group:
    return spaced(map(_block, blocks))


def line_count(blocks: Iterable[b.Block], columns: int) -> int:
    """Returns the lines that the blocks take, counting those that a terminal wraps."""
    console = Console(file=io.StringIO(), width=columns)
    lines = Segment.split_lines(console.render(draw(blocks)))
    return sum(math.ceil(Segment.get_line_length(line) / columns) or 1 for line in lines)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def code_view(text: str, language: str) -> RenderableType:
    from rich.syntax import Syntax  # slow to import

    code = printable(text.replace("\r\n", "\n").rstrip("\n"))
    return Verbatim(Syntax(code, language, theme="ansi_dark").highlight(code))


def spaced(parts: Iterable[RenderableType | None]) -> Group:
    """Returns the parts with an empty line between each two."""
    return Group(*[each for part in parts if part is not None for each in (Text(), part)][1:])


def _block(block: b.Block | None) -> RenderableType | None:
    if block is None or isinstance(block, b.ForFiles):
        return None
    match block:
        case b.ByMedium():
            return _block(block.in_terminal)
        case b.Together():
            return Group(*(each for each in map(_block, block.blocks) if each is not None))
        case b.Headline():
            return _headline(block)
    title = Text.assemble(plain(block.title, "bold"), overflow="fold")
    if isinstance(block, b.Breakdown) and block.facts:
        title.append(f"  {block.facts}")
    return Group(*([title] if title else []), *_body(block))


def _headline(headline: b.Headline) -> RenderableType:
    verdict, summary = headline.verdict, plain(headline.summary)
    if verdict is None:
        return Prose(summary)
    color = "red" if verdict == "hang" else _GROUP_STYLES.get(verdict, "")
    return Prose(Text.assemble((f"Verdict: {verdict}", f"bold {color}"), ". ", summary))


def _body(block: b.Content) -> Iterator[RenderableType]:
    match block:
        case b.Notes():
            bullet = "- " if block.bulleted else ""
            yield from (Prose(plain(line, STYLES[block.tone]), bullet) for line in block.lines)
        case b.Code():
            yield code_view(block.text, block.language)
        case b.Guide():
            yield _guide(printable(block.markdown))
        case b.Table():
            yield _table(block)
        case b.Bars():
            yield _chart(block)
        case b.Fields():
            yield from _fields(block)
        case b.Entries():
            width = len(f"{len(block.entries)}. ")
            for number, entry in enumerate(block.entries, 1):
                yield from _entry(entry, f"{number}.".ljust(width))
        case b.Breakdown():
            yield from _breakdown(block)


def _guide(text: str) -> RenderableType:
    from rich.markdown import CodeBlock, Markdown  # slow to import

    class Fence(CodeBlock):
        """Code that can be copied. Rich's own block indents and wraps it."""

        @classmethod
        def create(cls, markdown: Markdown, token: Any) -> CodeBlock:
            # A list or a quotation would cut wide lines off.
            create = CodeBlock.create if token.level else super().create
            return create(markdown, token)

        def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
            yield code_view(self.text.plain, self.lexer_name)

    class GuideView(Markdown):
        elements = Markdown.elements | {"fence": Fence}

    return GuideView(text)


def _remarked(text: str, remark: str, tone: b.Tone) -> Text:
    if not remark:
        return plain(text, STYLES[tone])
    return Text.assemble(plain(text), " " if text else "", plain(remark, STYLES[tone]))


def _fields(block: b.Fields) -> Iterator[RenderableType]:
    width = max(len(row.label) for row in block.rows) + 1
    for row in block.rows:
        label = row.label.ljust(width)
        label = f"  {label} " if block.title else label
        yield Prose(_remarked(row.text, row.remark, row.tone), Text(label, "dim"))


def _entry(entry: b.Entry, label: str) -> Iterator[RenderableType]:
    margin = " " * len(label)
    yield Prose(_remarked(entry.text, entry.remark, entry.tone), label)
    if entry.place:
        yield Prose(plain(entry.place, STYLES["mark"]), margin)
    if entry.source:
        yield Text(printable(f"{margin}  {entry.source}"), no_wrap=True, overflow="ellipsis")
    if entry.diff:
        yield code_view(entry.diff, "diff")
    if entry.notes:
        yield Prose(plain(" ".join(entry.notes), "dim"), margin)


def _table(table: b.Table) -> Grid:
    columns = [Column(plain(name), overflow="fold") for name in table.header]
    columns[0].no_wrap = table.whole_first
    grid = Grid(*columns, box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    for row in table.rows:
        grid.add_row(*map(plain, row))
    return grid


def _chart(chart: b.Bars) -> Grid:
    longest = max((bar.value for bar in chart.bars), default=0) or 1
    grid = Grid.grid(padding=(0, 1))
    for bar in chart.bars:
        style = "green" if bar.highlighted else "cyan"
        cells = max(round(_BAR_CELLS * bar.value / longest), 1)
        drawn = ProgressBar(1, 1 if bar.value else 0, cells, finished_style=style)
        grid.add_row(plain(bar.label), drawn, plain(bar.text, "bold" if bar.highlighted else ""))
    return grid


def _breakdown(block: b.Breakdown) -> Iterator[RenderableType]:
    if block.shares:
        yield _StepBar({group: share for group, share in block.shares.items() if share >= 0.005})
    grid = Grid.grid(Column(justify="right"), Column(justify="right"), padding=(0, 1))
    for each in block.slices:
        share = Text(f" {each.share:.0%}", _GROUP_STYLES.get(each.group, ""))
        grid.add_row(share, Text(each.time), plain(each.name), plain(each.place, "dim"))
    if block.slices:
        yield grid


@dataclass
class _StepBar:
    """The step as one bar. Each group has a pattern of its own, so that it reads without colour."""

    shares: Mapping[str, float]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        marks = _ASCII_MARKS if options.ascii_only else _GROUP_MARKS
        cells = min(options.max_width, _STEP_CELLS) / (sum(self.shares.values()) or 1)
        bar, legend = Text(), Text()
        for group, reached in zip(self.shares, accumulate(self.shares.values()), strict=True):
            bar.append(marks[group] * (round(reached * cells) - len(bar)), _GROUP_STYLES[group])
            legend.append(marks[group], _GROUP_STYLES[group])
            legend.append(f" {group} {self.shares[group]:.0%}   ")
        legend.rstrip()
        yield bar
        yield legend


@dataclass
class Verbatim:
    """Text whose lines are never broken."""

    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.text.split():
            line.expand_tabs()
            yield from Text.assemble(line).render(console, end="\n")


@dataclass
class Prose:
    """Text that wraps beside a label. A `command` is never broken, nor is an indented line."""

    text: Text
    label: Text | str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        margin = self.label
        blank = " " * len(margin)
        for paragraph in self.text.split(allow_blank=True):
            for line in _wrapped(paragraph, max(options.max_width - len(blank), 1), console):
                line.rstrip()
                yield Verbatim(Text.assemble(margin, line, "\n"))
                margin = blank


def _wrapped(paragraph: Text, width: int, console: Console) -> Iterator[Text]:
    if paragraph.plain.startswith("  "):
        yield paragraph
        return
    paragraph.expand_tabs()
    text, starts = paragraph.plain, [0]
    for word in _WORD.finditer(text):
        if word.start() > starts[-1] and cell_len(text[starts[-1] : word.end()]) > width:
            starts.append(word.start())
    for line in paragraph.divide(starts[1:]):
        line.rstrip()
        is_whole = line.cell_len <= width or _COMMAND.search(line.plain)
        yield from [line] if is_whole else line.wrap(console, width, overflow="fold")


@dataclass
class Folded:
    """Content whose wide lines go on in the next line, as they would in a terminal."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        for line in Segment.split_lines(console.render(self.content, options)):
            text = Text.assemble(*((each.text, each.style or "") for each in line))
            if text.cell_len <= width:
                yield from (*line, Segment.line())
            else:
                yield from text.wrap(console, width, overflow="fold")
