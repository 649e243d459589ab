"""Ranks wait for each other, or workers or ranks yield the same samples."""

import statistics
from collections.abc import Iterator

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.pipeline import Pipeline, first_workers, same_samples, workers_repeat
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.rank import RankProfile
from stoker.advisor.diagnosis.stacks import locate_loader
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.judge import Diagnosis
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.report.text import place
from stoker.tools.evidence.processes import Fetches, Ledger

# Higher than for other losses: healthy ranks already wait out each other's jitter.
_WAITING_SHARE = 0.15


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    yield from _repeated_samples(job)
    if len(job.ranks) > 1:
        yield from _straggler(job)
    # Traces are seldom of every rank, so their finding says what it leaves open.
    if (
        job.ranks
        and (job.has_every_rank or job.is_traced)
        and job.losses["communication"] >= _WAITING_SHARE
    ):
        yield _collective(job)


def _straggler(job: JobProfile) -> Iterator[Diagnosis]:
    slow = job.slowest
    others = [rank for rank in job.ranks if rank is not slow]
    waiting = statistics.median(rank.group_share("communication") for rank in others)
    cost = waiting - slow.group_share("communication")
    if cost < _WAITING_SHARE:
        return
    theirs_s = statistics.median(rank.step_s or 0 for rank in others)
    alone = [
        ledger for ledger in slow.trainer.ledgers if ledger.loader and not slow.is_training(ledger)
    ]
    # Its steps leave out validation, while theirs include the wait for it.
    if alone and slow.step_s and 1 - slow.step_s / theirs_s > cost / 2:
        yield _validates_alone(slow, alone[0], cost)
        return
    usual = {
        kind: statistics.median(rank.share(kind) for rank in others)
        for kind in slow.parts
        if kind.group != "communication"
    }
    kind = max(usual, key=lambda each: slow.share(each) - usual[each])
    location = slow.parts[kind].location()
    pipeline = job.pipeline_of(slow)
    if kind in (parts.WAIT, parts.RESTART) and pipeline:
        costliest = next(iter(pipeline.stages.values()), None)
        location = (costliest and costliest.location()) or pipeline.location
    number = slow.trainer.rank
    action = f"Fix what is slow on rank {number} alone ({kind.name}{slow.at(location)})"
    host = f" on {slow.trainer.host}" if slow.trainer.host else ""
    if kind.group == "compute":
        action = (
            f"Even out the work: compare rank {number}'s batch sizes and device with the others'"
        )
    yield Diagnosis.of(
        Cause.STRAGGLER,
        f"Rank {number}{host} holds up the others: {kind.name} takes "
        f"{slow.share(kind):.0%} of its step, against {usual[kind]:.0%} of theirs.",
        f"{action}. A faster network would not help.",
        evidence=[f"They spend {waiting:.0%} of the step in collectives, mostly waiting for it."],
        location=location,
        rank=number,
        cost_share=cost,
    )


def _validates_alone(slow: RankProfile, ledger: Ledger, cost: float) -> Diagnosis:
    number = slow.trainer.rank
    location = locate_loader(slow.trainer, ledger.loader) if ledger.loader else None
    return Diagnosis.of(
        Cause.STRAGGLER,
        f"The other ranks wait {cost:.0%} of the time while rank {number} validates.",
        f"Split the loader at {place(location)} among the ranks, or run it less.",
        location=location,
        rank=number,
        cost_share=cost,
    )


def _collective(job: JobProfile) -> Diagnosis:
    share = job.losses["communication"]
    location = job.slowest.parts[parts.COLLECTIVES].location()
    evidence = "Even the rank that arrives last waits this long."
    accumulate = "gradients" if job.is_tensorflow else "gradients under no_sync()"
    remedies: list[PlanItem | str] = [
        f"Communicate less for each sample{job.slowest.at(location)}: accumulate several batches' "
        f"{accumulate}, merge small collectives, compress gradients, and check that the fast "
        "interconnect is in use."
    ]
    if not job.has_every_rank:
        evidence = "Part of it may be waiting for a slower rank, whose trace was not given."
        action = "Analyze the traces of all ranks together, to tell a straggler from the network."
        remedies.insert(0, PlanItem(action=action, guides=["stragglers"]))
    return Diagnosis.of(
        Cause.COLLECTIVE,
        f"Communication that compute does not hide takes {share:.0%} of the step.",
        *remedies,
        evidence=[evidence],
        location=location,
        cost_share=share,
    )


def _repeated_samples(job: JobProfile) -> Iterator[Diagnosis]:
    pipelines = [pipeline for rank in job.all_ranks if (pipeline := job.pipeline_of(rank))]
    if not pipelines:
        return
    first = pipelines[0]
    name = first.loader.dataset
    if workers_repeat(first):
        yield _duplicates(
            first,
            first.settings.num_workers,
            f"Each of the {first.settings.num_workers} workers yields the same samples of {name}.",
            f"Split {name}'s samples among workers in __iter__, by "
            "torch.utils.data.get_worker_info(). Until then, use one worker at most.",
        )
    starts = [_start(pipeline) for pipeline in pipelines]
    if len(starts) > 1 and all(same_samples(starts[0], other) for other in starts[1:]):
        fix = f"Give the loader at {place(first.location)} a DistributedSampler."
        if first.loader.iterable:
            fix = f"Split {name}'s samples by rank in __iter__."
        yield _duplicates(
            first,
            len(starts),
            f"All {len(starts)} ranks train on the same samples of {name}.",
            f"{fix} Only ranks that split one model between them should share samples.",
        )


def _start(pipeline: Pipeline) -> Fetches:
    return next(iter(first_workers(pipeline)), pipeline.ledger.fetches)


def _duplicates(pipeline: Pipeline, copies: int, summary: str, action: str) -> Diagnosis:
    return Diagnosis.of(
        Cause.DUPLICATED_SAMPLES,
        summary,
        PlanItem(
            action=action,
            risk="Epochs get shorter, so schedules that count steps need another look.",
            guides=["iterable-sharding"],
        ),
        evidence=["Their first samples are equal, in the same order."],
        location=pipeline.location,
        cost_share=1 - 1 / copies,
        breaks_job=True,
    )
