"""The built-in advisor's answers to symptoms: their shape, their language and constraints."""

import re
from pathlib import Path

import pytest

from stoker.advisor.agent import phrases
from stoker.advisor.agent.builtin.answers import MAX_WORDS, ReplyOptions, what_to_do
from stoker.advisor.agent.builtin.guide_answers import from_guides
from stoker.advisor.agent.constraints import constraints_of, ruling_out
from stoker.advisor.agent.events import Notice, TurnFailed, UserSaid
from stoker.advisor.judging.fixes import within
from stoker.advisor.report.schema import PlanItem, Report
from stoker.evals.suites.wording import language_written
from stoker.knowledge.lexical import statements
from stoker.knowledge.library import load_guides, parse_guide

SMALL_FILES = "millions of tiny files are slow to read"


def said(*messages):
    return constraints_of(map(UserSaid, messages))


@pytest.mark.parametrize("language", ["en", "pt"])
def test_each_of_three_causes_has_a_check_and_a_fix_within_the_limit(language):
    guides = load_guides()
    for start in range(0, len(guides), 3):
        three = (guides * 2)[start : start + 3]
        answer = from_guides(
            " ".join(guide.only_for for guide in three), three, ReplyOptions(language)
        )
        assert len(answer.split()) <= MAX_WORDS
        for label in (phrases.CHECK, phrases.FIX):
            assert answer.count(f"**{label(language)}**") == 3
        assert re.findall(r"\(gui\w+ `(.+?)`\)", answer) == [guide.id for guide in three]
        assert language_written(answer) == language
        assert "em inglês" not in answer


@pytest.mark.parametrize(
    ("fix", "in_english"), [("Read it from the mirror.", True), ("Leia os dados do mirror.", False)]
)
def test_a_guide_without_a_companion_is_quoted_as_it_is(fix, in_english):
    ours = parse_guide("lmdb", f"# Ours\n## Symptoms\nSlow.\n## Fix\n{fix}")
    answer = from_guides("scratch lento", [ours, load_guides()[0]], ReplyOptions("pt"))
    assert fix in answer
    assert answer.count("em inglês") == in_english
    assert "em inglês" not in from_guides("slow scratch", [ours], ReplyOptions("en"))


async def test_the_reply_keeps_to_the_language_last_used(user):
    answer = await user.say("a GPU fica parada no começo de cada época")
    assert "Os workers são recriados a cada época" in answer
    assert Notice(phrases.NO_MODEL.pt) in user.events
    assert await user.say("python train.py") == phrases.DECLINED.pt
    assert (await user.say("qual é a receita de lasanha?")).startswith("Não sei")
    assert await user.say("python train.py is slow") == phrases.DECLINED.en
    assert not user.saw(Notice)


async def test_a_constraint_changes_the_advice_until_it_is_lifted(user):
    assert "Pack the files" in await user.say(SMALL_FILES)
    for message in ("we can't change the format", SMALL_FILES):
        answer = await user.say(message)
        assert "Pack the files" not in answer
        assert "save the file list once" in answer
        assert "as you said “we can't change the format”" in answer
    assert "Pack the files" in await user.say("ok, we can change the format")


async def test_a_constraint_holds_in_portuguese(user):
    assert "Empacote os arquivos" in await user.say("milhões de arquivos pequenos, leitura lenta")
    answer = await user.say("não podemos mudar o formato")
    assert "mpacot" not in answer
    assert "salve a lista de arquivos" in answer
    assert "pois você disse “não podemos mudar o formato”" in answer


@pytest.mark.parametrize(
    "message",
    [
        "não podemos mudar o formato",
        "não temos verba",
        "não temos disco local",
        "não posso mudar o batch",
        "não podemos usar mais workers",
        "não posso instalar nada",
    ],
)
def test_a_constraint_rules_out_as_many_of_a_guides_fixes_in_each_language(message):
    def ruled_out(language):
        return [
            guide.id
            for guide in load_guides()
            for fix in statements(guide.quoted_in(language), "Fix")
            if ruling_out(fix, constraints)
        ]

    constraints = said(message)
    assert ruled_out("pt") == ruled_out("en") != []


@pytest.mark.parametrize(
    ("message", "subjects"),
    [
        ("It's slow, but we can't convert the data.", [{"format"}]),
        ("Não podemos mudar o formato, o que eu faço?", [{"format"}]),
        (
            "The batch size must stay at 256. We have no local disk",
            [{"batch_size"}, {"local_disk"}],
        ),
        ("I can't copy the data to NVMe", [{"local_disk"}]),
        ("don't touch the model", [set()]),
        ("I can't get the GPU above 30%", []),
        ("I can't add workers without a crash", []),
        ("why?\nRuntimeError: cannot change the format", []),
    ],
)
def test_constraints_are_told_from_symptoms(message, subjects):
    assert [each.subjects for each in said(message)] == subjects


def test_a_plan_keeps_to_constraints_and_quotes_a_teams_guide(monkeypatch):
    Path("scratch.md").write_text("# Scratch\n## Symptoms\nSlow.\n## Fix\nRead from /mirror.")
    monkeypatch.setenv("STOKER_GUIDES", ".")
    plan = [PlanItem(action="Pack", needs=["format"]), PlanItem(action="Wait", guides=["scratch"])]
    reader = ReplyOptions(constraints=said("the format is fixed"))
    answer = what_to_do(within(Report(command="dataset", plan=plan), {"format"}), reader)
    assert "1. Wait" in answer
    assert "Read from /mirror." in answer
    assert "Pack" not in answer


def test_a_plans_guide_is_quoted_in_portuguese():
    report = Report(command="dataset", plan=[PlanItem(action="Wait", guides=["small-files"])])
    answer = what_to_do(report, ReplyOptions("pt", said("não podemos mudar o formato")))
    assert "**Milhões de arquivos pequenos**" in answer
    assert "salve a lista de arquivos" in answer
    assert "mpacot" not in answer


async def test_a_symptom_is_answered_although_its_run_is_declined(user):
    answer = await user.say("python train.py pauses at the start of every epoch")
    assert user.asked
    assert "guide `persistent-workers`" in answer


@pytest.mark.parametrize(
    "text",
    [
        "my step has @tf.function on it and keeps retracing",
        "workers die with a bus error, and /dev/shm is 64 MB",
        "DataLoader worker (pid 4242) is killed by signal",
    ],
)
async def test_names_in_a_symptom_are_not_requests(user, text):
    assert "Possible causes" in await user.say(text)
    assert not user.asked
    assert not user.saw(TurnFailed)
