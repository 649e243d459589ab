"""Draws a sample, writes it in every format that has a recipe, and races those and the original."""

import errno
import gc
import importlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

from stoker.tools.datasets.conversion import (
    MANIFEST,
    Parts,
    file_groups,
    read_samples,
    write_shards,
)
from stoker.tools.datasets.formats import ID_FIELD, Sample, Shard, sample_bytes
from stoker.tools.datasets.pairing import LOOSE_FORMAT
from stoker.tools.datasets.race.passes import FormatTimings, PassRunner, fingerprint
from stoker.tools.datasets.race.recipes import recipe_formats
from stoker.tools.datasets.race.recipes.sharded import IndexedReader, ShardedReader, StreamedReader
from stoker.tools.datasets.recognition import Selection
from stoker.tools.datasets.store import BucketStore, Say, Store, reading, system_cause
from stoker.tools.datasets.supervision import RaceRequest
from stoker.tools.errors import StokerError, require
from stoker.tools.evidence.dataset import ORIGINAL, DatasetEvidence, Layout, Order, RaceEvidence
from stoker.tools.evidence.storage import Mount
from stoker.tools.job.host import available_memory_bytes
from stoker.tools.storage.mounts import mount_of, read_mounts

MAX_SAMPLES = 4096
MAX_SAMPLE_BYTES = 128_000_000
MAX_BUCKET_SAMPLES = 256
MAX_BUCKET_SAMPLE_BYTES = 32_000_000
_MIN_SAMPLES = 16
_SAMPLING_LIMIT_S = 20.0
_MAX_SHARDS = 256

ROUNDS = 3
_ORDERS: tuple[Order, ...] = ("sequential", "shuffled")
_SHARDS_FOR_EACH_WORKER = 4
# A buffer that held the whole sample would hide how little a stream mixes.
_BUFFERED_SHARE = 1 / 16
# Tar spends up to 1 kB on each field.
_OVERHEAD_BYTES_PER_FIELD = 1024


@dataclass
class DrawnSample:
    store: Store
    shard_type: type[Shard] | None
    samples: list[Sample] = field(default_factory=list)
    # For each sample, the files that hold it.
    files: list[list[str]] = field(default_factory=list)
    # For each sample, its stoker_id, and the file of each other field if it is loose.
    fields: list[tuple[bytes, list[tuple[str, str]]]] = field(default_factory=list)

    def loose_sample(self, index: int) -> Sample:
        """Reads a sample's files as a plain loader does. Their names were worked out before."""
        origin, parts = self.fields[index]
        sample = {ID_FIELD: origin}
        for name, path in parts:
            with self.store.open(path) as file:
                sample[name] = file.read()
        return sample

    def reader(self, folder: Path) -> ShardedReader:
        """Reads the same samples from the user's files. `folder` takes its manifest."""
        streamed = self.shard_type is not None and self.shard_type.access == "stream"
        counts = Counter(files[0] if streamed else "all" for files in self.files)
        (folder / MANIFEST).write_text(json.dumps(counts))
        reader = _Streamed(folder) if streamed else _Indexed(folder)
        reader.drawn = self
        return reader


def draw_sample(selection: Selection, workers: int) -> DrawnSample:
    """Draws loose files at random, or the start of at least one shard for each worker."""
    store, most, most_bytes = selection.store, MAX_SAMPLES, MAX_SAMPLE_BYTES
    if store.in_bucket:
        most, most_bytes = MAX_BUCKET_SAMPLES, MAX_BUCKET_SAMPLE_BYTES
    groups = file_groups(selection)[: _MAX_SHARDS if selection.shard_type else most]
    turns = [[group] for group in groups]
    if not selection.shard_type:
        turns = [list(_fitting(store, groups, most_bytes))]
    shares = min(workers, len(turns))
    drawn, taken_bytes = DrawnSample(store, selection.shard_type), 0
    for number, turn in enumerate(turns):
        share = min((number + 1) / shares, 1)
        deadline_s = time.monotonic() + _SAMPLING_LIMIT_S / shares
        for files, sample in read_samples(selection, turn):
            store.say("Reading a sample of the data")
            drawn.samples.append(sample)
            drawn.files.append(files)
            drawn.fields.append((sample[ID_FIELD], [*zip(list(sample)[1:], files, strict=False)]))
            taken_bytes += sample_bytes(sample)
            full = len(drawn.samples) >= most * share or taken_bytes >= most_bytes * share
            if full or time.monotonic() > deadline_s:
                break
        else:
            continue
        if share == 1:
            break
    if len(drawn.samples) < _MIN_SAMPLES:
        raise StokerError(
            f"A race needs {_MIN_SAMPLES} samples within {most_bytes // 10**6} MB. These are too "
            "few or too large; `stoker storage` tests how fast they can be read."
        )
    return drawn


