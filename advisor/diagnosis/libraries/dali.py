"""NVIDIA DALI: an iterator that training draws from, or a pipeline behind a DataLoader."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.feed import Explanation, Feed, Library, Stage, WorkerPool
from stoker.advisor.diagnosis.libraries.dali_times import (
    Bursts,
    DaliTimes,
    PoolTime,
    deeper_prefetch,
    more_source_workers,
    more_threads,
)
from stoker.advisor.diagnosis.parts import Kind
from stoker.advisor.diagnosis.pipeline import SATURATED_SHARE
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.step_model import Costs, costs_without_loader
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, Ways, alternatives
from stoker.advisor.judging.judge import NOTABLE_SHARE
from stoker.advisor.report.schema import Location, PlanItem, Setting
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, duration
from stoker.tools.evidence.processes import Ledger, LoaderRecord

_IMAGE_DECODER = r"decoders\.image|image_?decoder"
_LEAST_READINGS = 5
# Above this there is no slack from which a deeper queue could fill.
_FULL_SHARE = 0.85
_GIL = Kind("waiting for DALI's Python code", "input")
_TIME_THE_OPERATORS = PlanItem(
    action="Record the job with Nsight Systems (`nsys profile`), which times each DALI operator.",
    guides=["dali"],
)
_NEARER_DATA = alternatives(
    {
        FixKind.COPY_TO_LOCAL_DISK: "Copy the data to a local disk. DALI's threads and the GPU "
        "cannot speed up reading.",
        FixKind.PACK_INTO_SHARDS: "Pack the data into shards that are read in order "
        "(fn.readers.webdataset or tfrecord).",
    },
    "storage-latency",
)


class Dali(Library):
    name = "dali"
    title = "DALI"
    # DALI's proxy, or a data set that wraps one of its iterators.
    drawn_in = re.compile(r"/nvidia/dali/.*:(produce_data|__next__)$")

    @classmethod
    def feeds(cls, job: JobProfile) -> bool:
        return super().feeds(job) and bool(job.most_starved_rank.slowest_ledger.steps)

    @cached_property
    def times(self) -> DaliTimes:
        return DaliTimes(self.job)

    def feed(self) -> Feed:
        times, pools = self.times, list[WorkerPool]()
        for share, pools_of in (
            (times.share("operators") + self.rank.share(_GIL), _operators),
            (times.share("serial_source"), _serial_source),
            (times.share("parallel_source"), _parallel_source),
        ):
            if share >= NOTABLE_SHARE:
                pools += pools_of(times, WorkerPool(wait_share=share))
        return Feed(
            self,
            wait_share=self.rank.share(parts.WAIT, _GIL),
            location=times.location,
            rank=self.job.starved_alone,
            pools=pools,
            restart_share=times.share("rebuilding"),
            hand_over_share=times.share("hand_over"),
        )

    @classmethod
    def upstream_of(cls, job: JobProfile) -> Feed | None:
        pipeline = job.pipeline
        if not pipeline or pipeline.fed_by != cls.name:
            return None
        check = (
            'Check that the DALI pipeline decodes with device="mixed", and that its num_threads '
            "uses the idle cores."
        )
        why = Explanation(
            "The DataLoader waits for a DALI pipeline: its own settings are not the cause.",
            [check, _TIME_THE_OPERATORS],
            ["A pipeline behind a DataLoader is not looked into."],
            cause=Cause.DALI_PIPELINE,
        )
        pool = WorkerPool(wait_share=pipeline.wait_s / pipeline.step_s, unexplained=why)
        return Feed(cls(job), pool.wait_share, pipeline.location, pools=[pool])

    def explain_restart(self, share: float) -> Explanation:
        where = place(self.times.location)
        return Explanation(
            "The DALI iterator is built anew for each pass, and starts with no batch.",
            [_fix(f"Build the iterator at {where} and its pipeline once, with auto_reset=True.")],
        )

    def explain_hand_over(self, share: float) -> Explanation:
        ways: Ways = {
            Need.BATCH_SIZE: "Give the iterator at {place} fewer, larger batches.",
            None: "Pass an external source's samples encoded or as uint8, as one array for each "
            "batch.",
        }
        return Explanation(
            "Passing batches into and out of DALI holds up the training thread.",
            alternatives(ways, "dali", place=place(self.times.location)),
            [f"That takes {duration(self.times.host_s('hand_over'))} a batch."],
        )

    def costs(self) -> Costs | None:
        """Returns the job's costs, counting all of DALI's background work as one worker."""
        times, plain = self.times, costs_without_loader(self.rank)
        waiting = times.share("operators") + times.share("parallel_source")
        pools = [pool for pool in (times.threads, times.source_workers) if pool]
        if not pools or (waiting >= NOTABLE_SHARE and times.bursts):
            return None
        pace_s = max(pool.cpu_s / pool.size for pool in pools)
        return replace(
            plain,
            making_s=times.step_s if waiting >= NOTABLE_SHARE else pace_s,
            serial_input_s=max(plain.serial_input_s - waiting * times.step_s, 0),
            workers=1,
        )

    @staticmethod
    def settings(loader: LoaderRecord) -> dict[str, Setting]:
        return loader.dali.settings() if loader.dali else {}

    @staticmethod
    def gil_wait(ledger: Ledger) -> Kind | None:
        dali = ledger.loader.dali if ledger.loader else None
        if not (dali and dali.runs_python and dali.use.batches and ledger.steps):
            return None
        step_s = sum(ledger.seconds.values()) / ledger.steps
        return _GIL if dali.use.executor.cpu_s / dali.use.batches >= step_s / 2 else None


def _operators(times: DaliTimes, pool: WorkerPool) -> Iterator[WorkerPool]:
    threads, executor, use = times.threads, times.executor, times.pipeline.use
    if not times.pipeline.runs_ahead:
        yield replace(pool, size=0, short_queue=_synchronous(times))
        return
    if threads is None or executor is None:
        yield _unexplained(pool, "its operators")
        return
    busy = threads.busy_share(times.step_s)
    evidence = (
        f"DALI's {counted(threads.size, 'thread')}: {busy:.0%} busy, "
        f"with {duration(threads.cpu_s)} of CPU time a batch."
    )
    pool = replace(pool, size=threads.size, evidence=[evidence])
    in_io = use.readings_in_io / use.readings if use.readings >= _LEAST_READINGS else 0
    if in_io >= 0.5 and busy < SATURATED_SHARE:
        yield replace(
            pool, stages=[_reading(f"It was blocked on reading {in_io:.0%} of the time.")]
        )
    elif _is_held_by_python(times, executor):
        yield replace(pool, stages=[_python_function(times, executor)])
    elif times.bursts and busy < _FULL_SHARE:
        yield _uneven(times, pool, times.bursts, of_source=False)
    elif busy >= SATURATED_SHARE:
        yield from _saturated(times, pool, threads)
    else:
        if any(operator.device != "cpu" for operator in times.pipeline.operators):
            evidence += " Its operators on the GPU were not timed."
        yield _unexplained(replace(pool, evidence=[evidence]), "its operators")


def _saturated(times: DaliTimes, pool: WorkerPool, threads: PoolTime) -> Iterator[WorkerPool]:
    decoder, free_cores = times.operator(_IMAGE_DECODER, device="cpu"), times.cores.free_for_rank
    if decoder and times.rank.trainer.uses_cuda:
        location = times.declaration(decoder)
        fix = _fix(
            f'Set device="mixed" on the decoder at {place(location)}, and give the pipeline a '
            "device_id: decoding and the operators after it then run on the GPU.",
            risk="The images' format was not seen: only JPEG and JPEG 2000 are decoded on the "
            "GPU. It takes GPU time and memory.",
        )
        summary = "DALI decodes images on the CPU while the GPU waits for them."
        evidence = [*pool.evidence, "That time is not split by operator."]
        stage = Stage(
            kind="decode", summary=summary, location=location, evidence=evidence, fixes=[fix]
        )
        yield replace(pool, stages=[stage])
    if more := more_threads(times, threads):
        yield replace(
            pool,
            summary="The DALI pipeline has too few threads, and there are cores for more.",
            evidence=[
                *pool.evidence,
                f"This rank may use {counted(times.cores.for_rank, 'core')}.",
            ],
            more_workers=[more],
            winnable_share=1 - 1 / (more.speedup or 1),
        )
    elif (times.busy_cores or 0) > 0.75 * free_cores or threads.size >= free_cores:
        yield replace(pool, lacks_cores=True)
    else:
        yield _unexplained(pool, "its operators")


def _is_held_by_python(times: DaliTimes, executor: PoolTime) -> bool:
    """Returns whether the thread that runs Python functions is the pipeline's busiest."""
    # With a pool of one thread the executor decodes too, and the two cannot be told apart.
    if times.pipeline.num_threads == 1 and times.operator(_IMAGE_DECODER):
        return False
    pool = times.pipeline.use.pool.cpu_s / times.pipeline.num_threads
    is_busiest = (
        times.pipeline.use.executor.cpu_s > pool and executor.busy_share(times.step_s) >= 0.5
    )
    return is_busiest and times.pipeline.runs_python


