"""The pieces of a function whose result could be kept: an expression, or a run of statements."""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.study import LEAST_SHARE, Site, Study
from stoker.advisor.tuning.syntax import find_all, statements_inside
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
    # Set where it is an expression that reads what this block opens, and takes the opening along.
    opening: cst.With | None = None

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
    def stored_bytes(self) -> int:
        return sum(value.stored_bytes for value in self.outputs.values())

    @property
    def calls(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The digests of each watched call's inputs and outputs."""
        count = min(len(value.digests) for value in (*self.inputs.values(), *self.outputs.values()))
        return [(_digests(self.inputs, n), _digests(self.outputs, n)) for n in range(count)]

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
            parameter = cst.Name(next(iter(self.inputs)))
            node = cst.ensure_type(node.deep_replace(self.argument, parameter), cst.Call)
        code = f"return {self.source.expression_code(node)}"
        if self.opening:
            return self.source.indented(f"with {self.source.code(self.opening.items[0])}:", code)
        return code

    def arguments(self) -> list[str]:
        """Returns what to pass to that function, without `self`."""
        given = [name for name in self.inputs if name != "self"]
        return [self.source.code(self.argument)] if self.argument else given

    def replace(self, call: str) -> None:
        if "" in self.outputs:
            self.source.replace(self.nodes[0], call)
        else:
            self.source.replace_statements(self.nodes, f"{', '.join(self.outputs)} = {call}")
        if self.opening:
            handle = self.source.variable_for(self.opening.items[0].item)
            uses = [n for n in find_all(self.opening.body, cst.Name) if n.value == handle]
            if all(self.source.is_inside(each, self.nodes[0]) for each in uses):
                self.source.edit(self.opening, statements_inside)


def _digests(values: dict[str, Value], call: int) -> tuple[int, ...]:
    return tuple(value.digests[call] for value in values.values())


@functools.lru_cache(maxsize=1)
def regions(study: Study) -> Sequence[Region]:
    """Returns every region that could be moved into a function of its own, and might pay."""
    found: list[Region] = []
    blocks = {}
    for site in study.sites:
        if not (function := site.function):
            continue
        if not isinstance(site.node, cst.BaseExpression):
            blocks[site.source.parent(site.node)] = site.source, function
        # A handle may be quick to open, and slow on its first use.
        elif site.facts.share >= LEAST_SHARE or (site.result and site.result.can_close):
            found += _of_expression(study, site, function)
    for block, (source, function) in blocks.items():
        for sites in _costly_runs(study, _first_statements(source, block)):
            if region := _of_statements(study, sites, function):
                found.append(region)
    return tuple(found)


def regions_at(study: Study, site: Site) -> list[Region]:
    """Returns the regions that consist of this one site, however little time it takes."""
    if not (function := site.function):
        return []
    if isinstance(site.node, cst.BaseExpression):
        return list(_of_expression(study, site, function))
    if site.node not in _first_statements(site.source, site.source.parent(site.node)):
        return []
    region = _of_statements(study, [site], function)
    return [region] if region else []


def _first_statements(source: Source, block: cst.CSTNode) -> list[cst.CSTNode]:
    return source.statements_of(cst.ensure_type(block, cst.IndentedBlock))[:_MAX_STATEMENTS]


def _costly_runs(study: Study, statements: Sequence[cst.CSTNode]) -> Iterator[list[Site]]:
    """Yields each run of watched statements that takes at least LEAST_SHARE of the time."""
    watched = [study.site(each) for each in statements]
    for start, end in combinations(range(len(watched) + 1), 2):
        sites = [site for site in watched[start:end] if site]
        if len(sites) == end - start and sum(site.facts.share for site in sites) >= LEAST_SHARE:
            yield sites


def _of_expression(study: Study, site: Site, function: cst.FunctionDef) -> Iterator[Region]:
    source, node = site.source, site.node
    if not site.result or site.result.kind == "builtins.NoneType" or _jumps(source, [node]):
        return
    own = names.own_names(source, function)
    if own.intersection(names.names_read(source, [node])) <= site.facts.inputs.keys():
        yield Region([site], function, site.facts.inputs, site.facts.outputs)
        yield from _with_opening(study, site, function)
    if not (isinstance(node, cst.Call) and node.args):
        return
    argument = node.args[0].value
    first = study.site(argument)
    if not (first and first.result) or first.facts.draws or isinstance(argument, cst.Name):
        return
    rest = [node.func, *(each.value for each in node.args[1:])]
    if own.isdisjoint(names.names_read(source, rest)):
        is_path = "Path" in first.result.kind or first.result.kind == "builtins.str"
        inputs = {"path" if is_path else "key": first.result}
        yield Region([site], function, inputs, site.facts.outputs, argument)


def _with_opening(study: Study, site: Site, function: cst.FunctionDef) -> Iterator[Region]:
    """Yields the expression with the `with` that opens its file, as in `json.load(file)[index]`."""
    source = site.source
    block, statement = source.enclosing(site.node, cst.With), source.parent(site.node)
    if not (block and len(block.items) == 1 and (opened := study.site(block))):
        return
    header = block.items[0].item
    handle = source.variable_for(header)
    is_once = abs(opened.facts.calls - site.facts.calls) <= 1
    # A result that goes unused shows a call that is made for its effect, such as a write.
    if handle in site.facts.inputs and is_once and not isinstance(statement, cst.Expr):
        read = names.names_read(source, [header])
        inputs = {name: value for name, value in opened.facts.inputs.items() if name in read}
        inputs |= {name: value for name, value in site.facts.inputs.items() if name != handle}
        yield Region([site], function, inputs, site.facts.outputs, opening=block)


def _jumps(source: Source, nodes: Sequence[cst.CSTNode]) -> bool:
    return any(isinstance(each, _JUMPS) for each in names.walk(source, nodes))


def _of_statements(study: Study, sites: list[Site], function: cst.FunctionDef) -> Region | None:
    source, nodes = sites[0].source, [site.node for site in sites]
    if nodes == source.statements_of(function):
        returns = [study.site(each.value) for each in find_all(function, cst.Return)]
        result = returns[0].result if len(returns) == 1 and returns[0] else None
        if result and result.kind != "builtins.NoneType":
            return Region(sites, function, sites[0].facts.inputs, {"": result}, is_whole=True)
    if _jumps(source, nodes):
        return None
    inside = {each for node in nodes for each in find_all(node, cst.Name)}
    variables = filter(source.is_variable, find_all(function, cst.Name))
    outside = [each for each in variables if each not in inside]
    earlier = {each.value for each in outside if source.line(each) < source.line(nodes[0])}
    earlier_locals = earlier & names.own_names(source, function)
    inputs: dict[str, Value] = {}
    outputs: dict[str, Value] = {}
    surely_set: set[str] = set()
    for site in sites:
        written = names.names_set(source, [site.node])
        sure = names.surely_set(source, [site.node])
        needed = {*names.names_read(source, [site.node]), *set(written).difference(sure)}
        for name in sorted((needed & earlier_locals) - surely_set - inputs.keys()):
            if name not in site.facts.inputs:
                return None
            inputs[name] = site.facts.inputs[name]
        surely_set.update(sure)
        outputs |= site.facts.outputs
    used = {each.value for each in outside}.intersection(names.names_set(source, nodes))
    if not used or not used <= outputs.keys() & {*surely_set, *inputs}:
        return None
    used_outputs = {name: value for name, value in outputs.items() if name in used}
    return Region(sites, function, inputs, used_outputs)


def may_go_stale(study: Study, region: Region, before: Sequence[cst.CSTNode] = ()) -> bool:
    """Returns whether the source shows a side effect, or a result that could change later.

    `before` are statements whose results the region's own depends on.
    """
    if study.rewritten_files.are_read_in(region.function.name.value):
        return True
    source = region.source
    header = [region.opening.items[0].item] if region.opening else []
    nodes = names.walk(source, [*before, *header, *region.nodes])
    found = names.with_callees(nodes, study.sources.opened)
    local = {n.id for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local |= {each.arg for each in found if isinstance(each, ast.arg)} - {"self"}
    modules = names.imported_names(names.walk(source, [source.module]))
    changed = names.changed_variables(found) - local - modules - {""}
    variables = {n.id for n in found if isinstance(n, ast.Name)}
    read = {f".{n.attr}" for n in found if isinstance(n, ast.Attribute)}
    read |= variables - local - names.own_names(source, region.function)
    read |= {f".{key}" for key in names.keys_read(found, local)}
    sets_globals = any(isinstance(n, ast.Global | ast.Nonlocal) for n in found)
    is_unsteady = any(_UNSTEADY.fullmatch(name.lstrip(".")) for name in read)
    changed |= read & names.changed_around(source, region.function)
    if changed or sets_globals or is_unsteady:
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
    classes = _all_classes(study)
    defined = {each.name for each in classes}
    lineages = [{each.name, *names.base_names(each)} for each in classes]
    for lineage in [*lineages, *lineages]:  # twice, as a relative may be defined further up
        if lineage & family:
            family |= lineage & defined
    return [c for c in classes if c.name in family or any(f".{m}" in read for m in _methods(c))]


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
