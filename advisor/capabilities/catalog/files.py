"""Capabilities that read what exists already: the user's files, the guides and saved runs."""

from typing import Annotated

from msgspec import Meta

from stoker.advisor.capabilities.base import (
    HANDLERS,
    Arguments,
    Capability,
    Count,
    WaitLimit,
    shown_as,
)

_Name = Annotated[str | None, shown_as("NAME")]
_Number = Annotated[int, Meta(ge=0, le=10**15)]
_Milliseconds = Annotated[float, Meta(ge=0, le=10**12)]


class AnalyzeArguments(Arguments, frozen=True):
    paths: Annotated[
        list[str],
        Meta(description="traces, profiles, logs, scripts, reports, or folders; - is stdin"),
        shown_as("PATH"),
    ]
    step_column: Annotated[_Name, Meta(description="a log's name for the step's time")] = None
    wait_column: Annotated[_Name, Meta(description="a log's name for the wait for data")] = None
    counter_column: Annotated[_Name, Meta(description="a log's name for the step's number")] = None
    rank_column: Annotated[_Name, Meta(description="a log's name for the rank")] = None
    max_input_wait: WaitLimit = None


ANALYZE = Capability(
    name="analyze",
    summary="Diagnose a job from its traces, profiles, logs, script or recordings.",
    arguments=AnalyzeArguments,
    handler=f"{HANDLERS}.files:analyze",
    tool="analyze_recordings",
)


class TraceArguments(Arguments, frozen=True):
    path: Annotated[
        str, Meta(description="a PyTorch or TensorFlow profile, or an Nsight SQLite export")
    ]
    step: Annotated[_Number | None, Meta(description="only the step of this number")] = None
    start_ms: Annotated[
        _Milliseconds | None, Meta(description="only from here, counted from the first step")
    ] = None
    end_ms: Annotated[_Milliseconds | None, Meta(description="only up to here")] = None
    rank: Annotated[_Number | None, Meta(description="which, if the file has several")] = None
    top: Annotated[int, Meta(ge=1, le=50, description="how many rows each list has")] = 8


TRACE = Capability(
    name="trace",
    summary="Look closer at one step or stretch of a trace: operators, kernels and idle gaps.",
    arguments=TraceArguments,
    handler=f"{HANDLERS}.files:inspect_trace",
    tool="inspect_trace",
    implies_full=("top",),
)


class GuidesArguments(Arguments, frozen=True):
    query: Annotated[str, Meta(description="a symptom or a question", extra={"words": "text"})]


class GuideArguments(Arguments, frozen=True):
    id: Annotated[str, Meta(description="a guide's ID, from a plan or a search")]


class RunsArguments(Arguments, frozen=True):
    page: Annotated[Count | None, Meta(description="only this page of 25, the newest first")] = None


class ShowArguments(Arguments, frozen=True):
    id: Annotated[str, Meta(description="a saved run's ID, the start of one, or 'last'")]


GUIDES = Capability(
    name="guides",
    summary="Search the guides on slow training jobs.",
    arguments=GuidesArguments,
    handler=f"{HANDLERS}.guides:search",
    tool="search_guides",
    is_measurement=False,
)
READ_GUIDE = Capability(
    name="guide",
    summary="Read one guide.",
    arguments=GuideArguments,
    handler=f"{HANDLERS}.guides:read",
    tool="read_guide",
    is_measurement=False,
)
RUNS = Capability(
    name="runs",
    summary="List the saved runs.",
    arguments=RunsArguments,
    handler=f"{HANDLERS}.saved_runs:runs",
    tool="list_runs",
    chat_defaults={"page": 1},
    is_measurement=False,
)
SHOW = Capability(
    name="show",
    summary="Show a saved run, without measuring.",
    arguments=ShowArguments,
    handler=f"{HANDLERS}.saved_runs:show",
    tool="show_run",
)

CAPABILITIES = (ANALYZE, TRACE)
LOOK_UPS = (GUIDES, RUNS, SHOW)
