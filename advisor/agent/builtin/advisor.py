"""The advisor that needs no language model."""

import asyncio
from dataclasses import dataclass, replace

from stoker.advisor.agent import patterns, phrases
from stoker.advisor.agent.builtin import answers, intent, platform, ruled_out_advice
from stoker.advisor.agent.builtin.answers import ReplyOptions
from stoker.advisor.agent.constraints import constraints_of, read_constraints
from stoker.advisor.agent.events import Notice, ReplyText
from stoker.advisor.agent.messages import Message, own_words
from stoker.advisor.agent.turn import ToolError, Turn
from stoker.advisor.capabilities.catalog.files import GUIDES
from stoker.advisor.capabilities.catalog.tuning import APPLY, TUNE
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.report.schema import Hit, Report
from stoker.knowledge.library import parse_guide


@dataclass(frozen=True)
class _Declined:
    call: Call
    # How many of each the conversation then had.
    messages: int
    jobs: int


class BuiltinAdvisor:
    def __init__(self, reports_on_screen: bool) -> None:
        self._reports_on_screen = reports_on_screen
        self._declined: _Declined | None = None

    async def reply(self, message: Message, turn: Turn) -> None:
        said = turn.transcript.messages()
        options = ReplyOptions(
            await asyncio.to_thread(phrases.language_of, said),
            constraints_of(turn.transcript.events),
            [attempt for text in said for attempt in ruled_out_advice.attempts(text)],
            self._reports_on_screen,
        )
        await turn.emit(ReplyText(await self._answer(message, turn, options)))

    async def _answer(self, message: Message, turn: Turn, options: ReplyOptions) -> str:
        runs = turn.transcript.measurements()
        if patch := intent.named_patch(message):
            if call := intent.prove_call(patch, message, runs):
                return await self._measure(call, message, turn, options)
            return phrases.NOTHING_TO_PROVE_ON(options.language)
        if call := intent.measurement_for(message, intent.latest_job(runs)):
            return await self._measure(call, message, turn, options)
        if message.analysis:
            return await _explain(message, message.analysis, turn, options)
        if intent.is_request(patterns.AGAIN, message.text):
            call = self._still_offered(message.text, turn) or intent.repeat_call(runs)
            otherwise = phrases.NOTHING_MEASURED
        elif intent.is_request(patterns.TUNE, message.text):
            call, otherwise = intent.repeat_call(runs, TUNE), phrases.NOTHING_TO_TUNE
        elif intent.is_request(patterns.COMPARE, message.text):
            call, otherwise = intent.compare_call(runs), phrases.NOTHING_TO_COMPARE
        elif intent.is_request(patterns.APPLY, message.text):
            call, otherwise = intent.apply_call(runs), phrases.NOTHING_TO_APPLY
        elif call := intent.size_call(own_words(message.text), runs):
            try:
                return await self._measure(call, message, turn, options)
            except ToolError:
                return phrases.SIZE_NEEDS_MORE(options.language)
        else:
            measured = next((run for run in reversed(runs) if run.steps), None)
            answer = platform.how_to(own_words(message.text), measured, options.language)
            return answer or await _advise(message, turn, options)
        if call is None:
            return otherwise(options.language)
        return await self._measure(call, message, turn, options)

    def _still_offered(self, text: str, turn: Turn) -> Call | None:
        """Returns the call that was declined, if that is what "yes" or "run it" now means."""
        declined = self._declined
        if declined is None or declined.jobs != _count_jobs(turn):
            return None
        just_now = len(turn.transcript.messages()) == declined.messages + 1
        # "Measure again" never means writing a diff, nor tuning a job that was measured.
        if declined.call.capability in (APPLY, TUNE) and declined.jobs:
            return declined.call if just_now and not patterns.MEASURE.search(text) else None
        return declined.call if just_now or len(text.split()) > 1 else None

    async def _measure(
        self, call: Call, message: Message, turn: Turn, options: ReplyOptions
    ) -> str:
        if not await turn.approve(call):
            self._declined = _Declined(call, len(turn.transcript.messages()), _count_jobs(turn))
            if message.analysis:
                return await _explain(message, message.analysis, turn, options)
            if intent.describes_symptom(message, call):
                answer = await _look_up(message, turn, options, phrases.NOT_RUN(options.language))
                if answer != phrases.DONT_KNOW(options.language):
                    return answer
            return phrases.DECLINED(options.language)
        self._declined = None
        report = await turn.run(call)
        turn.raise_if_cancelled()
        question = own_words(message.text)
        return await asyncio.to_thread(answers.after_measurement, report, options, question)


