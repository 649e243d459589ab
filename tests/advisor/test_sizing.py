import math
import random
import sys
from collections import OrderedDict

import pytest
from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import SIZE
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.report import saved, schema
from stoker.advisor.storage.sizing import lru_hit_share
from stoker.advisor.units import parse_bytes
from stoker.tools.errors import StokerError, UsageError
from support.jobs import causes, read_report, stoker

RESNET = {"sample_bytes": 114_660, "batch": 400, "step_ms": 224}


def size(**values):
    return invoke(Call(SIZE, SIZE.parse(values)), Context())


def fits(report):
    return {option.name: option.fit for option in report.sizing.options}


@pytest.mark.parametrize(
    ("sample", "batch", "step_ms", "expected"),
    [("146.6MB", 7, 323, 3.18e9), ("114,660", 400, 224, 205e6), ("2.83MB", 1, 3.5, 808e6)],
    ids=["3D U-Net", "ResNet-50", "CosmoFlow"],
)
def test_the_mlperf_storage_h100_workloads(sample, batch, step_ms, expected):
    sizing = size(
        gpus=16, sample_bytes=sample, batch=batch, step_ms=step_ms, utilization=0.9
    ).sizing
    assert sizing.gpu_read_bytes_per_s == pytest.approx(expected, rel=0.002)
    assert sizing.read_bytes_per_s == pytest.approx(16 * expected, rel=0.002)
    assert sizing.least_read_bytes_per_s == pytest.approx(0.9 * sizing.read_bytes_per_s)


def test_the_command_shows_its_working_and_what_it_lacks(tmp_path):
    words = ["--gpus", 8, "--sample-bytes", "2.83MB", "--batch", 1, "--step-ms", 3.5]
    result = stoker("size", *words, "--json", tmp_path / "size.json")
    assert "GPUs x batch / step = 8 x 1 / 0.0035 s" in result.stdout
    report = read_report((tmp_path / "size.json").read_text())
    assert (report.sizing.cache, report.sizing.loader_cores_per_gpu) == (None, None)
    assert len(report.gaps) == 2


