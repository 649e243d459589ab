"""`stoker eval`: chooses the cases, runs them, and reports whether the scores suffice."""

import importlib
import os
from collections import defaultdict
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
from stoker.advisor.report.text import first_few
from stoker.advisor.units import counted
from stoker.advisor.views.scores import absences
from stoker.evals import runner, tally
from stoker.evals.capability import EvalArguments, check_arguments
from stoker.evals.runner import Journal
from stoker.evals.suite import Case, Options, Suite, fingerprint
from stoker.knowledge.library import Library, load_library
from stoker.tools.errors import UsageError

_NAMED_CASES = 3
_SHOWN_REASONS = 10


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
    cases = _chosen_cases(suite.cases, arguments)
    # Before the run, so that a long one is not wasted.
    earlier = _earlier_scores(arguments.against, arguments.suite) if arguments.against else None
    library = load_library(team_guides_folder())
    journal = Journal(arguments.suite, _setup_fingerprints(suite, cases, library, arguments))
    with journal.opened(arguments.resume):
        if arguments.resume:
            context.progress(Progress(_resumption_notice(journal), alert=True))
        ending = runner.run(suite, cases, arguments.repeats, journal, context)
        scores = _scores(suite, cases, journal, ending, arguments)
        report = Report(
            command="eval",
            summary=_summary(scores),
            scores=scores,
            gaps=[*library.problems, *_gaps(scores, arguments)]
            + ([journal.problem] if journal.problem else []),
            failures=list(_failures(scores, ending.tries_left, arguments)),
        )
        report = saved.save(_compared(report, scores, *earlier) if earlier else report)
        if scores.finished or not journal.tries:
            journal.delete()
    return report


def _chosen_cases(cases: Sequence[Case], arguments: EvalArguments) -> list[Case]:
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


def _earlier_scores(name: str, suite: str) -> tuple[Scores, str]:
    def can_be_last(report: Report) -> bool:
        """Passes over interrupted runs, lest a resumed one be compared with its own start."""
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


def _setup_fingerprints(
    suite: Suite, cases: Sequence[Case], library: Library, arguments: EvalArguments
) -> dict[str, str]:
    """Returns a fingerprint of each thing that the scores depend on, by name."""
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


def _resumption_notice(journal: Journal) -> str:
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


def _summary(scores: Scores) -> str:
    title = scores.suite if scores.finished else f"{scores.suite}, unfinished"
    who = f"{scores.contender} ({scores.model})" if scores.model else scores.contender
    if not scores.total:
        return f"Suite {title}: no case was scored for {who}."
    always = " in every try" if scores.repeats > 1 else ""
    return (
        f"Suite {title}: {who} passed {scores.passed} of {counted(scores.total, 'case')}{always}."
    )


def _gaps(scores: Scores, arguments: EvalArguments) -> Iterator[str]:
    by_reason: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for each in scores.unscored:
        by_reason[each.status, each.reason][each.id] = None
    for (status, reason), ids in list(by_reason.items())[:_SHOWN_REASONS]:
        what = "Skipped" if status == "skipped" else "An error, not scored, in"
        yield f"{what} {first_few(list(ids), _NAMED_CASES)}: {reason}"
    if len(by_reason) > _SHOWN_REASONS:
        yield "The JSON report has the other reasons, in scores.unscored."
    is_graded = any(each.judge_grade for each in scores.standings)
    if arguments.is_judged and scores.total and not is_graded:
        yield "The judge graded nothing: none of its replies held a grade."


def _failures(scores: Scores, tries_left: int, arguments: EvalArguments) -> Iterator[str]:
    """Yields each reason for the command to exit with status 1."""
    own = (each for each in scores.standings if each.contender == scores.contender)
    overall = next((each for each in own if each.split == "all"), None)
    if not scores.finished:
        errors = sum(each.status == "error" for each in scores.unscored)
        yield (
            f"The run is unfinished (tries not made: {tries_left}; errors: {errors}). "
            "To go on, give the same command with --resume."
        )
    elif overall is None:
        yield "Nothing was scored: this machine can run none of the cases."
    if arguments.threshold is None:
        return
    skipped = {each.id for each in scores.unscored if each.contender == scores.contender}
    if overall is None or not scores.finished:
        yield "The threshold is not met by a run without all its scores."
    # Means of thirds and the like are inexact.
    elif overall.pass_share < arguments.threshold - 1e-9:
        yield (
            f"The pass rate, {overall.pass_share:.1%}, is below the threshold, "
            f"{100 * arguments.threshold:g}%."
        )
    elif skipped and not arguments.allow_skipped:
        yield (
            f"The threshold is not met, as {counted(len(skipped), 'case')} could not run here. "
            "--allow-skipped judges the rest alone."
        )
