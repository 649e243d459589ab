"""Advice from the guides that is no use to this user: they have tried it, or it would harm."""

import re
from collections.abc import Iterator

from stoker.advisor.agent import patterns
from stoker.advisor.agent.constraints import Constraint
from stoker.advisor.agent.messages import clauses

# "Still no change" or "it didn't help" speaks of the clause before it.
_MAX_REMARK_WORDS = 6
_MAX_BARE_ATTEMPT_WORDS = 10
# Settings and calls. Every job has the first few, so they name no attempt.
_NAME = re.compile(
    r"\b(?!num_workers|batch_size|collate_fn|worker_init_fn)(?:[A-Za-z]\w*_\w+|[a-z]+[A-Z]\w+"
    r"|torch\.compile|gc\.\w+|spawn|ulimit|pin memory|persistent workers)"
)
# These also describe the job, or are symptoms that the guides list.
_STILL_SEARCHED = ("workers", "packing", "timeouts", "shared_memory")

# A setting that is stated, and not asked about.
_TURNED_ON = re.compile(r"\b([a-z]+_[a-z_]+) ?= ?True\b")


def attempts(message: str) -> list[Constraint]:
    """Returns what the user says they have tried in vain."""
    return list(filter(None, map(_attempt_in, _attempt_clauses(message))))


def hazards(message: str) -> list[Constraint]:
    """Returns the states and settings of the job under which some advice harms or is no use."""
    passing = (
        (patterns.GPU_BUSY, patterns.NO_DATA_WAIT)
        if patterns.PART_OF_THE_TIME.search(message)
        else ()
    )
    states = [
        Constraint(match[0], frozenset(kinds))
        for pattern, kinds in patterns.STATES.items()
        if pattern not in passing
        and (match := re.search(pattern, message, re.IGNORECASE))
        and not patterns.DENIAL.search(message[: match.start()][-40:])
    ]
    settings = [
        Constraint(match[0], frozenset(), frozenset([match[1]]))
        for clause in clauses(message)
        if not patterns.WONDERING.search(clause)
        for match in _TURNED_ON.finditer(clause)
        if not patterns.DENIAL.search(clause[: match.start()])
    ]
    return states + settings


def is_bare_attempt(message: str) -> bool:
    """Returns whether a message names only an attempt, as in "I already tried spawn"."""
    opening = " ".join(message.split()[:3])
    is_short = len(message.split()) <= _MAX_BARE_ATTEMPT_WORDS
    return is_short and bool(patterns.TRIED.search(opening) and attempts(message))


def symptoms_of(message: str) -> str:
    """Returns the message without its failed remedies, for which a search would find guides."""
    searched = [
        pattern for kind, pattern in patterns.ATTEMPTS.items() if kind not in _STILL_SEARCHED
    ]
    remedy = re.compile(
        rf"(?:\w{{1,20}}\.){{0,3}}(?:(?-i:{_NAME.pattern})|{'|'.join(searched)})\S*", re.IGNORECASE
    )
    for attempt in attempts(message):
        # A remedy that made things worse is the subject of the question.
        if not patterns.BACKFIRED.search(message[max(message.find(attempt.words), 0) :]):
            message = message.replace(attempt.words, remedy.sub("", attempt.words))
    return re.sub(patterns.ROOMY_SHM, "", message, flags=re.IGNORECASE)


def _attempt_clauses(message: str) -> Iterator[str]:
    found = clauses(message)
    for clause, following in zip(found, [*found[1:], ""], strict=False):
        is_remark = len(following.split()) <= _MAX_REMARK_WORDS and not (
            _attempt_in(following) or patterns.TRIED.search(following)
        )
        outcome = f"{clause} {following}" if is_remark else clause
        in_vain = patterns.IN_VAIN.search(outcome)
        if (tried := patterns.TRIED.search(clause)) and (
            in_vain or not patterns.WORKED.search(outcome)
        ):
            # In "it is slow on NVMe, I tried spawn", only the second half was tried.
            start = clause.rfind(", ", 0, tried.start())
            yield clause if in_vain or start < 0 else clause[start + 2 :]
        elif in_vain:
            yield clause


def _attempt_in(clause: str) -> Constraint | None:
    """Returns the remedies that a clause names, by kind and as code spells them, if any."""
    kinds = patterns.kinds_in(clause, patterns.ATTEMPTS)
    names = frozenset(name.replace(" ", "_") for name in _NAME.findall(clause))
    return Constraint(clause, kinds, names) if kinds or names else None
