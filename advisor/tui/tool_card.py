"""One use of a tool: its progress while it runs, then its report, with charts."""

import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.widgets import Static

from stoker.advisor.agent.events import ToolFinished, ToolProgress
from stoker.advisor.report.gpu import Gpu
from stoker.advisor.report.schema import Report, Resources, StepTime
from stoker.advisor.report.text import printable
from stoker.advisor.units import counted, duration
from stoker.advisor.views import brief
from stoker.advisor.views.blocks import Code, Headline
from stoker.advisor.views.export import report_view
from stoker.advisor.views.gpu import BARS
from stoker.advisor.views.terminal import Folded, draw, spaced

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_S = 0.2
_MAX_TITLE_CHARS = 200
# With its title, meters and hint, a card then fits a screen of 80x24.
_CARD_LINES = 15
_LISTED_FIXES = 3
_METER_CELLS = 20
_LISTED_GPUS = 2
_CHART_ROWS = 4
_CHART_COLUMNS = 60


class _Switch(Static):
    """A line that acts on its card when clicked."""

    ALLOW_SELECT = False

    def __init__(self, action: str, classes: str) -> None:
        super().__init__(classes=classes)
        self._action = action

    async def on_click(self) -> None:
        await self.app.run_action(self._action, self.query_ancestor(ToolCard))


class ToolCard(VerticalGroup, can_focus=True):
    FOCUS_ON_CLICK = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "fold", "Fold"),
        Binding("up", "app.focus_previous", "Cards", key_display="↑↓"),
        Binding("down", "app.focus_next", show=False),
    ]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = printable(title if len(title) <= _MAX_TITLE_CHARS else title[:70] + "…")
        self._started_s = time.monotonic()
        self._heading = _Switch("fold", "heading")
        self._body = Static(Text("Starting"), classes="progress")
        self._more = _Switch("details", "more")
        self._more.display = False
        self._mark: str | None = None
        self._shows_whole = False
        # Set if it is one that the user wants to see.
        self.report: Report | None = None

    @property
    def running(self) -> bool:
        return self._mark is None

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._body, self._more)

    def on_mount(self) -> None:
        self._timer = self.set_interval(_FRAME_S, self._draw_heading)
        self._draw_heading()

    async def advance(self, progress: ToolProgress) -> None:
        text = Text(printable(progress.text))
        if progress.alert:
            await self.mount(Static(text, classes="alert"), before=self._body)
        else:
            self._body.update(text)

    def finish(self, result: ToolFinished) -> None:
        report = result.report
        self.report = report if result.drawn else None
        guides = ", ".join(hit.guide for hit in report.hits)
        has_failed = report.failures or (report.job and report.job.exit_status)
        self.end("✗" if has_failed else "✓", f"Found {guides}" if guides else "")

    def fail(self, reason: str) -> None:
        self.add_class("failed")
        self.end("✗", f"Failed: {reason}")

    def end(self, mark: str, note: str) -> None:
        self._mark = mark
        self._timer.stop()
        self._body.update(Text(printable(note)))
        self._body.set_classes("result" if self.report else "note")
        self._body.set_class(not (note or self.report), "empty")
        self._draw()

    def action_fold(self) -> None:
        self.toggle_class("folded")
        self._draw()

    def action_details(self) -> None:
        self._shows_whole = self.has_class("folded") or not self._shows_whole
        self.remove_class("folded")
        self._draw()
        self.call_after_refresh(self.scroll_visible, animate=False, top=True)

    def _draw(self) -> None:
        self._draw_heading()
        if report := self.report:
            self._body.update(self._report_view(report))
            self._more.display = has_digest(report) and not self.has_class("folded")
            self._more.update(Text(self._hint(report)))

    def _report_view(self, report: Report) -> RenderableType:
        if self.has_class("folded"):
            return headline(report)
        if has_digest(report) and not self._shows_whole:
            return digest_view(report)
        return whole_view(report)

    def _hint(self, report: Report) -> str:
        gaps = f", {counted(len(report.gaps), 'gap')}" if report.gaps else ""
        hints = ["Ctrl+O: less" if self._shows_whole else f"Ctrl+O: whole report{gaps}"]
        if report.plan:
            has_diff = any(item.diff for item in report.plan)
            hints.append("Ctrl+P: plan and diff" if has_diff else "Ctrl+P: plan")
        return " · ".join(hints)

    def _draw_heading(self) -> None:
        elapsed_s = time.monotonic() - self._started_s
        mark = self._mark or _SPINNER[int(elapsed_s / _FRAME_S) % len(_SPINNER)]
        clock = f" ({elapsed_s:.0f} s)" if self.running else ""
        arrow = "▶" if self.has_class("folded") else "▼"
        self._heading.update(Text(f"{arrow} {mark} {self._title}{clock}"))


