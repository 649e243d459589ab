"""`stoker compare`: what changed between two reports."""

from collections.abc import Iterator

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.tuning import CompareArguments
from stoker.advisor.capabilities.comparing_scores import compare_scores, scores_of
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Change, Comparison, Loader, Report
from stoker.tools.errors import UsageError

_FIGURES = {
    "steps": (
        "mean_ms",
        "p99_ms",
        "input_wait_share",
        "device_busy_share",
        "exposed_communication_share",
    ),
    "resources": ("busy_cores", "other_programs_cores", "peak_memory_bytes"),
}
_SAME_SHARE = 0.03


def compare(arguments: CompareArguments, context: Context) -> Report:
    before, after = saved.open_report(arguments.before), saved.open_report(arguments.after)
    if before.scores or after.scores:
        if arguments.max_slowdown is not None:
            raise UsageError("Scores have no speed. To gate on them: stoker eval --threshold")
        later_scores = scores_of(after, arguments.after)
        names = (before.id or arguments.before, after.id or arguments.after)
        return compare_scores(
            scores_of(before, arguments.before, later_scores.suite), later_scores, names
        )
    speedup = _speedup(before, after)
    old, new = dict(_fields(before)), dict(_fields(after))
    changes = [
        Change(field=name, before=old.get(name), after=new.get(name))
        for name in old | new
        if not name.startswith("loader.") or old.get(name) != new.get(name)
    ]
    comparison = Comparison(
        before=before.id or arguments.before,
        after=after.id or arguments.after,
        speedup=speedup and round(speedup, 3),
        changes=[each for each in changes if (each.before, each.after) != (None, None)],
        causes_gone=_causes_only_in(before, after),
        causes_new=_causes_only_in(after, before),
    )
    return Report(
        command="compare",
        summary=_summary(speedup, before, after),
        comparison=comparison,
        gaps=list(_gaps(before, after)),
        failures=list(_failures(speedup, after, arguments.max_slowdown)),
    )


def _could_find_causes(report: Report, like: Report) -> bool:
    """A run that gave no verdict, or a report of something else, rules nothing out."""
    is_judged = report.verdict not in (None, "unknown", "hang")
    is_alike = (report.command, report.verdict) == (like.command, like.verdict)
    return (is_judged and like.verdict is not None) or is_alike


def _causes_only_in(report: Report, other: Report) -> list[str]:
    if not _could_find_causes(other, like=report):
        return []
    shared = {finding.cause for finding in other.findings}
    return list(dict.fromkeys(each.cause for each in report.findings if each.cause not in shared))


def _gaps(before: Report, after: Report) -> Iterator[str]:
    if before.findings and not _could_find_causes(after, like=before):
        yield "The later report cannot show whether the earlier one's findings are gone."
    if after.findings and not _could_find_causes(before, like=after):
        yield "The earlier report cannot show whether the later one's findings are new."
    if _speedup(before, after) and not (_samples_a_step(before) and _samples_a_step(after)):
        yield "A batch size is not known, so this compares steps, which may differ in samples."


def _training_loader(report: Report) -> Loader | None:
    return next((loader for loader in report.loaders if loader.role == "training"), None)


def _samples_a_step(report: Report) -> int | None:
    loader = _training_loader(report)
    batch_size = loader.settings.get("batch_size") if loader else None
    return batch_size * (len(report.ranks) or 1) if isinstance(batch_size, int) else None


def _speedup(before: Report, after: Report) -> float | None:
    if not (before.steps and before.steps.mean_ms and after.steps and after.steps.mean_ms):
        return None
    old, new = _samples_a_step(before), _samples_a_step(after)
    return before.steps.mean_ms / after.steps.mean_ms * (new / old if old and new else 1)


def _fields(report: Report) -> Iterator[tuple[str, float | str | None]]:
    yield "verdict", report.verdict
    for section, names in _FIGURES.items():
        for name in names:
            yield f"{section}.{name}", getattr(getattr(report, section), name, None)
    yield "ceiling_ms", report.ceiling_ms
    yield "ranks", len(report.ranks) or None
    loader = _training_loader(report)
    for name, value in loader.settings.items() if loader else ():
        yield f"loader.{name}", None if value is None else str(value)


def _summary(speedup: float | None, before: Report, after: Report) -> str:
    old, new = _samples_a_step(before), _samples_a_step(after)
    speed = _speed(speedup, " in samples a second" if old and new and old != new else "")
    return f"{speed} The later run hung or failed." if _broke(after) else speed


def _broke(report: Report) -> bool:
    return report.verdict == "hang" or bool(report.job and report.job.exit_status)


def _speed(speedup: float | None, basis: str) -> str:
    if speedup is None:
        return "The speeds cannot be compared: one report has no step time."
    if abs(speedup - 1) < _SAME_SHARE:
        return f"The two runs are within {_SAME_SHARE:.0%} of each other{basis}."
    if speedup > 1:
        return f"The later run is {speedup:.2f}x as fast{basis}."
    return f"The later run is {1 / speedup - 1:.0%} slower{basis}."


def _failures(speedup: float | None, after: Report, limit_percent: float | None) -> Iterator[str]:
    if limit_percent is None:
        return
    if _broke(after):
        yield "Regression: the later run hung or failed."
    elif speedup is None:
        yield "--max-slowdown cannot be checked without two step times."
    elif 100 * (1 / speedup - 1) > limit_percent:
        yield f"Regression: {1 / speedup - 1:.1%} slower, and the limit is {limit_percent:g}%."
