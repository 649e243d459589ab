"""The `storage` and `sizing` sections, as blocks."""

from collections.abc import Iterator

from stoker.advisor.report.storage import (
    KINDS,
    Cost,
    Sizing,
    Storage,
    StorageTest,
    Sweep,
    holds_loose_samples,
    matching_sweep,
    points,
    read_name,
    speed,
)
from stoker.advisor.units import (
    amount,
    block,
    counted,
    duration,
    latency,
    money,
    number,
    or_missing,
    rate,
)
from stoker.advisor.views.blocks import Bar, Bars, Block, Notes, Table

_SHOWN_TESTS = 24
_SHOWN_COUNTERS = (
    "llite.open", "llite.getattr", "osc.ost_read", "mdc.ldlm_ibits_enqueue", "read_ahead.hits",
    "read_ahead.misses",
)  # fmt: skip


def blocks(storage: Storage) -> Iterator[Block]:
    if facts := [*_data_lines(storage), *_setting_lines(storage)]:
        yield Notes("Storage", facts)
    swept = [sweep for sweep in storage.sweeps if len(points(storage.tests, sweep)) > 1]
    shown = storage.tests
    if swept:
        warm = [test for test in shown if test.cache == "warm" and storage.kind != "memory"]
        shown = [*(sweep.peak for sweep in storage.sweeps), *warm]
    if shown:
        title = "Reads, at the best number of readers" if swept else "Reads"
        title += f" (first {_SHOWN_TESTS} of {len(shown)})" * (len(shown) > _SHOWN_TESTS)
        header = ("pattern", "cache", "readers", "rate", "reads/s", "p50", "p99")
        yield Table(title, header, [_row(test) for test in shown[:_SHOWN_TESTS]])
    if swept:
        yield _chart(storage, _most_telling(storage, swept))
    if len(swept) > 1:
        knees = "; ".join(f"{read_name(sweep)}: {sweep.knee or 'not reached'}" for sweep in swept)
        yield Notes("Knees: the fewest readers that get 90% of the best rate", [knees])


def _row(test: StorageTest) -> list[str]:
    figures = (
        (str, test.concurrency),
        (rate, test.bytes_per_s),
        (number, test.reads_per_s),
        (latency, test.p50_ms),
        (latency, test.p99_ms),
    )
    return [read_name(test), test.cache, *("?" if v is None else show(v) for show, v in figures)]


def _most_telling(storage: Storage, swept: list[Sweep]) -> Sweep:
    if storage.demand and (sweep := matching_sweep(storage.demand, storage)) in swept:
        return sweep
    loose = storage.contents and holds_loose_samples(storage.contents)
    return swept[-1] if loose else swept[0]


def _chart(storage: Storage, sweep: Sweep) -> Bars:
    bars = []
    for test in points(storage.tests, sweep):
        is_knee = test.concurrency == sweep.knee
        median = "" if test.p50_ms is None else f", p50 {latency(test.p50_ms)}"
        text = f"{speed(test)}{median}{'  <- knee' * is_knee}"
        bars.append(Bar(f"{test.concurrency:>4}", test.reads_per_s or 0, text, is_knee))
    rising = "" if sweep.knee else " (still rising)"
    return Bars(f"By number of readers: {read_name(sweep)}{rising}", bars)


def _data_lines(storage: Storage) -> Iterator[str]:
    if storage.kind:
        mounted = f", mounted at {storage.mount_point}" if storage.mount_point else ""
        yield f"{storage.target} is on {KINDS[storage.kind].name}{mounted}."
    if contents := storage.contents:
        yield (
            f"{'' if contents.complete else 'A sample of '}{counted(contents.files, 'file')}, "
            f"{amount(contents.total_bytes)} in all; median {amount(contents.median_bytes)}."
        )
    if cost := storage.metadata:
        times = {"stat": cost.stat_ms, "open": cost.open_ms, "first byte": cost.first_byte_ms}
        parts = [f"listing {number(cost.listed_per_s)} files/s"] if cost.listed_per_s else []
        parts += [f"{name} {latency(ms)}" for name, ms in times.items() if ms is not None]
        if parts:
            yield f"One at a time: {', '.join(parts)}."