def has_digest(report: Report) -> bool:
    """Returns whether a report has a short form. A list, a comparison or a guide has none."""
    return bool(report.breakdown or report.plan or report.tried_diff) and not report.state


def headline(report: Report) -> RenderableType:
    return Folded(draw([Headline(report.verdict, report.summary or "")]))


def digest_view(report: Report) -> RenderableType:
    short = Folded(draw([brief.card(report, _CARD_LINES, _LISTED_FIXES)]))
    tried = report.tried_diff and Folded(draw([Code("", "diff", report.tried_diff)]))
    return Group(short, *filter(None, [tried, use_view(report)]))


def whole_view(report: Report) -> RenderableType:
    return spaced([report_view(report), use_view(report), *history_views(report)])


def use_view(report: Report) -> RenderableType | None:
    """Returns a meter for each GPU and for the CPU, of those that were measured."""
    rows = [*_gpu_rows(report.gpus), *_cpu_rows(report.resources)]
    grid = Table.grid(padding=(0, 1))
    for label, meter, text in rows:
        grid.add_row(Text(label, "bold"), meter, text)
    return grid if rows else None


def history_views(report: Report) -> Iterator[RenderableType]:
    if len(report.timeline) > 1:
        yield _steps_chart(report.timeline)
    timelines = [gpu.utilization_timeline for gpu in report.gpus]
    # GPUs that differ have a line each in the report's own section.
    if len(timelines) == 1 and len(timelines[0]) > 1:
        heights = timelines[0][:_CHART_COLUMNS]
        legend = "  · not measured" if None in heights else ""
        yield Group(Text.assemble(("GPU busy over time", "bold"), legend), _chart(heights, "100%"))


def _gpu_rows(gpus: Sequence[Gpu]) -> Iterator[tuple[str, Text, Text]]:
    measured = [(gpu.utilization_share, gpu.index) for gpu in gpus]
    known = [(share, index) for share, index in measured if share is not None]
    if len(gpus) <= _LISTED_GPUS:
        for share, index in measured:
            if share is None:
                yield f"GPU {index}", Text("not measured", "dim"), Text()
            else:
                yield f"GPU {index}", _meter(share), Text(f"{share:.0%} busy")
    elif known:
        mean, (least, index) = fmean(share for share, _ in known), min(known)
        text = f"{mean:.0%} busy, mean of {len(known)}; least: GPU {index}, {least:.0%}"
        yield "GPUs", _meter(mean), Text(text)
    else:
        yield "GPUs", Text("not measured", "dim"), Text()


def _cpu_rows(used: Resources | None) -> Iterator[tuple[str, Text, Text]]:
    if used is None or used.busy_cores is None or not used.usable_cores:
        return
    text = Text(f"{used.busy_cores:.1f} of {counted(used.usable_cores, 'core')}")
    others_cores = used.other_programs_cores or 0
    meter = _meter(used.busy_cores / used.usable_cores, others_cores / used.usable_cores)
    if "▒" in meter.plain:
        text.append("   ▒", "yellow").append(f" other programs {others_cores:.1f}")
    yield "CPU", meter, text


def _meter(share: float, others_share: float = 0) -> Text:
    own = min(round(share * _METER_CELLS), _METER_CELLS)
    others = min(round(others_share * _METER_CELLS), _METER_CELLS - own)
    idle = _METER_CELLS - own - others
    return Text.assemble(("█" * own, "cyan"), ("▒" * others, "yellow"), ("·" * idle, "dim"))


def _steps_chart(timeline: Sequence[StepTime]) -> RenderableType:
    steps = timeline[:_CHART_COLUMNS]
    longest_ms = max(step.ms for step in steps) or 1
    top = duration(longest_ms / 1000)
    waits = [step.wait_ms / longest_ms for step in steps]
    return Group(
        Text(f"Time of each of the first {len(steps)} steps", "bold"),
        _chart([step.ms / longest_ms for step in steps], top),
        Text("Of that, waiting for a batch", "bold"),
        _chart(waits, top, "red"),
    )


def _chart(heights: Sequence[float | None], top: str, style: str = "cyan") -> Table:
    """Returns columns of heights from 0 to 1, with `top` as the label of 1."""
    width = _CHART_COLUMNS // len(heights)
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", style="dim", no_wrap=True)
    grid.add_column(no_wrap=True, overflow="crop")
    for row in reversed(range(_CHART_ROWS)):
        label = top if row == _CHART_ROWS - 1 else "" if row else "0"
        grid.add_row(label, Text("".join(_cell(each, row) * width for each in heights), style))
    return grid


def _cell(height: float | None, row: int) -> str:
    if height is None:
        return " " if row else "·"
    eighths = min(round((height * _CHART_ROWS - row) * len(BARS)), len(BARS))
    return BARS[eighths - 1] if eighths > 0 else " "
