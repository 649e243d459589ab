"""Samples every GPU in the background, and picks out those that a job used."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil
from msgspec.structs import replace

from stoker.tools.evidence.job import GpuEvidence, GpuProcess, GpuRecord, GpuSample
from stoker.tools.gpu.nvml import Device, Unavailable, open_nvml

# A driver in trouble can block a call for good. Leaving waits no longer than this for it.
LEAVE_TIMEOUT_S = 0.5
# A round of readings that takes this long is reported as stuck.
STUCK_S = 5.0
T = TypeVar("T")
PCIE = "PCIe traffic"
SM_ACTIVITY = "SM activity"
MAX_PROCESSES = 64
# Linux gives its first PID namespace this fixed inode.
HOST_PID_NAMESPACE = 0xEFFFFFFC
NO_MATCH = "No GPU figures are given, because no GPU could be matched to the job by UUID or by PID."


class GpuRecorder:
    """Builds one GPU's record, in which each field may fail by itself."""

    def __init__(self, device: Device) -> None:
        self.samples: list[GpuSample] = []
        self._device = device
        self._processes: list[GpuProcess] | None = None
        self._measured: set[str] = set()
        self._causes: dict[str, str] = {}
        self._constants = GpuRecord(
            index=device.index,
            uuid=self._read("UUID", device.uuid),
            name=self._read("name", device.name),
            memory_total_bytes=self._read("memory size", device.memory_total_bytes),
            power_limit_w=self._read("power limit", device.power_limit_w),
            default_power_limit_w=self._read("default power limit", device.default_power_limit_w),
            max_sm_clock_mhz=self._read("top SM clock", device.max_sm_clock_mhz),
            mig_uuids=self._read("MIG UUIDs", device.mig_uuids) or [],
        )

    def sample(self, *, with_pcie: bool) -> None:
        device = self._device
        pcie = self._read(PCIE, device.pcie_bytes_per_s) if with_pcie else None
        self.samples.append(
            GpuSample(
                unix_s=time.time(),
                utilization_share=self._read("utilization", device.utilization_share),
                sm_activity_share=self._read(SM_ACTIVITY, device.sm_activity_share),
                memory_used_bytes=self._read("memory", device.memory_used_bytes),
                power_w=self._read("power", device.power_w),
                temperature_c=self._read("temperature", device.temperature_c),
                sm_clock_mhz=self._read("SM clock", device.sm_clock_mhz),
                pcie_rx_bytes_per_s=pcie[0] if pcie else None,
                pcie_tx_bytes_per_s=pcie[1] if pcie else None,
                throttle_reasons=self._read("throttling", device.throttle_reasons),
            )
        )
        memory_bytes = self._read("processes", device.process_memory_bytes)
        if memory_bytes is not None:
            self._processes = update_processes(self._processes or [], memory_bytes)

    def record(self) -> GpuRecord:
        return replace(
            self._constants,
            samples=list(self.samples),
            processes=self._processes,
            gaps=[*self._reading_gaps(), *self._caveats()],
        )

    def _read(self, field: str, read: Callable[[], T]) -> T | None:
        try:
            value = read()
        except Unavailable as failure:
            self._causes[field] = str(failure)
            return None
        if value is not None:
            self._measured.add(field)
        return value

    def _reading_gaps(self) -> list[str]:
        """Return one gap for each cause of missing readings, however many fields it cost."""
        causes = dict(self._causes)
        for field in (SM_ACTIVITY, PCIE):  # The first round does not always give these.
            if field not in self._measured:
                causes.setdefault(field, "the sampling was too short")
        gaps = []
        for cause in dict.fromkeys(causes.values()):
            fields = [field for field in causes if causes[field] == cause]
            extent = "no" if self._measured.isdisjoint(fields) else "missing"
            gaps.append(f"{extent} readings of {', '.join(fields)}, because {cause}")
        return gaps

    def _caveats(self) -> list[str]:
        processes = self._processes or []
        caveats = []
        if self._device.mig:
            caveats.append("the figures are the whole card's, not one MIG instance's")
        if not all(process.local for process in processes):
            caveats.append(
                "some processes have no name or user, because their PIDs match no CUDA process "
                "here (in a container, the driver may give the host's PIDs)"
            )
        if any(process.memory_bytes is None for process in processes):
            caveats.append("the driver does not say how much memory some processes hold")
        return caveats


