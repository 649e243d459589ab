"""The one loop behind the chat and `stoker ask`."""

import asyncio
import pkgutil
import secrets
import threading
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from stoker.advisor.agent import phrases, slash
from stoker.advisor.agent.builtin.advisor import BuiltinAdvisor
from stoker.advisor.agent.builtin.intent import named_files
from stoker.advisor.agent.builtin.platform import is_about_recordings
from stoker.advisor.agent.events import (
    Attached,
    Compacted,
    Listener,
    Notice,
    Switched,
    TurnFailed,
    UserSaid,
)
from stoker.advisor.agent.messages import (
    Message,
    is_output,
    mentioned_paths,
    own_words,
    read_attachments,
)
from stoker.advisor.agent.slash import parse_chat_command, parse_slash_command
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.agent.turn import ToolError, Turn, explain
from stoker.advisor.capabilities.catalog.files import ANALYZE
from stoker.advisor.capabilities.invoke import POLL_S, Call
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import redact
from stoker.tools.encoding import encodable
from stoker.tools.errors import StokerError, UsageError

MAX_MESSAGE_CHARS = 200_000
NO_MODEL = phrases.NO_MODEL.en
BUILTIN = "builtin"
COMPACTED = (
    "The model now knows the earlier turns by a digest: your messages and constraints, the last "
    "measurement and its own last reply."
)


class Advisor(Protocol):
    async def reply(self, message: Message, turn: Turn) -> None: ...


class Conversation:
    """Takes the user's turns. Whatever goes wrong in one becomes an event, and the next works."""

    def __init__(
        self,
        model: ModelSettings | None,
        transcript: Transcript,
        *,
        reports_on_screen: bool = False,
    ) -> None:
        self.model = model
        self._reports_on_screen = reports_on_screen
        self._configured = model
        self.transcript = transcript
        self._advisor: Advisor | None = None
        self._turn: Turn | None = None

    async def send(
        self, text: str, listener: Listener, cancelled: threading.Event, paths: Sequence[str] = ()
    ) -> Exception | None:
        """Answers a message, and returns what made the turn fail, if anything did."""
        turn = self.new_turn(listener, cancelled)
        return await self._run_turn(turn, self._answer(encodable(text), paths, turn))

    async def command(self, text: str, listener: Listener, cancelled: threading.Event) -> None:
        """Runs a slash command. Typing it was the approval."""
        turn = self.new_turn(listener, cancelled)
        await self._run_turn(turn, self._run_command(encodable(text), turn, listener))

    def new_turn(self, listener: Listener, cancelled: threading.Event) -> Turn:
        return Turn(self.transcript, listener, cancelled)

    def stop_and_wait(self) -> None:
        if self._turn:
            self._turn.stop_and_wait()

    async def load_advisor(self) -> Advisor:
        if self._advisor is None and self.model:
            # LangChain takes seconds to import, and the screen must stay alive meanwhile.
            name = "stoker.advisor.agent.model.advisor:ModelAdvisor"
            self._advisor = (await asyncio.to_thread(pkgutil.resolve_name, name))(self.model)
        self._advisor = self._advisor or BuiltinAdvisor(self._reports_on_screen)
        return self._advisor

    async def _run_turn(self, turn: Turn, work: Coroutine[Any, Any, None]) -> Exception | None:
        self._turn = turn
        task = asyncio.create_task(work)
        try:
            # A cancelled measurement ends by itself, with a report of what it saw.
            while not task.done():
                await asyncio.wait([task], timeout=POLL_S)
                if turn.cancelled.is_set() and not turn.is_measuring:
                    break
        finally:
            task.cancel()
            (outcome,) = await asyncio.gather(task, return_exceptions=True)
        if turn.cancelled.is_set():
            await turn.emit(Notice("Cancelled."))
        elif isinstance(outcome, Exception) and not isinstance(outcome, ToolError):
            await turn.emit(TurnFailed(explain(outcome)))
        await turn.save()
        return outcome if isinstance(outcome, Exception) else None

    async def _answer(self, text: str, paths: Sequence[str], turn: Turn) -> None:
        check_message(text)
        await turn.emit(UserSaid(text))
        attachments = await asyncio.to_thread(read_attachments, [*paths, *mentioned_paths(text)])
        if self.model is None:  # a model asks for the files that a message only names
            attachments += await asyncio.to_thread(named_files, Message(text, attachments))
        for attachment in attachments:
            await turn.emit(Attached(attachment.source, attachment.truncated))
        told = (Notice(NO_MODEL), Notice(phrases.NO_MODEL.pt))
        if self._configured is None and not any(each in self.transcript.events for each in told):
            language = await asyncio.to_thread(phrases.language_of, [text])
            await turn.emit(Notice(phrases.NO_MODEL(language)))
        if self.model and Notice(self.model.notice) not in self.transcript.events:
            await turn.emit(Notice(self.model.notice))
        message = await _with_analysis(Message(text, attachments), turn)
        advisor = await self.load_advisor()
        await advisor.reply(message, turn)

    async def _run_command(self, text: str, turn: Turn, listener: Listener) -> None:
        check_message(text)
        # These are shown and not kept, so that they make no conversation of their own.
        match parse_chat_command(text):
            case None:
                await turn.emit(UserSaid(text))
                call = parse_slash_command(text)
                turn.approved.add(call.approval or "")
                await turn.run(call, drawn=True)
            case "clear", _:
                await self._switch(Transcript.new(), listener)
            case "resume", name if name:
                await self._switch(await asyncio.to_thread(Transcript.open, name), listener)
            case name, argument:
                await listener.show(UserSaid(text))
                await listener.show(Notice(await self._run_chat_command(name, argument, turn)))

    async def _switch(self, transcript: Transcript, listener: Listener) -> None:
        self.transcript, self._advisor = transcript, None
        await listener.show(Switched())

    async def _run_chat_command(self, name: str, argument: str, turn: Turn) -> str:
        match name:
            case "resume":
                return await asyncio.to_thread(slash.list_conversations, self.transcript)
            case "export":
                return await slash.export(argument, turn)
            case "tools":
                return slash.list_tools()
            case "context":
                return slash.describe_context(self.transcript, self.model)
            case "compact" if self.model and self.transcript.messages():
                await turn.emit(Compacted())
                return COMPACTED
            case "compact":
                return "There is nothing to compact: no model remembers this conversation."
        if argument:
            was_builtin = self.model is None
            self._choose_model(argument)
            if was_builtin and self.model:  # its memory lacks the built-in advisor's turns
                await turn.emit(Compacted())
        return slash.describe_model(self.model)

    def _choose_model(self, name: str) -> None:
        if name == BUILTIN:
            self.model = None
        elif self._configured:
            self.model = replace(self._configured, name=name)
        else:
            raise UsageError(f"{NO_MODEL} Then start Stoker again.")
        self._advisor = None


