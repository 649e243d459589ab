"""Turns a user's command into one that cannot change their files or their services."""

import errno
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stoker.tools.errors import AllowanceNeeded, StokerError, UsageError
from stoker.tools.evidence.step_logs import LogRequest
from stoker.tools.evidence.trials import Isolation, Target
from stoker.tools.job.command import Command, LaunchError
from stoker.tools.job.host import available_memory_bytes
from stoker.tools.probe import TRIAL_VARIABLE
from stoker.tools.probe.trial import RULES_FILE
from stoker.tools.probe.trial.guards import REFUSAL_FILE
from stoker.tools.storage.mounts import kind_of, read_mounts
from stoker.tools.trials import confine, gate
from stoker.tools.trials.caches import caches_to_shadow, keep_compiled
from stoker.tools.trials.shadow import build_shadows, put_files, shadow_of

SEVERAL_NODES = (
    "Trials work on one node, and this job spans several. Run it with --nnodes 1 and the same "
    "ranks for each node: a fix carries over. `stoker run` watches any number of nodes."
)

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A daemon starts their work, outside any sandbox of ours.
_ELSEWHERE = {"srun", "sbatch", "salloc", "docker", "podman", "kubectl", "ssh", "pdsh", "qsub"}
_NODE_COUNT = re.compile(r"--(?:nnodes|num[-_]nodes|num[-_]machines)[= ](?:\d+:)?(\d+)")
_FIRST_WHOLE_LANDLOCK = 3
# Under an overlay, parallel file systems such as GPFS give stale handles, or panic the kernel.
_BEAR_OVERLAYS = ("local", "overlay", "memory", "nfs")
_KEPT = "kept"
# What running programs share in /dev/shm, as opposed to data that a user has put there.
_RUNTIME_FILE = re.compile(r"sem\.|torch_|nccl-|cuda|__KMP_|psm_|pym-|ucx_|nvidia|\.")
_BINDS = "import socket; socket.socket(socket.AF_UNIX).bind('')"
_REFUSALS = {
    "escaped": "Part of the job is started by a daemon, outside the sandbox, so it was stopped. "
    "Run `stoker tune` inside the allocation or container.",
    "server": "The job was stopped before it reached the server at {}, which trials could change. "
    "If it only reads there, add: --allow-server {}\nFor a store with many addresses, such as a "
    "cloud bucket, --allow-remote allows every server.",
    "kafka": "The job imports {}. A trial's consumer would commit your group past records that "
    "no saved model trained on. Give it a spare group.id, then allow it with --allow-remote.",
    "request": "The job was about to send {} to a service, which the sandbox does not cover. If "
    "that is harmless, allow it with --allow-remote.",
    "program": "The job was about to run {}, which can write where the sandbox does not reach. If "
    "that is harmless, allow it with --allow-remote.",
    "upload": "The job was stopped before it sent {} to a service. Turn its uploads off, or make "
    "them rarer, for the tuning.",
}


class _Rules(msgspec.Struct):
    """As tools/probe/trial reads them."""

    target: Target | None
    log: LogRequest | None
    skipped_batches: int
    allow_remote: bool
    canary: str | None
    writable: list[str]
    shadows: str


