"""The default report of a judged job: short, and hiding nothing that a user has to know."""

import io
import math
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console

from stoker.advisor.cli.main import main
from stoker.advisor.report import saved, schema
from stoker.advisor.views.export import print_report
from stoker.tools.evidence.readings import LogColumns, Readings
from support.traces import kernel, training, write_trace

STORED = Path(__file__).parents[1] / "fixtures" / "format1"
REPORTS = [
    saved.open_report(str(path))
    for path in sorted([*STORED.glob("*.json"), *STORED.glob("data/stoker/runs/*/report.json")])
]
JUDGED = [report for report in REPORTS if report.verdict and report.breakdown]
ANSWERS = [report for report in REPORTS if not report.breakdown and report.command != "trace"]
RUN, TUNE = (next(each for each in JUDGED if each.command == name) for name in ("run", "tune"))


def printed(report, detail="brief"):
    console = Console(file=io.StringIO(), width=80)
    print_report(report, console, detail)
    return console.file.getvalue()


def rows_on_screen(text):
    return sum(math.ceil(cell_len(line) / 80) or 1 for line in text.splitlines())


def words(text):
    return " ".join(text.split())


def name_of(report):
    return f"{report.command}-{report.id}"


@pytest.mark.parametrize("report", JUDGED, ids=name_of)
def test_a_stored_diagnosis_is_short_and_has_what_matters(report):
    text = printed(report)

    finding, fix = report.findings[0], report.plan[0]
    assert rows_on_screen(text) <= 25
    assert text.startswith(f"Verdict: {report.verdict}. ")
    assert text.splitlines()[-1].startswith("Left out: ")
    assert text.endswith(f"stoker show {report.id} --full\n")
    needed = [report.summary, finding.summary, fix.action, fix.risk or "", *report.gaps[:3]]
    if at := finding.location:
        needed += [f"{Path(at.file).name}:{at.line}", at.source]
    if fix.speedup:
        needed.append(f"{fix.speedup:.1f}x as fast ({fix.basis}")
    assert [each for each in needed if words(each) not in words(text)] == []


@pytest.mark.parametrize("report", ANSWERS, ids=name_of)
def test_a_report_that_is_itself_the_answer_is_whole(report):
    assert printed(report) == printed(report, "full")


def test_a_tuning_shows_its_change_and_how_to_apply_it():
    text = printed(TUNE)

    assert "\n+for batch in DataLoader(Remote(), batch_size=4, num_workers=6):\n" in text
    assert f"Apply  stoker apply {TUNE.id}\n" in text
    assert "Left out: 1 finding, 2 fixes, 2 gaps." in text
    assert TUNE.plan[0].diff in printed(replace(TUNE, gaps=[]))


def test_the_slow_line_is_shown_where_its_fix_leads():
    text = printed(replace(RUN, plan=[schema.PlanItem(action="Make it cheaper.")]))

    assert RUN.findings[0].cause == "too_few_workers"
    assert RUN.findings[1].location.source in text
    assert "stoker tune -- " in text


def test_gaps_come_in_order_before_the_bar():
    text = printed(replace(RUN, gaps=[f"Gap number {number}." for number in range(20)]))

    shown = [line[7:] for line in text.splitlines() if line.startswith("Gap ")]
    assert shown == [f"Gap number {number}." for number in range(14)]
    assert "6 gaps" in text.splitlines()[-1]
    assert "█" not in text


@pytest.mark.parametrize(
    ("causes", "urgent"),
    [
        (("new", "newer", "newest"), True),
        (("duplicated_samples", "shared_memory", "worker_killed"), None),
    ],
    ids=["as judged", "in an old run"],
)
def test_what_breaks_the_job_is_shown_whatever_comes_first(causes, urgent):
    broken = [schema.Finding(cause=c, summary=f"It has {c}.", urgent=urgent) for c in causes]
    warning = schema.PlanItem(action="Do not give it 2 workers yet.", same_data="failed")
    job = replace(RUN.job, ended_by="exit", exit_status=3, output_tail="a\nKeyError: 7\n")
    report = replace(RUN, job=job, findings=broken + RUN.findings, plan=[*RUN.plan, warning])

    text = words(printed(replace(report, failures=["No room."])))

    needed = ["Failed No room.", "status 3", "KeyError: 7", "train.py:25 in", warning.action]
    assert [each for each in (*needed, *(f.summary for f in broken)) if each not in text] == []


