"""`stoker run` on TensorFlow jobs of every shape, whose waits are known sleeps."""

import subprocess
import sys
import textwrap

import pytest

from support.data_service import data_service
from support.jobs import HASHING_PROGRAM, STOKER, causes, finding, line_of, read_report, run, stoker

PRELUDE = """\
import sys, threading, time
import numpy as np
import tensorflow as tf

def after(seconds, tensor):
    pause = lambda _: (time.sleep(seconds), np.float32(0))[1]
    return tensor + tf.ensure_shape(tf.numpy_function(pause, [tensor], tf.float32), [])

def batches(count, seconds):
    data = tf.data.Dataset.from_tensors(tf.ones([2, 4])).repeat(count)
    return data.map(lambda batch: after(seconds, batch))  # slow stage

weights = tf.Variable(tf.ones([4, 1]))
def step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(after(0.03, batch) @ weights)
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
"""
KERAS = """
import keras
class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(4)
    def call(self, batch):
        return self.dense(after(0.03, batch))
model = Model()
pairs = lambda count, seconds: batches(count, seconds).map(lambda x: (x, x))
"""


def write(folder, *parts):
    path = folder / "train.py"
    path.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
    return path


def watch(folder, *parts, options=()):
    result = run(folder, sys.executable, write(folder, *parts), options=options)
    assert result.returncode == 0, result.stderr
    assert "turned itself off" not in str(result.report.gaps)
    return result.report


# A batch takes 60 ms to make and 30 ms to train on, side by side.
HALF_WAITING = {
    "eager": "for batch in batches(-1, 0.06).as_numpy_iterator(): step(batch)",
    "drawn in a graph": """
        iterator = iter(batches(-1, 0.06))
        @tf.function
        def draw_and_step():
            step(next(iterator))
        while True: draw_and_step()
    """,
    "several steps a call": KERAS
    + "model.compile('sgd', 'mse', steps_per_execution=4)\nmodel.fit(pairs(400, 0.06), verbose=0)",
    "strategy": """
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        replicated = tf.function(lambda batch: strategy.run(step, (batch,)))
        for batch in strategy.experimental_distribute_dataset(batches(-1, 0.06)): replicated(batch)
    """,
}


@pytest.mark.alone
@pytest.mark.parametrize("shape", HALF_WAITING)
def test_the_wait_is_measured_and_the_job_is_stopped(shape, tmp_path):
    report = watch(tmp_path, HALF_WAITING[shape], options=["--steps", 20])
    assert (report.verdict, report.job.ended_by, report.steps.count) == ("input", "limit", 20)
    assert report.steps.mean_ms == pytest.approx(62, abs=8)
    assert report.steps.input_wait_share == pytest.approx(0.46, abs=0.12)
    line = line_of(tmp_path / "train.py", "# slow stage")
    assert finding(report, "storage_latency").location.line == line


def test_the_slow_line_of_a_pydataset_with_workers(tmp_path):
    report = watch(
        tmp_path,
        KERAS,
        """
        class Batches(keras.utils.PyDataset):
            def __len__(self):
                return 14
            def __getitem__(self, index):
                time.sleep(0.2)  # slow read
                return np.ones((2, 4), "f"), np.ones((2, 4), "f")
        model.compile("sgd", "mse")
        model.fit(Batches(workers=2), verbose=0)
        """,
    )
    [slow] = [each for each in report.findings if each.summary.startswith("The PyDataset")]
    assert slow.location.line == line_of(tmp_path / "train.py", "# slow read")
    assert "no_prefetch" not in causes(report)


FETCHING = """
import subprocess
lock = threading.Lock()
def fetch(batch):
    {fetch}
    return batch
data = tf.data.Dataset.from_tensors(tf.ones([2, 4])).repeat()
data = data.map(lambda x: tf.numpy_function(fetch, [x], tf.float32), num_parallel_calls={calls})
for batch in data: step(batch)
"""


