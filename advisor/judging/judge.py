"""Ranks what the rules found, and merges their remedies into one plan."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from msgspec.structs import replace

from stoker.advisor.judging.causes import CAUSES, OUTSIDE_THE_PIPELINE, Cause
from stoker.advisor.judging.fixes import OPPOSITES, FixKind
from stoker.advisor.report.schema import Finding, Location, PlanItem

# Losses below this share of the step raise no alarm.
NOTABLE_SHARE = 0.1
# A stage that takes this share of making a batch is named.
DOMINANT_SHARE = 0.3
# Code is seldom made free, so its fix is ranked by this share of what that would gain.
_LIKELY_SHARE = 0.5


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What a rule yields: a finding, and the remedies that rest on the same figures."""

    finding: Finding
    remedies: Sequence[PlanItem] = ()
    # A hang, a crash or wrong data outranks any loss of time.
    breaks_job: bool = False
    # Known to set the pace although it has no cost of its own, so it outranks those that have.
    sets_pace: bool = False
    # The gain if the whole cost went. It ranks the first remedy, if that has no gain of its own.
    most_speedup: float | None = None

    @classmethod
    def of(
        cls,
        cause: Cause,
        summary: str,
        *fixes: PlanItem | str,
        evidence: Iterable[str] = (),
        location: Location | None = None,
        rank: int | None = None,
        cost_share: float | None = None,
        suspected: bool = False,
        urgent: bool = False,
        breaks_job: bool = False,
    ) -> Self:
        """Returns a finding with its fixes. A fix given as text refers to the cause's own guide."""
        finding = Finding(
            cause=cause,
            summary=summary,
            evidence=list(evidence),
            location=location,
            rank=rank,
            cost_share=cost_share,
            suspected=suspected,
            urgent=urgent,
        )
        guides = [CAUSES[cause].guide]
        remedies = [PlanItem(action=f, guides=guides) if isinstance(f, str) else f for f in fixes]
        return cls(finding, remedies, breaks_job)


def judge(
    diagnoses: Iterable[Diagnosis],
    *,
    leading: Iterable[PlanItem] = (),
    closing: Iterable[PlanItem] = (),
    max_remedies: int | None = None,
) -> tuple[list[Finding], list[PlanItem]]:
    """Returns the ranked findings, and a plan that neither repeats nor contradicts itself.

    The plan has the remedies for what breaks the job, then `leading`, then the other remedies by
    their gain and their findings' rank, then `closing`. Of two that clash, the earlier stays.
    """
    found = ranked(diagnoses)
    urgent = _by_gain([each for each in found if each.breaks_job])
    others = _by_gain([each for each in found if not each.breaks_job])
    remedies = _without_clashes([*urgent, *leading, *others])[:max_remedies]
    if any(each.remedies and each.finding.cause not in OUTSIDE_THE_PIPELINE for each in found):
        closing = [item for item in closing if item.kind != FixKind.KEEP_THE_PIPELINE]
    findings = [replace(d.finding, urgent=d.finding.urgent or d.breaks_job) for d in found]
    return findings, _without_clashes([*remedies, *closing])


def ranked(diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
    """Returns what breaks the job, then the rest by cost, then what is only suspected.

    Ties keep their order.
    """
    by_cost = sorted(
        diagnoses,
        key=lambda each: (not each.breaks_job, not each.sets_pace, -(each.finding.cost_share or 0)),
    )
    return list(_with_suspects_joined(by_cost))


def _with_suspects_joined(diagnoses: list[Diagnosis]) -> Iterator[Diagnosis]:
    """Yields each diagnosis, but a suspect whose cause was measured only lends it a line."""
    suspects = {each.finding.cause: each for each in diagnoses if each.finding.suspected}
    for each in diagnoses:
        if each.finding.suspected:
            continue
        suspect = suspects.pop(each.finding.cause, None)
        if suspect and each.finding.location is None:
            each = dataclasses.replace(
                each,
                finding=replace(each.finding, location=suspect.finding.location),
                remedies=[_with_line(item, suspect) for item in each.remedies],
            )
        yield each
    yield from suspects.values()


def _with_line(item: PlanItem, suspect: Diagnosis) -> PlanItem:
    """Returns the suspect's remedy if it is the same fix, as that one names the line."""
    for other in suspect.remedies if item.kind else ():
        if (other.kind, other.settings, other.speedup) == (item.kind, item.settings, item.speedup):
            return other
    return item


def _by_gain(diagnoses: Sequence[Diagnosis]) -> list[PlanItem]:
    # A change of code that is written out, with its gain, beats one that is only hoped for.
    is_written = any(item.code and item.speedup for each in diagnoses for item in each.remedies)
    gains: list[tuple[float, PlanItem]] = []
    for each in diagnoses:
        likely = 0 if is_written else _LIKELY_SHARE * (each.most_speedup or 0)
        for number, item in enumerate(each.remedies):
            gains.append((item.speedup or (likely if number == 0 and likely > 1 else 0), item))
    return [item for _, item in sorted(gains, key=lambda pair: -pair[0])]


def _without_clashes(items: Iterable[PlanItem]) -> list[PlanItem]:
    plan: list[PlanItem] = []
    for item in items:
        if not any(_clash(item, earlier) for earlier in plan):
            plan.append(item)
    return plan


def _clash(one: PlanItem, other: PlanItem) -> bool:
    """Returns whether one item repeats or contradicts the other."""
    if one.kind and other.kind:
        return one.kind == other.kind or {one.kind, other.kind} in OPPOSITES
    return one.action == other.action
