"""`stoker runs`, `show` and `compare`: list saved runs, open one, or say how two differ."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import get_args

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import RunsArguments, ShowArguments
from stoker.advisor.capabilities.catalog.tuning import CompareArguments
from stoker.advisor.report import saved
from stoker.advisor.report.gate import gated
from stoker.advisor.report.schema import Change, Comparison, Loader, Report, ScoreChange
from stoker.advisor.report.scores import CaseScore, Scores, Split
from stoker.advisor.units import counted
from stoker.tools.errors import UsageError

_FIGURES = {
    "steps": (
        "mean_ms",
        "p99_ms",
        "input_wait_share",
        "device_busy_share",
        "exposed_communication_share",
    ),
    "resources": ("busy_cores", "other_programs_cores", "peak_memory_bytes"),
}
_PAGE_RUNS = 25
_SAME_SHARE = 0.03
_CHANCE_P_VALUE = 0.05

Pair = tuple[CaseScore, CaseScore]


def runs(arguments: RunsArguments, context: Context) -> Report:
    found, problems = saved.list_runs()
    summary = None if found else "No run is saved yet. Make one: stoker run -- python train.py"
    pages = math.ceil(len(found) / _PAGE_RUNS)
    if (page := arguments.page) and found and (pages > 1 or page > 1):
        summary = f"Page {page} of {pages}, of {counted(len(found), 'run')} in all."
        found = found[(page - 1) * _PAGE_RUNS : page * _PAGE_RUNS]
    return Report(command="runs", summary=summary, runs=found, gaps=problems)


def show(arguments: ShowArguments, context: Context) -> Report:
    return saved.load(arguments.id)


def compare(arguments: CompareArguments, context: Context) -> Report:
    before, after = saved.open_report(arguments.before), saved.open_report(arguments.after)
    if before.scores or after.scores:
        if (arguments.max_slowdown, arguments.max_input_wait) != (None, None):
            raise UsageError("Scores have no speed. To gate on them: stoker eval --threshold")
        later_scores = scores_of(after, arguments.after)
        names = (before.id or arguments.before, after.id or arguments.after)
        return compare_scores(
            scores_of(before, arguments.before, later_scores.suite), later_scores, names
        )
    speedup = _speedup(before, after)
    old, new = dict(_fields(before)), dict(_fields(after))
    changes = [
        Change(field=name, before=old.get(name), after=new.get(name))
        for name in old | new
        if not name.startswith("loader.") or old.get(name) != new.get(name)
    ]
    comparison = Comparison(
        before=before.id or arguments.before,
        after=after.id or arguments.after,
        speedup=speedup and round(speedup, 3),
        changes=[each for each in changes if (each.before, each.after) != (None, None)],
        causes_gone=_causes_only_in(before, after),
        causes_new=_causes_only_in(after, before),
    )
    report = Report(
        command="compare",
        summary=_summary(speedup, before, after),
        comparison=comparison,
        gaps=list(_gaps(before, after)),
        failures=list(_failures(speedup, after, arguments.max_slowdown)),
    )
    return gated(report, arguments.max_input_wait, judged=after)


def _could_find_causes(report: Report, like: Report) -> bool:
    """Returns whether a report could show the other's causes, being judged, or alike."""
    is_judged = report.verdict not in (None, "unknown", "hang")
    is_alike = (report.command, report.verdict) == (like.command, like.verdict)
    return (is_judged and like.verdict is not None) or is_alike


def _causes_only_in(report: Report, other: Report) -> list[str]:
    if not _could_find_causes(other, like=report):
        return []
    shared = {finding.cause for finding in other.findings}
    return list(dict.fromkeys(each.cause for each in report.findings if each.cause not in shared))


def _gaps(before: Report, after: Report) -> Iterator[str]:
    if before.findings and not _could_find_causes(after, like=before):
        yield "The later report cannot show whether the earlier one's findings are gone."
    if after.findings and not _could_find_causes(before, like=after):
        yield "The earlier report cannot show whether the later one's findings are new."
    if _speedup(before, after) and not (_samples_a_step(before) and _samples_a_step(after)):
        yield "A batch size is not known, so this compares steps, which may differ in samples."


def _training_loader(report: Report) -> Loader | None:
    return next((loader for loader in report.loaders if loader.role == "training"), None)


def _samples_a_step(report: Report) -> int | None:
    loader = _training_loader(report)
    batch_size = loader.settings.get("batch_size") if loader else None
    return batch_size * (len(report.ranks) or 1) if isinstance(batch_size, int) else None


def _speedup(before: Report, after: Report) -> float | None:
    if not (before.steps and before.steps.mean_ms and after.steps and after.steps.mean_ms):
        return None
    old, new = _samples_a_step(before), _samples_a_step(after)
    return before.steps.mean_ms / after.steps.mean_ms * (new / old if old and new else 1)


def _fields(report: Report) -> Iterator[tuple[str, float | str | None]]:
    yield "verdict", report.verdict
    for section, names in _FIGURES.items():
        for name in names:
            yield f"{section}.{name}", getattr(getattr(report, section), name, None)
    yield "ceiling_ms", report.ceiling_ms
    yield "ranks", len(report.ranks) or None
    loader = _training_loader(report)
    for name, value in loader.settings.items() if loader else ():
        yield f"loader.{name}", None if value is None else str(value)


