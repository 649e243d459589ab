"""Bad input, damage, stalls and buckets, through the command's own handler where that matters."""

import errno
import os
import sys

import psutil
import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import DATASET
from stoker.tools.datasets import store, supervision
from stoker.tools.errors import StokerError, UsageError
from support.buckets import bucket, s3_bucket  # noqa: F401
from support.datasets import (
    WRITERS,
    called,
    inspected,
    jpeg,
    put,
    write_images,
    write_shards,
    write_video,
)
from support.jobs import causes, read_report, stoker

# ruff: noqa: F811 (fixtures are imported)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("harm", ["cut", "empty", "overwritten"])
def test_a_damaged_shard_is_named(tmp_path, format, harm):
    path = write_shards(tmp_path, format)[2]
    content = path.read_bytes()
    harmed = {"cut": content[: len(content) // 2], "overwritten": b"\xff" * len(content)}
    path.write_bytes(harmed.get(harm, b""))
    report = inspected(tmp_path)
    assert causes(report)[0] == "corrupt_shard"
    assert [tmp_path / each.file for each in report.dataset.damage] == [path]
    assert report.dataset.samples is None
    assert "part-002" in report.failures[0]


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
def test_damage_in_the_middle_of_a_stream(tmp_path, format):
    [path] = write_shards(tmp_path, format, shards=1, samples=30)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = b"\x01" * 4096
    path.write_bytes(content)
    assert causes(inspected(tmp_path)) == ["corrupt_shard"]


@pytest.mark.parametrize("name", ["train.parquet", "train.tar", "1.jpg"])
def test_a_clone_without_git_lfs_is_told_so(tmp_path, name):
    put(tmp_path / name, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in repr(inspected(tmp_path))


def test_the_command_reports_a_bad_image_whatever_its_name(tmp_path):
    write_images(tmp_path, 4)
    put(tmp_path / os.fsdecode(b"[red]\xff\x1b.jpg"), jpeg()[:300])
    result = stoker("dataset", tmp_path, "--image-size", 32, "--json", tmp_path / "report.json")
    assert result.returncode == 0, result.stderr
    assert "[red]?\\x1b.jpg" in result.stdout
    assert causes(read_report((tmp_path / "report.json").read_text())) == ["corrupt_file"]


def test_paths_that_hold_no_data(tmp_path):
    with pytest.raises(StokerError, match="No such file"):
        called(tmp_path / "missing")
    with pytest.raises(StokerError, match="holds no files"):
        inspected(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StokerError, match="neither a file nor a folder"):
        inspected(tmp_path / "pipe")


@pytest.mark.parametrize(
    "values",
    [
        {"path": "ftp://127.0.0.1/data"},
        {"ranks": 0},
        {"race": "horses"},
        {"write_to": "somewhere"},
        {"race": "formats", "write_to": os.devnull},
    ],
)
def test_misuse(tmp_path, values):
    with pytest.raises(UsageError):
        called(**{"path": tmp_path, **values})


def test_denied_access_is_not_damage(tmp_path, monkeypatch):
    def deny(self, name):  # root, who runs CI, is denied nothing
        raise PermissionError(errno.EACCES, "Permission denied")

    write_shards(tmp_path, "hdf5")
    monkeypatch.setattr(store.LocalStore, "open", deny)
    with pytest.raises(StokerError, match=r"part-00\d.h5: Permission denied"):
        inspected(tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write_shards(tmp_path, "parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(StokerError, match=r"needs pyarrow.*stoker\[datasets\]"):
        inspected(tmp_path)


@pytest.mark.parametrize(
    ("harm", "message"), [("suspend", "no answer for 0.3 s"), ("kill", "ended by SIGKILL")]
)
def test_a_reader_that_stalls_or_dies(tmp_path, monkeypatch, harm, message):
    write_shards(tmp_path, "parquet")
    start, children = supervision._start, []

    def start_and_harm(*arguments):
        child = start(*arguments)
        children.append(psutil.Process(child.pid))
        getattr(children[0], harm)()
        return child

    monkeypatch.setattr(supervision, "_start", start_and_harm)
    monkeypatch.setattr(supervision, "SILENCE_LIMIT_S", 0.3 if harm == "suspend" else 30)
    with pytest.raises(StokerError, match=message):
        called(tmp_path)
    assert not children[0].is_running()


def test_shards_in_a_bucket(tmp_path, bucket):
    for format in WRITERS:
        write_shards(tmp_path / format, format, shards=2, samples=3)
    bucket.put_folder(tmp_path)
    for format in WRITERS:
        dataset = inspected(f"{bucket.url}/{format}").dataset
        assert (dataset.format, dataset.samples) == (format, None if format == "lmdb" else 6)
    for pattern in ("parquet/part-{001..001}.parquet", "*/part-*0.parquet"):
        assert inspected(f"{bucket.url}/{pattern}").dataset.samples == 3
    assert inspected(f"{bucket.url}/{{hdf5,none}}").dataset.samples == 6
    assert {method for method, _ in bucket.faults.seen} <= {"GET", "HEAD"}


def test_a_delta_table_in_a_bucket(tmp_path, s3_bucket):
    write_shards(tmp_path, "parquet", shards=1)
    put(tmp_path / "_delta_log" / "0.json", b"{}")
    s3_bucket.put_folder(tmp_path)
    assert inspected(s3_bucket.url).dataset.table == "Delta Lake"


def test_wrong_buckets_and_credentials(s3_bucket):
    with pytest.raises(StokerError, match="does not exist"):
        inspected("s3://another-bucket/data")
    s3_bucket.faults.status, shown = 403, []
    with pytest.raises(StokerError, match="denied"):
        called(s3_bucket.url, Context(progress=shown.append))
    # The cost that is announced is the one that an approval names.
    assert "3,000 requests" in shown[0].text
    assert "3,000 requests" in DATASET.approval(DATASET.parse({"path": s3_bucket.url}))


def test_a_playlist_opens_no_other_file(tmp_path):
    write_video(tmp_path / "other.mp4", 30, 10)
    put(tmp_path / "list.mp4", b"ffconcat version 1.0\nfile other.mp4\n")
    assert inspected(tmp_path / "list.mp4").dataset.videos is None
