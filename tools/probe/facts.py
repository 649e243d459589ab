"""Reads facts about a process: its rank, threads, debug modes, CPU times and CPU limits."""

from __future__ import annotations

import os
import shlex
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from . import stacks
from .redaction import redact

# Launchers that may run before torch.distributed is set up, or without it.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_SAVERS = (
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/",
    "/safetensors/",
    "/tensorflow/python/checkpoint/functional_saver.py",
)

# The tf.data service's workers that this process started, by their dispatcher's address.
service_workers: Counter[str] = Counter()


def distributed() -> Any:
    """Return torch.distributed if this process has peers, or else None."""
    module = sys.modules.get("torch.distributed")
    ready = module and module.is_available() and module.is_initialized()
    return module if module and ready and module.get_world_size() > 1 else None


def describe_process(framework: str) -> dict[str, Any]:
    """Return the rank and framework. Call on the training thread: torch's count is per thread."""
    group = distributed()
    rank, world_size = (
        (group.get_rank(), group.get_world_size()) if group else rank_from_launcher(os.environ)
    )
    torch = sys.modules["torch"] if framework == "torch" else None
    return {
        "rank": rank,
        "world_size": world_size,
        "framework": framework,
        "torch_threads": torch.get_num_threads() if torch else None,
        "uses_cuda": torch.cuda.is_initialized() if torch else _has_accelerator(),
    }


def job_key() -> str:
    """Return a digest that all ranks of one launch share."""
    words = [*sys.argv[:1], *(os.environ.get(name, "") for name in _LAUNCH_VARIABLES)]
    return f"{zlib.crc32(ascii([os.path.basename(word) for word in words]).encode()):x}"


def origin() -> dict[str, Any]:
    """Return this process's command, and what its scheduler calls the job."""
    variables = os.environ
    words = getattr(sys, "orig_argv", ["python", *sys.argv])  # Python 3.9 lacks it
    pod = os.uname().nodename if "KUBERNETES_SERVICE_HOST" in variables else None
    texts = {
        "command": shlex.join([os.path.basename(words[0]), *words[1:]]) if words else None,
        "script": getattr(sys.modules.get("__main__"), "__file__", None),
        "name": variables.get("SLURM_JOB_NAME") or variables.get("POD_NAME") or pod,
        "scheduler_id": variables.get("SLURM_JOB_ID"),
    }
    safe = {key: redact(stacks.as_text(text)[:8000])[:2000] for key, text in texts.items() if text}
    return {**safe, "started_unix_s": time.time()}


def peak_memory_bytes() -> int | None:
    kibibytes = read_text("/proc/self/status").partition("VmHWM:")[2].split()[:1]
    return 1024 * int(kibibytes[0]) if kibibytes else None


def pid_space() -> str:
    """Return when this container's first process started, in the kernel's ticks."""
    return "".join(stat_fields("/proc/1")[19:20])


def _has_accelerator() -> bool:
    """Return whether TensorFlow or JAX has already set up a device. Asking would set it up."""
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    kinds = [device.device_type for device in getattr(context, "_logical_devices", None) or ()]
    kinds += getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    return any(kind.upper() not in ("CPU", "XLA_CPU") for kind in kinds)


def pipeline_stack() -> stacks.Stack:
    """Return the stack of a thread in which tf.data runs a py_function or a generator."""
    if "tensorflow" in sys.modules:
        for raw_stack in stacks.capture_threads():
            if any(code.co_filename.endswith("/ops/script_ops.py") for code, _ in raw_stack):
                return stacks.number(raw_stack)
    return ()


def rank_from_launcher(variables: Mapping[str, str]) -> tuple[int | None, int]:
    for names in _RANK_VARIABLES:
        if names[0] == "SLURM_PROCID" and "SLURM_PTY_PORT" in variables:
            continue  # the shell of `srun --pty` runs alone
        rank, size = (variables.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit() and int(size) > 1:
            return int(rank), int(size)
    return None, 1


def debug_modes(framework: str) -> list[str]:
    torch = sys.modules["torch"] if framework == "torch" else None
    tracemalloc = sys.modules.get("_tracemalloc")
    modes = {
        "anomaly detection": torch and torch.is_anomaly_enabled(),
        "the PyTorch profiler": torch and torch.autograd._profiler_enabled(),
        "a Python tracer or profiler": sys.gettrace() or sys.getprofile(),
        "tracemalloc": tracemalloc and tracemalloc.is_tracing(),
        "CUDA_LAUNCH_BLOCKING": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        and torch
        and torch.cuda.is_initialized(),
        "TORCH_DISTRIBUTED_DEBUG=DETAIL": os.environ.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL"
        and distributed(),
    }
    return [name for name, enabled in modes.items() if enabled]


def compiles_backward() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def is_saving_in_background() -> bool:
    """Return whether any thread is saving a checkpoint, even one that has no file open."""
    return any(
        saver in code.co_filename
        for thread in threading.enumerate()
        for code, _ in stacks.capture_thread(thread.ident or 0)
        for saver in _SAVERS
    )


def stat_fields(folder: str) -> list[str]:
    """Return the fields of `stat` in a task's /proc folder, from its state on."""
    return read_text(f"{folder}/stat").rpartition(") ")[2].split()


def scheduler_times_s(folder: str) -> tuple[float, float] | None:
    """Return how long the task in a /proc folder has run, and has queued for a CPU."""
    fields = read_text(f"{folder}/schedstat").split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if fields else None


def thread_folders() -> list[str]:
    """Return the /proc folder of each of this process's threads."""
    try:
        return [f"/proc/self/task/{name}" for name in os.listdir("/proc/self/task")]
    except OSError:
        return []


def cpu_limits(pid: int, variables: Mapping[str, str]) -> dict[str, Any]:
    slurm_cpus = variables.get("SLURM_CPUS_PER_TASK", "")
    affinity = getattr(os, "sched_getaffinity", None)
    return {
        "machine_cores": os.cpu_count() or 1,
        "allowed_cpus": sorted(affinity(pid)) if affinity else None,
        "quota_cores": quota_cores(read_text(f"/proc/{pid}/cgroup")),
        "under_slurm": "SLURM_JOB_ID" in variables,
        "slurm_cpus_per_task": int(slurm_cpus) if slurm_cpus.isdigit() else None,
    }


def cgroup_folders(controller: str, membership: str, root: str = "/sys/fs/cgroup") -> list[str]:
    """Return the cgroup folders, v1 or v2, that limit a process: its own and every parent's."""
    folders = []
    for entry in membership.splitlines():
        _, controllers, path = entry.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = os.path.join(root, controller if controllers else "")
        parts = [part for part in path.split("/") if part]
        folders += [os.path.join(mount, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


def quota_cores(membership: str, root: str = "/sys/fs/cgroup") -> float | None:
    quotas = []
    for folder in cgroup_folders("cpu", membership, root):
        fields = read_text(f"{folder}/cpu.max").split() or [
            read_text(f"{folder}/cpu.cfs_quota_us").strip(),
            read_text(f"{folder}/cpu.cfs_period_us"),
        ]
        if fields[0].isdigit():
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def read_text(path: str) -> str:
    """Return a file's start, or "" if unreadable. No descriptor is kept: jobs run short."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(os.read(descriptor, 4096))
        finally:
            os.close(descriptor)
    except OSError:
        return ""
