"""Turns a model's exact replacements into a change for the prover. It writes nothing."""

import ast
import difflib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from stoker.advisor.capabilities.base import Edit, full_path
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.diffs import content_of
from stoker.advisor.redaction import REDACTED, redact
from stoker.advisor.report.text import printable
from stoker.advisor.user_code import UserCode, shown_lines
from stoker.tools.errors import UsageError


def change_of(edits: Iterable[Edit], cwd: str) -> tuple[Change, str]:
    """Returns the change and its diff. Raises UsageError with what the model must correct."""
    code = UserCode(folder=full_path(cwd))
    texts: dict[Path, str] = {}
    for number, edit in enumerate(edits, 1):
        path = code.locate(edit.path_from(cwd))
        try:
            if path in texts or edit.old or os.path.lexists(path):
                texts[path] = _replaced(texts[path] if path in texts else code.text_of(path), edit)
            else:
                texts[path] = edit.new
        except UsageError as error:
            raise UsageError(f"Edit {number}, of {printable(edit.path)}: {error}") from error
    files = {path: text.encode(errors="surrogateescape") for path, text in texts.items()}
    change = Change("edited", dict(files))
    if not (diff := change.diff(code.folder)):
        raise UsageError(
            "The edits change nothing, or cannot be shown as a diff: a file is not UTF-8, or a "
            "changed line looks like a secret."
        )
    for path, content in files.items():
        problem = path.suffix == ".py" and _syntax_error(content)
        # The job's Python may be newer than Stoker's, which then cannot parse the original either.
        if problem and not _syntax_error(content_of(path)):
            raise UsageError(f"With the edits, {path.name} is not valid Python: {problem}.")
    return change, diff


def _replaced(text: str, edit: Edit) -> str:
    if REDACTED in edit.old + edit.new:
        raise UsageError(f"Leave the lines with {REDACTED} out of the edit.")
    if not edit.old:
        raise UsageError("`old` is empty, which only makes a new file. Give the text to replace.")
    ending = "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"
    old, new = (each.replace("\r\n", "\n").replace("\n", ending) for each in (edit.old, edit.new))
    # Were a secret matched too, a model could guess it a letter at a time.
    count = text.count(old) if old in redact(text) else 0
    if count > 1:
        raise UsageError(f"`old` occurs {count} times. Add the lines around the one to change.")
    if count == 0:
        first = edit.old.strip().partition("\n")[0]
        lines = {line.strip(): line for line in shown_lines(text)}
        close = difflib.get_close_matches(first[:200], lines, 1)
        hint = f" The closest line is {lines[close[0]]!r}." if close else ""
        raise UsageError(f"`old` is not in the file. Copy it exactly, indentation included.{hint}")
    return text.replace(old, new)


def _syntax_error(content: bytes | None) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # they would print over the chat
            ast.parse(content or b"")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)
    return None
