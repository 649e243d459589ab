"""What can be said of a job from files that are weaker than a recording or a timeline."""

import statistics
from collections.abc import Iterator

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import MIN_STEPS
from stoker.advisor.judging.fixes import FixKind
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report.schema import PlanItem, Steps, Verdict
from stoker.advisor.report.storage import Storage, StorageTest
from stoker.advisor.units import counted, duration, size
from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import Pace, Readings

# Utilization swings from one moment to the next.
MIN_GPU_READINGS = 10
_MIN_STEPS_WITH_START_UP = 25
_BUSY_SHARE = 0.85
_IN_USE_SHARE = 0.005

_MEASURE = PlanItem(
    action="Time the steps: `stoker run -- COMMAND`, or `stoker attach PID` on the running job. "
    "A PyTorch profiler trace of 10 steps or more also settles it.",
    guides=["profiler-traces"],
    kind=FixKind.MEASURE_THE_JOB,
)
_LOG_THE_WAIT = PlanItem(
    action="Or log each step's time and its wait for the batch, as in "
    "`step: 20 step_time: 0.52 data_time: 0.21`, and analyze that log.",
    guides=["gpu-starvation"],
)
# The most direct first.
_PACES = {
    "column": "A step takes {}, but the log does not time its wait for data.",
    "bar": "An iteration takes {}; a progress bar cannot say why.",
    "timestamps": "By the log's timestamps a step takes {}, but its wait for data is not timed.",
    "epochs": "An epoch takes {}, but the log times neither a step nor its wait for data.",
}


def has_readings(evidence: JobEvidence) -> bool:
    return evidence.readings != Readings()


def is_weak(evidence: JobEvidence) -> bool:
    """Returns whether it comes only from files such as logs: no launch, recording or trace."""
    recording = evidence.recording
    if evidence.launch or evidence.timelines or recording.fault or recording.workers:
        return False
    if recording.trainers:
        return evidence.readings.step_times is not None
    return has_readings(evidence)


def may_wait_for_input(job: JobProfile) -> bool:
    """Returns whether input may be a loss: False once a measurement has cleared the pipeline."""
    if job.ranks:
        return job.losses["input"] >= NOTABLE_SHARE
    return (logged_busy_share(job.evidence) or 0) < 1 - NOTABLE_SHARE


def logged_busy_share(evidence: JobEvidence) -> float | None:
    """Returns the logs' mean utilization, over the GPUs that worked and were read often enough."""
    series = [
        [share for sample in device.samples if (share := sample.utilization_share) is not None]
        for device in evidence.gpus.devices
        if evidence.readings.gpu_logs
    ]
    means = [statistics.fmean(shares) for shares in series if len(shares) >= MIN_GPU_READINGS]
    return statistics.fmean([m for m in means if m > _IN_USE_SHARE] or means) if means else None


def why_unknown(job: JobProfile, verdict: Verdict) -> str | None:
    """Returns why logged step times do not bear out the verdict that they suggest, if so."""
    times, busy = job.evidence.readings.step_times, logged_busy_share(job.evidence)
    if times is None or verdict not in ("input", "host", "compute"):
        return None
    waits = f"{times.source} shows a wait for data of {job.losses['input']:.0%}"
    if verdict == "compute":
        idle = f"the GPUs read only {busy:.0%} busy" if busy is not None and busy < 0.7 else None
        doubt = times.doubt or idle
        return doubt and f"{waits}, but that does not make the model the limit: {doubt}."
    if busy is not None and busy > _BUSY_SHARE:
        return (
            f"{waits}, yet the GPUs read {busy:.0%} busy: they work through the host's pauses, or "
            "spin while they wait for a slow rank."
        )
    starts_workers = times.includes_first_batch and times.without_workers is False
    steps = job.most_starved_rank.steps or _MIN_STEPS_WITH_START_UP
    if verdict == "input" and starts_workers and steps < _MIN_STEPS_WITH_START_UP:
        return f"{waits}, but over only {steps} batches that may be the workers starting."
    return None


