"""The advisor that is a language model: a LangChain agent, with the capabilities as its tools."""

import asyncio
import os
import sqlite3
from collections.abc import Mapping
from importlib import resources
from typing import Any

import aiosqlite
import langsmith
import openai
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.state import CompiledStateGraph

from stoker.advisor.agent.briefing import (
    REJECTED,
    brief_code,
    brief_constraints,
    brief_earlier_turns,
    brief_message,
    brief_report,
)
from stoker.advisor.agent.builtin.answers import guides_by_id
from stoker.advisor.agent.events import (
    ApprovalAnswered,
    Compacted,
    Notice,
    ReplyText,
    TokensUsed,
    UnknownGuides,
    UnsupportedFigures,
    UserSaid,
)
from stoker.advisor.agent.messages import Message
from stoker.advisor.agent.model.client import connect
from stoker.advisor.agent.model.guardrails import MALFORMED, Guardrails, explain_failure
from stoker.advisor.agent.model.reply_checks import cited_guides, unsupported_figures
from stoker.advisor.agent.sharing import Sharing
from stoker.advisor.agent.turn import Turn
from stoker.advisor.capabilities.arguments import parameters
from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog import TOOLS
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import redact
from stoker.advisor.views.export import report_markdown
from stoker.tools.errors import StokerError, UsageError

CUT_SHORT = "The server cut this reply short, at its limit on tokens."
_NOT_SHARED = "Not run: the user does not share this code. Advise from the reports and the guides."
_MAX_RECALLED_REPLY_CHARS = 2000

Agent = CompiledStateGraph[Any, Any, Any, Any]


class ModelAdvisor:
    def __init__(self, settings: ModelSettings) -> None:
        # This overrides the environment without changing it: jobs inherit it as it was.
        langsmith.configure(enabled=False)
        self._settings = settings
        self._prompt = (
            resources.files("stoker.advisor.agent.model").joinpath("prompt.md").read_text()
        )

    async def reply(self, message: Message, turn: Turn) -> None:
        prompt = f"{self._prompt}\nThe working folder is {os.getcwd()}"
        proxy = os.environ.get("OPENAI_PROXY") or None
        # Two measurements at once would disturb each other, and a user answers one question.
        one_at_a_time = asyncio.Lock()
        sharing = Sharing(self._settings, turn)
        try:
            memory = aiosqlite.connect(turn.transcript.private_file("memory.sqlite"))
            # A second interrupt skips the closing, and this thread must not then keep Stoker alive.
            memory._thread.daemon = True
            # LangChain's shared client would keep connections open past their event loop.
            async with (
                memory,
                openai.DefaultAsyncHttpxClient(proxy=proxy) as connections,
            ):
                agent = create_agent(
                    connect(self._settings, connections),
                    [_make_tool(each, turn, sharing, one_at_a_time) for each in TOOLS],
                    system_prompt=f"{prompt}\n\n{brief_constraints(turn.transcript)}".strip(),
                    middleware=[Guardrails(turn, self._settings)],
                    checkpointer=AsyncSqliteSaver(memory),
                )
                remembers = bool(await _history(agent, turn))
                opening = await _opening(message, turn, sharing, remembers=remembers)
                try:
                    await self._stream(agent, opening, turn)
                finally:
                    # Half a reply is on screen too, and its figures are no safer.
                    await self._check(await _history(agent, turn), turn)
        except (OSError, sqlite3.Error) as error:
            raise StokerError(
                f"Cannot keep the model's memory in {turn.transcript.folder}: {error}. "
                "Start a new conversation, or set XDG_STATE_HOME to a writable local folder."
            ) from error
        if not _said(turn).strip():
            raise StokerError("The model's reply was empty. Ask again, or try another model.")

    async def _check(self, history: list[AnyMessage], turn: Turn) -> None:
        """Warns of the reply's unsupported figures, and of cited guides that do not exist."""
        reply = _said(turn)
        evidence = [self._prompt, *(old.text for old in history if not isinstance(old, AIMessage))]
        evidence.append(brief_constraints(turn.transcript))
        evidence += [each.description for each in turn.transcript.events_of(ApprovalAnswered)]
        evidence += [
            # Without Markdown's escapes, which would part a figure from its unit.
            report_markdown(report).decode().replace("\\", "")
            for report in turn.transcript.measurements()
        ]
        if figures := unsupported_figures(reply, evidence):
            await turn.emit(UnsupportedFigures(figures))
        if cited := cited_guides(reply):
            guides = await asyncio.to_thread(guides_by_id)
            if unknown := [name for name in cited if name not in guides]:
                await turn.emit(UnknownGuides(unknown))

    async def _stream(self, agent: Agent, opening: list[AnyMessage], turn: Turn) -> None:
        try:
            # Each step is on disk before the next starts, in case Stoker is killed.
            async for part in agent.astream(
                {"messages": opening},
                _thread(turn),
                stream_mode=["messages", "updates", "custom"],
                durability="sync",
                version="v2",
            ):
                # The stream also carries tool results.
                if part["type"] == "messages":
                    chunk = part["data"][0]
                    if isinstance(chunk, AIMessage) and chunk.text:
                        await turn.emit(ReplyText(str(chunk.text)))
                elif part["type"] == "custom":
                    await turn.emit(part["data"])
                elif part["type"] == "updates" and (update := part["data"].get("model")):
                    reply = update["messages"][-1]
                    ending = reply.response_metadata
                    if ending.get("finish_reason") == "length" or ending.get("incomplete_details"):
                        await turn.emit(Notice(CUT_SHORT))
                    usage = reply.usage_metadata or {}
                    await turn.emit(
                        TokensUsed(usage.get("input_tokens"), usage.get("output_tokens"))
                    )
        except (StokerError, sqlite3.Error):
            raise
        except Exception as error:
            raise StokerError(explain_failure(error, self._settings)) from error


