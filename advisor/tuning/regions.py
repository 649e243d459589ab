"""The pieces of a function whose result could be kept: an expression, or a run of statements."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.study import Site, Study
from stoker.advisor.tuning.syntax import find_all
from stoker.tools.evidence.step_logs import Value

_JUMPS = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Break, ast.Continue, ast.NamedExpr)
# Chance and time, from sources that no launch can watch.
_UNSTEADY = re.compile(r"_?(\w*rng|rand\w*|generator|urandom|uuid\d|now|time_ns|environ|getenv)")
_MAX_STATEMENTS = 30


@dataclass(frozen=True)
class Region:
    sites: Sequence[Site]
    function: cst.FunctionDef
    # The local variables that it needs, and those that it leaves. An expression leaves "".
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    # Set where it is a call whose first argument is its one input.
    argument: cst.BaseExpression | None = None
    # It is all of its function, the return included.
    is_whole: bool = False

    @property
    def source(self) -> Source:
        return self.sites[0].source

    @property
    def nodes(self) -> list[cst.CSTNode]:
        return [site.node for site in self.sites]

    @property
    def share(self) -> float:
        return min(sum(site.facts.share for site in self.sites), 1)

    @property
    def quoted(self) -> str:
        costliest = max(self.sites, key=lambda site: site.facts.share)
        return f"`{self.function.name.value}`" if self.is_whole else costliest.quoted

    @property
    def size_bytes(self) -> int:
        return sum(value.size_bytes for value in self.outputs.values())

    @property
    def calls(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The digests of each watched call's inputs and outputs."""
        count = min(len(value.digests) for value in (*self.inputs.values(), *self.outputs.values()))
        return [
            (
                tuple(v.digests[n] for v in self.inputs.values()),
                tuple(v.digests[n] for v in self.outputs.values()),
            )
            for n in range(count)
        ]

    @property
    def distinct_inputs(self) -> int:
        return len({given for given, _ in self.calls})

    @property
    def is_repeatable(self) -> bool:
        """Whether it drew no random numbers, and equal inputs gave equal outputs."""
        has_drawn = any(site.facts.draws for site in self.sites)
        return not has_drawn and len(set(self.calls)) == self.distinct_inputs

    @property
    def has_plain_inputs(self) -> bool:
        return all(value.is_plain for name, value in self.inputs.items() if name != "self")

    def body(self) -> str:
        """Returns the region as the body of a function that returns what it leaves."""
        if "" not in self.outputs:
            return f"{self.source.statements_code(self.nodes)}return {', '.join(self.outputs)}"
        node = self.nodes[0]
        if self.argument:
            node = cst.ensure_type(
                node.deep_replace(self.argument, cst.Name(next(iter(self.inputs)))), cst.Call
            )
        return f"return {self.source.expression_code(node)}"

    def arguments(self) -> list[str]:
        """Returns what to pass to that function, without `self`."""
        given = [name for name in self.inputs if name != "self"]
        return [self.source.code(self.argument)] if self.argument else given

    def replace(self, call: str) -> None:
        if "" in self.outputs:
            self.source.replace(self.nodes[0], call)
        else:
            self.source.replace_statements(self.nodes, f"{', '.join(self.outputs)} = {call}")


def regions(study: Study) -> Iterator[Region]:
    """Yields every region that could be moved into a function of its own."""
    blocks = {}
    for site in study.sites:
        function = site.function
        if function is None or site.source.enclosing(function, cst.FunctionDef):
            continue
        if not isinstance(site.node, cst.BaseExpression):
            blocks[site.source.parent(site.node)] = site.source, function
        elif site.result and site.result.kind != "builtins.NoneType":
            yield from _of_expression(study, site, function)
    for block, (source, function) in blocks.items():
        statements = source.statements_of(cst.ensure_type(block, cst.IndentedBlock))[
            :_MAX_STATEMENTS
        ]
        for start, end in combinations(range(len(statements) + 1), 2):
            sites = list(filter(None, map(study.site, statements[start:end])))
            if len(sites) == end - start and (found := _of_statements(study, sites, function)):
                yield found


def _of_expression(study: Study, site: Site, function: cst.FunctionDef) -> Iterator[Region]:
    source, node, own = site.source, site.node, names.own_names(site.source, function)
    if any(isinstance(each, _JUMPS) for each in names.walk(source, [node])):
        return
    if own.intersection(names.names_read(source, [node])) <= site.facts.inputs.keys():
        yield Region([site], function, site.facts.inputs, site.facts.outputs)
    first = study.site(node.args[0].value) if isinstance(node, cst.Call) and node.args else None
    if isinstance(node, cst.Call) and first and first.result and not first.facts.draws:
        rest = [node.func, *(each.value for each in node.args[1:])]
        if own.isdisjoint(names.names_read(source, rest)) and not isinstance(first.node, cst.Name):
            name = (
                "path"
                if "Path" in first.result.kind or first.result.kind == "builtins.str"
                else "key"
            )
            yield Region(
                [site], function, {name: first.result}, site.facts.outputs, node.args[0].value
            )


