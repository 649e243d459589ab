"""Splits the wait for a DALI iterator by its causes, and sizes the settings that would end it."""

import math
import re
import statistics
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.libraries.dataloader import spell
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import (
    Tally,
    as_location,
    locate_loader,
    passes_through,
)
from stoker.advisor.diagnosis.stages import BLOCKED_CORES, IDLE, wait_in
from stoker.advisor.diagnosis.step_model import HEADROOM, Costs, affordable_workers
from stoker.advisor.judging.fixes import Need
from stoker.advisor.report.schema import Location, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.tools.evidence.pipelines import DaliOperator, DaliSource, TaskTime
from stoker.tools.evidence.stacks import Sample, Stack, users_frame

DaliWait = Literal["operators", "serial_source", "parallel_source", "hand_over", "rebuilding"]

_CALLING_SOURCE = re.compile(r"/dali/pipeline\.py:_iter_setup$")
_LEAST_STEPS = 20

_LEAST_SPEEDUP = 1.1
_MAX_DEPTH = 16
_SOURCE_RISK = (
    "Each worker gets a copy of the source, which must keep no state between calls. Use "
    'py_start_method="spawn", or start the workers before CUDA.'
)
_PER_SAMPLE = (
    "a function that takes DALI's SampleInfo and returns one sample, with batch=False, "
    "parallel=True"
)


class PoolTime(NamedTuple):
    """Threads or processes that work side by side, and their time for one batch."""

    size: int
    cpu_s: float
    queued_s: float

    def busy_share(self, step_s: float) -> float:
        return min((self.cpu_s + self.queued_s) / self.size / step_s, 1)


class SerialSource(NamedTuple):
    """How a serial source's time splits into running and blocked, with the user's line for each."""

    running_share: float
    blocked_share: float
    running_at: Location | None
    blocked_at: Location | None


class Bursts(NamedTuple):
    """A few steps hold nearly all of the wait."""

    share_of_steps: float
    wait_s: float
    # There are no more of them than starts of an epoch.
    start_epochs: bool


