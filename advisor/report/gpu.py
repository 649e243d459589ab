"""The report's `gpus` section, and how a GPU's samples are summed up for it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from stoker.tools.evidence.job import GpuProcess, GpuRecord, GpuSample

TIMELINE_POINTS = 60


class Gpu(Struct, frozen=True, kw_only=True):
    """One GPU over the measurement. Figures are means unless their name says otherwise."""

    index: int
    uuid: str | None
    name: str | None
    utilization_share: float | None
    utilization_timeline: list[float | None] = []
    sm_activity_share: float | None = None
    peak_memory_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    peak_temperature_c: int | None = None
    sm_clock_mhz: float | None = None
    max_sm_clock_mhz: int | None = None
    pcie_rx_bytes_per_s: float | None = None
    pcie_tx_bytes_per_s: float | None = None
    # The share of the time for which each reason held. Empty if none did.
    throttle_shares: dict[str, float] | None = None
    processes: list[GpuProcess] | None = None


class _Span(NamedTuple):
    """The stretch of time that a sample stands for."""

    start_s: float
    end_s: float
    sample: GpuSample


def summarize_gpu(
    record: GpuRecord, start_unix_s: float | None = None, end_unix_s: float | None = None
) -> Gpu:
    """Sums up the samples taken within the window. `processes` covers the whole record."""
    start_s = -math.inf if start_unix_s is None else start_unix_s
    end_s = math.inf if end_unix_s is None else end_unix_s
    samples = [sample for sample in record.samples if start_s <= sample.unix_s <= end_s]
    samples.sort(key=lambda sample: sample.unix_s)  # The wall clock can be set back.
    spans = _spans(samples, start_s, end_s)
    return Gpu(
        index=record.index,
        uuid=record.uuid,
        name=record.name,
        utilization_share=_mean(spans, "utilization_share"),
        utilization_timeline=_timeline(spans),
        sm_activity_share=_mean(spans, "sm_activity_share"),
        peak_memory_bytes=_peak(sample.memory_used_bytes for sample in samples),
        memory_total_bytes=record.memory_total_bytes,
        power_w=_mean(spans, "power_w"),
        power_limit_w=record.power_limit_w,
        default_power_limit_w=record.default_power_limit_w,
        peak_temperature_c=_peak(sample.temperature_c for sample in samples),
        sm_clock_mhz=_mean(spans, "sm_clock_mhz"),
        max_sm_clock_mhz=record.max_sm_clock_mhz,
        pcie_rx_bytes_per_s=_mean(spans, "pcie_rx_bytes_per_s"),
        pcie_tx_bytes_per_s=_mean(spans, "pcie_tx_bytes_per_s"),
        throttle_shares=_throttle_shares(spans),
        processes=record.processes,
    )


def _spans(samples: Sequence[GpuSample], start_s: float, end_s: float) -> list[_Span]:
    """Returns each sample's span: halfway to its neighbours, and as far beyond the outer two."""
    times_s = [sample.unix_s for sample in samples]
    if len(set(times_s)) < 2:
        return [_Span(place, place + 1, sample) for place, sample in enumerate(samples)]
    middles_s = [(earlier + later) / 2 for earlier, later in pairwise(times_s)]
    first_s = max(start_s, 2 * times_s[0] - middles_s[0])
    last_s = min(end_s, 2 * times_s[-1] - middles_s[-1])
    return list(map(_Span, [first_s, *middles_s], [*middles_s, last_s], samples))


def _mean(
    spans: Iterable[_Span], field: str, start_s: float = -math.inf, end_s: float = math.inf
) -> float | None:
    """Returns a field's mean between two times, with each sample weighted by its span."""
    total = covered_s = 0.0
    for span in spans:
        if (value := getattr(span.sample, field)) is None:
            continue
        if (overlap_s := min(span.end_s, end_s) - max(span.start_s, start_s)) > 0:
            total += value * overlap_s
            covered_s += overlap_s
    # Rounded so that a steady 0.37 does not come out as 0.36999999999999994.
    return round(total / covered_s, 6) if covered_s else None


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _timeline(spans: Sequence[_Span]) -> list[float | None]:
    if all(span.sample.utilization_share is None for span in spans):
        return []
    count = min(TIMELINE_POINTS, len(spans))
    start_s, length_s = spans[0].start_s, spans[-1].end_s - spans[0].start_s
    edges_s = [start_s + length_s * place / count for place in range(count + 1)]
    places = [bisect_left(spans, edge_s, key=lambda span: span.end_s) for edge_s in edges_s]
    return [
        _mean(spans[first : last + 1], "utilization_share", *edges)
        for (first, last), edges in zip(pairwise(places), pairwise(edges_s), strict=True)
    ]


def _throttle_shares(spans: Iterable[_Span]) -> dict[str, float] | None:
    covered_s = 0.0
    held_s: dict[str, float] = {}
    for start_s, end_s, sample in spans:
        if sample.throttle_reasons is not None:
            covered_s += end_s - start_s
            for reason in sample.throttle_reasons:
                held_s[reason] = held_s.get(reason, 0.0) + (end_s - start_s)
    if not covered_s:
        return None
    return {reason: round(seconds / covered_s, 6) for reason, seconds in held_s.items()}
