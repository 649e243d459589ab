"""Copies a workload under names that give nothing away."""

import ast
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker.evals.cases import FOLDER, Case
from stoker.evals.suite import CannotRun
from stoker.tools.probe.facts import quota_cores

SCRIPT = "train.py"
_MARKS = ("# culprit", "# second culprit")
_Scope = ast.Module | ast.ClassDef | ast.FunctionDef


@dataclass(frozen=True)
class Job:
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
    """Its source, with each old text replaced by the new."""
    source = _source(workload)
    for old, new in edits:
        if source.count(old) != 1:
            raise ValueError(f"{workload} must hold {old!r} exactly once.")
        source = source.replace(old, new)
    return source


def disguise(case: Case) -> Job:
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
    """Without docstrings or comments. What it imports is added to `files` and `libraries`."""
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
            module = _stripped(_source(node.module), files, libraries)
            files[f"{node.module}.py"] = ast.unparse(module) + "\n"
    libraries -= sys.stdlib_module_names
    return tree


def _rename(tree: ast.Module) -> dict[str, str]:
    """All that the script names, but for attributes and parameters, which callers spell out."""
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
