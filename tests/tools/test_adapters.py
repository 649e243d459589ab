"""A new loading library takes one adapter and one line in the adapters' table."""

import subprocess
import sys

import pytest

from stoker.tools.job.command import export_probe
from stoker.tools.job.recording import read_records

LIBRARY = """
import time
class Loader:
    def __init__(self, threads):
        self.threads, self.drawn = threads, 0
    def __next__(self):
        time.sleep(0.002)
        self.drawn += 1
"""
ADAPTER = """
from .. import stacks, step_events
from ..hooks import around
from ..loaders import Identity
from . import LoaderAdapter

identities = {}

class ToyAdapter(LoaderAdapter):
    def patch(self, module):
        around(module.Loader, "__init__", lambda loader, *_: loader, self.note_built)
        around(module.Loader, "__next__", self.begin_draw, step_events.end_wait)
    def note_built(self, loader, error):
        identities[loader] = Identity(self.describe(loader))
    def begin_draw(self, loader):
        return step_events.begin_draw(identities[loader], starting_pass=not loader.drawn)
    def describe(self, loader):
        return {
            "library": "toy",
            "settings": {"threads": loader.threads, "batch_size": "auto"},
            "stages": [{"name": "read"}],
            "built_at": stacks.here(),
        }

ADAPTER = ToyAdapter()
"""
JOB = """
import sys
def adapters():
    return [name.rpartition(".")[2] for name in sys.modules if ".adapters." in name]
print(adapters())
import toy
print(adapters())
loader = toy.Loader(3)
for _ in range(20):
    next(loader)
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    export_probe(folder / "exported")
    adapters = folder / "exported/probe/adapters"
    (adapters / "toy.py").write_text(ADAPTER)
    table, start = adapters / "__init__.py", "PATCHED_MODULES = {"
    table.write_text(table.read_text().replace(start, start + '"toy": ["toy"],'))
    (folder / "toy.py").write_text(LIBRARY)
    (folder / "train.py").write_text(JOB)
    command = [folder / "exported/watch", sys.executable, folder / "train.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return printed, list(read_records(folder / "exported/recordings").values())


def test_an_adapter_is_loaded_only_with_its_library(watched):
    printed, _ = watched

    assert printed == "[]\n['toy']\n"


def test_a_new_librarys_draws_and_description_are_recorded(watched):
    _, [trainer] = watched
    [ledger] = [each for each in trainer.ledgers if each.loader]

    assert (ledger.loader.library, ledger.batches) == ("toy", 20)
    assert ledger.loader.own_settings == {"threads": 3, "batch_size": "auto"}
    assert [stage.name for stage in ledger.loader.stages] == ["read"]
    assert trainer.resolve(ledger.loader.built_at)[-1].source == "loader = toy.Loader(3)"
    assert ledger.seconds["wait"] >= 0.002 * ledger.steps > 0
