"""Capabilities that measure a job, or the GPUs that it runs on."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.advisor.capabilities.base import (
    HANDLERS,
    Arguments,
    Capability,
    Count,
    Seconds,
    WaitLimit,
    full_path,
    shown_as,
)

CommandText = Annotated[
    str,
    Meta(
        description="the command that starts training; it is split into words, "
        "and no shell runs it",
        extra={"words": "command"},
    ),
]
Folder = Annotated[str, Meta(description="the folder to run it in"), shown_as("DIR")]
GpuPrice = Annotated[
    Annotated[float, Meta(ge=0, le=1e6)] | None,
    Meta(description="the price of one GPU-hour, to give savings in money"),
]


class RunArguments(Arguments, frozen=True):
    command: CommandText
    cwd: Folder = "."
    seconds: Annotated[Seconds | None, Meta(description="stop the job after this long")] = None
    steps: Annotated[
        Count | None, Meta(description="stop the job after this many batches a rank, past warm-up")
    ] = None
    hang_after: Annotated[
        Seconds | None,
        Meta(
            description="report a hang after this many seconds without a batch; "
            "this never stops the job (default: 120, or half of the time limit if that is less)"
        ),
    ] = None
    gpu_price: GpuPrice = None
    max_input_wait: WaitLimit = None
    track: Annotated[
        Literal["tensorboard", "wandb", "mlflow"] | None,
        Meta(description="write the step time and the input wait there, as the job runs"),
    ] = None
    track_dir: Annotated[str | None, Meta(description="the folder for the tracker's files")] = None

    def __post_init__(self) -> None:
        if self.track_dir and not self.track:
            raise ValueError("--track-dir needs --track")


class AttachArguments(Arguments, frozen=True):
    pid: Annotated[Count, Meta(description="the training process, or its launcher")]
    seconds: Annotated[Seconds, Meta(description="how long to watch")] = 10


class GpuArguments(Arguments, frozen=True):
    seconds: Annotated[Seconds, Meta(description="how long to sample")] = 5


class ExportArguments(Arguments, frozen=True):
    folder: Annotated[
        str, Meta(description="a new or empty folder that the job can reach"), shown_as("DIR")
    ]


def _describe_run(arguments: RunArguments) -> str:
    limits = [
        *([f"{arguments.seconds:g} s"] if arguments.seconds else []),
        *([f"{arguments.steps} batches"] if arguments.steps else []),
    ]
    files = f", in {full_path(arguments.track_dir)}" if arguments.track_dir else ""
    tracking = f"\nStoker writes its pace to {arguments.track}{files}." if arguments.track else ""
    return (
        f"Run: {arguments.command}\n"
        f"In: {full_path(arguments.cwd)}\n"
        f"Until: it ends{''.join(f', or {limit}' for limit in limits)}\n"
        "It runs for real: it uses its CPUs and GPUs, and writes the files it always writes."
        f"{tracking}"
    )


RUN = Capability(
    name="run",
    summary="Run a training job, unmodified, and find what it waits for.",
    arguments=RunArguments,
    handler=f"{HANDLERS}.jobs:run",
    tool="profile_job",
    chat_defaults={"seconds": 60},
    approval=_describe_run,
    wraps_job=True,
)
ATTACH = Capability(
    name="attach",
    summary="Diagnose a training job that is already running.",
    arguments=AttachArguments,
    handler=f"{HANDLERS}.jobs:attach",
    tool="attach_to_job",
    approval=lambda arguments: (
        f"Read the stacks of process {arguments.pid} and its children "
        f"for {arguments.seconds:g} s, with py-spy."
    ),
)
DEMO = Capability(
    name="demo",
    summary="Diagnose a bundled, really slow training job, and prove its fix.",
    arguments=Arguments,
    handler=f"{HANDLERS}.tuning:demo",
    approval=lambda _: "Write JPEG files to a temporary folder, and train a small CNN on them.",
)
GPU = Capability(
    name="gpu",
    summary="Sample this machine's GPUs: utilization, memory, power, clocks and processes.",
    arguments=GpuArguments,
    handler=f"{HANDLERS}.jobs:sample_gpus",
    tool="sample_gpus",
)
PROBE_EXPORT = Capability(
    name="probe export",
    summary="Write the probe to a folder, for a job that Stoker cannot launch.",
    arguments=ExportArguments,
    handler=f"{HANDLERS}.jobs:export",
    is_measurement=False,
    approval=lambda arguments: f"Write the probe's files to {full_path(arguments.folder)}.",
)

CAPABILITIES = (RUN, ATTACH, DEMO, GPU, PROBE_EXPORT)
