"""Too little CPU or shared memory."""

import os
import subprocess
import sys

import psutil
import pytest

from stoker.tools.job import tree
from stoker.tools.probe.facts import quota_cores
from support import jobs

pytestmark = pytest.mark.alone

BUSY = """
    class Busy(Slow):
        def __getitem__(self, index):
            sum(range(300_000))
            return torch.zeros(4)
    for batch in DataLoader(Busy(400), 4, num_workers={}):
        step(batch)
"""


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "200", "cpu/a/cpu.cfs_period_us": "100"},
            2,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_the_tightest_quota_above_a_process(membership, files, cores, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")

    assert quota_cores(membership, str(tmp_path)) == cores


def test_one_slurm_cpu_gets_no_advice_to_add_workers(tmp_path):
    env = {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1"}

    report = jobs.run_job(tmp_path, BUSY.format(0), env=env).report

    assert "Slurm" in jobs.finding(report, "cpu_limit").summary
    assert not any(item.settings for item in report.plan)


def test_other_programs_load_is_named(tmp_path):
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    pinned = ["taskset", "--cpu-list", cpus, sys.executable]
    hogs = [subprocess.Popen([*pinned, "-c", "while True: pass"]) for _ in range(3)]
    try:
        report = jobs.run(tmp_path, *pinned, jobs.write_job(tmp_path, BUSY.format(2))).report
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()

    assert "Other programs" in jobs.finding(report, "cpu_limit").summary
    assert report.resources.other_programs_cores > 0.8


def test_a_full_dev_shm_is_named_after_the_crash(tmp_path):
    small_shm = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m x /dev/shm && "$@"',
        "-",
    ]
    if subprocess.call([*small_shm, "true"]):
        pytest.skip("a private /dev/shm needs root")
    script = jobs.write_job(
        tmp_path,
        """
        class Large(Slow):
            def __getitem__(self, index):
                return torch.ones(1_000_000)
        list(DataLoader(Large(), 4, num_workers=2))
        """,
    )

    result = jobs.run(tmp_path, *small_shm, sys.executable, script, options=["--seconds", "30"])

    assert result.returncode == 1
    assert result.report.findings[0].summary == "The job ran out of shared memory."
    assert "--shm-size" in result.report.plan[0].action


def test_tasks_that_a_daemon_starts_are_the_jobs_own_load(tmp_path):
    script = jobs.write_job(tmp_path, BUSY.format(1) + "    open('done', 'w')")
    like_srun = f"setsid --fork {sys.executable} {script}; until [ -e done ]; do sleep 0.2; done"

    report = jobs.run(tmp_path, "sh", "-c", like_srun).report

    assert report.resources.busy_cores > 0.7
    assert report.resources.other_programs_cores < 0.6


def test_a_child_that_is_reaped_while_the_tree_is_read_keeps_its_cpu_time():
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    child = psutil.Popen([sys.executable, "-c", spin])
    jobs.wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)

    class Reaper(psutil.Process):
        def cpu_times(self):
            times = super().cpu_times()
            child.wait()
            return times

    before_s = sum(psutil.Process().cpu_times()[:4])
    assert tree.cpu_s([Reaper(), child]) - before_s >= 0.25
