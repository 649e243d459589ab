"""What changed between two evaluations, case by case."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import get_args

from stoker.advisor.report.schema import Change, Comparison, Report, ScoreChange
from stoker.advisor.report.scores import CaseScore, Scores, Split
from stoker.advisor.units import counted
from stoker.tools.errors import UsageError

_CHANCE_P_VALUE = 0.05

Pair = tuple[CaseScore, CaseScore]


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
    changes = [_change(name, some) for name, some in {**splits, "all": pairs}.items() if some]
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
        changes=list(_fields(before, after, pairs)),
        causes_gone=[],
        causes_new=[],
        scores=changes,
    )
    summary = _summary(changes[-1]) if changes else "The two runs share no unchanged case."
    return Report(command="compare", summary=summary, comparison=comparison, gaps=gaps)


def sign_test(better: int, worse: int) -> float:
    """How often a fair coin splits the changed cases at least this unevenly."""
    changed = better + worse
    as_uneven = sum(math.comb(changed, count) for count in range(min(better, worse) + 1))
    return min(2 * as_uneven / (1 << changed), 1.0)


def _share(case: CaseScore) -> float:
    return case.passed_tries / max(case.tries, 1)


def _change(split: str, pairs: Sequence[Pair]) -> ScoreChange:
    better = [new.id for old, new in pairs if _share(new) > _share(old)]
    worse = [new.id for old, new in pairs if _share(new) < _share(old)]
    return ScoreChange(
        split=split,
        paired=len(pairs),
        before_share=fmean(_share(old) for old, _ in pairs),
        after_share=fmean(_share(new) for _, new in pairs),
        better=better,
        worse=worse,
        p_value=sign_test(len(better), len(worse)),
    )


def _fields(before: Scores, after: Scores, pairs: Sequence[Pair]) -> Iterator[Change]:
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
    checks = {f"checks.{name}_share": float(held) for name, held in case.checks.items()}
    return checks | {f"figures.{name}": value for name, value in case.figures.items()}


def _summary(change: ScoreChange) -> str:
    better, worse, cases = len(change.better), len(change.worse), counted(change.paired, "case")
    if not better and not worse:
        return f"Of {cases} in both runs, none got better or worse."
    counts = f"Of {cases} in both runs, {better} got better and {worse} worse"
    if change.p_value >= _CHANCE_P_VALUE:
        return f"{counts}, which could be chance (p = {change.p_value:.2g})."
    way = "better" if better > worse else "worse"
    return f"{counts}: the later run is {way}, by more than chance (p = {change.p_value:.2g})."
