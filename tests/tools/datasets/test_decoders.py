"""The race between image decoders. DALI's contenders are in tests/large and tests/gpu."""

import io
import os
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
from msgspec.structs import replace
from PIL import Image

from stoker.advisor.datasets import ranking
from stoker.advisor.views import dataset as dataset_view
from stoker.evals.workloads.delta_tables import append
from stoker.tools.datasets.race import contenders, decoders
from stoker.tools.datasets.race.contenders import Pillow, Torchvision
from stoker.tools.datasets.recognition import recognise
from stoker.tools.datasets.store import open_store
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.dataset import Contender, DecoderRaceEvidence, Pace
from support.buckets import s3_bucket  # noqa: F401
from support.datasets import (
    WRITERS,
    called,
    contenders_of,
    jpeg,
    photo,
    put,
    raced_decoders,
    write_images,
    write_odd_images,
    write_shards,
    write_tar,
)
from support.jobs import contents, read_report, stoker

# ruff: noqa: F811 (fixtures are imported)

# Stands in for an OpenCV that misbehaves. It decodes to one colour.
FAULTY_OPENCV = """
    import os, time
    import numpy as np
    __version__ = "0"
    IMREAD_COLOR = IMREAD_IGNORE_ORIENTATION = INTER_AREA = INTER_LINEAR = COLOR_BGR2RGB = 0
    calls = 0
    def setNumThreads(count): pass
    def resize(image, size, interpolation): return np.zeros((*size, 3), np.uint8)
    def cvtColor(image, code): return image
    def imdecode(content, flags):
        global calls
        calls += 1
        {fault}
        return np.zeros((48, 64, 3), np.uint8)
"""


@pytest.fixture
def enter(monkeypatch):
    """Names the contenders of a short race."""
    monkeypatch.setattr(decoders, "ROUND_S", 0)
    return lambda *names: monkeypatch.setattr(contenders, "NAMES", names)


@pytest.fixture
def plant(tmp_path_factory, monkeypatch):
    """Puts a module where the decoders' processes find it first."""
    folder = tmp_path_factory.mktemp("modules")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return lambda name, text: (folder / f"{name}.py").write_text(textwrap.dedent(text))


def drawn(path, size=32):
    store = open_store(str(path), lambda _: None)
    return decoders.draw_pictures(recognise(store), size)


def contender(name, figures):
    pace = Pace(**dict(zip(Pace.__struct_fields__, figures, strict=True)))
    return Contender(name=name, pace=pace, same_pixels=True)


def ranked(codec="jpeg", **rivals):
    paces = {"pillow": (100, 95, 105, 0.01), **rivals}
    return ranking.rank_contenders(
        DecoderRaceEvidence(
            images=32,
            codecs={codec: 32},
            encoded_bytes=1,
            image_size=224,
            threads=1,
            rounds=5,
            reference="pillow",
            contenders=[contender(name, figures) for name, figures in paces.items()],
        )
    )


