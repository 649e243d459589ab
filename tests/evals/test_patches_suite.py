import ast
import subprocess
import sys

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.tuning import Proof
from stoker.evals.suite import Options
from stoker.evals.suites import patches
from stoker.evals.suites.jobs import Timing

TASKS = patches.tasks()
UNWATCHED = patches.Unwatched(Timing(0, 40, samples=[1, 2]), Timing(0, 10, samples=[1, 2]))


def test_a_third_of_the_jobs_are_held_out_and_quick_uses_none_of_them():
    cases = patches.load(Options()).cases
    assert len(cases) == 3 * len({task.source for task in TASKS.values()}) == 66
    assert sum(case.split == "held_out" for case in cases) == 24
    assert [case.split for case in cases if case.quick] == ["tuning", "tuning"]


@pytest.mark.parametrize("version", ["right", "wrong"])
def test_each_patch_applies_and_gives_the_job_that_is_timed(version, tmp_path):
    for name, task in TASKS.items():
        folder = task.job("plain").write(tmp_path / name)
        subprocess.run(
            ["git", "apply"], input=task.patch(version), text=True, cwd=folder, check=True
        )
        for file, text in task.job(version).files.items():
            assert (folder / file).read_text() == text
            ast.parse(text)


@pytest.mark.long
def test_seeds_for_each_batch_tell_other_draws_from_other_data(tmp_path):
    task, context = TASKS["objects"], Context()
    jobs = {"plain": task.job("right"), "workers": task.job("right"), "wrong": task.job("wrong")}
    (data := tmp_path / "data").mkdir()
    subprocess.run([sys.executable, "-c", task.make_data], cwd=data, check=True)
    for name, job in jobs.items():
        (job.write(tmp_path / name) / "data").symlink_to(data)
    script = tmp_path / "workers" / "train.py"
    settings = "shuffle=True, num_workers=1, persistent_workers=True"
    script.write_text(script.read_text().replace("shuffle=True", settings))

    def agrees(name):
        folders = (tmp_path / "plain", tmp_path / name)
        return patches.agree_when_seeded(jobs["plain"], folders, context)

    assert (agrees("workers"), agrees("wrong")) == (True, False)


def test_a_claim_is_held_against_the_unwatched_gain():
    outcome = patches.score_right(Proof(result="improved", speedup=5), UNWATCHED, "")
    assert outcome.checks == {"right_proven": True}
    assert outcome.figures["claim_error_share"] == 0.25


@pytest.mark.parametrize(
    ("result", "held"),
    [("changes_data", [True, True]), ("no_gain", [True, False]), ("improved", [False, False])],
)
def test_refusing_a_wrong_patch_is_counted_apart_from_finding_its_change(result, held):
    assert list(patches.score_wrong(Proof(result=result), "").checks.values()) == held


@pytest.mark.parametrize(
    ("tuned", "failed"),
    [
        ([Timing(0, 18, samples=[1, 2])], set()),
        ([Timing(0, 20, samples=[1, 2])], {"gain"}),
        ([Timing(0, 10, samples=[1])], {"same_data", "no_harm"}),
        ([], {"same_data", "gain", "no_harm"}),
        (None, {"proven_diff", "same_data", "gain"}),
    ],
)
def test_a_tuning_needs_the_same_data_and_most_of_the_saved_time(tuned, failed):
    checks = patches.score_tuning(UNWATCHED, tuned is not None, tuned, "").checks
    assert {name for name, held in checks.items() if not held} == failed
