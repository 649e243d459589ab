"""GPU sampling, through the real pynvml and a stand-in for the driver's library."""

import io
import os
import subprocess
import sys

import msgspec
import psutil
import pytest
from rich.console import Console

from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.advisor.report.schema import Report
from stoker.advisor.views.export import report_view
from stoker.tools.evidence.job import GpuEvidence, GpuProcess, GpuRecord, GpuSample
from stoker.tools.gpu.sampler import MAX_PROCESSES, NO_MATCH, halve, job_devices, update_processes
from support import jobs
from support.nvml import GIB, MIG_UUIDS, UUIDS, cuda_process_environment, stand_in_environment

HANDLER = """
from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.capabilities.catalog.jobs import GPU

def progress(update):
    if {cancel_on!r} in update.text:
        context.cancelled.set()

context = Context(progress=progress)
result = invoke(Call(GPU, GPU.parse(dict(seconds={seconds}))), context)
"""
SAMPLER = """
import time
from stoker.tools.gpu import sampler as module

module.STUCK_S = {stuck_s}
with module.GpuSampler(interval_s=0.002, max_samples={max_samples}) as sampler:
    while True:
        result = sampler.evidence()
        samples = result.devices[0].samples if result.devices else []
        if {until}:
            break
        time.sleep(0.001)
"""
PRINT = "\nimport msgspec; print(msgspec.json.encode(result).decode())"
# A test that asks for this long passes only if the handler returns early.
DAY_S = 86400
# No process has a higher PID than 2**22.
FOREIGN_PID = 2**22 + 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nvml")


def run(script, kind, environment):
    done = subprocess.run(
        [sys.executable, "-c", script + PRINT],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return msgspec.json.decode(done.stdout, type=kind)


@pytest.fixture
def report(folder):
    def call_handler(seconds=0.01, cancel_on="never said", before="", **machine):
        script = before + HANDLER.format(seconds=seconds, cancel_on=cancel_on)
        return run(script, Report, stand_in_environment(folder, **machine))

    return call_handler


@pytest.fixture
def evidence(folder):
    def sample(until="len(samples) >= 4", max_samples=1024, stuck_s=60, **machine):
        script = SAMPLER.format(until=until, max_samples=max_samples, stuck_s=stuck_s)
        return run(script, GpuEvidence, stand_in_environment(folder, pcie_delay_ms=0, **machine))

    return sample


@pytest.fixture
def cuda_pid(folder):
    environment = {**os.environ, **cuda_process_environment(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["cat"], env=environment, bufsize=0, **pipes) as process:
        process.stdin.write(b"loaded\n")
        process.stdout.readline()
        yield process.pid


@pytest.fixture
def bystander_pid():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


def summaries(evidence):
    return [summarize_gpu(device) for device in evidence.devices]


def test_every_field_of_a_healthy_machine(evidence):
    found = evidence()
    first, second = summaries(found)
    assert found.gaps == []
    assert (first.uuid, first.utilization_share, first.sm_activity_share) == (UUIDS[0], 0.37, 0.21)
    assert second == Gpu(
        index=1,
        uuid=UUIDS[1],
        name="Stand-in B",
        utilization_share=0.91,
        utilization_timeline=[0.91] * min(60, len(found.devices[1].samples)),
        sm_activity_share=0.64,
        peak_memory_bytes=30 * GIB,
        memory_total_bytes=80 * GIB,
        power_w=420,
        power_limit_w=700,
        default_power_limit_w=750,
        peak_temperature_c=71,
        sm_clock_mhz=1965,
        max_sm_clock_mhz=1980,
        pcie_rx_bytes_per_s=pytest.approx(1_000_000 * 1024),
        pcie_tx_bytes_per_s=pytest.approx(40_000 * 1024),
        throttle_shares={},
        processes=[],
    )


def test_the_handler_reports_throttling_but_not_idleness(report):
    found = report(throttle_mask=(0x1, 0x4 | 0x40))
    assert (found.command, found.verdict) == ("gpu", None)
    assert [gpu.throttle_shares for gpu in found.gpus] == [{}, {"power_cap": 1, "thermal": 1}]
    assert found.summary.endswith(
        "2 GPUs were busy 64% of the time on average (37% to 91%), and 1 GPU was throttled."
    )


def test_cancelling_keeps_what_was_sampled(report):
    found = report(seconds=DAY_S, cancel_on="Sampling", count=1, utilization_percent=0)
    assert found.gpus[0].utilization_share == 0
    assert "GPU 0 was busy 0%" in found.summary


def test_a_driver_that_never_starts_can_be_cancelled(report):
    found = report(seconds=DAY_S, cancel_on="Looking", init_hangs=1)
    assert found.gaps == ["GPUs were not measured, because the driver had not answered in time."]


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"init_error": 9}, "driver is not loaded"),
        ({"init_error": 12}, "no NVIDIA driver"),
        ({"init_error": 18}, "differ in version"),
        ({"init_error": 12345}, "code 12345"),
        ({"count": 0}, "no devices"),
        ({"before": "import sys; sys.modules['pynvml'] = None"}, "nvidia-ml-py"),
        ({"before": "import pynvml; pynvml.nvmlDeviceGetName = divmod"}, "TypeError"),
    ],
)
def test_without_gpus_the_handler_returns_at_once_with_the_cause(report, machine, cause):
    found = report(seconds=DAY_S, **machine)
    [gap] = found.gaps
    assert cause in gap
    assert (found.gpus, found.summary) == ([], "No GPU could be measured.")


