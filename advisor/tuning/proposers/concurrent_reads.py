"""Makes a batch's slow reads at once on threads, and its random draws afterwards, in order."""

import ast
from collections.abc import Iterator
from itertools import takewhile

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import Site, Study
from stoker.advisor.tuning.syntax import find_all

_LEAST_WAITING_SHARE = 0.2
_THREADS = 16
_IMPORT = "from concurrent.futures import ThreadPoolExecutor"
_RISK = (
    f"The storage gets up to {_THREADS} requests at once from each process, whose client must be "
    "safe for threads."
)
_ALL_ON_THREADS = f"""\
def __getitems__(self, indices):
    with ThreadPoolExecutor({_THREADS}) as pool:
        return list(pool.map(self.__getitem__, indices))
"""
_READS_ON_THREADS = f"""\
def __getitem__(self, {{index}}):
    return self.{{finish}}({{index}}, *self.{{read}}({{index}}))

def __getitems__(self, indices):
    with ThreadPoolExecutor({_THREADS}) as pool:
        reads = list(pool.map(self.{{read}}, indices))
    return [self.{{finish}}(index, *read) for index, read in zip(indices, reads)]
"""
_IN_THREADS = f'''\
def {{name}}(function, items):
    """Makes calls that mostly wait all at once, and returns their results in order."""
    with ThreadPoolExecutor({_THREADS}) as pool:
        return list(pool.map(function, items))
'''


def propose(study: Study) -> Iterator[Proposal]:
    waits = [site for site in study.sites if _waiting_share(site) >= _LEAST_WAITING_SHARE]
    waits = [site for site in waits if site.result and not site.facts.draws]
    for site in sorted(waits, key=lambda each: len(each.source.code(each.node))):
        source, function = site.source, site.function
        if not _is_safe_on_threads(study, site):
            continue
        if isinstance(listing := source.parent(site.node), cst.ListComp):
            is_rewritten, has_draws = _map_on_threads(source, listing), True
        elif function and function.name.value == "__getitem__" and _may_add_getitems(study, site):
            has_draws = any(each.facts.draws for each in study.sites if each.function is function)
            if has_draws:
                is_rewritten = _split(study, site, function)
            else:
                source.define(_ALL_ON_THREADS, function, is_method=True)
                is_rewritten = True
        else:
            continue
        if is_rewritten:
            source.add_import(_IMPORT)
            yield study.proposal(
                "a batch's reads at once",
                f"Make each batch's calls of {site.quoted} at {study.where(source, site.node)} "
                "at once, on threads.",
                evidence=f"{site.quoted} takes {site.facts.share:.0%} of the time, and "
                f"{min(site.facts.blocked_share, 1):.0%} of that is waiting, call after call.",
                risk=_RISK,
                guide="storage-latency",
                promise=0.7 * _waiting_share(site),
                # With no draws to keep in order, more workers do the same with a smaller change.
                follows_settings=not has_draws,
            )
            return


def _waiting_share(site: Site) -> float:
    return site.facts.share * site.facts.blocked_share if site.facts.blocked_share > 0.5 else 0


def _is_safe_on_threads(study: Study, site: Site) -> bool:
    """Returns False where the code moves a shared file's position, or keeps state."""
    found = names.with_callees(names.walk(site.source, [site.node]), study.sources.opened)
    seeks = any(
        isinstance(n, ast.Attribute) and n.attr == "seek" and names.root_of(n) == "self"
        for n in found
    )
    return not (seeks or "self" in names.changed_variables(found))


def _may_add_getitems(study: Study, site: Site) -> bool:
    """Returns False where the class has one, or a subclass's __getitem__ would be passed over."""
    owner = site.source.enclosing(site.node, cst.ClassDef)
    classes = [n for tree in study.project for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    bases = {name for each in classes for name in names.base_names(each)}
    if not owner or owner.name.value in bases:
        return False
    return "__getitems__" not in site.source.code(owner)


def _map_on_threads(source: Source, listing: cst.ListComp) -> bool:
    loop = listing.for_in
    if loop.ifs or loop.inner_for_in or not isinstance(loop.target, cst.Name):
        return False
    name = source.free_name("in_threads")
    source.define(_IN_THREADS.format(name=name), listing, is_method=False)
    function = f"lambda {loop.target.value}: {source.code(listing.elt)}"
    source.replace(listing, f"{name}({function}, {source.code(loop.iter)})")
    return True


def _split(study: Study, site: Site, function: cst.FunctionDef) -> bool:
    """Splits __getitem__ into what comes before its first random draw, and the rest."""
    source, statements = site.source, site.source.statements_of(function)
    index = function.params.params[-1].name.value
    first = list(takewhile(lambda each: (s := study.site(each)) and not s.facts.draws, statements))
    own, rest = source.statement_of(site.node, function), statements[len(first) :]
    if not rest or any(find_all(each, cst.Return) for each in first) or function.decorators:
        return False
    needed = names.names_read(source, rest)
    kept = [name for name in names.names_set(source, first) if name in needed]
    returned, rest_code = list(kept), source.statements_code(rest)
    if own not in first:  # the read is part of a statement that also draws
        is_next_line = own is rest[0] and isinstance(own, cst.SimpleStatementLine)
        if not is_next_line or source.enclosing(site.node, cst.BaseComp):
            return False
        variable = source.free_name("fetched")
        own_code = source.code_with(own, site.node, variable).lstrip("\r\n")
        rest_code = own_code + source.statements_code(rest[1:])
        used = {n.id for n in ast.walk(ast.parse(rest_code)) if isinstance(n, ast.Name)}
        kept = [name for name in kept if name in used]
        kept, returned = [*kept, variable], [*kept, source.code(site.node)]
    is_unsure = set(names.names_set(source, first)).difference(names.surely_set(source, first))
    if index in kept or not kept or is_unsure.intersection(kept):
        return False
    read, finish = source.free_name("_read"), source.free_name("_finish")
    result = ", ".join(returned) if returned[1:] else f"({returned[0]},)"
    read_code = f"{source.statements_code(first)}return {result}"
    parts = [
        source.indented(f"def {read}(self, {index}):", read_code),
        source.indented(f"def {finish}(self, {', '.join([index, *kept])}):", rest_code),
        _READS_ON_THREADS.format(index=index, read=read, finish=finish),
    ]
    source.replace_statements([function], "\n".join(parts))
    return True