def _python_function(times: DaliTimes, executor: PoolTime) -> Stage:
    # Only decoders and Python functions say where they were declared.
    located = (each for each in times.pipeline.operators if each.declared_at)
    location = times.declaration(
        next((op for op in located if "decoder" not in op.name.lower()), None)
    )
    fix = _fix(
        f"Replace the Python function at {place(location)} with DALI's own operators, or move its "
        "work into a parallel external source."
    )
    return Stage(
        kind="transform",
        summary="A Python function in the DALI pipeline runs on one thread, and shares the GIL.",
        evidence=[f"The thread that runs it takes {duration(executor.cpu_s)} a batch."],
        location=location,
        fixes=[fix],
    )


def _synchronous(times: DaliTimes) -> Explanation:
    fix = _fix(
        "Remove exec_async=False and exec_pipelined=False from the pipeline of the iterator at "
        f"{place(times.location)}.",
        risk="Old DALI releases need them for Python functions.",
    )
    summary = "The DALI pipeline is synchronous, so training stops while each batch is made."
    return Explanation(
        summary, [fix], [f"That takes {duration(times.host_s('operators'))} a batch."]
    )


def _serial_source(times: DaliTimes, pool: WorkerPool) -> Iterator[WorkerPool]:
    work_s, source = times.host_s("serial_source"), times.serial_source
    declared = times.declaration(times.source(parallel=False))
    more = more_source_workers(
        times, pool.wait_share, work_s, work_s * (1 - source.blocked_share), now=0
    )
    yield replace(
        pool,
        size=0,
        summary="DALI's external source is serial: training stops while it makes each batch.",
        evidence=[f"It runs on the training thread, for {duration(work_s)} a batch."],
        location=(source.blocked_at if source.blocked_share > 0.5 else source.running_at)
        or declared,
        more_workers=[more] if more else [],
    )
    blocked = f"The source is blocked for {source.blocked_share:.0%} of its time."
    running = source.running_share
    yield replace(
        pool,
        lacks_cores=more is None,
        evidence=["A parallel source would have no core to run on."],
        stages=[
            _reading(blocked, source.blocked_at, source.blocked_share),
            _computing(work_s * running, source.running_at or declared, running),
        ],
    )


