"""Describes a data set from its listing and a bounded sample of its files."""

import random
import statistics
import time
from dataclasses import dataclass, field

from stoker.tools.datasets.damage import reading
from stoker.tools.datasets.media import SUFFIX_KINDS
from stoker.tools.datasets.recognition import Selection, training_split
from stoker.tools.datasets.store import Say, Store
from stoker.tools.datasets.survey import MAX_OPENED_FILES, Survey
from stoker.tools.evidence.dataset import DELTA_LAKE, DatasetEvidence, Layout

_MAX_SIZED_FILES = 20_000
_SIZING_LIMIT_S = 1.0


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
