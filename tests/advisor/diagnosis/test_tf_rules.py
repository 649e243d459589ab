"""The tf.data rules, on records such as the probe writes. They need no TensorFlow."""

import re

import pytest
from msgspec.structs import replace

from stoker.advisor.diagnosis.judge import judge
from stoker.tools.evidence.job import (
    HostEvidence,
    JobEvidence,
    ProcessHistory,
    ProcessSample,
    Recording,
    Silence,
    TreeSample,
)
from stoker.tools.evidence.pipelines import AUTOTUNE, TfPipeline, TfService, TfStage, TfUse
from stoker.tools.evidence.processes import (
    CpuLimits,
    CpuUse,
    Ledger,
    LoaderRecord,
    LoaderSettings,
    TrainerRecord,
)
from stoker.tools.evidence.stacks import Frame, Sample

STEPS = 100
ADDRESS = "grpc://localhost:5050"
SOURCE, BATCH, CACHE = {"kind": "source"}, {"kind": "batch", "size": 8}, {"kind": "cache"}
SHUFFLE, ENDLESS = {"kind": "shuffle", "random": True}, {"kind": "repeat", "size": -1}
AUGMENT = {"kind": "map", "random": True, "may_be_random": True}
SLOW = {"kind": "map", "seconds": 0.1}
PARALLEL = {"kind": "map", "parallel_calls": AUTOTUNE, "calls": 4, "seconds": 0.4}


def service(sharding):
    return {"kind": "service", "service": TfService(address=ADDRESS, sharding=sharding)}


def trainer(
    *written,
    wait_s=0.08,
    busy_cores=1.0,
    phase="step",
    pipeline=None,
    use=None,
    made_by=None,
    **more,
):
    """Stages are as a user writes them, one on each line from 1. Training takes 20 ms.

    After their frames come that of the Keras module `made_by`, and the user's code on line 99.
    """
    stages = [dict(stage) for stage in reversed(written)]
    seconds = [STEPS * stage.pop("seconds", 0) for stage in stages]
    calls = [stage.pop("calls", 1) for stage in stages]
    use = TfUse(
        wait_s=STEPS * wait_s,
        wait_cpu_s=STEPS * wait_s * busy_cores,
        timed_batches=STEPS if any(seconds) else 0,
        stage_s=seconds,
        stage_calls=calls,
        **(use or {}),
    )
    library = (len(stages),) if made_by else ()
    listed = [
        TfStage(built_at=(len(stages) - 1 - n, *library), **each) for n, each in enumerate(stages)
    ]
    loader = LoaderRecord(
        dataset="tf.data.Dataset",
        iterable=True,
        settings=LoaderSettings(num_workers=0),
        tf_data=TfPipeline(stages=listed, use=use, **(pipeline or {})),
    )
    times = {"wait": STEPS * wait_s, phase: STEPS * 0.02}
    ledger = Ledger(
        loader=loader,
        batches=STEPS,
        backwards=STEPS,
        steps=STEPS,
        seconds=times,
        window_unix_s=(0, 10),
    )
    return TrainerRecord(
        host="node",
        pid=1,
        framework="tensorflow",
        cpu_limits=CpuLimits(machine_cores=4),
        cpu=CpuUse(wall_s=10, process_s=10 * busy_cores),
        frames=[
            *(Frame("train.py", n + 1, "<module>", True) for n in range(len(stages))),
            Frame(f"/site-packages/keras/src/{made_by}.py", 1, "make", False),
            Frame("train.py", 99, "read", True),
        ],
        ledgers=[Ledger(loader=None), ledger],
        current_ledger=1,
        **more,
    )


def report_on(*written, host=None, **options):
    return judged(trainer(*written, **options), host)


def judged(record, host=None):
    return judge(JobEvidence(recording=Recording(trainers=[record]), host=host), "run")


