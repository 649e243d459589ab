"""`stoker tune` on real jobs. They sleep rather than compute, so that gains hold under load."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import jobs

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

EPOCHS = """
    while True:
        for batch in loader:
            step(batch)
"""
STARVED = "\n    loader = DataLoader(Slow(seconds=0.01), batch_size=4)" + EPOCHS
# No cache and no thread can take over a wait that draws a random number, so only workers help.
FICKLE = """
    class Fickle(Slow):
        def __getitem__(self, index):
            time.sleep(self.seconds + torch.rand(()).item() / 1000)
            return torch.full((4,), float(index))
"""


def tune(folder, *options, command=(sys.executable, "train.py")):
    result = jobs.stoker("tune", "--json", "-", *options, "--", *command, cwd=folder)
    assert result.stdout, result.stderr
    return result.returncode, jobs.read_report(result.stdout)


def test_a_starved_job_gets_a_proven_diff_which_only_apply_writes(tmp_path):
    path = jobs.write_job(tmp_path, STARVED)
    before = jobs.contents(tmp_path)

    status, report = tune(tmp_path, "--gpu-price", "2")

    assert (status, report.tuning.result) == (0, "improved"), report.summary
    assert jobs.contents(tmp_path) == before
    fix = report.plan[0]
    assert (fix.basis, fix.same_data) == ("measured", "verified")
    # These workers only wait, so more of them than cores is right.
    assert fix.settings["num_workers"] > 2
    assert not any(item.settings for item in report.plan[1:])
    low, high = report.tuning.speedup_interval
    assert 1 < low < report.tuning.speedup < high
    assert 5 <= report.ceiling_ms < 40 <= report.tuning.baseline_ms
    saving = report.predictions.changes[0]
    assert saving.money_saved_per_day == pytest.approx(48 * (1 - 1 / fix.speedup), abs=0.1)

    assert jobs.stoker("apply", "last").returncode == 0
    assert f"batch_size=4, num_workers={fix.settings['num_workers']}" in path.read_text()
    assert "already holds this change" in jobs.stoker("apply", report.id).stderr


@pytest.mark.alone
def test_a_job_at_its_ceiling_is_told_to_change_nothing(tmp_path):
    body = """
    loader = DataLoader(Slow(seconds=0), batch_size=4)
    for batch in loader:
        step(batch)
        time.sleep(0.05)
    """
    jobs.write_job(tmp_path, body)

    status, report = tune(tmp_path, "--apply")

    assert (status, report.tuning.result) == (0, "at_ceiling"), report.summary
    assert not any(item.settings or item.diff for item in report.plan)
    assert report.tuning.changed_files == []


@pytest.mark.thorough
def test_workers_that_would_repeat_a_stream_are_rejected(tmp_path):
    body = """
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Slow(seconds=0.01).__getitem__, range(10_000))

    loader = DataLoader(Stream(), batch_size=4)"""
    jobs.write_job(tmp_path, body + EPOCHS)

    _, report = tune(tmp_path)

    assert report.tuning.result == "no_gain", report.summary
    assert not any(item.settings or item.diff for item in report.plan)
    assert report.plan[0].same_data == "failed"
    assert "Workers yield the same samples" in report.plan[0].action
    assert not any("workers" in item.needs for item in report.plan)


@pytest.mark.thorough
def test_ranks_are_tuned_together_and_workers_do_not_outlive_a_changing_data_set(tmp_path):
    body = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    data = Slow(96, 0.02)
    loader = DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data), num_workers=1)
    for data.epoch in range(1000):
        for batch in loader:
            step(batch)
    """
    path = jobs.write_job(tmp_path, body)
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"

    _, report = tune(tmp_path, "--apply", command=[sys.executable, *launcher.split(), "train.py"])

    assert report.tuning.result == "improved", report.summary
    assert list(report.plan[0].settings) == ["num_workers"]
    assert report.tuning.changed_files == ["train.py"]
    assert f"num_workers={report.plan[0].settings['num_workers']})" in path.read_text()


@pytest.mark.thorough
def test_a_resumed_lightning_job_keeps_its_folder_byte_for_byte(tmp_path):
    (tmp_path / "train.py").write_text((jobs.JOBS / "resumed_lightning_job.py").read_text())
    subprocess.run([sys.executable, "train.py", "6"], cwd=tmp_path, check=True, capture_output=True)
    before = jobs.contents(tmp_path)
    assert tmp_path / "checkpoints" / "last.ckpt" in before

    _, report = tune(tmp_path, command=[sys.executable, "train.py", "100000"])

    assert jobs.contents(tmp_path) == before
    assert report.tuning.result == "improved", report.summary
    assert "+    training = DataLoader(" in report.plan[0].diff


