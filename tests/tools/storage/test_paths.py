import os
import random
import signal
import subprocess
import threading

import psutil
import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.storage import holds_loose_samples
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.storage import Mount, ReadTest
from stoker.tools.storage import reads, sources, tester
from stoker.tools.storage.mounts import cache_state
from stoker.tools.storage.reads import ReaderSlot
from stoker.tools.storage.schedule import Request, schedule
from stoker.tools.storage.sources import Folder
from support.jobs import STOKER, read_report, stoker, wait_until


def snapshot(root):
    return {
        path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [root, *root.rglob("*")]
    }


def workers():
    children = psutil.Process().children()
    return [each for each in children if "storage.tester" in str(each.as_dict(["cmdline"]))]


def test_every_pattern_is_read_cold_and_warm_and_nothing_is_written(data, on_disk, measure):
    before = snapshot(data)
    storage = measure(data, concurrency=2).storage
    series = [("sequential", 2**20), ("random", 4096), ("random", 2**17), ("files", None)]
    assert [(test.pattern, test.block_bytes, test.cache) for test in storage.tests] == [
        (*each, cache) for cache in ("cold", "warm") for each in series
    ]
    for test in storage.tests:
        assert test.concurrency == 2
        assert 0 < test.p50_ms <= test.p99_ms
        if test.block_bytes:
            assert test.bytes_per_s == pytest.approx(test.reads_per_s * test.block_bytes)
    assert (storage.contents.files, storage.contents.total_bytes) == (41, 8 * 2**20 + 200_000)
    assert storage.metadata.open_ms > 0
    assert snapshot(data) == before
    assert not workers()


def test_the_command_sweeps_and_draws(data, tmp_path):
    report_path = tmp_path / "report.json"
    words = ["--pattern", "random", "--block", "4k", "--seconds", "0.2", "--json", report_path]
    result = stoker("storage", data, *words, env={"COLUMNS": "80"})
    assert result.returncode == 0, result.stderr
    assert "By number of readers: random 4 KiB" in result.stdout
    tests = read_report(report_path.read_text()).storage.tests
    assert [test.concurrency for test in tests[:4]] == [1, 2, 4, 8]


def test_an_unaligned_block_counts_only_its_own_bytes(data, on_disk, measure):
    cold = measure(data / "large.bin", pattern="random", block="1.5kB").storage.tests[0]
    assert (cold.block_bytes, cold.cache) == (1500, "cold")
    assert cold.bytes_per_s == pytest.approx(1500 * cold.reads_per_s)


def test_holes_are_not_called_cold(tmp_path, on_disk, measure):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**26)
    report = measure(tmp_path, pattern="sequential")
    assert report.storage.tests[0].cache == "unknown"
    assert any("sparse" in gap for gap in report.gaps)


@pytest.mark.parametrize("pattern", ["sequential", "files"])
def test_without_direct_reads_the_cache_is_dropped_and_checked(data, on_disk, monkeypatch, pattern):
    monkeypatch.setattr(reads, "_accepts_direct", lambda _: False)
    test = ReadTest(pattern=pattern, block_bytes=2**20, readers=1)
    reader = Folder(str(data / "large.bin")).reader(test, ReaderSlot(0, 1))
    tally = reader.completed(reads.time_reads(reader.reads, 0, 0, True))
    assert not tally.direct
    share = tally.fetched_bytes / tally.read_bytes
    assert cache_state(Mount(filesystem="ext4", kind="local"), False, share) == "cold"
    assert cache_state(Mount(filesystem="gpfs", kind="gpfs"), False, share) == "unknown"
    assert cache_state(Mount(filesystem="tmpfs", kind="memory"), False, share) == "warm"


@pytest.mark.parametrize("is_local", [True, False])
def test_percentiles_come_from_the_reads_own_times(monkeypatch, is_local):
    now_ns = [0]
    monkeypatch.setattr(reads.time, "monotonic_ns", lambda: now_ns[0])
    monkeypatch.setattr(reads, "beat", lambda: None)

    def timed_reads():
        for read_ns in random.Random(0).sample([3_000_000] * 300 + [20_000] * 9700, 10_000):
            now_ns[0] += read_ns
            yield 10

    tally = reads.time_reads(timed_reads(), 60, 0, is_local)
    assert (tally.reads, tally.read_bytes, tally.seconds) == (10_000, 100_000, pytest.approx(1.094))
    assert reads.percentile_ms(tally, 0.5) == pytest.approx(0.02, rel=0.01)
    assert reads.percentile_ms(tally, 0.99) == pytest.approx(3, rel=0.01)


def test_links_pipes_and_odd_names_do_no_harm(tmp_path, data, measure):
    root = tmp_path / os.fsdecode(b"caf\xe9 [red]")
    root.mkdir()
    os.mkfifo(root / "pipe")
    for name, target in {"up": root, "self": "self", "gone": "x", "real": data / "small"}.items():
        (root / name).symlink_to(target)
    report = measure(root, pattern="files")
    assert report.storage.contents.files == 40
    assert report.id
    with pytest.raises(StokerError, match="Name a folder or a regular file"):
        measure(root / "pipe")


