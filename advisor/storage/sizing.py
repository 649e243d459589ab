"""Works out a workload's need for storage, cache and CPUs, and compares three ways to feed it."""

import math

from stoker.advisor.report.storage import (
    CacheSize,
    OptionName,
    Prices,
    Shards,
    Sizing,
    StorageOption,
    Workload,
)
from stoker.advisor.units import amount, counted, number, rate

# Streams and large samples are fetched in ranges of this size.
RANGE_BYTES = 8 * 2**20
USUAL_WORKERS = 8
SHARD_BYTES = 500e6
LEAST_SHARD_BYTES = 100e6
SHARDS_PER_READER = 4
# One common drive.
DRIVE_BYTES = 3.84e12
MAX_DRIVES = 8

# From the vendors' guidance, cited in docs/storage.md.
PREFIX_READS_PER_S = 5500
CONNECTION_BYTES_PER_S = 85e6
FIRST_BYTE_S = 0.1
DOLLARS_PER_READ = 0.0004 / 1000
# Round figures of this project's own.
NETWORK_BYTES_PER_S = 12.5e9
MAX_GPU_REQUESTS = 64
METADATA_OPENS_PER_S = 50_000
SERVER_READS_PER_S = 1_000_000
DRIVE_BYTES_PER_S = 3e9
DRIVE_READS_PER_S = 200_000
_GOOD_HIT_SHARE = 0.9
# NVIDIA's highest tier for H100 systems: for one node, and for 32.
_TOP_NODE_BYTES_PER_S, _TOP_UNIT_BYTES_PER_S, _UNIT_NODES = 40e9, 125e9, 32

ASSUMPTIONS = (
    f"Object storage: {FIRST_BYTE_S * 1000:g} ms to the first byte, {rate(CONNECTION_BYTES_PER_S)} "
    f"a connection, {PREFIX_READS_PER_S:,} reads/s a prefix, "
    f"{rate(NETWORK_BYTES_PER_S)} into a node, and up to {MAX_GPU_REQUESTS} "
    "requests in flight for a GPU.",
    f"Parallel file system: {METADATA_OPENS_PER_S:,} opens/s a metadata server, "
    f"{SERVER_READS_PER_S:,} reads/s, and up to NVIDIA's top H100 tier: "
    f"{rate(_TOP_NODE_BYTES_PER_S)} for a node, {rate(_TOP_UNIT_BYTES_PER_S)} for {_UNIT_NODES}.",
    f"NVMe: {amount(DRIVE_BYTES)}, {rate(DRIVE_BYTES_PER_S)} and {DRIVE_READS_PER_S:,} reads/s a "
    f"drive, and up to {MAX_DRIVES} drives a node.",
)


def size_cluster(workload: Workload) -> Sizing:
    gpu_samples_per_s = workload.batch * 1000 / workload.step_ms
    samples_per_s = workload.gpus * gpu_samples_per_s
    bytes_per_s = samples_per_s * workload.sample_bytes
    nodes = math.ceil(workload.gpus / workload.gpus_per_node)
    cores = workload.sample_cpu_ms and gpu_samples_per_s * workload.sample_cpu_ms / 1000
    shards = _shards(workload, workload.workers or math.ceil(cores or USUAL_WORKERS))
    opens_per_s = samples_per_s if workload.access == "files" else None
    reads_per_s = samples_per_s * math.ceil(workload.sample_bytes / RANGE_BYTES)
    if workload.access == "shards":
        opens_per_s = bytes_per_s / (shards.size_bytes or SHARD_BYTES)
        reads_per_s = max(bytes_per_s / RANGE_BYTES, opens_per_s)
    return Sizing(
        read_bytes_per_s=bytes_per_s,
        node_read_bytes_per_s=bytes_per_s * min(workload.gpus_per_node / workload.gpus, 1),
        gpu_read_bytes_per_s=bytes_per_s / workload.gpus,
        least_read_bytes_per_s=workload.utilization_share
        and bytes_per_s * workload.utilization_share,
        samples_per_s=samples_per_s,
        reads_per_s=reads_per_s,
        opens_per_s=opens_per_s,
        nodes=nodes,
        loader_cores_per_gpu=cores,
        epoch_s=workload.dataset_bytes and workload.dataset_bytes / bytes_per_s,
        shards=shards,
        cache=_cache(workload, nodes, bytes_per_s),
        workload=workload,
    )


