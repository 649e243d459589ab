"""DALI's mixed decoder on a real GPU."""

import pytest

from support import jobs

torch = pytest.importorskip("torch")
pytest.importorskip("nvidia.dali")
pytest.importorskip("PIL")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]

JOB = """
    import numpy as np
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIClassificationIterator
    from PIL import Image

    os.makedirs("photos/noise")
    for number in range(32):
        pixels = np.random.randint(256, size=({side}, {side}, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/noise/{{number}}.jpg")

    @pipeline_def(batch_size=32, num_threads=2, device_id=0)
    def images():
        encoded, labels = fn.readers.file(file_root="photos")
        pixels = fn.decoders.image(encoded, device={device!r})  # decoder
        return fn.resize(pixels, size=[64, 64]).gpu(), labels

    model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(8)]).cuda()
    rows = torch.ones({rows}, 4096, device="cuda")
    for _, [batch] in zip(range(100), DALIClassificationIterator(images())):
        assert batch["data"].is_cuda
        (model(rows).mean() + batch["data"].float().mean()).backward()
    torch.cuda.synchronize()
"""


def run(folder, **settings):
    result = jobs.run_job(folder, JOB.format(**settings))
    assert result.returncode == 0, result.stderr
    assert not any("turned itself off" in gap for gap in result.report.gaps)
    return result.report


def test_mixed_decoding_that_keeps_up_raises_nothing(tmp_path):
    report = run(tmp_path, device="mixed", side=128, rows=4096)

    assert (report.verdict, report.findings) == ("compute", [])
    [loader] = report.loaders
    assert loader.settings.mixed_operators == "decoders.image"
    assert "resize" in loader.settings.gpu_operators


def test_decoding_on_the_cpu_is_told_to_move(tmp_path):
    report = run(tmp_path, device="cpu", side=1024, rows=64)

    assert report.verdict == "input"
    line = jobs.line_of(tmp_path / "train.py", "# decoder")
    assert jobs.finding(report, "slow_transform").location.line == line


def test_the_starting_pipeline_gives_images_on_the_gpu(tmp_path):
    from stoker.advisor.diagnosis.rules.gpu_preprocessing import ImageWork, starting_pipeline
    from stoker.evals.workloads.dali_common import photos

    names = {}
    work = ImageWork(1, None, "JPEG", (24, 32), photos(range(200, 216)))
    exec(starting_pipeline(work, batch_size=4, threads=2), names)

    images = [batch["images"] for [batch] in names["dali_loader"]()]

    assert [(each.is_cuda, each.shape) for each in images] == [(True, (4, 3, 24, 32))] * 4
    assert 0.4 < images[0].mean() < 0.6
