"""Declares `stoker eval`. Every command loads this file, so it imports nothing heavy."""

from typing import Annotated

from msgspec import Meta

from stoker.advisor.capabilities.base import Arguments, Capability, shown_as
from stoker.tools.errors import UsageError

Name = Annotated[str, Meta(min_length=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
# What each one costs, for whoever must approve it.
SUITES = {
    "diagnosis": "It starts many small training jobs on this machine.",
    "fixes": "It starts and tunes many small training jobs on this machine.",
    "patches": "It starts, patches and tunes many small training jobs on this machine.",
    "advice": "It sends each question to your model, if one is connected, which spends tokens.",
    "agent": "It talks to your model, which spends tokens, and starts small training jobs.",
    "retrieval": "It searches the guides, and may download the search model (23 MB).",
}


class EvalArguments(Arguments, frozen=True):
    suite: Annotated[str, Meta(description="diagnosis, fixes, patches, advice, agent or retrieval")]
    cases: Annotated[
        Name | None, Meta(description="a file of your own cases, as JSON lines"), shown_as("FILE")
    ] = None
    split: Annotated[str | None, Meta(description="tuning or held_out, in place of both")] = None
    quick: Annotated[bool, Meta(description="only a short, steady subset")] = False
    only: Annotated[
        str | None,
        Meta(description="only cases with this in their ID; * and ? are wildcards"),
        shown_as("TEXT"),
    ] = None
    repeats: Annotated[int, Meta(ge=1, le=100, description="tries at each case")] = 1
    against: Annotated[
        Name | None,
        Meta(description="compare with a JSON report, a saved run's ID or 'last'"),
        shown_as("RUN"),
    ] = None
    threshold: Annotated[
        Share | None,
        Meta(description="exit with status 1 below this pass rate, from 0 to 1"),
        shown_as("SHARE"),
    ] = None
    allow_skipped: Annotated[
        bool, Meta(description="let the threshold pass although this machine cannot run some cases")
    ] = False
    resume: Annotated[bool, Meta(description="go on with an interrupted run")] = False
    builtin: Annotated[bool, Meta(description="test the built-in advisor, not a model")] = False
    judge: Annotated[bool, Meta(description="the model also grades each answer")] = False
    judge_model: Annotated[
        Name | None,
        Meta(description="as --judge, with another model of the endpoint"),
        shown_as("NAME"),
    ] = None

    @property
    def is_judged(self) -> bool:
        return self.judge or bool(self.judge_model)


def check_arguments(arguments: EvalArguments) -> None:
    suite = arguments.suite
    if suite not in SUITES:
        raise UsageError(f"There is no suite {suite!r}. Choose one of: {', '.join(SUITES)}.")
    if arguments.cases and suite in ("diagnosis", "fixes", "patches"):
        raise UsageError(f"The {suite} suite runs its bundled jobs only. Leave --cases out.")
    if arguments.is_judged and suite != "advice":
        raise UsageError("Only the advice suite has a judge.")


def _describe(arguments: EvalArguments) -> str:
    check_arguments(arguments)
    cases = f" on the cases in {arguments.cases}" if arguments.cases else ""
    often = f", {arguments.repeats} times over" if arguments.repeats > 1 else ""
    lines = [f"Run the {arguments.suite} suite{cases}{often}.", SUITES[arguments.suite]]
    if arguments.is_judged:
        lines.append("A model also grades each answer, which spends tokens.")
    return "\n".join(lines)


EVAL = Capability(
    name="eval",
    summary="Score Stoker's diagnoses and advice on a suite of cases.",
    arguments=EvalArguments,
    handler="stoker.evals.command:evaluate",
    approval=_describe,
)