def test_out_of_budget_is_inconclusive(tmp_path):
    jobs.write_job(tmp_path, STARVED)

    status, report = tune(tmp_path, "--budget", "8")

    assert (status, report.tuning.result) == (0, "inconclusive")
    assert "--budget" in report.summary
    assert not any(item.basis == "measured" or item.diff for item in report.plan)


def test_a_job_that_fails_is_not_tuned(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('no data')")

    status, report = tune(tmp_path)

    assert (status, report.tuning.trials) == (1, [])
    assert "no data" in report.job.output_tail


def test_an_interrupt_ends_every_process_and_no_exit_handler_runs(tmp_path):
    marker = f"/dev/shm/stoker-test-{os.getpid()}"
    handlers = f"""
    import atexit, signal
    def save(*_):
        os.system("touch {marker}")
    atexit.register(save)
    signal.signal(signal.SIGTERM, save)"""
    jobs.write_job(tmp_path, handlers + STARVED)
    words = ["tune", "--json", "-", "--isolation", "none", "--", sys.executable, "train.py"]
    process = subprocess.Popen(
        [*jobs.STOKER, *words],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    jobs.read_until(process.stderr, "Trying")
    family = psutil.Process(process.pid).children(recursive=True)

    process.send_signal(signal.SIGINT)
    report = jobs.read_report(process.communicate()[0])

    assert (process.returncode, report.tuning.result) == (130, "inconclusive")
    assert all(not each.is_running() or each.status() == "zombie" for each in family)
    assert not os.path.exists(marker)


@pytest.mark.parametrize("last_epoch", ["pass", "data.seconds = 0"], ids=["plain", "changing"])
@pytest.mark.thorough
def test_workers_persist_in_the_diff_only_where_nothing_that_they_read_changes(
    last_epoch, tmp_path
):
    body = f"""
    data = Fickle(32, 0.02)
    loader = DataLoader(data, 4, worker_init_fn=lambda _: time.sleep(0.05))
    for epoch in range(9999):
        if epoch == 9998:
            {last_epoch}
        for batch in loader:
            step(batch)
    """
    path = jobs.write_job(tmp_path, FICKLE + body)

    _, report = tune(tmp_path, "--apply")

    assert report.tuning.changed_files == ["train.py"], report.summary
    assert ("persistent_workers=True" in path.read_text()) == (last_epoch == "pass")
    [item] = [each for each in report.plan if each.settings.get("persistent_workers")]
    assert item.same_data == ("verified" if last_epoch == "pass" else "unknown")
    assert "seeded shuffle" in item.risk


@pytest.mark.thorough
def test_workers_are_not_proven_for_a_data_set_that_changes_at_each_step(tmp_path):
    changing = STARVED.replace("Slow", "Fickle") + "            loader.dataset.seconds += 1e-9\n"
    jobs.write_job(tmp_path, FICKLE + changing)

    _, report = tune(tmp_path)

    assert (report.tuning.result, report.plan[0].same_data) == ("no_gain", "failed")
    assert "loader.dataset.seconds" in report.plan[0].action


@pytest.mark.thorough
def test_a_gain_that_only_the_first_epoch_has_is_not_claimed(tmp_path):
    body = """
    class Cached(Slow):
        cache = {}
        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = super().__getitem__(index)
            return self.cache[index]
    loader = DataLoader(Cached(4000, 0.008), batch_size=4, shuffle=True)"""
    jobs.write_job(tmp_path, body + EPOCHS)

    _, report = tune(tmp_path, "--apply")

    assert (report.tuning.result, report.tuning.changed_files) == ("no_gain", []), report.summary
    assert report.tuning.first_epoch_speedup > 1.5
    assert not any(item.speedup or item.diff for item in report.plan)


@pytest.mark.thorough
def test_a_job_that_overrides_its_worker_count_is_told_so(tmp_path):
    body = """
    class Kept(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.num_workers = 0
        def __iter__(self):
            return self._get_iterator()
    loader = Kept(Fickle(seconds=0.01), batch_size=4, num_workers=0)"""
    jobs.write_job(tmp_path, FICKLE + body + EPOCHS)

    _, report = tune(tmp_path)

    assert report.tuning.result == "inconclusive"
    assert "overrides its worker count" in report.summary
    assert report.loaders[0].location.source.startswith("loader = Kept(")
    assert not any(item.settings for item in report.plan)
