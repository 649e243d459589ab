import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.datasets.judge import judge
from stoker.tools.datasets.formats.arrow import ArrowShard
from stoker.tools.datasets.inspection import inspect
from stoker.tools.datasets.recognition import recognise
from stoker.tools.datasets.store import open_store
from support.jobs import causes, read_report, stoker

ROWS = [{"text": f"{n} " * 400, "input_ids": list(range(n % 7))} for n in range(300)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TWO_FRAMES = zstandard.compress(LINES[:999]) + zstandard.compress(LINES[999:])


def examine(folder):
    return judge(inspect(recognise(open_store(str(folder), lambda _: None))), Training(4, 8))


def save_arrow(path, start=pa.ipc.new_stream):
    path.parent.mkdir(exist_ok=True)
    table = pa.Table.from_pylist(ROWS)
    with start(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=100)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n") + b"\n"),
        ("a.jsonl.gz", gzip.compress(LINES)),
        ("c4.00000-of-00001.json.gz", gzip.compress(LINES)),
        ("a.jsonl.zst", TWO_FRAMES),
    ],
    ids=range(4),
)
def test_one_jsonl_file_is_too_few_shards_and_a_cut_one_is_damaged(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    report = examine(tmp_path)
    assert (report.dataset.format, report.dataset.samples) == ("jsonl", 300)
    assert "too_few_shards" in causes(report)
    (tmp_path / name).write_bytes(content[:-30])
    assert "corrupt_shard" in causes(examine(tmp_path))


def test_a_compressed_json_document_is_not_called_damaged(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(ROWS, indent=1).encode()))
    report = examine(tmp_path)
    assert (report.failures, report.dataset.samples) == ([], None)
    assert "too_few_shards" not in causes(report)


@pytest.mark.parametrize("start", [pa.ipc.new_stream, pa.ipc.new_file])
def test_an_arrow_folder_is_read_by_index_without_its_caches_or_other_splits(tmp_path, start):
    for name in ("train/data-00000-of-00001", "train/cache-9f2c", "test/data-00000-of-00001"):
        save_arrow(tmp_path / f"{name}.arrow", start)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    report = examine(tmp_path)
    assert (report.dataset.format, report.dataset.samples, causes(report)) == ("arrow", 300, [])
    store = open_store(str(tmp_path), lambda _: None)
    with ArrowShard(store, "train/data-00000-of-00001.arrow") as shard:
        sample = shard.sample_at(200)
        assert sample == list(shard.samples())[200]
    assert np.load(io.BytesIO(sample["input_ids.npy"])).tolist() == ROWS[200]["input_ids"]


def test_a_named_format_needs_no_race_and_keeps_token_lists(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES))
    options = ("--convert-to", "parquet", "--write-to", "scripts", "--json", "-")
    report = read_report(stoker("dataset", "a.jsonl.gz", *options, cwd=tmp_path).stdout)
    assert report.dataset.race is None
    convert = [sys.executable, "scripts/convert.py", "a.jsonl.gz", "out"]
    subprocess.run(convert, cwd=tmp_path, check=True)
    table = pq.read_table(sorted(tmp_path.glob("out/*.parquet")))
    assert table["input_ids"].to_pylist() == [row["input_ids"] for row in ROWS]
