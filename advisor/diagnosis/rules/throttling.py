"""A GPU runs below its clock, for heat or for power."""

from collections.abc import Iterator

from msgspec.structs import replace

from stoker.advisor.diagnosis.job import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.advisor.report.schema import Finding, PlanItem
from stoker.tools.evidence.job import GpuRecord

# How far the clock must fall.
_REASONS = {
    "thermal": (0.1, "heat", "Check the cooling: fans, airflow and inlet temperature."),
    "hardware_slowdown": (0.1, "a hardware slowdown", "Check its cooling and its power supply."),
    "power_brake": (0.1, "the power brake", "Check the power supply and its cables."),
    "power_cap": (0.35, "its power cap", "Raise the power limit to its default, if you may."),
}
_LEAST_TIME_SHARE = 0.2
_COMPARE_LIMITS = "See whether its power limit lies below the default: `nvidia-smi -q -d POWER`."


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    gpus: list[tuple[Gpu | None, RankProfile | None]] = [(rank.gpu, rank) for rank in job.ranks]
    if job.evidence.readings.gpu_logs:  # nothing ties a log's GPUs to ranks
        devices = job.evidence.gpus.devices
        held_back = [each for each in devices if any(s.throttle_reasons for s in each.samples)]
        gpus = [(summarize_gpu(_at_work(device)), None) for device in held_back]
    for gpu, rank in gpus:
        if not gpu or not gpu.throttle_shares or not gpu.sm_clock_mhz or not gpu.max_sm_clock_mhz:
            continue
        drop = 1 - gpu.sm_clock_mhz / gpu.max_sm_clock_mhz
        for reason, (least_drop, name, action) in _REASONS.items():
            held = gpu.throttle_shares.get(reason, 0)
            if held < _LEAST_TIME_SHARE or drop < least_drop:
                continue
            if reason == "power_cap":
                if not (gpu.power_limit_w and gpu.default_power_limit_w):
                    action = _COMPARE_LIMITS
                elif gpu.power_limit_w >= gpu.default_power_limit_w:
                    continue  # a busy card slows at its default limit by design
            yield Diagnosis(
                Finding(
                    cause=Cause.THROTTLING,
                    summary=f"GPU {gpu.index} is slowed by {name} {held:.0%} of the time.",
                    evidence=[f"It runs at {gpu.sm_clock_mhz:.0f} of {gpu.max_sm_clock_mhz} MHz."],
                    rank=rank.trainer.rank if rank else None,
                    cost_share=drop * rank.group_share("compute") if rank else None,
                ),
                [PlanItem(action=f"GPU {gpu.index}: {action}", guides=["gpu-throttling"])],
            )
            break


def _at_work(device: GpuRecord) -> GpuRecord:
    """Returns the readings without idle times, when the clock falls by design."""
    return replace(device, samples=[each for each in device.samples if each.utilization_share != 0])
