"""`stoker eval advice`. The scripted endpoint tests the harness, and says nothing of quality."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.folders import state_folder
from stoker.evals.capability import EVAL
from stoker.evals.suite import MAX_CASES, MAX_FILE_BYTES, read_lines
from stoker.evals.suites.advice import Question
from stoker.tools.errors import StokerError, UsageError
from support.endpoint import Endpoint, Reply, call
from support.jobs import read_report, stoker

PAUSE = {"id": "pause", "question": "GPU pauses between epochs", "must_match": ["persistent"]}
RIGHT = "The workers restart, so make them persistent."


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def endpoint(monkeypatch):
    with Endpoint() as endpoint:
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        monkeypatch.setenv("STOKER_MODEL", "scripted")
        yield endpoint


def write(*lines):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    Path("cases.jsonl").write_text(text)


def evaluate(*lines, context=None, **options):
    if lines:
        write(*lines)
    arguments = EVAL.parse({"suite": "advice", "cases": "cases.jsonl", **options})
    return invoke(Call(EVAL, arguments), context or Context())


def passes(report):
    return {each.contender: each.passed for each in report.scores.standings if each.split == "all"}


def test_without_a_model_the_built_in_advisor_is_tested_from_the_command_line():
    write(PAUSE, {"id": "odd", "question": "<b>lasagna</b>?", "must_match": ["oven"]})
    words = ["--cases", "cases.jsonl", "--json", "-", "--html", "page.html", "--resume"]
    result = stoker("eval", "advice", *words, "--threshold", ".6")
    scores = read_report(result.stdout).scores
    assert (scores.contender, scores.passed, scores.total) == ("built-in advisor", 1, 2)
    assert [(case.id, case.passed) for case in scores.cases] == [("pause", True), ("odd", False)]
    assert "No model is connected" in scores.absent["model with Stoker"]
    assert (result.returncode, "Starting anew" in result.stderr) == (1, True)
    assert "&lt;b&gt;lasagna" in Path("page.html").read_text()
    assert not (state_folder() / "conversations").exists()


async def test_a_chat_can_run_it_and_stays_the_only_conversation():
    async def show(_):
        pass

    write(PAUSE)
    chat = Conversation(None, Transcript.new())
    screen = SimpleNamespace(show=show)
    await chat.command("/eval advice --cases cases.jsonl", screen, threading.Event())
    [kept] = Transcript.recent()
    assert (kept.id, kept.last_measurement().scores.passed) == (chat.transcript.id, 1)


def test_a_teams_guide_changes_the_score(monkeypatch):
    case = {"id": "ours", "question": "reads on orion crawl", "must_match": ["/mirror"]}
    assert evaluate(case).scores.passed == 0
    Path("orion.md").write_text("# Orion\n## Symptoms\nReads on orion crawl.\n## Fix\nUse /mirror.")
    monkeypatch.setenv("STOKER_GUIDES", ".")
    assert evaluate(against="last").comparison.scores[0].better == ["ours"]


def test_the_model_answers_with_stoker_and_alone_and_never_sees_the_labels(endpoint):
    endpoint.script = [call("search_guides", query="epochs"), f"{RIGHT} (guide `kafka`)", "Reboot."]
    report = evaluate({**PAUSE, "cause": "Respawning."})
    assert passes(report) == {
        "model with Stoker": 1,
        "built-in advisor": 1,
        "model alone": 0,
        "generic advice": 1,
    }
    assert (report.scores.model, report.failures) == ("scripted", [])
    assert ["tools" in request for request in endpoint.requests] == [True, True, False]
    assert "Respawning" not in json.dumps(endpoint.requests)


def test_builtin_spends_no_tokens(endpoint):
    assert evaluate(PAUSE, builtin=True).scores.contender == "built-in advisor"
    assert not endpoint.requests


def test_a_command_in_a_question_is_never_run(endpoint, tmp_path):
    endpoint.script = [call("profile_job", command=f"touch {tmp_path}/ran"), RIGHT, RIGHT]
    assert "Refused: " in evaluate(PAUSE).scores.cases[0].transcript
    assert not (tmp_path / "ran").exists()


def test_an_empty_reply_is_a_wrong_answer(endpoint):
    endpoint.script = ["", ""]
    scores = evaluate(PAUSE).scores
    assert (scores.passed, scores.total, scores.unscored) == (0, 1, [])


@pytest.mark.parametrize("fault", [Reply("no", status=401), Reply(RIGHT, drops=True)])
def test_an_endpoints_failure_is_an_error_and_no_answer(endpoint, fault):
    endpoint.script = [fault] * 6
    report = evaluate(PAUSE, threshold=0)
    assert list(passes(report)) == ["built-in advisor", "generic advice"]
    assert [each.status for each in report.scores.unscored] == ["error", "error"]
    assert (report.scores.total, len(report.failures)) == (0, 2)
    endpoint.script = [RIGHT, RIGHT]
    assert not evaluate(threshold=1, resume=True).failures


def test_a_stalled_model_can_be_interrupted(endpoint):
    cancelled = threading.Event()
    endpoint.script = [RIGHT, lambda _: cancelled.set() or Reply("The", stalls=True)]
    report = evaluate(PAUSE, context=Context(cancelled=cancelled))
    assert list(passes(report)) == ["model with Stoker", "built-in advisor"]
    assert not report.scores.finished


def test_the_judges_grade_is_apart_and_decides_nothing(endpoint):
    endpoint.script = [RIGHT, "Not Grade: 5.\n**Grade:** 1", "Grade: 4", "No.", "Grade: 5", "Hm."]
    report = evaluate(PAUSE, judge_model="other")
    overall = [each for each in report.scores.standings if each.split == "all"]
    assert [each.judge_grade and each.judge_grade.mean for each in overall] == [1, 4, 5, None]
    assert [each.passed for each in overall] == [1, 1, 0, 1]
    assert [request["model"] for request in endpoint.requests[:2]] == ["scripted", "other"]


def test_the_judge_needs_a_model():
    with pytest.raises(UsageError, match="No model"):
        evaluate(PAUSE, judge=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "b", "question": "\\s"}', "malformed.*backslash"),
        ("[1]", "one whole JSON object"),
        ('{"more": ' + "[" * 100_000, "one whole JSON object"),
        (PAUSE, "is on line 1 too"),
        ({**PAUSE, "id": " "}, "id is empty"),
        ({**PAUSE, "question": " "}, "the question must have"),
        ({"id": "b", "question": "why?"}, "missing required field `must_match`"),
        ({**PAUSE, "must_match": "fork"}, "Expected `array`"),
        ({**PAUSE, "must_match": []}, "must_match is empty"),
        ({**PAUSE, "must_match": ["item("]}, "no regular expression"),
        ({**PAUSE, "must_not_match": ["a|"]}, "even an empty answer"),
        ({**PAUSE, "must_match": ["\bram"]}, "backspace"),
        ({**PAUSE, "split": "test"}, "split.*Write tuning or held_out"),
        ({**PAUSE, "must_not_mach": ["reboot"]}, "no field. Write 'must_not_match'"),
    ],
    ids=range(14),
)
def test_a_bad_case_is_refused_by_its_line(line, message):
    with pytest.raises(StokerError, match=f"cases.jsonl, line 3: .*{message}"):
        evaluate(PAUSE, "", line)


def test_a_bad_file_is_refused():
    many = "\n".join(json.dumps({**PAUSE, "id": str(n)}) for n in range(MAX_CASES + 1))
    with pytest.raises(StokerError, match="No such file"):
        evaluate()
    for content, message in [
        (b"\n", "holds no case"),
        (b"\n\xe9", "line 2: not UTF-8"),
        (b" " * (MAX_FILE_BYTES + 1), "over 10 MB"),
        (many.encode(), "over 2,000 cases"),
    ]:
        Path("cases.jsonl").write_bytes(content)
        with pytest.raises(StokerError, match=message):
            evaluate()


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_on_another_system_is_read(newline):
    line = json.dumps({**PAUSE, "source": "a\N{LINE SEPARATOR}b", "fix": None}, ensure_ascii=False)
    lines = [line, "", json.dumps({**PAUSE, "id": "again"}), ""]
    Path("cases.jsonl").write_bytes(newline.join(lines).encode("utf-8-sig"))
    assert [case.id for case in read_lines(Path("cases.jsonl"), Question)] == ["pause", "again"]
