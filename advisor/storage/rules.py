"""Findings about storage, each with its remedies."""

import math
from collections.abc import Iterator

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, Ways, alternatives
from stoker.advisor.judging.judge import Diagnosis, judge
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.advisor.report.storage import (
    KINDS,
    Demand,
    Storage,
    Sweep,
    holds_loose_samples,
    matching_sweep,
    points,
    read_name,
    speed,
)
from stoker.advisor.storage.demand import (
    MeasuredJob,
    is_cpu_bound,
    readers_needed,
    stopped_short,
    sweep_of,
)
from stoker.advisor.units import amount, counted, latency, number, rate

_SMALL_BYTES = 1_000_000
_MANY_FILES = 1000
_SLOW_MS = 2.0
# Small files that reach this share of the sequential rate lose little.
_FAIR_SHARE = 0.5
_WAITING_SHARE = 0.05
_MINOR_SHARE = 0.25
_THROTTLED_SHARE = 0.005

_SHARED_FILE_BYTES = 10**9

_MORE_CORES = PlanItem(
    action="Test again on idle cores, or on more: the readers lacked CPU time, "
    "so the storage's own limit was not reached.",
    guides=["cpu-limits"],
)


def conclude(storage: Storage, job: MeasuredJob | None) -> tuple[list[Finding], list[PlanItem]]:
    found = list(_throttling(storage))
    closing: list[PlanItem] = []
    demand = storage.demand
    if job and demand and (sweep := matching_sweep(demand, storage)):
        found += _shortfall(storage, job, demand, sweep)
        closing += _waits_elsewhere(job, demand, sweep)
    else:
        found += [*_small_files(storage), *_latency(storage)]
    closing += [*(_local_cache(storage) if found else []), *_wider_striping(storage)]
    return judge(found, closing=closing)


def _waits_elsewhere(job: MeasuredJob, demand: Demand, sweep: Sweep) -> Iterator[PlanItem]:
    """Yields the advice to look elsewhere, if cold reads explain little of the job's wait.

    `stoker run` cannot tell a slow disk from a slow service, and sends its user here.
    """
    supply_ratio = demand.job_supply_ratio or 0
    if min(demand.peak_supply_ratio or 0, supply_ratio) < 1 or sweep.peak.cache != "cold":
        return
    share = job.input_wait_share or 0
    if not _WAITING_SHARE <= share < 1:
        return
    wait_ms, reading_ms = job.step_ms * share / (1 - share), job.step_ms / supply_ratio
    if reading_ms < _MINOR_SHARE * wait_ms:
        action = (
            f"Look elsewhere first: at this pace a batch is read in {latency(reading_ms)}, and "
            f"the job waits {latency(wait_ms)} for one. Its report names the lines that it waits "
            "at: see whether they decode, call a service or read another path."
        )
        risk = "A job that reads each sample in many small pieces gets less than this test did."
        yield PlanItem(action=action, risk=risk, guides=["storage-latency"])


def _shortfall(
    storage: Storage, job: MeasuredJob, demand: Demand, sweep: Sweep
) -> Iterator[Diagnosis]:
    peak, own = demand.peak_supply_ratio or 0, demand.job_supply_ratio
    evidence = [f"The demand is {demand.basis}."]
    if job.input_wait_share is not None and job.input_wait_share < _WAITING_SHARE:
        evidence.append(
            "The job hardly waited when it was measured, so a cache may have served it: "
            "expect this in a first epoch, or once the data outgrows memory."
        )
    if peak < 1:
        if not stopped_short(demand, sweep):
            yield from _limits_at_peak(storage, demand, sweep, evidence)
    elif own is not None and own < 1:
        needed = readers_needed(demand, points(storage.tests, sweep))
        yield _wrong_reader_count(job, demand, needed, evidence)


