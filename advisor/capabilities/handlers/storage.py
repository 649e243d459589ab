"""`stoker storage` and `stoker size`."""

import os

import msgspec

from stoker.advisor.capabilities.base import Context, NewRun, flag, full_path
from stoker.advisor.capabilities.catalog.data import SizeArguments, StorageArguments
from stoker.advisor.folders import state_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.report.storage import Workload
from stoker.advisor.storage.demand import MeasuredJob, has_timed_steps, measured_job
from stoker.advisor.storage.judge import judge
from stoker.advisor.storage.sizing_report import sizing_report
from stoker.advisor.units import amount, latency, parse_bytes
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.storage.objects import is_object_url
from stoker.tools.storage.peers import find_launch
from stoker.tools.storage.schedule import MAX_BUFFER_BYTES, Request
from stoker.tools.storage.tester import measure_storage


class ReportedElsewhere(StokerError):
    """Ends a rank other than 0 before it can print, or write over rank 0's --json file."""

    exit_status = 0


def measure(arguments: StorageArguments, context: Context) -> Report | NewRun:
    request = _request(arguments)
    job = _load_job(arguments.job) if arguments.job else None
    launch = find_launch(os.environ)
    if is_object_url(request.target) and not launch.rank:
        caps = f"{request.max_requests:,} requests and reads at most {amount(request.max_bytes)}"
        context.say(f"This sends at most {caps}, which may cost money.", alert=True)
    if launch.ranks > 1 and not launch.rank:
        context.say(f"Testing from {launch.ranks} ranks at once.", alert=True)

    def show(text: str) -> None:
        if not launch.rank:
            context.say(text)

    evidence = measure_storage(
        request, launch, state_folder() / "launch-token", show, context.cancelled
    )
    if evidence is None:
        return Report(command="storage", summary="Interrupted before any test.")
    if launch.rank:
        raise ReportedElsewhere(f"Rank {launch.rank} is done. Rank 0 gives the report.")
    return NewRun(judge(evidence, job))


def _request(arguments: StorageArguments) -> Request:
    target = arguments.path
    if "://" in target and not is_object_url(target):
        raise UsageError(f"Cannot test {target}. Give a path, or an s3:// or gs:// URL.")
    block_bytes = round(parse_bytes(arguments.block)) if arguments.block else None
    if (block_bytes or 0) * (arguments.concurrency or 1) > MAX_BUFFER_BYTES:
        raise UsageError("The readers' buffers would pass 2 GiB. Lower --block or --concurrency.")
    return Request(
        target=target if is_object_url(target) else full_path(target),
        pattern=arguments.pattern,
        block_bytes=block_bytes,
        readers=arguments.concurrency,
        seconds=arguments.seconds,
        max_requests=arguments.max_requests,
        max_bytes=round(parse_bytes(arguments.max_bytes)),
    )


def size(arguments: SizeArguments, context: Context) -> NewRun:
    job = _load_job(arguments.job) if arguments.job else None
    measured = _measured_values(job, arguments) if job else {}
    given = {
        "gpus": arguments.gpus,
        "sample_bytes": _bytes(arguments.sample_bytes),
        "batch": arguments.batch,
        "step_ms": arguments.step_ms,
        "access": arguments.access,
        "sample_cpu_ms": arguments.sample_cpu_ms,
    }
    values = {name: value or measured.get(name) for name, value in given.items()}
    needed = ("gpus", "sample_bytes", "batch", "step_ms")
    if missing := ", ".join(flag(name) for name in needed if not values[name]):
        other_way = ", which the run did not measure" if job else ", or a measured run with --job"
        raise UsageError(f"Give {missing}{other_way}.")
    workload = msgspec.convert(
        {
            **values,
            "access": values["access"] or "files",
            "gpus_per_node": arguments.gpus_per_node,
            "workers": arguments.workers,
            "dataset_bytes": _bytes(arguments.dataset_bytes),
            "cache_bytes": _bytes(arguments.cache_bytes),
            "supply_bytes_per_s": _bytes(arguments.supply),
            "utilization_share": arguments.utilization,
            "epochs": arguments.epochs,
            "object_bytes_per_s": _bytes(arguments.object_supply),
            "filesystem_bytes_per_s": _bytes(arguments.filesystem_supply),
            "checkpoint_bytes": _bytes(arguments.checkpoint_bytes),
            "checkpoint_every_s": arguments.checkpoint_every,
            "prices": {
                "gpu_hour": arguments.gpu_price,
                "nvme_tb": arguments.nvme_price,
                "object_tb_month": arguments.object_price,
                "thousand_reads": arguments.request_price,
                "filesystem_tb_month": arguments.filesystem_price,
            },
        },
        Workload,
    )
    if arguments.samples:
        data_bytes = arguments.samples * workload.sample_bytes
        workload = msgspec.structs.replace(workload, dataset_bytes=data_bytes)
    return NewRun(sizing_report(workload, _origins(job, arguments, workload) if job else []))


def _measured_values(job: MeasuredJob, arguments: SizeArguments) -> dict[str, object]:
    if job.batch and arguments.batch not in (None, job.batch) and not arguments.step_ms:
        raise UsageError(f"The run's step is for a batch of {job.batch}. Give --step-ms too.")
    batch = job.batch or arguments.batch
    return {
        "gpus": job.ranks,
        "batch": batch,
        "step_ms": job.step_ms,
        "sample_bytes": batch and job.batch_bytes and job.batch_bytes / batch,
        "sample_cpu_ms": batch and job.batch_cpu_ms and job.batch_cpu_ms / batch,
        "access": "shards" if job.iterable else None,
    }


def _origins(job: MeasuredJob, arguments: SizeArguments, workload: Workload) -> list[str]:
    taken = {
        f"a step of {latency(workload.step_ms)} without its input wait": not arguments.step_ms,
        f"{amount(workload.sample_bytes)} read for a sample": not arguments.sample_bytes,
        f"{latency(workload.sample_cpu_ms or 0)} of CPU for a sample": (
            workload.sample_cpu_ms and not arguments.sample_cpu_ms
        ),
    }
    figures = [text for text, is_taken in taken.items() if is_taken]
    origins = [f"From the run: {'; '.join(figures)}."] if figures else []
    if not job.used_gpu and not arguments.step_ms:
        origins.append("The run shows no GPU: give the target GPU's step with --step-ms.")
    return origins


def _bytes(typed: str | float | None) -> float | None:
    return None if typed is None else parse_bytes(typed)


def _load_job(name: str) -> MeasuredJob:
    # A storage test or a sizing has often been saved since the job.
    return measured_job(saved.open_report(name, has_timed_steps), name)
