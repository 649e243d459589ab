"""Reads rows of GPU readings from nvidia-smi, dcgmi or a tracker, and makes them evidence."""

import random
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from stoker.tools.evidence.job import GpuEvidence, GpuRecord, JobEvidence
from stoker.tools.evidence.readings import GpuLog, Readings
from stoker.tools.readers.content import NUMBER, Document, number
from stoker.tools.readers.formats import evidence_of, reads
from stoker.tools.readers.logs.fields import GPU_UTILIZATION
from stoker.tools.readers.logs.table import Table

MAX_SAMPLES = 20_000
MAX_GPUS = 64
MIB = 2**20

_TABLE_DEVICE = re.compile(
    r"\|\s*(\d{1,3})\s+([^|]{1,60}?)\s+(?:On|Off|N/A|WDDM|TCC|MCDM)\s*\|"
    r"\s*(?:([\dA-Fa-f]{4,8}:[\dA-Fa-f:.]+)|N/A)"
)
_TABLE_FIGURES = re.compile(
    r"\|\s*\S+\s+(?:(?P<heat>\d+)C|\S+)\s+\S+\s+(?:(?P<power>\d+)W|\S+)\s*/\s*(?:(?P<cap>\d+)W|\S+)"
    r"\s*\|(?:\s*(?P<used>\d+)\s?MiB\s*/\s*(?P<total>\d+)\s?MiB)?[^|]*"
    r"\|\s*(?:(?P<busy>\d+)\s?%|N/A|ERR!)"
)
_TABLE_COLUMNS = {
    "busy": ("utilization_share", 0.01),
    "used": ("memory_used_bytes", MIB),
    "total": ("memory_total_bytes", MIB),
    "power": ("power_w", 1),
    "cap": ("power_limit_w", 1),
    "heat": ("temperature_c", 1),
}
_DRIVER = re.compile(r"Driver Version: *([\d.]{1,20})")

_DMON_COLUMNS = {
    # Despite its name, this is NVML's utilization.
    "sm": ("utilization_share", 0.01),
    "smutil": ("sm_activity_share", 0.01),
    "pwr": ("power_w", 1),
    "temp": ("temperature_c", 1),
    "gtemp": ("temperature_c", 1),
    "pclk": ("sm_clock_mhz", 1),
    "fb": ("memory_used_bytes", MIB),
    "rxpci": ("pcie_rx_bytes_per_s", 1e6),
    "txpci": ("pcie_tx_bytes_per_s", 1e6),
}
_DMON_HEADING = re.compile(r"#? *(?:Date[\s,]+)?(?:Time[\s,]+)?gpu[\s,]+(?!pid)[a-z][\w\s,]*")
_DMON_CELL = re.compile(rf"{NUMBER}|-|N/A|\d\d:\d\d:\d\d")
# What 16 lanes of PCIe 5 carry. Now and then dmon prints far more, and then both rates are junk.
_MAX_PCIE_MB_PER_S = 64_000
_THROTTLING = {"pviol": "power_cap", "tviol": "thermal"}

_DCGMI_COLUMNS = {
    "GRACT": ("utilization_share", 1),
    "GPUTL": ("utilization_share", 0.01),
    "SMACT": ("sm_activity_share", 1),
    "POWER": ("power_w", 1),
    "TMPTR": ("temperature_c", 1),
    "SMCLK": ("sm_clock_mhz", 1),
    "FBUSD": ("memory_used_bytes", MIB),
    "FBTTL": ("memory_total_bytes", MIB),
    "PCIRX": ("pcie_rx_bytes_per_s", 1),
    "PCITX": ("pcie_tx_bytes_per_s", 1),
}
_DCGMI_HEADING = re.compile(r"# ?(?:Entity|GPU)((?:\s+[A-Z][A-Z\d_]{2,7})+)")
_DCGMI_ROW = re.compile(r"(?:GPU\s+)?(\d{1,3})((?:\s+(?:[\d.,]+|N/A))*)")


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
    gpus = GpuEvidence(devices=[_record(each) for _, each in sorted(by_gpu.items())])
    return msgspec.structs.replace(evidence_of(Readings(gpu_logs=[log]), gaps), gpus=gpus)


def kept_rows(count: int) -> Sequence[int]:
    """Returns which rows become samples: at random, as every nth could fall in step with a job."""
    return sorted(random.Random(0).sample(range(count), min(count, MAX_SAMPLES)))


def _record(rows: Sequence[Row]) -> GpuRecord:
    # A log has no time zone, or no times. Its rows are set a second apart and before 1970, so that
    # they weigh alike and are never taken to fall within some job's steps.
    samples = [_fields(row) | {"unix_s": unix_s} for unix_s, row in enumerate(rows, -len(rows))]
    last = _fields(rows[-1])
    return msgspec.convert(last | {"index": last["gpu"], "samples": samples}, GpuRecord)


def _fields(row: Row) -> dict[str, object]:
    """Returns a row under the names of GpuSample's and GpuRecord's fields."""
    fields: dict[str, object] = row._asdict() | dict(row.figures)
    for name, value in row.figures.items():
        if value is not None and name.endswith(("_bytes", "_c", "_mhz")):
            fields[name] = round(value) if value < 2**63 else None
    return fields


