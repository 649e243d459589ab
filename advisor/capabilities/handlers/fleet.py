"""`stoker fleet`: rank the jobs of saved runs and probe folders."""

import re
import time
from collections.abc import Iterator
from datetime import datetime
from functools import cache

from stoker.advisor.capabilities.base import Context, full_path
from stoker.advisor.capabilities.catalog.platform import FleetArguments
from stoker.advisor.fleet.ranking import Run, rank_jobs
from stoker.advisor.fleet.reading import read_fleet
from stoker.advisor.report import saved
from stoker.advisor.report.fleet import Fleet
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, money, number
from stoker.tools.errors import StokerError, UsageError

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def fleet(arguments: FleetArguments, context: Context) -> Report:
    since_unix_s = _start_unix_s(arguments.since) if arguments.since else 0
    own = [str(saved.runs_folder())] if saved.runs_folder().is_dir() else []

    @cache  # once for each percent
    def say(percent: int) -> None:
        context.say(f"Reading jobs: {percent}%")

    runs: list[Run] = []
    problems: list[str] = []
    for contents in read_fleet(list(map(full_path, arguments.paths or own)), say):
        if context.cancelled.is_set():
            raise StokerError("Interrupted before every job was read.")
        runs += [run for run in contents.runs if run.last_seen_unix_s >= since_unix_s]
        problems += [f"Skipped: {problem}" for problem in contents.problems]
    ranked = rank_jobs(runs, arguments.gpu_price)
    gaps = [*_gaps(ranked), *problems]
    return Report(command="fleet", summary=_summary(ranked), fleet=ranked, gaps=gaps)


def _start_unix_s(since: str) -> float:
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", since):
        return time.time() - float(age[1]) * _UNIT_S[age[2]]
    try:
        return datetime.fromisoformat(since).timestamp()
    except ValueError:
        raise UsageError(
            f"--since takes an age such as 12h or 7d, or a date such as 2026-01-31, "
            f"not {since!r:.40}."
        ) from None


def _summary(fleet: Fleet) -> str:
    if not fleet.jobs:
        return "No job was found. Name a folder of recordings, or save a run with `stoker run`."
    jobs = counted(len(fleet.jobs), "job")
    if not fleet.gpu_hours:
        return f"The input wait is unknown in all of {jobs}."
    cost = "" if fleet.money_lost is None else f", which cost {money(fleet.money_lost)}"
    text = (
        f"{jobs} lost {number(fleet.gpu_hours_lost)} of {number(fleet.gpu_hours)} {fleet.unit} "
        f"({fleet.gpu_hours_lost / fleet.gpu_hours:.0%}) waiting for data{cost}."
    )
    for line in fleet.by_line[:1]:
        text += (
            f" Look first at {place(line.location)}: it loses {number(line.gpu_hours_lost)} "
            f"{fleet.unit} in {counted(line.runs, 'run')}."
        )
    return text


def _gaps(fleet: Fleet) -> Iterator[str]:
    if unknown := sum(job.gpu_hours_lost is None for job in fleet.jobs):
        yield f"The input wait of {counted(unknown, 'job')} is unknown, and is in no total."
    if without := sum(not job.gpus for job in fleet.jobs):
        use = "are in no total" if fleet.has_gpus else "stand for GPU-hours"
        yield f"No GPU was seen in {counted(without, 'job')}, whose rank-hours {use}."
