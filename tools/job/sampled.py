"""Turns stacks that were sampled from outside into the records that the probe would write."""

import linecache
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from stoker.tools.evidence.job import Recording
from stoker.tools.evidence.processes import (
    UNNAMED_DATASET,
    CpuLimits,
    CpuUse,
    Feeders,
    Fetches,
    Ledger,
    LoaderRecord,
    LoaderSettings,
    ThreadPool,
    TrainerRecord,
    WorkerRecord,
)
from stoker.tools.evidence.stacks import (
    Frame,
    FrameNumbers,
    Sample,
    Stack,
    inside_fetch,
    runs_before,
)
from stoker.tools.probe.redaction import redact
from stoker.tools.probe.stacks import is_users

# Samples of each stack, for each process ID and thread.
StackCounts = dict[tuple[int, str], Counter[Stack]]
# Unix time, then seconds of thread CPU, process CPU and run-queue delay.
CpuReading = tuple[float, float, float, float]
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/")
MAIN_THREAD = "main"
# Loaders whose threads run in their own files, by the names that their adapters give them.
_PIPELINES = {"grain": "/grain/_src/", "torchdata.nodes": "/torchdata/nodes/", "spdl": "/spdl/"}
_TAKING = (("/queue.py", "get"), ("/concurrent/futures/_base.py", "result"))


@dataclass
class ObservedProcess:
    """What the operating system says of one process."""

    host: str
    ancestors: list[int]
    rank: int | None
    world_size: int
    uses_cuda: bool
    cpu_limits: CpuLimits
    first: CpuReading
    last: CpuReading
    imports_kafka: bool = False
    imports_jax: bool = False

    @property
    def used(self) -> CpuUse:
        wall_s, thread_s, process_s, queued_s = map(float.__sub__, self.last, self.first)
        return CpuUse(wall_s=wall_s, thread_s=thread_s, process_s=process_s, queued_s=queued_s)


class _Thread:
    def __init__(
        self, pid: int, seen: ObservedProcess, counts: Counter[Stack], running: Counter[Stack]
    ) -> None:
        self.pid = pid
        self.seen = seen
        self.counts = counts
        self.frames: dict[Frame, int] = {}
        self._running = running
        self._sample_s = max(seen.used.wall_s, 0.1) / counts.total()

    def has(self, *files: str, function: str = "") -> bool:
        return any(_has(stack, file, function) for stack in self.counts for file in files)

    def numbers(self, stack: Stack) -> FrameNumbers:
        return tuple(self.frames.setdefault(frame, len(self.frames)) for frame in stack)

    def sample(self, phase: str, stack: Stack) -> Sample:
        count = self.counts[stack]
        # The two recordings sample at different moments, so compare them only roughly.
        running = count if self._running[stack] > count / 2 or count < 4 else self._running[stack]
        return Sample(
            phase, self.numbers(stack), running * self._sample_s, (count - running) * self._sample_s
        )

    def fetch_samples(self) -> list[Sample]:
        return [self.sample("fetch", stack) for stack in self.counts if inside_fetch(stack)]

    def fetches(self) -> Fetches:
        samples = self.fetch_samples()
        wall_s = sum(sample.running_s + sample.blocked_s for sample in samples)
        used = self.seen.used
        wanted_s = used.thread_s + (used.queued_s or 0)
        share = min(sum(sample.running_s for sample in samples) / (wanted_s or 1), 1)
        cpu = CpuUse(
            wall_s=wall_s,
            thread_s=share * used.thread_s,
            process_s=share * used.process_s,
            queued_s=share * (used.queued_s or 0),
        )
        return Fetches(seconds=wall_s, cpu=cpu)

    @property
    def still_s(self) -> float:
        used = self.seen.used
        return used.wall_s if len(self.counts) == 1 and used.thread_s < 0.002 * used.wall_s else 0

    @property
    def usual_stack(self) -> Stack:
        return self.counts.most_common(1)[0][0]


