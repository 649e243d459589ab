"""Loads Stoker's guides and a team's: one Markdown file each, with a title and `##` sections."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from markdown_it import MarkdownIt

GUIDES_FOLDER = Path(__file__).parent / "guides"
# In a folder of guides, holds each one's Portuguese companion under the same name.
COMPANIONS = "pt"
# Opens the item that lists symptoms in Portuguese.
PORTUGUESE_MARK = "Em português:"
# Only blocks are needed, and parsing their insides takes most of the time.
_MARKDOWN = MarkdownIt().disable("inline")
_HINT = re.compile(r"\n?<!-- (Also asked as|Only for|Resumo):(.*?)-->\n?", re.DOTALL)
# A whole guide goes into each answer and to the language model.
MAX_GUIDE_BYTES = 20_000
MAX_GUIDES = 500
NEEDED_SECTIONS = ("Symptoms", "Fix")
NEEDED_IN_COMPANION = ("Fix",)


@dataclass(frozen=True, eq=False)
class Guide:
    id: str
    title: str
    text: str
    sections: dict[str, str]
    # For search alone: other words for the symptoms, and names of which a question should have one.
    phrasings: list[str]
    only_for: str
    # The title and the sections that answers quote, in Portuguese. Search does not read it.
    companion_text: str = ""

    def quoted_in(self, language: str) -> "Guide":
        """Returns the guide's companion in that language, or else the guide itself."""
        if language == "pt" and self.companion_text:
            return parse_guide(self.id, self.companion_text)
        return self

    @functools.cached_property
    def symptoms(self) -> list[str]:
        """The items or paragraphs under Symptoms, but for the one marked as Portuguese."""
        return [item for item in self._items if not item.startswith(PORTUGUESE_MARK)]

    @functools.cached_property
    def portuguese_symptoms(self) -> str:
        items = [item for item in self._items if item.startswith(PORTUGUESE_MARK)]
        return " ".join(item.removeprefix(PORTUGUESE_MARK).strip() for item in items)

    @functools.cached_property
    def _items(self) -> list[str]:
        tokens = _MARKDOWN.parse(self.sections.get("Symptoms", ""))
        return [" ".join(token.content.split()) for token in tokens if token.content.strip()]

    def prose(self, heading: str) -> str:
        """Returns a section without its blocks of code."""
        return re.sub(r"```.*?```", "", self.sections.get(heading, ""), flags=re.DOTALL)


def parse_guide(guide_id: str, text: str, companion_text: str = "") -> Guide:
    """Returns the guide in a Markdown text.

    A missing title is empty. Headings match whatever their case, with or without a colon.
    """
    hints = {name: " ".join(words.split()) for name, words in _HINT.findall(text)}
    text = _HINT.sub("", text)
    lines, tokens = text.split("\n"), _MARKDOWN.parse(text)
    title = ""
    headings: list[tuple[str, int, int]] = []
    for token, inside in itertools.pairwise(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            words = " ".join(inside.content.split())
            if token.tag == "h1" and not title:
                title = words
            elif token.tag == "h2" and title:
                headings.append((words.strip("*: ").capitalize(), token.map[0], token.map[1]))
    sections: dict[str, str] = {}
    ends = [start for _, start, _ in headings[1:]] + [len(lines)]
    for (heading, _, start), end in zip(headings, ends, strict=False):
        sections[heading] = "\n".join([sections.get(heading, ""), *lines[start:end]]).strip()
    return Guide(
        id=guide_id,
        title=title,
        text=text,
        sections=sections,
        phrasings=list(filter(None, hints.get("Also asked as", "").split("; "))),
        only_for=hints.get("Only for", ""),
        companion_text=companion_text or _as_companion(hints.get("Resumo", "")),
    )


def _as_companion(summary: str) -> str:
    """Returns a companion's text from two Portuguese sentences: the cause, then the fix."""
    cause, _, fix = summary.partition(". ")
    return f"# {cause}\n\n## Fix\n\n{fix}\n" if fix else ""


def load_guides() -> list[Guide]:
    """Returns Stoker's own guides, in the order of their IDs."""
    return list(_own_guides())


@functools.cache
def _own_guides() -> tuple[Guide, ...]:
    paths = sorted(GUIDES_FOLDER.glob("*.md"), key=lambda path: path.stem)
    companions = {
        path.stem: path.read_text(encoding="utf-8")
        for path in (GUIDES_FOLDER / COMPANIONS).glob("*.md")
    }
    return tuple(
        parse_guide(path.stem, path.read_text(encoding="utf-8"), companions.get(path.stem, ""))
        for path in paths
    )


@dataclass(frozen=True)
class Library:
    guides: list[Guide]
    # What was left out, why, and what to do. One bad file must not stop a whole team's searches.
    problems: list[str]


class _BadGuide(Exception):
    """A team's guide cannot be used. The message gives the fault and the remedy."""


def load_library(team_folder: Path | None) -> Library:
    """Returns Stoker's guides and the team's, which replace any with the same ID."""
    guides = {guide.id: guide for guide in load_guides()}
    paths, problems = _list_team_guides(team_folder) if team_folder else ([], [])
    for path in paths:
        try:
            guides[path.stem] = _read_team_guide(path, NEEDED_SECTIONS)
        except _BadGuide as error:
            problems.append(f"The guide {path} was left out: {error}")
            continue
        if os.path.lexists(companion := path.parent / COMPANIONS / path.name):
            try:
                text = _read_team_guide(companion, NEEDED_IN_COMPANION).text
                guides[path.stem] = replace(guides[path.stem], companion_text=text)
            except _BadGuide as error:
                problems.append(f"The companion {companion} was left out: {error}")
    return Library(list(guides.values()), problems)


def _list_team_guides(folder: Path) -> tuple[list[Path], list[str]]:
    try:
        paths = sorted(filter(_is_guide, folder.iterdir()))
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    else:
        if 0 < len(paths) <= MAX_GUIDES:
            return paths, []
        fault = f"holds over {MAX_GUIDES} guides" if paths else "has no .md guide at its top level"
    return [], [
        f"Your team's guides were left out: {folder} {fault}. "
        "STOKER_GUIDES, or guides_folder in config.toml, names the folder."
    ]


def _is_guide(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".md") and not name.startswith(".") and name != "readme.md"


def _read_team_guide(path: Path, needed: Sequence[str]) -> Guide:
    try:
        if not path.is_file():
            raise _BadGuide("it is not a regular file, or is a broken link. Remove it.")
        if path.stat().st_size > MAX_GUIDE_BYTES:
            raise _BadGuide(f"it is over {MAX_GUIDE_BYTES // 1000} kB. Split it by problem.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _BadGuide("it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise _BadGuide(f"it cannot be read ({error.strerror}). Check its permissions.") from None
    # Text pasted from a wiki has no-break spaces, and Markdown sees no heading in "#" before one.
    guide = parse_guide(path.stem, text.replace("\N{NO-BREAK SPACE}", " "))
    if not guide.title:
        raise _BadGuide("it has no title. Start it with a line such as `# Scratch is slow`.")
    if missing := [f"`## {name}`" for name in needed if not guide.sections.get(name)]:
        raise _BadGuide(f"it needs text under {' and '.join(missing)}, below its title.")
    return guide
