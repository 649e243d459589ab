"""Whether the answer to a described problem is right, beside what one gets without Stoker."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from stoker.advisor.agent import events
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.model.briefing import brief_report
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.base import Context
from stoker.advisor.config import ModelSettings, load_model_settings, team_guides_folder
from stoker.evals.case_files import DATA, read_lines
from stoker.evals.suite import Case, Options, Outcome, Suite, fingerprint
from stoker.evals.suites.advice_cases import Question
from stoker.evals.suites.advice_checks import grade
from stoker.evals.suites.contenders import (
    ALONE_PROMPT,
    GENERIC_ADVICE,
    NO_MODEL,
    advisors_suite,
    raise_unless_advisors_fault,
)
from stoker.knowledge.team import load_library
from stoker.tools.errors import UsageError

BUNDLED = DATA / "advice.jsonl"
_GRADE = re.compile(r"\bgrade\W{1,6}([1-5])(?![.,]?\d)", re.IGNORECASE)
_QUICK_EVERY = 5


@dataclass(frozen=True)
class _Answer:
    text: str
    # The guides and reports that it was shown.
    evidence: Sequence[str] = ()
    # What happened besides, for the transcript.
    steps: Sequence[str] = ()


_Advisor = Callable[[str, Context], _Answer]


def load(options: Options) -> Suite:
    questions = {each.id: each for each in read_lines(options.cases or BUNDLED, Question)}
    judge = _judge(options.judge_model) if options.judge else None
    guide_ids = {guide.id for guide in load_library(team_guides_folder()).guides}

    def contend(advisor: _Advisor, case: Case, scratch: Path, context: Context) -> Outcome:
        question = questions[case.id]
        answer = advisor(question.question, context)
        outcome = grade(question, answer.text, answer.evidence, guide_ids)
        if answer.steps:
            outcome = _noted(outcome, "Steps", "\n".join(answer.steps))
        if judge:
            outcome = _judged(outcome, judge, question, answer.text, context)
        return outcome

    cases = [
        Case(each.id, each.split, _fingerprint(each), quick=number % _QUICK_EVERY == 0)
        for number, each in enumerate(questions.values())
    ]
    suite = advisors_suite(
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


def _judge(name: str | None) -> ModelSettings:
    if model := load_model_settings():
        return replace(model, name=name or model.name)
    raise UsageError(f"The judge is a model. {NO_MODEL}")


def _fingerprint(case: Question) -> str:
    return fingerprint(
        case.question, case.must_match, case.must_not_match, case.language, case.reference
    )


class _Refuser:
    """A command in a question is somebody else's, so nothing is approved."""

    async def show(self, event: events.Event) -> None:
        pass

    async def approve(self, description: str) -> bool:
        return False


def _ask_stoker(model: ModelSettings | None, question: str, context: Context) -> _Answer:
    conversation = Conversation(model, Transcript.new())
    raise_unless_advisors_fault(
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
    from stoker.evals.completion import complete  # slow to import

    return _Answer(complete(model, ALONE_PROMPT, question, context.cancelled))


def _generic(question: str, context: Context) -> _Answer:
    return _Answer(GENERIC_ADVICE)


def _judged(
    outcome: Outcome, judge: ModelSettings, question: Question, answer: str, context: Context
) -> Outcome:
    from stoker.evals.completion import complete  # slow to import

    rubric = Path(__file__).with_name("advice_rubric.md").read_text(encoding="utf-8")
    material = {"question": question.question, "reference": question.reference, "answer": answer}
    reply = complete(judge, rubric, json.dumps(material, ensure_ascii=False), context.cancelled)
    grades = _GRADE.findall(reply)
    graded = structs.replace(outcome, grade=float(grades[-1]) if grades else None)
    return _noted(graded, "The judge", reply)


def _noted(outcome: Outcome, title: str, text: str) -> Outcome:
    return structs.replace(outcome, transcript=f"{outcome.transcript}\n\n--- {title}\n{text}")
