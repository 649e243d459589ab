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


class TrialArguments(Arguments, frozen=True):
    """What every capability that launches a job in the sandbox takes."""

    command: CommandText
    cwd: Folder = "."
    budget: Annotated[Seconds, Meta(description="the most seconds to spend")] = 900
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


class TuneArguments(TrialArguments, frozen=True):
    apply: Annotated[bool, Meta(description="write a proven fix to the job's files")] = False
    allow_reorder: Annotated[
        bool, Meta(description="try in_order=False too, which changes the order of batches")
    ] = False
    gpu_price: GpuPrice = None


class ProveArguments(TrialArguments, frozen=True):
    patch: Annotated[
        str | None,
        Meta(
            description="a file with a unified diff, or - for standard input",
            extra={"words": "before_command"},
        ),
    ] = None
    against: Annotated[
        str | None,
        Meta(description="in place of a patch: prove the working tree against this git revision"),
        shown_as("REV"),
    ] = None
    words: Annotated[
        str | None,
        Meta(
            description="in place of a patch: words to add to the command, such as a flag",
            extra={"flag": "--with"},
        ),
    ] = None


class ApplyArguments(Arguments, frozen=True):
    id: Annotated[
        str, Meta(description="a saved tuning's or proof's ID, the start of one, or 'last'")
    ]


class CompareArguments(Arguments, frozen=True):
    before: Annotated[str, Meta(description="a saved run's ID, or a report's JSON file")]
    after: Annotated[str, Meta(description="another, or 'last'")]
    max_slowdown: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(description="exit with status 1 if AFTER is slower by more than this many percent"),
        shown_as("PERCENT"),
    ] = None
    max_input_wait: WaitLimit = None


def describe_trials(heading: str, arguments: TrialArguments) -> str:
    lines = [
        f"{heading}: {arguments.command}",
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
    return "\n".join(lines)


def _describe_tune(arguments: TuneArguments) -> str:
    writing = "\nA proven fix is then written to the job's source files." * arguments.apply
    return describe_trials("Tune", arguments) + writing


def _describe_prove(arguments: ProveArguments) -> str:
    changes = (
        arguments.patch and f"the patch {full_path(arguments.patch)}",
        arguments.against and f"the working tree against {arguments.against}",
        arguments.words and f"the added words {arguments.words}",
    )
    return describe_trials(f"Prove {' and '.join(filter(None, changes))} on", arguments)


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
    summary="Try rewrites and loader settings on a job, safely, and prove the best.",
    arguments=TuneArguments,
    handler=f"{HANDLERS}.tuning:tune",
    tool="tune_job",
    approval=_describe_tune,
)
PROVE = Capability(
    name="prove",
    summary="Time a job with and without a patch, and check that the model gets the same data.",
    arguments=ProveArguments,
    handler=f"{HANDLERS}.proving:prove",
    tool="prove_patch",
    approval=_describe_prove,
)
APPLY = Capability(
    name="apply",
    summary="Write the diff that `tune` or `prove` proved to the job's files.",
    arguments=ApplyArguments,
    handler=f"{HANDLERS}.proving:apply",
    tool="apply_fix",
    approval=_describe_apply,
    shows_diff=True,
)
COMPARE = Capability(
    name="compare",
    summary="Show what changed between two reports.",
    arguments=CompareArguments,
    handler=f"{HANDLERS}.saved_runs:compare",
    tool="compare_runs",
)

CAPABILITIES = (TUNE, PROVE, APPLY, COMPARE)
