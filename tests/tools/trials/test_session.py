"""Orders are carried out on real jobs."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from stoker.advisor.tuning.worker_samples import judge_samples
from stoker.tools.evidence.processes import LoaderRecord, LoaderSettings
from stoker.tools.evidence.trials import Target, TrialRequest
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox
from stoker.tools.trials.session import Patience, Session
from support import jobs

LOOP = """
    loader = DataLoader(Data(), batch_size=4)  # loader
    while True:
        for batch in loader:
            step(batch[0])
"""
RECORDS = """
    with open("records", "wb") as file:
        file.write(b"".join(bytes([number]) * 20_000 for number in range(200)))

    class Data(Slow):
        file = OPENED
        def __len__(self):
            return 200
        def __getitem__(self, index):
            self.file = self.file or open("records", "rb")
            self.file.seek(index * 20_000)
            noise = __import__("numpy").random.default_rng().random(4, dtype="float32")
            return torch.tensor(noise) + self.file.read(1)[0], index
"""
STREAM = """
    class Data(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            mine, count = (worker.id, worker.num_workers) if worker else (0, 1)
            for index in INDICES:
                yield torch.rand(4), index
"""


@contextmanager
def session_of(folder, body, patience_s=60, isolation=None):
    path = jobs.write_job(folder, body)
    target = Target(
        built_at=[(str(path), jobs.line_of(path, "# loader"))], dataset="Data", trains=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        command = Command([sys.executable, "train.py", str(folder)], folder)
        sandbox = Sandbox.choose(command, isolation, False, Path(scratch))
        with Session(sandbox, target, 1, Patience(120, patience_s), 0, lambda: None) as session:
            yield session


def processes_of(folder):
    """Orphans too. A zombie has no command line."""
    everyone = psutil.process_iter(["cmdline"])
    return [each for each in everyone if str(folder) in (each.info["cmdline"] or ())]


def steps(workers, timed=12, kind="steps"):
    settings = {"num_workers": workers}
    return TrialRequest(
        kind=kind, settings=settings, timed=timed, forks=workers > 0, reads_in_trainer=not workers
    )


def check(session, iterable=False):
    order = TrialRequest(
        kind="samples", settings={"num_workers": 3}, timed=40, seconds=2, forks=True
    )
    loader = LoaderRecord(dataset="Data", iterable=iterable, settings=LoaderSettings(num_workers=0))
    return judge_samples(session.carry_out(order), loader)


@pytest.mark.parametrize("isolation", ["overlay", "landlock"])
def test_one_launch_tries_many_settings_and_keeps_every_epoch_whole(isolation, tmp_path):
    body = """
    class Data(Slow):
        def __getitem__(self, index):
            return {"rows": super().__getitem__(index) + 1}

    loader = DataLoader(Data(28, 0.01), batch_size=4)  # loader
    while True:
        count = 0
        for count, batch in enumerate(loader, 1):
            rows = batch.pop("rows")
            assert rows.min() > 0
            step(rows)
            rows.zero_()
        assert count == 7
    """
    with session_of(tmp_path, body, isolation=isolation) as session:
        orders = [steps(3), steps(1), steps(2, 30, "replay"), steps(0)]
        outcomes = [session.carry_out(order) for order in orders]
        assert processes_of(tmp_path)

    assert [outcome.status for outcome in outcomes] == ["done"] * 4
    assert session.launches == 1
    answers = [outcome.answers[0] for outcome in outcomes]
    assert [len(answer.worker_pids) for answer in answers] == [3, 1, 2, 0]
    # Four batches were made for the replay, and as many were prefetched.
    assert answers[2].drawn_batches - answers[1].drawn_batches <= 8
    assert not processes_of(tmp_path)


def test_a_file_opened_on_first_use_is_not_handed_to_workers_by_an_earlier_trial(tmp_path):
    with session_of(tmp_path, RECORDS.replace("OPENED", "None") + LOOP) as session:
        caches = session.carry_out(TrialRequest(kind="caches", timed=2, reads_in_trainer=True))

        assert caches.answers[0].warm.wall_s > 0
        assert check(session)[:2] == ("verified", "")


@pytest.mark.parametrize(
    ("dataset", "status", "why"),
    [
        (
            RECORDS.replace("OPENED", 'open("records", "rb")'),
            "failed",
            "records through one handle",
        ),
        (
            """
    class Data(Slow):
        own = __import__("random").Random(0)
        def __getitem__(self, index):
            return torch.full((4,), index + self.own.random()), index
            """,
            "failed",
            "repeat each other, or the last epoch",
        ),
        (STREAM.replace("INDICES", "range(100)"), "failed", "Workers yield the same"),
        (STREAM.replace("INDICES", "range(mine, 10**9, count)"), "verified", ""),
        (STREAM.replace("INDICES", "torch.randperm(300)[mine::count]"), "failed", "same samples"),
        (STREAM.replace("INDICES", "iter(lambda: os.urandom(8), None)"), "unknown", "too long"),
        (
            STREAM.replace("INDICES", "range(100 // count * mine, 100 // count * (mine + 1))"),
            "failed",
            "99 samples, not 100",
        ),
    ],
    ids=[
        "shared handle",
        "own generator",
        "unsharded",
        "sharded",
        "shuffled first",
        "random",
        "drops the remainder",
    ],
)
def test_more_workers_must_give_the_same_samples(dataset, status, why, tmp_path):
    with session_of(tmp_path, dataset + LOOP) as session:
        found = check(session, "IterableDataset" in dataset)

    assert (found.status, why in found.why) == (status, True), found


@pytest.mark.parametrize(
    ("fault", "status"), [("time.sleep(1000)", "hung"), ("raise MemoryError", "out_of_memory")]
)
def test_a_trial_that_breaks_is_a_result_and_leaves_no_process(fault, status, tmp_path):
    dataset = f"""
    class Data(Slow):
        def __getitem__(self, index):
            if index == 30:
                {fault}
            return torch.ones(4), index
    """
    with session_of(tmp_path, dataset + LOOP, patience_s=3 if status == "hung" else 60) as session:
        outcome = session.carry_out(steps(2))

        assert outcome.status == status
        assert not processes_of(tmp_path)


@pytest.mark.parametrize(
    "loop",
    [
        """
    loaders = []
    for count in (8, 40):
        loaders.append(DataLoader(Data(count), batch_size=4))  # loader
    next(iter(loaders[0]))
    while True:
        for batch in loaders[1]:
            step(batch)
        """,
        """
    for count in range(100, 8, -8):
        for batch in DataLoader(Data(count // 4), batch_size=4):  # loader
            assert batch.max() < count // 4
            step(batch)
        """,
        """
    loader = DataLoader(Data(), batch_size=4)  # loader
    while True:
        step(next(iter(loader)))
        """,
    ],
    ids=["a peek at another", "rebuilt and shorter", "a pass for each step"],
)
def test_the_training_loader_is_timed_however_the_job_draws_from_it(loop, tmp_path):
    body = "\n    class Data(Slow): pass" + loop
    with session_of(tmp_path, body) as session:
        outcome = session.carry_out(steps(1))

    assert outcome.status == "done"
    assert sum(step.rest_s is not None for step in outcome.answers[0].steps) >= 10


def test_what_happens_between_epochs_is_seen_without_the_loader_running_out(tmp_path):
    body = """
    class Data(Slow): pass
    loader = DataLoader(Data(), batch_size=4)  # loader
    for loader.dataset.epoch in range(100):
        for _, batch in zip(range(4), loader):
            step(batch)
        time.sleep(0.3)
    """
    with session_of(tmp_path, body) as session:
        [answer] = session.carry_out(steps(1)).answers

    assert answer.changes_dataset
    assert max(answer.between_passes_s) > 0.2 > min(step.rest_s or 1 for step in answer.steps)
