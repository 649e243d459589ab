"""What to change in a tf.data pipeline: a slow stage, the stages' order, or where it runs."""

import math
from collections.abc import Iterator

from stoker.advisor.diagnosis.libraries.tf_times import TfTimes, TimedStage
from stoker.advisor.diagnosis.stages import BLOCKED_CORES
from stoker.advisor.diagnosis.step_model import HEADROOM
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import NotAdvised, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, duration

_MOST_CALLS = 64
_RANDOM_STREAMS = "Random ops in it draw in another order."
_KERAS_ADVICE = {
    "arrays": "Take several steps in each call: raise steps_per_execution in compile.",
    "generator": "Turn the generator into a keras.utils.PyDataset, and give that workers.",
    "PyDataset": "Give the PyDataset {more}workers: pass workers=N to its super().__init__, with "
    "use_multiprocessing=True if it computes in Python.",
}

_AT_MOST_ONCE = (
    "Use ShardingPolicy.DYNAMIC: OFF gives each sample once for each worker. DYNAMIC changes the "
    "order, and loses samples when a worker restarts. The network must carry the batches."
)


def in_parallel(times: TfTimes, stage: TimedStage) -> PlanItem:
    """Returns the advice to run a stage that computes on several cores."""
    # The cores must still do the whole step's work.
    use = times.rank.trainer.cpu
    busy_cores = use.process_s / use.wall_s if use.wall_s else times.busy_cores
    least_s = times.step_s * busy_cores / times.cores.for_rank
    predictable = times.state == "computing" and not stage.record.python and not times.is_crowded
    speedup = _speedup(times, stage, times.cores.for_rank, least_s) if predictable else None
    argument = "num_parallel_reads" if stage.record.kind == "reader" else "num_parallel_calls"
    python_risk = "Python code gains only while it lets go of the GIL, and must be thread-safe."
    return PlanItem(
        action=f"Pass {argument}=tf.data.AUTOTUNE to the {stage.name} at {place(stage.location)}.",
        settings={argument: "AUTOTUNE"},
        speedup=speedup,
        basis="predicted" if speedup else "guide",
        risk=python_risk if stage.record.python else _RANDOM_STREAMS,
        guides=["tf-data"],
    )


def overlap_reads(times: TfTimes, stage: TimedStage) -> PlanItem:
    """Returns the advice to overlap a stage's reads, which may outnumber the cores."""
    kind, at = stage.record.kind, place(stage.location)
    if times.keras_input:
        return _for_keras(times, times.keras_input)
    if kind not in ("map", "reader", "interleave", "flat_map") or not stage.is_users:
        return PlanItem(
            action=f"Overlap the reads of the {stage.name} at {at}: read in a parallel map or "
            "interleave over file names, with a thread for each read "
            "(threading.private_threadpool_size in tf.data.Options).",
            guides=["tf-data", "storage-latency"],
        )
    needed = (stage.seconds or times.step_s * stage.calls) / times.free_step_s
    calls = min(max(math.ceil(HEADROOM * needed), 2 * math.ceil(stage.calls)), _MOST_CALLS)
    settings: dict[str, Setting] = {"num_parallel_calls": calls, "deterministic": False}
    if kind == "reader":
        settings = {"num_parallel_reads": calls}
    elif kind != "map":
        settings = {"cycle_length": calls, **settings}
    arguments = ", ".join(f"{name}={value}" for name, value in settings.items())
    action = f"Pass {arguments} to the {stage.name} at {at}."
    if kind == "flat_map":
        action = f"Replace flat_map at {at} with interleave({arguments})."
    cores = math.ceil(times.cores.for_rank)
    uses_pool = kind != "reader" and not stage.record.own_threads
    if uses_pool and calls > (times.record.pool_threads or cores):
        settings["private_threadpool_size"] = calls + cores
        action += (
            f" Set threading.private_threadpool_size = {calls + cores} on a tf.data.Options, and "
            "pass that to with_options: each call that waits holds one of tf.data's threads."
        )
    speedup = _speedup(times, stage, calls, times.batch_cpu_s / times.cores.for_rank)
    return PlanItem(
        action=action,
        settings=settings,
        speedup=speedup,
        basis="predicted" if speedup else "guide",
        risk="The order of samples changes. The storage must serve that many reads at once.",
        guides=["tf-data", "storage-latency"],
    )


def _for_keras(times: TfTimes, given: str) -> PlanItem:
    action = _KERAS_ADVICE[given].format(more="more " * times.has_keras_workers)
    needs: list[str] = [] if given == "arrays" else [Need.WORKERS]
    return PlanItem(action=action, guides=["keras-generators"], needs=needs)


