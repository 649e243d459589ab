"""Searches the guides, or gives one by its ID."""

import difflib

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import GuideArguments, GuidesArguments
from stoker.advisor.config import team_guides_folder
from stoker.advisor.folders import cache_folder
from stoker.advisor.report.schema import Hit, Report
from stoker.knowledge.library import load_library
from stoker.knowledge.search import search as search_guides
from stoker.tools.errors import UsageError

NO_HIT = (
    "No guide matches that. The guides cover slow, stuck and memory-hungry training jobs: "
    "describe the symptom, or measure the job with `stoker run -- COMMAND`."
)


class _Cancelled(BaseException):
    """Not an Exception, which search would answer by falling back to words."""


def read(arguments: GuideArguments, context: Context) -> Report:
    guides = {guide.id: guide for guide in load_library(team_guides_folder()).guides}
    if guide := guides.get(arguments.id.strip(" `")):
        return Report(
            command="guides", hits=[Hit(guide=guide.id, title=guide.title, text=guide.text)]
        )
    close = ", ".join(difflib.get_close_matches(arguments.id[:100], guides))
    raise UsageError(f"There is no such guide. Try {close or 'search_guides'}.")


def search(arguments: GuidesArguments, context: Context) -> Report:
    if not arguments.query.strip():
        raise UsageError("Say what to look for, as in: stoker guides GPU idle between epochs")

    def progress(text: str) -> None:
        if context.cancelled.is_set():
            raise _Cancelled
        context.say(text)

    library = load_library(team_guides_folder())
    try:
        result = search_guides(
            arguments.query, cache_folder=cache_folder(), progress=progress, guides=library.guides
        )
    except _Cancelled:
        return Report(command="guides", summary="The search was cancelled.")
    return Report(
        command="guides",
        summary=None if result.hits else NO_HIT,
        hits=[
            Hit(guide=hit.guide.id, title=hit.guide.title, text=hit.guide.text)
            for hit in result.hits
        ],
        gaps=library.problems + ([result.notice] if result.notice else []),
    )