def _fitting(store: Store, groups: list[Parts], left_bytes: int) -> Iterator[Parts]:
    for group in groups:
        store.say("Choosing a sample of the data")
        with reading(store, group[0]):
            size_bytes = sum(map(store.size_bytes, group))
        if (left_bytes := left_bytes - size_bytes) < 0:
            return
        yield group


class _Streamed(StreamedReader):
    drawn: DrawnSample

    def read_shard(self, path: Path) -> Iterator[Sample]:
        assert self.drawn.shard_type
        with self.drawn.shard_type(self.drawn.store, str(path.relative_to(self.folder))) as shard:
            yield from shard.samples()


class _Indexed(IndexedReader):
    drawn: DrawnSample

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[int], Sample]]:
        store, shard_type, files = self.drawn.store, self.drawn.shard_type, self.drawn.files
        if shard_type is None:
            yield self.drawn.loose_sample
            return
        firsts = {names[0]: index for index, names in reversed(list(enumerate(files)))}
        with ExitStack() as closing:
            shards = {name: closing.enter_context(shard_type(store, name)) for name in firsts}
            yield lambda index: shards[files[index][0]].sample_at(index - firsts[files[index][0]])


def race(selection: Selection, evidence: DatasetEvidence, request: RaceRequest) -> DatasetEvidence:
    if evidence.layout.damage and selection.shard_type:
        raise StokerError("No race was run, as the data set has damaged files.")
    store, left_out = selection.store, []
    with _scratch(Path(request.scratch)) as scratch:
        drawn = draw_sample(selection, request.workers)
        stored = [fingerprint(sample) for sample in drawn.samples]
        drawn_bytes = sum(map(sample_bytes, drawn.samples))
        _check_room(scratch, drawn.samples, len(recipe_formats()))
        entrants = [_original_entrant(drawn, evidence.layout, scratch, request.workers)]
        for format in recipe_formats():
            store.say(f"Writing the sample as {format}")
            try:
                entrants.append(_converted_entrant(format, drawn.samples, scratch, request.workers))
            except Exception as error:  # each library has errors of its own
                if cause := system_cause(error, errno.ENOSPC, errno.EDQUOT):
                    raise _unwritable(scratch, cause) from error
                left_out.append(f"{format} was left out of the race: {str(error) or repr(error)}")
        if len(entrants) == 1:
            raise StokerError(f"No format could be written. {left_out[0]}")
        drawn.samples.clear()
        fits = _fits_in_memory(evidence.layout, drawn_bytes / len(stored))
        _run_rounds(entrants, len(stored), request.workers, fits, store.say)
        same_storage = not store.in_bucket and entrants[0].mount == entrants[1].mount
    result = RaceEvidence(
        samples=len(stored),
        sample_bytes=drawn_bytes,
        workers=request.workers,
        scratch=str(scratch.parent),
        same_storage=same_storage,
        fits_in_memory=fits,
        entrants=[entrant.result(stored) for entrant in entrants],
    )
    gaps = [*evidence.gaps, *left_out, *_gaps(result)]
    return replace(evidence, race=result, gaps=gaps)


def _fits_in_memory(layout: Layout, sample_bytes: float) -> bool:
    """Returns whether this machine's page cache can keep the data from one epoch to the next."""
    if layout.in_bucket or layout.total_bytes is None:
        return False
    # The total of loose files leaves out their labels.
    loose_bytes = sample_bytes * (layout.listed_files or 0) * (layout.format == LOOSE_FORMAT)
    return max(layout.total_bytes, loose_bytes) < available_memory_bytes(os.getpid())


def _recipe(format: str) -> tuple[ModuleType, type[ShardedReader]]:
    package = f"{__package__}.recipes"
    try:
        converter = importlib.import_module(f"{package}.convert_{format}")
        return converter, importlib.import_module(f"{package}.read_{format}").Reader
    except ModuleNotFoundError as error:
        require("It", (error.name or format).partition(".")[0])
        raise


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise _unwritable(folder, error.strerror) from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unwritable(scratch: Path, cause: object) -> StokerError:
    return StokerError(
        f"The race cannot write in {scratch.parent}: {cause}. Name another folder with --scratch."
    )


