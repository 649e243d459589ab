"""One worker process of Grain computes each sample in a Python loop."""

from typing import Any

import grain
import numpy as np
import torch
from absl import flags

from .kit import fit, network


def features(index: int) -> Any:
    total = sum(value * value % 7 for value in range(90_000))  # culprit
    return np.full(64, total % 5, np.float32), index


if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = grain.MapDataset.range(100_000).map(features).to_iter_dataset(options).batch(8)
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
    fit(network(64), ([torch.tensor(np.array(part)) for part in batch] for batch in batches))