def machine(others_cores=0, growth_bytes_per_s=0):
    """For the 10 s that training takes."""
    unread = dict.fromkeys(TreeSample.__struct_fields__)
    samples = [
        TreeSample(
            **unread
            | {"unix_s": s, "processes": 1, "cpu_s": 0, "stoker_cpu_s": 0}
            | {"machine_cpu_s": [s * others_cores / 4] * 4, "available_memory_bytes": 10**10}
        )
        for s in range(11)
    ]
    memory = [ProcessSample(s, 10**9 + s * growth_bytes_per_s, None, None, 9) for s in range(11)]
    history = ProcessHistory(pid=1, descriptor_limit=None, samples=memory)
    return HostEvidence(name="node", shm_total_bytes=None, samples=samples, processes=[history])


def found(report):
    return [(each.cause, each.location and each.location.line) for each in report.findings]


def plan_text(report):
    return " ".join(item.action for item in report.plan)


def test_only_the_slow_serial_map_is_named():
    report = report_on(SOURCE, {"kind": "map", "seconds": 0.001}, SLOW, BATCH)
    assert found(report) == [("too_few_workers", 3)]
    assert report.plan[0].settings == {"num_parallel_calls": "AUTOTUNE"}
    assert report.plan[0].speedup == pytest.approx(4)
    assert "service will not help: the pipeline uses 1.0 of 4 cores" in report.not_advised[0].reason


def test_a_job_that_does_not_wait_has_no_slow_stage():
    report = report_on(SOURCE, CACHE, {"kind": "map", "seconds": 0.015}, BATCH, wait_s=0.0001)
    assert (report.verdict, found(report)) == ("compute", [])


def test_full_cores_call_for_the_service():
    report = report_on(SOURCE, PARALLEL, BATCH, busy_cores=3.9)
    assert found(report) == [("slow_transform", 2), ("cpu_limit", 2)]
    # 390 ms of CPU in each 20 ms takes 19.5 cores.
    assert "with 5 workers of 4 cores" in report.plan[0].action
    assert report.plan[0].speedup == pytest.approx(5)


def test_python_code_is_held_by_the_gil():
    report = report_on(SOURCE, {**PARALLEL, "python": True}, BATCH)
    assert found(report) == [("slow_transform", 2)]
    assert "GIL" in report.findings[0].summary
    assert "service will not help" in report.not_advised[0].reason


def test_slow_storage_calls_for_more_reads_at_once():
    report = report_on(SOURCE, {"kind": "interleave", "seconds": 0.1}, BATCH, busy_cores=0.05)
    assert found(report) == [("storage_latency", 2)]
    assert report.plan[0].settings["num_parallel_calls"] >= 5
    assert "service will not help: the pipeline waits for reads" in report.not_advised[0].reason


@pytest.mark.parametrize(
    ("stage", "pool_threads", "is_held"),
    [({}, 4, True), ({}, 64, False), ({"own_threads": True}, 4, False)],
)
def test_calls_that_wait_need_a_thread_each(stage, pool_threads, is_held):
    reads = {"kind": "map", "parallel_calls": 16, "calls": 16, "seconds": 0.4, **stage}
    report = report_on(SOURCE, reads, busy_cores=0.05, pipeline={"pool_threads": pool_threads})

    assert ("pool has only 4 threads" in str(report.findings[0].evidence)) == is_held
    assert ("private_threadpool_size" in report.plan[0].settings) == is_held


def test_a_pydataset_whose_workers_fill_the_cores_gets_no_more():
    stage, pipeline = {"kind": "generator", "python": True}, {"autotunes": False}
    adapter = "trainers/data_adapters/py_dataset_adapter"
    report = report_on(stage, busy_cores=3.9, made_by=adapter, pipeline=pipeline)

    assert "cpu_limit" in dict(found(report))
    assert "more workers" not in plan_text(report)


