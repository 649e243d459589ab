"""What a disk log, a stack dump or a script suggests, without timing any step."""

from collections.abc import Iterator
from typing import NamedTuple

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.files import may_wait_for_input
from stoker.advisor.diagnosis.libraries.dataloader import NO_WORKERS, some_workers
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.diagnosis.stacks import as_location
from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need, alternatives
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.report.text import place
from stoker.advisor.units import duration, size
from stoker.tools.evidence.readings import CodeLine, Disk, Habit, Script

_BUSY_SHARE = 0.8
# An SSD is "100% busy" with one request in flight, long before it is full. Then reads are quick.
_SLOW_READ_MS = 2
_SMALL_READ_BYTES = 128 * 1024
_FEWER_READS = alternatives(
    {
        FixKind.PACK_INTO_SHARDS: "If the data set is on that disk, read it in fewer, larger "
        "pieces: shards that are read in order.",
        FixKind.COPY_TO_LOCAL_DISK: "If the data set is on that disk, copy it to a local SSD.",
    },
    "storage-latency",
    "small-files",
)
_FEWER_BYTES = alternatives(
    {
        Need.FORMAT: "If the data set is on that disk, read fewer bytes: store samples at the size "
        "that training uses.",
        Need.HARDWARE: "If the data set is on that disk, move it to faster storage.",
    },
    "storage-bandwidth",
)

_WATCH = PlanItem(
    action="Run `stoker attach PID` on the job: it samples the workers too, and tells a slow "
    "loader from a stuck one.",
    guides=["gpu-starvation", "deadlocks"],
    kind=FixKind.MEASURE_THE_JOB,
)


class Advice(NamedTuple):
    cause: Cause
    summary: str
    action: str
    # Then a measurement that shows no loss on the host clears it.
    costs_host_time: bool = True


_ADVICE: dict[Habit, Advice] = {
    "unsharded_stream": Advice(
        Cause.DUPLICATED_SAMPLES,
        "This IterableDataset does not ask which worker it is in, so each may yield every sample.",
        "Split the samples at {place} by torch.utils.data.get_worker_info().",
        costs_host_time=False,
    ),
    "handle_opened_early": Advice(
        Cause.INHERITED_HANDLE,
        "The data set opens a file in __init__, which forked workers would share.",
        "Open the file at {place} in each worker, on first use.",
        costs_host_time=False,
    ),
    "debug_mode": Advice(
        Cause.DEBUG_MODE,
        "A debugging aid is always on.",
        "Turn off the debugging aid at {place}.",
        costs_host_time=False,
    ),
    "save_each_step": Advice(
        Cause.CHECKPOINT,
        "The loop saves at every step.",
        "Save every N steps at {place}.",
    ),
    "collect_each_step": Advice(
        Cause.GARBAGE_COLLECTION,
        "The loop frees memory at every step.",
        "Take the call at {place} out of the step.",
    ),
    "sync_each_step": Advice(
        Cause.SYNC_POINT,
        "The loop waits for the GPU at every step.",
        "Keep the values at {place} as tensors, and read them back once every N steps.",
    ),
}


def diagnose(job: JobProfile) -> Iterator[Diagnosis]:
    if may_wait_for_input(job):
        yield from _busy_disk(job)
        yield from _dumped_stacks(job)
    yield from _script_habits(job)


def _busy_disk(job: JobProfile) -> Iterator[Diagnosis]:
    logs = [log for log in job.evidence.readings.disk_logs if log.reports > 1]
    busy = [(log, disk) for log in logs for disk in log.disks if _is_saturated(disk)]
    if not busy:
        return
    log, disk = busy[0]
    rate = disk.read_bytes_per_s or 0
    read_bytes = rate / (disk.reads_per_s or 1)
    small = read_bytes < _SMALL_READ_BYTES
    yield Diagnosis.of(
        Cause.STORAGE_LATENCY if small else Cause.STORAGE_BANDWIDTH,
        f"Disk {disk.name} is busy {disk.utilization_share:.0%} of the time, reading "
        f"{size(rate)}/s.",
        *(_FEWER_READS if small else _FEWER_BYTES),
        evidence=[
            f"In {log.source} a read is {size(read_bytes)} and takes "
            f"{duration((disk.read_wait_ms or 0) / 1000)}.",
            "iostat does not say which program reads.",
        ],
    )


