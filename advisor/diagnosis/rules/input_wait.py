"""Why training waits for its loader. These rules read a `Feed`, so they hold for any library."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from stoker.advisor.diagnosis.feed import Explanation, Feed, Stage, WorkerPool
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stages import SLEEP
from stoker.advisor.judging.causes import CAUSES, Cause
from stoker.advisor.judging.fixes import FixKind, Need, Ways, alternatives
from stoker.advisor.judging.judge import DOMINANT_SHARE, NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import Location
from stoker.advisor.report.text import place
from stoker.advisor.units import counted, duration


class StageKind(NamedTuple):
    """The cause that a slow stage of one kind is, and its usual fixes."""

    cause: Cause
    subject: str
    action: str
    # Other actions to the same end, each under its kind or what it needs.
    otherwise: Ways | None = None
    # If not the cause's own.
    guide: str | None = None
    risk: str | None = None


STAGE_KINDS = {
    "transform": StageKind(
        Cause.SLOW_TRANSFORM,
        "{name}",
        "Make {name} ({place}) cheaper: cache any work that it repeats, and run the rest as array "
        "operations, in place of Python loops, or on the GPU.",
        risk="A cache freezes whatever is random, and shares whatever is edited in place. "
        "`stoker prove` checks a change for both.",
    ),
    "decode": StageKind(
        Cause.SLOW_TRANSFORM,
        "Decoding in {name}",
        "Decode less at {place}: decode at a reduced size, or cache decoded samples.",
        {Need.FORMAT: "Store samples near the size that training uses, so that less is decoded."},
        risk="A reduced size changes the pixels, and a cache must come before anything random.",
    ),
    "read": StageKind(
        Cause.SLOW_TRANSFORM,
        "Opening and reading files in {name}",
        "Read less for each sample at {place}: keep files open in each worker, or read only the "
        "bytes needed. The time goes to the CPU, not the disk.",
        {FixKind.PACK_INTO_SHARDS: "If the files are small, pack them into shards."},
    ),
    "collate": StageKind(
        Cause.SLOW_COLLATE,
        "Collation in {name}",
        "Speed up collation at {place}: fill one preallocated tensor or stack arrays in one "
        "call, with no Python loop over values.",
    ),
    "blocked": StageKind(
        Cause.STORAGE_LATENCY,
        "Waiting for storage or the network in {name}",
        "Cut the waits at {place}: fetch a batch's samples at once, with concurrent reads in "
        "__getitems__.",
        {
            FixKind.COPY_TO_LOCAL_DISK: "If {place} waits for remote data, copy that to a local "
            "disk.",
            FixKind.PACK_INTO_SHARDS: "If each sample is a file or an object, pack them into "
            "shards.",
        },
    ),
    "sleep": StageKind(
        Cause.SLOW_TRANSFORM,
        "Sleeping in {name}",
        "Remove or shorten the sleep at {place}.",
    ),
    "inner_lock": StageKind(
        Cause.CONTENTION,
        "Waiting for a lock in {name}",
        "Find the thread that holds the lock which {place} waits for, and give each thread a "
        "client or file of its own, or use processes. This is no wait for storage.",
        guide="loader-threads",
    ),
    "program": StageKind(
        Cause.SLOW_TRANSFORM,
        "The program that {name} runs",
        "Do the work of the program at {place} only once for each sample, and cache its result.",
        {
            Need.LIBRARIES: "Replace the program at {place} with a library that works inside the "
            "worker (for ffmpeg: PyAV, torchcodec or soundfile)."
        },
    ),
    "producer": StageKind(
        Cause.SLOW_TRANSFORM,
        "Waiting for the thread or process that fills the queue in {name}",
        "Speed up what fills the queue at {place}, or run more of it: it is busy on a CPU. Moved "
        "into the data set, its work would be measured line by line.",
    ),
    "lock": StageKind(
        Cause.CONTENTION,
        "Waiting for a shared lock in {name}",
        "Remove the lock at {place} by opening the file or client once in each worker, or hold "
        "it for less time. More workers would only queue for it.",
        guide="deadlocks",
    ),
    "manager": StageKind(
        Cause.CONTENTION,
        "Asking a multiprocessing.Manager in {name}",
        "Keep the data that is read at {place} in NumPy arrays, a memory map or shared tensors. "
        "A Manager is one process, which answers every worker and pickles each reply.",
        guide="dataset-cache",
    ),
    "sampler": StageKind(
        Cause.SLOW_SAMPLER,
        "The sampler",
        "Speed up the sampler at {place}, or compute an epoch's indices at once: it runs in the "
        "training process, so workers do not help.",
    ),
    "garbage": StageKind(
        Cause.GARBAGE_COLLECTION,
        "Garbage collection",
        "Call gc.freeze() once the data set is built, or keep its index in NumPy arrays.",
    ),
    "other": StageKind(Cause.SLOW_LOADER, "{name}", "Make {name} cheaper."),
}
# It blocks as a read does, and often stands for one.
_SLEEPING = STAGE_KINDS["blocked"]._replace(
    subject="Sleeping in {name}",
    action="Remove or shorten the sleep at {place}. If it waits for remote data, fetch many "
    "samples a request.",
)
_BLOCKED_ELSEWHERE = STAGE_KINDS["blocked"]._replace(
    action="Cut the waits at {place}: fetch many samples a request, or cache what is fetched."
)
_BLOCKED_COLLATION = STAGE_KINDS["collate"]._replace(
    action="Collation waits at {place}, and does not compute: cache what it asks for, or do that "
    "once before training."
)


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    """Yields the findings for the loader and all that it draws from. Ties keep this order."""
    feed: Feed | None = job.feed
    while feed:
        library = feed.library
        if (share := feed.hand_over_share) >= NOTABLE_SHARE:
            yield _found(feed, Cause.WORKER_OVERHEAD, share, library.explain_hand_over(share))
        yield from library.diagnose()
        for pool in feed.pools:
            yield from _held_up(job, feed, pool)
            yield from _slow_stages(job, feed, pool)
            yield from _too_few_workers(job, feed, pool)
        if (hidden := feed.unprefetched_share) is not None:
            yield _found(feed, Cause.NO_PREFETCH, hidden, library.explain_no_prefetch(hidden))
        if (share := feed.restart_share) >= NOTABLE_SHARE:
            yield _found(feed, Cause.WORKER_STARTUP, share, library.explain_restart(share))
        feed = feed.upstream


def _too_few_workers(job: JobProfile, feed: Feed, pool: WorkerPool) -> Iterator[Diagnosis]:
    if pool.more_workers is None or pool.wait_share < NOTABLE_SHARE or job.waits_upstream:
        return
    # Workers that are blocked are their stage's to explain, and the sampler never runs in one.
    are_blocked = pool.size and pool.blocked_share > 0.5
    sampling = sum(stage.share for stage in pool.stages if stage.kind == "sampler")
    if are_blocked or (pool.has_every_stage and sampling > 0.5):
        return
    workers = counted(pool.size, "worker") if pool.size else "The training thread"
    summary = pool.summary or f"{workers} cannot make batches as fast as training uses them."
    why = Explanation(summary, pool.more_workers, pool.evidence)
    yield _found(feed, Cause.TOO_FEW_WORKERS, min(pool.cost_share, pool.winnable_share), why, pool)


def _held_up(job: JobProfile, feed: Feed, pool: WorkerPool) -> Iterator[Diagnosis]:
    """Yields what holds a pool up as a whole: its cores, its queue, or something not seen."""
    if pool.wait_share < NOTABLE_SHARE:
        return
    if pool.lacks_cores:
        cores = job.cores
        evidence = [*pool.evidence, f"This rank may use {counted(cores.for_rank, 'core')}."]
        if (cores.used_by_others or 0) >= 0.3 * cores.for_job:
            evidence.append(f"Other programs use {counted(cores.used_by_others or 0, 'core')}.")
        summary = f"No core is left for {feed.library.title} to make batches any faster."
        why = Explanation(summary, feed.library.more_cores(), evidence)
        yield _found(feed, Cause.CPU_LIMIT, pool.cost_share, why, pool)
    if pool.short_queue:
        yield _found(feed, Cause.TOO_LITTLE_PREFETCH, pool.cost_share, pool.short_queue, pool)
    if pool.unexplained:
        yield _found(feed, Cause.SLOW_LOADER, pool.cost_share, pool.unexplained, pool)


def _slow_stages(job: JobProfile, feed: Feed, pool: WorkerPool) -> Iterator[Diagnosis]:
    stages = [stage for stage in pool.stages if stage.kind in STAGE_KINDS]
    for stage in stages:
        if stage.lines and job.source.explains(stage.lines):
            continue
        if stage.cost_share is not None:
            cost, is_slow = stage.cost_share, stage.cost_share >= NOTABLE_SHARE
        else:
            cost = pool.cost_share * min(stage.share, 1) * (1 - pool.starved_share)
            leads = stage.share >= DOMINANT_SHARE or (pool.has_every_stage and stage is stages[0])
            is_slow = leads and pool.wait_share >= NOTABLE_SHARE
        if is_slow:
            why = _explain_stage(stage, pool, stage.location or pool.location or feed.location)
            found = _found(feed, STAGE_KINDS[stage.kind].cause, cost, why)
            yield replace(found, most_speedup=stage.speedup_if_free)


def _kind_of(stage: Stage, location: Location | None) -> StageKind:
    if stage.kind == "blocked" and location and SLEEP.search(location.source):
        return _SLEEPING
    if stage.kind == "blocked" and not stage.is_in_dataloader:
        return _BLOCKED_ELSEWHERE
    if stage.kind == "collate" and stage.blocked_share > 0.5:
        return _BLOCKED_COLLATION
    return STAGE_KINDS[stage.kind]


def _explain_stage(stage: Stage, pool: WorkerPool, location: Location | None) -> Explanation:
    kind = _kind_of(stage, location)
    share = stage.share / (sum(each.share for each in pool.stages) if pool.has_every_stage else 1)
    summary = (
        f"{kind.subject.format(name=stage.name)} takes {share:.0%} of the time to make a batch"
    )
    summary += f" ({duration(stage.seconds)})." if stage.seconds else "."
    if stage.fixes is not None:
        return Explanation(stage.summary or summary, stage.fixes, stage.evidence, location)
    ways = {None: kind.action, **(kind.otherwise or {})}
    waits = stage.kind == "blocked" or pool.blocked_share > 0.5
    fixes = list(pool.more_workers or ()) if waits else []
    fixes += stage.own_fixes
    first, *others = alternatives(
        ways, kind.guide or CAUSES[kind.cause].guide, name=stage.name, place=place(location)
    )
    evidence = list(stage.evidence)
    if (speedup := stage.speedup_if_free or 1) >= 1 / (1 - NOTABLE_SHARE):
        evidence.insert(0, f"If it cost nothing, training would be {speedup:.1f}x as fast.")
        first = structs.replace(first, action=f"{first.action} That gains at most {speedup:.1f}x.")
    fixes += [structs.replace(first, risk=kind.risk), *others]
    if pool.more_prefetch:
        evidence.append(
            "A few batches take far longer than the rest, and hold up those behind them."
        )
        fixes.append(pool.more_prefetch)
    return Explanation(stage.summary or summary, fixes, evidence, location)


def _found(
    feed: Feed, cause: Cause, cost_share: float, why: Explanation, pool: WorkerPool | None = None
) -> Diagnosis:
    return Diagnosis.of(
        why.cause or cause,
        why.summary,
        *why.fixes,
        evidence=why.evidence,
        location=why.location or (pool and pool.location) or feed.location,
        rank=feed.rank,
        cost_share=cost_share,
    )
