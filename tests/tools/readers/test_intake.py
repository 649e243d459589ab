import functools
import gzip
import json
import os
import subprocess

import psutil
import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.folders import data_folder
from stoker.advisor.report.saved import encode_report
from stoker.tools.errors import StokerError
from stoker.tools.readers import content, intake, listing
from stoker.tools.readers.timelines.measure import read_timeline
from support import jobs
from support.files import SAMPLE_FILES, analyze, analyze_texts, figures, sample
from support.traces import training, write_trace


def write_rank(path, rank):
    return write_trace(path, training(load_ms=30), distributedInfo={"rank": rank, "world_size": 2})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("hello\n", "no known kind"),
        (b"\x89PNG" + bytes(range(256)), "binary file"),
        (sample("fio")[:400], "cut off"),
        (sample("key_averages")[:900], "cut off"),
        (sample("nvidia_smi_table")[:640], "cut off"),
        (sample("traceback")[:120], "cut off"),
        (gzip.compress(sample("iostat").encode())[:-30], "cut off"),
        ('{"fio version": ' + "[" * 100_000, "nests too deeply"),
        (b"NVIDIA Tegra Profiler Report\0", "nsys export --type sqlite"),
        (b"\x0a\xa6\x01\x12\x09/host:CPU\x1a", "TensorFlow"),
        ('{"format": 2, "command": "run"}', "newer Stoker"),
        ('{"cells": [{"source": ["DataLoader(rows)"]}], "nbformat": 4}', "nbconvert"),
        ('{"loader": "DataLoader(rows)"}', "no known kind"),
        ("index,utilization.gpu [%]\n0,0.95\n0,1\n", "0.95% or 95%"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_and_the_others_are_read(tmp_path, text, cause):
    with pytest.raises(StokerError, match=f"file0 .*{cause}"):
        analyze_texts(tmp_path, text)
    report = analyze_texts(tmp_path, text, sample("step_log"))
    assert (report.verdict, len(report.sources)) == ("input", 1)
    assert cause in report.failures[0]


def test_from_the_command_line():
    done = jobs.stoker("analyze", "-", "missing", os.devnull, "--json", "-", input=sample("tqdm"))
    assert done.returncode == 1
    assert json.loads(done.stdout)["sources"] == [{"path": "standard input", "kind": "tqdm"}]
    assert "Cannot read missing" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_pipe_without_a_writer_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StokerError, match="is empty"):
        analyze(tmp_path / "pipe")


def test_a_folder_of_ranks_is_read_in_parallel_and_outranks_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "WORTH_SHARING_BYTES", 0)
    (tmp_path / "traces").mkdir()
    for rank in (0, 1):
        write_rank(tmp_path / "traces" / f"rank{rank}", rank)
    (tmp_path / "job.log").write_text(sample("step_log"))
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "traces" / "rank2.json").write_text('{"traceEvents": [{"ph": "X"')

    report = analyze(tmp_path, tmp_path / "job.log")

    assert [source.kind for source in report.sources] == ["step_log", "kineto", "kineto"]
    assert report.steps.input_wait_share == pytest.approx(0.3, abs=0.01)
    assert [rank.rank for rank in report.ranks] == [0, 1]
    assert ["rank2.json" in failure for failure in report.failures] == [True]
    assert any("config.json" in gap for gap in report.gaps)


def test_the_probes_working_files_are_passed_over_but_not_names_like_theirs(tmp_path):
    for name in ("fault", "control", "a.stack", "a.7.partial"):
        (tmp_path / name).write_text("x")
    (tmp_path / "default").write_text(sample("step_log"))

    report = analyze(tmp_path)

    assert [source.kind for source in report.sources] == ["step_log"]
    assert not any(word in gap for gap in report.gaps for word in ("control", ".stack", ".partial"))


def test_cancelling_says_so(tmp_path):
    context = Context(progress=lambda _: context.cancelled.set())
    report = analyze(*(write_rank(tmp_path / f"{n}", n) for n in (0, 1)), context=context)
    assert (report.verdict, report.failures) == (None, ["Interrupted before every file was read."])


def test_cancelling_ends_the_readers_and_no_other_process(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "WORTH_SHARING_BYTES", 0)
    os.mkfifo(tmp_path / "endless")
    before = set(psutil.Process().children())
    others = []

    def cancel():
        others.append(subprocess.Popen(["sleep", "60"]))
        raise InterruptedError

    entry = listing.Entry(tmp_path / "endless", "endless")
    with pytest.raises(InterruptedError):
        list(intake.read_timelines([(entry, "kineto")] * 2, cancel))
    left = set(psutil.Process().children()) - before
    others[0].kill()
    others[0].wait()
    assert [each.pid for each in left] == [others[0].pid]