def cheaper(times: TfTimes, stage: TimedStage) -> PlanItem:
    at = place(stage.location)
    if times.keras_input and not (times.has_keras_workers and times.fills_cores):
        return _for_keras(times, times.keras_input)
    if times.keras_input:
        action = "Do the PyDataset's work once beforehand: its workers use all the cores."
    elif times.helper_cores >= BLOCKED_CORES:
        action = (
            f"Do the work that the {stage.name} at {at} leaves to another process once beforehand, "
            "or with a library, which starts no program for each element."
        )
    elif stage.record.python:
        action = (
            f"Rewrite the Python code of the {stage.name} at {at} with TensorFlow ops, which run "
            "outside the GIL, or do its work once beforehand."
        )
    elif not stage.is_users and not stage.record.random:
        action = (
            f"A library makes the {stage.name} at {at}. Put cache() and then shuffle() after it, "
            "if what it gives fits in memory or on a local disk, or store smaller files."
        )
    elif stage.record.random:
        action = f"Make the {stage.name} at {at} cheaper: run it on whole batches, or in the model."
    else:
        action = (
            f"Make the {stage.name} at {at} cheaper: run it on whole batches, or put cache() after "
            "it, ahead of any shuffle, if what it gives fits in memory or on a local disk."
        )
    return PlanItem(action=action, guides=["tf-data"])


def _speedup(times: TfTimes, stage: TimedStage, calls: float, least_s: float) -> float | None:
    if not stage.seconds:
        return None
    others_s = [
        other.pace_s
        for other in times.stages
        if other is not stage and other.record.kind != "service"
    ]
    saved_s = stage.pace_s - stage.seconds / calls
    step_s = max(times.free_step_s, times.step_s - saved_s, least_s, *others_s)
    return round(times.step_s / step_s, 2) if times.step_s > 1.05 * step_s else None


def service_would_not_help(reason: str) -> NotAdvised:
    reason = f"The tf.data service will not help: {reason}."
    return NotAdvised(reason=reason, guide="tf-data-service")


def weigh_service(times: TfTimes) -> PlanItem | NotAdvised | None:
    """Returns advice for or against the service, or None if the evidence does not say."""
    if times.record.service or times.state == "unknown":
        return None
    if times.keras_input:
        return service_would_not_help("it runs only tf.data pipelines, and fit is not given one")
    if times.is_timed and not times.slow_stages:
        return service_would_not_help("no stage is slow")
    if times.state == "blocked":
        return service_would_not_help(
            "the pipeline waits for reads and not for a CPU, and more reads can overlap here"
        )
    if any(stage.record.python for stage in times.slow_stages):
        return service_would_not_help(
            "workers on other machines cannot run the slow stage's Python code"
        )
    cores = times.cores.for_rank
    needed_cores = times.batch_cpu_s / times.free_step_s
    if not times.fills_cores:
        others = times.cores.used_by_others or 0
        return service_would_not_help(
            f"the pipeline uses {times.busy_cores:.1f} of {counted(cores, 'core')} here, so "
            + ("take back what other programs use" if others >= 0.5 else "use the idle ones")
            + " first"
        )
    workers = math.ceil(needed_cores / cores)
    return PlanItem(
        action=f"Move the pipeline to the tf.data service, with {counted(workers, 'worker')} of "
        f"{counted(cores, 'core')} for each trainer: a batch costs {duration(times.batch_cpu_s)} "
        f"of CPU, and with free input a step takes {duration(times.free_step_s)} or less, which "
        f"needs at least {counted(needed_cores, 'core')}.",
        speedup=round(times.step_s / times.free_step_s, 2),
        basis="predicted",
        risk=_AT_MOST_ONCE,
        guides=["tf-data-service"],
        needs=[Need.HARDWARE],
    )


def more_service_workers(times: TfTimes, address: str) -> PlanItem:
    factor, now = round(times.step_s / times.free_step_s, 2), times.service_workers
    amount = (
        f"about {math.ceil(now * factor)} workers, where it has {now}"
        if now
        else f"about {factor:.1f} times as many workers"
    )
    return PlanItem(
        action=f"Give the service {amount}, on cores of their own. `stoker stream {address}` "
        "measures what they deliver.",
        speedup=factor,
        basis="predicted",
        risk="More workers do not help if the dispatcher, the storage or the network is the limit.",
        guides=["tf-data-service"],
        needs=[Need.WORKERS, Need.HARDWARE],
    )


