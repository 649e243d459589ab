"""`stoker analyze`: one diagnosis from whatever files the user has."""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.files import AnalyzeArguments
from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.rules.hang import DEFAULT_PATIENCE_S
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report, Source
from stoker.tools.errors import NothingRead, StokerError
from stoker.tools.evidence.job import JobEvidence, Silence
from stoker.tools.evidence.readings import LogColumns
from stoker.tools.job.recording import gather
from stoker.tools.readers.intake import Intake, merge, read_paths
from stoker.tools.readers.one_file import REPORT, Read

_SAVED_RUN = "stoker_run"
_MAX_MESSAGES = 20


def analyze(arguments: AnalyzeArguments, context: Context) -> Report:
    runs = [name for name in arguments.paths if _is_saved_run(name)]
    others = [name for name in arguments.paths if name not in runs]
    columns = LogColumns(
        step=arguments.step_column,
        wait=arguments.wait_column,
        counter=arguments.counter_column,
        rank=arguments.rank_column,
    )
    intake = read_paths(
        others, columns, lambda text: context.progress(Progress(text)), context.cancelled
    )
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
        context.progress(Progress(failure, alert=True))
    report = replace(
        report, command="analyze", sources=sources, gaps=report.gaps + gaps, failures=failures
    )
    is_new = parts and [source.kind for source in sources] != [_SAVED_RUN]
    return saved.save(report, evidence) if is_new else report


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
    """What the probe wrote. With no record, its notes still say how far the job got."""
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