def test_a_killed_reader_loses_only_its_own_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "WORTH_SHARING_BYTES", 0)
    monkeypatch.setattr(intake, "MAX_PROCESSES", 1)
    os.mkfifo(tmp_path / "endless")
    paths = [tmp_path / "endless", write_rank(tmp_path / "rank", 0)]
    before = set(psutil.Process().children())

    @functools.cache  # only once
    def kill_the_reader():
        (set(psutil.Process().children()) - before).pop().kill()

    timelines = [(listing.Entry(path, path.name), "kineto") for path in paths]
    lost, read = intake.read_timelines(timelines, kill_the_reader)
    assert str(lost).startswith("The process that read endless was ended by SIGKILL.")
    assert read == read_timeline(paths[1], "kineto", "rank")


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~no-such-user.log").write_text(sample("step_log"))
    assert analyze("~no-such-user.log").verdict == "input"


def test_one_log_may_hold_several_kinds(tmp_path):
    report = analyze_texts(tmp_path, "".join(map(sample, ["nvidia_smi_table", "step_log", "tqdm"])))
    assert (report.verdict, len(report.gpus), report.sources[0].kind) == ("input", 2, "step_log")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_log_is_read_in_evenly_spread_blocks(tmp_path, monkeypatch, pack, encoding):
    monkeypatch.setattr(content, "MAX_LOG_CHARS", 100_000)
    monkeypatch.setattr(content, "BLOCK_CHARS", 200)
    text = "".join(
        f"iter {n} time: 1.0 data_time: {0.8 if 2000 <= n < 8000 else 0.0}\n" for n in range(10_000)
    )
    (tmp_path / "log").write_bytes(pack((text + sample("traceback")).encode(encoding)))
    shown = []
    report = analyze(tmp_path / "log", context=Context(progress=shown.append))
    assert report.steps.input_wait_share == pytest.approx(0.48, abs=0.01)
    assert (report.steps.count, report.findings[0].cause) == (
        pytest.approx(9999, abs=200),
        "shared_memory",
    )
    assert any("evenly spread" in gap for gap in report.gaps)
    assert shown[-1].text.endswith("%")


def test_an_error_in_the_middle_of_a_long_log_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "MAX_LOG_CHARS", 200_000)
    noise = ("waiting for the other nodes " * 4 + "\n") * 3000
    (tmp_path / "log").write_text(noise + sample("traceback") + noise)
    assert analyze(tmp_path / "log").findings[0].cause == "shared_memory"


def test_a_long_read_can_be_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "MAX_LOG_CHARS", 100_000)
    (tmp_path / "log").write_text(sample("step_log") * 1000)
    context = Context(progress=lambda step: "%" in step.text and context.cancelled.set())
    assert analyze(tmp_path / "log", context=context).failures == [
        "Interrupted before every file was read."
    ]


def test_a_refusal_still_writes_its_json(tmp_path):
    done = jobs.stoker("analyze", "-", "--json", "-", input="epoch 1 loss 0.5\n" * 5)
    [failure] = json.loads(done.stdout)["failures"]
    assert (done.returncode, failure in done.stderr) == (1, True)
    assert "step_time: 0.52 data_time: 0.21" in failure


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(9 * 10**9)
    (tmp_path / "bomb").write_bytes(gzip.compress(b"x\n" * 5_000_000) * 1000)
    monkeypatch.setattr(content, "MAX_LOG_CHARS", 2 * 10**6)
    monkeypatch.setattr(listing, "MAX_FILES", 1)
    for name, cause in [("huge", "8 GB"), ("bomb", "8 GB"), ("", "stoker dataset")]:
        with pytest.raises(StokerError, match=cause):
            analyze(tmp_path / name)


def test_a_saved_analysis_is_judged_again_and_a_report_is_reopened(tmp_path):
    first = analyze(*(SAMPLE_FILES[name] for name in ("step_log", "iostat", "nvidia_smi_csv")))
    assert figures(analyze(data_folder() / "runs" / first.id)) == figures(first)
    reopened = analyze_texts(tmp_path, encode_report(first).decode().encode("utf-16"))
    assert (figures(reopened), reopened.sources[0].kind) == (figures(first), "stoker_report")
