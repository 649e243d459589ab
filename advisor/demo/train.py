"""Trains a small CNN on photos, with one slow line. It knows nothing of Stoker."""

import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


def lens_gains(side: int) -> torch.Tensor:
    """Returns how much to brighten each pixel, as a lens darkens the corners."""
    offsets = [(place - side / 2) / side for place in range(side)]
    angles = [[math.atan(math.hypot(x, y)) for x in offsets] for y in offsets]
    return torch.tensor([[1 / math.cos(angle) ** 4 for angle in row] for row in angles])


class Photos(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).glob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        photo = torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) / 255
        photo = photo * lens_gains(photo.shape[-1])
        return photo.flip(-1) if random.random() < 0.5 else photo, int(path.name[0])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(64 * 16, 2),
    ).to(device)
    loader = DataLoader(Photos(sys.argv[1]), batch_size=8, shuffle=True)
    for epoch in range(10):
        for photos, labels in loader:
            loss = nn.functional.cross_entropy(model(photos.to(device)), labels.to(device))
            model.zero_grad()
            torch.autograd.backward(loss)
            # Plain SGD: importing torch.optim would double each of the demo's start-ups.
            for weight in model.parameters():
                if weight.grad is not None:
                    weight.data -= 0.05 * weight.grad
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
