"""Opens an archive, a file or a connection once in each worker, and not for each sample."""

import re
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.proposers.repeated_work import define_cached
from stoker.advisor.tuning.regions import Region, may_go_stale, regions
from stoker.advisor.tuning.study import LEAST_SHARE, Study
from stoker.advisor.tuning.syntax import find_all, name_of
from stoker.advisor.units import counted

# These are read once through, so a second reader would start at their end.
_SEQUENTIAL = re.compile(
    r"(_io|builtins|PIL|gzip|bz2|lzma|http)\..*|tarfile\.ExFileObject|zipfile\.ZipExtFile"
    r"|.*Cursor|numpy\.NpzFile"
)
_MAX_HANDLES = 64
_ABOUT = '"""Keeps it open in each process, as workers must not share a handle."""\n'


def propose(study: Study) -> Iterator[Proposal]:
    reopened = filter(_opens_again, regions(study))
    found = [each for each in reopened if _share(study, each) >= LEAST_SHARE]
    found = [each for each in found if not may_go_stale(study, each)]
    if not found:
        return
    region = min(
        found, key=lambda each: (each.distinct_inputs, -_share(study, each), len(each.body()))
    )
    source, node = region.source, region.nodes[0]
    source.add_import("import functools")
    source.add_import("import os")
    decorator = f"functools.lru_cache(maxsize={_MAX_HANDLES})"
    call = define_cached(region, decorator, "open", "pid=os.getpid()", about=_ABOUT)
    variable = source.variable_for(_outside_closing(region))
    if block := _block_of(region):
        inner = source.statements_code(source.statements_of(block))
        source.replace_statements([block], f"{variable} = {call}\n{inner}")
    else:
        source.replace(node, call)
        for statement in find_all(region.function, cst.SimpleStatementLine):
            if source.code(statement.body[0]) == f"{variable}.close()":
                source.replace_statements([statement], "")
    share, opened = _share(study, region), counted(region.distinct_inputs, "handle")
    yield study.proposal(
        "one handle for each worker",
        f"Call {region.quoted} at {study.where(source, node)} once in each worker, and keep "
        "what it opens.",
        evidence=f"{region.quoted} opened the same {opened} in {len(region.calls)} calls. With "
        f"its use, that takes {share:.0%} of the time.",
        risk=f"Each worker keeps up to {_MAX_HANDLES} handles open, and a connection that drops is "
        "not made again.",
        guide="open-readers",
        promise=0.8 * share,
    )


def _opens_again(region: Region) -> bool:
    handle = region.outputs.get("")
    if not (handle and handle.can_close) or _SEQUENTIAL.fullmatch(handle.kind) or region.is_whole:
        return False
    if region.opening or not region.sites[0].facts.makes_new:  # or the job keeps it already
        return False
    is_few = region.distinct_inputs <= min(len(region.calls) / 2, _MAX_HANDLES)
    is_in_with = isinstance(region.source.parent(_outside_closing(region)), cst.WithItem)
    is_held = not is_in_with or _block_of(region) is not None
    return is_few and region.has_plain_inputs and region.is_repeatable and is_held


def _outside_closing(region: Region) -> cst.CSTNode:
    """Returns the opening call, or the `closing(...)` around it."""
    call = region.source.enclosing(region.nodes[0], cst.Call)
    return call if call and name_of(call) == "closing" else region.nodes[0]


def _block_of(region: Region) -> cst.With | None:
    """Returns the `with` statement that opens this handle and nothing else."""
    source, node = region.source, _outside_closing(region)
    if not isinstance(source.parent(node), cst.WithItem):
        return None
    block = source.enclosing(node, cst.With)
    return block if block and len(block.items) == 1 and source.variable_for(node) else None


def _share(study: Study, region: Region) -> float:
    """Returns the share of the handle's whole function, as an archive is indexed on first use."""
    sites = filter(None, map(study.site, region.source.statements_of(region.function)))
    return min(sum(site.facts.share for site in sites), 1)
