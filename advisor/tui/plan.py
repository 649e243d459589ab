"""The plan on a screen of its own, with its diffs."""

from collections.abc import Iterator
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Footer, Static

from stoker.advisor.capabilities.catalog.tuning import TUNE
from stoker.advisor.report.schema import Report
from stoker.advisor.tui.digest import headline
from stoker.advisor.views.blocks import Entries, Entry
from stoker.advisor.views.job import plan_blocks
from stoker.advisor.views.terminal import STYLES, Folded, Prose, draw, plain, spaced

_DIFF_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}


def diff_line(line: str) -> Text:
    return plain(line, next((s for mark, s in _DIFF_STYLES.items() if line.startswith(mark)), ""))


class PlanScreen(ModalScreen[bool]):
    """Closes with True if the user wants the diff written, which still needs approval."""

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
            is_pending = report.tuning is not None and not report.tuning.changed_files
            is_saved_tuning = report.command == TUNE.name and report.id is not None
            return is_pending and is_saved_tuning and bool(report.plan[0].diff)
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
    grid.add_row(Text(f"{number}.", "bold"), Group(*_lines(item)))
    return grid


def _diff_view(diff: str) -> Table:
    """The signs have a column of their own, so that a wrapped line does not pass for context."""
    grid = Table.grid()
    for line in map(diff_line, diff.replace("\r", "").rstrip("\n").split("\n")):
        grid.add_row(Text(line.plain[:1], line.style), line[1:])
    return grid


def _lines(item: Entry) -> Iterator[RenderableType]:
    yield Folded(Prose(plain(item.text, "bold")))
    if item.remark:
        yield plain(item.remark, STYLES[item.tone])
    if item.diff:
        yield Padding(_diff_view(item.diff), (1, 0))
    yield from map(plain, item.notes)
