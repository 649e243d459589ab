"""What was read from a user's files, as blocks: the `readings` and `trace` sections."""

import os
from collections.abc import Iterator, Sequence

from stoker.advisor.report.text import shortened
from stoker.advisor.report.trace import Trace, TraceGap, TraceRank, TraceTotal
from stoker.advisor.units import counted, duration, milliseconds, or_missing, percent, size
from stoker.advisor.views.blocks import Block, Notes, Table
from stoker.tools.evidence.readings import (
    CodeLine,
    DiskLog,
    DiskTest,
    LogColumns,
    LoggedError,
    Profile,
    Readings,
    Script,
    ThreadDump,
)

_SHOWN_ROWS = 6
_SHOWN_TABLES = 6
_NAME_CHARS = 52
_SHOWN_RANKS = 8
_SHOWN_STEPS = 12
# A diagnosis shows only what matters. A closer look, which lists operators, shows all.
_BRIEF_ITEMS = 3
_BRIEF_SHARE = 0.01
_STEP_SOURCES = {
    "markers": "",
    "batches": ", cut where each batch is drawn",
    "optimizer": ", cut at each optimizer step",
}


def blocks(readings: Readings) -> Iterator[Block]:
    if readings.errors:
        yield Notes("Errors in the log", list(_error_lines(readings.errors)))
    if readings.earlier_errors:
        yield Notes("Earlier errors, not judged", list(_error_lines(readings.earlier_errors)))
    if readings.columns:
        yield Notes("Columns taken", list(map(columns_taken, readings.columns[:_SHOWN_ROWS])))
    yield from map(_profile_table, readings.profiles[:_SHOWN_TABLES])
    yield from map(_disk_table, readings.disk_logs[:_SHOWN_TABLES])
    # Read tests are in the storage section.
    if any(test.failed or test.writes_per_s or not test.mode for test in readings.disk_tests):
        header = ("job", "mode", "in flight", "read", "reads/s", "written", "p99")
        yield Table("fio", header, list(map(_fio_row, readings.disk_tests[: 4 * _SHOWN_ROWS])))
    in_loader_first = sorted(readings.dumps, key=lambda d: (not d.in_loader, not d.users_line))
    yield from map(_stack_notes, in_loader_first[:3])
    for script in readings.scripts[:_SHOWN_TABLES]:
        if script.loaders:
            yield _loader_table(script)


def _rate(bytes_per_s: float | None) -> str:
    return or_missing(lambda value: f"{size(value)}/s", bytes_per_s)


def _place(line: CodeLine) -> str:
    return f"{line.file}:{line.line} in {line.function}"


def columns_taken(columns: LogColumns) -> str:
    taken = {role: getattr(columns, role) for role in ("step", "wait", "counter", "epoch", "rank")}
    named = ", ".join(f"{role} `{name}`" for role, name in taken.items() if name)
    return f"{os.path.basename(columns.source)}: {named}"


def _error_lines(errors: list[LoggedError]) -> Iterator[str]:
    for error in errors[:3]:
        yield error.text if error.rank is None else f"Rank {error.rank}: {error.text}"
        if error.raised_at:
            yield f"  at {_place(error.raised_at)}"


def _profile_table(profile: Profile) -> Table:
    totals = [
        f"{duration(seconds)} {where}"
        for seconds, where in ((profile.total_s, "in all"), (profile.device_s, "on the GPU"))
        if seconds is not None
    ]
    rows = [
        (
            or_missing(duration, cost.total_s)
            if cost.total_bytes is None
            else size(cost.total_bytes),
            or_missing("{:,}".format, cost.calls),
            shortened(cost.name, _NAME_CHARS),
        )
        for cost in profile.costs[:_SHOWN_ROWS]
    ]
    title = f"{profile.title} ({', '.join([os.path.basename(profile.source), *totals])})"
    return Table(title, ("total", "samples" if profile.samples else "calls", "name"), rows)


def _disk_table(log: DiskLog) -> Table:
    rows = [
        (
            disk.name,
            percent(disk.utilization_share),
            percent(disk.peak_utilization_share),
            _rate(disk.read_bytes_per_s),
            or_missing("{:,.0f}".format, disk.reads_per_s),
            milliseconds(disk.read_wait_ms, "n/a"),
            _rate(disk.write_bytes_per_s),
        )
        for disk in log.disks[:_SHOWN_ROWS]
    ]
    facts = f"{counted(log.reports, 'report')}, iowait {percent(log.iowait_share)}"
    header = ("disk", "busy", "peak", "read", "reads/s", "a read", "written")
    return Table(f"Disks ({os.path.basename(log.source)}, {facts})", header, rows)


def _fio_row(test: DiskTest) -> tuple[str, ...]:
    if test.failed:
        return (test.name, test.mode or "n/a", "", "failed", "", "", "")
    return (
        test.name,
        test.mode or "n/a",
        str(test.concurrency),
        _rate(test.read_bytes_per_s),
        f"{test.reads_per_s:,.0f}",
        _rate(test.write_bytes_per_s),
        milliseconds(test.p99_ms, "n/a"),
    )


