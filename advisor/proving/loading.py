"""Checks that a job loaded the files that a change touches."""

import os
import re
from pathlib import Path

from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import Broken, Launcher
from stoker.tools.trials.logged_launch import LaunchLog
from stoker.tools.trials.sandbox import Sandbox

_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)")


def require_loading(launcher: Launcher, change: Change, log: LaunchLog) -> None:
    """Raises Broken unless the job ran the changed code, and the baseline its own."""
    baseline, baseline_log = launcher.baseline, launcher.baseline_data()
    _require_copies(launcher.sandbox, change, log)
    _require_copies(launcher.sandbox, baseline, baseline_log)
    unseen = unseen_files(launcher, change, log)
    modules = [name for name in unseen if name.endswith(".py") and not _TEST_FILE.search(name)]
    files = baseline.files | change.files
    kept = [path for path, content in files.items() if path.exists() or content]
    changes_command = change.words or change.variables
    has_no_effect = unseen and len(unseen) == len(kept) and not changes_command
    # A revision may differ in many files that are no part of this job.
    if has_no_effect or (modules and not baseline.files):
        name = (modules or unseen)[0]
        raise Broken(f"The job never loaded {name}, so nothing about it is proven.")


def unseen_files(launcher: Launcher, change: Change, log: LaunchLog) -> list[str]:
    """Returns the changed files that the job was not seen to load."""
    sandbox = launcher.sandbox
    paths = [path for path, content in change.files.items() if content is not None]
    paths += [path for path in launcher.baseline.files if path.exists()]
    named = {(sandbox.command.cwd / word).resolve() for word in sandbox.command.words}
    return [
        _name(sandbox, path)
        for path in paths
        if str(sandbox.path_in_trial(path)) not in log.loaded_files
        and (path.suffix == ".py" or path not in named)  # as a shell script is
    ]


def _require_copies(sandbox: Sandbox, change: Change, log: LaunchLog) -> None:
    """Raises Broken if the job loaded a real file in place of the trial's copy."""
    for path in change.files:
        if sandbox.path_in_trial(path) != path and str(path) in log.loaded_files:
            raise Broken(
                f"The job loaded the real {_name(sandbox, path)}, and not the trial's copy. "
                "It may be installed, or named by its full path."
            )


def _name(sandbox: Sandbox, path: Path) -> str:
    return os.path.relpath(path, sandbox.command.cwd.resolve())
