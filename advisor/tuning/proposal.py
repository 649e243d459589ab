"""A change that may make a job faster, with what the plan will say of it once it is proven."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from stoker.advisor.proving.change import Change
from stoker.advisor.report.schema import PlanItem


@dataclass(frozen=True)
class Proposal:
    change: Change
    item: PlanItem
    # What was seen that calls for it.
    evidence: list[str] = field(default_factory=list)
    # The parts of the action that the diff does not do.
    by_hand: list[str] = field(default_factory=list)
    # Orders the rewrites: the share of the time at stake, less for one that needs memory or cores.
    promise: float = 0
    # It is tried only if no loader setting gains, as one that does is the smaller change.
    follows_settings: bool = False


def combined(proposals: Sequence[Proposal]) -> Proposal:
    """Returns one proposal for several, each of which was made on top of those before it."""
    items = [each.item for each in proposals]
    item = PlanItem(
        action=" ".join(each.action for each in items),
        settings={name: value for each in items for name, value in each.settings.items()},
        risk=" ".join(dict.fromkeys(each.risk for each in items if each.risk)) or None,
        guides=list(dict.fromkeys(guide for each in items for guide in each.guides)),
        needs=[need for each in items for need in each.needs],
    )
    return Proposal(
        reduce(Change.then, (each.change for each in proposals), Change()),
        item,
        [line for each in proposals for line in each.evidence],
        [line for each in proposals for line in each.by_hand],
    )
