"""A wait on a queue, a future or a pipe is followed to the work behind it."""

import sys

import pytest

from stoker.advisor.diagnosis.rules.memory import steady_growth
from stoker.advisor.diagnosis.stages import is_idle, stage_in_fetch
from stoker.tools.evidence.stacks import Frame
from support import jobs

PREFETCHERS = jobs.JOBS / "prefetchers.py"
AHEAD = """
import queue, threading
def ahead(loader):
    ready = queue.Queue(2)
    def produce():
        for batch in loader:
            ready.put(batch)
    threading.Thread(target=produce, daemon=True).start()
    while True:
        yield ready.get()
for batch in ahead(DataLoader(Slow(seconds=0.01), batch_size=4)):
    step(batch)
"""


def fed_by(folder, feed):
    return jobs.run(folder, sys.executable, PREFETCHERS, feed, options=["--steps", 30]).report


@pytest.mark.alone
@pytest.mark.parametrize(
    ("feed", "runs_on"),
    [
        ("futures", "2 threads"),
        pytest.param("simple_queue", "1 thread", marks=pytest.mark.long),
        pytest.param("thread_pool", "2 threads", marks=pytest.mark.long),
        pytest.param("process_queue", "1 process", marks=pytest.mark.long),
        pytest.param("pipe", "1 process", marks=pytest.mark.long),
        pytest.param("after_loader", "1 thread", marks=pytest.mark.long),
    ],
)
def test_the_feeder_is_blamed_and_no_other_thread(feed, runs_on, tmp_path):
    report = fed_by(tmp_path, feed)

    found = jobs.finding(report, "storage_latency")
    assert report.verdict == "input"
    assert found.location.line == jobs.line_of(PREFETCHERS, "# the read")
    assert f"It runs on {runs_on}," in found.evidence[0]
    assert report.plan[0].kind == "more_workers"
    assert report.pipeline[0].name == "read_sample"
    assert "report_metrics" not in {stage.name for stage in report.pipeline}
    assert "slow_batch_code" not in jobs.causes(report)


@pytest.mark.alone
@pytest.mark.long
def test_threads_that_share_the_gil_are_not_called_blocked(tmp_path):
    report = fed_by(tmp_path, "gil")

    assert jobs.finding(report, "slow_transform").location.function == "augment"
    assert "storage_latency" not in jobs.causes(report)
    assert any("in processes" in item.action for item in report.plan)


@pytest.mark.alone
def test_a_loader_that_a_thread_drains_is_the_training_loader(tmp_path):
    report = jobs.run_job(tmp_path, AHEAD, options=["--steps", 25]).report

    assert [loader.role for loader in report.loaders] == ["training"]
    assert jobs.finding(report, "storage_latency").location.function == "__getitem__"
    assert report.plan[0].settings.num_workers > 1


@pytest.mark.alone
@pytest.mark.long
def test_a_blocked_read_without_a_loader_is_storage_latency(tmp_path):
    job = """
    data = Slow(seconds=0.02)
    for index in range(30):
        batch = data[index]
        step(batch)
    """

    report = jobs.run_job(tmp_path, job).report

    assert jobs.causes(report)[0] == "storage_latency"
    assert not any("whole arrays" in item.action for item in report.plan)


@pytest.mark.alone
@pytest.mark.long
def test_a_slow_worker_init_fn_is_named_by_its_own_line(tmp_path):
    job = """
    def connect(_):
        time.sleep(0.15)
    loader = DataLoader(Slow(16, 0), batch_size=4, num_workers=1, worker_init_fn=connect)
    for _ in range(6):
        for batch in loader:
            step(batch)
    """

    report = jobs.run_job(tmp_path, job).report

    assert jobs.finding(report, "worker_startup").location.function == "connect"


def users(function, line):
    return Frame("/job/train.py", 1, function, True, line)


def library(file, function, line=""):
    return Frame(f"/lib/{file}", 1, function, False, line)


@pytest.mark.parametrize(
    ("stack", "is_locked", "kind"),
    [
        ([users("read_remote", "time.sleep(1)")], False, "blocked"),
        ([users("augment", "time.sleep(1)")], False, "sleep"),
        ([users("get_batch", "time.sleep(1)")], False, "sleep"),
        ([users("spread", "time.sleep(1)")], False, "sleep"),
        ([users("f", "s3.get()"), library("botocore/a.py", "f", "sleep(1)")], False, "blocked"),
        ([users("load", "db[key]"), library("db/a.py", "f", "with self._lock:")], 0, "inner_lock"),
        ([users("load", "file[key]"), library("h5py/a.py", "f", "with phil:")], True, "inner_lock"),
        ([users("load", "file.read()")], False, "blocked"),
    ],
)
def test_what_a_blocked_stack_is_called(stack, is_locked, kind):
    assert stage_in_fetch(tuple(stack), True, {}, is_locked).kind == kind


@pytest.mark.parametrize(
    ("stack", "is_locked", "expected"),
    [
        ([users("f", "ready.put(x)"), library("threading.py", "wait")], True, True),
        ([users("f", "x = ready.get()")], True, True),
        ([users("f", "x = table.get(key)")], False, False),
        (
            [users("f", "fs.cat()"), library("fsspec/a.py", "f"), library("threading.py", "wait")],
            True,
            False,
        ),
    ],
)
def test_waiting_for_work_is_told_from_waiting_for_data(stack, is_locked, expected):
    assert is_idle(tuple(stack), is_locked) == expected


def test_memory_that_is_given_back_is_no_growth():
    temporary = [100, 180, 130, 100, 160, 100, 200]
    kept = [100, 118, 130, 150, 160, 185, 200]

    assert steady_growth(list(enumerate(temporary)), 40) is None
    assert steady_growth(list(enumerate([100, 190, 130, 100, 165, 190, 200])), 40) is None
    assert steady_growth(list(enumerate(kept)), 40).amount == 100


def test_a_transform_is_named_by_its_class_in_a_librarys_single_module():
    frames = [
        ("torch/utils/data/_utils/fetch.py", "_MapDatasetFetcher.fetch"),
        ("timm/data/dataset.py", "ImageDataset.__getitem__"),
        ("timm/data/transforms.py", "RandomResizedCropAndInterpolation.__call__"),
    ]
    stack = tuple(
        Frame(f"/env/site-packages/{file}", 1, name.partition(".")[2], qualified_name=name)
        for file, name in frames
    )

    assert stage_in_fetch(stack, False, {}).name == "RandomResizedCropAndInterpolation"
