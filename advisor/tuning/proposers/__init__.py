"""Rewrites of the job's code. Each module here has `propose(study)`, which yields Proposals."""

import importlib
import pkgutil

from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.study import Study


def proposals(study: Study) -> list[Proposal]:
    """Returns every rewrite that the evidence calls for, the most promising first."""
    found = []
    for module in pkgutil.iter_modules(__path__):
        proposer = importlib.import_module(f"{__name__}.{module.name}")
        try:
            found += [each for each in proposer.propose(study) if each.change.files]
        except Exception as error:  # a job's code can have any shape, and the others may still fit
            study.sources.forget_edits()
            kind = module.name.replace("_", " ")
            study.gaps.append(f"No rewrite for {kind} could be written: {error!r:.100}")
    found.sort(key=lambda each: -each.promise)
    changes = [each.change for each in found]
    return [each for place, each in enumerate(found) if changes.index(each.change) == place]
