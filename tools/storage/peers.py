"""Finds the ranks that torchrun or srun started, and keeps them in step over TCP to rank 0.

Messages are JSON. Each side proves that it knows the launch's secret, which is never sent.
`multiprocessing.connection` would not do: its handshake and its reads have no time-out.
"""

import hmac
import os
import re
import secrets
import select
import socket
import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from stoker.tools.children import Cancelled
from stoker.tools.errors import StokerError, UsageError

HOST_VARIABLE, PORT_VARIABLE = "STOKER_HOST", "STOKER_PORT"
# Below the ports that Linux hands out, and below torchrun's own.
_PORTS = range(20_000, 29_000)

TOKEN_VARIABLE = "STOKER_TOKEN"
_ADVICE = f"Where nodes share no home folder, give every rank the same secret in {TOKEN_VARIABLE}."

JOIN_S = 60.0
# How much later than the others a rank may finish a step.
_LATE_S = 60.0
_POLL_S = 0.1
_GREETING_S = 5.0
_MAX_MESSAGE_BYTES = 2**20
_T = TypeVar("_T")


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1
    # Where rank 0 listens.
    host: str = "127.0.0.1"
    port: int = 0
    # The same on all ranks of one launch.
    name: str = ""


def find_launch(environ: Mapping[str, str]) -> Launch:
    """Returns this process's place among the ranks. Without a launcher, it is the only one."""
    try:
        launch = _torchrun(environ) or _srun(environ) or Launch()
        port = int(
            environ.get(PORT_VARIABLE) or _PORTS[zlib.crc32(launch.name.encode()) % len(_PORTS)]
        )
    except (KeyError, ValueError) as error:
        raise UsageError(f"The launcher's variables are incomplete or wrong: {error}.") from error
    if not (0 <= launch.rank < launch.ranks and 0 < port < 2**16):
        raise UsageError(f"There is no rank {launch.rank} of {launch.ranks}, or no port {port}.")
    return launch._replace(host=environ.get(HOST_VARIABLE) or launch.host, port=port)


def _torchrun(environ: Mapping[str, str]) -> Launch | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environ.keys():
        return None
    ranks = int(environ["WORLD_SIZE"])
    one_node = environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    return Launch(
        int(environ["RANK"]),
        ranks,
        "127.0.0.1" if one_node else environ["MASTER_ADDR"],
        name=f"{environ.get('TORCHELASTIC_RUN_ID')}:{environ.get('MASTER_PORT')}",
    )


def _srun(environ: Mapping[str, str]) -> Launch | None:
    """Returns None in an sbatch script or an interactive shell, which run alone."""
    if "SLURM_STEP_NUM_TASKS" not in environ or "SLURM_PTY_PORT" in environ:
        return None
    one_node = environ.get("SLURM_STEP_NUM_NODES") == "1"
    return Launch(
        int(environ["SLURM_PROCID"]),
        int(environ["SLURM_STEP_NUM_TASKS"]),
        "127.0.0.1" if one_node else _first_host(environ["SLURM_STEP_NODELIST"]),
        name=f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}",
    )


