"""A GPU's readings, as blocks."""

from collections.abc import Iterator, Sequence

from stoker.advisor.report.gpu import Gpu
from stoker.advisor.units import (
    gibibytes,
    megabytes_per_s,
    or_missing,
    percent,
)
from stoker.advisor.views.blocks import (
    Block,
    ByMedium,
    Field,
    Fields,
    Series,
    Tone,
)
from stoker.tools.evidence.job import GpuProcess

BARS = "▁▂▃▄▅▆▇█"
_MISSING = "n/a"
_SHOWN_PROCESSES = 6


def gpu_blocks(gpu: Gpu) -> Iterator[Block]:
    name = f"GPU {gpu.index} {_without_escapes(gpu.name) if gpu.name else ''}".strip()
    tones: dict[str, Tone] = {"Throttling": "warning"} if gpu.throttle_shares else {}
    rows = [
        Field(label, text, tones.get(label, "plain")) for label, text in _gpu_facts(gpu).items()
    ]
    busy = rows[0]._replace(remark="".join(map(spark, gpu.utilization_timeline)), tone="mark")
    read = [row for row in rows[1:] if _has_reading(row.text)]
    yield ByMedium(Fields(name, rows), Fields(name, [busy, *read]))
    columns = [None if s is None else (100 * s, 0.0) for s in gpu.utilization_timeline]
    if any(columns):
        yield Series(f"{name} over time", "%", columns, ("busy (blank if not measured)", None))


def _gpu_facts(gpu: Gpu) -> dict[str, str]:
    memory = _out_of(
        or_missing(gibibytes, gpu.peak_memory_bytes), or_missing(gibibytes, gpu.memory_total_bytes)
    )
    power = _out_of(_whole(gpu.power_w, "W"), _whole(gpu.power_limit_w, "W"))
    clock = _out_of(_whole(gpu.sm_clock_mhz, "MHz"), _whole(gpu.max_sm_clock_mhz, "MHz"))
    rates = (gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s)
    received, sent = (or_missing(megabytes_per_s, each) for each in rates)
    return {
        "Utilization": percent(gpu.utilization_share),
        "SM activity": percent(gpu.sm_activity_share),
        "Peak memory": memory,
        "Power": f"{power}, peak temperature {_whole(gpu.peak_temperature_c, '°C')}",
        "SM clock": clock,
        "Throttling": _throttling(gpu.throttle_shares),
        "PCIe": f"{received} in, {sent} out",
        "Processes": _gpu_processes(gpu.processes),
    }


def _whole(value: float | None, unit: str) -> str:
    return _MISSING if value is None else f"{value:.0f} {unit}"


def _out_of(reading: str, limit: str) -> str:
    return reading if limit == _MISSING else f"{reading} of {limit}"


def _has_reading(text: str) -> bool:
    """Returns whether a row holds a figure. The gaps say why the others are missing."""
    return _MISSING not in text or any(map(str.isdigit, text))


def spark(share: float | None) -> str:
    """Returns a share's bar, on a fixed scale so that a steady 10% does not look like 100%."""
    return "·" if share is None else BARS[round(min(max(share, 0), 1) * (len(BARS) - 1))]


def _throttling(shares: dict[str, float] | None) -> str:
    if not shares:
        return _MISSING if shares is None else "none"
    reasons = [
        f"{_without_escapes(reason).replace('_', ' ')} {percent(share)}"
        for reason, share in shares.items()
    ]
    return f"{', '.join(reasons)} of the time"


def _gpu_processes(processes: Sequence[GpuProcess] | None) -> str:
    if not processes:
        return _MISSING if processes is None else "none"
    largest = sorted(processes, key=lambda process: -(process.memory_bytes or 0))
    lines = [
        f"{process.pid}  {_without_escapes(process.name)}  {_without_escapes(process.user)}  "
        f"{or_missing(gibibytes, process.memory_bytes)}"
        for process in largest[:_SHOWN_PROCESSES]
    ]
    if len(processes) > _SHOWN_PROCESSES:
        lines.append(f"and {len(processes) - _SHOWN_PROCESSES} more")
    return "\n".join(lines)


def _without_escapes(text: str | None) -> str:
    """Returns a name with "?" for control characters, which a loaded report may hold."""
    return "".join(character if character.isprintable() else "?" for character in text or _MISSING)
