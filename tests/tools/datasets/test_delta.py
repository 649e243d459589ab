"""Delta Lake tables on disk, written by the deltalake library."""

import json
import os
import shutil
import sys
import time

import deltalake
import pyarrow as pa
import pytest

from stoker.advisor.views import dataset as dataset_view
from stoker.evals.workloads.delta_tables import TABLES, add_file, append, commit, rows
from stoker.tools.datasets.delta import log, snapshot
from support.datasets import inspected, jpeg
from support.delta import advised_calls, copy, planted, run_advice  # noqa: F401
from support.jobs import causes, contents, read_report, stoker

# ruff: noqa: F811 (fixtures are imported)

HOUR_MS = 3_600_000


def log_file(folder, version):
    return folder / "_delta_log" / f"{version:020d}.json"


def actions_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids_in(table):
    return sorted(table.to_pyarrow_dataset().to_table()["id"].to_pylist())


def space_commits(folder, apart_ms, last_ms=None):
    paths = sorted((folder / "_delta_log").glob("*.json"), reverse=True)
    last_ms = last_ms or round(time.time() * 1000)
    for age, path in enumerate(paths):
        actions = actions_of(path)
        for info in (each["commitInfo"] for each in actions if "commitInfo" in each):
            info["timestamp"] = last_ms - age * apart_ms
        path.write_text("\n".join(map(json.dumps, actions)))


def features(*names):
    lists = {"readerFeatures": names, "writerFeatures": names}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **lists}}


@pytest.mark.parametrize("name", TABLES)
def test_each_planted_table_gets_its_cause_and_is_only_read(planted, name):
    folder, cause = planted(name), TABLES[name].cause
    before = contents(folder)
    report = inspected(folder)
    assert causes(report) == ([cause] if cause else [])
    assert bool(report.plan) == bool(cause)
    assert bool(report.failures) == (name == "lost_file")
    assert contents(folder) == before


def test_the_figures_are_those_of_the_live_files(planted):
    folder = planted("compacted")
    [live_file] = deltalake.DeltaTable(folder).file_uris()
    dataset = inspected(folder).dataset
    assert len(list(folder.glob("*.parquet"))) == 61
    assert (dataset.listed_files, dataset.samples) == (1, 600)
    assert dataset.total_bytes == dataset.median_file_bytes == os.path.getsize(live_file)
    table = dataset.delta
    assert (table.version, table.commits_since_checkpoint) == (60, 61)
    assert table.open_s > 0
    assert table.scan.rows_per_s * table.scan.seconds == pytest.approx(600)
    assert table.scan.bytes_per_s * table.scan.seconds == pytest.approx(dataset.total_bytes)
    split = inspected(planted("one_large_partition")).dataset.delta.partitions
    assert (split.count, split.largest) == (5, "day=0")
    assert (split.largest_share, split.skew_factor) == (0.92, 46)


@pytest.mark.parametrize("name", ["small_appends", "never_checkpointed"])
def test_the_advised_calls_cure_the_table(copy, name):
    folder = copy(name)
    before = ids_in(deltalake.DeltaTable(folder))
    pinned = run_advice(inspected(folder))
    after = inspected(folder)
    assert causes(after) == []
    assert (pinned.version(), ids_in(pinned)) == (after.dataset.delta.version, before)


def test_the_pinned_version_is_compacted_though_another_writer_came_first(copy):
    folder = copy("small_appends")
    report = inspected(folder)
    deltalake.DeltaTable(folder).alter.set_table_description("changed meanwhile")
    assert len(run_advice(report).file_uris()) == 1


@pytest.mark.parametrize("name", ["tiny_partitions", "one_large_partition"])
def test_the_advised_copy_has_the_rows_and_not_the_fault(copy, name):
    folder = copy(name)
    report = inspected(folder)
    assert not any("compact(" in call for call in advised_calls(report))
    pinned = run_advice(report)
    assert causes(inspected(f"{folder}-training")) == []
    assert ids_in(deltalake.DeltaTable(f"{folder}-training")) == ids_in(pinned)


def test_a_few_large_partitions_among_many_are_skew(tmp_path):
    append(tmp_path, rows(2000, day=lambda n: n if n < 30 else n % 5), partition_by=["day"])
    assert causes(inspected(tmp_path)) == ["skewed_partitions"]


