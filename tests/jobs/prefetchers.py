"""A loop with no DataLoader, fed in the way that the argument names, beside unrelated threads."""

import collections
import itertools
import multiprocessing
import multiprocessing.pool
import queue
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch


def read_sample(index):
    time.sleep(0.03)  # the read
    return [float(index)] * 4


def augment(index):
    end_s = time.thread_time() + 0.03
    while time.thread_time() < end_s:
        sum(range(20_000))
    return [float(index)] * 4


def report_metrics():
    while True:
        time.sleep(0.05)


def fill(put):
    for index in itertools.count():
        put(read_sample(index))


def from_queue(ready, worker):
    def produce():
        for index in itertools.count():
            ready.put(read_sample(index))

    worker(target=produce, daemon=True).start()
    while True:
        yield ready.get()


def from_pipe():
    mine, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=fill, args=(theirs.send,), daemon=True).start()
    while True:
        yield mine.recv()


def from_futures(pool, work, ahead=4):
    pending = collections.deque()
    for index in itertools.count():
        pending.append(pool.submit(work, index))
        if len(pending) > ahead:
            yield pending.popleft().result()


def through_loader(work):
    """A healthy DataLoader, whose batches a thread works on before it passes them on."""
    ready = queue.Queue(2)

    def produce():
        for index in torch.utils.data.DataLoader(range(10_000)):
            ready.put(work(index.item()))

    threading.Thread(target=produce, daemon=True).start()
    while True:
        yield ready.get()


FEEDS = {
    "queue": lambda: from_queue(queue.Queue(2), threading.Thread),
    "simple_queue": lambda: from_queue(queue.SimpleQueue(), threading.Thread),
    "process_queue": lambda: from_queue(multiprocessing.Queue(2), multiprocessing.Process),
    "pipe": from_pipe,
    "futures": lambda: from_futures(ThreadPoolExecutor(2), read_sample),
    "on_demand": lambda: from_futures(ThreadPoolExecutor(2), read_sample, ahead=0),
    "gil": lambda: from_futures(ThreadPoolExecutor(4), augment),
    "process_pool": lambda: from_futures(ProcessPoolExecutor(1), augment),
    "thread_pool": lambda: multiprocessing.pool.ThreadPool(2).imap(read_sample, range(10_000)),
    "after_loader": lambda: through_loader(read_sample),
}


class Net(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.006)
        return super().forward(batch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    threading.Thread(target=report_metrics, daemon=True).start()
    spare = ThreadPoolExecutor(8)
    list(spare.map(time.sleep, [0.01] * 8))
    model = Net(4, 1)
    for batch in FEEDS[sys.argv[1]]():
        model(torch.tensor(batch)).sum().backward()
