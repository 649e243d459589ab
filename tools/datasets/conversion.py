"""What the conversion scripts share: reading any data set as samples, and dealing them out."""

import argparse
import json
import math
import os
import random
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from stoker.tools.datasets import pairing
from stoker.tools.datasets.formats import Sample, Shard, make_sample, sample_bytes
from stoker.tools.datasets.recognition import Selection, recognise, training_split
from stoker.tools.datasets.store import Store, open_store, reading
from stoker.tools.errors import StokerError

MANIFEST = "shards.json"
_MAX_SHARD_BYTES = 256_000_000
_MIN_SHARD_BYTES = 1_000_000
_WANTED_SHARDS = 256
_COMPARED_BYTES = 4_000_000
_COMPARED_SHARDS, _COMPARED_SAMPLES = 8, 8

Parts = list[str]
Writer = Callable[[Iterable[Sample], Path], None]


def file_groups(selection: Selection) -> list[Parts]:
    """Returns the training files in groups: each shard alone, or each sample's parts together.

    Loose samples are shuffled, as a stream cannot undo an order by class.
    """
    store = selection.store
    if store.table:
        raise StokerError(
            f"{store.location} is a table of {store.table}: its files may hold rows that were "
            "deleted. Export the table to plain Parquet, and name that."
        )
    names = training_split(selection.names)
    if selection.shard_type:
        _check_shards(store, selection.shard_type, names)
        return [[name] for name in names]

    def read(name: str) -> bytes:
        store.say("Looking for labels that have no input")
        with reading(store, name), store.open(name) as file:
            return file.read(_COMPARED_BYTES)

    store.say("Matching labels to inputs")
    parts, strays = pairing.pair(selection.names, store.names)
    pairing.check(names, strays, read)
    return random.Random(0).sample([parts[name] for name in names], len(names))


def _check_shards(store: Store, shard_type: type[Shard], names: list[str]) -> None:
    """Raises if one shard seems to hold the labels of another, as y.h5 does for x.h5."""
    seen: dict[str, set[str]] = {}
    series = pairing.grouped(names, lambda name: re.sub(r"\d+", "", name))
    for name, *_ in islice(series.values(), _COMPARED_SHARDS if len(series) > 1 else 0):
        with reading(store, name), shard_type(store, name) as shard:
            fields = {
                field for sample in islice(shard.samples(), _COMPARED_SAMPLES) for field in sample
            }
        for other, theirs in seen.items():
            if pairing.role(name) != pairing.role(other) or (fields - theirs and theirs - fields):
                raise pairing.Unpaired(f"{other} and {name} may hold parts of the same samples")
        seen[name] = fields


def read_samples(selection: Selection, groups: list[Parts]) -> Iterator[tuple[Parts, Sample]]:
    """Yields each sample, with the files that it came from."""
    store = selection.store
    for group in groups:
        with reading(store, group[0]):
            if selection.shard_type:
                with selection.shard_type(store, group[0]) as shard:
                    yield from ((group, sample) for sample in shard.whole_samples())
            else:
                yield group, _loose_sample(store, group)


def _loose_sample(store: Store, group: Parts) -> Sample:
    fields = []
    for name in group:
        with store.open(name) as file:
            fields.append((pairing.field_name(name, group[0]), file.read()))
    return make_sample(group[0], fields)


def write_shards(
    shards: Iterable[Iterable[Sample]], folder: Path, write: Writer, suffix: str
) -> int:
    """Writes the shards and a manifest of their counts. Returns the number of samples."""
    counts: Counter[str] = Counter()

    def counted(samples: Iterable[Sample], name: str) -> Iterator[Sample]:
        for sample in samples:
            counts[name] += 1
            yield sample

    for number, samples in enumerate(shards):
        name = f"shard-{number:06d}{suffix}"
        write(counted(samples, name), folder / name)
    (folder / MANIFEST).write_text(json.dumps(counts, indent=1))
    return sum(counts.values())


def main(write: Writer, suffix: str, sharded: bool) -> None:
    parser = argparse.ArgumentParser(description=f"Converts a data set to {suffix} files.")
    parser.add_argument("source", help="a path or URL that `stoker dataset` recognises")
    parser.add_argument("target", type=Path, help="a folder that does not exist yet")
    if sharded:
        parser.add_argument("--shard-mb", type=float, help="default: 256, or less for small sets")
    options = parser.parse_args()
    shard_bytes = (options.shard_mb or 0) * 1e6 if sharded else math.inf
    if options.target.exists():
        parser.error(f"{options.target} exists already")
    try:
        options.target.mkdir(parents=True)
        try:
            print(_convert(options.source, options.target, write, suffix, shard_bytes))
        except BaseException:
            shutil.rmtree(options.target)
            raise
    except (StokerError, OSError) as error:
        sys.exit(f"Nothing was converted. {error}")


def _convert(source: str, target: Path, write: Writer, suffix: str, shard_bytes: float) -> str:
    store = open_store(source, lambda _: None, whole=True)
    selection = recognise(store)
    groups = file_groups(selection)
    if not shard_bytes:
        some = random.Random(0).sample(groups, min(len(groups), 100))
        total_bytes = sum(map(store.size_bytes, chain(*some))) / len(some) * len(groups)
        shard_bytes = min(max(total_bytes / _WANTED_SHARDS, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    samples = (sample for _, sample in read_samples(selection, groups))
    count = write_shards(_cut(samples, shard_bytes), target, write, suffix)
    lines = [f"Wrote {count:,} samples to {os.path.abspath(target)}.", *store.gaps]
    if unused := set(store.names).difference(*groups):
        lines.append(f"Files left out: {len(unused):,}, such as {min(unused)!r}.")
        lines.append("Keep any table of labels among them: stoker_id names each sample's source.")
    return "\n".join(lines)


def _cut(samples: Iterator[Sample], shard_bytes: float) -> Iterator[Iterator[Sample]]:
    def shard(first: Sample) -> Iterator[Sample]:
        taken_bytes = 0
        for sample in chain([first], samples):
            yield sample
            if (taken_bytes := taken_bytes + sample_bytes(sample)) >= shard_bytes:
                return

    return map(shard, samples)