def test_the_command(tmp_path, plant):
    plant("torchvision", "raise RuntimeError('operator torchvision::nms does not exist')")
    write_images(tmp_path / "data", 4)
    before = contents(tmp_path / "data")
    result = stoker("dataset", tmp_path / "data", "--race", "decoders", "--json", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    report = read_report((tmp_path / "out").read_text())
    race, found = report.dataset.decoder_race, contenders_of(report)
    assert (race.images, race.image_size, race.threads) == (4, 224, 1)
    assert set(found) == set(contenders.NAMES)
    assert all((each.pace is None) != (each.reason is None) for each in found.values())
    for name in ("pillow", "opencv"):
        pace = found[name].pace
        assert pace.slowest_images_per_s <= pace.images_per_s <= pace.fastest_images_per_s
        assert 0 < pace.cpu_s_per_image < 1.5 / pace.slowest_images_per_s
    assert "torchvision::nms" in found["torchvision"].reason
    assert "448 pixels" in found["pillow_draft"].reason
    shown = " ".join(result.stdout.split())
    assert "helps only a job that waits on decoding" in shown
    assert "PNG" not in shown
    assert "enlarging them is in the times" in shown
    assert contents(tmp_path / "data") == before


def test_odd_images_are_raced_and_damaged_ones_are_not(tmp_path, enter):
    write_odd_images(tmp_path)
    photo(97, 71).save(tmp_path / "a.webp")
    photo(201, 133).save(tmp_path / "large.jpg")
    put(tmp_path / "cut.jpg", jpeg(400, 300)[:3000])
    put(tmp_path / "words.png", b"not an image")
    enter("pillow", "pillow_draft", "opencv")
    children = set(psutil.Process().children())
    report = raced_decoders(tmp_path, threads=2)
    race = report.dataset.decoder_race
    assert sorted(each.image for each in race.left_out) == ["cut.jpg", "words.png"]
    assert race.codecs == {"jpeg": 4, "png": 3, "webp": 1}
    assert all(each.same_pixels and each.pace for each in race.contenders)
    assert contenders_of(report)["pillow_draft"].pixel_difference > 0
    assert "PNG, which 3 of these 8 images are" in report.plan[-1].action
    assert set(psutil.Process().children()) <= children


def test_a_missing_torchvision_is_listed_with_the_reason(tmp_path, enter, plant):
    plant("torchvision", "raise ModuleNotFoundError('No module', name='torchvision')")
    write_images(tmp_path, 2)
    enter("pillow", "torchvision")
    race = raced_decoders(tmp_path).dataset.decoder_race
    *_, absent = dataset_view.decoder_blocks(race)
    assert absent.lines == [" torchvision: it is not installed"]


@pytest.mark.parametrize("frames", [(), (2,)])
def test_torchvisions_tensors_give_pillows_pixels(monkeypatch, frames):
    """torchvision does not import beside the CPU build of torch, so its signatures stand in."""
    import torch

    def decode_image(input, mode):
        assert (input.dtype, input.ndim, mode) == (torch.uint8, 1, "RGB")
        rows = torch.from_numpy(np.array(Image.open(io.BytesIO(input.numpy()))))
        return rows.permute(2, 0, 1).expand(*frames, -1, -1, -1)

    def resize(inpt, size, interpolation="bilinear", max_size=None, antialias=True):
        batch = torch.nn.functional.interpolate(
            inpt[None], size, mode=interpolation, antialias=antialias
        )
        return batch[0]

    modules = {
        "torchvision": {"__version__": "0"},
        "torchvision.io": {
            "decode_image": decode_image,
            "ImageReadMode": SimpleNamespace(RGB="RGB"),
        },
        "torchvision.transforms.v2.functional": {
            "resize": resize,
            "to_dtype": lambda inpt, dtype, scale=False: inpt.to(dtype),
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    picture = contenders.Picture("a", bytearray(jpeg(90, 60)), "jpeg", 90, 60)
    pixels, wanted = (each([picture], 32, 1).pixels(picture) for each in (Torchvision, Pillow))
    assert np.abs(pixels - wanted.astype(int)).mean() < 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.kill(os.getpid(), 9)", "crashed while decoding"),
        ("calls > 8 and os._exit(3)", "crashed while running round 1 of 5 (exit status 3)"),
        ("calls > 4 and 1 / 0", "failed in the warm-up"),
        ("return None", "cannot decode 4 of the 4 images"),
    ],
)
def test_a_failing_contender_takes_no_other_down(tmp_path, enter, plant, fault, reason):
    plant("cv2", FAULTY_OPENCV.format(fault=fault))
    write_images(tmp_path, 4)
    enter("pillow", "opencv")
    report = raced_decoders(tmp_path)
    assert reason in contenders_of(report)["opencv"].reason
    assert (report.dataset.decoder_race.images, report.failures) == (4, [])
    assert "Only Pillow" in report.summary


def test_a_hung_contender_is_ended(tmp_path, enter, plant, monkeypatch):
    plant("cv2", FAULTY_OPENCV.format(fault="time.sleep(600)"))
    write_images(tmp_path, 2)
    enter("opencv", "pillow")
    load = contenders.ContenderProcess.load

    def load_with_a_limit(process, *values):
        monkeypatch.setattr(contenders, "ANSWER_LIMIT_S", 30 * (process.name == "pillow"))
        return load(process, *values)

    monkeypatch.setattr(contenders.ContenderProcess, "load", load_with_a_limit)
    found = contenders_of(raced_decoders(tmp_path))
    assert "it hung" in found["opencv"].reason
    assert found["pillow"].pace


def test_wrong_pixels_cannot_win(tmp_path, enter, plant):
    plant("cv2", FAULTY_OPENCV.format(fault=""))
    write_images(tmp_path, 4)
    enter("pillow", "opencv")
    report = raced_decoders(tmp_path)
    assert contenders_of(report)["opencv"].same_pixels is False
    assert report.dataset.decoder_race.fastest == "pillow"


def test_an_image_that_one_contender_refuses_is_left_out_for_all(tmp_path, enter, plant):
    plant("cv2", FAULTY_OPENCV.format(fault="if calls == 1: return None"))
    write_images(tmp_path, 8)
    enter("pillow", "opencv")
    race = raced_decoders(tmp_path).dataset.decoder_race
    assert (race.images, len(race.left_out)) == (7, 1)
    assert "opencv cannot decode it" in race.left_out[0].reason


@pytest.mark.parametrize("format", WRITERS)
def test_images_are_drawn_from_shards(tmp_path, format):
    paths = write_shards(tmp_path, format, shards=3, samples=3)
    paths[1].write_bytes(b"\xff" * 2048)
    found, left_out = drawn(tmp_path)
    assert {each.content for each in found} == {jpeg(seed=n) for n in (0, 1, 2, 6, 7, 8)}
    assert len(left_out) == 1


def test_the_sample_is_bounded(tmp_path, monkeypatch):
    write_images(tmp_path, 12)
    monkeypatch.setattr(decoders, "MAX_IMAGES", 10)
    assert len(drawn(tmp_path)[0]) == 10
    assert len(drawn(tmp_path, size=10_000)[0]) == 2
    monkeypatch.setattr(decoders, "MAX_DECODED_PIXELS", 100)
    assert drawn(tmp_path)[0] == []


def test_images_in_a_table_in_a_bucket(tmp_path, s3_bucket, enter):
    append(tmp_path, pa.table({"image": [jpeg(seed=n) for n in range(3)]}))
    s3_bucket.put_folder(tmp_path)
    enter("pillow")
    assert raced_decoders(s3_bucket.url).dataset.decoder_race.images == 3


def test_no_images(tmp_path, enter):
    write_tar(tmp_path / "text.tar", [b"words"] * 3)
    assert "no encoded images were found" in called(tmp_path, race="decoders").failures[0]
    put(tmp_path / "bad" / "cut.jpg", jpeg(400, 300)[:3000])
    enter("pillow")
    with pytest.raises(StokerError, match=r"no image that was drawn could be used \(cut.jpg"):
        raced_decoders(tmp_path / "bad")


@pytest.mark.parametrize("values", [{"write_to": "somewhere"}, {"image_size": 5000}])
def test_misuse(tmp_path, values):
    with pytest.raises(UsageError):
        called(tmp_path, race="decoders", **values)


@pytest.mark.parametrize(
    ("opencv", "speedup"),
    [
        ((200, 190, 210, 0.005), 2),
        ((200, 100, 210, 0.005), None),  # the rounds overlap
        ((107, 106, 108, 0.009), None),  # too close
        ((200, 190, 210, 0.011), None),  # Pillow was only kept from its core
    ],
)
def test_a_gap_within_noise_is_no_gain(opencv, speedup):
    race = ranked(opencv=opencv)
    assert (race.fastest, race.speedup_over_pillow) == ("opencv", speedup)
    assert ("within noise of Pillow" in ranking.decoder_outcome(race)) == (speedup is None)
    assert not list(ranking.decoder_gaps(race))
    crowded = replace(race, contenders=[contender("pillow", (40, 35, 45, 0.01))])
    assert "only 40% of a core" in next(ranking.decoder_gaps(crowded))
    assert ("cv2.imdecode" if speedup else "Keep Pillow") in next(
        ranking.decoder_advice(race)
    ).action


@pytest.mark.parametrize(
    ("codec", "opencv", "advised"),
    [
        ("jpeg", (200, 190, 210, 0.005), ["cv2.imdecode", "GPU has time and memory to spare"]),
        ("jpeg", (90, 85, 95, 0.011), ['device="mixed"']),
        ("png", (200, 190, 210, 0.005), ["cv2.imdecode"]),
        ("png", (90, 85, 95, 0.011), ["Keep Pillow"]),
    ],
)
def test_the_gpu_is_advised_only_for_what_it_decodes_and_after_the_cpu(codec, opencv, advised):
    race = ranked(codec, opencv=opencv, dali_mixed=(900, 890, 910, 0.001))
    *plan, _ = ranking.decoder_advice(race)
    assert all(words in item.action for words, item in zip(advised, plan, strict=True))
    assert "a whole GPU" in next(ranking.decoder_gaps(race))
