"""`stoker` and `stoker ask`."""

import asyncio
import sys

import msgspec
from rich.console import Console

from stoker.advisor.agent import events
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.agent.turn import explain
from stoker.advisor.capabilities.base import Context
from stoker.advisor.config import load_model_settings
from stoker.advisor.report.schema import Report, Source
from stoker.advisor.report.text import printable
from stoker.advisor.views.export import print_report
from stoker.advisor.views.layout import Detail
from stoker.tools.errors import StokerError, UsageError

NOT_APPROVED = "Not run, because it needs approval. To approve it, ask again with --yes."


def chat(resume: bool | str) -> int:
    """Opens the chat. `resume` is an ID, "" to pick one, or whether to continue the last one."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError('The chat needs a terminal. Without one, use: stoker ask "QUESTION"')
    model = load_model_settings()
    transcript: Transcript | None
    if resume and isinstance(resume, str):
        transcript = Transcript.open(resume)
    else:
        transcript = Transcript.last() if resume else Transcript.new()
    if transcript is None:
        transcript = Transcript.new()
        transcript.add(events.Notice("There is no earlier conversation, so this is a new one."))

    from stoker.advisor.tui.app import run_chat

    return run_chat(Conversation(model, transcript, reports_on_screen=True), pick=resume == "")


def ask(
    question: str, attachments: list[str], approve: bool, context: Context, detail: Detail | None
) -> Report:
    """Answers one question. Without a `detail`, it prints nothing on standard output."""
    conversation = Conversation(
        load_model_settings(), Transcript.new(), reports_on_screen=bool(detail)
    )
    printer = _Printer(approve, context, detail)
    failure = asyncio.run(conversation.send(question, printer, context.cancelled, attachments))
    printer.end_line()
    if tokens := conversation.transcript.tokens():
        context.say(tokens.notice, alert=True)
    if failure and not context.cancelled.is_set():
        raise failure if isinstance(failure, StokerError) else StokerError(explain(failure))
    return _report_of(conversation.transcript)


def _report_of(transcript: Transcript) -> Report:
    report = transcript.last_measurement() or Report(command="ask")
    if report.proof:  # the last attempt need not be the best
        report = transcript.winner() or report
    replies: list[str] = []
    figures: list[str] = []
    sources: dict[str, Source] = {}
    gaps = list(report.gaps)
    for event in transcript.events:
        match event:
            case events.ReplyText(text):
                replies.append(text.strip())
            case events.UnsupportedFigures():
                figures += event.figures
            case events.UnknownGuides():
                gaps.append(event.warning)
            case events.Attached(source):
                sources[source.path] = source
            case events.ApprovalAnswered(description, approved=False):
                gaps.append(f"{NOT_APPROVED} {description.splitlines()[0]}")
            case events.ToolFailed(reason):
                gaps.append(reason)
            case events.ToolFinished(measurement=False):
                gaps += event.report.gaps
    return msgspec.structs.replace(
        report,
        command="ask",
        answer="\n\n".join(filter(None, replies)) or None,
        unsupported_figures=figures,
        sources=list((sources | {source.path: source for source in report.sources}).values()),
        gaps=list(dict.fromkeys(gaps)),
    )


class _Printer(events.Unattended):
    """Prints replies and reports on standard output, and gives all else as progress."""

    def __init__(self, approve: bool, context: Context, detail: Detail | None) -> None:
        self._approve = approve
        self._context = context
        self._detail = detail
        self._mid_line = False
        self._tool_failure: str | None = None

    async def approve(self, description: str) -> bool:
        self._alert(f"{description}\n{'Approved by --yes.' if self._approve else NOT_APPROVED}")
        return self._approve

    async def show(self, event: events.Event) -> None:
        # A tool's failure that ends the turn is raised instead, and must not be said twice.
        if self._tool_failure:
            self._alert(self._tool_failure)
            self._tool_failure = None
        match event:
            case events.ReplyText(text):
                self._write(text)
            case events.UnsupportedFigures() | events.UnknownGuides():
                self.end_line()
                self._write(f"\n{event.warning}")
            case events.ToolFinished(report, drawn=True) if self._detail:
                self._erase_progress()
                print_report(report, Console(), self._detail)
                print()
            case events.ToolStarted():
                self.end_line()
            case events.ToolProgress(text, alert):
                self._context.say(text, alert)
            case events.ToolFailed(reason):
                self._tool_failure = reason
            case events.Attached(truncated=True):
                self._alert(event.notice)
            case events.Notice(text):
                self._alert(text)

    def end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        if self._detail:
            if not self._mid_line:
                self._erase_progress()
            print(printable(text), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def _erase_progress(self) -> None:
        if sys.stderr.isatty():
            self._context.say("")

    def _alert(self, text: str) -> None:
        self.end_line()
        self._context.say(printable(text), alert=True)