@dataclass(frozen=True)
class Sandbox:
    command: Command
    isolation: Isolation
    allow_remote: bool
    scratch: Path
    # HOST:PORT, or a Unix socket's path.
    servers: tuple[str, ...] = ()
    # What the job sees in place of these files, by their real paths. None is no file.
    files: Mapping[Path, bytes | None] = field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        command: Command,
        wanted: Isolation | None,
        allow_remote: bool,
        scratch: Path,
        servers: tuple[str, ...] = (),
    ) -> "Sandbox":
        """Weaker protection than the kernel's whole must be asked for by name."""
        _check_command(command)
        methods: list[Isolation] = [wanted] if wanted else ["overlay"]
        if not wanted and not _not_covered("landlock"):
            methods.append("landlock")
        problems = []
        for method in methods:
            sandbox = cls(command, method, allow_remote, scratch.resolve(), servers)
            sandbox.folder.mkdir(parents=True, exist_ok=True)
            if problem := _why_it_fails(sandbox._gated([sys.executable, "-ISc", _BINDS]), command):
                raise StokerError(
                    f"The kernel cannot keep a trial from servers here ({problem}). "
                    "If the job changes none, add --allow-remote."
                )
            if not (problem := _why_it_fails(sandbox._confined(["true"]), command)):
                return sandbox
            problems.append(f"{method}: {problem}")
        weaker: Isolation = "landlock" if confine.landlock_version() else "none"
        if weaker == wanted:
            weaker = "none"
        raise StokerError(
            f"The kernel cannot keep a trial from your files here ({'; '.join(problems)}). "
            f"To go on with less, add --isolation {weaker}. {' '.join(_not_covered(weaker))}"
        )

    @property
    def folder(self) -> Path:
        """Where the probe writes."""
        return self._inside / "recording"

    @property
    def not_covered(self) -> list[str]:
        reached = "every server" if self.allow_remote else ", ".join(self.servers)
        gap = f"Trials could reach {reached}, where only Python's HTTP uploads were stopped."
        return [*_not_covered(self.isolation), *([gap] if reached else [])]

    def prepare(
        self, target: Target | None = None, skipped_batches: int = 0, log: LogRequest | None = None
    ) -> Command:
        """Empties the sandbox, and returns the command that starts the job in it."""
        for folder in self._inside.iterdir():
            if folder.name != _KEPT:
                shutil.rmtree(folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        rules = _Rules(
            target=target,
            log=log,
            skipped_batches=skipped_batches,
            allow_remote=self.allow_remote,
            canary=None if self.isolation == "none" else self._canary(),
            writable=[str(self._inside), "/dev", "/proc"],
            shadows=str(self._shadows),
        )
        (self.folder / RULES_FILE).write_bytes(msgspec.json.encode(rules))
        variables = {**self.command.variables, **_TRACKERS_OFF, TRIAL_VARIABLE: "1"}
        if "MLFLOW_TRACKING_URI" in {**os.environ, **variables}:
            variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{self.folder}/mlflow.db"
        cwd, moved = self._writable_places()
        words = self.command.words
        if cwd != self.command.cwd:
            words = [words[0], *(self._in_shadow(word, ".py") for word in words[1:])]
        return Command(self._confined(self._gated(words)), cwd, variables | moved)

    def path_in_trial(self, path: Path) -> Path:
        """Returns the path at which a trial finds one of `files`."""
        return path if self.isolation == "overlay" else shadow_of(path, self._shadows)

    def _in_shadow(self, word: str, suffix: str = "") -> str:
        """Turns a full path to the job's code into that of its copy, and leaves other words."""
        path = Path(os.path.realpath(word))
        is_code = os.path.isabs(word) and word.endswith(suffix)
        is_inside = is_code and path.is_relative_to(self.command.cwd.resolve())
        return str(shadow_of(path, self._shadows)) if is_inside else word

    def _writable_places(self) -> tuple[Path, dict[str, str]]:
        """Shadows the folders that no overlay covers. Returns the working one, and variables."""
        mounts = _mounts() if self.isolation == "overlay" else {}
        variables, cwd = {**os.environ, **self.command.variables}, self.command.cwd

        def is_covered(path: Path) -> bool:
            return confine.bears_overlay(os.path.realpath(path), mounts)

        named, folders = caches_to_shadow(variables, cwd, is_covered)
        moved = keep_compiled(variables, cwd, self._inside / _KEPT)
        if not is_covered(Path(variables.get("TMPDIR", "/tmp"))):
            (self._inside / "tmp").mkdir(exist_ok=True)
            moved["TMPDIR"] = str(self._inside / "tmp")
        if not is_covered(cwd):
            named["PWD"] = cwd.resolve()
            folders.insert(0, cwd.resolve())
            if paths := variables.get("PYTHONPATH"):
                moved["PYTHONPATH"] = os.pathsep.join(map(self._in_shadow, paths.split(os.pathsep)))
        build_shadows(folders, self._shadows)
        if self.isolation != "overlay":
            put_files(self.files, self._shadows)
        moved |= {name: str(shadow_of(path, self._shadows)) for name, path in named.items()}
        return Path(moved.get("PWD", cwd)), moved

    def with_real_paths(self, content: bytes) -> bytes:
        """For JSON that names files as the job saw them."""
        return content.replace(msgspec.json.encode(str(self._shadows))[1:-1], b"")

    def refusal(self) -> str | None:
        """Why the launch was ended before a write, if it was. Raises if no other may follow."""
        path = self.folder / REFUSAL_FILE
        kind, _, subject = (path.read_text() if path.exists() else "").partition(" ")
        servers = ",".join([*self.servers, subject])
        message = _REFUSALS[kind].format(subject, shlex.quote(servers)) if kind else None
        if message and kind == "escaped":
            raise StokerError(message)
        if message and kind in ("server", "kafka"):
            name, value = ("allow_server", servers) if kind == "server" else ("allow_remote", True)
            raise AllowanceNeeded(message, {name: value})
        return message

    @property
    def _inside(self) -> Path:
        return self.scratch / "inside"

    @property
    def _shadows(self) -> Path:
        return self._inside / "shadow"

    def _canary(self) -> str:
        path = self.scratch / "canary"
        path.touch()
        return str(path)

    def _confined(self, words: list[str]) -> list[str]:
        if self.isolation == "none":
            return words
        sockets = [os.path.realpath(each) for each in self.servers if each.startswith("/")]
        room_bytes = available_memory_bytes(os.getpid()) // 2
        plan = self.scratch / "overlay.json"
        files = {
            str(path): None if content is None else content.decode("latin-1")
            for path, content in self.files.items()
        }
        plan.write_text(
            json.dumps(
                {"room_bytes": room_bytes, "mounts": _mounts(), "sockets": sockets, "files": files}
            )
        )
        script = [sys.executable, "-I", "-S", confine.__file__]
        return [*script, self.isolation, str(self._inside), str(plan), *words]

    def _gated(self, words: list[str]) -> list[str]:
        if self.allow_remote:
            return words
        addresses = json.dumps([each for server in self.servers for each in _addresses(server)])
        return [sys.executable, "-I", "-S", gate.__file__, str(self.folder), addresses, *words]


def _mounts() -> dict[str, bool]:
    return {line.point: kind_of(line) in _BEAR_OVERLAYS for line in read_mounts()}


def _addresses(server: str) -> Iterator[str]:
    """Yields each address of an allowed server, as the gate spells it."""
    host, _, port = server.rpartition(":")
    try:
        if server.startswith(("/", "@")):
            yield os.path.realpath(server, strict=True) if server[0] == "/" else server
            return
        for *_, (address, *_) in socket.getaddrinfo(host.strip("[]"), int(port)):
            yield f"[{address}]:{port}" if ":" in str(address) else f"{address}:{port}"
    except (OSError, ValueError, OverflowError) as error:
        raise UsageError(
            f"Cannot find the server {server}. --allow-server takes HOST:PORT or the full path of "
            "a Unix socket, with commas between several."
        ) from error


def _why_it_fails(words: list[str], job: Command) -> str | None:
    try:
        tried = subprocess.run(words, cwd=job.cwd, capture_output=True, timeout=20)
    except subprocess.TimeoutExpired:
        return "it does not answer"
    last_line = os.fsdecode(tried.stderr).strip().rpartition("\n")[2]
    return (last_line or "it failed") if tried.returncode else None


def _not_covered(isolation: Isolation) -> list[str]:
    if isolation == "none":
        return [
            "Without isolation, only Python's own file calls, torch.save and safetensors are kept "
            "from your files: other native code and shell commands can still change them."
        ]
    if isolation == "overlay":
        return []
    gaps = []
    if staged := [name for name in os.listdir("/dev/shm") if not _RUNTIME_FILE.match(name)]:
        gaps.append(f"Landlock leaves /dev/shm/{staged[0]} and its neighbours open to the job.")
    if confine.landlock_version() < _FIRST_WHOLE_LANDLOCK:
        gaps.append("This kernel's Landlock cannot stop truncate() from shortening a file.")
    return gaps


def _check_command(command: Command) -> None:
    program = os.path.basename(command.words[0])
    if program in _ELSEWHERE:
        raise UsageError(
            f"{program} starts the job where a trial cannot be kept from your files. Put Stoker "
            f"inside it, on one node: {program} ... stoker tune -- python train.py"
        )
    variables = {**os.environ, **command.variables}
    counts = _NODE_COUNT.findall(" ".join(command.words))
    counts += [variables.get(name, "") for name in ("PET_NNODES", "SLURM_STEP_NUM_NODES")]
    if any(count.isdigit() and int(count) > 1 for count in counts):
        raise UsageError(SEVERAL_NODES)
    name = str(command.cwd / command.words[0]) if os.sep in command.words[0] else command.words[0]
    if not shutil.which(name, path=variables.get("PATH")):
        code = errno.EACCES if os.path.exists(name) else errno.ENOENT
        raise LaunchError(command, OSError(code, os.strerror(code)))
