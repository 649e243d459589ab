"""`stoker run` on real DALI jobs, in CPU mode."""

import json
import shutil
import subprocess
import sys

import pytest

from stoker.evals.cases import DALI_CASES, FOLDER
from support import gpu_jobs, jobs
from support.marks import first_of_each

pytestmark = pytest.mark.alone

DALI = """
    import numpy as np
    from nvidia.dali.plugin.pytorch import *
    from nvidia.dali import Pipeline, fn, pipeline_def
    from stoker.evals.workloads.dali_common import photos, thumbnails

    def images(folder, define=thumbnails, **settings):
        settings = {"batch_size": 4, "num_threads": 1, "device_id": None, **settings}
        return pipeline_def(define)(folder, **settings)

    def train(iterator, steps=50):
        for _, batch in zip(range(steps), iterator):
            step(torch.ones(4))
"""


def run(folder, body, **more):
    result = jobs.run_job(folder, DALI + body, **more)
    assert result.returncode == 0, result.stderr
    assert not any("turned itself off" in gap for gap in result.report.gaps)
    return result.report


@pytest.mark.parametrize("case", first_of_each(DALI_CASES, every=3))
def test_the_verdict_the_cause_the_line_and_the_wait(case, tmp_path):
    result = jobs.run(tmp_path, *case.command, cwd=FOLDER)
    report = result.report

    assert report.verdict == case.verdict, result.stderr
    own = json.loads(result.stdout)
    assert report.steps.input_wait_share == pytest.approx(own["wait_share"], abs=0.05)
    assert [loader.library for loader in report.loaders] == ["dali"]
    assert "dali_pipeline" not in jobs.causes(report)
    if case.cause is None:
        assert [each for each in report.findings if "Other programs" not in each.summary] == []
        assert not any(item.settings for item in report.plan)
    else:
        # More threads are rightly not advised while other programs have the cores.
        is_crowded = "few_threads" in case.name and case.cause not in jobs.causes(report)
        is_crowded = is_crowded and report.resources.other_programs_cores > 0.3
        location = jobs.finding(report, "cpu_limit" if is_crowded else case.cause).location
        assert location.file.endswith(f"{case.workload}.py")
        assert location.line in case.culprit_lines


EVERY_KIND = """
    def numbered(info):
        if info.iteration == 6:
            raise StopIteration
        return np.full(1 + info.idx_in_batch, info.idx_in_epoch + 100 * info.epoch_idx)

    class Pairs(DALIClassificationIterator):
        def __next__(self):
            return [(each["data"], each["label"]) for each in super().__next__()]

    class Fed(Pipeline):
        def define_graph(self):
            self.rows = fn.external_source()
            return self.rows
        def iter_setup(self):
            self.feed_input(self.rows, np.ones((4, 2)))

    def flipped(folder):
        pixels, labels = thumbnails(folder)
        if fn.random.coin_flip():
            pixels = fn.flip(pixels)
        return pixels, labels

    def fails(info):
        return np.ones(2) * (1 // (info.iteration - 5))

    if __name__ == "__main__":
        folder = photos([24] * 48)
        both = [images(folder, flipped, enable_conditionals=True, seed=n) for n in (1, 2)]
        pairs = Pairs(both, reader_name="files", auto_reset=True)
        source = lambda _: fn.external_source(numbered, batch=False, parallel=True)
        ragged = DALIRaggedIterator(
            images(None, source, py_num_workers=2, py_start_method="spawn"),
            ["rows"],
            output_types=["sparse_list"],
        )
        for epoch in range(3):
            for batches in pairs:
                step(torch.ones(4))
                print([int(data.long()[..., 0, :].sum()) for data, _ in batches])
            with torch.no_grad():
                print([[row.tolist() for row in batch["rows"]] for [batch] in ragged])
            ragged.reset()
        loaded = Pipeline.deserialize(images(folder).serialize())
        print(next(DALIGenericIterator(loaded, ["x", "y"], size=8))[0]["x"].sum())
        print(next(DALIGenericIterator(Fed(4, 1), ["x"])))
        failing = images(None, lambda _: fn.external_source(fails, batch=False))
        list(DALIGenericIterator(failing, ["x"]))
"""


def test_every_kind_of_iterator_is_seen_and_the_job_prints_and_fails_as_before(tmp_path):
    script = jobs.write_job(tmp_path, DALI + EVERY_KIND)
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True)
    watched = jobs.run(tmp_path, sys.executable, script)

    assert "ZeroDivisionError" in plain.stderr
    assert (watched.returncode, watched.stdout) == (1, plain.stdout)
    assert watched.stderr.startswith(plain.stderr)
    pairs, ragged, loaded, fed, failing = watched.report.loaders
    assert (pairs.dataset, pairs.role, pairs.batches) == ("Pairs", "training", 36)
    assert pairs.location.line == jobs.line_of(script, "pairs = ")
    assert (pairs.settings.pipelines, pairs.settings.prefetch_queue_depth) == (2, 2)
    assert {"readers.file", "decoders.image", "flip"} <= set(pairs.settings.cpu_operators.split())
    assert (ragged.role, ragged.batches, ragged.settings.py_num_workers) == ("other", 18, 2)
    assert (loaded.settings.batch_size, loaded.settings.cpu_operators) == (4, None)
    assert (fed.batches, failing.settings.external_source) == (1, "serial")


