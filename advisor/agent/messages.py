"""A user's message: which part they wrote, which they pasted, and the files that come with it.

A paste never makes a request, and never attaches a file.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from stoker.advisor.agent import patterns
from stoker.advisor.report.saved import EVIDENCE_FILE
from stoker.advisor.report.schema import Report, Source
from stoker.tools.errors import UsageError
from stoker.tools.walk import is_folder, walk

MAX_ATTACHMENTS = 10
# Of a longer file, the start and the end are read: that is where logs say what happened.
MAX_ATTACHMENT_BYTES = 16_000
_HALF_BYTES = MAX_ATTACHMENT_BYTES // 2
_DATA_SUFFIXES = (".tar", ".parquet", ".h5", ".hdf5", ".mdb", ".tfrecord", ".npy", ".arrow")

_PEEKED_FILES = 20
_OUTPUT_SUFFIXES = (".json", ".gz", ".sqlite", ".txt", ".log", ".out", ".err", ".csv", ".prof")
_MENTION = re.compile(r"""(?<!\S)@(?:"([^"]+)"|(\S+?)(?=[.,;:?!]*(?:\s|$)))""")
# As in "my step has @tf.function on it".
_DECORATOR = re.compile(
    r"(?:(?:tf|torch|jax|numba|functools|ray|triton|hydra|keras|nn)\.[\w.]+"
    r"|(?:lru_)?cache|n?jit|dataclass|property|staticmethod|pipeline_def)(?:\(.*)?"
)
# More lines than this, and the message is taken for a paste.
_MAX_WRITTEN_LINES = 8
_MAX_WRITTEN_CHARS = 5000

_OUTPUT_LINE = re.compile(
    r"""
    ^(?: Traceback\ \( | File\ " | [|+$#>] | \[[^\]]*\] | [\w.]*(?:Error|Exception|Warning):
       | (?:INFO|WARN|WARNING|ERROR|DEBUG|FATAL|NOTE)\b | (?i:error|warning|hint|usage|note):
       | \d{4}-\d\d-\d\d | \d\d:\d\d:\d\d | [IWEF]\d{4}\  | (?i:epoch|step|iter)\W{1,3}\d
       | \S+@\S+[$#]\  | \S+\ +\d+\ +\d+\.\d\ +\d+\.\d\  )
    | \d%\| | \dit/s
    """,
    re.VERBOSE,
)
_ONE_LINE_FENCE = re.compile(r"\s*```\w*\n(?:\$ )?([^\n`]+)\n```")


@dataclass(frozen=True)
class Attachment:
    path: Path
    # None for a folder, a data set's file, and what a reader takes, unless that is a script.
    text: str | None
    truncated: bool = False
    # Set where `analyze` reads it, or can say best why it does not.
    kind: str | None = None

    @property
    def source(self) -> Source:
        kind = self.kind or (
            "folder" if self.path.is_dir() else "data" if self.text is None else "text"
        )
        return Source(path=str(self.path), kind=kind)


@dataclass(frozen=True)
class Message:
    text: str
    attachments: list[Attachment]
    # What `analyze` made of the attachments and the paste.
    analysis: Report | None = None
    paste_was_read: bool = False


def mentioned_paths(text: str) -> list[str]:
    """Returns the `@path` mentions in the user's own words. Those in a paste attach nothing."""
    names = [quoted or bare for quoted, bare in _MENTION.findall(own_words(text))]
    return [name for name in names if os.path.exists(name) or not _DECORATOR.fullmatch(name)]


def read_attachments(paths: list[str]) -> list[Attachment]:
    if len(paths) > MAX_ATTACHMENTS:
        raise UsageError(f"Attach at most {MAX_ATTACHMENTS} files to one message.")
    return [read_attachment(path) for path in dict.fromkeys(paths)]


def read_attachment(name: str) -> Attachment:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return Attachment(path, None, kind="folder" if _holds_output(path) else None)
    if not os.path.isfile(path):
        raise UsageError(f"Cannot attach {name}: there is no such file or folder. Check the path.")
    if path.suffix in _DATA_SUFFIXES:
        return Attachment(path, None)
    kind = None if path.suffix == ".sh" else _kind_of(path)
    # A script in a newer Python's syntax can still be run.
    kind = None if (kind, path.suffix) == ("damaged", ".py") else kind
    if kind not in (None, "script"):
        return Attachment(path, None, kind=kind)
    try:
        with path.open("rb") as file:
            content, end = file.read(MAX_ATTACHMENT_BYTES + 1), b""
            truncated = len(content) > MAX_ATTACHMENT_BYTES
            if truncated:
                file.seek(-_HALF_BYTES, os.SEEK_END)
                content, end = content[:_HALF_BYTES], file.read(_HALF_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot attach {name}: {error.strerror}.") from error
    encoding = json.detect_encoding(content)
    text = (content + end).decode(encoding, "replace")
    if "\0" in text:
        return Attachment(path, None, kind="binary")
    if truncated:
        cut = len(content.decode(encoding, "replace"))
        text = f"{text[:cut]}\n[middle left out]\n{text[cut:]}"
    return Attachment(path, text, truncated and not kind, kind)


def _kind_of(path: Path) -> str | None:
    # The readers take a moment to import, which a message without files need not wait for.
    from stoker.tools.readers.one_file import kind_of_file

    return kind_of_file(path)


def _holds_output(folder: Path) -> bool:
    """Returns whether `analyze` can read from it. Looks at only a few files of maybe millions."""
    if any(os.path.exists(folder / name) for name in ("recordings", EVIDENCE_FILE)):
        return True
    files: list[Path] = []
    for batch in walk(
        folder, "breadth_first", max_folders=_PEEKED_FILES, max_entries=lambda _: _PEEKED_FILES
    ):
        for entry in (each for each in batch.entries if each.name[0] != "."):
            if is_folder(entry, follow_links=False):
                batch.to_enter.append(entry.name)
            else:
                files.append(Path(entry))
    outputs = [f for f in files if f.suffix in _OUTPUT_SUFFIXES and os.path.isfile(f)]
    return any(_kind_of(file) not in (None, "damaged") for file in outputs[:_PEEKED_FILES])


def own_words(text: str) -> str:
    """Returns the part of a message that speaks to Stoker, on one line. Empty for a bare paste."""
    text = _ONE_LINE_FENCE.sub(r" `\1`", text[:_MAX_WRITTEN_CHARS].replace("\\\n", " "))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) == 1:
        line = lines[0].removeprefix("$ ")
        return "" if is_output(line) else line
    if len(lines) > _MAX_WRITTEN_LINES or "```" in text or any(map(is_output, lines)):
        lines = lines[:1]
    if not lines or is_output(lines[0]):
        return ""
    if patterns.REQUEST.search(lines[0]) or lines[0].startswith("@"):
        return " ; ".join(lines)
    # A command on the first line, and a question about it below.
    return lines[0] if any(map(patterns.REQUEST.search, lines)) else ""


def clauses(text: str) -> list[str]:
    """Returns the clauses of a message's first lines, up to where a paste begins."""
    found: list[str] = []
    for line in text[:_MAX_WRITTEN_CHARS].splitlines()[:_MAX_WRITTEN_LINES]:
        if is_output(line) or line.startswith("```"):
            break
        found += [clause.strip(" .!") for clause in patterns.CLAUSE_END.split(line)]
    return list(filter(None, found))


def is_output(line: str) -> bool:
    return _OUTPUT_LINE.search(line.strip()[:300]) is not None