def as_recording(
    everything: StackCounts,
    running: StackCounts,
    observed: dict[int, ObservedProcess],
    window_unix_s: tuple[float, float],
) -> Recording:
    threads = [
        _Thread(pid, observed[pid], counts, running.get((pid, thread), Counter()))
        for (pid, thread), counts in everything.items()
        if pid in observed
    ]
    names = [name for pid, name in everything if pid in observed]
    mains = [thread for thread, name in zip(threads, names, strict=True) if name == MAIN_THREAD]
    workers = [thread for thread in threads if thread.has("/worker.py", function="_worker_loop")]
    candidates = [
        thread
        for thread in threads
        if all(thread.pid != worker.pid for worker in workers)
        and thread.has("/torch/autograd/", "/torch/nn/", "/dataloader.py")
    ]
    candidates += [main for main in mains if main not in workers and _runs_jax(main, threads)]
    trainers = {thread.pid: thread for thread in sorted(candidates, key=_trainer_likelihood)}
    return Recording(
        trainers=[
            _trainer(
                thread,
                [w for w in workers if thread.pid in w.seen.ancestors],
                [t for t in threads if t.pid == thread.pid and t is not thread],
                window_unix_s,
            )
            for thread in trainers.values()
        ],
        workers=[_worker(thread, number) for number, thread in enumerate(workers)],
    )


def _runs_jax(main: _Thread, threads: list[_Thread]) -> bool:
    """Return whether a JAX loop shows. Its compiled steps leave no frames to know it by."""
    if not main.seen.imports_jax:
        return False
    has_loader = _pipeline_of([thread for thread in threads if thread.pid == main.pid])
    return bool(has_loader) or any(_takes(s) or _awaits_jax(s) for s in main.counts)


def _pipeline_of(threads: list[_Thread]) -> str | None:
    found = (name for name, files in _PIPELINES.items() if any(t.has(files) for t in threads))
    return next(found, None)


def _takes(stack: Stack) -> bool:
    return any(_has(stack, *call) for call in _TAKING)


def _awaits_jax(stack: Stack) -> bool:
    return bool(stack) and (_has(stack, "/jax/_src/") or "block_until_ready" in stack[-1].source)


def _feeders(thread: _Thread, others: list[_Thread], library: str | None) -> list[Feeders]:
    """Return the threads that run in the loader's files. No link can be seen from outside."""
    pools: dict[str, list[Sample]] = defaultdict(list)
    for other in others:
        if library and other.has(_PIPELINES[library], "/concurrent/futures/thread.py"):
            other.frames = thread.frames  # their stacks go into the same record
            own = (f.function for f in other.usual_stack if not f.file.endswith("/threading.py"))
            name = next(own, "")
            pools["executor" if name == "_worker" else name] += [
                other.sample("ahead", stack) for stack in other.counts
            ]
    found = [ThreadPool(name=name, samples=samples) for name, samples in pools.items()]
    return [Feeders(seconds={"ahead": thread.seen.used.wall_s}, pools=found)] if found else []


def _trainer_likelihood(thread: _Thread) -> tuple[bool, bool]:
    """Rank a thread as the training thread. On a GPU, autograd's threads call backward too."""
    is_autograds = all("/torch/" in stack[0].file for stack in thread.counts if stack)
    return not is_autograds, any(map(_is_backward, thread.counts))


def _worker(thread: _Thread, number: int) -> WorkerRecord:
    return WorkerRecord(
        host=thread.seen.host,
        pid=thread.pid,
        worker_id=number,
        forked=thread.has("/popen_fork.py"),
        fetches=thread.fetches(),
        samples=thread.fetch_samples(),
        stack=thread.numbers(thread.usual_stack),
        still_s=thread.still_s,
        frames=list(thread.frames),
    )


