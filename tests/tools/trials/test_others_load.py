"""The load of other programs, as a trial measures it."""

import subprocess
import sys
import time

from stoker.tools.job.tree import ProcessTree
from stoker.tools.trials.launch import OthersLoad

BURNS = "import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"


def test_a_job_that_has_ended_is_not_taken_for_other_programs():
    job = subprocess.Popen(
        [sys.executable, "-c", BURNS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    job.stdout.readline()
    load = OthersLoad(ProcessTree(job.pid))
    time.sleep(0.35)
    while_running = load.others_cores()

    job.communicate(b"\n")

    assert while_running is not None
    assert load.others_cores() == while_running
