"""The verdict on a change's data, from real launches of small jobs."""

import sys
from contextlib import contextmanager

import pytest

from stoker.advisor.proving.change import Change
from stoker.advisor.proving.launcher import TrialLimits
from stoker.advisor.proving.prover import Prover
from stoker.advisor.proving.same_data import other_loss
from stoker.tools.job.command import Command
from stoker.tools.trials.sandbox import Sandbox
from support import jobs

pytestmark = pytest.mark.long

AUGMENTED = (jobs.JOBS / "slow" / "augmented.py").read_text()
FLIP = "        if random.random() < 0.5:\n            image = image.flip(-1)\n"
JITTER = "        image = image * random.uniform(0.8, 1.2)\n"
WORKERS = ("shuffle=True", "shuffle=True, num_workers=2, persistent_workers=True")
MODEL_CALL = "            scores = model(batch)\n"
BATCHED = '            batch["image"] *= torch.empty({}, 1, 1, 1).uniform_({})\n' + MODEL_CALL
RARE = (JITTER, JITTER + "        image[2, 9, 9] += index == 77\n")
CACHED = ("    def __getitem__", "    @__import__('functools').cache\n    def __getitem__")


@contextmanager
def checker(factory, source):
    folder = factory.mktemp("job")
    (folder / "train.py").write_text(source)
    command = Command([sys.executable, "train.py"], folder)
    sandbox = Sandbox.choose(command, None, False, factory.mktemp("scratch"))
    prover = Prover(sandbox, TrialLimits(900))

    def check(*edits):
        text = source
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        return prover.check(Change("patched", {folder / "train.py": text.encode()}))

    check.prover = prover
    yield check


@pytest.fixture(scope="module")
def augmented(tmp_path_factory):
    with checker(tmp_path_factory, AUGMENTED) as check:
        yield check


@pytest.mark.parametrize(
    ("edits", "verdict", "differs_by"),
    [
        (
            [(', "spare": index', ""), ('(scores.argmax(1) == batch["spare"]).sum()', "")],
            "identical",
            [],
        ),
        (
            [
                (".float() / 255", ".float()"),
                ('batch["image"].flat', '(batch["image"] / 255).flat'),
            ],
            "equivalent",
            ["rounding"],
        ),
        ([WORKERS], "equivalent", ["draws"]),
        (
            [(JITTER, ""), (MODEL_CALL, BATCHED.format('len(batch["label"])', "0.8, 1.2"))],
            "equivalent",
            ["distribution"],
        ),
    ],
    ids=["an unused field", "work moved into the model", "workers", "other draws"],
)
def test_a_right_change_keeps_the_data(edits, verdict, differs_by, augmented):
    found = augmented(*edits)

    assert (found.verdict, found.differs_by, found.steps) == (verdict, differs_by, 84), found.reason


@pytest.mark.parametrize(
    ("edits", "why"),
    [
        ([(".float() / 255", ".half().div(255).float()")], "by about 0.0"),
        ([RARE], "1 of 8 samples"),
        ([("flip(-1)", "flip(-2)")], "the same values in other places"),
        ([RARE, WORKERS], "1 of 8 samples"),
        ([("index % 3 / 2", "1.0")], "batch['weight']"),
        ([CACHED], "It repeats a sample of step"),
        ([("shuffle=True", "shuffle=False")], "shuffled far less"),
        ([("shuffle=True", "shuffle=True, drop_last=True")], "batch['"),
        (
            [("        for batch", "        torch.manual_seed(1)\n        for batch")],
            "Whole batches",
        ),
        (
            [("True)", "True, num_workers=2, worker_init_fn=lambda _: random.seed(0))")],
            "the same random numbers",
        ),
        (
            [(JITTER, ""), (MODEL_CALL, BATCHED.format('len(batch["label"])', "0.9, 1.1"))],
            "more than the job's own random draws",
        ),
        (
            [(JITTER, ""), (MODEL_CALL, BATCHED.format(1, "0.8, 1.2"))],
            "more than the job's own random draws",
        ),
    ],
    ids=[
        "float16",
        "one value that the model does not read",
        "another flip",
        "that value under other draws",
        "weights",
        "a frozen augmentation",
        "no shuffle",
        "the last batch",
        "one shuffle for all epochs",
        "workers with one seed",
        "a weaker augmentation",
        "one draw for a batch",
    ],
)
def test_a_wrong_change_is_different(edits, why, augmented):
    found = augmented(*edits)

    assert found.verdict == "different"
    assert why in f"{found.reason} {found.difference.detail}"


def test_what_is_random_whatever_the_seed_is_learned_from_the_baseline(tmp_path_factory):
    source = AUGMENTED.replace("random.uniform", "random.SystemRandom().uniform")
    with checker(tmp_path_factory, source) as check:
        same, other = check((', "spare": index', ', "spare": 0')), check(("% 10", "% 9"))

    assert (same.verdict, same.differs_by) == ("equivalent", ["distribution"])
    assert (other.verdict, other.difference.field) == ("different", "batch['label']")


