"""Writes small profiler traces, and judges them in process. Times are in milliseconds."""

import json

from stoker.advisor.diagnosis.judge import judge
from stoker.tools.evidence.job import JobEvidence, Recording
from stoker.tools.readers.timelines import measure
from stoker.tools.readers.timelines.measure import read_timeline

NO_WORKERS = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def span(cat, name, start_ms, ms, pid=10, tid=10, **args):
    times = {"ts": 1.7e12 + start_ms * 1000, "dur": ms * 1000}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def marker(number, start_ms, ms):
    return span("user_annotation", f"ProfilerStep#{number}", start_ms, ms)


def kernel(start_ms, ms, name="gemm"):
    return span("kernel", name, start_ms, ms, pid=0, tid=7)


def model(start_ms, ms):
    """Forward, then backward on a thread of its own, then the optimizer."""
    third = ms / 3
    return [
        span("cpu_op", "aten::linear", start_ms, third),
        span("cuda_runtime", "cudaLaunchKernel", start_ms, 0.1),
        span("cpu_op", "autograd::engine::evaluate_function: Mm", start_ms + third, third, tid=11),
        span("user_annotation", "Optimizer.step#SGD.step", start_ms + 2 * third, third),
    ]


def training(steps=5, load_ms=40, kernel_ms=60, loader=NO_WORKERS, first=1, reduce_ms=0):
    """Steps of 100 ms. Work that does not fit in one runs on while the next batch loads."""
    events = []
    for number in range(first, first + steps):
        start_ms = 100 * number
        events += [marker(number, start_ms, 100), *model(start_ms + load_ms, 100 - load_ms)]
        events.append(kernel(start_ms + load_ms, kernel_ms))
        if loader:
            events.append(span("user_annotation", loader, start_ms, load_ms))
        if reduce_ms:
            events.append(kernel(start_ms + 100 - reduce_ms, reduce_ms, "ncclDevKernel_AllReduce"))
    return events


def without(events, text):
    return [event for event in events if text not in event["name"]]


def write_trace(path, events, **header):
    path.write_text(json.dumps({"schemaVersion": 1, **header, "traceEvents": events}, indent=1))
    return path


def read(path):
    return read_timeline(path, measure.kind_of(path, path.name), path.name)


def judged(*paths):
    each = [read(path) for path in paths]
    evidence = JobEvidence(
        recording=Recording(trainers=[t for one in each for t in one.recording.trainers]),
        timelines=[timeline for one in each for timeline in one.timelines],
        gaps=[gap for one in each for gap in one.gaps],
    )
    return judge(evidence, "analyze")
