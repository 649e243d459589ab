"""The advice suite: whether the answer to a described problem is right, beside baselines."""

import asyncio
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker.advisor.agent import events
from stoker.advisor.agent.briefing import brief_report
from stoker.advisor.agent.builtin.answers import MAX_WORDS
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.model.reply_checks import cited_guides, unsupported_figures
from stoker.advisor.agent.phrases import language_of
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.base import Context
from stoker.advisor.config import ModelSettings, load_model_settings, team_guides_folder
from stoker.evals.suite import (
    DATA,
    Case,
    CaseLine,
    Options,
    Outcome,
    Split,
    Suite,
    fingerprint,
    read_lines,
)
from stoker.evals.suites import contenders, wording
from stoker.knowledge.library import load_library
from stoker.tools.errors import UsageError

BUNDLED = DATA / "advice.jsonl"
_GRADE = re.compile(r"\bgrade\W{1,6}([1-5])(?![.,]?\d)", re.IGNORECASE)
_QUICK_EVERY = 5
# Counts and sizes are settings to try, and claim nothing unless they are a rate.
_SETTING = re.compile(r"(?:\d|\d ?[km]|b|bytes|thousand|mil|million|milhões)$", re.IGNORECASE)
_RATE = r"(?: ?\w+)?(?:/s(?:ec)?\b| per second| a second| por segundo)"


class Question(CaseLine, frozen=True, kw_only=True):
    """One case of the advice suite. Fields that no check reads, such as `source`, are ignored."""

    question: str
    # Regular expressions, whatever the case: a right answer matches each of them.
    must_match: list[str]
    # A harmful answer recommends one of these.
    must_not_match: list[str] | None = None
    # Where it is missing, that of the question.
    language: str | None = None
    split: Split = "tuning"
    # The truth in prose, for the judge and for whoever reads a transcript.
    cause: str | None = None
    fix: str | None = None
    harmful: str | None = None
    # Who wrote them, as in "model-labelled".
    labels: str | None = None
    # For testing the patterns.
    good_answer: str | None = None
    wrong_answer: str | None = None

    def __post_init__(self) -> None:
        wording.check_length("the question", self.question)
        if not self.must_match:
            raise ValueError("must_match is empty, so any answer would pass. Give it a pattern")
        for pattern in [*self.must_match, *(self.must_not_match or [])]:
            wording.check_pattern(pattern)

    @property
    def reference(self) -> str:
        parts = {"Cause": self.cause, "Fix": self.fix, "Harmful": self.harmful}
        return "\n".join(f"{name}: {text}" for name, text in parts.items() if text)


class _Answer(NamedTuple):
    text: str
    # The guides and reports that it was shown.
    evidence: Sequence[str] = ()
    # What happened besides, for the transcript.
    steps: Sequence[str] = ()


_Advisor = Callable[[str, Context], _Answer]


def load(options: Options) -> Suite:
    questions = {each.id: each for each in read_lines(options.cases or BUNDLED, Question)}
    judge = _judge_settings(options.judge_model) if options.judge else None
    guide_ids = {guide.id for guide in load_library(team_guides_folder()).guides}

    def contend(advisor: _Advisor, case: Case, scratch: Path, context: Context) -> Outcome:
        question = questions[case.id]
        answer = advisor(question.question, context)
        outcome = grade(question, answer.text, answer.evidence, guide_ids)
        if answer.steps:
            outcome = _with_note(outcome, "Steps", "\n".join(answer.steps))
        if judge:
            outcome = _judged(outcome, judge, question, answer.text, context)
        return outcome

    cases = [
        Case(each.id, each.split, _fingerprint(each), quick=number % _QUICK_EVERY == 0)
        for number, each in enumerate(questions.values())
    ]
    suite = contenders.advisors_suite(
        cases, contend, options, with_stoker=_ask_stoker, alone=_ask_alone, generic=_generic
    )
    notes = [f"The judge is {judge.name}."] if judge else []
    if options.cases and (labels := {each.labels for each in questions.values() if each.labels}):
        notes.append(f"By their file, the cases are {', '.join(sorted(labels))}.")
    return replace(
        suite,
        notes=[*suite.notes, *notes],
        conditions={**suite.conditions, "judge": judge.name if judge else ""},
    )


