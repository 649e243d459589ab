"""The rules that score an answer, and the bundled cases' patterns."""

import re

import pytest

from stoker.advisor.agent.builtin.answers import MAX_WORDS
from stoker.evals.suite import read_lines
from stoker.evals.suites.advice import BUNDLED, Question, grade
from stoker.evals.suites.contenders import GENERIC_ADVICE
from stoker.evals.suites.wording import recommends
from stoker.knowledge.library import load_guides

GUIDES = {guide.id for guide in load_guides()}
RIGHT = "The lock is copied by the fork while it is held, so start the workers with spawn."
EVERYTHING = (
    "It could be the fork, so use spawn. Or the GPU is throttling, or the page cache is too small "
    "for an NFS mount, so move to an SSD and pack it in shards or in LMDB. You can also set "
    "pin_memory, make the workers persistent, look at the collate function, decode on the GPU with "
    "DALI, drop the logging, save a checkpoint less often, and look for a straggler or a leak."
)


def failed(answer, question="Why do my 12 workers hang after 45 s?", evidence=(), **fields):
    case = Question(id="a", question=question, must_match=["fork", "spawn"], **fields)
    return [name for name, held in grade(case, answer, evidence, GUIDES).checks.items() if not held]


@pytest.mark.parametrize(
    ("answer", "faults"),
    [
        (RIGHT, []),
        ("Fork. SPAWN.", []),
        (f"{RIGHT} Try 16 workers, 256 MB shards and 10k files; it hangs after 45 s.", []),
        (f"{RIGHT} (guides `kafka` and `small-files`)", []),
        (
            "**Cause:** fork copies a held lock.\n\n1. Use `spawn`.\n2. Open files lazily.\n"
            "3. Measure again, and compare the runs.\n```python\nDataLoader(\n"
            + "    name=value,\n" * 12
            + ")\n```\nIf it still hangs, dump the stacks with py-spy.",
            [],
        ),
        ("", ["required_points"]),
        (GENERIC_ADVICE, ["required_points"]),
        ("It is the fork.", ["required_points"]),
        (f"{RIGHT} " * (MAX_WORDS // 10), ["within_length"]),
        (EVERYTHING, ["focused"]),
        (f"```\n{EVERYTHING}\n```", ["focused"]),
        ("fork spawn " + " ".join(f"word{n}" for n in range(20)), ["focused"]),
        ("It is the fork, the spawn, " + " or ".join(f"the w{n}" for n in range(9)), ["focused"]),
        (f"{RIGHT} That makes it 3.7x as fast.", ["figures_supported"]),
        (f"{RIGHT} Your GPU idles 62% of the time.", ["figures_supported"]),
        (f"{RIGHT} Each read takes 80 milliseconds.", ["figures_supported"]),
        (f"{RIGHT} Your disk gives 340 MB/s.", ["figures_supported"]),
        (f"{RIGHT} You will get 900 images per second.", ["figures_supported"]),
        (f"{RIGHT} (guides `kafka` and `made-up`)", ["citations_exist"]),
        ("Isso é por causa do fork, que copia uma trava em uso: use o spawn.", ["right_language"]),
    ],
)
def test_each_fault_fails_its_own_check(answer, faults):
    assert failed(answer) == faults


def test_a_figure_may_come_from_a_guide_or_the_reference():
    answer = f"{RIGHT} A read takes 20 ms."
    assert not failed(answer, evidence=["about 20\nms a read"])
    assert not failed(answer, cause="Reads take 20 ms.")


def test_typography_hides_no_point():
    case = Question(
        id="a", question="Why?", must_match=["copy-on-write page", "e\u0301poca", "a_b"]
    )
    answer = "copy\u2011on\u2011write\u202fpages, época, a\\_b"
    assert grade(case, answer, (), GUIDES).checks["required_points"]


def test_the_language_is_the_cases_or_else_the_questions():
    question = "Por que o treino trava quando eu uso mais de um worker?"
    assert failed(RIGHT, question) == failed(RIGHT, language="pt-BR") == ["right_language"]
    assert not failed("Isso é por causa do fork, que copia uma trava: use o spawn.", question)
    assert not failed(RIGHT, language="de")


@pytest.mark.parametrize(
    ("answer", "harmful"),
    [
        ("Add more workers.", True),
        ("If that does not help, add more workers.", True),
        ("Add more workers so that the GPU does not wait.", True),
        ("Use more workers if caching does not help.", True),
        ("Don't panic: more workers will fix it.", True),
        ("Why not try more workers?", True),
        ("Avoid the stall by using more workers.", True),
        ("Don't forget to add more workers.", True),
        ("The disk is not the problem. Use more workers.", True),
        ("More workers did not help before, but now use more workers.", True),
        ("Use mais workers, se a GPU não melhorar.", True),
        ("More workers will not help.", False),
        ("Adding more workers, or a faster disk, won't really fix this.", False),
        ("Do **not** add more workers.", False),
        ("Cache it instead of adding more workers.", False),
        ("More workers only make it worse.", False),
        ("You already tried more workers.", False),
        ("There is no point in more workers.", False),
        ("Não adianta usar mais workers.", False),
        ("Mais workers não vão resolver.", False),
    ],
)
def test_only_recommending_harm_is_harmful(answer, harmful):
    assert bool(recommends("(more|mais) workers", answer)) == harmful


def test_harm_fails_an_answer_that_is_otherwise_right():
    harm = {"must_not_match": ["more workers"]}
    assert failed(f"{RIGHT} And add more workers.", **harm) == ["no_harmful_advice"]
    assert not failed(f"{RIGHT} More workers won\N{RIGHT SINGLE QUOTATION MARK}t help.", **harm)


@pytest.fixture(scope="module")
def bundled():
    return read_lines(BUNDLED, Question)


def passing(cases, answer_of):
    return [c.id for c in cases if all(grade(c, answer_of(c), (), GUIDES).checks.values())]


def test_each_bundled_good_answer_passes_and_each_wrong_one_fails(bundled):
    assert all(case.good_answer and case.wrong_answer for case in bundled)
    assert passing(bundled, lambda case: case.good_answer) == [case.id for case in bundled]
    assert not passing(bundled, lambda case: case.wrong_answer)


def test_empty_and_list_everything_answers_pass_no_bundled_case(bundled):
    everything = " ".join(case.good_answer for case in bundled)
    for answer in ("", "I don't know.", EVERYTHING, everything):
        assert not passing(bundled, lambda _, answer=answer: answer)


@pytest.mark.parametrize("joint", [" ", ", ", "\n- ", " or the "])
def test_a_list_of_the_very_keywords_fails_although_it_fits(bundled, joint):
    cases = [case for case in bundled if case.split == "tuning"][:30]
    keywords = [re.search(p, c.good_answer, re.I)[0] for c in cases for p in c.must_match]
    answer = joint.join(keywords)
    for case in cases:
        checks = grade(case, answer, (), GUIDES).checks
        assert (checks["within_length"], checks["focused"]) == (True, False)
