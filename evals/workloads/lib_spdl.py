"""SPDL has threads to spare, but its pipe requests one sample at a time."""

import http.client
from contextlib import closing
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder
from torch.utils.data import default_collate

from .kit import fit, network
from .kit_data import serve


def fetch(index: int) -> Any:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", f"/{index}")
        body = connection.getresponse().read()  # culprit
    return torch.frombuffer(bytearray(body), dtype=torch.float32), index


address = serve(0.006)
samples = PipelineBuilder().add_source(range(100_000)).pipe(fetch)
pipeline = samples.aggregate(4).pipe(default_collate).add_sink(2).build(num_threads=4)
with pipeline.auto_stop():
    fit(network(64), pipeline)
