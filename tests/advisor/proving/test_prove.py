"""`stoker prove` as its user runs it. The jobs sleep, so that their gains hold under load."""

import subprocess
import sys

import pytest

from stoker.advisor.proving.diffs import make_diff
from support import gpu_jobs, jobs

pytestmark = pytest.mark.long

TRAIN = """\
import os, sys, time
import torch
from reading import read
torch.set_num_threads(1)
if "--ranks" in sys.argv:
    torch.distributed.init_process_group("gloo")

class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return read(index)

model = torch.nn.Conv2d(3, 1, 16)
if "--ranks" in sys.argv:
    model = torch.nn.parallel.DistributedDataParallel(model)
loader = torch.utils.data.DataLoader(Pictures(), batch_size=4, shuffle=True)
for epoch in range(2):
    for images in loader:
        time.sleep(0.01)
        model(images).mean().backward()
open("done", "w").close()
"""
# As on a busy machine, Gloo's threads let go of the last collective only when Python is ending.
LATE_GLOO = """\
cpus = sorted(os.sched_getaffinity(0))
for task in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(task, {cpus[torch.distributed.get_rank() % len(cpus)]})
    if "gloo_run" in open(f"/proc/self/task/{task}/comm").read():
        os.sched_setscheduler(task, os.SCHED_IDLE, os.sched_param(0))
torch.distributed.all_reduce(torch.ones(1))
"""
READING = """\
import sys, time
import torch

def read(index):
    time.sleep(0 if "--fast" in sys.argv else 0.01)
    return torch.linspace(0, index + 1, 768).reshape(3, 16, 16)
"""
FASTER = READING.replace("else 0.01", "else 0")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    for name, text in {"train.py": TRAIN, "reading.py": READING, "unused.py": "A = 1\n"}.items():
        (tmp_path / "job" / name).write_text(text)
    return tmp_path / "job"


def prove(folder, *words, command=(sys.executable, "train.py"), **more):
    before = jobs.contents(folder)
    result = jobs.stoker("prove", *words, "--json", "-", "--", *command, cwd=folder, **more)
    assert result.stdout, result.stderr
    assert jobs.contents(folder) == before
    return result.returncode, jobs.read_report(result.stdout)


def patch(old, new, name="reading.py"):
    return {"input": make_diff(name, old, new)}


def test_a_right_patch_is_proven_under_landlock_and_then_applied(folder):
    page = folder.parent / "proof.md"

    status, report = prove(
        folder, "-", "--isolation", "landlock", "--markdown", page, **patch(READING, FASTER)
    )

    proof = report.proof
    assert (status, proof.result, proof.data) == (0, "improved", "identical"), report.failures
    assert (proof.batches_compared, proof.epochs_compared, proof.fields) == (32, 2, ["images"])
    assert proof.speedup_interval[0] < proof.speedup < proof.speedup_interval[1]
    assert 2 < proof.speedup < 5.5
    assert "+    time.sleep(0 if" in page.read_text()
    assert jobs.stoker("apply", "last").returncode == 0
    assert (folder / "reading.py").read_text() == FASTER


@pytest.mark.parametrize("isolation", ["overlay", "landlock", "none"])
def test_a_wrong_patch_is_caught_with_its_pictures(isolation, folder):
    page, wrong = folder.parent / "proof.html", FASTER.replace("index + 1", "index + 2")

    status, report = prove(
        folder, "-", "--isolation", isolation, "--html", page, **patch(READING, wrong)
    )

    found = report.proof.first_difference
    assert (status, report.proof.result, report.plan) == (1, "changes_data", [])
    assert (found.step, found.field, found.samples, report.proof.launches) == (1, "images", 4, 3)
    assert page.read_text().count('<img src="data:image/png') == 2
    assert "gave no diff" in jobs.stoker("apply", "last").stderr


@pytest.mark.parametrize("isolation", ["overlay", "landlock", "none"])
def test_a_patch_that_is_never_loaded_proves_nothing(isolation, folder):
    diff = make_diff("reading.py", READING, FASTER) + make_diff("unused.py", "A = 1\n", "A = 2\n")

    status, report = prove(folder, "-", "--isolation", isolation, input=diff)

    assert (status, report.proof.result) == (1, "failed")
    assert "never loaded unused.py" in report.proof.reason


def test_a_patch_that_breaks_the_job_fails_with_its_error(folder):
    _, report = prove(folder, "-", **patch(READING, READING.replace("768", "767")))

    assert report.proof.result == "failed"
    assert "RuntimeError: shape" in report.proof.reason


def test_the_working_tree_is_proven_against_a_revision_on_two_ranks(folder):
    (folder / "train.py").write_text(TRAIN + LATE_GLOO)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Slow"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    (folder / "reading.py").write_text(FASTER)
    (folder / "unused.py").write_text("A = 2\n")
    command = [sys.executable, *gpu_jobs.TWO_RANKS.split(), "train.py", "--ranks"]

    status, report = prove(folder, "--against", "HEAD", command=command)

    assert (status, report.proof.data) == (0, "identical"), report.failures
    assert "The job was not seen to load unused.py." in report.gaps


def test_a_rank_that_dies_without_an_exception_is_named_with_its_signal(folder):
    command = [sys.executable, *gpu_jobs.TWO_RANKS.split(), "train.py", "--ranks"]
    dying = 'import os, time\nos.abort() if os.environ["RANK"] == "1" else time.sleep(60)\n'
    (folder / "train.py").write_text(dying + TRAIN)

    _, report = prove(folder, "-", command=command, **patch(READING, FASTER))

    assert report.proof.reason == "The job as it is failed: Rank 1 got a signal: Aborted."


def test_added_words_give_a_command_to_paste_and_too_small_a_budget_names_a_larger(folder):
    status, report = prove(folder, "--with", "--fast")
    _, hurried = prove(folder, "--with", "--fast", "--budget", "1")

    assert (status, report.plan[0].command) == (0, f"{sys.executable} train.py --fast")
    assert hurried.proof.result == "inconclusive"
    assert "--budget 60 would do" in hurried.proof.reason


@pytest.mark.sleeps
def test_loading_that_the_gpu_hides_gains_nothing(tmp_path):
    source = (gpu_jobs.FOLDER / "hidden_wait.py").read_text().replace("Batches(150", "Batches(50")
    (tmp_path / "train.py").write_text(source)
    faster = patch(source, source.replace("load_ms=20", "load_ms=0"), "train.py")

    status, report = prove(tmp_path, "-", env=gpu_jobs.SIMULATED, **faster)

    assert (status, report.proof.result, report.proof.data) == (1, "no_gain", "identical")
    assert report.proof.baseline_ms == pytest.approx(45, rel=0.05)
