"""`stoker prove` on JAX jobs that never import torch."""

import sys

import pytest

from stoker.advisor.proving.diffs import make_diff
from support import jobs

pytest.importorskip("jax")

SOURCE = (jobs.JOBS / "jax_training.py").read_text()
CACHED = ("def gains", '@__import__("functools").cache\ndef gains')
# The scaling moves into the step, and a field that only a metric reads is gone.
MOVED = [
    (" / 255,", ","),
    ('batch["image"].reshape', '(batch["image"] / 255).reshape'),
    ('"spare": chosen', '"spare": 0'),
]


def prove(folder, style, *edits):
    text = SOURCE
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "train.py").write_text(SOURCE)
    (folder / "fix.patch").write_text(make_diff("train.py", SOURCE, text))
    words = ["prove", "fix.patch", "--json", "-", "--", sys.executable, "train.py", style]
    return jobs.read_report(jobs.stoker(*words, cwd=folder).stdout).proof


def test_steps_are_seen_after_jax_has_switched_its_check_for_nans(tmp_path):
    report = jobs.run(tmp_path, sys.executable, jobs.JOBS / "jax_training.py", "jit").report

    assert (report.verdict, report.findings[0].location.function) == ("input", "gains")


@pytest.mark.alone
def test_a_right_patch_is_proven_by_the_time_of_each_gradient(tmp_path):
    proof = prove(tmp_path, "scan", CACHED, *MOVED)

    assert (proof.result, proof.batches_compared) == ("improved", 160), proof.reason
    assert proof.fields == ["batch['image']", "batch['label']"]
    assert 15 <= proof.baseline_ms < 30  # two gradients share each batch's 30 ms


@pytest.mark.parametrize(
    ("style", "edit", "field"),
    [
        ("jit", ('batch["image"].reshape', 'batch["image"].astype("float16").reshape'), "image"),
        ("eager", ("chosen % 5", "chosen % 4"), "label"),
        ("pmap", ("chosen % 5", "chosen % 4"), "label"),
    ],
)
def test_a_wrong_patch_is_caught_inside_the_step_or_before_it(style, edit, field, tmp_path):
    proof = prove(tmp_path, style, CACHED, edit)

    assert (proof.result, proof.first_difference.field) == ("changes_data", f"batch[{field!r}]")
