"""Moves a crop ahead of the transforms that would give the same on less of the image."""

import re
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import LEAST_SHARE, Study
from stoker.advisor.tuning.syntax import find_all, name_of

_CROP = re.compile(r"(?i)(?!.*resize).*(crop|patch|window|slice|tile).*")
# These move pixels, draw random numbers or make the image in the first place.
_BARRIER = re.compile(
    r"(?i)rand|resize|pad|flip|rotat|affine|blur|jitter|load|decode|read|crop|spacing|orient"
)
_MAX_LISTS = 2


def propose(study: Study) -> Iterator[Proposal]:
    share = study.job.losses["input"]
    if share < LEAST_SHARE:
        return
    sources = study.sources.opened
    lists = [(source, each) for source in sources for each in find_all(source.module, cst.List)]
    # The training set's transforms are the random ones.
    lists.sort(key=lambda pair: "rand" not in pair[0].code(pair[1]).lower())
    proposed = 0
    for source, node in lists:
        values = [each.value for each in node.elements]
        called = [name_of(v) if isinstance(v, cst.Call) else source.code(v) for v in values]
        old = new = next((n for n, name in enumerate(called) if _CROP.fullmatch(name)), 0)
        while new and not _BARRIER.search(called[new - 1]):
            new -= 1
        if new == old or not isinstance(values[old], cst.Call):
            continue
        proposed += 1
        if proposed > _MAX_LISTS:
            return
        reordered = [values[old], *values[new:old]]
        for place, value in zip(values[new : old + 1], reordered, strict=True):
            source.replace(place, source.code(value))
        passed = " and ".join(f"`{name}`" for name in called[new:old])
        yield study.proposal(
            "the crop first",
            f"Move `{called[old]}` ahead of {passed} at {study.where(source, node)}.",
            evidence=f"{passed} work on the whole image, of which `{called[old]}` keeps a part.",
            guide="slow-transforms",
            promise=1.1 * share,
        )
