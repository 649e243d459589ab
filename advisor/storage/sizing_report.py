"""The report of `stoker size`: the figures, how each was worked out, and what to do."""

import math
from collections.abc import Iterator

import msgspec

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, Ways, alternatives
from stoker.advisor.judging.judge import Diagnosis, judge
from stoker.advisor.report.schema import Finding, PlanItem, Report
from stoker.advisor.report.storage import Formula, Prices, Sizing, Workload
from stoker.advisor.storage import costs
from stoker.advisor.storage.sizing import (
    ASSUMPTIONS,
    DOLLARS_PER_READ,
    RANGE_BYTES,
    USUAL_WORKERS,
    compare_options,
    size_cluster,
)
from stoker.advisor.units import amount, block, counted, duration, number, rate

_GUIDES = {
    "object storage": "object-storage",
    "parallel file system": "parallel-file-systems",
    "local NVMe cache": "local-cache",
}
_SMALL_SAMPLE_BYTES = 1_000_000


def sizing_report(workload: Workload, assumptions: list[str]) -> Report:
    figures = size_cluster(workload)
    figures = costs.with_costs(msgspec.structs.replace(figures, options=compare_options(figures)))
    sizing = msgspec.structs.replace(
        figures,
        formulas=[Formula(figure=name, working=text) for name, text in _formulas(figures)],
        assumptions=[
            *assumptions,
            *_assumptions(workload),
            *costs.cost_assumptions(figures),
            *ASSUMPTIONS,
        ],
    )
    findings, plan = judge(_diagnoses(sizing), closing=_storage_advice(sizing))
    return Report(
        command="size",
        summary=f"Feeding {counted(workload.gpus, 'GPU')} takes {rate(sizing.read_bytes_per_s)}, "
        f"in {number(sizing.reads_per_s)} reads a second."
        + "".join(f" {sentence}" for sentence in costs.conclusions(sizing)),
        sizing=sizing,
        findings=findings,
        plan=plan,
        gaps=[*_gaps(workload), *costs.cost_gaps(sizing)],
    )


def _formulas(sizing: Sizing) -> Iterator[tuple[str, str]]:
    work, shards = sizing.workload, sizing.shards
    samples, bandwidth = number(sizing.samples_per_s), rate(sizing.read_bytes_per_s)
    yield (
        "samples/s",
        f"GPUs x batch / step = {work.gpus} x {work.batch} / {work.step_ms / 1000:.4g} s",
    )
    yield "bandwidth", f"samples/s x sample = {samples} x {amount(work.sample_bytes)}"
    if work.access == "shards":
        yield "reads/s", f"bandwidth / range = {bandwidth} / {block(RANGE_BYTES)}"
    else:
        ranges = round(sizing.reads_per_s / sizing.samples_per_s)
        yield "reads/s", f"samples/s x ranges of up to {block(RANGE_BYTES)} = {samples} x {ranges}"
    yield "in flight", "reads/s x first-byte time + bandwidth / one connection's rate"
    if work.sample_cpu_ms:
        each = number(sizing.samples_per_s / work.gpus)
        yield "cores", f"a GPU's samples/s x CPU time = {each} x {number(work.sample_cpu_ms)} ms"
    yield "shards", f"a multiple of GPUs x workers = {work.gpus} x {shards.readers // work.gpus}"
    if cache := sizing.cache:
        share = number(cache.reshuffled_hit_share)
        yield "hit rate", f"c = a node's cache / data = {share}; pinned, c x N nodes"
        yield "LRU hit rate", "N (m + (1 - c) ln(1 - m)), where m = min(c, 1/N)"
        cached = amount(cache.pinned_hit_share * (work.dataset_bytes or 0))
        supply = rate(work.supply_bytes_per_s or sizing.read_bytes_per_s)
        yield "warm-up", f"the nodes' own parts / supply = {cached} / {supply}"


def _assumptions(workload: Workload) -> Iterator[str]:
    yield (
        f"Each GPU is a data-parallel rank, {workload.gpus_per_node} to a node, and the step is no "
        "slower at this size. No figure has headroom."
    )
    yield {
        "files": "Each sample is a file of its own (--access).",
        "shards": "Samples are streamed from shards, in order (--access).",
        "random": "Each sample is a random read from a large file (--access).",
    }[workload.access]
    if workload.prices == Prices():
        yield f"1,000 reads of a bucket cost ${DOLLARS_PER_READ * 1000:g}, a published list price."
    if not workload.workers:
        count = "a worker for each loader core" if workload.sample_cpu_ms else None
        yield f"Each GPU has {count or counted(USUAL_WORKERS, 'worker')} (--workers)."
    if workload.dataset_bytes and not workload.supply_bytes_per_s:
        yield "Caches fill at the rate that training reads (--supply)."


