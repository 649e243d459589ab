import pytest

from stoker.advisor.cli.main import main
from support.jobs import read_report

# 10 GB/s over 36 TB: an epoch takes an hour, or two at half of that rate.
WORK = "--gpus 100 --sample-bytes 1MB --batch 10 --step-ms 100 --dataset-bytes 36TB --access shards"


@pytest.fixture
def size(capsys):
    def size(options):
        assert main(["size", "--json", "-", *f"{WORK} --gpus-per-node 10 {options}".split()]) == 0
        report = read_report(capsys.readouterr().out)
        return report, *(option.cost for option in report.sizing.options)

    return size


@pytest.mark.parametrize(("epochs", "pays"), [(1, False), (10, False), (50, True)])
def test_a_cache_pays_only_over_enough_epochs(size, epochs, pays):
    report, _, cache, _ = size(f"--supply 5GB --epochs {epochs} --gpu-price 2 --nvme-price 70")
    assert cache.storage_cost == pytest.approx(36 * 70)
    assert cache.gpu_saving == pytest.approx((epochs - 1) * 100 * 2)
    assert (cache.pays, cache.payback_epochs) == (pays, 14)
    assert ("NVMe" in report.plan[0].action) == pays


def test_a_cache_never_pays_where_storage_keeps_up(size):
    _, _, cache, _ = size("--supply 20GB --epochs 900 --gpu-price 2 --nvme-price 70")
    assert (cache.gpu_saving, cache.pays, cache.payback_epochs) == (0, False, None)


def test_idle_gpus_and_checkpoints_count_against_the_cheaper_storage(size):
    report, bucket, _, files = size(
        "--epochs 73 --gpu-price 2 --object-price 20 --request-price 0 --object-supply 5GB "
        "--filesystem-price 150 --filesystem-supply 20GB --checkpoint-bytes 1TB "
        "--checkpoint-every 1000"
    )
    assert bucket.run_s == pytest.approx(73 * (7200 + 3600 * 0.2))
    assert files.idle_gpu_hours == pytest.approx(73 * 100 * 0.05)
    assert files.storage_cost == pytest.approx(150 * 37 * 0.105)
    assert "parallel file system option" in report.plan[0].action


def test_no_price_is_made_up(size):
    report, *costs = size("--supply 5GB --epochs 10 --gpu-price 2")
    assert [(cost.storage_cost, cost.pays) for cost in costs] == [(None, None)] * 3
    assert "$" not in str(report)
    assert any("--nvme-price" in gap for gap in report.gaps)
