"""Runs an inspection in a child process, which a stalled mount or a damaged file can take down."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec

from stoker.tools.children import Cancelled, Child, Died, Silent
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import DatasetEvidence

SILENCE_LIMIT_S = 30.0
_CLEANUP_LIMIT_S = 10.0


class RaceRequest(msgspec.Struct, frozen=True, kw_only=True):
    # The module of `stoker.tools.datasets.race` that runs it.
    name: str
    workers: int
    # The side to which decoders resize.
    image_size: int = 224
    # A folder that does not exist yet, and is removed afterwards.
    scratch: str


class Request(msgspec.Struct, frozen=True, kw_only=True):
    location: str
    race: RaceRequest | None = None
    # Where a bucket's Delta log is copied. Stoker names it, since a killed child removes nothing.
    log_copy: str = msgspec.field(default_factory=lambda: new_scratch(None, "delta"))


class Examination(NamedTuple):
    # None if it was cancelled before anything was known.
    evidence: DatasetEvidence | None
    # What went wrong after the inspection itself was done.
    failures: list[str]


def new_scratch(parent: str | None, use: str = "race") -> str:
    with suppress(FileNotFoundError):  # nowhere is writable, which most inspections can bear
        parent = parent or tempfile.gettempdir()
    folder = os.path.abspath(os.path.expanduser(parent or "/tmp"))
    return os.path.join(folder, f".stoker-{use}-{secrets.token_hex(4)}")


def examine(
    request: Request, say: Callable[[str], None], cancelled: threading.Event
) -> Examination:
    evidence, failures = None, []
    try:
        with closing(_start(request)) as child, suppress(Cancelled):
            for fuller in _evidence_from(child, f"Opening {request.location}", say, cancelled):
                evidence = fuller
    except StokerError as error:
        if evidence is None:
            raise
        failures.append(str(error))
    finally:
        failures += _remove(request.log_copy)
        if request.race:
            failures += _remove(request.race.scratch)
    return Examination(evidence, failures)


def _start(request: Request) -> Child:
    child = Child("stoker.tools.datasets.child:serve")
    child.send(request)
    return child


def _evidence_from(
    child: Child, doing: str, say: Callable[[str], None], cancelled: threading.Event
) -> Iterator[DatasetEvidence]:
    try:
        while (message := child.receive(SILENCE_LIMIT_S, cancelled)) is not None:
            if isinstance(message, str):
                say(doing := message)
            else:
                yield message
    except Silent:
        raise StokerError(
            f"Storage gave no answer for {SILENCE_LIMIT_S:g} s ({doing}). "
            "Check that the mount or the endpoint still responds."
        ) from None
    except Died as ending:
        raise StokerError(
            f"The reading process {ending} ({doing}). "
            "Memory or disk space may have run out, or a file that it read may be damaged."
        ) from None


def _remove(scratch: str) -> list[str]:
    """Removes a folder in a thread, as its mount may have stalled. Returns any failure."""
    gone = threading.Event()

    def remove() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        if not os.path.lexists(scratch):
            gone.set()

    thread = threading.Thread(target=remove, daemon=True)
    thread.start()
    thread.join(_CLEANUP_LIMIT_S)
    return [] if gone.is_set() else [f"The scratch folder {scratch} could not be removed."]
