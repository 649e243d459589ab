"""Compares three ways to feed a cluster."""

import math

from stoker.advisor.report.storage import OptionName, Sizing, StorageOption
from stoker.advisor.storage.sizing import DRIVE_BYTES, MAX_DRIVES
from stoker.advisor.units import amount, counted, number, rate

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
    f"a connection, {PREFIX_READS_PER_S:,} reads/s a prefix, ${DOLLARS_PER_READ * 1000:g} for "
    f"1,000 reads, {rate(NETWORK_BYTES_PER_S)} into a node, and up to {MAX_GPU_REQUESTS} "
    "requests in flight for a GPU.",
    f"Parallel file system: {METADATA_OPENS_PER_S:,} opens/s a metadata server, "
    f"{SERVER_READS_PER_S:,} reads/s, and up to NVIDIA's top H100 tier: "
    f"{rate(_TOP_NODE_BYTES_PER_S)} for a node, {rate(_TOP_UNIT_BYTES_PER_S)} for {_UNIT_NODES}.",
    f"NVMe: {amount(DRIVE_BYTES)}, {rate(DRIVE_BYTES_PER_S)} and {DRIVE_READS_PER_S:,} reads/s a "
    f"drive, and up to {MAX_DRIVES} drives a node.",
)


def compare(sizing: Sizing) -> list[StorageOption]:
    """In order of preference, where several fit."""
    return [_object_storage(sizing), _nvme_cache(sizing), _file_system(sizing)]


def requests_in_flight(sizing: Sizing) -> float:
    return sizing.reads_per_s * FIRST_BYTE_S + sizing.read_bytes_per_s / CONNECTION_BYTES_PER_S


def _object_storage(sizing: Sizing) -> StorageOption:
    in_flight = math.ceil(requests_in_flight(sizing) / sizing.workload.gpus)
    prefixes = math.ceil(sizing.reads_per_s / PREFIX_READS_PER_S)
    dollars_per_h = sizing.reads_per_s * 3600 * DOLLARS_PER_READ
    strains = {
        "a node's network is too slow": sizing.node_read_bytes_per_s > NETWORK_BYTES_PER_S,
        "a loader can hardly keep so many requests in flight": in_flight > MAX_GPU_REQUESTS,
        "a bucket throttles until it has scaled to that rate": prefixes > 1,
        **_supply_strain(sizing, 1),
    }
    needs = (
        f"{number(sizing.reads_per_s)} requests/s over {counted(prefixes, 'prefix')}, "
        f"{in_flight:,} in flight for each GPU, and about "
        f"${dollars_per_h:,.{0 if dollars_per_h >= 10 else 2}f} an hour in requests"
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
        **_supply_strain(sizing, 1),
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


def _supply_strain(sizing: Sizing, uncached_share: float) -> dict[str, bool]:
    supply = sizing.workload.supply_bytes_per_s or math.inf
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
