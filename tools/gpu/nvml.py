"""The one gateway to NVML. A reading comes in plain units, or raises Unavailable."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# These numbers are part of NVML's binary interface; pynvml's names for some have changed.
CLOCK_SM = 1
TEMPERATURE_DIE = 0
PCIE_TX, PCIE_RX = 0, 1
GPM_SM_ACTIVITY = 2
MEMORY_V2 = 2 << 24 | 40  # A structure's version, then its size.
# 0x1 is left out: it says that the GPU is idle, which is no fault of the GPU's.
THROTTLE_BITS = {"power_cap": 0x4, "hardware_slowdown": 0x8, "thermal": 0x60, "power_brake": 0x80}

UNSUPPORTED = "the card or its driver does not support it"
FORBIDDEN = "the driver denies this user access"
MISSING_CALL = "the driver or nvidia-ml-py is too old to have the call"
MIG = "the card is split into MIG instances"
CAUSES = {
    3: UNSUPPORTED,
    4: FORBIDDEN,
    9: "the NVIDIA driver is not loaded",
    12: "no NVIDIA driver was found (libnvidia-ml.so.1 is missing)",
    13: MISSING_CALL,
    15: "the driver has lost the GPU",
    16: "the GPU needs a reset",
    18: "the NVIDIA driver and its library differ in version, as after an update with no reboot",
}


class Unavailable(Exception):
    """A reading that NVML cannot give. Its text is the cause, as a clause."""


@contextmanager
def open_nvml() -> Iterator["Nvml"]:
    try:
        import pynvml
    except ImportError as error:
        raise Unavailable("the nvidia-ml-py package is not installed") from error
    nvml = Nvml(pynvml)
    nvml.call("nvmlInit")
    try:
        yield nvml
    finally:
        with suppress(Unavailable):
            nvml.call("nvmlShutdown")


class Nvml:
    def __init__(self, module: Any) -> None:
        self.module = module

    def call(self, name: str, *arguments: object) -> Any:
        function = getattr(self.module, name, None)
        if function is None:
            raise Unavailable(MISSING_CALL)
        try:
            return function(*arguments)
        except self.module.NVMLError as error:
            raise self.failure(error.value) from error
        except UnicodeDecodeError as error:
            raise Unavailable("the driver's answer is not valid text") from error

    def failure(self, code: int) -> Unavailable:
        return Unavailable(CAUSES.get(code) or f'NVML said "{self.module.NVMLError(code)}"')

    def device_count(self) -> int:
        return int(self.call("nvmlDeviceGetCount"))


class Device:
    def __init__(self, nvml: Nvml, index: int) -> None:
        self.index = index
        self._nvml = nvml
        self._handle = nvml.call("nvmlDeviceGetHandleByIndex", index)
        self._gpm_sample: object | None = None
        self._instances: list[object] = []
        self.mig = False
        with suppress(Unavailable):  # Most cards have no MIG mode to ask about.
            self.mig = bool(self._get("MigMode")[0])
            for slot in range(self._get("MaxMigDeviceCount") if self.mig else 0):
                with suppress(Unavailable):  # An empty slot.
                    self._instances.append(self._get("MigDeviceHandleByIndex", slot))

    def close(self) -> None:
        self._keep_gpm_sample(None)

    def uuid(self) -> str:
        return str(self._get("UUID"))

    def mig_uuids(self) -> list[str]:
        return [self._get("UUID", handle=instance) for instance in self._instances]

    def name(self) -> str:
        return str(self._get("Name"))

    def utilization_share(self) -> float:
        return int(self._get("UtilizationRates").gpu) / 100

    def memory_total_bytes(self) -> int:
        return int(self._memory().total)

    def memory_used_bytes(self) -> int:
        return int(self._memory().used)

    def power_w(self) -> float:
        return int(self._get("PowerUsage")) / 1000

    def power_limit_w(self) -> float:
        return int(self._get("EnforcedPowerLimit")) / 1000

    def default_power_limit_w(self) -> float:
        return int(self._get("PowerManagementDefaultLimit")) / 1000

    def temperature_c(self) -> int:
        return int(self._get_either("TemperatureV", "Temperature", TEMPERATURE_DIE))

    def sm_clock_mhz(self) -> int:
        return int(self._get("ClockInfo", CLOCK_SM))

    def max_sm_clock_mhz(self) -> int:
        return int(self._get("MaxClockInfo", CLOCK_SM))

    def throttle_reasons(self) -> tuple[str, ...]:
        mask = self._get_either("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
        return tuple(reason for reason, bits in THROTTLE_BITS.items() if mask & bits)

    def pcie_bytes_per_s(self) -> tuple[float, float]:
        """Return the traffic into the GPU and out of it. The driver counts for 20 ms each way."""
        rx_kib, tx_kib = (self._get("PcieThroughput", way) for way in (PCIE_RX, PCIE_TX))
        return rx_kib * 1024.0, tx_kib * 1024.0

    def process_memory_bytes(self) -> dict[int, int | None]:
        """Return the memory that each compute process holds, by PID."""
        calls = ("ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2")
        # Under MIG, asking the whole card takes privileges that asking an instance does not.
        return {
            process.pid: process.usedGpuMemory
            for handle in self._instances or [self._handle]
            for process in self._get_either(*calls, handle=handle)
        }

    def sm_activity_share(self) -> float | None:
        """Return SM activity since the last call, over 100 ms ago. None on the first call."""
        nvml = self._nvml
        if self.mig:
            raise Unavailable(MIG)
        earlier = self._gpm_sample
        if earlier is None:
            support = nvml.call("nvmlGpmQueryDeviceSupport", self._handle)
            if not support.isSupportedDevice:
                raise Unavailable(UNSUPPORTED)
        later = nvml.call("nvmlGpmSampleAlloc")
        try:
            nvml.call("nvmlGpmSampleGet", self._handle, later)
            share = None if earlier is None else self._sm_activity_between(earlier, later)
        except Unavailable:
            self._free_gpm_sample(later)
            self._keep_gpm_sample(None)
            raise
        self._keep_gpm_sample(later)
        return share

    def _sm_activity_between(self, earlier: object, later: object) -> float:
        request = self._nvml.call("c_nvmlGpmMetricsGet_t")
        request.version = self._nvml.module.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = 1
        request.sample1, request.sample2 = earlier, later
        request.metrics[0].metricId = GPM_SM_ACTIVITY
        metric = self._nvml.call("nvmlGpmMetricsGet", request).metrics[0]
        if metric.nvmlReturn:
            raise self._nvml.failure(metric.nvmlReturn)
        if not math.isfinite(metric.value):
            raise Unavailable("the driver's answer is not a number")
        return float(metric.value) / 100

    def _keep_gpm_sample(self, sample: object | None) -> None:
        if self._gpm_sample is not None:
            self._free_gpm_sample(self._gpm_sample)
        self._gpm_sample = sample

    def _free_gpm_sample(self, sample: object) -> None:
        with suppress(Unavailable):
            self._nvml.call("nvmlGpmSampleFree", sample)

    def _memory(self) -> Any:
        try:
            # Like nvidia-smi, this version does not count what the driver reserves as used.
            return self._get("MemoryInfo", MEMORY_V2)
        except Unavailable:
            return self._get("MemoryInfo")

    def _get_either(self, new: str, old: str, *arguments: object, handle: object = None) -> Any:
        try:
            return self._get(new, *arguments, handle=handle)
        except Unavailable as new_failure:
            try:
                return self._get(old, *arguments, handle=handle)
            except Unavailable as old_failure:
                raise (new_failure if str(old_failure) == MISSING_CALL else old_failure) from None

    def _get(self, what: str, *arguments: object, handle: object = None) -> Any:
        target = self._handle if handle is None else handle
        try:
            return self._nvml.call(f"nvmlDeviceGet{what}", target, *arguments)
        except Unavailable as failure:
            if self.mig and str(failure) in (UNSUPPORTED, FORBIDDEN):
                raise Unavailable(MIG) from failure
            raise
