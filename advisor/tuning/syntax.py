"""Pure functions that read and rebuild the nodes of a syntax tree."""

import functools
import re
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeVar

import libcst as cst
from libcst import matchers

NodeT = TypeVar("NodeT", bound=cst.CSTNode)

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def find_all(root: cst.CSTNode, kind: type[NodeT]) -> list[NodeT]:
    """Returns the nodes of that kind at or below a node, outermost first."""
    return [node for node in _all_nodes(root) if isinstance(node, kind)]


@functools.lru_cache(maxsize=4096)
def _all_nodes(root: cst.CSTNode) -> Sequence[cst.CSTNode]:
    """Returns a node and all below it. Nodes never change, so one walk serves every search."""
    return matchers.findall(root, matchers.MatchIfTrue(lambda _: True))


def name_of(call: cst.Call) -> str:
    function = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return function.value if isinstance(function, cst.Name) else ""


def argument(call: cst.Call, name: str, position: int | None = None) -> cst.BaseExpression | None:
    """Returns what a call passes under that keyword, or at that position."""
    for number, each in enumerate(call.args):
        if each.keyword and each.keyword.value == name:
            return each.value
        if number == position and not (each.keyword or each.star):
            return each.value
    return None


def parenthesized_if_needed(code: str) -> str:
    try:
        cst.parse_expression(code)
    except cst.ParserSyntaxError:
        return f"({code})"
    return code


def parse_statements(code: str, above: Sequence[cst.EmptyLine]) -> list[cst.BaseStatement]:
    module = cst.parse_module(code.rstrip() + "\n")
    blank = matchers.EmptyLine(comment=None)
    module = cst.ensure_type(
        matchers.replace(module, blank, cst.EmptyLine(indent=False)), cst.Module
    )
    first, *rest = module.body
    return [first.with_changes(leading_lines=[*above, *module.header]), *rest]


def remaining_nodes(edited: Any) -> list[Any]:
    """Returns what an earlier edit has left of a statement."""
    if isinstance(edited, cst.FlattenSentinel):
        return list(edited)
    return [edited] if isinstance(edited, cst.CSTNode) else []


def with_blank_line_before_last(edited: Any) -> Any:
    *others, last = remaining_nodes(edited)
    above = [cst.EmptyLine(indent=False), *last.leading_lines]
    return cst.FlattenSentinel([*others, last.with_changes(leading_lines=above)])


def statements_inside(block: Any) -> Any:
    """Returns a block's statements, to stand in its place."""
    first, *rest = block.body.body
    above = [*block.leading_lines, *first.leading_lines]
    return cst.FlattenSentinel([first.with_changes(leading_lines=above), *rest])


def with_import(module: cst.Module, line: str) -> cst.Module:
    """Adds the import to its own group, the standard library's or the others', in isort's order."""

    def rank(code: str) -> tuple[bool, bool, str]:
        kind, name, *_ = [*code.split(), "", ""]
        return name.partition(".")[0] not in sys.stdlib_module_names, kind == "from", name

    body, added = list(module.body), cst.parse_statement(line)
    codes = [module.code_for_node(each.with_changes(leading_lines=())) for each in body]
    is_heading = [bool(re.match(r"[ru]?['\"]|from __future__", code)) for code in codes]
    start = len(list(takewhile(bool, is_heading)))
    imports = list(takewhile(re.compile("(import|from) ").match, codes[start:]))
    place = start + len(list(takewhile(lambda code: rank(code) < rank(line), imports)))
    follows_its_group = place > start and rank(codes[place - 1])[0] == rank(line)[0]
    gap = [cst.EmptyLine()]
    if not follows_its_group and body[place:]:
        leads_its_group = place < start + len(imports) and rank(codes[place])[0] == rank(line)[0]
        if leads_its_group or place == start:
            added = added.with_changes(leading_lines=body[place].leading_lines)
            body[place] = body[place].with_changes(leading_lines=() if leads_its_group else gap)
        else:
            added = added.with_changes(leading_lines=gap)
    return module.with_changes(body=[*body[:place], added, *body[place:]])


def with_argument(call: cst.Call, name: str, code: str) -> cst.Call:
    """Returns the call with one more keyword argument, spaced like those before it.

    A comment stays on its own argument's line.
    """
    equal = next((each.equal for each in call.args if each.keyword), _TIGHT)
    added = cst.Arg(cst.parse_expression(code), cst.Name(name), equal)
    if not call.args:
        return call.with_changes(args=[added])
    *others, last = call.args
    before = others[-1].comma if others else None
    gap = before.whitespace_after if isinstance(before, cst.Comma) else cst.SimpleWhitespace(" ")
    if not others and isinstance(call.whitespace_before_args, cst.ParenthesizedWhitespace):
        gap = call.whitespace_before_args
    has_comma = isinstance(last.comma, cst.Comma)
    end = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else None
    end = end or last.whitespace_after_arg
    if isinstance(gap, cst.ParenthesizedWhitespace):
        gap = gap.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        if isinstance(end, cst.ParenthesizedWhitespace):
            gap = gap.with_changes(first_line=end.first_line)
            end = end.with_changes(first_line=cst.TrailingWhitespace())
    if has_comma:
        added = added.with_changes(comma=cst.Comma(whitespace_after=end))
    else:
        added = added.with_changes(whitespace_after_arg=end)
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
    )
    return call.with_changes(args=[*others, last, added])


def without_argument(call: cst.Call, name: str) -> cst.Call:
    kept = [each for each in call.args if not (each.keyword and each.keyword.value == name)]
    last = call.args[-1]
    if kept and kept[-1] is not last:
        kept[-1] = kept[-1].with_changes(
            comma=last.comma, whitespace_after_arg=last.whitespace_after_arg
        )
    return call.with_changes(args=kept)


def with_entry(made: cst.Dict, key: str, code: str) -> cst.Dict:
    """Returns the dictionary with one more entry, spaced like those before it."""
    added = cst.DictElement(cst.SimpleString(f'"{key}"'), cst.parse_expression(code))
    if not made.elements:
        return made.with_changes(elements=[added])
    *others, last = made.elements
    gap = others[-1].comma if others else cst.MaybeSentinel.DEFAULT
    ending = [last.with_changes(comma=gap), added.with_changes(comma=last.comma)]
    return made.with_changes(elements=[*others, *ending])