def fetching(folder, cause, fetch, calls):
    """Returns the report, whose finding of that cause is at the fetch's first line."""
    report = watch(folder, FETCHING.format(fetch=fetch, calls=calls), options=["--steps", 50])
    assert finding(report, cause).location.line == line_of(folder / "train.py", "def fetch") + 1
    return report


@pytest.mark.alone
@pytest.mark.thorough
def test_a_program_that_computes_is_not_storage(tmp_path):
    fetch = f"subprocess.run({HASHING_PROGRAM!r}, shell=True, capture_output=True)"
    report = fetching(tmp_path, "slow_transform", fetch, calls=None)

    assert "storage_latency" not in causes(report)
    assert "another process" in finding(report, "slow_transform").summary
    assert not any(item.speedup for item in report.plan)


@pytest.mark.thorough
def test_a_program_that_waits_is_storage(tmp_path):
    report = fetching(tmp_path, "storage_latency", "subprocess.run(['sleep', '0.08'])", calls=None)

    assert "slow_transform" not in causes(report)


@pytest.mark.thorough
def test_calls_that_queue_for_a_lock_get_no_more_calls(tmp_path):
    report = fetching(tmp_path, "contention", "with lock:\n        time.sleep(0.07)", calls=4)

    assert causes(report) == ["contention"]
    assert not any(item.settings for item in report.plan)


