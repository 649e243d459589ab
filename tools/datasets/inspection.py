"""Describes a data set from its listing and a bounded sample of its files."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from msgspec.structs import replace

from stoker.tools.datasets.formats import Shard, ShardFacts, looks_pickled
from stoker.tools.datasets.media import SUFFIX_KINDS, MediaSurvey
from stoker.tools.datasets.metering import LimitReached
from stoker.tools.datasets.recognition import Selection, training_split
from stoker.tools.datasets.store import Damaged, Store, reading
from stoker.tools.errors import MissingExtra
from stoker.tools.evidence.dataset import DELTA_LAKE, Damage, DatasetEvidence, Layout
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


class _FileSurvey:
    def __init__(self, selection: Selection) -> None:
        self._store, self._selection = selection.store, selection
        self._budget_bytes = _BUCKET_BUDGET_BYTES if self._store.in_bucket else _LOCAL_BUDGET_BYTES
        self.opened: list[str] = []
        self.facts: dict[str, ShardFacts] = {}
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
            self._store.say(f"Reading {name}")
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
                        self._store.say(f"Reading {name}")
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


def inspect(selection: Selection) -> DatasetEvidence:
    store, names, shard_type = selection.store, selection.names, selection.shard_type
    gaps = [*store.gaps, *selection.gaps]
    training = training_split(names) if shard_type and not store.follows_log else names
    if len(training) < len(names):
        gaps.append(f"Validation and test files ({len(names) - len(training):,}) were left out.")
        names = training
    unread_table = None if store.follows_log else store.table
    if unread_table:
        gaps.append(_unread_table_gap(unread_table))
    sizes = _sizes(store, names)
    survey = _FileSurvey(selection)
    survey.open_some(sizes)
    gaps += survey.gaps
    gaps += _coverage_gaps(survey, len(names))
    known, facts = not store.gaps and not unread_table, survey.facts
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
        chunking=chunkings[len(chunkings) // 2] if chunkings else None,
        compression=largest_first[0].compression if facts else None,
        images=survey.media.images() or (largest_first[0].images if facts else None),
        videos=survey.media.videos(),
        audio=survey.media.audio(),
        damage=survey.damage,
    )
    if known:
        layout = _with_totals(layout, selection, survey, sizes)
    every_size = streamed and known and len(sizes) == len(names)
    return DatasetEvidence(
        layout=layout,
        shard_bytes=[sizes[name] for name in names] if every_size else [],
        gaps=list(dict.fromkeys(gaps)),
    )


def _unread_table_gap(table: str) -> str:
    cause = f"This is a table of {table}, whose log Stoker does not read."
    if table == DELTA_LAKE:
        cause = f"This holds, or lies in, a {table} table. Name the table's own folder to judge it."
    return (
        f"{cause} The folder may hold files that the table has dropped, "
        "so their number and sizes were not judged."
    )


def _with_totals(
    layout: Layout, selection: Selection, survey: _FileSurvey, sizes: dict[str, int]
) -> Layout:
    """Returns the layout with its totals, scaled up from the files that were sized or opened."""
    files, facts = layout.listed_files or 0, survey.facts.values()
    total_bytes = round(statistics.fmean(sizes.values()) * files)
    estimated = ["total_bytes"] if len(sizes) < files else []
    samples, pieces = files if selection.kind in SUFFIX_KINDS.values() else None, None
    whole = len(facts) == files
    if facts:
        pieces = round(statistics.fmean(each.pieces for each in facts) * files)
        estimated += ["pieces"] if not whole and pieces != files else []
    if facts and not survey.damage and all(each.samples is not None for each in facts):
        scale = 1 if whole else total_bytes / sum(sizes[name] for name in survey.facts)
        samples = round(scale * sum(each.samples or 0 for each in facts))
        estimated += [] if whole and all(each.exact for each in facts) else ["samples"]
    pieces = pieces if layout.access == "stream" else None
    return replace(
        layout, total_bytes=total_bytes, samples=samples, pieces=pieces, estimated=estimated
    )


def _coverage_gaps(survey: _FileSurvey, files: int) -> list[str]:
    if 0 < len(survey.opened) < files:
        read = f"{len(survey.opened):,} of {files:,} files were opened"
    elif not all(each.exact for each in survey.facts.values()):
        read = "Only the start of each large file was read"
    else:
        return []
    return [f"{read}, so damage elsewhere would not be seen."]


def _sizes(store: Store, names: list[str]) -> dict[str, int]:
    """Returns the sizes of as many files as time allows, in random order for a fair sample."""
    sizes, deadline_s = {}, time.monotonic() + _SIZING_LIMIT_S
    for name in random.Random(0).sample(names, min(len(names), _MAX_SIZED_FILES)):
        store.say("Reading file sizes")
        with reading(store, name):
            sizes[name] = store.size_bytes(name)
        if time.monotonic() > deadline_s and len(sizes) >= MAX_OPENED_FILES:
            break
    return sizes
