"""Capabilities that prove a fix, apply it, and check the result."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.advisor.capabilities.base import (
    HANDLERS,
    Arguments,
    Capability,
    Seconds,
    WaitLimit,
    full_path,
    shown_as,
)
from stoker.advisor.capabilities.catalog.jobs import CommandText, Folder, GpuPrice
from stoker.advisor.redaction import redacted
from stoker.advisor.report.text import printable
from stoker.tools.errors import StokerError, UsageError


class TuneArguments(Arguments, frozen=True):
    command: CommandText
    cwd: Folder = "."
    budget: Annotated[Seconds, Meta(description="the most seconds to spend")] = 900
    apply: Annotated[bool, Meta(description="write a proven fix to the job's files")] = False
    allow_reorder: Annotated[
        bool, Meta(description="try in_order=False too, which changes the order of batches")
    ] = False
    allow_remote: Annotated[
        bool, Meta(description="let trials reach every server, whose data is not protected")
    ] = False
    allow_server: Annotated[
        str | None,
        Meta(description="let trials reach these servers: HOST:PORT or a socket's path, by commas"),
        shown_as("ADDRESSES"),
    ] = None
    isolation: Annotated[
        Literal["overlay", "landlock", "none"] | None,
        Meta(
            description="how trials are kept from your files "
            "(default: the first that the kernel enforces in full)"
        ),
    ] = None
    gpu_price: GpuPrice = None


class ApplyArguments(Arguments, frozen=True):
    id: Annotated[str, Meta(description="a saved tuning's ID, the start of one, or 'last'")]


class CompareArguments(Arguments, frozen=True):
    before: Annotated[str, Meta(description="a saved run's ID, or a report's JSON file")]
    after: Annotated[str, Meta(description="another, or 'last'")]
    max_slowdown: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(description="exit with status 1 if AFTER is slower by more than this many percent"),
        shown_as("PERCENT"),
    ] = None
    max_input_wait: WaitLimit = None


def _describe_tune(arguments: TuneArguments) -> str:
    lines = [
        f"Tune: {arguments.command}",
        f"In: {full_path(arguments.cwd)}",
        f"It starts several times, for up to {arguments.budget:g} s in all, and uses its CPUs "
        "and GPUs. What it writes is thrown away.",
    ]
    if arguments.isolation == "none":
        lines.append("No isolation: its native code and shell commands CAN change your files.")
    if arguments.isolation == "landlock":
        lines.append("Landlock leaves /dev/shm open to it, and truncate() before Linux 6.2.")
    if servers := "every server" if arguments.allow_remote else arguments.allow_server:
        lines.append(f"It may reach {servers}, whose data is NOT protected.")
    if arguments.apply:
        lines.append("A proven fix is then written to the job's source files.")
    return "\n".join(lines)


def _describe_apply(arguments: ApplyArguments) -> str:
    # Imported here, as every command loads the catalog.
    from stoker.advisor.report import saved

    try:
        folder, diff = saved.proven_diff(redacted(saved.load(arguments.id)))
    except StokerError as error:
        raise UsageError(str(error)) from error
    return printable(f"Change these files in {folder}:\n{diff.replace(chr(13), '')}")


TUNE = Capability(
    name="tune",
    summary="Try loader settings on a job, safely, and prove the best with a diff.",
    arguments=TuneArguments,
    handler=f"{HANDLERS}.tuning:tune",
    tool="tune_job",
    approval=_describe_tune,
)
APPLY = Capability(
    name="apply",
    summary="Write the diff that a tuning proved to the job's files.",
    arguments=ApplyArguments,
    handler=f"{HANDLERS}.tuning:apply",
    tool="apply_fix",
    approval=_describe_apply,
)
COMPARE = Capability(
    name="compare",
    summary="Show what changed between two reports.",
    arguments=CompareArguments,
    handler=f"{HANDLERS}.saved_runs:compare",
    tool="compare_runs",
)

CAPABILITIES = (TUNE, APPLY, COMPARE)
