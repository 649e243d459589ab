"""Drawing, saving, comparing and exporting reports."""

import io
import os
import time
from datetime import datetime
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from rich.console import Console

from stoker.advisor.cli.main import main
from stoker.advisor.folders import data_folder
from stoker.advisor.report import saved, schema
from stoker.advisor.report.dataset import Dataset
from stoker.advisor.report.gpu import Gpu
from stoker.advisor.report.saved import encode_report
from stoker.advisor.report.stream import Stream
from stoker.advisor.report.tuning import Trial, Tuning
from stoker.advisor.units import counted, size
from stoker.advisor.views.export import print_report, report_markdown, report_view
from support import jobs

HOSTILE = (
    "<script>x</script> [a](http://e.example) | **b** _c_ `d` ``` \x1b[31m &amp; www.e.example"
)


def report_file(path, step_ms, batch_size=8, cause="too_few_workers", **more):
    loader = schema.Loader(
        role="training",
        dataset="Rows",
        iterable=False,
        settings={"batch_size": batch_size, "num_workers": 0},
        location=None,
        batches=50,
        mean_wait_ms=1,
    )
    report = schema.Report(
        command="run",
        verdict="input",
        steps=schema.Steps(count=50, mean_ms=step_ms, input_wait_share=0.5),
        loaders=[loader],
        findings=[schema.Finding(cause=cause, summary=more.get("summary", "Slow."))],
        **more,
    )
    path.write_bytes(encode_report(report))
    return path


def compare(tmp_path, *options, **after):
    paths = report_file(tmp_path / "a.json", 40), report_file(tmp_path / "b.json", **after)
    status = main(["compare", *map(str, paths), "--json", str(tmp_path / "out"), *options])
    return status, jobs.read_report((tmp_path / "out").read_text())


def test_compare_shows_what_changed(tmp_path, capsys):
    status, report = compare(tmp_path, step_ms=20, cause="checkpoint")

    found = report.comparison
    assert (status, found.speedup) == (0, 2)
    assert (found.causes_gone, found.causes_new) == (["too_few_workers"], ["checkpoint"])
    assert {"field": "steps.mean_ms", "before": 40, "after": 20} in found.changes
    assert "2.00x as fast" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("after", "options", "status"),
    [
        ({"step_ms": 50}, [], 0),
        ({"step_ms": 50}, ["--max-slowdown", "10"], 1),
        ({"step_ms": 43}, ["--max-slowdown", "10"], 0),
        ({"step_ms": 70, "batch_size": 16}, ["--max-slowdown", "0"], 0),
        ({"step_ms": 30, "batch_size": 4}, ["--max-slowdown", "10"], 1),
        ({"step_ms": None}, ["--max-slowdown", "10"], 1),
    ],
)
def test_a_regression_fails_only_on_request_and_counts_samples(after, options, status, tmp_path):
    assert compare(tmp_path, *options, **after)[0] == status


@pytest.mark.parametrize(
    "changes", [{"verdict": "unknown"}, {"verdict": "hang"}, {"verdict": None, "command": "size"}]
)
def test_a_report_that_could_not_find_a_cause_does_not_clear_it(changes, tmp_path, capsys):
    before, after = report_file(tmp_path / "a.json", 40), tmp_path / "b.json"
    after.write_bytes(
        encode_report(replace(saved.open_report(str(before)), findings=[], **changes))
    )

    for paths in ((before, after), (after, before)):
        main(["compare", *map(str, paths), "--json", "-"])
        report = jobs.read_report(capsys.readouterr().out)
        assert (report.comparison.causes_gone, report.comparison.causes_new) == ([], [])
        assert "cannot show" in report.gaps[0]


def test_a_comparison_of_steps_does_not_pass_for_one_of_samples(tmp_path):
    job = schema.Job(command=["t"], cwd="/", seconds=1, ended_by="exit", exit_status=1)
    _, report = compare(tmp_path, step_ms=20, batch_size=None, job=job)
    assert report.summary == "The later run is 2.00x as fast. The later run hung or failed."
    assert "compares steps" in report.gaps[0]


