"""TensorFlow profiles, as the spans that every timeline is measured by."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from stoker.tools.errors import StokerError
from stoker.tools.readers.timelines import roles
from stoker.tools.readers.timelines.kineto import rank_in_name
from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import Intervals, Process, SpanTable, TensorFlow, Times
from stoker.tools.readers.timelines.xspace import Events, Line, Plane, Stages, covered, open_space

# Whichever thread waits for a batch, the step waits with it, so such spans go on this track.
_TRAINING = 0
_PIPELINE_THREAD = re.compile(r"tf_data_(?!iterator_get_next)")
_GPU_THREAD = re.compile(r"GPU_Event_Manager|gpu_private")
_GRAPH_OPERATION = re.compile(r"[^\s:]+:(\w+)")
_CALL = re.compile(r"Eager(?:Local|Remote)Execute: (.+)|(SessionRun|PjitFunction\(.*)")
_DRAW = re.compile(r"IteratorGetNext\w*Op::DoCompute")
_DRAW_OPERATION = re.compile(r"IteratorGetNext|MakeIterator|MultiDeviceIteratorInit")
_NO_WORK = re.compile(r"Iterator|RemoteCall|_Recv|_Send")
_COPY_BYTES = re.compile(r"size:(\d{1,15})\b")
_MAX_COMPLAINTS = 3


class _Reader:
    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self.table = SpanTable()
        self.stages = Stages()
        self.threads = [_TRAINING]
        # Each request for a batch: when it began, and of which iterator.
        self.draws: list[tuple[int, str]] = []
        self.traced: Counter[str] = Counter()
        self.uses_device = False
        self.device_names: dict[int, str] = {}

    def read(self, plane: Plane) -> None:
        if gpu := re.match(r"/device:GPU:(\d{1,4})", plane.name):
            if name := plane.stats(plane.message).get("gpu_device_name"):
                self.device_names[int(gpu[1])] = name
            # Its other lines sum up these.
            for line in (line for line in plane.lines() if line.name.startswith("Stream")):
                self._read_stream(plane, line, int(gpu[1]))
        elif plane.name.startswith("/device:TPU"):
            self.uses_device = True
        elif plane.name.startswith("/host:CPU"):
            for line in plane.lines():
                self._read_thread(plane, line)

    def _add(self, role: Role, name: str, track: int, events: Events, sizes: ArrayLike = 0) -> None:
        labels = np.full(len(events.rows), self.table.number(role, name, track), np.int32)
        self.table.add(labels, events.starts, events.ends, np.full(len(labels), sizes, np.int64))

    def _read_stream(self, plane: Plane, line: Line, device: int) -> None:
        self._tick()
        for events in line.by_name:
            if (name := events.name).startswith("Memcpy"):
                stats = (plane.stats(line.messages[row]) for row in events.rows)
                found = (_COPY_BYTES.search(each.get("memcpy_details", "")) for each in stats)
                sizes = [int(size[1]) if size else 0 for size in found]
                self._add(roles.copy_role(name), name, device, events, sizes)
            else:
                role = Role.MEMSET if name.startswith("Memset") else roles.kernel_role(name)
                self._add(role, name, device, events)

    def _read_thread(self, plane: Plane, line: Line) -> None:
        self._tick()
        self.uses_device |= bool(_GPU_THREAD.search(line.name))
        in_python = []
        for events in line.by_name:
            found = _GRAPH_OPERATION.fullmatch(events.name)
            if events.name.startswith("Iterator::"):
                self.stages.add_stage(events, plane.stats(line.messages[events.rows[-1]]))
            elif found and not _NO_WORK.search(found[1]):
                self.stages.add_operation(found[1], events)
                if "PyFunc" in found[1]:
                    in_python.append(events)
        if not _PIPELINE_THREAD.search(line.name):
            self._read_training_thread(plane, line, covered(in_python))

    def _read_training_thread(self, plane: Plane, line: Line, in_python: Intervals) -> None:
        self.threads.append(track := len(self.threads))
        drawing = []
        for events in line.by_name:
            # A Python generator may draw from a data set of its own.
            kept = ~in_python.holds(events.starts) | ("PyFunc" in events.name)
            events = Events(events.name, *(column[kept] for column in events[1:]))
            if not len(events.rows):
                continue
            stats = plane.stats(line.messages[events.rows[0]])
            if _DRAW.fullmatch(events.name):
                self._add(Role.LOADER, events.name, _TRAINING, events)
                drawing.append(events)
            elif "step_num" in stats:
                self._add_steps(plane, line, events)
            elif "tf_function_call" in stats:
                self._add(Role.OPERATOR, f"tf.function {events.name}", track, events)
                calls = (plane.stats(line.messages[n]).get("tf_function_call") for n in events.rows)
                self.traced[events.name] += sum(str(call).startswith("traced") for call in calls)
            elif found := _CALL.fullmatch(events.name) or _GRAPH_OPERATION.fullmatch(events.name):
                self._add_operation(found[found.lastindex or 0], track, events)
        self.draws += _draws(plane, line, covered(drawing))

    def _add_steps(self, plane: Plane, line: Line, events: Events) -> None:
        numbers = (plane.stats(line.messages[row]).get("step_num") for row in events.rows)
        labels = [self.table.number(Role.STEP, f"{events.name} {n}", _TRAINING) for n in numbers]
        nothing = np.zeros(len(labels), np.int64)
        self.table.add(np.array(labels, np.int32), events.starts, events.ends, nothing)

    def _add_operation(self, name: str, track: int, events: Events) -> None:
        # JAX returns before its work is done, and the host's lines do not show when that is.
        self.uses_device |= name.startswith("PjitFunction")
        if _DRAW_OPERATION.match(name):
            self._add(Role.LOADER, name, _TRAINING, events)
        else:
            self._add(Role.OPERATOR, name, track, events)


def _draws(plane: Plane, line: Line, drawing: Intervals) -> Iterator[tuple[int, str]]:
    for events in line.by_name:
        if re.fullmatch(r"Iterator::\w+", events.name):
            inside = drawing.holds(events.starts)
            calls = np.searchsorted(drawing.starts, events.starts[inside], "right") - 1
            for row, start in zip(events.rows[inside], drawing.starts[calls].tolist(), strict=True):
                yield start, plane.stats(line.messages[row]).get("id", "")


def _batch_starts(draws: list[tuple[int, str]]) -> Times:
    """Returns when steps start: as any replica's iterator is drawn from again."""
    starts: list[int] = []
    drawn: set[str] = set()
    for start, iterator in sorted(draws):
        if iterator in drawn or not starts:
            starts.append(start)
            drawn.clear()
        drawn.add(iterator)
    return np.array(starts, np.int64)