def test_unsupported_calls_cost_only_their_fields(evidence):
    found = evidence(unsupported=["nvmlDeviceGetPowerUsage", "nvmlGpmMetricsGet"])
    gpu = summaries(found)[0]
    assert (gpu.power_w, gpu.sm_activity_share, gpu.utilization_share) == (None, None, 0.37)
    assert found.gaps == [
        "GPUs 0, 1: no readings of power, SM activity, "
        "because the card or its driver does not support it."
    ]


def test_a_card_without_gpm(evidence):
    found = evidence(sm_activity_percent=(-1, 64))
    assert [gpu.sm_activity_share for gpu in summaries(found)] == [None, 0.64]
    [gap] = found.gaps
    assert gap.startswith("GPU 0: no readings of SM activity")


def test_an_old_driver_is_read_through_its_old_calls(evidence, cuda_pid):
    missing = [
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetTemperatureV",
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlDeviceGetComputeRunningProcesses_v3",
        "nvmlDeviceGetMigMode",
        "nvmlGpmQueryDeviceSupport",
    ]
    found = evidence(missing=missing, throttle_mask=0x88, pid=cuda_pid)
    gpu = summaries(found)[0]
    assert gpu.throttle_shares == {"hardware_slowdown": 1, "power_brake": 1}
    assert (gpu.peak_temperature_c, gpu.peak_memory_bytes) == (48, 11 * GIB)
    assert [process.pid for process in gpu.processes] == [cuda_pid]
    [gap] = found.gaps
    assert "SM activity, because the driver or nvidia-ml-py is too old" in gap


def test_mig_has_no_utilization_and_matches_by_instance(evidence, cuda_pid):
    found = evidence(mig=(0, 1), pid=(0, cuda_pid))
    job = job_devices(found, [MIG_UUIDS[1].removeprefix("MIG-")], [])
    [gpu] = summaries(job)
    assert (gpu.index, gpu.utilization_share, gpu.utilization_timeline) == (1, None, [])
    assert (gpu.power_w, gpu.processes[0].pid) == (420, cuda_pid)
    assert job.gaps[0] == (
        "GPU 1: no readings of utilization, SM activity, "
        "because the card is split into MIG instances."
    )
    assert job_devices(found, [UUIDS[0]], []).gaps == []


