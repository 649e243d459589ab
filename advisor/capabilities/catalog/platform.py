"""Capabilities that follow jobs from their recordings: all of a cluster's, or one as it runs."""

from typing import Annotated

from msgspec import Meta

from stoker.advisor.capabilities.base import HANDLERS, Arguments, Capability, shown_as
from stoker.advisor.capabilities.catalog.jobs import GpuPrice


class FleetArguments(Arguments, frozen=True):
    paths: Annotated[
        list[str] | None,
        Meta(description="folders of recordings or of runs (default: your saved runs)"),
        Meta(extra={"metavar": "PATH", "positional": "yes"}),
    ] = None
    since: Annotated[
        str | None,
        Meta(description="only jobs seen in this time, such as 12h, 7d or 4w, or since a date"),
        shown_as("AGE"),
    ] = None
    gpu_price: GpuPrice = None


class LiveArguments(Arguments, frozen=True):
    path: Annotated[
        str | None,
        Meta(description="the job's recordings (default: those of the newest `stoker run`)"),
        Meta(extra={"positional": "yes"}),
    ] = None


FLEET = Capability(
    name="fleet",
    summary="Rank many jobs by the GPU-hours that they lose to input, and total the loss by cause.",
    arguments=FleetArguments,
    handler=f"{HANDLERS}.fleet:fleet",
    tool="rank_jobs",
    has_csv=True,
)
LIVE = Capability(
    name="live",
    summary="Show what a running job is doing now, from its recordings.",
    arguments=LiveArguments,
    handler=f"{HANDLERS}.live:snapshot",
    tool="show_running_job",
    screen="stoker.advisor.tui.live:follow",
)

CAPABILITIES = (FLEET, LIVE)
