"""Questions find their guides, with the model and without."""

import os
import subprocess
import sys
import threading
import tomllib

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import GUIDES, GuidesArguments
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.evals.suite import DATA
from stoker.knowledge.library import load_guides, parse_guide
from stoker.knowledge.search import search, search_each
from stoker.tools.errors import UsageError

QUESTIONS = tomllib.loads((DATA / "questions.toml").read_text(encoding="utf-8"))
each_language = pytest.mark.parametrize("language", ["english", "portuguese"])


@pytest.fixture(scope="module")
def indexed_cache(model_folder):
    """Kept between runs, as indexing every guide takes seconds."""
    return model_folder.parent


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(params=["hybrid", "lexical"])
def find(request, tmp_path):
    hybrid = request.param == "hybrid"
    folder = request.getfixturevalue("indexed_cache" if hybrid else "offline") or tmp_path

    def guide_ids(queries, limit=3):
        results = search_each(queries, load_guides(), folder, limit=limit)
        assert (results[0].notice is None) == hybrid, results[0].notice
        return {q: [hit.guide.id for hit in r.hits] for q, r in zip(queries, results, strict=True)}

    return guide_ids


def test_a_runner_up_far_behind_the_best_guide_is_left_out(indexed_cache):
    query = "I have pin_memory=True and non_blocking=True and the copy is slow"
    assert [hit.guide.id for hit in search(query, cache_folder=indexed_cache).hits] == [
        "pin-memory"
    ]


@each_language
def test_every_guide_has_questions(language):
    assert set(QUESTIONS[language]) == {guide.id for guide in load_guides()}


@each_language
def test_questions_find_their_guide(find, language):
    wanted = {query: guide for guide, queries in QUESTIONS[language].items() for query in queries}
    found = find(list(wanted))
    missed = {query: ids for query, ids in found.items() if wanted[query] not in ids}
    assert len(missed) <= 0.05 * len(wanted), missed
    not_first = {query: ids for query, ids in found.items() if ids[:1] != [wanted[query]]}
    assert len(not_first) <= 0.15 * len(wanted), not_first


def test_off_topic_questions_find_nothing(find):
    assert {query: ids for query, ids in find(QUESTIONS["off_topic"]).items() if ids} == {}


def test_what_the_user_has_ruled_out_does_not_lead(find):
    wanted = {
        "A worker is stuck forever. Shared memory and /dev/shm are fine.": ["deadlocks"],
        "It pauses every 4th step. Saving checkpoints and logging are turned off.": ["num-workers"],
        "Shared memory is fine on the host, but Docker gives a bus error.": ["shared-memory"],
    }
    assert find(list(wanted), limit=1) == wanted


def test_an_id_opens_its_guide(find):
    ids = [guide.id for guide in load_guides()]
    assert find(ids, limit=1) == {guide_id: [guide_id] for guide_id in ids}


def test_a_pasted_log_is_searched_and_the_limit_holds(find):
    log = "Bus error: out of shared memory. Épo\udcff\x00 \x1b[0m\n" * 500
    assert find([log], limit=1) == {log: ["shared-memory"]}


def test_meaning_finds_what_words_cannot(indexed_cache, tmp_path, offline):
    query = "GeForce overheats, noisy cooler"
    assert search(query, cache_folder=tmp_path).hits == []
    assert search(query, cache_folder=indexed_cache).hits[0].guide.id == "gpu-throttling"


def test_importing_search_loads_no_large_library():
    code = "import sys, stoker.advisor.capabilities.handlers.guides; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"bm25s", "chromadb", "huggingface_hub", "numpy", "onnxruntime"} & set(loaded)


def test_jobs_inherit_no_switch(new_cache, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    before = dict(os.environ)
    assert search("gpu", cache_folder=new_cache(), guides=load_guides()[:1]).notice is None
    assert dict(os.environ) == before


def test_the_report_holds_whole_guides_and_the_notice(offline):
    report = invoke(Call(GUIDES, GuidesArguments("pause between epochs")), Context())
    guide = next(guide for guide in load_guides() if guide.id == "persistent-workers")
    hit = report.hits[0]
    assert (hit.guide, hit.title, hit.text) == (guide.id, guide.title, guide.text)
    assert (report.command, report.summary) == ("guides", None)
    assert "HF_HUB_OFFLINE is set" in report.gaps[0]


def test_the_report_says_when_nothing_matches(offline):
    report = invoke(Call(GUIDES, GuidesArguments("recipe for lasagna")), Context())
    assert report.hits == []
    assert "No guide matches" in report.summary


def test_an_empty_query_is_misuse():
    with pytest.raises(UsageError, match="what to look for"):
        invoke(Call(GUIDES, GuidesArguments(" ")), Context())


def test_a_search_can_be_cancelled():
    cancelled = threading.Event()
    cancelled.set()
    report = invoke(Call(GUIDES, GuidesArguments("gpu idle")), Context(cancelled=cancelled))
    assert (report.hits, report.summary) == ([], "The search was cancelled.")


def test_hints_steer_the_search_and_are_not_shown(tmp_path, offline):
    text = "# Slow reads\n\n## Symptoms\n\n- The GPU waits.\n"
    guides = [
        parse_guide("a", f"{text}\n<!-- Only for: orion -->\n"),
        parse_guide("b", f"{text}\n<!-- Also asked as: treacle;\n  molasses -->\n"),
    ]
    assert [guide.text for guide in guides] == [text, text]
    results = search_each(["GPU waits", "GPU waits for Orion", "molasses"], guides, tmp_path)
    assert [result.hits[0].guide.id for result in results] == ["b", "a", "b"]
