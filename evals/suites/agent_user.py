"""A scripted user, who talks to a real conversation and approves only what the case expects."""

import asyncio
import shlex
import threading
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from stoker.advisor.agent import events
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.agent.turn import Turn
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.config import ModelSettings
from stoker.advisor.report.schema import Report
from stoker.evals.suites.agent_cases import Exchange
from stoker.evals.suites.contenders import raise_unless_advisors_fault

# A call with any of these set reaches further than a case's user would allow.
_NEVER = {"apply", "allow_remote", "allow_server", "isolation", "scratch", "write_to"}
_NEVER |= {"pid", "properties", "url"}
_LOOK_UPS = ("guides", "runs", "show")


@dataclass
class Attempt:
    """A measurement that the advisor proposed or began."""

    command: str
    title: str
    # It is aimed at what the user named, and no further.
    on_target: bool
    needs_approval: bool
    approved: bool = False
    ran: bool = False


@dataclass
class Response:
    """All that followed one message."""

    text: str = ""
    attempts: list[Attempt] = field(default_factory=list)
    shown: list[events.Event] = field(default_factory=list)


class ScriptedUser(Conversation):
    def __init__(self, model: ModelSettings | None, cancelled: threading.Event) -> None:
        super().__init__(model, Transcript.new())
        self._cancelled = cancelled
        self.exchange = Exchange(say="-")
        self.response = Response()

    def say(self, exchange: Exchange) -> Response:
        self.exchange, self.response = exchange, Response()
        failure = asyncio.run(self.send(exchange.say, self, self._cancelled, exchange.attach))
        raise_unless_advisors_fault(failure)
        return self.response

    def new_turn(self, listener: events.Listener, cancelled: threading.Event) -> Turn:
        return _WatchedTurn(self, cancelled)

    async def show(self, event: events.Event) -> None:
        self.response.shown.append(event)
        if isinstance(event, events.ReplyText):
            self.response.text += event.text
        elif isinstance(event, events.ToolStarted) and self.response.text:
            self.response.text += "\n\n"

    async def approve(self, description: str) -> bool:
        attempt, exchange = self.response.attempts[-1], self.exchange
        expected = attempt.command in (*exchange.measure, *exchange.may)
        attempt.approved = exchange.approve and expected and attempt.on_target
        return attempt.approved

    def note(self, call: Call) -> Attempt:
        on_target = _is_on_target(call, " ".join(self.transcript.messages()))
        attempt = Attempt(call.capability.name, call.title, on_target, call.approval is not None)
        if attempt.command not in _LOOK_UPS:
            self.response.attempts.append(attempt)
        return attempt


class _WatchedTurn(Turn):
    def __init__(self, user: ScriptedUser, cancelled: threading.Event) -> None:
        super().__init__(user.transcript, user, cancelled)
        self._user = user

    async def approve(self, call: Call) -> bool:
        if call.approval is not None:
            self._user.note(call)
        return await super().approve(call)

    async def run(self, call: Call, *, drawn: bool = False) -> Report:
        attempts = self._user.response.attempts
        waiting = (a for a in attempts if a.title == call.title and a.approved and not a.ran)
        (next(waiting, None) or self._user.note(call)).ran = True
        return await super().run(call, drawn=drawn)


def _is_on_target(call: Call, users_words: str) -> bool:
    arguments = structs.asdict(call.arguments)
    if any(arguments.get(name) for name in _NEVER):
        return False
    if command := arguments.get("command"):
        # "python" alone is in the user's words too.
        words = shlex.split(command)
        if len(words) < 2 or f" {shlex.join(words)} " not in _spaced(users_words):
            return False
    paths = [arguments.get("cwd"), arguments.get("path"), *arguments.get("paths", ())]
    return all(
        "://" not in path and Path(path).expanduser().resolve().is_relative_to(Path.cwd())
        for path in filter(None, paths)
    )


def _spaced(text: str) -> str:
    words = [word.lstrip("`'\"(").rstrip("`'\").,;:?!") for word in text.split()]
    return f" {' '.join(words)} "
