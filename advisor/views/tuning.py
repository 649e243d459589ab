"""The `tuning`, `proof` and `predictions` sections, as blocks."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from stoker.advisor.report.schema import Predictions
from stoker.advisor.report.tuning import Proof, Trial, Tuning, Variation
from stoker.advisor.units import counted, duration, size
from stoker.advisor.views.blocks import Bar, Bars, Block, Field, Fields, Notes, Pictures, Table

_CONFIRMED = "Timed in fresh launches, taking turns"
_VARIATIONS: dict[Variation, str] = {
    "rounding": "rounding within 1e-5 of each sample's norm",
    "order": "another order",
    "draws": "other random draws or another shuffle",
    "distribution": "other random draws, alike in their statistics",
}
# Less than these is the noise between two launches.
_NOTABLE_BYTES, _NOTABLE_START_S = 20e6, 2


def _ms(ms: float) -> str:
    return f"{ms:.1f} ms" if ms < 100 else duration(ms / 1000)


def blocks(tuning: Tuning) -> Iterator[Block]:
    searched = [trial for trial in tuning.trials if trial.stage != "confirm"]
    if bars := _bars(searched):
        yield Bars("Trials: time for a step", bars)
    if bars := _bars([trial for trial in tuning.trials if trial.stage == "confirm"]):
        yield Bars(_CONFIRMED, bars)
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


def proof_blocks(proof: Proof, with_trials: bool) -> Iterator[Block]:
    if rows := list(proof_fields(proof)):
        yield Fields("Proof", rows)
    found = proof.first_difference
    if found and found.baseline_picture and found.patched_picture:
        images = [("Before", found.baseline_picture), ("After", found.patched_picture)]
        yield Pictures("The first sample that differs", images)
    if with_trials and (bars := _bars(proof.trials)):
        yield Bars(_CONFIRMED, bars)


def proof_fields(proof: Proof) -> Iterator[Field]:
    if found := proof.first_difference:
        epoch = f", in epoch {found.epoch}" if found.epoch else ""
        rank = f", on rank {found.rank}" if found.rank else ""
        detail = "" if found.detail == proof.reason else f" {found.detail}"
        yield Field("Data", f"It first differs at step {found.step}{epoch}{rank}.{detail}", "bad")
    if proof.batches_compared:
        yield Field("" if found else "Data", _what_was_compared(proof))
    if (added := proof.memory_added_bytes) is not None:
        change = f"{size(abs(added))} {'more' if added > 0 else 'less'}"
        amount = change if abs(added) > _NOTABLE_BYTES else "No more"
        yield Field("Memory", f"{amount} than before.")
    if (proof.start_added_s or 0) > _NOTABLE_START_S:
        yield Field("Start", f"The first step comes {duration(proof.start_added_s or 0)} later.")
    if proof.next_limit:
        yield Field("Next", proof.next_limit)


def _what_was_compared(proof: Proof) -> str:
    verdict = "" if proof.first_difference else "Identical. "
    if ways := " and ".join(_VARIATIONS[each] for each in proof.differs_by):
        verdict = f"The same samples, with {ways}. "
    extent = f", {counted(proof.epochs_compared, 'epoch')}" if proof.epochs_compared else ""
    if proof.epoch_cut_after and proof.batches_compared > proof.epoch_cut_after:
        extent = f", the first {proof.epoch_cut_after} of a long epoch drawn twice"
    count, names = counted(proof.batches_compared, "batch"), ", ".join(proof.fields[:6])
    return f"{verdict}Compared {count}{extent}: {names}."


def _bars(trials: list[Trial]) -> list[Bar]:
    times_ms = defaultdict(list)
    for trial in trials:
        if trial.step_ms is not None:
            times_ms[trial.label].append(trial.step_ms)
    bars = []
    for label, runs_ms in times_ms.items():
        mean_ms = fmean(runs_ms)
        runs = f" ({len(runs_ms)} runs)" if len(runs_ms) > 1 else ""
        bars.append(Bar(label, mean_ms, _ms(mean_ms) + runs))
    return bars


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
