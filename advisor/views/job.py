"""A job's time, processes, findings and plan, and a report's small print, as blocks."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import get_args

from stoker.advisor.report.saved import has_pending_diff
from stoker.advisor.report.schema import (
    Finding,
    Group,
    Location,
    PlanItem,
    ProcessStack,
    Rank,
    Report,
    Request,
    SavedRun,
)
from stoker.advisor.report.text import first_few
from stoker.advisor.units import (
    counted,
    duration,
    milliseconds,
    percent,
    size,
)
from stoker.advisor.views.blocks import (
    Block,
    Breakdown,
    ByMedium,
    Code,
    Entries,
    Entry,
    Field,
    Fields,
    Notes,
    Series,
    Shares,
    Slice,
    Table,
    Tone,
)
from stoker.tools.evidence.processes import UNNAMED_DATASET

_LIBRARY_FOLDER = re.compile(r".*/(site-packages|dist-packages|python3\.\d+)/")
_SHOWN_FRAMES = 10
_SHOWN_STACKS = 24
_RANKS_IN_FILES = 64
_RANKS_IN_TERMINAL = 8
_STAGES_IN_TERMINAL = 6
_LEAST_SHARE_IN_TERMINAL = 0.02
# With less of a wait than this, how a batch is made does not matter.
_LEAST_INPUT_SHARE = 0.05
_DATA_NOTES = {"verified": ", same data", "failed": ", NOT the same data", "unknown": ""}


def folder_of(report: Report) -> str | None:
    return report.job.cwd if report.job else None


def where(location: Location | None, cwd: str | None) -> str:
    """Returns FILE:LINE, relative to `cwd` if the file is inside it."""
    if location is None:
        return ""
    inside = cwd and location.file.startswith(cwd.rstrip(os.sep) + os.sep)
    return f"{os.path.relpath(location.file, cwd) if inside else location.file}:{location.line}"


def step(report: Report) -> Breakdown:
    """Returns the parts of a step, under the title that they have in a terminal."""
    steps, parts, facts, title = report.steps, report.breakdown, [], "Time"
    if steps and steps.count and steps.mean_ms:
        title = "Step"
        facts.append(f"{milliseconds(steps.mean_ms)}, mean of {counted(steps.count, 'batch')}")
    if steps and steps.device_busy_share is not None:
        source = "trace" if report.trace and report.trace.gave_steps else "NVML"
        facts.append(f"GPU busy {steps.device_busy_share:.0%} ({source})")
    shares = {g: sum(part.share for part in parts if part.group == g) for g in get_args(Group)}
    cwd = folder_of(report)
    slices = [
        Slice(part.name, part.share, milliseconds(part.ms), where(part.location, cwd), part.group)
        for part in parts
    ]
    return Breakdown(title, "; ".join(facts), shares, slices)


def time_blocks(report: Report) -> Iterator[Block]:
    if report.breakdown:
        whole = step(report)
        yield ByMedium(whole._replace(title="Where a step goes"), _largest(whole))
    if report.pipeline:
        cwd = folder_of(report)
        slices = [
            Slice(f"{s.kind}: {s.name}", s.share, milliseconds(s.ms), where(s.location, cwd))
            for s in report.pipeline
        ]
        whole = Breakdown("Making one batch", "", {}, slices)
        waits = any(p.group == "input" and p.share >= _LEAST_INPUT_SHARE for p in report.breakdown)
        yield ByMedium(whole, _largest(whole, _STAGES_IN_TERMINAL) if waits else None)


def _largest(whole: Breakdown, most: int | None = None) -> Breakdown:
    shown = [each for each in whole.slices[:most] if each.share >= _LEAST_SHARE_IN_TERMINAL]
    return whole._replace(slices=shown)


def process_blocks(report: Report) -> Iterator[Block]:
    if report.timeline:
        columns = [(each.ms, each.wait_ms) for each in report.timeline]
        yield Series("Timeline of the first steps", "ms", columns, ("step", "waiting for a batch"))
    if report.stacks:
        lines = list(stack_lines(report.stacks, folder_of(report)))
        yield ByMedium(Code("Stacks", "text", "\n".join(lines)), Notes("Stacks", lines))
    if report.ranks:
        yield rank_block(report.ranks)


def rank_block(ranks: Sequence[Rank], most_rows: int = _RANKS_IN_TERMINAL) -> Block:
    # Those that the others wait for come first.
    ranks = sorted(ranks, key=lambda r: (r.communication_wait_share or 0, -r.input_wait_share))
    return ByMedium(_rank_shares(ranks), _rank_table(ranks, most_rows))


def stack_lines(stacks: Sequence[ProcessStack], cwd: str | None) -> Iterator[str]:
    """Yields the stacks' lines, listing processes that stand in the same place together."""
    alike: dict[tuple[Location, ...], list[str]] = {}
    for stack in stacks:
        rank = "" if stack.rank is None else f"rank {stack.rank} "
        alike.setdefault(tuple(stack.frames), []).append(f"{rank}{stack.role} (PID {stack.pid})")
    for frames, names in list(alike.items())[:_SHOWN_STACKS]:
        yield f"{first_few(names, 4)}, innermost last:"
        for frame in frames[-_SHOWN_FRAMES:]:
            at = _LIBRARY_FOLDER.sub("", where(frame, cwd))
            yield f"  {at} in {frame.function}"


