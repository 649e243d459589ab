"""TensorFlow profiles, read without TensorFlow."""

import gzip
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import TRACE
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.tools.errors import StokerError
from stoker.tools.readers.one_file import kind_of_file
from stoker.tools.readers.timelines import TENSORFLOW, xspace
from stoker.tools.readers.timelines.measure import read_timeline
from support.files import analyze
from support.jobs import causes
from support.xplanes import each_step, loop, write_profile

# TensorFlow 2.20 on a CPU: range().map(matmul).batch(16).map(label).prefetch(1), and a tiny model.
# The loop's own timers gave 10.9 ms a step.
RECORDED = Path(__file__).parent / "recorded" / "serial_map.xplane.pb.gz"
CONTENT = gzip.decompress(RECORDED.read_bytes())
KERNELS = "Stream #7(Compute)"


def judged(folder, *parts, **more):
    report = analyze(write_profile(folder / "host.xplane.pb", *parts, **more))
    said = [report.summary, *report.gaps, *(each.summary for each in report.findings)]
    said += [item.action for item in report.plan]
    assert not re.search(r"torch|DataLoader|pin_memory|no_sync|NVTX", " ".join(said))
    return report


def test_a_recorded_profile_names_its_serial_map():
    report = analyze(RECORDED)

    assert (report.sources[0].kind, report.verdict) == ("tensorflow", "input")
    assert (report.steps.count, report.steps.device_busy_share) == (10, None)
    assert report.steps.mean_ms == pytest.approx(10.9, abs=0.05)
    assert report.steps.input_wait_share == pytest.approx(0.82, abs=0.02)
    assert report.trace.stages[0].name == "MapAndBatch → ParallelMapV2"
    assert "one element at a time" in report.findings[0].summary
    assert "num_parallel_calls" in report.plan[0].action


def test_one_step_can_be_looked_at():
    report = invoke(Call(TRACE, TRACE.parse({"path": str(RECORDED), "step": 7})), Context())

    assert [step.number for step in report.trace.steps] == [7]
    assert report.trace.stages[0].share > 0.7
    assert "MatMul" in [operator.name for operator in report.trace.operators]


def test_it_is_known_by_its_content(tmp_path):
    (tmp_path / "attached").write_bytes(CONTENT)

    assert kind_of_file(tmp_path / "attached") == "tensorflow"


def test_a_log_folder_gives_its_newest_profile_and_nothing_else(tmp_path):
    run = tmp_path / "fit" / "monday" / "train"
    write_profile(run / "plugins/profile/2025_01_01/a.xplane.pb", {"python": loop(90, 10)})
    newest = write_profile(run / "plugins/profile/2025_01_02/a.xplane.pb", {"python": loop(1, 19)})
    newest.with_name("a.trace.json").write_text('{"traceEvents": []}')
    (run / "events.out.tfevents.1.a.profile-empty").write_bytes(bytes(100))

    report = analyze(tmp_path)

    assert (report.verdict, report.steps.mean_ms, report.failures) == ("compute", 20, [])
    assert any("1 profile left out" in gap and "2025_01_02" in gap for gap in report.gaps)
    assert not any("a.trace.json" in gap or "tfevents" in gap for gap in report.gaps)


def test_hosts_are_ranks_and_the_hungry_one_holds_up_the_other(tmp_path):
    fed = each_step("gemm", 1, 9, 30) + each_step("ncclKernel_AllReduce", 10, 20, 30)
    late = each_step("gemm", 20, 9, 30) + each_step("ncclKernel_AllReduce", 29, 1, 30)
    write_profile(tmp_path / "a.xplane.pb", {"python": loop(1, 29)}, {KERNELS: fed})
    write_profile(tmp_path / "b.xplane.pb", {"python": loop(20, 10)}, {KERNELS: late})

    report = analyze(tmp_path)

    assert (report.verdict, [rank.host for rank in report.ranks]) == ("input", ["a", "b"])
    assert {each.cause: each.rank for each in report.findings} == {"straggler": 1, "slow_loader": 1}


@pytest.mark.parametrize(
    ("kernel_ms", "verdict", "wait_share", "busy_share"),
    [((0, 19.8), "compute", 0, 0.99), ((15, 5), "input", 0.74, 0.25)],
)
def test_a_wait_counts_only_while_the_gpu_idles(
    tmp_path, kernel_ms, verdict, wait_share, busy_share
):
    streams = {KERNELS: each_step("gemm", *kernel_ms, 20), "Steps": each_step("0", 0, 20, 20)}

    report = judged(tmp_path, {"python": loop(15, 5)}, streams)

    assert report.verdict == verdict
    assert report.steps.input_wait_share == pytest.approx(wait_share, abs=0.01)
    assert report.steps.device_busy_share == pytest.approx(busy_share, abs=0.01)


@pytest.mark.parametrize(
    ("thread", "stream", "cause"),
    [
        (loop(0.1, 19.9), each_step("MemcpyH2D", 0, 12, 20), "host_to_device"),
        (loop(0.1, 19.9), [], "kernel_launch"),
        (loop(0.1, 1, 20), [], "host_code"),
    ],
)
def test_other_losses_get_tensorflows_own_advice(tmp_path, thread, stream, cause):
    streams = {KERNELS: each_step("gemm", 12, 8, 20), "Stream #8(MemcpyH2D)": stream}

    assert causes(judged(tmp_path, {"python": thread}, streams)) == [cause]


