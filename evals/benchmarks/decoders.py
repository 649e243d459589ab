"""The Pillow rate that `stoker dataset --race decoders` reports, beside a plain loop's."""

import argparse
import io
import json
import statistics
import time

import numpy as np
from PIL import Image

from stoker.evals.benchmarks.common import benchmark, output
from stoker.evals.suites.jobs import STOKER

_IMAGES = 64


def _photo(seed: int) -> bytes:
    random, file = np.random.default_rng(seed), io.BytesIO()
    image = Image.fromarray(random.integers(0, 255, (60, 80, 3), np.uint8)).resize((640, 480))
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def _plain_images_per_s(photos: list[bytes]) -> float:
    began_s = time.perf_counter()
    for content in photos * 4:
        square = Image.open(io.BytesIO(content)).crop((80, 0, 560, 480))
        np.asarray(square.resize((224, 224), Image.Resampling.BILINEAR))
    return 4 * len(photos) / (time.perf_counter() - began_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    photos, ratios = [_photo(seed) for seed in range(_IMAGES)], []
    runs = parser.parse_args().runs
    with benchmark() as bench:
        (folder := bench.folder / "photos").mkdir()
        for number, content in enumerate(photos):
            (folder / f"{number}.jpg").write_bytes(content)
        for _ in range(runs):
            race = output(*STOKER, "dataset", folder, "--race", "decoders", "--json", "-")
            contenders = json.loads(race)["dataset"]["decoder_race"]["contenders"]
            rates = {c["name"]: c["pace"]["images_per_s"] for c in contenders if c["pace"]}
            ratios.append(rates["pillow"] / _plain_images_per_s(photos))
    print(", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()), "images a second")
    print(f"The race's Pillow rate is {statistics.median(ratios):.2f}x a plain loop's")


if __name__ == "__main__":
    main()
