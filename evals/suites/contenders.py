"""Who answers in the advice and agent suites: Stoker with a model and without, and baselines."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from stoker.advisor.agent.builtin.answers import MAX_WORDS
from stoker.advisor.agent.turn import ToolError
from stoker.advisor.capabilities.base import Progress
from stoker.advisor.capabilities.invoke import POLL_S
from stoker.advisor.config import ModelSettings, load_model_settings, team_guides_folder
from stoker.advisor.redaction import redact
from stoker.evals.suite import Case, Options, Outcome, Suite
from stoker.evals.suites.retrieval import search_notice
from stoker.knowledge.library import load_library
from stoker.tools.errors import StokerError

WITH_STOKER, BUILT_IN = "model with Stoker", "built-in advisor"
ALONE, GENERIC = "model alone", "generic advice"
GENERIC_ADVICE = (
    "Raise num_workers, set pin_memory=True and persistent_workers=True, and raise "
    "prefetch_factor. Use a larger batch, mixed precision and a faster disk. Profile the job."
)
ALONE_PROMPT = (
    "You help engineers with slow or stuck ML training jobs. Name the likeliest cause and its fix, "
    f"in the user's language and in under {MAX_WORDS} words. Invent no figure."
)
NO_MODEL = "No model is connected: set OPENAI_API_KEY, or OPENAI_BASE_URL and STOKER_MODEL."

Reply = TypeVar("Reply")


def advisors_suite(
    cases: Sequence[Case],
    contend: Callable[..., Outcome],
    options: Options,
    *,
    with_stoker: Callable[..., Reply],
    alone: Callable[..., Reply],
    generic: Callable[..., Reply],
) -> Suite:
    """Returns a suite in which each advisor that can run here is a contender.

    `contend` takes an advisor, then a contender's arguments. `with_stoker` and `alone` take a model
    as their first argument.
    """
    model = None if options.builtin else load_model_settings()
    if model:
        options.context.progress(Progress(model.notice, alert=True))
    advisors = {
        WITH_STOKER: partial(with_stoker, model) if model else None,
        BUILT_IN: partial(with_stoker, None),
        ALONE: partial(alone, model) if model else None,
        GENERIC: generic,
    }
    why_absent = "--builtin leaves the model out." if options.builtin else NO_MODEL
    notice = search_notice(load_library(team_guides_folder()).guides, options.context)
    notes = [f"The model is {model.name}, at {redact(model.base_url)}."] if model else []
    return Suite(
        cases=cases,
        contenders={name: partial(contend, each) for name, each in advisors.items() if each},
        absent={name: why_absent for name, each in advisors.items() if not each},
        model=model.name if model else None,
        notes=notes + ([notice] if notice else []),
        conditions={"search": "lexical" if notice else "hybrid"},
    )


def raise_unless_advisors_fault(failure: Exception | None) -> None:
    """Raises an endpoint's failure. An empty reply or a loop of calls is scored instead."""
    if not failure or isinstance(failure, ToolError):
        return
    if failure.__cause__ or not isinstance(failure, StokerError):
        raise failure


def complete(model: ModelSettings, system: str, text: str, cancelled: threading.Event) -> str:
    """Returns the model's reply to one request, without Stoker's prompt, tools or guides."""
    from stoker.advisor.agent.model.guardrails import explain_failure  # slow to import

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
    import openai

    from stoker.advisor.agent.model.client import REQUEST_TIMEOUT_S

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
