"""Copies a workload under names that give nothing away, runs it, and reads its own timing."""

import ast
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.schema import Report
from stoker.evals.cases import FOLDER, Case
from stoker.evals.suite import CannotRun
from stoker.tools.errors import StokerError
from stoker.tools.probe.facts import quota_cores

SCRIPT = "train.py"
_MARKS = ("# culprit", "# second culprit")
_Scope = ast.Module | ast.ClassDef | ast.FunctionDef
STOKER = (sys.executable, "-m", "stoker.advisor.cli.main")
_GRACE_S = 20


@dataclass(frozen=True)
class Job:
    """A disguised copy of a workload, with the lines that are to blame."""

    case: Case
    # The script, and the modules beside it that it imports.
    files: dict[str, str]
    # For each planted cause, its lines in the script. None are marked where no line is to blame.
    culprit_lines: dict[str, set[int]]
    # What the script's functions, classes and variables are called in the copy.
    names: dict[str, str]
    libraries: set[str]

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        for name, text in self.files.items():
            (folder / name).write_text(text)
        return folder

    def check_machine(self) -> None:
        for library in sorted(self.libraries):
            if not _is_installed(library):
                raise CannotRun(f"It needs {library}, which is not installed beside Stoker.")
        quota = quota_cores(Path("/proc/self/cgroup").read_text())
        if min(len(os.sched_getaffinity(0)), quota or 2) < 2:
            raise CannotRun("Its label needs two cores, and Stoker may use fewer.")
        if self.case.launcher and not shutil.which(self.case.launcher[0]):
            raise CannotRun(f"It needs the program {self.case.launcher[0]}.")

    @property
    def command(self) -> list[str]:
        launcher = list(self.case.launcher)
        if "--cpu-list" in launcher:  # a container's cores need not start at 0
            cores, place = sorted(os.sched_getaffinity(0)), launcher.index("--cpu-list") + 1
            launcher[place] = ",".join(str(cores[int(n)]) for n in launcher[place].split(","))
        return [*launcher, *self.case.python_command(SCRIPT)]


def edited(workload: str, edits: Iterable[tuple[str, str]]) -> str:
    """Returns a workload's source, with each old text replaced by the new."""
    source = _source(workload)
    for old, new in edits:
        if source.count(old) != 1:
            raise ValueError(f"{workload} must hold {old!r} exactly once.")
        source = source.replace(old, new)
    return source


def disguise(case: Case) -> Job:
    """Returns the case's job, without the comments and names that would give its fault away."""
    source = edited(case.workload, case.edits)
    files: dict[str, str] = {}
    libraries: set[str] = set()
    tree = _stripped(source, files, libraries)
    names = _rename(tree)
    files[SCRIPT] = ast.unparse(tree) + "\n"
    lines = source.splitlines()
    culprit_lines: dict[str, set[int]] = {cause: set() for cause in case.causes}
    for old_node, new_node in zip(ast.walk(tree), ast.walk(ast.parse(files[SCRIPT])), strict=True):
        if isinstance(old_node, ast.stmt | ast.expr) and isinstance(new_node, ast.stmt | ast.expr):
            for cause, mark in zip(case.causes, _MARKS, strict=False):
                if lines[old_node.lineno - 1].endswith(mark):
                    culprit_lines[cause].add(new_node.lineno)
    return Job(case, files, culprit_lines, names, libraries)


def _source(workload: str) -> str:
    return (FOLDER / "workloads" / f"{workload}.py").read_text()


