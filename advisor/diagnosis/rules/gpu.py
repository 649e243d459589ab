"""The GPU idles after the host has waited for it, or runs below its clock."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import Tally
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.tools.evidence.job import GpuRecord
from stoker.tools.evidence.stacks import Frame, users_frame

_LEAST_EXITS, _DRAINED_SHARE = 5, 0.8
# The thread takes a moment to wake once the device is done.
_MOST_IDLE_SHARE = 0.2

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
    yield from _sync_points(job)
    yield from _throttling(job)


def _sync_points(job: JobProfile) -> Iterator[Diagnosis]:
    """Yields the line at which the host waits for the GPU, and so cannot queue work ahead."""
    if not job.ranks or not job.slowest.trainer.uses_cuda:
        return
    rank = job.slowest
    is_probed = rank.has_device_clock and not rank.timeline
    syncs = _drains(rank) if is_probed else rank.thread_parts[parts.SYNCS]
    blocked, location = syncs.seconds / rank.seconds, syncs.location()
    # The wait itself costs nothing: the GPU is working. What follows it on an idle GPU does.
    cost = min(blocked, rank.group_share("host") - rank.share(parts.UNEXPLAINED))
    if cost < NOTABLE_SHARE:
        return
    yield Diagnosis.of(
        Cause.SYNC_POINT,
        "The loop waits for the GPU, which then idles while the host catches up.",
        f"Keep the value{rank.at(location)} on the GPU, and read it back once every N steps.",
        evidence=[f"The training thread spends {blocked:.0%} of the step waiting on this."],
        location=location,
        cost_share=None if is_probed else cost,
    )


def _drains(rank: RankProfile) -> Tally:
    """Returns the time on lines that hold the thread for just as long as the GPU is busy."""
    sums: dict[Frame, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for ledger in rank.ledgers:
        for sample in ledger.samples:
            if frame := users_frame(rank.trainer.resolve(sample.stack)):
                for name in ("running_s", "blocked_s", "idle_s", "exits", "idle_exits"):
                    sums[frame][name] += getattr(sample, name)
    found = Tally()
    for frame, each in sums.items():
        ends_idle = (
            each["exits"] >= _LEAST_EXITS and each["idle_exits"] >= _DRAINED_SHARE * each["exits"]
        )
        seconds = each["running_s"] + each["blocked_s"]
        if ends_idle and each["idle_s"] <= _MOST_IDLE_SHARE * seconds:
            found.add(frame, seconds)
    return found


def _throttling(job: JobProfile) -> Iterator[Diagnosis]:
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
            yield Diagnosis.of(
                Cause.THROTTLING,
                f"GPU {gpu.index} is slowed by {name} {held:.0%} of the time.",
                f"GPU {gpu.index}: {action}",
                evidence=[f"It runs at {gpu.sm_clock_mhz:.0f} of {gpu.max_sm_clock_mhz} MHz."],
                rank=rank.trainer.rank if rank else None,
                cost_share=drop * rank.group_share("compute") if rank else None,
            )
            break


def _at_work(device: GpuRecord) -> GpuRecord:
    """Returns the readings without idle times, when the clock falls by design."""
    return replace(device, samples=[each for each in device.samples if each.utilization_share != 0])
