"""Turns a reading of a tf.data service into a report, and sets it against a job's need."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.advisor.judging.causes import Cause
from stoker.advisor.judging.fixes import FixKind, Need
from stoker.advisor.judging.judge import NOTABLE_SHARE, Diagnosis, judge
from stoker.advisor.report.schema import Finding, PlanItem, Report, Setting
from stoker.advisor.report.stream import DataService, ServiceDemand, Stream
from stoker.advisor.storage.demand import MeasuredJob
from stoker.advisor.units import counted, duration, number, rate, size
from stoker.tools.evidence.streams import ServiceEvidence, Tally

_WARM_UP_SHARE = 0.2
_MIN_SECONDS = 0.2
# Workers that start together deliver in rounds, so a rate needs several from each.
_MIN_ROUNDS = 3
# From each worker.
_MANY_RECORDS_PER_S = 200
_SMALL_RECORD_BYTES = 10_000
_BUSY_READER_SHARE = 0.8
_GUIDES = ["tf-data-service"]
_BATCH_FIRST = "If a job needs more, batch before `distribute`, so that each element is larger."
_TINY_RECORDS = Diagnosis(
    Finding(
        cause=Cause.WORKER_OVERHEAD,
        summary="The elements are small and many, and each costs a request of its own.",
        evidence=["At this rate the requests may be the limit, and not the preprocessing."],
    ),
    [PlanItem(action=_BATCH_FIRST, guides=_GUIDES)],
)
_JOB_RECORD = (
    "the dispatcher's record of one job. Workers hold its task and buffers until the dispatcher "
    "collects them, by default within half an hour."
)


def judge_service(evidence: ServiceEvidence, url: str) -> Report:
    live = [worker for worker in evidence.workers if worker.tasks is not None]
    synthetic = evidence.dataset_id is None
    service = DataService(
        dataset_id=evidence.dataset_id,
        workers=len(live),
        unreachable_workers=[worker.address for worker in evidence.workers if worker.tasks is None],
        other_tasks=sum(worker.tasks or 0 for worker in live),
        first_element_ms=round(evidence.tallies[0].seconds * 1000, 3),
        left_behind="one small data set, which later runs reuse, and " * synthetic + _JOB_RECORD,
    )
    what = "synthetic data" if synthetic else f"data set {evidence.dataset_id}"
    workers = counted(len(live), "worker")
    records_per_s, summary = None, f"Too little of {what} came from {workers} to give a rate."
    if timed := _past_warm_up(evidence, len(live)):
        records_per_s = timed.elements / timed.seconds
        service = replace(
            service,
            seconds=timed.seconds,
            records=timed.elements,
            bytes_per_s=timed.bytes / timed.seconds,
            record_bytes=timed.bytes / timed.elements,
            reader_busy_cores=timed.cpu_s / timed.seconds,
        )
        summary = (
            f"One reader gets {number(records_per_s)} elements a second "
            f"({rate(timed.bytes / timed.seconds)}) of {what} from {workers}."
        )
    stream = Stream(url=url, records_per_s=records_per_s, service=service)
    findings, plan = judge([_TINY_RECORDS] if _sends_tiny_records(stream) else [])
    return Report(
        command="stream",
        summary=summary,
        stream=stream,
        findings=findings,
        plan=plan,
        gaps=list(_gaps(evidence, service)),
        failures=[evidence.failure] if evidence.failure else [],
    )


def _past_warm_up(evidence: ServiceEvidence, workers: int) -> Tally | None:
    first, last = evidence.tallies[0], evidence.tallies[-1]
    warm_s = first.seconds + _WARM_UP_SHARE * (last.seconds - first.seconds)
    start = next(tally for tally in evidence.tallies if tally.seconds >= warm_s)
    timed = Tally(
        seconds=last.seconds - start.seconds + (evidence.stalled_s or 0),
        elements=last.elements - start.elements,
        bytes=last.bytes - start.bytes,
        cpu_s=last.cpu_s - start.cpu_s,
    )
    is_enough = timed.seconds >= _MIN_SECONDS and timed.elements >= _MIN_ROUNDS * workers
    return timed if is_enough else None


def _sends_tiny_records(stream: Stream) -> bool:
    service = stream.service
    if not (service and service.workers and service.record_bytes and stream.records_per_s):
        return False
    are_many = stream.records_per_s >= _MANY_RECORDS_PER_S * service.workers
    return are_many and service.record_bytes < _SMALL_RECORD_BYTES


def _reader_is_busy(evidence: ServiceEvidence, service: DataService) -> bool:
    return (service.reader_busy_cores or 0) >= _BUSY_READER_SHARE * evidence.reader_cores


def _gaps(evidence: ServiceEvidence, service: DataService) -> Iterator[str]:
    last = evidence.tallies[-1]
    if evidence.ran_out:
        yield f"The data set ended after {last.elements:,} elements, in {duration(last.seconds)}."
    elif service.records is None and not evidence.failure:
        yield f"Only {counted(last.elements, 'element')} came. Raise --seconds."
    if evidence.stalled_s:
        yield f"No element came in the last {duration(evidence.stalled_s)}, which is counted."
    if lost := service.unreachable_workers:
        yield (
            f"{counted(len(lost), 'registered worker')} did not answer, such as {lost[0][:200]}. "
            "A dispatcher also lists those that have left."
        )
    if service.other_tasks:
        yield (
            f"The workers already held {counted(service.other_tasks, 'task')}, of other jobs or "
            "earlier measurements. Any that was being read shared the workers with this one."
        )
    if _reader_is_busy(evidence, service):
        yield "This machine's cores were full, so the workers may have more to give."
    if evidence.dataset_id is None:
        yield (
            "Your pipeline's own rate was not measured. Name its data set: "
            f"grpc://{evidence.address}/DATASET_ID."
        )


def with_demand(
    report: Report, evidence: ServiceEvidence, job: MeasuredJob, settings: dict[str, Setting]
) -> Report:
    """Returns the report, set against the job's need. `settings` are its training loader's."""
    stream = report.stream
    assert stream
    assert stream.service
    service, supply = stream.service, stream.records_per_s
    batches_per_s = job.ranks * 1000 / job.step_ms
    demand = ServiceDemand(batches_per_s=batches_per_s)
    said = f"Without waiting, the job would draw {number(batches_per_s)} batches a second."
    gaps = list(_caveats(evidence, job, settings))
    records_a_batch = _records_a_batch(evidence.element_lengths, job.batch)
    if supply and service.bytes_per_s and evidence.dataset_id is None:
        said += f" That leaves up to {size(service.bytes_per_s / batches_per_s)} for a batch."
        gaps.append("How many workers the job takes depends on its own data set's rate.")
    elif supply and service.workers and records_a_batch is None:
        gaps.append(
            "It is not known how many elements make one of the job's batches. If one does, the job "
            f"takes {counted(math.ceil(service.workers * batches_per_s / supply), 'worker')}."
        )
    elif supply and service.workers and records_a_batch:
        ratio = supply / (batches_per_s * records_a_batch)
        # Where the reader is the limit, the rate says nothing of one worker's.
        scales = not (_reader_is_busy(evidence, service) or _sends_tiny_records(stream))
        needed = math.ceil(service.workers / ratio) if scales or ratio >= 1 else None
        demand = replace(
            demand, records_per_s=supply / ratio, supply_ratio=ratio, workers_needed=needed
        )
        said += f" The service gives {ratio:.0%} of that."
        report = _with_worker_advice(report, ratio, service.workers, needed, job, settings)
        if needed is None:
            gaps.append("How many workers it takes is unknown while the reader may be the limit.")
    return replace(
        report,
        summary=f"{report.summary} {said}",
        stream=replace(stream, service=replace(service, demand=demand)),
        gaps=report.gaps + gaps,
    )


def _records_a_batch(lengths: list[int], batch: int | None) -> int | None:
    """Returns how many elements make one of the job's batches, or None if that cannot be told.

    A batch's tensors share its length. Another shared length may be a batch's or an image's.
    """
    if lengths == [batch]:
        return 1
    is_sample = batch not in lengths and (len(lengths) > 1 or lengths == [0])
    return batch if is_sample else None


def _with_worker_advice(
    report: Report,
    ratio: float,
    workers: int,
    needed: int | None,
    job: MeasuredJob,
    settings: dict[str, Setting],
) -> Report:
    waiting = job.input_wait_share or 0
    if ratio >= 1:
        action = (
            f"Add no workers: {counted(needed or workers, 'worker')} can keep up with this job."
        )
        if waiting >= NOTABLE_SHARE and settings.get("service"):
            action += (
                " As it waits all the same, look at what follows `distribute`: end with "
                ".prefetch(tf.data.AUTOTUNE), and leave no costly map there."
            )
        return replace(report, findings=[], plan=[PlanItem(action=action, guides=_GUIDES)])
    if needed is None:
        return report
    finding = Finding(
        cause=Cause.TOO_FEW_WORKERS,
        summary=f"With {counted(workers, 'worker')}, the service meets {ratio:.0%} of the need.",
        cost_share=1 - ratio,
    )
    # The job gains no more than it now waits, nor more than the service now holds it back.
    gains = settings.get("service") and NOTABLE_SHARE <= waiting < 1
    item = PlanItem(
        action=f"Run {counted(needed, 'worker')}, each with as many cores as these have.",
        speedup=round(1 / max(ratio, 1 - waiting), 2) if gains else None,
        basis="predicted",
        risk="This assumes that each worker adds as much as these do, which holds until their "
        "storage or the network is full. Without a data set's ID, `stoker stream` measures the "
        "network.",
        guides=_GUIDES,
        needs=[Need.WORKERS, Need.HARDWARE],
        kind=FixKind.MORE_WORKERS,
    )
    findings, plan = judge([Diagnosis(finding, [item])])
    return replace(report, findings=findings, plan=plan)


def _caveats(
    evidence: ServiceEvidence, job: MeasuredJob, settings: dict[str, Setting]
) -> Iterator[str]:
    used = settings.get("service")
    if not used:
        yield "The job's report shows no tf.data service, so this is what it would need of one."
    elif isinstance(used, str) and used.rpartition("://")[2] != evidence.address:
        yield f"The job read from {used}, which may not be the service that was measured."
    if evidence.dataset_id is not None:
        yield f"Data set {evidence.dataset_id} is taken to be the job's."
    if "DYNAMIC" in str(settings.get("sharding")).upper():
        yield "The job shards dynamically, so no more workers help than its source has elements."
    if job.ranks > 1:
        yield f"One reader was measured, where the job's {job.ranks} ranks may have a link each."
