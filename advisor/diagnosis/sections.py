"""The report's descriptive sections."""

import time

from stoker.advisor.diagnosis.cores import window_ends
from stoker.advisor.diagnosis.feed import library_of
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import as_location, locate_loader
from stoker.advisor.report import schema
from stoker.advisor.report.fleet import Identity
from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.advisor.units import in_ms
from stoker.tools.evidence.job import Silence
from stoker.tools.evidence.processes import ProcessRecord

_GROUPS = ("input", "communication", "host", "compute")
_LEAST_SHARE = 0.001


def steps(job: JobProfile) -> schema.Steps | None:
    if not job.all_ranks:
        return None
    if not job.ranks:
        rank = job.all_ranks[0]
        if rank.is_opaque:  # a call of the graph may hold any number of batches
            return schema.Steps(count=None, mean_ms=None, input_wait_share=None)
        mean_ms = in_ms(rank.step_s) if rank.timeline else None
        return schema.Steps(count=rank.steps, mean_ms=mean_ms, input_wait_share=None)
    rank = job.most_starved_rank
    communicates = job.world_size > 1
    if rank.timeline:
        communicates = rank.timeline.exposed_communication_s is not None
    return schema.Steps(
        count=rank.steps,
        mean_ms=in_ms(rank.step_s),
        input_wait_share=rank.input_wait_share if rank.knows_input_wait else None,
        device_busy_share=rank.busy_share,
        exposed_communication_share=job.losses["communication"] if communicates else None,
        median_ms=in_ms(rank.percentile_s(0.5)),
        p99_ms=in_ms(rank.percentile_s(0.99)),
    )


def identity(job: JobProfile) -> Identity | None:
    """Returns which job this is. Logs and traces do not say."""
    if not job.all_ranks or job.evidence.timelines or job.evidence.readings.step_times:
        return None
    trainers = [rank.trainer for rank in job.all_ranks]
    first, origin = trainers[0], trainers[0].origin
    script = origin.script or next((frame.file for frame in first.frames if frame.is_users), None)
    began_unix_s = origin.started_unix_s or first.written_unix_s
    return Identity(
        launch=f"{first.host}-{first.pid}-{began_unix_s}",
        name=origin.name,
        command=origin.command or script,
        script=script,
        ranks=len(trainers),
        uses_gpus=bool(job.evidence.gpus.devices) or any(each.uses_cuda for each in trainers),
        training_s=job.most_starved_rank.seconds if job.ranks else None,
        last_seen_unix_s=max(each.written_unix_s for each in trainers) or time.time(),
    )


def breakdown(job: JobProfile) -> list[schema.Part]:
    # A log does not show which rank the others wait for.
    rank = job.most_starved_rank if job.evidence.readings.step_times else job.slowest
    kinds = sorted(rank.parts, key=lambda kind: (_GROUPS.index(kind.group), -rank.share(kind)))
    return [
        schema.Part(
            name=kind.name,
            group=kind.group,
            share=rank.share(kind),
            ms=in_ms(rank.step_s and rank.step_s * rank.share(kind)),
            location=rank.parts[kind].location(),
        )
        for kind in kinds
        if rank.share(kind) >= _LEAST_SHARE
    ]


def pipeline(job: JobProfile) -> list[schema.Stage]:
    if timed := job.library.timed_stages():
        return timed
    stages = job.pipeline.stages if job.pipeline else {}
    if job.is_traced and not any(name.kind != "loader" for name in stages):
        return []  # it has no stacks from inside the loader
    whole_s = sum(tally.seconds for tally in stages.values())
    return [
        schema.Stage(
            kind=name.kind,
            name=name.name,
            share=tally.seconds / whole_s,
            ms=in_ms(tally.seconds) if job.most_starved_rank.steps else None,
            location=tally.location(),
            lines=[
                schema.LineShare(location=line, share=seconds / whole_s)
                for line, seconds in tally.lines()[:5]
            ],
        )
        for name, tally in stages.items()
    ]


