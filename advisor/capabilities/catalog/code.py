"""Tools that only a model has, since a user has an editor: read the code, and prove edits to it."""

from typing import Annotated

from msgspec import Meta

from stoker.advisor.capabilities.base import HANDLERS, Arguments, Capability, Count


class ReadArguments(Arguments, frozen=True):
    path: Annotated[str, Meta(description="in the working folder, or named by a report")]
    line: Annotated[Count, Meta(description="the first line to read")] = 1


class SearchArguments(Arguments, frozen=True):
    text: Annotated[str, Meta(min_length=1, max_length=200, description="plain text, in any case")]


READ_CODE = Capability(
    name="read",
    summary="Read up to 200 lines of a source file.",
    arguments=ReadArguments,
    handler=f"{HANDLERS}.code:read",
    tool="read_code",
    is_measurement=False,
)
SEARCH_CODE = Capability(
    name="search",
    summary="Find a text in the working folder's files and their names.",
    arguments=SearchArguments,
    handler=f"{HANDLERS}.code:search",
    tool="search_code",
    is_measurement=False,
)

TOOLS = (READ_CODE, SEARCH_CODE)
