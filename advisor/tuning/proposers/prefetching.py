"""Makes the next batches on a thread, in a loop that has no DataLoader."""

from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.editing import Source
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import LEAST_SHARE, Study
from stoker.advisor.tuning.syntax import argument, find_all, name_of

_DEPTH = 4
_WRAPPERS = ("enumerate", "tqdm", "islice", "zip")
_PREFETCHED = f'''\
def {{name}}(batches, depth={_DEPTH}):
    """Makes the next batches on a thread, in their order, while this one is trained on."""
    batches = iter(batches)
    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(next, batches, None) for _ in range(depth)]
        while (batch := ahead.pop(0).result()) is not None:
            ahead.append(pool.submit(next, batches, None))
            yield batch
'''


def propose(study: Study) -> Iterator[Proposal]:
    share, loops = study.job.losses["input"], study.training_loops()
    if study.job.pipeline or share < LEAST_SHARE or not loops:
        return
    source, loop = loops[0]
    name = source.free_name("prefetched")
    # A batch that is a view of a buffer would be overwritten while it waits.
    is_reused = any(
        site.facts.is_edited_later
        and isinstance(site.source.parent(site.node), cst.Yield | cst.Return)
        for site in study.sites
    )
    wrap = f"{name}(map(copy.deepcopy, {{}}))" if is_reused else f"{name}({{}})"
    made = _wrap_draw(study, source, loop, wrap) or _wrap_loop(source, loops[-1][1], wrap)
    if not made:
        return
    source.add_import("from concurrent.futures import ThreadPoolExecutor")
    if is_reused:
        source.add_import("import copy")
    source.define(_PREFETCHED.format(name=name), loop, is_method=False)
    copying = " Each is copied, as its buffer is used again." if is_reused else ""
    yield study.proposal(
        "prefetching",
        f"Make the batches at {study.where(source, made)} on a thread, ahead of training.{copying}",
        evidence=f"Training stops while each batch is made, for {share:.0%} of the time.",
        risk=f"The source runs {_DEPTH} batches ahead, which a checkpoint of its position must "
        "allow for. Other code that draws from the same random generator gets other numbers.",
        guide="batch-code",
        promise=0.4 * share,
    )


def _wrap_draw(
    study: Study, source: Source, loop: cst.For | cst.While, wrap: str
) -> cst.CSTNode | None:
    """Prefetches the costliest call whose result the loop assigns, and returns that call."""
    inside = set(find_all(loop.body, cst.Call))
    sites = [site for site in study.sites if site.node in inside]
    sites = [site for site in sites if isinstance(source.parent(site.node), cst.Assign)]
    sites = [site for site in sites if not study.leads_to_backward(source, site.node)]
    if not sites or sites[0].facts.share < LEAST_SHARE:
        return None
    call = cst.ensure_type(sites[0].node, cst.Call)
    if name_of(call) == "next" and (stream := argument(call, "", 0)):
        if not isinstance(origin := source.origin(stream), cst.BaseExpression):
            return None
        source.replace(origin, wrap.format(source.code(origin)))
        return call
    scope = _scope_of(source, loop)
    alike = [each for each in find_all(scope, cst.Call) if each.deep_equals(call)]
    calls = [each for each in alike if _scope_of(source, each) is scope]
    read, counter = set(names.names_read(source, [call])), "_ in itertools.count()"
    if read & set(names.names_set(source, [loop])):
        # It may take its own loop's counter, and nothing else that changes in that loop.
        loop = source.enclosing(call, cst.For) or loop
        varying = read & set(names.names_set(source, [loop]))
        if not isinstance(loop, cst.For) or len(calls) > 1:
            return None
        is_range = source.code(loop.iter).startswith("range(")
        if not is_range or varying != {source.code(loop.target)}:
            return None
        counter = f"{source.code(loop.target)} in {source.code(loop.iter)}"
    else:
        source.add_import("import itertools")
    variable = source.free_name("batches")
    first = min([loop, *map(source.statement_of, calls)], key=source.line)
    items = f"{source.code(call)} for {counter}"
    if "map" in wrap:  # a generator needs parentheses beside another argument
        items = f"({items})"
    source.insert_before(first, f"{variable} = {wrap.format(items)}")
    for each in calls:
        source.replace(each, f"next({variable})")
    return call


def _scope_of(source: Source, node: cst.CSTNode) -> cst.CSTNode:
    return source.enclosing(node, cst.FunctionDef) or source.module


def _wrap_loop(source: Source, loop: cst.For | cst.While, wrap: str) -> cst.CSTNode | None:
    """Prefetches what a `for` loop goes through, and returns that."""
    if not isinstance(loop, cst.For):
        return None
    batches = loop.iter
    while isinstance(batches, cst.Call) and name_of(batches) in _WRAPPERS and batches.args:
        batches = batches.args[-1 if name_of(batches) == "zip" else 0].value
    if source.code(batches).startswith("range("):
        return None
    source.replace(batches, wrap.format(source.code(batches)))
    return batches
