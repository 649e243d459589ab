"""Puts each case to each contender, away from the user's files, in a run that can be resumed."""

import fcntl
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.config import team_guides_folder
from stoker.advisor.folders import state_folder
from stoker.advisor.redaction import redact
from stoker.advisor.report.scores import Unscored
from stoker.evals.suite import CannotRun, Case, Outcome, Suite, fingerprint
from stoker.knowledge.environment import variables_set
from stoker.tools.encoding import encodable
from stoker.tools.errors import StokerError

# By then the endpoint is down, and each further try would only wait for it.
MAX_ERRORS_IN_A_ROW = 3
_MAX_TRANSCRIPT_CHARS = 20_000


class Try(msgspec.Struct, frozen=True, kw_only=True):
    case: str
    contender: str
    repeat: int
    outcome: Outcome


class _Header(msgspec.Struct):
    format: Literal[1]
    # A fingerprint of each thing that the scores depend on, by name.
    setup: dict[str, str]


class Journal:
    """An unfinished run's tries, in a file of JSON lines that is named after the run's setup."""

    def __init__(self, suite: str, setup: Mapping[str, str]) -> None:
        self._suite = suite
        self._header = _Header(1, dict(setup))
        self._path = state_folder().absolute() / "evals" / f"{suite}-{fingerprint(setup)}.jsonl"
        self._file: BinaryIO | None = None
        self.tries: list[Try] = []
        # Why the tries are not on disk. The run goes on without them.
        self.problem: str | None = None

    @contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        try:
            with self._noting_failure():
                self._open(resume)
            yield
        finally:
            if self._file:
                self._file.close()

    def add(self, made: Try) -> None:
        self.tries.append(made)
        self._write(made)

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def differences(self) -> list[str]:
        """Returns what differs in the setup of the suite's latest other unfinished run."""
        with suppress(OSError, ValueError):
            others = set(self._path.parent.glob(f"{self._suite}-*.jsonl")) - {self._path}
            with max(others, key=os.path.getmtime).open("rb") as file:
                theirs = msgspec.json.decode(file.readline(), type=_Header).setup
            ours = self._header.setup
            return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return []

    def _open(self, resume: bool) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._file = file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StokerError("This very evaluation is already running. Wait for it.") from None
        content = self._path.read_bytes() if resume else b""
        # A kill may have cut the last line short.
        whole = content[: content.rfind(b"\n") + 1]
        self.tries = self._decode(whole) if whole else []
        file.truncate(len(whole))
        if not whole:
            self._write(self._header)

    def _decode(self, content: bytes) -> list[Try]:
        header, _, lines = content.partition(b"\n")
        try:
            msgspec.json.decode(header, type=_Header)
            return msgspec.json.Decoder(Try).decode_lines(lines)
        except ValueError as error:
            raise StokerError(
                f"Cannot resume from {self._path} ({error}): it is damaged, or from another "
                "version of Stoker. Leave out --resume to start again."
            ) from error

    def _write(self, line: _Header | Try) -> None:
        if self._file and not self.problem:
            with self._noting_failure():
                self._file.write(msgspec.json.encode(line) + b"\n")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problem = f"Cannot write {self._path} ({error.strerror}), so --resume cannot work."


@dataclass
class Ending:
    """What a run left without a score."""

    unscored: list[Unscored] = field(default_factory=list)
    # Tries that an interruption, or errors in a row, kept from being made.
    tries_left: int = 0


def run(
    suite: Suite, cases: Sequence[Case], repeats: int, journal: Journal, context: Context
) -> Ending:
    """Makes the tries that the journal lacks. Contenders take turns, so a cut run is still fair."""
    done = {(each.repeat, each.case, each.contender) for each in journal.tries}
    waiting = [
        (repeat, case, name)
        for repeat, case, name in product(range(repeats), cases, suite.contenders)
        if (repeat, case.id, name) not in done
    ]
    ending = Ending(tries_left=len(waiting))
    errors: Counter[str] = Counter()
    for number, (repeat, case, name) in enumerate(waiting, len(done) + 1):
        if context.cancelled.is_set() or MAX_ERRORS_IN_A_ROW in errors.values():
            break
        label = f"{number} of {len(done) + len(waiting)}: {case.id}, {name}"
        context.progress(Progress(label))
        result = _attempt(suite, name, case, _labelled(context, label))
        if context.cancelled.is_set():  # it was cut short, and says nothing
            break
        ending.tries_left -= 1
        if isinstance(result, Outcome):
            errors[name] = 0
            journal.add(Try(case=case.id, contender=name, repeat=repeat, outcome=result))
        else:
            errors[name] += result.status == "error"
            ending.unscored.append(result)
    return ending


def _labelled(context: Context, label: str) -> Context:
    def progress(update: Progress) -> None:
        context.progress(Progress(f"{label}: {update.text}"))

    return Context(progress, context.cancelled)


def _attempt(suite: Suite, name: str, case: Case, context: Context) -> Outcome | Unscored:
    try:
        with _sandbox() as scratch:
            return _fit_to_store(suite.contenders[name](case, scratch, context))
    except CannotRun as error:
        return Unscored(
            id=case.id, contender=name, status="skipped", reason=_storable_text(str(error))
        )
    except Exception as error:
        reason = str(error) if isinstance(error, StokerError) else repr(error)
        return Unscored(id=case.id, contender=name, status="error", reason=_storable_text(reason))


def _fit_to_store(outcome: Outcome) -> Outcome:
    if not outcome.checks:
        raise StokerError("No check applies to this case.")
    return replace(
        outcome,
        checks={name: bool(held) for name, held in outcome.checks.items()},
        figures={name: float(v) for name, v in outcome.figures.items() if math.isfinite(v)},
        transcript=_storable_text(outcome.transcript),
    )


def _storable_text(text: str) -> str:
    text = redact(encodable(text))
    half = _MAX_TRANSCRIPT_CHARS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[middle left out]\n{text[-half:]}"


@contextmanager
def _sandbox() -> Iterator[Path]:
    """Yields a working folder, and sends runs and conversations to a temporary one beside it."""
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as root:
        scratch = Path(root, "work")
        scratch.mkdir()
        moved = {"XDG_DATA_HOME": f"{root}/data", "XDG_STATE_HOME": f"{root}/state"}
        if guides := team_guides_folder():
            moved["STOKER_GUIDES"] = str(guides.absolute())
        with variables_set(**moved), chdir(scratch):
            yield scratch
