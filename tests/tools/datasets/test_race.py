"""The race between formats, and the scripts that its winner comes with."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import h5py
import lmdb
import numpy as np
import pytest
from rich.console import Console

from stoker.advisor.capabilities.base import Context
from stoker.advisor.datasets.ranking import format_advice, rank_entrants
from stoker.advisor.report import saved
from stoker.advisor.views.export import report_view
from stoker.tools.datasets.child import gather
from stoker.tools.datasets.race import formats
from stoker.tools.datasets.race.passes import FormatTimings, Pass, shuffle_quality
from stoker.tools.datasets.race.recipes import convert_parquet, recipe_files
from stoker.tools.datasets.recognition import recognise
from stoker.tools.datasets.store import open_store, reading
from stoker.tools.datasets.supervision import RaceRequest, Request, new_scratch
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import Entrant, Lap, RaceEvidence
from support.buckets import s3_bucket  # noqa: F401
from support.datasets import WRITERS, called, jpeg, noise, put, write_images, write_shards
from support.jobs import JOBS

# ruff: noqa: F811 (a fixture is imported)


def quiet(_):
    pass


def test_a_whole_race(tmp_path):
    write_images(tmp_path / "data", 64)
    (scratch := tmp_path / "scratch").mkdir()
    options = {"scratch": str(scratch), "write_to": str(tmp_path / "out"), "workers": 1}
    report = called(tmp_path / "data", race="formats", **options)
    assert report.failures == []
    race = report.dataset.race
    assert {each.format for each in race.entrants} == {"original", *WRITERS}
    assert (race.samples, race.same_storage, list(scratch.iterdir())) == (64, True, [])
    for entrant in race.entrants:
        assert entrant.same_data == "verified"
        assert {(lap.order, lap.cache) for lap in entrant.laps} >= {("shuffled", "warm")}
        assert (entrant.shuffle_quality > 0.7) == (entrant.format in ("original", "lmdb", "hdf5"))
        is_cold = any(lap.cache == "cold" for lap in entrant.laps)
        assert is_cold or any("cold" in gap and entrant.format in gap for gap in report.gaps)
    written = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert written == race.recipe.files == recipe_files(race.fastest_format)
    assert (report.plan[0].basis, race.fits_in_memory, race.judged_by) == ("measured", True, "warm")
    console = Console(file=io.StringIO(), width=80)
    console.print(report_view(saved.load(report.id)))
    assert "Mixing" in console.file.getvalue()


def test_a_cancelled_race_leaves_nothing(tmp_path):
    write_images(tmp_path / "data")
    (scratch := tmp_path / "scratch").mkdir()

    def cancel_once_written(progress):
        if progress.text.startswith("Writing"):
            context.cancelled.set()

    context = Context(progress=cancel_once_written)
    report = called(tmp_path / "data", context, race="formats", scratch=str(scratch))
    assert (report.dataset.samples, report.dataset.race) == (40, None)
    assert list(scratch.iterdir()) == []


def test_scratch_that_is_missing_full_or_fills_up(tmp_path, monkeypatch):
    def race(scratch):
        request = RaceRequest(name="formats", workers=1, scratch=new_scratch(str(scratch)))
        list(gather(Request(location=str(tmp_path), race=request), quiet))

    write_images(tmp_path)
    with pytest.raises(StokerError, match=r"No such file.*--scratch"):
        race(tmp_path / "missing")
    write = convert_parquet.write
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(convert_parquet, "write", lambda rows, _: write(rows, full))
        with pytest.raises(StokerError, match="No space left"):
            race(tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(formats.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StokerError, match="are free"):
        race(tmp_path)
    assert list(tmp_path.glob(".stoker*")) == []


def raced(folder):
    request = RaceRequest(name="formats", workers=1, scratch=new_scratch(str(folder)))
    return list(gather(Request(location=str(folder), race=request), quiet))[-1]


def test_a_format_that_cannot_be_written_is_left_out(tmp_path, monkeypatch):
    def lack_memory(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    readers = []
    write_images(tmp_path)
    monkeypatch.setattr(convert_parquet, "write", lack_memory)
    monkeypatch.setattr(formats, "ROUNDS", 0)
    monkeypatch.setattr(formats, "PassRunner", lambda _, reader, __: readers.append(reader))
    monkeypatch.setattr(formats, "available_memory_bytes", lambda _: 1000)
    evidence = raced(tmp_path)
    assert {each.format for each in evidence.race.entrants} == {"original", *WRITERS} - {"parquet"}
    assert any("parquet" in gap and "allocate memory" in gap for gap in evidence.gaps)
    # Data that outgrows memory gains nothing from read-ahead, so its sample must not.
    assert not evidence.race.fits_in_memory
    assert not any(getattr(reader, "readahead", False) for reader in readers)


def test_lmdb_is_written_and_blamed_rightly_under_a_limit_on_address_space(tmp_path):
    for number in range(300):
        put(tmp_path / "data" / f"{number}.bin", noise(50_000, number))
    (tmp_path / "convert.py").write_text(recipe_files("lmdb")["convert.py"])
    limited = ["sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", sys.executable, "convert.py"]
    result = subprocess.run([*limited, "data", "out"], cwd=tmp_path, capture_output=True, text=True)
    assert "Wrote 300 samples" in result.stdout, result.stderr
    files = open_store(str(tmp_path / "out"), quiet)
    with pytest.raises(StokerError, match=r"cannot read .* allocate memory"), reading(files, "a"):
        raise lmdb.MemoryError(f"a: {os.strerror(errno.ENOMEM)}")


def drawn_and_read_back(location, scratch):
    store = open_store(location, quiet)
    drawn = formats.draw_sample(recognise(store), 2)
    reader = drawn.reader(scratch)
    assert sorted(map(str, reader)) == sorted(map(str, drawn.samples))
    return drawn.samples


@pytest.mark.parametrize("format", WRITERS)
def test_every_format_can_be_the_original(tmp_path, monkeypatch, format):
    write_shards(tmp_path / "data", format, shards=3, samples=12)
    monkeypatch.setattr(formats, "MAX_SAMPLES", 20)
    samples = drawn_and_read_back(str(tmp_path / "data"), tmp_path)
    # The start of one shard for each of two workers.
    seeds = [*range(10), *range(12, 22)]
    assert [max(each.values(), key=len) for each in samples] == [jpeg(seed=n) for n in seeds]
    if label := samples[3].get("label.npy") or samples[3].get("labels.npy"):
        assert np.load(io.BytesIO(label)) == 3


def test_loose_pairs_can_be_the_original(tmp_path):
    for number in range(20):
        put(tmp_path / "data" / "images" / f"{number}.jpg", jpeg(seed=number))
        put(tmp_path / "data" / "labels" / f"{number}.txt", b"%d" % number)
    samples = drawn_and_read_back(str(tmp_path / "data"), tmp_path)
    assert [each["jpg"] for each in samples] == [jpeg(seed=int(s["labels.txt"])) for s in samples]


def test_chunked_arrays_are_drawn_as_they_are_indexed(tmp_path):
    pixels = np.frombuffer(noise(50 * 48), np.uint8).reshape(50, 4, 4, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=pixels, chunks=(16, 4, 4, 3), compression="gzip")
        file["name"] = [f"photo {number}" for number in range(50)]
    samples = drawn_and_read_back(str(tmp_path / "a.h5"), tmp_path)
    assert np.array_equal([np.load(io.BytesIO(each["x.npy"])) for each in samples], pixels)
    assert samples[49]["name"] == b"photo 49"


def test_a_bucket_can_be_the_original(tmp_path, s3_bucket):
    write_shards(tmp_path / "data", "webdataset", shards=2)
    s3_bucket.put_folder(tmp_path)
    assert len(drawn_and_read_back(s3_bucket.url, tmp_path)) == 20


@pytest.mark.parametrize(
    ("returned", "cut_short", "expected"),
    [
        ([2, 1, 0], False, "verified"),
        ([0, 1], False, "failed"),
        ([0, 1, 1], False, "failed"),
        ([0, 9], True, "failed"),
        ([0, 1], True, "unknown"),
    ],
)
def test_lost_repeated_and_changed_samples_are_caught(returned, cut_short, expected):
    class Recorded:
        def run(self):
            return Pass(1, [[(b"id", each) for each in returned]], 0, cut_short)

    timings = FormatTimings("any", None, [], None, None, 0)
    timings.run_round(Recorded(), "shuffled")
    assert timings.result([(b"id", each) for each in range(3)]).same_data == expected


def test_a_warm_pass_follows_a_cold_one_that_was_cut_short(tmp_path):
    stored = [(b"id", each) for each in range(3)]
    done = iter(
        [
            Pass(5, [stored[:1]], 1, True),
            Pass(5, [stored[:2]], 1, True),
            Pass(4, [stored], 1, False),
            Pass(1, [stored], 0, False),
        ]
    )
    timings = FormatTimings("any", None, [], formats._mount(tmp_path), None, 3)
    timings.run_round(SimpleNamespace(run=lambda: next(done)), "shuffled")
    assert (timings.result(stored).laps[-1].cache, next(done, None)) == ("warm", None)


@pytest.mark.parametrize("format", ["lmdb", "hdf5"])
def test_a_reader_stops_reading_ahead_once_its_file_outgrows_memory(tmp_path, monkeypatch, format):
    samples = [{"data": noise(100, number)} for number in range(20)]
    reader = formats._converted_entrant(format, samples, tmp_path, 1).reader
    assert type(reader)(reader.folder).readahead
    monkeypatch.setattr(os, "sysconf", lambda _: 1)
    assert sorted(map(str, reader)) == sorted(map(str, samples))
    assert not reader.readahead


def test_shuffle_quality_spans_order_to_chance():
    stored = [(b"", number) for number in range(3000)]
    mixed = [stored[n] for n in np.random.default_rng(0).permutation(3000)]
    assert shuffle_quality([Pass(1, [stored], 0, False)], stored) < 0.01
    assert shuffle_quality([Pass(1, [mixed], 0, False)], stored) > 0.95


@pytest.mark.parametrize(
    ("rate", "slowest", "same_data", "winner"),
    [
        (300, 250, "verified", "lmdb"),
        (115, 112, "verified", "original"),
        (300, 90, "verified", "original"),
        (300, 250, "failed", "original"),
    ],
)
def test_only_a_clear_and_verified_gain_wins(rate, slowest, same_data, winner):
    def entrant(format, rate, slowest, same_data):
        lap = Lap(
            order="shuffled",
            cache="cold",
            passes=3,
            samples_per_s=rate,
            slowest_samples_per_s=slowest,
            fastest_samples_per_s=rate + 5,
        )
        return Entrant(
            format=format, stored_bytes=1, laps=[lap], shuffle_quality=1, same_data=same_data
        )

    entrants = [entrant("original", 100, 95, "verified"), entrant("lmdb", rate, slowest, same_data)]
    evidence = RaceEvidence(
        samples=99, sample_bytes=1, workers=1, scratch="/", same_storage=True, entrants=entrants
    )
    # Sound LMDB gains nothing from being written again as LMDB.
    assert rank_entrants(evidence, twin="lmdb").winner == "original"
    race = rank_entrants(evidence)
    assert (race.winner, format_advice(race).speedup) == (winner, 3 if winner == "lmdb" else None)


def shuffled(format, cold_rate, warm_rate):
    laps = [
        Lap(
            order="shuffled",
            cache=cache,
            passes=3,
            samples_per_s=rate,
            slowest_samples_per_s=rate,
            fastest_samples_per_s=rate,
        )
        for cache, rate in (("cold", cold_rate), ("warm", warm_rate))
    ]
    return Entrant(
        format=format, stored_bytes=1, laps=laps, shuffle_quality=1, same_data="verified"
    )


@pytest.mark.parametrize(
    ("fits", "twin", "expected"),
    [(True, None, ("original", None)), (False, None, ("lmdb", 4)), (False, "hdf5", ("lmdb", 2))],
)
def test_the_gain_is_that_of_most_epochs_over_the_best_reader(fits, twin, expected):
    evidence = RaceEvidence(
        samples=99,
        sample_bytes=1,
        workers=1,
        scratch="/",
        same_storage=True,
        fits_in_memory=fits,
        entrants=[shuffled("original", 1, 10), shuffled("lmdb", 4, 14), shuffled("hdf5", 2, 2)],
    )
    race = rank_entrants(evidence, twin)
    assert (race.winner, race.speedup) == expected


def test_each_recipe_converts_and_feeds_two_ranks_of_forked_workers(tmp_path):
    expected = {}
    for number in range(61):
        suffix = "png" if number % 7 == 0 else "JPG"
        fields = {
            suffix: noise(3000, number),
            **({"txt": b"a" * (number % 3)} if number % 2 else {}),
        }
        for name, content in fields.items():
            put(tmp_path / "data" / "train" / f"v1.{number}.{name}", content)
        expected[f"train/v1.{number}.{suffix}"] = {n.lower(): v.hex() for n, v in fields.items()}
    put(tmp_path / "data" / "val" / "1.jpg", b"held out")
    for format in WRITERS:
        for name, text in recipe_files(format).items():
            put(tmp_path / format / name, text.encode())
    result = subprocess.run(
        [sys.executable, JOBS / "converted_job.py", *WRITERS],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Files left out: 1, such as 'val/1.jpg'") == len(WRITERS)
    for format in WRITERS:
        ranks = [json.loads(Path(tmp_path, format, f"{n}.json").read_text()) for n in (0, 1)]
        assert ranks[0][0] != ranks[0][1]
        for first, second in zip(*ranks, strict=True):
            assert len(first) == len(second) == 30
            assert set(Counter(name for name, _ in first + second).values()) == {1}
            assert all(expected[name] == fields for name, fields in first + second)
