"""Races image decoders on the same images, once they are known to give the same pixels."""

import math
import statistics
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from PIL import Image

from stoker.tools.datasets.race import contenders
from stoker.tools.datasets.race.contender_process import ContenderProcess, Lost, Refused, Round
from stoker.tools.datasets.race.contenders import Picture, Pixels
from stoker.tools.datasets.race.pictures import draw
from stoker.tools.datasets.recognition import Selection
from stoker.tools.datasets.store import Say, Store
from stoker.tools.datasets.supervision import RaceRequest
from stoker.tools.errors import StokerError
from stoker.tools.evidence.dataset import (
    Contender,
    DatasetEvidence,
    DecoderRaceEvidence,
    LeftOut,
    Pace,
)

ROUNDS = 5
ROUND_S = 0.3
# Resampling filters differ in the finest detail, so blocks of this many pixels a side are compared.
_BLOCK_PIXELS = 4
_SAME_LEVELS = 8
# A decoder that is wrong on more of the images is at fault itself. Otherwise those images are.
_ODD_SHARE = 0.25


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


def race(
    store: Store, selection: Selection, evidence: DatasetEvidence, request: RaceRequest, say: Say
) -> DatasetEvidence:
    pictures, left_out = draw(store, selection, request.image_size, say)
    if not pictures:
        raise _no_images(store, left_out)
    with ExitStack() as closing:
        entries, indices = [], list(range(len(pictures)))
        reference = None
        for name in contenders.NAMES:
            entries.append(entry := _Entry(ContenderProcess(name, say)))
            closing.callback(entry.process.close)
            _check(entry, pictures, indices, request, say)
            if reference is None and not entry.reason:
                # What it refuses is damaged, and no other decoder need see that.
                reference, indices = entry, list(entry.blocks)
        if reference is None:
            raise StokerError(f"No decoder could run. For one, {entries[0].reason}.")
        odd = {n: f"it does not decode ({why})" for n, why in reference.refusals.items()}
        for entry in entries if indices else ():
            odd = {**_compare(entry, reference, pictures), **odd}
        left_out += [LeftOut(image=pictures[n].name, reason=why) for n, why in odd.items()]
        if not (indices := [n for n in indices if n not in odd]):
            raise _no_images(store, left_out)
        _run(entries, indices, request.workers, say)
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


def _check(
    entry: _Entry, pictures: list[Picture], indices: list[int], request: RaceRequest, say: Say
) -> None:
    process = entry.process
    try:
        say(f"Loading {process.name}")
        entry.version = process.load(pictures, request.image_size, request.workers)
        for index in indices:
            say(f"Checking the pixels of {process.name}")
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


def _compare(entry: _Entry, reference: _Entry, pictures: list[Picture]) -> dict[int, str]:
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


def _run(entries: list[_Entry], indices: list[int], threads: int, say: Say) -> None:
    """Contenders take turns, each round starting with another. Round 0 only warms them up."""
    # With few images, some threads would have nothing to do for much of a pass.
    indices = indices * (1 if threads == 1 else math.ceil(4 * threads / len(indices)))
    for number in range(ROUNDS + 1):
        running = [entry for entry in entries if not entry.reason]
        first = number % max(len(running), 1)
        for entry in running[first:] + running[:first]:
            title = f"round {number} of {ROUNDS}" if number else "the warm-up"
            say(f"Racing {entry.process.name}: {title}")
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
