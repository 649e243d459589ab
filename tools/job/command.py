"""A user's command, and how the probe gets into it: by its environment, or as an exported copy."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from stoker.tools import probe
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.probe import FOLDER_VARIABLE, STEPS_VARIABLE

PROBE_SOURCE = Path(probe.__file__).parent
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_OPERATOR = re.compile(r"(&&?|\|[|&]?|;|<)$|[\d&]?>")
# It finds its own folder, so that it works wherever the folder is mounted or copied.
_WRAPPER = f"""#!/bin/sh
# Runs a command with Stoker's probe: ./watch python train.py
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)
export PYTHONPATH="$here/probe/boot${{PYTHONPATH:+:$PYTHONPATH}}"
folder="${{{FOLDER_VARIABLE}:-$here/recordings}}"
case "$folder" in /*) ;; *) folder="$PWD/$folder" ;; esac  # the job may change its folder
export {FOLDER_VARIABLE}="$folder"
mkdir -p "$folder"
exec "$@"
"""
_NOTEBOOK_EXTENSION = '''\
"""Stoker's probe for a notebook. Run this file with %run, then start a cell with %%stoker."""
import importlib.util
import os
import sys

from IPython import get_ipython

if "_stoker_probe" not in sys.modules:
    _path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "probe", "__init__.py")
    _spec = importlib.util.spec_from_file_location("_stoker_probe", _path)
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])
importlib.import_module("_stoker_probe.notebook").register(get_ipython(), {python!r})
'''


class LaunchError(StokerError):
    def __init__(self, command: "Command", error: OSError) -> None:
        program = command.words[0]
        missing = isinstance(error, FileNotFoundError)
        if " " in program:
            advice = "Give the command as separate words, without quotes around the whole."
        elif program.endswith(".py"):
            advice = f"Name the interpreter too: python {program}"
        elif missing:
            advice = "Activate the job's environment first, or give the program's full path."
        else:
            advice = "Make it executable, or name its interpreter before it."
        cause = "command not found" if missing else error.strerror
        super().__init__(f"Cannot start {program}: {cause}. {advice}")
        self.exit_status = 127 if missing else 126  # as a shell would


@dataclass(frozen=True)
class Command:
    words: list[str]
    cwd: Path
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, cwd: str) -> "Command":
        """Split a command as a shell does. Leading NAME=value words, or env's, set variables."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UsageError(f"Cannot split the command into words: {error}.") from error
        unquoted = set(text.split())
        for word in words:
            if word in unquoted and _SHELL_OPERATOR.match(word):
                raise UsageError(
                    f"No shell runs the command, so {word} would not work. "
                    f"Use: bash -c {shlex.quote(text)}"
                )
        if words[:1] == ["env"] and words[1:] and _ASSIGNMENT.match(words[1]):
            del words[0]
        variables = {}
        while words and _ASSIGNMENT.match(words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        if not words or "\0" in text:
            raise UsageError("No command to run. For example: stoker run -- python train.py")
        folder = Path(os.path.abspath(os.path.expanduser(cwd)))
        if not folder.is_dir():
            raise UsageError(f"Cannot run the job in {folder}: there is no such folder.")
        program, *rest = words
        rest = [os.path.expanduser(word) if word in unquoted else word for word in rest]
        return cls([os.path.expanduser(program), *rest], folder, variables)

    @classmethod
    def of_shown(cls, words: list[str], cwd: Path) -> "Command":
        """Returns the command that `shown` spelled."""
        assigned = list(takewhile(_ASSIGNMENT.match, words))
        return cls(words[len(assigned) :], cwd, dict(each.split("=", 1) for each in assigned))

    @property
    def shown(self) -> list[str]:
        return [*map("=".join, self.variables.items()), *self.words]

    def environment(self, recording_folder: Path, steps: int | None) -> dict[str, str]:
        variables = {**os.environ, **self.variables}
        paths = [str(PROBE_SOURCE / "boot"), variables.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        variables[FOLDER_VARIABLE] = str(recording_folder)
        if steps:
            variables[STEPS_VARIABLE] = str(steps)
        return variables


def export_probe(folder: Path) -> dict[str, str]:
    """Copy the probe to a folder, and return the variables that turn it on."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise StokerError(f"{folder} is not empty. Name a new or empty folder.")
        unwanted = shutil.ignore_patterns("__pycache__", "trial")
        shutil.copytree(PROBE_SOURCE, folder / "probe", ignore=unwanted)
        (folder / "recordings").mkdir()
        (folder / "watch").write_text(_WRAPPER)
        (folder / "watch").chmod(0o755)
        (folder / "notebook.py").write_text(_NOTEBOOK_EXTENSION.format(python=sys.executable))
    except OSError as error:
        raise StokerError(f"Cannot write the probe to {folder}: {error.strerror}.") from error
    return {
        "PYTHONPATH": str(folder / "probe" / "boot"),
        FOLDER_VARIABLE: str(folder / "recordings"),
    }
