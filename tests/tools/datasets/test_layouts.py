"""What is recognised and counted, and which layouts raise which findings."""

import gzip
import io
import os
import pickle
import tarfile
import wave
import zlib

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker.advisor.agent.constraints import read_constraints
from stoker.tools.datasets import conversion, inspection, store
from stoker.tools.datasets.recognition import recognise
from support.datasets import (
    WRITERS,
    inspected,
    jpeg,
    noise,
    photo,
    put,
    write_images,
    write_lmdb,
    write_parquet,
    write_shards,
    write_tar,
    write_video,
)
from support.jobs import causes, finding


def has_gap(report, text):
    return any(text in gap for gap in report.gaps)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("format", WRITERS)
def test_healthy_shards_are_counted_and_left_alone(tmp_path, format):
    write_shards(tmp_path, format)
    put(tmp_path / "README", b"words " * 100_000)
    put(tmp_path / "preview.jpg", jpeg())
    before = snapshot(tmp_path)
    report = inspected(tmp_path, ranks=2, workers=2, image_size=32)
    dataset = report.dataset
    assert (dataset.format, dataset.listed_files, dataset.samples) == (format, 4, 40)
    assert (dataset.images.width, dataset.images.height, dataset.estimated) == (64, 48, [])
    assert (report.findings, report.plan, report.failures) == ([], [], [])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("format", WRITERS)
def test_shards_are_known_by_content(tmp_path, format):
    for number, path in enumerate(write_shards(tmp_path, format)):
        path.rename(tmp_path / f"train-{number:05d}-of-00004")
    dataset = inspected(tmp_path).dataset
    assert (dataset.format, dataset.samples) == (format, 40)


@pytest.mark.parametrize(
    ("pattern", "files"), [("a [1]/part-{000..002}.tar", 3), ("*/part-*1.tar", 2), ("{b,b}", 4)]
)
def test_a_pattern_names_the_shards(tmp_path, pattern, files):
    for folder in ("a [1]", "b"):
        write_shards(tmp_path / folder, "webdataset")
    dataset = inspected(tmp_path / pattern).dataset
    assert (dataset.listed_files, dataset.samples) == (files, 10 * files)


@pytest.mark.parametrize("stray", ["checksums", "md5sums", "Makefile"])
def test_a_stray_file_is_not_a_damaged_shard(tmp_path, stray):
    for number, path in enumerate(write_shards(tmp_path, "tfrecord")):
        path.rename(tmp_path / f"part-{number:05d}-of-00004")
    put(tmp_path / stray, b"some words\n" * 10)
    report = inspected(tmp_path)
    assert (report.dataset.samples, report.findings, report.failures) == (40, [], [])


def test_raw_numbers_are_not_a_damaged_tfrecord(tmp_path):
    put(tmp_path / "train.bin", np.array([464, 0, 100_257, 10] * 50, np.uint32).tobytes())
    report = inspected(tmp_path)
    assert (report.dataset.format, report.failures) == ("files", [])


def test_an_unsorted_tar_is_not_counted_twice(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for name in ("0.jpg", "1.jpg", "0.cls", "1.cls"):
            archive.addfile(tarfile.TarInfo(name))
    report = inspected(tmp_path, workers=1)
    assert report.dataset.samples is None
    assert has_gap(report, "--sort=name")


def test_images_that_are_all_empty_are_damaged(tmp_path):
    for number in range(3):
        put(tmp_path / f"{number}.jpg", b"")
    assert causes(inspected(tmp_path)) == ["corrupt_file"]


def test_a_small_folder_of_images_is_healthy(tmp_path):
    write_images(tmp_path)
    put(tmp_path / "labels.csv", b"a,b\n" * 100)
    put(tmp_path / "class0" / "._0.jpg", b"a resource fork")
    (tmp_path / "class0" / "loop").symlink_to(tmp_path)
    report = inspected(tmp_path)
    assert (report.dataset.format, report.dataset.samples, report.findings) == ("files", 40, [])
    assert "Nothing" in report.summary


@pytest.mark.parametrize(("pngs", "samples", "pairs"), [(10, 10, 10), (1, 11, 0)])
def test_masks_stay_with_their_images(tmp_path, pngs, samples, pairs):
    for number in range(10):
        put(tmp_path / f"{number}.jpg", jpeg())
    for number in range(pngs):
        photo().save(tmp_path / f"{number}{'.seg' * (number % 2)}.png")
    assert inspected(tmp_path).dataset.samples == samples
    files = store.open_store(str(tmp_path), lambda _: None)
    groups = conversion.file_groups(recognise(files))
    assert sum(len(names) == 2 for names in groups) == pairs


def test_a_cameras_jpeg_is_a_jpeg(tmp_path):
    photo().save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[photo()])
    assert inspected(tmp_path).dataset.images.codec == "jpeg"


