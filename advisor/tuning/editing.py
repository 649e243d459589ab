"""The user's Python files, with edits that keep their formatting."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider, ScopeProvider
from libcst.metadata.scope_provider import Assignment

NodeT = TypeVar("NodeT", bound=cst.CSTNode)

_OWN_ATTRIBUTE = matchers.Attribute(matchers.Name("self"))
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class Source:
    """Raises ValueError or cst.ParserSyntaxError for a file that it cannot edit."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.text = content.decode()
        wrapper = MetadataWrapper(cst.parse_module(self.text))
        self.module = wrapper.module
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)
        self._scopes = wrapper.resolve(ScopeProvider)
        self._edits: list[tuple[cst.CSTNode, Callable[[Any], Any]]] = []

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def enclosing(self, node: cst.CSTNode, kind: type[NodeT]) -> NodeT | None:
        parent = self._parents.get(node)
        return (
            parent if parent is None or isinstance(parent, kind) else self.enclosing(parent, kind)
        )

    def origin(self, given: cst.BaseExpression) -> cst.Param | cst.BaseExpression | None:
        """Returns the one parameter or assignment that gives a name or `self.name` its value."""
        targets: Sequence[cst.CSTNode] = []
        if self.code(given).startswith("self.hparams.") and isinstance(given, cst.Attribute):
            # Lightning keeps the constructor's arguments there.
            parameter = matchers.Param(matchers.Name(given.attr.value))
            targets = matchers.findall(self.enclosing(given, cst.ClassDef) or given, parameter)[:1]
        elif isinstance(given, cst.Name):
            targets = [each.node for each in self.assignments(given.value, given)]
        elif matchers.matches(given, _OWN_ATTRIBUTE) and (
            owner := self.enclosing(given, cst.ClassDef)
        ):
            alike = [
                each for each in matchers.findall(owner, _OWN_ATTRIBUTE) if each.deep_equals(given)
            ]
            targets = [each for each in alike if self._assigned_to(each) is not None]
        if len(targets) != 1:
            return None
        return targets[0] if isinstance(targets[0], cst.Param) else self._assigned_to(targets[0])

    def entries(self, name: cst.BaseExpression, made: cst.CSTNode) -> dict[str, cst.BaseExpression]:
        """Returns a dictionary's values by key: those that it is made with, and those set later.

        Whatever is spread into it has the key "**".
        """
        found: dict[str, cst.BaseExpression] = {}
        if isinstance(made, cst.Call) and name_of(made) == "dict":
            found = {each.keyword.value if each.keyword else "**": each.value for each in made.args}
        for each in made.elements if isinstance(made, cst.Dict) else ():
            found[
                self.code(each.key).strip("'\"") if isinstance(each, cst.DictElement) else "**"
            ] = each.value
        scope = self.enclosing(name, cst.FunctionDef) or self.module
        for item in find_all(scope, cst.Subscript):
            if item.value.deep_equals(name) and (value := self._assigned_to(item)):
                found[self.code(item.slice[0]).strip("'\"")] = value
        return found

    def is_read_elsewhere(self, given: cst.BaseExpression) -> bool:
        if not isinstance(given, cst.Name):
            return True
        return any(len(each.references) > 1 for each in self.assignments(given.value, given))

    def _assigned_to(self, target: cst.CSTNode) -> cst.BaseExpression | None:
        parent = self._parents.get(target)
        if isinstance(parent, cst.AnnAssign) and parent.target is target:
            return parent.value
        statement = self._parents[parent] if isinstance(parent, cst.AssignTarget) else None
        is_plain = isinstance(statement, cst.Assign) and len(statement.targets) == 1
        return cst.ensure_type(statement, cst.Assign).value if is_plain else None

    def calls(self, line: int | None = None) -> list[cst.Call]:
        """Returns the calls on a line: that on which a call's name ends, or on which it begins."""
        found = find_all(self.module, cst.Call)
        return [
            call
            for call in found
            if line in (None, self._positions[call].start.line, self._positions[call.func].end.line)
        ]

    def assignments(self, name: str, seen_from: cst.CSTNode) -> list[Assignment]:
        scope = self._scopes[seen_from]
        return [each for each in (scope[name] if scope else ()) if isinstance(each, Assignment)]

    def replace(self, node: cst.CSTNode, code: str) -> None:
        self._edits.append((node, lambda _: cst.parse_expression(code)))

    def add_argument(self, call: cst.Call, name: str, code: str) -> None:
        self._edits.append((call, lambda latest: _with_argument(latest, name, code)))

    def add_entry(self, made: cst.Call | cst.Dict, key: str, code: str) -> None:
        """Adds a key to a dictionary, whether dict() or braces make it."""
        if isinstance(made, cst.Call):
            return self.add_argument(made, key, code)

        def add(latest: cst.Dict) -> cst.Dict:
            added = cst.DictElement(cst.SimpleString(f'"{key}"'), cst.parse_expression(code))
            *others, last = latest.elements or [added]
            gap = others[-1].comma if others else cst.MaybeSentinel.DEFAULT
            old = [*others, last.with_changes(comma=gap)] if latest.elements else []
            return latest.with_changes(elements=[*old, added.with_changes(comma=last.comma)])

        return self._edits.append((made, add))

    def remove_argument(self, call: cst.Call, name: str) -> None:
        self._edits.append((call, lambda latest: _without_argument(latest, name)))

    def insert_before(self, node: cst.CSTNode, *statements: str) -> None:
        while not isinstance(self._parents[node], cst.IndentedBlock | cst.Module):
            node = self._parents[node]

        def insert(latest: Any) -> Any:
            # Blank lines stay above; a comment stays with the statement that it is about.
            above = latest.leading_lines
            cut = next((n for n, line in enumerate(above) if line.comment), len(above))
            first, *rest = map(cst.parse_statement, statements)
            first = first.with_changes(leading_lines=above[:cut])
            return cst.FlattenSentinel(
                [first, *rest, latest.with_changes(leading_lines=above[cut:])]
            )

        self._edits.append((node, insert))

    def edited(self) -> str:
        """Returns the text with the edits made so far, and forgets them."""
        edits, self._edits = self._edits, []
        if not edits:
            return self.text

        class Editor(cst.CSTTransformer):
            def on_leave(self, original_node: Any, updated_node: Any) -> Any:
                for node, edit in edits:
                    if node is original_node:
                        updated_node = edit(updated_node)
                return updated_node

        mark = "\ufeff" if self.text.startswith("\ufeff") else ""
        return mark + self.module.visit(Editor()).code.removeprefix("\ufeff")


