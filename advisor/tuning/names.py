"""Which variables a piece of the user's code reads, sets and changes in place."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import libcst as cst

from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.syntax import find_all

_IN_PLACE = re.compile(
    r"append|extend|insert|pop\w*|remove|clear|update|add|sort|reverse|shuffle|fill|put|paste"
    r"|setdefault|thumbnail|\w*[a-z]_"
)


def walk(source: Source, nodes: Sequence[cst.CSTNode]) -> Iterator[ast.AST]:
    for node in nodes:
        code = source.code(node)
        yield from _parsed(f"({code})" if isinstance(node, cst.BaseExpression) else code)


@functools.lru_cache(maxsize=4096)
def _parsed(code: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(code)))


def names_set(source: Source, nodes: Sequence[cst.CSTNode]) -> list[str]:
    """Returns the variables that the code binds, without those of its comprehensions."""
    found = list(walk(source, nodes))
    targets = [each.target for each in found if isinstance(each, ast.comprehension)]
    inner = {n for target in targets for n in ast.walk(target)}
    variables = [n for n in found if isinstance(n, ast.Name) and n not in inner]
    names = [n.id for n in variables if isinstance(n.ctx, ast.Store)]
    names += [(n.asname or n.name).partition(".")[0] for n in found if isinstance(n, ast.alias)]
    names += [n.name for n in found if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return list(dict.fromkeys(names))


def names_read(source: Source, nodes: Sequence[cst.CSTNode]) -> list[str]:
    """Returns the variables whose values the code needs, without its loops' and `with`s' own."""
    found = list(walk(source, nodes))
    targets = [each.target for each in found if isinstance(each, ast.For | ast.comprehension)]
    targets += [n.optional_vars for n in found if isinstance(n, ast.withitem) and n.optional_vars]
    own = {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
    own |= {each.arg for n in found if isinstance(n, ast.Lambda) for each in n.args.args}
    names = [n for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    updated = [n.target for n in found if isinstance(n, ast.AugAssign)]
    names += [n for n in updated if isinstance(n, ast.Name)]
    return list(dict.fromkeys(n.id for n in names if n.id not in own))


def own_names(source: Source, function: cst.FunctionDef) -> set[str]:
    """Returns the function's parameters and local variables, with its comprehensions'."""
    parameters = {each.name.value for each in find_all(function, cst.Param)}
    found = _stored(walk(source, [function]))
    return parameters | found | set(names_set(source, source.statements_of(function)))


def changed_in_place(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yields each expression whose value the code changes, as `a.b` in `a.b[0] = 1`."""
    for node in nodes:
        match node:
            case (
                ast.Subscript(value=value, ctx=ast.Store() | ast.Del())
                | ast.AugAssign(target=value)
            ):
                yield value
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield node
            case ast.Call(func=ast.Attribute(value=value, attr=name)) if _IN_PLACE.fullmatch(name):
                yield value
                if name == "shuffle":
                    yield from node.args[:1]
            case ast.keyword(arg="out", value=value):
                yield value


