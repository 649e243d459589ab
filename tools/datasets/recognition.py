"""Decides which of the listed files are the data set, and in which format."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass, field

from stoker.tools.datasets import pairing
from stoker.tools.datasets.formats import Shard, all_formats
from stoker.tools.datasets.media import SUFFIX_KINDS
from stoker.tools.datasets.metering import plain_head
from stoker.tools.datasets.pairing import LOOSE_FORMAT, without_masks
from stoker.tools.datasets.store import Store, readable

_MAX_GROUPS = 24
_FILES_WEIGHED = 8
_HEAD_BYTES = 4096
# So that an unpacked folder outweighs the archive that still lies in it.
_WEIGHT_OF_A_FILE_BYTES = 4096
_NOTABLE_SHARE = 0.1
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|val(?:id|idation)?|test|dev|eval)(?![a-z])")
_NOTES = "notes"
_NUMBERED = re.compile(r"\d(\.[^/]*)?$|\d{4}[^/]*$")
_MAX_STRAYS = 16


@dataclass(frozen=True)
class Selection:
    """The files of a store that are the data set itself."""

    store: Store
    # None for a folder of files.
    shard_type: type[Shard] | None
    # "images", "audio" or "videos", or the suffix of files that Stoker does not read.
    kind: str
    # In name order.
    names: list[str]
    gaps: list[str] = field(default_factory=list)

    @property
    def format(self) -> str:
        return self.shard_type.format if self.shard_type else LOOSE_FORMAT


def recognise(store: Store) -> Selection:
    """Selects the kind of file that holds the most bytes. The rest are labels and indexes."""
    formats = {each.format: each for each in all_formats()}
    names: dict[str, list[str]] = defaultdict(list)
    weights: dict[str, float] = defaultdict(float)
    for suffix, group in _by_suffix(store.names, formats):
        store.say(f"Looking at {suffix or 'other'} files")
        picked = random.Random(0).sample(group, min(len(group), _FILES_WEIGHED))
        with readable():
            sizes = {name: store.size_bytes(name) for name in picked}
        kind = _kind(store, suffix, sorted(sizes, key=sizes.__getitem__)[-2:], formats)
        names[kind] += group
        weights[kind] += len(group) * (sum(sizes.values()) / len(sizes) + _WEIGHT_OF_A_FILE_BYTES)

    if len(weights) > 1:
        weights.pop(_NOTES, None)

    def rank(kind: str) -> float:
        if kind == "jsonl" and weights.keys() & SUFFIX_KINDS.values():
            return weights[kind] / 3  # beside media, it is their table of labels
        # Captions and annotations can outweigh small samples, but not by much.
        return weights[kind] * (3 if kind in formats or kind in SUFFIX_KINDS.values() else 1)

    kind = max(weights, key=rank)
    nouns = {each: f"{each} files" if each in formats else each for each in weights}
    gaps = [
        f"Only the {nouns[kind]} were judged, not the {nouns[other]} beside them "
        f"({len(names[other]):,})."
        for other in weights
        if other != kind and rank(other) > _NOTABLE_SHARE * rank(kind)
        if other in formats or other in SUFFIX_KINDS.values() or weights[other] > weights[kind]
    ]
    if kind == "images":
        names[kind] = without_masks(names[kind])
    if not (shard_type := formats.get(kind)):
        store.say("Matching labels to inputs")
        names[kind] = pairing.without_labels(names[kind])
    strays = _strays(store, names[kind], shard_type) if shard_type else []
    gaps += [f"{name} is not {kind} by name or content, and was left out." for name in strays[:3]]
    if shard_type and shard_type.by_products:
        copies = set(filter(shard_type.by_products.search, names[kind]))
        if 0 < len(copies) < len(names[kind]):
            names[kind] = [name for name in names[kind] if name not in copies]
            gaps.append(f"Cached copies ({len(copies):,}), such as {min(copies)}, were left out.")
    kept = sorted(name for name in names[kind] if name not in strays)
    return Selection(store, shard_type, kind, kept, gaps)


def _strays(store: Store, names: list[str], shard_type: type[Shard]) -> list[str]:
    """Returns the files, such as `checksums`, that share the shards' suffix but are no shards."""
    unsure = [name for name in names if not name.lower().endswith(shard_type.suffixes)]
    unnumbered = [name for name in unsure if not _NUMBERED.search(name)]
    heads = {name: _head(store, name) for name in unnumbered[:_MAX_STRAYS]}
    strays = [name for name, head in heads.items() if head and not shard_type.recognises(head)]
    return strays if len(strays) < len(names) else []


def _head(store: Store, name: str) -> bytes:
    try:
        with store.open(name) as file:
            return plain_head(file.read(_HEAD_BYTES))
    except OSError:  # reported if this file turns out to be data
        return b""


def training_split(names: list[str]) -> list[str]:
    """Leaves out validation and test files, where nearly every name says which it is."""
    training, marked = [], 0
    for name in names:
        if match := _SPLIT.search(name.lower()):
            marked += 1
            training += [name] if match[1] else []
    return training if training and marked >= 0.9 * len(names) else names


def _by_suffix(names: list[str], formats: dict[str, type[Shard]]) -> list[tuple[str, list[str]]]:
    endings: dict[str, list[str]] = defaultdict(list)
    for name in names:
        dot = name.rfind(".")
        ending = name[dot:] if dot > name.rfind("/") else ""
        endings[ending].append(name)
    groups: dict[str, list[str]] = defaultdict(list)
    for ending, group in endings.items():
        # TensorFlow numbers its shards last: train.tfrecord-00003-of-00128.
        suffix = re.sub(r"[-_.]?\d{3,}(-of-\d+)?$", "", ending.lower())
        if suffix in (".gz", ".bz2", ".xz", ".zst", ".zstd", ".mdb", ""):
            for name in group:
                groups[_long_suffix(name, suffix, formats)].append(name)
        else:
            groups[suffix] += group
    known = {*SUFFIX_KINDS, *(suffix for each in formats.values() for suffix in each.suffixes)}
    ordered = sorted(groups.items(), key=lambda pair: (pair[0] not in known, -len(pair[1])))
    return ordered[:_MAX_GROUPS]


def _long_suffix(name: str, suffix: str, formats: dict[str, type[Shard]]) -> str:
    if not suffix:  # README and _SUCCESS lie beside train-00003-of-00128
        base = name.rpartition("/")[2]
        return "" if base[-1].isdigit() or not (base[0] == "_" or base.isupper()) else _NOTES
    suffixes = (each for shard_type in formats.values() for each in shard_type.suffixes)
    return next((each for each in suffixes if name.lower().endswith(each)), suffix)


def _kind(store: Store, suffix: str, names: list[str], formats: dict[str, type[Shard]]) -> str:
    """Names a group's kind by content, or else by suffix, so that a damaged shard is known too."""
    if suffix in SUFFIX_KINDS:
        return SUFFIX_KINDS[suffix]
    if suffix in (_NOTES, ".md"):
        return _NOTES
    for name in names:
        head = _head(store, name)
        for shard_type in formats.values():
            if shard_type.recognises(head):
                return shard_type.format
    named = (each.format for each in formats.values() if suffix in each.suffixes)
    return next(named, f"{suffix} files" if suffix else "files without a suffix")
