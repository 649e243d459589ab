"""Samples the threads that feed a wait. A job that does not wait pays nothing for this."""

from __future__ import annotations

import linecache
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from . import links, stacks
from .facts import scheduler_times_s
from .sampler import sleep_state

_MAX_SITES = 8
_MAX_POOLS = 32
_THREADS_A_SAMPLE = 6
# Feeders are sampled for this many samples after a wait, to see whether they work ahead.
_SAMPLES_AFTER_WAIT = 20
_REFRESH_GAP_S = 0.25
_NATIVE_GET = re.compile(r"\.get\((timeout=[^)]*|block=True|True)?\)")
_random = random.Random()  # never the job's generator


class _Pool:
    def __init__(self) -> None:
        self.samples = stacks.Samples()
        self.cpu_s = self.queued_s = 0.0


class Feeders:
    """The threads behind one wait, in pools, and the channels that lead on to other processes."""

    def __init__(self) -> None:
        # The time that the samples stand for: "awaited" while the wait lasts, else "ahead".
        self._seconds: dict[str, float] = defaultdict(float)
        self._pools: dict[str, _Pool] = {}
        self._channels: set[str] = set()
        self._members: list[tuple[int, int, _Pool]] = []
        self._times_s: dict[int, tuple[float, float]] = {}
        self._refresh_due_s = 0.0

    def sample(self, first: Iterable[links.Source], phase: str, seconds: float) -> None:
        if perf_counter() >= self._refresh_due_s:
            self._refresh(first)
        self._seconds[phase] += seconds
        chosen = _random.sample(self._members, min(len(self._members), _THREADS_A_SAMPLE))
        for ident, native_id, pool in chosen:
            if raw_stack := stacks.capture_thread(ident):
                state = sleep_state(f"/proc/self/task/{native_id}")
                weight_s = seconds * len(self._members) / len(chosen)
                pool.samples.add(phase, stacks.number(raw_stack), weight_s, state)

    def _refresh(self, first: Iterable[links.Source]) -> None:
        threads, channels = links.upstream(first)
        self._channels = {*list(self._channels)[-256:], *channels}
        earlier, self._times_s, self._members = self._times_s, {}, []
        for native_id, thread in threads.items():
            name = links.pool_name(thread)
            if name not in self._pools and len(self._pools) >= _MAX_POOLS:
                continue
            pool = self._pools.setdefault(name, _Pool())
            self._members.append((thread.ident or 0, native_id, pool))
            if now := scheduler_times_s(f"/proc/{os.getpid()}/task/{native_id}"):
                self._times_s[native_id] = now
                cpu_s, queued_s = earlier.get(native_id, now)
                pool.cpu_s += now[0] - cpu_s
                pool.queued_s += now[1] - queued_s
        self._refresh_due_s = perf_counter() + _REFRESH_GAP_S

    def as_json(self) -> dict[str, Any]:
        return {
            "seconds": dict(self._seconds),
            "channels": sorted(self._channels),
            "pools": [
                {
                    "name": name,
                    "samples": p.samples.as_json(),
                    "cpu_s": p.cpu_s,
                    "queued_s": p.queued_s,
                }
                for name, p in list(self._pools.items())
            ],
        }


class Waits:
    """The feeders of each line at which one ledger's steps wait."""

    def __init__(self) -> None:
        self._feeders: dict[links.Site, Feeders] = {}
        self._samples_left: dict[links.Site, int] = {}

    def sample(self, raw_stack: stacks.RawStack, seconds: float, state: int) -> None:
        here = links.site_of(raw_stack) if state != stacks.RUNNING else None
        if here and (here in self._feeders or self._begin_following(here, raw_stack)):
            self._samples_left[here] = _SAMPLES_AFTER_WAIT
        elif state == stacks.LOCKED:  # perhaps at the GIL, which its feeders may keep
            for site in links.linked_sites()[-_MAX_SITES:]:
                if site in self._feeders or self._begin_following(site, raw_stack):
                    self._samples_left[site] = _SAMPLES_AFTER_WAIT
        for site, left in self._samples_left.items():
            if left:
                self._samples_left[site] = left - 1
                first = links.sources.get(site) or _fillers()
                self._feeders[site].sample(first, "awaited" if site == here else "ahead", seconds)

    def _begin_following(self, site: links.Site, raw_stack: stacks.RawStack) -> bool:
        if len(self._feeders) >= _MAX_SITES:
            return False
        if site not in links.sources:
            line = linecache.getline(site[0].co_filename, site[1] or 0)
            if site != raw_stack[0] or not _NATIVE_GET.search(line):
                return False
        self._feeders[site] = Feeders()
        return True

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {"waited_at": stacks.number([site]), **feeders.as_json()}
            for site, feeders in list(self._feeders.items())
        ]


def _fillers() -> Iterable[links.Source]:
    yield from links.simple_queue_fillers()  # a generator, so that only a refresh searches
