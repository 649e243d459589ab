"""The exported probe's cell magic, in a real kernel."""

import os

import pytest

from stoker.tools.job.command import export_probe
from support import jobs

pytestmark = pytest.mark.alone
manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

TRAINING = """\
for batch in DataLoader(Slow(120, seconds=0.008), batch_size=4, num_workers={workers}):
    step(batch)
"""


@pytest.fixture
def execute(tmp_path):
    """Runs a cell, and returns its reply and the kinds and contents of its outputs."""
    kernel = manager.KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    kernel.start_kernel(cwd=tmp_path, env={**os.environ, "IPYTHONDIR": str(tmp_path / "profile")})
    client = kernel.client()
    client.start_channels()

    def run(cell):
        outputs = []
        reply = client.execute_interactive(cell, output_hook=outputs.append, timeout=120)
        shown = [each["content"]["data"] for each in outputs if each["msg_type"] == "display_data"]
        return reply["content"], shown

    try:
        client.wait_for_ready(60)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_each_marked_cell_gets_a_report_and_no_other_is_recorded(execute, tmp_path):
    export_probe(tmp_path / "exported")
    execute(jobs.PRELUDE)
    assert execute("%run exported/notebook.py")[0]["status"] == "ok"

    reply, [first] = execute("%%stoker\n" + TRAINING.format(workers=0))
    recorded = jobs.contents(tmp_path / "exported/recordings")
    assert execute(TRAINING.format(workers=1))[0]["status"] == "ok"
    assert jobs.contents(tmp_path / "exported/recordings") == recorded
    failed, [second] = execute("%%stoker\n" + TRAINING.format(workers=1) + "1 / 0")

    assert reply["status"] == "ok"
    assert "Training waits for data" in first["text/html"]
    assert "no workers" in first["text/html"]
    assert "slow sample" in first["text/html"]
    assert failed["status"] == "error"
    assert "ZeroDivisionError" in failed["evalue"]
    assert "slow sample" in second["text/plain"]
    assert "no workers" not in second["text/html"]
    assert execute("assert len(batch) == 4")[0]["status"] == "ok"
