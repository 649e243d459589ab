"""What needs no TensorFlow: bad addresses and servers, and the arithmetic of a report."""

import importlib.util
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import STREAM
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.report.schema import Report, Steps
from stoker.advisor.storage.demand import measured_job
from stoker.advisor.streams.service import judge_service, with_demand
from stoker.advisor.views import stream as stream_view
from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.streams import ServiceEvidence, ServiceWorker, Tally
from stoker.tools.streams.service import MESSAGES
from support.jobs import causes


def stream(url, **options):
    return invoke(Call(STREAM, STREAM.parse({"url": url, **options})), Context())


@contextmanager
def server(replies):
    """A gRPC server that gives these methods these replies, and knows no other."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            reply = replies.get(call.method.rpartition("/")[2])
            return None if reply is None else grpc.unary_unary_rpc_method_handler(lambda *_: reply)

    running = grpc.server(ThreadPoolExecutor(2), [Handler()])
    address = f"127.0.0.1:{running.add_insecure_port('127.0.0.1:0')}"
    running.start()
    try:
        yield address
    finally:
        running.stop(None)


@pytest.fixture
def closed():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def listing(*addresses):
    workers = [{"address": address.encode()} for address in addresses]
    return MESSAGES["Workers"](workers=workers).SerializeToString()


@pytest.mark.parametrize(
    "rest", ["", "localhost", "localhost:0", "localhost:99999", "localhost:1?secret", "[::1"]
)
def test_a_bad_url_is_misuse_and_is_not_repeated(rest):
    with pytest.raises(UsageError, match=r"^Name a tf\.data service as grpc://HOST:PORT, or \S+$"):
        stream(f"grpc://{rest}")


@pytest.mark.parametrize("option", ["group", "properties"])
def test_kafkas_options_are_refused(closed, option):
    with pytest.raises(UsageError, match=f"--{option} is for Kafka"):
        stream(f"grpc://{closed}", **{option: "x"})


def test_a_closed_port(closed):
    with pytest.raises(StokerError, match=r"No dispatcher can be reached at .*refused"):
        stream(f"grpc://{closed}")


def test_a_port_that_never_answers(monkeypatch):
    monkeypatch.setattr("stoker.tools.streams.service.ANSWER_WITHIN_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"grpc://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(StokerError, match="No dispatcher answered"):
            stream(url)


@pytest.mark.parametrize(
    ("replies", "path", "message"),
    [
        ({}, "", "is no tf.data dispatcher"),
        ({"GetWorkers": b"\xff\xff"}, "", "is no tf.data dispatcher"),
        ({"GetWorkerTasks": b""}, "", "is a tf.data worker"),
        ({"GetWorkers": b""}, "", "has no workers"),
        ({"GetWorkers": b"", "GetDataServiceMetadata": b""}, "/1000", "inside a graph"),
    ],
)
def test_a_server_with_nothing_to_read(replies, path, message):
    with server(replies) as address, pytest.raises(StokerError, match=message):
        stream(f"grpc://{address}{path}")


def test_workers_that_have_all_left(closed):
    with (
        server({"GetWorkers": listing(closed)}) as address,
        pytest.raises(StokerError, match=f"No worker .* {closed}"),
    ):
        stream(f"grpc://{address}")


def test_a_missing_tensorflow_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with (
        server({"GetWorkerTasks": b""}) as worker,
        server({"GetWorkers": listing(worker)}) as address,
        pytest.raises(StokerError, match=r"stoker\[tensorflow\]"),
    ):
        stream(f"grpc://{address}")


def reading(per_s=40, record_bytes=10**6, busy_cores=0.1, seconds=10, **more):
    """Two live workers and one that has left. A buffer of 500 elements comes at once."""
    counts = [1, *(500 + second * per_s for second in range(1, seconds + 1))]
    tallies = [
        Tally(seconds=2 + n, elements=count, bytes=count * record_bytes, cpu_s=n * busy_cores)
        for n, count in enumerate(counts)
    ]
    workers = [ServiceWorker(address=f"w{n}:1", tasks=t) for n, t in enumerate([0, 0, None])]
    fields = {"dataset_id": "1000", "element_lengths": [8], "reader_cores": 4, **more}
    return ServiceEvidence(address="d:1", workers=workers, tallies=tallies, **fields)


def against_job(evidence, batch=8):
    """The job would take 10 ms a step, and takes 25."""
    run = Report(command="run", steps=Steps(count=50, mean_ms=25, input_wait_share=0.6))
    job = replace(measured_job(run, "run"), batch=batch)
    report = judge_service(evidence, "grpc://d:1")
    return with_demand(report, evidence, job, {"service": "grpc://d:1"})


def test_rates_leave_out_warm_up_and_workers_that_left():
    report = judge_service(reading(), "grpc://d:1")
    service = report.stream.service

    assert (report.stream.records_per_s, service.bytes_per_s) == (40, 40e6)
    assert (service.workers, service.unreachable_workers) == (2, ["w2:1"])
    assert (service.first_element_ms, report.verdict, report.findings) == (2000, None, [])


def test_a_stall_at_the_end_counts():
    assert judge_service(reading(stalled_s=8), "").stream.records_per_s == 20


def test_too_few_elements_give_no_rate():
    report = against_job(reading(seconds=0))

    assert (report.stream.records_per_s, report.stream.service.bytes_per_s) == (None, None)
    assert "Raise --seconds" in report.gaps[0]


def test_a_slow_service_is_told_how_many_workers_it_takes():
    report = against_job(reading())

    assert causes(report) == ["too_few_workers"]
    assert report.stream.service.demand.workers_needed == 5
    assert (report.plan[0].speedup, report.plan[0].basis) == (2.5, "predicted")
    assert [bar.value for bar in list(stream_view.blocks(report.stream))[-1].bars] == [40, 100]


def test_a_service_that_keeps_up_is_left_alone():
    report = against_job(reading(per_s=300))

    assert (report.findings, report.stream.service.demand.workers_needed) == ([], 1)
    assert report.plan[0].action.startswith("Add no workers")


@pytest.mark.parametrize(
    ("evidence", "batch", "workers"),
    [
        (reading(element_lengths=[0, 224]), 8, 40),
        (reading(element_lengths=[224]), 8, None),
        (reading(element_lengths=[0, 8]), 8, None),
        (reading(), None, None),
        (reading(dataset_id=None), 8, None),
        (reading(busy_cores=3.9), 8, None),
        (reading(per_s=700, record_bytes=8, element_lengths=[0]), 8, None),
    ],
)
def test_workers_are_counted_only_where_that_can_be_known(evidence, batch, workers):
    report = against_job(evidence, batch)

    assert report.stream.service.demand.workers_needed == workers
    assert workers or any("ow many" in gap for gap in report.gaps)
