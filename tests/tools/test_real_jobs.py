"""Frameworks and loop shapes, each run for real."""

import subprocess
import sys

import pytest

from support import jobs


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate", "webdataset", "stateful"])
def test_frameworks(name, tmp_path):
    script = jobs.JOBS / f"{name}_job.py"

    result = jobs.run(tmp_path, sys.executable, script)

    report = result.report
    assert (result.returncode, report.verdict) == (0, "input"), result.stderr
    assert 34 <= report.steps.count <= 38
    blocked = jobs.finding(report, "storage_latency")
    assert blocked.location.line == jobs.line_of(script, "# culprit")
    [loader] = [loader for loader in report.loaders if loader.role == "training"]
    assert loader.location.line == jobs.line_of(script, "# loader")
    assert report.plan[0].settings["num_workers"] > loader.settings["num_workers"]
    if name == "webdataset":  # a worker with no shard would fail
        assert report.plan[0].settings["num_workers"] <= 4
    assert "duplicated_samples" not in jobs.causes(report)
    assert "slow_batch_code" not in jobs.causes(report)


@pytest.mark.alone
@pytest.mark.parametrize(("model_ms", "code_leads"), [(5, True), (50, False)])
def test_the_fix_that_gains_most_leads_the_plan(model_ms, code_leads, tmp_path):
    report = jobs.run_job(
        tmp_path,
        f"""
        class Rows(Slow):
            def table(self):
                until = time.thread_time() + 0.025
                while time.thread_time() < until:
                    sum(range(1000))
            def __getitem__(self, index):
                self.table()
                return torch.ones(4)
        Net.seconds = {model_ms / 1000}
        for batch in DataLoader(Rows(80), batch_size=4, num_workers=1):
            step(batch)
        """,
    ).report

    assert ("Rows.table" in report.plan[0].action) == code_leads
    assert "stoker prove" in report.plan[not code_leads].risk
    assert report.plan[code_leads].settings == {"num_workers": 2}
    # The busy worker is slow to hand a batch over, which adds nothing to the time to make one.
    free_speedup = report.predictions.changes[0].speedup
    assert free_speedup == pytest.approx(100 / (model_ms + 2), rel=0.35)


@pytest.mark.alone
def test_code_that_lets_go_of_the_gil_for_moments_is_not_taken_for_collation(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        WORDS = [f"w{number}" for number in range(6000)]
        class Texts(Slow):
            def __getitem__(self, index):
                return torch.tensor([float(WORDS.index(word)) for word in WORDS[::300]][:4])
        for batch in DataLoader(Texts(64 * 70), batch_size=64):
            step(batch)
        """,
    ).report

    first = report.pipeline[0]
    assert (first.kind, first.name) == ("transform", "Texts.__getitem__")
    assert first.share > 0.85


def test_torch_compile_gains_no_graph_breaks_or_frames(tmp_path):
    script = jobs.write_job(
        tmp_path,
        """
        from torch._dynamo.utils import counters
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        whole = torch.compile(model, backend="aot_eager", fullgraph=True)
        @torch.compile(backend="eager")
        def train(batch):
            model(batch).sum().backward()
            optimizer.step()
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        for batch in DataLoader(Slow(80), batch_size=4):
            whole(batch).sum().backward()
            update()
            train(batch)
        print(sum(counters["graph_break"].values()), counters["stats"])
        print(counters["frames"]["total"])
        """,
    )
    bare = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)

    result = jobs.run(tmp_path, sys.executable, script)

    assert "unique_graphs" in bare.stdout
    (graphs, frames), (bare_graphs, bare_frames) = (
        result.stdout.splitlines(),
        bare.stdout.splitlines(),
    )
    assert graphs == bare_graphs
    assert int(frames) <= int(bare_frames)
    assert result.report.steps.count == 18
    assert result.report.steps.mean_ms < 100


@pytest.mark.alone
def test_two_loaders_in_one_loop_make_one_step(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        for left, right in zip(DataLoader(Slow(120), 4), DataLoader(Slow(120, 0), 4)):
            step(left + right)
        """,
    ).report

    assert report.steps.count == 28
    assert report.steps.input_wait_share == pytest.approx(0.6, abs=0.1)
    assert [loader.role for loader in report.loaders] == ["training", "training"]


