"""Tells by their names which files, or database entries, are the parts of one sample."""

import io
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np

from stoker.tools.datasets.media import MAX_DECODED_PIXELS, kind_of, open_image
from stoker.tools.errors import StokerError

_WORD = re.compile(r"[^\W\d_]+(?:8bit)?|\d+")
_SUFFIX = re.compile(r"\.[a-zA-Z]\w*$")
# Words that say which part of a sample a file is: its input or some other, or surely a label.
_PART = (
    "image img jpegimage pngimage leftimg8bit photo rgb sat input data audio wav clip video text "
    "caption polygon color"
)
_LABEL = (
    "label lbl cls mask msk annotation ann anno target gt groundtruth seg segmentation depth txt "
    "segmentationclass segmentationobject trimap bbox transcript transcription xml json gtfine "
    "gtcoarse labelid labeltrainid instanceid"
)
# These name the two sides of a pair in some data sets, and classes in others.
_SIDE = (
    "lr hr lq hq low high noisy clean blur sharp hazy left right before after source mix x y flow"
)
_PART_WORDS, _LABEL_WORDS, _SIDE_WORDS = (
    {word + plural for word in text.split() for plural in ("", "s")}
    for text in (f"{_PART} {_LABEL}", _LABEL, _SIDE)
)
# These mark a label even within a word, as in labelsTr, but are too loose to pair by.
_LABEL_HINT = re.compile("label|mask|annot|semantic|matte|truth|manual")
# Below this share of the names, a match is taken for chance. A glance finds any more common.
_CHANCE_SHARE, _GLANCED_NAMES = 0.01, 5000
_STRAY_SHARE, _MAX_STRAYS = 0.1, 12
# Files that share a number are a pair if most are nearer to each other than to a third.
_COMPARED_TWINS, _AGREEING_SHARE, _ALIKE_FACTOR = 16, 0.8, 0.7
_MASK_COLORS = 32
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

LOOSE_FORMAT = "files"
_PAIRED_SHARE = 0.5


class Unpaired(StokerError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"A conversion could part inputs from their labels, as {cause}. "
            "Stoker joins only loose files that are named alike: images/1.jpg and masks/1.png."
        )
        self.cause = cause


def words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def label_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word in _LABEL_WORDS)


def role(name: str) -> set[str]:
    """Returns the words by which a name may be the label, or the other side, of something."""
    return {word for word in words(name) if word in _LABEL_WORDS or word in _SIDE_WORDS}


def sample_key(name: str) -> str:
    """Returns the name without the words for a part: masks/train/1_gt.png gives "train 1"."""
    return " ".join(word for word in words(_SUFFIX.sub("", name)) if word not in _PART_WORDS)


def serial(name: str) -> str:
    """Returns the numbers in a base name, except a scale such as x2. Without any, its stem."""
    stem = _SUFFIX.sub("", name.rpartition("/")[2])
    return " ".join(re.findall(r"\d+", re.sub(r"(?<=\d)x\d$", "", stem))) or stem


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without_labels(names: list[str]) -> list[str]:
    """Leaves out masks/1.png where there is an images/1.jpg, and masks that lack their image."""
    some = random.Random(0).sample(names, min(len(names), _GLANCED_NAMES))
    if not any(map(label_words, some)):
        return names
    labels, alone = set(), []
    for group in grouped(names, sample_key).values():
        fewest = min(len(label_words(name)) for name in group)
        labels |= {name for name in group if len(label_words(name)) > fewest}
        alone += group if len(group) == 1 else []
    if len(labels) < _CHANCE_SHARE * len(names):
        return names
    roles = set(map(label_words, labels))
    labels |= {name for name in alone if label_words(name) in roles}
    return [name for name in names if name not in labels]


