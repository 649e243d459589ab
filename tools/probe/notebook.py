"""The `%%stoker` cell magic, which measures one cell in a kernel that is already running."""

from __future__ import annotations

import html
import importlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from typing import Any

from . import FOLDER_VARIABLE, PYTHON_NOTE, leave_note, patch_libraries
from .process import lifecycle

_PROBE = os.path.dirname(os.path.abspath(__file__))
_EXPORTED = os.path.dirname(_PROBE)
_ANALYSIS_LIMIT_S = 300


def register(shell: Any, stokers_python: str) -> None:
    """Add the magic. `stokers_python` is the one that exported the probe, which may be absent."""

    def stoker(line: str, cell: str) -> None:
        """Run the cell, and show why its training waits."""
        if line.strip():
            raise sys.modules["IPython.core.error"].UsageError("%%stoker takes no arguments.")
        folder = _new_folder()
        result = _run_measured(shell, cell, folder)
        _show(folder, stokers_python)
        if not result.success:  # so that "run all" stops here, as it would have
            error = result.error_before_exec or result.error_in_exec
            raise _AlreadyShown(f"{type(error).__name__}: {error}")

    shell.register_magic_function(stoker, "cell")


class _AlreadyShown(Exception):
    """The cell's own error, whose traceback stands above the report."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _new_folder() -> str:
    recordings = os.environ.get(FOLDER_VARIABLE) or os.path.join(_EXPORTED, "recordings")
    os.makedirs(recordings, exist_ok=True)
    return tempfile.mkdtemp(prefix=time.strftime("cell-%Y%m%d-%H%M%S-"), dir=recordings)


def _run_measured(shell: Any, cell: str, folder: str) -> Any:
    # Workers that are spawned, not forked, load the probe through the environment.
    paths = [os.path.join(_PROBE, "boot"), os.environ.get("PYTHONPATH", "")]
    variables = {FOLDER_VARIABLE: folder, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    leave_note(folder, PYTHON_NOTE)
    lifecycle.begin_again(folder)
    patch_libraries()
    try:
        return shell.run_cell(cell)
    finally:
        lifecycle.begin_again("")
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _show(folder: str, stokers_python: str) -> None:
    on_path = shutil.which("stoker")
    command = [on_path] if on_path else [stokers_python, "-m", "stoker.advisor.cli.main"]
    later = f"The cell is recorded. For its report, run: stoker analyze {shlex.quote(folder)}"
    with tempfile.TemporaryDirectory() as scratch:
        page = os.path.join(scratch, "report.html")
        try:
            done = subprocess.run(
                [*command, "analyze", folder, "--html", page],
                capture_output=True,
                text=True,
                timeout=_ANALYSIS_LIMIT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            print(f"Stoker could not be run here. {later}")
            return
        if not os.path.exists(page):
            print(done.stderr.strip()[-1000:], later, sep="\n")
            return
        with open(page, encoding="utf-8") as file:
            source = html.escape(file.read())
    # A frame keeps the page's styles and the notebook's apart.
    frame = f'<iframe sandbox srcdoc="{source}" style="width:100%;height:40em;border:0"></iframe>'
    bundle = {"text/html": frame, "text/plain": done.stdout}
    importlib.import_module("IPython.display").display(bundle, raw=True)
