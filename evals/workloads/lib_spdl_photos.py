"""SPDL decodes large photos, one at a time."""

from typing import Any

from PIL import Image
from spdl.pipeline import PipelineBuilder
from torch.utils.data import default_collate

from .kit import fit, network
from .kit_data import PIXELS, photos, to_tensor


def decode(index: int) -> Any:
    image = Image.open(paths[index % len(paths)]).convert("RGB")  # culprit
    return to_tensor(image), index


paths = photos(side=700)
samples = PipelineBuilder().add_source(range(100_000)).pipe(decode)
pipeline = samples.aggregate(8).pipe(default_collate).add_sink(2).build(num_threads=2)
with pipeline.auto_stop():
    fit(network(PIXELS), pipeline)
