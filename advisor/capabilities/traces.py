"""A closer look at one trace."""

import os
from pathlib import Path

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.traces import TraceArguments
from stoker.advisor.diagnosis.timelines import describe
from stoker.advisor.report.schema import Report, Source
from stoker.advisor.units import duration
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.readers.timelines import measure


def inspect(arguments: TraceArguments, context: Context) -> Report:
    by_time = arguments.start_ms is not None or arguments.end_ms is not None
    if by_time and arguments.step is not None:
        raise UsageError("Give a step or a stretch of time, not both.")
    name, path = arguments.path, Path(os.path.expanduser(arguments.path))
    kind = measure.kind_of(path, name)
    context.progress(Progress(f"Reading {name}"))

    def check_cancelled() -> None:
        if context.cancelled.is_set():
            raise StokerError(f"Interrupted while reading {name}.")

    measured = measure.open_process(path, kind, name, arguments.rank, check_cancelled)
    steps = measured.steps
    if arguments.step is not None:
        which, window = f"Step {arguments.step}", measure.step_window(steps, arguments.step)
    elif by_time:
        start_ms, end_ms = arguments.start_ms or 0, arguments.end_ms
        which = f"The stretch from {start_ms:g} ms"
        window = measure.time_window(steps, start_ms / 1000, end_ms and end_ms / 1000)
    else:
        which, window = "All", steps.window
    timeline = measure.closer_look(measured, window, arguments.top)
    rank = "" if timeline.rank is None else f", rank {timeline.rank}"
    return Report(
        command="trace",
        summary=f"{which} of {path.name}{rank}: {duration(timeline.window_s)}.",
        trace=describe([timeline], timeline),
        sources=[Source(path=name, kind=kind)],
        gaps=[*measured.process.gaps, *steps.gaps],
    )
