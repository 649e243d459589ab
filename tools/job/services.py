"""Counts the workers of a tf.data service that a job read without sharding."""

import os
from contextlib import suppress

from msgspec.structs import replace

from stoker.tools.errors import StokerError
from stoker.tools.evidence.job import Recording
from stoker.tools.evidence.processes import TrainerRecord


def with_service_workers(recording: Recording) -> Recording:
    """Only a dispatcher that the job got batches from is asked, and each only once."""
    addresses = {address for trainer in recording.trainers for address in _unsharded(trainer)}
    counts = {address: count for address in addresses if (count := _live_workers(address))}
    trainers = [
        replace(trainer, service_workers={**trainer.service_workers, **counts})
        for trainer in recording.trainers
    ]
    return replace(recording, trainers=trainers)


def _unsharded(trainer: TrainerRecord) -> list[str]:
    pipelines = [each.loader.tf_data for each in trainer.ledgers if each.loader and each.batches]
    return [
        each.service.address
        for each in pipelines
        if each and each.service and each.service.sharding == "OFF"
        # On another host, the same name may be another machine's.
        if trainer.host == os.uname().nodename
    ]


def _live_workers(address: str) -> int | None:
    """None where the service has ended with the job, or gRPC is not installed."""
    with suppress(ImportError, StokerError):
        from stoker.tools.streams.service import survey

        if address.startswith("grpc://"):
            workers = survey(address.removeprefix("grpc://"), None)
            return sum(worker.tasks is not None for worker in workers)
    return None
