"""Describes file systems: mounts, local NVMe drives, Lustre's figures and the page cache."""

import os
import re
import resource
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from stoker.tools.evidence.storage import OPAQUE_KINDS, Cache, CacheDisk, Mount, StorageKind

MOUNTINFO = Path("/proc/self/mountinfo")
SYSFS = Path("/sys")

_KINDS: dict[StorageKind, str] = {
    "local": r"ext[234]|xfs|btrfs|f2fs|zfs|bcachefs|vfat|exfat|ntfs3|squashfs|erofs",
    "overlay": r"overlay",
    "memory": r"tmpfs|ramfs|devtmpfs",
    "nfs": r"nfs4?",
    "lustre": r"lustre",
    "gpfs": r"gpfs",
    "wekafs": r"wekafs",
    "network": r"ceph|beegfs|cifs|smb3|panfs|9p|virtiofs",
    "fuse": r"fuse(blk)?(\..*)?",
}
# Mountpoint for S3 shows only in the mount's source.
_BUCKET_DAEMONS = re.compile(r"mountpoint-s3|gcsfuse|s3fs|goofys|geesefs|blobfuse|rclone")
# Cloud block volumes come over the network, though they present themselves as NVMe.
_REMOTE_MODELS = re.compile(r"Elastic Block Store|nvme_card-pd|MSFT NVMe Accelerator")

_LUSTRE_TIMEOUT_S = 3
_LUSTRE_PARAMETERS = ("llite.*.stats", "llite.*.read_ahead_stats", "osc.*.stats", "mdc.*.stats")
_LUSTRE_COUNTER = re.compile(r"(\S.*?)\s+(\d+) samples(?: \[(\w+)\](?: \d+ \d+ (\d+))?)?")

_COLD_SHARE, _WARM_SHARE = 0.9, 0.1
_INBLOCK_BYTES = 512


class MountLine(NamedTuple):
    device: str
    point: str
    filesystem: str
    source: str


def read_mounts() -> list[MountLine]:
    """Returns the kernel's mount table. It touches no mount, so a stalled one cannot hold it up."""
    mounts = []
    with suppress(FileNotFoundError):
        for line in os.fsdecode(MOUNTINFO.read_bytes()).split("\n")[:-1]:
            before, after = (part.split(" ") for part in line.split(" - ", 1))
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), before[4])
            mounts.append(MountLine(before[2], point, after[0], after[1]))
    return mounts


def mount_of(real_path: str, mounts: list[MountLine]) -> Mount:
    holders = [line for line in mounts if PurePath(real_path).is_relative_to(line.point)]
    if not holders:
        return Mount(filesystem="unknown", kind="other")
    # Of two mounts at one point, the later hides the earlier.
    line = max(reversed(holders), key=lambda line: len(line.point))
    return Mount(filesystem=line.filesystem, kind=kind_of(line), point=as_text(line.point))


def as_text(path: str) -> str:
    """Returns a path as JSON can hold it, whatever its bytes."""
    return os.fsencode(path).decode(errors="replace")


def kind_of(line: MountLine) -> StorageKind:
    for kind, pattern in _KINDS.items():
        if re.fullmatch(pattern, line.filesystem):
            is_bucket = kind == "fuse" and _BUCKET_DAEMONS.search(line.filesystem + line.source)
            return "bucket_mount" if is_bucket else kind
    return "other"


def cache_disks() -> list[CacheDisk]:
    """Returns one mount for each local NVMe drive, the roomiest first."""
    found: dict[str, CacheDisk] = {}
    for line in read_mounts():
        if kind_of(line) != "local" or not os.path.isdir(line.point):
            continue
        with suppress(OSError):
            drives = list(_drives(_block_folder(line)))
            known = found.get(line.device)
            if all(map(_is_local_nvme, drives)) and not (known and known.writable):
                found[line.device] = CacheDisk(
                    point=as_text(line.point),
                    free_bytes=shutil.disk_usage(line.point).free,
                    writable=os.access(line.point, os.W_OK),
                )
    return sorted(found.values(), key=lambda disk: -disk.free_bytes)


def _block_folder(line: MountLine) -> Path:
    by_number = SYSFS / "dev/block" / line.device
    # btrfs mounts have device numbers of their own.
    return by_number if by_number.exists() else SYSFS / "class/block" / PurePath(line.source).name


def _drives(block: Path) -> Iterator[Path]:
    """Yields the whole drives under a partition, RAID array or logical volume."""
    block = block.resolve()
    if members := list(block.glob("slaves/*")):
        for member in members:
            yield from _drives(member)
    else:
        yield block.parent if (block / "partition").exists() else block


def _is_local_nvme(drive: Path) -> bool:
    if not drive.name.startswith("nvme"):
        return False
    transport = drive / "device/transport"
    if transport.exists() and transport.read_text().strip() != "pcie":
        return False
    return not _REMOTE_MODELS.search((drive / "device/model").read_text())


def lustre_striping(path: str) -> tuple[int, int] | None:
    """Returns a file's stripe count and size. A count of 0 is data on the metadata server."""
    layouts = []
    for component in _output("lfs", "getstripe", path).split("lcme_id:"):
        count = re.search(r"lmm_stripe_count:\s+(\d+)", component)
        size = re.search(r"lmm_stripe_size:\s+(\d+)", component)
        # A component lacks the flag `init` until the file grows into it.
        unused = "lcme_flags:" in component and not re.search(r"lcme_flags:.*init", component)
        if count and size and not unused:
            layouts.append((int(count[1]), int(size[1])))
    return max(layouts, default=None)


def lustre_counters() -> Counter[str]:
    """Returns this client's counters, named as `llite.open`, summed over mounts and targets."""
    found: Counter[str] = Counter()
    layer = ""
    for line in _output("lctl", "get_param", *_LUSTRE_PARAMETERS).splitlines():
        if line.endswith("="):
            layer = "read_ahead" if "read_ahead" in line else line.partition(".")[0]
        elif match := _LUSTRE_COUNTER.match(line):
            name, samples, unit, total = match.groups()
            value = total if unit == "bytes" and total else samples
            found[f"{layer}.{name.replace(' ', '_')}"] += int(value)
    return found


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", timeout=_LUSTRE_TIMEOUT_S
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def evict(descriptor: int, offset: int, length: int) -> None:
    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def fetched_bytes() -> int:
    """Returns the bytes that the kernel has fetched for this process from a device or a server."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _INBLOCK_BYTES


def cache_state(mount: Mount, meant_warm: bool, fetched_share: float) -> Cache:
    """Goes by the share of the bytes read that were fetched. Unlike mincore, that needs no right
    to write the file, and it sees through holes and through an O_DIRECT that is quietly ignored."""
    if mount.kind == "memory" or (meant_warm and fetched_share <= _WARM_SHARE):
        return "warm"
    if not meant_warm and mount.kind not in OPAQUE_KINDS and fetched_share >= _COLD_SHARE:
        return "cold"
    return "unknown"
