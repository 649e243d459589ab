"""Measures a tf.data service: asks it about itself, then reads from it in a child process.

The questions change nothing, and go by gRPC: TensorFlow's own client takes seconds to import, and
retries a dead address for an hour. The child reads with that client, as a job would.
"""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc
import msgspec
from msgspec.structs import replace

from stoker.tools.children import Cancelled, Child, Died, Silent
from stoker.tools.errors import StokerError, UsageError, require
from stoker.tools.evidence.streams import ServiceEvidence, ServiceWorker, Tally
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

# The name is fixed, so that the dispatcher keeps one registration however often it is measured.
SYNTHETIC_ID = "stoker-synthetic-1"
SYNTHETIC_BYTES = 10**6
LEAVE_WITHIN_S = 3
_TALLY_EVERY_S = 0.05

IMPORT_WITHIN_S = 120
# A real pipeline may first fill a shuffle buffer.
FIRST_ELEMENT_WITHIN_S = 60
FIRST_SYNTHETIC_WITHIN_S = 10
_NOISE = re.compile(r"\{\{.*?\}\} ?|\[\[.*|\[Op:.*|Additional GRPC error.*", re.DOTALL)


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


class Message(msgspec.Struct):
    """What the reading child reports. An empty one says that TensorFlow has been imported."""

    tally: Tally | None = None
    element_lengths: list[int] = []
    # The last message, once the dispatcher has been told. Killed sooner, the reader would leave
    # its job's tasks on the workers.
    has_left: bool = False
    ran_out: bool = False
    failure: str | None = None


def _register_synthetic(tf: Any, url: str) -> None:
    """Registers a data set of random bytes, which compress no better than decoded images."""

    def noise(seed: Any) -> Any:
        values = tf.random.stateless_uniform([SYNTHETIC_BYTES], [seed, 0], 0, 256, tf.int32)
        return tf.cast(values, tf.uint8)

    dataset = tf.data.Dataset.range(1).map(noise).cache().repeat()
    tf.data.experimental.service.register_dataset(url, dataset, dataset_id=SYNTHETIC_ID)


def _size_and_lengths(tf: Any, element: Any) -> tuple[Any, Any]:
    def size(tensor: Any) -> Any:
        if tensor.dtype == tf.string:
            return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        return tf.size(tensor, tf.int64) * tensor.dtype.size

    def length(part: Any) -> Any:
        if isinstance(part, tf.RaggedTensor):
            return part.nrows(tf.int64)
        return tf.concat([tf.shape(part, tf.int64), [0]], 0)[0]

    tensors = filter(tf.is_tensor, tf.nest.flatten(element, expand_composites=True))
    lengths = [length(part) for part in tf.nest.flatten(element) if tf.is_tensor(part)]
    return tf.add_n(list(map(size, tensors))), tf.stack(lengths)


def _read(
    url: str, dataset_id: str | None, stop: threading.Event, send: Callable[[Message], None]
) -> bool:
    """Returns whether the data set ran out. Its iterator's end releases the job."""
    import tensorflow as tf

    send(Message())
    service = tf.data.experimental.service
    if not dataset_id:
        _register_synthetic(tf, url)
    # With no job_name the job is new, and shares nothing with any other. One with dynamic sharding
    # would never be collected.
    dataset = service.from_dataset_id(service.ShardingPolicy.OFF, url, dataset_id or SYNTHETIC_ID)
    sizes = dataset.map(lambda *element: _size_and_lengths(tf, element))
    began_s, began_cpu_s, told_s, total_bytes = time.monotonic(), time.process_time(), -math.inf, 0
    distinct: list[int] = []
    untold = None
    for count, (size, lengths) in enumerate(sizes, 1):
        total_bytes += int(size)
        seconds, cpu_s = time.monotonic() - began_s, time.process_time() - began_cpu_s
        distinct = distinct or sorted(set(lengths.numpy().tolist()))
        untold = Tally(seconds=seconds, elements=count, bytes=total_bytes, cpu_s=cpu_s)
        if stop.is_set():
            break
        if seconds - told_s >= _TALLY_EVERY_S:
            send(Message(untold, distinct))
            told_s, untold = seconds, None
    if untold:
        send(Message(untold, distinct))
    return not stop.is_set()


