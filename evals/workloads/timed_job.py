"""A job with a 10 ms step, which runs a block of steps each time it is told to, and times it.

Its work lasts a set amount of the thread's own CPU time, so a step's length does not drift with
the machine's speed, while whatever a watcher adds or holds up still shows.

Arguments: the socket to be told on, milliseconds of work in the model and in the worker, the
number of idle threads, and "traceml" to add the lines that TraceML needs.
"""

import contextlib
import importlib
import itertools
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

_UNTIMED_STEPS = 4  # the prefetch queue fills between blocks
_TIMED_STEPS = 16
# The steps to leave out and to time, by the word that the job is told.
_BLOCKS = {b"+": (_UNTIMED_STEPS, _TIMED_STEPS), b"*": (1, 500)}
# Sweeping 16 MB empties the CPU's nearer caches, as a real model does.
_CHUNKS = itertools.cycle([torch.zeros(32_768) for _ in range(128)])


def work(ms: float) -> None:
    """Python and native code in turns."""
    deadline_s = time.thread_time() + ms / 1000
    while time.thread_time() < deadline_s:
        next(_CHUNKS).neg_()
        sum(range(1000))


class Batches(Dataset[torch.Tensor]):
    def __init__(self, ms: float) -> None:
        self.ms = ms

    def __getitem__(self, index: int) -> torch.Tensor:
        work(self.ms)
        return torch.ones(8, 16)


def make_step(ms: float, traced: bool) -> Callable[[torch.Tensor], None]:
    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trace: Any = contextlib.nullcontext
    if traced:
        traceml = importlib.import_module("traceml_ai")
        traceml.init(mode="auto")
        trace = traceml.trace_step

    def step(batch: torch.Tensor) -> None:
        with trace(model):
            optimizer.zero_grad()
            work(ms)
            model(batch).sum().backward()
            optimizer.step()

    return step


def main() -> None:
    path, model_ms, worker_ms, idle_threads, *rest = sys.argv[1:]
    for _ in range(int(idle_threads)):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    step = make_step(float(model_ms), "traceml" in rest)
    data = Batches(float(worker_ms))
    batches = iter(DataLoader(data, batch_size=None, sampler=range(10**9), num_workers=1))
    with socket.socket(socket.AF_UNIX) as coordinator:
        coordinator.connect(path)
        while block := _BLOCKS.get(coordinator.recv(1)):
            untimed, timed = block
            for number in range(untimed + timed):
                if number == untimed:
                    started_s = time.perf_counter()
                step(next(batches))
            coordinator.sendall(f"{(time.perf_counter() - started_s) / timed}".encode())


if __name__ == "__main__":
    main()
