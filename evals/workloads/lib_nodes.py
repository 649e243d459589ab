"""One thread of torchdata.nodes requests every sample."""

import http.client
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import default_collate
from torchdata import nodes

from .kit import fit, network
from .kit_data import serve


def fetch(index: int) -> Any:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", f"/{index}")
        body = connection.getresponse().read()  # culprit
    return torch.frombuffer(bytearray(body), dtype=torch.float32), index


address = serve(0.006)
samples = nodes.ParallelMapper(nodes.IterableWrapper(range(100_000)), fetch, num_workers=1)
fit(network(64), nodes.Loader(nodes.Mapper(nodes.Batcher(samples, 4), default_collate)))
