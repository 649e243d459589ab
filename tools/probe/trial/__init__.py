"""The probe's part in trials and proofs. Unlike the rest of the probe, it changes what a job does.

Stoker and the job's ranks talk through files in the recording folder:

    rules.json           what the job may reach, and which loader is tried
    order-N.json         the Nth thing to do in this launch; every rank does the same
    answer-N-PID.json    one rank's result so far
    refused              why the launch was ended before it could do harm
"""

from __future__ import annotations

import json
import os
from types import ModuleType

from ..imports import when_imported
from . import guards

RULES_FILE = "rules.json"

_PATCHES = {
    "torch": "patch_threads",
    "torch.autograd": "patch_autograd",
    "torch.utils.data._utils.fetch": "patch_fetchers",
    "torch.utils.data.dataloader": "patch_dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader": "patch_stateful_dataloader",
}


def install(folder: str) -> bool:
    """Guards the process. Returns False if it is only to be watched."""
    with open(os.path.join(folder, RULES_FILE), encoding="utf-8") as file:
        rules = json.load(file)
    guards.install(folder, rules)
    if rules["log"]:
        from . import step_log

        step_log.install(folder, rules["log"])
        return True
    if rules["target"] is None:
        return False

    def patch(module: ModuleType) -> None:
        from . import patches

        if not hasattr(patches.runner, "target"):
            patches.runner.configure(folder, rules)
        getattr(patches, _PATCHES[module.__name__])(module)

    when_imported(_PATCHES, patch)
    return True