@pytest.mark.parametrize(
    "filler",
    [
        "many words " * 900,
        "x" * 3000,
        "`one " + "long command " * 90 + "`",
        "漢字 " * 500,
        "a\n" * 99,
    ],
    ids=["words", "one word", "command", "wide letters", "lines"],
)
def test_the_longest_report_fits_and_starts_on_all_that_is_needed(filler):
    at = schema.Location(file=f"/{filler}/t.py", line=7, function="f", source=f"SOURCE {filler}")
    findings = [
        schema.Finding(
            cause="duplicated_samples", summary=f"FOUND{n} {filler}", location=at, urgent=True
        )
        for n in range(30)
    ]
    findings[0] = replace(findings[0], location=None)
    diff = "--- a/t.py\n+++ b/t.py\n@@ -1,60 +1,60 @@\n" + f"-{filler[:200]}\n+new\n" * 60
    fix = replace(TUNE.plan[0], action=f"ACTION {filler}", risk=f"RISK {filler}", diff=diff)
    report = replace(
        TUNE,
        summary=f"SUMMARY {filler}",
        job=replace(TUNE.job, exit_status=3, output_tail=filler),
        findings=findings,
        plan=[fix, *[replace(fix, same_data="failed")] * 12],
        readings=Readings(columns=[LogColumns(source="a.log", step=f"STEP {filler}")] * 9),
        failures=[f"FAILURE {filler}"] * 30,
        gaps=[f"GAP {filler}"] * 30,
    )

    text = printed(report)

    assert rows_on_screen(text) <= 25
    needed = ["SUMMARY", "FAILURE", "status 3", "FOUND0", "FOUND2", "t.py:7", "SOURCE", "ACTION"]
    needed += ["4.3x as fast", "+++ b/t.py", "RISK", f"stoker apply {TUNE.id}", "STEP", "GAP"]
    assert [each for each in needed if each not in words(text)] == []
    assert text.splitlines()[-1].startswith("Left out: ")
    assert text.endswith(f"stoker show {TUNE.id} --full\n")


def test_a_run_that_could_not_be_saved_is_printed_whole():
    unsaved = replace(RUN, id=None, gaps=[*RUN.gaps, "The run was not saved."])
    assert printed(unsaved) == printed(unsaved, "full")


def test_full_prints_the_rest_and_files_always_hold_it(tmp_path, capsys):
    run, page = saved.save(RUN), tmp_path / "r.md"

    assert main(["show", run.id, "--markdown", str(page)]) == 0
    assert "Remove or shorten the sleep" not in capsys.readouterr().out
    assert "Remove or shorten the sleep" in page.read_text()
    assert main(["show", run.id, "--full"]) == 0
    assert "Remove or shorten the sleep" in capsys.readouterr().out


def test_a_report_from_a_file_does_not_point_to_a_run_that_is_not_here(capsys):
    assert main(["analyze", str(STORED / "report.json")]) == 0
    assert capsys.readouterr().out.endswith("Add --full to see it all.\n")


def test_a_log_says_which_columns_were_taken(tmp_path, capsys):
    log = tmp_path / "train.csv"
    log.write_text("step,step_time,data_time\n" + "".join(f"{n},0.2,0.1\n" for n in range(50)))

    assert main(["analyze", str(log)]) == 0

    text = capsys.readouterr().out
    assert "Columns of train.csv: step `step_time`, wait `data_time`" in words(text)
    assert "Left out" in text


def test_a_closer_look_has_the_first_rows_unless_more_are_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    path = tmp_path / "trace.json"
    write_trace(path, [*training(), *(kernel(100 + n, 0.5, f"small{n}") for n in range(30))])

    assert main(["trace", str(path)]) == 0
    short = capsys.readouterr().out
    assert main(["trace", str(path), "--top", "30"]) == 0

    assert rows_on_screen(short) <= 25
    assert "Kernels" in short
    assert short.endswith("Add --full to see it all.\n")
    assert capsys.readouterr().out.count("small") >= 25
