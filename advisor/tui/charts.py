"""Charts of GPU and CPU use, and of steps over time. What was not measured is not drawn."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stoker.advisor.report.gpu import Gpu
from stoker.advisor.report.schema import Report, Resources, StepTime
from stoker.advisor.units import counted, duration
from stoker.advisor.views.job import BARS

_METER_CELLS = 20
_LISTED_GPUS = 2
_CHART_ROWS = 4
_CHART_COLUMNS = 60


def use_view(report: Report) -> RenderableType | None:
    """A line for each processor."""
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
    """Columns from 0 to 1, of which `top` names the 1."""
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
