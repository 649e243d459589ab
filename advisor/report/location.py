"""A line of the user's code, which several sections of a report name."""

from msgspec import Struct


class Location(Struct, frozen=True, kw_only=True):
    """The innermost frame of the user's code."""

    file: str
    line: int
    function: str
    source: str = ""
