"""`stoker analyze` and `stoker trace`: diagnose from the user's files, or look into one trace."""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, NewRun
from stoker.advisor.capabilities.catalog.files import AnalyzeArguments, TraceArguments
from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.rules.hang import DEFAULT_PATIENCE_S
from stoker.advisor.diagnosis.timelines import describe
from stoker.advisor.report import saved
from stoker.advisor.report.gate import gated
from stoker.advisor.report.schema import Report, Source
from stoker.advisor.units import duration
from stoker.tools.errors import NothingRead, StokerError, UsageError
from stoker.tools.evidence.job import JobEvidence, Silence
from stoker.tools.evidence.readings import LogColumns
from stoker.tools.job.recording import gather
from stoker.tools.readers.intake import Intake, merge, read_paths
from stoker.tools.readers.one_file import REPORT, Read
from stoker.tools.readers.timelines import measure

_SAVED_RUN = "stoker_run"
_MAX_MESSAGES = 20


def analyze(arguments: AnalyzeArguments, context: Context) -> Report | NewRun:
    runs = [name for name in arguments.paths if _is_saved_run(name)]
    others = [name for name in arguments.paths if name not in runs]
    columns = LogColumns(
        step=arguments.step_column,
        wait=arguments.wait_column,
        counter=arguments.counter_column,
        rank=arguments.rank_column,
    )
    intake = read_paths(others, columns, context.say, context.cancelled)
    _add_saved_runs(runs, intake)
    reports = _take_reports(intake)
    parts = [*_recorded(intake), *(part for file in intake.files for part in file.evidence)]
    failures, gaps = _first_few(intake.failures), _passed_over(intake)
    if parts:
        gaps += [f"{name} is a report, which holds no evidence to add." for name in reports]
        evidence = merge(parts)
        report = judge(evidence, "analyze")
        sources = [Source(path=file.name, kind=file.kind) for file in intake.files]
    elif reports:
        name, report = next(iter(reports.items()))
        gaps += [f"Only {name} is shown. `stoker compare` takes two reports."] * (len(reports) > 1)
        sources = [Source(path=name, kind=REPORT)]
    elif context.cancelled.is_set():
        return Report(command="analyze", failures=failures)
    else:
        raise NothingRead(failures or gaps or ["No file was named."])
    for failure in failures:
        context.say(failure, alert=True)
    report = replace(
        report, command="analyze", sources=sources, gaps=report.gaps + gaps, failures=failures
    )
    report = gated(report, arguments.max_input_wait)
    is_new = parts and [source.kind for source in sources] != [_SAVED_RUN]
    return NewRun(report, evidence) if is_new else report


def _is_saved_run(name: str) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(name), saved.EVIDENCE_FILE))


def _add_saved_runs(names: list[str], intake: Intake) -> None:
    for name in names:
        folder = Path(os.path.expanduser(name))
        try:
            intake.files.append(Read(str(folder), _SAVED_RUN, [saved.read_evidence(folder)]))
        except StokerError as error:
            intake.failures.append(str(error))


def _take_reports(intake: Intake) -> dict[str, Report]:
    reports = {}
    for file in intake.files:
        if file.kind == REPORT:
            try:
                reports[file.name] = saved.decode_report(
                    json.dumps(file.report).encode(), file.name
                )
            except StokerError as error:
                intake.failures.append(str(error))
    intake.files = [file for file in intake.files if file.kind != REPORT]
    return reports


def _recorded(intake: Intake) -> list[JobEvidence]:
    """Returns the probe's evidence. With no record, its notes still say how far the job got."""
    records = [file.record for file in intake.files if file.record]
    recording = gather(records, intake.folders)
    if not records and (not recording.saw_python or intake.files or intake.failures):
        return []
    silent_s = max((each.silent_s for each in recording.trainers if not each.finished), default=0)
    hangs = silent_s > DEFAULT_PATIENCE_S
    return [
        JobEvidence(
            recording=recording,
            silence=Silence(seconds=silent_s, recording=recording) if hangs else None,
            gaps=["GPU readings are taken only where Stoker itself runs."],
        )
    ]


def _first_few(messages: list[str]) -> list[str]:
    extra = len(messages) - _MAX_MESSAGES
    return messages[:_MAX_MESSAGES] + [f"{extra} more files could not be read."] * (extra > 0)


def _passed_over(intake: Intake) -> list[str]:
    if len(intake.passed_over) <= 1:
        return list(intake.passed_over)
    return [f"{len(intake.passed_over)} files were passed over. The first: {intake.passed_over[0]}"]


def inspect_trace(arguments: TraceArguments, context: Context) -> Report:
    by_time = arguments.start_ms is not None or arguments.end_ms is not None
    if by_time and arguments.step is not None:
        raise UsageError("Give a step or a stretch of time, not both.")
    name, path = arguments.path, Path(os.path.expanduser(arguments.path))
    kind = measure.kind_of(path, name)
    context.say(f"Reading {name}")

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
