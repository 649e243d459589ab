"""What happens in a conversation. Screens draw these, and transcripts store them."""

from typing import Protocol

from msgspec import Struct

from stoker.advisor.report.schema import Report, Source


class _Event(Struct, frozen=True, tag=True):
    pass


class UserSaid(_Event, frozen=True):
    text: str


class Attached(_Event, frozen=True):
    source: Source
    truncated: bool

    @property
    def notice(self) -> str:
        extent = ": it is long, so only its start and end are read" if self.truncated else ""
        return f"Attached {self.source.path}{extent}."


class ReplyText(_Event, frozen=True):
    """A fragment of Markdown. Consecutive fragments make one reply."""

    text: str


class ApprovalAnswered(_Event, frozen=True):
    description: str
    approved: bool

    @property
    def notice(self) -> str:
        return f"{'Approved' if self.approved else 'Declined'}. {self.description.splitlines()[0]}"


class ToolStarted(_Event, frozen=True):
    title: str


class ToolProgress(_Event, frozen=True):
    text: str
    alert: bool


class ToolFinished(_Event, frozen=True):
    report: Report
    # The user wants to see it. Otherwise it is a look-up that only feeds the reply.
    drawn: bool
    measurement: bool


class ToolFailed(_Event, frozen=True):
    reason: str


class UnsupportedFigures(_Event, frozen=True):
    figures: list[str]

    @property
    def warning(self) -> str:
        return f"Not backed by a measurement, a guide or your messages: {', '.join(self.figures)}"


class UnknownGuides(_Event, frozen=True):
    guides: list[str]

    @property
    def warning(self) -> str:
        return f"Cited, but there is no such guide: {', '.join(self.guides)}"


class TokensUsed(_Event, frozen=True):
    """The tokens of one request to the model. None where its server does not say."""

    input_tokens: int | None
    output_tokens: int | None

    @property
    def notice(self) -> str:
        if self.input_tokens is None or self.output_tokens is None:
            return "Tokens: not reported by the server."
        return f"Tokens: {self.input_tokens:,} in, {self.output_tokens:,} out."


class Compacted(_Event, frozen=True):
    """Marks where the model begins to know the earlier turns only by a digest."""


class Switched(_Event, frozen=True):
    """Tells a screen to draw the transcript anew, after /clear or /resume. Never stored."""


class Notice(_Event, frozen=True):
    text: str


class TurnFailed(_Event, frozen=True):
    reason: str


Event = (
    UserSaid
    | Attached
    | ReplyText
    | ApprovalAnswered
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | ToolFailed
    | UnsupportedFigures
    | UnknownGuides
    | TokensUsed
    | Compacted
    | Switched
    | Notice
    | TurnFailed
)


class Listener(Protocol):
    """The user's side of a conversation."""

    async def show(self, event: Event) -> None: ...

    async def approve(self, description: str) -> bool: ...


class Unattended:
    """Marks a listener whose approvals were given beforehand, with nobody there to read them."""
