"""Whether the plan of a DataLoader job advises DALI."""

import msgspec
import pytest
from rich.console import Console

from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.diagnosis.rules.gpu_preprocessing import after_tuning
from stoker.advisor.report.tuning import Tuning
from stoker.advisor.views.export import report_html, report_markdown, report_view
from stoker.tools.evidence.job import JobEvidence
from support import jobs, nvml
from support.gpu_jobs import SIMULATED, on_device

STEPS = 100
MODEL_S = 0.02
PIL = "/env/site-packages/PIL"
FRAMES = [
    ["/env/site-packages/torch/utils/data/_utils/fetch.py", 1, "fetch"],
    ["/job/train.py", 9, "__getitem__", True, "photo = Image.open(path).resize((320, 240))"],
    [f"{PIL}/ImageFile.py", 1, "load"],
    ["/job/train.py", 10, "__getitem__", True, "boxes = match(anchors)"],
    ["/job/train.py", 20, "main", True, 'loader = DataLoader(ImageFolder("data/train"), 64)'],
]


def judged(fetch_s=0.4, images=0.9, blocked=0, plugin="Jpeg", workers=4, cores=4, **gpu):
    """The shares `images` and `blocked` are of a batch's CPU time and of its whole time."""
    step_s, cpu_s = max(fetch_s / workers, MODEL_S), fetch_s * (1 - blocked)
    seconds = {"wait": STEPS * (step_s - MODEL_S), "backward": STEPS * MODEL_S}
    samples = [["fetch", [0, 3], cpu_s * (1 - images), 0]]
    samples += [["fetch", [0, 1, 2], cpu_s * images, fetch_s * blocked]] if images else []
    samples += [["fetch", [0, 1, 2, 5], 0.001, 0]] if images and plugin else []
    process = {"host": "a", "frames": [*FRAMES, [f"{PIL}/{plugin}ImagePlugin.py", 1, "load_read"]]}
    use = {"wall_s": fetch_s, "thread_s": cpu_s, "process_s": cpu_s, "queued_s": 0}
    fetches = {"batches": 1, "seconds": fetch_s, "squared_seconds": fetch_s**2, "cpu": use}
    settings = {"num_workers": workers, "batch_size": 64}
    gpu = {"used": True, "utilization_share": MODEL_S / step_s, "memory_used_bytes": 10**10} | gpu
    ledger = dict.fromkeys(("batches", "backwards", "steps"), STEPS) | {
        "loader": {"dataset": "Photos", "iterable": False, "settings": settings, "built_at": [4]},
        "seconds": seconds,
        **(on_device(seconds, STEPS) if gpu["used"] else {}),
        "window_unix_s": [0, STEPS * step_s],
        "worker_pids": [2],
    }
    trainer = {"role": "trainer", "pid": 1, "uses_cuda": gpu["used"], "ledgers": [ledger]}
    recording = {
        "trainers": [process | trainer | {"cpu_limits": {"machine_cores": cores}}],
        "workers": [process | {"role": "worker", "pid": 2, "fetches": fetches, "samples": samples}],
    }
    readings = [gpu | {"unix_s": second / 2} for second in range(20)]
    device = {"index": 0, "memory_total_bytes": 4 * 10**10, "samples": readings}
    evidence = {"recording": recording, "gpus": {"devices": [device] if gpu["used"] else []}}
    return judge(msgspec.convert(evidence, JobEvidence), "run")


def about_dali(report):
    return [item for item in report.plan if "DALI" in item.action]


def test_jpeg_on_full_cores_beside_an_idle_gpu():
    report = judged()

    assert about_dali(report) == [item := report.plan[0]]
    assert (item.basis, item.settings) == ("predicted", {})
    # The CPU keeps 40 ms and a quarter of 360 ms. Four cores share that and the trainer's 39 ms.
    assert item.speedup == pytest.approx(0.1 / ((0.04 + 0.09 + 0.039) / 4), rel=0.02)
    assert "assumes" in item.action
    assert "not seen" not in item.action
    for argument in ("folder='data/train'", "size=(240, 320)", "batch_size=64", "threads=4"):
        assert argument in item.code


