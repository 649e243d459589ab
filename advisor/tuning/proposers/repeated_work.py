"""Keeps the result of work that is done again and again for the same few inputs."""

import ast
import math
import os
import re
import sys
from bisect import bisect
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.regions import Region, best_of, may_go_stale, regions
from stoker.advisor.tuning.study import LEAST_SHARE, Site, Study
from stoker.advisor.tuning.syntax import find_all, name_of
from stoker.advisor.units import counted, size
from stoker.tools.evidence.step_logs import Value
from stoker.tools.job.host import available_memory_bytes

_MEMORY_SHARE = 0.25
_LEAST_REPEATS = 4
_COPYING_BYTES_PER_S = 2e9
# An object of native code, such as a tokenizer, looks this small whatever it holds.
_NATIVE_STUB_BYTES = 1000
_COPIES = {"numpy": "copy", "PIL": "copy", "pandas": "copy", "torch.Tensor": "clone"}
_HANDING_ON = (cst.Arg, cst.Return, cst.Element, cst.DictElement)
_LAZY = re.compile(r"builtins\.(generator|map|filter|zip|\w*iterator)|PIL\.\w+ImageFile")


def propose(study: Study) -> Iterator[Proposal]:
    costly = [each for each in regions(study) if _saved_share(study, each) >= LEAST_SHARE]
    found = [each for each in costly if _suits(study, each) and not may_go_stale(study, each)]
    if not found:
        return
    region = best_of(found, [_saved_share(study, each) for each in found])
    source, distinct = region.source, region.distinct_inputs
    where = study.where(source, region.nodes[0])
    decorator = f"functools.lru_cache(maxsize={_cache_size(region)})"
    source.add_import("import functools")
    if region.is_whole:
        source.decorate(region.function, decorator)
        where = study.where(source, region.function.name)
        [caller] = _callers(study, region)
        user, call = caller.source, caller.node
        user.replace(call, _copied(study, region, user, call, user.expression_code(call)))
    else:
        # An lru_cache would keep each data set alive, and cannot hash a dataclass.
        if [*region.inputs] == ["self"]:
            call_code = define_cached(region, "functools.cached_property").removesuffix("()")
        else:
            call_code = define_cached(region, decorator)
        region.replace(_copied(study, region, source, region.nodes[0], call_code))
    kept = counted(_cache_size(region), "result")
    if region.size_bytes > _NATIVE_STUB_BYTES:
        kept = f"{size(_cache_size(region) * region.size_bytes)} of results"
    same = "the same result" if distinct == 1 else f"one of {counted(distinct, 'result')}"
    yield study.proposal(
        f"cached {region.quoted.strip('`')}",
        f"Keep the result of {region.quoted} at {where}, instead of working it out each time.",
        evidence=f"{region.quoted} gave {same} in {counted(len(region.calls), 'call')}, drew no "
        f"random numbers, and takes {region.share:.0%} of the time.",
        risk=f"Each process keeps up to {kept}, and misses a file that is rewritten while the "
        "job runs.",
        guide="per-sample-setup",
        promise=_saved_share(study, region),
    )


def define_cached(
    region: Region, decorator: str, prefix: str = "cached", *more: str, about: str = ""
) -> str:
    """Moves the region into a cached function or method, and returns the call to it.

    Each of `more` is a further parameter with its argument, as "pid=os.getpid()".
    """
    source, is_method = region.source, "self" in region.inputs
    name = f"{prefix}_{_subject(region)}"
    name = source.free_name(f"_{name}" if is_method else name)
    parameters = [each for each in region.inputs if each != "self"]
    parameters += [each.partition("=")[0] for each in more]
    if is_method:
        parameters.insert(0, "self")
    heading = f"@{decorator}\ndef {name}({', '.join(parameters)}):"
    source.define(source.indented(heading, about + region.body()), region.function, is_method)
    arguments = [*region.arguments(), *(each.partition("=")[2] for each in more)]
    call = f"{name}({', '.join(arguments)})"
    return f"self.{call}" if is_method else call


def _subject(region: Region) -> str:
    node = region.nodes[0]
    called = name_of(node).lower() if isinstance(node, cst.Call) else ""
    key = re.search(r"""\[["'](\w+)["']\]$""", region.source.code(node))
    named = next(iter(region.outputs)) or region.source.variable_for(node)
    return named or called or (key[1] if key else "value")


def _population(region: Region) -> int:
    """Returns about how many inputs there are, from how often the watched calls repeated one."""
    seen, calls = region.distinct_inputs, len(region.calls)
    if calls - seen < _LEAST_REPEATS:
        return sys.maxsize
    sizes = range(seen, calls**2)
    return sizes[bisect(sizes[:-1], seen - 0.5, key=lambda size: size * _met_share(size, calls))]


