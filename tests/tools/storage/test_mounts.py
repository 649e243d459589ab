"""The kernel's mount table, sysfs, `lfs` and `lctl` are stood in for."""

import os

import pytest

from stoker.tools.storage import mounts
from stoker.tools.storage.sources import Folder

LAYOUT = """\
    lcme_id:             1
    lcme_flags:          init
      lmm_stripe_count:  1
      lmm_stripe_size:   1048576
    lcme_id:             2
    lcme_flags:          init
      lmm_stripe_count:  4
      lmm_stripe_size:   4194304
    lcme_id:             3
    lcme_flags:          0
      lmm_stripe_count:  32
      lmm_stripe_size:   4194304
"""
COUNTERS = """\
llite.scratch-ffff01.stats=
snapshot_time             1700000000.5 secs.nsecs
read_bytes                20 samples [bytes] 1 4096 9000
open                      7 samples [usecs] 1 50 90 3000
llite.scratch-ffff01.read_ahead_stats=
read but discarded        3 samples [pages]
osc.scratch-OST0000-osc-ffff01.stats=
ost_read                  5 samples [usec] 10 20 70 1000
osc.scratch-OST0001-osc-ffff01.stats=
ost_read                  6 samples [usec] 10 20 70 1000
"""


@pytest.fixture
def mount(tmp_path, monkeypatch):
    table = tmp_path / "mountinfo"
    table.write_text("1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(mounts, "MOUNTINFO", table)
    monkeypatch.setattr(mounts, "SYSFS", tmp_path / "sys")

    def add(point, filesystem, source="none", device="0:50"):
        with table.open("a") as file:
            print(f"2 1 {device} / {point} rw - {filesystem} {source} rw", file=file)

    return add


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\ncat <<'END'\n{output}END\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("filesystem", "source", "kind"),
    [
        ("xfs", "/dev/md0", "local"),
        ("nfs4", "filer:/data", "nfs"),
        ("lustre", "mds@o2ib:/scratch", "lustre"),
        ("gpfs", "fs0", "gpfs"),
        ("wekafs", "default", "wekafs"),
        ("fuse", "mountpoint-s3", "bucket_mount"),
        ("fuse.gcsfuse", "corpus", "bucket_mount"),
        ("fuse.sshfs", "me@host:", "fuse"),
        ("overlay", "overlay", "overlay"),
        ("tmpfs", "", "memory"),
        ("newfs", "none", "other"),
    ],
)
def test_the_innermost_and_latest_mount_is_recognised(mount, filesystem, source, kind):
    mount(r"/my\040data", "autofs")
    mount(r"/my\040data", filesystem, source)
    found = mounts.mount_of("/my data/train/a", mounts.read_mounts())
    assert (found.filesystem, found.kind, found.point) == (filesystem, kind, "/my data")
    assert mounts.mount_of("/my data2", mounts.read_mounts()).point == "/"


def test_only_local_nvme_is_offered_for_a_cache(mount, tmp_path):
    sysfs = tmp_path / "sys"
    drives = {
        "nvme0n1": ("Samsung PM1733", "pcie"),
        "nvme1n1": ("Amazon Elastic Block Store", "pcie"),
        "nvme2n1": ("Linux", "tcp"),
    }
    for name, (model, transport) in drives.items():
        (sysfs / name / "device").mkdir(parents=True)
        (sysfs / name / "device/model").write_text(model)
        (sysfs / name / "device/transport").write_text(transport)
    for folder in ("nvme0n1/nvme0n1p1", "md0/slaves", "dev/block", "sda"):
        (sysfs / folder).mkdir(parents=True)
    (sysfs / "nvme0n1/nvme0n1p1/partition").touch()
    (sysfs / "md0/slaves/nvme0n1p1").symlink_to(sysfs / "nvme0n1/nvme0n1p1")
    for number, name in enumerate(["md0", "nvme1n1", "nvme2n1", "sda"]):
        (sysfs / f"dev/block/9:{number}").symlink_to(sysfs / name)
        (tmp_path / name).mkdir()
        mount(tmp_path / name, "xfs", device=f"9:{number}")
    [disk] = mounts.cache_disks()
    assert (disk.point, disk.writable) == (str(tmp_path / "md0"), True)


def test_links_lead_to_the_mount_of_the_files_and_its_striping(mount, program, data, tmp_path):
    mount(data, "lustre")
    program("lfs", LAYOUT)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a").symlink_to(data / "large.bin")
    survey = Folder(str(tmp_path / "links")).survey
    assert survey.mount.kind == "lustre"
    assert (survey.lustre.stripe_count, survey.lustre.stripe_bytes) == (4, 4 * 2**20)


def test_missing_lustre_tools_leave_a_gap(mount, data, monkeypatch):
    mount(data, "lustre")
    monkeypatch.setenv("PATH", "")
    survey = Folder(str(data)).survey
    assert survey.lustre.stripe_count is None
    assert "striping is unknown" in survey.gaps[0]
    assert not mounts.lustre_counters()


def test_client_counters_are_summed_over_targets(program):
    program("lctl", COUNTERS)
    assert mounts.lustre_counters() == {
        "llite.read_bytes": 9000,
        "llite.open": 7,
        "read_ahead.read_but_discarded": 3,
        "osc.ost_read": 11,
    }