def _count_jobs(turn: Turn) -> int:
    return sum(run.job is not None for run in turn.transcript.measurements())


async def _advise(message: Message, turn: Turn, options: ReplyOptions) -> str:
    """Returns the reply to a message that asks for no measurement."""
    stated = read_constraints(message.text)
    if not message.attachments and (not stated.rest or intent.is_follow_up(stated.rest)):
        if any(each.subjects for each in stated.set):
            return await _advise_again(turn, options, phrases.NOTED(options.language))
        if stated.lifted:
            return await _advise_again(turn, options, phrases.LIFTED(options.language))
        if stated.set and (turn.transcript.last_advice() or turn.transcript.last_topic()):
            return phrases.NOTED_ONLY(options.language)
        if intent.is_follow_up(message.text):
            return await _advise_again(turn, options)
    report = None if message.attachments else turn.transcript.last_advice()
    has_topic = not (report or message.attachments) and turn.transcript.last_topic()
    if has_topic and ruled_out_advice.is_bare_attempt(message.text):
        return await _advise_again(turn, options)
    if report and (
        opening := intent.what_if_answer(own_words(message.text), report, options.language)
    ):
        return await _advise_again(turn, options, opening)
    if stated.rest and any(each.subjects for each in stated.set) and "\n" not in message.text:
        # "We can't change the format" would find the guide to formats.
        message = replace(message, text=stated.rest)
    return await _look_up(message, turn, options)


async def _advise_again(turn: Turn, options: ReplyOptions, opening: str = "") -> str:
    """Returns advice on the last measurement, or else on the last symptom."""
    if report := turn.transcript.last_advice():
        return await asyncio.to_thread(answers.what_to_do, report, options, opening)
    if topic := turn.transcript.last_topic():
        question, report = topic
        return await asyncio.to_thread(_from_hits, question, report.hits, options, opening)
    return opening or phrases.NOTHING_MEASURED(options.language)


async def _explain(message: Message, analysis: Report, turn: Turn, options: ReplyOptions) -> str:
    """Returns a reply about the files read. An error that no rule knows is sought in the guides."""
    if analysis.readings and analysis.readings.errors and not analysis.findings:
        return await _look_up(message, turn, options)
    return await asyncio.to_thread(answers.after_measurement, analysis, options)


async def _look_up(message: Message, turn: Turn, options: ReplyOptions, opening: str = "") -> str:
    query = intent.search_query(message)
    symptoms = intent.search_query(
        replace(message, text=ruled_out_advice.symptoms_of(message.text))
    )
    report = await turn.run(Call.parse(GUIDES, {"query": symptoms or query}))
    for notice in map(Notice, report.gaps):
        if notice not in turn.transcript.events:
            await turn.emit(notice)
    return await asyncio.to_thread(_from_hits, query, report.hits, options, opening)


def _from_hits(question: str, hits: list[Hit], options: ReplyOptions, opening: str = "") -> str:
    # It imports the search's word lists, which the screen must not wait for.
    from stoker.advisor.agent.builtin.guide_answers import from_guides

    known = answers.guides_by_id()
    guides = [known.get(hit.guide) or parse_guide(hit.guide, hit.text) for hit in hits]
    return from_guides(question, guides, options, opening)
