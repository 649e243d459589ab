"""Reads all the files that the user gave, and merges their evidence. A bad one stops no other."""

import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import psutil
from msgspec.structs import replace

from stoker.tools.children import Cancelled, Child, Died
from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import GpuEvidence, JobEvidence, Recording
from stoker.tools.evidence.readings import LogColumns, Readings
from stoker.tools.readers.content import UnknownKind
from stoker.tools.readers.listing import MAX_DEPTH, Entry, entries_of, with_exports_joined
from stoker.tools.readers.one_file import Read, read_file

MAX_PROCESSES = 8
# Sizes on disk. Below the first, starting processes costs more than it saves. Above the second,
# reading takes long enough that the user may want to stop it, which needs a process.
WORTH_SHARING_BYTES = 2 * 10**6
_WORTH_STOPPING_BYTES = 20 * 10**6
_MEMORY_EACH_BYTES = 10**9
_POLL_S = 0.1
_SERVE = f"{__name__}:serve"


@dataclass
class Intake:
    files: list[Read] = field(default_factory=list)
    # Where the probe may have left notes.
    folders: set[Path] = field(default_factory=set)
    # Each names its file and the cause.
    failures: list[str] = field(default_factory=list)
    # The same, for files of no known kind in a folder.
    passed_over: list[str] = field(default_factory=list)


def read_paths(
    names: Sequence[str],
    columns: LogColumns,
    progress: Callable[[str], None],
    cancelled: threading.Event,
) -> Intake:
    def check_cancelled() -> None:
        if cancelled.is_set():
            raise Cancelled

    intake = Intake()
    with tempfile.TemporaryDirectory(prefix="stoker-") as spool:
        try:
            _read(_list(names, Path(spool), intake), columns, intake, progress, check_cancelled)
        except Cancelled:
            intake.failures.append("Interrupted before every file was read.")
    return intake


def _list(names: Sequence[str], spool: Path, intake: Intake) -> list[Entry]:
    entries: dict[Path, Entry] = {}
    for number, name in enumerate(dict.fromkeys(names)):
        try:
            found = entries_of(name, spool / str(number))
        except StokerError as error:
            intake.failures.append(str(error))
            continue
        # A file that is named twice counts once.
        entries |= {entry.path.resolve(): entry for entry in found}
        intake.folders |= {entry.path.parent for entry in found}
        if (folder := Path(os.path.expanduser(name))).is_dir():
            intake.folders |= {folder, folder / "recordings"}
            if not found:
                intake.passed_over.append(f"{name} holds no file to read, {MAX_DEPTH} levels down.")
    return with_exports_joined(list(entries.values()), spool / "joined")


def _read(
    entries: Sequence[Entry],
    columns: LogColumns,
    intake: Intake,
    progress: Callable[[str], None],
    check_cancelled: Callable[[], None],
) -> None:
    def on_progress(name: str, share: float) -> None:
        check_cancelled()
        progress(f"Reading {name}: {share:.0%}")

    timelines = []
    for number, entry in enumerate(entries):
        check_cancelled()
        if number % 50 == 0:
            progress(f"Reading {entry.name} ({number + 1} of {len(entries)})")
        try:
            read = read_file(entry.path, entry.name, columns, partial(on_progress, entry.name))
        except StokerError as error:
            is_stray = entry.in_folder and isinstance(error, UnknownKind)
            (intake.passed_over if is_stray else intake.failures).append(str(error))
            continue
        if read.is_unread_timeline:
            timelines.append((entry, read.kind))
        else:
            intake.files.append(read)
    results = read_timelines(timelines, check_cancelled)
    for number, (result, (entry, kind)) in enumerate(zip(results, timelines, strict=True), 1):
        progress(f"Read {number} of {len(timelines)} traces")
        if isinstance(result, StokerError):
            intake.failures.append(str(result))
        else:
            intake.files.append(Read(entry.name, kind, [result]))


