"""Races image decoders on the same images, once they are known to give the same pixels."""

import io
import math
import random
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from msgspec.structs import replace
from PIL import Image

from stoker.tools.datasets.formats import ID_FIELD, Shard
from stoker.tools.datasets.media import (
    MAX_DECODED_PIXELS,
    SUFFIX_KINDS,
    image_codec,
    kind_of,
    open_image,
)
from stoker.tools.datasets.metering import LimitReached
from stoker.tools.datasets.race import contenders
from stoker.tools.datasets.race.contenders import (
    ContenderProcess,
    Lost,
    Picture,
    Pixels,
    Refused,
    Round,
)
from stoker.tools.datasets.recognition import Selection
from stoker.tools.datasets.store import Damaged, Store, reading
from stoker.tools.datasets.supervision import RaceRequest
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import (
    Contender,
    DatasetEvidence,
    DecoderRaceEvidence,
    LeftOut,
    Pace,
)
from stoker.tools.storage.objects import CapReached

ROUNDS = 5
ROUND_S = 0.3
# Resampling filters differ in the finest detail, so blocks of this many pixels a side are compared.
_BLOCK_PIXELS = 4
_SAME_LEVELS = 8
# A decoder that is wrong on more of the images is at fault itself. Otherwise those images are.
_ODD_SHARE = 0.25

MAX_IMAGES = 128
# Decoded and resized. One pass then takes about a second of one core.
_MAX_PIXELS = 150_000_000
_MAX_BYTES = 64_000_000
_MAX_SHARDS = 8
_SHARD_LIMIT_BYTES = 256_000_000
_DRAWING_LIMIT_S = 20.0


@dataclass
class _Entry:
    process: ContenderProcess
    version: str | None = None
    reason: str | None = None
    # Each by the image's index.
    blocks: dict[int, Pixels] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    differences: dict[int, float] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)

    def retire(self, reason: object) -> None:
        self.reason = str(reason)
        self.process.close()


def race(selection: Selection, evidence: DatasetEvidence, request: RaceRequest) -> DatasetEvidence:
    store = selection.store
    pictures, left_out = draw_pictures(selection, request.image_size)
    if not pictures:
        raise _no_images(store, left_out)
    with ExitStack() as closing:
        entries, indices = [], list(range(len(pictures)))
        reference = None
        for name in contenders.NAMES:
            entries.append(entry := _Entry(ContenderProcess(name, store.say)))
            closing.callback(entry.process.close)
            _check_pixels(entry, pictures, indices, request)
            if reference is None and not entry.reason:
                # What it refuses is damaged, and no other decoder need see that.
                reference, indices = entry, list(entry.blocks)
        if reference is None:
            raise StokerError(f"No decoder could run. For one, {entries[0].reason}.")
        odd = {n: f"it does not decode ({why})" for n, why in reference.refusals.items()}
        for entry in entries if indices else ():
            odd = {**_odd_images(entry, reference, pictures), **odd}
        left_out += [LeftOut(image=pictures[n].name, reason=why) for n, why in odd.items()]
        if not (indices := [n for n in indices if n not in odd]):
            raise _no_images(store, left_out)
        _run_rounds(entries, indices, request.workers)
    result = DecoderRaceEvidence(
        images=len(indices),
        codecs=dict(Counter(pictures[n].codec for n in indices).most_common()),
        encoded_bytes=sum(len(pictures[n].content) for n in indices),
        image_size=request.image_size,
        threads=request.workers,
        rounds=ROUNDS,
        reference=reference.process.name,
        contenders=[_result(entry, indices) for entry in entries],
        left_out=left_out,
        enlarged_images=sum(
            min(pictures[n].width, pictures[n].height) < request.image_size for n in indices
        ),
    )
    return replace(evidence, decoder_race=result)


def _no_images(store: Store, left_out: list[LeftOut]) -> StokerError:
    if left_out:
        return StokerError(
            f"No race was run, as no image that was drawn could be used ({left_out[0].image}: "
            f"{left_out[0].reason}). Check that the files are whole."
        )
    return StokerError(
        f"No race was run, as no encoded images were found in {store.location}. Name a folder of "
        "JPEG, PNG or other image files, or shards that hold them."
    )


def _check_pixels(
    entry: _Entry, pictures: list[Picture], indices: list[int], request: RaceRequest
) -> None:
    process = entry.process
    try:
        process.say(f"Loading {process.name}")
        entry.version = process.load(pictures, request.image_size, request.workers)
        for index in indices:
            process.say(f"Checking the pixels of {process.name}")
            try:
                pixels = process.pixels(index, pictures[index].name)
            except Refused as error:
                entry.refusals[index] = str(error)
                continue
            if pixels.shape == (request.image_size, request.image_size, 3):
                entry.blocks[index] = np.asarray(Image.fromarray(pixels).reduce(_BLOCK_PIXELS))
            else:
                entry.refusals[index] = f"it gave an array of shape {pixels.shape}"
    except (Refused, Lost) as error:
        entry.retire(error)


