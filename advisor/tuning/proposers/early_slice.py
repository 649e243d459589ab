"""Cuts a sample out before converting it, and maps an array's file where it was read whole."""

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
    whole_bytes = max(
        (v.size_bytes for each in costly for v in each.facts.outputs.values()), default=0
    )
    is_mapped = _can_map(study, source, base)
    if (
        not (kept and cuts and (steps or is_mapped) and share >= LEAST_SHARE)
        or whole_bytes < _LEAST_RATIO * kept.size_bytes
    ):
        return None
    start = source.code(base)
    if is_mapped:
        start = f'{start.removesuffix(")").rstrip().removesuffix(",")}, mmap_mode="r")'
    for statement, (_, inner) in zip(statements, peeled, strict=True):
        name, value = source.code(_assignment(statement).targets[0].target), source.code(inner)
        value = start if inner is base else value
        source.replace_statements([statement], "" if name == value else f"{name} = {value}")
    # Without a copy, a slice of a map could not be changed in place.
    needs_copy = is_mapped and not (
        steps
        and (isinstance(steps[0][0], cst.BinaryOperation) or "astype" in source.code(steps[0][0]))
    )
    for cut, use in cuts:
        code = source.code_with(cut, use, use.value if isinstance(use, cst.Name) else start)
        code = f"{source.code(base).partition('.')[0]}.array({code})" if needs_copy else code
        for outer, inner in steps:
            is_dropped = isinstance(outer, cst.Subscript)
            code = code if is_dropped else source.code_with(outer, inner, code)
        source.replace(cut, code)
    return study.proposal(
        "the slice alone",
        f"Take the slice at {study.where(source, site.node)} first, and "
        f"{'read' if is_mapped else 'convert'} only that.",
        evidence=f"{costly[0].quoted} makes {size(whole_bytes)}, of which {size(kept.size_bytes)} "
        f"is kept, and takes {share:.0%} of the time.",
        risk="A memory map reads in small pieces, which a network file system may serve slowly."
        if is_mapped
        else None,
        guide="memory-maps",
        promise=1.1 * share,
    )


def _cut_from(source: Source, node: cst.CSTNode) -> cst.BaseExpression | None:
    """Returns what the node takes a part of, if it is an index or a crop."""
    if isinstance(node, cst.Subscript):
        return (
            None
            if _ALL_OF_IT.fullmatch(source.code(node.slice[0])) and not node.slice[1:]
            else node.value
        )
    if isinstance(node, cst.Call) and _CUTTING.fullmatch(name_of(node)):
        is_images = isinstance(node.func, cst.Attribute) and source.code(node.func.value) not in (
            "self",
            "F",
            "TF",
        )
        return (
            cst.ensure_type(node.func, cst.Attribute).value if is_images else argument(node, "", 0)
        )
    return None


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
    lines = [
        each
        for each in find_all(site.function, cst.SimpleStatementLine)
        if source.line(each) < source.line(source.statement_of(site.node))
    ]
    for statement in reversed(lines):
        if name not in names.names_set(source, [statement]):
            continue
        if not (
            isinstance(statement.body[0], cst.Assign)
            and source.variable_for(statement.body[0].value) == name
        ):
            break
        later = _later_uses(source, statement, name) if found else []
        if sum(not _reads_shape(source, use) for use in later) > 1 or source.enclosing(
            statement, cst.If
        ):
            break
        found.insert(0, statement)
        if not isinstance(base := _peeled(source, statement.body[0].value)[1], cst.Name):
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
    return [
        n
        for n in found
        if source.is_read(n) and source.line(source.statement_of(n)) <= min(ends, default=10**9)
    ]


def _reads_shape(source: Source, use: cst.Name) -> bool:
    parent, above = _users(source, use)
    is_length = isinstance(above, cst.Call) and name_of(above) == "len"
    return is_length or (isinstance(parent, cst.Attribute) and parent.attr.value in _ONLY_SHAPE)


def _can_map(study: Study, source: Source, base: cst.BaseExpression) -> bool:
    site = study.site(base)
    is_load = isinstance(base, cst.Call) and source.code(base.func) in ("np.load", "numpy.load")
    is_array = (
        site
        and site.result
        and site.result.kind == "numpy.ndarray"
        and site.result.dtype != "object"
    )
    return bool(is_load and is_array and "mmap_mode" not in source.code(base))
