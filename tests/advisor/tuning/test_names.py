"""What counts as a change that would leave a cached result stale."""

import ast

import libcst as cst
import pytest

from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.names import changed_around, keys_read, keys_set, late_changes
from stoker.advisor.tuning.syntax import find_all


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class A:\n def __init__(self): self.size = 1", []),
        ("class A:\n def grow(self): self.size += 1", [("A", ".size")]),
        ("def main(): data.samples[3] = 1", [(None, ".samples")]),
        ("def main(): TABLE.update(a=1)", [(None, "TABLE")]),
        ("def main():\n global LEVEL", [(None, "LEVEL")]),
        ("for epoch in range(3): LEVEL = epoch", [(None, "LEVEL"), (None, "epoch")]),
        ("import config\ndef main(): config.size = 2", [(None, ".size")]),
        ("import os, sys\nsys.path.append('.'); os.remove('a')", []),
        ("def step(p):\n rows = []; rows.append(1); p.data.add_(1)", []),
    ],
)
def test_only_what_outlives_a_call_is_a_late_change(source, expected):
    found = [(owner and owner.name, name) for owner, name in late_changes(ast.parse(source))]

    assert sorted(set(found)) == expected


@pytest.mark.parametrize(
    ("later", "is_changed"),
    [
        ("train(collate)", False),
        ("size = 2", True),
        ("for size in (1, 2): train(collate)", True),
        ("size.append(2)", True),
        ("def grow():\n  nonlocal size", True),
    ],
)
def test_a_nested_function_knows_which_outer_variables_change(later, is_changed, tmp_path):
    text = f"def main():\n size = read()\n def collate(): return table(size)\n {later}\n"
    source = Source(tmp_path / "train.py", text.encode())
    [collate] = [f for f in find_all(source.module, cst.FunctionDef) if f.name.value == "collate"]

    assert ("size" in changed_around(source, collate)) == is_changed


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("options['size'] = 2", ["size"]),
        ("options['size'] = options['size'] * 2", ["size"]),
        ("options['size'] += 1", ["size"]),
        ("options.update(size=2)", ["size"]),
        ("setattr(data, 'size', 2)", ["size"]),
        ("batch['image'] = batch['image'].cuda()", []),
    ],
)
def test_a_setting_can_be_changed_by_its_name_as_text(source, keys):
    assert list(keys_set(ast.walk(ast.parse(source)))) == keys


def test_keys_of_a_functions_own_values_are_no_settings():
    nodes = ast.walk(ast.parse("self.cfg['a'], CFG.get('b'), getattr(self, 'c'), row['d']"))

    assert sorted(keys_read(nodes, local={"row"})) == ["a", "b", "c"]
