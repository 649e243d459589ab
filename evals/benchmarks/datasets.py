"""How long `stoker dataset` takes on a million files, beside `find` on the same folders."""

import argparse
import io
import json
import os
import statistics
import tempfile
from pathlib import Path

from PIL import Image

from stoker.evals.benchmarks.common import benchmark, seconds
from stoker.evals.suites.jobs import STOKER

_FOLDERS = 1000
_RUNS = 3


def _fill(root: Path, files: int) -> None:
    """Fills each folder with hard links to one tiny JPEG, which take no room."""
    image = io.BytesIO()
    Image.new("RGB", (32, 32)).save(image, "JPEG")
    for number in range(_FOLDERS):
        (folder := root / f"class{number:04d}").mkdir(parents=True)
        (first := folder / "0.jpg").write_bytes(image.getvalue())
        for link in range(1, files // _FOLDERS):
            os.link(first, f"{folder}/{link}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--folder", help="where to make them (default: the temporary folder)")
    options = parser.parse_args()
    with benchmark(), tempfile.TemporaryDirectory(dir=options.folder) as name:
        root, report = Path(name, "data"), Path(name, "report.json")
        _fill(root, options.files)
        stoker = [*STOKER, "dataset", str(root), "--json", str(report)]
        find = ["find", str(root), "-type", "f", "-fprint", os.devnull]
        runs = [(seconds(*stoker), seconds(*find)) for _ in range(_RUNS)]
        stoker_s, find_s = map(statistics.median, zip(*runs, strict=True))
        listed = json.loads(report.read_text())["dataset"]["listed_files"]
    print(f"{listed:,} files listed, warm: {stoker_s:.1f} s, {stoker_s / find_s:.1f}x find")


if __name__ == "__main__":
    main()
