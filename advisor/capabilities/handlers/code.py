"""`read_code`, `search_code` and `prove_edits`: a model's work on the user's source."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, NewRun
from stoker.advisor.capabilities.catalog.code import EditsArguments, ReadArguments, SearchArguments
from stoker.advisor.capabilities.edits import change_of
from stoker.advisor.report.schema import Excerpt, Report
from stoker.advisor.report.text import first_few, shortened
from stoker.advisor.units import counted
from stoker.advisor.user_code import UserCode, shown_lines
from stoker.tools.errors import UsageError

READ_LINES = 200
MAX_MATCHES = 40
SEARCH_S = 10
_MAX_MATCH_CHARS = 200
# Data sets often lie beside the code, and their samples are not the model's to see.
_SEARCHED_SUFFIXES = (
    *(".py", ".pyx", ".sh", ".sbatch", ".slurm", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin"),
    *(".md", ".c", ".cc", ".cpp", ".cu", ".h", ".rs"),
)


def read(arguments: ReadArguments, context: Context) -> Report:
    excerpt = UserCode(context.named_files).excerpt(arguments.path, arguments.line, READ_LINES)
    goes_on = excerpt.last_line < excerpt.file_lines
    summary = f"It goes on at line {excerpt.last_line + 1}." if goes_on else None
    return Report(command="read", summary=summary, code=[excerpt])


def search(arguments: SearchArguments, context: Context) -> Report:
    code, deadline_s = UserCode(), time.monotonic() + SEARCH_S
    found: list[Excerpt] = []
    cut_folders: list[str] = []
    gaps = []
    for path in code.files(cut_folders):
        if path.suffix in _SEARCHED_SUFFIXES or (path.suffix == ".json" and "conf" in path.stem):
            with suppress(UsageError):
                found += _matches(code, path, arguments.text.casefold())
        if len(found) > MAX_MATCHES:
            gaps.append(f"Only the first {MAX_MATCHES} are shown. Search for a longer text.")
            break
        if time.monotonic() > deadline_s or context.cancelled.is_set():
            gaps.append(f"The search stopped at {code.name_of(path)}, before the folder's end.")
            break
    if cut_folders:
        gaps.append(f"Too large to search in full: {first_few(cut_folders, 3)}.")
    found = found[:MAX_MATCHES]
    summary = f"Found {counted(len(found), 'line')} in source and configuration files."
    return Report(command="search", summary=summary, code=found, gaps=gaps)


def prove_edits(arguments: EditsArguments, context: Context) -> NewRun:
    from stoker.advisor.capabilities.handlers.proving import proven  # a look-up needs no prover

    change, diff = change_of(arguments.edits, arguments.cwd)
    names = ", ".join(path.name for path in change.files)
    run = proven(change, f"Apply the edits to {names}.", arguments, context)
    return NewRun(replace(run.report, tried_diff=diff), run.evidence)


def _matches(code: UserCode, path: Path, wanted: str) -> Iterator[Excerpt]:
    """Yields the lines that hold the text once redacted, and the first if the file's name does."""
    name, text = code.name_of(path), code.text_of(path)
    is_named = wanted in name.casefold()
    lines = shown_lines(text) if is_named or wanted in text.casefold() else []
    for number, line in enumerate(lines, 1):
        if wanted in line.casefold() or (is_named and number == 1):
            shown = shortened(line, _MAX_MATCH_CHARS)
            yield Excerpt(file=name, line=number, text=shown, file_lines=len(lines))
