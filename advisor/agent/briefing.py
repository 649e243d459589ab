"""All that the model is told of messages and reports: bounded, redacted, and marked as data."""

import json
import re
from typing import Any

import msgspec

from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.messages import Message
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.redaction import redact, redacted
from stoker.advisor.report.schema import Excerpt, Report

MAX_TEXT_CHARS = 16_000
# The question before or after a paste, which the model otherwise knows by its report.
MAX_READ_PASTE_CHARS = 1_500
MAX_REPORT_CHARS = 12_000
MAX_OUTPUT_CHARS = 2_000
MAX_GUIDE_CHARS = 5_000
MAX_RECALLED_CHARS = 400
REJECTED = "Not run: the user rejected this call. Do not try it again unless they ask."
_MAX_RECALLED_MESSAGES = 12
_MAX_UNSEEN_REPORTS = 3
_MAX_LIST_ITEMS = 12
_MAX_LOSSES = 5
_MAX_STRING_CHARS = 800
# These lead, so that they survive when a report is cut.
_FIRST_FIELDS = (
    "id",
    "verdict",
    "summary",
    "proof",
    "steps",
    "request",
    "findings",
    "plan",
    "failures",
    "gaps",
    "sources",
)
_LEFT_OUT = {
    "format",
    "output_tail",
    "pace",
    "ruled_out",
    "timeline",
    "utilization_timeline",
    "tried_diff",
}
# They are of the user's data, which never goes to a model.
_LEFT_OUT |= {"baseline_picture", "patched_picture"}
# These follow the report, as text.
_SENT_APART = {"code", "hits"}
_GUIDE_BLOCK = re.compile(r'<data source="guide [^\n]*">\n.*?\n</data>', re.DOTALL)


def brief_message(message: Message, unseen: list[Report]) -> str:
    limit_chars = MAX_READ_PASTE_CHARS if message.paste_was_read else MAX_TEXT_CHARS
    parts = [_clip_middle(redact(message.text), limit_chars)]
    for attachment in message.attachments:
        text = redact(attachment.text) if attachment.text is not None else "(not read)"
        if attachment.kind and attachment.text is None:
            text = "(Stoker has read this: its report is below)"
        elif attachment.path.is_dir():
            text = "(a folder)"
        parts.append(_data(f"attachment {attachment.path}", text))
    if unseen:
        parts.append("Results that the user got since your last reply:")
        parts += map(brief_report, unseen[-_MAX_UNSEEN_REPORTS:])
    return "\n\n".join(parts)


def brief_constraints(transcript: Transcript) -> str:
    """Returns the constraints, which go with every request so as to outlast their turns."""
    lines = [f"- {redact(each.words)}" for each in constraints_of(transcript.events)]
    return "\n".join(["The user's constraints, in their words:", *lines]) if lines else ""


def brief_earlier_turns(transcript: Transcript) -> str:
    """Returns a digest for a model that joins late, or after /compact. It costs no request."""
    messages = transcript.messages()[:-1]
    if not messages:
        return ""
    # The first message says what the conversation is about.
    recalled = messages[:1] + messages[1:][1 - _MAX_RECALLED_MESSAGES :]
    parts = ["A digest of the conversation so far. The user's messages:"]
    parts += [_data("message", _clip_middle(redact(m), MAX_RECALLED_CHARS)) for m in recalled]
    report = transcript.last_advice()
    if report and report not in transcript.reports_since_last_reply():
        parts += ["The last measurement:", brief_report(report)]
    return "\n".join(parts)


def brief_report(report: Report) -> str:
    fields = msgspec.to_builtins(redacted(report))
    fields["latest_pace"] = fields["pace"][-1:]
    if fleet := fields["fleet"]:  # its totals must not be cut off by its rows
        fields["fleet"] = {"job_count": len(fleet["jobs"])} | dict(reversed(fleet.items()))
        fields["fleet"] |= {name: fleet[name][:_MAX_LOSSES] for name in ("by_cause", "by_line")}
    ordered = {name: fields[name] for name in (*_FIRST_FIELDS, *fields) if fields[name]}
    shrunk = _shrink({name: each for name, each in ordered.items() if name not in _SENT_APART})
    if report.runs:  # they come a page at a time
        shrunk["runs"] = list(map(_shrink, fields["runs"]))
    parts = [_data("report", json.dumps(shrunk, ensure_ascii=False)[:MAX_REPORT_CHARS])]
    if report.command == "search":
        lines = [f"{each.file}:{each.line}: {each.text}" for each in report.code]
        parts.append(_data("matches", "\n".join(lines)))
    else:
        parts += map(brief_code, report.code)
    if report.job and report.job.output_tail:
        parts.append(_data("job output", redact(report.job.output_tail)[-MAX_OUTPUT_CHARS:]))
    for hit in report.hits[:1]:
        parts.append(_data(f"guide {hit.guide}", hit.text[:MAX_GUIDE_CHARS]))
    if others := [f"{hit.guide}: {hit.title}" for hit in report.hits[1:]]:
        parts.append(_data("other guides, for read_guide", "\n".join(others)))
    if report.command == "guides" and not report.hits:
        parts.append("No guide covers that.")
    return "\n".join(parts)


def brief_code(excerpt: Excerpt) -> str:
    """Returns source without line numbers, so that an edit can copy from it."""
    lines = f"lines {excerpt.line} to {excerpt.last_line} of {excerpt.file_lines}"
    return _data(f"code {excerpt.file}, {lines}", excerpt.text)


def without_repeated_guides(text: str, sent: set[str]) -> str:
    """Returns the text without the guides that are in `sent`, to which it adds the others."""

    def once(block: re.Match[str]) -> str:
        is_repeat = block[0] in sent
        sent.add(block[0])
        return block[0].partition("\n")[0] + "\n(sent above)\n</data>" if is_repeat else block[0]

    return _GUIDE_BLOCK.sub(once, text)


def _data(source: str, text: str) -> str:
    block = f"source={json.dumps(source, ensure_ascii=False)}>\n{text}"
    # Nothing inside may close the block and go on in the user's voice.
    return "<data " + re.sub(r"(?i)<(?=\s*/?\s*data\b)", "&lt;", block) + "\n</data>"


def _shrink(value: Any) -> Any:
    if isinstance(value, dict):
        # A report's `format` is a version number, but a data set's is its name.
        left_out = _LEFT_OUT - {"format"} if isinstance(value.get("format"), str) else _LEFT_OUT
        return {key: _shrink(item) for key, item in value.items() if key not in left_out}
    if isinstance(value, list):
        extra = len(value) - _MAX_LIST_ITEMS
        more = [f"and {extra} more"] if extra > 0 else []
        return [*map(_shrink, value[:_MAX_LIST_ITEMS]), *more]
    if isinstance(value, str):
        return _clip_middle(value, _MAX_STRING_CHARS)
    return round(value, 3) if isinstance(value, float) else value


def _clip_middle(text: str, limit_chars: int) -> str:
    if len(text) <= limit_chars:
        return text
    half = limit_chars // 2
    return f"{text[:half]}\n[middle left out]\n{text[-half:]}"
