"""Tools that only a model has, since a user has an editor: read the code, and prove edits to it."""

from typing import Annotated

from msgspec import Meta

from stoker.advisor.capabilities.base import HANDLERS, Arguments, Capability, Count, Edit
from stoker.advisor.capabilities.catalog.tuning import TrialArguments, describe_trials
from stoker.advisor.report.text import printable


class ReadArguments(Arguments, frozen=True):
    path: Annotated[str, Meta(description="in the working folder, or named by a report")]
    line: Annotated[Count, Meta(description="the first line to read")] = 1


class SearchArguments(Arguments, frozen=True):
    text: Annotated[str, Meta(min_length=1, max_length=200, description="plain text, in any case")]


class EditsArguments(TrialArguments, frozen=True, kw_only=True):
    edits: Annotated[
        list[Edit],
        Meta(min_length=1, max_length=50, description="replacements, made in this order"),
    ]


def _describe_edits(arguments: EditsArguments) -> str:
    # Imported here, as every command loads the catalog.
    from stoker.advisor.capabilities.edits import change_of

    diff = change_of(arguments.edits, arguments.cwd)[1].replace("\r\n", "\n").rstrip("\n")
    return f"{describe_trials('Prove these edits, on a copy, for', arguments)}\n{printable(diff)}"


READ_CODE = Capability(
    name="read",
    summary="Read up to 200 lines of a source file.",
    arguments=ReadArguments,
    handler=f"{HANDLERS}.code:read",
    tool="read_code",
    reads=lambda arguments: [arguments.path],
    is_measurement=False,
)
SEARCH_CODE = Capability(
    name="search",
    summary="Find a text in the working folder's files and their names.",
    arguments=SearchArguments,
    handler=f"{HANDLERS}.code:search",
    tool="search_code",
    reads=lambda _: ["."],
    is_measurement=False,
)
PROVE_EDITS = Capability(
    name="prove edits",
    summary="Time a job with and without your edits to its code, on a copy, and check that the "
    "model gets the same data. Each call starts from the user's files as they are.",
    arguments=EditsArguments,
    handler=f"{HANDLERS}.code:prove_edits",
    tool="prove_edits",
    approval=_describe_edits,
    shows_diff=True,
    reads=lambda arguments: [edit.path_from(arguments.cwd) for edit in arguments.edits],
)

TOOLS = (READ_CODE, SEARCH_CODE, PROVE_EDITS)
