"""The GPU paths, on a simulated device and a stand-in for NVML. tests/gpu has real ones."""

import json
import random
import sys

import pytest

from support import gpu_jobs, jobs, nvml

pytestmark = pytest.mark.long
alone, sleeps = pytest.mark.alone, pytest.mark.sleeps

LOOP = """
    import gpu
    from samples import Batches
    gpu.CARD.uuid = {uuid!r}
    model = gpu.Network(10, 20).to("cuda")
    for batch in DataLoader(Batches(90, {load_ms}), batch_size=None, pin_memory=True):
        loss = model(batch.to("cuda", non_blocking=True)).sum()
        loss.backward()
        {after_step}
"""
PLACES = ("before the model", "before backward", "before the update", "after the update")


def run_loop(folder, load_ms=0, after_step="pass", uuid=nvml.UUIDS[1][4:], env=(), **readings):
    body = LOOP.format(uuid=uuid, load_ms=load_ms, after_step=after_step)
    variables = nvml.stand_in_environment(folder, **readings) | gpu_jobs.SIMULATED | dict(env)
    return gpu_jobs.watch(folder, [sys.executable, jobs.write_job(folder, body)], variables)


def run_script(folder, body, **more):
    return jobs.run_job(folder, f"\n    import gpu{body}", env=gpu_jobs.SIMULATED, **more)


@sleeps
@pytest.mark.parametrize("name", gpu_jobs.CASES)
def test_the_report_agrees_with_the_device(name, tmp_path):
    report, truth = gpu_jobs.watch_simulated(tmp_path, gpu_jobs.command(name))

    gpu_jobs.check(name, report, truth)
    if name == "pinned_copy":
        assert "pinned already" in report.plan[0].action
    if name == "host_bound":
        assert "float(loss" in jobs.finding(report, "sync_point").location.source


def random_mix(seed):
    draw = random.Random(seed)

    def sometimes(chance, most_ms):
        return draw.uniform(2, most_ms) * (draw.random() < chance)

    mix = {"forward_ms": draw.uniform(3, 15), "backward_ms": draw.uniform(5, 25)}
    mix |= {"update_ms": sometimes(0.5, 8), "launches": draw.choice([12, 100, 400])}
    mix |= {"load_ms": sometimes(0.6, 50), "copy_ms": sometimes(0.4, 25)}
    host_ms = {place: ms for place in PLACES if (ms := sometimes(0.3, 25))}
    step_ms = sum(value for name, value in mix.items() if "_ms" in name) + sum(host_ms.values())
    return mix | {
        "host_ms": host_ms,
        "syncs": {place: draw.randrange(4) for place in PLACES if draw.random() < 0.25},
        "non_blocking": draw.random() < 0.7,
        "steps": max(round(4000 / step_ms), 60),
    }


@sleeps
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.thorough if n > 3 else ()) for n in range(12)]
)
def test_any_mix_of_times_and_syncs_is_told_right(seed, tmp_path):
    words = gpu_jobs.command("mix", json.dumps(random_mix(seed)))

    report, truth = gpu_jobs.watch_simulated(tmp_path, words)

    lost = {"input": truth["wait_share"] + truth["copies_share"]}
    lost["host"] = 1 - truth["device_busy_share"] - lost["input"]
    assert report.steps.mean_ms == pytest.approx(truth["step_ms"], rel=0.05)
    assert {group: gpu_jobs.lost_share(report, group) for group in lost} == pytest.approx(
        lost, abs=0.05
    )
    # Within the error of a share, either of two verdicts is right.
    contenders = lost | {"compute": 0.15}
    assert contenders[report.verdict] > max(contenders.values()) - 0.03


@sleeps
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("accumulation 15", None),
        ("accumulation 50", "too_few_workers"),
        ("scaler 0", None),
        ("scaler 25", "too_few_workers"),
        ("accelerate 0 clips", "host_to_device"),
        ("trainer 0", None),
        ("trainer 25", "too_few_workers"),
        ("trainer 0 clips", "host_to_device"),
    ],
)
def test_the_loops_of_frameworks(words, cause, tmp_path):
    report, truth = gpu_jobs.watch_simulated(
        tmp_path, gpu_jobs.command("frameworks", *words.split())
    )

    assert report.verdict == ("input" if cause else "compute")
    assert cause in jobs.causes(report) if cause else not report.findings
    lost = gpu_jobs.lost_share(report, "input", "host")
    assert lost == pytest.approx(1 - truth["device_busy_share"], abs=0.05)


