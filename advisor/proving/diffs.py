"""Writes unified diffs, and works out and writes what one does to a folder."""

import codecs
import difflib
import io
import operator
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from stoker.advisor.redaction import REDACTED, redact
from stoker.tools.errors import StokerError, UsageError

# Each file's new content by its real path. None is no file.
Files = dict[Path, bytes | None]

_COLOUR = r"\x1b\[[\d;]*m"
_NO_FILE = "/dev/null"
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class DoesNotApply(StokerError):
    pass


def _lines(text: str) -> list[str]:
    """Splits the text into lines at "\\n" only, as `patch` does."""
    return io.StringIO(text, newline="\n").readlines()


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.exists() else None
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error.strerror}.") from error


def make_diff(name: str, old: str | None, new: str | None) -> str:
    """Returns a diff without secrets. It is empty if the change is hidden with one of them."""
    end = "\t" if " " in name else ""  # which tells `patch` where the name ends
    sides = (
        _lines(redact(old or "")),
        _lines(redact(new or "")),
        _NO_FILE if old is None else f"a/{name}{end}",
        _NO_FILE if new is None else f"b/{name}{end}",
    )
    lines = list(difflib.unified_diff(*sides))
    if any(REDACTED in line for line in lines):  # `patch` forgives one line that does not match
        lines = list(difflib.unified_diff(*sides, n=1))
    diff = "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
    with suppress(StokerError):
        if _patched(name, old or "", _parse(redact(diff))[0]) == (new or ""):
            return diff
    return ""


def files_after(diff: str, folder: Path) -> Files:
    """Returns what the diff would leave of each file that it names, and writes nothing."""
    files: Files = {}
    for part in _parse(diff):
        if part.is_binary_file or part.is_symlink or part.is_submodule:
            raise UsageError(f"The patch changes {part.path}, which is no text file.")
        source, target = _paths(part, folder)
        name = os.path.relpath(source or target or folder, folder.resolve())
        old = source and (files[source] if source in files else content_of(source))
        if source and old is None:
            raise DoesNotApply(f"There is no {name} in {folder}.")
        if target and target != source and target.exists():
            raise DoesNotApply(
                f"The patch adds {target.name}, which is already in {target.parent}."
            )
        new = _patched(name, (old or b"").decode(errors="surrogateescape"), part)
        if source:
            files[source] = None
        if target:
            files[target] = new.encode(errors="surrogateescape")
    return files


def removed_lines(diff: str, folder: Path) -> set[tuple[str, int]]:
    """Returns the file and the number of each line that the diff removes or replaces."""
    return {
        (str(_paths(part, folder)[0]), line.source_line_no)
        for part in PatchSet(diff)
        for hunk in part
        for line in hunk
        if line.is_removed and line.source_line_no
    }


def apply_diff(diff: str, folder: Path) -> list[str]:
    """Changes all of the diff's files or none, and returns their names."""
    try:
        files = files_after(diff, folder)
    except DoesNotApply as error:
        raise StokerError(f"Nothing was applied. {error}") from error
    try:
        with ExitStack() as undoing:
            for path, new in files.items():
                old = content_of(path)
                _write(path, new)
                undoing.callback(_write, path, old)
            undoing.pop_all()
    except OSError as error:
        raise StokerError(f"Cannot change {path}: {error.strerror}.") from error
    return [os.path.relpath(path, folder.resolve()) for path in files]


def _parse(diff: str) -> PatchSet:
    if re.search(rf"(?m)^{_COLOUR}[-+@]", diff):  # as `git diff --color=always` writes it
        diff = re.sub(_COLOUR, "", diff)
    # Editors drop the last newline, and leave a name's trailing tab with nothing after it.
    text = re.sub(r"(?m)^((?:---|\+\+\+) \S.*?)\t(?=\r?$)", r"\1", diff.removesuffix("\n") + "\n")
    try:
        parts = PatchSet(_lines(text))
    except UnidiffParseError as error:
        raise UsageError(
            f"The patch is no whole unified diff ({str(error).strip()!r:.100})."
        ) from error
    if not parts:
        raise UsageError(
            "The patch changes no file. It must be a unified diff, as `git diff` gives."
        )
    return parts


