"""The connection to a model's server, by the protocol that it needs."""

import json
from typing import Any

import openai
from langchain_core.language_models import LanguageModelInput
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from stoker.advisor.config import ModelSettings

# A local server may first have to load the model.
REQUEST_TIMEOUT_S = 180
# Of DeepSeek and of Gemini, which refuse a tool's result unless these come back with its call.
_REASONING, _SIGNATURE = "reasoning_content", "extra_content"
# OpenRouter wraps both in this.
_DETAILS = "reasoning_details"


class _ReasoningChat(ChatOpenAI):
    """Chat Completions that sends a reply's reasoning back to the model that gave it."""

    @property
    def _kept_as(self) -> str:
        return f"reasoning of {self.model_name}"

    def _convert_chunk_to_generation_chunk(
        self,
        chunk: dict[str, Any],
        default_chunk_class: type,
        base_generation_info: dict[str, Any] | None,
    ) -> ChatGenerationChunk | None:
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        calls = delta.get("tool_calls") or []
        for call in calls:
            call.setdefault("index", None)  # Gemini sends each call whole, with no index
        kept = {name: delta[name] for name in (_REASONING, _DETAILS) if delta.get(name) is not None}
        if begun := [call for call in calls if (call.get("function") or {}).get("name")]:
            kept[_SIGNATURE] = [call.get(_SIGNATURE) for call in begun]
        generation = super()._convert_chunk_to_generation_chunk(
            chunk, default_chunk_class, base_generation_info
        )
        if generation and kept:
            # As text, since LangChain would merge the chunks' objects field by field.
            generation.message.additional_kwargs[self._kept_as] = [json.dumps(kept)]
        return generation

    def _get_request_payload(
        self, input_: LanguageModelInput, *, stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        payload = super()._get_request_payload(input_, stop=stop, **kwargs)
        messages = self._convert_input(input_).to_messages()
        for message, sent in zip(messages, payload["messages"], strict=True):
            whole: dict[str, Any] = {}
            for piece in map(json.loads, message.additional_kwargs.get(self._kept_as, ())):
                for name, value in piece.items():
                    whole[name] = whole[name] + value if name in whole else value
            signatures = whole.pop(_SIGNATURE, ())
            for call, signature in zip(sent.get("tool_calls", ()), signatures, strict=False):
                call.update({_SIGNATURE: signature} if signature else {})
            sent.update(whole)
        return payload


def connect(model: ModelSettings, connections: openai.DefaultAsyncHttpxClient) -> ChatOpenAI:
    kind = ChatOpenAI if model.uses_responses else _ReasoningChat
    return kind(
        model=model.name,
        base_url=model.base_url,
        # The client insists on a key, which a local server ignores.
        api_key=SecretStr(model.api_key or "none"),
        reasoning_effort=model.reasoning_effort,
        http_async_client=connections,
        openai_proxy=None,
        use_responses_api=model.uses_responses,
        # Unless it is told not to, the Responses API keeps the conversation on the server.
        store=False if model.uses_responses else None,
        timeout=REQUEST_TIMEOUT_S,
        stream_chunk_timeout=REQUEST_TIMEOUT_S,
        require_finish_signal=True,
        max_retries=2,
    )
