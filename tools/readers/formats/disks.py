"""Reads what fio and iostat say of disks."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import Disk, DiskLog, DiskTest, Readings
from stoker.tools.readers.content import NUMBER, Document, number, whole_number
from stoker.tools.readers.formats import evidence_of, reads

MAX_TESTS = 64

_Amount = Annotated[float, Meta(ge=0, le=1e18)]
_Options = dict[str, str | int]

MAX_DISKS = 64
_MAX_FIGURES = 2_000_000

_READ = {"rkB/s": 1024, "rMB/s": 2**20, "rsec/s": 512, "kB_read/s": 1024, "MB_read/s": 2**20}
_WRITTEN = {"wkB/s": 1024, "wMB/s": 2**20, "wsec/s": 512, "kB_wrtn/s": 1024, "MB_wrtn/s": 2**20}
_CELL = re.compile(rf"({NUMBER})([%kMGT]?)")
_DEVICE = re.compile(r"[A-Za-z][\w./!:+-]*")
_JSON_PART = re.compile(r'"disk":|\{[^{}\[]*"(?:disk_device|iowait)"[^{}]*\}')
_JSON_CELL = re.compile(r'"([^"]+)":\s*"?([^\s",}]+(?:,\d+)?)')

Figures = dict[str, float]


class _Latency(Struct):
    percentile: dict[str, _Amount] = {}


class _Direction(Struct):
    # In KiB a second.
    bw: _Amount
    iops: _Amount
    bw_bytes: _Amount | None = None
    clat_ns: _Latency | None = None
    # Before fio 3, in microseconds.
    clat: _Latency | None = None

    @property
    def bytes_per_s(self) -> float:
        return self.bw * 1024 if self.bw_bytes is None else self.bw_bytes


class _FioJob(Struct):
    jobname: str
    read: _Direction
    write: _Direction
    groupid: int = 0
    error: int = 0
    options: _Options = field(name="job options", default={})


class _FioOutput(Struct):
    version: str = field(name="fio version")
    options: _Options = field(name="global options", default={})
    jobs: list[_FioJob] = []
    client_stats: list[_FioJob] = []


@reads("fio", strength=26)
def read_fio(document: Document) -> JobEvidence | None:
    """Reads fio's JSON, which often follows a few lines of its warnings."""
    if '"fio version"' not in document.text:
        if "Run status group" in document.text and "ioengine=" in document.text:
            raise document.fault("is fio's plain output. Run fio with --output-format=json")
        return None
    tests: dict[tuple[object, ...], DiskTest] = {}
    for value in document.json_objects("fio's JSON"):
        try:
            output = msgspec.convert(value, _FioOutput, strict=False)
        except msgspec.ValidationError as error:
            raise document.fault(f"is not fio's JSON as fio writes it ({error})") from error
        clones = defaultdict(list)
        for job in output.jobs or output.client_stats:
            clones[job.groupid, job.jobname].append(job)
        # With --status-interval each output supersedes the one before.
        for key, jobs in clones.items():
            test = _fio_test(document.name, output, jobs)
            tests[*key, test.mode, test.block_bytes, test.concurrency] = test
    if not tests:
        raise document.fault("names fio's version, but holds no job's result")
    kept = list(tests.values())[:MAX_TESTS]
    gaps = [
        f"fio's job {test.name} in {document.name} "
        + ("failed, so its figures measure nothing." if test.failed else "has no reads.")
        for test in kept
        if test.failed or not test.reads_per_s
    ]
    return evidence_of(Readings(disk_tests=kept), gaps)