@pytest.mark.parametrize(("autotunes", "causes"), [(False, ["no_prefetch"]), (True, [])])
def test_no_prefetch_only_where_tf_data_adds_none(autotunes, causes):
    report = report_on(SOURCE, BATCH, wait_s=0.01, pipeline={"autotunes": autotunes})
    assert [cause for cause, _ in found(report) if cause == "no_prefetch"] == causes


def test_untimed_stages_are_not_guessed_between():
    report = report_on(SOURCE, {"kind": "map"}, {"kind": "map"}, BATCH)
    assert found(report) == [("slow_loader", 4)]
    assert "did not time its stages" in str(report.gaps)


@pytest.mark.parametrize(
    ("stages", "is_wrong"),
    [
        ((AUGMENT, CACHE), True),
        ((SHUFFLE, CACHE), True),
        ((ENDLESS, CACHE), True),
        ((SHUFFLE, CACHE, SHUFFLE), False),
        ((ENDLESS, {"kind": "take"}, CACHE), False),
        ((CACHE, SHUFFLE, ENDLESS, AUGMENT), False),
    ],
)
def test_a_cache_that_freezes_the_data(stages, is_wrong):
    report = report_on(SOURCE, *stages, BATCH, wait_s=0)
    assert found(report) == [("misplaced_cache", 3)] * is_wrong


@pytest.mark.parametrize(("random", "is_early"), [({}, True), (AUGMENT, False)])
def test_a_cache_belongs_after_a_slow_map_unless_that_is_random(random, is_early):
    report = report_on(SOURCE, CACHE, {**SLOW, **random}, BATCH)
    assert (("misplaced_cache", 2) in found(report)) == is_early


@pytest.mark.parametrize(
    ("stages", "workers", "duplicates"),
    [
        ((service("OFF"),), 3, True),
        ((service("OFF"),), 1, False),
        ((service("DYNAMIC"),), 3, False),
        ((SHUFFLE, ENDLESS, service("OFF")), 3, False),
        (({**SHUFFLE, "seeded": True}, ENDLESS, service("OFF")), 3, True),
    ],
)
def test_unsharded_workers_duplicate_samples(stages, workers, duplicates):
    report = report_on(SOURCE, BATCH, *stages, wait_s=0, service_workers={ADDRESS: workers})
    assert [cause for cause, _ in found(report)] == ["duplicated_samples"] * duplicates
    assert report.loaders[0].settings["service"] == ADDRESS


def test_a_slow_service_needs_more_workers():
    report = report_on(SOURCE, BATCH, service("DYNAMIC"), service_workers={ADDRESS: 2})
    assert found(report) == [("too_few_workers", 3)]
    assert "about 10 workers, where it has 2" in plan_text(report)


def test_a_wait_beside_an_unwatched_gpu_is_unknown():
    report = report_on(SOURCE, SLOW, BATCH, uses_cuda=True)
    assert (report.verdict, found(report)) == ("unknown", [])


def test_a_wait_that_a_graph_hides_is_unknown():
    report = report_on(SOURCE, SLOW, BATCH, wait_s=0, phase="opaque")
    assert (report.verdict, report.steps.input_wait_share) == ("unknown", None)


@pytest.mark.parametrize(("starting", "verdict"), [(False, "hang"), (True, "input")])
def test_filling_a_shuffle_buffer_is_no_hang(starting, verdict):
    stuck = trainer(SOURCE, SLOW, BATCH, activity="waiting", silent_s=200, starting_pass=starting)
    recording = Recording(trainers=[stuck])
    silence = Silence(seconds=120, recording=recording, busy_cores=1)
    assert judge(JobEvidence(recording=recording, silence=silence), "run").verdict == verdict


PYTHON = {**SLOW, "python": True}
GENERATOR = {**PYTHON, "kind": "generator"}