def _is_saturated(disk: Disk) -> bool:
    return (
        (disk.utilization_share or 0) >= _BUSY_SHARE
        and (disk.read_wait_ms or 0) >= _SLOW_READ_MS
        and (disk.read_bytes_per_s or 0) > (disk.write_bytes_per_s or 0)
    )


def _dumped_stacks(job: JobProfile) -> Iterator[Diagnosis]:
    dumps = job.evidence.readings.dumps
    waiting = [dump for dump in dumps if dump.in_loader]
    if not waiting:
        return
    alike = [dump for dump in dumps if dump.thread == waiting[0].thread]
    working = [dump.users_line for dump in dumps if dump.thread == "a worker" and dump.users_line]
    evidence = [f"A worker was at {place(as_location(line))}." for line in working[:1]]
    if len(alike) > 1:
        evidence.append(f"So it was in {sum(d.in_loader for d in alike)} of {len(alike)} dumps.")
    yield Diagnosis.of(
        Cause.SLOW_LOADER,
        "When the stack was dumped, the job was waiting for a DataLoader's batch.",
        _WATCH,
        evidence=evidence,
        location=as_location(waiting[0].users_line) if waiting[0].users_line else None,
    )


def _script_habits(job: JobProfile) -> Iterator[Diagnosis]:
    # A recording or a trace has timed the host's own work and its copies.
    is_split = bool(job.ranks) and job.evidence.readings.step_times is None
    host_may_lose = not is_split or job.losses["host"] >= NOTABLE_SHARE
    copies_may_lose = not is_split or job.most_starved_rank.share(parts.COPY) >= NOTABLE_SHARE
    for script in job.evidence.readings.scripts:
        if may_wait_for_input(job):
            yield from _of_loaders(job, script, copies_may_lose and script.uses_cuda)
        for habit, advice in _ADVICE.items():
            lines = [each.at for each in script.habits if each.habit == habit]
            harmless = habit == "sync_each_step" and not script.uses_cuda
            if lines and not harmless and (host_may_lose or not advice.costs_host_time):
                action = advice.action.format(place=place(as_location(lines[0])))
                yield _suspect(advice.cause, advice.summary, lines[0], action)


def _of_loaders(job: JobProfile, script: Script, copies_may_lose: bool) -> Iterator[Diagnosis]:
    training = [each for each in script.loaders if not (each.for_evaluation or each.is_resident)]
    for loader in [each for each in training if each.num_workers == 0][:1]:
        if not job.waits_upstream:
            remedy = some_workers(as_location(loader.built_at))
            yield _suspect(Cause.TOO_FEW_WORKERS, NO_WORKERS, loader.built_at, remedy)
    for loader in [each for each in training if each.pin_memory is False and copies_may_lose][:1]:
        remedy = PlanItem(
            action=f"Set pin_memory=True at {place(as_location(loader.built_at))}, and copy with "
            "non_blocking=True.",
            settings={"pin_memory": True},
            guides=["pin-memory"],
        )
        summary = "Batches are not pinned, so copying them to the GPU blocks."
        yield _suspect(Cause.HOST_TO_DEVICE, summary, loader.built_at, remedy)


def _suspect(cause: Cause, summary: str, line: CodeLine, fix: PlanItem | str) -> Diagnosis:
    evidence, location = ["Read from the script; its cost was not measured."], as_location(line)
    return Diagnosis.of(cause, summary, fix, evidence=evidence, location=location, suspected=True)
