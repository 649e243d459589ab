"""Reads py-spy's dumps, and its samples in the raw and speedscope formats."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from stoker.tools.evidence.job import JobEvidence
from stoker.tools.evidence.readings import CodeLine, Cost, Profile, Readings, StepTimes, ThreadDump
from stoker.tools.evidence.stacks import Frame, Stack
from stoker.tools.readers import frames
from stoker.tools.readers.content import Document
from stoker.tools.readers.formats import (
    WHOLE_FILE,
    costliest,
    doubt_about_rest,
    evidence_of,
    reads,
    timed_steps,
)
from stoker.tools.readers.frames import frame_of

MAX_THREADS = 256
_MAX_FRAMES = 128

_PROCESS = re.compile(r"Process (\d{1,9}): ")
_THREAD = re.compile(r'Thread (\d{1,18}|0x[\dA-Fa-f]{1,16}) \([a-z+ ]{1,20}\)(?:: "(.{0,100})")?')
_DUMPED_FRAME = re.compile(r"(\S{1,200}) \(([^()]{1,500}):(\d{1,9})\)")

_RAW_FRAME = re.compile(r"(\S{1,200}) \(([^()]{1,500}?)(?::(\d{1,9}))?\)")

_Index = Annotated[int, Meta(ge=0, le=2**31)]
_UNITS_S = {"seconds": 1, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}

# With fewer, a share of 15% is uncertain by more than a quarter of itself.
MIN_SAMPLES = 100
_BLOCKED = re.compile(r"(^|/)(threading|selectors|connection)\.py:(wait|select|_recv)$")


@reads("pyspy_dump", strength=30)
def read_pyspy_dump(document: Document) -> JobEvidence | None:
    """Reads `py-spy dump`: where each thread stood at one instant."""
    if not _THREAD.search(document.text):
        return None
    pid = 0
    threads: list[tuple[int, str, list[Frame]]] = []
    for line in document.lines:
        if process := _PROCESS.match(line):
            pid = int(process[1])
        elif thread := _THREAD.search(line):
            own_number = int(thread[1]) if thread[1].isdigit() else 0
            threads.append((pid or own_number, thread[2] or "unnamed thread", []))
        elif threads and (frame := _DUMPED_FRAME.fullmatch(line)):
            threads[-1][2].append(frames.frame_of(frame[2], int(frame[3]), frame[1]))
    dumps = [_dump(document.name, *thread) for thread in threads if thread[2]]
    if not dumps:
        raise document.fault("is a py-spy dump without frames: it is cut off")
    gaps = [f"Only the first {MAX_THREADS} threads of {document.name} are kept."]
    return evidence_of(Readings(dumps=dumps[:MAX_THREADS]), gaps * (len(dumps) > MAX_THREADS))


def _dump(source: str, pid: int, name: str, innermost_first: list[Frame]) -> ThreadDump:
    stack = tuple(reversed(innermost_first[:_MAX_FRAMES]))
    # A forked worker's outer frames are its parent's.
    start = next((n for n, frame in enumerate(stack) if frame.function == "_worker_loop"), 0)
    stack = stack[start:]
    return ThreadDump(
        source=source,
        pid=pid,
        thread="a worker" if stack[0].function == "_worker_loop" else name,
        frames=list(map(frames.code_line, stack)),
        users_line=frames.users_line(stack),
        in_loader=any(map(frames.is_next_batch, stack)),
    )


@reads("pyspy_raw", strength=60, is_series=True)
def read_pyspy_raw(document: Document) -> JobEvidence | None:
    """Reads `py-spy record --format raw`: a line for each stack, ending in its count."""
    if not re.search(r"\.py:\d+\);\S+ \(", document.text):
        return None
    if "<svg" in document.text[:2000]:
        raise document.fault("is a flame graph. Record with `py-spy record --format speedscope`")
    threads: dict[tuple[str, ...], Counter[Stack]] = {}
    # Whole lines, as a deep stack is longer than any other reader's.
    for line in document.text.split("\n"):
        text, _, count = line.strip().rpartition(" ")
        if re.fullmatch(r"[1-9][0-9]{0,11}", count) and text.endswith(")"):
            parts = text.split(";")
            owners = tuple(part for part in parts if part.startswith(("process ", "thread (")))
            found = filter(None, map(_RAW_FRAME.fullmatch, parts[len(owners) :]))
            stack = tuple(frame_of(each[2], int(each[3] or 0), each[1]) for each in found)
            # Where threads are not named, each is known by the function that it began in.
            key = (*owners, *(frame.function for frame in stack[:1]))
            threads.setdefault(key, Counter())[stack] += int(count)
    if not threads:
        return None
    return sampled_evidence(document.name, "py-spy, innermost functions", [*threads.values()], None)


class _Frame(Struct):
    name: str
    file: str | None = None
    line: _Index | None = None


class _Shared(Struct):
    frames: list[_Frame]


class _Thread(Struct):
    samples: list[tuple[_Index, ...]]
    unit: str = "none"
    weights: list[Annotated[float, Meta(ge=0, le=1e15)]] = []


class _Speedscope(Struct):
    profiles: list[_Thread]
    shared: _Shared


@reads("pyspy_speedscope", strength=WHOLE_FILE)
def read_pyspy_speedscope(document: Document) -> JobEvidence | None:
    """Reads `py-spy record --format speedscope`."""
    if "speedscope.app" not in document.text or '"$schema"' not in document.text:
        return None
    try:
        value = next(document.json_objects("a speedscope profile"), None)
        recorded = msgspec.convert(value, _Speedscope, strict=False)
    except msgspec.ValidationError as error:
        raise document.fault(
            f"is not a speedscope profile as py-spy writes it ({error})"
        ) from error
    frames = [frame_of(f.file or "<>", f.line or 0, f.name) for f in recorded.shared.frames]
    threads: list[Counter[Stack]] = []
    for thread in recorded.profiles:
        threads.append(Counter())
        for numbers, count in Counter(thread.samples).items():
            if max(numbers, default=-1) >= len(frames):
                raise document.fault("is damaged: its samples refer to frames that it lacks")
            threads[-1][tuple(frames[number] for number in numbers)] += count
    if not any(threads):
        raise document.fault("is a speedscope profile without samples")
    # py-spy gives every sample the same weight.
    weights_s = {w * _UNITS_S.get(t.unit, 0) for t in recorded.profiles for w in set(t.weights)}
    if len(weights_s) > 1:
        raise document.fault("has samples of unequal weight, so py-spy did not write it")
    sample_s = max(weights_s, default=0) or None
    return sampled_evidence(document.name, "py-spy, innermost functions", threads, sample_s)


def sampled_evidence(
    source: str, title: str, threads: Sequence[Counter[Stack]], sample_s: float | None
) -> JobEvidence:
    everything: Counter[Stack] = Counter()
    leaves: Counter[str] = Counter()
    for thread in threads:
        everything.update(thread)
    for stack, count in everything.items():
        leaves[stack[-1].function if stack else "(no Python frame)"] += count
    profile = Profile(
        source=source,
        title=title,
        samples=everything.total(),
        total_s=sample_s and sample_s * everything.total(),
        costs=costliest(
            Cost(name=name, calls=count, total_s=sample_s and sample_s * count)
            for name, count in leaves.most_common()
        ),
    )
    readings = Readings(profiles=[profile])
    # Of several ranks, the one that waits most.
    trainers = [(_phases(loop), loop) for thread in threads if (loop := _training_loop(thread))]
    if not trainers:
        return evidence_of(readings, [f"No sample in {source} is in a PyTorch training loop."])
    phases, loop = max(trainers, key=lambda pair: pair[0]["wait"] / pair[1].total())
    if loop.total() < MIN_SAMPLES:
        gap = f"{source} has {loop.total()} samples of training, and a verdict needs {MIN_SAMPLES}."
        return evidence_of(readings, [gap])
    without_workers = any(map(_in_fetch, loop))
    doubt = doubt_about_rest(loop.total(), phases)
    if not _has_idle_samples(everything):
        doubt = "time spent blocked may be missing, as it is without py-spy's --idle"
        if not without_workers:
            gap = f"{source} has no waiting threads, so a wait for workers would not show."
            return evidence_of(readings, [f"{gap} Record with py-spy's --idle --subprocesses."])
    line, share = _batch_code(everything)
    times = StepTimes(
        source=source,
        without_workers=without_workers,
        batch_code=line,
        batch_code_share=share,
        doubt=doubt,
    )
    unit_s = sample_s or 1
    phases_s = {phase: count * unit_s for phase, count in phases.items()}
    return timed_steps(times, None, loop.total() * unit_s, phases_s, readings)


def _training_loop(thread: Counter[Stack]) -> Counter[Stack]:
    """Returns a thread's samples under the innermost function that all of training is under."""
    steps = [stack for stack in thread if _phase(stack) and not _in_worker(stack)]
    if not {"wait", "backward"} & set(map(_phase, steps)):
        return Counter()
    callers = [
        [(frame.file, frame.function) for frame in stack[: _phase_depth(stack)]] for stack in steps
    ]
    shared = next(
        (n for n, names in enumerate(zip(*callers, strict=False)) if len(set(names)) > 1),
        min(map(len, callers)),
    )
    return Counter(
        {
            stack: count
            for stack, count in thread.items()
            if [(frame.file, frame.function) for frame in stack[:shared]] == callers[0][:shared]
            and not _in_worker(stack)
            and not any(frame.function == "_find_and_load" for frame in stack)
        }
    )


