"""A small job with a shuffle, two random augmentations, a mask and a field that nothing uses."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

COUNT = 330
PICTURES = np.random.default_rng(0).integers(0, 200, (COUNT, 3, 16, 16), dtype=np.uint8)
PICTURES += (np.arange(COUNT, dtype=np.uint8) % 50)[:, None, None, None]


class Pictures(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = torch.from_numpy(PICTURES[index]).float() / 255
        if random.random() < 0.5:
            image = image.flip(-1)
        image = image * random.uniform(0.8, 1.2)
        return {"image": image, "label": index % 10, "weight": index % 3 / 2, "spare": index}


class Net(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch["image"].flatten(1)[:, :64])


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Net(64, 10)
    loader = DataLoader(Pictures(), batch_size=8, shuffle=True)
    for _epoch in range(2):
        for batch in loader:
            scores = model(batch)
            losses = torch.nn.functional.cross_entropy(scores, batch["label"], reduction="none")
            (losses * batch["weight"]).mean().backward()
            print((scores.argmax(1) == batch["spare"]).sum())


if __name__ == "__main__":
    main()
