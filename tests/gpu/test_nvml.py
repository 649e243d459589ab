"""The sampler on a real GPU, which nothing else should be using."""

import os
import shutil
import subprocess
import time

import pytest

from stoker.advisor.report.gpu import summarize_gpu
from stoker.tools.gpu.sampler import GpuSampler, job_devices

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
MIB = 2**20
# NVML's utilization looks back by up to a second.
LAG_S = 1.5


@pytest.fixture(autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.ones(1, device="cuda").item()


def sample(work=lambda: time.sleep(0.05), seconds=1.0):
    with GpuSampler() as sampler:
        assert sampler.wait_until_settled(30)
        deadline_s = time.monotonic() + seconds
        while time.monotonic() < deadline_s:
            work()
    return sampler.evidence()


def torch_uuid():
    uuid = getattr(torch.cuda.get_device_properties(0), "uuid", None)
    if uuid is None:
        pytest.skip("this torch gives no UUID")
    return str(uuid)


def own_device(evidence):
    job = job_devices(evidence, [torch_uuid()], [])
    assert len(job.devices) == 1, job.gaps
    return job.devices[0]


def test_readings_agree_with_nvidia_smi():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi")
    device = own_device(sample())
    latest = device.samples[-1]
    # Our reading, the size of nvidia-smi's unit in ours, and the tolerance in its unit.
    readings = {
        "memory.total": (device.memory_total_bytes, MIB, 1),
        "memory.used": (latest.memory_used_bytes, MIB, 64),
        "enforced.power.limit": (device.power_limit_w, 1, 1),
        "power.default_limit": (device.default_power_limit_w, 1, 1),
        "power.draw": (latest.power_w, 1, 75),
        "clocks.max.sm": (device.max_sm_clock_mhz, 1, 0),
        "temperature.gpu": (latest.temperature_c, 1, 8),
    }
    query = f"--query-gpu=name,{','.join(readings)}"
    command = ["nvidia-smi", f"--id={device.uuid}", query, "--format=csv,noheader,nounits"]
    name, *answers = subprocess.check_output(command, text=True).strip().split(", ")
    assert device.name == name
    for (field, (ours, unit, tolerance)), theirs in zip(readings.items(), answers, strict=True):
        if not theirs.startswith("["):  # "[N/A]" and the like.
            assert ours is not None, (field, device.gaps)
            assert ours / unit == pytest.approx(float(theirs), abs=tolerance), field


def test_the_uuid_from_torch_finds_the_card_that_torch_fills():
    torch.cuda.empty_cache()
    before_bytes = own_device(sample()).samples[-1].memory_used_bytes
    if before_bytes is None:
        pytest.skip("this GPU's memory cannot be read")
    block = torch.ones(1024 * MIB, dtype=torch.uint8, device="cuda")
    after_bytes = own_device(sample()).samples[-1].memory_used_bytes
    assert after_bytes - before_bytes == pytest.approx(block.numel(), rel=0.25)


def test_the_pid_finds_the_same_card_as_the_uuid():
    evidence = sample()
    device = own_device(evidence)
    if os.getpid() not in [process.pid for process in device.processes or []]:
        pytest.skip("the driver gives no PIDs of this namespace")
    assert job_devices(evidence, [], [os.getpid()]).devices == [device]


def test_busy_reads_higher_than_idle():
    matrix = torch.randn(8192, 8192, device="cuda")
    records = [
        own_device(sample(seconds=LAG_S + 2)),
        own_device(sample(lambda: (matrix @ matrix).sum().item(), seconds=LAG_S + 2)),
    ]
    if records[0].mig_uuids:
        pytest.skip("MIG has no utilization")
    idle, busy = (summarize_gpu(record, record.samples[0].unix_s + LAG_S) for record in records)
    assert idle.utilization_share < 0.2
    assert busy.utilization_share > 0.8
    if busy.sm_activity_share is not None:
        assert idle.sm_activity_share < 0.2 < busy.sm_activity_share <= 1
