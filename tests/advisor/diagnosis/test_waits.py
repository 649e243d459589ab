"""Real jobs that wait for something other than storage."""

import pytest

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stages import is_at_lock, wait_in
from stoker.advisor.diagnosis.step_model import step_with_workers_s, step_without_workers_s
from stoker.advisor.report import saved
from stoker.tools.evidence.stacks import Frame
from support import jobs

JOB = """
import hashlib, multiprocessing, subprocess
from concurrent.futures import ThreadPoolExecutor

def work(_):
    return hashlib.pbkdf2_hmac("sha256", b"a", b"b", 60_000)

class Samples(Slow):
    def __getitem__(self, index):
        {fetch}  # culprit
        return torch.ones(4)

shared = {shared}
for batch in DataLoader(Samples(120), batch_size=2, num_workers={workers}):
    step(batch)
"""
COMPUTING_PROGRAM = "subprocess.run(['sh', '-c', 'head -c 8000000 /dev/zero | md5sum >/dev/null'])"
COMPUTING_POOL = "list(ThreadPoolExecutor(1).map(work, [0]))"


def diagnosed(folder, cause, fetch, workers, shared=None):
    """Returns the report, whose finding of that cause is at the fetch's line."""
    report = jobs.run_job(folder, JOB.format(fetch=fetch, workers=workers, shared=shared)).report
    assert jobs.finding(report, cause).location.line == jobs.line_of(folder / "train.py", "culprit")
    return report


def advised_workers(report):
    return max(item.settings.get("num_workers", 0) for item in report.plan)


@pytest.mark.parametrize(
    ("shared", "fetch"),
    [
        ("multiprocessing.Lock()", "with shared: work(0)"),
        ("multiprocessing.Manager().list(range(10**6))", "shared.count(index)"),
    ],
    ids=["lock", "manager"],
)
def test_what_all_workers_queue_for_gets_no_more_workers(shared, fetch, tmp_path):
    report = diagnosed(tmp_path, "contention", fetch, 3, shared)

    assert not {"storage_latency", "too_few_workers"} & set(jobs.causes(report))
    assert advised_workers(report) <= 3
    assert report.predictions is None


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.parametrize("workers", [0, 1, 6])
@pytest.mark.parametrize("fetch", [COMPUTING_PROGRAM, COMPUTING_POOL], ids=["program", "pool"])
def test_waiting_for_a_helper_that_computes_is_not_storage(fetch, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "STOKER", ["taskset", "--cpu-list", "0,1", *jobs.STOKER])

    report = diagnosed(tmp_path, "slow_transform", fetch, workers)

    assert "storage_latency" not in jobs.causes(report)
    assert advised_workers(report) <= 2
    assert ("too_many_workers" in jobs.causes(report)) == (workers == 6)
    assert fetch == COMPUTING_POOL or "thread_oversubscription" not in jobs.causes(report)


@pytest.mark.long
@pytest.mark.parametrize(
    "fetch",
    ["subprocess.run(['sleep', '0.04'])", "list(ThreadPoolExecutor(1).map(time.sleep, [0.04]))"],
    ids=["program", "pool"],
)
def test_waiting_for_a_helper_that_waits_is_storage(fetch, tmp_path):
    assert advised_workers(diagnosed(tmp_path, "storage_latency", fetch, 2)) > 2


@pytest.mark.long
@pytest.mark.alone
def test_a_librarys_threads_in_the_training_process_are_not_storage(tmp_path):
    texts = "[f'word {index} ' * 4000] * 4"
    tokenizer = "tokenizers.Tokenizer(tokenizers.models.BPE({'w': 0}, []))"
    job = JOB.format(fetch=f"shared.encode_batch({texts})", workers=0, shared=tokenizer)

    report = jobs.run_job(tmp_path, f"import tokenizers{job}").report

    assert "slow_transform" in jobs.causes(report)
    assert "storage_latency" not in jobs.causes(report)


FILLED_QUEUE = """
import hashlib, queue, threading

def fill(rows):
    while True:
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)
        rows.put(torch.ones(4))

class Rows(IterableDataset):
    def __iter__(self):
        rows = queue.Queue(2)
        threading.Thread(target=fill, args=[rows], daemon=True).start()
        for _ in range(100):
            yield rows.get()  # culprit

for batch in {loader}:
    step(batch)
"""


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.parametrize(
    ("loader", "line", "said"),
    [("DataLoader(Rows())", "culprit", "fills"), ("Rows()", "pbkdf2", "fill takes")],
)
def test_a_queue_is_blamed_on_what_fills_it(loader, line, said, tmp_path):
    report = jobs.run_job(tmp_path, FILLED_QUEUE.format(loader=loader)).report

    finding = jobs.finding(report, "slow_transform")
    assert finding.location.line == jobs.line_of(tmp_path / "train.py", line)
    assert said in finding.summary
    assert "storage_latency" not in jobs.causes(report)


