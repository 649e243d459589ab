"""One thread of Grain requests every sample."""

import http.client
from contextlib import closing
from typing import Any

import grain
import torch
from torch.utils.data import default_collate

from .kit import fit, network
from .kit_data import serve


def fetch(index: int) -> Any:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", f"/{index}")
        body = connection.getresponse().read()  # culprit
    return torch.frombuffer(bytearray(body), dtype=torch.float32), index


address = serve(0.006)
options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)
samples = grain.MapDataset.range(100_000).map(fetch).to_iter_dataset(options)
fit(network(64), samples.batch(4, batch_fn=default_collate))
