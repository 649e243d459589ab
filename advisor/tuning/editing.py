"""The user's Python files, with edits that keep their formatting."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any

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

from stoker.advisor.tuning import syntax
from stoker.advisor.tuning.syntax import NodeT, find_all, name_of

Edit = tuple[cst.CSTNode, Callable[[Any], Any]]

_OWN_ATTRIBUTE = matchers.Attribute(matchers.Name("self"))
_BINDING = (cst.BinaryOperation, cst.UnaryOperation, cst.Attribute, cst.Subscript)
_HEADING = re.compile(r"import |from |[ru]?['\"]")


class Source:
    """One Python file, with the edits that have been asked for in it.

    Raises ValueError or cst.ParserSyntaxError for a file that it cannot edit.
    """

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
        changed = node.deep_replace(part, self._expression(part, code))
        return self.code(cst.ensure_type(changed, cst.CSTNode))

    def expression_code(self, node: cst.CSTNode) -> str:
        """Returns an expression's code, in parentheses if its lines need them."""
        return syntax.parenthesized_if_needed(self.code(node))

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
        if node is outer:
            return True
        return node in self._parents and self.is_inside(self._parents[node], outer)

    def is_read(self, node: cst.CSTNode) -> bool:
        """Returns False for a target of an assignment, and for what is no value."""
        is_stored = self._contexts.get(node) in (ExpressionContext.STORE, ExpressionContext.DEL)
        is_name = isinstance(node, cst.Name) and not self.is_variable(node)
        return not (is_stored or is_name or self.enclosing(node, cst.Annotation))

    def is_variable(self, name: cst.Name) -> bool:
        """Returns False for an attribute's name or a keyword."""
        parent = self._parents[name]
        return name not in (getattr(parent, "attr", None), getattr(parent, "keyword", None))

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
        is_wanted = isinstance(block, cst.IndentedBlock) and owner in (None, self._parents[block])
        if is_wanted or isinstance(block, cst.Module):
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
        if parent is None or isinstance(parent, kind):
            return parent
        return self.enclosing(parent, kind)

    def origin(self, given: cst.BaseExpression) -> cst.Param | cst.BaseExpression | None:
        """Returns the one parameter or assignment that gives a name or `self.name` its value."""
        targets: Sequence[cst.CSTNode] = []
        if self.code(given).startswith("self.hparams.") and isinstance(given, cst.Attribute):
            # Lightning keeps the constructor's arguments there.
            parameter = matchers.Param(matchers.Name(given.attr.value))
            targets = matchers.findall(self.enclosing(given, cst.ClassDef) or given, parameter)[:1]
        elif isinstance(given, cst.Name):
            targets = [each.node for each in self.assignments(given.value, given)]
        elif matchers.matches(given, _OWN_ATTRIBUTE):
            owner = self.enclosing(given, cst.ClassDef)
            attributes = find_all(owner, cst.Attribute) if owner else []
            alike = [each for each in attributes if each.deep_equals(given)]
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
        elif isinstance(made, cst.Dict):
            for each in made.elements:
                key = self.code(each.key) if isinstance(each, cst.DictElement) else "**"
                found[key.strip("'\"")] = each.value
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
        parsed = cst.parse_expression(syntax.parenthesized_if_needed(code))
        if not isinstance(parsed, cst.BinaryOperation) or parsed.lpar:
            return parsed
        had_parentheses = getattr(place, "lpar", None)
        if had_parentheses or isinstance(self._parents[place], _BINDING):
            return cst.parse_expression(f"({code})")
        return parsed

    def edit(self, node: cst.CSTNode, change: Callable[[Any], Any]) -> None:
        """Records an edit of a node.

        `change` gets the node with the edits inside it made, and returns what replaces it.
        """
        self._edits.append((node, change))

    def replace_statements(self, statements: Sequence[cst.CSTNode], code: str) -> None:
        """Puts code, or nothing, in their place. The blank lines above them stay."""
        removed = statements[1:] if code else statements
        for statement in removed:
            self.edit(statement, lambda _: cst.RemovalSentinel.REMOVE)
        if code:
            blank = [each for each in statements[0].leading_lines if not each.comment]  # type: ignore[attr-defined]
            self.edit(
                statements[0], lambda _: cst.FlattenSentinel(syntax.parse_statements(code, blank))
            )

    def insert_after(self, statement: cst.CSTNode, code: str, blank_lines: int = 0) -> None:
        added = syntax.parse_statements(code, [cst.EmptyLine(indent=False)] * blank_lines)
        self.edit(
            statement, lambda latest: cst.FlattenSentinel([*syntax.remaining_nodes(latest), *added])
        )

    def define(self, code: str, user: cst.CSTNode, is_method: bool) -> None:
        """Adds a method after the method `user`, or a definition above `user`.

        That is at the top level, unless `user` is a nested function, whose variables it may need.
        """
        if is_method:
            self.insert_after(user, code, blank_lines=1)
            return
        if isinstance(user, cst.FunctionDef) and (outer := self.enclosing(user, cst.FunctionDef)):
            own = self.statement_of(user, outer)
            self.insert_before(own, code)
            self.edit(own, syntax.with_blank_line_before_last)
            return
        top = self.statement_of(user, self.module)
        number = self.module.body.index(cst.ensure_type(top, cst.BaseStatement))
        if not isinstance(top, cst.FunctionDef | cst.ClassDef):  # a script may use it at once
            codes = map(self.statement_code, self.module.body)
            number = len(list(takewhile(_HEADING.match, codes)))
        if number:
            self.insert_after(self.module.body[number - 1], code, blank_lines=2)
        else:
            self.insert_before(self.module.body[0], code)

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
        self._edits.append((call, lambda latest: syntax.with_argument(latest, name, code)))

    def add_entry(self, made: cst.Call | cst.Dict, key: str, code: str) -> None:
        """Adds a key to a dictionary, whether dict() or braces make it."""
        if isinstance(made, cst.Call):
            self.add_argument(made, key, code)
        else:
            self.edit(made, lambda latest: syntax.with_entry(latest, key, code))

    def remove_argument(self, call: cst.Call, name: str) -> None:
        self._edits.append((call, lambda latest: syntax.without_argument(latest, name)))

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
        module = reduce(syntax.with_import, imports, self.module.visit(Editor()))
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
