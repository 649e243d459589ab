"""A data set with many faults. Its argument names those to use; with none, it writes its files."""

import io
import json
import random
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

FOLDER = Path(__file__).parent
COUNT = 4000


def make_files():
    rng = np.random.default_rng(0)
    np.save(FOLDER / "volume.npy", rng.integers(0, 999, (64, 128, 128), dtype=np.int16))
    (FOLDER / "labels.json").write_text(json.dumps({str(n): n % 7 for n in range(COUNT)}))
    with tarfile.open(FOLDER / "notes.tar", "w") as archive:
        for number in range(40):
            member = tarfile.TarInfo(str(number))
            member.size = 8
            archive.addfile(member, io.BytesIO(bytes([number] * 8)))


def window(size):
    ramp = [(n / size) ** 0.5 for n in range(size)]
    return np.array(ramp)


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.scene = Image.effect_mandelbrot((1200, 1200), (-2, -1, 1, 1), 9)
        self.gain = 1

    def __len__(self):
        return COUNT

    def label(self, index):
        with open(FOLDER / "labels.json") as file:
            labels = json.load(file)
        return labels[str(index)]

    def note(self, index):
        with tarfile.open(FOLDER / "notes.tar") as archive:
            # One short record.
            content = archive.extractfile(str(index % 40)).read()
        return list(content)

    def cube(self, index):
        volume = np.load(FOLDER / "volume.npy").astype(np.float32)
        volume = volume / 999
        start = random.randrange(volume.shape[0] - 2)
        return volume[start : start + 2, :2, :2].ravel()

    def tile(self, index):
        picture = self.scene.convert("RGB")
        return np.array(picture.crop((index % 900, 300, index % 900 + 8, 301)))[0, :, 0]

    def weights(self, index):
        taps = window(12000)
        if index % 500 == 0:
            taps *= 2
        return taps[:8]

    def rows(self, index):
        return torch.tensor([np.full(400, index + n, np.float32) for n in range(30)])[:8, 0]

    def gained(self, index):
        return sum(self.gain * n % 5 for n in range(20000)) % 8 * np.ones(8)

    def __getitem__(self, index):
        parts = [getattr(self, name)(index) for name in sys.argv[1].split(",")]
        values = np.concatenate([np.asarray(each, np.float32).ravel() for each in parts])
        return values, index % 7


def main():
    torch.set_num_threads(1)
    data, model = Samples(), torch.nn.LazyLinear(7)
    for epoch in range(99):
        data.gain = epoch + 1
        for values, labels in torch.utils.data.DataLoader(data, 4, shuffle=True):
            time.sleep(0.004)
            torch.nn.functional.cross_entropy(model(values), labels).backward()


if __name__ == "__main__":
    main() if sys.argv[1:] else make_files()
