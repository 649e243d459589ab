"""Lists the files to read at the paths that the user gave."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stoker.tools.encoding import encodable
from stoker.tools.errors import StokerError
from stoker.tools.probe import FAULT_NOTE, LIBRARY_NOTE, PYTHON_NOTE
from stoker.tools.probe.output import CONTROL_FILE
from stoker.tools.readers.content import MAX_LOG_CHARS, as_text, check_size
from stoker.tools.readers.logs.fields import Role, role_of
from stoker.tools.readers.logs.table import split_csv
from stoker.tools.readers.timelines import XPLANE_SUFFIXES
from stoker.tools.walk import is_folder, walk

MAX_FILES = 20_000
MAX_DEPTH = 4
STDIN = "standard input"

# A folder's source code is its project's. The rest are the probe's working files.
_PASSED_OVER_SUFFIXES = (".py", ".pyc", ".md", ".pulse", ".live", ".stack", ".partial")
_PASSED_OVER_NAMES = (PYTHON_NOTE, LIBRARY_NOTE, FAULT_NOTE, CONTROL_FILE)

_STEP_ROLES = {Role.STEP, Role.PLAIN_TIME, Role.WORK}


class Entry(NamedTuple):
    path: Path
    name: str
    in_folder: bool = False


def entries_of(name: str, spool: Path) -> list[Entry]:
    """Returns the files at a path. A pipe, which can be read only once, is copied to `spool`."""
    path = Path(os.path.expanduser(name))
    try:
        if name == "-":
            return [_spooled(sys.stdin.buffer, spool, STDIN)]
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            return list(_in_folder(path))
        if stat.S_ISFIFO(mode):
            # A pipe without a writer then reads as empty, where it would block for ever.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(descriptor, True)
            with open(descriptor, "rb") as pipe:
                return [_spooled(pipe, spool, name)]
    except OSError as error:
        raise StokerError(f"Cannot read {name}: {error.strerror}.") from error
    except ValueError as error:
        raise StokerError(f"Cannot read {name}: no file can have that name.") from error
    if not stat.S_ISREG(mode):
        raise StokerError(f"{name} is a device or a socket, not a file.")
    return [Entry(path, encodable(str(path)))]


def _spooled(stream: BinaryIO, spool: Path, name: str) -> Entry:
    if stream.isatty():
        raise StokerError(f"Nothing is piped to {name}. Try: nvidia-smi | stoker analyze -")
    with spool.open("wb") as copy:
        while piece := stream.read(2**20):
            copy.write(piece)
            check_size(copy.tell(), name)
    return Entry(spool, name)


def _in_folder(top: Path) -> Iterator[Entry]:
    count = 0
    # A batch is then a whole folder, unless that is refused below.
    for prefix, entries, to_enter in walk(top, "by_name", batch_entries=MAX_FILES + 1):
        subfolders = {each.name: each for each in entries if is_folder(each, follow_links=True)}
        names = [each.name for each in entries if each.name not in subfolders]
        if "watch" in names and {"probe", "recordings"} <= subfolders.keys():
            subfolders, names = {"recordings": subfolders["recordings"]}, []  # an exported probe
        levels = Path(prefix).parts
        # TensorBoard keeps a profile in plugins/profile/TIME, below a run's own folder.
        deep = len(levels) >= MAX_DEPTH and "plugins" not in levels[-2:]
        count += len(names) + len(subfolders)
        to_enter += [
            name
            for name, each in subfolders.items()
            if name[0] != "." and (not deep or name == "plugins") and not each.is_symlink()
        ]
        if count > MAX_FILES:
            raise StokerError(
                f"{top} holds over {MAX_FILES:,} files. Name the profiler's own folder, or if "
                "this is a data set, use `stoker dataset`."
            )
        for name in sorted(_without_tensorboards(top / prefix, names)):
            path = top / prefix / name
            is_passed_over = name in _PASSED_OVER_NAMES or name.endswith(_PASSED_OVER_SUFFIXES)
            if name[0] != "." and not is_passed_over and path.is_file():
                yield Entry(path, encodable(str(path)), in_folder=True)


def _without_tensorboards(folder: Path, names: list[str]) -> list[str]:
    """Leaves out TensorBoard's digests, which only repeat a profile."""
    profiles = [name for name in names if name.endswith(XPLANE_SUFFIXES)]
    if profiles and folder.absolute().parent.match("plugins/profile"):
        return profiles
    return [name for name in names if not name.endswith(".profile-empty")]


def with_exports_joined(entries: list[Entry], spool: Path) -> list[Entry]:
    """Joins a tracker's export of step times to its export of waits, if there is one of each."""
    roles = {each: _roles(each.path) for each in entries if each.name.lower().endswith(".csv")}
    steps = [each for each, own in roles.items() if own & _STEP_ROLES and Role.WAIT not in own]
    waits = [each for each, own in roles.items() if Role.WAIT in own and not own & _STEP_ROLES]
    if not len(steps) == len(waits) == 1:
        return entries
    texts = [as_text(each.path.read_bytes()) for each in steps + waits]
    tables = [split_csv([*filter(None, text.splitlines())]) for text in texts]
    if tables[0][0] != tables[1][0]:
        if not all(header and role_of(header[0]) is Role.COUNTER for header, _ in tables):
            return entries
        texts = ["key\tstep\tvalue"] + [
            f"{name}\t{record[0]}\t{cell}"
            for header, records in tables
            for record in records
            for name, cell in zip(header[1:], record[1:], strict=True)
        ]
    spool.write_text("\n".join(texts), "utf-8")
    joined = Entry(spool, f"{steps[0].name} + {waits[0].name}")
    return [joined, *(each for each in entries if each not in steps + waits)]


def _roles(path: Path) -> set[Role | None]:
    """Returns the roles of a CSV's headings and first row, which may name a lone value."""
    try:
        with path.open("rb") as file:
            head = file.read(4000) if path.stat().st_size < MAX_LOG_CHARS / 8 else b""
    except OSError:
        return set()  # reading it says why
    header, records = split_csv([*filter(None, as_text(head).splitlines())])
    return set(map(role_of, header + next(records, [])))