@pytest.mark.parametrize("columns", [["day"], ["day", "site"]])
def test_a_large_training_split_is_no_skew(tmp_path, columns):
    table = rows(500, day=lambda n: "val" if n < 9 else "train")
    append(tmp_path, table.append_column("site", [[0] * 500]), partition_by=columns)
    report = inspected(tmp_path)
    assert (causes(report), report.dataset.samples) == ([], 500)


def test_readers_are_counted_only_once_they_are_given(planted):
    assert causes(inspected(planted("compacted"), ranks=8)) == ["too_few_shards"]


def test_odd_partition_values_and_an_empty_table(tmp_path):
    values = ["a b/%:é", None]
    append(tmp_path / "odd", rows(4, day=lambda n: values[n % 2]), partition_by=["day"])
    report = inspected(tmp_path / "odd")
    assert (report.dataset.delta.scan.files, report.failures) == (2, [])
    deltalake.DeltaTable.create(tmp_path / "empty", rows(1).schema)
    report = inspected(tmp_path / "empty")
    assert "It is empty" in report.summary
    assert (report.dataset.median_file_bytes, report.failures) == (None, [])


@pytest.mark.parametrize(
    "inside", ["_delta_log", f"_delta_log/{0:020d}.json", "day=1/", "day=1/*.parquet"]
)
def test_a_path_inside_a_table_means_the_table(planted, inside):
    dataset = inspected(f"{planted('healthy')}/{inside}").dataset
    assert (dataset.path, dataset.samples) == (str(planted("healthy")), 1200)


def test_a_folder_of_tables_is_not_taken_for_one(planted, tmp_path):
    shutil.copytree(planted("compacted"), tmp_path / "events")
    report = inspected(tmp_path)
    assert (report.dataset.delta, report.dataset.samples, causes(report)) == (None, None, [])
    assert any("Name the table's own folder" in gap for gap in report.gaps)


def test_growth_is_net_and_leaves_compactions_out(tmp_path):
    append(tmp_path, rows(9000))
    for number in range(4):
        append(tmp_path, rows(100, 9000 + 100 * number))
    space_commits(tmp_path, 100)
    report = inspected(tmp_path)
    assert report.dataset.delta.growth is None
    assert any(gap.startswith("Growth is not known") for gap in report.gaps)
    table = deltalake.DeltaTable(tmp_path)
    table.delete("id >= 9300")
    table.optimize.compact()
    space_commits(tmp_path, HOUR_MS)
    report = inspected(tmp_path)
    found = report.dataset.delta.growth
    assert (found.commits, found.span_s) == (6, 5 * 3600)
    assert found.rows_per_s * 3600 == pytest.approx(300 / 5)
    appended = [
        a["add"] for n in (1, 2, 3) for a in actions_of(log_file(tmp_path, n)) if "add" in a
    ]
    assert found.bytes_per_s * found.span_s == pytest.approx(sum(a["size"] for a in appended))
    assert "+60 rows, +0.6 files an hour" in str(list(dataset_view.blocks(report.dataset)))
    # A table that still changes needs a pin, healthy or not. One that has long been still does not.
    assert (causes(report), run_advice(report).version()) == ([], 6)
    space_commits(tmp_path, HOUR_MS, last_ms=1000 * HOUR_MS)
    assert inspected(tmp_path).plan == []


def test_growth_over_seconds_is_given_for_a_second_and_with_a_gap(copy):
    space_commits(folder := copy("healthy"), 2000)
    report = inspected(folder)
    assert "+200 rows, +2 files a second" in str(list(dataset_view.blocks(report.dataset)))
    assert any("one load" in gap for gap in report.gaps)
    assert report.plan == []


def test_a_backfill_is_no_growth():
    def change(at_s, size):
        return log.Commit(at_s, "WRITE", [log.FileAction(str(at_s), size=size)], [])

    backfill = [change(second, 10**9) for second in (1, 2, 3)]
    hourly = [change(3 + 3600 * hour, 3600) for hour in (1, 2, 3)]
    assert log.growth_of(backfill + hourly).bytes_per_s == 1


def test_a_log_without_statistics_gives_no_rows_a_second(tmp_path):
    append(tmp_path, rows(10))
    for number in (1, 2):
        action = add_file(tmp_path, rows(10, 10 * number))
        del action["add"]["stats"]
        commit(tmp_path, action)
    space_commits(tmp_path, HOUR_MS)
    dataset = inspected(tmp_path).dataset
    assert (dataset.delta.growth.rows_per_s, dataset.delta.files.rows) == (None, None)
    assert dataset.samples == 30  # from the footers


