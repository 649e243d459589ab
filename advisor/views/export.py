"""Sends a report to a terminal, a file or standard output."""

import sys
from collections.abc import Callable
from pathlib import Path

from rich.console import Console, RenderableType

from stoker.advisor.report.saved import encode_report
from stoker.advisor.report.schema import Report
from stoker.advisor.views import terminal
from stoker.advisor.views.fleet import report_csv
from stoker.advisor.views.layout import Detail, layout
from stoker.advisor.views.terminal import Folded
from stoker.tools.errors import StokerError

_WATCHING_COMMANDS = ("run", "attach", "tune", "demo")


def print_report(report: Report, console: Console, detail: Detail) -> None:
    """Prints the report. The terminal wraps wide code and commands, so that they copy whole."""
    if report.id is None and report.command in _WATCHING_COMMANDS:
        detail = "full"  # it could not be saved, so what is not printed now is lost
    console.print(terminal.draw(layout(report, detail)), crop=False)


def report_view(report: Report) -> RenderableType:
    """Returns the whole report, for a place of fixed width."""
    return Folded(terminal.draw(layout(report, "full")))


def report_markdown(report: Report) -> bytes:
    from stoker.advisor.views import markdown  # most commands write no page

    return markdown.page(_title(report), layout(report, "full"))


def report_html(report: Report) -> bytes:
    from stoker.advisor.views import html

    return html.page(_title(report), layout(report, "full"))


def _title(report: Report) -> str:
    return f"Stoker {report.command}" + (f": {report.verdict}" if report.verdict else "")


FORMS: dict[str, Callable[[Report], bytes]] = {
    "json": encode_report,
    "markdown": report_markdown,
    "html": report_html,
    "csv": report_csv,
}


def write_report(report: Report, form: str, path: str) -> None:
    content = FORMS[form](report)
    if path == "-":
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
        return
    try:
        Path(path).write_bytes(content)
    except OSError as error:
        kept = f" It is saved: stoker show {report.id}" if report.id else ""
        raise StokerError(f"Cannot write the report to {path}: {error.strerror}.{kept}") from error
