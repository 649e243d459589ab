"""The guides themselves: their shape, their commands and their code."""

import ast
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from stoker import advisor
from stoker.advisor.capabilities.catalog import CAPABILITIES
from stoker.advisor.judging.causes import Cause
from stoker.knowledge.library import load_guides, parse_guide

GUIDES = load_guides()
HEADINGS = [
    "Symptoms",
    "Why it happens",
    "Confirm it",
    "Fix",
    "When this is wrong",
    "Holds for",
    "Sources",
]
# Not among the test dependencies: their blocks run only where they are installed.
OPTIONAL_LIBRARIES = {
    *("confluent_kafka", "datasets", "deltalake", "grain", "keras", "litdata"),
    *("nvidia", "ray", "soundfile", "spdl", "tensorflow"),
}
# Nothing is freed: a DDP model that goes while Gloo's thread still holds its work hangs or aborts.
RUN_EACH = """\
import os, runpy, sys
kept = []
for path in sys.argv[1:]:
    kept.append(runpy.run_path(path))
    print("ran", path, flush=True)
os._exit(0)
"""
each_guide = pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.id)


def test_a_guide_is_split_into_its_parts():
    text = "# Slow\n\n## Symptoms\n\n- It\n  waits.\n- Em português: espera.\n\n## Fix\n\n# note\n"
    guide = parse_guide("slow", text)
    assert (guide.title, guide.text) == ("Slow", text)
    assert (guide.symptoms, guide.portuguese_symptoms) == (["It waits."], "espera.")
    assert guide.sections["Fix"] == "# note"


@each_guide
def test_shape(guide):
    assert guide.text.startswith(f"# {guide.title}\n")
    assert list(guide.sections) == HEADINGS
    assert all(guide.sections.values())
    assert guide.symptoms
    assert guide.portuguese_symptoms
    assert 200 <= len(guide.text.split()) <= 450


@each_guide
def test_list_items_start_their_lines(guide):
    for heading in HEADINGS:
        assert not re.findall(r"\S[.:] \d\.\s|\S -$", guide.prose(heading), re.MULTILINE)


@each_guide
def test_cited_guides_exist(guide):
    cited = set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", guide.text)) - {"nvidia-smi"}
    assert cited <= {other.id for other in GUIDES}


@each_guide
def test_commands_and_options_exist(guide):
    assert "`stoker " in guide.sections["Confirm it"]
    for command in re.findall(r"`stoker ([^`]+)`", guide.text):
        [capability] = [c for c in CAPABILITIES if f"{command} ".startswith(f"{c.name} ")]
        fields = msgspec.structs.fields(capability.arguments)
        options = {word for word in shlex.split(command.split(" -- ")[0]) if word.startswith("--")}
        assert options <= {f"--{field.name.replace('_', '-')}" for field in fields}


def can_run(code):
    modules = re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)
    missing = {module for module in modules if not importlib.util.find_spec(module)}
    assert missing <= OPTIONAL_LIBRARIES
    return not missing


def test_python_blocks_run(tmp_path):
    names = []
    for guide in GUIDES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", guide.text, re.DOTALL)):
            name = f"{guide.id}-{number}.py"
            compile(code, name, "exec")
            if can_run(code):
                names.append(name)
                (tmp_path / name).write_text(code)
    # Classes in such short blocks have no importable module, which only fork can do without.
    script = f"import multiprocessing\nmultiprocessing.set_start_method('fork')\n{RUN_EACH}"
    done = subprocess.run(
        [sys.executable, "-c", script, *names], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^ran (.+)", done.stdout, re.MULTILINE) == names != []


@pytest.fixture(scope="module")
def advisors_syntax():
    trees = [ast.parse(path.read_bytes()) for path in Path(advisor.__file__).parent.rglob("*.py")]
    return [node for tree in trees for node in ast.walk(tree)]


def test_the_guides_that_rules_cite_exist(advisors_syntax):
    cited = {
        node.value
        for argument in advisors_syntax
        if isinstance(argument, ast.keyword) and argument.arg == "guides"
        for listing in ast.walk(argument.value)
        if isinstance(listing, ast.List | ast.Tuple)
        for node in listing.elts
        if isinstance(node, ast.Constant)
    }
    cited |= {
        argument.value
        for call in advisors_syntax
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "alternatives"
        for argument in call.args
        if isinstance(argument, ast.Constant)
    }
    assert cited
    assert cited <= {guide.id for guide in GUIDES}


def test_each_cause_is_named_in_a_guide():
    assert {c for c in Cause if not any(f"`{c}`" in g.text for g in GUIDES)} == set()