def _first_host(hosts: str) -> str:
    """Returns the first host of a Slurm list: gpu[03-06,09],login1 gives gpu03."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _launch_key(launch: Launch, token_file: Path) -> bytes:
    """Returns the launch's secret, from the variable or else from a file that rank 0 makes.

    The other ranks must look only once it is there, as NFS remembers a missing name.
    """
    token = os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))
    if not token:
        try:
            if not launch.rank:
                _create_token(token_file)
            token = token_file.read_bytes()
        except OSError as error:
            raise StokerError(f"Cannot use {token_file}: {error.strerror}. {_ADVICE}") from error
        if not token:
            raise StokerError(f"{token_file} is empty. Remove it, and start again.")
    return token + os.fsencode(launch.name)


def _proof(key: bytes, challenge: str, rank: int) -> bytes:
    return hmac.digest(key, f"{rank} {challenge}".encode(), "sha256")


def _create_token(token_file: Path) -> None:
    token_file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        descriptor = os.open(token_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            file.write(secrets.token_hex())


class _Message(msgspec.Struct):
    value: Any = None
    failure: str | None = None


class _Link:
    def __init__(self, connection: socket.socket, cancelled: threading.Event, rank: int) -> None:
        connection.settimeout(_LATE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.rank = connection, rank
        self._cancelled, self._pending = cancelled, b""

    def send(self, message: _Message) -> None:
        with suppress(OSError):  # the next receive tells why
            self.connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self, kind: type[_T], timeout_s: float) -> _T:
        try:
            message = msgspec.json.decode(self._line(time.monotonic() + timeout_s), type=_Message)
            if message.failure:
                raise StokerError(message.failure)
            return msgspec.convert(message.value, kind, str_keys=True)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StokerError(
                f"Rank {self.rank} left the test ({error}). See its output."
            ) from error

    def _line(self, deadline_s: float) -> bytes:
        # select() cannot take the descriptors of a thousand ranks.
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        while b"\n" not in self._pending:
            if self._cancelled.is_set():
                raise Cancelled
            if time.monotonic() > deadline_s or len(self._pending) > _MAX_MESSAGE_BYTES:
                raise TimeoutError("no answer")
            if poller.poll(_POLL_S * 1000):
                if not (received := self.connection.recv(65536)):
                    raise ConnectionError("connection closed")
                self._pending += received
        line, _, self._pending = self._pending.partition(b"\n")
        return line


class Peers:
    """The other ranks. All make the same calls in the same order. A lone rank opens no socket."""

    def __init__(self, launch: Launch, cancelled: threading.Event) -> None:
        self._launch, self._cancelled = launch, cancelled
        self._links: list[_Link] = []

    def join(self, token_file: Path) -> None:
        if self._launch.rank:
            self._connect(token_file)
        elif self._launch.ranks > 1:
            self._accept(_launch_key(self._launch, token_file))

    def gather(self, value: _T, kind: type[_T]) -> list[_T]:
        """Returns every rank's value on rank 0, and only their own on the others."""
        if self._launch.rank:
            self._links[0].send(_Message(value))
            return [value]
        return [value, *(link.receive(kind, _LATE_S) for link in self._links)]

    def broadcast(self, value: _T, kind: type[_T]) -> _T:
        """Returns rank 0's value on every rank."""
        if self._launch.rank:
            return self._links[0].receive(kind, JOIN_S + _LATE_S)
        for link in self._links:
            link.send(_Message(value))
        return value

    def barrier(self) -> None:
        self.gather(True, bool)
        self.broadcast(True, bool)

    def fail(self, error: StokerError) -> None:
        failure = f"On rank {self._launch.rank} ({socket.gethostname()}): {error}"
        for link in self._links:
            link.send(_Message(failure=failure))

    def close(self) -> None:
        for link in self._links:
            link.connection.close()

    def _accept(self, key: bytes) -> None:
        launch, deadline_s = self._launch, time.monotonic() + JOIN_S
        try:
            family, *_, address = socket.getaddrinfo(launch.host, launch.port)[0]
            with socket.create_server(address, family=family, backlog=launch.ranks) as server:
                server.settimeout(_POLL_S)
                while (came := len(self._links) + 1) < launch.ranks:
                    problem = f"Only {came} of {launch.ranks} ranks came to {address[0]}"
                    self._check_still_joining(deadline_s, problem)
                    with suppress(TimeoutError, ConnectionError):
                        self._admit(_Link(server.accept()[0], self._cancelled, 0), key)
        except OSError as error:
            raise StokerError(
                f"Rank 0 cannot listen on {launch.host}, port {launch.port}: {error.strerror}. On "
                f"every rank, set {HOST_VARIABLE} to its address or {PORT_VARIABLE} to a free port."
            ) from error
        self._links.sort(key=lambda link: link.rank)

    def _admit(self, link: _Link, key: bytes) -> None:
        link.send(_Message(challenge := secrets.token_hex()))
        with suppress(StokerError):  # whatever else finds the port is turned away
            link.rank, answer, theirs = link.receive(tuple[int, bytes, str], _GREETING_S)
            awaited = set(range(1, self._launch.ranks)) - {each.rank for each in self._links}
            if link.rank in awaited and hmac.compare_digest(
                answer, _proof(key, challenge, link.rank)
            ):
                link.send(_Message(_proof(key, theirs, 0)))
                self._links.append(link)
                return
            link.send(_Message(failure=f"Rank 0 does not know this rank's token. {_ADVICE}"))
        link.connection.close()

    def _connect(self, token_file: Path) -> None:
        launch, deadline_s = self._launch, time.monotonic() + JOIN_S
        while not self._links:
            self._check_still_joining(deadline_s, f"Rank 0 did not answer at {launch.host}")
            try:
                connection = socket.create_connection((launch.host, launch.port), _GREETING_S)
                self._links.append(link := _Link(connection, self._cancelled, 0))
            except OSError:
                time.sleep(_POLL_S)
        theirs, challenge = link.receive(str, JOIN_S), secrets.token_hex()
        key = _launch_key(launch, token_file)
        link.send(_Message((launch.rank, _proof(key, theirs, launch.rank), challenge)))
        if not hmac.compare_digest(link.receive(bytes, JOIN_S), _proof(key, challenge, 0)):
            raise StokerError(f"Another program has port {launch.port}. Set {PORT_VARIABLE}.")

    def _check_still_joining(self, deadline_s: float, problem: str) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        if time.monotonic() > deadline_s:
            raise StokerError(
                f"{problem} within {JOIN_S:g} s. Start the same command on every rank, and open "
                f"port {self._launch.port}; {HOST_VARIABLE} and {PORT_VARIABLE} name another place "
                "to meet. To test from here alone, unset WORLD_SIZE and SLURM_STEP_NUM_TASKS."
            )
