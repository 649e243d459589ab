"""What a suite gives the harness, and how it reads a file of cases.

Each suite is a module in suites/ with `load(options) -> Suite`.
"""

import hashlib
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, json

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.scores import Split as Split
from stoker.tools.errors import StokerError

DATA = Path(__file__).parent / "data"
MAX_FILE_BYTES = 10_000_000
MAX_CASES = 2000
# Optional fields that decide a score.
_DECISIVE = ("must_not_match", "planted", "files", "language", "split")
# Of a misspelt field and the right one, from 0 to 1.
_LIKENESS = 0.8
_CHOICES = {"split": "tuning or held_out", "language": "en or pt"}


@dataclass(frozen=True)
class Options:
    # The user's own cases, in place of the bundled ones.
    cases: Path | None = None
    # Whether a model also grades answers by a rubric.
    judge: bool = False
    # Another model at the same endpoint, so that no model grades itself.
    judge_model: str | None = None
    # Whether the built-in advisor is under test, even where a model is connected.
    builtin: bool = False
    # For progress while loading.
    context: Context = field(default_factory=Context)


class Outcome(Struct, frozen=True, kw_only=True):
    """One contender's one try at one case. It passes if every check holds."""

    # Only those that apply to this case. The table gives each one's rate.
    checks: dict[str, bool]
    # The table gives each one's mean. Names carry units.
    figures: dict[str, float] = {}
    # The right label and the given one, for a confusion matrix.
    confusion: tuple[str, str] | None = None
    # What was asked, what came back and what was wrong with it, in plain text.
    transcript: str = ""
    # The model judge's, from 1 to 5. It is shown apart, and is no check.
    grade: float | None = None


@dataclass(frozen=True)
class Case:
    id: str
    split: Split
    # Changes with the case's content, so that resumed and compared runs can tell.
    fingerprint: str
    # Part of the short, steady subset that `--quick` runs.
    quick: bool = False


class CannotRun(Exception):
    """This machine lacks what a case needs. The case is listed with the reason, unscored."""


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    # Each answers a case, given a fresh scratch folder. The first is the one under test, which
    # `passed`, `total` and the threshold count; the others are baselines. That folder is also the
    # working one, and saved runs and conversations go to a temporary place. Any exception but
    # CannotRun is an error, which is not scored and fails the run. With no contender, the run
    # gives the reasons in `absent` and scores nothing.
    contenders: Mapping[str, Callable[[Case, Path, Context], Outcome]]
    # Contenders that cannot run here, each with the reason.
    absent: Mapping[str, str] = field(default_factory=dict)
    # The model that answers, if any does.
    model: str | None = None
    # What a reader of the scores must know.
    notes: Sequence[str] = ()
    # What else the scores depend on, by name. A run resumes only where these are the same.
    conditions: Mapping[str, str] = field(default_factory=dict)


def fingerprint(*parts: object) -> str:
    """Returns a short digest of anything that can be written as JSON."""
    return hashlib.sha256(json.encode(parts, order="deterministic")).hexdigest()[:16]


class CaseLine(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a file of cases. `__post_init__` may refuse it with a helpful ValueError."""

    id: str


LineT = TypeVar("LineT", bound=CaseLine)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise StokerError(f"{path} is over {MAX_FILE_BYTES // 10**6} MB. Split it.")
        return io.StringIO(content.decode("utf-8-sig"), newline=None).read()
    except OSError as error:
        raise StokerError(f"Cannot read the cases in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise StokerError(f"{path}, line {number}: not UTF-8. Save it as UTF-8.") from error


def read_lines(
    path: Path, kind: type[LineT], check: Callable[[LineT], None] = lambda _: None
) -> list[LineT]:
    """Returns the cases in a file of JSON lines. `check` may refuse one with a ValueError."""
    cases: list[LineT] = []
    numbers: dict[str, int] = {}
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            case = _decode(line, kind)
            check(case)
            if numbers.setdefault(case.id, number) != number:
                raise ValueError(f"the id {case.id!r} is on line {numbers[case.id]} too. Rename it")
        except ValueError as error:
            raise StokerError(f"{path}, line {number}: {explain_error(error)}") from error
        cases.append(case)
    check_count(path, len(cases))
    return cases


def explain_error(error: Exception) -> str:
    """Returns an error's message, with the right choices where msgspec names a wrong one."""
    text = str(error)
    choices = _CHOICES.get(text.rpartition("$.")[2].rstrip("`")) if "enum" in text else None
    return f"{text}. Write {choices}." if choices else f"{text}."


def check_count(path: Path, count: int) -> None:
    if not count:
        raise StokerError(f"{path} holds no case. Give it at least one.")
    if count > MAX_CASES:
        raise StokerError(f"{path} holds over {MAX_CASES:,} cases. Split it.")


def _decode(line: str, kind: type[LineT]) -> LineT:
    try:
        case = msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError) and line.lstrip().startswith("{"):
            raise
        raise ValueError(
            f"{error}. Each line must be one whole JSON object, with each backslash doubled"
        ) from error
    if not case.id.strip():
        raise ValueError("the id is empty. Name the case")
    _check_spelling(msgspec.json.decode(line), kind.__struct_fields__)
    return case


def _check_spelling(given: Collection[str], known: Sequence[str]) -> None:
    """Refuses a misspelt field, which would be ignored and so drop its check in silence."""
    unused = [name for name in _DECISIVE if name in known and name not in given]
    for name in given:
        if name not in known and (meant := get_close_matches(name.lower(), unused, 1, _LIKENESS)):
            raise ValueError(f"{name!r} is no field. Write {meant[0]!r}, or a name less like it")