def _wrong_reader_count(
    job: MeasuredJob, demand: Demand, needed: int, evidence: list[str]
) -> Diagnosis:
    """Diagnoses storage that gives enough, but not to as many readers as the job has."""
    workers = math.ceil(needed * (job.workers or 1) / demand.readers)
    summary = (
        f"With the job's {counted(demand.readers, 'reader')}, the storage gives "
        f"{demand.job_supply_ratio:.0%} of what it needs. With {needed} it gave enough."
    )
    if needed < demand.readers:
        remedy = PlanItem(
            action=f"Keep to about {counted(needed, 'read')} in flight, as more got less. "
            "Test again first, since other load on the storage can look the same.",
            risk="Workers also decode, so fewer of them may not keep up.",
            guides=["storage-bandwidth", "num-workers"],
            needs=[Need.FEWER_WORKERS],
            kind=FixKind.FEWER_WORKERS,
        )
        return Diagnosis(
            Finding(cause=Cause.TOO_MANY_WORKERS, summary=summary, evidence=evidence), [remedy]
        )
    remedy = PlanItem(
        action=f"Keep at least {needed} reads in flight: set num_workers={workers}, "
        "or read each batch's samples in threads.",
        settings={"num_workers": workers},
        risk="Each worker takes memory. Workers also decode, so more may be needed.",
        guides=["storage-latency", "num-workers"],
        needs=[Need.WORKERS],
        kind=FixKind.MORE_WORKERS,
    )
    return Diagnosis(
        Finding(cause=Cause.STORAGE_LATENCY, summary=summary, evidence=evidence), [remedy]
    )


def _limits_at_peak(
    storage: Storage, demand: Demand, sweep: Sweep, evidence: list[str]
) -> Iterator[Diagnosis]:
    """Yields why even the best concurrency falls short. Large reads show if it is bandwidth."""

    def short(cause: Cause, limit: Sweep, share: float, *remedies: PlanItem) -> Diagnosis:
        summary = (
            f"At its best, the storage gave {share:.0%} of what the job needs: {speed(limit.peak)} "
            f"({read_name(limit)}) with {counted(limit.peak.concurrency or 1, 'reader')}."
        )
        return Diagnosis(Finding(cause=cause, summary=summary, evidence=evidence), remedies)

    widest = sweep_of(storage, "sequential")
    share = demand.peak_supply_ratio or 0
    if widest:
        widest_share = (widest.peak.bytes_per_s or 0) / demand.bytes_per_s
        lost_to_size = widest_share >= 1 or share < _FAIR_SHARE * widest_share
    else:
        widest, widest_share = sweep, share
        lost_to_size = demand.pattern != "sequential" and _is_bound_by_count(storage, sweep)
    if lost_to_size:
        cause = Cause.SMALL_FILES if demand.pattern == "files" else Cause.STORAGE_LATENCY
        yield short(cause, sweep, share, _packing(storage))
        if widest is sweep or widest_share >= 1:
            return
    if is_cpu_bound(widest):
        yield short(Cause.CPU_LIMIT, widest, widest_share, _MORE_CORES)
    elif widest.knee is None:
        yield short(Cause.STORAGE_LATENCY, widest, widest_share, _more_readers(storage, widest))
    else:
        yield short(Cause.STORAGE_BANDWIDTH, widest, widest_share, *_fewer_bytes(demand))


def _is_bound_by_count(storage: Storage, sweep: Sweep) -> bool:
    """Returns whether the number of reads is the limit: other sizes give another byte rate."""
    gave = sweep.peak.bytes_per_s or 1
    others = [(s.peak.bytes_per_s or 0) / gave for s in storage.sweeps if s is not sweep]
    is_small = gave / (sweep.peak.reads_per_s or 1) < _SMALL_BYTES
    return is_small and not 0.8 < max(others, default=0) < 1.25


def _small_files(storage: Storage) -> Iterator[Diagnosis]:
    contents, files = storage.contents, sweep_of(storage, "files")
    if not contents or not files or storage.kind == "memory" or not holds_loose_samples(contents):
        return
    if contents.files < _MANY_FILES or contents.median_bytes >= _SMALL_BYTES:
        return
    gave = files.peak.bytes_per_s or 0
    summary = f"Files of about {amount(contents.median_bytes)} came at no more than {rate(gave)}"
    if sequential := sweep_of(storage, "sequential"):
        if gave >= _FAIR_SHARE * (sequential.peak.bytes_per_s or 0):
            return
        summary += f", where large reads gave {speed(sequential.peak)}."
    elif (alone_ms := points(storage.tests, files)[0].p50_ms or 0) >= _SLOW_MS:
        summary += f", as each takes {latency(alone_ms)}."
    else:
        return
    evidence = [f"That limits any job to {number(files.peak.reads_per_s or 0)} files a second."]
    finding = Finding(cause=Cause.SMALL_FILES, summary=summary, evidence=evidence)
    yield Diagnosis(finding, [_packing(storage)])


