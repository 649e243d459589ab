"""`stoker eval`: chooses the cases, runs them, and reports."""

import importlib
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import metadata, resources
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.handlers.saved_runs import compare_scores, scores_of
from stoker.advisor.config import load_model_settings, team_guides_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.report.scores import Scores, Split
from stoker.advisor.units import counted
from stoker.advisor.views.scores import absences
from stoker.evals import runner, tally, verdict
from stoker.evals.capability import EvalArguments, check_arguments
from stoker.evals.journal import Journal
from stoker.evals.suite import Case, Options, Suite, fingerprint
from stoker.knowledge.team import Library, load_library
from stoker.tools.errors import UsageError


def evaluate(arguments: EvalArguments, context: Context) -> Report:
    check_arguments(arguments)
    options = Options(
        cases=Path(os.path.expanduser(arguments.cases)).absolute() if arguments.cases else None,
        judge=arguments.is_judged,
        judge_model=arguments.judge_model,
        builtin=arguments.builtin,
        context=context,
    )
    context.progress(Progress(f"Loading the {arguments.suite} suite"))
    suite = importlib.import_module(f"stoker.evals.suites.{arguments.suite}").load(options)
    return score_suite(suite, arguments, context)


def score_suite(suite: Suite, arguments: EvalArguments, context: Context) -> Report:
    if not suite.contenders:
        return Report(
            command="eval",
            gaps=list(absences(suite.absent)),
            failures=[f"Nothing was scored: no contender of {arguments.suite} can run here."],
        )
    cases = _chosen(suite.cases, arguments)
    # Before the run, so that a long one is not wasted.
    earlier = _earlier(arguments.against, arguments.suite) if arguments.against else None
    library = load_library(team_guides_folder())
    journal = Journal(arguments.suite, _setup(suite, cases, library, arguments))
    with journal.opened(arguments.resume):
        if arguments.resume:
            context.progress(Progress(_resumption(journal), alert=True))
        ending = runner.run(suite, cases, arguments.repeats, journal, context)
        scores = _scores(suite, cases, journal, ending, arguments)
        report = Report(
            command="eval",
            summary=verdict.summary(scores),
            scores=scores,
            gaps=[*library.problems, *verdict.gaps(scores, arguments)]
            + ([journal.problem] if journal.problem else []),
            failures=list(verdict.failures(scores, ending.tries_left, arguments)),
        )
        report = saved.save(_compared(report, scores, *earlier) if earlier else report)
        if scores.finished or not journal.tries:
            journal.delete()
    return report


def _chosen(cases: Sequence[Case], arguments: EvalArguments) -> list[Case]:
    split = arguments.split and arguments.split.replace("-", "_")
    if split not in (None, *get_args(Split)):
        raise UsageError(f"There is no split {arguments.split!r}. Choose tuning or held_out.")
    chosen = [
        case
        for case in cases
        if split in (None, case.split)
        and (case.quick or not arguments.quick)
        and fnmatchcase(case.id, f"*{arguments.only or ''}*")
    ]
    if not chosen:
        raise UsageError(
            f"None of the {counted(len(cases), 'case')} is left by --only, --split and --quick. "
            f"Their IDs are like {', '.join(case.id for case in cases[:2])}."
        )
    return chosen


def _earlier(name: str, suite: str) -> tuple[Scores, str]:
    def can_be_last(report: Report) -> bool:
        """An interrupted run is saved too, and its resumption must not be compared with it."""
        return bool(report.scores and report.scores.suite == suite and report.scores.finished)

    report = saved.newest(can_be_last) if name == "last" else saved.open_report(name)
    if report is None:
        raise UsageError(f"No finished run of {suite} is saved. Run it once without --against.")
    return scores_of(report, name, suite), report.id or name


def _compared(report: Report, scores: Scores, earlier: Scores, name: str) -> Report:
    compared = compare_scores(earlier, scores, (name, "this run"))
    return replace(
        report,
        summary=f"{report.summary} {compared.summary}",
        comparison=compared.comparison,
        gaps=report.gaps + compared.gaps,
    )


def _setup(
    suite: Suite, cases: Sequence[Case], library: Library, arguments: EvalArguments
) -> dict[str, str]:
    model = load_model_settings() if suite.model else None
    parts = {
        "model": [suite.model, model and (model.base_url, model.reasoning_effort)],
        "guides": [
            (g.id, g.text, g.phrasings, g.only_for, g.companion_text) for g in library.guides
        ],
        "prompt": resources.files("stoker.advisor.agent.model").joinpath("prompt.md").read_text(),
        "cases": [(case.id, case.fingerprint) for case in cases],
        "contenders": list(suite.contenders),
        "repeats": arguments.repeats,
        "version of Stoker": metadata.version("stoker"),
        **suite.conditions,
    }
    return {name: fingerprint(part) for name, part in parts.items()}


def _resumption(journal: Journal) -> str:
    if journal.tries:
        return f"Resuming after try {len(journal.tries)}."
    if differences := journal.differences():
        return f"Starting anew, as the unfinished run differs in: {', '.join(differences)}."
    return "Starting anew, as there is no unfinished run."


def _scores(
    suite: Suite,
    cases: Sequence[Case],
    journal: Journal,
    ending: runner.Ending,
    arguments: EvalArguments,
) -> Scores:
    records = {name: tally.record_of(name, cases, journal.tries) for name in suite.contenders}
    tested, *baselines = records
    scored = tally.case_scores(records[tested], with_transcripts=True)
    return Scores(
        passed=sum(case.passed for case in scored),
        total=len(scored),
        suite=arguments.suite,
        contender=tested,
        model=suite.model,
        repeats=arguments.repeats,
        finished=not ending.tries_left and all(e.status != "error" for e in ending.unscored),
        standings=[each for pair in records.items() for each in tally.standings(*pair)],
        cases=scored,
        baselines={n: tally.case_scores(records[n], with_transcripts=False) for n in baselines},
        unscored=list(dict.fromkeys(ending.unscored)),
        absent=dict(suite.absent),
        notes=list(_notes(suite, arguments)),
    )


def _notes(suite: Suite, arguments: EvalArguments) -> Iterator[str]:
    yield from suite.notes
    if arguments.cases:
        yield f"The cases and their labels are those of {arguments.cases}."
    elif not any("model-labelled" in note for note in suite.notes):
        yield "The labels are model-labelled: no person has checked them."
