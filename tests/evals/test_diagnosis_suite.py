import ast
import builtins
import os
import re
import sys
import threading
from collections import defaultdict
from dataclasses import replace

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.report.schema import Finding, Location, Report
from stoker.evals.cases import HELD_OUT, QUICK, TUNING
from stoker.evals.suite import CannotRun, Options
from stoker.evals.suites import diagnosis
from stoker.evals.suites.diagnosis import check_label, score
from stoker.evals.suites.jobs import SCRIPT, Finished, Timing, disguise, execute

JOBS = {case.name: disguise(case) for case in (*TUNING, *HELD_OUT)}
TORCH = [job.case for name, job in JOBS.items() if not name.startswith(("tf_", "dali_", "lib_"))]
CAUSES = sorted({cause for job in JOBS.values() for cause in job.case.causes})
TELLING = re.compile(
    r"culprit|slow|health|(?<!de)fault|leak|garbage|straggl|deadlock|remote|unsharded|chatty|heavy|"
    r"busy|uneven|mild|severe|workloads",
    re.IGNORECASE,
)


def finding(cause, line=None, rank=None, file=SCRIPT):
    location = line and Location(file=file, line=line, function="f")
    return Finding(cause=cause, summary="", location=location, rank=rank)


def answer(verdict, *findings):
    return Report(command="run", verdict=verdict, findings=list(findings))


def right_findings(job):
    lines = job.culprit_lines
    return [finding(cause, min(lines[cause], default=None), job.case.rank) for cause in lines]


def failed(job, report):
    return {name for name, held in score(job, report).checks.items() if not held}


def test_there_are_enough_jobs_each_at_two_levels_and_a_third_are_held_out():
    levels = defaultdict(set)
    for case in TORCH:
        levels[case.workload, len(case.causes)].add(case.level)
    faults = [count for _, count in levels]
    held_out = {case.workload for case in HELD_OUT if case in TORCH}

    assert len(JOBS) == len(TUNING) + len(HELD_OUT)
    assert (faults.count(0) >= 5, faults.count(1) >= 30, faults.count(2) >= 5) == (True,) * 3
    assert all(each in ({"mild", "severe"}, {"far", "near"}) for each in levels.values())
    assert 0.3 < len(held_out) / len(levels) < 0.4
    assert not held_out & {case.workload for case in TUNING}
    assert {case.name for case in TUNING} >= QUICK


def test_no_copy_gives_its_fault_away():
    for name, job in JOBS.items():
        words = [word for word in job.command if word != sys.executable]
        text = "\n".join([*job.files, *job.files.values(), *words])
        script = ast.parse(job.files[SCRIPT])
        defined = [node.name for node in script.body if hasattr(node, "name")]

        assert not TELLING.findall(text), name
        assert "#" not in text, name
        assert '"""' not in text, name
        assert job.case.workload not in text
        assert not any(f"{cause} " in text for cause in job.case.causes if "_" in cause), name
        assert all(re.fullmatch(r"[Pp]art\d+", each) for each in defined), (name, defined)
        assert not set(job.names) & set(dir(builtins)), name


def test_the_marked_lines_are_found_again_in_the_copy():
    job = JOBS["store_and_snapshots-severe"]
    lines = job.files[SCRIPT].splitlines()
    [reading], [saving] = job.culprit_lines.values()

    assert ".client.open(" in lines[reading - 1]
    assert "torch.save(" in lines[saving - 1]
    assert "serve(0.004)" in job.files[SCRIPT]
    assert set(job.files) == {SCRIPT, "kit.py", "kit_data.py"}
    assert all(all(JOBS[case.name].culprit_lines.values()) for case in HELD_OUT)


def test_the_right_answer_passes_and_an_empty_or_complete_list_never_does():
    for name, job in JOBS.items():
        verdict = job.case.verdict or "input"
        everything = [*right_findings(job), *map(finding, CAUSES)]

        assert not failed(job, answer(verdict, *right_findings(job))), name
        assert "no_false_alarm" in failed(job, answer(verdict, *everything)), name
        assert failed(job, answer("unknown")), name


def test_each_kind_of_mistake_fails_its_own_check():
    job = JOBS["slow_rank-mild"]
    [line] = job.culprit_lines["straggler"]
    right = finding("straggler", line, 1)

    assert failed(job, answer("communication", right)) == {"verdict"}
    assert failed(job, answer("input", finding("straggler", line, 0))) == {"rank"}
    assert failed(job, answer("input", finding("straggler", line, 1, "common.py"))) == {"line"}
    assert failed(job, answer("input", finding("straggler", line + 1, 1), right)) == {"line"}
    assert failed(job, answer("input", right, finding("collective"))) == {"no_false_alarm"}
    assert failed(job, answer("input", right, finding("storage_latency"))) == set()
    assert score(job, answer("host", right)).confusion == ("input", "host")


def test_one_of_two_faults_is_not_enough():
    job = JOBS["restarts_and_logging-mild"]

    assert failed(job, answer("input", right_findings(job)[0])) == {"cause", "line"}


def test_the_generic_diagnosis_passes_only_where_it_is_the_right_one():
    passed = [job for job in JOBS.values() if all(diagnosis.generic(job).checks.values())]

    assert {tuple(job.case.causes) for job in passed} == {("too_few_workers",)}


@pytest.mark.parametrize(
    ("name", "wait", "host"),
    [("no_workers-mild", 0.1, 0.5), ("checkpoints-mild", 0.5, 0.1), ("healthy-near", 0.12, 0)],
)
def test_a_label_that_the_jobs_own_clock_contradicts_is_not_scored(name, wait, host):
    with pytest.raises(CannotRun, match="own clock"):
        check_label(JOBS[name].case, [Timing(wait, 10, host)])


def test_a_missing_library_or_core_is_named(monkeypatch):
    job = JOBS["busy_workers-8-taskset-mild"]
    with pytest.raises(CannotRun, match="needs no_such_library"):
        replace(job, libraries={"no_such_library"}).check_machine()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 9, 7})
    assert job.command[:3] == ["taskset", "--cpu-list", "5,7"]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    with pytest.raises(CannotRun, match="two cores"):
        job.check_machine()


def test_each_job_is_a_case():
    assert [case.id for case in diagnosis.load(Options()).cases] == list(JOBS)


def test_a_process_is_stopped_by_its_words_its_limit_or_the_user(tmp_path):
    words = ["sh", "-c", "echo $XDG_DATA_HOME >&2; sleep 600"]
    cancelled = threading.Event()
    cancelled.set()
    told = execute(words, tmp_path, Context(), until="data\n")

    assert (told.status, told.stderr) == (-15, f"{tmp_path.parent / 'data'}\n")
    assert execute(words, tmp_path, Context(), limit_s=0.1).status == -15
    assert execute(words, tmp_path, Context(cancelled=cancelled)).status == -15


def test_ranks_that_print_at_once_each_give_a_timing():
    line = '{"wait_share": 0.5, "step_ms": 2}'

    assert Finished(0, f"loss 3\n{line}{line}\n\n", "").timings == [Timing(0.5, 2)] * 2