class DaliTimes:
    """One rank's DALI iterator. Times are for one batch."""

    def __init__(self, job: JobProfile) -> None:
        self.rank = rank = job.most_starved_rank
        self.ledger = ledger = rank.slowest_ledger
        assert ledger.loader
        assert ledger.loader.dali
        self.pipeline = ledger.loader.dali
        self.location = locate_loader(rank.trainer, ledger.loader)
        self.cores = job.cores
        self.step_s = rank.seconds / (ledger.steps or 1)
        self._host_wait_s = ledger.seconds.get("wait", 0) / (ledger.steps or 1)
        lost = ledger.lost_s("wait") / rank.seconds
        self._lost_share = min(lost, rank.share(parts.WAIT)) + job.rotating_input_share

    def _wall_s(self, wait: DaliWait) -> float:
        """Returns a wait's seconds. CPU time to receive from a parallel source is hand-over."""
        waits = self.pipeline.waits
        moved = {"hand_over": 1, "parallel_source": -1}.get(wait, 0) * waits.parallel_source.cpu_s
        return max(float(getattr(waits, wait).wall_s) + moved, 0)

    def _part(self, wait: DaliWait) -> float:
        return self._wall_s(wait) / (sum(map(self._wall_s, get_args(DaliWait))) or 1)

    def share(self, wait: DaliWait) -> float:
        """Returns the share of the step that is lost to a wait, without what a busy GPU hid."""
        return self._lost_share * self._part(wait)

    def host_s(self, wait: DaliWait) -> float:
        """Returns the training thread's seconds in a wait, whatever the GPU did meanwhile."""
        return self._host_wait_s * self._part(wait)

    @cached_property
    def _serial_samples(self) -> list[tuple[Stack, Sample]]:
        resolve = self.rank.trainer.resolve
        pairs = ((_inside_dali(resolve(sample.stack)), sample) for sample in self.ledger.samples)
        return [pair for pair in pairs if passes_through(pair[0], _CALLING_SOURCE)]

    @cached_property
    def _busy_programs_share(self) -> float:
        """The share of the serial source's time spent waiting for programs that compute."""
        samples = self._serial_samples
        share = sum(each.blocked_s for stack, each in samples if wait_in(stack) == "program")
        share /= sum(each.running_s + each.blocked_s for _, each in samples) or 1
        cores = self.cores.used_beside(self.rank.trainer.cpu)
        waited_s = share * self.host_s("serial_source")
        return share if cores is None or cores * self.step_s >= BLOCKED_CORES * waited_s else 0

    @cached_property
    def serial_source(self) -> SerialSource:
        running, blocked, idle_s = Tally(), Tally(), 0.0
        for stack, sample in self._serial_samples:
            frame = users_frame(stack)
            running.add(frame, sample.running_s)
            if wait_in(stack) == "program":
                (running if self._busy_programs_share else blocked).add(frame, sample.blocked_s)
            elif passes_through(stack, IDLE):  # for threads or processes of its own
                idle_s += sample.blocked_s
            else:
                blocked.add(frame, sample.blocked_s)
        time, use = self.pipeline.waits.serial_source, self.rank.trainer.cpu
        cpu = min(time.cpu_s / (time.wall_s or 1), 1)
        queued = cpu * (use.queued_s or 0) / (use.thread_s or 1)
        # Samples overstate blocking, and clocks take a quota's pauses for it.
        sampled = blocked.seconds / (running.seconds + blocked.seconds + idle_s or 1)
        return SerialSource(
            running_share=min(cpu + queued + self._busy_programs_share, 1),
            blocked_share=max(min(1 - cpu - queued, sampled), 0),
            running_at=running.location() if running.seconds else None,
            blocked_at=blocked.location() if blocked.seconds else None,
        )

    def _pool(self, size: int, time: TaskTime) -> PoolTime | None:
        batches = self.pipeline.use.batches
        return PoolTime(size, time.cpu_s / batches, time.queued_s / batches) if batches else None

    @property
    def threads(self) -> PoolTime | None:
        pipeline, pool, executor = self.pipeline, self.pipeline.use.pool, self.pipeline.use.executor
        if pipeline.num_threads == 1:  # the executor then does part of that thread's work itself
            pool = TaskTime(
                cpu_s=pool.cpu_s + executor.cpu_s, queued_s=pool.queued_s + executor.queued_s
            )
        return self._pool(pipeline.num_threads * pipeline.pipelines, pool)

    @property
    def executor(self) -> PoolTime | None:
        return self._pool(self.pipeline.pipelines, self.pipeline.use.executor)

    @property
    def source_workers(self) -> PoolTime | None:
        """The parallel source's workers that it can keep busy. None without such a source."""
        source = self.source(parallel=True)
        if source is None:
            return None
        at_once = {"samples": math.inf, "batches": source.prefetch_queue_depth, "iterator": 1}
        size = int(min(source.py_num_workers, at_once[source.gives])) * self.pipeline.pipelines
        return self._pool(size, self.pipeline.use.source_workers)

    @property
    def busy_cores(self) -> float | None:
        use, workers = self.rank.trainer.cpu, self.source_workers
        if not use.wall_s:
            return None
        beside_s = workers.cpu_s if workers else 0
        if self._busy_programs_share:
            beside_s = max(beside_s, (self.cores.used_beside(use) or 0) * self.step_s)
        return use.process_s / use.wall_s + beside_s / self.step_s

    def source(self, parallel: bool) -> DaliSource | None:
        return next((s for s in self.pipeline.sources if bool(s.py_num_workers) == parallel), None)

    def operator(self, pattern: str, device: str | None = None) -> DaliOperator | None:
        named = (each for each in self.pipeline.operators if re.search(pattern, each.name, re.I))
        return next((each for each in named if device in (None, each.device)), None)

    def declaration(self, part: DaliOperator | DaliSource | None) -> Location | None:
        return as_location(part.declared_at) if part and part.declared_at else self.location

    @cached_property
    def bursts(self) -> Bursts | None:
        steps = self.ledger.first_steps
        usual_s = statistics.median(step.seconds for step in steps) if steps else 0
        # Against the usual wait, as a serial source adds the same to every step.
        floor_s = statistics.median(step.wait_s for step in steps) if steps else 0
        long_s = [step.wait_s for step in steps if step.wait_s > floor_s + usual_s / 2]
        background_s = len(steps) * (self.host_s("operators") + self.host_s("parallel_source"))
        if len(steps) < _LEAST_STEPS or len(long_s) < 3 or sum(long_s) < 0.75 * background_s:
            return None
        share = len(long_s) / len(steps)
        restarts = self.ledger.restarts / (self.ledger.steps or 1)
        # DALI's own readers go on into the next epoch. An external source stops at each one's end.
        start_epochs = bool(self.pipeline.sources) and share <= 1.5 * restarts
        return Bursts(share, statistics.median(long_s), start_epochs)


