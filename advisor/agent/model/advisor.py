"""The advisor that is a language model: a LangChain agent, with the capabilities as its tools."""

import asyncio
import os
import sqlite3
from collections.abc import Mapping
from importlib import resources
from typing import Any

import langsmith
import openai
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.state import CompiledStateGraph
from pydantic import SecretStr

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
from stoker.advisor.agent.model.briefing import (
    brief_constraints,
    brief_earlier_turns,
    brief_message,
    brief_report,
)
from stoker.advisor.agent.model.guardrails import MALFORMED, Guardrails, explain_failure
from stoker.advisor.agent.model.reply_checks import cited_guides, unsupported_figures
from stoker.advisor.agent.turn import Turn
from stoker.advisor.capabilities.arguments import parameters
from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog import CAPABILITIES
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import redact
from stoker.tools.errors import StokerError, UsageError

# A local server may first have to load the model.
REQUEST_TIMEOUT_S = 180
CUT_SHORT = "The server cut this reply short, at its limit on tokens."
_REJECTED = "Not run: the user rejected this call. Do not try it again unless they ask."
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
        try:
            memory_path = turn.transcript.private_file("memory.sqlite")
            # LangChain's shared client would keep connections open past their event loop.
            async with (
                AsyncSqliteSaver.from_conn_string(str(memory_path)) as memory,
                openai.DefaultAsyncHttpxClient(proxy=proxy) as connections,
            ):
                agent = create_agent(
                    self._client(connections),
                    [_make_tool(each, turn, one_at_a_time) for each in CAPABILITIES if each.tool],
                    system_prompt=f"{prompt}\n\n{brief_constraints(turn.transcript)}".strip(),
                    middleware=[Guardrails(turn)],
                    checkpointer=memory,
                )
                opening = _opening(message, turn, remembers=bool(await _history(agent, turn)))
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
        if figures := unsupported_figures(reply, evidence):
            await turn.emit(UnsupportedFigures(figures))
        if cited := cited_guides(reply):
            guides = await asyncio.to_thread(guides_by_id)
            if unknown := [name for name in cited if name not in guides]:
                await turn.emit(UnknownGuides(unknown))

    def _client(self, connections: openai.DefaultAsyncHttpxClient) -> ChatOpenAI:
        return ChatOpenAI(
            model=self._settings.name,
            base_url=self._settings.base_url,
            # The client insists on a key, which a local server ignores.
            api_key=SecretStr(self._settings.api_key or "none"),
            reasoning_effort=self._settings.reasoning_effort,
            http_async_client=connections,
            openai_proxy=None,
            use_responses_api=False,
            timeout=REQUEST_TIMEOUT_S,
            stream_chunk_timeout=REQUEST_TIMEOUT_S,
            require_finish_signal=True,
            max_retries=2,
        )

    async def _stream(self, agent: Agent, opening: list[AnyMessage], turn: Turn) -> None:
        try:
            # Each step is on disk before the next starts, in case Stoker is killed.
            async for part in agent.astream(
                {"messages": opening},
                _thread(turn),
                stream_mode=["messages", "updates"],
                durability="sync",
                version="v2",
            ):
                # The stream also carries tool results.
                if part["type"] == "messages":
                    chunk = part["data"][0]
                    if isinstance(chunk, AIMessage) and chunk.text:
                        await turn.emit(ReplyText(str(chunk.text)))
                elif part["type"] == "updates" and (update := part["data"].get("model")):
                    reply = update["messages"][-1]
                    if reply.response_metadata.get("finish_reason") == "length":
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


def _opening(message: Message, turn: Turn, *, remembers: bool) -> list[AnyMessage]:
    briefing = brief_message(message, turn.transcript.reports_since_last_reply())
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


def _make_tool(capability: Capability[Any], turn: Turn, one_at_a_time: asyncio.Lock) -> BaseTool:
    async def use(**values: Any) -> str:
        async with one_at_a_time:
            return await _use(capability, values, turn)

    approval = " The user is asked to approve it." if capability.approval else ""
    return StructuredTool(
        name=capability.tool or "",
        description=capability.summary + approval,
        args_schema=parameters(capability),
        coroutine=use,
    )


async def _use(capability: Capability[Any], values: Mapping[str, Any], turn: Turn) -> str:
    """Runs one of the model's calls, once it is approved, and returns what the model is told."""
    try:
        if MALFORMED in values:
            raise UsageError(f"The arguments for {capability.tool} were not a JSON object.")
        call = Call.parse(capability, values)
    except UsageError as error:
        await turn.emit(Notice(f"The model's call was not run. {error}"))
        return f"Not run. {error}"
    try:
        turn.raise_if_cancelled()
        return brief_report(await turn.run(call)) if await turn.approve(call) else _REJECTED
    except StokerError as error:
        return f"Failed. {error}"
