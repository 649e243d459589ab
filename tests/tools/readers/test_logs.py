"""Training logs and tables of metrics, written to their producers' formats."""

import json
import struct

import msgspec
import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.files import ANALYZE
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.tools.errors import StokerError
from stoker.tools.evidence.readings import Readings
from support.files import SAMPLE_FILES, analyze, analyze_texts, sample

STEPS = range(20, 420, 20)
STARVED = "[0][{n}/500] Time 0.500 (0.500) Data 0.300 (0.300)"
FED = "[0][{n}/500] Time 0.200 (0.200) Data 0.002 (0.002)"


def lines(line, steps=STEPS):
    return "".join(
        line.format(n=n, clock=f"10:{n // 120:02}:{n // 2 % 60:02}") + "\n" for n in steps
    )


def pace(report):
    share = report.steps.input_wait_share
    return round(report.steps.mean_ms), share and round(share, 3)


def analyze_naming(folder, text, **columns):
    (folder / "log").write_text(text)
    return invoke(
        Call(ANALYZE, ANALYZE.parse({"paths": [str(folder / "log")], **columns})), Context()
    )


@pytest.mark.parametrize(
    "line",
    [
        "[epoch:  0, iter: {n:,}, lr:(2.0e-04,)] [eta: 1 day, 4:59:10, time (data): 0.500 (0.200)]",
        "[{clock} INFO misc.py line 120 77] Train: [1/100][{n}/510] Data 0.200 (0.200) "
        "Batch 0.500 (0.500) Remain 44:55:39 loss: 1.0784 Lr: 0.09982",
        "INFO {clock} ot_train.py:423 step:{n} smpl:2K ep:3 loss:0.9 updt_s:0.300 data_s:0.200",
        "step:{n} updt_s:0.250 data_s:0.200 step_s:0.500",
        "epoch: [1/80], iter: {n}, avg_reader_cost: 0.20 s, avg_batch_cost: 0.50 s, ips: 9.5",
        "step {n} data_time_ms=200 step_time_ms=500",
        "step {n} train/data_time=0.2 val/data_time=9.0 train/step_time=0.5",
        'json_stats: {{"_type": "train_iter", "dt": 0.5, "dt_data": 0.2, "iter": "{n}/900"}}',
        "Train: [1][{n}/900]\tBT 0.500 (0.500)\tDT 0.200 (0.200)\tloss 7.1 (7.2)",
        "[train: 1, {n} / 900] DataTime: 0.200 , ForwardTime: 0.100 , TotalTime: 0.500",
        "[05/01 {clock} d2.utils.events]:  eta: 7:01:02  iter: {n}  time: 0.5  data_time: 0.2",
        "iteration {n}/ 900 | elapsed time per iteration (ms): 500.0 |\n[Rank 0] memory (MB) | 9\n"
        "time (ms) | forward-compute: 70.00 | step: 3.00 | batch-generator: 200.00",
        "Train: 1/80 (  1%) [{n}/928 ( 5%)]  Loss: 2.1  Data time: 0.2(0.2)  Batch time: 0.5(0.5)",
        "STEP {n} | STEP TIME: 0,5 | DATA TIME: 0,2",
    ],
    ids=lambda line: line[:24],
)
def test_lines_of_many_makes(tmp_path, line):
    report = analyze_texts(tmp_path, lines(line))
    assert (report.verdict, report.steps.count, pace(report)) == ("input", 380, (500, 0.4))


def test_of_timers_across_ranks_the_slowest_counts():
    report = analyze(SAMPLE_FILES["step_timers"])
    [columns] = report.readings.columns
    assert pace(report) == (900, 0.3)
    assert (columns.step, columns.wait, columns.counter) == (
        "elapsed time per iteration (ms)",
        "batch-generator",
        "iteration",
    )