def test_a_gpu_lost_midway_keeps_its_earlier_samples(evidence):
    found = evidence(until="len(samples) >= 6", lost_after=(-1, 3))
    shares = [[sample.utilization_share for sample in gpu.samples[:6]] for gpu in found.devices]
    assert shares == [[0.37] * 6, [0.91] * 3 + [None] * 3]
    assert summaries(found)[1].utilization_share == 0.91
    [gap] = found.gaps
    assert gap.startswith("GPU 1: missing readings")
    assert gap.endswith("the driver has lost the GPU.")


def test_a_gpu_that_cannot_be_opened_does_not_hide_the_next(evidence):
    found = evidence(handle_error=(4, 0))
    assert [device.index for device in found.devices] == [1]
    assert found.gaps == ["GPU 0 was not measured, because the driver denies this user access."]


def test_a_stuck_driver_is_reported_and_left_behind(evidence):
    found = evidence(until="len(samples) == 3 and result.gaps", hangs_after=3, stuck_s=0.05)
    assert found.gaps == ["The GPU samples end early, because the driver stopped answering."]


def test_only_cuda_processes_are_named(evidence, cuda_pid, bystander_pid):
    # The bystander has a host's PID, as any process in a container may.
    pids = (cuda_pid, bystander_pid, FOREIGN_PID)
    found = evidence(count=3, pid=pids, process_memory_bytes=(GIB, GIB, -1))
    user = psutil.Process().username()
    assert found.devices[0].processes == [
        GpuProcess(pid=cuda_pid, user=user, name="cat", memory_bytes=GIB)
    ]
    assert found.devices[1].processes == [GpuProcess(pid=pids[1], memory_bytes=GIB, local=False)]
    assert found.devices[2].processes == [GpuProcess(pid=FOREIGN_PID, local=False)]
    assert [gap.split(":")[0] for gap in found.gaps] == ["GPUs 1, 2", "GPU 2"]
    assert [device.index for device in job_devices(found, [], pids).devices] == [0]


def test_ended_processes_are_remembered_up_to_a_limit():
    processes = []
    for running in ({FOREIGN_PID: 5}, {FOREIGN_PID: 3}, {}):
        processes = update_processes(processes, running)
    assert [process.memory_bytes for process in processes] == [5]
    for pid in range(FOREIGN_PID, FOREIGN_PID + 200):
        processes = update_processes(processes, {pid: 1})
    assert (len(processes), processes[0].pid) == (MAX_PROCESSES, pid)


def test_eight_gpus_take_turns_at_pcie(evidence):
    found = evidence(until="len(samples) >= 8", count=8)
    turns = [
        [place for place, sample in enumerate(device.samples[:8]) if sample.pcie_rx_bytes_per_s]
        for device in found.devices
    ]
    assert turns == [[place] for place in range(8)]


def test_a_long_run_stays_bounded(evidence):
    until = "samples and samples[-1].unix_s - samples[0].unix_s > 0.3"
    found = evidence(until=until, max_samples=8, count=8)
    for device in found.devices:
        times_s = [sample.unix_s for sample in device.samples]
        assert len(times_s) < 8
        assert times_s == sorted(set(times_s))


def test_thinning_keeps_timestamps_peaks_and_pcie():
    samples = [
        GpuSample(unix_s=1, memory_used_bytes=9, temperature_c=80, pcie_rx_bytes_per_s=0),
        GpuSample(unix_s=2.1, memory_used_bytes=1, utilization_share=0.5),
    ]
    kept = msgspec.structs.replace(samples[0], unix_s=2.1, utilization_share=0.5)
    assert halve(samples) == [kept]
    assert halve([GpuSample(unix_s=0), *samples]) == [GpuSample(unix_s=0), kept]


MACHINE = GpuEvidence(
    devices=[
        GpuRecord(index=0, uuid=UUIDS[0], processes=[GpuProcess(pid=10)]),
        GpuRecord(index=1, uuid=UUIDS[1]),
    ],
    gaps=["About the whole machine."],
)