def test_small_files_and_a_listing_that_is_cut_short(tmp_path, monkeypatch):
    content = jpeg()
    for number in range(1200):
        put(tmp_path / str(number % 12) / f"{number}.JPEG", content)
    report = inspected(tmp_path)
    assert causes(report) == ["small_files"]
    assert (report.dataset.samples, report.dataset.total_bytes) == (1200, 1200 * len(content))
    [no_converting] = read_constraints("we can't change the format").set
    kept = [item for item in report.plan if not no_converting.rules_out(item.action)]
    assert [item.guides for item in kept] == [["local-cache"], ["storage-latency"], ["small-files"]]
    assert {(item.basis, item.speedup) for item in report.plan} == {("guide", None)}
    monkeypatch.setattr(store, "LISTING_LIMIT_FILES", 1000)
    report = inspected(tmp_path)
    assert (report.dataset.samples, report.dataset.total_bytes) == (None, None)
    assert finding(report, "small_files").summary.startswith("At least 1,000 files")


@pytest.mark.parametrize("name", ["a.jsonl", "a.pt", "a.tif"])
def test_files_that_cannot_be_read_are_neither_cleared_nor_blamed(tmp_path, name):
    put(tmp_path / name, noise(5000))
    report = inspected(tmp_path)
    assert (report.findings, report.failures) == ([], [])
    assert "only in part" in report.summary


def test_too_few_shards_follows_ranks_and_workers(tmp_path):
    first, *_ = write_shards(tmp_path, "webdataset")
    report = inspected(tmp_path, ranks=8, workers=4)
    assert "28 of 32" in finding(report, "too_few_shards").evidence[0]
    assert "as 32 equal shards" in report.plan[0].action  # of 40 samples
    assert "fewer readers" in inspected(tmp_path, ranks=64).plan[0].action
    assert causes(inspected(tmp_path, ranks=4, workers=0)) == []
    # One shard of several says nothing of their number.
    assert causes(inspected(first)) == []
    assert has_gap(inspected(first), "others like it")


def test_a_lone_shard_is_too_few_for_the_assumed_workers(tmp_path):
    [path] = write_shards(tmp_path, "tfrecord", shards=1)
    assert "(assumed)" in finding(inspected(path), "too_few_shards").summary


@pytest.mark.parametrize(
    ("samples", "training", "expected"),
    [
        ([80, 10, 10, 10], {}, ["uneven_shards"]),
        ([20, 20, 20, 2], {"ranks": 2, "workers": 2}, []),
        ([20] * 5, {"ranks": 2, "workers": 2}, ["uneven_shards"]),
        ([20] * 5, {}, []),
    ],
)
def test_uneven_shards(tmp_path, samples, training, expected):
    for number, count in enumerate(samples):
        write_tar(tmp_path / f"{number}.tar", [noise(2000)] * count)
    assert causes(inspected(tmp_path, **training)) == expected


