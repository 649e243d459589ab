"""Draws encoded images from a data set, to be held in memory."""

import io
import random
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from stoker.tools.datasets.damage import Damaged, reading
from stoker.tools.datasets.formats import Shard
from stoker.tools.datasets.media import (
    MAX_DECODED_PIXELS,
    SUFFIX_KINDS,
    image_codec,
    kind_of,
    open_image,
)
from stoker.tools.datasets.metering import LimitReached
from stoker.tools.datasets.race.contenders import Picture
from stoker.tools.datasets.recognition import Selection
from stoker.tools.datasets.samples import ID_FIELD
from stoker.tools.datasets.store import Say, Store
from stoker.tools.evidence.dataset import LeftOut
from stoker.tools.storage.objects import CapReached

MAX_IMAGES = 128
# Decoded and resized. One pass then takes about a second of one core.
_MAX_PIXELS = 150_000_000
_MAX_BYTES = 64_000_000
_MAX_SHARDS = 8
_SHARD_LIMIT_BYTES = 256_000_000
_DRAWING_LIMIT_S = 20.0


def draw(
    store: Store, selection: Selection, size: int, say: Say
) -> tuple[list[Picture], list[LeftOut]]:
    """Loose files at random; of shards, the start of several."""
    pictures: list[Picture] = []
    left_out: list[LeftOut] = []
    shard_type, deadline_s = selection.shard_type, time.monotonic() + _DRAWING_LIMIT_S
    found = _loose(store, selection, left_out)
    if shard_type:
        found = _packed(store, shard_type, selection.names, left_out, say)
    with suppress(CapReached):
        for name, content in islice(found, 4 * MAX_IMAGES):
            say("Reading a sample of the images")
            try:
                pictures.append(_picture(name, content))
            except Exception as error:  # each of Pillow's readers has errors of its own
                left_out.append(LeftOut(image=name, reason=str(error)))
            if _is_full(pictures, size) or time.monotonic() > deadline_s:
                break
    return pictures, left_out


def _is_full(pictures: list[Picture], size: int) -> bool:
    return (
        len(pictures) >= MAX_IMAGES
        or sum(each.width * each.height + size**2 for each in pictures) >= _MAX_PIXELS
        or sum(len(each.content) for each in pictures) >= _MAX_BYTES
    )


def _picture(name: str, content: bytes) -> Picture:
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES // 10**6} MB")
    with warnings.catch_warnings(action="ignore"):
        image = open_image(io.BytesIO(content))
    if image.width * image.height > MAX_DECODED_PIXELS:
        raise ValueError(f"it has over {MAX_DECODED_PIXELS // 10**6} million pixels")
    return Picture(name, content, image_codec(image), image.width, image.height)


def _loose(
    store: Store, selection: Selection, left_out: list[LeftOut]
) -> Iterator[tuple[str, bytes]]:
    names = selection.names
    if selection.kind != "images":  # they may lie beside larger files, such as depth maps
        suffixes = tuple(suffix for suffix, kind in SUFFIX_KINDS.items() if kind == "images")
        names = sorted(name for name in store.names if name.lower().endswith(suffixes))
    for name in random.Random(0).sample(names, min(len(names), 4 * MAX_IMAGES)):
        try:
            with store.open(name) as file:
                content = file.read(min(store.size_bytes(name), _MAX_BYTES + 1))
        except OSError as error:
            left_out.append(LeftOut(image=name, reason=error.strerror or str(error)))
        else:
            yield name, content


def _packed(
    store: Store, shard_type: type[Shard], names: list[str], left_out: list[LeftOut], say: Say
) -> Iterator[tuple[str, bytes]]:
    """A sample's largest image is taken for its input, and any others for masks."""
    share = MAX_IMAGES // min(len(names), _MAX_SHARDS) + 1
    has_images = False
    for number, name in enumerate(random.Random(0).sample(names, min(len(names), MAX_IMAGES))):
        if number >= _MAX_SHARDS and not has_images:
            return
        try:
            with reading(store, name), shard_type(store, name, _SHARD_LIMIT_BYTES) as shard:
                for sample in islice(shard.samples(), share):
                    say("Reading a sample of the images")
                    images = [each for each in sample.values() if _starts_like_an_image(each)]
                    if images:
                        has_images = True
                        yield sample[ID_FIELD].decode(errors="replace"), max(images, key=len)
        except Damaged as error:
            left_out.append(LeftOut(image=name, reason=error.problem))
        except LimitReached:
            left_out.append(LeftOut(image=name, reason="its pieces are too large to read"))
            return


def _starts_like_an_image(content: bytes) -> bool:
    is_bitmap = content[:2] == b"BM" and int.from_bytes(content[2:6], "little") == len(content)
    return is_bitmap or kind_of(content) == "images"