def _diagnoses(sizing: Sizing) -> Iterator[Diagnosis]:
    supply, shards = sizing.workload.supply_bytes_per_s, sizing.shards
    if supply and supply < (sizing.least_read_bytes_per_s or sizing.read_bytes_per_s):
        finding = Finding(
            cause=Cause.STORAGE_BANDWIDTH,
            summary=f"With {rate(supply)} and no cache, the GPUs compute at most "
            f"{supply / sizing.read_bytes_per_s:.0%} of the time.",
            cost_share=1 - supply / sizing.read_bytes_per_s,
        )
        yield Diagnosis(finding)
    workers, cores = sizing.workload.workers, sizing.loader_cores_per_gpu
    if workers and cores and workers < cores:
        finding = Finding(
            cause=Cause.TOO_FEW_WORKERS,
            summary=f"A GPU's samples take {number(cores)} cores, so with "
            f"{counted(workers, 'worker')} it computes at most {workers / cores:.0%} of the time.",
            cost_share=1 - workers / cores,
        )
        remedy = PlanItem(
            action=f"Give each GPU at least {math.ceil(cores)} workers, with a core for each.",
            settings={"num_workers": math.ceil(cores)},
            guides=["num-workers"],
            needs=[Need.WORKERS],
            kind=FixKind.MORE_WORKERS,
        )
        yield Diagnosis(finding, [remedy])
    if shards.count and shards.count < shards.readers:
        finding = Finding(
            cause=Cause.TOO_FEW_SHARDS,
            summary=f"The data has fewer samples than the cluster's {shards.readers:,} workers.",
        )
        yield Diagnosis(finding)


def _storage_advice(sizing: Sizing) -> Iterator[PlanItem]:
    work = sizing.workload
    if work.access != "shards" and work.sample_bytes < _SMALL_SAMPLE_BYTES:
        packed = size_cluster(msgspec.structs.replace(work, access="shards"))
        eased = [
            after.name
            for before, after in zip(sizing.options, compare_options(packed), strict=True)
            if (before.fit, after.fit) == ("strained", "good")
        ]
        if eased:
            yield PlanItem(
                action=f"Pack the samples into shards: reads fall to {number(packed.reads_per_s)} "
                f"a second, which also suits {' and '.join(f'the {n} option' for n in eased)}.",
                risk="Shuffling becomes approximate: by shard, then in a buffer.",
                guides=["small-files", "webdataset-shards"],
                needs=[Need.FORMAT],
                kind=FixKind.PACK_INTO_SHARDS,
            )
    order = [name for name, _ in costs.shared_totals(sizing)]
    if order:  # prices decide between the two kinds of shared storage
        order.insert(1, "local NVMe cache")
    options = sorted(sizing.options, key=lambda option: order.index(option.name) if order else 0)
    worthwhile = [each for each in options if not (each.cost and each.cost.pays is False)]
    if good := next((option for option in worthwhile if option.fit == "good"), None):
        action = (
            f"The first choice for this access pattern is the {good.name} option: {good.needs}."
        )
        if good.name == "local NVMe cache" and sizing.cache:
            action += f" Allow {duration(sizing.cache.warm_up_s)} to fetch each node's part."
        yield PlanItem(
            action=action,
            guides=[_GUIDES[good.name], "cluster-storage"],
            needs=[Need.LOCAL_DISK] if good.name == "local NVMe cache" else [],
        )
    elif any(option.fit == "good" for option in options):
        yield PlanItem(
            action="Keep the present storage: what would keep up costs more than it saves."
        )
    else:
        ways: Ways = {
            Need.FORMAT: "No option is known to carry this load with ease. Store smaller samples.",
            Need.LOCAL_DISK: "Share the load between a local cache and shared storage, as neither "
            "is known to carry it alone.",
        }
        yield from alternatives(ways, "storage-bandwidth", "cluster-storage")
    yield PlanItem(
        action="Before buying, run `stoker storage PATH` under srun or torchrun on the candidate: "
        "the comparison rests on assumed hardware.",
        guides=["cluster-storage"],
    )


def _gaps(workload: Workload) -> Iterator[str]:
    if not workload.sample_cpu_ms:
        yield "Loader cores are unknown: give --sample-cpu-ms, or a measured run with --job."
    if not workload.dataset_bytes:
        yield "Shard size, cache and warm-up are unknown: give --dataset-bytes or --samples."
