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
_SAMPLED_SHARE = 0.02


def propose(study: Study) -> Iterator[Proposal]:
    removed: dict[str, str] = {}
    loops = list(study.training_loops())[-1:]  # the innermost, as the others run the epochs
    every_step = {each for source, loop in loops for each in source.statements_of(loop)}
    is_debugging = any(each.cause == Cause.DEBUG_MODE for each in study.findings)
    for source in study.sources.opened:
        for statement in find_all(source.module, cst.SimpleStatementLine):
            code = source.code(statement.body[0]) if len(statement.body) == 1 else ""
            is_frequent = (
                statement in every_step or _share(study, source, statement) >= _SAMPLED_SHARE
            )
            if (_ANOMALY.fullmatch(code) and is_debugging) or (
                _TIDYING.fullmatch(code) and is_frequent
            ):
                removed[code] = study.where(source, statement)
                _remove(source, statement, code)
        for block in find_all(source.module, cst.With) if is_debugging else ():
            if len(block.items) == 1 and _ANOMALY.fullmatch(
                code := source.code(block.items[0].item)
            ):
                removed[code] = study.where(source, block)
                source.replace_statements(
                    [block], source.statements_code(source.statements_of(block))
                )
    if removed:
        listing = " and ".join(f"`{code}` at {where}" for code, where in removed.items())
        risks = {
            _ANOMALY: "A NaN in the backward pass then no longer stops the job.",
            _TIDYING: "Memory that is free then stays reserved for longer.",
        }
        yield study.proposal(
            "no per-step habits",
            f"Remove {listing}.",
            evidence="Every step pays for that, and no result depends on it.",
            risk=" ".join(
                risk for kind, risk in risks.items() if any(map(kind.fullmatch, removed))
            ),
            guide="debug-modes",
            promise=2,
        )


def _share(study: Study, source: Source, statement: cst.CSTNode) -> float:
    place = (str(source.path), source.line(statement))
    return sum(
        share for stack, share in study.stacks.items() if place in [(f.file, f.line) for f in stack]
    )


def _remove(source: Source, statement: cst.CSTNode, code: str) -> None:
    """Removes the statement, with an `if` and an import that were there only for it."""
    block = source.parent(statement)
    owner = source.parent(block) if isinstance(block, cst.IndentedBlock) else None
    is_alone = (
        isinstance(owner, cst.If) and not owner.orelse and len(source.statements_of(owner)) == 1
    )
    is_plain = owner and is_alone and isinstance(source.parent(owner), cst.IndentedBlock)
    source.replace_statements([owner if owner and is_plain else statement], "")
    if code.startswith("gc.") and source.text.count("gc.") == 1:
        imports = [
            each
            for each in source.module.body
            if source.statement_code(each).strip() == "import gc"
        ]
        source.replace_statements(imports, "")
