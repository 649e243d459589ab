"""The rules for DALI jobs, on made-up evidence. tests/large has real jobs."""

import msgspec
import pytest

from stoker.advisor.diagnosis.judge import judge
from stoker.tools.evidence.job import JobEvidence
from support.gpu_jobs import on_device

STEPS = 100
MODEL_S = 0.01


def line(number):
    return ["/job/train.py", number, "define", True]


READER = {"name": "readers.file", "device": "cpu"}
DECODER = {"name": "decoders.image", "device": "cpu", "declared_at": line(7)}
PYTHON = {"name": "python_function", "device": "cpu", "declared_at": line(8)}


def judged(wait_s=0.03, part="operators", cores=8, use=None, waits_s=None, gpu=False, **pipeline):
    """`use` gives CPU seconds for each batch, and `waits_s` each step's wait."""
    waits_s = waits_s or [wait_s] * STEPS
    waited_s, cpu_s = sum(waits_s), {"pool": 0} | (use or {})
    in_io = cpu_s.pop("readings_in_io", 0)
    sums = {kind: {"cpu_s": STEPS * seconds} for kind, seconds in cpu_s.items()}
    in_process_s = MODEL_S + cpu_s["pool"] + cpu_s.get("executor", 0)
    dali = {
        "batch_size": 32,
        "num_threads": 2,
        "prefetch_queue_depth": 2,
        "operators": [READER, DECODER],
        "use": {"batches": STEPS, "readings": 20, "readings_in_io": in_io, **sums} if use else {},
        "waits": {part: {"wall_s": waited_s}},
    }
    seconds = {"wait": waited_s, "backward": STEPS * MODEL_S}
    loader = {"dataset": "It", "iterable": True, "settings": {"num_workers": 0}, "built_at": [0]}
    ledger = dict.fromkeys(("batches", "backwards", "steps"), STEPS) | {
        "loader": loader | {"dali": dali | pipeline},
        "restarts": 10,
        "seconds": seconds,
        **(on_device(seconds, STEPS) if gpu else {}),
        "first_steps": [[n, each + MODEL_S, each] for n, each in enumerate(waits_s)],
    }
    trainer = {
        "role": "trainer",
        "host": "a",
        "pid": 1,
        "frames": [line(20)],
        "uses_cuda": gpu,
        "cpu_limits": {"machine_cores": cores},
        "cpu": {"wall_s": sum(seconds.values()), "process_s": STEPS * in_process_s},
        "ledgers": [ledger],
    }
    return judge(msgspec.convert({"recording": {"trainers": [trainer]}}, JobEvidence), "run")


def source(gives, workers):
    parallel = {"py_num_workers": workers, "prefetch_queue_depth": 1}
    return {"sources": [{"gives": gives, "declared_at": line(5), **parallel}]}


BURSTY = ([0] * 9 + [0.05]) * 10
PARALLEL = {"part": "parallel_source"}


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"wait_s": 0.0005, "use": {"pool": 0.02}, "gpu": True}, []),
        ({"use": {"pool": 0.08}}, [("too_few_workers", 20)]),
        ({"use": {"executor": 0.04}, "num_threads": 1}, [("too_few_workers", 20)]),
        ({"use": {"pool": 0.07}, "cores": 2}, [("cpu_limit", 20)]),
        (
            {"use": {"pool": 0.07}, "cores": 2, "gpu": True},
            [("slow_transform", 7), ("cpu_limit", 20)],
        ),
        ({"use": {"pool": 0.01, "readings_in_io": 18}, "gpu": True}, [("storage_latency", 20)]),
        ({"use": {"pool": 0.01}, "waits_s": BURSTY}, [("too_little_prefetch", 20)]),
        (
            {"use": {"pool": 0.01}, "waits_s": BURSTY, **source("samples", 2)},
            [("worker_startup", 20)],
        ),
        (
            {"use": {"executor": 0.04}, "operators": [READER, DECODER, PYTHON]},
            [("slow_transform", 8)],
        ),
        ({"use": {"pool": 0.03}, "runs_ahead": False}, [("too_little_prefetch", 20)]),
        ({"use": {"pool": 0.01}, "part": "hand_over"}, [("worker_overhead", 20)]),
        # Idle threads with no sign of storage, and a kernel that tells nothing, prove no cause.
        ({"use": {"pool": 0.01}}, [("dali_pipeline", 20)]),
        ({}, [("dali_pipeline", 20)]),
        (PARALLEL | source("samples", 2), [("dali_pipeline", 5)]),
        (
            PARALLEL | source("samples", 2) | {"use": {"source_workers": 0.07}, "cores": 2},
            [("cpu_limit", 20), ("slow_transform", 5)],
        ),
    ],
)
def test_the_cause_and_its_line(job, expected):
    report = judged(**job)

    assert [(each.cause, each.location.line) for each in report.findings] == expected


def test_more_threads_are_held_to_the_cores_and_a_faster_gpu_gains_nothing():
    report = judged(use={"pool": 0.08}, cores=4)

    assert report.plan[0].settings == {"num_threads": 4}
    assert report.plan[0].speedup == pytest.approx(0.04 / (0.09 / 4), abs=0.01)
    assert [change.speedup for change in report.predictions.changes] == [1]
    assert len(report.timeline) == STEPS


def test_a_generator_keeps_only_one_of_its_workers_busy():
    report = judged(**PARALLEL, **source("iterator", 4), use={"source_workers": 0.04})

    assert "1 worker: 100% busy" in report.findings[0].evidence[0]
    assert "batch=False, parallel=True" in report.plan[0].action
