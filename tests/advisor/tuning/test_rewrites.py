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
def jittered():
    strength = random.random()
    scale = 1 + strength
    total = sum(scale * n for n in range(400_000))
    return torch.full((2, 4), total)

for step in range(999):
    batch = jittered()
    model(batch).sum().backward()
"""


def test_work_on_an_earlier_draw_is_not_to_be_stored(study):
    assert "must not be cached" in study(source=JITTERED).advice.action