def _stack_notes(dump: ThreadDump) -> Notes:
    title = f"Stack of {dump.thread} ({dump.pid}), innermost last"
    return Notes(title, [f"  {_place(frame)}" for frame in dump.frames[-10:]])


def _loader_table(script: Script) -> Table:
    rows = [
        (
            str(loader.built_at.line),
            "evaluation" if loader.for_evaluation else "training",
            *(
                "set at run time" if value is None else str(value)
                for value in (loader.num_workers, loader.pin_memory)
            ),
        )
        for loader in script.loaders[:_SHOWN_ROWS]
    ]
    header = ("line", "seems to be for", "num_workers", "pin_memory")
    return Table(f"Loaders in {os.path.basename(script.source)}", header, rows)


def trace_blocks(trace: Trace) -> Iterator[Block]:
    if not trace.ranks:
        return
    shown = next((each for each in trace.ranks if each.rank == trace.shown_rank), trace.ranks[0])
    several, whole = len(trace.ranks) > 1, bool(trace.operators)
    suffix = f", rank {shown.rank}" if several else ""
    yield Notes(f"Trace{suffix}", list(_trace_facts(trace, shown)))
    if several:
        yield _rank_table(trace.ranks)
    gaps = trace.idle_gaps
    if not whole:
        least_ms = _BRIEF_SHARE * (shown.mean_ms or shown.window_ms)
        gaps = [gap for gap in gaps[:_BRIEF_ITEMS] if gap.ms >= least_ms]
    if gaps:
        yield _gap_table(f"Longest idle gaps of the GPU{suffix}", gaps)
    for title, totals in (
        ("tf.data stages, by the wait that is their own", trace.stages),
        ("Sync points", trace.sync_points),
        ("Copies", trace.copies),
        ("Operators and calls, by their own host time", trace.operators),
        ("Kernels", trace.kernels if whole else []),
    ):
        if not whole:
            totals = [total for total in totals[:_BRIEF_ITEMS] if total.share >= _BRIEF_SHARE]
        if totals:
            yield _total_table(title + suffix, totals)


def _trace_facts(trace: Trace, rank: TraceRank) -> Iterator[str]:
    if rank.steps_from and trace.steps:
        steps = trace.steps[:_SHOWN_STEPS]
        times = ", ".join(milliseconds(step.ms) for step in steps)
        more = "..." if (rank.steps or 0) > len(steps) else "."
        which = f"{counted(rank.steps or 0, 'step')} from number {steps[0].number}"
        yield f"{which}{_STEP_SOURCES[rank.steps_from]}: {times}{more}"
    else:
        yield f"{milliseconds(rank.window_ms)}, with no steps."
    for device in trace.devices:
        if device.rank == rank.rank:
            name = f" ({device.name})" if device.name else ""
            yield f"GPU {device.index}{name} is busy {device.busy_share:.0%} of the time."
    if rank.loader_span_share is not None:
        hidden = f", {percent(rank.input_wait_share, '-')} with the GPU idle"
        hidden = "" if rank.device_busy_share is None else hidden
        yield f"The training thread is in the loader {rank.loader_span_share:.0%} of it{hidden}."
    if rank.communication_share:
        yield (
            f"Collectives run {rank.communication_share:.0%} of it, "
            f"{percent(rank.exposed_communication_share, '-')} with no compute alongside."
        )


def _rank_table(ranks: Sequence[TraceRank]) -> Table:
    """Returns a table of the traced ranks, those that wait least for the others first."""
    ordered = sorted(ranks, key=lambda rank: rank.exposed_communication_share or 0)
    return Table(
        "Traced ranks" + (f", {_SHOWN_RANKS} of {len(ranks)}" if len(ranks) > _SHOWN_RANKS else ""),
        ("rank", "steps", "mean", "input wait", "GPU busy", "exposed collectives"),
        [
            (
                "-" if rank.rank is None else str(rank.rank),
                str(rank.steps or "-"),
                milliseconds(rank.mean_ms, "-"),
                percent(rank.input_wait_share, "-"),
                percent(rank.device_busy_share, "-"),
                percent(rank.exposed_communication_share, "-"),
            )
            for rank in ordered[:_SHOWN_RANKS]
        ],
    )


def _with_place(text: str, place: str | None) -> str:
    text = shortened(text, _NAME_CHARS)
    return f"{text} ({os.path.basename(place)})" if place else text


def _gap_table(title: str, gaps: Sequence[TraceGap]) -> Table:
    rows = [
        (
            milliseconds(gap.ms),
            "-" if gap.step is None else str(gap.step),
            f"{gap.start_ms:.1f} ms",
            _with_place(gap.host_activity, gap.place),
        )
        for gap in gaps
    ]
    return Table(title, ("idle", "step", "from", "the host"), rows)


def _total_table(title: str, totals: Sequence[TraceTotal]) -> Table:
    rows = [
        (
            f"{total.share:.0%}",
            milliseconds(total.ms),
            str(total.count),
            _with_place(total.name, total.place)
            + (f", {size(total.bytes)}" if total.bytes else ""),
        )
        for total in totals
    ]
    return Table(title, ("share", "time", "count", "name"), rows)
