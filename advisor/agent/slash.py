"""Slash commands: the capabilities, typed in the chat, and those about the conversation itself."""

import argparse
import asyncio
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from stoker.advisor.agent import events
from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.agent.turn import Turn
from stoker.advisor.capabilities.arguments import add_arguments, arranged, values_from
from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog import CAPABILITIES, TOOLS
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import redact
from stoker.advisor.units import counted
from stoker.tools.errors import StokerError, UsageError

_HTML_SUFFIXES = (".html", ".htm")


@dataclass(frozen=True)
class ChatCommand:
    """A slash command that is about the conversation itself, and is no capability."""

    name: str
    # Its one optional argument.
    argument: str | None
    summary: str

    @property
    def synopsis(self) -> str:
        return f"/{self.name} [{self.argument}]" if self.argument else f"/{self.name}"


CHAT_COMMANDS = (
    ChatCommand("clear", None, "Start a new conversation."),
    ChatCommand("resume", "ID", "List earlier conversations, or reopen one."),
    ChatCommand("export", "FILE", "Write the plan and the conversation, as .md or .html."),
    ChatCommand("model", "NAME", "Show or change the model; `builtin` uses none."),
    ChatCommand("tools", None, "List what the advisor can use."),
    ChatCommand("context", None, "Show the tokens used and the constraints remembered."),
    ChatCommand("compact", None, "Replace what the model remembers with a digest."),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. Usage: {self.synopsis()}")

    def synopsis(self) -> str:
        words = self.format_usage().split()[1:]
        words += ["--", "..."] if "--command" in self._option_string_actions else []
        return " ".join([*words[:-1], "COMMAND..."] if words[-1] == "..." else words)


def is_slash_command(text: str) -> bool:
    """Returns whether the text is a command like `/run`, and not a path like `/usr/bin/python`."""
    match = re.match(r"/([a-z-]*)(?:\s|$)", text)
    if match is None:
        return False
    names = [each.name for each in CAPABILITIES] + [each.name for each in CHAT_COMMANDS]
    known = any(name.split()[0] == match[1] for name in names)
    return known or not match[1] or not os.path.exists(f"/{match[1]}")


def synopsis(capability: Capability[Any]) -> str:
    return _parser(capability).synopsis()


def parse_chat_command(text: str) -> tuple[str, str] | None:
    """Returns the name and the argument, or "", if the text is one of CHAT_COMMANDS."""
    for command in CHAT_COMMANDS:
        if match := re.fullmatch(rf"/{command.name}(\s.*)?", text, re.DOTALL):
            argument = (match[1] or "").strip().removeprefix("@").strip("\"'")
            if argument and (
                not command.argument or argument[0] == "-" or not argument.isprintable()
            ):
                raise UsageError(f"Usage: {command.synopsis}")
            return command.name, argument
    return None


def parse_slash_command(text: str) -> Call:
    for capability in CAPABILITIES:
        if match := re.fullmatch(rf"/{capability.name}(\s.*)?", text, re.DOTALL):
            words = arranged(capability, _split(match[1] or "", capability))
            parsed = _parser(capability).parse_args(words)
            return Call.parse(capability, values_from(capability, vars(parsed)))
    raise UsageError(f"There is no command {text.split()[0]}. /help lists them.")


def _parser(capability: Capability[Any]) -> _Parser:
    parser = _Parser(prog=f"/{capability.name}", add_help=False)
    add_arguments(parser, capability)
    return parser


def _split(text: str, capability: Capability[Any]) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        if capability.approval is None:
            # An apostrophe in a question is not a quote.
            return text.split()
        raise UsageError(f"Cannot split that into words: {error}.") from error


def list_conversations(present: Transcript) -> str:
    others = [each for each in Transcript.recent() if each.id != present.id]
    if not others:
        return "There is no other conversation to resume."
    lines = [f"{each.id}  {each.title}" for each in others]
    return "\n".join([*lines, "/resume ID opens one, and its last 6 characters are enough."])


def list_tools() -> str:
    lines = [
        f"{each.tool}{f' (/{each.name})' if each in CAPABILITIES else ''}"
        f"{', needs approval' if each.approval else ''}"
        for each in TOOLS
    ]
    return "\n".join(["The advisor can use these, and has no shell:", *lines])


def describe_model(model: ModelSettings | None) -> str:
    if model is None:
        return "The built-in advisor answers, and nothing is sent to a language model."
    return f"{model.name} answers, at {redact(model.base_url)}."


def describe_context(transcript: Transcript, model: ModelSettings | None) -> str:
    lines = [
        f"Conversation {transcript.id}: {counted(len(transcript.messages()), 'message')}, "
        f"{counted(len(transcript.measurements()), 'measurement')}.",
        describe_model(model),
    ]
    if uses := transcript.events_of(events.TokensUsed):
        total = transcript.tokens()
        lines.append(total.notice if total else "The model's server reports no token counts.")
        if uses[-1].input_tokens is not None:
            lines.append(f"The last request held {uses[-1].input_tokens:,} tokens.")
    lines += [f"Constraint: {each.words}." for each in constraints_of(transcript.events)]
    return "\n".join([*lines, f"It is kept in {transcript.folder}"])


async def export(name: str, turn: Turn) -> str:
    """Writes the conversation to a file, and returns what to tell the user."""
    from stoker.advisor.agent.exporting import conversation_html, conversation_markdown

    if not turn.transcript.messages():
        raise UsageError("There is nothing to export yet.")
    path = Path(os.path.expanduser(name or f"stoker-{turn.transcript.id}.md")).absolute()
    render = conversation_html if path.suffix.lower() in _HTML_SUFFIXES else conversation_markdown
    content = await asyncio.to_thread(render, turn.transcript)
    exists = os.path.lexists(path)
    if exists and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file. Name one, as in /export plan.md")
    if exists and not await turn.ask(f"Overwrite: {path}\nWith this conversation and its plan."):
        return "Nothing was written. /export takes another file's name."
    try:
        with path.open("w" if exists else "x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise StokerError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
    return f"Wrote the plan and the conversation to {path}"