def _fio_test(source: str, output: _FioOutput, jobs: Sequence[_FioJob]) -> DiskTest:
    options = {name: str(value) for name, value in (output.options | jobs[0].options).items()}
    # These engines have one request in flight, whatever depth is asked for.
    blocks = re.fullmatch(r"p?v?sync2?|mmap", options.get("ioengine", "psync"))
    depth = 1 if blocks else whole_number(options.get("iodepth", "")) or 1
    return DiskTest(
        source=source,
        version=output.version,
        name=jobs[0].jobname,
        mode=options.get("rw") or options.get("readwrite") or ("read" if options else None),
        block_bytes=None
        if options.keys() & {"bsrange", "bssplit"} or not options
        else _size_bytes(options.get("bs") or options.get("blocksize", "4k")),
        concurrency=depth * max(len(jobs), whole_number(options.get("numjobs", "")) or 1),
        direct=options.get("direct") == "1" or options.get("buffered") == "0",
        read_bytes_per_s=sum(job.read.bytes_per_s for job in jobs),
        reads_per_s=sum(job.read.iops for job in jobs),
        write_bytes_per_s=sum(job.write.bytes_per_s for job in jobs),
        writes_per_s=sum(job.write.iops for job in jobs),
        p50_ms=_latency_ms(jobs, "50"),
        p99_ms=_latency_ms(jobs, "99"),
        failed=any(job.error or not (job.read.iops or job.write.iops) for job in jobs),
    )


def _size_bytes(text: str) -> int | None:
    """Parses a size as fio does by default: k and kB are 1024, and KiB is 1000."""
    size = re.match(r"(\d{1,10})([kmg]?)(i?)", text.lower())
    if size is None:
        return None
    return int(int(size[1]) * (1000 if size[3] else 1024) ** " kmg".index(size[2] or " "))


def _latency_ms(jobs: Sequence[_FioJob], percentile: str) -> float | None:
    values_ms = [
        value / per_ms
        for job in jobs
        for latency, per_ms in ((job.read.clat_ns, 1e6), (job.read.clat, 1e3))
        if latency and job.read.iops
        for key, value in latency.percentile.items()
        if re.fullmatch(rf"{percentile}(?:[.,]0*)?", key)
    ]
    return max(values_ms, default=None)


@reads("iostat", strength=25, is_series=True)
def read_iostat(document: Document) -> JobEvidence | None:
    """Reads iostat's reports by their headings, which differ with sysstat's version."""
    if "Device" not in document.text and '"disk_device"' not in document.text:
        return None
    tables = _IostatTables()
    for words in _json_as_tables(document.text) or map(str.split, document.lines):
        tables.add(words)
    if not tables.reports:
        return None
    if not tables.devices:
        raise document.fault("has iostat's heading but no whole row: it is cut off")
    if len(tables.devices) * tables.reports > _MAX_FIGURES:
        raise document.fault("lists too many disks over too many reports. Give a part of it")
    # Unless told not to, iostat begins with the means since the machine started.
    since_boot = not re.search(r"iostat.* -\w*y", document.text[:2000])
    skips_first = since_boot and tables.reports > 1
    disks = [
        _disk(name, _with_idle_reports(reports, tables.reports), skips_first)
        for name, reports in tables.devices.items()
    ]
    disks.sort(key=lambda disk: (-(disk.utilization_share or 0), -(disk.read_bytes_per_s or 0)))
    gaps = document.skipped_rows(tables.damaged)
    if since_boot and tables.reports == 1:
        gaps.append(
            f"{document.name} has one report, which averages all the time since the machine "
            "started. Run `iostat -x 1 60` during training."
        )
    elif all(disk.utilization_share is None for disk in disks):
        gaps.append(f"{document.name} has no utilization or latency: run iostat with -x.")
    iowait = _mean(tables.iowait_shares[skips_first:])
    log = DiskLog(
        source=document.name, reports=tables.reports, iowait_share=iowait, disks=disks[:MAX_DISKS]
    )
    return evidence_of(Readings(disk_logs=[log]), gaps)


def _json_as_tables(text: str) -> list[list[str]]:
    """Returns the rows that `-o JSON` stands for. A killed iostat never closes its JSON."""
    rows: list[list[str]] = []
    opens_report = False
    for found in _JSON_PART.finditer(text if '"disk_device"' in text else ""):
        cells = dict(_JSON_CELL.findall(found[0]))
        device = cells.pop("disk_device", None)
        names = [f"%{name}" if name in ("util", "iowait") else name for name in cells]
        if "iowait" in cells:
            rows += [["avg-cpu:", *names], [*cells.values()]]
        elif device:
            rows += [["Device", *names]] * opens_report + [[device, *cells.values()]]
        opens_report = not cells
    return rows