def what_is_known(job: JobProfile) -> str:
    """Returns a summary to stand in for a verdict, where no file times enough steps."""
    return " ".join([*_observations(job)][:3] or ["These files do not time the training steps."])


def _observations(job: JobProfile) -> Iterator[str]:
    readings = job.evidence.readings
    if readings.errors and not readings.paces:
        yield f"The log has an error, and says nothing of speed: {readings.errors[0].text}"
        return
    if readings.errors:
        yield f"The log has an error: {readings.errors[0].text.rstrip('.')}."
    if readings.step_times:
        steps = max(rank.steps or 0 for rank in job.all_ranks)
        times = readings.step_times
        timed = counted(steps, "step") + ("" if times.includes_first_batch else " past warm-up")
        yield f"{times.source} times {timed}; a verdict needs {MIN_STEPS}."
    elif readings.profiles:
        yield "The profile gives totals, but not how long training waits for its data."
    if readings.gpu_logs:
        yield _of_gpus(job.evidence)
    if pace := _best_pace(readings):
        yield _PACES[pace.basis].format(duration(pace.mean_ms / 1000))
    if readings.dumps:
        yield "A stack dump shows one instant, not how long the job spends there."
    if readings.disk_logs:
        yield "iostat shows what the disks did, not whether training waited for them."
    if readings.disk_tests:
        best = max(test.read_bytes_per_s for test in readings.disk_tests)
        if best:
            yield f"fio read up to {size(best)}/s, but that does not say what the job needs."
        else:
            yield "fio measured no reads, and reading is what training does."
    if readings.scripts:
        yield "A script shows what may be slow, not what is."


def _of_gpus(evidence: JobEvidence) -> str:
    logs, busy = evidence.readings.gpu_logs, logged_busy_share(evidence)
    if all(log.utilization_share is None for log in logs):
        return "The GPU log has no utilization."
    if busy is None:
        count = max(log.rows // log.gpus for log in logs)
        return (
            f"{counted(count, 'snapshot')} of a GPU can fall anywhere in a step: that is too few."
        )
    if busy > _BUSY_SHARE:
        return (
            f"GPU utilization averages {busy:.0%}, so a wait for data is unlikely. But a GPU that "
            "waits for another rank, or runs tiny kernels, also reads busy."
        )
    return (
        f"GPU utilization averages {busy:.0%}. The log cannot say whether the idle time goes to "
        "data, to the job's own Python, or to no job at all."
    )


def what_would_settle_it(evidence: JobEvidence, plan: list[PlanItem]) -> list[PlanItem]:
    """Returns how to measure the job, unless the plan says so or it failed before it had a pace."""
    measures = any(item.kind == FixKind.MEASURE_THE_JOB for item in plan)
    if measures or (evidence.readings.errors and not evidence.readings.paces):
        return []
    return [_MEASURE] + [_LOG_THE_WAIT] * any(not each.wait for each in evidence.readings.columns)


def _best_pace(readings: Readings) -> Pace | None:
    return min(
        readings.paces, key=lambda p: ([*_PACES].index(p.basis), -p.iterations), default=None
    )


def paced_steps(readings: Readings) -> Steps | None:
    pace = _best_pace(readings)
    if pace is None or pace.basis == "epochs":
        return None
    return Steps(count=pace.iterations, mean_ms=pace.mean_ms, input_wait_share=None)


def storage_section(readings: Readings) -> Storage | None:
    """Returns fio's read tests, as the report's `storage` section."""
    tests = [
        StorageTest(
            pattern="random" if test.mode.startswith("rand") else "sequential",
            block_bytes=test.block_bytes,
            concurrency=test.concurrency,
            cache="cold" if test.direct else "unknown",
            bytes_per_s=test.read_bytes_per_s,
            reads_per_s=test.reads_per_s,
            p50_ms=test.p50_ms,
            p99_ms=test.p99_ms,
            direct=test.direct,
        )
        for test in readings.disk_tests
        if test.mode and test.reads_per_s and not test.failed
    ]
    return Storage(tests=tests) if tests else None