def _check_room(scratch: Path, samples: list[Sample], copies: int) -> None:
    needed_bytes = copies * sum(map(sample_bytes, samples))
    needed_bytes += copies * _OVERHEAD_BYTES_PER_FIELD * sum(map(len, samples))
    # Some FUSE mounts give no sizes at all.
    if (room := shutil.disk_usage(scratch)).total and room.free < needed_bytes:
        cause = f"it needs {needed_bytes / 1e6:.1f} MB, and {room.free / 1e6:.1f} MB are free"
        raise _unwritable(scratch, cause)


def _mount(path: str | Path) -> Mount:
    return mount_of(os.path.realpath(path), read_mounts())


def _original_entrant(
    drawn: DrawnSample, layout: Layout, scratch: Path, workers: int
) -> FormatTimings:
    store, names = drawn.store, {name for files in drawn.files for name in files}
    if isinstance(store, BucketStore):
        store.share_limits(workers * len(_ORDERS))
    stored_bytes: int | None = sum(map(store.size_bytes, names))
    cold_bytes = min(stored_bytes or 0, sum(map(sample_bytes, drawn.samples)))
    if drawn.shard_type:  # only a part of each shard was drawn
        stored_bytes = None
        if layout.total_bytes and layout.samples:
            stored_bytes = round(layout.total_bytes * min(len(drawn.samples) / layout.samples, 1))
        # Half, since this is an estimate.
        cold_bytes = min(cold_bytes, stored_bytes or cold_bytes) // 2
    paths = [store.path(name) for name in sorted(names)]
    mount = None if store.in_bucket else _mount(paths[0])
    try:
        reader = drawn.reader(scratch)
    except OSError as error:
        raise _unwritable(scratch, error.strerror) from error
    return FormatTimings(ORIGINAL, reader, paths, mount, stored_bytes, cold_bytes)


def _converted_entrant(
    format: str, samples: list[Sample], scratch: Path, workers: int
) -> FormatTimings:
    converter, reader = _recipe(format)
    count = min(workers * _SHARDS_FOR_EACH_WORKER, len(samples)) if converter.SHARDED else 1
    edges = [len(samples) * number // count for number in range(count + 1)]
    shards = [samples[start:stop] for start, stop in pairwise(edges)]
    (folder := scratch / format).mkdir()
    write_shards(shards, folder, converter.write, converter.SUFFIX)
    paths = list(map(str, folder.glob(f"*{converter.SUFFIX}")))
    stored_bytes = sum(map(os.path.getsize, paths))
    cold_bytes = min(stored_bytes, sum(map(sample_bytes, samples)))
    return FormatTimings(format, reader(folder), paths, _mount(folder), stored_bytes, cold_bytes)


def _run_rounds(
    entrants: list[FormatTimings], samples: int, workers: int, fits_in_memory: bool, say: Say
) -> None:
    """Runs the rounds. Entrants take turns, so that other load falls on all alike."""
    gc.freeze()  # or a collection in a worker would copy the whole heap during a pass
    for order in _ORDERS:
        runners = []
        for entrant in entrants:
            say(f"Starting workers for {entrant.format}")
            entrant.reader.shuffle = order == "shuffled"
            if isinstance(entrant.reader, StreamedReader):
                entrant.reader.buffer_samples = max(int(samples * _BUFFERED_SHARE), 2)
            elif isinstance(entrant.reader, IndexedReader):
                # Read-ahead would soon cache a small copy, as it cannot with the whole data set.
                entrant.reader.readahead = fits_in_memory or order == "sequential"
            runners.append(PassRunner(entrant.format, entrant.reader, workers))
        for number in range(1, ROUNDS + 1):
            for entrant, runner in zip(entrants, runners, strict=True):
                say(f"Racing {entrant.format}: {order}, round {number} of {ROUNDS}")
                entrant.run_round(runner, order)
    gc.unfreeze()


def _gaps(race: RaceEvidence) -> Iterator[str]:
    if not race.same_storage:
        yield (
            f"The copies lay in {race.scratch}, on other storage than the original, so its figures "
            "compare storage as well as formats. --scratch takes any mounted folder."
        )
    warm = [each.format for each in race.entrants if all(lap.cache != "cold" for lap in each.laps)]
    if warm:
        yield f"No pass could be shown to be cold (marked ? or n/a) for {', '.join(warm)}."
    yield "The race read a small sample and decoded nothing."
