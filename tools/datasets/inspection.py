"""Describes a data set from its listing and a bounded sample of its files."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from stoker.tools.datasets.formats import Facts, Shard, looks_pickled
from stoker.tools.datasets.media import SUFFIX_KINDS, MediaSurvey
from stoker.tools.datasets.metering import LimitReached
from stoker.tools.datasets.recognition import Selection, training_split
from stoker.tools.datasets.store import Damaged, Say, Store, reading
from stoker.tools.errors import MissingExtra
from stoker.tools.evidence.dataset import Damage, DatasetEvidence, Layout
from stoker.tools.evidence.delta import DELTA_LAKE
from stoker.tools.storage.objects import CapReached

_MAX_SIZED_FILES = 20_000
_SIZING_LIMIT_S = 1.0

MAX_OPENED_FILES = 64
_MAX_OPENED_OBJECTS = 16
_OPENING_LIMIT_S = 5.0
_MIN_OPENED_FILES = 3
_LOCAL_BUDGET_BYTES = 256_000_000
_BUCKET_BUDGET_BYTES = 32_000_000
_PEEKED_SHARDS = 4
_PEEKED_SAMPLES = 8
# What a clone without Git LFS holds in place of each data file.
_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 200


class Survey:
    def __init__(self, store: Store, selection: Selection, say: Say) -> None:
        self._store, self._selection, self._say = store, selection, say
        self._budget_bytes = _BUCKET_BUDGET_BYTES if store.in_bucket else _LOCAL_BUDGET_BYTES
        self.opened: list[str] = []
        self.facts: dict[str, Facts] = {}
        self.media = MediaSurvey()
        self.damage: list[Damage] = []
        self.gaps: list[str] = []

    def open_some(self, sizes: dict[str, int]) -> None:
        shard_type, kind = self._selection.shard_type, self._selection.kind
        if not shard_type and kind not in SUFFIX_KINDS.values():
            self.gaps.append(f"Stoker does not read these {kind}: it judged only their sizes.")
            return
        self._open_each(sizes)
        # A kind that Stoker cannot decode would fail in the same way. An empty file is surely bad.
        doubtful = [each for each in self.damage if sizes[each.file]]
        if not shard_type and doubtful and len(self.damage) == len(self.opened):
            self.gaps.append(
                f"None of the {kind} opened could be decoded ({doubtful[0].file}: "
                f"{doubtful[0].problem}). They are damaged, or of a kind Stoker cannot read."
            )
            self.damage = [each for each in self.damage if each not in doubtful]

    def _open_each(self, sizes: dict[str, int]) -> None:
        shard_type, kind = self._selection.shard_type, self._selection.kind
        # A file that was cut short is most likely the smallest.
        chosen = list(dict.fromkeys([min(sizes, key=sizes.__getitem__), *sizes]))
        chosen = chosen[: _MAX_OPENED_OBJECTS if self._store.in_bucket else MAX_OPENED_FILES]
        deadline_s = time.monotonic() + _OPENING_LIMIT_S
        for name in chosen:
            if time.monotonic() > deadline_s and len(self.opened) >= _MIN_OPENED_FILES:
                return
            self._say(f"Reading {name}")
            try:
                with self._noting_damage(name):
                    self._check_for_content(name, sizes[name])
                    if shard_type:
                        self._open_shard(shard_type, name, self._budget_bytes // len(chosen))
                    else:
                        with self._store.open(name) as file:
                            self.media.add(kind, file, may_decode=not self._store.in_bucket)
            except CapReached as error:
                self.gaps.append(str(error))
                return
            self.opened.append(name)

    def _check_for_content(self, name: str, size_bytes: int) -> None:
        if not size_bytes:
            raise ValueError("it is empty")
        if size_bytes <= _MAX_POINTER_BYTES:
            with self._store.open(name) as file:
                if file.read().startswith(_LFS_POINTER):
                    raise ValueError("it is only a Git LFS pointer. Run `git lfs pull`")

    @contextmanager
    def _noting_damage(self, name: str) -> Iterator[None]:
        try:
            with reading(self._store, name):
                yield
        except Damaged as error:
            self.facts.pop(name, None)
            self.damage.append(Damage(file=name, problem=error.problem))

    def _open_shard(self, shard_type: type[Shard], name: str, budget_bytes: int) -> None:
        self._store.open(name).close()  # libraries blur denied access into errors of their own
        with shard_type(self._store, name) as shard:
            facts = self.facts[name] = shard.facts(budget_bytes)
        self.gaps += facts.gaps if len(self.facts) == 1 or facts.samples is None else []
        if facts.may_hold_media and len(self.facts) <= _PEEKED_SHARDS:
            try:
                with shard_type(self._store, name, self._budget_bytes // 2) as shard:
                    for sample in islice(shard.samples(), _PEEKED_SAMPLES):
                        self._say(f"Reading {name}")
                        self._look_at(max(sample.values(), key=len))
            except LimitReached:
                self.gaps.append("Some samples lie in pieces too large to read for a look at them.")
            except NotImplementedError as error:
                self.gaps.append(f"No samples were looked at in a file, as {error}.")

    def _look_at(self, content: bytes) -> None:
        if looks_pickled(content):
            self.gaps.append("Samples are pickled. Stoker never unpickles, so it saw no contents.")
        try:
            with reading(self._store, ""):
                self.media.add_field(content)
        except MissingExtra as error:
            self.gaps.append(str(error))
        except Damaged:
            # Raw bytes can start like an image by chance.
            self.gaps.append("Some samples start like images or recordings, but did not decode.")


def inspect(store: Store, selection: Selection, say: Say) -> DatasetEvidence:
    gaps = [*store.gaps, *selection.gaps]
    names, shard_type = selection.names, selection.shard_type
    training = training_split(names) if shard_type and not store.follows_log else names
    if len(training) < len(names):
        gaps.append(f"Validation and test files ({len(names) - len(training):,}) were left out.")
        names = training
    unread_table = None if store.follows_log else store.table
    if unread_table:
        gaps.append(_unread(unread_table))
    sizes = _sizes(store, names, say)
    survey = Survey(store, selection, say)
    survey.open_some(sizes)
    gaps += survey.gaps
    gaps += _coverage(survey, len(names))
    known, facts = not store.gaps and not unread_table, survey.facts
    totals = _totals(selection, survey, sizes, len(names)) if known else _Totals()
    streamed = shard_type is not None and shard_type.access == "stream"
    chunkings = [each.chunking for each in facts.values() if each.chunking]
    chunkings.sort(key=lambda each: each.read_bytes)
    largest_first = [facts[name] for name in sorted(facts, key=lambda name: -sizes[name])]
    layout = Layout(
        path=store.location,
        format=selection.format,
        access="stream" if streamed else "index",
        in_bucket=store.in_bucket,
        table=store.table,
        all_files_known=known,
        listed_files=len(names),
        inspected_files=len(survey.opened),
        median_file_bytes=statistics.median_high(sizes.values()),
        total_bytes=totals.total_bytes,
        samples=totals.samples,
        pieces=totals.pieces if streamed else None,
        estimated=totals.estimated,
        chunking=chunkings[len(chunkings) // 2] if chunkings else None,
        compression=largest_first[0].compression if facts else None,
        images=survey.media.images() or (largest_first[0].images if facts else None),
        videos=survey.media.videos(),
        audio=survey.media.audio(),
        damage=survey.damage,
    )
    every_size = streamed and known and len(sizes) == len(names)
    return DatasetEvidence(
        layout=layout,
        shard_bytes=[sizes[name] for name in names] if every_size else [],
        gaps=list(dict.fromkeys(gaps)),
    )


def _unread(table: str) -> str:
    cause = f"This is a table of {table}, whose log Stoker does not read."
    if table == DELTA_LAKE:
        cause = f"This holds, or lies in, a {table} table. Name the table's own folder to judge it."
    return (
        f"{cause} The folder may hold files that the table has dropped, "
        "so their number and sizes were not judged."
    )


@dataclass
class _Totals:
    total_bytes: int | None = None
    samples: int | None = None
    pieces: int | None = None
    estimated: list[str] = field(default_factory=list)


def _totals(selection: Selection, survey: Survey, sizes: dict[str, int], files: int) -> _Totals:
    total_bytes = round(statistics.fmean(sizes.values()) * files)
    totals = _Totals(total_bytes, estimated=["total_bytes"] if len(sizes) < files else [])
    if selection.kind in SUFFIX_KINDS.values():
        totals.samples = files
    if not (facts := survey.facts):
        return totals
    whole = len(facts) == files
    totals.pieces = round(statistics.fmean(each.pieces for each in facts.values()) * files)
    if not whole and totals.pieces != files:
        totals.estimated.append("pieces")
    if not survey.damage and all(each.samples is not None for each in facts.values()):
        scale = 1 if whole else total_bytes / sum(sizes[name] for name in facts)
        totals.samples = round(scale * sum(each.samples or 0 for each in facts.values()))
        if not (whole and all(each.exact for each in facts.values())):
            totals.estimated.append("samples")
    return totals


def _coverage(survey: Survey, files: int) -> list[str]:
    if 0 < len(survey.opened) < files:
        read = f"{len(survey.opened):,} of {files:,} files were opened"
    elif not all(each.exact for each in survey.facts.values()):
        read = "Only the start of each large file was read"
    else:
        return []
    return [f"{read}, so damage elsewhere would not be seen."]


def _sizes(store: Store, names: list[str], say: Say) -> dict[str, int]:
    """In random order, so that whatever fits in the time is a fair sample."""
    sizes, deadline_s = {}, time.monotonic() + _SIZING_LIMIT_S
    for name in random.Random(0).sample(names, min(len(names), _MAX_SIZED_FILES)):
        say("Reading file sizes")
        with reading(store, name):
            sizes[name] = store.size_bytes(name)
        if time.monotonic() > deadline_s and len(sizes) >= MAX_OPENED_FILES:
            break
    return sizes