def _parallel_source(times: DaliTimes, pool: WorkerPool) -> Iterator[WorkerPool]:
    workers, declared = times.source_workers, times.declaration(times.source(parallel=True))
    if workers is None:
        yield _unexplained(replace(pool, location=declared), "its parallel source")
        return
    busy = workers.busy_share(times.step_s)
    evidence = f"The source's {counted(workers.size, 'worker')}: {busy:.0%} busy."
    pool = replace(pool, size=workers.size, evidence=[evidence], has_every_stage=True)
    if busy < SATURATED_SHARE and times.bursts:
        yield _uneven(times, replace(pool, location=declared), times.bursts, of_source=True)
        return
    work_s = times.step_s * workers.size if busy < SATURATED_SHARE else workers.cpu_s
    if more := more_source_workers(times, pool.wait_share, work_s, workers.cpu_s, workers.size):
        summary = "DALI's parallel source has too few workers at work to keep up."
        yield replace(pool, summary=summary, location=declared, more_workers=[more])
    # No clock has the time that their programs queue for a CPU, but it shows as full cores.
    fills_cores = workers.cpu_s / times.step_s >= SATURATED_SHARE * times.cores.free_for_rank
    if busy < 1 - SATURATED_SHARE and not fills_cores:
        evidence += " The rest is blocked: a sleep, or a lock that they share, looks the same."
        yield replace(pool, stages=[_reading(evidence, declared)])
    else:
        yield replace(
            pool, lacks_cores=not more, stages=[_computing(workers.cpu_s, declared, busy)]
        )


def _reading(evidence: str, location: Location | None = None, share: float = 1) -> Stage:
    return Stage(
        kind="blocked",
        share=share,
        summary="The DALI pipeline waits for storage or the network.",
        evidence=[evidence],
        location=location,
        fixes=_NEARER_DATA,
    )


def _computing(cpu_s: float, location: Location | None, share: float) -> Stage:
    fix = _fix(
        f"Make the external source ({place(location)}) cheaper: have it return raw or still "
        "encoded samples, and leave decoding and augmentation to DALI's operators."
    )
    summary = f"The external source's work takes {duration(cpu_s)} for each batch."
    return Stage(kind="transform", share=share, summary=summary, location=location, fixes=[fix])


def _uneven(times: DaliTimes, pool: WorkerPool, bursts: Bursts, of_source: bool) -> WorkerPool:
    waits = f"{bursts.share_of_steps:.0%} of the steps wait, {duration(bursts.wait_s)} each."
    cause, summary = None, "Some batches take longer than DALI's prefetch queue lasts."
    fix = deeper_prefetch(times, bursts, pool.wait_share, of_source)
    if bursts.start_epochs:
        cause, summary = Cause.WORKER_STARTUP, "DALI's queue runs empty at the end of each epoch."
        fix = _fix(
            "Let the external source run on without raising StopIteration, and count an epoch's "
            "batches in the training loop."
        )
    why = Explanation(summary, [fix], [waits, *pool.evidence], cause=cause)
    return replace(pool, short_queue=why)


def _unexplained(pool: WorkerPool, part: str) -> WorkerPool:
    summary = f"Training waits for DALI, in {part}. What holds that up was not seen."
    evidence = pool.evidence or ["This kernel does not say how DALI's threads spend their time."]
    why = Explanation(summary, [_TIME_THE_OPERATORS], evidence, cause=Cause.DALI_PIPELINE)
    return replace(pool, unexplained=why)


def _fix(action: str, risk: str | None = None) -> PlanItem:
    return PlanItem(action=action, risk=risk, guides=["dali"])