@pytest.mark.alone
def test_a_loader_rebuilt_each_epoch_and_a_pass_before_training(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        model.seconds = 0.02  # a fetch that does nothing can still take 1 ms
        mean = sum(batch.mean() for batch in DataLoader(Slow(200), 4))
        for epoch in range(5):
            for batch in DataLoader(Slow(40, 0), 4):
                step(batch)
        time.sleep(0.5)
        with torch.no_grad():
            for batch in DataLoader(Slow(40), 4):
                model(batch)
        """,
    ).report

    assert (report.verdict, report.steps.count) == ("compute", 48)
    assert [loader.role for loader in report.loaders] == ["other", "training", "other"]


@pytest.mark.alone
def test_a_background_thread_that_keeps_ahead_is_no_wait(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        import queue, threading
        ready = queue.Queue(4)
        def fill():
            for batch in DataLoader(Slow(seconds=0.003)):
                ready.put(batch)
        threading.Thread(target=fill, daemon=True).start()
        for _ in range(150):
            step(ready.get())
        """,
    ).report

    assert report.verdict == "compute"
    assert report.steps.input_wait_share < 0.1


@pytest.mark.alone
def test_without_a_loader_accumulated_batches_are_steps(tmp_path):
    script = jobs.write_job(
        tmp_path,
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        data = Slow(seconds=0.005)
        for _ in range(20):
            for index in range(4):
                step(data[index])
            optimizer.step()
            time.sleep(0.02)  # after the update
        """,
    )

    report = jobs.run(tmp_path, sys.executable, script).report

    assert 72 <= report.steps.count <= 78
    assert report.steps.input_wait_share == pytest.approx(1 / 3, abs=0.1)
    assert jobs.finding(report, "storage_latency").location.line == jobs.line_of(script, "# slow")
    assert jobs.finding(report, "host_code").location.line == jobs.line_of(script, "# after")


STREAM = """
    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info() if {shards} else None
            for index in range(info.id if info else 0, 100, info.num_workers if info else 1):
                yield Slow(seconds=0.01)[index]
    for batch in DataLoader(Stream(), batch_size=4, num_workers={workers}):
        step(batch)
"""


@pytest.mark.parametrize(
    ("shards", "workers", "more"), [(False, 0, False), (False, 1, False), (True, 2, True)]
)
def test_more_workers_only_for_a_stream_that_is_seen_to_shard(shards, workers, more, tmp_path):
    report = jobs.run_job(tmp_path, STREAM.format(shards=shards, workers=workers)).report

    assert report.verdict == "input"
    assert any("num_workers" in item.settings for item in report.plan) == more
    assert "duplicated_samples" not in jobs.causes(report)


def test_batches_drawn_in_bursts_need_a_deeper_prefetch(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        batches = iter(DataLoader(Slow(seconds=0.004), num_workers=1))
        for _ in range(8):
            for batch in [next(batches) for _ in range(16)]:
                step(batch)
        """,
    ).report

    assert jobs.causes(report)[0] == "too_little_prefetch"
    assert report.plan[0].settings == {"prefetch_factor": 16}


def test_workers_without_a_shard_are_named_and_not_added_to(tmp_path):
    report = jobs.run_job(
        tmp_path,
        """
        class OneShard(IterableDataset):
            def __iter__(self):
                for index in range(0 if get_worker_info().id else 40):
                    time.sleep(0.03)
                    yield torch.full((4,), float(index))
        for batch in DataLoader(OneShard(), num_workers=3):
            step(batch)
        """,
    ).report

    assert jobs.finding(report, "too_few_shards").summary.startswith("2 of the 3 workers")
    assert "worker_overhead" not in jobs.causes(report)
    assert not any(item.settings for item in report.plan)
    assert not any("workers" in each.change for each in report.predictions.changes)