def _phase_depth(stack: Stack) -> int:
    return next(depth for depth, frame in enumerate(stack) if frames.phase_of(frame))


def _phase(stack: Stack) -> str | None:
    """Returns a stack's phase by precedence, as a data set or an optimizer may call modules."""
    seen = set(map(frames.phase_of, stack))
    return next((p for p in ("wait", "saving", "backward", "forward", "update") if p in seen), None)


def _phases(loop: Counter[Stack]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for stack, count in loop.items():
        if phase := _phase(stack):
            counts[phase] += count
    return counts


def _in_worker(stack: Stack) -> bool:
    return any(frame.function == "_worker_loop" for frame in stack)


def _in_fetch(stack: Stack) -> bool:
    return any(map(frames.is_fetch, stack))


def _has_idle_samples(samples: Counter[Stack]) -> bool:
    """Returns whether enough samples are of waiting threads to show that --idle was given."""
    waiting = sum(
        count
        for stack, count in samples.items()
        if stack and _BLOCKED.search(f"{stack[-1].file}:{stack[-1].function}")
    )
    return waiting >= 0.1 * samples.total()


def _batch_code(samples: Counter[Stack]) -> tuple[CodeLine | None, float | None]:
    lines: Counter[CodeLine | None] = Counter()
    for stack, count in samples.items():
        if _in_fetch(stack):
            depth = max(n for n, frame in enumerate(stack) if frames.is_fetch(frame))
            lines[frames.users_line(stack[depth:])] += count
    line, count = next(iter(lines.most_common(1)), (None, 0))
    return (line, count / lines.total()) if line else (None, None)