@pytest.mark.parametrize("name", ["missing.json", "20990101", "empty.json"])
def test_compare_names_a_report_that_it_cannot_open(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").touch()

    assert main(["compare", name, name]) == 1
    assert name in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        assert not {"src", "href"} & {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_exports_hold_the_charts_and_keep_text_as_text(tmp_path):
    trials = [Trial(stage="search", label=HOSTILE, status="done", step_ms=12.5)]
    shares = {"input_wait_share": 0.5, "communication_wait_share": 0.1, "host_share": 0}
    path = report_file(
        tmp_path / "report.json",
        40,
        summary=HOSTILE,
        plan=[schema.PlanItem(action=f"# {HOSTILE}", diff=f"+{HOSTILE}\n```\n{HOSTILE}\n")],
        breakdown=[schema.Part(name="waiting", group="input", share=1, ms=40)],
        timeline=[schema.StepTime(ms=40, wait_ms=20)] * 3,
        ranks=[schema.Rank(rank=0, host="a", steps=50, mean_ms=40, **shares)],
        tuning=Tuning(result="no_gain", isolation="overlay", seconds=1, launches=1, trials=trials),
    )

    main(["analyze", str(path), "--html", f"{path}.html", "--markdown", f"{path}.md"])

    html = Page((tmp_path / "report.json.html").read_text())
    markdown = MarkdownIt().enable("table").render((tmp_path / "report.json.md").read_text())
    for page in (html, Page(markdown)):
        assert page.text.count(HOSTILE.replace("\x1b", "\\x1b")) == 6
        assert not {"script", "a", "strong", "em"} & set(page.tags)
        for title in ("Where a step goes", "Timeline", "Trials", "Ranks", "12.5 ms"):
            assert title in page.text
    assert html.tags.count("rect") == 6


def test_a_gap_in_a_gpus_timeline_is_not_zero():
    gpu = Gpu(
        index=0, uuid=None, name=None, utilization_share=0.9, utilization_timeline=[0.8, None, 1]
    )
    text = report_markdown(schema.Report(command="gpu", gpus=[gpu])).decode()
    assert "| 80.0 % | 90.0 % | 100.0 % |" in text


def test_very_large_and_very_small_figures():
    assert (counted(1_234_567, "batch"), size(4)) == ("1,234,567 batches", "4 B")


def test_code_and_commands_can_be_copied_from_a_narrow_terminal():
    call = f"DeltaTable('/data/{'my tables/' * 9}').optimize.compact()"
    commands = [f"`stoker show {number}`" for number in range(12)]
    diff = f"--- a/t.py\n+++ b/t.py\n@@ -1 +1 @@\n-{call}\n+{call}\n"
    action = f"Run `{call}`. {' or '.join(commands)}"
    report = schema.Report(
        command="dataset",
        summary=f"Then:\n  {call}",
        plan=[schema.PlanItem(action=action, diff=diff, code=call, same_data="failed")],
        hits=[schema.Hit(guide="a", title="A", text=f"```python\n{call}\n```")],
        gaps=["x" * 200],
    )
    terminal, pane = (Console(file=io.StringIO(), width=80) for _ in range(2))

    print_report(report, terminal, "brief")
    pane.print(report_view(report))

    printed, folded = terminal.file.getvalue(), pane.file.getvalue()
    assert printed.count(call) == 6
    assert printed.splitlines().count(call) == 2
    assert all(part in printed for part in (f"\n{diff}", *commands))
    assert "the data is NOT the same" in " ".join(printed.split())
    assert all(len(line) <= 80 for line in printed.splitlines() if call not in line)
    assert max(map(len, folded.splitlines())) <= 80
    assert "".join(folded.split()) == "".join(printed.split())


def test_last_is_the_latest_run_in_any_time_zone_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "last").mkdir()
    with monkeypatch.context() as patch:
        for zone in ("EAST-12", "WEST+12"):
            patch.setenv("TZ", zone)
            time.tzset()
            latest = saved.save(schema.Report(command="gpu"))
            assert latest.id[:11] == datetime.fromisoformat(latest.created).strftime("%Y%m%d-%H")
            time.sleep(0.002)
    time.tzset()
    os.utime(data_folder() / "runs" / latest.id, (0, 0))  # as copying the runs may leave it
    assert saved.open_report("last") == latest


def saved_job(command, folder, diff=None):
    job = schema.Job(
        command=["python", "t.py"], cwd=str(folder), seconds=1, ended_by="exit", exit_status=0
    )
    plan = [schema.PlanItem(action="Change it.", diff=diff, basis="measured")]
    return saved.save(schema.Report(command=command, job=job, plan=plan))


def test_applying_a_run_without_a_diff_says_where_one_is(tmp_path, capsys):
    def refusal():
        assert main(["apply", "last"]) == 1
        return capsys.readouterr().err

    saved_job("run", tmp_path)
    assert "Get one: stoker tune" in refusal()
    tuning = saved_job("tune", tmp_path, diff="--- a/t.py")
    saved.save(schema.Report(command="size"))
    assert f"in {tmp_path}: stoker apply {tuning.id}" in refusal()
    fruitless = saved_job("tune", tmp_path)
    assert f"stoker show {fruitless.id}" in refusal()
    saved_job("run", tmp_path)
    assert tuning.id not in refusal()


def test_the_list_of_runs_tells_them_apart(tmp_path, capsys):
    saved_job("run", tmp_path)
    saved_job("tune", tmp_path)
    files = {"listed_files": 1, "inspected_files": 1, "median_file_bytes": 9}
    dataset = Dataset(path="/photos", format="files", access="index", **files)
    saved.save(schema.Report(command="dataset", dataset=dataset))
    saved.save(schema.Report(command="stream", stream=Stream(url="kafka://b/topic")))
    saved.save(schema.Report(command="analyze", sources=[schema.Source(path="/a/b.log", kind="")]))
    saved.save(schema.Report(command="gpu"))
    assert main(["runs"]) == 0
    subjects = [line.split(maxsplit=1)[1].strip() for line in capsys.readouterr().out.splitlines()]
    assert subjects[1:] == [
        "gpu",
        "analyze: b.log",
        "stream: kafka://b/topic",
        "dataset: /photos",
        "tune: python t.py",
        "python t.py",
    ]


def test_assumptions_are_a_list_in_every_medium(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    page, markdown = tmp_path / "a.html", tmp_path / "a.md"
    figures = ["--gpus", "8", "--sample-bytes", "1MB", "--batch", "8", "--step-ms", "100"]
    assert main(["size", *figures, "--html", str(page), "--markdown", str(markdown)]) == 0
    lines = capsys.readouterr().out.split("Assumptions\n")[1].split("\n\n")[0].splitlines()
    assert {line[:2] for line in lines} == {"- ", "  "}
    assert "<li>Each GPU" in page.read_text()
    assert "<li>Each GPU" in MarkdownIt().render(markdown.read_text())
