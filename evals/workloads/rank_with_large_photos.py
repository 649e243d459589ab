"""Rank 0's share of the files holds far larger photos than rank 1's."""

import time
from typing import Any

import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .kit import fit, network
from .kit_data import PIXELS, photos, to_tensor


class Share(Dataset[Any]):
    def __init__(self, rank: int) -> None:
        self.rank, self.paths = rank, photos(side=(260, 24)[rank], prefix=f"part{rank}-")

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index % len(self.paths)]).convert("RGB")  # culprit
        return to_tensor(image), 2 * index + self.rank


dist.init_process_group("gloo")
stem = [nn.Conv2d(16, 160, 3, padding=1), nn.Conv2d(160, 160, 3, padding=1), nn.Conv2d(160, 1, 1)]
model = nn.parallel.DistributedDataParallel(network(PIXELS // 16, *stem, depth=0))
fit(model, DataLoader(Share(dist.get_rank()), batch_size=8), count=45)
time.sleep(0.5)  # Gloo aborts a rank that ends before its threads are done
