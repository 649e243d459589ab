"""Runs inside the job: standard library only, Python 3.9 or newer, relative imports only.

Every Python process under the job's command loads this file, so it does next to nothing until
a training library is imported.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType

from . import adapters
from .imports import when_imported

FOLDER_VARIABLE = "STOKER_PROBE_FOLDER"
STEPS_VARIABLE = "STOKER_PROBE_STEPS"
TRIAL_VARIABLE = "STOKER_PROBE_TRIAL"
# Read at start-up, before the job can change its environment.
FOLDER = os.environ.get(FOLDER_VARIABLE, "")
# Files that say how far the probe got. Despite its name, any library may leave the second.
PYTHON_NOTE, LIBRARY_NOTE, FAULT_NOTE = "saw-python", "saw-torch", "fault"

_is_patching = False


def install() -> None:
    """Arrange to patch each library as the job imports it, unless a trial takes over."""
    if not FOLDER:
        return
    leave_note(FOLDER, PYTHON_NOTE)
    if sys.version_info < (3, 9):  # noqa: UP036 - the job chooses its own Python
        leave_note(FOLDER, FAULT_NOTE, "it needs Python 3.9 or newer")
        return
    if os.environ.get(TRIAL_VARIABLE):
        from . import trial

        if trial.install(FOLDER):
            return
    patch_libraries()


def patch_libraries() -> None:
    """Patch each library that is imported already, and the others as they come. Only once."""
    global _is_patching
    if _is_patching:
        return
    _is_patching = True
    owners = {module: name for name, each in adapters.PATCHED_MODULES.items() for module in each}

    def patch(module: ModuleType) -> None:
        try:
            adapters.load(owners[module.__name__]).patch(module)
        except Exception as error:
            leave_note(FOLDER, FAULT_NOTE, f"it could not patch {module.__name__}: {error!r}")

    for name in owners:
        if name in sys.modules:
            patch(sys.modules[name])
    when_imported(owners, patch)


def leave_note(folder: str, name: str, text: str = "") -> None:
    """Write a note, by which the report says how far the probe got if it recorded nothing."""
    # A notebook has a folder only while a cell is measured.
    folder = folder or os.environ.get(FOLDER_VARIABLE, "")
    if not folder:
        return
    try:
        with open(os.path.join(folder, name), "w", encoding="utf-8") as note:
            note.write(text)
    except OSError:
        pass
