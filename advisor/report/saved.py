"""Saved runs: a folder each, holding the report and the evidence behind it."""

import gzip
import os
import secrets
import shlex
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from stoker.advisor.folders import data_folder
from stoker.advisor.redaction import redacted
from stoker.advisor.report.schema import FORMAT, Report, SavedRun
from stoker.advisor.report.text import first_few
from stoker.advisor.units import counted
from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence

REPORT_FILE = "report.json"
EVIDENCE_FILE = "evidence.json.gz"
_MAX_REPORT_BYTES = 50_000_000


def runs_folder() -> Path:
    return data_folder() / "runs"


def encode_report(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def decode_report(content: bytes, name: str) -> Report:
    """Returns the report in JSON `content`. Errors call it `name`."""

    class Version(msgspec.Struct):
        format: int

    try:
        if (version := msgspec.json.decode(content, type=Version).format) > FORMAT:
            raise StokerError(f"{name} has format {version}: it needs a newer Stoker.")
        return msgspec.json.decode(content, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StokerError(f"{name} is not a whole Stoker report ({error}).") from error


def save(report: Report, evidence: JobEvidence | None = None) -> Report:
    """Saves the report, and returns it with its ID. If that fails, it gains a gap instead."""
    now = datetime.now().astimezone()
    saved = msgspec.structs.replace(
        redacted(report),
        id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
        created=now.isoformat(timespec="milliseconds"),
    )
    # It gets its name only once it is whole.
    partial = runs_folder() / f".{saved.id}"
    try:
        partial.mkdir(parents=True, mode=0o700)
        if evidence:
            content = msgspec.json.encode(redacted(evidence))
            (partial / EVIDENCE_FILE).write_bytes(gzip.compress(content, 1))
        (partial / REPORT_FILE).write_bytes(encode_report(saved))
        # It orders the runs of one millisecond, for which the kernel's own stamp can be too coarse.
        os.utime(partial, ns=(time.time_ns(),) * 2)
        os.rename(partial, partial.with_name(str(saved.id)))
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        gap = f"The run was not saved in {runs_folder()}: {error.strerror}."
        return msgspec.structs.replace(report, gaps=[*report.gaps, gap])
    return saved


def list_runs() -> tuple[list[SavedRun], list[str]]:
    """Returns the saved runs, newest first, and a message for each that cannot be read."""
    runs, problems = [], []
    for folder in _folders():
        try:
            report = open_report(str(folder))
        except StokerError as error:
            problems.append(str(error))
            continue
        runs.append(
            SavedRun(
                id=folder.name,
                created=report.created or "",
                command=report.command,
                job=_subject(report),
                verdict=report.verdict,
                input_wait_share=report.steps.input_wait_share if report.steps else None,
            )
        )
    return runs, problems


def _subject(report: Report) -> str | None:
    """Returns what the run measured, for the list of runs."""
    if scores := report.scores:
        return f"eval {scores.suite}: {scores.passed} of {scores.total} passed"
    if report.command == "storage" and report.storage:
        return f"storage {report.storage.target}"
    if report.job:
        return shlex.join(report.job.command)
    if report.dataset:
        return report.dataset.path
    if report.stream:
        return report.stream.url
    if report.sizing:
        return counted(report.sizing.workload.gpus, "GPU")
    return first_few([os.path.basename(source.path) for source in report.sources], 2) or None


def newest(is_wanted: Callable[[Report], object]) -> Report | None:
    """Returns the newest readable saved run that is wanted, if any."""
    for folder in _folders():
        with suppress(StokerError):
            if is_wanted(report := open_report(str(folder))):
                return report
    return None


def load(name: str) -> Report:
    """Returns the saved run whose ID starts with `name`, or the newest for "last"."""
    folders = _folders()
    matches = folders[:1] if name == "last" else [f for f in folders if f.name.startswith(name)]
    if len(matches) != 1:
        problem = f"{len(matches)} saved runs start with" if matches else "No saved run is named"
        raise StokerError(f"{problem} {name!r}. `stoker runs` lists them.")
    return open_report(str(matches[0]))


def open_report(name: str, last_that: Callable[[Report], object] | None = None) -> Report:
    """Returns the report in the JSON file or saved run `name`.

    With `last_that`, "last" means the newest run that it accepts, if there is one.
    """
    if name == "last" and last_that and (found := newest(last_that)):
        return found
    path = Path(os.path.expanduser(name))
    if name == "last" or not (path.exists() or os.sep in name or path.suffix):
        return load(name)
    path = path / REPORT_FILE if path.is_dir() else path
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > _MAX_REPORT_BYTES:
        raise StokerError(f"{path} is over {_MAX_REPORT_BYTES // 10**6} MB, so it is no report.")
    return decode_report(content, str(path))


def proven_diff(report: Report) -> tuple[Path, str]:
    """Returns the folder in which a proven diff applies, and the diff. Raises if it has none."""
    if (diff := tuned_diff(report)) and report.job:
        return Path(report.job.cwd), diff
    if report.command in ("tune", "prove"):
        raise StokerError(f"Run {report.id} gave no diff. To see why: stoker show {report.id}")
    # It is named and not applied, as it may be old, or of another job.
    tuning = newest(lambda each: each.command == "tune")
    way = "Get one: stoker tune -- COMMAND"
    if tuning and tuning.job and tuned_diff(tuning):
        way = f"For the newest tuning's, in {tuning.job.cwd}: stoker apply {tuning.id}"
    raise StokerError(f"Run {report.id} is of `stoker {report.command}`, and holds no diff. {way}")


def tuned_diff(report: Report) -> str | None:
    """Returns the diff that `stoker apply` would write, if there is one."""
    is_proven = report.command in ("tune", "prove") and report.plan
    return report.plan[0].diff if is_proven and report.plan[0].basis == "measured" else None


def has_pending_diff(report: Report) -> bool:
    """Returns whether a saved run holds a proven diff that it did not write itself."""
    is_written = report.tuning and report.tuning.changed_files
    return bool(report.id and tuned_diff(report) and not is_written)


def read_evidence(folder: Path) -> JobEvidence:
    path = folder / EVIDENCE_FILE
    try:
        return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=JobEvidence)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise StokerError(f"Cannot read {path}: {error}.") from error


def _folders() -> list[Path]:
    """Returns the runs' folders, newest first. IDs hold local time, so they do not sort."""
    return sorted(runs_folder().glob("[0-9]*/"), key=_saved_at, reverse=True)


class _Stamp(msgspec.Struct):
    created: datetime


def _saved_at(folder: Path) -> tuple[float, int]:
    changed = folder.stat()
    try:
        stamp = msgspec.json.decode((folder / REPORT_FILE).read_bytes(), type=_Stamp)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return changed.st_mtime, changed.st_mtime_ns
    return stamp.created.timestamp(), changed.st_mtime_ns
