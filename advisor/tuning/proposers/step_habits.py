"""Removes what a loop does at every step that only costs time."""

import re
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.judging.causes import Cause
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import Study
from stoker.advisor.tuning.syntax import find_all

_TIDYING = re.compile(r"(torch\.cuda\.empty_cache|gc\.collect)\(\w*\)")
_ANOMALY = re.compile(
    r"(torch\.)?autograd\.(set_detect_anomaly\((mode=)?True\)|detect_anomaly\(\))"
)
_RISKS = {
    _ANOMALY: "A NaN in the backward pass then no longer stops the job.",
    _TIDYING: "Memory that is free then stays reserved for longer.",
}
_SAMPLED_SHARE = 0.02


def propose(study: Study) -> Iterator[Proposal]:
    removed: dict[str, str] = {}
    loops = study.training_loops()[-1:]  # the innermost, as the others run the epochs
    every_step = {each for source, loop in loops for each in source.statements_of(loop)}
    is_debugging = any(each.cause == Cause.DEBUG_MODE for each in study.findings)
    for source in study.sources.opened:
        for statement in find_all(source.module, cst.SimpleStatementLine):
            code = source.code(statement.body[0]) if len(statement.body) == 1 else ""
            if _TIDYING.fullmatch(code):
                is_habit = statement in every_step or _is_sampled(study, source, statement)
            else:
                is_habit = is_debugging and bool(_ANOMALY.fullmatch(code))
            if is_habit:
                removed[code] = study.where(source, statement)
                _remove(source, statement, code)
        for block in find_all(source.module, cst.With):
            code = source.code(block.items[0].item) if len(block.items) == 1 else ""
            if is_debugging and _ANOMALY.fullmatch(code):
                removed[code] = study.where(source, block)
                body = source.statements_code(source.statements_of(block))
                source.replace_statements([block], body)
    if removed:
        listing = " and ".join(f"`{code}` at {where}" for code, where in removed.items())
        risks = [risk for kind, risk in _RISKS.items() if any(map(kind.fullmatch, removed))]
        yield study.proposal(
            "no per-step habits",
            f"Remove {listing}.",
            evidence="Every step pays for that, and no result depends on it.",
            risk=" ".join(risks),
            guide="debug-modes",
            promise=2,
        )


def _is_sampled(study: Study, source: Source, statement: cst.CSTNode) -> bool:
    """Returns whether the job was seen to spend a notable part of its time on the statement."""
    place = (str(source.path), source.line(statement))
    stacks = [stack for stack in study.stacks if place in [(f.file, f.line) for f in stack]]
    return sum(study.stacks[stack] for stack in stacks) >= _SAMPLED_SHARE


def _remove(source: Source, statement: cst.CSTNode, code: str) -> None:
    """Removes the statement, with an `if` and an import that were there only for it."""
    block = source.parent(statement)
    owner = source.parent(block) if isinstance(block, cst.IndentedBlock) else None
    if isinstance(owner, cst.If) and not owner.orelse:
        is_alone = len(source.statements_of(owner)) == 1
        if is_alone and isinstance(source.parent(owner), cst.IndentedBlock):
            statement = owner
    source.replace_statements([statement], "")
    if code.startswith("gc.") and source.text.count("gc.") == 1:
        for each in source.module.body:
            if source.statement_code(each).strip() == "import gc":
                source.replace_statements([each], "")
