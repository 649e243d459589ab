"""Works out what a job would read and what the storage gave, and sets one against the other."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from stoker.advisor.diagnosis.stages import WAITING_KINDS
from stoker.advisor.report.schema import Report
from stoker.advisor.report.storage import (
    Demand,
    Storage,
    StorageTest,
    Sweep,
    holds_loose_samples,
    matching_sweep,
    points,
)
from stoker.advisor.units import amount, latency, number
from stoker.tools.errors import UsageError
from stoker.tools.evidence.storage import SMALL_FILE_BYTES, Contents, Measurement

# Below this, the reads may be only messages between the loader's processes.
_LEAST_BATCH_BYTES = 16_000

_KNEE_SHARE = 0.9
_CPU_BOUND_SHARE = 0.7
_PATTERNS = ("sequential", "random", "files")


@dataclass(frozen=True)
class MeasuredJob:
    ranks: int
    nodes: int
    # For one rank. The batch size is None where the loader does not batch.
    batch: int | None
    workers: int | None
    iterable: bool | None
    # With free input.
    step_ms: float
    input_wait_share: float | None
    batch_bytes: float | None
    batch_cpu_ms: float | None
    used_gpu: bool


def has_timed_steps(report: Report) -> bool:
    return report.steps is not None and report.steps.input_wait_share is not None


def measured_job(report: Report, name: str) -> MeasuredJob:
    steps = report.steps
    step_ms = report.ceiling_ms
    if not step_ms and steps and steps.mean_ms and steps.input_wait_share is not None:
        step_ms = steps.mean_ms * (1 - steps.input_wait_share)
    if not steps or not steps.mean_ms or not step_ms or step_ms < 0:
        raise UsageError(
            f"{name} is a report of `stoker {report.command}` without timed training steps. "
            "Make one with: stoker run -- python train.py"
        )
    ranks = len(report.ranks) or 1
    nodes = len({rank.host for rank in report.ranks}) or 1
    loader = next((each for each in report.loaders if each.role == "training"), None)
    settings = loader.settings if loader else {}
    batch, workers = settings.get("batch_size"), settings.get("num_workers")
    batch_bytes = 0.0
    if used := report.resources:
        # Memory-mapped files show only in the second. Both cover one node.
        node_bytes_per_s = max(used.read_bytes_per_s or 0, used.disk_read_bytes_per_s or 0)
        batch_bytes = node_bytes_per_s * nodes / ranks * steps.mean_ms / 1000
    cpu_ms = sum(stage.ms or 0 for stage in report.pipeline if stage.kind not in WAITING_KINDS)
    if report.batch_cpu_ms is not None:
        cpu_ms = report.batch_cpu_ms
    elif used and used.busy_cores:  # a stage's time includes its wait for a core
        cpu_ms = min(cpu_ms, used.busy_cores * nodes / ranks * steps.mean_ms)
    return MeasuredJob(
        ranks=ranks,
        nodes=nodes,
        batch=batch if isinstance(batch, int) and batch > 0 else None,
        workers=workers if isinstance(workers, int) and workers >= 0 else None,
        iterable=loader.iterable if loader else None,
        step_ms=step_ms,
        input_wait_share=steps.input_wait_share,
        batch_bytes=batch_bytes if batch_bytes >= _LEAST_BATCH_BYTES else None,
        batch_cpu_ms=cpu_ms or None,
        used_gpu=bool(report.gpus),
    )


def as_tests(measurements: Sequence[Measurement]) -> list[StorageTest]:
    """Returns the measurements as the report's tests, with those meant to be cold first."""
    ordered = sorted(
        measurements,
        key=lambda m: (m.test.warm, _PATTERNS.index(m.test.pattern), m.test.block_bytes or 0),
    )
    return [_as_test(measurement) for measurement in ordered]


def _as_test(measurement: Measurement) -> StorageTest:
    test, tally = measurement.test, measurement.tally
    return StorageTest(
        pattern=test.pattern,
        block_bytes=test.block_bytes,
        concurrency=test.readers * len(measurement.rank_bytes_per_s),
        cache=measurement.cache,
        bytes_per_s=tally.read_bytes / tally.seconds if tally.reads else None,
        reads_per_s=tally.reads / tally.seconds if tally.reads else None,
        p50_ms=measurement.p50_ms,
        p99_ms=measurement.p99_ms,
        direct=tally.direct,
        seconds=tally.seconds,
        reads=tally.reads,
        throttled_share=tally.throttled_requests / tally.requests if tally.requests else None,
        cpu_share=min(tally.runnable_s / tally.reader_s, 1) if tally.reads else None,
    )


def find_sweeps(measurements: Sequence[Measurement]) -> list[Sweep]:
    series: dict[tuple[str, int | None], list[StorageTest]] = {}
    for test in as_tests([m for m in measurements if m.tally.reads and not m.test.warm]):
        series.setdefault((test.pattern, test.block_bytes), []).append(test)
    return [_sweep(tests) for tests in series.values()]


