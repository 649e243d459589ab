"""Finds the files that a job writes while it trains, and the functions that read them.

No trial reaches a late epoch, in which a job may write new labels, so this reads its source.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product, starmap
from posixpath import dirname

# A name with a blank in it, written *, is told from others by its folder.
_FILE_NAME = re.compile(r"(?:[^/\s]*/(?=[^/]*\*))?[^/\s]*\.\w{2,8}$")
_OPTION = re.compile(
    r"(?i)\b(args|cfg|config|opts?|hparams|flags)\.[\w.]*(file|label|csv|json)\w*$"
)
_SAVES = re.compile(r"save(z\w*|txt)?|imwrite|to_(csv|parquet|json|pickle|feather)")
_NAMES_IT_SECOND = re.compile(r"torch\.save|os\.(replace|rename)|shutil\.\w+|\w+\.write_table")
_WRITING_MODE = re.compile(r"[wax][bt]?\+?|r[bt]?\+")
# Frameworks call these from their own training loops.
_HOOK = re.compile(r"on_\w+_(start|begin|end)|\w+_step")

# A variable with the function whose own it is. Globals and attributes have none.
Variable = tuple[ast.FunctionDef | None, str]


class RewrittenFiles:
    def __init__(self, trees: Sequence[ast.Module]) -> None:
        self._nodes = [node for tree in trees for node in ast.walk(tree)]
        self._functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        self._scopes: dict[ast.AST, ast.FunctionDef] = {}
        for node in self._nodes:
            if isinstance(node, ast.FunctionDef):
                self._functions[node.name].append(node)
                self._scopes |= dict.fromkeys(ast.walk(node), node)
            elif isinstance(node, ast.ClassDef):
                methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
                self._functions[node.name] += [each for each in methods if each.name == "__init__"]
        self._values: dict[Variable, list[ast.expr]] = defaultdict(list)
        for variable, value in self._assignments():
            self._values[variable].append(value)
        # The nodes of all the code that runs during training.
        self.training = self._in_training()
        calls = (each for each in self.training if isinstance(each, ast.Call))
        self._written = self._file_names(filter(None, map(_path_written, calls)))
        self._answers: dict[str, bool] = {}

    def are_read_in(self, function: str) -> bool:
        """Returns whether a function of that name, or one that it calls, may read such a file."""
        if function not in self._answers:  # each of a function's many regions asks
            reached = self._with_callees(self._functions[function]) if self._written else []
            pairs = product(self._written, self._file_names(reached))
            self._answers[function] = any(starmap(_may_be_one, pairs))
        return self._answers[function]

    def _assignments(self) -> Iterator[tuple[Variable, ast.expr]]:
        """Yields each value that is given to a variable, to an attribute or to a parameter."""
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    scope = self._scopes.get(node) if isinstance(target, ast.Name) else None
                    yield (scope, _last_name(target)), node.value
            elif isinstance(node, ast.Call):
                for function in self._functions.get(_last_name(node.func), ()):
                    names = [each.arg for each in function.args.args if each.arg != "self"]
                    given = [*zip(names, node.args, strict=False)]
                    given += [(each.arg or "", each.value) for each in node.keywords]
                    yield from (((function, name), value) for name, value in given)

    def _in_training(self) -> list[ast.AST]:
        """Returns all that runs inside a loop with a backward pass, or in a framework's hook."""
        calls = {name: _called(each) for name, each in self._functions.items()}
        trainers = {"backward"}
        while more := {name for name in calls if calls[name] & trainers} - trainers:
            trainers |= more
        loops = [each for each in self._nodes if isinstance(each, ast.For | ast.While)]
        hooks = [f for name, each in self._functions.items() if _HOOK.fullmatch(name) for f in each]
        return self._with_callees([*(each for each in loops if _called([each]) & trainers), *hooks])

    def _with_callees(self, roots: Sequence[ast.AST]) -> list[ast.AST]:
        found, seen = [node for root in roots for node in ast.walk(root)], set()
        for node in found:  # it grows meanwhile
            if isinstance(node, ast.Call) and (name := _last_name(node.func)) not in seen:
                seen.add(name)
                found += [n for each in self._functions.get(name, ()) for n in ast.walk(each)]
        return found

    def _file_names(self, roots: Iterable[ast.AST]) -> set[str]:
        """Returns the file names that the code is built from, and options such as `args.labels`."""
        found: set[str] = set()
        waiting, seen = list(roots), set()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            waiting += ast.iter_child_nodes(node)
            if isinstance(node, ast.JoinedStr | ast.Constant):
                parts = getattr(node, "values", [node])
                seen.update(each for each in parts if isinstance(each, ast.Constant))
                found.update(_FILE_NAME.findall("".join(map(_text, parts))))
            elif name := _last_name(node):
                scope = self._scopes.get(node) if isinstance(node, ast.Name) else None
                waiting += self._values.get((scope, name)) or self._values.get((None, name), [])
                if isinstance(node, ast.Attribute) and _OPTION.search(ast.unparse(node)):
                    found.add(name)
        return found


def _may_be_one(written: str, read: str) -> bool:
    is_alike = fnmatchcase(written, read) or fnmatchcase(read, written)
    return is_alike and dirname(written) == dirname(read)


def _text(part: ast.expr) -> str:
    return part.value if isinstance(part, ast.Constant) and isinstance(part.value, str) else "*"


def _called(roots: Sequence[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {_last_name(each.func) for each in nodes if isinstance(each, ast.Call)}


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _path_written(call: ast.Call) -> ast.expr | None:
    name, given = _last_name(call.func), [*call.args, *(each.value for each in call.keywords)]
    modes = (str(each.value) for each in given if isinstance(each, ast.Constant))
    if _NAMES_IT_SECOND.fullmatch(ast.unparse(call.func)):
        return next(iter(given[1:]), None)
    if name in ("write_text", "write_bytes"):
        return call.func
    if name in ("open", "File") and any(map(_WRITING_MODE.fullmatch, modes)):
        return call
    return next(iter(given), None) if _SAVES.fullmatch(name) else None