def serve(stoker: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a job may be training on these GPUs
    url, dataset_id = stoker.recv()
    stop = threading.Event()

    def stop_when_asked_or_orphaned() -> None:
        stoker.poll(None)
        stop.set()
        time.sleep(LEAVE_WITHIN_S)
        os._exit(0)

    threading.Thread(target=stop_when_asked_or_orphaned, daemon=True).start()
    try:
        last = Message(has_left=True, ran_out=_read(url, dataset_id, stop, stoker.send))
    except Exception as error:
        last = Message(has_left=True, failure=f"{type(error).__name__}: {error}")
    stoker.send(last)  # only now has an error's traceback let go of the iterator


def parse_url(url: str) -> tuple[str, str | None]:
    """Returns the dispatcher's HOST:PORT, and the ID of a data set."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[\w.:\[\]-]+", parts.netloc) and url.isprintable()
        if is_plain and parts.hostname and parts.port and not (parts.query or parts.fragment):
            dataset_id = unquote(parts.path.strip("/"))
            if dataset_id.isprintable() and len(dataset_id) <= 1000:
                return parts.netloc, dataset_id or None
    raise UsageError("Name a tf.data service as grpc://HOST:PORT, or grpc://HOST:PORT/DATASET_ID.")


def measure_service(
    url: str, seconds: float, progress: Callable[[str], None], cancelled: threading.Event
) -> ServiceEvidence:
    address, dataset_id = parse_url(url)
    progress(f"Asking {address} for its workers")
    found = ServiceEvidence(
        address=address,
        dataset_id=dataset_id,
        workers=survey(address, dataset_id),
        reader_cores=len(os.sched_getaffinity(0))
        if sys.platform == "linux"
        else os.cpu_count() or 1,
    )
    require("Reading from a tf.data service", "tensorflow", extra="tensorflow")
    progress("Loading TensorFlow")
    with closing(Child(f"{__name__}:serve")) as reader:
        reader.send((f"grpc://{address}", dataset_id))
        found = _listen(found, _messages(reader, found, seconds, progress, cancelled), progress)
    if not found.tallies:
        raise StokerError(found.failure or f"Data set {dataset_id!r} has no elements.")
    return found


def _messages(
    reader: Child,
    found: ServiceEvidence,
    seconds: float,
    progress: Callable[[str], None],
    cancelled: threading.Event,
) -> Iterator[Message]:
    """Asks the reader to stop `seconds` after its first element. Raises Silent if it does not."""
    least_s = FIRST_ELEMENT_WITHIN_S if found.dataset_id else FIRST_SYNTHETIC_WITHIN_S
    patience_s = max(least_s, seconds)
    late = f"TensorFlow did not load within {IMPORT_WITHIN_S} s."
    try:
        yield reader.receive(IMPORT_WITHIN_S, cancelled)
        progress("Waiting for the first element")
        late = (
            f"No element came from the workers of {found.address} within {patience_s:g} s. "
            "Look in their logs; --seconds waits longer."
        )
        yield reader.receive(patience_s, cancelled)
    except Silent:
        raise StokerError(late) from None
    except Cancelled:
        raise StokerError("Interrupted before the first element came.") from None
    end_s = time.monotonic() + seconds
    with suppress(Cancelled, Silent):
        while (left_s := end_s - time.monotonic()) > 0:
            yield reader.receive(left_s, cancelled)
    reader.send("stop")
    while True:
        yield reader.receive(LEAVE_WITHIN_S - 1, threading.Event())


def _listen(
    found: ServiceEvidence, messages: Iterator[Message], progress: Callable[[str], None]
) -> ServiceEvidence:
    heard_s = time.monotonic()
    try:
        while not (message := next(messages)).has_left:
            heard_s = time.monotonic()
            if message.tally:
                found = replace(found, element_lengths=message.element_lengths)
                found.tallies.append(message.tally)
                progress(f"Read {message.tally.elements:,} elements")
    except Silent:
        return replace(found, stalled_s=time.monotonic() - heard_s)
    except Died as ending:
        return replace(found, failure=f"The process that runs TensorFlow {ending}.")
    if message.failure:
        cause = " ".join(_NOISE.sub("", message.failure).split())
        return replace(found, failure=f"Reading from {found.address} failed: {cause[:500]}")
    return replace(found, ran_out=message.ran_out)