def _ranks_title(count: int, most: int) -> str:
    return f"The {most} slowest of {count} ranks" if count > most else "Ranks"


def _rank_shares(ranks: Sequence[Rank]) -> Shares:
    bars = []
    for rank in sorted(ranks[:_RANKS_IN_FILES], key=lambda rank: rank.rank):
        losses = {
            "input": rank.input_wait_share,
            "communication": rank.communication_wait_share or 0,
            "host": rank.host_share or 0,
        }
        bars.append((f"rank {rank.rank}", losses | {"compute": max(1 - sum(losses.values()), 0)}))
    return Shares(_ranks_title(len(ranks), _RANKS_IN_FILES), bars)


def _rank_table(ranks: Sequence[Rank], most: int) -> Table:
    rows = [
        [
            str(rank.rank),
            rank.host,
            *map(percent, (rank.input_wait_share, rank.host_share, rank.communication_wait_share)),
        ]
        for rank in ranks[:most]
    ]
    header = ("rank", "on", "input", "host", "waits for others")
    return Table(_ranks_title(len(ranks), most), header, rows)


def request_rows(request: Request) -> list[Field]:
    needs = counted(request.cores_per_gpu, "core")
    if memory := request.memory_bytes_per_gpu:
        needs += f" and {'at most ' * request.memory_is_upper_bound}{memory // 2**30} GiB"
    workers = f", for {counted(request.workers, 'worker')}" if request.workers else ""
    return [
        Field("Needs", f"As written, each GPU needs {needs}{workers}."),
        Field("Slurm", request.slurm),
        Field("K8s", f"{request.kubernetes}  # a pod of {counted(request.gpus_per_node, 'GPU')}"),
    ]


def run_blocks(runs: Sequence[SavedRun]) -> Iterator[Block]:
    rows = [
        [run.id, run.verdict or "", percent(run.input_wait_share, ""), _run_subject(run)]
        for run in runs
    ]
    table = Table("Saved runs", ("ID", "Verdict", "Input wait", "Job"), rows, whole_first=True)
    yield ByMedium(table, table._replace(title=""))


def _run_subject(run: SavedRun) -> str:
    """Returns a run's subject, with its command where a tuning could pass for a plain run."""
    if run.job is None:
        return run.command
    is_plain = run.command in ("run", "eval", "storage")  # the last two name their command
    return run.job if is_plain else f"{run.command}: {run.job}"


def gaps(report: Report) -> list[str]:
    return [gap for gap in report.gaps if gap != report.summary]


def apply_command(report: Report) -> str | None:
    return f"stoker apply {report.id}" if has_pending_diff(report) else None


def tune_command(report: Report) -> str | None:
    """Returns the command that would write a fix for a watched job's wait, and prove it."""
    libraries = {each.library for each in report.loaders if each.role == "training"}
    if (
        report.command == "run"
        and report.job
        and report.verdict == "input"
        and "torch" in libraries
    ):
        return shlex.join(["stoker", "tune", "--", *report.job.command])
    return None


