"""The demo's data set: noisy photos of discs and squares."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

_PHOTOS = 512
_SIDE_PX = 96


def write_photos(folder: Path) -> None:
    rng = random.Random(0)
    grain = Image.merge("RGB", [Image.effect_noise((_SIDE_PX, _SIDE_PX), 40) for _ in "RGB"])
    for number in range(_PHOTOS):
        photo = grain.copy()
        x, y, side = (rng.randrange(_SIDE_PX // 4, _SIDE_PX // 2) for _ in range(3))
        draw = ImageDraw.Draw(photo)
        shape = draw.ellipse if number % 2 else draw.rectangle
        shape((x, y, x + side, y + side), fill=(rng.randrange(256), rng.randrange(256), 255))
        photo.save(folder / f"{number % 2}-{number}.jpg", quality=90)
