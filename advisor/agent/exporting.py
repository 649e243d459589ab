"""A conversation as one document: its plan first, then all that was said and measured."""

import re
from collections.abc import Iterator
from importlib.resources import files

from markdown_it import MarkdownIt

from stoker.advisor.agent import events
from stoker.advisor.agent.builtin.answers import described, escaped
from stoker.advisor.agent.constraints import Constraint, constraints_of, ruling_out
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.redaction import redacted
from stoker.advisor.report.schema import Hit, PlanItem, Report
from stoker.advisor.report.text import printable
from stoker.advisor.views.export import report_markdown
from stoker.advisor.views.markdown import fenced
from stoker.knowledge.lexical import statements
from stoker.knowledge.library import parse_guide

_PAGE = """<!doctype html>
<html><head><meta charset="utf-8"><title>Stoker conversation</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>{style}</style></head><body>
{body}</body></html>
"""


def conversation_markdown(transcript: Transcript) -> str:
    shown = redacted([transcript.shown(event) for event in transcript.events])
    parts = [f"# Stoker conversation {transcript.id}", "## Plan"]
    parts += _plan(Transcript(transcript.folder, shown))
    parts += ["## Conversation", *filter(None, map(_entry, shown))]
    return printable("\n\n".join(parts)) + "\n"


def conversation_html(transcript: Transcript) -> str:
    # A model's reply may hold anything, and the page must load and link to nothing.
    parser = MarkdownIt("js-default").disable(["link", "image", "autolink", "reference"])
    style = files("stoker.advisor.views").joinpath("page.css").read_text()
    return _PAGE.format(style=style, body=parser.render(conversation_markdown(transcript)))


def _plan(transcript: Transcript) -> Iterator[str]:
    constraints = constraints_of(transcript.events)
    yield from (f"Constraint: {escaped(each.words)}." for each in constraints)
    if report := transcript.last_advice():
        yield escaped(report.summary or "") + (f" (`stoker show {report.id}`)" if report.id else "")
        yield from _steps(report.plan, report.ruled_out)
    elif topic := transcript.last_topic():
        yield "Nothing was measured. These come from the guides, the likeliest first."
        fixes = [_first_fix(hit, constraints) for hit in topic[1].hits]
        yield from _steps([f for f, fits in fixes if fits], [f for f, fits in fixes if not fits])
    else:
        yield "Nothing was measured or looked up, so there is no plan."


def _steps(plan: list[PlanItem], ruled_out: list[PlanItem]) -> Iterator[str]:
    for number, item in enumerate(plan, 1):
        risk = f" Risk: {escaped(item.risk)}" if item.risk else ""
        yield f"**{number}.** {described(item)}{risk}"
        if item.diff:
            yield fenced(item.diff, "diff")
    for item in ruled_out:
        yield f"Ruled out by a constraint: {escaped(item.action)}"


def _first_fix(hit: Hit, constraints: list[Constraint]) -> tuple[PlanItem, bool]:
    """Returns a guide's first fix that the constraints allow, and whether there is one."""
    fixes = statements(parse_guide(hit.guide, hit.text), "Fix") or [hit.title]
    allowed = [fix for fix in fixes if not ruling_out(fix, constraints)]
    return PlanItem(action=(allowed or fixes)[0], guides=[hit.guide]), bool(allowed)


def _entry(event: events.Event) -> str | None:
    match event:
        case events.UserSaid(text) if not text.startswith("/export"):
            return f"### You\n\n{fenced(text, 'text')}"
        case events.ReplyText(text):
            # As a quotation, a reply that was cut off inside its code cannot swallow the rest.
            return "### Stoker\n\n" + re.sub(r"(?m)^", "> ", text.strip())
        case events.ToolFinished(report, drawn=True):
            return _report(report)
        case events.Attached() | events.ApprovalAnswered():
            return escaped(event.notice)
        case events.UnsupportedFigures() | events.UnknownGuides():
            return f"**{escaped(event.warning)}**"
        case events.ToolFailed(reason) | events.TurnFailed(reason):
            return f"Failed: {escaped(reason)}"
    return None


def _report(report: Report) -> str:
    """Returns a report's Markdown, its headings two levels down. A # in its code stays."""
    return re.sub(
        r"(?ms)^(`{3,}).*?^\1$|^#",
        lambda match: match[0] if match[1] else "###",
        report_markdown(report).decode().strip(),
    )