def _odd_images(entry: _Entry, reference: _Entry, pictures: list[Picture]) -> dict[int, str]:
    """Returns the odd images, which would make the race unfair to someone."""
    name, count = entry.process.name, len(reference.blocks)
    if entry.reason or entry is reference:
        entry.differences = dict.fromkeys(entry.blocks, 0.0)
        return {}
    if len(entry.refusals) > _ODD_SHARE * count:
        index, why = next(iter(entry.refusals.items()))
        example = f"{pictures[index].name}: {why}"
        entry.retire(f"it cannot decode {len(entry.refusals)} of the {count} images ({example})")
        return {}
    for index, blocks in entry.blocks.items():
        entry.differences[index] = float(
            np.abs(blocks - reference.blocks[index].astype(int)).mean()
        )
    odd = {n: f"{name} cannot decode it ({why})" for n, why in entry.refusals.items()}
    unlike = [n for n, levels in entry.differences.items() if levels > _SAME_LEVELS]
    if len(unlike) <= _ODD_SHARE * count:
        odd |= dict.fromkeys(unlike, f"{name} and {reference.process.name} give different pixels")
    return odd


def _run_rounds(entries: list[_Entry], indices: list[int], threads: int) -> None:
    """Times the contenders in turn, each round starting with another. Round 0 is a warm-up."""
    # With few images, some threads would have nothing to do for much of a pass.
    indices = indices * (1 if threads == 1 else math.ceil(4 * threads / len(indices)))
    for number in range(ROUNDS + 1):
        running = [entry for entry in entries if not entry.reason]
        first = number % max(len(running), 1)
        for entry in running[first:] + running[:first]:
            title = f"round {number} of {ROUNDS}" if number else "the warm-up"
            entry.process.say(f"Racing {entry.process.name}: {title}")
            try:
                entry.rounds.append(entry.process.round(indices, ROUND_S if number else 0, title))
            except Refused as error:
                entry.retire(f"it failed in {title} ({error})")
            except Lost as error:
                entry.retire(error)


def _result(entry: _Entry, indices: list[int]) -> Contender:
    contender = Contender(name=entry.process.name, version=entry.version, reason=entry.reason)
    if entry.reason:
        return contender
    rounds, differences = entry.rounds[1:], [entry.differences[n] for n in indices]
    rates = [each.images / each.seconds for each in rounds]
    pace = Pace(
        images_per_s=statistics.median(rates),
        slowest_images_per_s=min(rates),
        fastest_images_per_s=max(rates),
        cpu_s_per_image=statistics.median(each.cpu_s / each.images for each in rounds),
    )
    return replace(
        contender,
        pace=pace,
        pixel_difference=statistics.fmean(differences),
        same_pixels=max(differences) <= _SAME_LEVELS,
    )


def draw_pictures(selection: Selection, size: int) -> tuple[list[Picture], list[LeftOut]]:
    """Returns random loose images or the first of several shards, and the files left out."""
    pictures: list[Picture] = []
    left_out: list[LeftOut] = []
    store, deadline_s = selection.store, time.monotonic() + _DRAWING_LIMIT_S
    found = _loose_images(selection, left_out)
    if selection.shard_type:
        found = _packed_images(store, selection.shard_type, selection.names, left_out)
    with suppress(CapReached):
        for name, content in islice(found, 4 * MAX_IMAGES):
            store.say("Reading a sample of the images")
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


def _loose_images(selection: Selection, left_out: list[LeftOut]) -> Iterator[tuple[str, bytes]]:
    store, names = selection.store, selection.names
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


def _packed_images(
    store: Store, shard_type: type[Shard], names: list[str], left_out: list[LeftOut]
) -> Iterator[tuple[str, bytes]]:
    """Yields each sample's largest image, which is taken for its input and not a mask."""
    share = MAX_IMAGES // min(len(names), _MAX_SHARDS) + 1
    has_images = False
    for number, name in enumerate(random.Random(0).sample(names, min(len(names), MAX_IMAGES))):
        if number >= _MAX_SHARDS and not has_images:
            return
        try:
            with reading(store, name), shard_type(store, name, _SHARD_LIMIT_BYTES) as shard:
                for sample in islice(shard.samples(), share):
                    store.say("Reading a sample of the images")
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
