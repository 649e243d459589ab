"""Measures a tf.data service: asks it about itself, then reads from it in a process of its own."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from stoker.tools.children import Cancelled, Child, Died, Silent
from stoker.tools.datasets.extras import require
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.streams import ServiceEvidence
from stoker.tools.streams.service_reader import LEAVE_WITHIN_S, Message
from stoker.tools.streams.service_survey import survey

IMPORT_WITHIN_S = 120
# A real pipeline may first fill a shuffle buffer.
FIRST_ELEMENT_WITHIN_S = 60
FIRST_SYNTHETIC_WITHIN_S = 10
_NOISE = re.compile(r"\{\{.*?\}\} ?|\[\[.*|\[Op:.*|Additional GRPC error.*", re.DOTALL)


def parse_url(url: str) -> tuple[str, str | None]:
    """The dispatcher's HOST:PORT, and the ID of a data set."""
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
    with closing(Child("stoker.tools.streams.service_reader:serve")) as reader:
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