def _thread(turn: Turn) -> RunnableConfig:
    """Returns the model's thread in this conversation's database. /compact starts a new one."""
    compactions = turn.transcript.events.count(Compacted())
    return {"configurable": {"thread_id": f"conversation{compactions or ''}"}}


async def _history(agent: Agent, turn: Turn) -> list[AnyMessage]:
    return list((await agent.aget_state(_thread(turn))).values.get("messages", []))


async def _opening(
    message: Message, turn: Turn, sharing: Sharing, *, remembers: bool
) -> list[AnyMessage]:
    unseen = turn.transcript.reports_since_last_reply()
    has_script = any(each.kind and each.text for each in message.attachments)
    excerpts = await sharing.around_findings(unseen[-1]) if unseen and not has_script else []
    briefing = "\n".join([brief_message(message, unseen), *map(brief_code, excerpts)])
    digest = "" if remembers else brief_earlier_turns(turn.transcript)
    replies = [event.text for event in turn.transcript.events_of(ReplyText)]
    if not digest or not replies:
        return [HumanMessage(f"{digest}\n\n{briefing}" if digest else briefing)]
    # As the model's own message, the last reply cannot vouch for a figure.
    last_reply = AIMessage(redact(replies[-1])[:_MAX_RECALLED_REPLY_CHARS])
    return [HumanMessage(digest), last_reply, HumanMessage(briefing)]


def _said(turn: Turn) -> str:
    """Returns all of the replies to the present message."""
    replies: list[str] = []
    for event in turn.transcript.events:
        if isinstance(event, UserSaid):
            replies.clear()
        elif isinstance(event, ReplyText):
            replies.append(event.text)
    return "\n".join(replies)


def _make_tool(
    capability: Capability[Any], turn: Turn, sharing: Sharing, one_at_a_time: asyncio.Lock
) -> BaseTool:
    async def use(**values: Any) -> str:
        async with one_at_a_time:
            return await _use(capability, values, turn, sharing)

    return StructuredTool(
        name=capability.tool or "",
        description=capability.tool_description,
        args_schema=parameters(capability),
        coroutine=use,
    )


async def _use(
    capability: Capability[Any], values: Mapping[str, Any], turn: Turn, sharing: Sharing
) -> str:
    """Runs one of the model's calls, once it is approved, and returns what the model is told."""
    try:
        if MALFORMED in values:
            raise UsageError(f"The arguments for {capability.tool} were not a JSON object.")
        # Before the call is checked, as what is wrong with an edit tells something of its file.
        for name in capability.reads(Call.unchecked(capability, values).arguments):
            if not await sharing.allows(sharing.code().folder_of(name)):
                return _NOT_SHARED
        call = Call.parse(capability, values)
    except UsageError as error:
        await turn.emit(Notice(f"The model's call was not run. {error}"))
        return f"Not run. {error}"
    try:
        turn.raise_if_cancelled()
        if not await turn.approve(call):
            return REJECTED
        report = await turn.run(call)
        turn.raise_if_cancelled()
    except StokerError as error:
        return f"Failed. {error}"
    excerpts = await sharing.around_findings(report)
    return "\n".join([brief_report(report), *map(brief_code, excerpts)])
