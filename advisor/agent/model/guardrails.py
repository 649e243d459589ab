"""Keeps each exchange with the model well-formed and a turn finite, and explains a failure."""

import json
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import openai
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.messages.tool import tool_call

from stoker.advisor.agent.briefing import without_repeated_guides
from stoker.advisor.agent.events import Notice
from stoker.advisor.agent.turn import Turn
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import REDACTED, redact
from stoker.tools.errors import StokerError

# Enough to measure, read a few files, and make several attempts with a look between them.
MAX_TOOL_ROUNDS = 24
MAX_CALLS_A_ROUND = 6
MAX_HISTORY_CHARS = 100_000
OVERFLOWED = (
    "The conversation is too long for the model, so it gets this turn and your constraints alone. "
    "/compact gives it a digest of the rest."
)
CONTEXT_CUT = (
    "The server counted far fewer tokens than it was sent, so it seems to cut the conversation, "
    "and the model may not see your question. Raise its context to 32,768 tokens or more: for "
    "Ollama, start it with OLLAMA_CONTEXT_LENGTH=32768."
)
# Holds arguments that were not JSON, so that the call can fail like any other bad one.
MALFORMED = "malformed_json"

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
_MAX_DETAIL_CHARS = 300
# Prose and code take about 4 characters a token, and no tokenizer comes near this.
_MOST_CHARS_A_TOKEN = 8
_LEAST_TELLING_CHARS = 1000
# LangChain knows OpenAI's wording. Other servers have their own.
_OVERFLOW = re.compile(r"context (?:length|size|window)|maximum model length", re.IGNORECASE)


class Guardrails(AgentMiddleware[Any, Any, Any]):
    def __init__(self, turn: Turn, model: ModelSettings) -> None:
        self._turn = turn
        self._rounds = 0
        self._history_chars = MAX_HISTORY_CHARS
        # Without the first, reasoning is lost between calls, and without the second, token counts.
        self._settings: dict[str, Any] = (
            {"include": ["reasoning.encrypted_content"]}
            if model.uses_responses
            else {"stream_usage": True}
        )
        self._may_cut = not model.uses_responses
        # The characters and the tokens of the last request.
        self._last_size = (0, 0)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Handler,
    ) -> ModelResponse[Any]:
        self._turn.raise_if_cancelled()
        self._rounds += 1
        must_answer = self._rounds > MAX_TOOL_ROUNDS
        response = await self._send(
            request.override(tools=[] if must_answer else request.tools), handler
        )
        for message in response.result:
            if isinstance(message, AIMessage):
                _repair_calls(message, request.messages)
                if must_answer and message.tool_calls:
                    raise StokerError(
                        f"The model called tools {MAX_TOOL_ROUNDS} times over without answering, "
                        "and was stopped. Ask a narrower question, or try another model."
                    )
        return response

    async def _send(self, request: ModelRequest[Any], handler: Handler) -> ModelResponse[Any]:
        """Sends a request, and again with less if the server refused what it can do without."""
        while True:
            messages = _recent_turns(request.messages, self._history_chars)
            sent = request.override(
                messages=_with_guides_once(_answer_abandoned_calls(messages)),
                model_settings=self._settings,
            )
            try:
                response = await handler(sent)
            except openai.APIError as error:
                if is_overflow(error) and len(_recent_turns(messages, 0)) < len(messages):
                    self._history_chars = 0
                    await self._turn.emit(Notice(OVERFLOWED))
                elif "stream_options" in str(error) and self._settings.get("stream_usage"):
                    self._settings = {"stream_usage": False}
                elif error.param == "include" and self._settings:  # a model that does not reason
                    self._settings = {}
                else:
                    raise
            else:
                self._warn_if_cut(sent, response)
                return response

    def _warn_if_cut(self, request: ModelRequest[Any], response: ModelResponse[Any]) -> None:
        """Warns once a turn if the request, or what it added to the last, has too few tokens."""
        usage = getattr(response.result[-1], "usage_metadata", None)
        if not (self._may_cut and usage and (tokens := usage["input_tokens"])):
            return
        chars, (last_chars, last_tokens) = _chars_of(request), self._last_size
        self._last_size = chars, tokens
        if any(
            some_chars > max(_LEAST_TELLING_CHARS, _MOST_CHARS_A_TOKEN * some_tokens)
            for some_chars, some_tokens in [
                (chars, tokens),
                (chars - last_chars, tokens - last_tokens),
            ]
        ):
            self._may_cut = False
            # By the stream, or it could overtake the reply's fragments and split the reply.
            request.runtime.stream_writer(Notice(CONTEXT_CUT))


