"""The blocks that a report is laid out in, for a terminal, Markdown and HTML alike.

Every string is plain text. Each renderer escapes it for its own medium.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

Tone = Literal["plain", "faint", "mark", "good", "warning", "bad"]


class Headline(NamedTuple):
    verdict: str | None
    summary: str


class Notes(NamedTuple):
    title: str
    lines: Sequence[str]
    bulleted: bool = False
    tone: Tone = "plain"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The first column holds what a user would copy, so it is never broken.
    whole_first: bool = False


class Bar(NamedTuple):
    label: str
    value: float
    # The value with its unit, and any remark.
    text: str
    highlighted: bool = False


class Bars(NamedTuple):
    """A chart whose bars start at zero."""

    title: str
    bars: Sequence[Bar]


class Code(NamedTuple):
    title: str
    language: str
    text: str


class Guide(NamedTuple):
    title: str
    markdown: str


class Field(NamedTuple):
    label: str
    text: str
    # That of the remark, or of the text if there is no remark.
    tone: Tone = "plain"
    remark: str = ""


class Fields(NamedTuple):
    """Rows of text, each indented under its label."""

    title: str
    rows: Sequence[Field]


class Entry(NamedTuple):
    """A finding or a fix."""

    text: str
    # The cause's ID or the fix's gain, and its tone.
    remark: str
    tone: Tone
    place: str = ""
    source: str = ""
    diff: str = ""
    notes: Sequence[str] = ()

    def as_parts(self, label: str = "") -> Iterator[Notes | Code]:
        """Yields the entry as a page shows it, after its label."""
        first = f"{label}{self.text} {self.remark}".rstrip()
        yield Notes("", [first, self.place] if self.place else [first])
        for code, language in ((self.source, "python"), (self.diff, "diff")):
            if code:
                yield Code("", language, code)
        if self.notes:
            yield Notes("", self.notes)


class Entries(NamedTuple):
    """A numbered list."""

    title: str
    entries: Sequence[Entry]


class Slice(NamedTuple):
    name: str
    share: float
    time: str
    place: str
    group: str = ""


class Breakdown(NamedTuple):
    """Where some time goes. `shares` has the sum of each group, if the slices have groups."""

    title: str
    facts: str
    shares: Mapping[str, float]
    slices: Sequence[Slice]

    def as_parts(self) -> "Iterator[Shares | Table]":
        if self.shares:
            yield Shares("", [(self.facts or "step", self.shares)])
        rows = [[each.name, f"{each.share:.0%}", each.time, each.place] for each in self.slices]
        yield Table("", ["Part", "Share", "Time", "Line"], rows)


class Shares(NamedTuple):
    """A stacked bar for each label, which splits a step into the four groups."""

    title: str
    rows: Sequence[tuple[str, Mapping[str, float]]]


class Series(NamedTuple):
    """A column chart over time. Each column has its height, and the part of it that is lost."""

    title: str
    unit: str
    # None where nothing was measured.
    columns: Sequence[tuple[float, float] | None]
    legend: tuple[str, str | None]


class Pictures(NamedTuple):
    """PNG images, each under a label."""

    title: str
    images: Sequence[tuple[str, bytes]]


class Appendix(NamedTuple):
    """Long texts, each under a label."""

    title: str
    texts: Sequence[tuple[str, str]]


Content = Notes | Table | Bars | Code | Guide | Fields | Entries | Breakdown
# A terminal leaves these out.
ForFiles = Shares | Series | Pictures | Appendix


class ByMedium(NamedTuple):
    """A choice of blocks: one for files, and one, often shorter, for a terminal."""

    in_files: Content | ForFiles | None
    in_terminal: Content | None


class Together(NamedTuple):
    """Blocks with no empty lines between them."""

    blocks: "Sequence[Block]"


Block = Headline | Content | ForFiles | ByMedium | Together
OnPage = Notes | Table | Bars | Code | Entries | Breakdown | ForFiles


def in_files(blocks: Iterable[Block]) -> Iterator[OnPage]:
    """Yields the sections of a Markdown or HTML page."""
    for block in blocks:
        match block:
            case Headline():
                # The verdict is in the page's title.
                yield from [Notes("Summary", block.summary.splitlines())] if block.summary else []
            case ByMedium():
                yield from in_files([block.in_files] if block.in_files else [])
            case Guide():
                yield Code(block.title, "markdown", block.markdown)
            case Fields():
                rows = [[row.label, f"{row.text} {row.remark}".rstrip()] for row in block.rows]
                yield Table(block.title, ["", ""], rows)
            case Together():
                yield from in_files(block.blocks)
            case _:
                yield block
