"""Predictions, memory and Kafka advice for DataLoader jobs, on made-up evidence."""

import msgspec
import pytest

from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.events import UserSaid
from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.libraries.kafka import COUNT_PARTITIONS
from stoker.advisor.judging.fixes import within
from stoker.tools.evidence.job import JobEvidence, TreeSample
from support.jobs import causes

STEPS = 100
FRAMES = [
    ["/env/torch/utils/data/_utils/fetch.py", 1, "fetch"],
    ["/job/train.py", 9, "__iter__", True, "row = lookup(key)"],
    ["/env/torch/storage.py", 1, "_new_shared"],
    ["/job/train.py", 7, "__iter__", True, "with self.lock:"],
    ["/env/multiprocessing/synchronize.py", 1, "__enter__"],
    ["/job/train.py", 6, "__iter__", True, "data = open(path).read()"],
    ["/job/train.py", 8, "__iter__", True, "message = consumer.poll(1)"],
]
OWN, SHARING, LOCK, READ, POLL = [0, 1], [0, 2], [0, 3, 4], [0, 5], [0, 6]


def judged(wait_ms, model_ms, fetch, samples, trainer_cpu=None, kafka=False, idle=0, memory=None):
    """Two workers on two cores. `fetch` is a batch's ms in all, on its thread and on any thread."""
    wall_s, thread_s, process_s = (STEPS * ms / 1000 for ms in fetch)
    cpu = {"wall_s": wall_s, "thread_s": thread_s, "process_s": process_s, "queued_s": 0}
    process = {"host": "a", "frames": FRAMES if kafka else FRAMES[:-1]}
    worker = process | {"role": "worker", "forked": True}
    working = {
        "fetches": {"batches": STEPS, "seconds": wall_s, "cpu": cpu},
        "samples": [["fetch", *sample] for sample in samples],
    }
    workers = [worker | {"pid": 2 + n, "worker_id": n} | working for n in range(2)]
    workers += [worker | {"pid": 4 + n, "worker_id": 2 + n} for n in range(idle)]
    settings = {"num_workers": len(workers)}
    ledger = dict.fromkeys(("batches", "backwards", "steps"), STEPS) | {
        "loader": {"dataset": "Rows", "iterable": kafka or idle > 0, "settings": settings},
        "seconds": {"wait": STEPS * wait_ms / 1000, "backward": STEPS * model_ms / 1000},
        "window_unix_s": [0, 10],
        "worker_pids": [each["pid"] for each in workers],
    }
    trainer = process | {"role": "trainer", "pid": 1, "ledgers": [ledger]}
    trainer |= {"cpu_limits": {"machine_cores": 2}, "cpu": trainer_cpu or {}}
    evidence = {"recording": {"trainers": [trainer], "workers": workers}, "host": host(memory)}
    return judge(msgspec.convert(evidence, JobEvidence), "run")


def host(memory):
    """`memory` has each worker's resident and private MB, second by second."""
    if memory is None:
        return None
    look = dict.fromkeys(TreeSample.__struct_fields__) | {"unix_s": 0, "processes": 3, "cpu_s": 0}
    look |= {"machine_cpu_s": [], "stoker_cpu_s": 0, "available_memory_bytes": 10**10}
    processes = [
        {
            "pid": pid,
            "descriptor_limit": None,
            "samples": [[s, rss * 10**6, 0, uss * 10**6, 9] for s, (rss, uss) in enumerate(sizes)],
        }
        for pid, sizes in enumerate(memory, 2)
    ]
    return {"name": "a", "shm_total_bytes": None, "samples": [look], "processes": processes}


@pytest.mark.parametrize("process_ms", [3, 7], ids=["alone", "beside the probe's thread"])
def test_a_blocked_workers_cpu_time_counts_once(process_ms):
    report = judged(39, 6, (90, 3, process_ms), [(OWN, 3, 87)])

    [local] = [each for each in report.predictions.changes if "local disk" in each.change]
    assert (local.speedup, local.next_limit) == (pytest.approx(45 / 6.5, abs=0.01), "model")