def test_collation_that_waits_gets_more_workers(tmp_path):
    job = """
    def collate(rows):
        time.sleep(0.06)
        return torch.stack(rows)

    for batch in DataLoader(Slow(30, seconds=0), num_workers=1, collate_fn=collate):
        step(batch)
    """

    assert advised_workers(jobs.run_job(tmp_path, job).report) > 2


@pytest.mark.parametrize("samples", [1000, 4], ids=["dropped passes", "one batch a pass"])
def test_a_new_iterator_for_each_batch_is_told_from_short_epochs(samples, tmp_path):
    job = f"""
    loader = DataLoader(Slow({samples}, seconds=0), batch_size=4, num_workers=1)
    for _ in range(20):
        for batch in [next(iter(loader))] if len(loader) > 1 else loader:
            step(batch)
    """

    report = jobs.run_job(tmp_path, job).report

    assert "worker_startup" in jobs.causes(report)
    assert any("one iterator" in item.action for item in report.plan) == (samples == 1000)
    assert any("persistent_workers" in item.settings for item in report.plan) == (samples == 4)


def test_a_sleep_is_called_one(tmp_path):
    report = diagnosed(tmp_path, "storage_latency", "time.sleep(0.01)", 0)

    assert jobs.finding(report, "storage_latency").summary.startswith("Sleeping in")
    assert any("shorten the sleep" in item.action for item in report.plan)


@pytest.mark.parametrize(
    ("line", "callees", "wait"),
    [
        ("os.system(command)", [], "program"),
        ("frame = self.ffmpeg.stdout.read(size)", [], "program"),
        (
            "audio = whisper.load_audio(path)",
            ["whisper/audio.py:load", "subprocess.py:run"],
            "program",
        ),
        ("fcntl.flock(file, fcntl.LOCK_EX)", [], "lock"),
        ("with FileLock(path):", ["filelock/_api.py:acquire"], "lock"),
        ("ids = tokenizer.encode_batch(texts)", [], "pool"),
        ("ids = tokenizer(texts)", ["transformers/tokenization_utils_base.py:__call__"], "pool"),
        ("content = file.read()", [], None),
        ("self.ready.wait()", ["multiprocessing/synchronize.py:wait"], None),
        ("self.pool.acquire()", ["psycopg_pool/pool.py:getconn"], None),
        (
            "self.queue.get()",
            ["multiprocessing/queues.py:get", "multiprocessing/synchronize.py:__enter__"],
            "producer",
        ),
        ("next(self.stream)", ["client/stream.py:__next__", "queue.py:get"], None),
    ],
)
def test_what_a_stack_waits_for(line, callees, wait):
    frames = [Frame(f"/lib/{file}", 1, name) for file, name in (c.split(":") for c in callees)]

    assert wait_in((Frame("/job/train.py", 1, "__getitem__", True, line), *frames)) == wait


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("with self._lock:", True),
        ("with H5_LOCK:  # h5py is not thread-safe", True),
        ("with self.readLock:", True),
        ("mutex.acquire()", True),
        ("with block:", False),
        ("with open(lock_path) as file:", False),
        ("with lock: rows = file.read()", False),
    ],
)
def test_a_threads_lock_is_told_by_its_line(line, expected):
    assert is_at_lock((Frame("/job/train.py", 1, "read", True, line),)) == expected


def test_no_worker_count_is_predicted_to_win_the_samplers_time(tmp_path):
    body = """
    def indices():
        for index in range(160):
            time.sleep(0.01)
            yield index

    for batch in DataLoader(Slow(seconds=0), 4, sampler=indices(), num_workers=1):
        step(batch)
    """
    report = jobs.run_job(tmp_path, body).report
    job = JobProfile(saved.read_evidence(saved.runs_folder() / report.id))

    assert step_without_workers_s(job.pipeline, job.cores) > 0.035
    assert step_with_workers_s(job.pipeline, job.cores, 4) > 0.035
