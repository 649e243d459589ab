"""Stops the writes that the kernel cannot see: HTTP's, and any where it confines nothing.

No write is ever faked. It fails, or the launch ends before it.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import sys
from _thread import get_native_id
from types import ModuleType

from ..imports import when_imported

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any, NoReturn

REFUSAL_FILE = "refused"

# A request that is no plain read: by its method, or as it goes on in another protocol.
_NO_READ = (
    rb"(?s)(?:POST|PUT|DELETE|PATCH|MKCOL|MOVE|COPY|PROPPATCH|PURGE|CONNECT) "
    rb"|GET .*\n(?i:upgrade):"
)
_HTTP_CLIENT = r"/(http/client\.py|urllib3/|httpcore\d*/|aiohttp/|aiohappyeyeballs/)"
_SOCKET_LAYERS = ("socket", "ssl", "asyncio")
_TRANSFER_PROGRAMS = {
    "aws",
    "azcopy",
    "curl",
    "gcloud",
    "gsutil",
    "hdfs",
    "rclone",
    "s3cmd",
    "s5cmd",
    "scp",
    "ssh",
}
# Reading moves a group's offsets, even at a broker on this machine.
_KAFKA_CLIENTS = ("aiokafka", "confluent_kafka", "kafka")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events that change a name, with the places of their paths among the arguments.
_CHANGES = {
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}
# These write from native code, which raises no audit event.
_NATIVE_SAVERS = {"torch": "save", "safetensors.torch": "save_file"}


def install(folder: str, rules: dict[str, Any]) -> None:
    if rules["canary"] and _can_write(rules["canary"]):
        _refuse(folder, "escaped", "")
    network = _Network(folder, rules["allow_remote"])
    when_imported(("socket", "ssl"), network.patch)
    when_imported(("asyncio.selector_events",), network.patch_asyncio)
    if not rules["allow_remote"]:
        when_imported(("subprocess",), network.patch_programs)
        _before(os, "system", network.check_program)
        when_imported(_KAFKA_CLIENTS, lambda module: _refuse(folder, "kafka", module.__name__))
    if not rules["canary"]:
        files = _Files(rules["writable"])
        sys.addaudithook(files.audit)
        when_imported(_NATIVE_SAVERS, files.patch_saver)


def _refuse(folder: str, kind: str, subject: str) -> NoReturn:
    with open(os.path.join(folder, REFUSAL_FILE), "w", encoding="utf-8") as note:
        note.write(f"{kind} {subject}")
    if kind != "escaped":  # otherwise the process group is not the job's
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _can_write(path: str) -> bool:
    """Returns whether the file opens for writing.

    The canary opens only for a process that a daemon, such as Slurm's, started outside.
    """
    try:
        os.close(os.open(path, os.O_WRONLY))
    except OSError:
        return False
    return True


def _before(owner: Any, name: str, check: Any) -> None:
    original = getattr(owner, name)

    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, checked)


class _Network:
    def __init__(self, folder: str, allow_remote: bool) -> None:
        self._folder = folder
        self._allow_remote = allow_remote

    def patch(self, module: ModuleType) -> None:
        if module.__name__ == "ssl":
            _before(module.SSLSocket, "send", self._check_request)
            _before(module.SSLObject, "write", self._check_request)
            return
        for name in ("send", "sendall"):
            _before(module.socket, name, self._check_request)
        if not self._allow_remote:
            self._vouch_for_http(module.socket)

    def patch_asyncio(self, module: ModuleType) -> None:
        """Sends writelines() through write().

        From Python 3.12, writelines() sends by a call that is not checked.
        """
        transport = module._SelectorSocketTransport
        transport.writelines = lambda sender, parts: sender.write(b"".join(parts))

    def patch_programs(self, module: ModuleType) -> None:
        _before(module.Popen, "_execute_child", lambda _, words, *__: self.check_program(words))

    def check_program(self, words: Any) -> None:
        """Ends the launch if the command names a program that transfers files.

        These can finish an upload before anyone sees their connection.
        """
        text = " ".join(map(str, words)) if isinstance(words, (list, tuple)) else str(words)
        if programs := _TRANSFER_PROGRAMS.intersection(map(os.path.basename, text.split())):
            _refuse(self._folder, "program", min(programs))

    def _vouch_for_http(self, socket_class: Any) -> None:
        """Tells tools/trials/gate.py which connections carry requests that are checked here."""
        connect = socket_class.connect

        def vouched(connection: Any, address: Any) -> Any:
            frame: Any = sys._getframe(1)
            while frame and frame.f_globals.get("__name__", "").startswith(_SOCKET_LAYERS):
                frame = frame.f_back
            if not (frame and re.search(_HTTP_CLIENT, frame.f_code.co_filename)):
                return connect(connection, address)
            note = os.path.join(self._folder, f"http-{get_native_id()}")
            os.close(os.open(note, os.O_WRONLY | os.O_CREAT))
            try:
                return connect(connection, address)
            finally:
                os.remove(note)

        socket_class.connect = vouched

    def _check_request(self, _: Any, data: Any = b"", *__: Any, **___: Any) -> None:
        head = bytes(data[:2000])
        if not re.match(_NO_READ, head):
            return
        method, target = head.decode("latin-1").split(" ")[:2]
        # Reading often starts with a POST for a token or a query; AWS asks for its token by PUT.
        only_asks = target.endswith("/api/token") or (
            method in ("GET", "POST", "CONNECT") and not re.search("upload|delete", target)
        )
        if not (self._allow_remote and only_asks):
            kind = "request" if only_asks else "upload"
            _refuse(self._folder, kind, f"{method} {target.partition('?')[0]}")


class _Files:
    def __init__(self, writable: list[str]) -> None:
        self._writable = tuple(os.path.join(place, "") for place in writable)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.truncate" or (event == "open" and args[2] & _WRITING_FLAGS):
            self._check(args[0], follow=True)
        elif event == "os.mkdir" and os.path.isdir(args[0]):
            return  # it fails by itself, and with the error that callers expect
        for place in _CHANGES.get(event, ()):
            self._check(args[place], follow=event == "os.link")

    def patch_saver(self, module: ModuleType) -> None:
        def check(_: Any = None, path: Any = None, *__: Any, **named: Any) -> None:
            self._check(named.get("f", named.get("filename", path)), follow=True)

        _before(module, _NATIVE_SAVERS[module.__name__], check)

    def _check(self, path: Any, follow: bool) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return  # a file that is already open
        path = os.fsdecode(path)
        folder, name = os.path.split(path.rstrip(os.sep))
        real = os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
        if not os.path.join(real, "").startswith(self._writable):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