def pair(inputs: list[str], names: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns each input's parts, itself first, and the names that belong to no single input."""
    parts = {name: [name] for name in inputs}
    strays: list[str] = []
    if others := sorted(name for name in names if name not in parts):
        by_stem = grouped(inputs, lambda name: os.path.splitext(name)[0])
        by_key = grouped(inputs, sample_key)
    for name in others:
        stem = name.rpartition(".")[0]
        beside = by_stem.get(stem) or by_stem.get(stem.rpartition(".")[0])
        owners = beside or by_key.get(sample_key(name)) or by_key.get(sample_key(stem), [])
        (parts[owners[0]] if len(owners) == 1 else strays).append(name)
    return parts, strays


def field_name(name: str, input_name: str) -> str:
    """Returns what sets a part's name apart from its input's: masks/1.png gives masks.png."""
    stem = os.path.splitext(input_name)[0]
    if name.startswith(stem):
        return name.removeprefix(stem)
    shared = words(stem)
    return ".".join(dict.fromkeys(word for word in words(name) if word not in shared))


def check(inputs: Collection[str], strays: list[str], read: Callable[[str], bytes]) -> None:
    """Raises if labels seem to be left over, or to be taken for samples."""
    keys = set(map(sample_key, inputs)) if strays else set()
    if torn := next((name for name in strays if sample_key(name) in keys), None):
        raise Unpaired(f"{torn} matches more than one input")
    marks = {
        name: sum(word in _LABEL_WORDS or bool(_LABEL_HINT.search(word)) for word in words(name))
        for name in inputs
    }
    fewest = min(marks.values(), default=0)
    marked = [name for name, count in marks.items() if count > fewest]
    if len(lost := strays + marked) > max(_STRAY_SHARE * len(inputs), _MAX_STRAYS):
        raise Unpaired(f"{min(lost)} and others like it seem to be labels that stand alone")
    stems = {_SUFFIX.sub("", name.rpartition("/")[2]) for name in inputs}
    if 1 < len(stems) <= min(len(inputs) / 8, _MAX_STRAYS) and not min(stems).isdigit():
        raise Unpaired(f"each folder's {min(stems)} and {max(stems)} may be one sample or two")
    families = [sorted(each) for each in grouped(inputs, serial).values() if len(each) > 1]
    if len(families) >= min(len(inputs) / 4, _MAX_STRAYS):
        some = random.Random(0).sample(families, min(len(families), _COMPARED_TWINS))
        twins = [(family[0], family[-1]) for family in some]
        if twins and _seem_paired(twins, read):
            raise Unpaired("{} and {} may be one sample or two".format(*twins[0]))


def _seem_paired(twins: list[tuple[str, str]], read: Callable[[str], bytes]) -> bool:
    """Returns whether files of one number are parts of a sample, or classes that reuse names."""
    looks = {name: _type_and_thumbnail(read(name)) for twin in twins for name in twin}
    signs = 0
    for (one, other), (_, stranger) in zip(twins, [*twins[1:], twins[0]], strict=True):
        differing = set(words(one)) ^ set(words(other))
        is_named = bool(differing & (_PART_WORDS | _SIDE_WORDS)) or differing >= {"a", "b"}
        near, far = (np.abs(looks[one][1] - looks[name][1]).mean() for name in (other, stranger))
        signs += is_named or looks[one][0] != looks[other][0] or 0 < near < _ALIKE_FACTOR * far
    return signs >= _AGREEING_SHARE * len(twins)


def _type_and_thumbnail(content: bytes) -> tuple[object, Any]:
    """Returns a file's type, and a thumbnail if it is an image."""
    try:
        image = open_image(io.BytesIO(content))
        if image.width * image.height <= MAX_DECODED_PIXELS:
            pixels = np.asarray(image.convert("L").resize((8, 8)), float)
            is_mask = image.getcolors(_MASK_COLORS) is not None
            return (image.format, image.mode, is_mask), pixels - pixels.mean()
    except Exception:  # each of Pillow's readers has errors of its own
        pass
    array_header = content.partition(b"\n")[0] if content.startswith(b"\x93NUMPY") else None
    return (kind_of(content), len(content) < 100, array_header), 0


def without_masks(images: list[str]) -> list[str]:
    """Leaves out 1.png where there is a 1.jpg, if such pairs are too common to be chance."""
    pngs = {name for name in images if name[-4:].lower() == ".png"}
    stems = {name.rpartition(".")[0] for name in images if name not in pngs} if pngs else set()
    masks = {name for name in pngs if not stems.isdisjoint(_stems(name))}
    if not masks or len(masks) < _PAIRED_SHARE * max(len(pngs), len(stems)):
        return images
    return [name for name in images if name not in masks]


def _stems(sidecar: str) -> tuple[str, str]:
    """Returns the stems of the samples that a file may belong to: 1.seg.png gives 1.seg and 1."""
    stem = sidecar.rpartition(".")[0]
    return stem, stem.rpartition(".")[0]
