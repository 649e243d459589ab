"""The job makes no batches. Start-up, compilation, validation and checkpoints are not hangs."""

import re
from collections.abc import Iterator, Sequence

from stoker.advisor.diagnosis.profile import JobProfile, WorkerIndex
from stoker.advisor.diagnosis.stacks import (
    Activity,
    activity_of,
    after_users_code,
    as_location,
    locate,
    locate_loader,
    passes_through,
)
from stoker.advisor.diagnosis.stages import SLEEP
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import Location, PlanItem
from stoker.advisor.report.text import place
from stoker.advisor.units import duration
from stoker.tools.evidence.job import Silence
from stoker.tools.evidence.pipelines import TfPipeline
from stoker.tools.evidence.processes import ProcessRecord, TrainerRecord, WorkerRecord
from stoker.tools.evidence.stacks import Stack

DEFAULT_PATIENCE_S = 120

_POOLS = re.compile(r"/concurrent/futures/|/multiprocessing/pool\.py")
_LOCKS = re.compile(r"/(threading|queue|synchronize|queues)\.py|/logging/.*:acquire$")
_LOCK_CALLS = re.compile(r"\.acquire\(|^with [\w.\[\]]+:|\.get\(\)")
_SAMPLER = re.compile(r":_next_index$")
_KERAS_EPOCH_END = re.compile(r"keras/.*:on_(epoch|train)_end$")
_IDLE_CORES = 0.1

_REOPEN = (
    "Create it inside each worker (on first use, or in worker_init_fn), or start workers with "
    "multiprocessing_context='spawn'."
)

_COLLECTIVE = re.compile(r"collective operation timeout|Timed out waiting \d+ms for (recv|send)")
# How the other ranks and the launcher then end.
_AFTERMATH = re.compile(
    r"NCCL|gloo|Dist\w+Error|ChildFailed|SignalExc|CalledProcess|timed out|signal: Terminated"
    r"|Interrupt|SystemExit|\.Empty|can only (test|join) a child process",
    re.I,
)
_FIND_THE_RANK = PlanItem(
    action="Find the rank that never arrived: it is one that logs no timeout. Rerun under "
    "`stoker run --hang-after 120` for every rank's stack. The usual causes are a stuck loader, "
    "ranks with unequal numbers of batches, and long work on rank 0 alone.",
    guides=["nccl-timeouts", "deadlocks"],
    kind=FixKind.MEASURE_THE_JOB,
)
_FIND_THE_WORKER = PlanItem(
    action="Rerun under `stoker run --hang-after 60`, without the DataLoader's timeout, to see "
    "the line on which the worker is stuck.",
    guides=["deadlocks"],
    kind=FixKind.MEASURE_THE_JOB,
)


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    silence = job.evidence.silence
    found = explain(silence) if silence else None
    if silence and found and not silence.ended:
        yield found
    elif silence and found:
        summary = f"No batch came for over {duration(silence.seconds)}, and then the job went on."
        location, rank = found.finding.location, found.finding.rank
        yield Diagnosis.of(Cause.STALL, summary, location=location, rank=rank)
    yield from _logged_timeout(job)


def is_saving(silence: Silence) -> bool:
    return any(
        each.activity == "saving" or _activity(each) is Activity.CHECKPOINT
        for each in _running(silence)
    )


def explain(silence: Silence) -> Diagnosis | None:
    """Returns the hang that explains a silence, or None if its cause is innocent."""
    workers_of = WorkerIndex(silence.recording)
    running = _running(silence)
    silent = [trainer for trainer in running if trainer.silent_s >= 0.7 * silence.seconds]
    for trainer in silent:
        if trainer.activity == "waiting":
            workers = workers_of(trainer, trainer.ledgers[trainer.current_ledger])
            if found := _in_loader(silence, trainer, [w for w in workers if not w.finished]):
                return found
    waiting = [trainer for trainer in silent if _is_in_collective(silence, trainer)]
    if waiting and (found := _in_collective(silence, waiting, len(running))):
        return found
    for trainer in silent:
        if trainer not in waiting and _is_stuck_in_loop(silence, trainer):
            stack = trainer.own_stack(trainer.pipeline_stack or None)
            location = locate(stack) or locate(trainer.own_stack())
            cause, action = _likely_cause(stack, forked=False, still=True)
            summary = f"the training process is stuck at {place(location)}, {cause}."
            return _hang(silence, summary, action, location, trainer.rank)
    return None


