"""Where one training process's steps went."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from stoker.advisor.diagnosis import exposure
from stoker.advisor.diagnosis import parts as kinds
from stoker.advisor.diagnosis.parts import Kind, Parts, split_phases
from stoker.advisor.diagnosis.stacks import Tally
from stoker.advisor.report.gpu import Gpu, summarize_gpu
from stoker.advisor.report.schema import Group, Location
from stoker.advisor.report.text import place
from stoker.tools.evidence.job import GpuRecord
from stoker.tools.evidence.processes import Ledger, TrainerRecord
from stoker.tools.evidence.timeline import Timeline

MIN_STEPS = 5
# NVML averages over up to a second, so a shorter window says little.
_MIN_GPU_WINDOW_S = 2
_MOST_OPAQUE_SHARE = 0.1


class RankProfile:
    """One training process's steps, split into parts."""

    def __init__(
        self,
        trainer: TrainerRecord,
        gpus: Sequence[GpuRecord],
        timeline: Timeline | None,
        gil_wait: Callable[[Ledger], Kind | None],
    ) -> None:
        self.trainer = trainer
        self.timeline = timeline
        self._gpus = gpus
        self._gil_wait = gil_wait
        trained = [ledger for ledger in trainer.ledgers if _feeds_backward(ledger)]
        self.trains = trainer.ledgers[0].backwards > 0 if timeline else bool(trained)
        # Without a backward pass, the loop that took longest is the job.
        self.counted = trained or [max(trainer.ledgers, key=_seconds)]
        self.ledgers = self.counted + [
            ledger
            for ledger in trainer.ledgers
            if not _among(ledger, self.counted) and _accompanies(ledger, self.counted)
        ]
        counts = [ledger.steps for ledger in self.counted]
        self.steps = None if None in counts else sum(filter(None, counts))

    @property
    def has_enough_steps(self) -> bool:
        if self.timeline:  # a few steps are all that most traces hold
            return not self.timeline.device_is_missing
        enough = (self.steps is None or self.steps >= MIN_STEPS) and self.seconds > 0
        return enough and not self.is_opaque

    @property
    def is_opaque(self) -> bool:
        """Whether much of its time went to TensorFlow graphs that hide their wait for input."""
        opaque_s = sum(ledger.seconds.get("opaque", 0) for ledger in self.ledgers)
        return opaque_s > _MOST_OPAQUE_SHARE * sum(map(_seconds, self.ledgers))

    def is_training(self, ledger: Ledger) -> bool:
        return _among(ledger, self.ledgers)

    @property
    def slowest_ledger(self) -> Ledger:
        """The ledger of the training loader that it waits for most."""
        return max(
            self.ledgers,
            key=lambda each: (
                each.loader is not None,
                each.seconds.get("wait", 0) + each.seconds.get("restart", 0),
            ),
        )

    @cached_property
    def window_unix_s(self) -> tuple[float, float]:
        windows = [ledger.window_unix_s for ledger in self.ledgers if ledger.seconds] or [(0, 0)]
        return min(start for start, _ in windows), max(end for _, end in windows)

    @cached_property
    def gpu(self) -> Gpu | None:
        """Its own GPU while it trained, if that was long enough to say."""
        uuid = self.trainer.gpu_uuid
        own = [gpu for gpu in self._gpus if not uuid or uuid.lower() in (gpu.uuid or "").lower()]
        if len(own) > 1:  # torch gives no UUID before 2.5
            own = [
                gpu
                for gpu in own
                if any(p.local and p.pid == self.trainer.pid for p in gpu.processes or ())
            ]
        start_s, end_s = self.window_unix_s
        if len(own) != 1 or end_s - start_s < _MIN_GPU_WINDOW_S:
            return None
        return summarize_gpu(own[0], start_s, end_s)

    @property
    def busy_share(self) -> float | None:
        if self.timeline:
            device = self.timeline.device
            return device.busy_s / self.timeline.window_s if device else None
        return self.gpu.utilization_share if self.gpu else None

    @property
    def has_device_clock(self) -> bool:
        if self.timeline:
            return self.timeline.device is not None
        return any(ledger.device_steps for ledger in self.counted)

    @property
    def may_hide_waits(self) -> bool:
        """Whether an accelerator may have worked through waits that were timed on the host."""
        return self.trainer.uses_cuda and not (self.has_device_clock or self.trainer.asks_device)

    @property
    def knows_input_wait(self) -> bool:
        return self.timeline is None or self.timeline.input_wait_s is not None

    @property
    def input_wait_share(self) -> float:
        """The share of the step lost to input. In a trace, without copies to the device."""
        return self.share(kinds.WAIT, kinds.RESTART) if self.timeline else self.group_share("input")

    @cached_property
    def _traced(self) -> tuple[Parts, Parts] | None:
        return exposure.split_trace(self.trainer, self.timeline) if self.timeline else None

    @cached_property
    def _phases(self) -> list[dict[str, Parts]]:
        return [self._split(ledger, self.trains) for ledger in self.ledgers]

    def _split(self, ledger: Ledger, trains: bool, while_idle: bool = False) -> dict[str, Parts]:
        return split_phases(self.trainer, ledger, trains, while_idle, self._gil_wait(ledger))

    @cached_property
    def thread_parts(self) -> Parts:
        """The training thread's time, whatever the device did meanwhile."""
        if self._traced:
            return self._traced[0]
        return _merged(parts for phases in self._phases for parts in phases.values())

    @cached_property
    def parts(self) -> Parts:
        """The step's time, with what a busy device hid counted as compute."""
        if self._traced:
            return self._traced[1]
        if self.has_device_clock:
            parts = _merged(
                exposure.on_device_clock(
                    self.trainer, ledger, phases, self._split(ledger, True, while_idle=True)
                )
                for phases, ledger in zip(self._phases, self.ledgers, strict=True)
                if ledger.device_steps
            )
        elif self.trainer.asks_device:
            parts = _merged(
                exposure.while_device_idles(phases, self._split(ledger, True, while_idle=True))
                for phases, ledger in zip(self._phases, self.ledgers, strict=True)
            )
        elif self.trainer.uses_cuda:
            parts = exposure.within_utilization(self.thread_parts, self.busy_share)
        else:
            parts = _merged([self.thread_parts])
        start_s, end_s = self.window_unix_s
        # Utilization speaks of training only if training filled the window.
        if self.busy_share is not None and sum(map(_seconds, self.ledgers)) > 0.8 * (
            end_s - start_s
        ):
            parts = exposure.with_launch_gaps(parts, self.busy_share)
        for ledger in self.trainer.ledgers:
            if not self.is_training(ledger):  # frameworks save at the end of validation
                for others in self._split(ledger, trains=False).values():
                    parts[kinds.CHECKPOINTS].absorb(others[kinds.CHECKPOINTS])
        return parts

    def charge_to_late_ranks(self, share: float) -> None:
        """Moves that share of the step from the collectives that hide it, to input."""
        wanted_s = share * self.seconds
        # A host that is held in a collective looks like one that is slow to launch kernels.
        waits = [kinds.COLLECTIVES, kinds.LAUNCHES]
        for sources in (waits, [kind for kind in self.parts if kind.group == "compute"]):
            left_s = wanted_s - self.parts[kinds.LATE_RANKS].seconds
            self.parts = exposure.moved(self.parts, sources, kinds.LATE_RANKS, left_s)

    @cached_property
    def seconds(self) -> float:
        return sum(tally.seconds for tally in self.parts.values())

    @property
    def step_s(self) -> float | None:
        if self.timeline and self.steps:
            return self.timeline.steps_s / self.steps
        return self.seconds / self.steps if self.steps else None

    def share(self, *wanted: Kind) -> float:
        return sum(self.parts[kind].seconds for kind in wanted if kind in self.parts) / self.seconds

    def group_share(self, group: Group) -> float:
        return self.share(*[kind for kind in self.parts if kind.group == group])

    def at(self, location: Location | None) -> str:
        """Returns " at FILE:LINE". Empty for a trace without one, which may just lack stacks."""
        return "" if self.timeline and location is None else f" at {place(location)}"

    def percentile_s(self, share: float) -> float | None:
        buckets = sorted(bucket for ledger in self.counted for bucket in ledger.step_histogram)
        remaining = share * sum(count for _, count in buckets)
        for seconds, count in buckets:
            remaining -= count
            if remaining <= 0:
                return seconds
        return None


def _seconds(ledger: Ledger) -> float:
    return sum(ledger.seconds.values())


def _among(ledger: Ledger, ledgers: Sequence[Ledger]) -> bool:
    return any(ledger is other for other in ledgers)


def _feeds_backward(ledger: Ledger) -> bool:
    if ledger.loader is None:
        return ledger.steps != 0
    return ledger.backwards > 0 and ledger.backwards >= 0.25 * ledger.batches


def _accompanies(ledger: Ledger, counted: Sequence[Ledger]) -> bool:
    """Returns whether most steps draw a batch or two from it, as in zip(labelled, unlabelled)."""
    batches = max(other.batches for other in counted)
    return ledger.turns >= max(batches / 2, MIN_STEPS) and ledger.batches <= 2 * ledger.turns


def _merged(all_parts: Iterable[Parts]) -> Parts:
    merged: Parts = defaultdict(Tally)
    for parts in all_parts:
        for kind, tally in parts.items():
            merged[kind].absorb(tally)
    return merged
