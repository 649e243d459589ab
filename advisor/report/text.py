"""Makes users' text and places fit to be shown."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # --help has no use for it
    from stoker.advisor.report.schema import Location

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else f"{text[: most_chars - 1]}…"


def first_few(names: Sequence[str], most: int) -> str:
    """Returns at most `most` names, and then a count of the others."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def place(location: "Location | None") -> str:
    """Returns FILE:LINE without the folder, or "library code" for no location."""
    if location is None:
        return "library code"
    return f"{os.path.basename(location.file)}:{location.line}"