def test_validation_shards_do_not_count(tmp_path):
    write_shards(tmp_path / "train", "webdataset", shards=2)
    write_shards(tmp_path / "val", "webdataset", shards=6, samples=1)
    report = inspected(tmp_path)
    assert (report.dataset.samples, causes(report)) == (20, ["too_few_shards"])


def test_counts_from_a_sample_are_marked_as_estimates(tmp_path, monkeypatch):
    for number in range(8):
        write_tar(tmp_path / f"{number}.tar.gz", [noise(20_000, n) for n in range(20)], "w:gz")
    monkeypatch.setattr(inspection, "MAX_OPENED_FILES", 2)
    monkeypatch.setattr(inspection, "_LOCAL_BUDGET_BYTES", 400_000)
    report = inspected(tmp_path)
    assert report.dataset.samples == pytest.approx(160, rel=0.1)
    assert report.dataset.estimated == ["samples"]
    assert has_gap(report, "2 of 8 files")


def test_row_groups(tmp_path):
    contents = [noise(10_000, seed) for seed in range(600)]
    write_parquet(tmp_path / "a.parquet", contents)
    report = inspected(tmp_path)
    assert causes(report) == ["oversized_chunks", "too_few_shards"]
    assert "600x" in report.findings[0].summary
    write_parquet(tmp_path / "a.parquet", contents, row_group_size=50)
    report = inspected(tmp_path)
    assert (report.dataset.pieces, report.dataset.chunking.read_factor) == (12, 50)
    assert causes(report) == []


