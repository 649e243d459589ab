"""Traces as versions of torch write them, as people save them, and broken."""

import gzip
import json

import pytest

from stoker.tools.errors import StokerError
from stoker.tools.readers import content
from stoker.tools.readers.timelines import kineto, timeline_kind
from stoker.tools.readers.timelines.kineto import rank_in_name
from support.traces import judged, read, training, without, write_trace

TEXT = json.dumps({"schemaVersion": 1, "traceEvents": training()}, indent=1)
OLD_CATEGORIES = {"kernel": "Kernel", "cuda_runtime": "Runtime"}
OLD = [
    event | {"cat": OLD_CATEGORIES.get(event["cat"], "Operator"), "tid": f"stream {event['tid']}"}
    for event in training()
]
SAVED = {
    "gzip": gzip.compress(TEXT.encode()),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "array": json.dumps(training()).encode(),
    "old": json.dumps({"traceEvents": OLD}, sort_keys=True).encode(),
    "reversed": json.dumps(training()[::-1]).encode(),
    "decoys": json.dumps(
        {
            "before": [{"ph": 1}, {"ph": 2}],
            "traceEvents": [
                e | {"args": {"a": '},{"ph"', "b": [{}, {"ph": 1}]}} for e in training()
            ],
            "after": [{"ph": "X"}] * 40,
        }
    ).encode(),
}
BROKEN = {
    "is cut off: its JSON": TEXT[:-40].encode(),
    "is cut off: its gzip": SAVED["gzip"][:-30],
    "damaged gzip": SAVED["gzip"][:-8] + bytes(8),
    "not a valid trace": TEXT.replace('"dur":', "dur:", 3).encode(),
    r"not a valid trace \(Expected": TEXT.replace('"dur": 100000', '"dur": []').encode(),
    "(not valid text|Invalid UTF-8)": TEXT.encode().replace(b"gemm", b"\xff\xfe"),
    "too deeply": TEXT.replace('"args": {}', '"args": ' + "[" * 100_000, 1).encode(),
    "other text before": f"```json\n{TEXT}\n```".encode(),
    "no PyTorch operators": b'{"traceEvents": []}',
}


@pytest.mark.parametrize("block_bytes", [97, 2**20])
@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_clean_result(tmp_path, monkeypatch, form, block_bytes):
    clean = judged(write_trace(tmp_path / "trace", training()))
    monkeypatch.setattr(kineto, "BLOCK_BYTES", block_bytes)
    (tmp_path / "trace").write_bytes(SAVED[form])
    assert judged(tmp_path / "trace") == clean


def test_the_autograd_profiler_of_2020(tmp_path):
    events = [
        {"name": "addmm" if event["name"] == "aten::linear" else event["name"], "ph": "X"}
        | {"ts": event["ts"], "dur": event["dur"], "tid": event["tid"], "args": {}}
        | {"pid": "CUDA functions" if event["cat"] == "kernel" else "CPU functions"}
        for event in without(without(training(), "ProfilerStep"), "cudaLaunch")
    ]
    (tmp_path / "trace").write_text(json.dumps(events))
    report = judged(tmp_path / "trace")
    assert (report.verdict, report.steps.count) == ("input", 5)
    assert report.steps.device_busy_share == pytest.approx(0.6)


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_with_its_cause(tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BROKEN[cause])
    with pytest.raises(StokerError, match=f"bad.json .*{cause}"):
        read(tmp_path / "bad.json")


def test_a_merged_trace_is_refused(tmp_path):
    events = training() + [event | {"pid": event["pid"] + 1} for event in training()]
    with pytest.raises(StokerError, match="2 processes"):
        read(write_trace(tmp_path / "merged.json", events))


def test_limits(tmp_path, monkeypatch):
    path = write_trace(tmp_path / "big.json", training())
    with path.open("ab") as file:
        file.truncate(content.MAX_UNPACKED_BYTES + 1)  # sparse
    with pytest.raises(StokerError, match="limit of 8 GB"):
        read(path)
    path.write_bytes(gzip.compress(b'{"traceEvents": [' + b" " * 40 * 2**20, 1))
    with pytest.raises(StokerError, match="over 32 MiB in one event"):
        read(path)
    monkeypatch.setattr(content, "MAX_UNPACKED_BYTES", 2**21)
    with pytest.raises(StokerError, match="GB unpacked"):
        read(path)


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b'{"format": 1, "verdict": null}',
        b'[{"name": "x"}]',
        b'import json\njson.dump({"traceEvents": []}, file)',
        b"SQLite format 3\0CREATE TABLE users",
    ],
)
def test_other_files_are_not_claimed(head):
    assert timeline_kind(head) is None


def test_ranks_in_file_names():
    ranks = {"rank-12.json": 12, "a/worker0.17.json": 0, "logs/rank_3/trace.json": 3}
    ranks |= dict.fromkeys(["workers4.json", "2rank_big.json", "lora_rank_8/trace.json"])
    assert {name: rank_in_name(name) for name in ranks} == ranks