def test_a_long_epoch_is_cut_and_its_samples_are_drawn_again(tmp_path_factory):
    source = AUGMENTED.replace("return COUNT", "return 400_003").replace(
        "[index]", "[index % COUNT]"
    )
    with checker(tmp_path_factory, source) as check:
        check.prover.launcher.shorten_epochs(0.5)
        frozen, shorter = check(CACHED), check(("True)", "True, drop_last=True)"))

    cut = check.prover.launcher.cut_after[0]
    assert (frozen.verdict, frozen.difference.step) == ("different", cut + 1)
    assert shorter.reason == "An epoch has 50000 batches, not 50001."


NO_LOADER = """\
import torch
weights = torch.zeros(4, requires_grad=True)
rows, targets = torch.arange(800.0).reshape(200, 4), torch.arange(200.0)
for epoch in range(2):
    order = torch.randperm(200)
    for chosen in order.split(4):
        (rows[chosen] @ weights - targets[chosen]).square().mean().backward()
"""


def test_another_shuffle_is_told_from_a_worse_one_without_a_loader_or_a_module(tmp_path_factory):
    blocks = "(torch.randperm(50)[:, None] * 4 + torch.arange(4)).flatten()"
    with checker(tmp_path_factory, NO_LOADER) as check:
        other = check(("torch.randperm(200)", "torch.rand(200).argsort()"))
        worse = check(("torch.randperm(200)", blocks))

    assert (other.verdict, other.differs_by) == ("equivalent", ["order"])
    assert worse.verdict in ("different", "unknown")


REPLAY = """\
import torch
weights = torch.zeros(4, requires_grad=True)
rows, targets = torch.randn(3000, 4), torch.randn(3000)
for step in range(60):
    chosen = torch.stack([torch.randint(3000, ()) for _ in range(32)])
    (rows[chosen] @ weights - targets[chosen]).square().mean().backward()
"""


def test_samples_that_are_drawn_afresh_are_known_by_meeting_them_again(tmp_path_factory):
    at_once = "torch.stack([torch.randint(3000, ()) for _ in range(32)])"
    at_once = (at_once, "torch.rand(3000).argsort()[:32]")
    with checker(tmp_path_factory, REPLAY) as check:
        same = check(at_once)
        rounded = check(at_once, ("rows[chosen]", "rows[chosen].half().float()"))
        unpaired = check(at_once, ("targets[chosen]", "targets[chosen.flip(0)]"))

    assert (same.verdict, same.differs_by) == ("equivalent", ["distribution"])
    assert {rounded.verdict, unpaired.verdict} <= {"different", "unknown"}


PAIRS = """\
import numpy as np, torch
class Pairs(torch.utils.data.Dataset):
    rng = np.random.default_rng(0)
    def __len__(self):
        return 200
    def __getitem__(self, index):
        clean = torch.tensor([float("nan"), index, index / 7, 1.0])
        noisy = clean.nan_to_num() + self.rng.normal()
        return noisy, clean, torch.tensor(index)
layers = torch.nn.Linear(4, 4), torch.nn.Embedding(200, 4)
loader = torch.utils.data.DataLoader(Pairs(), 4, shuffle=True)
for epoch in range(2):
    for given, wanted, number in loader:
        torch.nn.functional.l1_loss(layers[0](given) + layers[1](number), wanted).backward()
"""


def test_swapped_tensors_rows_with_nans_and_a_data_sets_own_generator(tmp_path_factory):
    with checker(tmp_path_factory, PAIRS) as check:
        swapped = check(("given, wanted, number", "wanted, given, number"))
        beside_nan = check(("noisy, clean, torch", "noisy, clean + 0.1, torch"))
        redrawn = check(("self.rng.normal()", "self.rng.normal(size=2)[1]"))
        copied = check(("shuffle=True", "shuffle=True, num_workers=2"))

    assert (swapped.verdict, beside_nan.verdict) == ("different", "different")
    assert (redrawn.verdict, redrawn.differs_by) == ("equivalent", ["distribution"])
    assert "the same random numbers" in copied.reason


ONE_PASS = """
import torch
model = torch.nn.Linear(4, 1)
for start in range(0, 160, 4):
    model(torch.arange(start, start + 4.0).outer(torch.ones(4)) + 1).sum().backward()
"""


def test_another_order_of_a_single_pass_is_neither_proven_nor_called_other_data(tmp_path_factory):
    with checker(tmp_path_factory, ONE_PASS) as check:
        found = check(("range(0, 160, 4)", "range(156, -4, -4)"))

    assert found.verdict == "unknown"
    assert "only one pass" in found.reason


PLAIN_LENGTHS = """
import random, torch
model = torch.nn.Linear(4, 1)
for step in range(30):
    rows, lengths = torch.rand(2, 12, 4), [4, 12 if step == 20 else 8]
    scores = model(rows) * random.uniform(0.5, 1)
    sum(scores[row, :length].mean() for row, length in enumerate(lengths)).backward()
"""


def test_lengths_that_are_no_tensors_are_data_however_they_are_spelled(tmp_path_factory):
    with checker(tmp_path_factory, PLAIN_LENGTHS) as check:
        cut = check(("12 if", "11 if"))
        respelled = check((":length]", "0:length]"))
        trained = check((".backward()", ".backward(); model.bias.data += 1"))

    assert (cut.verdict, cut.reason[:10]) == ("different", "At step 21")
    assert respelled.verdict == trained.verdict == "identical"
    steps = [log.first_rank.steps for log in (trained.baseline, trained.patched)]
    assert other_loss(*steps).startswith("The loss of step 2 is")
