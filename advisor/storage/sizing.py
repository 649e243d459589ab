"""What a workload asks of a cluster's storage, cache and CPUs."""

import math

from stoker.advisor.report.storage import CacheSize, Shards, Sizing, Workload

# Streams and large samples are fetched in ranges of this size.
RANGE_BYTES = 8 * 2**20
USUAL_WORKERS = 8
SHARD_BYTES = 500e6
LEAST_SHARD_BYTES = 100e6
SHARDS_PER_READER = 4
# One common drive.
DRIVE_BYTES = 3.84e12
MAX_DRIVES = 8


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
    """A whole number for each reader, or some readers run dry before the others."""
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
    """For a node that reads a fresh random 1/nodes of the data in each epoch.

    Once it has read a share x of the data in this epoch, the rest of its cache is spread over the
    1 - x that may still come, so the next read hits with the chance (c - x) / (1 - x). This is the
    mean of that over the epoch. With one node it is c + (1 - c) ln(1 - c).
    """
    if cached_share >= 1:
        return 1.0
    last_share = min(cached_share, 1 / nodes)
    return nodes * (last_share + (1 - cached_share) * math.log1p(-last_share))