def batch_cpu_ms(job: JobProfile) -> float | None:
    made = job.wait_split.pipeline if job.wait_split else None
    return in_ms(made.fetch.cpu_s) if made and made.is_counted and made.fetch.cores else None


def loaders(job: JobProfile) -> list[schema.Loader]:
    rank = job.most_starved_rank if job.ranks else next(iter(job.all_ranks), None)
    if rank is None:
        return []
    found = []
    for ledger in rank.trainer.ledgers:
        if ledger.loader:
            wait_s = ledger.seconds.get("wait", 0) + ledger.seconds.get("restart", 0)
            is_timed = ledger.steps and "opaque" not in ledger.seconds
            found.append(
                schema.Loader(
                    role="training" if rank.is_training(ledger) else "other",
                    dataset=ledger.loader.dataset,
                    iterable=ledger.loader.iterable,
                    library=ledger.loader.library,
                    settings=library_of(ledger.loader).settings(ledger.loader),
                    location=locate_loader(rank.trainer, ledger.loader),
                    batches=None if ledger.steps is None else ledger.batches,
                    mean_wait_ms=in_ms(wait_s / (ledger.steps or 1)) if is_timed else None,
                )
            )
    return found


def ranks(job: JobProfile) -> list[schema.Rank]:
    """Returns the ranks whose input wait is known. The others are only in the trace section."""
    is_logged = job.evidence.readings.step_times is not None
    return [
        schema.Rank(
            rank=rank.trainer.rank,
            host=rank.trainer.host,
            steps=rank.steps,
            mean_ms=in_ms(rank.step_s),
            input_wait_share=rank.input_wait_share,
            communication_wait_share=None if is_logged else rank.group_share("communication"),
            host_share=None if is_logged else rank.group_share("host"),
        )
        for rank in job.ranks
        if rank.trainer.rank is not None and rank.knows_input_wait
    ]


def resources(job: JobProfile) -> schema.Resources | None:
    host = job.evidence.host
    if not host or not host.samples:
        return None
    while_training = window_ends(host, job.most_starved_rank.window_unix_s) if job.ranks else None
    first, last = while_training or (host.samples[0], host.samples[-1])

    def rate(counter: str) -> float | None:
        before, after = getattr(first, counter), getattr(last, counter)
        if before is None or after is None or first is last:
            return None
        return float(max(after - before, 0) / (last.unix_s - first.unix_s))

    return schema.Resources(
        usable_cores=job.cores.for_job if job.ranks else None,
        busy_cores=rate("cpu_s"),
        other_programs_cores=job.cores.used_by_others if job.ranks else None,
        peak_memory_bytes=max(filter(None, (s.memory_bytes for s in host.samples)), default=None),
        read_bytes_per_s=rate("read_bytes"),
        disk_read_bytes_per_s=rate("disk_read_bytes"),
        write_bytes_per_s=rate("write_bytes"),
        peak_processes=max(sample.processes for sample in host.samples),
    )


def gpus(job: JobProfile) -> list[Gpu]:
    """Returns each GPU's readings while training or, if that was too short, for the whole watch."""
    window = (
        job.most_starved_rank.window_unix_s if job.ranks and not job.is_traced else (None, None)
    )
    summaries = []
    for device in job.evidence.gpus.devices:
        summary = summarize_gpu(device, *window)
        summaries.append(summary if summary.utilization_timeline else summarize_gpu(device))
    return summaries


def stacks(silence: Silence) -> list[schema.ProcessStack]:
    recording = silence.recording
    owners = {
        (trainer.host, pid): trainer.rank
        for trainer in recording.trainers
        for pid in [trainer.pid, *(pid for each in trainer.ledgers for pid in each.worker_pids)]
    }
    processes: list[tuple[str, ProcessRecord]] = [("trainer", each) for each in recording.trainers]
    processes += [(each.title, each) for each in recording.workers]
    return [
        schema.ProcessStack(
            pid=process.pid,
            role=role,
            rank=owners.get((process.host, process.pid)),
            frames=[as_location(frame) for frame in process.own_stack()],
        )
        for role, process in processes
        if not process.finished
    ]