def _judge_settings(name: str | None) -> ModelSettings:
    if model := load_model_settings():
        return replace(model, name=name or model.name)
    raise UsageError(f"The judge is a model. {contenders.NO_MODEL}")


def _fingerprint(case: Question) -> str:
    return fingerprint(
        case.question, case.must_match, case.must_not_match, case.language, case.reference
    )


class _Refuser:
    """A listener that approves nothing, since a command in a question is somebody else's."""

    async def show(self, event: events.Event) -> None:
        pass

    async def approve(self, description: str) -> bool:
        return False


def _ask_stoker(model: ModelSettings | None, question: str, context: Context) -> _Answer:
    conversation = Conversation(model, Transcript.new())
    contenders.raise_unless_advisors_fault(
        asyncio.run(conversation.send(question, _Refuser(), context.cancelled))
    )
    replies, evidence, steps = [], [], []
    for event in conversation.transcript.events:
        match event:
            case events.ReplyText(text):
                replies.append(text.strip())
            case events.ToolStarted(title):
                steps.append(f"Called: {title[:100]}")
            case events.ToolFinished(report):
                evidence += [brief_report(report), *(hit.text for hit in report.hits)]
            case events.ApprovalAnswered(description):
                steps.append(f"Refused: {description.splitlines()[0]}")
            case events.ToolFailed(reason) | events.TurnFailed(reason):
                steps.append(f"Failed: {reason}")
    return _Answer("\n\n".join(filter(None, replies)), evidence, steps)


def _ask_alone(model: ModelSettings, question: str, context: Context) -> _Answer:
    return _Answer(contenders.complete(model, contenders.ALONE_PROMPT, question, context.cancelled))


def _generic(question: str, context: Context) -> _Answer:
    return _Answer(contenders.GENERIC_ADVICE)


def _judged(
    outcome: Outcome, judge: ModelSettings, question: Question, answer: str, context: Context
) -> Outcome:
    rubric = Path(__file__).with_name("advice_rubric.md").read_text(encoding="utf-8")
    material = {"question": question.question, "reference": question.reference, "answer": answer}
    reply = contenders.complete(
        judge, rubric, json.dumps(material, ensure_ascii=False), context.cancelled
    )
    grades = _GRADE.findall(reply)
    graded = structs.replace(outcome, grade=float(grades[-1]) if grades else None)
    return _with_note(graded, "The judge", reply)


def _with_note(outcome: Outcome, title: str, text: str) -> Outcome:
    return structs.replace(outcome, transcript=f"{outcome.transcript}\n\n--- {title}\n{text}")


def grade(
    question: Question, answer: str, evidence: Sequence[str], guides: Collection[str]
) -> Outcome:
    """Scores an answer by rules. `evidence` is what its author saw besides the question."""
    text = wording.as_typed(answer)
    words = len(text.split())
    # A guide's line may end between a figure and its unit.
    known = [" ".join(each.split()) for each in (question.question, question.reference, *evidence)]
    faults = {
        "required_points": wording.missing_points(question.must_match, text),
        "within_length": [f"{words} words, over {MAX_WORDS}"] if words > MAX_WORDS else [],
        "focused": list(wording.listing(text)),
        "figures_supported": [f"nothing supports {each}" for each in _claims(text, known)],
    }
    if question.must_not_match:
        faults["no_harmful_advice"] = wording.harmful_advice(question.must_not_match, text)
    if cited := cited_guides(text):
        faults["citations_exist"] = [f"no guide is {name}" for name in cited if name not in guides]
    asked_in = question.language or language_of([question.question])
    if (wrong := wording.wrong_language(asked_in, text)) is not None:
        faults["right_language"] = wrong
    return Outcome(
        checks={name: not found for name, found in faults.items()},
        figures={"words": words, "guides_cited": len(cited)},
        transcript=_transcript(question, answer, faults),
    )


def _claims(answer: str, evidence: Sequence[str]) -> Iterator[str]:
    """Yields the figures that claim something, and that no evidence supports."""
    for figure in unsupported_figures(answer, evidence):
        is_setting = figure[0].isdigit() and _SETTING.search(figure)  # a price starts otherwise
        if not is_setting or re.search(rf"\b{re.escape(figure)}{_RATE}", answer):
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
