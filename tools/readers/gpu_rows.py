"""Rows of GPU readings, whichever program printed them, made into evidence."""

import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from stoker.tools.evidence.job import GpuEvidence, GpuRecord, GpuSample, JobEvidence, Recording
from stoker.tools.evidence.readings import GpuLog, Readings
from stoker.tools.readers.text import Document

MAX_SAMPLES = 20_000
MAX_GPUS = 64
MIB = 2**20


class Row(NamedTuple):
    gpu: int
    # By the names of GpuSample's and GpuRecord's fields. What was not read is absent or None.
    figures: Mapping[str, float | None]
    name: str | None = None
    uuid: str | None = None
    throttle_reasons: tuple[str, ...] | None = None


def gpu_evidence(
    document: Document, rows: Sequence[Row], gaps: Sequence[str] = (), driver: str | None = None
) -> JobEvidence:
    if not rows:
        raise document.fault("has the heading of a GPU log but no whole row: it is cut off")
    gaps = list(gaps)
    shares = [share for row in rows if (share := row.figures.get("utilization_share")) is not None]
    if max(shares, default=0) > 1:
        raise document.fault(f"gives a GPU utilization of {max(shares):.0%}, which cannot be")
    if len(shares) < len(rows):
        gaps.append(
            f"{document.name} has no GPU utilization in {len(rows) - len(shares)} of its "
            f"{len(rows)} rows."
        )
    kept = kept_rows(len(rows))
    if len(kept) < len(rows):
        gaps.append(f"Each GPU's figures come from {MAX_SAMPLES:,} rows of {document.name}.")
    by_gpu = defaultdict(list)
    for position in kept:
        by_gpu[rows[position].gpu].append(rows[position])
    if len(by_gpu) > MAX_GPUS:
        raise document.fault(f"lists over {MAX_GPUS} GPUs, so its columns are not what they seem")
    log = GpuLog(
        source=document.name,
        gpus=len(by_gpu),
        rows=len(rows),
        utilization_share=round(statistics.fmean(shares), 6) if shares else None,
        driver=driver,
    )
    return JobEvidence(
        recording=Recording(),
        gpus=GpuEvidence(devices=[_record(each) for _, each in sorted(by_gpu.items())]),
        readings=Readings(gpu_logs=[log]),
        gaps=gaps,
    )


@lru_cache(4096)
def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else round(value * factor, 9)


def kept_rows(count: int) -> Sequence[int]:
    """Returns which rows become samples: at random, as every nth could fall in step with a job."""
    return sorted(random.Random(0).sample(range(count), min(count, MAX_SAMPLES)))


def _record(rows: Sequence[Row]) -> GpuRecord:
    last = rows[-1]
    return GpuRecord(
        index=last.gpu,
        uuid=last.uuid,
        name=last.name,
        memory_total_bytes=_whole(last, "memory_total_bytes"),
        power_limit_w=last.figures.get("power_limit_w"),
        default_power_limit_w=last.figures.get("default_power_limit_w"),
        max_sm_clock_mhz=_whole(last, "max_sm_clock_mhz"),
        # A log has no time zone, or no times. Its rows are set a second apart and before 1970,
        # so that they weigh alike and are never taken to fall within some job's steps.
        samples=[_sample(row, unix_s) for unix_s, row in enumerate(rows, -len(rows))],
    )


def _sample(row: Row, unix_s: float) -> GpuSample:
    return GpuSample(
        unix_s=unix_s,
        utilization_share=row.figures.get("utilization_share"),
        sm_activity_share=row.figures.get("sm_activity_share"),
        memory_used_bytes=_whole(row, "memory_used_bytes"),
        power_w=row.figures.get("power_w"),
        temperature_c=_whole(row, "temperature_c"),
        sm_clock_mhz=_whole(row, "sm_clock_mhz"),
        pcie_rx_bytes_per_s=row.figures.get("pcie_rx_bytes_per_s"),
        pcie_tx_bytes_per_s=row.figures.get("pcie_tx_bytes_per_s"),
        throttle_reasons=row.throttle_reasons,
    )


def _whole(row: Row, figure: str) -> int | None:
    value = row.figures.get(figure)
    return None if value is None or value >= 2**63 else round(value)


def figures_in(
    cells: Mapping[str, float | None], columns: Mapping[str, tuple[str, float]]
) -> dict[str, float | None]:
    """`columns` gives the figure and the factor for each heading. A later one overrides."""
    return {
        figure: scaled(cells[heading], factor)
        for heading, (figure, factor) in columns.items()
        if cells.get(heading) is not None
    }
