"""Cuts a sample out before converting it, and maps an array's file where it was read whole."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import LEAST_SHARE, Site, Study
from stoker.advisor.tuning.syntax import argument, find_all, name_of
from stoker.advisor.units import size

# These work on each value alone, so they give the same before a cut as after it.
_METHODS = re.compile(
    r"astype|float|double|long|to|type|convert|copy|clone|clamp|clip|div|mul|sub|add"
)
_FUNCTIONS = re.compile(
    r"(np|numpy|torch)\.(clip|clamp|abs|sqrt|log|log1p|log10|exp|nan_to_num|array|asarray|float32"
    r"|tensor|as_tensor|from_numpy)"
)
_ALL_OF_IT = re.compile(r":|\(\)|\.\.\.")
_CUTTING = re.compile(r"(?i).*(crop|patch|window|slice|tile).*")
_ONLY_SHAPE = ("shape", "size", "ndim", "width", "height")
_LEAST_RATIO = 3
_MAX_PROPOSALS = 2
_MAP_RISK = "A memory map reads in small pieces, which a network file system may serve slowly."

# A call or an operation, and the operand of it that holds the data.
Step = tuple[cst.BaseExpression, cst.BaseExpression]


def propose(study: Study) -> Iterator[Proposal]:
    cuts = ((site, _cut_from(site.source, site.node)) for site in study.sites if site.function)
    found = (_rewrite(study, site, whole) for site, whole in cuts if whole)
    yield from islice(filter(None, found), _MAX_PROPOSALS)


def _rewrite(study: Study, site: Site, whole: cst.BaseExpression) -> Proposal | None:
    source, kept = site.source, site.result
    steps, base = _peeled(source, whole)
    cuts, statements = [(site.node, whole)], []
    if isinstance(whole, cst.Name):
        statements = _definitions(source, site, whole.value)
        uses = _later_uses(source, statements[-1], whole.value) if statements else []
        cuts = [
            (cut, use)
            for use in uses
            for cut in _users(source, use)
            if _cut_from(source, cut) is use
        ]
        if len(cuts) != sum(not _reads_shape(source, use) for use in uses):
            return None
    if isinstance(base, cst.List | cst.ListComp):  # a list takes no array's index
        return None
    peeled = [_peeled(source, _assignment(each).value) for each in statements]
    steps = [step for own, _ in peeled for step in own] + steps
    base = peeled[0][1] if peeled else base
    costly = list(filter(None, map(study.site, statements or [whole])))
    share = sum(each.facts.share for each in costly)
    sizes = [value.size_bytes for each in costly for value in each.facts.outputs.values()]
    whole_bytes = max(sizes, default=0)
    is_mapped = _can_map(study, source, base)
    if not (kept and cuts and (steps or is_mapped)):
        return None
    if share < LEAST_SHARE or whole_bytes < _LEAST_RATIO * kept.size_bytes:
        return None
    start = source.code(base)
    if is_mapped:
        start = f'{start.removesuffix(")").rstrip().removesuffix(",")}, mmap_mode="r")'
    for statement, (_, inner) in zip(statements, peeled, strict=True):
        name, value = source.code(_assignment(statement).targets[0].target), source.code(inner)
        value = start if inner is base else value
        source.replace_statements([statement], "" if name == value else f"{name} = {value}")
    # Without a copy, a slice of a map could not be changed in place.
    needs_copy = is_mapped and not (steps and _makes_a_copy(source, steps[0][0]))
    for cut, use in cuts:
        code = source.code_with(cut, use, use.value if isinstance(use, cst.Name) else start)
        if needs_copy:
            numpy = source.code(base).partition(".")[0]
            code = f"{numpy}.array({code})"
        for outer, inner in steps:
            if not isinstance(outer, cst.Subscript):  # an index of all of it is dropped
                code = source.code_with(outer, inner, code)
        source.replace(cut, code)
    return study.proposal(
        "the slice alone",
        f"Take the slice at {study.where(source, site.node)} first, and "
        f"{'read' if is_mapped else 'convert'} only that.",
        evidence=f"{costly[0].quoted} makes {size(whole_bytes)}, of which {size(kept.size_bytes)} "
        f"is kept, and takes {share:.0%} of the time.",
        risk=_MAP_RISK if is_mapped else None,
        guide="memory-maps",
        promise=1.1 * share,
    )


def _makes_a_copy(source: Source, step: cst.BaseExpression) -> bool:
    return isinstance(step, cst.BinaryOperation) or "astype" in source.code(step)


def _cut_from(source: Source, node: cst.CSTNode) -> cst.BaseExpression | None:
    """Returns what the node takes a part of, if it is an index or a crop."""
    if isinstance(node, cst.Subscript):
        takes_all = len(node.slice) == 1 and _ALL_OF_IT.fullmatch(source.code(node.slice[0]))
        return None if takes_all else node.value
    if not (isinstance(node, cst.Call) and _CUTTING.fullmatch(name_of(node))):
        return None
    called = node.func
    if isinstance(called, cst.Attribute) and source.code(called.value) not in ("self", "F", "TF"):
        return called.value  # a method of the image itself
    return argument(node, "", 0)


def _users(source: Source, use: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yields the two nodes above a variable, one of which is the index or the call that uses it."""
    parent = source.parent(use)
    yield from (parent, source.parent(parent))


