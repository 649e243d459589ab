"""Says what a study shows and which one change follows from it, where no rewrite could be made."""

from collections.abc import Iterator

import libcst as cst

from stoker.advisor.report.schema import PlanItem
from stoker.advisor.tuning import names
from stoker.advisor.tuning.regions import may_go_stale, regions_at
from stoker.advisor.tuning.study import LEAST_SHARE, Site, Study
from stoker.advisor.tuning.syntax import argument, find_all, name_of

_PROVE = "`stoker prove PATCH -- COMMAND` times your change, and checks its data."
_WHOLE_ARRAYS_RISK = "Sums in another order can change the last digits."
_MAX_NAMED_FIELDS = 4
_MAX_CALLERS = 4
# A turn of a loop that is this quick handles one value, and not an array.
_ONE_VALUE_S = 20e-6


def untouched_fields(study: Study) -> str | None:
    """Returns the evidence of a batch's fields that training never uses, if it has any."""
    fields = study.log.first_rank.steps[-1].untouched if study.log.step_count else []
    named = ", ".join(f"`{name}`" for name in fields[:_MAX_NAMED_FIELDS])
    return f"Training never touches {named}." if fields else None


def advice(study: Study) -> PlanItem | None:
    if study.job.losses["input"] < LEAST_SHARE or not (site := _guilty(study)):
        return None
    facts, where = site.facts, study.where(site.source, site.node)
    seen = f"{site.quoted} at {where} takes {facts.share:.0%} of the time"
    if unused := untouched_fields(study):
        change = f"{seen}. {unused} Stop making those for the training set."
        risk = "Validation, logging or a later phase of training may still read them."
    elif facts.blocked_share > 0.5:
        change = f"{seen}, mostly waiting. Make several such calls at once, or read a local copy."
        risk = "Results must stay in their order, and random draws must stay off the threads."
    elif facts.draws or not _random_variables(study, site).isdisjoint(facts.inputs):
        change = (
            f"{seen} on a CPU, and depends on random numbers, so it must not be cached. Do the "
            "same work on whole arrays, or on the GPU."
        )
        risk = "Each sample must still get its own draws, from the same distribution."
    elif any(may_go_stale(study, each) for each in regions_at(study, site)):
        change = (
            f"{seen} on a CPU. Its result may change as the job goes on, so it must not be "
            "stored. Do the same work on whole arrays."
        )
        risk = _WHOLE_ARRAYS_RISK
    elif facts.mean_s < _ONE_VALUE_S and site.source.enclosing(site.node, cst.For):
        change = f"{seen}, in a Python loop over single values. Do the same work on whole arrays."
        risk = _WHOLE_ARRAYS_RISK
    else:
        change = (
            f"{seen} on a CPU, and draws no random numbers. Do it once, ahead of training, and "
            "store what it gives."
        )
        risk = (
            "That holds only if its inputs are not random, and the stored form loses no precision."
        )
    return PlanItem(action=f"{change} {_PROVE}", risk=risk, guides=["slow-transforms"])


def _random_variables(study: Study, site: Site, callers: int = _MAX_CALLERS) -> set[str]:
    """Returns the variables that follow from a draw before the site, there or in a caller."""
    random = set(_random_parameters(study, site.function, callers - 1) if callers else ())
    near = [s for s in study.sites if s.source is site.source and s.function is site.function]
    for each in sorted(near, key=lambda each: each.line):
        is_random = each.facts.draws or not random.isdisjoint(each.facts.inputs)
        if is_random and each.line < site.line:
            random.update(each.facts.outputs)
    return random


def _random_parameters(
    study: Study, function: cst.FunctionDef | None, callers: int
) -> Iterator[str]:
    if not function:
        return
    parameters = [each.name.value for each in function.params.params if each.name.value != "self"]
    for caller in study.sites:
        if not isinstance(call := caller.node, cst.Call) or name_of(call) != function.name.value:
            continue
        random = _random_variables(study, caller, callers)
        for position, name in enumerate(parameters):
            if not (given := argument(call, name, position)):
                continue
            inner = filter(None, map(study.site, find_all(given, cst.Call)))
            has_drawn = any(each.facts.draws for each in inner)
            if has_drawn or not random.isdisjoint(names.names_read(caller.source, [given])):
                yield name


def _guilty(study: Study) -> Site | None:
    """Returns the smallest site that holds most of the costliest one's time."""
    sites = [s for s in study.sites if not isinstance(s.node, cst.Name) and s.facts.calls > 2]
    loops = [loop for _, loop in study.training_loops()]
    sites = [s for s in sites if not any(s.source.is_inside(s.node, loop) for loop in loops)]
    sites = [s for s in sites if s.facts.share >= LEAST_SHARE / 2]
    sites = [s for s in sites if not study.leads_to_backward(s.source, s.function or s.node)]
    if not sites or sites[0].facts.share < LEAST_SHARE:
        return None
    near = [site for site in sites if site.facts.share > 0.6 * sites[0].facts.share]
    return min(near, key=lambda site: (site.facts.share, len(site.source.code(site.node))))
