"""Rewrites of the job's code. Each module here has `propose(study)`, which yields Proposals."""

import importlib
import pkgutil

from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import Study


def proposals(study: Study) -> list[Proposal]:
    """Returns every rewrite that the evidence calls for, the most promising first."""
    modules = [
        importlib.import_module(f"{__name__}.{each.name}")
        for each in pkgutil.iter_modules(__path__)
    ]
    found = [each for module in modules for each in module.propose(study) if each.change.files]
    return sorted(found, key=lambda each: -each.promise)