def _stripped(source: str, files: dict[str, str], libraries: set[str]) -> ast.Module:
    """Returns the tree without docstrings, and adds its imports to `files` and `libraries`."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, _Scope) and ast.get_docstring(node) is not None:
            node.body[:1] = [] if node.body[1:] else [ast.copy_location(ast.Pass(), node.body[0])]
        elif isinstance(node, ast.Import):
            libraries.update(_library(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            libraries.add(_library(node.module))
        elif isinstance(node, ast.ImportFrom) and node.module:
            node.level = 0
            helper_files, helper_libraries = _helper(node.module)
            files.update(helper_files)
            libraries.update(helper_libraries)
    libraries -= sys.stdlib_module_names
    return tree


@cache
def _helper(name: str) -> tuple[dict[str, str], set[str]]:
    """Returns the stripped files and the libraries that importing a shared module brings."""
    files: dict[str, str] = {}
    libraries: set[str] = set()
    tree = _stripped(_source(name), files, libraries)
    return files | {f"{name}.py": ast.unparse(tree) + "\n"}, libraries


def _rename(tree: ast.Module) -> dict[str, str]:
    """Renames all but attributes and parameters, and returns each new name by the old one."""
    nodes = list(ast.walk(tree))
    kept = {node.arg for node in nodes if isinstance(node, ast.arg)}
    kept |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    kept |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    members = {id(each) for node in nodes if isinstance(node, ast.ClassDef) for each in node.body}
    names: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in kept:
            names.setdefault(node.id, f"value{len(names)}")
        elif isinstance(node, ast.ClassDef | ast.FunctionDef) and id(node) not in members:
            stem = "Part" if isinstance(node, ast.ClassDef) else "part"
            node.name = names.setdefault(node.name, f"{stem}{len(names)}")
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):  # one that shares a function's name
            node.arg = names.get(node.arg, node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]
    return names


def _library(module: str) -> str:
    top, *rest = module.split(".")
    return ".".join([top, *rest[:1]]) if top == "nvidia" else top


def _is_installed(library: str) -> bool:
    try:
        return importlib.util.find_spec(library) is not None
    except ModuleNotFoundError:  # its parent package is missing too
        return False


class Timing(msgspec.Struct, frozen=True):
    """The line that a workload prints as it ends."""

    wait_share: float
    step_ms: float
    host_share: float | None = None
    samples: list[float] = []


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def timings(self) -> list[Timing]:
        """The timing that each rank printed."""
        # Ranks may print at once, and so share a line.
        lines = self.stdout.replace("}{", "}\n{").splitlines()
        return [
            msgspec.json.decode(line, type=Timing)
            for line in lines
            if line.startswith('{"wait_share"')
        ]


def execute(
    words: Sequence[str],
    folder: Path,
    context: Context,
    *,
    limit_s: float = 90,
    job_seconds: float | None = None,
    until: str | None = None,
) -> Finished:
    """Runs a command in `folder`, with XDG folders beside it, stopping it if it prints `until`."""
    variables = {name: value for name, value in os.environ.items() if name != "WORKLOAD_SECONDS"}
    for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
        variables[f"XDG_{kind}_HOME"] = str(folder.parent / kind.lower())
    if job_seconds:
        variables["WORKLOAD_SECONDS"] = str(job_seconds)
    deadline_s = time.monotonic() + limit_s
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            while process.poll() is None and time.monotonic() < deadline_s:
                if context.cancelled.wait(0.05) or (
                    until and until in _read_whole(stderr.fileno())
                ):
                    break
        finally:
            end_group(process)
        return Finished(
            process.returncode, _read_whole(stdout.fileno()), _read_whole(stderr.fileno())
        )


def report_of(
    words: Sequence[str], job: Job, folder: Path, context: Context, budget_s: int
) -> tuple[Report, str]:
    """Runs a command that makes trials of a job, and returns its report and what it printed."""
    path = folder.parent / "report.json"
    options = ["--full", "--json", str(path), "--budget", str(budget_s)]
    line = [*STOKER, *words, *options, "--", *job.command]
    run = execute(line, folder, context, limit_s=2 * budget_s, job_seconds=10 * budget_s)
    if not path.exists():
        raise StokerError(f"stoker {words[0]} gave no report: {run.stderr[-1500:]}")
    return msgspec.json.decode(path.read_bytes(), type=Report), run.stdout


def _read_whole(descriptor: int) -> str:
    """Returns a file's text without moving the offset, which its writer shares."""
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Stops a process that leads its own session, and all that it started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)
    process.wait()