def _sweep(tests: list[StorageTest]) -> Sweep:
    # A test that a cache may have served must not set the peak of those checked cold.
    tests = [test for test in tests if test.cache == "cold"] or tests
    peak = max(tests, key=lambda test: test.reads_per_s or 0)
    enough = _KNEE_SHARE * (peak.reads_per_s or 0)
    knee = next(test for test in tests if (test.reads_per_s or 0) >= enough)
    return Sweep(
        pattern=peak.pattern,
        block_bytes=peak.block_bytes,
        peak=peak,
        knee=None if knee is tests[-1] else knee.concurrency,
    )


def sweep_of(storage: Storage, pattern: str) -> Sweep | None:
    return next((sweep for sweep in storage.sweeps if sweep.pattern == pattern), None)


def is_cpu_bound(sweep: Sweep) -> bool:
    return (sweep.peak.cpu_share or 0) >= _CPU_BOUND_SHARE


def demand_of(job: MeasuredJob, storage: Storage, contents: Contents) -> Demand | None:
    """Returns what the job would read, against the supply. None if a step's bytes are unknown."""
    ranks = job.ranks / job.nodes * min(job.nodes, storage.nodes or 1)
    batches_per_s = ranks * 1000 / job.step_ms
    samples_per_s = batches_per_s * (job.batch or 1)
    pace = f"{number(batches_per_s)} batches a second, each {latency(job.step_ms)} without waiting"
    # Bytes that come through a socket are in none of the job's counters.
    batch_bytes = None if storage.kind == "object_store" else job.batch_bytes
    readers = round(ranks * (job.workers or 1))
    if job.batch and _reads_a_file_for_each_sample(job.batch, batch_bytes, contents):
        file_bytes = batch_bytes / job.batch if batch_bytes else contents.mean_bytes
        demand = Demand(
            pattern="files",
            samples_per_s=samples_per_s,
            bytes_per_s=samples_per_s * file_bytes,
            opens_per_s=samples_per_s,
            readers=readers,
            basis=f"{pace}, of {job.batch:,} samples, each taken to be one file "
            f"of {amount(file_bytes)}",
        )
    elif batch_bytes:
        demand = Demand(
            pattern="random" if job.iterable is False and job.batch else "sequential",
            samples_per_s=samples_per_s,
            bytes_per_s=batches_per_s * batch_bytes,
            opens_per_s=None,
            readers=readers,
            basis=f"{pace}, for which the job read {amount(batch_bytes)}",
        )
    else:
        return None
    if (sweep := matching_sweep(demand, storage)) is None:
        return demand
    return msgspec.structs.replace(
        demand,
        peak_supply_ratio=_ratio(demand, sweep.peak),
        job_supply_ratio=_ratio_at(demand, points(storage.tests, sweep)),
    )


def _reads_a_file_for_each_sample(
    batch: int, batch_bytes: float | None, contents: Contents
) -> bool:
    if not holds_loose_samples(contents):
        return False
    if batch_bytes is None:
        return contents.median_bytes <= SMALL_FILE_BYTES
    return batch_bytes / batch >= contents.median_bytes / 2


def _ratio(demand: Demand, test: StorageTest) -> float:
    by_bytes = (test.bytes_per_s or 0) / demand.bytes_per_s
    by_reads = (test.reads_per_s or 0) / demand.samples_per_s
    if test.pattern == "sequential":
        return by_bytes
    # Reads smaller than a sample take several for one; a larger read still gives only one.
    return by_reads if test.pattern == "files" else min(by_bytes, by_reads)


def _ratio_at(demand: Demand, tests: list[StorageTest]) -> float | None:
    """Returns supply over demand at the job's readers, interpolated. None outside the sweep."""
    below = [test for test in tests if (test.concurrency or 1) <= demand.readers]
    above = [test for test in tests if (test.concurrency or 1) >= demand.readers]
    if not below or not above:
        return None
    fewer, more = below[-1].concurrency or 1, above[0].concurrency or 1
    way = (demand.readers - fewer) / max(more - fewer, 1)
    return (1 - way) * _ratio(demand, below[-1]) + way * _ratio(demand, above[0])


def readers_needed(demand: Demand, tests: list[StorageTest]) -> int:
    """Returns the nearest count of readers that gave enough, preferring one above the job's."""
    enough = [test.concurrency or 1 for test in tests if _ratio(demand, test) >= 1]
    return next((readers for readers in enough if readers > demand.readers), enough[-1])


def stopped_short(demand: Demand, sweep: Sweep) -> bool:
    """Returns whether the sweep was still rising when it ended, below the job's readers."""
    is_rising = sweep.knee is None and not is_cpu_bound(sweep)
    return is_rising and (sweep.peak.concurrency or 1) < demand.readers