class GpuSampler:
    """Samples every GPU on a thread. It neither raises nor prints: a failure becomes a gap.

    Each time a GPU has `max_samples`, half are dropped and the interval doubles.
    """

    def __init__(self, *, interval_s: float = 0.25, max_samples: int = 1024) -> None:
        self._interval_s = interval_s
        self._max_samples = max_samples
        self._stop = threading.Event()
        self._settled = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stoker-gpu", daemon=True)
        # Only the thread writes these, and it replaces the records whole, so there is no lock.
        self._records: list[GpuRecord] = []
        self._gaps: list[str] = []
        self._round_began_s: float | None = None

    def __enter__(self) -> Self:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._gaps.append(f"GPUs were not measured, because no thread could start ({error}).")
            self._settled.set()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        with suppress(RuntimeError):  # It never started.
            self._thread.join(LEAVE_TIMEOUT_S)

    def wait_until_settled(self, timeout_s: float) -> bool:
        """Return whether the first samples, or the reason for having none, came in time."""
        return self._settled.wait(timeout_s)

    def evidence(self) -> GpuEvidence:
        """Return all that was sampled so far. Any thread may call it, at any time."""
        if not self._settled.is_set():
            return GpuEvidence(
                gaps=["GPUs were not measured, because the driver had not answered in time."]
            )
        records, began_s = self._records, self._round_began_s
        gaps = [*self._gaps, *device_gaps(records)]
        if began_s is not None and time.monotonic() - began_s > STUCK_S:
            gaps.append("The GPU samples end early, because the driver stopped answering.")
        return GpuEvidence(devices=records, gaps=gaps)

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                if recorders := self._open(stack):
                    self._sample_until_stopped(recorders)
        except Unavailable as failure:
            self._gaps.append(f"GPUs were not measured, because {failure}.")
        except Exception as error:  # A traceback would land in the middle of the job's output.
            self._gaps.append(f"GPU sampling stopped on an unexpected error: {error!r}.")
        finally:
            self._round_began_s = None
            self._settled.set()

    def _open(self, stack: ExitStack) -> list[GpuRecorder]:
        nvml = stack.enter_context(open_nvml())
        count = nvml.device_count()
        if not count:
            raise Unavailable("the NVIDIA driver lists no devices")
        recorders = []
        for index in range(count):
            try:
                recorders.append(GpuRecorder(stack.enter_context(closing(Device(nvml, index)))))
            except Unavailable as failure:
                self._gaps.append(f"GPU {index} was not measured, because {failure}.")
        return recorders

    def _sample_until_stopped(self, recorders: Sequence[GpuRecorder]) -> None:
        stride = 1
        turn = 0
        while True:
            began_s = self._round_began_s = time.monotonic()
            # PCIe takes 40 ms a GPU, so GPUs take turns: more at once as the rounds get rarer.
            for place, recorder in enumerate(recorders):
                has_turn = (place - turn) % len(recorders) < stride
                recorder.sample(with_pcie=has_turn and not self._stop.is_set())
            turn += stride
            if len(recorders[0].samples) >= self._max_samples:
                stride *= 2
                for recorder in recorders:
                    recorder.samples = halve(recorder.samples)
            self._records = [recorder.record() for recorder in recorders]
            self._round_began_s = None
            self._settled.set()
            interval_s = self._interval_s * stride
            # Rest even after a slow round: SM activity needs over 100 ms between samples.
            if self._stop.wait(max(began_s + interval_s - time.monotonic(), interval_s / 2)):
                return


