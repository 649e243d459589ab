"""What counts as a change that would leave a cached result stale."""

import ast

import pytest

from stoker.advisor.tuning.names import late_changes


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
