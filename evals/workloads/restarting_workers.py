"""Epochs are short, and each one starts new workers that have an index to load."""

import time

from torch.utils.data import DataLoader

from .common import Rows, epochs, train


def load_index(_: int) -> None:
    time.sleep(0.1)  # culprit


loader = DataLoader(Rows(48), batch_size=8, num_workers=2, worker_init_fn=load_index)  # culprit
train(epochs(loader), steps=60)