def figures_in(
    cells: Mapping[str, float | None], columns: Mapping[str, tuple[str, float]]
) -> dict[str, float | None]:
    """Names and scales cells by each heading's figure and factor. A later heading overrides."""
    return {
        figure: round(value * factor, 9)
        for heading, (figure, factor) in columns.items()
        if (value := cells.get(heading)) is not None
    }


@reads("nvidia_smi_table", strength=20, is_series=True)
def read_nvidia_smi_table(document: Document) -> JobEvidence | None:
    """Reads nvidia-smi's table, once or in a loop."""
    if not document.mentions(r"\| *(nvidia-smi \d|gpu-util)", r"mib */ *\d+mib *\|"):
        return None
    rows, buses, devices = [], set(), 0
    device = None
    for line in document.lines:
        if found := _TABLE_DEVICE.search(line):
            device, devices = found, devices + 1
        elif device and (figures := _TABLE_FIGURES.search(line)):
            read = {name: number(word or "") for name, word in figures.groupdict().items()}
            rows.append(Row(int(device[1]), figures_in(read, _TABLE_COLUMNS), device[2]))
            buses.add((device[1], device[3]))
            device = None
    gaps = document.skipped_rows(devices - len(rows))
    if len(buses) > len({row.gpu for row in rows}):
        gaps.append(
            f"In {document.name} one GPU number stands for several devices, so it joins "
            "different runs or machines."
        )
    driver = _DRIVER.search(document.text)
    return gpu_evidence(document, rows, gaps, driver[1] if driver else None)


@reads("nvidia_smi_dmon", strength=22, is_series=True)
def read_nvidia_smi_dmon(document: Document) -> JobEvidence | None:
    """Reads `nvidia-smi dmon`, with any choice of columns."""
    if not document.mentions(rf"gpu[\s,][\w ,\t]{{0,200}}\b({'|'.join(_DMON_COLUMNS)})\b"):
        return None
    headings: list[str] = []
    rows, short, too_fast = [], 0, 0
    for line in document.lines:
        if _DMON_HEADING.fullmatch(line):
            words = re.findall(r"\w+", line)
            headings = words if _DMON_COLUMNS.keys() & words else headings
        elif headings and all(map(_DMON_CELL.fullmatch, cells := re.split(r",?\s+", line))):
            read = dict(zip(headings, map(number, cells), strict=False))
            if len(cells) != len(headings) or (gpu := read["gpu"]) is None:
                short += 1
                continue
            if max(read.get("rxpci") or 0, read.get("txpci") or 0) > _MAX_PCIE_MB_PER_S:
                read["rxpci"] = read["txpci"] = None
                too_fast += 1
            known = [name for name in _THROTTLING if read.get(name) is not None]
            reasons = tuple(_THROTTLING[name] for name in known if read[name]) if known else None
            rows.append(Row(int(gpu), figures_in(read, _DMON_COLUMNS), throttle_reasons=reasons))
    gaps = document.skipped_rows(short)
    if too_fast:
        gaps.append(
            f"PCIe rates in {too_fast} of the {len(rows)} rows of {document.name} are more than "
            "PCIe 5 can carry, and were left out."
        )
    return gpu_evidence(document, rows, gaps) if headings else None


@reads("dcgmi_dmon", strength=22, is_series=True)
def read_dcgmi_dmon(document: Document) -> JobEvidence | None:
    """Reads `dcgmi dmon`, with any choice of fields."""
    if not re.search(r"# ?(?:Entity|GPU)\s", document.text):
        return None
    headings: list[str] = []
    rows, short, gaps = [], 0, []
    for line in document.lines:
        if heading := _DCGMI_HEADING.fullmatch(line):
            headings = heading[1].split()
        elif headings and (row := _DCGMI_ROW.fullmatch(line)):
            if len(cells := row[2].split()) != len(headings):
                short += 1
                continue
            read = dict(zip(headings, map(number, cells), strict=True))
            rows.append(Row(int(row[1]), figures_in(read, _DCGMI_COLUMNS)))
    if not headings:
        return None
    if unused := [heading for heading in headings if heading not in _DCGMI_COLUMNS]:
        gaps.append(f"These fields of {document.name} are not used: {', '.join(unused)}.")
    if blank := sum(not row.figures for row in rows):
        gaps.append(f"{blank} of the {len(rows)} rows of {document.name} hold no reading.")
    if "GPU-I" in document.text:
        gaps.append(f"The rows for MIG instances in {document.name} are not used.")
    return gpu_evidence(document, rows, gaps + document.skipped_rows(short))


@reads("gpu_metrics", strength=21, is_series=True)
def read_gpu_metrics(document: Document) -> JobEvidence | None:
    """Reads the GPUs' utilization, in an export of W&B's or MLflow's system metrics."""
    if not document.mentions("system[/.]gpu"):
        return None
    table = Table(document)
    gpus = {name: int(gpu[1]) for name in table.roles if (gpu := GPU_UTILIZATION.search(name))}
    if len(set(gpus.values())) < len(gpus):
        raise document.fault("has the GPUs of several runs. Export one run at a time")
    rows = [
        Row(gpu, {"utilization_share": row[name] / 100})
        for row in table.rows
        for name, gpu in gpus.items()
        if name in row
    ]
    return gpu_evidence(document, rows) if gpus else None
