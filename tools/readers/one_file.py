"""Tells a file's kind from its content, and reads it."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence, Recording
from stoker.tools.evidence.processes import ProcessRecord
from stoker.tools.evidence.readings import LogColumns
from stoker.tools.job.recording import decode_record
from stoker.tools.readers import content
from stoker.tools.readers.content import Document, UnknownKind, unpacked
from stoker.tools.readers.formats import WHOLE_FILE, formats
from stoker.tools.readers.formats.cprofile import is_pstats, read_pstats
from stoker.tools.readers.logs.choice import LINE_HINT
from stoker.tools.readers.logs.table import is_events, scalar_blocks
from stoker.tools.readers.timelines import HEAD_BYTES, timeline_kind

PROBE = "stoker_probe"
REPORT = "stoker_report"
DAMAGED = "damaged"
NONE_NAMED = LogColumns()

_KNOWN_KINDS = (
    "Stoker reads PyTorch, TensorFlow and Nsight traces, nvidia-smi, dcgmi, iostat, fio, cProfile, "
    "py-spy and Lightning output, training logs and scripts, and its own recordings and reports."
)
_NSIGHT_REPORT = (
    "is an Nsight Systems report, which only Nsight can read. Run `nsys export --type sqlite "
    "{name}`, and analyze the .sqlite file."
)
_ARCHIVE = "is an archive. Unpack it, and analyze what it holds: only one layer of gzip is undone."
_UNREAD_SIGNATURES = {
    rb"NVIDIA Tegra Profiler Report": _NSIGHT_REPORT,
    rb"PK\x03\x04|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b|.{257}ustar": _ARCHIVE,
    rb"\x80[\x02-\x05]": "is a pickle, which could run code, and so is never opened.",
    rb"SQLite format 3": "is an SQLite database, but no export of Nsight Systems.",
}
# Neither format is sure to start in the same way in every version.
_UNREAD_SUFFIXES = {".nsys-rep": _NSIGHT_REPORT, ".qdrep": _NSIGHT_REPORT}
_PROBE_RECORD = re.compile(r'\s*\{[^{]{0,2000}"role": ?"(trainer|worker)"|.*"ledgers":', re.DOTALL)
_REPORT = re.compile(r'(?m:^)\{\s*"format": ?\d+,\s*"command"|(?s:\A\s*\{.*"verdict":)')


@dataclass(frozen=True)
class Read:
    name: str
    kind: str
    # One for each kind of output in it.
    evidence: list[JobEvidence] = field(default_factory=list)
    record: ProcessRecord | None = None
    # Reports are the advisor's to decode.
    report: object = None

    @property
    def is_unread_timeline(self) -> bool:
        return not (self.evidence or self.record or self.kind == REPORT)


def is_report(text: str) -> bool:
    """Returns whether a text holds one of Stoker's own reports, as JSON."""
    return bool(_REPORT.search(text[:HEAD_BYTES])) and '"command"' in text


def read_file(
    path: Path,
    name: str,
    columns: LogColumns = NONE_NAMED,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Read:
    with unpacked(path, name) as stream:
        head = stream.read(HEAD_BYTES)
    if kind := timeline_kind(head, name):
        return Read(name, kind)
    if is_pstats(head):
        return Read(name, "cprofile", [read_pstats(content.read_whole(path, name), name)])
    causes = [why for magic, why in _UNREAD_SIGNATURES.items() if re.match(magic, head, re.DOTALL)]
    causes += [why for suffix, why in _UNREAD_SUFFIXES.items() if name.endswith(suffix)]
    if causes:
        raise UnknownKind(f"{name} {causes[0].format(name=shlex.quote(name))}")
    start = content.as_text(head)
    if is_events(head):
        log = content.read_log(path, name, partial(scalar_blocks, name=name), on_progress)
    elif start.count("\0") + start.count("\ufffd") > max(len(start) / 5, 8):
        raise UnknownKind(f"{name} is a binary file of no known kind. {_KNOWN_KINDS}")
    elif re.match(r'\s*\{\s*"(?!sysstat")', start) and not re.match(r"\s*\{.*\}\s*\n\s*\{", start):
        log = content.Log(content.as_text(content.read_whole(path, name)))
    else:
        log = content.read_log(path, name, partial(content.text_blocks, head=head), on_progress)
    read = read_text(log.text, name, columns, log.ends)
    if log.ends:
        gap = (
            f"{name} is long, so its figures come from {log.share:.1%} of it, evenly spread. "
            "Profiles are looked for only near its start and its end."
        )
        read.evidence.append(JobEvidence(recording=Recording(), gaps=[gap]))
    return read


def kind_of_text(text: str) -> str | None:
    head = text[:HEAD_BYTES].encode(errors="replace")
    return timeline_kind(head) or _kind(lambda: read_text(text, ""))


def kind_of_file(path: Path) -> str | None:
    return _kind(lambda: read_file(path, path.name))


def _kind(read: Callable[[], Read]) -> str | None:
    """Returns the kind that is read, or None for ordinary words. Damaged output still counts."""
    try:
        return read().kind
    except UnknownKind:
        return None
    except StokerError:
        return DAMAGED


def read_text(
    text: str, name: str, columns: LogColumns = NONE_NAMED, ends: str | None = None
) -> Read:
    """Reads every kind of output in a text. `ends` is given where that is a sample of a log."""
    if _PROBE_RECORD.match(text[:HEAD_BYTES]) and text.lstrip().startswith("{"):
        return Read(name, PROBE, record=decode_record(text.encode(errors="replace"), name))
    document = Document.of(name, text, columns)
    unbroken = Document.of(name, ends, columns) if ends else document
    if is_report(document.text):
        return Read(name, REPORT, report=next(document.json_objects("a Stoker report"), None))
    found: dict[str, JobEvidence] = {}
    faults = []
    for kind, reader in formats().items():
        try:
            if evidence := reader.read(document if reader.is_series else unbroken):
                found[kind] = evidence
        except StokerError as error:
            faults.append(error)
        if reader.strength == WHOLE_FILE and (found or faults):
            break
    if not found:
        raise faults[0] if faults else _why_unknown(document)
    # Another part of the log could be read.
    damage = JobEvidence(recording=Recording(), gaps=list(map(str, faults)))
    kind = max(found, key=lambda kind: bool(found[kind].recording.trainers))
    return Read(name, kind, [*found.values(), damage])


def _why_unknown(document: Document) -> StokerError:
    text = document.text.strip()
    # In a folder, an empty log is no loss, but an empty trace is a missing rank.
    kind = StokerError if re.search(r"\.json(\.gz)?$", document.name) else UnknownKind
    if not text:
        return kind(f"{document.name} is empty.")
    if re.match(r"[\[{\s]{1000}", text):
        return kind(f"{document.name} nests too deeply to be read.")
    if document.name.endswith(".py"):
        return UnknownKind(f"{document.name} has no PyTorch code, and other scripts are not read.")
    if text.startswith("{") and '"nbformat"' in text:
        return UnknownKind(
            f"{document.name} is a notebook. Run `jupyter nbconvert --to script "
            f"{shlex.quote(document.name)}`, and analyze the script."
        )
    if text.startswith("{"):
        try:
            next(document.json_objects("JSON"), None)
        except StokerError as error:
            return kind(str(error))
    if re.search(r"(?i)loss|epoch|step|it/s", text[:HEAD_BYTES]):
        return UnknownKind(
            f"{document.name} is of no known kind: it times no training step. {LINE_HINT}."
        )
    return UnknownKind(f"{document.name} is of no known kind. {_KNOWN_KINDS}")