@pytest.mark.parametrize(
    ("line", "basis"),
    [
        ("node-a:  iteration {n}/ 500 | elapsed time per iteration (s): 0.5 |", "column"),
        ("iter {n}: loss 4.1, time 500.00ms, mfu 31.20%", "column"),
        ("Epoch 1 | iter {n} | loss train: 1.2, val: n/a | iter time: 500.00 ms", "column"),
        ("train | step: {n} | steps/sec: 2.0 |", "column"),
        ("global_step: {n} | train_step_timing in s: 0.5", "column"),
        ("[{clock}] (0/4) batch {n}, loss 0.5", "timestamps"),
        ("[{clock}] epoch 1: loss=2.5, num_updates={n}", "timestamps"),
        ("[{clock}] step: {n}  loss: 2.5  iter: 0.{n}", "timestamps"),
        ("[{clock}] iter {n}, loss = 0.9" + "\n[{clock}] part_loss = 0.3" * 3, "timestamps"),
        ("step:{n}/900 train_loss:2.9 train_time:{n}00ms step_avg:500.00ms", "column"),
        (
            "[titan] 2031-03-04 {clock},120 - root - INFO - step: {n}  loss: 8.1  tps: 5,312",
            "timestamps",
        ),
        ("I0912 {clock}.585236 hooks.py:260] loss = 1.2, step = {n} (10.0 sec)", "timestamps"),
        ("2031-03-04,{clock} iter {n} loss 0.5 time: 10.0", "timestamps"),
    ],
    ids=lambda value: value[:24],
)
def test_a_step_time_alone_gives_the_pace_and_what_to_measure(tmp_path, line, basis):
    report = analyze_texts(tmp_path, lines(line))
    assert (report.verdict, pace(report)) == ("unknown", (500, None))
    assert report.readings.paces[0].basis == basis
    assert "stoker run" in report.plan[0].action
    assert "data_time" in report.plan[1].action


def test_an_epochs_time_is_no_steps(tmp_path):
    report = analyze_texts(
        tmp_path, lines("epoch:  {n}\ntrain loss : -0.4\nThis epoch took 300.0 s")
    )
    assert (report.steps, report.readings.paces[0].mean_ms) == (None, 300_000)
    assert "An epoch takes 5.0 min" in report.summary


@pytest.mark.parametrize(
    "text",
    [
        '"Step","a - data_time","a - data_time__MAX","a - batch_time"\n'
        + lines('"{n}","0.2","9","0.5"'),
        "My run\n\nStep;Data time (ms);Step time (ms)\n;;\n" + lines("{n};200,0;500,0"),
        "loss\tstep\ttime/data\ttime/step\n" + lines("\t{n}\t0.2\t0.5"),
        "mode,iter,data_time,time\n" + lines("train,{n},0.2,0.5") + lines("val,{n},0.9,1.0"),
        "Run,Run ID,metric,step,timestamp,value\n"
        + lines("a,b,data_time,{n},17,0.2")
        + lines("a,b,batch_time,{n},17,0.5"),
        "step,end_to_end(s),time/data_loading(s),time/data_loading(%)\n" + lines("{n},0.5,0.05,40"),
        "_step,data_time,time,steps\n" + "".join(f"{n // 20},0.2,0.5,{n}\n" for n in STEPS),
        json.dumps([{"iter": n, "data_time": 0.2, "time": 0.5} for n in STEPS]),
    ],
    ids=["wandb", "spreadsheet", "tabs", "phases", "mlflow", "accumulation", "row count", "json"],
)
def test_tables_of_metrics(tmp_path, text):
    report = analyze_texts(tmp_path, text)
    assert (report.steps.count, pace(report)) == (380, (500, 0.4))


@pytest.mark.parametrize("cells", ['"1,250"\t62.5', "1.250\t62,5", "1.250,0\t62,5", "1 250\t62.5"])
def test_other_cells_show_which_mark_groups_thousands(tmp_path, cells):
    text = "step\tstep_time_ms\tdata_time_ms\n" + lines("{n}\t" + cells)
    assert pace(analyze_texts(tmp_path, text)) == (1250, 0.05)


@pytest.mark.parametrize(
    ("header", "row"),
    [('"Step","a - {}"', '"{{n}}","{1}"'), ("key,step,value", "{},{{n}},{}")],
    ids=["wandb", "mlflow"],
)
def test_exports_of_one_metric_each_are_joined(tmp_path, header, row):
    def export(name, value):
        text = header.format(name) + "\n" + lines(row.format(name, value))
        (tmp_path / f"{name}.csv").write_text(text)

    export("batch_time", 0.5)
    export("data_time", 0.2)
    assert pace(analyze(tmp_path)) == (500, 0.4)
    export("reader_cost", 0.1)
    assert pace(analyze(tmp_path)) == (500, None)


def test_a_small_table_does_not_hide_the_log_below_it(tmp_path):
    assert analyze_texts(tmp_path, "epoch,seed\n90,1\n" + lines(STARVED)).verdict == "input"


