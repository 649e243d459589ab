"""Turns the evidence of `stoker storage` into its report."""

import math
import statistics
from collections.abc import Iterator

import msgspec

from stoker.advisor.report.schema import Report
from stoker.advisor.report.storage import KINDS, Demand, Storage, matching_sweep, read_name, speed
from stoker.advisor.storage.demand import (
    MeasuredJob,
    as_tests,
    demand_of,
    find_sweeps,
    is_cpu_bound,
    stopped_short,
)
from stoker.advisor.storage.rules import conclude
from stoker.advisor.units import amount, counted, number, rate
from stoker.tools.evidence.storage import OPAQUE_KINDS, Contents, StorageEvidence

_CACHE_WORDS = {"cold": "cold", "warm": "from memory", "unknown": "not checked cold"}
_SMALL_DATA_BYTES = 10**9
_STRAY_FACTOR = 16
_SLOW_RANK_SHARE = 0.5


def judge(evidence: StorageEvidence, job: MeasuredJob | None) -> Report:
    survey = evidence.survey
    storage = Storage(
        filesystem=survey.mount.filesystem,
        tests=as_tests(evidence.measurements),
        target=evidence.target,
        kind=survey.mount.kind,
        mount_point=survey.mount.point,
        ranks=len(evidence.hosts),
        nodes=len(set(evidence.hosts)),
        sweeps=find_sweeps(evidence.measurements),
        contents=survey.contents,
        metadata=survey.metadata,
        lustre=survey.lustre,
        cache_disks=evidence.cache_disks,
        spending=evidence.spending,
    )
    if job:
        storage = msgspec.structs.replace(storage, demand=demand_of(job, storage, survey.contents))
    findings, plan = conclude(storage, job)
    failure = evidence.failure or (None if storage.sweeps else "No read test was completed.")
    return Report(
        command="storage",
        summary=_summary(storage),
        storage=storage,
        findings=findings,
        plan=plan,
        gaps=[
            *evidence.gaps,
            *_cache_gaps(storage),
            *_reading_gaps(storage, evidence),
            *_demand_gaps(storage, job),
        ],
        failures=[failure] if failure else [],
    )


def _summary(storage: Storage) -> str:
    if storage.demand:
        return _demand_summary(storage.demand, storage)
    subject = f"{storage.filesystem} ({KINDS[storage.kind or 'other'].name})"
    if not storage.sweeps:
        return f"The data is on {subject}."
    rates = "; ".join(f"{read_name(sweep)}, {speed(sweep.peak)}" for sweep in storage.sweeps)
    states = {sweep.peak.cache for sweep in storage.sweeps}
    state = _CACHE_WORDS[states.pop() if len(states) == 1 else "unknown"]
    together = f" to {storage.ranks} ranks at once" if (storage.ranks or 1) > 1 else ""
    return f"At its best, {state}, {subject} gave{together}: {rates}."


def _demand_summary(demand: Demand, storage: Storage) -> str:
    needs = f"The job needs {rate(demand.bytes_per_s)}"
    if demand.opens_per_s:
        needs += f" and {number(demand.opens_per_s)} opens a second"
    elif demand.pattern == "random":
        needs += f" in {number(demand.samples_per_s)} random reads a second"
    sweep = matching_sweep(demand, storage)
    if not sweep or not demand.peak_supply_ratio:
        return f"{needs}."
    peak = sweep.peak
    gives = rate(peak.bytes_per_s or 0)
    if peak.pattern != "sequential":
        noun = "opens" if peak.pattern == "files" else "reads"
        gives += f" and {number(peak.reads_per_s or 0)} {noun}"
    readers = counted(peak.concurrency or 1, "reader")
    if demand.peak_supply_ratio < 1 and stopped_short(demand, sweep):
        outcome = f"That is with only {readers}, so whether the job gets enough is unknown."
    elif demand.peak_supply_ratio < 1:
        outcome = f"That is too little{', though CPU time limited it' * is_cpu_bound(sweep)}."
    elif (demand.job_supply_ratio or 1) < 1:
        outcome = f"That is enough, but not with the job's {counted(demand.readers, 'reader')}."
    else:
        outcome = f"That is {number(demand.peak_supply_ratio)} times the need, with {readers}."
    return f"{needs}; {_CACHE_WORDS[peak.cache]}, this storage gives {gives}. {outcome}"


