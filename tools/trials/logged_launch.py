"""Launches a job in the sandbox as it is, and reads the log of its steps as it grows."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from stoker.tools.evidence.step_logs import Event, LogRequest, Pass, Shuffle, SiteFacts, Step
from stoker.tools.evidence.trials import TrialResult
from stoker.tools.trials.launch import POLL_S, Launch, OthersLoad
from stoker.tools.trials.sandbox import Sandbox

_MEMORY_GAP_S = 0.5
# Sets of strings keep their order, and compiled code would hide the calls that are watched.
_VARIABLES = {"PYTHONHASHSEED": "0"}
_COMPARING_VARIABLES = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
_DECODER = msgspec.json.Decoder(Event)


@dataclass
class RankLog:
    steps: list[Step] = field(default_factory=list)
    jump_shares: list[float] = field(default_factory=list)
    batches: int = 0
    # The longest pass that began before each of these steps, by the step's index.
    _passes: dict[int, Pass] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        if isinstance(event, Pass):
            rivals = [event, self._passes.get(len(self.steps), event)]
            self._passes[len(self.steps)] = max(rivals, key=_length)
        elif isinstance(event, Shuffle):
            self.jump_shares.append(event.jump_share)
        else:
            self.batches = event.batches
            if isinstance(event, Step):
                self.steps.append(event)

    @property
    def epochs(self) -> dict[int, Pass]:
        """The passes that trained, by their first step. A short loader's restarts are no epochs."""
        trained = {start: each for start, each in self._passes.items() if start < len(self.steps)}
        longest = max(map(_length, trained.values()), default=0)
        return {start: each for start, each in trained.items() if _length(each) >= longest / 2}

    @property
    def cut_after(self) -> int | None:
        return next((each.cut_after for each in self._passes.values() if each.cut_after), None)


def _length(each: Pass) -> float:
    return float("inf") if each.batches is None else each.batches


@dataclass
class LaunchLog:
    # Holds the launch's pictures once it is over.
    folder: Path
    ranks: dict[int, RankLog] = field(default_factory=dict)
    seconds: float = 0
    # The seconds from the launch to its first step, and to its latest sign of life.
    start_s: float | None = None
    last_event_s: float = 0
    # How often each state of a random generator was reached.
    draws: Counter[int] = field(default_factory=Counter)
    # The same, for the states in which workers first found the data set's own generators.
    first_draws: Counter[int] = field(default_factory=Counter)
    loaded_files: list[str] = field(default_factory=list)
    sites: dict[int, SiteFacts] = field(default_factory=dict)
    peak_memory_bytes: int = 0
    other_programs_cores: float | None = None
    # Why the job stopped by itself, if it did.
    ending: TrialResult | None = None
    has_finished: bool = False

    @property
    def step_count(self) -> int:
        """The steps that every rank has made."""
        return min(len(rank.steps) for rank in self.ranks.values()) if self.has_every_rank else 0

    @property
    def first_rank(self) -> RankLog:
        return self.ranks[min(self.ranks)]

    @property
    def has_every_rank(self) -> bool:
        sizes = [rank.steps[-1].world_size for rank in self.ranks.values() if rank.steps]
        return bool(sizes) and len(sizes) >= max([len(self.ranks), *sizes])


def launch_logged(
    sandbox: Sandbox, request: LogRequest, has_enough: Callable[[LaunchLog], bool]
) -> LaunchLog:
    """Runs the job until it ends or `has_enough` says so, which may also raise."""
    variables = _VARIABLES | (_COMPARING_VARIABLES if request.compares else {})
    log = LaunchLog(Path(tempfile.mkdtemp(dir=sandbox.scratch)))
    launch = Launch(sandbox, sandbox.prepare(log=request), variables)
    reader, load = _Reader(sandbox.folder, log), None
    began_s = measured_s = time.monotonic()
    try:
        while not log.ending:
            time.sleep(POLL_S)
            log.ending, log.seconds = launch.ending(), time.monotonic() - began_s
            log.has_finished = bool(log.ending) and launch.has_finished
            reader.read()
            if log.start_s is None and log.has_every_rank:
                log.start_s, load = log.seconds, OthersLoad(launch.processes)
            if load and not log.ending and time.monotonic() > measured_s + _MEMORY_GAP_S:
                measured_s = time.monotonic()
                if request.compares:
                    log.peak_memory_bytes = max(log.peak_memory_bytes, _memory_bytes(launch))
                else:
                    log.other_programs_cores = load.others_cores()
            if has_enough(log):
                break
    finally:
        launch.kill()
    _collect_files(sandbox, request, log)
    return log


def _collect_files(sandbox: Sandbox, request: LogRequest, log: LaunchLog) -> None:
    """Adds to the log what the launch left beside its steps."""
    for path in sandbox.folder.glob("pictures-*"):
        shutil.move(path, log.folder)
    # A site's facts come from the process that has seen the most.
    for path in sorted(sandbox.folder.glob("sites-*.json"), key=lambda each: each.stat().st_size):
        log.sites |= msgspec.json.decode(path.read_bytes(), type=dict[int, SiteFacts])
    watched = enumerate(request.watched_files)
    log.loaded_files = [file for n, file in watched if (sandbox.folder / f"loaded-{n}").exists()]


def _memory_bytes(launch: Launch) -> int:
    """Returns what the job's processes hold together, counting what they share once."""
    total = 0
    for process in launch.processes.members():
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


class _Reader:
    def __init__(self, folder: Path, log: LaunchLog) -> None:
        self._folder, self._log = folder, log
        self._read_bytes: Counter[Path] = Counter()

    def read(self) -> None:
        for path in self._folder.glob("steps-*.jsonl"):
            rank = self._log.ranks.setdefault(int(path.stem.removeprefix("steps-")), RankLog())
            for line in self._new_lines(path):
                rank.add(_DECODER.decode(line))
                self._log.last_event_s = self._log.seconds
        for name, states in (("draws", self._log.draws), ("first-draws", self._log.first_draws)):
            for path in self._folder.glob(name):
                states.update(map(int, self._new_lines(path)))

    def _new_lines(self, path: Path) -> list[bytes]:
        with path.open("rb") as file:
            file.seek(self._read_bytes[path])
            *lines, _unfinished = file.read().split(b"\n")
        self._read_bytes[path] += sum(len(line) + 1 for line in lines)
        return lines
