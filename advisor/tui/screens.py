"""Screens that cover the chat: the plan with its diffs, and the list of earlier conversations."""

from collections.abc import Iterator
from datetime import datetime
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, OptionList, Static
from textual.widgets.option_list import Option

from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.report.saved import has_pending_diff
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import printable
from stoker.advisor.tui.tool_card import headline
from stoker.advisor.views.blocks import Entries, Entry
from stoker.advisor.views.job import plan_blocks
from stoker.advisor.views.terminal import STYLES, Folded, Prose, draw, plain, spaced

_DIFF_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}
LISTED_CONVERSATIONS = 50


def diff_line(line: str) -> Text:
    return plain(line, next((s for mark, s in _DIFF_STYLES.items() if line.startswith(mark)), ""))


class PlanScreen(ModalScreen[bool]):
    """Shows the plan. Closes with True if the user wants its diff, which still needs approval."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "apply", "Apply…"),
        Binding("c", "copy_diff", "Copy diff"),
        Binding("c", "copy_code", "Copy code"),
        Binding("q,escape,ctrl+p", "dismiss(False)", "Close"),
    ]

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report
        self._diff = next((item.diff for item in report.plan if item.diff), None)
        self._code = next((item.code for item in report.plan if item.code), None)

    def compose(self) -> ComposeResult:
        with VerticalScroll() as page:
            page.border_title = "Plan, best first"
            yield Static(spaced([headline(self._report), *_plan(self._report), self._next_step()]))
        yield Footer()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        report = self._report
        if action == "apply":
            return has_pending_diff(report)
        if action == "copy_code":
            return self._diff is None and self._code is not None
        return action != "copy_diff" or self._diff is not None

    def action_apply(self) -> None:
        self.dismiss(True)

    def action_copy_diff(self) -> None:
        self.app.copy_to_clipboard(self._diff or "")
        self.notify("Copied the diff, for patch -p1.")

    def action_copy_code(self) -> None:
        self.app.copy_to_clipboard(self._code or "")
        self.notify("Copied the code.")

    def _next_step(self) -> Text | None:
        if self._report.command == "run" and self._report.verdict == "input":
            return Text('Say "tune it" to try fixes on the job, and get a diff of the best.', "dim")
        return None


def _plan(report: Report) -> Iterator[RenderableType]:
    for block in plan_blocks(report):
        if isinstance(block, Entries):
            yield from (_item(*each) for each in enumerate(block.entries, 1))
        else:
            yield Folded(draw([block]))


def _item(number: int, item: Entry) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_row(Text(f"{number}.", "bold"), Group(*_item_lines(item)))
    return grid


def _diff_view(diff: str) -> Table:
    """Returns a diff with its signs in a column, so that a wrapped line cannot pass for context."""
    grid = Table.grid()
    for line in map(diff_line, diff.replace("\r", "").rstrip("\n").split("\n")):
        grid.add_row(Text(line.plain[:1], line.style), line[1:])
    return grid


def _item_lines(item: Entry) -> Iterator[RenderableType]:
    yield Folded(Prose(plain(item.text, "bold")))
    if item.remark:
        yield plain(item.remark, STYLES[item.tone])
    if item.diff:
        yield Padding(_diff_view(item.diff), (1, 0))
    yield from map(plain, item.notes)


class ResumeScreen(ModalScreen[str | None]):
    """Lists earlier conversations, and closes with the ID of the chosen one."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("q,escape", "dismiss", "Close")]

    def __init__(self, transcripts: list[Transcript]) -> None:
        super().__init__()
        self._transcripts = transcripts

    def compose(self) -> ComposeResult:
        options = OptionList(
            *(Option(_conversation_line(each), each.id) for each in self._transcripts)
        )
        options.border_title = "Earlier conversations: ↑↓, then Enter"
        yield options
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_id)


def _conversation_line(transcript: Transcript) -> Text:
    report = transcript.last_advice()
    verdict = f" ({report.verdict})" if report and report.verdict else ""
    return Text(printable(f"{_started(transcript.id)}  {transcript.title}{verdict}"))


def _started(name: str) -> str:
    try:
        return f"{datetime.strptime(name[:15] + 'Z', '%Y%m%d-%H%M%S%z').astimezone():%b %d %H:%M}"
    except ValueError:  # a folder that its owner has renamed
        return name