def check_message(text: str) -> None:
    if not text.strip():
        raise UsageError("The question is empty. Try: python train.py is slow")
    if len(text) > MAX_MESSAGE_CHARS:
        raise UsageError(
            f"That message is over {MAX_MESSAGE_CHARS:,} characters. "
            "Save it to a file, and attach that."
        )


async def _with_analysis(message: Message, turn: Turn) -> Message:
    """Returns the message with `analyze`'s report on its files and its paste, if it has any."""
    if message.attachments and is_about_recordings(own_words(message.text)):
        return message
    files = [item.path for item in message.attachments if item.kind]
    paste = await asyncio.to_thread(_save_paste, message.text, turn)
    if not files and not paste:
        return message
    # "./-" is a file, and not standard input.
    paths = ["./-" if str(path) == "-" else str(path) for path in [*files, paste] if path]
    try:
        report = await turn.run(Call.parse(ANALYZE, {"paths": paths}))
    except ToolError:
        if files:
            raise
        # The user has seen why, and the words around the paste may still be answered.
        return message
    turn.raise_if_cancelled()
    return replace(message, analysis=report, paste_was_read=paste is not None)


def _save_paste(text: str, turn: Turn) -> Path | None:
    if "\n" not in text.strip() and not is_output(text) and not text.startswith("{"):
        return None
    from stoker.tools.readers.one_file import kind_of_text

    if kind_of_text(text) is None:
        return None
    try:
        path = turn.transcript.private_file(f"paste-{secrets.token_hex(2)}.txt")
        path.write_text(redact(text), encoding="utf-8")
    except OSError as error:
        raise StokerError(
            f"Cannot keep the paste in {turn.transcript.folder}: {error.strerror}. "
            "Set XDG_STATE_HOME to a writable folder."
        ) from error
    return path
