"""DALI on the CPU, in the race between image decoders."""

import numpy as np
import pytest

from stoker.tools.datasets.race import contenders, decoders
from stoker.tools.datasets.race.contenders import Dali
from support.datasets import (
    contenders_of,
    jpeg,
    photo,
    put,
    raced_decoders,
    write_images,
    write_odd_images,
)

pytest.importorskip("nvidia.dali")


def test_dali_races_on_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "ROUND_S", 0)
    monkeypatch.setattr(contenders, "NAMES", ("pillow", "opencv", "dali_cpu", "dali_mixed"))
    write_images(tmp_path, 34, width=61, height=90)  # more than a batch
    write_odd_images(tmp_path)
    photo().save(tmp_path / "unread.gif")
    put(tmp_path / "cut.jpg", jpeg(400, 300)[:3000])
    report = raced_decoders(tmp_path, threads=2)
    race, found = report.dataset.decoder_race, contenders_of(report)
    assert found["dali_cpu"].same_pixels
    assert found["dali_cpu"].pace.cpu_s_per_image > 0
    assert found["dali_mixed"].pace or "needs an NVIDIA GPU" in found["dali_mixed"].reason
    reasons = {each.image: each.reason for each in race.left_out}
    assert (race.images, set(reasons)) == (40, {"cut.jpg", "unread.gif"})
    assert "cannot decode it" in reasons["unread.gif"]
    assert "traceback" not in reasons["unread.gif"]


def test_the_pipeline_outlives_an_image_that_it_refuses():
    good = contenders.Picture("good", jpeg(), "jpeg", 64, 48)
    decoder = Dali([good], 16, 1)
    before = decoder.pixels(good)
    with pytest.raises(ValueError, match=r"\w"):
        decoder.pixels(good._replace(content=b"not an image"))
    assert np.array_equal(decoder.pixels(good), before)


def test_a_pipeline_that_does_not_build_blames_no_image(monkeypatch):
    monkeypatch.setattr(Dali, "device", "mixed")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(contenders.Unfit, match=r"does not build \(\w"):
        Dali([], 16, 1)
