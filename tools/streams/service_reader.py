"""The process that reads from a tf.data service, with TensorFlow's own client, as a job would."""

import math
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from stoker.tools.evidence.streams import Tally

# The name is fixed, so that the dispatcher keeps one registration however often it is measured.
SYNTHETIC_ID = "stoker-synthetic-1"
SYNTHETIC_BYTES = 10**6
LEAVE_WITHIN_S = 3
_TALLY_EVERY_S = 0.05


class Message(msgspec.Struct):
    """An empty one says that TensorFlow has been imported."""

    tally: Tally | None = None
    element_lengths: list[int] = []
    # The last message, once the dispatcher has been told. Killed sooner, the reader would leave
    # its job's tasks on the workers.
    has_left: bool = False
    ran_out: bool = False
    failure: str | None = None


def _register_synthetic(tf: Any, url: str) -> None:
    """Random bytes, which compress no better than decoded images, made once by each worker."""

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
