"""MONAI's ThreadDataLoader computes a transform that never changes, for every sample."""

from typing import Any

import torch
from monai.data import Dataset, ThreadDataLoader
from monai.transforms import Compose

from .kit import fit, network


def features(index: int) -> Any:
    total = sum(value * value % 7 for value in range(90_000))  # culprit
    return torch.full((64,), float(total % 5)), index


samples = Dataset(range(100_000), Compose([features]))
fit(network(64), ThreadDataLoader(samples, batch_size=8))
