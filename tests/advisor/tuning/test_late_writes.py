"""What a job writes, once it trains, of all that its workers read."""

import json
import subprocess
import sys
import textwrap

import msgspec
import pytest

from stoker.advisor.tuning.late_writes import LateWrites
from stoker.tools.evidence.trials import SharedState

pytestmark = pytest.mark.long

HEAD = """\
import argparse, functools, os, random, threading
import numpy, torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler
from tqdm import tqdm
import settings

LEVEL, TABLE = 0, {"size": 1}
args = argparse.Namespace(scale=1, lr=0.1, steps_done=0)
weights = numpy.ones(16)

class Augment:
    strength = 0
    def __call__(self, value):
        return value + self.strength

class Data(Dataset):
    def __init__(self, items):
        self.items, self.transform, self.epoch, self.file = items, Augment(), 0, None
        self.args, self.weights, self.cache = args, torch.from_numpy(weights[:8]), {}
    def set_epoch(self, epoch):
        self.epoch = epoch
    def get(self, index):
        self.cache[index] = self.items[index]
        return self.cache[index]
    def __len__(self):
        return 8
    def __getitem__(self, index):
        value = self.get(index) + self.epoch + LEVEL + TABLE["size"] + settings.SIZE
        value += float(self.weights[index]) + self.args.scale + len(os.environ.get("MODE", ""))
        return torch.tensor(float(self.transform(value)))

def set_up(_):
    torch.utils.data.get_worker_info().dataset.file = open(__file__)

items = list(range(8))
data = Data(items)
data.transform.strength = 1
loader = DataLoader(ConcatDataset([data]), 4, worker_init_fn=set_up)
"""
LOOP = "for epoch in range(3):\n    {}\n    for batch in loader:\n        {}\n"
# Each writes between epochs.
WRITES = [
    "data.transform.strength = epoch",
    "data.set_epoch(epoch)",
    "loader.dataset.datasets[0].epoch += 1",
    "items[:] = [epoch] * 8",
    "random.shuffle(data.items)",
    "items.reverse()",
    "LEVEL = epoch",
    "TABLE['size'] = epoch",
    "TABLE.update(size=epoch)",
    "Augment.strength = epoch",
    "settings.SIZE = epoch",
    "settings.grow()",
    "args.scale *= 2",
    "weights *= 2",
    "numpy.copyto(weights, 0)",
    "setattr(data, 'epoch', epoch)",
    "os.environ['MODE'] = 'hard'",
    "if epoch == 2: data.transform = Augment()",
    "for part in loader.dataset.datasets: part.epoch = epoch",
    "alias = data.items; alias.append(1)",
    "from settings import grow as harder; harder()",
    "loader.collate_fn = list",
]
OWN = """\
class Own(Dataset):
    def __len__(self):
        return 8
    @torch.no_grad()
    def __getitem__(self, index):
        {}
parts = [Own(), Own()]
loader = DataLoader(ConcatDataset(parts))
"""
# What the data set reads, the set-up, and the write.
READS = [
    ("return self.size", "", "for part in parts: part.size = epoch"),
    ("from settings import SIZE", "", "settings.SIZE = epoch"),
    ("return blur(index)", "def blur(_): return blur.p\nblur.p = 0", "blur.p = epoch"),
    (
        "return box.rows",
        "class Box: __slots__ = ('rows',)\nbox = Box()\nbox.rows = items",
        "items.pop()",
    ),
    (
        "return model(index)",
        "model = torch.nn.Linear(1, 1)\noptimizer = torch.optim.SGD(model.parameters())",
        "optimizer.step()",
    ),
]
CALLS = {
    "def turn(**given): given['to'].epoch = 1": "turn(to=data)",
    "def turn(to=data): to.epoch = 1": "turn()",
    "def turn(to): to.epoch = 1\nhook = functools.partial(turn, data)": "hook()",
    "class Job:\n    @property\n    def part(self): return data": "Job().part.epoch = 1",
    "job = argparse.Namespace(data=data)": "job.data.epoch = 1",
}
JOBS = {
    **{line: LOOP.format(line, "pass") for line in WRITES},
    **{
        line: OWN.format(read) + f"{first}\n" + LOOP.format(line, "pass")
        for read, first, line in READS
    },
    **{line: f"{first}\n" + LOOP.format(line, "pass") for first, line in CALLS.items()},
    "a comprehension": "def fit():\n    data.epoch += 1\n    for batch in loader:\n        pass\n"
    "[fit() for _ in range(3)]\n",
    "a helper's parameter": "def mine(found):\n    found[0] = 1\n"
    + LOOP.format("mine(data.items)", "pass"),
    "a helper's global": "def harder():\n    global LEVEL\n    LEVEL += 1\n"
    + LOOP.format("harder()", "pass"),
    "a helper's result": "def part():\n    return data\n" + LOOP.format("part().epoch = 1", "pass"),
    "a second phase": "def fit():\n    for batch in loader:\n        pass\n"
    "fit()\ndata.epoch = 1\nfit()\n",
    "a thread": "def anneal():\n    data.epoch = 1\ntimer = threading.Timer(99, anneal)\n"
    + LOOP.format("pass", "pass"),
    "a method as a callback": "timer = threading.Timer(99, data.set_epoch, [1])\n"
    + LOOP.format("pass", "pass"),
    "a sampler": "class TrialRequest:\n    def __iter__(self):\n        data.epoch += 1\n"
    "        return iter(range(8))\nloader = DataLoader(data, 4, sampler=TrialRequest())\n"
    + LOOP.format("pass", "pass"),
    "a trainer's attribute": """
        class Trainer:
            def __init__(self, rows):
                self.rows = rows
            def refresh(self):
                self.rows.sort()
            def fit(self):
                for _ in range(3):
                    for batch in loader:
                        pass
                    self.refresh()
        Trainer(items).fit()
    """,
    "a closure": """
        def main():
            size = 1
            loader = DataLoader(data, 4, collate_fn=lambda rows: rows * size)
            for size in (1, 2):
                for batch in loader:
                    pass
        main()
    """,
    "a hook of Lightning's": """
        import lightning
        class Grow(lightning.Callback):
            def on_train_epoch_end(self, trainer, _):
                trainer.train_dataloader.dataset.datasets[0].epoch += 1
        class Model(lightning.LightningModule):
            def training_step(self, *_): pass
            def configure_optimizers(self): pass
        lightning.Trainer(callbacks=[Grow()], logger=False).fit(Model(), loader)
    """,
    "its class": LOOP.format("type(data.transform).strength = epoch", "pass"),
    "a module that is loaded late": LOOP.format("if epoch: import later", "pass"),
    "a method without self": "class Scaled(Data):\n    def scale(this):\n        this.epoch = 1\n"
    "data = Scaled(items)\nloader = DataLoader(data, 4)\n" + LOOP.format("data.scale()", "pass"),
    "a cached result": "@functools.lru_cache(1)\ndef options():\n    return {'size': 1}\n"
    "data.transform = lambda value: value * options()['size']\n"
    + LOOP.format("options()['size'] = epoch", "pass"),
}
PLAIN = {
    "nothing": LOOP.format("pass", "pass"),
    "reading": LOOP.format("print(len(data), data.epoch, args.lr, TABLE['size'])", "pass"),
    "a new data set": LOOP.format("DataLoader(Data(list(range(8))))", "pass"),
    "a meter with a name of the data set's": "class Meter:\n    def note(self):\n"
    "        self.cache.clear()\n" + LOOP.format("pass", "Meter().note()"),
    "the usual loop": """
        def train(model, loader, optimizer, history):
            model.train()
            for step, data in enumerate(tqdm(loader)):
                data = data.to("cpu")
                loss = model(data[:, None]).sum() * args.scale
                loss.backward()
                optimizer.step()
                history.append(loss.item())
                history[-1] += 1
        def main():
            data.epoch = 5
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), args.lr)
            for epoch in range(3):
                train(model, loader, optimizer, [])
                optimizer.param_groups[0]["lr"] = args.lr / 2
                torch.save({"model": model.state_dict(), "args": args}, "last.pt")
        main()
    """,
    "Lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, *_):
                self.seen = 1
            def configure_optimizers(self): pass
            def train_dataloader(self):
                return DataLoader(torch.utils.data.TensorDataset(torch.zeros(8)))
        lightning.Trainer(logger=False).fit(Model())
    """,
}
IN_EACH_STEP = {
    "data.transform.strength += 1": True,
    "data.set_epoch(1)": True,
    "LEVEL += 1": True,
    "items.append(1)": True,
    "args.steps_done += 1": False,
    "{}.get(1)": False,
}
ALL = JOBS | PLAIN | {line: LOOP.format("pass", line) for line in IN_EACH_STEP}
STREAM = """\
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        {}
loader = DataLoader(Stream())
"""
IN_A_STREAM = {
    "self.passes += 1; random.seed(self.passes)": True,
    "self.rng.shuffle(self.files)": True,
    "self.rng.seed(); self.rng.shuffle(self.files)": False,
    "self.at = 0; self.at += 1; yield self.at": False,
    "self.opened += 1": False,
}
ALL |= {line: STREAM.format(line) + LOOP.format("pass", "pass") for line in IN_A_STREAM}

# Forks for each job, so that torch is imported once. The job ends as it starts its first pass.
RUNNER = """
import json, os, runpy, sys, lightning, torch, torch._dynamo
from stoker.tools.probe import loaders
from stoker.tools.probe.trial import shared
def describe(loader):
    loaders.note_construction(loader, None)
    with open("state.json", "w") as file:
        json.dump(shared.describe(loader)["shared"], file)
    os._exit(0)
torch.utils.data.DataLoader.__iter__ = describe
for folder in json.loads(sys.argv.pop()):
    if not os.fork():
        os.chdir(folder)
        sys.path.insert(0, folder)
        runpy.run_path(folder + "/train.py", run_name="__main__")
        os._exit(1)
    os.wait()
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("job") for name in ALL}
    for name, folder in folders.items():
        (folder / "train.py").write_text(HEAD + textwrap.dedent(ALL[name]))
        (folder / "later.py").write_text("import settings\nsettings.SIZE = 2")
        (folder / "settings.py").write_text("SIZE = 1\ndef grow():\n    global SIZE\n    SIZE += 1")
    subprocess.run([sys.executable, "-c", RUNNER, json.dumps([*map(str, folders.values())])])
    return lambda name: LateWrites(
        msgspec.json.decode((folders[name] / "state.json").read_bytes(), type=SharedState), {}
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_write_between_epochs_is_found_and_does_not_rule_out_workers(name, sources):
    source = sources(name)

    assert " at " in source.between_epochs().why
    assert source.within_epoch() is None


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_job_writes_nothing(name, sources):
    assert (sources(name).between_epochs(), sources(name).within_epoch()) == (None, None)


@pytest.mark.parametrize(("line", "is_missed"), (IN_EACH_STEP | IN_A_STREAM).items())
def test_a_write_in_each_step_rules_out_workers_only_if_they_read_it(line, is_missed, sources):
    assert (sources(line).within_epoch() is not None) == is_missed
