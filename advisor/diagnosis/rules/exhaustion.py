"""Shared memory or file descriptors are running out, or have."""

import re
from collections.abc import Iterator

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rules.memory import steady_growth
from stoker.advisor.diagnosis.stacks import as_location
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, alternatives
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Location, PlanItem
from stoker.advisor.units import duration, size
from stoker.tools.evidence.job import HostEvidence

_NEARLY_FULL = 0.8
_SHM_ERROR = re.compile(r"Bus error|shared memory|unable to write to file </torch_|\(shm\)", re.I)
_DESCRIPTOR_ERROR = re.compile(r"Too many open files|received 0 items of ancdata")
_ON_GPU = re.compile(r"out of resource|CUDA|cuDNN|[Tt]riton")
_KILLED = re.compile(r"killed by signal: Killed|oom[-_]kill event|Out of memory: Killed process")
_SHM_REMEDIES = alternatives(
    {
        Need.SHARED_MEMORY: "Enlarge /dev/shm (docker run --shm-size, or an emptyDir with medium: "
        "Memory).",
        FixKind.LESS_PREFETCH: "Hold fewer batches: lower prefetch_factor, and clone any batch "
        "that is kept.",
        FixKind.FEWER_WORKERS: "Lower num_workers, since each worker holds batches of its own.",
    },
    "shared-memory",
)
_DESCRIPTOR_REMEDIES = alternatives(
    {
        None: "Close files after each sample, and clone any batch that the loop keeps, since each "
        "tensor from a worker holds a descriptor.",
        Need.OPEN_FILES: "If descriptors still run out, raise `ulimit -n`.",
    },
    "shared-memory",
)
_KILLED_REMEDY = PlanItem(
    action="Check the kernel's log for an out-of-memory kill; if it shows one, lower num_workers "
    "and prefetch_factor, or raise the memory limit.",
    guides=["memory-growth"],
)
_DIED_REMEDY = PlanItem(
    action="Run once with num_workers=0 to see the worker's own error, and check the kernel's log "
    "for an out-of-memory kill.",
    guides=["worker-crashes"],
)


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    evidence = job.evidence
    failed = evidence.launch is None or evidence.launch.exit_status != 0
    errors = [each.error for each in evidence.recording.trainers if each.error and failed]
    # A kernel can run out of the GPU's "shared memory" too.
    errors += [each.text for each in evidence.readings.errors if not _ON_GPU.search(each.text)]
    pipeline = job.pipeline_of(job.all_ranks[0]) if job.all_ranks else None
    host = evidence.host
    for cause, name, pattern, signs, remedies in (
        (Cause.SHARED_MEMORY, "shared memory", _SHM_ERROR, _shm_signs, _SHM_REMEDIES),
        (
            Cause.FILE_DESCRIPTORS,
            "file descriptors",
            _DESCRIPTOR_ERROR,
            _descriptor_signs,
            _DESCRIPTOR_REMEDIES,
        ),
    ):
        crashes = [error for error in errors if pattern.search(error)][:1]
        warnings = signs(host) if host and host.samples else []
        if crashes or warnings:
            yield Diagnosis.of(
                cause,
                f"The job {'ran' if crashes else 'is running'} out of {name}.",
                *remedies,
                evidence=crashes + warnings,
                location=pipeline.location if pipeline else _raised_at(job, crashes),
                urgent=True,
                breaks_job=bool(crashes) or (failed and evidence.silence is not None),
            )
    for error in [error for error in errors if _KILLED.search(error)][:1]:
        who = "worker" if "worker" in error else "process"
        summary = f"A {who} was killed from outside, most often for lack of memory."
        yield Diagnosis.of(
            Cause.WORKER_KILLED, summary, _KILLED_REMEDY, evidence=[error], breaks_job=True
        )
    # Any of the failures above ends in this error too.
    if not any(p.search(e) for p in (_SHM_ERROR, _DESCRIPTOR_ERROR, _KILLED) for e in errors):
        yield from _logged_death([each.text for each in evidence.readings.errors])


def _logged_death(errors: list[str]) -> Iterator[Diagnosis]:
    deaths = [error for error in errors if "DataLoader worker (pid" in error]
    # That is how workers end when something stops the whole job.
    if not deaths or any("signal: Terminated" in error for error in deaths):
        return
    signal = re.search(r"killed by signal: ([\w ]+)", "\n".join(deaths))
    summary = f"A worker died: {signal[1].strip().lower()}." if signal else "A worker died."
    others = [error for error in errors if error not in deaths]
    yield Diagnosis.of(
        Cause.WORKER_KILLED,
        summary,
        _DIED_REMEDY,
        evidence=deaths[:1] + others[:1],
        breaks_job=True,
    )


def _raised_at(job: JobProfile, crashes: list[str]) -> Location | None:
    lines = [each.raised_at for each in job.evidence.readings.errors if each.text in crashes]
    return as_location(lines[0]) if lines and lines[0] else None


def _shm_signs(host: HostEvidence) -> list[str]:
    total = host.shm_total_bytes
    points = [(s.unix_s, s.shm_used_bytes) for s in host.samples if s.shm_used_bytes is not None]
    if not total or not points:
        return []
    peak = max(used for _, used in points)
    # What others had put there before is not the job's doing.
    if peak >= _NEARLY_FULL * total and peak > points[0][1]:
        return [f"/dev/shm held {size(peak)} of its {size(total)}."]
    if growth := steady_growth(_up_to_peak(points), least=min(100e6, total / 4)):
        left_s = (total - peak) / growth.per_s
        return [f"/dev/shm gains {size(growth.per_s)} a second, and fills in {duration(left_s)}."]
    return []


def _descriptor_signs(host: HostEvidence) -> list[str]:
    for history in host.processes:
        limit = history.descriptor_limit
        points = [(sample.unix_s, sample.descriptors) for sample in history.samples]
        if not points or not limit or limit < 0:
            continue
        peak = max(count for _, count in points)
        if peak >= _NEARLY_FULL * limit:
            return [f"Process {history.pid} held {peak} of the {limit} that it may open."]
        if growth := steady_growth(_up_to_peak(points), least=min(200, limit / 4)):
            return [
                f"Process {history.pid} holds {peak} and gains {growth.per_s:.0f} a second: it "
                f"reaches its limit of {limit} in {duration((limit - peak) / growth.per_s)}."
            ]
    return []


def _up_to_peak(points: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Returns the points without the flat start-up, and the fall as the job ends."""
    peak = max(range(len(points)), key=lambda n: points[n][1])
    if peak < 0.7 * len(points):
        return []
    start = max(
        n
        for n in range(peak + 1)
        if n == 0 or points[n][1] <= 0.05 * points[peak][1] + points[0][1]
    )
    return points[start : peak + 1]
