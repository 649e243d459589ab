"""Builds tensors through NumPy, where torch is given their values one at a time."""

import re
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import LEAST_SHARE, Site, Study
from stoker.advisor.tuning.syntax import argument, find_all
from stoker.advisor.units import counted

_CONSTRUCTOR = re.compile(r"torch\.(tensor|as_tensor|(Float|Long|Int|Double|Byte)?Tensor)")
_BLANK = re.compile(r"torch\.(zeros|ones|empty|full)\(")
_DTYPES = re.compile(r"torch\.(float(16|32|64)|u?int8|int(16|32|64)|bool)")
# For each time that the tensor is made.
_MANY_WRITES = 50


def propose(study: Study) -> Iterator[Proposal]:
    yield from _from_lists(study)
    yield from _element_writes(study)


def _from_lists(study: Study) -> Iterator[Proposal]:
    costly = [site for site in study.sites if site.facts.share >= LEAST_SHARE / 2]
    sites = [site for site in costly if _takes_a_list(study, site)]
    if (share := sum(_own_share(study, site) for site in sites)) < LEAST_SHARE:
        return
    for site in sites:
        assert site.result
        source, numpy = site.source, site.source.add_import("import numpy as np")
        call = cst.ensure_type(site.node, cst.Call)
        values = source.code(call.args[0].value).removesuffix(".tolist()")
        dtype = site.result.dtype.removeprefix("torch.").replace("bool", "bool_")
        code = f"torch.from_numpy({numpy}.array({values}, dtype={numpy}.{dtype}))"
        device = argument(call, "device")
        source.replace(site.node, f"{code}.to({source.code(device)})" if device else code)
    yield study.proposal(
        "tensors through NumPy",
        f"Build the tensor at {study.where(sites[0].source, sites[0].node)} through NumPy.",
        evidence=f"{sites[0].quoted} reads a list one value at a time, and takes "
        f"{share:.0%} of the time.",
        guide="collate",
        promise=1.2 * share,
    )


def _own_share(study: Study, site: Site) -> float:
    """Returns the call's share without that of making its list, unless the rewrite drops that."""
    given = study.site(cst.ensure_type(site.node, cst.Call).args[0].value)
    is_kept = given and not site.source.code(given.node).endswith(".tolist()")
    return site.facts.share - (given.facts.share if given and is_kept else 0)


def _takes_a_list(study: Study, site: Site) -> bool:
    call = site.node
    if not (isinstance(call, cst.Call) and _CONSTRUCTOR.fullmatch(site.source.code(call.func))):
        return False
    given = study.site(argument(call, "", 0))
    is_list = given and given.result and given.result.kind in ("builtins.list", "builtins.tuple")
    is_plain = len(call.args) == 1 + sum(bool(argument(call, name)) for name in ("dtype", "device"))
    return bool(is_list and is_plain and site.result and _DTYPES.fullmatch(site.result.dtype))


def _element_writes(study: Study) -> Iterator[Proposal]:
    share, writes, first = 0.0, 0, None
    for made in study.sites:
        source, name = made.source, made.source.variable_for(made.node)
        code = source.code(made.node)
        if not (name and made.function and _BLANK.match(code)) or "device" in code:
            continue
        targets = [
            (each.value, study.site(source.statement_of(each)))
            for each in find_all(made.function, cst.Subscript)
            if source.code(each.value) == name and not source.is_read(each)
        ]
        many_calls = _MANY_WRITES * made.facts.calls
        hot = [(node, site) for node, site in targets if site and site.facts.calls > many_calls]
        if not hot or len(source.assignments(name, made.node)) != 1:
            continue
        view = source.free_name(f"{name}_array")
        statement = source.statement_of(made.node)
        source.insert_after(
            statement, f"{view} = {name}.numpy()  # the same memory, quicker to index"
        )
        for node, site in hot:
            source.replace(node, view)
            share += site.facts.share
            writes += site.facts.calls // made.facts.calls
            first = first or site
    if first:
        found = study.proposal(
            "writes through NumPy",
            f"Fill the tensors at {study.where(first.source, first.node)} through NumPy views.",
            evidence=f"{first.quoted} and its kin make {counted(writes, 'call')} into torch for "
            f"each result, and take {min(share, 1):.0%} of the time.",
            guide="collate",
            promise=1.2 * share,
        )
        if share >= LEAST_SHARE:  # made either way, as that takes the edits off the sources
            yield found
