"""Tells a span's role from its name."""

import re
from enum import IntEnum, auto


class Role(IntEnum):
    IGNORED = 0
    # On the host.
    STEP = auto()
    LOADER = auto()
    OPTIMIZER = auto()
    BACKWARD = auto()
    OPERATOR = auto()
    COPY_OPERATOR = auto()
    HOST_COLLECTIVE = auto()
    ANNOTATION = auto()
    PYTHON = auto()
    # Calls of CUDA or HIP.
    LAUNCH_CALL = auto()
    SYNC_CALL = auto()
    COPY_CALL = auto()
    OTHER_CALL = auto()
    # On the device.
    KERNEL = auto()
    COLLECTIVE = auto()
    UPLOAD = auto()
    DOWNLOAD = auto()
    OTHER_COPY = auto()
    MEMSET = auto()


OPERATORS = (Role.OPERATOR, Role.COPY_OPERATOR, Role.BACKWARD)
CALLS = (Role.LAUNCH_CALL, Role.SYNC_CALL, Role.COPY_CALL, Role.OTHER_CALL)
NAMED_RANGES = (Role.LOADER, Role.OPTIMIZER, Role.HOST_COLLECTIVE, Role.ANNOTATION)
KERNELS = (Role.KERNEL, Role.COLLECTIVE)
COPIES = (Role.UPLOAD, Role.DOWNLOAD, Role.OTHER_COPY)
ON_DEVICE = (*KERNELS, *COPIES, Role.MEMSET)

# The first that matches. Categories cannot tell these apart before torch 1.12.
_HOST_NAMES = {
    Role.STEP: re.compile(r"^ProfilerStep#\d+$"),
    Role.LOADER: re.compile(
        r"^enumerate\(Data(Loader|Pipe)\)|(train_dataloader_next|get_train_batch)$"
    ),
    Role.OPTIMIZER: re.compile(r"^Optimizer\.step#"),
    Role.BACKWARD: re.compile(r"^autograd::engine::|^\w+Backward\d*$|::AccumulateGrad$"),
    Role.HOST_COLLECTIVE: re.compile(r"^(gloo|mpi):"),
    Role.COPY_OPERATOR: re.compile(r"^(aten::)?(to|_to_copy|copy_)$"),
    Role.OPERATOR: re.compile(r"^\w+::|^(CompiledFunction|Torch-Compiled Region|triton_)"),
}
_COLLECTIVE_KERNEL = re.compile(r"(void )?(nccl|rccl|msccl)", re.IGNORECASE)
_BLOCKING_CALL = re.compile(r"Synchronize|Memcpy(?!.*Async)")


def host_role(name: str) -> Role:
    return next((role for role, form in _HOST_NAMES.items() if form.search(name)), Role.ANNOTATION)


def call_role(name: str) -> Role:
    if "Launch" in name:
        return Role.LAUNCH_CALL
    if _BLOCKING_CALL.search(name):
        return Role.SYNC_CALL
    return Role.COPY_CALL if "Memcpy" in name else Role.OTHER_CALL


def kernel_role(name: str) -> Role:
    return Role.COLLECTIVE if _COLLECTIVE_KERNEL.match(name) else Role.KERNEL


def copy_role(name: str) -> Role:
    if re.search("HtoD|H2D|HostToDevice", name):
        return Role.UPLOAD
    return Role.DOWNLOAD if re.search("DtoH|D2H|DeviceToHost", name) else Role.OTHER_COPY