@pytest.mark.parametrize(("cached_share", "nodes"), [(0.5, 1), (0.9, 1), (0.1, 4), (0.5, 4)])
def test_the_lru_formula_matches_a_simulated_cache(cached_share, nodes):
    samples, draw = 4000, random.Random(1)
    cache, hits = OrderedDict(), []
    for _ in range(20 * nodes):
        for sample in draw.sample(range(samples), samples // nodes):
            hits.append(cache.pop(sample, False))
            cache[sample] = True
            if len(cache) > cached_share * samples:
                cache.popitem(last=False)
    settled = hits[len(hits) // 4 :]
    expected = lru_hit_share(cached_share, nodes)
    assert sum(settled) / len(settled) == pytest.approx(expected, abs=0.01)


def test_cache_shards_and_cores():
    more = {"dataset_bytes": "8TB", "cache_bytes": "1TB", "supply": "2GB", "sample_cpu_ms": 4}
    report = size(gpus=32, **RESNET, **more)
    sizing = report.sizing
    assert sizing.loader_cores_per_gpu == pytest.approx(400 * 4 / 224)
    assert sizing.shards.count % (32 * 8) == 0
    assert 100e6 <= sizing.shards.size_bytes <= 500e6
    assert (sizing.cache.reshuffled_hit_share, sizing.cache.pinned_hit_share) == (0.125, 0.5)
    assert sizing.cache.warm_up_s == 2000
    assert causes(report) == ["storage_bandwidth"]


def test_a_cache_larger_than_a_nodes_part_is_ready_no_later():
    values = {"gpus": 256, **RESNET, "dataset_bytes": "400TB", "supply": "40GB"}
    caches = [size(**values, cache_bytes=each).sizing.cache for each in ("12.5TB", "25TB")]
    assert [cache.warm_up_s for cache in caches] == [10_000, 10_000]
    assert [cache.reshuffled_warm_up_s for cache in caches] == [10_000, 20_000]


def test_no_option_is_good_that_the_supply_cannot_feed():
    values = {"gpus": 64, **RESNET, "access": "shards", "dataset_bytes": "140GB"}
    report = size(**values, supply="2GB")
    assert list(fits(report).values()) == ["strained", "good", "strained"]
    assert report.plan[0].guides[0] == "local-cache"
    assert set(fits(size(**values, supply="20GB")).values()) == {"good"}
    # It hits 95% of the time, and the rest is still more than the supply.
    assert "good" not in fits(size(**values, supply="100MB", cache_bytes="16.6GB")).values()


def test_the_choice_follows_size_and_access():
    loose = size(gpus=128, **RESNET, dataset_bytes="150GB")
    assert list(fits(loose).values()) == ["strained", "good", "strained"]
    assert loose.plan[0].guides[0] == "small-files"
    packed = size(gpus=128, **RESNET, dataset_bytes="5PB", access="shards")
    assert list(fits(packed).values()) == ["good", "strained", "good"]


@pytest.mark.parametrize("data", ["1", "1MB", "900PB"])
@pytest.mark.parametrize("gpus", [1, 9, 10**7])
def test_extremes_give_finite_figures(gpus, data):
    sizing = size(gpus=gpus, **RESNET, dataset_bytes=data).sizing
    assert 0 <= sizing.cache.reshuffled_lru_hit_share <= sizing.cache.reshuffled_hit_share <= 1
    assert math.isfinite(sizing.cache.warm_up_s)
    assert sizing.shards.count >= 1


def measured_run(read_bytes_per_s):
    unknown = dict.fromkeys(schema.Resources.__struct_fields__)
    loader = dict.fromkeys(schema.Loader.__struct_fields__) | {"library": "torch"}
    return schema.Report(
        command="run",
        steps=schema.Steps(count=50, mean_ms=400, input_wait_share=0.75),
        loaders=[
            schema.Loader(
                **loader | {"role": "training", "dataset": "D", "settings": {"batch_size": 50}}
            )
        ],
        pipeline=[
            schema.Stage(kind="decode", name="open", share=0.25, ms=100),
            schema.Stage(kind="blocked", name="read", share=0.75, ms=300),
        ],
        resources=schema.Resources(
            **unknown | {"read_bytes_per_s": read_bytes_per_s, "peak_processes": 1}
        ),
    )


def test_a_run_is_sized_for_the_pace_it_would_have_without_waiting(tmp_path):
    run = saved.save(measured_run(25e6))
    (tmp_path / "run.json").write_bytes(saved.encode_report(run))
    for name in (run.id, str(tmp_path / "run.json")):
        sizing = size(job=name, gpus=64).sizing
        assert sizing.read_bytes_per_s == pytest.approx(64 * 100e6)
        assert sizing.loader_cores_per_gpu == pytest.approx(1)
    assert size(job=run.id, step_ms=50).sizing.read_bytes_per_s == pytest.approx(200e6)
    with pytest.raises(UsageError, match="Give --step-ms too"):
        size(job=run.id, batch=100)


def test_a_report_without_cpu_time_is_held_to_the_cores_that_were_busy():
    run = measured_run(25e6)
    run = replace(run, resources=replace(run.resources, busy_cores=0.125))
    assert size(job=saved.save(run).id).sizing.workload.sample_cpu_ms == pytest.approx(1)


@pytest.mark.long
def test_time_queued_for_a_core_is_not_cpu_time(tmp_path):
    (job := tmp_path / "job.py").write_text(
        """
import os, time, torch
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

class Costly(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        end_s = time.thread_time() + 0.004
        while time.thread_time() < end_s:
            sum(range(200))
        return index

for batch in torch.utils.data.DataLoader(Costly(), batch_size=8, num_workers=4):
    time.sleep(0.01)
"""
    )
    stoker("run", "--json", tmp_path / "run.json", "--", sys.executable, job)
    workload = size(job=str(tmp_path / "run.json"), sample_bytes=1000).sizing.workload
    assert workload.sample_cpu_ms == pytest.approx(4, rel=0.3)


def test_what_a_run_did_not_measure_is_asked_for(tmp_path):
    with pytest.raises(UsageError, match="--sample-bytes, which the run did not measure"):
        size(job=saved.save(measured_run(300)).id)
    with pytest.raises(UsageError, match="without timed training steps"):
        size(job=saved.save(schema.Report(command="gpu")).id)
    (tmp_path / "cut.json").write_text('{"format": 1, "comm')
    with pytest.raises(StokerError, match="not a whole Stoker report"):
        size(job=str(tmp_path / "cut.json"))


@pytest.mark.parametrize(
    "change",
    [{"gpus": None}, {"gpus": "0"}, {"step_ms": "nan"}, {"step_ms": "inf"}, {"batch": "1.5"}]
    + [{"sample_bytes": text} for text in ("-1", "0", "1e99", "nan", "1,5MB", "4 bananas", "")],
)
def test_bad_figures_are_refused(change):
    with pytest.raises(UsageError):
        size(**{"gpus": 8, **RESNET, **change})


def test_a_links_speed_in_bits_is_not_taken_for_bytes():
    assert size(gpus=8, supply="10GB/s", **RESNET).sizing.workload.supply_bytes_per_s == 1e10
    with pytest.raises(UsageError, match="reads as bits"):
        size(gpus=8, supply="100Gb/s", **RESNET)


def test_workers_that_cannot_keep_up_are_found():
    values = {"gpus": 8, "sample_bytes": 1000, "batch": 100, "step_ms": 100, "sample_cpu_ms": 8}
    report = size(workers=2, **values)
    [finding] = report.findings
    assert report.plan[0].settings == {"num_workers": 8}
    assert (finding.cause, finding.cost_share) == ("too_few_workers", 0.75)
    assert size(workers=8, **values).findings == []


def test_last_means_the_last_job():
    saved.save(measured_run(1e8))
    assert size(job="last", gpus=8).sizing == size(job="last", gpus=8).sizing


def test_sizes_are_read_as_users_type_them():
    typed = ["4096", 4096, "4k", "4 KiB", "4kB", "1MiB", "146.6MB", "1.5e6", "2TB", "512B"]
    expected = [4096, 4096, 4096, 4096, 4000, 2**20, 146.6e6, 1.5e6, 2e12, 512]
    assert list(map(parse_bytes, typed)) == pytest.approx(expected)
