"""Has the kernel keep a command's writes from the user's files, then becomes that command.

    python -I -S confine.py overlay|landlock WRITABLE PLAN COMMAND...

WRITABLE is the one folder whose changes outlast the command; the folder around it is read-only.
PLAN is a JSON file with the arguments of `overlay`.
This is a script of its own, as only a process without threads may enter a user namespace.
"""

import ctypes
import json
import os
import signal
import struct
import sys
from contextlib import suppress

FAILED = 125

_libc = ctypes.CDLL(None, use_errno=True)
# These calls have the same numbers on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_MS_BIND, _MS_RECURSIVE, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
# Jobs write nothing here, so these stay read-only and out of an overlay's way.
_SYSTEM = {"bin", "boot", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "snap", "sys", "usr"}
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(number: int, *args: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *args)]
    return _checked(_libc.syscall(*words))


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*words, ctypes.c_ulong(flags), options.encode()))


def _set_read_only(path: str, read_only: bool) -> None:
    """Making read-only goes all the way down; making writable does not."""
    change = struct.pack("4Q", read_only, not read_only, 0, 0)
    flags = _AT_RECURSIVE if read_only else 0
    _call(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, change, len(change))


def _hold(path: str) -> str:
    """A name for what `path` is now, which stays good when something is mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _enter_namespace() -> None:
    if _libc.unshare(_NEW_MOUNTS) == 0:
        return
    user, group = os.getuid(), os.getgid()
    _checked(_libc.unshare(_NEW_USER | _NEW_MOUNTS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


class _Overlays:
    """Changes go to memory, and vanish with the last process of the command."""

    def __init__(self, mounts: dict[str, bool]) -> None:
        self._mounts = mounts
        self._count = 0

    def lay(self, path: str, lower: str, memory: str) -> None:
        self._count += 1
        upper, work = f"{memory}/upper{self._count}", f"{memory}/work{self._count}"
        os.mkdir(upper)
        os.mkdir(work)
        os.chmod(upper, os.stat(lower).st_mode)
        layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
        try:
            _mount("overlay", path, "overlay", options=f"{layers},index=off,redirect_dir=on")
        except PermissionError:  # in a user namespace
            _mount("overlay", path, "overlay", options=f"{layers},userxattr")

    def cover(self, path: str, memory: str) -> None:
        """An overlay hides the mounts below it. What cannot be covered stays read-only."""
        if not bears_overlay(path, self._mounts):
            return
        with suppress(OSError):
            if not self.has_mounts_below(path):
                self.lay(path, _hold(path), memory)
                return
            for entry in list(os.scandir(path)):
                if entry.is_dir(follow_symlinks=False):
                    self.cover(entry.path, memory)

    def has_mounts_below(self, path: str) -> bool:
        return any(point.startswith(os.path.join(path, "")) for point in self._mounts)


def bears_overlay(path: str, mounts: dict[str, bool]) -> bool:
    """`mounts` says for each mount point whether its file system is known to bear an overlay."""
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    return mounts.get(path, False)


def overlay(
    writable: str,
    room_bytes: int,
    mounts: dict[str, bool],
    sockets: list[str],
    files: dict[str, str | None],
) -> None:
    """Lays overlays on every folder that a job may write, and puts `files` into them.

    `sockets` are allowed servers' Unix sockets, which an overlay would cut off. Each file's bytes
    are given as Latin-1.
    """
    cwd = os.getcwd()
    overlays = _Overlays(mounts)
    if not bears_overlay(cwd, mounts):
        raise OSError(0, "the working folder's file system is not known to bear one")
    _enter_namespace()
    if overlays.has_mounts_below(cwd):
        raise OSError(0, "the working folder has other mounts below it")
    _mount("", "/", flags=_MS_RECURSIVE | _MS_PRIVATE)
    _set_read_only("/", True)
    _set_read_only("/proc", False)
    around = os.path.dirname(writable)
    real = {path: _hold(path) for path in (cwd, around, writable, "/dev/shm", *sockets)}
    shm = os.statvfs("/dev/shm")
    memories = []
    for size_bytes in (room_bytes, max(shm.f_bavail * shm.f_frsize, 1)):
        _mount("tmpfs", writable, "tmpfs", options=f"size={size_bytes}")
        memories.append(_hold(writable))
    for entry in list(os.scandir("/")):
        if entry.name not in _SYSTEM and entry.is_dir(follow_symlinks=False):
            overlays.cover(entry.path, memories[0])
    overlays.lay("/dev/shm", real["/dev/shm"], memories[1])
    # A user namespace cannot write below a folder that another user owns, as /scratch may be.
    overlays.lay(cwd, real[cwd], memories[0])
    for path in (around, writable, *sockets):
        _mount(real[path], path, flags=_MS_BIND)
    _set_read_only(writable, False)
    os.chdir(cwd)
    for path, text in files.items():
        replace_file(path, None if text is None else text.encode("latin-1"))


def replace_file(path: str, content: bytes | None) -> None:
    """Puts a new file of the same mode in the place of a file or a link, or only removes that."""
    mode = os.stat(path).st_mode if os.path.exists(path) else 0o644
    with suppress(FileNotFoundError):
        os.unlink(path)
    if content is not None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)


def landlock_version() -> int:
    try:
        return _call(_LANDLOCK_CREATE, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def landlock(writable: str, **_: object) -> None:
    version = landlock_version()
    contents = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = contents | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    rules = _call(_LANDLOCK_CREATE, struct.pack("Q", everything), 8, 0)
    allowed = {writable: everything, "/dev/shm": everything, "/dev": contents, "/proc": contents}
    for path, access in allowed.items():
        _call(_LANDLOCK_ADD, rules, 1, struct.pack("=Qi", access, os.open(path, os.O_PATH)), 0)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _call(_LANDLOCK_RESTRICT, rules, 0)


def main(method: str, writable: str, plan: str, *command: str) -> None:
    try:
        with open(plan, "rb") as file:
            (overlay if method == "overlay" else landlock)(writable, **json.load(file))
    except (OSError, AttributeError) as error:
        print(getattr(error, "strerror", "this is not Linux"), file=sys.stderr)
        sys.exit(FAILED)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
