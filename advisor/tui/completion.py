"""What the user can type: help on commands and keys, and completions of commands and paths."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import fields
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stoker.advisor.agent.slash import CHAT_COMMANDS, synopsis
from stoker.advisor.capabilities.arguments import description, label
from stoker.advisor.capabilities.catalog import CAPABILITIES
from stoker.tools.walk import is_folder, walk

COMMANDS = {
    **{f"/{each.name}": each.summary for each in CAPABILITIES},
    **{f"/{each.name}": each.summary for each in CHAT_COMMANDS},
    "/plan": "Show the last plan, with its diff.",
    "/copy": "Copy the last reply or report, as Markdown.",
    "/help": "Show this. /help run shows the options of /run.",
    "/exit": "Quit.",
}

WELCOME = (
    'Tell me which training job is slow, as in "python train.py is slow", or give me a PID or a '
    "symptom. Paste output, or attach a file with @path. /demo shows a diagnosis."
)
_KEYS = {
    "Enter": "Send. Ctrl+J adds a line, and Up recalls a message.",
    "Tab": "Complete a /command or an @path.",
    "Shift+Tab": "Go to the cards. Enter folds one.",
    "Ctrl+O": "Show the whole report, or less of it.",
    "Ctrl+P": "Show the plan, with its diff.",
    "Ctrl+G": "Apply the best proven patch.",
    "Ctrl+Y": "Copy the last reply or report.",
    "PgUp, PgDn": "Scroll.",
    "Esc, Ctrl+C": "Cancel the turn, and stop its job.",
    "Ctrl+Q": "Quit. So do Ctrl+D, and Ctrl+C twice.",
}
MAX_CHOICES = 50
# A data set may hold millions of files, so only this much is listed.
_OWN_ENTRIES = 20_000
_SEARCHED_FOLDERS = 100
_ENTRIES_A_FOLDER = 200
_LONGEST_WORD_CHARS = 1000
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")

_MENTION = re.compile(r'(?<!\S)@(?:"([^"]*)"?)?(\S*)$')
_ARGUMENT = re.compile(r"(?<=\s)(?:'([^']*)'?)?([^\s'-]\S*|)$")


def help_topic(text: str) -> str | None:
    """Returns what a message asks for help on, "" for everything, or None if it does not ask."""
    words = text.split()
    if text == "/" or words[0] == "/help":
        return " ".join(words[1:])
    command = " ".join(words[:-1])
    return command if command in COMMANDS and words[-1] in ("-h", "--help") else None


def help_view(topic: str = "") -> RenderableType:
    """Returns one command's options, or else the keys and a list of all commands."""
    name = f"/{topic.strip('/')}"
    if name not in COMMANDS:
        return _list(_KEYS | {"": ""} | COMMANDS)
    usage = {f"/{each.name}": each.synopsis for each in CHAT_COMMANDS}.get(name, name)
    options = {}
    if capability := next((each for each in CAPABILITIES if f"/{each.name}" == name), None):
        usage = synopsis(capability)
        for field in fields(capability.arguments):
            default = capability.chat_defaults.get(field.name, field.default)
            options[label(field)] = description(field, default)
    return Group(Text(usage, "bold"), Text(COMMANDS[name]), _list(options))


def _list(texts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", no_wrap=True)
    for name, text in texts.items():
        table.add_row(Text(name), Text(text))
    return table


class Choice(NamedTuple):
    label: str
    # Takes the place of the typed word.
    text: str
    note: str = ""


class Completions(NamedTuple):
    # Up to the cursor, and the word that ends it.
    line: str
    typed: str
    choices: list[Choice]
    # Enter sends a word that means something already, and completes one that does not.
    is_whole: bool = False


NOTHING = Completions("", "", [])


def command_completions(text: str) -> Completions:
    names = [name for name in COMMANDS if text and name.startswith(text)]
    names.sort(key=lambda name: name != text)
    choices = [Choice(name, f"{name} ", COMMANDS[name]) for name in names]
    return Completions(text, text, choices, text in COMMANDS or text == "/")


def path_completions(line: str, *, in_command: bool, asked: bool) -> Completions:
    """Completes an `@path` that ends the line or, when asked, an argument. It reads folders."""
    end = line[-_LONGEST_WORD_CHARS:]
    word = _MENTION.search(end) or (_ARGUMENT.search(end) if in_command and asked else None)
    if word is None:
        return NOTHING
    typed = (word[1] or "") + word[2]
    spell = shlex.quote if in_command else _mention
    choices = [
        Choice(path, spell(os.path.expanduser(path) if in_command else path) + _ending(path))
        for path in _matching_paths(typed)
    ]
    return Completions(line, word[0], choices, os.path.exists(os.path.expanduser(typed)))


def _mention(path: str) -> str:
    return f'@"{path}"' if " " in path or path[-1] in ".,;:?!" else f"@{path}"


def _ending(path: str) -> str:
    return "" if path.endswith("/") else " "


def _matching_paths(typed: str) -> list[str]:
    """Returns the paths that start as typed, then those that hold its letters in order."""
    folder, name = os.path.split(typed)
    wanted = name.lower()

    def distance(path: str) -> tuple[bool, bool, int, str]:
        return not path.startswith(name), wanted not in path.lower(), path[:-1].count("/"), path

    paths = _paths_below(os.path.expanduser(folder or "."), name)
    found = [path for path in paths if _holds_in_order(path.lower(), wanted)]
    return [os.path.join(folder, path) for path in sorted(found, key=distance)[:MAX_CHOICES]]


def _holds_in_order(text: str, letters: str) -> bool:
    rest = iter(text)
    return all(letter in rest for letter in letters)


def _paths_below(top: str, name: str) -> Iterator[str]:
    batches = walk(
        top,
        "breadth_first",
        max_folders=_SEARCHED_FOLDERS if name else 1,
        max_entries=lambda prefix: _ENTRIES_A_FOLDER if prefix else _OWN_ENTRIES,
    )
    with suppress(ValueError):  # no folder can have that name
        for prefix, entries, to_enter in batches:
            for entry in entries:
                is_hidden = entry.name[0] == "." and not name.startswith(".")
                if is_hidden or '"' in entry.name or not entry.name.isprintable():
                    continue
                yield prefix + entry.name + ("/" if is_folder(entry, follow_links=True) else "")
                if is_folder(entry, follow_links=False) and entry.name not in _SKIPPED_FOLDERS:
                    to_enter.append(entry.name)