def read_process(path: Path, name: str, tick: Callable[[], None]) -> Process:
    reader, started_ns = _Reader(tick), ""
    with open_space(path, name) as space:
        for plane in space.planes:
            reader.read(plane)
            started_ns = plane.stats(plane.message).get("profile_start_time", started_ns)
    spans = reader.table.finish()
    if not len(spans.of(Role.LOADER, Role.OPERATOR, *roles.ON_DEVICE)):
        raise StokerError(
            f"{name} is a TensorFlow profile with no operations in it. Start the profiler once "
            "training is under way, and stop it some steps later."
        )
    gaps = [f"The profiler reported: {text[:300]}" for text in space.complaints[:_MAX_COMPLAINTS]]
    gaps += [
        f"The tf.function {function[:100]} was traced in {count} of its calls. That is warm-up, or "
        "else new shapes or Python arguments, and counts as the model's work."
        for function, count in (+reader.traced).most_common(1)
    ]
    batch_starts, marked = _batch_starts(reader.draws), len(spans.of(Role.STEP).outermost())
    if marked and len(batch_starts) >= 2 * marked:
        gaps.append(f"Each marked step holds about {len(batch_starts) / marked:.0f} batches.")
    return Process(
        source=name,
        spans=spans,
        host=space.host or os.path.basename(name).partition(".xplane")[0],
        rank=rank_in_name(name),
        origin_s=int(started_ns) / 1e9 if re.fullmatch("[0-9]{1,19}", started_ns) else 0,
        device_names=reader.device_names,
        gaps=gaps,
        tensorflow=TensorFlow(
            threads=reader.threads,
            batch_starts=batch_starts,
            uses_device=reader.uses_device or any("cupti" in c.lower() for c in space.complaints),
            blame=reader.stages.blame,
        ),
    )