def misplaced_stages(times: TfTimes) -> Iterator[Diagnosis]:
    """Yields each cache or service whose place gives wrong data, or repeats costly work."""
    for stage in times.stages:
        if stage.record.kind == "cache" and stage.is_users:
            found = _too_late(times, stage) if times.rank.trains else None
            if found := found or _too_early(times, stage):
                yield found
        elif stage.record.service and (found := _unsharded(times, stage)):
            yield found


def _after(times: TfTimes, stage: TimedStage) -> list[TimedStage]:
    """Returns the stages that follow this one, nearest first."""
    return [times.stages[position] for position in times.record.consumers(stage.position)]


def _before(times: TfTimes, stage: TimedStage) -> list[TimedStage]:
    return [other for other in times.stages if stage in _after(times, other)]


def _too_late(times: TfTimes, cache: TimedStage) -> Diagnosis | None:
    shuffles_again = any(each.record.kind == "shuffle" for each in _after(times, cache))
    for stage in _before(times, cache):
        record, at = stage.record, place(stage.location)
        if record.kind == "take":  # it was meant to be a fixed sample
            return None
        if record.kind == "repeat" and record.size == -1:
            harm = f"after an endless repeat ({at}), so it is never read and grows without end"
        elif record.kind == "map" and record.random:
            harm = f"after a random map ({at}), so every epoch gets the first one's random values"
        elif record.kind == "shuffle" and record.random and stage.is_users and not shuffles_again:
            harm = f"after shuffle ({at}), so every epoch has the first one's order"
        else:
            continue
        return Diagnosis.of(
            Cause.MISPLACED_CACHE,
            f"cache() comes {harm}.",
            PlanItem(
                action=f"Move cache() from {place(cache.location)} to before the "
                f"{stage.name} at {at}.",
                risk="The data changes, as it should. What now follows the cache runs again "
                "in each epoch.",
                guides=["tf-data"],
            ),
            location=cache.location,
            breaks_job=True,
        )
    return None


def _too_early(times: TfTimes, cache: TimedStage) -> Diagnosis | None:
    if not times.is_sure_of_wait or times.wait_share < NOTABLE_SHARE:
        return None
    for stage in _after(times, cache):
        record = stage.record
        if record.may_be_random or record.kind == "cache":
            return None
        if record.kind == "map" and stage in times.slow_stages:
            if any(later.record.kind == "cache" for later in _after(times, stage)):
                return None
            at = place(stage.location)
            cost = [f"It takes {duration(stage.seconds)} for each batch."] if stage.seconds else []
            unsure = "Only if its Python code gives the same in each epoch. " * record.python
            return Diagnosis.of(
                Cause.MISPLACED_CACHE,
                f"cache() comes before the slow map ({at}), which so runs again in "
                "each epoch, although nothing random was seen in it.",
                PlanItem(
                    action=f"Move cache() from {place(cache.location)} to after the map at "
                    f"{at}, and keep any shuffle and repeat after both. The first epoch "
                    "gains nothing.",
                    speedup=round(times.step_s / times.free_step_s, 2),
                    basis="predicted",
                    risk=f"{unsure}What the map gives must fit in memory, or in a local file.",
                    guides=["tf-data"],
                ),
                evidence=cost,
                location=cache.location,
                cost_share=times.wait_share,
            )
    return None


def _unsharded(times: TfTimes, stage: TimedStage) -> Diagnosis | None:
    service, workers = stage.record.service, times.service_workers or 0
    if not service or service.sharding != "OFF" or workers < 2:
        return None
    remote = [each.record for each in _before(times, stage)]
    # Endless streams that each worker shuffles in its own way have no epochs to repeat within.
    if any(each.kind == "repeat" and each.size == -1 for each in remote) and any(
        each.kind == "shuffle" and not each.seeded for each in remote
    ):
        return None
    return Diagnosis.of(
        Cause.DUPLICATED_SAMPLES,
        f"The tf.data service's {workers} workers each give the whole data set, so "
        f"each sample comes {workers} times.",
        PlanItem(
            action=f"Use processing_mode=ShardingPolicy.DYNAMIC at {place(stage.location)}.",
            risk="DYNAMIC gives each sample at most once: a worker that restarts loses the "
            "rest of its split.",
            guides=["tf-data-service"],
        ),
        evidence=["Its sharding policy is OFF, which is also called parallel_epochs."],
        location=stage.location,
        breaks_job=True,
    )
