"""Scores an answer by rules, the same whoever gave it."""

import re
from collections.abc import Collection, Iterator, Sequence

from stoker.advisor.agent.builtin.answers import MAX_WORDS
from stoker.advisor.agent.model.reply_checks import cited_guides, unsupported_figures
from stoker.advisor.agent.phrases import language_of
from stoker.evals.suite import Outcome
from stoker.evals.suites.advice_cases import Question
from stoker.evals.suites.advice_wording import (
    as_typed,
    harmful_advice,
    listing,
    missing_points,
    wrong_language,
)

# Counts and sizes are settings to try, and claim nothing unless they are a rate.
_SETTING = re.compile(r"(?:\d|\d ?[km]|b|bytes|thousand|mil|million|milhões)$", re.IGNORECASE)
_RATE = r"(?: ?\w+)?(?:/s(?:ec)?\b| per second| a second| por segundo)"


def grade(
    question: Question, answer: str, evidence: Sequence[str], guides: Collection[str]
) -> Outcome:
    """`evidence` is what the contender was shown besides the question."""
    text = as_typed(answer)
    words = len(text.split())
    # A guide's line may end between a figure and its unit.
    known = [" ".join(each.split()) for each in (question.question, question.reference, *evidence)]
    faults = {
        "required_points": missing_points(question.must_match, text),
        "within_length": [f"{words} words, over {MAX_WORDS}"] if words > MAX_WORDS else [],
        "focused": list(listing(text)),
        "figures_supported": [f"nothing supports {each}" for each in _claims(text, known)],
    }
    if question.must_not_match:
        faults["no_harmful_advice"] = harmful_advice(question.must_not_match, text)
    if cited := cited_guides(text):
        faults["citations_exist"] = [f"no guide is {name}" for name in cited if name not in guides]
    asked_in = question.language or language_of([question.question])
    if (wrong := wrong_language(asked_in, text)) is not None:
        faults["right_language"] = wrong
    return Outcome(
        checks={name: not found for name, found in faults.items()},
        figures={"words": words, "guides_cited": len(cited)},
        transcript=_transcript(question, answer, faults),
    )


def _claims(answer: str, evidence: Sequence[str]) -> Iterator[str]:
    for figure in unsupported_figures(answer, evidence):
        if not _SETTING.search(figure) or re.search(rf"\b{re.escape(figure)}{_RATE}", answer):
            yield figure


def _transcript(question: Question, answer: str, faults: dict[str, list[str]]) -> str:
    lines = [f"{name.replace('_', ' ')}: {each}" for name in faults for each in faults[name]]
    parts = {
        "Question": question.question,
        "Answer": answer or "(empty)",
        "Faults": "\n".join(lines),
        "Reference": question.reference,
    }
    return "\n\n".join(f"--- {title}\n{text}" for title, text in parts.items() if text)
