"""A stand-in for a folder, where a job can add and replace files while the real ones stay put."""

import os
import shutil
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from stoker.tools.trials.confine import replace_file

_MAX_ENTRIES = 20_000
# A folder with more is taken for data, and is linked whole.
_MAX_FOLDER_ENTRIES = 500
_MAX_LOG_FOLDER_ENTRIES = 50
_MAX_COPIED_BYTES = 5_000_000
# Jobs append to these, which they could not do through a link.
_LOG_SUFFIXES = {".log", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".out"}


def shadow_of(folder: Path, root: Path) -> Path:
    return root / folder.relative_to(folder.anchor)


def build_shadows(folders: list[Path], root: Path) -> None:
    """Folders are made anew and files are links, each at its real path below `root`."""
    for folder in folders:
        shadow_of(folder, root).mkdir(parents=True, exist_ok=True)
    for folder in folders:
        _mirror(folder, root)
    # So that ../data is found.
    for parent in {parent for folder in folders for parent in folder.parents}:
        for entry in _entries(parent, _MAX_ENTRIES):
            with suppress(FileExistsError):
                shadow_of(Path(entry.path), root).symlink_to(entry.path)


def put_files(files: Mapping[Path, bytes | None], root: Path) -> None:
    """Changes files in the shadows. A linked folder on the way to one is made anew first."""
    for path, content in files.items():
        for folder in reversed(path.parents):
            if (shadow := shadow_of(folder, root)).is_symlink():
                shadow.unlink()
                shadow.mkdir()
                _mirror(folder, root)
        replace_file(str(shadow_of(path, root)), content)


def _mirror(top: Path, root: Path) -> None:
    room = _MAX_ENTRIES
    waiting = deque([_entries(top, None)])
    while waiting:
        entries = waiting.popleft()
        for entry in entries:
            shadow = shadow_of(Path(entry.path), root)
            mirrored = room > 0 and not root.is_relative_to(entry.path)
            inside = _entries_to_mirror(entry) if mirrored else None
            if inside is not None:
                shadow.mkdir(exist_ok=True)
                room -= len(inside)
                waiting.append(inside)
            elif os.path.lexists(shadow) or _is_lock(entry):  # the job makes a lock of its own
                continue
            elif _is_source(entry) or (len(entries) <= _MAX_LOG_FOLDER_ENTRIES and _is_log(entry)):
                shutil.copy2(entry.path, shadow)
            else:
                shadow.symlink_to(entry.path)


def _entries(folder: Path | str, limit: int | None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, limit))
    except OSError:
        return []


def _entries_to_mirror(entry: os.DirEntry[str]) -> list[os.DirEntry[str]] | None:
    if not entry.is_dir(follow_symlinks=False) or entry.name == ".git":
        return None
    inside = _entries(entry.path, _MAX_FOLDER_ENTRIES + 1)
    is_environment = any(each.name in ("pyvenv.cfg", "conda-meta") for each in inside)
    return None if is_environment or len(inside) > _MAX_FOLDER_ENTRIES else inside


def _is_lock(entry: os.DirEntry[str]) -> bool:
    is_named_so = entry.name.endswith(".lock") and entry.is_file(follow_symlinks=False)
    return is_named_so and not entry.stat().st_size


def _is_source(entry: os.DirEntry[str]) -> bool:
    """Python follows a linked script to its real folder, and imports from there."""
    is_python = entry.name.endswith(".py") and entry.is_file(follow_symlinks=False)
    return is_python and os.access(entry.path, os.R_OK)


def _is_log(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file(follow_symlinks=False) or not os.access(entry.path, os.R_OK):
        return False
    size_bytes = entry.stat().st_size
    return not size_bytes or (
        size_bytes <= _MAX_COPIED_BYTES and Path(entry.name).suffix in _LOG_SUFFIXES
    )
