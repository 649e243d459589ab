"""The user's Python files, with edits that keep their formatting."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

import libcst as cst
from libcst import matchers
from libcst.metadata import (
    ExpressionContext,
    ExpressionContextProvider,
    MetadataWrapper,
    ParentNodeProvider,
    PositionProvider,
    ScopeProvider,
)
from libcst.metadata.scope_provider import Assignment

NodeT = TypeVar("NodeT", bound=cst.CSTNode)
Edit = tuple[cst.CSTNode, Callable[[Any], Any]]

_OWN_ATTRIBUTE = matchers.Attribute(matchers.Name("self"))
_BINDING = (cst.BinaryOperation, cst.UnaryOperation, cst.Attribute, cst.Subscript)
_HEADING = re.compile(r"import |from |[ru]?['\"]")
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
        self._contexts = wrapper.resolve(ExpressionContextProvider)
        self._imports: list[str] = []
        self._edits: list[Edit] = []

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def code_with(self, node: cst.CSTNode, part: cst.CSTNode, code: str) -> str:
        """Returns the node's code with other code in the place of one of its parts."""
        return self.code(
            cst.ensure_type(node.deep_replace(part, self._expression(part, code)), cst.CSTNode)
        )

    def expression_code(self, node: cst.CSTNode) -> str:
        """Returns an expression's code, in parentheses if its lines need them."""
        return _whole(self.code(node))

    def statement_code(self, statement: cst.CSTNode) -> str:
        """Returns a statement's code without the blank lines and comments above it."""
        return self.code(statement.with_changes(leading_lines=()))

    def statements_code(self, statements: Sequence[cst.CSTNode]) -> str:
        return "".join(map(self.code, statements)).lstrip("\r\n")

    def indented(self, heading: str, body: str) -> str:
        """Returns a block's code from its heading and its unindented body."""
        # The lines inside a string of several must stay as they are.
        block = cst.IndentedBlock(cst.parse_module(body.rstrip() + "\n").body)
        return self.code(cst.parse_statement(f"{heading} pass").with_changes(body=block))

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def is_inside(self, node: cst.CSTNode, outer: cst.CSTNode) -> bool:
        return node is outer or (
            node in self._parents and self.is_inside(self._parents[node], outer)
        )

    def is_read(self, node: cst.CSTNode) -> bool:
        """Returns False for a target of an assignment, and for what is no value."""
        is_stored = self._contexts.get(node) in (ExpressionContext.STORE, ExpressionContext.DEL)
        is_name = isinstance(node, cst.Name) and not self.is_variable(node)
        return not (is_stored or is_name or self.enclosing(node, cst.Annotation))

    def is_variable(self, name: cst.Name) -> bool:
        """Returns False for an attribute's name or a keyword."""
        parent = self._parents[name]
        return name is not getattr(parent, "attr", None) and name is not getattr(
            parent, "keyword", None
        )

    def variable_for(self, node: cst.CSTNode) -> str | None:
        """Returns the one name that an assignment or a `with` gives to this value."""
        match self._parents[node]:
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
                return name
            case cst.WithItem(asname=cst.AsName(name=cst.Name(value=name))):
                return name
        return None

    def statements_of(self, owner: cst.CSTNode) -> list[cst.CSTNode]:
        """Returns the statements of a block, function, class or loop, without a docstring."""
        block = owner if isinstance(owner, cst.IndentedBlock) else owner.body  # type: ignore[attr-defined]
        is_text = matchers.SimpleStatementLine([matchers.Expr(matchers.SimpleString())])
        return [each for each in block.body if not matchers.matches(each, is_text)]

    def statement_of(self, node: cst.CSTNode, owner: cst.CSTNode | None = None) -> cst.CSTNode:
        """Returns the statement that holds a node: the innermost, or that in `owner`'s own body."""
        block = self._parents[node]
        if isinstance(block, cst.Module) or (
            isinstance(block, cst.IndentedBlock) and owner in (None, self._parents[block])
        ):
            return node
        return self.statement_of(block, owner)

    def _spanning(self, line: int, kind: type[NodeT]) -> list[NodeT]:
        spans = ((each, self._positions[each]) for each in find_all(self.module, kind))
        return [each for each, span in spans if span.start.line <= line <= span.end.line]

    def definition_at(self, line: int) -> cst.CSTNode | None:
        """Returns the outermost function around a line or, outside any, its top-level statement."""
        found = [*self._spanning(line, cst.FunctionDef), *self._spanning(line, cst.BaseStatement)]
        return found[0] if found else None

    def loops_around(self, line: int) -> int:
        return len(self._spanning(line, cst.For)) + len(self._spanning(line, cst.While))

    def free_name(self, wanted: str) -> str:
        """Returns that name, with a number after it if the file has it already."""
        names = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
        return next(name for name in names if not re.search(rf"\b{name}\b", self.text))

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
        self.edit(node, lambda _: self._expression(node, code))

    def _expression(self, place: cst.CSTNode, code: str) -> cst.BaseExpression:
        """Parses code for a node's place, in parentheses where an operation would come apart."""
        parsed = cst.parse_expression(_whole(code))
        is_operand = isinstance(self._parents[place], _BINDING) and not parsed.lpar
        is_loose = isinstance(parsed, cst.BinaryOperation) and (
            is_operand or bool(getattr(place, "lpar", ()))
        )
        return cst.parse_expression(f"({code})") if is_loose and not parsed.lpar else parsed

    def edit(self, node: cst.CSTNode, change: Callable[[Any], Any]) -> None:
        """`change` gets the node with the edits inside it made, and returns what replaces it."""
        self._edits.append((node, change))

    def replace_statements(self, statements: Sequence[cst.CSTNode], code: str) -> None:
        """Puts code, or nothing, in their place. The blank lines above them stay."""
        for statement in statements[bool(code) :]:
            self.edit(statement, lambda _: cst.RemovalSentinel.REMOVE)
        if code:
            blank = [each for each in statements[0].leading_lines if not each.comment]  # type: ignore[attr-defined]
            self.edit(statements[0], lambda _: cst.FlattenSentinel(_statements(code, blank)))

    def insert_after(self, statement: cst.CSTNode, code: str, blank_lines: int = 0) -> None:
        added = _statements(code, [cst.EmptyLine(indent=False)] * blank_lines)
        self.edit(statement, lambda latest: cst.FlattenSentinel([*_nodes(latest), *added]))

    def define(self, code: str, user: cst.CSTNode, is_method: bool) -> None:
        """Adds a method after the method `user`, or a top-level definition above `user`."""
        if is_method:
            return self.insert_after(user, code, blank_lines=1)
        top = self.statement_of(user, self.module)
        number = self.module.body.index(cst.ensure_type(top, cst.BaseStatement))
        if not isinstance(top, cst.FunctionDef | cst.ClassDef):  # a script may use it at once
            codes = map(self.statement_code, self.module.body)
            number = len(list(takewhile(_HEADING.match, codes)))
        if number:
            return self.insert_after(self.module.body[number - 1], code, blank_lines=2)
        return self.insert_before(self.module.body[0], code)

    def decorate(self, function: cst.FunctionDef, code: str) -> None:
        added = cst.Decorator(cst.parse_expression(code))
        self.edit(
            function, lambda latest: latest.with_changes(decorators=[*latest.decorators, added])
        )

    def add_import(self, line: str) -> str:
        """Adds an import, unless the file has it. Returns the name that it gives."""
        name = line.split()[-1]
        if not (self.assignments(name, self.module.body[-1]) or line in self._imports):
            self._imports.append(line)
        return name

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

    def take_edits(self) -> tuple[list[Edit], list[str]]:
        """Returns the edits and imports that have been asked for, and forgets them."""
        taken, self._edits, self._imports = (self._edits, self._imports), [], []
        return taken

    def edited(self) -> str:
        """Returns the text with the edits made so far, and forgets them."""
        edits, imports = self.take_edits()
        if not edits:
            return self.text

        class Editor(cst.CSTTransformer):
            def on_leave(self, original_node: Any, updated_node: Any) -> Any:
                for node, edit in edits:
                    if node is original_node:
                        updated_node = edit(updated_node)
                return updated_node

        mark = "\ufeff" if self.text.startswith("\ufeff") else ""
        module = reduce(_with_import, imports, self.module.visit(Editor()))
        return mark + module.code.removeprefix("\ufeff")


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

    def trees(self, most: int) -> Iterator[ast.Module]:
        """Yields the opened files, and up to that many others in and just below the folder."""
        nearby = chain.from_iterable(
            self._folder.glob(each) for each in ("*.py", "*/*.py", "*/*/*.py")
        )
        for path in dict.fromkeys([*(each.path for each in self.opened), *islice(nearby, most)]):
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                yield ast.parse(self._files.get(path) or path.read_bytes())

    def forget_edits(self) -> None:
        for source in self.opened:
            source.take_edits()

    def edited(self) -> dict[Path, bytes | None]:
        """Returns each file that its edits change, and forgets the edits."""
        texts = {source: source.edited() for source in self.opened}
        return {source.path: text.encode() for source, text in texts.items() if text != source.text}


def _whole(code: str) -> str:
    try:
        cst.parse_expression(code)
    except cst.ParserSyntaxError:
        return f"({code})"
    return code


def _statements(code: str, above: Sequence[cst.EmptyLine]) -> list[cst.BaseStatement]:
    module = cst.parse_module(code.rstrip() + "\n")
    blank = matchers.EmptyLine(comment=None)
    module = cst.ensure_type(
        matchers.replace(module, blank, cst.EmptyLine(indent=False)), cst.Module
    )
    first, *rest = module.body
    return [first.with_changes(leading_lines=[*above, *module.header]), *rest]


def _nodes(edited: Any) -> list[Any]:
    """Returns what an earlier edit has left of a statement."""
    return (
        list(edited)
        if isinstance(edited, cst.FlattenSentinel)
        else [edited] * isinstance(edited, cst.CSTNode)
    )


def _with_import(module: cst.Module, line: str) -> cst.Module:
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
