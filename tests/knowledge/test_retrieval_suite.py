"""`stoker eval retrieval`, here because it needs this folder's embedding model."""

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.folders import cache_folder
from stoker.evals.capability import EVAL
from stoker.evals.suites.retrieval import BUNDLED, Query, grade, read_queries
from stoker.knowledge.library import load_guides
from stoker.tools.errors import StokerError

BY_MEANING = (
    '{"id": "hot", "query": "GeForce overheats, noisy cooler", "guides": ["gpu-throttling"]}'
)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def evaluate(tmp_path):
    def run(text, name="cases.jsonl"):
        (tmp_path / name).write_text(text)
        arguments = EVAL.parse({"suite": "retrieval", "cases": str(tmp_path / name)})
        return invoke(Call(EVAL, arguments), Context()).scores

    return run


def test_the_three_methods_are_really_three(evaluate, model_folder):
    cache_folder().parent.mkdir(parents=True)
    cache_folder().symlink_to(model_folder.parent)
    scores = evaluate(BY_MEANING)
    passed = {each.contender: each.passed for each in scores.standings}
    assert passed == {"hybrid": 1, "dense": 1, "lexical": 0}


def test_without_the_model_only_lexical_is_scored_and_named_so(offline):
    scores = invoke(Call(EVAL, EVAL.parse({"suite": "retrieval", "quick": True})), Context()).scores
    assert (scores.contender, scores.baselines) == ("lexical", {})
    assert "HF_HUB_OFFLINE is set" in scores.absent["dense"]
    assert {case.split for case in scores.cases} == {"tuning", "held_out"}
    assert scores.passed > 0.8 * scores.total


@pytest.mark.parametrize(
    ("found", "recall", "mrr"), [("a", 1, 1), ("xyb", 1, 1 / 3), ("xyza", 0, 1 / 4), ("", 0, 0)]
)
def test_recall_and_reciprocal_rank(found, recall, mrr):
    outcome = grade(Query(id="q", query="o treino está lento", guides=["a", "b"]), list(found))
    assert outcome.checks == {"portuguese_in_top_3": recall}
    assert outcome.figures == {"recall_at_3": recall, "mrr": mrr, "portuguese_mrr": mrr}


def test_a_guide_for_an_off_topic_query_is_a_failure():
    query = Query(id="q", query="lasagna", guides=[])
    assert [all(grade(query, found).checks.values()) for found in ([], ["a"])] == [True, False]


def test_bundled_queries_have_ids_of_their_own_and_none_is_in_both_splits():
    queries = [each for path in BUNDLED for each in read_queries(path, load_guides())]
    assert len({each.id for each in queries}) == len({q.query for q in queries}) == len(queries)


def test_cases_may_be_toml(evaluate, offline):
    scores = evaluate('off_topic = ["lasagna"]\n[english]\nkafka = ["Kafka lag"]', "ours.toml")
    assert [(c.id, c.passed) for c in scores.cases] == [("kafka-en-1", True), ("off-topic-1", True)]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (BY_MEANING.replace("gpu-", ""), "a.jsonl", "line 1: there is no guide 'throttling'"),
        ('{"id": "a", "query": "", "guides": []}', "a.jsonl", "line 1: the query of a is empty"),
        ("[english]\nkafka = [oops]", "a.toml", "line 2"),
        ("[englsh]", "a.toml", "unknown field `englsh`"),
        ('[english]\nkafak = ["lag"]', "a.toml", "no guide 'kafak'"),
        ("", "a.toml", "holds no case"),
    ],
)
def test_bad_files_are_refused(evaluate, text, name, message):
    with pytest.raises(StokerError, match=message):
        evaluate(text, name)
