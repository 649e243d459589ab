"""Predicts the step under changes that no trial can make."""

from collections.abc import Iterator
from dataclasses import replace

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.step_model import Costs, costs_without_stage
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report.schema import Limit, Prediction, Predictions
from stoker.advisor.report.text import place

_HOURS_A_DAY = 24
_LEAST_STAGE_SHARE = 0.2


def predict(job: JobProfile, price: float | None) -> Predictions | None:
    """Returns the gain from each change, made alone to the job as it is."""
    now = job.library.costs() if job.ranks and job.most_starved_rank.step_s else None
    if now is None:
        return None
    rows = []
    for change, costs in _changes(job, now):
        step_s, limit = costs.step()
        limit = job.source.reads_from if limit == "storage" else limit
        rows.append(_row(change, max(now.step_s / step_s, 1), limit, job.world_size, price))
    return Predictions(gpus=job.world_size, gpu_hour_price=price, changes=rows)


def with_proven(predictions: Predictions | None, speedup: float | None) -> Predictions | None:
    """Returns the predictions, led by the speedup that tuning measured."""
    if not (predictions and speedup):
        return predictions
    gpus, price = predictions.gpus, predictions.gpu_hour_price
    proven = _row("the proven fix (measured)", speedup, None, gpus, price)
    return Predictions(gpus=gpus, gpu_hour_price=price, changes=[proven, *predictions.changes])


def _row(
    change: str, speedup: float, limit: Limit | None, gpus: int, price: float | None
) -> Prediction:
    hours = gpus * _HOURS_A_DAY * (1 - 1 / speedup)
    return Prediction(
        change=change,
        speedup=round(speedup, 2),
        basis="predicted" if limit else "measured",
        next_limit=limit,
        gpu_hours_saved_per_day=round(hours, 1),
        money_saved_per_day=None if price is None else round(hours * price, 2),
    )


def _changes(job: JobProfile, now: Costs) -> Iterator[tuple[str, Costs]]:
    split, reads_files = job.wait_split, job.source.reads_from == "storage"
    if split and split.making >= NOTABLE_SHARE:
        pipeline = split.pipeline
        working = [each for each in pipeline.stages.items() if not each[0].is_waiting]
        for name, tally in working[:2]:
            is_costly = tally.seconds >= _LEAST_STAGE_SHARE * pipeline.fetch_s
            if is_costly and (freed := costs_without_stage(now, pipeline, name)):
                where = place(tally.location() or pipeline.location)
                yield f"{name.name} ({where}) free or cached", freed
        if reads_files and pipeline.stage_s("blocked") >= now.blocked_s / 2:
            yield "no waits for reads, as on a local disk", replace(now, blocked_s=0)
        if not now.workers:
            yield "twice the cores, still no workers", now
        elif reads_files and not pipeline.idle_workers:
            doubled = replace(now, cores=2 * now.cores, workers=2 * now.workers)
            yield "twice the cores and workers", doubled
    elif (
        not split and reads_files and job.most_starved_rank.share(parts.BATCH_CODE) >= NOTABLE_SHARE
    ):
        where = place(job.most_starved_rank.parts[parts.BATCH_CODE].location())
        yield f"the batch code ({where}) free or cached", replace(now, making_s=0)
    yield "a GPU twice as fast", replace(now, model_s=now.model_s / 2)