def update_processes(
    known: Sequence[GpuProcess], memory_bytes: Mapping[int, int | None]
) -> list[GpuProcess]:
    """Return the running processes, then the ended ones: a job is over by its report."""
    by_pid = {process.pid: process for process in known}
    running = []
    for pid, held_bytes in memory_bytes.items():
        process = by_pid.pop(pid, None) or identify(pid)
        sizes = [size for size in (process.memory_bytes, held_bytes) if size is not None]
        running.append(replace(process, memory_bytes=max(sizes, default=None)))
    return [*running, *by_pid.values()][:MAX_PROCESSES]


def identify(pid: int) -> GpuProcess:
    try:
        if _could_use_a_gpu(pid):
            process = psutil.Process(pid)
            return GpuProcess(pid=pid, user=process.username(), name=_printable(process.name()))
    except (OSError, psutil.Error):
        pass
    return GpuProcess(pid=pid, local=False)


def _could_use_a_gpu(pid: int) -> bool:
    """Return whether a PID has CUDA loaded here. In a container, NVML may give the host's."""
    try:
        return b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:  # Another user's: only on the host is the number itself enough.
        return os.stat("/proc/self/ns/pid").st_ino == HOST_PID_NAMESPACE


def _printable(name: str) -> str:
    """Return a process's name as printable text, since a process picks its own."""
    return "".join(character if character.isprintable() else "?" for character in name)


def halve(samples: Sequence[GpuSample]) -> list[GpuSample]:
    """Return the later sample of each pair, so that a long run takes no more room."""
    unpaired = len(samples) % 2
    pairs = zip(samples[unpaired::2], samples[unpaired + 1 :: 2], strict=True)
    return [*samples[:unpaired], *(_merge_pair(dropped, kept) for dropped, kept in pairs)]


def _merge_pair(dropped: GpuSample, kept: GpuSample) -> GpuSample:
    # GPUs take turns at PCIe readings, so all of one GPU's may be in the dropped half.
    pcie = dropped if kept.pcie_rx_bytes_per_s is None else kept
    return replace(
        kept,
        pcie_rx_bytes_per_s=pcie.pcie_rx_bytes_per_s,
        pcie_tx_bytes_per_s=pcie.pcie_tx_bytes_per_s,
        # These two are reported as peaks.
        memory_used_bytes=_larger(dropped.memory_used_bytes, kept.memory_used_bytes),
        temperature_c=_larger(dropped.temperature_c, kept.temperature_c),
    )


def _larger(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)


def job_devices(
    evidence: GpuEvidence, uuids: Collection[str], pids: Collection[int]
) -> GpuEvidence:
    """Return the job's GPUs, by UUID or else by PID. Never by index: CUDA has its own order."""
    if not evidence.devices:
        return evidence if evidence.gaps else GpuEvidence(gaps=[NO_MATCH])
    wanted = {_bare_uuid(uuid) for uuid in uuids}
    devices = [device for device in evidence.devices if wanted & _uuids(device)] or [
        device
        for device in evidence.devices
        if any(process.local and process.pid in pids for process in device.processes or [])
    ]
    of_devices = device_gaps(evidence.devices)
    general = [gap for gap in evidence.gaps if gap not in of_devices]
    return GpuEvidence(
        devices=devices, gaps=[*general, *(device_gaps(devices) if devices else [NO_MATCH])]
    )


def _uuids(device: GpuRecord) -> set[str]:
    return {_bare_uuid(uuid) for uuid in (device.uuid, *device.mig_uuids) if uuid}


def _bare_uuid(uuid: str) -> str:
    """Return a UUID without the prefix that NVML gives it and torch does not."""
    return uuid.lower().removeprefix("mig-").removeprefix("gpu-")


def device_gaps(devices: Iterable[GpuRecord]) -> list[str]:
    """Return the devices' gaps, each said once for all the GPUs that have it."""
    indices: dict[str, list[str]] = {}
    for device in devices:
        for gap in device.gaps:
            indices.setdefault(gap, []).append(str(device.index))
    return [
        f"{'GPU' if len(numbers) == 1 else 'GPUs'} {', '.join(numbers)}: {gap}."
        for gap, numbers in indices.items()
    ]