def test_a_pools_cpu_time_still_counts():
    report = judged(28, 2, (60, 20, 40), [(OWN, 20, 20)])

    [local] = [each for each in report.predictions.changes if "local disk" in each.change]
    assert (local.speedup, local.next_limit) == (pytest.approx(30 / 21.25, abs=0.01), "CPU cores")


@pytest.mark.parametrize(
    ("queued_s", "sharing", "step_ms"), [(0, 0, 2.5), (0, 0.8, 2.1), (0.2, 0.8, 1.1)]
)
def test_without_workers_their_shared_memory_and_their_crowding_go(queued_s, sharing, step_ms):
    cpu = {"wall_s": 0.5, "thread_s": 0.2, "process_s": 0.2, "queued_s": queued_s}
    samples = [(OWN, 1 - sharing, 0), (SHARING, sharing, 0)]

    item = judged(3, 2, (0.5, 0.5, 0.5), samples, cpu).plan[0]

    assert item.settings == {"num_workers": 0}
    assert item.speedup == pytest.approx(5 / step_ms, abs=0.01)


@pytest.mark.parametrize(
    ("kafka", "stack", "idle", "expected"),
    [
        (False, OWN, 0, ["storage_latency"]),
        (True, POLL, 0, ["kafka_wait"]),
        (True, OWN, 0, ["storage_latency"]),
        (False, OWN, 2, ["too_few_shards", "storage_latency"]),
        (True, OWN, 2, ["too_few_partitions", "storage_latency"]),
    ],
)
def test_a_consumer_gets_no_advice_that_is_meant_for_files(kafka, stack, idle, expected):
    report = judged(39, 6, (90, 3, 3), [(stack, 3, 87)], kafka=kafka, idle=idle)

    said = str([report.findings, report.plan, report.predictions])
    assert causes(report) == expected
    assert (COUNT_PARTITIONS in report.plan) == (kafka and stack == OWN)
    for words in ("stoker storage", "as on a local disk"):
        assert (words in said) != kafka


@pytest.mark.parametrize(
    ("kafka", "mb_per_s", "leaks"), [(False, 10, True), (True, 10, False), (True, 30, True)]
)
def test_a_consumers_filling_queue_is_no_leak(kafka, mb_per_s, leaks):
    sizes = [(200 + s * mb_per_s, 20 + s * mb_per_s) for s in range(11)]

    report = judged(0, 10, (1, 1, 1), [], kafka=kafka, memory=[sizes, sizes])

    assert causes(report) == ["memory_growth"] * leaks


@pytest.mark.parametrize(("other_lives_s", "copies"), [(11, True), (10, False)])
def test_the_last_worker_to_end_has_copied_nothing(other_lives_s, copies):
    memory = [[(200, 20)] * 10 + [(200, 190)], [(200, 20)] * other_lives_s]

    assert causes(judged(0, 10, (1, 1, 1), [], memory=memory)) == ["memory_growth"] * copies


def test_removing_a_lock_is_advised_to_one_who_cannot_add_workers():
    [constraint] = constraints_of([UserSaid("We can't add more workers")])
    locked = judged(39, 6, (90, 3, 3), [(LOCK, 3, 87)])
    blocked = judged(39, 6, (90, 3, 3), [(OWN, 3, 87)])

    first = within(locked, constraint.subjects).plan[0]

    assert causes(locked) == ["contention"]
    assert first.action.startswith("Remove the lock at train.py:7")
    assert "More workers" in first.action
    assert [item.kind for item in within(blocked, constraint.subjects).ruled_out] == [
        "more_workers"
    ]


def test_workers_that_queue_for_a_lock_get_no_more_though_the_step_is_longer_than_that():
    report = judged(54, 6, (90, 3, 3), [(LOCK, 3, 87)])

    assert causes(report) == ["contention"]
    assert [item.action.split(" at ")[0] for item in report.plan] == ["Remove the lock"]


def test_a_plan_says_once_to_pack_the_samples():
    report = judged(39, 6, (90, 45, 45), [(READ, 45, 45)])

    assert {"slow_transform", "storage_latency"} <= set(causes(report))
    assert [item.kind for item in report.plan if "shards" in item.action] == ["pack_into_shards"]