def _in_loader(
    silence: Silence, trainer: TrainerRecord, workers: Sequence[WorkerRecord]
) -> Diagnosis | None:
    loader = trainer.ledgers[trainer.current_ledger].loader
    built_at = locate_loader(trainer, loader) if loader else None
    if loader and loader.tf_data:
        return _in_tf_data(silence, trainer, loader.tf_data, built_at)
    has_workers = bool(loader and loader.settings.num_workers)
    working: list[ProcessRecord] = [worker for worker in workers if not _is_idle(worker)]
    if has_workers and not working and not passes_through(trainer.own_stack(), _SAMPLER):
        if trainer.starting_pass and (not workers or (silence.busy_cores or 0) > _IDLE_CORES):
            return None
        return _hang(
            silence,
            "the workers are idle, so a batch was lost on its way from them.",
            "Read the job's error output: a worker that cannot share or pickle a batch drops it.",
            built_at,
            trainer.rank,
        )
    stuck = max(working or [trainer], key=lambda process: process.still_s)
    stack = stuck.own_stack()
    line = stack[-1].source if stack else ""
    # The first batch may open files, fill a shuffle buffer or back off for as long as it likes.
    if trainer.starting_pass and (not _is_still(silence, stuck) or SLEEP.search(line)):
        return None
    location = locate(stack) or built_at
    who = stuck.title if isinstance(stuck, WorkerRecord) else "the training process"
    forked = isinstance(stuck, WorkerRecord) and stuck.forked
    cause, action = _likely_cause(stack, forked, _is_still(silence, stuck))
    return _hang(
        silence, f"{who} is stuck at {place(location)}, {cause}.", action, location, trainer.rank
    )


def _in_tf_data(
    silence: Silence, trainer: TrainerRecord, pipeline: TfPipeline, built_at: Location | None
) -> Diagnosis | None:
    """Returns the hang in tf.data, if any, judged by CPU use as its work is on its own threads."""
    stack = trainer.resolve(trainer.pipeline_stack)
    still = (silence.busy_cores or 0) < _IDLE_CORES
    if trainer.starting_pass and (not still or (stack and SLEEP.search(stack[-1].source))):
        return None
    location = locate(stack) or built_at
    cause, action = _likely_cause(stack, forked=False, still=still)
    if pipeline.service and still and not stack:
        cause = "waiting for the tf.data service"
        action = f"Check that it has workers: `stoker stream {pipeline.service.address}`."
    summary = f"the tf.data pipeline is stuck at {place(location)}, {cause}."
    return _hang(silence, summary, action, location, trainer.rank)


def _likely_cause(stack: Stack, forked: bool, still: bool) -> tuple[str, str]:
    line = stack[-1].source if stack else ""
    if not still:
        return "using CPU in a loop that does not end", "Bound the loop or the retries there."
    if SLEEP.search(line):
        return "asleep", "Bound the wait or the retries there."
    if passes_through(after_users_code(stack), _POOLS):
        thing, inherited = "a thread pool", "whose threads did not survive the fork"
    elif _waits_on_lock(stack):
        thing, inherited = "a lock or a queue", "probably held when the worker was forked"
    else:
        thing, inherited = (
            "a read or a native call",
            "perhaps on a handle or a thread pool inherited across the fork",
        )
    if forked:
        return f"waiting for {thing}, {inherited}", _REOPEN
    return f"waiting for {thing}", "Give that wait a timeout, and check what it waits for."


def _in_collective(
    silence: Silence, waiting: list[TrainerRecord], running: int
) -> Diagnosis | None:
    ahead = max(waiting, key=_batches)
    location = locate(ahead.own_stack())
    for trainer in silence.recording.trainers:
        # A rank that validates alone is behind in batches too, but not ahead in epochs.
        ended = trainer.finished or _epochs(trainer) > _epochs(ahead)
        if ended and trainer.rank is not None and _batches(trainer) < _batches(ahead):
            return _hang(
                silence,
                f"rank {trainer.rank} ran out of data after {_batches(trainer)} batches, while "
                f"rank {ahead.rank} waits for it at {place(location)}.",
                "Give every rank the same number of batches (a DistributedSampler, or a fixed "
                "step count), or wrap the loop in DDP's join().",
                location,
                trainer.rank,
            )
    # Otherwise a rank that is not waiting may be validating or saving for the others.
    if len(waiting) < max(running, ahead.world_size):
        return None
    return _hang(
        silence,
        "every rank waits in a collective.",
        "Compare the ranks' stacks: all must call the same collectives in the same order. If "
        "they do, check the network.",
        location,
        None,
    )


