"""The guides' Portuguese companions, which must not drift from them."""

import re

import pytest

from stoker.knowledge.lexical import relevance, statements
from stoker.knowledge.library import (
    COMPANIONS,
    GUIDES_FOLDER,
    load_guides,
    load_library,
    parse_guide,
)

GUIDES = load_guides()
HEADINGS = ["Why it happens", "Confirm it", "Fix", "When this is wrong"]
OURS = "# Ours\n## Symptoms\nSlow.\n## Fix\nRead from /mirror."
each_guide = pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.id)


def code_spans(text):
    return set(re.findall(r"`([^`]+)`", " ".join(text.split())))


def numbers(text):
    return set(re.findall(r"\d+(?:[.,]\d+)*", text))


def test_each_guide_has_a_companion_and_none_is_orphaned():
    names = {path.name for path in (GUIDES_FOLDER / COMPANIONS).iterdir()}
    assert names == {f"{guide.id}.md" for guide in GUIDES}


@each_guide
def test_shape(guide):
    companion = guide.quoted_in("pt")
    assert companion.title not in ("", guide.title)
    assert list(companion.sections) == HEADINGS
    assert all(companion.sections.values())
    assert guide.quoted_in("en") is guide


@each_guide
def test_code_and_numbers_are_the_guides(guide):
    prose = " ".join([guide.title, *map(guide.prose, guide.sections)])
    assert code_spans(guide.companion_text) - code_spans(prose) == set()
    # Brazil writes 1,000.5 as 1.000,5, and versions as everyone does.
    known = numbers(prose) | numbers(prose.translate(str.maketrans(".,", ",.")))
    assert numbers(guide.companion_text) - known == set()


@each_guide
def test_no_setting_of_a_fix_is_missing(guide):
    assert code_spans(guide.prose("Fix")) - code_spans(guide.companion_text) == set()


def test_portuguese_statements_stand_alone():
    fix = "Use A. Senão, use B. Épocas curtas custam mais. Depois de medir, pare. Depois, saia."
    assert statements(parse_guide("a", f"# A\n## Fix\n{fix}"), "Fix") == [
        "Use A. Senão, use B.",
        "Épocas curtas custam mais.",
        "Depois de medir, pare. Depois, saia.",
    ]


@pytest.mark.parametrize("question", ["a placa vive travando", "devo trocar de alocador?"])
def test_portuguese_statements_are_scored_by_words_in_the_glossary_or_not(question):
    near, far = relevance(question, ["Se o alocador trava, feche-o.", "Deixe uma folga."])
    assert near > far == 0


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "team" / COMPANIONS).mkdir(parents=True)
    (tmp_path / "team" / "lmdb.md").write_text(OURS)
    return tmp_path / "team"


def in_portuguese(library):
    return next(guide for guide in library.guides if guide.id == "lmdb").quoted_in("pt")


def test_a_teams_guide_gets_its_own_companion_and_never_the_bundled_one(folder):
    assert in_portuguese(load_library(folder)).title == "Ours"
    (folder / COMPANIONS / "lmdb.md").write_text("# Nosso\n## Fix\nLeia do /mirror.")
    library = load_library(folder)
    assert (in_portuguese(library).title, library.problems) == ("Nosso", [])


@pytest.mark.parametrize(("content", "fault"), [(b"# Nosso\n", "`## Fix`"), (b"\xe9", "UTF-8")])
def test_a_bad_companion_is_named_and_its_guide_kept(folder, content, fault):
    (folder / COMPANIONS / "lmdb.md").write_bytes(content)
    library = load_library(folder)
    [problem] = library.problems
    assert "pt/lmdb.md" in problem
    assert fault in problem
    assert in_portuguese(library).title == "Ours"
