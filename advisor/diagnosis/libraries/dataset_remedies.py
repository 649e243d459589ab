"""Remedies that a data set's own library offers, whichever loader reads it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from stoker.advisor.diagnosis.stacks import Tally, locate, passes_through
from stoker.advisor.diagnosis.stages import StageName
from stoker.advisor.report.schema import PlanItem
from stoker.tools.evidence.stacks import Stack

_CACHEABLE = ("transform", "decode", "read", "blocked", "program")


class Remedy(NamedTuple):
    # The frames under which the work runs, and those which show that it does not apply.
    under: str
    unless: str
    action: str
    risk: str
    guide: str


_REMEDIES = (
    Remedy(
        r"/monai/data/dataset\.py:_transform$",
        r"monai.*\b(Cache|Persistent|LMDB)\w*Dataset\.|:Rand[A-Z]",
        "Use MONAI's CacheDataset, or PersistentDataset if the samples do not fit in memory, and "
        "put {name} before the first random transform, so that it runs once for each sample.",
        "Only what comes before the first random transform is cached, in each rank's memory.",
        "medical-volumes",
    ),
    Remedy(
        r"/ultralytics/data/base\.py:get_image_and_label$",
        r"^$",
        "Pass cache='ram' to Ultralytics' train(), or cache='disk' if the images do not fit, so "
        "that each is read and decoded once.",
        "The cache holds every image decoded, at the training size.",
        "dataset-cache",
    ),
    Remedy(
        r"/datasets/formatting/formatting\.py:format_(batch|row)$",
        r"/datasets/features/",
        "If {name} is not random, apply it once with Dataset.map(batched=True) in place of "
        "set_transform or with_transform.",
        "The result is written to the data set's cache on disk.",
        "hugging-face-map",
    ),
)


def remedies_in(stage: StageName, tally: Tally, stacks: Iterable[Stack]) -> list[PlanItem]:
    """Returns the remedies of the library under which most of a stage's stacks run."""
    if stage.kind not in _CACHEABLE:
        return []
    own = [stack for stack in stacks if locate(stack) == tally.location()]
    votes = Counter(remedy for stack in own for remedy in _REMEDIES if _applies(remedy, stack))
    return [
        PlanItem(action=each.action.format(name=stage.name), risk=each.risk, guides=[each.guide])
        for each, count in votes.items()
        if count > len(own) / 2
    ]


def _applies(remedy: Remedy, stack: Stack) -> bool:
    names = (f"{frame.file}:{frame.qualified_name}" for frame in stack)
    is_barred = any(re.search(remedy.unless, name) for name in names)
    return passes_through(stack, re.compile(remedy.under)) and not is_barred
