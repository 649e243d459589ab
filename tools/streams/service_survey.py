"""Asks a tf.data dispatcher and its workers about themselves. None of these calls changes them.

TensorFlow's own client takes seconds to import, and retries a dead address for an hour.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from stoker.tools.errors import StokerError
from stoker.tools.evidence.streams import ServiceWorker
from stoker.tools.protobufs import declare

ANSWER_WITHIN_S = 4.0
MAX_WORKERS = 2048
_ASKED_AT_ONCE = 1024
_DISPATCHER = "/tensorflow.data.DispatcherService"
_WORKER = "/tensorflow.data.WorkerService"

MESSAGES = declare(
    Workers={"workers": (1, "repeated Worker")},
    Worker={"address": (1, "bytes")},
    Tasks={"tasks": (1, "repeated bytes")},
    DatasetId={"dataset_id": (1, "string")},
    MetadataReply={"metadata": (1, "Metadata")},
    Metadata={"element_spec": (1, "bytes")},
)


def survey(address: str, dataset_id: str | None) -> list[ServiceWorker]:
    """Raises unless there is something to read, and a worker to read it from."""
    try:
        listed = _ask(address, f"{_DISPATCHER}/GetWorkers", "Workers").workers
    except grpc.RpcError as error:
        raise StokerError(_why_no_dispatcher(address, error)) from error
    if dataset_id is not None:
        _check_dataset(address, dataset_id)
    if not listed:
        raise StokerError(
            f"The dispatcher at {address} has no workers. Start a WorkerServer with that "
            "dispatcher_address."
        )
    if len(listed) > MAX_WORKERS:
        raise StokerError(f"{address} lists {len(listed):,} workers. The limit is {MAX_WORKERS:,}.")
    # A dispatcher lists every worker that ever registered.
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        workers = list(pool.map(_worker, (w.address.decode(errors="replace") for w in listed)))
    if all(worker.tasks is None for worker in workers):
        raise StokerError(
            f"No worker of the dispatcher at {address} answers; the first of {len(workers)} is "
            f"{workers[0].address[:200]}. Check that they run, and that each one's worker_address "
            "can be reached from here: by default it is localhost."
        )
    return workers


def _ask(address: str, method: str, reply: str, request: bytes = b"") -> Any:
    with grpc.insecure_channel(f"dns:///{address}") as channel:
        call: Callable[..., Any] = channel.unary_unary(
            method, response_deserializer=MESSAGES[reply].FromString
        )
        return call(request, timeout=ANSWER_WITHIN_S)


def _worker(address: str) -> ServiceWorker:
    try:
        tasks = len(_ask(address, f"{_WORKER}/GetWorkerTasks", "Tasks").tasks)
    except grpc.RpcError:
        tasks = None
    return ServiceWorker(address=address, tasks=tasks)


def _why_no_dispatcher(address: str, error: Any) -> str:
    check = "Check the host and port against the DispatchServer's target."
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"No dispatcher answered at {address} within {ANSWER_WITHIN_S:g} s. {check}"
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        cause = str(error.details()).rpartition("last error: ")[2][:200].rstrip(".")
        return f"No dispatcher can be reached at {address} ({cause}). {check}"
    if _worker(address).tasks is not None:
        return f"{address} is a tf.data worker, not its dispatcher. {check}"
    return f"The server at {address} is no tf.data dispatcher ({error.code().name}). {check}"


def _check_dataset(address: str, dataset_id: str) -> None:
    request = MESSAGES["DatasetId"](dataset_id=dataset_id).SerializeToString()
    try:
        reply = _ask(address, f"{_DISPATCHER}/GetDataServiceMetadata", "MetadataReply", request)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise StokerError(
                f"The dispatcher at {address} did not describe data set {dataset_id!r} "
                f"({error.code().name}). Leave the ID out, to measure the transport."
            ) from error
        raise StokerError(
            f"The dispatcher at {address} has no data set {dataset_id!r}. Give the ID that "
            "register_dataset returned. Unnamed ones, and those of distribute, count up from 1000."
        ) from error
    if not reply.metadata.element_spec:
        raise StokerError(
            f"Data set {dataset_id!r} was registered inside a graph, so the dispatcher does not "
            "know its elements' types. Register it in eager mode."
        )
