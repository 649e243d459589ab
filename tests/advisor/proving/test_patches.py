"""Patches as users really write them, and the words of `stoker prove`."""

import subprocess

import pytest

from stoker.advisor.agent.slash import parse_slash_command
from stoker.advisor.cli.main import main
from stoker.advisor.proving.change import Change
from stoker.advisor.proving.diffs import DoesNotApply, apply_diff, files_after
from stoker.tools.errors import UsageError
from stoker.tools.job.command import Command

OLD = "a = 1\n\nb = 2\nc = 3\n"
HUNK = "@@ -1,4 +1,4 @@\n a = 1\n \n-b = 2\n+b = 5\n c = 3\n"
PATCH = f"--- a/train.py\n+++ b/train.py\n{HUNK}"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(OLD)
    return tmp_path / "train.py"


@pytest.mark.parametrize(
    "diff",
    [
        PATCH,
        PATCH.replace("\n", "\r\n"),
        PATCH.replace("\n \n", "\n\n").rstrip(),
        PATCH.replace("-1,4 +1,4", "-40,4 +40,4"),
        f"--- train.py.orig\t2026-01-01 10:00\n+++ train.py\t2026-01-01 10:01\n{HUNK}",
        f"--- ./train.py\n+++ ./fast.py\n{HUNK}",
        f"Subject: Faster\n\n---\ndiff --git a/train.py b/train.py\n{PATCH}-- \n2.4\n",
        f"diff --git a/train.py b/train.py\n{PATCH}".replace("\n", "\r\n"),
        f"```diff\n{PATCH}```\n",
        "".join(f"\x1b[1m{line}\x1b[m\n" for line in PATCH.splitlines()),
        PATCH.replace("train.py\n", "train.py  \n"),
    ],
    ids=[
        "plain",
        "CRLF",
        "stripped",
        "moved",
        "diff -u",
        "two names",
        "mail",
        "git CRLF",
        "fenced",
        "coloured",
        "spaces after names",
    ],
)
def test_each_spelling_gives_the_same_file(diff, script):
    assert files_after(diff, script.parent) == {script: OLD.replace("2", "5").encode()}


def test_gits_additions_removals_and_renames_are_applied(script):
    def git(*words):
        words = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.check_output(words, cwd=script.parent, text=True)

    (script.parent / "gone.py").write_text("x = 1\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    git("mv", "train.py", "new name.py"), git("rm", "-q", "gone.py")
    (script.parent / "pkg").mkdir()
    (script.parent / "pkg" / "é.py").write_text("y = 1")
    git("add", ".")
    diff, back = git("diff", "--cached"), Change.back_to("HEAD", script.parent)
    git("reset", "-q", "--hard")

    apply_diff(diff, script.parent)

    found = {path.name: path.read_text() for path in script.parent.rglob("*.py")}
    assert found == {"new name.py": OLD, "é.py": "y = 1"}
    assert {path.name for path, content in back.files.items() if content} == {"train.py", "gone.py"}


@pytest.mark.parametrize(
    "name", ["../outside.py", "link/outside.py", ".git/config", "{}/outside.py"]
)
def test_a_patch_that_leaves_the_jobs_files_is_refused(name, tmp_path):
    (tmp_path / "job" / ".git").mkdir(parents=True)
    (tmp_path / "job" / "link").symlink_to(tmp_path)
    (tmp_path / "outside.py").write_text(OLD)

    with pytest.raises(UsageError, match="reaches outside"):
        files_after("--- {0}\n+++ {0}\n".format(name.format(tmp_path)) + HUNK, tmp_path / "job")


def test_a_patch_for_other_lines_does_not_apply(script):
    with pytest.raises(DoesNotApply, match="other lines than the patch expects"):
        files_after(PATCH.replace("c = 3", "c = 4"), script.parent)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "Give one of a patch file"),
        (["fix.patch", "--with", "-x"], 2, "Give one of a patch file"),
        (["missing.patch"], 2, "Cannot read the patch"),
        (["train.py"], 2, "changes no file"),
        (["--against", "HEAD"], 2, "a revision of the git repository"),
        (["stale.patch"], 1, "does not apply"),
    ],
)
def test_bad_input_is_named(words, status, message, script, monkeypatch, capsys):
    monkeypatch.chdir(script.parent)
    (script.parent / "stale.patch").write_text(PATCH.replace("b = 2", "b = 9"))

    assert main(["prove", *words, "--", "python", "train.py"]) == status
    assert message in "".join(capsys.readouterr())


def test_the_chat_takes_the_same_words():
    call = parse_slash_command("/prove fix.patch --budget 60 -- python train.py --lr 1")

    found = call.arguments
    assert (found.patch, found.budget, found.command) == ("fix.patch", 60, "python train.py --lr 1")


def test_added_words_replace_those_that_set_the_same(tmp_path):
    command = Command(["python", "t.py", "--workers", "0", "data.batch=8"], tmp_path)

    changed = Change.of_words("--workers 4 data.batch=16 OMP_NUM_THREADS=1 -q").command(command)

    assert " ".join(changed.shown) == "OMP_NUM_THREADS=1 python t.py --workers 4 data.batch=16 -q"
