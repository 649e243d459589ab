"""Two threads request a batch's samples, and a third keeps finished batches in a queue."""

import http.client
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import torch
from torch.utils.data import default_collate

from .kit import fit, network
from .kit_data import serve


def fetch(index: int) -> Any:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", f"/{index}")
        body = connection.getresponse().read()  # culprit
    return torch.frombuffer(bytearray(body), dtype=torch.float32), index


def produce() -> None:
    with ThreadPoolExecutor(2) as pool:
        for first in itertools.count(step=8):
            with suppress(RuntimeError):  # the pool refuses work once the job ends
                ready.put(default_collate(list(pool.map(fetch, range(first, first + 8)))))


address = serve(0.006)
ready: queue.Queue[Any] = queue.Queue(2)
threading.Thread(target=produce, daemon=True).start()
fit(network(64), (ready.get() for _ in itertools.count()))