def _cache_gaps(storage: Storage) -> Iterator[str]:
    kind, contents = KINDS[storage.kind or "other"], storage.contents
    if storage.kind == "memory":
        yield "The data is in memory, so there is no cold test."
    elif storage.kind == "object_store":
        yield "Whether the store served a read from a cache of its own cannot be known."
    elif storage.kind in OPAQUE_KINDS:
        yield f"Cold cannot be checked on {kind.name}, which may keep a cache of its own."
    elif any(test.cache == "unknown" and test.reads for test in storage.tests):
        yield (
            "Where the cache is `unknown`, the bytes that the kernel fetched did not match those "
            "read: the files may be sparse or compressed, or the file system may not count them."
        )
    if not any(test.cache == "cold" for test in storage.tests):
        return
    if kind.remote:
        yield "Cold means that this client had no copy. The servers may have had one in memory."
    elif contents and contents.complete and contents.total_bytes < _SMALL_DATA_BYTES:
        yield f"At {amount(contents.total_bytes)}, the data may fit in the drive's or host's cache."
    patterns = {sweep.pattern for sweep in storage.sweeps}
    if contents and patterns - {"files"} and _has_few_large_files(contents):
        yield (
            "Sequential and random reads fell on the few largest files "
            f"({amount(contents.large_files_bytes)}), which a server or drive may have cached."
        )
    if "files" in patterns:
        yield "Cached names and inodes stay, so a file's very first open may be slower than here."


def _has_few_large_files(contents: Contents) -> bool:
    """Returns whether a few large files lie among small ones, as labels do among images."""
    strays = contents.largest_bytes > _STRAY_FACTOR * contents.median_bytes
    return strays and contents.large_files_bytes < _SMALL_DATA_BYTES <= contents.total_bytes


def _reading_gaps(storage: Storage, evidence: StorageEvidence) -> Iterator[str]:
    busy = list(filter(is_cpu_bound, storage.sweeps))
    if busy and storage.kind != "memory":
        names = ", ".join(map(read_name, busy))
        yield f"CPU time held the readers back ({names}), so the storage may give more."
    if any(not test.reads for test in storage.tests):
        yield "Some tests completed no read."
    if any(each.tally.unreadable_files for each in evidence.measurements):
        yield "Files that had gone, or were closed to this user, were passed over."
    if storage.lustre and not storage.lustre.counters:
        yield "Lustre's client counters are unknown: `lctl get_param` gave none, and may need root."
    shares = [
        [each / typical for each in measurement.rank_bytes_per_s]
        for measurement in evidence.measurements
        if (typical := statistics.median_high(measurement.rank_bytes_per_s))
    ]
    by_rank = [statistics.median(each) for each in zip(*shares, strict=True)]
    if by_rank and (least := min(by_rank)) < _SLOW_RANK_SHARE:
        rank = by_rank.index(least)
        yield (
            f"The totals hide that rank {rank} on {evidence.hosts[rank]} read at {least:.0%} of "
            "the typical rank's rate. Test that node alone."
        )


def _demand_gaps(storage: Storage, job: MeasuredJob | None) -> Iterator[str]:
    if not job:
        yield "Whether this is enough depends on the job: add --job with a run's ID or report."
    elif not storage.demand:
        yield (
            "The job's demand is unknown, as its report shows too few bytes read: memory-mapped "
            "files and sockets are not counted. `stoker size` takes --sample-bytes instead."
        )
    elif storage.demand.peak_supply_ratio is None:
        yield f"No test read as the job does. Test with --pattern {storage.demand.pattern}."
    elif storage.demand.job_supply_ratio is None:
        readers = storage.demand.readers
        yield (
            f"What the job's own {counted(readers, 'reader')} would get was not tested. "
            f"Test with --concurrency {math.ceil(readers / (storage.ranks or 1))}."
        )
    if job and storage.demand and job.nodes > (storage.nodes or 1):
        yield (
            f"The demand is that of {storage.nodes} of the job's {job.nodes} nodes. "
            "Start this test on all of them, with srun or torchrun."
        )