def _summary(speedup: float | None, before: Report, after: Report) -> str:
    old, new = _samples_a_step(before), _samples_a_step(after)
    speed = _speed(speedup, " in samples a second" if old and new and old != new else "")
    return f"{speed} The later run hung or failed." if _broke(after) else speed


def _broke(report: Report) -> bool:
    return report.verdict == "hang" or bool(report.job and report.job.exit_status)


def _speed(speedup: float | None, basis: str) -> str:
    if speedup is None:
        return "The speeds cannot be compared: one report has no step time."
    if abs(speedup - 1) < _SAME_SHARE:
        return f"The two runs are within {_SAME_SHARE:.0%} of each other{basis}."
    if speedup > 1:
        return f"The later run is {speedup:.2f}x as fast{basis}."
    return f"The later run is {1 / speedup - 1:.0%} slower{basis}."


def _failures(speedup: float | None, after: Report, limit_percent: float | None) -> Iterator[str]:
    if limit_percent is None:
        return
    if _broke(after):
        yield "Regression: the later run hung or failed."
    elif speedup is None:
        yield "--max-slowdown cannot be checked without two step times."
    elif 100 * (1 / speedup - 1) > limit_percent:
        yield f"Regression: {1 / speedup - 1:.1%} slower, and the limit is {limit_percent:g}%."


def scores_of(report: Report, name: str, suite: str | None = None) -> Scores:
    if report.scores is None:
        raise UsageError(f"{name} holds no scores. Name a report of `stoker eval`.")
    if suite and report.scores.suite != suite:
        raise UsageError(
            f"{name} scored {report.scores.suite}, not {suite}. Name a run of {suite}."
        )
    return report.scores


def compare_scores(before: Scores, after: Scores, names: tuple[str, str]) -> Report:
    earlier = {(case.id, case.fingerprint): case for case in before.cases}
    pairs = [(old, new) for new in after.cases if (old := earlier.get((new.id, new.fingerprint)))]
    splits = {name: [pair for pair in pairs if pair[1].split == name] for name in get_args(Split)}
    changes = [_score_change(name, some) for name, some in {**splits, "all": pairs}.items() if some]
    gaps = [
        f"The {which} run did not finish, so it may lack cases."
        for which, scores in (("earlier", before), ("later", after))
        if not scores.finished
    ]
    if unpaired := len({case.id for case in [*before.cases, *after.cases]}) - len(pairs):
        gaps.append(
            f"Not compared: {counted(unpaired, 'case')}, changed or scored in one run only."
        )
    if before.repeats != after.repeats:
        gaps.append("The runs differ in --repeats, so flaky cases can tip the count either way.")
    comparison = Comparison(
        before=names[0],
        after=names[1],
        speedup=None,
        changes=list(_score_fields(before, after, pairs)),
        causes_gone=[],
        causes_new=[],
        scores=changes,
    )
    summary = _score_summary(changes[-1]) if changes else "The two runs share no unchanged case."
    return Report(command="compare", summary=summary, comparison=comparison, gaps=gaps)


def sign_test(better: int, worse: int) -> float:
    """Returns how often a fair coin splits the changed cases at least this unevenly."""
    changed = better + worse
    as_uneven = sum(math.comb(changed, count) for count in range(min(better, worse) + 1))
    return min(2 * as_uneven / (1 << changed), 1.0)


def _pass_share(case: CaseScore) -> float:
    return case.passed_tries / max(case.tries, 1)


def _score_change(split: str, pairs: Sequence[Pair]) -> ScoreChange:
    better = [new.id for old, new in pairs if _pass_share(new) > _pass_share(old)]
    worse = [new.id for old, new in pairs if _pass_share(new) < _pass_share(old)]
    return ScoreChange(
        split=split,
        paired=len(pairs),
        before_share=fmean(_pass_share(old) for old, _ in pairs),
        after_share=fmean(_pass_share(new) for _, new in pairs),
        better=better,
        worse=worse,
        p_value=sign_test(len(better), len(worse)),
    )


def _score_fields(before: Scores, after: Scores, pairs: Sequence[Pair]) -> Iterator[Change]:
    yield Change(field="scores.contender", before=before.contender, after=after.contender)
    if before.model or after.model:
        yield Change(field="scores.model", before=before.model, after=after.model)
    if before.repeats != after.repeats:
        yield Change(field="scores.repeats", before=before.repeats, after=after.repeats)
    measured = [(_measures(old), _measures(new)) for old, new in pairs]
    for name in {name: None for _, new in measured for name in new}:
        if both := [(old[name], new[name]) for old, new in measured if name in old and name in new]:
            old_mean, new_mean = map(fmean, zip(*both, strict=True))
            yield Change(field=name, before=old_mean, after=new_mean)


def _measures(case: CaseScore) -> dict[str, float]:
    checks = {f"checks.{name}_pass_share": float(held) for name, held in case.checks.items()}
    return checks | {f"figures.{name}": value for name, value in case.figures.items()}


def _score_summary(change: ScoreChange) -> str:
    better, worse, cases = len(change.better), len(change.worse), counted(change.paired, "case")
    if not better and not worse:
        return f"Of {cases} in both runs, none got better or worse."
    counts = f"Of {cases} in both runs, {better} got better and {worse} worse"
    if change.p_value >= _CHANCE_P_VALUE:
        return f"{counts}, which could be chance (p = {change.p_value:.2g})."
    way = "better" if better > worse else "worse"
    return f"{counts}: the later run is {way}, by more than chance (p = {change.p_value:.2g})."
