"""Finds the saved runs and recordings below some folders, and remembers what each held."""

import hashlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version

import msgspec

from stoker.advisor.diagnosis.grouping import ranks_of_each_job
from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.fleet.ranking import Run, run_of
from stoker.advisor.folders import cache_folder
from stoker.advisor.report import saved
from stoker.tools.encoding import encodable
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.processes import ProcessRecord, TrainerRecord
from stoker.tools.job.recording import decode_record, gather
from stoker.tools.walk import is_folder, walk

_MAX_FILE_BYTES = 50_000_000
_HEAD_BYTES = 512
_OUR_START = re.compile(rb'\s*\{\s*"(?:format": ?\d+,\s*")?(role|command)":')
_OUR_NAME = re.compile(rf"(?:-\d+-[0-9a-f]{{6}}(?:-\d+)?\.json|/{saved.REPORT_FILE})$")


class Contents(msgspec.Struct):
    """What one folder held, when its files had the sizes and times that `stamp` digests."""

    stamp: str
    runs: list[Run] = []
    problems: list[str] = []


def read_fleet(paths: Sequence[str], on_folder: Callable[[int], None]) -> Iterator[Contents]:
    """Yields each folder's runs. Only folders that changed since the last time are read."""
    key = hashlib.sha256(ascii([version("stoker"), sorted(paths)]).encode()).hexdigest()[:16]
    cache_file = cache_folder() / "fleet" / f"{key}.json"
    known: dict[str, Contents] = {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        known = msgspec.json.decode(cache_file.read_bytes(), type=dict[str, Contents])
    unlisted = Contents("")
    folders, found = _files_by_folder(paths, unlisted.problems), {}
    try:
        for done, (folder, files) in enumerate(folders.items()):
            on_folder(round(100 * done / len(folders)))
            stamp = hashlib.sha256(ascii(sorted(map(_state, set(files)))).encode()).hexdigest()
            found[stamp] = known.get(stamp) or _read_folder(folder, files, Contents(stamp))
            yield found[stamp]
        known = {}  # what has changed or gone is forgotten
    finally:
        with suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=cache_file.parent, delete=False) as file:
                file.write(msgspec.json.encode(known | found))
            os.replace(file.name, cache_file)
    yield unlisted


def _state(path: str) -> tuple[str, int, int]:
    with suppress(OSError):
        status = os.stat(path)
        return path, status.st_size, status.st_ctime_ns
    return path, 0, 0


def _files_by_folder(paths: Sequence[str], problems: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = defaultdict(list)

    def note(_: str, error: OSError) -> None:
        problems.append(encodable(f"Cannot list {error.filename}: {error.strerror}."))

    for top in paths:
        if os.path.isfile(top):
            folders[os.path.dirname(top)].append(top)
            continue
        if not os.path.isdir(top):
            raise UsageError(f"There is no folder or report {top}.")
        # Other users write here, so no link is followed and no pipe is opened.
        for batch in walk(top, "breadth_first", on_error=note):
            for entry in batch.entries:
                if is_folder(entry, follow_links=False):
                    batch.to_enter.extend([entry.name] * (entry.name[0] != "."))
                elif entry.name.endswith(".json") and entry.is_file(follow_symlinks=False):
                    folders[os.path.dirname(entry.path)].append(entry.path)
    return folders


def _read_folder(folder: str, files: Sequence[str], contents: Contents) -> Contents:
    records: list[ProcessRecord] = []
    runs: list[Run | None] = []
    for path in sorted(set(files)):
        try:
            kind, content = _read_file(path)
            if kind == b"role":
                records.append(decode_record(content, path))
            elif kind:
                runs.append(run_of(saved.decode_report(content, path), encodable(path)))
        except StokerError as error:
            contents.problems.append(encodable(str(error)))
        except (OSError, ValueError) as error:
            problem = error.strerror if isinstance(error, OSError) else error
            contents.problems.append(encodable(f"Cannot read {path}: {problem}."))
    for evidence in _jobs_in(records):
        try:
            runs.append(run_of(judge_profile(JobProfile(evidence), "analyze"), encodable(folder)))
        except Exception as error:  # one job's impossible figures must not hide the other jobs
            contents.problems.append(encodable(f"A job in {folder} is damaged: {error!r}."))
    contents.runs = [run for run in runs if run]
    return contents


def _read_file(path: str) -> tuple[bytes | None, bytes]:
    """Returns a file's first key, which tells a recording from a report, and its content."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if not (start := _OUR_START.match(head)):
            if _OUR_NAME.search(path):
                raise ValueError("it is damaged")
            return None, b""
        if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES // 10**6} MB")
        return start[1], head + file.read()


def _jobs_in(records: Sequence[ProcessRecord]) -> Iterator[JobEvidence]:
    """Yields each job's evidence. A host reuses PIDs, so a worker is the one nearest in time."""
    workers, by_scheduler_id = defaultdict(list), defaultdict(list)
    for each in records:
        if isinstance(each, TrainerRecord):
            by_scheduler_id[each.origin.scheduler_id].append(each)
        else:
            workers[each.host, each.pid_space, each.pid].append(each)

    def workers_of(trainer: TrainerRecord) -> Iterator[ProcessRecord]:
        for pid in {pid for ledger in trainer.ledgers for pid in ledger.worker_pids}:
            if alike := workers.get((trainer.host, trainer.pid_space, pid)):
                yield min(alike, key=lambda w: abs(w.written_unix_s - trainer.written_unix_s))

    for trainers in by_scheduler_id.values():
        for ranks in ranks_of_each_job(trainers):
            processes = [*ranks, *(worker for rank in ranks for worker in workers_of(rank))]
            yield JobEvidence(recording=gather(processes))