def _shards(workload: Workload, workers: int) -> Shards:
    """Plans a whole number of shards for each reader, so that none runs dry before the others."""
    readers, data_bytes = workload.gpus * workers, workload.dataset_bytes
    if not data_bytes:
        return Shards(readers=readers, count=None, size_bytes=None)
    reader_bytes = data_bytes / readers
    each = max(
        math.ceil(reader_bytes / SHARD_BYTES),
        min(SHARDS_PER_READER, int(reader_bytes / LEAST_SHARD_BYTES)),
    )
    samples = max(round(data_bytes / workload.sample_bytes), 1)
    count = min(readers * min(each, max(samples // readers, 1)), samples)
    return Shards(readers=readers, count=count, size_bytes=data_bytes / count)


def _cache(workload: Workload, nodes: int, bytes_per_s: float) -> CacheSize | None:
    if not (data_bytes := workload.dataset_bytes):
        return None
    # All of the data where one drive holds it, and otherwise the node's own part.
    enough_bytes = data_bytes if data_bytes <= DRIVE_BYTES else data_bytes / nodes
    node_bytes = workload.cache_bytes or min(enough_bytes, MAX_DRIVES * DRIVE_BYTES)
    share = min(node_bytes / data_bytes, 1)
    pinned_share = min(round(share * nodes, 9), 1)
    whole_read_s = data_bytes / (workload.supply_bytes_per_s or bytes_per_s)
    return CacheSize(
        node_bytes=node_bytes,
        pinned_hit_share=pinned_share,
        reshuffled_hit_share=share,
        reshuffled_lru_hit_share=lru_hit_share(share, nodes),
        warm_up_s=pinned_share * whole_read_s,
        reshuffled_warm_up_s=nodes * share * whole_read_s,
    )


def lru_hit_share(cached_share: float, nodes: int) -> float:
    """Returns an LRU cache's hit rate, where each epoch gives a node a random 1/nodes of the data.

    Once it has read a share x of the data in this epoch, the rest of its cache is spread over the
    1 - x that may still come, so the next read hits with the chance (c - x) / (1 - x). This is the
    mean of that over the epoch. With one node it is c + (1 - c) ln(1 - c).
    """
    if cached_share >= 1:
        return 1.0
    last_share = min(cached_share, 1 / nodes)
    return nodes * (last_share + (1 - cached_share) * math.log1p(-last_share))


def compare_options(sizing: Sizing) -> list[StorageOption]:
    """Returns the three storage options, in order of preference where several fit."""
    return [_object_storage(sizing), _nvme_cache(sizing), _file_system(sizing)]


def requests_in_flight(sizing: Sizing) -> float:
    return sizing.reads_per_s * FIRST_BYTE_S + sizing.read_bytes_per_s / CONNECTION_BYTES_PER_S


def _object_storage(sizing: Sizing) -> StorageOption:
    in_flight = math.ceil(requests_in_flight(sizing) / sizing.workload.gpus)
    prefixes = math.ceil(sizing.reads_per_s / PREFIX_READS_PER_S)
    prices = sizing.workload.prices
    charge = ""
    if prices == Prices():  # a list price in dollars must not be mixed with the user's own
        dollars_per_h = sizing.reads_per_s * 3600 * DOLLARS_PER_READ
        dollars = f"${dollars_per_h:,.{0 if dollars_per_h >= 10 else 2}f}"
        charge = f", and about {dollars} an hour in requests"
    strains = {
        "a node's network is too slow": sizing.node_read_bytes_per_s > NETWORK_BYTES_PER_S,
        "a loader can hardly keep so many requests in flight": in_flight > MAX_GPU_REQUESTS,
        "a bucket throttles until it has scaled to that rate": prefixes > 1,
        **_supply_strain(sizing, 1, sizing.workload.object_bytes_per_s),
    }
    needs = (
        f"{number(sizing.reads_per_s)} requests/s over {counted(prefixes, 'prefix')}, "
        f"{in_flight:,} in flight for each GPU{charge}"
    )
    return _option("object storage", needs, strains, "enough requests in flight hide its latency")


def _file_system(sizing: Sizing) -> StorageOption:
    servers = math.ceil((sizing.opens_per_s or 1) / METADATA_OPENS_PER_S)
    top_bytes_per_s = min(
        _TOP_NODE_BYTES_PER_S * sizing.nodes,
        _TOP_UNIT_BYTES_PER_S * math.ceil(sizing.nodes / _UNIT_NODES),
    )
    strains = {
        f"that is past NVIDIA's top tier of {rate(top_bytes_per_s)}": (
            sizing.read_bytes_per_s > top_bytes_per_s
        ),
        "one metadata server cannot open so many files": servers > 1,
        "it must serve very many small reads": sizing.reads_per_s > SERVER_READS_PER_S,
        **_supply_strain(sizing, 1, sizing.workload.filesystem_bytes_per_s),
    }
    needs = (
        f"{rate(sizing.read_bytes_per_s)} in all, {rate(sizing.node_read_bytes_per_s)} to a node, "
        f"and {counted(servers, 'metadata server')}"
    )
    return _option("parallel file system", needs, strains, "that is within NVIDIA's tiers")


def _nvme_cache(sizing: Sizing) -> StorageOption:
    cache = sizing.cache
    drives = math.ceil(
        max(
            sizing.node_read_bytes_per_s / DRIVE_BYTES_PER_S,
            sizing.reads_per_s / sizing.nodes / DRIVE_READS_PER_S,
            cache.node_bytes / DRIVE_BYTES if cache else 0,
        )
    )
    needs = f"{counted(drives, 'drive')} in each node, for {rate(sizing.node_read_bytes_per_s)}"
    if cache is None:
        reason = "whether the data fits depends on its size"
        return StorageOption(name="local NVMe cache", fit="unknown", needs=needs, reason=reason)
    missed = rate(sizing.read_bytes_per_s * (1 - cache.pinned_hit_share))
    strains = {
        "a node has no room for so many drives": drives > MAX_DRIVES,
        f"shared storage must still give {missed}": cache.pinned_hit_share < _GOOD_HIT_SHARE,
        **_supply_strain(sizing, 1 - cache.pinned_hit_share),
    }
    if cache.reshuffled_hit_share >= _GOOD_HIT_SHARE:
        comfort = f"each node holds {cache.reshuffled_hit_share:.0%} of the data"
    else:
        comfort = "the data fits if each node keeps to its own part"
    return _option("local NVMe cache", f"{needs} and {amount(cache.node_bytes)}", strains, comfort)


def _supply_strain(
    sizing: Sizing, uncached_share: float, own_bytes_per_s: float | None = None
) -> dict[str, bool]:
    supply = own_bytes_per_s or sizing.workload.supply_bytes_per_s or math.inf
    needed = (sizing.least_read_bytes_per_s or sizing.read_bytes_per_s) * uncached_share
    return {f"the supply is less than the {rate(needed)} that it must give": supply < needed}


def _option(name: OptionName, needs: str, strains: dict[str, bool], comfort: str) -> StorageOption:
    reasons = [reason for reason, applies in strains.items() if applies]
    return StorageOption(
        name=name,
        fit="strained" if reasons else "good",
        needs=needs,
        reason="; ".join(reasons) or comfort,
    )
