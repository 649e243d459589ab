"""The process that touches the data set. It reports to `supervision`."""

import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from stoker.tools.datasets.delta.places import find_table
from stoker.tools.datasets.delta.table import TableInspection
from stoker.tools.datasets.inspection import inspect
from stoker.tools.datasets.recognition import Selection, recognise
from stoker.tools.datasets.store import BUCKET_LIMIT_BYTES, BUCKET_LIMIT_REQUESTS, Say, open_store
from stoker.tools.datasets.supervision import Request
from stoker.tools.encoding import encodable
from stoker.tools.errors import StokerError, require
from stoker.tools.evidence.dataset import DatasetEvidence
from stoker.tools.storage.objects import Bucket, is_object_url

_REPEAT_AFTER_S = 0.2


def gather(request: Request, say: Say) -> Iterator[DatasetEvidence]:
    if _needs_torch(request):
        require("A race", "torch", extra="torch")
    bucket = None
    if is_object_url(request.location):
        bucket = Bucket(
            request.location, max_requests=BUCKET_LIMIT_REQUESTS, max_bytes=BUCKET_LIMIT_BYTES
        )
    selection: Selection | None
    if place := find_table(request.location, bucket, request.log_copy, say):
        table = TableInspection(place)
        for evidence in table.steps():
            yield evidence
        selection = table.rows
    else:
        selection = recognise(open_store(request.location, say, bucket=bucket))
        yield (evidence := inspect(selection))
    if request.race:
        if not selection:
            raise StokerError("No race was run, as no rows of the table could be read.")
        say("Preparing the race")
        race = pkgutil.resolve_name(f"stoker.tools.datasets.race.{request.race.name}:race")
        yield race(selection, evidence, request.race)


def _needs_torch(request: Request) -> bool:
    return request.race is not None and request.race.name == "formats"


def serve(stoker: Connection) -> None:
    """Answers a request with what it is doing, with ever fuller evidence, and at last with None."""
    request: Request = stoker.recv()
    said, said_s = "", 0.0

    def say(doing: str) -> None:
        """Raises if Stoker was killed, which ends a race and so removes its scratch."""
        nonlocal said, said_s
        if doing != said or time.monotonic() - said_s > _REPEAT_AFTER_S:
            said, said_s = doing, time.monotonic()
            stoker.send(encodable(doing))

    if not _needs_torch(request):
        # The tfrecord package imports torch wherever it can, which takes seconds.
        modules: dict[str, Any] = sys.modules
        modules["torch"] = None
    for evidence in gather(request, say):
        # Through JSON, which reaches every file name in it.
        text = encodable(json.dumps(msgspec.to_builtins(evidence), ensure_ascii=False))
        stoker.send(msgspec.json.decode(text, type=DatasetEvidence))
    stoker.send(None)