def _latency(storage: Storage) -> Iterator[Diagnosis]:
    sweep = sweep_of(storage, "random") or sweep_of(storage, "files")
    if not sweep:
        return
    alone = points(storage.tests, sweep)[0]
    read_bytes = (alone.bytes_per_s or 0) / (alone.reads_per_s or 1)
    # Among many readers, a read's time is mostly its place in the queue.
    unqueued = alone.concurrency == storage.ranks and read_bytes < _SMALL_BYTES
    if unqueued and (alone.p50_ms or 0) >= _SLOW_MS:
        finding = Finding(
            cause=Cause.STORAGE_LATENCY,
            summary=f"A small read ({read_name(sweep)}) takes {latency(alone.p50_ms or 0)}, so a "
            f"worker gets about {number(1000 / (alone.p50_ms or 1))} a second.",
        )
        yield Diagnosis(finding, [_more_readers(storage, sweep)])


def _throttling(storage: Storage) -> Iterator[Diagnosis]:
    spent = storage.spending
    if spent and (share := spent.throttled_requests / spent.requests) >= _THROTTLED_SHARE:
        finding = Finding(
            cause=Cause.THROTTLING,
            summary=f"{share:.1%} of {spent.requests:,} requests were throttled (503 or 429).",
            evidence=["Each was tried again after a pause, which is in the latencies."],
        )
        remedy = PlanItem(
            action="Send fewer, larger requests, retry with back-off, and spread the objects over "
            "more prefixes. Raise the rate gradually, as a bucket takes minutes to scale.",
            guides=["object-storage"],
        )
        yield Diagnosis(finding, [remedy])


def _fewer_bytes(demand: Demand) -> list[PlanItem]:
    ways: Ways = {
        Need.FORMAT: "Read fewer bytes for each sample, by storing it compressed or at the size "
        "that training uses.",
        Need.HARDWARE: f"Move the data to storage that gives {rate(demand.bytes_per_s)}.",
    }
    return alternatives(ways, "storage-bandwidth", "cluster-storage")


def _local_cache(storage: Storage) -> Iterator[PlanItem]:
    contents = storage.contents
    if not contents or not KINDS[storage.kind or "other"].remote:
        return
    for disk in [disk for disk in storage.cache_disks if disk.writable][:1]:
        at_least = "" if contents.complete else "at least "
        if disk.free_bytes >= contents.total_bytes:
            action = f"Copy the data to the local NVMe at {disk.point}"
        else:
            action = (
                f"Cache a fixed part of the data, without eviction, on the NVMe at {disk.point}"
            )
        yield PlanItem(
            action=f"{action}. It has {amount(disk.free_bytes)} free, and the data takes "
            f"{at_least}{amount(contents.total_bytes)}.",
            risk="Every node needs its own copy, and the first pass is no faster.",
            guides=["local-cache"],
            needs=[Need.LOCAL_DISK],
            kind=FixKind.COPY_TO_LOCAL_DISK,
        )


def _wider_striping(storage: Storage) -> Iterator[PlanItem]:
    contents, lustre = storage.contents, storage.lustre
    if not contents or not lustre or lustre.stripe_count != 1:
        return
    if contents.largest_bytes >= max(_SHARED_FILE_BYTES, contents.total_bytes / 8):
        yield PlanItem(
            action=f"A file of {amount(contents.largest_bytes)} lies on one storage target, which "
            "all its readers share. Copy it into a folder made wider with `lfs setstripe -c 8`.",
            risk="Moving a file does not restripe it.",
            guides=["parallel-file-systems"],
        )


def _packing(storage: Storage) -> PlanItem:
    sequential = sweep_of(storage, "sequential")
    gain = f" Large reads gave {speed(sequential.peak)} here." if sequential else ""
    return PlanItem(
        action=f"Pack the samples into shards that are read in order.{gain} "
        "`stoker dataset PATH --race formats` compares the formats on your data.",
        risk="Shuffling becomes approximate: by shard, then in a buffer.",
        guides=["small-files", "data-formats"],
        needs=[Need.FORMAT],
        kind=FixKind.PACK_INTO_SHARDS,
    )


def _more_readers(storage: Storage, sweep: Sweep) -> PlanItem:
    action = "Keep more reads in flight, as with threads in each worker."
    if sweep.knee and sweep.knee > (storage.ranks or 1):
        action += f" The gain levels off at {sweep.knee}."
    elif sweep.knee:
        return _packing(storage)
    else:
        action += f" Test above {sweep.peak.concurrency} with --concurrency to find the limit."
    return PlanItem(action=action, guides=["storage-latency", KINDS[storage.kind or "other"].guide])