def _met_share(population: int, calls: int) -> float:
    return -math.expm1(-calls / population)


def _saved_share(study: Study, region: Region) -> float:
    """Returns the share of an epoch's time that goes to inputs which came before."""
    if region.share < LEAST_SHARE or not region.calls:
        return 0
    population, calls = _population(region), max(len(region.calls), study.samples or 0)
    return region.share * (1 - population * _met_share(population, calls) / calls)


def _cache_size(region: Region) -> int:
    """Returns how many results to keep: all that are expected, and as many again."""
    return 1 << (2 * _population(region) - 1).bit_length()


def _suits(study: Study, region: Region) -> bool:
    workers = study.job.pipeline.settings.num_workers if study.job.pipeline else 0
    processes = len(study.job.ranks) * max(workers, 1)
    needed_bytes = processes * _cache_size(region) * region.size_bytes
    fits = needed_bytes < _MEMORY_SHARE * available_memory_bytes(os.getpid())
    is_data = not any(
        _LAZY.fullmatch(each.kind) or (each.can_close and each.kind != "PIL.Image")
        for each in region.outputs.values()
    )
    if region.is_whole and len(_callers(study, region)) != 1:
        return False
    return region.is_repeatable and region.has_plain_inputs and fits and is_data


def _callers(study: Study, region: Region) -> list[Site]:
    """Returns the watched calls of the region's function, or none if the project has others too.

    Those might change its result, or give it what no cache can take as a key.
    """
    name = region.function.name.value
    watched = [s for s in study.sites if isinstance(s.node, cst.Call) and name_of(s.node) == name]
    nodes = (n for tree in study.project for n in ast.walk(tree))
    uses = sum(name in (getattr(n, "id", None), getattr(n, "attr", None)) for n in nodes)
    return watched if len(watched) == uses else []


def _copied(study: Study, region: Region, source: Source, node: cst.CSTNode, call: str) -> str:
    """Returns the call, with a copy of its result wherever the caller may change that."""
    function = source.enclosing(node, cst.FunctionDef)
    variables = set(filter(None, [*region.outputs, source.variable_for(node)]))
    changed = names.changed_variables(names.walk(source, [function] if function else []))
    is_changed = variables & changed or any(site.facts.is_edited_later for site in region.sites)
    [first, *others] = region.outputs.values()
    copier = None if others else _copier(first)
    # What is handed on may be changed anywhere.
    uses = [node, *(n for n in find_all(function or node, cst.Name) if n.value in variables)]
    is_handed_on = any(isinstance(source.parent(n), _HANDING_ON) for n in uses)
    reads = list(filter(source.is_read, uses[1:] if variables else uses))
    slices = [] if others or variables & changed else _slices_taken(study, source, reads)
    if slices and (is_changed or any(source.variable_for(part) in changed for part, _ in slices)):
        for part, value in slices:
            _copy_slice(source, part, value)
        return call
    work_s = sum(site.facts.mean_s for site in region.sites)
    cheap_bytes = _COPYING_BYTES_PER_S * work_s / 20
    for part, value in slices:
        is_kept = isinstance(source.parent(part), (cst.Assign, *_HANDING_ON))
        if is_kept and _copier(value) and value.size_bytes < cheap_bytes:
            _copy_slice(source, part, value)
    if copier and (is_changed or (is_handed_on and region.size_bytes < cheap_bytes)):
        return f"{call}.{copier}()"
    if is_changed and not all(each.is_plain for each in region.outputs.values()):
        source.add_import("import copy")
        return f"copy.deepcopy({call})"
    return call


def _copier(value: Value) -> str | None:
    """Returns the name of the method that copies the value, if it is known to have one."""
    return _COPIES.get(value.kind) or _COPIES.get(value.kind.partition(".")[0])


def _slices_taken(
    study: Study, source: Source, uses: list[cst.CSTNode]
) -> list[tuple[cst.CSTNode, Value]]:
    """Returns each slice that is read of a result, with its value, if that is its only use.

    A copy of a whole shard would cost about as much as reading it again.
    """
    slices = []
    for use in uses:
        part = use
        while isinstance(outer := source.parent(part), cst.Subscript) and outer.value is part:
            part = outer
        site = study.site(part)
        if part is use or not (site and site.result):
            return []
        slices.append((part, site.result))
    return slices


def _copy_slice(source: Source, part: cst.CSTNode, value: Value) -> None:
    if value.is_plain:
        return
    if copier := _copier(value):
        source.edit(part, lambda latest: cst.Call(cst.Attribute(latest, cst.Name(copier))))
    else:
        source.add_import("import copy")
        deepcopy = cst.parse_expression("copy.deepcopy")
        source.edit(part, lambda latest: cst.Call(deepcopy, [cst.Arg(latest)]))
