import os
import resource

import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import STORAGE
from stoker.advisor.capabilities.invoke import Call, invoke
from support.buckets import bucket, gcs_bucket, s3_bucket  # noqa: F401


def write(path, size_bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(size_bytes))


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """One file of 8 MiB, and 40 of 5,000 bytes."""
    folder = tmp_path_factory.mktemp("data")
    write(folder / "large.bin", 8 * 2**20)
    for number in range(40):
        write(folder / "small" / str(number % 4) / f"{number}.jpg", 5000)
    return folder


@pytest.fixture(scope="session")
def on_disk(data):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with open(data / "large.bin", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.read()
    if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
        pytest.skip("the temporary folder is not on a disk whose reads the kernel counts")


@pytest.fixture
def measure():
    def call(path, context=None, **values):
        values = {"path": str(path), "seconds": 0.05, "concurrency": 1, **values}
        return invoke(Call(STORAGE, STORAGE.parse(values)), context or Context())

    return call
