"""A wheel and a git URL each give a whole Stoker, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import jobs

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path / "source"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, folder, ignore=unwanted)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        call("git", *words, cwd=folder)
    return folder


def install(requirement, folder):
    """Dependencies are borrowed from this environment; Stoker itself is not."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages


@pytest.mark.parametrize(
    "kind", [pytest.param("wheel", marks=[pytest.mark.long, pytest.mark.alone]), "git"]
)
def test_an_installed_stoker_does_the_main_job(kind, source, tmp_path):
    requirement = f"git+{source.as_uri()}"
    if kind == "wheel":
        call(sys.executable, "-m", "build", "--wheel", source)
        [requirement] = source.glob("dist/*.whl")
    packages = install(requirement, tmp_path / "env")
    shipped = {path.relative_to(packages / "stoker") for path in (packages / "stoker").rglob("*")}
    for name in ("advisor", "evals", "knowledge", "tools"):
        assert {path.relative_to(source) for path in (source / name).rglob("*")} <= shipped
    assert not (packages / "tools").exists()
    shutil.rmtree(source)
    stoker = tmp_path / "env" / "bin" / "stoker"
    jobs.write_job(tmp_path, "for batch in DataLoader(Slow(160), 8):\n    step(batch)")

    def report(*words):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        output = call(stoker, *words, "--json", "-", cwd=tmp_path, env=os.environ | {"PATH": path})
        return json.loads(output)

    answer = report("ask", "python train.py is slow", "--yes")
    assert answer["verdict"] == "input"
    assert answer["plan"][0]["settings"]["num_workers"] > 0
    assert report("guides", "how many num_workers")["hits"][0]["guide"] == "num-workers"
    if kind == "wheel":
        demo = report("demo")
        assert demo["verdict"] == "input"
        assert demo["findings"][0]["location"]["file"].startswith(str(packages))
        assert demo["findings"][0]["location"]["function"] in ("lens_gains", "<listcomp>")
        assert demo["plan"][0]["basis"] == "measured", demo["summary"]
        assert "+@functools.lru_cache" in demo["plan"][0]["diff"]
        assert not any("compute-bound" in item["guides"] for item in demo["plan"])