def _setting_lines(storage: Storage) -> Iterator[str]:
    if storage.ranks and storage.ranks > 1:
        yield f"Totals over {storage.ranks} ranks on {counted(storage.nodes or 1, 'node')}."
    if lustre := storage.lustre:
        if lustre.stripe_count and lustre.stripe_bytes:
            stripes = counted(lustre.stripe_count, "stripe")
            yield f"The largest file has {stripes} of {block(lustre.stripe_bytes)}."
        moved = [f"{n} +{lustre.counters[n]:,}" for n in _SHOWN_COUNTERS if n in lustre.counters]
        if moved:
            yield f"Client counters: {', '.join(moved)}."
    if spent := storage.spending:
        yield (
            f"Sent {spent.requests:,} of at most {spent.max_requests:,} requests, for "
            f"{amount(spent.requested_bytes)} of at most {amount(spent.max_bytes)}; "
            f"{spent.throttled_requests:,} were throttled."
        )
    for disk in storage.cache_disks[:3]:
        closed = "" if disk.writable else ", but its top folder is not writable"
        yield f"Local NVMe at {disk.point} has {amount(disk.free_bytes)} free{closed}."
    if storage.kind and KINDS[storage.kind].remote and not storage.cache_disks:
        yield "No local NVMe is mounted here for a cache."


def sizing_blocks(sizing: Sizing) -> Iterator[Block]:
    work = sizing.workload
    title = f"Needs of {counted(work.gpus, 'GPU')} in {counted(sizing.nodes, 'node')}"
    yield Table(
        title, ("figure", "value"), [*_throughput_rows(sizing), *_shard_and_cache_rows(sizing)]
    )
    yield Table(
        "Ways to feed them",
        ("option", "fit", "needs"),
        [
            (o.name, o.fit, f"{o.needs}.\n{o.reason[0].upper()}{o.reason[1:]}.")
            for o in sizing.options
        ],
    )
    if costs := [(each.name, *_cost_cells(each.cost)) for each in sizing.options if each.cost]:
        header = ("option", "run", "idle GPU-hours", "their cost", "storage", "saves", "payback")
        yield Table(f"Costs over {counted(work.epochs or 0, 'epoch')}", header, costs)
    yield Table("Formulas", ("figure", "working"), [(f.figure, f.working) for f in sizing.formulas])
    yield Notes("Assumptions", sizing.assumptions, bulleted=True)


def _cost_cells(cost: Cost) -> list[str]:
    sums = [or_missing(money, v) for v in (cost.idle_gpu_cost, cost.storage_cost, cost.gpu_saving)]
    payback = "n/a" if cost.pays is None else "never"
    if cost.payback_epochs:
        payback = f"epoch {cost.payback_epochs:,}"
    return [
        or_missing(duration, cost.run_s),
        or_missing(number, cost.idle_gpu_hours),
        *sums,
        payback,
    ]


def _throughput_rows(sizing: Sizing) -> Iterator[tuple[str, str]]:
    yield (
        "bandwidth",
        f"{rate(sizing.read_bytes_per_s)}: {rate(sizing.node_read_bytes_per_s)} a node, "
        f"{rate(sizing.gpu_read_bytes_per_s)} a GPU",
    )
    if least := sizing.least_read_bytes_per_s:
        yield "at least", f"{rate(least)}, for {sizing.workload.utilization_share:.0%} utilization"
    if written := sizing.workload.checkpoint_bytes_per_s:
        yield "checkpoints", f"{rate(written)} written, on average"
    opens = f", {number(sizing.opens_per_s)} opens" if sizing.opens_per_s else ""
    reads = f"{number(sizing.samples_per_s)} samples, {number(sizing.reads_per_s)} reads"
    yield "each second", reads + opens
    if cores := sizing.loader_cores_per_gpu:
        node_gpus = min(sizing.workload.gpus, sizing.workload.gpus_per_node)
        yield "loader cores", f"{number(cores)} a GPU, {number(cores * node_gpus)} a node"


def _shard_and_cache_rows(sizing: Sizing) -> Iterator[tuple[str, str]]:
    shards, cache = sizing.shards, sizing.cache
    if shards.count and shards.size_bytes:
        yield "shards", f"{shards.count:,} of {amount(shards.size_bytes)}"
    else:
        yield "shards", f"a multiple of {shards.readers:,}"
    if sizing.epoch_s:
        yield "epoch", duration(sizing.epoch_s)
    if cache:
        yield "cache", f"{amount(cache.node_bytes)} a node, filled in {duration(cache.warm_up_s)}"
        full_s = cache.reshuffled_warm_up_s or cache.warm_up_s
        yield (
            "hits, reshuffled",
            f"{cache.reshuffled_hit_share:.0%} if it never evicts, "
            f"{cache.reshuffled_lru_hit_share:.0%} with LRU, after at least {duration(full_s)}",
        )
        if sizing.nodes > 1:
            yield (
                "hits, pinned",
                f"{cache.pinned_hit_share:.0%}, if each node keeps to its own part",
            )