def last_output(report: Report) -> list[str]:
    """Returns the last lines that a failed job printed, where it had no terminal."""
    job = report.job
    return (job.output_tail or "").strip().splitlines()[-12:] if job and job.exit_status else []


def small_print(report: Report) -> Iterator[Block]:
    if rows := [Field(label, text, "faint") for label, text in _details(report)]:
        yield ByMedium(Fields("Details", rows), Fields("", rows))


def _details(report: Report) -> list[tuple[str, str]]:
    found = [("Loader", line) for line in _loader_lines(report, folder_of(report))]
    found += [("Used", line) for line in _resource_lines(report)]
    found += [("See also", f"{hit.guide}: {hit.title}") for hit in report.hits[1:]]
    found += [("Not advised", each.reason) for each in report.not_advised]
    found += [("Gap", gap) for gap in gaps(report)]
    if job := report.job:
        ending = {
            "exit": f"exited with status {job.exit_status}",
            "limit": "stopped at Stoker's limit",
            "interrupt": "interrupted",
            "detach": "left running",
        }[job.ended_by]
        found.append(("Job", f"{shlex.join(job.command)} ({ending} after {duration(job.seconds)})"))
    if output := last_output(report):
        found.append(("Output", "\n".join(output)))
    if command := apply_command(report):
        found.append(("Apply", command))
    if report.id:
        found.append(("Saved", f"stoker show {report.id}"))
    return found


def _loader_lines(report: Report, cwd: str | None) -> Iterator[str]:
    for loader in report.loaders:
        shown = {n: v for n, v in loader.settings.items() if v or n == "num_workers"}
        shown.pop("in_order", None)
        if shown.get("pipelines") == 1:
            del shown["pipelines"]
        settings = ", ".join(f"{name}={value}" for name, value in shown.items())
        role = "" if loader.role == "training" else ", not training"
        at = f" at {where(loader.location, cwd)}" if loader.location else ""
        name = "a DataLoader" if loader.dataset == UNNAMED_DATASET else loader.dataset
        yield f"{name}{at}{f' ({settings})' if settings else ''}{role}"


def _resource_lines(report: Report) -> Iterator[str]:
    used = report.resources
    if not used or used.busy_cores is None or not used.usable_cores:
        return
    facts = [f"{used.busy_cores:.1f} of {counted(used.usable_cores, 'core')}"]
    if (used.other_programs_cores or 0) >= 0.3:
        facts[0] += f" (other programs {used.other_programs_cores:.1f})"
    if used.peak_memory_bytes:
        facts.append(f"{size(used.peak_memory_bytes)} of memory")
    if used.read_bytes_per_s is not None:
        facts.append(f"{size(used.read_bytes_per_s)}/s read")
    yield ", ".join(facts)


def advice_blocks(report: Report) -> Iterator[Block]:
    if report.findings:
        yield Entries(
            "Findings", [finding_entry(each, folder_of(report)) for each in report.findings]
        )
    yield from plan_blocks(report)


def plan_blocks(report: Report) -> Iterator[Entries | Code]:
    if report.plan:
        yield Entries("Plan", list(map(fix_entry, report.plan)))
    for number, item in enumerate(report.plan, 1):
        if item.code:
            yield Code(f"Code to start from, for item {number}", "python", item.code)


def finding_entry(found: Finding, cwd: str | None) -> Entry:
    rank = "" if found.rank is None else f", rank {found.rank}"
    at = found.location
    return Entry(
        found.summary,
        f"[{found.cause}{rank}]",
        "faint",
        place=f"{where(at, cwd)} in {at.function}" if at else "",
        source=at.source if at else "",
        notes=[" ".join(found.evidence)] if found.evidence else [],
    )


def fix_entry(item: PlanItem) -> Entry:
    notes = [f"Risk: {item.risk}"] if item.risk else []
    notes += [f"Guide: {', '.join(item.guides)}."] if item.guides else []
    is_harmful = item.same_data == "failed"
    gain = "Without that, the data is NOT the same." if is_harmful else ""
    if item.speedup:
        gain = f"{item.speedup:.1f}x as fast ({item.basis}{_DATA_NOTES[item.same_data]})."
    tone: Tone = "bad" if is_harmful else "good" if gain else "plain"
    return Entry(
        item.action, gain, tone, source=item.command or "", diff=item.diff or "", notes=notes
    )