class _IostatTables:
    def __init__(self) -> None:
        self.reports = self.damaged = 0
        self.devices: dict[str, dict[int, Figures]] = defaultdict(lambda: defaultdict(dict))
        self.iowait_shares: list[float] = []
        self._first_headings: list[str] = []
        self._headings: list[str] = []
        self._cpu_headings: list[str] = []
        self._wrapped_name: list[str] = []

    def add(self, words: list[str]) -> None:
        cpu_headings, self._cpu_headings = self._cpu_headings, []
        wrapped_name, self._wrapped_name = self._wrapped_name, []
        headings = [word for word in words if word not in ("Device", "Device:")]
        if words[0] == "avg-cpu:":
            self._cpu_headings = words[1:]
        elif cpu_headings:
            cell = dict(zip(cpu_headings, words, strict=False)).get("%iowait", "")
            if (percent := number(cell.rstrip("%"))) is not None:
                self.iowait_shares.append(percent / 100)
        elif len(headings) < len(words) and {"%util", "tps", "r/s", "w/s", "d/s"} & {*headings}:
            # With -h, one report is split over several tables.
            self._first_headings = self._first_headings or headings
            self.reports += headings[0] == self._first_headings[0]
            self._headings = headings
        elif len(words) == 1 and _DEVICE.fullmatch(words[0]):
            self._wrapped_name = words  # old versions give a long name a line of its own
        elif self._headings:
            self._add_row(wrapped_name + words if _CELL.fullmatch(words[0]) else words)

    def _add_row(self, words: list[str]) -> None:
        name, *rest = words[-1:] + words[:-1] if _CELL.fullmatch(words[0]) else words
        cells = [cell for word in rest if (cell := _CELL.fullmatch(word))]
        if not _DEVICE.fullmatch(name) or len(cells) < max(len(rest), 2):
            return
        if len(cells) != len(self._headings):
            self.damaged += 1
            return
        for heading, cell in zip(self._headings, cells, strict=True):
            value = number(cell[1]) or 0
            if unit_bytes := (_READ | _WRITTEN).get(heading):
                value *= 1024 ** ("kMGT".find(cell[2]) + 1) if cell[2] else unit_bytes
                heading = "read" if heading in _READ else "written"
            self.devices[name][self.reports][heading] = value


def _with_idle_reports(reports: dict[int, Figures], count: int) -> dict[int, Figures]:
    """Fills in the reports that -z leaves out for an idle disk. The last may only be cut off."""
    idle = dict.fromkeys(next(iter(reports.values())), 0.0)
    return dict.fromkeys(range(1, count), idle) | reports


def _disk(name: str, reports: dict[int, Figures], skips_first: bool) -> Disk:
    rows = [row for report, row in reports.items() if report > 1 or not skips_first]
    reads = sum(row.get("r/s", 0) for row in rows)
    waits_ms = [
        row.get("r/s", 0) * row.get("r_await", row.get("await", 0))
        for row in rows
        if "r_await" in row or "await" in row
    ]
    return Disk(
        name=name,
        reports=len(reports),
        utilization_share=_mean(_busy_shares(rows)),
        utilization_share_with_first_report=_mean(_busy_shares(reports.values())),
        peak_utilization_share=max(_busy_shares(rows), default=None),
        read_bytes_per_s=_mean([row["read"] for row in rows if "read" in row]),
        write_bytes_per_s=_mean([row["written"] for row in rows if "written" in row]),
        reads_per_s=_mean([row["r/s"] for row in rows if "r/s" in row]),
        read_wait_ms=round(sum(waits_ms) / reads, 3) if reads and waits_ms else None,
    )


def _busy_shares(rows: Iterable[Figures]) -> list[float]:
    return [round(min(row["%util"], 100) / 100, 6) for row in rows if "%util" in row]


def _mean(values: Sequence[float]) -> float | None:
    return round(statistics.fmean(values), 6) if values else None
