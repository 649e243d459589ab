"""A team's own guides are searched, and a bad one is named without stopping the search."""

import os

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import GUIDES, GuidesArguments
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.knowledge.library import MAX_GUIDES, load_guides, load_library
from stoker.knowledge.search import search

GUIDE = """\
# Orion is slow on Mondays

## Symptoms

- Reads from Orion crawl on Monday mornings.
- Jobs stall during the scrub.

## Fix

Use the mirror.

```sh
## Not a heading
```
"""
GUIDE_IN_PORTUGUESE = """\
# A fila noturna mata as tarefas

## Symptoms

- A tarefa morre de madrugada na fila noturna.

## Fix

Peça a fila longa.
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("STOKER_GUIDES", str(tmp_path))
    (tmp_path / "orion.md").write_text(GUIDE)
    return tmp_path


def ask(query):
    report = invoke(Call(GUIDES, GuidesArguments(query)), Context())
    return report.hits[0], [gap for gap in report.gaps if "lexically" not in gap]


def test_a_teams_guide_is_found_beside_stokers(folder):
    for name in ("README.md", "notes.txt", "._orion.md"):
        (folder / name).write_bytes(b"\xff")
    hit, gaps = ask("Orion is slow")
    assert (hit.guide, hit.title, hit.text, gaps) == (
        "orion",
        "Orion is slow on Mondays",
        GUIDE,
        [],
    )
    assert ask("o Orion fica lento")[0].guide == "orion"
    assert ask("pause between epochs")[0].guide == "persistent-workers"


def test_a_guide_in_portuguese_is_found_in_both_languages(folder):
    (folder / "noturna.md").write_text(GUIDE_IN_PORTUGUESE, encoding="utf-8")
    assert ask("minha tarefa morreu de madrugada")[0].guide == "noturna"
    assert ask("the queue kills my task")[0].guide == "noturna"


def test_a_teams_guide_is_indexed_for_meaning_too(folder, new_cache):
    guides = [*load_guides()[:2], load_library(folder).guides[-1]]
    result = search("Orion lags each Monday", cache_folder=new_cache(), guides=guides)
    assert (result.notice, result.hits[0].guide.id) == (None, "orion")


def test_the_same_id_replaces_stokers_guide(folder):
    (folder / "orion.md").rename(folder / "slurm.md")
    assert ask("slurm")[0].text == GUIDE
    assert len(load_library(folder).guides) == len(load_guides())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GUIDE.replace("\n", "\r\n"),
        "---\nowner: platform\n---\n\n" + GUIDE,
        GUIDE.replace("- ", "* ").replace("## Symptoms", "## symptoms:"),
        GUIDE.replace("- Reads", "1. Reads").replace("- Jobs", "2. Jobs"),
        GUIDE.replace(" ", "\N{NO-BREAK SPACE}"),
        GUIDE.replace("## Fix", "Fix\n---"),
    ],
)
def test_other_ways_to_write_markdown_read_alike(folder, text):
    (folder / "orion.md").write_bytes(text.encode())
    guide = load_library(folder).guides[-1]
    assert (guide.title, list(guide.sections)) == ("Orion is slow on Mondays", ["Symptoms", "Fix"])
    assert guide.symptoms[1:] == ["Jobs stall during the scrub."]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "no title"),
        (GUIDE.partition("\n")[2].encode(), "no title"),
        (b"# Notes\n\nSome text.", "`## Symptoms` and `## Fix`"),
        (GUIDE.partition("Use the")[0].encode(), "under `## Fix`"),
        (GUIDE.encode("utf-16"), "UTF-8"),
        (GUIDE.encode() * 200, "over 20 kB"),
    ],
    ids=["empty", "untitled", "no sections", "empty section", "utf-16", "large"],
)
def test_a_bad_guide_is_named_and_the_rest_are_searched(folder, content, fault):
    (folder / "bad.md").write_bytes(content)
    hit, [gap] = ask("Orion is slow")
    assert hit.guide == "orion"
    assert str(folder / "bad.md") in gap
    assert fault in gap


def test_a_pipe_is_not_waited_for(folder):
    os.mkfifo(folder / "pipe.md")
    [problem] = load_library(folder).problems
    assert "not a regular file" in problem


@pytest.mark.parametrize(
    ("count", "fault"), [(None, "cannot be read"), (0, "no .md"), (MAX_GUIDES + 1, "over 500")]
)
def test_a_bad_folder_is_named(tmp_path, count, fault):
    folder = tmp_path / "ours"
    if count is not None:
        folder.mkdir()
        for number in range(count):
            (folder / f"{number}.md").touch()
    library = load_library(folder)
    [problem] = library.problems
    assert library.guides == load_guides()
    assert f"{folder} " in problem
    assert fault in problem