OVERLAPPED = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
settings = {settings}
options = tf.data.Options()
options.threading.private_threadpool_size = settings.pop("private_threadpool_size", 0)
read = lambda batch: after({read_s}, batch)
one = tf.data.Dataset.from_tensors(tf.ones([2, 4])).repeat()
for batch in {stage}.with_options(options): step(batch)
"""


@pytest.mark.alone
@pytest.mark.parametrize(
    ("stage", "written", "read_s"),
    [
        ("one.map(read, **settings)", {"num_parallel_calls": 16}, 0.24),
        ("one.interleave(lambda _: one.map(read), **settings)", {"cycle_length": 2}, 0.15),
    ],
    ids=["map", "interleave"],
)
@pytest.mark.thorough
def test_the_plan_for_slow_reads_gains_what_it_predicts(stage, written, read_s, tmp_path):
    def with_settings(settings, steps):
        job = OVERLAPPED.format(settings=settings, stage=stage, read_s=read_s)
        return watch(tmp_path, job, options=["--steps", steps])

    before = with_settings(written, 30)
    after = with_settings(before.plan[0].settings, 150)

    assert after.steps.input_wait_share < 0.15
    gain = before.steps.mean_ms / after.steps.mean_ms
    assert before.plan[0].speedup == pytest.approx(gain, rel=0.2)


@pytest.mark.alone
def test_reading_ahead_in_a_graph_and_slow_validation_are_no_wait(tmp_path):
    report = watch(
        tmp_path,
        KERAS,
        """
        model.compile("sgd", "mse", steps_per_execution=4)
        slow = pairs(4, 0.1)
        model.fit(pairs(-1, 0.01), validation_data=slow, epochs=3, steps_per_epoch=24, verbose=0)
        """,
    )
    assert (report.verdict, causes(report)) == ("compute", [])
    assert [loader.role for loader in report.loaders] == ["training", "other"]


@pytest.mark.thorough
def test_an_epoch_inside_one_graph_is_unknown(tmp_path):
    report = watch(
        tmp_path,
        """
        @tf.function
        def epoch(data):
            for batch in data:
                step(batch)
        data = batches(2, 0.05)
        for _ in range(10): epoch(data)
        """,
    )
    assert (report.verdict, report.steps.input_wait_share, causes(report)) == ("unknown", None, [])
    assert "cannot be told" in report.gaps[0]


def test_results_graphs_and_output_do_not_change(tmp_path):
    script = write(
        tmp_path,
        """
        tf.random.set_seed(1)
        @tf.function(jit_compile=True)
        def compiled(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(batch @ weights))
            weights.assign_sub(0.01 * tape.gradient(loss, weights))
        @tf.function
        def draw_and_step(iterator):
            compiled(next(iterator))
        data = tf.data.Dataset.from_tensor_slices(tf.random.normal([60, 4])).shuffle(60).batch(2)
        iterator = iter(data)
        for _ in range(30): draw_and_step(iterator)
        iterator = iter(data)
        saved = tf.train.Checkpoint(iterator=iterator)
        saved.restore(saved.save(sys.argv[0] + ".checkpoint"))
        time.sleep(0.2)  # so that its stages are due to be timed
        for batch in iterator: compiled(batch)
        graph = draw_and_step.get_concrete_function(iterator).graph.as_graph_def()
        print([node.op for node in graph.node], weights.numpy().tobytes().hex())
        print([[node.op for node in each.node_def] for each in graph.library.function])
        print([name for name in sys.modules if name == "torch"])
        """,
    )
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    watched = run(tmp_path, sys.executable, script)
    assert watched.stdout == plain.stdout
    assert watched.report.steps.count > 50
    assert "turned itself off" not in str(watched.report.gaps)
    for sign in ("AutoGraph", "WARNING", "local_rendezvous"):
        assert watched.stderr.count(sign) == plain.stderr.count(sign)


@pytest.mark.thorough
def test_a_hang_is_found_in_the_pipelines_own_code(tmp_path):
    report = watch(
        tmp_path,
        """
        def records():
            yield from np.ones((10, 2, 4), "f")
            threading.Event().wait(5)  # stuck
        data = tf.data.Dataset.from_generator(records, output_signature=tf.TensorSpec([2, 4]))
        for batch in data: step(batch)
        """,
        options=["--hang-after", 1.5],
    )
    assert finding(report, "stall").location.line == line_of(tmp_path / "train.py", "# stuck")


@pytest.mark.alone
@pytest.mark.thorough
def test_torch_fed_by_tf_data(tmp_path):
    report = watch(
        tmp_path,
        """
        import torch
        model = torch.nn.Linear(4, 1)
        for batch in batches(20, 0.03):
            model(torch.tensor(batch.numpy())).sum().backward()
        """,
    )
    assert (report.verdict, report.loaders[0].library) == ("input", "tf.data")
    assert "backward" in [part.name for part in report.breakdown]


@pytest.mark.thorough
def test_tune_says_that_it_tunes_only_pytorch_jobs(tmp_path):
    script = write(tmp_path, "for batch in batches(-1, 0.06): step(batch)")
    result = stoker("tune", "--isolation", "none", "--", sys.executable, script, cwd=tmp_path)
    assert result.returncode == 1
    assert "tunes only PyTorch jobs" in " ".join(result.stderr.split())


@pytest.mark.thorough
def test_the_service_and_its_sharding(tmp_path):
    script = write(
        tmp_path,
        """
        data = tf.data.Dataset.from_tensor_slices(tf.ones([40, 4])).batch(2)
        data = data.apply(tf.data.experimental.service.distribute(*sys.argv[1:]))  # service
        for batch in data: step(batch)
        """,
    )
    reports = {}
    with data_service(workers=2) as service:
        for mode in ("parallel_epochs", "distributed_epoch"):
            command = [sys.executable, script, mode, service.url]
            done = service.run(*STOKER, "run", "--json", tmp_path / mode, "--", *command)
            assert done.returncode == 0, done.stderr
            reports[mode] = read_report((tmp_path / mode).read_text())
    off, dynamic = reports.values()
    settings = off.loaders[0].settings
    assert (settings.batch_size, settings.service, settings.sharding) == (2, service.url, "OFF")
    assert off.loaders[0].batches == 40  # of a data set of 20
    assert finding(off, "duplicated_samples").location.line == line_of(script, "# service")
    assert dynamic.loaders[0].settings.sharding == "DYNAMIC"
    assert "duplicated_samples" not in causes(dynamic)
    assert "at most once" in str(dynamic.gaps)
