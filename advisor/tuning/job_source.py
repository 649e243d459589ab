"""A job's source files, and which expressions in them stand for what its workers read."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from stoker.tools.evidence.trials import SharedState

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
NodeT = TypeVar("NodeT", bound=ast.AST)

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.NamedExpr)
# These leave their arguments alone, but may return them or their parts.
PASSES_ON = re.compile(
    r"enumerate|zip|iter|next|list|tuple|dict|sorted|reversed|vars|getattr|get|items|values|tqdm"
    r"|Subset|ConcatDataset|view|numpy|asarray|as_tensor|from_numpy|detach|cpu"
)


class JobSource:
    """The job's parsed files, with the names that stand for what its workers read.

    Raises OSError, SyntaxError or ValueError if one of the files cannot be read.
    """

    def __init__(self, state: SharedState, changed: Mapping[Path, bytes | None]) -> None:
        self._state = state
        self._files = {
            ast.parse(changed.get(Path(file).resolve()) or Path(file).read_bytes()): file
            for file in state.files
        }
        self._nodes = [node for tree in self._files for node in ast.walk(tree)]
        self._parents = {part: node for node in self._nodes for part in ast.iter_child_nodes(node)}
        self._defined: dict[str, list[ast.FunctionDef]] = {}
        for node in self._nodes:
            if isinstance(node, ast.FunctionDef):
                owner = self._class_of(node) if node.name.endswith("init__") else None
                self._defined.setdefault(owner or node.name, []).append(node)
        for node in self._nodes:
            if isinstance(node, ast.alias) and node.asname and node.name in self._defined:
                self._defined.setdefault(node.asname, []).extend(self._defined[node.name])
        self._locals: dict[ast.AST, set[str]] = {}
        self._variables = set(state.variables)
        self._attributes = {*state.attributes} - {""}
        self._outer_attributes = set(state.outer_attributes)
        if {"environ", "getenv"} & {*state.free_names, *state.read_names}:
            self._attributes.add("environ")
        known = None
        while known != (known := len(self._variables) + len(self._outer_attributes)):
            for node in self._nodes:
                self._follow_alias(node)

    def _is_shared(self, node: ast.AST | None) -> bool:
        """Whether the value may be, or hold, something that the workers read."""
        match node:
            case ast.Name(id=name) if name in ("self", "cls") or self._is_receiver(node):
                method = [node, *self._outer(node, ast.FunctionDef)][-1]
                is_new = getattr(method, "name", "").endswith("init__")
                return self._class_of(method) in self._state.classes and not is_new
            case ast.Name(id=name):
                return (self._scope(node), name) in self._variables
            case ast.Attribute() | ast.Subscript():
                name = last_name(node)
                if self._is_shared(node.value):
                    return name not in ("shape", *self._state.constants) or not name
                if ("return", name) in self._variables:  # a property
                    return True
                if last_name(node.value) == "self":
                    return name in self._outer_attributes
                # Tensors have these too, so the next name must be the data set's.
                known = (*self._state.read_names, *self._state.functions)
                next_name = last_name(self._parents[node])
                is_tensor = name in ("data", "weight") and next_name not in known
                return name in self._attributes and not is_tensor
            case ast.Call(func=function) if PASSES_ON.fullmatch(last_name(function)):
                return any(map(self._is_shared, [getattr(function, "value", None), *node.args]))
            case ast.Call(func=ast.Name(id="type"), args=[value]):
                return self._is_shared(value)
            case ast.Call(func=function):
                called = last_name(function)
                return called == "globals" or ("return", called) in self._variables
            case ast.List() | ast.Tuple() | ast.Dict() | ast.IfExp() | ast.BoolOp() | ast.Starred():
                return any(map(self._is_shared, ast.iter_child_nodes(node)))
        return False

    def _is_receiver(self, name: ast.Name) -> bool:
        """Whether it is a method's `self` under another name."""
        return any(
            self._class_of(method) and [name.id] == [each.arg for each in method.args.args[:1]]
            for method in self._outer(name, ast.FunctionDef)[:1]
            if "staticmethod" not in map(last_name, method.decorator_list)
        )

    def _follow_alias(self, node: ast.AST) -> None:
        """Notes the names that an assignment, a loop, a call or a return gives to shared values."""
        targets: list[ast.AST] = []
        if isinstance(node, _ASSIGNMENTS) and self._is_shared(node.value):
            targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        elif isinstance(node, ast.For | ast.comprehension) and self._is_shared(node.iter):
            targets = [node.target]
        elif isinstance(node, ast.Return) and self._is_shared(node.value):
            self._variables |= {("return", f.name) for f in self._outer(node, ast.FunctionDef)[:1]}
        for target in (each for top in targets for each in getattr(top, "elts", [top])):
            if isinstance(target, ast.Name):
                self._variables.add((self._scope(target), target.id))
            elif isinstance(target, ast.Attribute):
                self._attributes.add(target.attr)
                self._outer_attributes.add(target.attr)
        if isinstance(node, ast.FunctionDef) and any(map(self._is_shared, node.args.defaults)):
            self._share_parameters(node)
        if isinstance(node, ast.FunctionDef) and node.name in self._state.functions:
            # A cached function hands everyone the object that the workers got.
            decorators = [last_name(getattr(each, "func", each)) for each in node.decorator_list]
            self._variables |= {("return", node.name) for name in decorators if "cache" in name}
        if isinstance(node, ast.Call):
            self._follow_call(node)

    def _follow_call(self, call: ast.Call) -> None:
        """Notes the parameters that a call gives shared values to."""
        values = [*call.args, *(each.value for each in call.keywords)]
        passes_shared = any(map(self._is_shared, values))
        keywords = [(each.arg or "", each.value) for each in call.keywords]
        for function in self._functions(call.func):
            names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
            given = [*zip(names, call.args, strict=False), *keywords]
            shared = [name for name, value in given if self._is_shared(value)]
            if passes_shared:
                shared += [each.arg for each in (function.args.vararg, function.args.kwarg) if each]
            self._variables |= {(function.name, name) for name in shared}
        # As partial() and Thread() do, a call may pass its arguments on to a function.
        if passes_shared and not last_name(call.func).endswith("Loader"):
            for value in values:
                for function in self._functions(value):
                    self._share_parameters(function)

    def _share_parameters(self, function: ast.FunctionDef) -> None:
        self._variables |= {(function.name, each.arg) for each in function.args.args}

    def _functions(self, node: ast.AST) -> list[ast.FunctionDef]:
        """Returns the user's functions that a name or an attribute may stand for."""
        name = last_name(node)
        found = self._defined.get(name, [])
        holder = getattr(node, "value", None)
        is_module = any(Path(file).stem == last_name(holder) for file in self._state.files)
        wants_method = isinstance(node, ast.Attribute) and not is_module
        return [f for f in found if wants_method == bool(self._class_of(f) and f.name == name)]

    def _scope(self, name: ast.Name) -> str:
        """Returns the name of the function that holds this variable, or "" for a global."""
        for function in self._outer(name, ast.FunctionDef):
            if function not in self._locals:
                nodes = list(own_nodes(function))
                stored = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
                names = {*map(last_name, stored), *(n.arg for n in nodes if isinstance(n, ast.arg))}
                outer = (n.names for n in nodes if isinstance(n, ast.Global | ast.Nonlocal))
                self._locals[function] = names.difference(*outer)
            if name.id in self._locals[function]:
                return str(function.name)
        return ""

    def _class_of(self, function: ast.AST) -> str | None:
        parent = self._parents.get(function)
        return parent.name if isinstance(parent, ast.ClassDef) else None

    def _outer(self, node: ast.AST, kind: type[NodeT]) -> list[NodeT]:
        """Returns the nodes of that kind around it, innermost first."""
        parent = self._parents.get(node)
        found = [parent] if isinstance(parent, kind) else []
        return found + self._outer(parent, kind) if parent else []


def own_nodes(root: ast.AST) -> Iterator[ast.AST]:
    """Yields what is below a node, without going into the functions and classes defined there."""
    for node in ast.iter_child_nodes(root):
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            yield from own_nodes(node)


def last_name(node: ast.AST | None) -> str:
    """Returns the last name in `a`, `x.a` or `x["a"]`, and "" for anything else."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""
