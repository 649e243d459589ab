"""One request to the user's model, without Stoker's prompt, tools or guides."""

import asyncio
import threading

import openai

from stoker.advisor.agent.model.advisor import REQUEST_TIMEOUT_S
from stoker.advisor.agent.model.guardrails import explain_failure
from stoker.advisor.capabilities.invoke import POLL_S
from stoker.advisor.config import ModelSettings
from stoker.advisor.redaction import redact
from stoker.tools.errors import StokerError


def complete(model: ModelSettings, system: str, text: str, cancelled: threading.Event) -> str:
    async def until_cancelled() -> str:
        request = asyncio.create_task(_request(model, system, redact(text)))
        while not (request.done() or cancelled.is_set()):
            await asyncio.wait([request], timeout=POLL_S)
        return request.result() if request.done() else ""

    try:
        return asyncio.run(until_cancelled())
    except Exception as error:
        raise StokerError(explain_failure(error, model)) from error


async def _request(model: ModelSettings, system: str, text: str) -> str:
    effort = {"reasoning_effort": model.reasoning_effort} if model.reasoning_effort else None
    async with openai.AsyncOpenAI(
        base_url=model.base_url, api_key=model.api_key or "none", timeout=REQUEST_TIMEOUT_S
    ) as client:
        stream = await client.chat.completions.create(
            model=model.name,
            messages=[{"role": "system", "content": system}, {"role": "user", "content": text}],
            stream=True,
            extra_body=effort,
        )
        choices = [choice async for chunk in stream for choice in chunk.choices]
    if not any(choice.finish_reason for choice in choices):
        raise EOFError("the reply broke off")
    return "".join(choice.delta.content or "" for choice in choices)
