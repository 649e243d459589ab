"""A process's memory grows: by a leak, or as a forked worker copies its parent's pages."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stoker.advisor.diagnosis.libraries.tf_times import filling_cache
from stoker.advisor.diagnosis.pipeline import Pipeline
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Location
from stoker.advisor.units import duration, size
from stoker.tools.evidence.job import HostEvidence, ProcessSample

_MIN_POINTS = 6

_LEAST_BYTES = 40e6
# Starting, and one full garbage collection over torch's own objects, copy about 55 MB.
_LEAST_COPIED_BYTES = 75e6


class Growth(NamedTuple):
    amount: float
    per_s: float


def steady_growth(points: Sequence[tuple[float, float]], least: float) -> Growth | None:
    """Returns the rise of (time, value) points, if it is no step or plateau: each third rises."""
    if len(points) < _MIN_POINTS:
        return None
    # Memory that is given back later was only in use for a moment.
    times_s, values = zip(*points, strict=True)
    kept = reversed(list(accumulate(reversed(values), min)))
    points = list(zip(times_s, kept, strict=True))
    marks = [points[(len(points) - 1) * third // 3] for third in range(4)]
    (start_s, first), (end_s, last) = marks[0], marks[-1]
    if last - first < least or end_s <= start_s:
        return None
    if max(before - after for before, after in pairwise(values)) > (last - first) / 2:
        return None
    per_s = (last - first) / (end_s - start_s)
    for (from_s, before), (to_s, after) in pairwise(marks):
        if after - before < 0.25 * per_s * (to_s - from_s):
            return None
    return Growth(last - first, per_s)


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    host = job.evidence.host
    if not host or not host.samples:
        return
    for rank in job.ranks:
        if rank.trainer.host == host.name and (found := list(_of_rank(job, rank, host))):
            yield from found
            return  # the ranks run the same code


def trainer_growth(job: JobProfile, rank: RankProfile) -> Growth | None:
    host = job.evidence.host
    if not host or rank.trainer.host != host.name:
        return None
    samples = next((each.samples for each in host.processes if each.pid == rank.trainer.pid), [])
    return _growth(job, rank, samples)


def _growth(job: JobProfile, rank: RankProfile, samples: Sequence[ProcessSample]) -> Growth | None:
    start_s, end_s = rank.window_unix_s
    points = [(s.unix_s, s.rss_bytes) for s in samples if start_s <= s.unix_s <= end_s]
    return steady_growth(points, _LEAST_BYTES + job.source.read_ahead_bytes)


def _of_rank(job: JobProfile, rank: RankProfile, host: HostEvidence) -> Iterator[Diagnosis]:
    if (growth := trainer_growth(job, rank)) and not filling_cache(rank.trainer):
        instead = "float(loss)" if job.is_tensorflow else "loss.item() or a detached summary"
        yield _diagnosis(
            f"The training process gains {size(growth.per_s)} of memory a second.",
            [_time_left(host, growth.per_s * job.cores.ranks_on_host)],
            None,
            "Look for something in the loop that keeps tensors, such as a list of losses or "
            f"outputs: keep {instead} instead.",
        )
    if pipeline := job.pipeline_of(rank):
        yield from _of_workers(job, pipeline, host)


def _of_workers(job: JobProfile, pipeline: Pipeline, host: HostEvidence) -> Iterator[Diagnosis]:
    rank, histories = pipeline.rank, {each.pid: each.samples for each in host.processes}
    lives = [_life_unix_s(histories.get(worker.pid, [])) for worker in pipeline.workers]
    leaks, copies = {}, {}
    for worker in pipeline.workers:
        samples = histories.get(worker.pid, [])
        if growth := _growth(job, rank, samples):
            leaks[worker.worker_id] = (growth, _last_in_full(samples) or samples[-1])
            continue
        if pipeline.settings.num_workers > 1:
            # The last worker to end becomes sole owner of what it shared with the others.
            samples = [s for s in samples if sum(a <= s.unix_s <= b for a, b in lives) > 1]
        if worker.forked and (last := _last_in_full(samples)):
            parent = histories.get(rank.trainer.pid, [])
            if copied := _copied_bytes(samples, parent, pipeline):
                copies[worker.worker_id] = (copied, last)
    dataset = pipeline.loader.dataset
    if leaks:
        per_s = sum(growth.per_s for growth, _ in leaks.values())
        yield _diagnosis(
            f"Workers leak or cache {size(per_s)} a second: new memory, not copy-on-write.",
            [
                *(
                    f"Worker {n} gains {size(g.per_s)} a second{_now(s)}."
                    for n, (g, s) in leaks.items()
                ),
                _time_left(host, per_s * job.cores.ranks_on_host),
            ],
            pipeline.location,
            f"Find what {dataset} keeps from each sample (a cache, a list or open files), and "
            "bound it. Each worker has a copy of its own.",
        )
    if copies:
        most = sum(sample.rss_bytes - (sample.uss_bytes or 0) for _, sample in copies.values())
        yield _diagnosis(
            "Forked workers are copying their parent's memory as they read it (copy-on-write).",
            [
                *(f"Worker {n} has copied {size(c)}{_now(s)}." for n, (c, s) in copies.items()),
                f"It can grow by {size(most)} more, and {size(_free_bytes(host))} is free.",
            ],
            pipeline.location,
            f"Keep {dataset}'s index in NumPy or Arrow arrays, not in lists or dicts of Python "
            "objects, whose reference counts change when they are read.",
        )


def _life_unix_s(samples: Sequence[ProcessSample]) -> tuple[float, float]:
    times_s = [sample.unix_s for sample in samples if sample.rss_bytes] or [0]
    return times_s[0], times_s[-1]


def _last_in_full(samples: Sequence[ProcessSample]) -> ProcessSample | None:
    return next((sample for sample in reversed(samples) if sample.uss_bytes is not None), None)


def _copied_bytes(
    samples: Sequence[ProcessSample], parent: Sequence[ProcessSample], pipeline: Pipeline
) -> float | None:
    """Returns the bytes that a worker has copied from its parent, or None if they are few."""
    # Copying turns shared pages private without adding resident ones; a leak adds both.
    last = max(samples, key=lambda sample: sample.uss_bytes or 0)
    at_fork = [sample.rss_bytes for sample in parent if sample.unix_s == samples[0].unix_s]
    inherited = min([samples[0].rss_bytes, *at_fork])
    copied: float = (last.uss_bytes or 0) - max(last.rss_bytes - inherited, 0)
    if pipeline.settings.num_workers == 1:
        # A lone worker also becomes sole owner of each page that the trainer writes to.
        private = [(s.unix_s, s.uss_bytes) for s in samples if s.uss_bytes is not None]
        growth = steady_growth(private, _LEAST_BYTES)
        copied = min(copied, growth.amount if growth else 0)
    return copied if copied >= max(_LEAST_COPIED_BYTES, 0.15 * inherited) else None


def _now(sample: ProcessSample) -> str:
    if sample.pss_bytes is None or sample.uss_bytes is None:
        return ""
    return f" (PSS {size(sample.pss_bytes)}, USS {size(sample.uss_bytes)})"


def _free_bytes(host: HostEvidence) -> int:
    return min(sample.available_memory_bytes for sample in host.samples[-3:])


def _time_left(host: HostEvidence, bytes_per_s: float) -> str:
    free = _free_bytes(host)
    return f"At this rate the {size(free)} left runs out in {duration(free / bytes_per_s)}."


def _diagnosis(
    summary: str, evidence: list[str], location: Location | None, action: str
) -> Diagnosis:
    return Diagnosis.of(Cause.MEMORY_GROWTH, summary, action, evidence=evidence, location=location)
