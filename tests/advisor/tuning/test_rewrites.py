"""What the proposers write for real jobs, and that the rewritten jobs give the same bytes."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import TrialLimits
from stoker.advisor.proving.look import look
from stoker.advisor.proving.prover import Prover
from stoker.advisor.tuning import unwritten
from stoker.advisor.tuning.proposers import proposals
from stoker.advisor.tuning.study import Study
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox
from support import jobs

pytestmark = pytest.mark.long


@pytest.fixture
def study(tmp_path, tmp_path_factory):
    def study(*words, source=None):
        if source:
            (tmp_path / "train.py").write_text(source)
        else:
            shutil.copy(jobs.JOBS / "slow" / "many_faults.py", tmp_path / "train.py")
            subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
        command = Command([sys.executable, "train.py", *words], tmp_path)
        sandbox = Sandbox.choose(command, None, False, tmp_path_factory.mktemp("scratch"))
        prover = Prover(sandbox, TrialLimits(900))
        prover.launcher.shorten_epochs(0.5)
        job = JobProfile(look(sandbox, prover.launcher.limits, ""))
        found = Study(prover.launcher, Change(), job)
        changes = [each.change for each in proposals(found)]

        def verdict_of(added):
            [change] = [each for each in changes if added in each.diff(tmp_path)]
            return prover.check(change).verdict

        return SimpleNamespace(
            changes=changes, verdict_of=verdict_of, advice=unwritten.advice(found)
        )

    return study


@pytest.mark.parametrize(
    ("faults", "added"),
    [
        ("label", "+        labels = cached_labels()\n"),
        ("note", '+        archive = open_archive(FOLDER / "notes.tar", os.getpid())\n'),
        ("cube", ":2, :2].astype(np.float32) / 999).ravel()\n"),
        ("weights", "+        taps = window(12000).copy()\n"),
        ("rows", "torch.from_numpy(np.array([np.full(400"),
    ],
)
def test_the_fault_is_rewritten_with_the_same_bytes(faults, added, study):
    assert study(faults).verdict_of(added) == "identical"


def test_a_result_that_a_later_epoch_changes_is_not_cached(study):
    found = study("gained")

    assert found.changes == []
    assert "sum(self.gain" in found.advice.action


HEAD = "import gc, random, time, torch\ntorch.set_num_threads(1)\nmodel = torch.nn.Linear(4, 1)\n"
WAITING = f"""{HEAD}
class Remote(torch.utils.data.Dataset):
    def __init__(self):
        self.count = 64
    def __len__(self):
        return self.count
    def get(self, key):
        time.sleep(0.003)
        return torch.full((4,), float(key))
    def __getitem__(self, index):
        return self.get(index) * random.random()

for epoch in range(50):
    for batch in torch.utils.data.DataLoader(Remote(), 4, shuffle=True):
        model(batch).sum().backward()
"""
NO_LOADER = f"""{HEAD}
def batches():
    rows = torch.zeros(2, 4)
    while True:
        time.sleep(0.03)
        yield rows.add_(1)

stream = batches()
for step in range(999):
    batch = next(stream)
    model(batch).sum().backward()
    gc.collect()
"""


def test_reads_go_on_threads_or_into_a_cache_and_the_draws_keep_their_order(study):
    found = study(source=WAITING)

    assert found.verdict_of("pool.map(self._read, indices)") == "identical"
    assert found.verdict_of("self._cache.get(index, lambda: self.get(index))") == "identical"


def test_a_loop_without_a_loader_prefetches_copies_and_drops_its_collections(study):
    found = study(source=NO_LOADER)

    assert found.verdict_of("+stream = prefetched(map(copy.deepcopy, batches()))") == "identical"
    assert found.verdict_of("-    gc.collect()") == "identical"


JITTERED = f"""{HEAD}
def summed(scale, count):
    total = sum(scale * n for n in range(count))
    return total

def jittered():
    strength = random.random()
    scale = 1 + strength
    return torch.full((2, 4), summed(scale, 400_000))

def train(batch):
    model(batch).sum().backward()

for step in range(999):
    train(jittered())
"""


def test_work_on_a_callers_draw_is_not_to_be_stored(study):
    action = study(source=JITTERED).advice.action

    assert "sum(scale" in action
    assert "must not be cached" in action


PIXELS = f"""{HEAD}
def painted(key):
    canvas = torch.zeros(4)
    for pixel in range(1000):
        canvas[pixel % 4] += key
    return canvas

class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return painted(index) * random.random()

for epoch in range(50):
    for batch in torch.utils.data.DataLoader(Pictures(), 4, shuffle=True):
        model(batch).sum().backward()
"""


def test_a_loop_over_pixels_is_named_and_cached_by_a_data_set_with_no_constructor(study):
    found = study(source=PIXELS)

    assert "a Python loop over single values" in found.advice.action
    assert found.verdict_of("self._cache.get(index, lambda: painted(index))") == "identical"


NESTED = f"""{HEAD}import numpy as np
def main():
    np.savez_compressed("rows.npz", x=np.arange(400_000, dtype=np.float32).reshape(-1, 4))
    archive = np.load("rows.npz")

    def collate(indices):
        rows = archive["x"][indices[0] : indices[0] + 2]
        rows += random.random()
        return torch.from_numpy(rows)

    for batch in torch.utils.data.DataLoader(list(range(9)) * 999, collate_fn=collate):
        model(batch).sum().backward()

main()
"""


def test_a_nested_function_keeps_its_result_and_copies_only_the_slice_that_it_edits(study):
    added = "+        rows = cached_x()[indices[0] : indices[0] + 2].copy()\n"
    assert study(source=NESTED).verdict_of(added) == "identical"


REOPENED = f"""{HEAD}import contextlib, sqlite3
with sqlite3.connect("rows.db") as made:
    made.execute("create table if not exists t as with recursive n(i) as "
                 "(select 1 union all select i + 1 from n limit 20000) select i from n")

def row(index):
    with contextlib.closing(sqlite3.connect("rows.db")) as table:
        value = list(map(list, table.execute("select i from t")))[index % 3]
    value[0] += 1
    return torch.full((2, 4), float(value[0]))

for step in range(999):
    model(row(step)).sum().backward()
"""


def test_a_read_takes_its_with_block_into_the_cache_or_keeps_the_connection(study):
    found = study(source=REOPENED)

    assert found.verdict_of("value = copy.deepcopy(cached_list()[index % 3])") == "identical"
    assert found.verdict_of('+    table = open_connect("rows.db", os.getpid())') == "identical"


DATACLASS = f"""{HEAD}import dataclasses
@dataclasses.dataclass
class Keys:
    count: int
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        keys = sorted(map(str, range(self.count * 20)))
        return torch.full((4,), float(keys[index]))

for batch in torch.utils.data.DataLoader(Keys(999), 4):
    model(batch).sum().backward()
"""


@pytest.mark.thorough
def test_a_dataclass_keeps_its_result_although_it_has_no_hash(study):
    assert study(source=DATACLASS).verdict_of("@functools.cached_property") == "identical"
