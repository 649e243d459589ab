"""JAX, and the libraries that run their own threads or processes. Each skips where it is absent."""

import importlib.util
import subprocess
import sys

import pytest

from stoker.evals.cases import FOLDER, HELD_OUT, TUNING
from support import jobs

pytestmark = pytest.mark.alone
CASES = {case.workload: case for case in reversed((*TUNING, *HELD_OUT))}
JAX_JOB = jobs.JOBS / "jax_job.py"
HUGGING_FACE_STREAM = """
import datasets
def ask_service(rows):
    time.sleep(0.04)
    return torch.ones(len(rows), 4)
stream = datasets.Dataset.from_dict({"x": range(4000)}).to_iterable_dataset(num_shards=3)
for batch in DataLoader(stream, batch_size=4, num_workers=1, collate_fn=ask_service):
    step(batch)
"""


def needs(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")


@pytest.mark.parametrize(
    ("library", "workload", "advice"),
    [
        ("torchdata", "lib_nodes", "on the ParallelMapper"),
        ("grain", "lib_grain", "num_threads="),
        ("grain", "lib_grain_processes", "features"),
        ("spdl", "lib_spdl", "concurrency="),
        ("monai", "lib_monai", "CacheDataset"),
        ("ray", "lib_ray", "Features.__call__"),
    ],
)
def test_each_librarys_line_and_remedy_are_named(library, workload, advice, tmp_path):
    needs(library)
    case = CASES[workload]
    if case.launcher and subprocess.call([*case.launcher, "true"]):
        pytest.skip("needs a network namespace, with unshare and ip")

    report = jobs.run(tmp_path, *case.command, env={"PYTHONPATH": str(FOLDER)}).report

    assert report.verdict == "input"
    assert [loader.role for loader in report.loaders] == ["training"]
    assert jobs.finding(report, case.cause).location.line in case.culprit_lines
    assert any(advice in item.action for item in report.plan)


def test_a_hugging_face_stream_gets_workers_up_to_its_shards(tmp_path):
    needs("datasets")

    report = jobs.run_job(tmp_path, HUGGING_FACE_STREAM, options=["--steps", 25]).report

    assert report.plan[0].settings == {"num_workers": 3}
    assert report.predictions.changes[0].change.startswith("ask_service")
    assert report.predictions.changes[0].speedup > 2


@pytest.mark.parametrize("kind", ["jit", "compiled", "eager", "argument"])
def test_jax_steps_are_counted_and_end_the_job(kind, tmp_path):
    needs("jax")

    report = jobs.run(tmp_path, sys.executable, JAX_JOB, kind, options=["--steps", 20]).report

    assert (report.verdict, report.steps.count, report.job.ended_by) == ("input", 20, "limit")
    line = jobs.line_of(JAX_JOB, "# the read")
    assert jobs.finding(report, "storage_latency").location.line == line


def test_a_wait_that_jaxs_device_works_through_is_no_loss(tmp_path):
    needs("jax")

    report = jobs.run(tmp_path, sys.executable, JAX_JOB, "hidden", options=["--steps", 20]).report

    assert report.verdict == "compute"
    assert report.steps.input_wait_share < 0.1