def _batches(trainer: TrainerRecord) -> int:
    return sum(ledger.batches for ledger in trainer.ledgers if ledger.backwards)


def _epochs(trainer: TrainerRecord) -> int:
    return sum(ledger.finished_passes for ledger in trainer.ledgers if ledger.backwards)


def _running(silence: Silence) -> list[TrainerRecord]:
    return [trainer for trainer in silence.recording.trainers if not trainer.finished]


def _activity(trainer: TrainerRecord) -> Activity:
    return activity_of(trainer.own_stack(), trainer.world_size > 1, trainer.uses_cuda)


def _is_idle(worker: WorkerRecord) -> bool:
    return any("index_queue.get(" in frame.source for frame in worker.own_stack()[:1])


def _is_still(silence: Silence, process: ProcessRecord) -> bool:
    return process.still_s >= 0.5 * silence.seconds


def _waits_on_lock(stack: Stack) -> bool:
    return bool(stack) and bool(
        passes_through(stack[-1:], _LOCKS) or _LOCK_CALLS.search(stack[-1].source)
    )


def _is_in_collective(silence: Silence, trainer: TrainerRecord) -> bool:
    activity = _activity(trainer)
    if trainer.world_size < 2 or activity in (Activity.COMPILING, Activity.CHECKPOINT):
        return False
    if activity is Activity.COLLECTIVE:
        return trainer.uses_cuda or _is_still(silence, trainer)
    # NCCL waits by spinning, and DDP waits inside native code.
    in_ddp = (
        "/nn/parallel/distributed.py" in trainer.own_stack()[-1].file if trainer.stack else False
    )
    spinning = trainer.uses_cuda and trainer.ledgers[trainer.current_ledger].backwards > 0
    if spinning and activity in (Activity.SYNC, Activity.COPY):
        return True  # the collective was only queued, and holds up the next call that waits
    return (trainer.activity == "backward" or in_ddp) and (spinning or _is_still(silence, trainer))


def _is_stuck_in_loop(silence: Silence, trainer: TrainerRecord) -> bool:
    """Returns whether the job uses no CPU, either within an epoch or at a lock.

    Validation uses a CPU. Between epochs a job may also upload, poll or wait for a scorer.
    """
    ledger = trainer.ledgers[trainer.current_ledger]
    # Keras counts an epoch's batches, and so never reads its iterator to the end.
    epoch_ended = ledger.exhausted or passes_through(trainer.own_stack(), _KERAS_EPOCH_END)
    within_epoch = ledger.backwards > 0 and not epoch_ended
    return (
        trainer.activity != "waiting"
        and _is_still(silence, trainer)
        and (within_epoch or _waits_on_lock(trainer.own_stack()))
        and _activity(trainer) not in (Activity.COMPILING, Activity.CHECKPOINT)
        and (silence.busy_cores or 0) < _IDLE_CORES
    )


def _hang(
    silence: Silence, summary: str, action: str, location: Location | None, rank: int | None
) -> Diagnosis:
    return Diagnosis.of(
        Cause.DEADLOCK,
        f"No batch for {duration(silence.seconds)}: {summary}",
        action,
        location=location,
        rank=rank,
        breaks_job=True,
    )


def _logged_timeout(job: JobProfile) -> Iterator[Diagnosis]:
    """Yields the hang that a log shows a time limit to have ended."""
    errors = job.evidence.readings.errors
    in_loader = [error for error in errors if "DataLoader timed out" in error.text]
    in_collective = [error for error in errors if _COLLECTIVE.search(error.text)]
    others = [e for e in errors if e not in in_collective and not _AFTERMATH.search(e.text)]
    if in_loader:
        error, remedy = in_loader[0], _FIND_THE_WORKER
        summary = "No batch came from the workers until the DataLoader's timeout."
    elif in_collective and not others:  # a rank that crashed also leaves the rest waiting
        error, remedy = in_collective[0], _FIND_THE_RANK
        waiter = "A rank" if error.rank is None else f"Rank {error.rank}"
        summary = (
            f"{waiter} waited in a collective until its timeout: another never joined it, or the "
            "network failed."
        )
    else:
        return
    location = as_location(error.raised_at) if error.raised_at else None
    yield Diagnosis.of(
        Cause.DEADLOCK, summary, remedy, evidence=[error.text], location=location, breaks_job=True
    )
