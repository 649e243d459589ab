"""Turns tries into scores. The case is the unit: tries at one case are not independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist, fmean, pvariance
from typing import Literal, get_args

from stoker.advisor.report.scores import CaseScore, Confusion, Mean, Split, Standing
from stoker.evals.runner import Try
from stoker.evals.suite import Case, Outcome

_SPLITS: list[Split | Literal["all"]] = [*get_args(Split), "all"]
_Z_95 = NormalDist().inv_cdf(0.975)

# One contender's outcomes, for each case that it has any for.
Record = Sequence[tuple[Case, Sequence[Outcome]]]


def record_of(contender: str, cases: Sequence[Case], tries: Iterable[Try]) -> Record:
    outcomes = defaultdict(list)
    for each in tries:
        if each.contender == contender:
            outcomes[each.case].append(each.outcome)
    return [(case, outcomes[case.id]) for case in cases if case.id in outcomes]


def case_scores(record: Record, *, with_transcripts: bool) -> list[CaseScore]:
    return [
        CaseScore(
            id=case.id,
            split=case.split,
            fingerprint=case.fingerprint,
            passed=all(map(_passed, outcomes)),
            checks={name: mean == 1 for name, mean in _means(o.checks for o in outcomes).items()},
            figures=_means(outcome.figures for outcome in outcomes),
            tries=len(outcomes),
            passed_tries=sum(map(_passed, outcomes)),
            transcript=_transcript(outcomes) if with_transcripts else "",
        )
        for case, outcomes in record
    ]


def standings(contender: str, record: Record) -> Iterator[Standing]:
    for split in _SPLITS:
        if cases := [outcomes for case, outcomes in record if split in (case.split, "all")]:
            yield _standing(contender, split, cases)


def interval(shares: Sequence[float], repeats: float) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the mean of the cases' shares of passing tries.

    Repeats count as more cases only as far as a case's tries disagree with each other.
    """
    mean, spread = fmean(shares), pvariance(shares)
    worth = mean * (1 - mean) / spread if spread else 1
    weight = _Z_95**2 / (len(shares) * min(worth, repeats))
    middle = (mean + weight / 2) / (1 + weight)
    half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return round(max(middle - half, 0), 4), round(min(middle + half, 1), 4)


def _standing(
    contender: str, split: Split | Literal["all"], cases: Sequence[Sequence[Outcome]]
) -> Standing:
    shares = [fmean(map(_passed, outcomes)) for outcomes in cases]
    cells = Counter(each.confusion for outcomes in cases for each in outcomes if each.confusion)
    graded = [[each.grade for each in outcomes if each.grade is not None] for outcomes in cases]
    grades = [fmean(each) for each in graded if each]
    return Standing(
        contender=contender,
        split=split,
        passed=shares.count(1),
        total=len(cases),
        pass_share=fmean(shares),
        interval=interval(shares, fmean(map(len, cases))),
        checks=_over_cases(_means(each.checks for each in outcomes) for outcomes in cases),
        figures=_over_cases(_means(each.figures for each in outcomes) for outcomes in cases),
        confusion=[Confusion(expected=a, given=b, tries=n) for (a, b), n in sorted(cells.items())],
        judge_grade=Mean(mean=fmean(grades), cases=len(grades)) if grades else None,
    )


def _passed(outcome: Outcome) -> bool:
    return all(outcome.checks.values())


def _transcript(outcomes: Sequence[Outcome]) -> str:
    failing = dict.fromkeys(each.transcript for each in outcomes if not _passed(each))
    return "\n\n=== Another failing try ===\n\n".join(failing) or outcomes[0].transcript


def _by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return values


def _means(tries: Iterable[Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean(values) for name, values in _by_name(tries).items()}


def _over_cases(cases: Iterable[Mapping[str, float]]) -> dict[str, Mean]:
    return {name: Mean(mean=fmean(v), cases=len(v)) for name, v in _by_name(cases).items()}
