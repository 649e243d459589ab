"""Each module here has `diagnose(job)`, which yields findings, each with remedies that fit."""

import importlib
import pkgutil
from collections.abc import Iterator

from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import NotAdvised


def apply_rules(job: JobProfile) -> Iterator[Diagnosis | NotAdvised]:
    for module in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{module.name}").diagnose(job)