def _chars_of(request: ModelRequest[Any]) -> int:
    """Returns a request's length, with a run of one character, which is one token, as one."""
    texts = [request.system_prompt or "", *(message.text for message in request.messages)]
    texts += [json.dumps(getattr(tool, "args_schema", "")) for tool in request.tools]
    return len(re.sub(r"(.)\1+", r"\1", "".join(texts)))


def _with_guides_once(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    sent: set[str] = set()
    return [
        message
        if isinstance(message, AIMessage)
        else message.model_copy(update={"content": without_repeated_guides(message.text, sent)})
        for message in messages
    ]


def _recent_turns(messages: Sequence[AnyMessage], limit_chars: int) -> Sequence[AnyMessage]:
    """Returns as many whole turns from the end as fit, and at least the present one."""
    start, chars = len(messages), 0
    for index in reversed(range(len(messages))):
        chars += len(messages[index].text)
        if chars > limit_chars and start < len(messages):
            break
        if isinstance(messages[index], HumanMessage):
            start = index
    return messages[start:]


def _answer_abandoned_calls(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Adds a result to each call that a cancelled turn left without one, as servers require."""
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    repaired: list[AnyMessage] = []
    for message in messages:
        repaired.append(message)
        if isinstance(message, AIMessage):
            repaired += [
                ToolMessage("This call was interrupted, with no result.", tool_call_id=call["id"])
                for call in message.tool_calls
                if call["id"] not in answered
            ]
    return repaired


def _repair_calls(message: AIMessage, history: Sequence[AnyMessage]) -> None:
    malformed = [
        tool_call(name=call["name"] or "unnamed", args={MALFORMED: call["args"]}, id=call["id"])
        for call in message.invalid_tool_calls
    ]
    message.tool_calls = [*message.tool_calls, *malformed][:MAX_CALLS_A_ROUND]
    message.invalid_tool_calls = []
    if isinstance(message.content, list):  # the Responses API holds the calls there too
        kept = {None, *(call["id"] for call in message.tool_calls)}
        message.content = [
            each for each in message.content if isinstance(each, str) or each.get("call_id") in kept
        ]
    # Results are matched to calls by ID, which some servers omit or reuse.
    used = {call["id"] for old in history if isinstance(old, AIMessage) for call in old.tool_calls}
    for call in message.tool_calls:
        if not call["id"] or call["id"] in used:
            call["id"] = f"call_{secrets.token_hex(6)}"
        used.add(call["id"])


def is_overflow(error: Exception) -> bool:
    return isinstance(error, ContextOverflowError) or (
        isinstance(error, openai.APIStatusError)
        and (error.status_code == 413 or _OVERFLOW.search(str(error)) is not None)
    )


def explain_failure(error: Exception, model: ModelSettings) -> str:
    body = getattr(error, "body", None)
    detail = str(body.get("message", error) if isinstance(body, dict) else error)
    if model.api_key:
        detail = detail.replace(model.api_key, REDACTED)
    cause, step = _cause_and_step(error, model)
    detail = " ".join(redact(detail).split())[:_MAX_DETAIL_CHARS].rstrip(".")
    return f"{redact(cause)} ({detail or type(error).__name__}). {step}"


def _cause_and_step(error: Exception, model: ModelSettings) -> tuple[str, str]:
    server = f"The model server at {model.base_url}"
    match error:
        case openai.AuthenticationError() | openai.PermissionDeniedError():
            problem = "refused the API key" if model.api_key else "wants an API key"
            return f"{server} {problem}", f"Set {model.key_setting} to a key that it accepts."
        case openai.NotFoundError():
            return f"{server} has no model {model.name}", (
                "Set STOKER_MODEL to one that it serves, and check that OPENAI_BASE_URL "
                "ends in /v1."
            )
        case openai.RateLimitError():
            return f"{server} is limiting requests", "Wait and ask again, or check your quota."
        case openai.APITimeoutError() | TimeoutError():
            return f"{server} did not answer in time", "Ask again, or try a smaller model."
        case openai.APIConnectionError():
            return (
                f"{server} cannot be reached, or hung up",
                "Check that it runs and that OPENAI_BASE_URL is right, then ask again.",
            )
        case _ if is_overflow(error):
            return f"Even this turn alone is too long for {model.name}", (
                "Send less, raise the server's context size, or choose another with /model. "
                "/clear starts again."
            )
        case openai.BadRequestError() if re.search(r"reasoning.effort|/responses", str(error)):
            other_api = "" if model.uses_responses else ', or set api = "responses" there'
            return f"{server} refused the request", (
                f"Change or remove reasoning_effort in config.toml{other_api}."
            )
        case openai.BadRequestError():
            return f"{server} refused the request", (
                f"Check that {model.name} can call tools, or choose another STOKER_MODEL. "
                "In the chat, `/model builtin` goes on without one."
            )
    return f"{server} gave no usable reply", "Ask again, and if it repeats, read the server's log."
