"""Processes that clean up in Stoker's place, should it be killed.

Each waits for Stoker's end of a pipe to close. Only then does it import what it needs, so that one
that is never needed costs the measured machine nothing.
"""

import pkgutil
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.tools.evidence.job import Silence


@contextmanager
def job_watchdog(pid: int, folder: Path, is_saving: "Callable[[Silence], bool]") -> Iterator[None]:
    """If Stoker dies within the block, stop the job as its limit would, and remove `folder`.

    `is_saving` must be a module's own function, as the watchdog imports it by name.
    """
    function = f"{is_saving.__module__}:{is_saving.__name__}"
    with _start(folder, "job", str(pid), function, output=subprocess.DEVNULL) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


@contextmanager
def sandbox_folder() -> Iterator[Path]:
    """Make a folder for trials. However the block ends, their processes and the folder go."""
    folder = Path(tempfile.mkdtemp(prefix="stoker-")).resolve()
    with _start(folder, "sandbox"):
        yield folder


def _start(folder: Path, *arguments: str, output: int | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *arguments, str(folder)],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def _stop_job(pid: int, is_saving: str, folder: Path) -> None:
    from stoker.tools.job.heartbeats import HeartbeatMonitor
    from stoker.tools.job.stopping import JobStopper
    from stoker.tools.job.tree import ProcessTree

    JobStopper(
        ProcessTree(pid), HeartbeatMonitor(folder), pkgutil.resolve_name(is_saving)
    ).end_job()


def _kill_trials(folder: Path) -> None:
    import psutil

    from stoker.tools.job.tree import kill_together
    from stoker.tools.probe import FOLDER_VARIABLE

    kill_together(
        [
            process
            for process in psutil.process_iter(["environ"])
            if Path((process.info["environ"] or {}).get(FOLDER_VARIABLE, "")).is_relative_to(folder)
        ]
    )


def _watch(arguments: list[str], folder: Path) -> None:
    sys.stdin.read()  # until Stoker's end of the pipe is closed
    match arguments:
        case ["job", pid, is_saving]:
            _stop_job(int(pid), is_saving, folder)
        case ["sandbox"]:
            _kill_trials(folder)
        case _:
            raise ValueError(f"Not a watchdog's arguments: {arguments}")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1:-1], Path(sys.argv[-1]))
