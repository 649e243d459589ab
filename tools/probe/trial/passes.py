"""Follows a job's passes over its DataLoaders, and cuts those too long to wait for.

At a cut, the loader begins a new pass over the samples that it has just given, as it would in
the next epoch. The job sees one pass of the usual length.
"""

from __future__ import annotations

import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from . import chance, sources

if TYPE_CHECKING:
    from .step_log import StepLog

_LEAST_CUT_BATCHES = 32
_MAX_KEPT_BATCHES = 20_000
# Reaching the last of more batches would take too long.
_MAX_DRAINED_BATCHES = 100_000
_SHUFFLE_INDICES = 64


class Indices:
    """Stands in for a loader's sampler, and can give a pass's batches again."""

    def __init__(self, generator: Any, log: StepLog) -> None:
        self.sampler: Any = ()
        self.passes = 0
        self._generator = generator
        self._log = log
        self._given: list[Any] = []
        self._rest: Iterator[Any] = iter(())
        self._repeated: list[Any] | None = None
        self._is_repeating = False

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._is_repeating and self._repeated:
            yield from self._repeated
            return
        self._given, self._rest = [], self._sampled()
        first: list[Any] = []
        for batch in self._rest:
            if len(self._given) < _MAX_KEPT_BATCHES:
                self._given.append(batch)
            if len(first) < _SHUFFLE_INDICES:
                first += batch if isinstance(batch, list) else [batch]
                if len(first) >= _SHUFFLE_INDICES:
                    self._log.note_order(first)
            yield batch

    def begin_pass(self, repeated_batches: int | None) -> None:
        """Makes the next pass a new one, or one over the first batches of the last new one."""
        self.passes += 1
        self._is_repeating = bool(repeated_batches)
        if not repeated_batches:
            self._repeated = None
        elif self._repeated is None:
            self._repeated = self._given[:repeated_batches]
            if not self._log.request["compares"]:
                # Each batch then goes to any worker, as it would after a shuffle.
                random.Random(0).shuffle(self._repeated)
            elif (sources.length_of(self.sampler) or sys.maxsize) < _MAX_DRAINED_BATCHES:
                # An epoch's last batch may be shorter, and so take another path in the code.
                self._repeated[-1:] = deque(itertools.chain(self._given, self._rest), maxlen=1)

    def _sampled(self) -> Iterator[Any]:
        request = self._log.request
        if request["batch_seed"] is not None:
            # Every launch then has the same order, whatever else draws random numbers.
            chance.seed_all("order", self._log.rank, self.passes)
            if self._generator is not None:
                self._generator.manual_seed(self.passes)
        skipped = request["skipped_batches"] if self.passes == 1 else 0
        half = (sources.length_of(self.sampler) or 0) // 2
        return itertools.islice(self.sampler, skipped % (half + 1), None)


class Pass:
    """What the job gets from iter(loader)."""

    def __init__(
        self, loader: Any, iterate: Callable[[Any], Any], indices: Indices | None, log: StepLog
    ) -> None:
        self._loader, self._iterate, self._indices, self._log = loader, iterate, indices, log
        self._length = sources.length_of(loader)
        self._delivered = 0
        self._first_step = log.steps
        self._begin(None)

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __next__(self) -> Any:
        if self._is_time_to_cut():
            self._begin(self._position)
        batch = self._log.aside(lambda: next(self._source))
        self._position += 1
        self._delivered += 1
        if self._position == 2:  # by now the model has been compiled
            self._began_s = monotonic()
        self._log.note_batch(batch)
        return batch

    def _begin(self, cut_after: int | None) -> None:
        self._position, self._began_s = 0, monotonic()
        self._source: Any = None  # the workers end here, unless they persist
        self._log.note_pass(self._loader, self._length, cut_after)
        if self._indices is not None:
            self._indices.begin_pass(cut_after)
        self._source = self._log.aside(lambda: self._iterate(self._loader))

    def _is_time_to_cut(self) -> bool:
        log, length = self._log, self._length
        if log.steps == self._first_step or (length and self._delivered >= length):
            return False  # it is no training pass, or it is over
        longest_s = log.request["longest_pass_s"]
        # Later launches cut every pass, so only the first may decide on it.
        may_decide = log.cut_after is None and not self._first_step
        if may_decide and longest_s and self._position >= _LEAST_CUT_BATCHES:
            spent_s = monotonic() - self._began_s
            whole_s = spent_s * (length or self._position) / self._position
            has_room = length is None or 2 * self._position < length
            if whole_s > longest_s and spent_s > longest_s / 3 and has_room:
                log.cut_after = self._position
        return self._position == log.cut_after
