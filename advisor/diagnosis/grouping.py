"""Sorts what was recorded together into jobs, and joins the files of each process."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from stoker.advisor.units import counted
from stoker.tools.evidence.job import JobEvidence, Recording
from stoker.tools.evidence.processes import Ledger, TrainerRecord
from stoker.tools.evidence.stacks import Frame
from stoker.tools.evidence.timeline import DeviceTime, DeviceUse, SyncPoint, Timeline, Total

_Counted = TypeVar("_Counted", Total, SyncPoint)
_Cycle = tuple[TrainerRecord, Timeline]

# Older profiles do not say when they began, and then their folder's name does.
_EARLIEST_UNIX_S = 10**9


def separate_jobs(evidence: JobEvidence) -> list[JobEvidence]:
    """Returns the evidence of each job."""
    trainers = evidence.recording.trainers
    if evidence.readings.step_times or any(each.trace_id for each in trainers):
        return [evidence]
    jobs = ranks_of_each_job(trainers)
    return [_only(ranks, evidence) for ranks in jobs] if len(jobs) > 1 else [evidence]


def ranks_of_each_job(trainers: Sequence[TrainerRecord]) -> list[list[TrainerRecord]]:
    """Sorts processes into jobs. No job has two processes of one rank."""
    copies = Counter((each.world_size, each.rank) for each in trainers)
    sizes_of_several = {size for (size, _), count in copies.items() if count > 1}
    jobs: dict[object, list[TrainerRecord]] = defaultdict(list)
    turns: Counter[object] = Counter()
    for trainer in sorted(trainers, key=lambda each: each.written_unix_s):
        # Nodes may spell the launch differently, so its key counts only where it must.
        launch = trainer.world_size, trainer.world_size in sizes_of_several and trainer.job_key
        turns[launch, trainer.rank] += 1
        jobs[launch, turns[launch, trainer.rank]].append(trainer)
    return list(jobs.values())


def _only(ranks: list[TrainerRecord], evidence: JobEvidence) -> JobEvidence:
    processes = {(each.host, each.pid_space, each.pid) for each in ranks}
    spaces = {each.pid_space for each in ranks}

    def part_of(recording: Recording) -> Recording:
        return replace(
            recording,
            trainers=[t for t in recording.trainers if (t.host, t.pid_space, t.pid) in processes],
            workers=[worker for worker in recording.workers if worker.pid_space in spaces],
            helpers=[helper for helper in recording.helpers if helper.pid_space in spaces],
        )

    silence = evidence.silence
    silence = silence and replace(silence, recording=part_of(silence.recording))
    return replace(evidence, recording=part_of(evidence.recording), silence=silence)


def join_cycles(evidence: JobEvidence) -> JobEvidence:
    """Returns the evidence with each process's profiling cycles, a file each, joined into one.

    A file that was given twice counts once.
    """
    evidence = newest_of_each_host(evidence)
    timelines = {timeline.trace_id: timeline for timeline in evidence.timelines}
    if not timelines:
        return evidence
    trainers = evidence.recording.trainers
    cycles: dict[object, dict[str, _Cycle]] = defaultdict(dict)
    for trainer in trainers:
        if timeline := timelines.get(trainer.trace_id or ""):
            # Containers reuse PIDs, so cycles must also agree in what they show.
            shows = (timeline.loader, timeline.steps_from, timeline.device is None)
            process = (trainer.host, trainer.pid, trainer.rank, trainer.uses_cuda, shows)
            cycles[process][timeline.trace_id] = (trainer, timeline)
    joined = [_join(run) for each in cycles.values() for run in _runs(each.values())]
    untraced = [trainer for trainer in trainers if trainer.trace_id not in timelines]
    return replace(
        evidence,
        recording=replace(evidence.recording, trainers=untraced + [t for t, _ in joined]),
        timelines=[timeline for _, timeline in joined],
        gaps=list(dict.fromkeys(evidence.gaps)),
    )


def _runs(cycles: Iterable[_Cycle]) -> list[list[_Cycle]]:
    """Returns the cycles of each run. Where step numbers start over, another run began."""
    runs: list[list[_Cycle]] = []
    last = None
    for cycle in sorted(cycles, key=lambda each: each[1].started_s):
        steps = cycle[1].first_steps if cycle[1].steps_from == "markers" else []
        if not runs or (steps and last is not None and steps[0].number <= last):
            runs.append([])
        runs[-1].append(cycle)
        last = steps[-1].number if steps else None
    return runs


def _join(cycles: Sequence[_Cycle]) -> _Cycle:
    if len(cycles) == 1:
        return cycles[0]
    frames: dict[Frame, int] = {}
    ledgers = [_renumbered(trainer, frames) for trainer, _ in cycles]
    seconds: dict[str, float] = defaultdict(float)
    for ledger in ledgers:
        for phase, phase_s in ledger.seconds.items():
            seconds[phase] += phase_s
    ledger = replace(
        ledgers[0],
        batches=sum(each.batches for each in ledgers),
        backwards=sum(each.backwards for each in ledgers),
        steps=sum(each.steps or 0 for each in ledgers) or None,
        seconds=dict(seconds),
        samples=[sample for each in ledgers for sample in each.samples],
        step_histogram=[bucket for each in ledgers for bucket in each.step_histogram],
        first_steps=[step for each in ledgers for step in each.first_steps],
        traced=[time for each in ledgers for time in each.traced],
    )
    trainer = replace(cycles[0][0], frames=list(frames), ledgers=[ledger])
    return trainer, _timeline([timeline for _, timeline in cycles])


def _renumbered(trainer: TrainerRecord, frames: dict[Frame, int]) -> Ledger:
    numbers = [frames.setdefault(frame, len(frames)) for frame in trainer.frames]
    [ledger] = trainer.ledgers
    return replace(
        ledger,
        samples=[replace(s, stack=tuple(numbers[n] for n in s.stack)) for s in ledger.samples],
        traced=[replace(t, stack=tuple(numbers[n] for n in t.stack)) for t in ledger.traced],
    )


def _timeline(cycles: Sequence[Timeline]) -> Timeline:
    def total(name: str) -> float | None:
        known = [value for each in cycles if (value := getattr(each, name)) is not None]
        return sum(known) if known else None

    devices = [each.device for each in cycles if each.device]
    return replace(
        cycles[0],
        source=f"{cycles[0].source} and {len(cycles) - 1} more",
        window_s=total("window_s"),
        step_count=total("step_count"),
        steps_s=total("steps_s"),
        first_steps=[step for each in cycles for step in each.first_steps],
        loader_s=total("loader_s"),
        input_wait_s=total("input_wait_s"),
        exposed_communication_s=total("exposed_communication_s"),
        device=_device(devices) if devices else None,
    )


def _device(cycles: Sequence[DeviceTime]) -> DeviceTime:
    uses: dict[int, DeviceUse] = {}
    for use in (use for each in cycles for use in each.devices):
        sums = ("kernels", "kernel_s", "first_to_last_kernel_s", "busy_s")
        earlier = uses.get(use.index)
        uses[use.index] = replace(
            use, **{name: getattr(use, name) + getattr(earlier, name, 0) for name in sums}
        )
    gaps = sorted((gap for each in cycles for gap in each.idle_gaps), key=lambda gap: -gap.seconds)
    return DeviceTime(
        busy_s=sum(each.busy_s for each in cycles),
        communication_s=sum(each.communication_s for each in cycles),
        after_window_s=sum(each.after_window_s for each in cycles),
        devices=list(uses.values()),
        kernels=_summed([each.kernels for each in cycles]),
        copies=_summed([each.copies for each in cycles]),
        sync_points=_summed([each.sync_points for each in cycles]),
        idle_gaps=gaps[: max(len(each.idle_gaps) for each in cycles)],
    )


def _summed(lists: Sequence[Sequence[_Counted]]) -> list[_Counted]:
    """Returns the sums by name. Each cycle lists only its costliest, so some are lower bounds."""
    sums: dict[_Counted, Counter[str]] = defaultdict(Counter)
    for item in (item for items in lists for item in items):
        amounts = {n: v for n in ("count", "seconds", "bytes") if (v := getattr(item, n, None))}
        sums[replace(item, **dict.fromkeys(amounts, 0))].update(amounts)
    joined = [replace(item, **amounts) for item, amounts in sums.items()]
    return sorted(joined, key=lambda item: -item.seconds)[: max(map(len, lists))]


def newest_of_each_host(evidence: JobEvidence) -> JobEvidence:
    """Returns the evidence with each host's newest TensorFlow profile, numbered as a rank.

    A TensorBoard log folder also holds earlier ones, which may be of other code.
    """
    trainers = {t.trace_id: t for t in evidence.recording.trainers if t.framework == "tensorflow"}
    profiles = {each.trace_id: each for each in evidence.timelines if each.trace_id in trainers}
    if len(profiles) < 2:
        return evidence
    newest = {
        (trainers[each.trace_id].host, each.rank): each
        for each in sorted(profiles.values(), key=_age)
    }
    kept = [newest[key] for key in sorted(newest, key=lambda key: (key[0], key[1] or 0))]
    # Parameter servers take no steps.
    kept = [each for each in kept if each.step_count] or kept
    gaps = []
    if left_out := len(profiles) - len(kept):
        gaps.append(
            f"{counted(left_out, 'profile')} left out, as older or without steps. The newest is "
            f"{max(kept, key=_age).source}. To judge another, name it alone."
        )
    if len(kept) > 1 and len({each.rank for each in kept} - {None}) < len(kept):
        kept = [replace(each, rank=number) for number, each in enumerate(kept)]
        gaps.append("Each host counts as a rank of one job, numbered in the order of their names.")
    if len(kept) > 1 and not any(each.device for each in kept):
        gaps.append("On CPUs, a host's wait for the others counts as the model's work.")
    others = [each for each in evidence.recording.trainers if each.trace_id not in profiles]
    ranked = [replace(trainers[each.trace_id], rank=each.rank) for each in kept]
    return replace(
        evidence,
        recording=replace(evidence.recording, trainers=others + ranked),
        timelines=[each for each in evidence.timelines if each.trace_id not in profiles] + kept,
        gaps=evidence.gaps + gaps,
    )


def _age(profile: Timeline) -> tuple[float, str]:
    return max(profile.started_s, _EARLIEST_UNIX_S), profile.source
