"""What the workloads share: a model, a loop that times its own waits, and work of a set length."""

import atexit
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

FEATURES = 256
RECORDED_SAMPLES = 2000


class Rows(Dataset[Any]):
    def __init__(self, count: int = 100_000) -> None:
        self.count = count
        self.table = torch.randn(1009, FEATURES)
        self.table[:, 0] = torch.linspace(-1, 1, 1009)  # tells which row a sample is

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.table[index % len(self.table)], index % 10


class Model(nn.Module):
    """`rounds` sets its cost: each takes about 1 ms on one core, backward included.

    Receiving a worker's batch takes up to 5 ms on some virtual machines, so a job that has workers
    and must not wait needs 80 rounds or more.
    """

    def __init__(self, rounds: int = 10) -> None:
        super().__init__()
        torch.set_num_threads(1)
        self.rounds = rounds
        self.hidden = nn.Linear(FEATURES, FEATURES)
        self.head = nn.Linear(FEATURES, 10)

    def forward(self, rows: torch.Tensor) -> Any:
        copies = 128 // len(rows) or 1
        state = rows.repeat(copies, 1)
        for _ in range(self.rounds):
            state = torch.tanh(self.hidden(state))
        return self.head(state[: len(rows)])


def python_turns(ms: float) -> int:
    """How many turns of a plain Python loop take this long here."""
    started_s, total = time.thread_time(), 0
    for turn in range(200_000):
        total += turn * turn
    return int(200_000 * ms / 1000 / (time.thread_time() - started_s))


def epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def join_ranks(model: nn.Module) -> nn.Module:
    dist.init_process_group("gloo")
    atexit.register(time.sleep, 0.5)  # Gloo aborts a rank that ends before its threads are done
    return nn.parallel.DistributedDataParallel(model)


def descend(model: nn.Module) -> None:
    """Plain SGD. torch.optim would double each workload's start-up, by importing the compiler."""
    for weight in model.parameters():
        if weight.grad is not None:
            weight.data.add_(weight.grad, alpha=-0.01)


def train(
    batches: Iterable[Any],
    model: nn.Module | None = None,
    steps: int = 100,
    after_step: Callable[[int, torch.Tensor], None] | None = None,
) -> None:
    """With WORKLOAD_SECONDS set it trains that long, times the last 75%, and lists its samples."""
    model = model or Model()
    limit_s = float(os.environ.get("WORKLOAD_SECONDS", 0))
    waited_s, host_s, first_step = 0.0, 0.0, 3
    samples: list[float] = []
    began_s = started_s = asked_s = time.perf_counter()
    for step, (rows, labels) in enumerate(itertools.islice(batches, None if limit_s else steps)):
        waited_s += time.perf_counter() - asked_s
        loss = nn.functional.cross_entropy(model(rows), labels)
        model.zero_grad()
        torch.autograd.backward(loss)
        descend(model)
        if limit_s and len(samples) < RECORDED_SAMPLES:
            samples += rows[:, 0].tolist()
        trained_s = time.perf_counter()
        if after_step:
            after_step(step, loss)
        asked_s = time.perf_counter()
        host_s += asked_s - trained_s
        began_s = began_s if step else asked_s
        if step == 3 or asked_s < began_s + limit_s / 4:
            waited_s, host_s, started_s, first_step = 0, 0, asked_s, step
        if limit_s and asked_s > began_s + limit_s:
            break
    seconds = asked_s - started_s
    step_ms = 1000 * seconds / (step - first_step)
    shares = {"wait_share": waited_s / seconds, "host_share": host_s / seconds}
    print(json.dumps({**shares, "step_ms": step_ms, "samples": samples}))
