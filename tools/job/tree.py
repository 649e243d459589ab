"""Finds and ends a job's processes."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
from psutil import Process as Process

from stoker.tools.probe import FOLDER_VARIABLE

T = TypeVar("T")


class ProcessTree:
    def __init__(self, root_pid: int) -> None:
        self.seen_pids: set[int] = set()
        self.programs: set[str] = set()
        self._known: list[Process] = []
        self._roots: list[Process] = []
        with suppress(psutil.NoSuchProcess):
            self._roots.append(Process(root_pid))

    def members(self) -> list[Process]:
        """Return the living processes, parents first. One seen before counts even if orphaned."""
        found = [*self._roots, *self._known]
        for root in self._roots:
            with suppress(psutil.Error):
                found += root.children(recursive=True)
        self._known = alive(dict.fromkeys(found))
        self.seen_pids.update(process.pid for process in self._known)
        self.programs.update(call_each(self._known, Process.name).values())
        return list(self._known)

    def members_and_strays(self, recording_folder: Path) -> list[Process]:
        """Return the members, with those not under the command, such as orphans or srun's tasks.

        They still carry the probe's variable. Finding them reads every process's environment.
        """
        members = set(self.members())
        strays = {
            process.pid: process
            for process in psutil.process_iter(["environ", "ppid"])
            if (process.info["environ"] or {}).get(FOLDER_VARIABLE) == str(recording_folder)
            and process not in members
        }
        self._roots = alive(self._roots)
        self._roots += [each for each in strays.values() if each.info["ppid"] not in strays]
        return self.members()


def call_each(processes: Iterable[Process], call: Callable[[Process], T]) -> dict[Process, T]:
    """Return what `call` gives for each process, leaving out those that are gone or off limits."""
    results = {}
    for process in processes:
        with suppress(psutil.Error):
            results[process] = call(process)
    return results


def alive(processes: Iterable[Process]) -> list[Process]:
    living = call_each(processes, lambda p: p.is_running() and p.status() != psutil.STATUS_ZOMBIE)
    return [process for process in living if living[process]]


def exists(pid: int) -> bool:
    try:
        return bool(alive([Process(pid)]))
    except psutil.Error:
        return False


def cpu_s(processes: Collection[Process]) -> float:
    """Return the CPU seconds of the processes, and of the children that they have waited for.

    If one ends meanwhile, all are read again: its time may have gone to a parent already read.
    """
    seconds = call_each(processes, lambda process: sum(process.cpu_times()[:4]))
    return sum(seconds.values()) if len(seconds) == len(processes) else cpu_s(list(seconds))


def wait_for_end(processes: Collection[Process], timeout_s: float) -> None:
    # Not psutil.wait_procs, which would take the exit status that Popen waits for.
    deadline_s = time.monotonic() + timeout_s
    while alive(processes) and time.monotonic() < deadline_s:
        time.sleep(0.02)


def kill_together(processes: Collection[Process]) -> None:
    """Suspend all the processes, then kill them, so that none sees another die and reacts."""
    call_each(processes, Process.suspend)
    kill(processes, wait_s=5)


def kill(processes: Collection[Process], wait_s: float = 1) -> None:
    call_each(processes, Process.kill)
    wait_for_end(processes, wait_s)