def test_tiny_row_groups_are_found_and_cured(tmp_path):
    table = pa.table({f"c{n}": np.random.default_rng(n).random(3000) for n in range(5)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    report = inspected(tmp_path)
    assert "300 row groups of 10 rows" in finding(report, "undersized_chunks").summary
    rows = int(report.plan[0].action.strip(".").rpartition("=")[2])
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=rows)
    assert causes(inspected(tmp_path)) == []


@pytest.mark.parametrize(
    "times",
    [
        pa.array([[1]], pa.list_(pa.timestamp("ns"))),
        pa.array([[5 * 10**17]], pa.list_(pa.timestamp("us"))),
        pa.array([1], pa.timestamp("us", "Nowhere/Known")),
    ],
)
def test_values_that_python_cannot_hold_are_no_damage(tmp_path, times):
    pq.write_table(pa.table({"text": ["a"], "times": times}), tmp_path / "a.parquet")
    report = inspected(tmp_path, workers=1)
    assert (report.dataset.samples, report.findings, report.failures) == (1, [], [])


class CountedFile(io.FileIO):
    read_bytes = 0

    def readinto(self, buffer):
        self.read_bytes += len(buffer)
        return super().readinto(buffer)


@pytest.mark.parametrize(
    ("options", "factor", "expected"),
    [
        ({}, None, []),
        ({"chunks": (1, 128, 128, 3)}, 1, []),
        ({"chunks": (50, 32, 32, 1)}, 50, ["oversized_chunks"]),
        ({"chunks": (200, 128, 128, 3), "compression": "lzf"}, 200, ["oversized_chunks"]),
        ({"chunks": (200, 128, 128, 3)}, 200, ["oversized_chunks"]),
        ({"chunks": (1, 128, 128, 3), "compression": "gzip"}, 1, ["costly_compression"]),
    ],
)
def test_hdf5_factors_are_what_h5py_really_reads(tmp_path, options, factor, expected):
    pixels = np.frombuffer(noise(200 * 128 * 128 * 3), np.uint8).reshape(200, 128, 128, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/images", data=pixels, **options)
        file["train/labels"] = np.arange(200)
    report = inspected(tmp_path)
    chunking = report.dataset.chunking
    assert (report.dataset.samples, causes(report)) == (200, expected)
    assert (chunking and chunking.read_factor) == factor
    with CountedFile(tmp_path / "a.h5") as counted, h5py.File(counted) as file:
        images = file["train/images"]
        counted.read_bytes = 0
        images[77]
        predicted = 1 if not chunking or chunking.read_in_part else factor
        assert counted.read_bytes / pixels[0].nbytes == pytest.approx(predicted, rel=0.35)


def test_hdf5_file_names_do_not_outweigh_small_images(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("images", (500, 32, 32, 3), np.uint8, chunks=(500, 32, 32, 3))
        file["names"] = [b"%d.png" % number for number in range(500)]
    assert causes(inspected(tmp_path)) == ["oversized_chunks"]


def test_hdf5_with_an_array_for_each_sample_is_not_miscounted(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(70):
            file[f"clip{number}"] = np.zeros((5, 3))
    report = inspected(tmp_path)
    assert report.dataset.samples is None
    assert has_gap(report, "no sample axis")


@pytest.mark.parametrize(("codec", "compress"), [("gzip", gzip.compress), ("zlib", zlib.compress)])
def test_compressed_tfrecords(tmp_path, codec, compress):
    for path in write_shards(tmp_path, "tfrecord", width=200, height=200):
        path.write_bytes(compress(path.read_bytes()))
    report = inspected(tmp_path)
    assert (report.dataset.samples, report.dataset.compression.codec) == (40, codec)
    assert causes(report) == ["costly_compression"]


def test_compression_that_pays_raises_no_alarm(tmp_path):
    times = pa.array(range(4000), pa.timestamp("ns"))
    table = pa.table({"text": [f"a sentence, number {n}" for n in range(4000)], "time": times})
    pq.write_table(table, tmp_path / "a.parquet", compression="gzip", row_group_size=1000)
    report = inspected(tmp_path)
    assert report.dataset.compression.ratio > 2
    assert causes(report) == []


@pytest.mark.parametrize(
    ("height", "image_size", "expected"),
    [(1200, None, 1), (1024, None, 0), (1024, 224, 1), (1200, 1024, 0), (375, 224, 0)],
)
def test_oversized_images(tmp_path, height, image_size, expected):
    write_images(tmp_path, 2, width=1300, height=height)
    assert causes(inspected(tmp_path, image_size=image_size)) == ["oversized_images"] * expected


@pytest.mark.parametrize(("spacing", "expected"), [(150, ["sparse_keyframes"]), (12, [])])
def test_keyframes_loose_and_in_shards(tmp_path, spacing, expected):
    write_video(tmp_path / "a.mp4", 320, spacing)
    write_tar(tmp_path / "a.tar", [(tmp_path / "a.mp4").read_bytes()])
    for name in ("a.mp4", "a.tar"):
        report = inspected(tmp_path / name, workers=1)
        assert report.dataset.videos.keyframe_spacing_frames == spacing
        assert causes(report) == expected


def test_audio(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(4 * 8000))
    audio = inspected(tmp_path).dataset.audio
    assert (audio.sample_rate_hz, audio.channels, audio.seconds) == (16000, 2, 0.5)


def test_pickles_are_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    write_lmdb(tmp_path / "db", [pickle.dumps(Trap())] * 3)
    assert has_gap(inspected(tmp_path / "db"), "never unpickles")
    assert not (tmp_path / "unpickled").exists()


def test_named_lmdb_databases(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as environment:
        images = environment.open_db(b"images")
        with environment.begin(images, write=True) as entries:
            for number in range(5):
                entries.put(b"%d" % number, jpeg())
    dataset = inspected(tmp_path).dataset
    assert (dataset.samples, dataset.images.width) == (5, 64)


@pytest.mark.parametrize("inside", ["", "day=1"])
def test_a_delta_table_is_not_taken_for_plain_parquet(tmp_path, inside):
    write_shards(tmp_path / "day=1", "parquet", shards=2)
    put(tmp_path / "_delta_log" / "00000000000000000000.json", b"{}")
    report = inspected(tmp_path / inside)
    assert (report.dataset.table, report.dataset.samples) == ("Delta Lake", None)
    assert has_gap(report, "Delta Lake")
    assert causes(report) == []
