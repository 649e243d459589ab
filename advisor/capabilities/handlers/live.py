"""`stoker live`: what a job is doing now, from its recordings alone."""

import time
from collections.abc import Hashable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, full_path
from stoker.advisor.capabilities.catalog.platform import LiveArguments
from stoker.advisor.diagnosis.grouping import separate_jobs
from stoker.advisor.diagnosis.judge import judge_profile
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.folders import recordings_folder
from stoker.advisor.report.gpu import summarize_gpu
from stoker.advisor.report.schema import JobState, Report
from stoker.advisor.units import duration
from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.gpu.sampler import job_devices
from stoker.tools.job.pace import LiveState, PaceSeries, Totals, read_published
from stoker.tools.job.recording import gather, read_records

# The probe writes at least every 30 s, and a network file system may show that late.
_SILENT_S = 90


def snapshot(arguments: LiveArguments, context: Context) -> Report:
    return LiveJob(arguments.path).look()


class LiveJob:
    """Follows the newest job in one folder of recordings."""

    def __init__(self, path: str | None) -> None:
        self.folder = _find_folder(path)
        self._series = PaceSeries()
        self._last = Report(
            command="live", state="starting", summary="No batch has been recorded yet."
        )

    def look(self) -> Report:
        """Returns the job's report so far. Its summary says whether the job still runs."""
        recording = gather(read_records(self.folder).values())
        published = read_published(self.folder)
        if not self.folder.is_dir():
            return replace(
                self._last, state="ended", summary="The job has ended. See: stoker show last"
            )
        if not recording.trainers:
            return self._last
        job = JobProfile(max(separate_jobs(JobEvidence(recording=recording)), key=_recency))
        report = judge_profile(job, "live")
        totals: dict[Hashable, Totals] = {
            (rank.trainer.host, rank.trainer.pid): Totals(
                rank.steps or 0, rank.seconds, rank.input_wait_share
            )
            for rank in job.ranks
        }
        self._series.add(totals)
        state, summary = _state(job, report)
        report = replace(report, state=state, summary=summary, pace=list(self._series.points))
        self._last = _with_published(report, job, published) if published else report
        return self._last


def _find_folder(path: str | None) -> Path:
    if path:
        folder = Path(full_path(path))
        if not folder.is_dir():
            raise StokerError(f"There is no folder {folder}. Name the job's recordings.")
        return folder / "recordings" if (folder / "recordings").is_dir() else folder
    # A run removes its folder as it ends, and one that was killed stops writing to it.
    written_unix_s = {}
    for folder in recordings_folder().glob("*/"):
        with suppress(OSError):
            written_unix_s[folder] = folder.stat().st_mtime
    if not written_unix_s:
        raise StokerError(
            "No `stoker run` is in progress. Start one, or name a folder: stoker live PATH"
        )
    recent = [each for each, unix_s in written_unix_s.items() if time.time() - unix_s < _SILENT_S]
    return max(recent or written_unix_s, key=_started_unix_s)


def _started_unix_s(folder: Path) -> float:
    with suppress(OSError):
        return min((each.stat().st_mtime for each in islice(folder.iterdir(), 1000)), default=0)
    return 0


def _recency(evidence: JobEvidence) -> tuple[bool, float]:
    """Orders jobs so that the running one that started last comes last, and stays there."""
    trainers = evidence.recording.trainers
    runs = any(not t.finished and time.time() - t.written_unix_s < _SILENT_S for t in trainers)
    return runs, max(each.origin.started_unix_s or each.written_unix_s for each in trainers)


def _state(job: JobProfile, report: Report) -> tuple[JobState, str]:
    trainers = [rank.trainer for rank in job.all_ranks]
    age_s = time.time() - max(each.written_unix_s for each in trainers)
    if all(each.finished for each in trainers):
        return "ended", f"The job has ended. {report.summary}"
    if age_s > _SILENT_S:
        return (
            "silent",
            f"Nothing was recorded for {duration(age_s)}: the job was killed, or it hangs.",
        )
    stuck = max(trainers, key=lambda each: each.silent_s * (not each.finished))
    if stuck.silent_s > _SILENT_S:
        return "stuck", f"No step has ended for {duration(stuck.silent_s)}, on {stuck.host}."
    if not job.ranks:
        return "starting", "The job has too few steps past its warm-up to be judged yet."
    return "running", f"The job is running. {report.summary}"


def _with_published(report: Report, job: JobProfile, published: LiveState) -> Report:
    trainers = [rank.trainer for rank in job.all_ranks]
    uuids = [each.gpu_uuid for each in trainers if each.gpu_uuid]
    own = job_devices(published.gpus, uuids, [each.pid for each in trainers])
    gpus = list(map(summarize_gpu, own.devices))
    return replace(report, pace=published.pace or report.pace, gpus=gpus)