def test_a_trackers_gpu_metrics(tmp_path):
    assert [gpu.utilization_share for gpu in analyze(SAMPLE_FILES["gpu_metrics"]).gpus] == [
        0.4,
        0.8,
    ]
    mlflow = "key,value,step\n" + lines("system/gpu_3_utilization_percentage,25.0,{n}")
    [gpu] = analyze_texts(tmp_path, mlflow).gpus
    assert (gpu.index, gpu.utilization_share) == (3, 0.25)
    with pytest.raises(StokerError, match="several runs"):
        analyze_texts(tmp_path, "a - system/gpu.0.gpu,b - system/gpu.0.gpu\n10,90\n")


def events(scalars, as_tensors=False):
    """Encode an event file by hand, from tags, steps and values."""

    def part(key, content):
        return bytes([key, len(content)]) + content

    records = [part(0x1A, b"brain.Event:2")]
    for tag, step, value in scalars:
        packed = struct.pack("<f", value)
        number = part(0x42, b"\x08\x01" + part(0x22, packed)) if as_tensors else b"\x15" + packed
        summary = part(0x0A, part(0x0A, tag.encode()) + number)
        records.append(bytes([0x10, step % 128 + 128, step // 128]) + part(0x2A, summary))
    return b"".join(struct.pack("<Q4x", len(each)) + each + bytes(4) for each in records)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_event_files_give_their_last_run(tmp_path, as_tensors):
    scalars = [
        scalar
        for wait_s in (0.01, 0.2)
        for n in STEPS
        for scalar in [
            *(("loss", n, 1), ("loss vs samples", 4 * n, 1)),
            *(("time", n, 0.5), ("data_time", n, wait_s)),
        ]
    ]
    (tmp_path / "events.out.tfevents.1.a").write_bytes(events(scalars, as_tensors) + b"\x20\0\0")
    report = analyze(tmp_path)
    assert (report.sources[0].kind, pace(report)) == ("step_log", (500, 0.4))
    assert any("holds 2 runs" in gap for gap in report.gaps)


def test_a_damaged_event_file_is_named(tmp_path):
    with pytest.raises(StokerError, match="damaged TensorBoard file"):
        analyze_texts(tmp_path, events([]) + struct.pack("<Q4x", 3) + b"\xff" * 7)


def test_rows_without_a_loss_are_validation(tmp_path):
    text = lines(
        '{{"lr": 0.1, "data_time": 0.01, "time": 0.5, "epoch": {n}, "step": {n}0}}\n'
        '{{"accuracy/top1": 52.1, "data_time": 0.9, "time": 1.0, "step": {n}}}'
    )
    report = analyze_texts(tmp_path, text)
    assert (report.verdict, pace(report)) == ("compute", (500, 0.02))
    assert any("wait for data 90%" in gap for gap in report.gaps)


def test_a_loss_that_is_logged_less_often_marks_nothing(tmp_path):
    text = "step,loss,time,data_time\n" + "".join(
        f"{n},,0.5,0.2\n" if n % 10 else f"{n},1.0,0.5,0.2\n" for n in range(100)
    )
    assert not any("Validation" in gap for gap in analyze_texts(tmp_path, text).gaps)


def test_the_row_after_a_validation_holds_it(tmp_path):
    row = '{{"mode": "train", "epoch": 1, "iter": {n}, "data_time": 0.01, "time": 0.5}}'
    after = '{"mode": "val", "iter": 9}\n{"epoch": 1, "iter": 420, "data_time": 9.0, "time": 9.5}\n'
    text = lines(row) + after + lines(row, range(440, 600, 20))
    assert pace(analyze_texts(tmp_path, text)) == (500, 0.02)


def test_a_validations_loss_shows_that_it_ran(tmp_path):
    line = "iter {n}: loss 1.6, time 500.0ms"
    slow = "step 420: train loss 1.5, val loss 1.7\niter 420: loss 1.6, time 9000.0ms\n"
    text = lines(line) + slow + lines(line, range(440, 600, 20))
    assert pace(analyze_texts(tmp_path, text)) == (500, None)


@pytest.mark.parametrize(("step_s", "verdict"), [(0.2, "unknown"), (0.45, "compute")])
def test_time_that_only_the_timestamps_show_may_be_a_wait(tmp_path, step_s, verdict):
    report = analyze_texts(tmp_path, lines(f"[{{clock}}] iter {{n}} time: {step_s} data_time: 0.0"))
    assert report.verdict == verdict
    assert ("a step takes 500 ms, and not 200 ms" in report.summary) == (verdict == "unknown")


def test_samples_are_not_counted_as_steps(tmp_path):
    line = "Train Epoch: 0 [{n}00/90000 (1%)] Loss: 1.1 (1.2) Data (t): 0.2 Batch (t): 0.5"
    assert analyze_texts(tmp_path, lines(line)).steps.count == 19


@pytest.mark.parametrize("label", ["[rank{}]: ", "{}: ", "[default{}]:", "[1,{}]<stdout>:", ""])
def test_a_shared_log_shows_the_starved_rank(tmp_path, label):
    line = "\n".join(
        label.format(rank) + "iter {n} time: 0.5 data_time: " + ("0.3" if rank == 2 else "0.002")
        for rank in range(4)
    )
    report = analyze_texts(tmp_path, lines(line))
    assert (pace(report), report.findings[0].rank) == ((500, 0.6), 2 if label else None)
    assert report.breakdown[0].share == pytest.approx(0.6)


def test_accumulated_batches_are_no_ranks(tmp_path):
    line = "iter {n} time: 0.7 data_time: 0.4\niter {n} time: 0.3 data_time: 0.0"
    assert analyze_texts(tmp_path, lines(line)).steps.input_wait_share == pytest.approx(
        0.4, abs=0.01
    )


def test_the_last_run_is_judged_and_the_others_are_named(tmp_path):
    text = lines(f"[rank0]: Epoch: {STARVED}\n[rank1]: Epoch: {STARVED}")
    report = analyze_texts(tmp_path, text + lines(f"[rank0]: Epoch: {FED}"))
    assert (report.verdict, pace(report)) == ("compute", (200, 0.01))
    assert any("2 runs" in gap and "500 ms a step and a wait of 60%" in gap for gap in report.gaps)


def test_a_new_epoch_is_no_new_run(tmp_path):
    text = "".join(f"Epoch {n}/3\n" + lines("step {n} time: 0.5 data_time: 0.2") for n in (1, 2, 3))
    report = analyze_texts(tmp_path, text)
    assert (report.steps.count, any("runs" in gap for gap in report.gaps)) == (3 * 380, False)


def crash(error):
    frame = '  File "a.py", line 8, in <module>\n    f()'
    return f"Traceback (most recent call last):\n{frame}\n{error}\n"


@pytest.mark.parametrize(
    ("between", "judged"),
    [
        ("", ["ValueError: b"]),
        ("job 2 started\n" + "NCCL version 2\n", ["ValueError: b"]),
        ("During handling of the above exception, another\n", ["KeyError: a", "ValueError: b"]),
        ("torch.distributed.elastic: stopping\n", ["KeyError: a", "ValueError: b"]),
    ],
    ids=["dies again", "starts again", "chained", "ranks"],
)
def test_only_the_last_runs_errors_are_judged(tmp_path, between, judged):
    text = "job 1 started\n" + crash("KeyError: a") + between + crash("ValueError: b")
    readings = analyze_texts(tmp_path, text).readings
    assert [error.text for error in readings.errors] == judged
    assert len(readings.earlier_errors) == 2 - len(judged)


def test_the_parent_of_spawned_ranks_dies_once(tmp_path):
    parent = crash("torch.multiprocessing.spawn.ProcessRaisedException:") + "nccl\n"
    runs = (parent + crash(each).replace("<module>", "f") for each in ("KeyError: a", "OSError: b"))
    errors = analyze_texts(tmp_path, "".join(runs)).readings.errors
    assert [error.text for error in errors[1:]] == ["OSError: b"]


def test_a_bars_percentage_is_no_counter(tmp_path):
    text = lines("Iteration: {n}%| [{clock}] loss 0.5") + BARS["chore"]
    assert [each.basis for each in analyze_texts(tmp_path, text).readings.paces] == ["bar"]


def test_an_error_that_training_went_on_after_is_no_finding(tmp_path):
    report = analyze_texts(tmp_path, sample("traceback") + lines(FED))
    assert (report.verdict, report.findings) == ("compute", [])
    assert "Bus error" in report.readings.earlier_errors[0].text


def test_a_trackers_summary_after_an_error_is_no_training(tmp_path):
    summary = "".join(f"wandb: {part}_loss 0.52\n" for part in "abcdefghijkl")
    assert (
        analyze_texts(tmp_path, sample("traceback") + summary).findings[0].cause == "shared_memory"
    )


def test_ambiguous_columns_are_for_the_user_to_name(tmp_path):
    text = "step,a - data_time,b - data_time,a - step_time\n" + lines("{n},0.2,0.1,0.5")
    with pytest.raises(StokerError, match=r"`a - data_time`, `b - data_time`.*--wait-column"):
        analyze_texts(tmp_path, text)
    assert pace(analyze_naming(tmp_path, text, wait_column="B - data_time")) == (500, 0.2)
    with pytest.raises(StokerError, match="no column named `c`"):
        analyze_naming(tmp_path, text, wait_column="c")


def test_any_column_can_be_named(tmp_path):
    text = lines("passo={n} no=0 rede=0.3 espera=0.0\npasso={n} no=1 rede=0.3 espera=0.2")
    names = {"step": "rede+espera", "wait": "espera", "counter": "passo", "rank": "no"}
    report = analyze_naming(tmp_path, text, **{f"{k}_column": v for k, v in names.items()})
    assert (report.steps.count, pace(report), report.findings[0].rank) == (380, (500, 0.4), 1)


def bar(count, total, elapsed_s, rate, label=""):
    clock = f"{elapsed_s // 60:02}:{elapsed_s % 60:02}"
    return f"{label}{100 * count // total}%|##| {count}/{total} [{clock}<00:00, {rate}]\n"


EVALUATION = bar(2000, 2000, 80, "25.00it/s")
BARS = {
    "unlabelled evaluation": bar(500, 1000, 250, "2.00it/s")
    + EVALUATION
    + bar(501, 1000, 330, "9.00s/it")
    + bar(1000, 1000, 580, "2.00it/s"),
    "slow first epoch": "".join(
        bar(100, 100, 50 if n else 120, "1.10it/s", f"  {n}/9  6.1G  0.05: ")
        + bar(900, 900, 90, "10.00it/s", "  Class  Images  mAP50: ")
        for n in range(3)
    ),
    "epochs around batches": "".join(
        bar(100, 100, 50, "2.00it/s") + bar(n, 3, 55 * n, "55.00s/it") for n in (1, 2, 3)
    ),
    "more evaluations than batches": bar(3, 3, 0, "9.00it/s")
    + (bar(4, 4, 2, "2.00it/s") + bar(3, 3, 0, "9.00it/s")) * 9,
    "chore": bar(8000, 8000, 400, "20.00it/s", "Preloading: ") + bar(100, 100, 50, "2.00it/s"),
    "appended": "".join(
        bar(100, 100, seconds, "2.00it/s", f"Epoch {n}: ") for seconds in (90, 50) for n in range(4)
    ),
    "keras": "".join(
        f"Epoch {n}/3\n90/90 ━━━━ 0s {900 if n == 1 else 500}ms/step - loss: 0.5\n"
        for n in (1, 2, 3)
    ),
    "keras fits twice": "".join(
        f"Epoch {n}/3\n90/90 - {ms * 9 // 100}s - {ms}ms/step\n"
        for ms in (900, 500)
        for n in (1, 2, 3)
    ),
    "dates": lines("[11/18 {clock}] Total: 0.04 s/iter") + bar(100, 100, 50, "2.00it/s"),
    "ultralytics": "".join(
        f"  {n}/30  5.2G  640: {done} {count}/160 {rate}it/s {elapsed}\n"
        for n in (1, 2, 3)
        for done, count, rate, elapsed in [
            ("1% ──", 1, 0.2, "5.0s<9:00"),
            ("100% ━━", 160, 2.2, "1:20"),
        ]
    ),
}


@pytest.mark.parametrize("name", BARS)
def test_trainings_bar_gives_the_pace(tmp_path, name):
    report = analyze_texts(tmp_path, BARS[name])
    assert (report.sources[0].kind, report.steps.mean_ms) == ("tqdm", pytest.approx(500, abs=1))


def test_iostats_json_is_read_even_if_it_was_never_closed(tmp_path):
    reports = [
        {
            "avg-cpu": {"user": 1.0, "iowait": 30.0},
            "disk": [
                {"disk_device": "sdb", "r/s": 9.0, "rkB/s": 8.0, "r_await": 4.0, "util": util}
            ],
        }
        for util in (1.0, 90.0, 100.0)
    ]
    text = json.dumps({"sysstat": {"hosts": [{"statistics": reports}]}}, indent=1)[:-20]
    [log] = analyze_texts(tmp_path, text).readings.disk_logs
    [disk] = log.disks
    assert (log.iowait_share, disk.utilization_share, disk.read_bytes_per_s) == (0.3, 0.95, 8192)


def test_a_pace_that_was_saved_without_a_basis_is_a_bars():
    saved = b'{"paces": [{"source": "a", "iterations": 9, "mean_ms": 1.5}]}'
    assert msgspec.json.decode(saved, type=Readings).paces[0].basis == "bar"
