"""The harness, on made-up suites."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from stoker.advisor.agent.slash import parse_slash_command
from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.tuning import COMPARE
from stoker.advisor.capabilities.handlers.saved_runs import sign_test
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.config import team_guides_folder
from stoker.advisor.folders import data_folder, state_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Change, Report
from stoker.advisor.views.export import report_html, report_markdown, report_view
from stoker.evals.capability import EVAL
from stoker.evals.command import score_suite
from stoker.evals.runner import MAX_ERRORS_IN_A_ROW
from stoker.evals.suite import CannotRun, Case, Outcome, Suite
from stoker.evals.tally import interval
from stoker.tools.errors import StokerError, UsageError


def cases(count=6, mark=""):
    """Every third is held out, and the first two are quick."""
    return [
        Case(f"c{n}", "held_out" if n % 3 == 2 else "tuning", f"{n}{mark}", quick=n < 2)
        for n in range(count)
    ]


class Player:
    """Fails the cases in `wrong`, and raises what `raises` holds for a case."""

    def __init__(self, *wrong, raises=None, stop_at=None):
        self.wrong, self.raises, self.stop_at, self.asked = wrong, raises or {}, stop_at, []

    def __call__(self, case, scratch, context):
        self.asked.append(case.id)
        if case.id == self.stop_at:
            context.cancelled.set()
        if case.id in self.raises:
            raise self.raises[case.id]
        right = case.id not in self.wrong
        return Outcome(
            checks={"right_cause": right, "short": True},
            figures={"gain": float(case.id[1:]), "undefined": float("nan")},
            confusion=("input", "input" if right else "host"),
            transcript=f"said <script>{case.id}</script> ```\x1b[2J password=hunter22",
        )


def score(player, *, suite=None, context=None, **options):
    suite = Suite(**{"cases": cases(), "contenders": {"ours": player}, **(suite or {})})
    return score_suite(suite, EVAL.parse({"suite": "diagnosis", **options}), context or Context())


def on_screen(report):
    console = Console(width=80, record=True)
    console.print(report_view(report))
    return console.export_text()


def test_scores_are_of_the_first_contender_with_baselines_and_splits_apart():
    player = Player("c0", "c2")
    contenders = {"ours": player, "theirs": Player("c0", "c1", "c3")}
    report = score(player, suite={"contenders": contenders, "absent": {"big": "No model."}})
    scores = report.scores
    assert (scores.passed, scores.total, report.failures) == (4, 6, [])
    assert [case.id for case in scores.cases if not case.passed] == ["c0", "c2"]
    standings = {(each.contender, each.split): each for each in scores.standings}
    assert {key: (each.passed, each.total) for key, each in standings.items()} == {
        ("ours", "tuning"): (3, 4),
        ("ours", "held_out"): (1, 2),
        ("ours", "all"): (4, 6),
        ("theirs", "tuning"): (1, 4),
        ("theirs", "held_out"): (2, 2),
        ("theirs", "all"): (3, 6),
    }
    tuning = standings["ours", "tuning"]
    assert tuning.checks["right_cause"].mean == 0.75
    assert {name: each.mean for name, each in tuning.figures.items()} == {"gain": 2}
    assert [(each.given, each.tries) for each in tuning.confusion] == [("host", 1), ("input", 3)]
    screen = on_screen(report)
    for text in ("3/4 75% (30-95)", "Confusion", "Absent: big", "model-label"):
        assert text in screen
    assert screen.count("c0 failed on: right cause") == 1
    assert "c2" not in screen
    assert "said" not in screen
    assert saved.load("last") == report


def test_files_hold_each_failing_transcript_as_text_without_secrets():
    report = score(Player("c0", "c2"))
    page, markdown = report_html(report).decode(), report_markdown(report).decode()
    assert [n for n in range(6) if f"&lt;script&gt;c{n}&lt;" in page] == [0, 2]
    assert "````text\nsaid <script>c2" in markdown
    assert "<script" not in page
    assert page.count("c0 failed on") == markdown.count("c0 failed on") == 1
    assert "--html" in on_screen(report)
    assert "--html" not in page + markdown
    assert "\x1b" not in page + markdown
    assert b"hunter22" not in saved.encode_report(report)


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"split": "held-out"}, ["c2", "c5"]),
        ({"quick": True}, ["c0", "c1"]),
        ({"only": "3"}, ["c3"]),
        ({"only": "c[1-3]", "split": "tuning"}, ["c1", "c3"]),
    ],
)
def test_cases_can_be_chosen(options, ids):
    assert [case.id for case in score(Player(), **options).scores.cases] == ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "zz"}, "None of the 6"),
        ({"split": "a"}, "no split"),
        ({"threshold": 80}, "threshold"),
    ],
)
def test_a_bad_choice_is_misuse(options, message):
    with pytest.raises(UsageError, match=message):
        score(Player(), **options)


def test_repeats_of_a_steady_contender_do_not_narrow_the_interval():
    once, often = (score(Player("c0"), repeats=n).scores for n in (1, 20))
    assert [each.interval for each in once.standings] == [each.interval for each in often.standings]
    assert (often.total, often.cases[0].tries) == (6, 20)


def test_a_flaky_case_counts_by_its_share_and_keeps_its_failing_transcript():
    results = iter([True, False, True, True])

    def flaky(*_):
        right = next(results)
        return Outcome(checks={"right": right}, transcript=f"it was {right}")

    report = score(flaky, only="c0", repeats=4, threshold=0.75)
    [case] = report.scores.cases
    assert (case.passed, case.passed_tries, case.transcript) == (False, 3, "it was False")
    assert (report.scores.standings[0].pass_share, report.failures) == (0.75, [])


def test_the_statistics_match_published_values():
    # Newcombe (1998), the score method for 81 of 263 and 0 of 20.
    assert interval([1] * 81 + [0] * 182, 1) == (0.2553, 0.3662)
    assert interval([0] * 20, 5) == (0, 0.1611)
    assert interval([0.4, 0.6] * 10, 5) == interval([0, 1] * 50, 1)
    assert (sign_test(9, 1), sign_test(0, 0), sign_test(3, 3)) == (22 / 1024, 1, 1)
    assert sign_test(3000, 2000) < 1e-40


@pytest.mark.parametrize(("threshold", "fails"), [(0.5, False), (0.51, True), (0, False)])
def test_the_threshold_decides_failure(threshold, fails):
    assert bool(score(Player("c0", "c1", "c2"), threshold=threshold).failures) == fails


def test_a_skipped_case_is_not_scored_and_spoils_a_threshold_unless_allowed():
    player = Player(raises={"c1": CannotRun("It needs 4 cores.")})
    report = score(player)
    assert (report.scores.total, report.failures) == (5, [])
    assert report.gaps == ["Skipped c1: It needs 4 cores."]
    assert "could not run" in score(player, threshold=0).failures[0]
    assert not score(player, threshold=1, allow_skipped=True).failures
    assert score(player, only="c1", threshold=0, allow_skipped=True).failures


@pytest.mark.parametrize("error", [StokerError("It is down."), KeyError("bug")])
def test_an_error_is_no_wrong_answer_and_is_tried_again_on_resuming(error):
    report = score(Player(raises={"c1": error}), threshold=0, allow_skipped=True)
    assert (report.scores.passed, report.scores.total) == (5, 5)
    assert [(each.id, each.status) for each in report.scores.unscored] == [("c1", "error")]
    assert len(report.failures) == 2
    mended = Player()
    assert not score(mended, threshold=1, resume=True).failures
    assert mended.asked == ["c1"]


def test_errors_in_a_row_end_the_run_although_a_baseline_works():
    down = Player(raises={case.id: StokerError("Down.") for case in cases()})
    report = score(down, suite={"contenders": {"ours": down, "fixed": Player()}})
    assert len(down.asked) == MAX_ERRORS_IN_A_ROW
    assert "no case was scored" in on_screen(report)


def test_an_interrupted_run_fails_its_threshold_and_resumes_where_it_stopped():
    report = score(Player("c0", stop_at="c3"), threshold=0)
    assert (report.scores.total, report.scores.finished) == (3, False)
    assert "threshold is not met" in report.failures[1]
    rest = Player()
    scores = score(rest, resume=True).scores
    assert (rest.asked, scores.passed, scores.total) == (["c3", "c4", "c5"], 5, 6)
    assert not list(state_folder().rglob("*.jsonl"))


def test_an_interrupted_run_claims_no_tries_that_it_did_not_make():
    screen = on_screen(score(Player(stop_at="c3"), repeats=5))
    assert "passed in each try made" in screen
    assert "5 tries" not in screen


def test_a_killed_run_resumes_past_half_a_line():
    code = (
        "import os, runpy, sys; names = runpy.run_path(sys.argv[1]); play = names['Player']()\n"
        "names['score'](lambda c, *a: os.kill(os.getpid(), 9) if c.id == 'c4' else play(c, *a))"
    )
    env = {**os.environ, "TMPDIR": os.environ["XDG_CACHE_HOME"].removesuffix("cache")}
    killed = subprocess.run([sys.executable, "-c", code, __file__], env=env)
    assert killed.returncode == -signal.SIGKILL
    [journal] = state_folder().rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-20])
    score(Player(stop_at="c4"), resume=True)
    rest = Player()
    assert score(rest, resume=True).scores.passed == 6
    assert rest.asked == ["c4", "c5"]


@pytest.mark.parametrize("changed", ["model", "guides", "cases", "search"])
def test_resuming_mixes_in_nothing_of_another_setup(changed, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_GUIDES", str(tmp_path))
    guide = tmp_path / "ours.md"
    guide.write_text("# Ours\n## Symptoms\nSlow.\n## Fix\nWait.")
    score(Player(stop_at="c3"))
    if changed == "guides":
        guide.write_text(guide.read_text() + " Then look again.")
    suite = {
        "model": {"model": "other"},
        "cases": {"cases": cases(mark="edited")},
        "search": {"conditions": {"search": "lexical"}},
    }.get(changed)
    again, said = Player(), []
    score(again, suite=suite, context=Context(said.append), resume=True)
    assert len(again.asked) == 6
    assert Progress(f"Starting anew, as the unfinished run differs in: {changed}.", True) in said


def test_a_journal_of_another_format_is_refused_and_a_new_run_replaces_it():
    score(Player(stop_at="c3"))
    [journal] = state_folder().rglob("*.jsonl")
    journal.write_text(journal.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(StokerError, match="another version"):
        score(Player(), resume=True)
    assert score(Player()).scores.total == 6


def test_a_run_goes_on_where_no_journal_can_be_written(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    report = score(Player())
    assert report.scores.passed == 6
    assert "--resume cannot work" in report.gaps[0]


def test_the_same_run_cannot_go_twice_at_once():
    state = os.environ["XDG_STATE_HOME"]

    def starts_another(*_):
        os.environ["XDG_STATE_HOME"] = state
        return score(Player(), only="c0")

    assert "already running" in score(starts_another, only="c0").gaps[0]


def test_a_run_leaves_only_its_report_and_sees_the_teams_guides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKER_GUIDES", "team")
    before = dict(os.environ)

    def messy(case, scratch, context):
        checks = {"fresh": not os.listdir(), "guides": team_guides_folder() == tmp_path / "team"}
        saved.save(Report(command="run"))
        (state_folder() / "conversations").mkdir(parents=True)
        Path("litter").touch()
        return Outcome(checks=checks)

    report = score(messy)
    assert report.scores.passed == 6
    assert [path.name for path in (data_folder() / "runs").iterdir()] == [report.id]
    assert [path.name for path in state_folder().rglob("*")] == ["evals"]
    assert (dict(os.environ), Path.cwd(), os.listdir()) == (before, tmp_path, [])


def test_a_suite_without_a_contender_says_why_and_scores_nothing():
    report = score(None, suite={"contenders": {}, "absent": {"ours": "It needs a model."}})
    assert (report.scores, report.gaps) == (None, ["Absent: ours. It needs a model."])
    assert report.failures


def test_two_runs_are_paired_by_case_and_fingerprint():
    many = cases(12)
    before = score(Player(*(f"c{n}" for n in range(10))), suite={"cases": many})
    edited = [*cases(1, "edited"), *many[1:]]
    after = score(Player("c10"), suite={"cases": edited}, against="last")
    overall = after.comparison.scores[-1]
    assert (overall.paired, len(overall.better), overall.worse) == (11, 9, ["c10"])
    assert "better, by more than chance (p = 0.021)" in after.summary
    assert "Not compared: 1 case" in after.gaps[0]
    compared = invoke(
        Call(COMPARE, COMPARE.parse({"before": before.id, "after": after.id})), Context()
    )
    assert compared.comparison.scores == after.comparison.scores
    assert Change(field="figures.gain", before=6, after=6) in compared.comparison.changes
    assert "Worse: c10" in on_screen(compared)
    assert json.loads(saved.encode_report(compared))["comparison"]["scores"][0]["split"] == "tuning"


def test_last_is_the_newest_run_of_the_same_suite():
    score(Player("c0"))
    score_suite(Suite(cases(), {"ours": Player()}), EVAL.parse({"suite": "fixes"}), Context())
    saved.save(Report(command="size"))
    assert score(Player(), against="last").comparison.scores[-1].better == ["c0"]


def test_a_resumed_run_is_not_compared_with_its_own_beginning():
    with pytest.raises(UsageError, match="No finished run of diagnosis"):
        score(Player(), against="last")
    score(Player("c0"))
    score(Player(stop_at="c3"), against="last")
    overall = score(Player(), against="last", resume=True).comparison.scores[-1]
    assert (overall.paired, overall.better) == (6, ["c0"])


def test_a_small_change_could_be_chance():
    score(Player("c0", "c1"))
    assert "2 got better and 0 worse, which could be" in score(Player(), against="last").summary


def test_only_a_run_of_the_same_suite_can_be_compared_and_that_is_known_first():
    other = score_suite(
        Suite(cases(), {"ours": Player()}), EVAL.parse({"suite": "fixes"}), Context()
    )
    job, player = saved.save(Report(command="run")), Player()
    for name, message in ((other.id, "scored fixes"), (job.id, "holds no scores")):
        with pytest.raises(UsageError, match=message):
            score(player, against=name)
    with pytest.raises(UsageError, match="holds no scores"):
        invoke(Call(COMPARE, COMPARE.parse({"before": other.id, "after": job.id})), Context())
    assert not player.asked


def test_a_chat_is_told_what_a_suite_costs():
    assert "spends tokens" in parse_slash_command("/eval advice --repeats 3").approval


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "advise"}, "Choose one of"),
        ({"suite": "fixes", "cases": "ours.jsonl"}, "bundled jobs only"),
        ({"suite": "diagnosis", "judge": True}, "Only the advice suite"),
    ],
)
def test_misuse_is_known_before_anything_is_approved_or_run(options, message):
    with pytest.raises(UsageError, match=message):
        EVAL.approval(EVAL.parse(options))
    with pytest.raises(UsageError, match=message):
        invoke(Call(EVAL, EVAL.parse(options)), Context())
