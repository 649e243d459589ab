"""Writes the probe out, for a job that Stoker does not launch."""

import shlex
from pathlib import Path

from stoker.advisor.capabilities.base import Context, full_path
from stoker.advisor.capabilities.catalog.jobs import ExportArguments
from stoker.advisor.report.schema import Report
from stoker.tools.job.command import export_probe


def export(arguments: ExportArguments, context: Context) -> Report:
    folder = Path(full_path(arguments.folder))
    variables = export_probe(folder)
    lines = [
        "Wrote the probe. Put its wrapper before the job's command:",
        f"  {shlex.quote(str(folder / 'watch'))} python train.py",
        "or set these for the job, keeping what PYTHONPATH already holds:",
        *(f"  {name}={shlex.quote(value)}" for name, value in variables.items()),
        "Then, during the job or after it:",
        f"  stoker analyze {shlex.quote(str(folder / 'recordings'))}",
    ]
    return Report(command="probe export", summary="\n".join(lines))