@pytest.mark.parametrize(
    ("pattern", "files"), [("small/{0..2}", 30), ("*/*/1*.jpg", 11), ("{small,small/1}/", 40)]
)
def test_a_pattern_names_the_files(data, pattern, files):
    assert Folder(f"{data}/{pattern}").survey.contents.files == files


@pytest.mark.parametrize("shard", ["{}.tar", "{}.tar.gz", "train-{}-of-00020"])
def test_shards_with_files_beside_each_are_not_loose_samples(tmp_path, shard):
    for number in range(20):
        for name in (shard, "{}.json", "{}_stats.json"):
            (tmp_path / name.format(number)).write_bytes(b"x")
    assert not holds_loose_samples(Folder(str(tmp_path)).survey.contents)


def test_a_readme_beside_shards_is_not_read_in_their_place(tmp_path, measure):
    (tmp_path / "README").write_text("hello")
    for name in ("0.tar", "1.tar"):
        with open(tmp_path / name, "wb") as file:
            file.truncate(2**24)
    assert {test.pattern for test in measure(tmp_path).storage.tests} == {"sequential", "random"}
    reader = Folder(str(tmp_path)).reader(
        ReadTest(pattern="files", block_bytes=None, readers=1), ReaderSlot(0, 1)
    )
    assert sorted(next(reader.reads) for _ in range(3)) == [5, 2**23, 2**23]


def test_a_few_files_give_no_rate_of_listing(data, tmp_path):
    assert Folder(str(data)).survey.metadata.listed_per_s is None
    for number in range(100):
        (tmp_path / str(number)).write_bytes(b"x")
    assert Folder(str(tmp_path)).survey.metadata.listed_per_s > 0


def test_a_long_listing_is_sampled(data, monkeypatch):
    monkeypatch.setattr(sources, "MAX_LISTED_FILES", 10)
    contents = Folder(str(data)).survey.contents
    assert (contents.files, contents.complete) == (10, False)


@pytest.mark.parametrize(
    ("name", "values", "kind", "message"),
    [
        ("missing", {}, StokerError, "No such file or directory. Check the path"),
        ("small/{0..4}", {}, StokerError, "There is no .*small/4"),
        ("{0..99999999999}.tar", {}, UsageError, "over 100,000 names"),
        ("small", {"block": "1MiB"}, UsageError, "largest file has 5,000 bytes"),
        ("small", {"block": "lots"}, UsageError, "--block: 'lots' is not a size"),
        ("small", {"block": "1g", "concurrency": 8}, UsageError, "buffers would pass"),
        ("small", {"job": "none.json"}, StokerError, "Cannot read none.json"),
    ],
)
def test_bad_input_is_explained(data, measure, name, values, kind, message):
    with pytest.raises(kind, match=message):
        measure(data / name, **values)


def test_a_folder_without_data_is_refused(tmp_path, measure):
    (tmp_path / "empty").touch()
    with pytest.raises(StokerError, match="no data to read"):
        measure(tmp_path)


def test_denied_access_is_explained(tmp_path, data):
    (tmp_path / "secret").write_bytes(b"x" * 5000)
    (tmp_path / "secret").chmod(0)
    # Root may read anything, unless it gives up that right.
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    result = subprocess.run([*drop, *STOKER, "storage", tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert "secret: Permission denied. Run as a user who may read it." in result.stderr


def test_a_reader_that_never_answers_is_given_up_on(data, measure, monkeypatch):
    def stall(progress):
        if progress.text.startswith("Listing"):
            wait_until(workers)
            workers()[0].send_signal(signal.SIGSTOP)

    monkeypatch.setattr(tester, "STALL_S", 0.2)
    with pytest.raises(StokerError, match="seems stalled"):
        measure(data, Context(progress=stall))
    assert not workers()


def test_a_failure_keeps_the_tests_so_far(data, measure):
    report = measure(data, Context(lambda p: p.text.startswith("Test 2") and workers()[0].kill()))
    assert len(report.storage.tests) == 1
    assert report.failures == [f"The process that reads {data} was ended by SIGKILL."]


def test_buffers_of_cold_and_warm_tests_keep_within_the_limit(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**30)
    request = Request(str(tmp_path), "sequential", 2**30, None, None, 0, 0)
    tests = schedule(request, Folder(str(tmp_path)).survey, cores=64, node_ranks=1).tests
    assert max(test.readers for test in tests) == 2


def test_an_interrupt_keeps_the_tests_so_far(data, measure):
    cancelled = threading.Event()
    context = Context(lambda p: p.text.startswith("Test 2") and cancelled.set(), cancelled)
    report = measure(data, context)
    assert len(report.storage.tests) == 1
    assert "The tests were interrupted." in report.gaps
    assert not workers()