@pytest.mark.parametrize(
    ("uuids", "pids", "indices"),
    [
        ([UUIDS[1].removeprefix("GPU-")], [10], [1]),
        ([uuid.upper() for uuid in UUIDS], [], [0, 1]),
        ([], [10], [0]),
        (["unknown"], [10], [0]),
        (["0", ""], [11], []),
    ],
)
def test_matching(uuids, pids, indices):
    job = job_devices(MACHINE, uuids, pids)
    assert [device.index for device in job.devices] == indices
    assert job.gaps == MACHINE.gaps + ([] if indices else [NO_MATCH])


def test_matching_adds_no_second_gap_where_there_is_no_driver():
    nothing = GpuEvidence(gaps=["No driver."])
    assert job_devices(nothing, UUIDS, [10]) == nothing


def record(shares_by_time):
    samples = [
        GpuSample(
            unix_s=unix_s,
            utilization_share=share,
            throttle_reasons=None if share is None else ("thermal",) * (share == 1),
        )
        for unix_s, share in shares_by_time.items()
    ]
    return GpuRecord(index=0, samples=samples)


def test_means_are_weighted_by_time():
    # The idle samples stand for 0 to 6 s, and the busy one for 6 to 10 s.
    gpu = summarize_gpu(record({0: 0, 1: 0, 2: 0, 10: 1}), 0, 10)
    assert (gpu.utilization_share, gpu.throttle_shares) == (0.4, {"thermal": 0.4})
    assert gpu.utilization_timeline == [0, 0, 0.6, 1]
    assert gpu.power_w is None


@pytest.mark.parametrize(
    ("window", "share"), [((None, None), 0.5), ((2, None), 1), ((1, 1), 0), ((5, 9), None)]
)
def test_only_samples_within_the_window_count(window, share):
    assert summarize_gpu(record({0: 0, 1: 0, 2: 1, 3: 1}), *window).utilization_share == share


def test_the_timeline_is_bounded_and_shows_holes():
    gpu = summarize_gpu(record({second: 0.5 if second < 300 else None for second in range(600)}))
    assert gpu.utilization_timeline == [0.5] * 30 + [None] * 30


def render(gpu):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(report_view(Report(command="gpu", gpus=[gpu])))
    return console.file.getvalue()


def test_the_view_fits_a_whole_timeline_on_one_line():
    timeline = [0, None, 1] * 20
    gpu = Gpu(index=0, uuid=None, name="A", utilization_share=1, utilization_timeline=timeline)
    assert f"100% {'▁·█' * 20}" in render(gpu)


def test_the_view_shows_no_number_for_what_is_missing():
    rows = render(Gpu(index=0, uuid=None, name=None, utilization_share=None)).splitlines()[1:]
    assert rows
    assert all("n/a" in row and "0" not in row for row in rows)


def test_the_view_shows_names_as_plain_text():
    process = GpuProcess(pid=7, name="[red]x[/]\x1b[2J\n:fire:", user="[/b]")
    gpu = Gpu(index=0, uuid=None, name="[/]", utilization_share=0, processes=[process])
    assert "7  [red]x[/]?[2J?:fire:  [/b]  n/a" in render(gpu)


@pytest.mark.parametrize(
    ("limits", "advice"), [("250, 400", "Raise"), ("70, 70", None), ("70, [N/A]", "See whether")]
)
def test_a_power_limit_is_to_be_raised_only_below_the_default(limits, advice, tmp_path):
    names = "utilization.gpu, clocks.sm, clocks.max.sm, clocks_event_reasons.active"
    rows = f"99, 800, 1590, 0x4, {limits}\n" * 5
    (tmp_path / "smi.csv").write_text(f"{names}, power.limit, power.default_limit\n{rows}")

    report = jobs.read_report(jobs.stoker("analyze", "--json", "-", tmp_path / "smi.csv").stdout)

    actions = [item.action for item in report.plan if "gpu-throttling" in item.guides]
    assert [advice in action for action in actions] == [True] * bool(advice)
    assert jobs.causes(report) == ["throttling"] * bool(advice)