def test_the_gain_stays_under_the_ceiling():
    report = judged(fetch_s=0.2, images=1)

    assert 1.25 < report.plan[0].speedup < 1 / (1 - report.steps.input_wait_share)


def test_a_format_that_was_not_seen_is_said_to_be_so():
    assert "format was not seen" in judged(plugin=None).plan[0].action


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ({"fetch_s": 0.05}, "will not help: training waits for data only 0%"),
        ({"blocked": 0.8}, "will not help: making a batch waits for storage 80%"),
        ({"fetch_s": 0.05, "used": False}, "will not help: training waits for data only 0%"),
        ({"blocked": 0.8, "images": 0.05, "used": False}, "will not help: making a batch waits"),
        ({"images": 0.2}, "take only 20%"),
        ({"plugin": "Png"}, "the images are PNG"),
        ({"cores": 64}, "more workers"),
        ({"used": False}, "not seen to use one"),
        ({"utilization_share": None}, "not measured"),
        ({"utilization_share": 0.9}, "busy 90%"),
        ({"memory_used_bytes": 39 * 10**9}, "only 1.0 GB is free"),
    ],
)
def test_otherwise_the_report_says_why_not_outside_the_plan(job, why):
    report = judged(**job)

    assert about_dali(report) == []
    assert [why in each.reason for each in report.not_advised] == [True]
    assert why in report_markdown(report).decode().replace("\\", "")
    assert not any("GPU has room" in finding.summary for finding in report.findings)


@pytest.mark.parametrize(
    "job",
    [
        {"images": 0},
        {"images": 0, "fetch_s": 0.05},
        {"images": 0.05},
        {"used": False, "images": 0.2},
        {"used": False, "cores": 64},
    ],
    ids=str,
)
def test_a_job_whose_user_would_not_think_of_it_hears_nothing(job):
    assert about_dali(report := judged(**job)) == report.not_advised == []


def test_trials_cap_the_gain_or_end_the_advice():
    def tuned(speedup):
        tuning = Tuning(result="improved", isolation="none", seconds=1, launches=1)
        tuning = msgspec.structs.replace(tuning, baseline_ms=100, speedup=speedup)
        return after_tuning(msgspec.structs.replace(judged(), tuning=tuning, ceiling_ms=50))

    assert tuned(1.1).plan[0].speedup == 2
    assert "not needed" in tuned(1.9).not_advised[-1].reason
    assert not any(item.code for item in tuned(1.9).plan)


def test_the_code_is_drawn_whole_in_every_medium():
    report = judged()
    console = Console(width=80, record=True)
    console.print(report_view(report))

    shown = "\n".join(line.rstrip() for line in console.export_text().splitlines())
    assert report.plan[0].code in shown
    assert f"```python\n{report.plan[0].code}" in report_markdown(report).decode()
    assert b"def dali_loader(" in report_html(report)


JOB = """
    import gpu, numpy as np
    from PIL import Image
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    gpu.CARD.uuid, model = {uuid!r}, gpu.Network(10, 20).to("cuda")
    Image.fromarray(np.random.randint(256, size=(1000, 1000, 3), dtype="uint8")).save({name!r})
    class Photos(Slow):
        def __getitem__(self, index):
            photo = Image.open({name!r}).convert("RGB").resize((64, 48))
            return torch.from_numpy(np.array(photo, "float32")).flatten()[:8]
    for batch in DataLoader(Photos(16 * 14), batch_size=16, num_workers=1):
        step(batch.cuda(non_blocking=True))
"""


@pytest.mark.long
@pytest.mark.alone
def test_a_real_job_that_decodes_jpeg_on_one_core(tmp_path):
    env = nvml.stand_in_environment(tmp_path, utilization_percent=10)
    body = JOB.format(uuid=nvml.UUIDS[0][4:], name="photo.jpg")
    result = jobs.run_job(tmp_path, body, env=env | SIMULATED)

    item = result.report.plan[0]
    assert "JPEG images on the GPU with DALI" in item.action, result.stderr
    assert "size=(48, 64)" in item.code
    assert 1 < item.speedup < 1 / (1 - result.report.steps.input_wait_share)