def test_a_cleaned_log_and_a_half_written_checkpoint(copy):
    folder = copy("never_checkpointed")
    deltalake.DeltaTable(folder, version=140).create_checkpoint()
    for version in range(140):
        log_file(folder, version).unlink()
    (folder / "_delta_log" / f"{150:020d}.checkpoint.{1:010d}.{2:010d}.parquet").write_text("half")
    report = inspected(folder)
    table = report.dataset.delta
    assert (table.checkpoint_version, table.commits_since_checkpoint) == (140, 10)
    assert (report.dataset.samples, report.failures) == (1000, [])


def test_the_scan_is_bounded(planted, monkeypatch):
    monkeypatch.setattr(snapshot, "_SCAN_LIMIT_S", 0)
    assert inspected(planted("healthy")).dataset.delta.scan.files == 1


def test_images_in_a_table_are_seen(tmp_path):
    append(tmp_path, pa.table({"image": [jpeg(400, 300)] * 4}))
    assert causes(inspected(tmp_path, image_size=32)) == ["oversized_images"]


@pytest.mark.parametrize("feature", ["deletionVectors", "columnMapping", "fromTheFuture"])
def test_an_unsupported_feature_is_named_beside_what_is_known(copy, feature):
    folder = copy("never_checkpointed")
    commit(folder, features(feature))
    report = inspected(folder)
    table = report.dataset.delta
    assert f"uses {feature}" in report.failures[0]
    assert (table.version, table.unsupported_features, table.scan) == (151, [feature], None)
    assert report.dataset.listed_files == (None if feature == "fromTheFuture" else 1)
    assert report.dataset.samples == (1000 if feature == "columnMapping" else None)
    assert (causes(report), advised_calls(report)) == (["long_log"], [])


def test_column_mapping_in_the_older_protocol(tmp_path):
    append(tmp_path, rows(10), configuration={"delta.columnMapping.mode": "name"})
    assert "uses columnMapping" in inspected(tmp_path).failures[0]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda log: [path.unlink() for path in list(log.iterdir())], "has no commits"),
        (lambda log: log_file(log.parent, 1).unlink(), "commit 1 is missing"),
        (lambda log: log_file(log.parent, 2).write_bytes(b""), "2.json is no commit"),
        (lambda log: log_file(log.parent, 2).write_bytes(b'{"add": {"pa'), "2.json is no commit"),
        (lambda log: log_file(log.parent, 2).write_bytes(b"\xff\xfe"), "2.json is no commit"),
        (lambda log: log_file(log.parent, 0).write_bytes(b"{}"), "cannot replay it"),
        (lambda log: (log / f"{2:020d}.checkpoint.parquet").write_text("no"), "cannot replay it"),
    ],
)
def test_a_damaged_log_gives_no_figures_of_files(copy, harm, message):
    folder = copy("healthy")
    harm(folder / "_delta_log")
    report = inspected(folder)
    assert message in report.failures[0]
    assert (report.dataset.listed_files, report.dataset.samples, report.plan) == (None, None, [])
    assert "only in part" in report.summary


@pytest.mark.parametrize("name", ["a%20b", "a\\b"])
def test_a_path_that_deltalake_misreads_is_not_a_damaged_log(planted, tmp_path, name):
    shutil.copytree(planted("compacted"), tmp_path / "a b")  # which deltalake would open
    report = inspected(shutil.copytree(planted("healthy"), tmp_path / name))
    assert "Rename that folder" in report.failures[0]
    assert (report.dataset.delta.version, report.dataset.samples) == (2, None)


def test_a_denied_checkpoint_is_not_a_damaged_log():
    # Root, who runs CI, is denied nothing.
    refusal = "Unable to open file 2.checkpoint.parquet: Permission denied (os error 13)"
    assert "Check its permissions" in str(snapshot._explained("/lake/events", refusal))


def test_without_the_extra_the_log_is_still_read(planted, monkeypatch):
    folder = planted("never_checkpointed")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    report = inspected(folder)
    assert "stoker[delta]" in report.failures[0]
    assert causes(report) == ["long_log"]


def test_the_command(copy, tmp_path):
    folder = copy("small_appends")
    commit(folder, features("deletionVectors"))
    result = stoker("dataset", folder, "--json", tmp_path / "report.json")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "deletionVectors" in result.stdout + result.stderr
    assert causes(read_report((tmp_path / "report.json").read_text())) == ["small_files"]