FAULTS = """
    import gc
    from samples import Batches
    def spin(ms):
        end = time.thread_time() + ms / 1000
        while time.thread_time() < end:  # slow transform
            pass
    class Computed(Batches):
        def __getitem__(self, index):
            spin(50)
            return super().__getitem__(index)
    class Heavy:
        def __reduce__(self):
            time.sleep(0.3)
            return int, ()
    model = gpu.Network(7, 13).to("cuda")
    for _ in range({epochs}):
        for number, batch in enumerate(DataLoader({data}, batch_size=None, {settings})):
            loss = model(batch.to("cuda", non_blocking=True)).sum()
            loss.backward()
            {after_step}
"""


@alone
@pytest.mark.parametrize(
    ("verdict", "cause", "fault"),
    [
        ("input", "slow_transform", {"data": "Computed(60)", "settings": "num_workers=1"}),
        ("input", "too_few_workers", {"data": "Batches(60, 50)"}),
        (
            "input",
            "worker_startup",
            {
                "data": "Batches(6)",
                "epochs": 8,
                "settings": "num_workers=1, worker_init_fn=lambda _: time.sleep(0.3)",
            },
        ),
        (
            "host",
            "checkpoint",
            {"after_step": "number % 15 or torch.save([loss.item(), Heavy()], 'c')"},
        ),
        ("host", "garbage_collection", {"after_step": "gc.collect()", "data": "Batches(25)"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_main_faults_are_found_beside_a_gpu(verdict, cause, fault, tmp_path):
    usual = {"data": "Batches(120)", "settings": "", "epochs": 1, "after_step": ""}

    report = run_script(tmp_path, FAULTS.format(**usual | fault)).report

    assert (report.verdict, cause in jobs.causes(report)) == (verdict, True), report.findings


def tune(folder, words):
    result = jobs.stoker("tune", "--json", "-", "--", *words, env=gpu_jobs.SIMULATED, cwd=folder)
    return jobs.read_report(result.stdout)


@sleeps
def test_a_tuning_is_timed_by_the_device_however_far_ahead_the_host_is(tmp_path):
    report = tune(tmp_path, gpu_jobs.command("deep_queue"))

    assert report.tuning.result == "at_ceiling"
    times_ms = [report.ceiling_ms, report.tuning.baseline_ms, report.steps.mean_ms]
    assert times_ms == pytest.approx([30] * 3, rel=0.05)


@sleeps
def test_a_starved_gpu_gets_the_gain_that_its_kernels_allow(tmp_path):
    body = LOOP.format(uuid="", load_ms=75, after_step="").replace("Batches(90", "Batches(9000")

    report = tune(tmp_path, [sys.executable, jobs.write_job(tmp_path, body)])

    assert (report.tuning.result, report.plan[0].same_data) == ("improved", "verified")
    assert report.tuning.speedup == pytest.approx(75 / 30, rel=0.1)


@sleeps
def test_a_side_stream_costs_as_long_as_it_is_waited_for(tmp_path):
    script = (gpu_jobs.FOLDER / "side_stream.py").read_text()
    (tmp_path / "train.py").write_text(script.replace("=13, backward_ms=27", "=4, backward_ms=8"))

    report, truth = gpu_jobs.watch_simulated(tmp_path, [sys.executable, "train.py"])

    lost = jobs.finding(report, "host_to_device")
    assert lost.cost_share == pytest.approx(1 - truth["device_busy_share"], abs=0.05)
    assert "non_blocking" in lost.location.source


@sleeps
def test_a_loop_without_a_loader_loses_only_what_the_device_does_not_hide(tmp_path):
    body = """
    def get_batch():
        time.sleep(0.05)
        return torch.ones(64, 8).pin_memory().to("cuda", non_blocking=True)
    model = gpu.Network(10, 20).to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(80):
        model(get_batch()).sum().backward()
        optimizer.step()
    """

    report = run_script(tmp_path, body).report

    assert (report.verdict, jobs.causes(report)) == ("input", ["slow_batch_code"])
    assert report.steps.input_wait_share == pytest.approx(1 - 30 / report.steps.mean_ms, abs=0.05)


@alone
def test_a_long_job_makes_few_cuda_calls_never_waits_and_keeps_its_shares(tmp_path):
    body = """
    from samples import Batches
    model = gpu.Network(1, 2).to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for number, batch in enumerate(DataLoader(Batches(1500), batch_size=None, pin_memory=True)):
        if number in (50, 150, 480, 1499):
            print(sum(gpu.calls.values()), gpu.calls["synchronize"])
        batch = batch[..., None].expand(64, 8, 18_000).pin_memory()
        model(batch.to("cuda", non_blocking=True)).sum().backward()
        optimizer.step()
    """

    result = run_script(tmp_path, body)

    counts, waits = zip(
        *(map(int, line.split()) for line in result.stdout.splitlines()), strict=True
    )
    print("CUDA calls a step:", (counts[1] - counts[0]) / 100, (counts[3] - counts[2]) / 1019)
    assert (counts[3] - counts[2]) / 1019 < 20
    assert not any(waits)
    assert result.report.steps.input_wait_share == pytest.approx(0.5, abs=0.03)


@sleeps
def test_replays_of_a_captured_step_are_training_and_a_fork_frees_no_event(tmp_path):
    body = """
    import gc
    model, static = gpu.Network(10, 20).to("cuda"), torch.ones(1, 8).to("cuda")
    step(static)
    if not os.fork():
        gc.collect()
        os._exit(0)
    print(os.wait()[1])
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    time.sleep(0.1)
    step(static)
    graph.capture_end()
    for batch in DataLoader(Slow(100, 0.06)):
        graph.replay()
    """

    result = run_script(tmp_path, body, options=["--steps", "12"])

    report = result.report
    assert (result.stdout, report.job.ended_by) == ("0\n", "limit")
    assert (report.verdict, report.steps.count) == ("input", 12)
    assert report.steps.input_wait_share == pytest.approx(1 - 30 / report.steps.mean_ms, abs=0.1)


@sleeps
def test_timing_copies_changes_nothing_for_subclasses_the_compiler_or_errors(tmp_path):
    body = """
    model = gpu.Network(1, 1).to("cuda")
    step(torch.ones(1, 8).to("cuda"))
    gpu.leave()
    assert hasattr(torch.Tensor.to, "__wrapped__")
    print(torch.nn.LazyLinear(2).to(torch.float64).weight.dtype)
    @torch.compile(backend="aot_eager", fullgraph=True)
    def double(x):
        return x.to(torch.float64).copy_(x) * 2
    print(double(torch.ones(1)).tolist(), torch._dynamo.utils.counters["stats"]["unique_graphs"])
    torch.ones(1).to("nowhere")
    """

    result = run_script(tmp_path, body)

    assert result.stdout == "torch.float64\n[2.0] 1\n", result.stderr
    assert "stoker probe" not in result.stderr
    assert 'torch.ones(1).to("nowhere")\nRuntimeError' in result.stderr


@sleeps
@pytest.mark.parametrize(
    "known_by",
    [{}, {"uuid": None, "env": {"CUDA_VISIBLE_DEVICES": nvml.UUIDS[1]}}],
    ids=["torch", "the environment"],
)
def test_a_hot_gpu_is_named(known_by, tmp_path):
    readings = {"utilization_percent": 99, "throttle_mask": 0x20, "sm_clock_mhz": 990}

    report = run_loop(tmp_path, 20, **known_by, **readings)

    assert jobs.causes(report) == ["throttling"]
    assert report.findings[0].cost_share == pytest.approx(0.5, abs=0.05)
    assert (report.steps.device_busy_share, report.loaders[0].mean_wait_ms > 19) == (0.99, True)
    assert [gpu.uuid for gpu in report.gpus] == [nvml.UUIDS[1]]


@sleeps
def test_gaps_between_kernels_that_only_nvml_sees_are_the_hosts(tmp_path):
    report = run_loop(tmp_path, after_step="loss.item()", utilization_percent=40)

    assert (report.verdict, jobs.causes(report)[0]) == ("host", "kernel_launch")