def _trainer(
    thread: _Thread,
    workers: list[_Thread],
    others: list[_Thread],
    window_unix_s: tuple[float, float],
) -> TrainerRecord:
    seen = thread.seen
    backward_at = next((s for s, _ in thread.counts.most_common() if _is_backward(s)), ())
    has_loader = bool(workers) or thread.has("/dataloader.py")
    library = None if has_loader else _pipeline_of([thread, *others])
    is_jax = seen.imports_jax and not backward_at
    loop_depth = None
    if is_jax and not (has_loader or library):
        backward_at = next((s for s, _ in thread.counts.most_common() if _awaits_jax(s)), ())
        loop_depth = _loop_depth(backward_at, thread) if backward_at else None
    samples = []
    for stack in thread.counts:
        phase = _phase(stack, backward_at, has_loader or bool(library), bool(workers))
        is_drawing = _has(stack, _PIPELINES[library]) if library else is_jax and _takes(stack)
        sample = thread.sample("wait" if is_drawing else phase, stack)
        if sample.phase == "backward" and seen.world_size > 1 and not seen.uses_cuda:
            # On CPUs, a backward pass that is not running waits for other ranks.
            samples.append(Sample("reduce", sample.stack, 0, sample.blocked_s))
            sample = Sample("backward", sample.stack, sample.running_s, 0)
        samples.append(sample)
    seconds: dict[str, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.phase] += sample.running_s + sample.blocked_s
    busy = [worker for worker in workers if worker.fetches().seconds] or workers
    loader = _loader([thread, *busy], busy) if has_loader or library else None
    ledger = Ledger(
        loader=replace(loader, recorded_library=library) if loader and library else loader,
        feeders=_feeders(thread, others, library),
        loop_depth=loop_depth,
        backwards=int(bool(backward_at)),
        steps=None,
        seconds=seconds,
        samples=samples,
        window_unix_s=window_unix_s,
        backward_at=thread.numbers(backward_at),
        fetches=thread.fetches(),
        worker_pids=[worker.pid for worker in busy],
    )
    usual = thread.usual_stack
    return TrainerRecord(
        host=seen.host,
        pid=thread.pid,
        rank=seen.rank,
        world_size=seen.world_size,
        framework="jax" if is_jax else "torch",
        uses_cuda=seen.uses_cuda,
        imports_kafka=any(each.seen.imports_kafka for each in (thread, *workers)),
        cpu_limits=seen.cpu_limits,
        cpu=seen.used,
        activity=activity_at(usual),
        # It can't be known, and this reading excuses the most.
        starting_pass=True,
        silent_s=seen.used.wall_s if thread.counts[usual] > 0.98 * thread.counts.total() else 0,
        still_s=thread.still_s,
        stack=thread.numbers(usual),
        ledgers=[ledger],
        frames=list(thread.frames),
    )


def _loop_depth(step: Stack, thread: _Thread) -> int:
    """Return how many of a step's frames lead to the loop: the first that is seen on two lines."""
    for depth in range(1, len(step)):
        if any(
            s[: depth - 1] == step[: depth - 1] and s[:depth] != step[:depth] for s in thread.counts
        ):
            return depth
    return 1


def _loader(threads: list[_Thread], workers: list[_Thread]) -> LoaderRecord:
    lines = " ".join(f[0].source for t in threads for s in t.counts if (f := inside_fetch(s)))
    at_once = [
        sum(
            other.seen.first[0] <= worker.seen.last[0] <= other.seen.last[0] + 0.1
            for other in workers
        )
        for worker in workers
    ]
    return LoaderRecord(
        dataset=UNNAMED_DATASET,
        iterable=True if "dataset_iter" in lines else False if "self.dataset" in lines else None,
        settings=LoaderSettings(num_workers=max(at_once, default=0)),
    )


def _phase(stack: Stack, backward_at: Stack, has_loader: bool, has_workers: bool) -> str:
    if _has(stack, "/dataloader.py"):
        at_end = any(_has(stack, "/dataloader.py", f) for f in ("__iter__", "_shutdown_workers"))
        return "restart" if has_workers and at_end else "wait"
    if _is_backward(stack):
        return "backward"
    if _has(stack, "/torch/optim/") and not _has(stack, "/torch/nn/modules/"):
        return "update"
    return "forward" if not has_loader or runs_before(stack, backward_at) else "between"


def _is_backward(stack: Stack) -> bool:
    return _has(stack, "/torch/autograd/__init__.py", "backward")


def _has(stack: Stack, file: str, function: str = "") -> bool:
    return any(not f.is_users and file in f.file and function in ("", f.function) for f in stack)


def outside_frame(file: str, line: int, name: str, cwd: str) -> Frame:
    """Return a frame of another process. `name` may be qualified, as py-spy gives it."""
    path = file if file.startswith("<") else os.path.normpath(os.path.join(cwd, file))
    users = is_users(path) and not _ANY_STANDARD_LIBRARY.search(path)
    source = redact(linecache.getline(path, line).strip()[:2000])[:200]
    return Frame(path, line, name.rpartition(".")[2], users, source, name)


def activity_at(stack: Sequence[Frame]) -> Literal["waiting", "backward", "running"]:
    files = " ".join(frame.file for frame in stack if not frame.is_users)
    if "/dataloader.py" in files or "/data/ops/iterator_ops.py" in files:
        return "waiting"
    return "backward" if "/torch/autograd/" in files else "running"
