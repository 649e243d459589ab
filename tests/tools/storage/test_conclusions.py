"""The rules, on modelled storage: each reader waits a latency, under a ceiling on bandwidth."""

import pytest
from rich.console import Console

from stoker.advisor.storage.demand import MeasuredJob
from stoker.advisor.storage.judge import judge
from stoker.advisor.views.export import report_view
from stoker.tools.evidence import storage as found
from support.jobs import causes

FILE_BYTES = 114_000


def measurement(pattern, readers, latency_s, bytes_per_s, most_files_per_s, cpu_share):
    size = FILE_BYTES if pattern == "files" else 2**20
    reads = round(min(readers / latency_s, bytes_per_s / size, most_files_per_s))
    tally = found.Tally(
        seconds=1,
        reads=reads,
        read_bytes=reads * size,
        latency_bins={},
        fetched_bytes=reads * size,
        reader_s=readers,
        runnable_s=readers * cpu_share,
    )
    block_bytes = None if pattern == "files" else size
    return found.Measurement(
        test=found.ReadTest(pattern=pattern, block_bytes=block_bytes, readers=readers),
        tally=tally,
        cache="cold",
        p50_ms=1000 * readers / reads,
        p99_ms=2000 * readers / reads,
        rank_bytes_per_s=[tally.read_bytes],
    )


def evidence(latency_s=0.004, bytes_per_s=2e9, files_per_s=1e9, cpu_share=0.1, **more):
    contents = found.Contents(
        files=100_000,
        complete=True,
        total_bytes=100_000 * FILE_BYTES,
        mean_bytes=FILE_BYTES,
        median_bytes=FILE_BYTES,
        largest_bytes=10**10,
        large_files_bytes=more.pop("large_bytes", 10**10),
        shard_files=more.pop("shards", 0),
    )
    survey = found.Survey(
        mount=found.Mount(filesystem="lustre", kind="lustre", point="/scratch"),
        contents=contents,
        metadata=found.MetadataCost(listed_per_s=1000),
        lustre=more.pop("lustre", None),
    )
    counts = more.pop("counts", (1, 2, 4, 8, 16, 32, 64))
    measurements = [
        measurement(pattern, readers, latency_s, bytes_per_s, most, cpu_share)
        for pattern, most in (("sequential", 1e9), ("files", files_per_s))
        for readers in counts
    ]
    return found.StorageEvidence(
        target="/scratch/train", survey=survey, hosts=["a"], measurements=measurements, **more
    )


def job(**changes):
    """3,600 samples a second."""
    values = {"ranks": 1, "nodes": 1, "batch": 360, "workers": 32, "iterable": False}
    values |= {"step_ms": 100, "input_wait_share": 0.6, "batch_bytes": 360 * FILE_BYTES}
    return MeasuredJob(**values | changes, batch_cpu_ms=None, used_gpu=True)


def test_too_few_opens_are_blamed_on_small_files():
    disk = found.CacheDisk(point="/raid", free_bytes=10**12, writable=True)
    report = judge(evidence(files_per_s=900, cache_disks=[disk]), job())
    assert report.summary == (
        "The job needs 410 MB/s and 3,600 opens a second; cold, this storage gives 103 MB/s and "
        "900 opens. That is too little."
    )
    assert causes(report) == ["small_files"]
    assert [item.guides[0] for item in report.plan] == ["small-files", "local-cache"]
    console = Console(width=80, record=True)
    console.print(report_view(report))
    assert "900 files/s, p50 4.44 ms  <- knee" in console.export_text()


@pytest.mark.parametrize(
    ("storage", "changes", "expected"),
    [
        ({}, {}, []),
        ({"bytes_per_s": 2e8}, {}, ["storage_bandwidth"]),
        ({"bytes_per_s": 2e8, "files_per_s": 500}, {}, ["small_files", "storage_bandwidth"]),
        ({"bytes_per_s": 2e8, "shards": 10**5}, {"iterable": True}, ["storage_bandwidth"]),
        ({"bytes_per_s": 2e8, "cpu_share": 0.95}, {}, ["cpu_limit"]),
        ({"latency_s": 0.5, "shards": 10**5}, {"iterable": True}, ["storage_latency"]),
    ],
)
def test_a_shortfall_gets_the_cause_that_the_sweeps_show(storage, changes, expected):
    assert causes(judge(evidence(**storage), job(**changes))) == expected


def test_too_few_readers_get_a_number_of_workers():
    report = judge(evidence(), job(workers=3))
    assert causes(report) == ["storage_latency"]
    assert report.storage.demand.job_supply_ratio == pytest.approx(750 / 3600)
    assert report.plan[0].settings == {"num_workers": 16}


def test_fewer_readers_than_the_job_has_prove_no_shortfall():
    report = judge(evidence(counts=[1]), job())
    assert (causes(report), report.plan) == ([], [])
    assert "only 1 reader, so whether the job gets enough is unknown" in report.summary
    assert any("--concurrency 32" in gap for gap in report.gaps)
    # Once the sweep has levelled off, more readers would not help.
    assert causes(judge(evidence(bytes_per_s=2e8), job(workers=128))) == ["storage_bandwidth"]


def test_more_readers_than_the_job_has_do_not_show_what_it_gets():
    report = judge(evidence(counts=[64]), job(workers=2))
    assert report.summary.endswith("times the need, with 64 readers.")
    assert any("--concurrency 2." in gap for gap in report.gaps)


def test_storage_that_slows_under_the_jobs_readers_is_not_given_more():
    crowded = evidence(counts=[8, 16])
    crowded.measurements.append(measurement("files", 32, 0.016, 2e9, 1e9, 0.1))
    report = judge(crowded, job())
    assert causes(report) == ["too_many_workers"]
    assert "about 16 reads in flight" in report.plan[0].action


def test_storage_that_cannot_explain_the_wait_sends_the_user_elsewhere():
    report = judge(evidence(), job(input_wait_share=0.8))
    assert causes(report) == []
    assert "read in 45 ms, and the job waits 400 ms" in report.plan[0].action
    # Here the reads may well be the wait, or there is none to explain.
    for share in (0.4, 0.01, None):
        assert judge(evidence(), job(input_wait_share=share)).plan == []


def test_unmeasured_demand_is_a_gap_and_not_zero():
    report = judge(evidence(shards=10**5), job(batch_bytes=None))
    assert report.storage.demand is None
    assert any("demand is unknown" in gap for gap in report.gaps)


def test_one_node_is_set_against_its_part_of_a_larger_job():
    report = judge(evidence(), job(ranks=8, nodes=4))
    assert report.storage.demand.opens_per_s == pytest.approx(7200)
    assert any("1 of the job's 4 nodes" in gap for gap in report.gaps)


def test_without_a_job_only_what_would_hurt_any_job_is_found():
    assert causes(judge(evidence(latency_s=0.0001), None)) == []
    report = judge(evidence(files_per_s=900, lustre=found.Lustre(stripe_count=1)), None)
    assert causes(report) == ["small_files", "storage_latency"]
    assert "lfs setstripe" in report.plan[-1].action


@pytest.mark.parametrize(("large_bytes", "doubted"), [(10**7, True), (10**10, False)])
def test_large_reads_of_one_stray_file_are_doubted(large_bytes, doubted):
    gaps = judge(evidence(large_bytes=large_bytes), None).gaps
    assert any("few largest files" in gap for gap in gaps) == doubted


def test_a_sweep_that_still_rises_has_no_knee():
    assert [sweep.knee for sweep in judge(evidence(), None).storage.sweeps] == [8, None]
