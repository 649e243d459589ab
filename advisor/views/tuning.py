"""The `tuning` and `predictions` sections, as blocks."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from stoker.advisor.report.schema import Predictions
from stoker.advisor.report.tuning import Trial, Tuning
from stoker.advisor.units import counted, duration
from stoker.advisor.views.blocks import Bar, Bars, Block, Notes, Table


def _ms(ms: float) -> str:
    return f"{ms:.1f} ms" if ms < 100 else duration(ms / 1000)


def blocks(tuning: Tuning) -> Iterator[Block]:
    searched = [trial for trial in tuning.trials if trial.stage != "confirm"]
    if bars := _bars(searched):
        yield Bars("Trials: time for a step", bars)
    if bars := _bars([trial for trial in tuning.trials if trial.stage == "confirm"]):
        yield Bars("Confirmed in fresh launches, taking turns", bars)
    lines = [
        f"{trial.label}: {trial.status.replace('_', ' ')}. {trial.detail or ''}".strip()
        for trial in tuning.trials
        if trial.step_ms is None
    ]
    if lines:
        yield Notes("Ruled out", lines)
    if (warm_ms := tuning.warm_batch_ms) is not None and (cold_ms := tuning.cold_batch_ms):
        line = (
            f"A batch takes {_ms(cold_ms)} to make from storage and {_ms(warm_ms)} from the page "
            f"cache: fetching is {max(1 - warm_ms / cold_ms, 0):.0%} of it."
        )
        yield Notes("Cold and warm", [line])


def _bars(trials: list[Trial]) -> list[Bar]:
    times_ms = defaultdict(list)
    for trial in trials:
        if trial.step_ms is not None:
            times_ms[trial.label].append(trial.step_ms)
    return [
        Bar(label, fmean(each), _ms(fmean(each)) + (f" ({len(each)} runs)" if each[1:] else ""))
        for label, each in times_ms.items()
    ]


def prediction_blocks(predictions: Predictions) -> Iterator[Block]:
    priced = predictions.gpu_hour_price is not None
    rows = [
        [
            each.change,
            f"{each.speedup:.2f}x",
            each.next_limit or "",
            f"{each.gpu_hours_saved_per_day:,.1f}",
            *([f"{each.money_saved_per_day:,.2f}"] if priced else []),
        ]
        for each in predictions.changes
    ]
    yield Table(
        f"Predicted, with savings for each day that it runs on {counted(predictions.gpus, 'GPU')}",
        ["With", "Speed", "Next limit", "GPU-hours", *(["Money"] if priced else [])],
        rows,
    )
