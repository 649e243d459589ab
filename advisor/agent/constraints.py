"""What the user said cannot change, and which of a guide's advice that rules out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stoker.advisor.agent import patterns
from stoker.advisor.agent.events import Event, UserSaid
from stoker.advisor.agent.messages import clauses

MAX_CONSTRAINTS = 12
_MAX_CLAUSE_CHARS = 300
_MAX_BARE_WORDS = 25


@dataclass(frozen=True)
class Constraint:
    """Something that rules out advice: a limit, a failed attempt, or the state of the job."""

    # The user's own words.
    words: str
    # Empty where only a language model could tell what it rules out.
    subjects: frozenset[str]
    # Settings and calls, as code spells them.
    names: frozenset[str] = frozenset()

    def rules_out(self, advice: str) -> bool:
        """Returns whether a guide's sentence breaks it. A plan's item has its `needs` instead."""
        wordings = {kind: patterns.ADVICE[kind] for kind in self.subjects}
        is_of_its_kind = bool(patterns.kinds_in(" ".join(advice.split()), wordings))
        return is_of_its_kind or any(_turns_on(advice, name) for name in self.names)


@dataclass
class StatedConstraints:
    """The constraints that one message sets and lifts."""

    set: list[Constraint]
    lifted: list[Constraint]
    # Its other clauses, and those that ask something too.
    rest: str


def read_constraints(text: str) -> StatedConstraints:
    found = StatedConstraints([], [], "")
    for clause in _statements(text):
        stated = len(clause) <= _MAX_CLAUSE_CHARS and not patterns.SYMPTOM.search(clause)
        if stated and patterns.FORBIDS.search(clause):
            found.set.append(Constraint(clause, patterns.kinds_in(clause, patterns.NEEDS)))
        elif stated and "?" not in clause and patterns.ALLOWS.search(clause):
            found.lifted.append(Constraint(clause, patterns.kinds_in(clause, patterns.NEEDS)))
        else:
            stated = False
        if not stated or "?" in clause or len(clause.split()) > _MAX_BARE_WORDS:
            found.rest += f" {clause}"
    return found


def constraints_of(events: Iterable[Event]) -> list[Constraint]:
    """Returns the constraints in force, read anew so that they last as long as the transcript."""
    kept: list[Constraint] = []
    for event in events:
        if isinstance(event, UserSaid) and not event.text.startswith("/"):
            found = read_constraints(event.text)
            freed = {subject for each in found.lifted for subject in each.subjects}
            kept = [old for old in kept if not old.subjects & freed] + found.set
    return list(dict.fromkeys(kept))[-MAX_CONSTRAINTS:]


def ruling_out(advice: str, constraints: Sequence[Constraint]) -> Constraint | None:
    return next((each for each in constraints if each.rules_out(advice)), None)


def _statements(text: str) -> Iterator[str]:
    """Yields the clauses, splitting "no local disk and S3 is slow" into a limit and a symptom."""
    for clause in clauses(text):
        has_both = patterns.FORBIDS.search(clause) and patterns.SYMPTOM.search(clause)
        yield from patterns.CONJUNCTION.split(clause) if has_both else [clause]


def _turns_on(advice: str, name: str) -> bool:
    """Returns whether the advice is to use that setting or call."""
    match = re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-]|=False)", advice)
    return match is not None and not patterns.UNDOES.search(advice[: match.start()])