def test_a_blocked_generator_is_found_at_its_line(tmp_path):
    body = """
    def download():
        while True:
            time.sleep(0.02)  # request
            yield np.ones((4, 2))
    train(DALIGenericIterator(images(None, lambda _: fn.external_source(download)), ["x"]))
    """
    report = run(tmp_path, body)

    assert jobs.causes(report) == ["too_few_workers", "storage_latency"]
    line = jobs.line_of(tmp_path / "train.py", "# request")
    assert [finding.location.line for finding in report.findings] == [line, line]
    assert "batch=False, parallel=True" in report.plan[0].action


RUNS_A_PROGRAM = """
    import subprocess
    def sample(info):
        subprocess.run({program!r}, shell=True, capture_output={captures})  # program
        return np.ones(2)
    source = lambda _: fn.external_source(sample, batch=False, parallel={workers} > 0)
    pipeline = images(None, source, batch_size=max({workers}, 1), py_num_workers={workers} or 1)
    train(DALIGenericIterator(pipeline, ["x"]), steps=30)
"""


@pytest.mark.parametrize(
    ("workers", "captures"),
    [pytest.param(0, False, marks=pytest.mark.thorough), (0, True), (1, False)],
)
@pytest.mark.parametrize(
    ("program", "cause"),
    [(jobs.HASHING_PROGRAM, "slow_transform"), ("sleep 0.08", "storage_latency")],
    ids=["computing", "waiting"],
)
def test_a_source_that_runs_a_program_is_judged_by_its_cpu(
    program, cause, workers, captures, tmp_path
):
    body = RUNS_A_PROGRAM.format(program=program, workers=workers, captures=captures)
    report = run(tmp_path, body)

    assert {"slow_transform", "storage_latency"} & set(jobs.causes(report)) == {cause}
    marker = "source = " if workers else "# program"
    assert jobs.finding(report, cause).location.line == jobs.line_of(tmp_path / "train.py", marker)


SLOW_OPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
int open(const char *path, int flags, int mode) {
    if (strstr(path, ".jpg")) usleep(8000);
    return ((int (*)(const char *, int, int))dlsym(RTLD_NEXT, "open"))(path, flags, mode);
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="the slow file system needs gcc")
def test_a_reader_on_slow_storage_gets_no_more_threads(tmp_path):
    library = tmp_path / "slow.so"
    build = ["gcc", "-shared", "-fPIC", "-xc", "-o", library, "-"]
    subprocess.run(build, input=SLOW_OPEN, text=True, check=True)
    body = "\n    train(DALIClassificationIterator(images(photos([24] * 16))))"
    report = run(tmp_path, body, env={"LD_PRELOAD": str(library)})

    assert jobs.causes(report) == ["storage_latency"]
    assert not any(item.settings for item in report.plan)


def test_decoding_on_the_cpu_beside_a_gpu(tmp_path):
    body = """
    import gpu
    model = gpu.Network(1, 2).to("cuda")
    for _, batch in zip(range(25), DALIClassificationIterator(images(photos([1500] * 4)))):
        step(torch.ones(1, 8).to("cuda"))
    """
    report = run(tmp_path, body, env=gpu_jobs.SIMULATED)

    assert "fn.decoders.image(" in jobs.finding(report, "slow_transform").location.source
    assert any('device="mixed"' in item.action for item in report.plan)


def test_a_python_function(tmp_path):
    body = """
    def blur(pixels):
        sum(range(400_000))
        return pixels
    def blurred(folder):
        pixels, labels = thumbnails(folder)
        return fn.python_function(pixels, function=blur), labels
    train(DALIClassificationIterator(images(photos([24] * 16), blurred, num_threads=2)))
    """
    report = run(tmp_path, body)

    assert "python_function" in jobs.finding(report, "slow_transform").location.source
    assert (report.verdict, "host_code" in jobs.causes(report)) == ("input", False)


def test_an_iterator_that_is_built_for_each_epoch_is_one_loader(tmp_path):
    body = """
    folder = photos([500] * 8)
    for epoch in range(15):
        train(DALIClassificationIterator(images(folder), reader_name="files"))
    """
    report = run(tmp_path, body)

    assert [loader.batches for loader in report.loaders] == [30]
    assert "built anew" in jobs.finding(report, "worker_startup").summary


PROXY = """
    from nvidia.dali.plugin.pytorch.experimental import proxy
    # The proxy marks its work for NVIDIA's profiler, which a CPU build of torch cannot do.
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    encoded = np.fromfile(photos([900]) + "/noise/0000.jpg", np.uint8)
    def decode(_):
        return fn.resize(fn.decoders.image(fn.external_source(name="x")), size=[8, 8])
    class Deferred(Slow):
        def __getitem__(self, index):
            return server.proxy(encoded)
    with proxy.DALIServer(images(None, decode)) as server:
        train(proxy.DataLoader(server, Deferred(160), batch_size=4, num_workers=1))
"""
WRAPPED = """
    class Wrapped(IterableDataset):
        def __iter__(self):
            yield from DALIClassificationIterator(images(photos([900] * 4)))
    train(DataLoader(Wrapped(), batch_size=None), steps=40)
"""


@pytest.mark.parametrize("body", [PROXY, WRAPPED], ids=["proxy", "wrapped"])
def test_a_dataloader_in_front_of_dali_is_not_blamed(body, tmp_path):
    report = run(tmp_path, body)

    assert report.verdict == "input"
    assert set(jobs.causes(report)) - {"cpu_limit"} == {"dali_pipeline"}
    assert not any(item.settings for item in report.plan)
