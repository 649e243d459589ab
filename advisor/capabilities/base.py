"""How a capability is declared, and what its handler takes and returns."""

import os
import re
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import msgspec

from stoker.tools.errors import UsageError

if TYPE_CHECKING:  # --help has no use for them
    from stoker.advisor.report.schema import Report
    from stoker.tools.evidence.job import JobEvidence
    from stoker.tools.job.heartbeats import Heartbeat


def shown_as(metavar: str) -> msgspec.Meta:
    """Names a value in help. Without it, that is N, the choices, or its field's last word."""
    return msgspec.Meta(extra={"metavar": metavar})


HANDLERS = "stoker.advisor.capabilities.handlers"
Seconds = Annotated[float, msgspec.Meta(gt=0, le=30 * 86400), shown_as("S")]
Count = Annotated[int, msgspec.Meta(gt=0)]
WaitLimit = Annotated[
    Annotated[float, msgspec.Meta(ge=0, le=100)] | None,
    msgspec.Meta(description="exit with status 1 if the input wait is above this, or unknown"),
    shown_as("PERCENT"),
]


class Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A capability's arguments. Fields without a default are positional; the others are options."""


class Edit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    old: Annotated[
        str, msgspec.Meta(description="exact text that occurs once; empty for a new file")
    ]
    new: str

    def path_from(self, cwd: str) -> str:
        """Returns the full path: from the job's folder, or else as `read_code` takes it."""
        in_job = os.path.join(full_path(cwd), self.path)
        is_as_read = os.path.exists(self.path) and not os.path.exists(in_job)
        return full_path(self.path) if is_as_read else in_job


ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)


@dataclass(frozen=True)
class Progress:
    text: str
    # An alert stays on screen; other progress replaces the line before it.
    alert: bool = False
    # The live figures behind the text, one for each rank of a job that is being watched.
    heartbeats: "tuple[Heartbeat, ...]" = ()


@dataclass(frozen=True)
class NewRun:
    """What a handler returns in place of a report that is to be saved."""

    report: "Report"
    evidence: "JobEvidence | None" = None


@dataclass(frozen=True)
class Context:
    """What the caller lends a handler. Handlers block, and return soon after `cancelled` is set."""

    progress: Callable[[Progress], None] = lambda _: None
    cancelled: threading.Event = field(default_factory=threading.Event)
    # A job may use the standard streams and receive Stoker's signals. Never so in a chat.
    shares_terminal: bool = False
    # What the user said cannot change: each a judging.fixes.Need.
    fixed: frozenset[str] = frozenset()
    # The texts of the approvals that the user gave. None where they typed the call themselves.
    approved: Container[str] | None = None
    # The files that earlier reports name, which a model may read wherever they lie.
    named_files: frozenset[str] = frozenset()

    def say(self, text: str, alert: bool = False) -> None:
        self.progress(Progress(text, alert))


@dataclass(frozen=True)
class Capability(Generic[ArgumentsT]):
    """A command, a slash command and a model's tool in one, with what front ends know of it."""

    name: str
    summary: str
    arguments: type[ArgumentsT]
    # "module:function", imported on first use to keep start-up quick.
    handler: str
    # The agent's name for it, or None where the agent has no use for it.
    tool: str | None = None
    # Defaults that differ in a chat, where nobody wants to wait for a job to end.
    chat_defaults: Mapping[str, object] = field(default_factory=dict)
    # Says exactly what would happen. Set on whatever needs the user's approval in a chat.
    approval: Callable[[ArgumentsT], str] | None = None
    # Its approval holds a diff, and may be that much longer.
    shows_diff: bool = False
    # The files or the folder whose source code a call would show to a model.
    reads: Callable[[ArgumentsT], list[str]] = lambda _: []
    # False for a look-up, which a chat neither draws nor waits for once it is cancelled.
    is_measurement: bool = True
    # On the command line, its job keeps the standard streams and gives the exit status.
    wraps_job: bool = False
    # Its one path may be a pattern, which a shell expands unless it is quoted.
    takes_pattern: bool = False
    # Arguments that shape only the full report, and so ask for it.
    implies_full: tuple[str, ...] = ()
    # On the command line, it takes --csv too.
    has_csv: bool = False
    # "module:function" of a screen that takes the arguments, and opens where there is a terminal.
    screen: str | None = None

    @property
    def tool_description(self) -> str:
        return self.summary + (" The user is asked to approve it." if self.approval else "")

    def parse(self, values: Mapping[str, Any]) -> ArgumentsT:
        try:
            return msgspec.convert(values, self.arguments, strict=False)
        except msgspec.ValidationError as error:
            problem = _in_plain_words(str(error), self.arguments, values)
            raise UsageError(f"Bad arguments for {self.name}: {problem}") from error


def full_path(typed: str) -> str:
    """Returns the absolute form of a typed path, for an approval to name."""
    return os.path.abspath(os.path.expanduser(typed))


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _in_plain_words(problem: str, arguments: type[Arguments], values: Mapping[str, Any]) -> str:
    """Rewords a msgspec error such as "Expected `int | null` - at `$.steps`" for a user."""
    from msgspec import inspect

    at = re.search(r"at `\$\.(\w+)`$", problem)
    if at is None:
        return problem
    [bad] = [each for each in msgspec.structs.fields(arguments) if each.name == at[1]]
    kind = inspect.type_info(bad.type)
    while isinstance(kind, inspect.Metadata | inspect.UnionType):
        kind = kind.type if isinstance(kind, inspect.Metadata) else kind.types[0]
    name, value = bad.name if bad.required else flag(bad.name), values[bad.name]
    match kind:
        case inspect.LiteralType():
            wanted = f"one of {', '.join(map(str, kind.values))}"
        case inspect.IntType() | inspect.FloatType():
            limits = {"above": kind.gt, "from": kind.ge, "up to": kind.le}
            wanted = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            wanted += "".join(f" {word} {n:.16g}" for word, n in limits.items() if n is not None)
        case _:
            return f"{name} is empty." if value == "" else problem
    return f"{name} takes {wanted}, not {value!r:.40}."
