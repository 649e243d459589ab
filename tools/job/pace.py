"""Turns a running job's totals into a series, and shares that with `stoker live` through a file."""

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stoker.tools.evidence.job import GpuEvidence, Pace
from stoker.tools.job.heartbeats import Heartbeat

_STATE_FILE = "watch.live"
_LEAST_GAP_S, _MOST_GAP_S = 1.0, 10.0
_KEPT_POINTS = 300
_KEPT_GPU_SAMPLES = 40


class Totals(NamedTuple):
    """One rank's steps so far."""

    steps: int
    seconds: float
    wait_share: float | None

    @property
    def wait_s(self) -> float:
        return self.seconds * (self.wait_share or 0)


class LiveState(msgspec.Struct, frozen=True):
    """What only the Stoker that launched a job can see, for a viewer on another machine."""

    pace: list[Pace]
    gpus: GpuEvidence


class PaceSeries:
    def __init__(self) -> None:
        self.points: deque[Pace] = deque(maxlen=_KEPT_POINTS)
        self._before: dict[Hashable, Totals] = {}

    def add(self, ranks: Mapping[Hashable, Totals]) -> Pace | None:
        """Adds and returns a point for the steps since the last call, if there were any."""
        points = []
        for rank, now in ranks.items():
            before = self._before.get(rank)
            if not before or now.steps < before.steps or now.seconds < before.seconds:
                before = Totals(0, 0, 0)  # it is new, or has turned to another loader
            steps, seconds = now.steps - before.steps, now.seconds - before.seconds
            if steps and seconds:
                self._before[rank] = now
                share = min(max((now.wait_s - before.wait_s) / seconds, 0), 1)
                points.append(
                    Pace(
                        unix_s=time.time(),
                        step=now.steps,
                        step_ms=1000 * seconds / steps,
                        input_wait_share=None if now.wait_share is None else share,
                    )
                )
        point = max(points, key=lambda each: each.input_wait_share or 0, default=None)
        self.points.extend([point] if point else [])
        return point


def read_published(folder: Path) -> LiveState | None:
    try:
        return msgspec.json.decode((folder / _STATE_FILE).read_bytes(), type=LiveState)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


class PaceRecorder:
    """Makes a point from the heartbeats now and then, and publishes the series in `folder`."""

    def __init__(self, folder: Path, on_point: Callable[[Pace], None]) -> None:
        self.heartbeats: Sequence[Heartbeat] = ()
        self._folder, self._on_point, self._series = folder, on_point, PaceSeries()
        self._started_s = self._due_s = time.monotonic()

    def record_if_due(self, gpus: GpuEvidence) -> None:
        if (now_s := time.monotonic()) < self._due_s:
            return
        self._due_s = now_s + min(max((now_s - self._started_s) / 100, _LEAST_GAP_S), _MOST_GAP_S)
        self.record()
        recent = [replace(each, samples=each.samples[-_KEPT_GPU_SAMPLES:]) for each in gpus.devices]
        state = LiveState(list(self._series.points), replace(gpus, devices=recent))
        with suppress(OSError, UnicodeError):
            (self._folder / "live.partial").write_bytes(msgspec.json.encode(state))
            os.replace(self._folder / "live.partial", self._folder / _STATE_FILE)

    def record(self) -> None:
        training = [each for each in self.heartbeats if each.trains] or self.heartbeats
        totals: dict[Hashable, Totals] = {
            (each.host, each.pid): Totals(each.steps, each.seconds, each.wait_share)
            for each in training
        }
        if point := self._series.add(totals):
            self._on_point(point)