def _peeled(source: Source, node: cst.BaseExpression) -> tuple[list[Step], cst.BaseExpression]:
    """Splits an expression into its steps on single values, innermost first, and its base."""
    inner = None
    match node:
        case cst.BinaryOperation(
            operator=cst.Add() | cst.Subtract() | cst.Multiply() | cst.Divide()
        ):
            inner = node.left
        case cst.Call(args=[first, *_]) if _FUNCTIONS.fullmatch(source.code(node.func)):
            inner = first.value
        case cst.Call(func=cst.Attribute(value=value)) if _METHODS.fullmatch(name_of(node)):
            inner = value
        case cst.Subscript(slice=[only]) if _ALL_OF_IT.fullmatch(source.code(only)):
            inner = node.value
    if inner is None:
        return [], node
    steps, base = _peeled(source, inner)
    # As in x - x.mean(), which needs all of x.
    uses = sum(each.deep_equals(base) for each in find_all(node, type(base)))
    return ([], node) if uses > 1 else ([*steps, (node, inner)], base)


def _assignment(statement: cst.CSTNode) -> cst.Assign:
    return cst.ensure_type(cst.ensure_type(statement, cst.SimpleStatementLine).body[0], cst.Assign)


def _definitions(source: Source, site: Site, name: str) -> list[cst.CSTNode]:
    """Returns the assignments that make the variable, each from the one before, in their order."""
    assert site.function
    found: list[cst.CSTNode] = []
    own_line = source.line(source.statement_of(site.node))
    statements = find_all(site.function, cst.SimpleStatementLine)
    lines = [each for each in statements if source.line(each) < own_line]
    for statement in reversed(lines):
        if name not in names.names_set(source, [statement]):
            continue
        assignment = statement.body[0]
        if not isinstance(assignment, cst.Assign) or source.variable_for(assignment.value) != name:
            break
        later = _later_uses(source, statement, name) if found else []
        is_shared = sum(not _reads_shape(source, use) for use in later) > 1
        if is_shared or source.enclosing(statement, cst.If):
            break
        found.insert(0, statement)
        _, base = _peeled(source, assignment.value)
        if not isinstance(base, cst.Name):
            break
        name = base.value
    return found


def _later_uses(source: Source, statement: cst.CSTNode, name: str) -> Sequence[cst.Name]:
    """Returns the reads of a variable after a statement, up to the one that sets it anew."""
    function = source.enclosing(statement, cst.FunctionDef) or source.module
    found = [n for n in find_all(function, cst.Name) if n.value == name and source.is_variable(n)]
    found = [n for n in found if source.line(source.statement_of(n)) > source.line(statement)]
    # An assignment in a branch leaves the other branches with the earlier value.
    stores = [source.statement_of(n) for n in found if not source.is_read(n)]
    beside = (source.parent(statement), getattr(function, "body", None))
    ends = [source.line(each) for each in stores if any(source.parent(each) is b for b in beside)]
    end = min(ends, default=math.inf)
    return [n for n in found if source.is_read(n) and source.line(source.statement_of(n)) <= end]


def _reads_shape(source: Source, use: cst.Name) -> bool:
    parent, above = _users(source, use)
    is_length = isinstance(above, cst.Call) and name_of(above) == "len"
    return is_length or (isinstance(parent, cst.Attribute) and parent.attr.value in _ONLY_SHAPE)


def _can_map(study: Study, source: Source, base: cst.BaseExpression) -> bool:
    site = study.site(base)
    is_load = isinstance(base, cst.Call) and source.code(base.func) in ("np.load", "numpy.load")
    loaded = site.result if site else None
    is_array = loaded and loaded.kind == "numpy.ndarray" and loaded.dtype != "object"
    return bool(is_load and is_array and "mmap_mode" not in source.code(base))