def changed_variables(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the variables whose values the code changes, as `a` in `a.b[0] = 1`."""
    return {root_of(each) for each in changed_in_place(nodes)}


def changed_around(source: Source, function: cst.FunctionDef) -> set[str]:
    """Returns the variables of the functions around this one that may change once it is defined."""
    if not (outer := source.enclosing(function, cst.FunctionDef)):
        return set()
    nodes = list(walk(source, [outer]))
    loops = [n for each in nodes if isinstance(each, ast.For | ast.While) for n in ast.walk(each)]
    statements = source.statements_of(outer)
    position = statements.index(source.statement_of(function, outer))
    set_later = set(names_set(source, statements[position + 1 :]))
    shared = {name for each in nodes if isinstance(each, ast.Nonlocal) for name in each.names}
    changed = (changed_variables(nodes) - {"self"}) | _stored(loops) | set_later | shared
    return changed | changed_around(source, outer)


def base_names(owner: ast.ClassDef) -> list[str]:
    """Returns the names of a class's bases, without their modules."""
    return [ast.unparse(base).rpartition(".")[2] for base in owner.bases]


def root_of(node: ast.AST) -> str:
    """Returns `a` for `a.b[0].c`, and "" where no variable stands at the start."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def with_callees(nodes: Iterable[ast.AST], sources: Sequence[Source]) -> list[ast.AST]:
    """Returns the nodes, and those of every function in these files that they may call."""
    everything = (n for source in sources for n in _parsed(source.text.removeprefix("\ufeff")))
    functions = [n for n in everything if isinstance(n, ast.FunctionDef)]
    found, seen = list(nodes), set()
    for node in found:  # it grows meanwhile
        name = _named_by(node)
        if name not in seen:
            seen.add(name)
            found += [n for each in functions if each.name == name for n in ast.walk(each)]
    return found


def _named_by(node: ast.AST) -> str:
    """Returns `c` for `c` and for `a.b.c`, and "" for any other node."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def surely_set(source: Source, statements: Sequence[cst.CSTNode]) -> list[str]:
    """Returns the variables that the statements set whichever branch they take."""
    simple = [each for each in statements if isinstance(each, cst.SimpleStatementLine)]
    blocks = [each for each in statements if isinstance(each, cst.With)]
    inner = [surely_set(source, source.statements_of(each)) for each in blocks]
    return names_set(source, simple) + [name for each in inner for name in each]


def keys_read(nodes: Iterable[ast.AST], local: set[str]) -> Iterator[str]:
    """Yields each key or attribute that is read by its name as text, unless from a local value."""
    for node in nodes:
        match node:
            case (
                ast.Subscript(value=owner, slice=ast.Constant(str(key)))
                | ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str(key)), *_])
                | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(key)), *_])
            ) if root_of(owner) not in local:
                yield key


def keys_set(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yields each key or attribute that is given a new value by its name as text."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Subscript(slice=ast.Constant(str(key)))], value):
                # A batch's field is often replaced by its own copy on the device.
                if not (key in keys_read(ast.walk(value), set()) and isinstance(value, ast.Call)):
                    yield key
            case ast.AugAssign(ast.Subscript(slice=ast.Constant(str(key)))):
                yield key
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(key)), *_]):
                yield key
            case ast.Call(ast.Attribute(attr="update"), keywords=keywords):
                yield from (each.arg for each in keywords if each.arg)


def imported_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the names that `import` gives to modules."""
    imports = (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names)
    return {(alias.asname or alias.name).partition(".")[0] for alias in imports}


def late_changes(tree: ast.Module) -> Iterator[tuple[ast.ClassDef | None, str]]:
    """Yields each ".attribute" and global that the file may change after it is first set.

    One that is written through `self` comes with its class.
    """
    modules = imported_names(ast.walk(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            yield from ((None, name) for name in node.names)
    for top in tree.body:
        owner = top if isinstance(top, ast.ClassDef) else None
        for part in owner.body if owner else [top]:
            yield from _late_changes_in(part, owner, modules)


def _late_changes_in(
    part: ast.stmt, owner: ast.ClassDef | None, modules: set[str]
) -> Iterator[tuple[ast.ClassDef | None, str]]:
    nodes = list(ast.walk(part))
    own: set[str] = set()
    if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef):
        own = _stored(nodes) | {each.arg for each in nodes if isinstance(each, ast.arg)}
    else:
        loops = (each for each in nodes if isinstance(each, ast.For | ast.While))
        yield from ((None, name) for loop in loops for name in _stored(ast.walk(loop)))
    is_constructor = getattr(part, "name", "").endswith("init__")
    for value in changed_in_place(nodes):
        while isinstance(value, ast.Subscript):
            value = value.value
        root = root_of(value)
        is_stored = isinstance(getattr(value, "ctx", None), ast.Store)
        is_tensor_data = root != "self" and getattr(value, "attr", "") == "data"
        # np.append() changes nothing, sys.path is no data, and weight.data is a tensor's.
        if not is_stored and (root in modules or is_tensor_data):
            continue
        if isinstance(value, ast.Attribute) and not (root == "self" and is_constructor):
            yield owner if root == "self" else None, f".{value.attr}"
        elif root not in own:
            yield None, root


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