class Sources:
    """The files below a folder as earlier changes have left them, each opened once."""

    def __init__(self, folder: Path, files: Mapping[Path, bytes | None]) -> None:
        self._folder, self._files = folder.resolve(), files
        self._opened: dict[Path, Source | None] = {}

    @property
    def opened(self) -> list[Source]:
        return list(filter(None, self._opened.values()))

    def get(self, file: str | Path) -> Source | None:
        """Returns None for a file that `patch -p1` could not reach, or that is not UTF-8 Python."""
        path = Path(file).resolve()
        if path not in self._opened:
            self._opened[path] = None
            with suppress(OSError, ValueError, cst.ParserSyntaxError):
                if path.is_relative_to(self._folder):
                    self._opened[path] = Source(path, self._files.get(path) or path.read_bytes())
        return self._opened[path]

    def name(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self._folder)

    def edited(self) -> dict[Path, bytes | None]:
        """Returns each file that its edits change, and forgets the edits."""
        texts = {source: source.edited() for source in self.opened}
        return {source.path: text.encode() for source, text in texts.items() if text != source.text}


def find_all(root: cst.CSTNode, kind: type[NodeT]) -> list[NodeT]:
    """Returns the nodes of that kind at or below a node, outermost first."""
    found = matchers.findall(root, matchers.MatchIfTrue(lambda node: isinstance(node, kind)))
    return [cst.ensure_type(node, kind) for node in found]


def name_of(call: cst.Call) -> str:
    function = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return function.value if isinstance(function, cst.Name) else ""


def argument(call: cst.Call, name: str, position: int | None = None) -> cst.BaseExpression | None:
    for number, each in enumerate(call.args):
        if each.keyword.value == name if each.keyword else number == position and not each.star:
            return each.value
    return None


def _with_argument(call: cst.Call, name: str, code: str) -> cst.Call:
    """Spaced like the arguments before it. A comment stays on its own argument's line."""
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


def _without_argument(call: cst.Call, name: str) -> cst.Call:
    kept = [each for each in call.args if not (each.keyword and each.keyword.value == name)]
    last = call.args[-1]
    if kept and kept[-1] is not last:
        kept[-1] = kept[-1].with_changes(
            comma=last.comma, whitespace_after_arg=last.whitespace_after_arg
        )
    return call.with_changes(args=kept)