def _inside_dali(stack: Stack) -> Stack:
    """Returns the stack without the loop's frames, whose line is only `for batch in loader`."""
    depth = next((n for n, frame in enumerate(stack) if "/nvidia/dali/" in frame.file), len(stack))
    return stack[depth:]


def _free_step_s(times: DaliTimes, lost_share: float) -> float:
    return times.step_s * max(1 - lost_share, 0.01)


def _speedup(times: DaliTimes, lost_share: float, work_s: float, count: int) -> float:
    """Returns the gain once `count` threads or workers share a batch's work."""
    then = Costs(
        model_s=_free_step_s(times, lost_share),
        making_s=work_s,
        workers=count,
        cores=times.cores.free_for_rank,
        cpu_s=(times.busy_cores or 0) * times.step_s,
    )
    return times.step_s / then.step_s


def _count(times: DaliTimes, lost_share: float, work_s: float, cores_each: float = 1) -> int:
    needed = math.ceil(HEADROOM * work_s / _free_step_s(times, lost_share))
    return max(affordable_workers(needed, times.cores, cores_each), 1)


def _item(
    action: str, settings: dict[str, Setting], speedup: float, risk: str | None
) -> PlanItem | None:
    if speedup < _LEAST_SPEEDUP:
        return None
    return PlanItem(
        action=action,
        settings=settings,
        speedup=round(speedup, 2),
        basis="predicted",
        risk=risk,
        guides=["dali"],
        needs=[Need.WORKERS] if "py_num_workers" in settings else [],
    )


def more_threads(times: DaliTimes, threads: PoolTime) -> PlanItem | None:
    """Returns the advice to raise num_threads, or None if the cores leave nothing to gain."""
    share, pipelines = times.share("operators"), times.pipeline.pipelines
    # Operators share a batch out by the sample.
    each = min(
        math.ceil(_count(times, share, threads.cpu_s) / pipelines), times.pipeline.batch_size
    )
    if each <= times.pipeline.num_threads:
        return None
    action = f"Set num_threads={each} on the pipeline of the iterator at {place(times.location)}."
    speedup = _speedup(times, share, threads.cpu_s, each * pipelines)
    return _item(action, {"num_threads": each}, speedup, None)


def more_source_workers(
    times: DaliTimes, lost_share: float, work_s: float, cpu_s: float, now: int
) -> PlanItem | None:
    """Returns the advice to give the source more workers than `now`, which is 0 if it is serial."""
    count = _count(times, lost_share, work_s, cpu_s / work_s)
    if count <= now:
        return None
    source = times.source(parallel=now > 0)
    settings: dict[str, Setting] = {"py_num_workers": math.ceil(count / times.pipeline.pipelines)}
    where, on_pipeline = place(times.declaration(source)), f"{spell(settings)} on its pipeline"
    if source is None:
        action = f"Replace iter_setup by an external source: {_PER_SAMPLE}. Set {on_pipeline}."
    elif source.gives != "samples":
        action = f"Make the external source at {where} {_PER_SAMPLE}. Set {on_pipeline}."
    elif now:
        action = f"For the external source at {where}, set {on_pipeline}."
    else:
        action = f"Set parallel=True on the external source at {where}, and {on_pipeline}."
    if not now:
        settings["parallel"] = True
    speedup = _speedup(times, lost_share, work_s, count)
    return _item(action, settings, speedup, _SOURCE_RISK)


def deeper_prefetch(times: DaliTimes, bursts: Bursts, share: float, of_source: bool) -> PlanItem:
    source = times.source(parallel=True) if of_source else None
    now = (source or times.pipeline).prefetch_queue_depth
    more = math.ceil(bursts.wait_s / _free_step_s(times, share))
    depth = now + min(more + 1, _MAX_DEPTH)
    where = place(times.declaration(source))
    owner = "the external source" if source else "the pipeline of the iterator"
    return PlanItem(
        action=f"Set prefetch_queue_depth={depth} on {owner} at {where}, so that finished batches "
        "cover for a slow one.",
        settings={"prefetch_queue_depth": depth},
        risk="Each batch in the queue takes memory. It cannot lift the pipeline's mean rate.",
        guides=["dali"],
    )