@pytest.mark.parametrize(
    ("stages", "lines", "line"),
    [
        ((GENERATOR, BATCH), [((3,), 9), ((), 1)], 99),
        ((GENERATOR, BATCH), [((3,), 1), ((), 9)], 1),
        ((GENERATOR, {**PYTHON, "seconds": 0.05}), [((3,), 9)], 1),
    ],
    ids=["its own code", "mostly a library's", "beside other Python code"],
)
def test_the_line_within_a_python_stage(stages, lines, line):
    report = report_on(*stages, busy_cores=0.05, use={"python_lines": lines})
    assert found(report) == [("storage_latency", line)]


@pytest.mark.parametrize(
    ("adapter", "stage", "advice"),
    [
        ("array_data", PARALLEL, "raise steps_per_execution"),
        ("generator_data", GENERATOR, "into a keras.utils.PyDataset"),
        ("py_dataset", GENERATOR, "Give the PyDataset workers"),
    ],
)
def test_a_pipeline_that_keras_made_is_not_the_users_to_change(adapter, stage, advice):
    report = report_on(stage, made_by=f"trainers/data_adapters/{adapter}_adapter")
    assert advice in report.plan[0].action
    assert not re.search(r"cache|prefetch|num_parallel", plan_text(report))


def test_workers_in_other_processes_are_not_taken_for_slow_storage():
    report = report_on(
        {"kind": "generator", "python": True},
        made_by="trainers/data_adapters/py_dataset_adapter",
        pipeline={"autotunes": False},
        busy_cores=0.05,
    )
    assert found(report) == [("slow_transform", 1)]
    assert "more workers" in report.plan[0].action


def test_on_a_full_machine_sleep_is_not_taken_for_python_code():
    queueing = {"running_s": 1, "queued_s": 9}
    report = report_on(GENERATOR, busy_cores=0.1, use=queueing, host=machine(others_cores=3.9))
    assert ("slow_loader", 1) in found(report)
    assert "GIL" not in str(report.findings) + plan_text(report)


def test_a_stage_saves_no_more_than_its_own_time():
    report = report_on(SOURCE, {**SLOW, "seconds": 0.06}, BATCH)
    assert report.plan[0].speedup == pytest.approx(100 / 55, abs=0.01)


def test_cheap_stages_are_not_suspected():
    report = report_on(SOURCE, {**SLOW, "seconds": 0.001}, BATCH)
    assert found(report) == [("slow_loader", 3)]
    assert "autotuning on" not in plan_text(report)
    assert "will not help: no stage is slow" in report.not_advised[0].reason


@pytest.mark.parametrize(
    ("stage", "passes", "leaks"), [(CACHE, 0, False), (CACHE, 3, True), (SHUFFLE, 0, True)]
)
def test_a_filling_cache_is_no_leak(stage, passes, leaks):
    record = trainer(SOURCE, stage, BATCH, wait_s=0)
    record.ledgers[1] = replace(record.ledgers[1], finished_passes=passes)
    report = judged(record, machine(growth_bytes_per_s=50_000_000))
    assert found(report) == [("memory_growth", None)] * leaks
    assert ("may still be filling" in str(report.gaps)) != leaks
    assert ".item()" not in plan_text(report)


def test_slow_code_in_the_loop_gets_no_pytorch_advice():
    record = trainer(SOURCE, wait_s=0)
    samples = [Sample("forward", (2,), 8, 0)]
    loop = replace(
        record.ledgers[1], loader=None, seconds={"forward": 8, "step": 2}, samples=samples
    )
    report = judged(replace(record, ledgers=[loop], current_ledger=0))
    assert found(report) == [("slow_batch_code", 99)]
    assert "DataLoader" not in report.findings[0].summary + plan_text(report)


@pytest.mark.parametrize(("given", "is_said"), [(None, True), (AUTOTUNE, False)])
def test_a_map_that_tf_data_made_parallel_says_so(given, is_said):
    report = report_on(SOURCE, PARALLEL | {"parallel_calls": given}, BATCH, busy_cores=3.9)

    evidence = " ".join(line for finding in report.findings for line in finding.evidence)
    assert "It takes 400 ms" in evidence
    assert ("parallel by itself, with 4 calls" in evidence) is is_said