def read_timelines(
    timelines: Sequence[tuple[Entry, str]], check_cancelled: Callable[[], None]
) -> Iterator[JobEvidence | StokerError]:
    """Yields the evidence of each file and kind, or why it has none, in the order given."""
    total_bytes = sum(entry.path.stat().st_size for entry, _ in timelines)
    if total_bytes < (WORTH_SHARING_BYTES if len(timelines) > 1 else _WORTH_STOPPING_BYTES):
        for entry, kind in timelines:
            check_cancelled()
            yield _read_timeline(entry, kind)
        return
    processes = min(len(timelines), _affordable_processes())
    idle: SimpleQueue[Child] = SimpleQueue()
    threads, stop = ThreadPoolExecutor(processes), threading.Event()
    try:
        for _ in range(processes):
            idle.put(Child(_SERVE))
        for future in [threads.submit(_read_in_child, *each, idle, stop) for each in timelines]:
            while not wait([future], _POLL_S).done:
                check_cancelled()
            yield future.result()
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().close()


def _read_in_child(
    entry: Entry, kind: str, idle: SimpleQueue[Child], stop: threading.Event
) -> JobEvidence | StokerError:
    child = idle.get()
    try:
        child.send((entry, kind))
        evidence: JobEvidence = child.receive(math.inf, stop)
        return evidence
    except StokerError as error:
        return error
    except Died as death:
        child.close()
        child = Child(_SERVE)
        return StokerError(f"The process that read {entry.name} {death}. Memory may have run out.")
    finally:
        idle.put(child)


def serve(stoker: Connection) -> None:
    while True:
        stoker.send(_read_timeline(*stoker.recv()))


def _read_timeline(entry: Entry, kind: str) -> JobEvidence | StokerError:
    from stoker.tools.readers.timelines.measure import read_timeline

    try:
        return read_timeline(entry.path, kind, entry.name)
    except StokerError as error:
        return error


def _affordable_processes() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    by_memory = psutil.virtual_memory().available // _MEMORY_EACH_BYTES
    return max(min(cores or 1, by_memory, MAX_PROCESSES), 1)


def merge(parts: Sequence[JobEvidence]) -> JobEvidence:
    """Joins files' evidence as one job's. Steps come from recordings and traces, else one log."""
    measured = [p for p in parts if p.recording.trainers and not p.readings.step_times]
    timed = [part for part in parts if part.readings.step_times]
    # Ranks' logs are alike, and a job goes at the pace of the rank that waits most.
    chosen = measured or sorted(timed, key=_precedence)[-1:]
    gaps = [gap for part in parts for gap in part.gaps]
    if left_out := [part for part in timed if all(part is not each for each in chosen)]:
        names = list(dict.fromkeys(part.recording.trainers[0].host for part in left_out))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        winner = "the traces or recordings" if measured else chosen[0].recording.trainers[0].host
        gaps.append(f"Steps come from {winner}, and not from {', '.join(names[:3])}{more}.")
    lists = {
        name: [item for part in parts for item in getattr(part.readings, name)]
        for name in Readings.__struct_fields__
        if name != "step_times"
    }
    # Only a saved run has a launch and a host, and only the probe leaves notes.
    base = max(parts, key=lambda part: (bool(part.launch), part.recording != Recording()))
    return replace(
        base,
        recording=replace(
            base.recording,
            trainers=[trainer for part in chosen for trainer in part.recording.trainers],
            workers=[worker for part in parts for worker in part.recording.workers],
            helpers=[helper for part in parts for helper in part.recording.helpers],
        ),
        gpus=GpuEvidence(
            devices=[device for part in parts for device in part.gpus.devices],
            gaps=[gap for part in parts for gap in part.gpus.gaps],
        ),
        silence=next((part.silence for part in parts if part.silence), None),
        timelines=[timeline for part in parts for timeline in part.timelines],
        readings=Readings(**lists, step_times=chosen[0].readings.step_times if chosen else None),
        gaps=list(dict.fromkeys(gaps)),
    )


def _precedence(part: JobEvidence) -> tuple[bool, float]:
    ledger = part.recording.trainers[0].ledgers[0]
    wait_share = ledger.seconds.get("wait", 0) / (sum(ledger.seconds.values()) or 1)
    return ledger.steps is None or ledger.steps >= 5, wait_share