def _of_statements(study: Study, sites: list[Site], function: cst.FunctionDef) -> Region | None:
    source, nodes = sites[0].source, [site.node for site in sites]
    if nodes == source.statements_of(function):
        returns = [study.site(each.value) for each in find_all(function, cst.Return)]
        result = returns[0].result if len(returns) == 1 and returns[0] else None
        if result and result.kind != "builtins.NoneType":
            return Region(sites, function, sites[0].facts.inputs, {"": result}, is_whole=True)
    if any(isinstance(each, _JUMPS) for each in names.walk(source, nodes)):
        return None
    inside = {each for node in nodes for each in find_all(node, cst.Name)}
    outside = [
        each
        for each in find_all(function, cst.Name)
        if each not in inside and source.is_variable(each)
    ]
    earlier = {each.value for each in outside if source.line(each) < source.line(nodes[0])}
    inputs: dict[str, Value] = {}
    outputs: dict[str, Value] = {}
    surely_set: set[str] = set()
    for site in sites:
        written = names.names_set(source, [site.node])
        sure = names.surely_set(source, [site.node])
        needed = {*names.names_read(source, [site.node]), *set(written).difference(sure)}
        for name in sorted(
            (needed & earlier & names.own_names(source, function)) - surely_set - inputs.keys()
        ):
            if name not in site.facts.inputs:
                return None
            inputs[name] = site.facts.inputs[name]
        surely_set.update(sure)
        outputs |= site.facts.outputs
    used = {each.value for each in outside}.intersection(names.names_set(source, nodes))
    if not used or not used <= outputs.keys() & {*surely_set, *inputs}:
        return None
    return Region(
        sites, function, inputs, {name: outputs[name] for name in outputs if name in used}
    )


def may_go_stale(study: Study, region: Region, before: Sequence[cst.CSTNode] = ()) -> bool:
    """Returns whether the source shows a side effect, or a result that could change later.

    `before` are statements whose results the region's own depends on.
    """
    source = region.source
    found = names.with_callees(names.walk(source, [*before, *region.nodes]), study.sources.opened)
    local = {n.id for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local |= {each.arg for each in found if isinstance(each, ast.arg)} - {"self"}
    modules = names.imported_names(names.walk(source, [source.module]))
    changed = set(map(names.root_of, names.changed_in_place(found))) - local - modules - {""}
    read = {f".{n.attr}" for n in found if isinstance(n, ast.Attribute)}
    read |= (
        {n.id for n in found if isinstance(n, ast.Name)}
        - local
        - names.own_names(source, region.function)
    )
    if (
        changed
        or any(isinstance(n, ast.Global) for n in found)
        or any(_UNSTEADY.fullmatch(name.lstrip(".")) for name in read)
    ):
        return True
    classes = _classes_reached(study, region, read)
    if any(_is_opaque(n.func, local, classes) for n in found if isinstance(n, ast.Call)):
        # As self.transform(x) does, it may run any method of its class, or any transform.
        classes += [each for each in _all_classes(study) if "__call__" in _methods(each)]
        inside = (n for each in classes for n in ast.walk(each) if isinstance(n, ast.Attribute))
        read |= {f".{n.attr}" for n in inside if names.root_of(n) == "self"}
    return any(
        name in read and (owner is None or owner in classes) for owner, name in study.late_changes
    )


def _all_classes(study: Study) -> list[ast.ClassDef]:
    return [each for tree in study.project for each in tree.body if isinstance(each, ast.ClassDef)]


def _methods(owner: ast.ClassDef) -> set[str]:
    return {each.name for each in owner.body if isinstance(each, ast.FunctionDef)}


def _classes_reached(study: Study, region: Region, read: set[str]) -> list[ast.ClassDef]:
    """Returns the region's class with its relatives, and the classes whose methods it names."""
    owner = region.source.enclosing(region.function, cst.ClassDef)
    family = {owner.name.value} if owner else set()
    lineages = [
        {c.name, *(ast.unparse(base).rpartition(".")[2] for base in c.bases)}
        for c in _all_classes(study)
    ]
    own = {each.name for each in _all_classes(study)}
    for lineage in lineages * 2:
        family |= lineage & own if lineage & family else set()
    return [
        c
        for c in _all_classes(study)
        if c.name in family or any(f".{m}" in read for m in _methods(c))
    ]


def _is_opaque(called: ast.expr, local: set[str], classes: Sequence[ast.ClassDef]) -> bool:
    """Returns whether the code calls an object that the source does not name."""
    if isinstance(called, ast.Attribute):
        is_own = isinstance(called.value, ast.Name) and called.value.id == "self"
        return is_own and not any(called.attr in _methods(each) for each in classes)
    return not isinstance(called, ast.Name) or called.id in local


def best_of(found: Sequence[Region], worth: Sequence[float]) -> Region:
    """Returns the smallest change among the regions that are worth nearly the most."""
    near = [each for each, value in zip(found, worth, strict=True) if value >= 0.9 * max(worth)]
    return min(near, key=lambda each: (not each.is_whole, len(each.body())))
