"""Samples the CPU, memory and I/O of a job's processes."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from stoker.tools.evidence.job import HostEvidence, ProcessHistory, ProcessSample, TreeSample
from stoker.tools.job import tree
from stoker.tools.probe.facts import cgroup_folders

_SHM = "/dev/shm"
_GAP_S = (0.25, 15.0)
# Of one core, for each of the two kinds of sample.
_MAX_SAMPLING_SHARE = 0.03
_MAX_SAMPLES = 240
_MAX_PROCESSES = 512
_LIMIT_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

SampleT = TypeVar("SampleT")


class HostSampler:
    def __init__(self, job: tree.ProcessTree) -> None:
        self._tree = job
        self._samples: list[TreeSample] = []
        self._histories: dict[int, ProcessHistory] = {}
        self._started_s = self._due_s = self._private_due_s = time.monotonic()

    def sample_if_due(self) -> None:
        if time.monotonic() < self._due_s:
            return
        # Reading private memory walks a process's page tables, so only some samples have it.
        private = time.monotonic() >= self._private_due_s
        began_cpu_s = time.thread_time()
        members = self._tree.members()
        if members:
            _append_bounded(self._samples, self._sample(members, private))
        self._forget_ended({process.pid for process in members})
        now_s, rest_s = time.monotonic(), (time.thread_time() - began_cpu_s) / _MAX_SAMPLING_SHARE
        gap_s = max((now_s - self._started_s) / 25, _GAP_S[0], 0 if private else rest_s)
        self._due_s = now_s + min(gap_s, _GAP_S[1])
        if private:
            self._private_due_s = now_s + min(rest_s, _GAP_S[1])

    def evidence(self) -> HostEvidence:
        return HostEvidence(
            name=os.uname().nodename,
            shm_total_bytes=shutil.disk_usage(_SHM).total if os.path.isdir(_SHM) else None,
            samples=self._samples,
            processes=list(self._histories.values()),
        )

    def _sample(self, members: Sequence[psutil.Process], private: bool) -> TreeSample:
        now_s = time.time()
        machine = [busy_seconds(times) for times in psutil.cpu_times(percpu=True)]
        cpu_s = tree.cpu_s(members)
        counters = []
        for process in members:
            with suppress(psutil.Error, AttributeError):
                counters.append(process.io_counters())
        stoker_cpu_s = time.process_time()
        memory = [self._sample_process(process, now_s, private) for process in members]
        sizes = [sample.pss_bytes or sample.rss_bytes for sample in memory if sample]
        return TreeSample(
            unix_s=now_s,
            processes=len(members),
            cpu_s=cpu_s,
            machine_cpu_s=machine,
            stoker_cpu_s=stoker_cpu_s,
            read_bytes=sum(io.read_chars for io in counters) if counters else None,
            disk_read_bytes=sum(io.read_bytes for io in counters) if counters else None,
            write_bytes=sum(io.write_chars for io in counters) if counters else None,
            memory_bytes=sum(sizes) if sizes and private else None,
            available_memory_bytes=available_memory_bytes(members[-1].pid),
            shm_used_bytes=shutil.disk_usage(_SHM).used if os.path.isdir(_SHM) else None,
        )

    def _sample_process(
        self, process: psutil.Process, now_s: float, private: bool
    ) -> ProcessSample | None:
        try:
            memory = process.memory_full_info() if private else process.memory_info()
            sample = ProcessSample(
                now_s,
                memory.rss - getattr(memory, "shared", 0),
                getattr(memory, "pss", None),
                getattr(memory, "uss", None),
                process.num_fds(),
            )
            limit = process.rlimit(psutil.RLIMIT_NOFILE)[0] if psutil.LINUX else None
        except psutil.Error:
            return None
        earlier = self._histories.get(process.pid)
        samples = earlier.samples if earlier else []
        _append_bounded(samples, sample)
        self._histories[process.pid] = ProcessHistory(
            pid=process.pid, descriptor_limit=limit, samples=samples
        )
        return sample

    def _forget_ended(self, living: set[int]) -> None:
        ended = [pid for pid in self._histories if pid not in living]
        for pid in ended[:-_MAX_PROCESSES]:
            del self._histories[pid]


def _append_bounded(samples: list[SampleT], sample: SampleT) -> None:
    samples.append(sample)
    if len(samples) > _MAX_SAMPLES:
        del samples[1:-1:2]


def busy_seconds(times: object) -> float:
    return sum(float(getattr(times, kind, 0)) for kind in ("user", "nice", "system", "steal"))


def available_memory_bytes(pid: int) -> int:
    """Return what is left of the machine's memory, or of the container's limit if less."""
    left = [psutil.virtual_memory().available]
    with suppress(OSError):
        for folder in cgroup_folders("memory", Path(f"/proc/{pid}/cgroup").read_text()):
            for limit, usage, cache in _LIMIT_FILES:
                with suppress(OSError, ValueError, KeyError):  # no such file, or no limit
                    lines = Path(folder, "memory.stat").read_text().splitlines()
                    cache_bytes = int(dict(line.split() for line in lines)[cache])
                    used_bytes = int(Path(folder, usage).read_text()) - cache_bytes
                    left.append(int(Path(folder, limit).read_text()) - used_bytes)
    return max(min(left), 0)