def test_replicas_draw_once_each_in_an_unmarked_step(tmp_path):
    report = judged(tmp_path, {"python": loop(8, 12, marked=False, iterators="abcd")})

    assert (report.steps.count, report.steps.mean_ms) == (10, 20)


def test_a_wait_inside_the_graph_counts_and_one_inside_the_pipeline_does_not(tmp_path):
    draws = each_step("IteratorGetNextOp::DoCompute", 0, 10, 20)
    threads = {
        "python": loop(0, 20, iterators=()),
        "tf_Compute/1": draws,
        "tf_data_private_threadpool/2": each_step("IteratorGetNextOp::DoCompute", 10, 10, 20),
    }

    assert judged(tmp_path, threads).steps.input_wait_share == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("stage", "stats", "operation", "cause", "advice"),
    [
        ("ParallelMapV2", {"parallelism": 8}, "DecodeJpeg", "slow_transform", "cheaper"),
        ("Map", {}, "EagerPyFunc", "slow_transform", "py_function"),
        ("ParallelMapV2", {}, "ReadFile", "storage_latency", "more files at once"),
        ("FlatMap[0]::Generator", {}, "PyFunc", "slow_transform", "generator"),
        ("FlatMap[3]::TFRecord", {}, "", "storage_latency", "interleave("),
        ("ParallelInterleaveV4[1]::TFRecord", {}, "", "storage_latency", "cycle_length"),
        ("DataService", {}, "", "too_few_workers", "stoker stream"),
        ("PaddedBatch", {}, "", "slow_collate", "batch()"),
        # This one feeds a GPU from a pipeline that the file does not show.
        ("Generator", {}, "", "slow_loader", "stoker run"),
    ],
)
def test_each_slow_stage_gets_advice_that_fits(tmp_path, stage, stats, operation, cause, advice):
    threads = {
        "python": loop(15, 5),
        "tf_data_1": each_step(f"Iterator::Root::Prefetch::{stage}", 0, 20, 20, **stats),
        "tf_data_2": each_step(f"node:{operation}", 0, 19, 20),
    }

    report = judged(tmp_path, threads)

    assert causes(report) == [cause]
    assert advice in report.plan[0].action


def test_a_busy_stage_behind_a_full_buffer_is_not_blamed(tmp_path):
    threads = {
        "python": loop(10, 10) + each_step("Iterator::Root::Map", 0, 10, 20),
        "tf_data_1": each_step("Iterator::Root::Map::Prefetch", 0, 0.1, 20),
        "tf_data_2": each_step("Iterator::Root::Map::Prefetch::TFRecord", 0, 18, 20),
    }

    assert causes(judged(tmp_path, threads)) == ["too_few_workers", "no_prefetch"]


@pytest.mark.parametrize(
    ("threads", "more", "why"),
    [
        ({"python": loop(10, 5, 20, iterators=())}, {}, "no tf.data spans"),
        ({"python": loop(15, 5)}, {"errors": [b"Failed to load libcupti"]}, "no GPU kernels"),
        ({"python": loop(15, 5)}, {"streams": {}, "device": "TPU:0"}, "TPU"),
        ({"python": loop(15, 5, marked=False, steps=1)}, {}, "no steps"),
    ],
)
def test_what_the_file_cannot_tell_is_unknown(tmp_path, threads, more, why):
    report = judged(tmp_path, threads, **more)

    assert (report.verdict, report.findings) == ("unknown", [])
    assert why in report.gaps[0]


def test_a_first_step_that_traces_is_left_out(tmp_path):
    first = [
        ("train", -900, 900, {"step_num": 0}),
        ("step", -900, 900, {"tf_function_call": "traced-nonXla"}),
    ]

    report = judged(tmp_path, {"python": first + loop(15, 5)})

    assert (report.verdict, report.steps.count) == ("input", 10)
    assert any("was traced in 1 of" in gap for gap in report.gaps)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (CONTENT[: len(CONTENT) // 2], "cut off"),
        (RECORDED.read_bytes()[:5000], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "no whole TensorFlow profile"),
        (b"\x0a\x0b\x12\x09/host:CPU", "no operations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "a.xplane.pb").write_bytes(content)

    with pytest.raises(StokerError, match=rf"a\.xplane\.pb .*{message}"):
        analyze(tmp_path)


@pytest.mark.parametrize("content", [CONTENT, RECORDED.read_bytes()], ids=["plain", "gzip"])
def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch, content):
    monkeypatch.setattr(xspace, "MAX_BYTES", len(CONTENT) - 1)
    (tmp_path / "a.xplane.pb").write_bytes(content)

    with pytest.raises(StokerError, match="over the limit"):
        analyze(tmp_path)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.integers(0, len(CONTENT) - 1), st.integers(0, 255), max_size=4))
def test_damage_gives_evidence_or_a_clear_error(tmp_path_factory, damage):
    content, path = bytearray(CONTENT), tmp_path_factory.getbasetemp() / "damaged.xplane.pb"
    for place, value in damage.items():
        content[place] = value
    path.write_bytes(content)

    try:
        is_clear = read_timeline(path, TENSORFLOW, path.name).timelines[0].window_s > 0
    except StokerError as error:
        is_clear = path.name in str(error)

    assert is_clear