def _paths(part: PatchedFile, folder: Path) -> tuple[Path | None, Path | None]:
    """Returns the file that the part reads and the one that it leaves, both inside the folder."""
    names = [name.rstrip(" \r") for name in (part.source_file, part.target_file)]
    # git quotes a name that is not plain ASCII.
    names = [os.fsdecode(codecs.escape_decode(n[1:-1])[0]) if n[:1] == '"' else n for n in names]
    if "rename from" not in str(part.patch_info or "") and _NO_FILE not in names:
        # As in `diff -u train.py.orig train.py`, two names may stand for one file.
        found = [each for name in names for each in _spellings(name) if (folder / each).is_file()]
        names = [min(found, key=len, default=_spellings(names[1])[0])] * 2
    else:
        names = [name if name == _NO_FILE else re.sub("^[ab]/", "", name) for name in names]
    source, target = (None if name == _NO_FILE else (folder / name).resolve() for name in names)
    for path in filter(None, (source, target)):
        if not path.is_relative_to(folder.resolve()) or ".git" in path.parts[len(folder.parts) :]:
            raise UsageError(f"The patch reaches outside the job's files in {folder}: {path}")
    return source, target


def _spellings(name: str) -> list[str]:
    """Returns the name as `patch -p1` and as `patch -p0` would take it."""
    first, _, rest = name.partition("/")
    return [rest, name] if rest and len(first) == 1 and first != "." else [name]


def _patched(name: str, text: str, part: PatchedFile) -> str:
    lines = _lines(text)
    # A diff that went through an editor or a mail may have other line ends than its file.
    ending = "\r\n" if text.count("\r\n") * 2 > len(lines) else "\n"
    for hunk in reversed(part):
        old, new = _sides_of(hunk)
        if not re.search(_with_wildcards(old), text):
            old, new = (re.sub(r"\r?\n", ending, each) for each in (old, new))
        _replace(name, lines, hunk.source_start - bool(old), old, new)
    return "".join(lines)


def _sides_of(hunk: Hunk) -> tuple[str, str]:
    """Returns the text that the hunk expects, and the text that it leaves."""
    lines = [line for line in hunk if line.line_type]
    next_types = [line.line_type for line in lines[1:]] + [""]
    old = new = ""
    for line, next_type in zip(lines, next_types, strict=True):
        # A backslash begins "No newline at end of file".
        text = line.value.removesuffix("\n") if next_type == "\\" else line.value
        if line.line_type in " -":
            old += text
        if line.line_type in " +":
            new += text
    return old, new


def _replace(name: str, lines: list[str], near: int, old: str, new: str) -> None:
    """Replaces the lines that read `old` and lie nearest to where the diff expects them."""
    pattern, count = re.compile(_with_wildcards(old)), len(_lines(old))
    new_count = len(_lines(new))
    first, *rest = new.split(REDACTED)
    for start in sorted(range(len(lines) - count + 1), key=lambda each: abs(each - near)):
        found = pattern.fullmatch("".join(lines[start : start + count]))
        around = "".join(lines[max(start - new_count, 0) : start + new_count])
        is_done = len(new) > len(old) and new in around
        if found and len(rest) == len(found.groups()) and not is_done:
            # Each secret goes back in its place.
            restored = first + "".join(map(operator.add, found.groups(), rest))
            lines[start : start + count] = _lines(restored)
            return
        if found:
            break
    if new and re.search(_with_wildcards(new), "".join(lines)):
        raise DoesNotApply(f"{name} already holds this change.")
    raise DoesNotApply(f"{name} has other lines than the patch expects, near line {near + 1}.")


def _with_wildcards(text: str) -> str:
    return "(.*)".join(map(re.escape, text.split(REDACTED)))


def _write(path: Path, content: bytes | None) -> None:
    if content is None:
        return path.unlink()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return _overwrite(path, content)


def _overwrite(path: Path, content: bytes) -> None:
    """Writes in place, which keeps the owner, the permissions and any hard links."""
    with path.open("r+b", buffering=0) as file:
        old_bytes = file.seek(0, os.SEEK_END)
        try:  # The file grows first, so that a full disk leaves it as it was.
            _write_all(file, content[old_bytes:])
            os.fsync(file.fileno())
        except OSError:
            file.truncate(old_bytes)
            raise
        file.seek(0)
        _write_all(file, content)
        file.truncate()


def _write_all(file: io.FileIO, content: bytes) -> None:
    while content:
        content = content[file.write(content) :]
