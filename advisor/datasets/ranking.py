"""Ranks a race's formats or decoders, and says whether changing to the fastest is worth it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import asdict

from stoker.advisor.judging.fixes import Need
from stoker.advisor.report.dataset import DecoderRace, Race, shuffled_lap, title_of
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.units import counted, number
from stoker.tools.evidence.dataset import (
    ORIGINAL,
    Cache,
    DecoderRaceEvidence,
    Lap,
    Pace,
    RaceEvidence,
)

# A smaller gain on a sample is not worth rewriting a data set for.
_WORTHWHILE_SPEEDUP = 1.25
# A warm pass over a small copy flatters it, as the whole converted data set is read more slowly.
_WORTHWHILE_WARM_SPEEDUP = 1.6
_POOR_SHUFFLE = 0.8
_GUIDES = {
    "hdf5": "hdf5-chunks",
    "lmdb": "lmdb",
    "parquet": "parquet-row-groups",
    "tfrecord": "tfrecord",
    "webdataset": "webdataset-shards",
}

_PILLOW = "pillow"
_ON_THE_GPU = "dali_mixed"
# Rounds that follow one another closely vary less than runs do.
_NOISE_FACTOR = 1.1
_FEW_IMAGES = 16
_UNDISTURBED_SHARE = 0.75
_NAMED_IMAGES = 3
_CALLS = {
    "pillow_draft": 'call image.draft("RGB", ({size}, {size})) right after Image.open',
    "opencv": "decode with cv2.imdecode (flags IMREAD_COLOR | IMREAD_IGNORE_ORIENTATION), resize "
    "with INTER_AREA, convert BGR to RGB, and call cv2.setNumThreads(0) in each worker",
    "torchvision": "decode with torchvision.io.decode_image, and resize the uint8 tensor with "
    "transforms.v2",
    "dali_cpu": 'use a DALI pipeline with fn.decoders.image(device="cpu")',
    "dali_mixed": 'use a DALI pipeline with fn.decoders.image(device="mixed")',
}
_RISKS = {
    "pillow_draft": "A small random crop of a drafted image loses detail.",
    "dali_mixed": "It takes GPU time and memory from training, which this race did not run.",
}


class Rates(NamedTuple):
    """An entrant's samples or images a second, over a race's rounds."""

    median: float
    slowest: float
    fastest: float

    def clearly_beats(self, rival: "Rates", least_speedup: float) -> bool:
        """Returns whether it is that much faster, and won in every round."""
        return self.slowest > rival.fastest and self.median >= least_speedup * rival.median


def rank_entrants(evidence: RaceEvidence, twin: str | None = None) -> Race:
    """Ranks the formats by shuffled passes: warm if the data fits in memory, else cold.

    `twin` is a copy that differs from the original only in its reader. The gain is over the
    faster of the two, or it would be that over Stoker's general reader.
    """
    states = {lap.cache for each in evidence.entrants if (lap := shuffled_lap(each, "cold"))}
    cache: Cache = "warm" if "warm" in states else "cold" if states == {"cold"} else "unknown"
    warm = [shuffled_lap(each, "warm") for each in evidence.entrants]
    if evidence.fits_in_memory and all(lap and lap.cache == "warm" for lap in warm):
        cache = "warm"
    laps = {each.format: lap for each in evidence.entrants if (lap := shuffled_lap(each, cache))}
    entrants = sorted(
        evidence.entrants,
        key=lambda each: -laps[each.format].samples_per_s if each.format in laps else 0,
    )
    sound = [
        each.format for each in entrants if each.same_data == "verified" and each.format in laps
    ]
    fastest = next((format for format in sound if format != ORIGINAL), None)
    winner, speedup = fastest, None
    if ORIGINAL in laps:
        winner = ORIGINAL
        if fastest:
            rivals = [laps[format] for format in (ORIGINAL, twin) if format in laps]
            rates = _lap_rates(laps[fastest])
            least = _WORTHWHILE_WARM_SPEEDUP if cache == "warm" else _WORTHWHILE_SPEEDUP
            if all(rates.clearly_beats(_lap_rates(rival), least) for rival in rivals):
                best = max(rival.samples_per_s for rival in rivals)
                winner, speedup = fastest, laps[fastest].samples_per_s / best
    return Race(
        **{**asdict(evidence), "entrants": entrants},
        judged_by=cache,
        winner=winner,
        speedup=speedup,
        fastest_format=fastest,
    )


def _lap_rates(lap: Lap) -> Rates:
    return Rates(lap.samples_per_s, lap.slowest_samples_per_s, lap.fastest_samples_per_s)


def format_outcome(race: Race) -> str:
    if race.winner is None:
        return "No format returned the same samples, so the race has no winner."
    when = " with the data in memory" * (race.judged_by == "warm")
    if race.winner == ORIGINAL:
        return f"No other format was clearly faster on the sample{when}."
    gain = f", {race.speedup:.1f}x as fast as the original" if race.speedup else ""
    where = when if race.same_storage else " (which lies on other storage)"
    return f"{title_of(race.winner)} won the race{gain}{where if gain else ''}."


def format_advice(race: Race) -> PlanItem | None:
    if race.winner is None:
        return None
    if race.winner == ORIGINAL:
        return PlanItem(
            action="Keep the present format on this storage. If training reads from other "
            "storage, race there: that can change the order.",
            basis="measured",
            guides=["data-formats"],
        )
    winner = next(each for each in race.entrants if each.format == race.winner)
    risks = [
        "The gain is in reading alone, on a sample: a job gains only as far as it waits for reads.",
        "Labels in a table, or outside SOURCE, must be joined by each sample's stoker_id.",
    ]
    if (winner.shuffle_quality or 1) < _POOR_SHUFFLE:
        risks.append("A stream mixes samples less than a true shuffle does.")
    if winner.format == "lmdb":
        risks.append("LMDB suits local disks only, and slows once it outgrows memory.")
    move = "" if race.same_storage else f" and move it to storage like {race.scratch}"
    action = f"Convert to {title_of(winner.format)}{move}, with `python convert.py SOURCE TARGET`"
    if race.speedup and (lap := shuffled_lap(winner, race.judged_by)):
        rate = lap.samples_per_s / race.speedup
        action += f", if training wants more than the {rate:,.0f} samples a second read now"
    return PlanItem(
        action=f"{action}. Read it with reader.py.",
        speedup=race.speedup,
        basis="measured",
        same_data="verified",
        risk=" ".join(risks),
        guides=["data-formats", *filter(None, [_GUIDES.get(winner.format)])],
        needs=[Need.FORMAT] if race.same_storage else [Need.FORMAT, Need.LOCAL_DISK],
    )


def rank_contenders(evidence: DecoderRaceEvidence) -> DecoderRace:
    ranked = sorted(evidence.contenders, key=lambda c: -c.pace.images_per_s if c.pace else 0)
    paces = {each.name: each.pace for each in ranked if each.pace and each.same_pixels}
    fastest = next(iter(paces), None)
    tied, speedup = [], None
    if fastest:
        best = paces.pop(fastest)
        tied = [name for name, pace in paces.items() if not _clearly_beats(best, pace, fastest)]
        if _PILLOW in paces and _PILLOW not in tied:
            speedup = best.images_per_s / paces[_PILLOW].images_per_s
    return DecoderRace(
        **{**asdict(evidence), "contenders": ranked},
        fastest=fastest,
        within_noise=tied,
        speedup_over_pillow=speedup,
    )


def _clearly_beats(pace: Pace, rival: Pace, name: str) -> bool:
    # Other load can slow every round of one contender, but it adds no CPU time.
    is_cheaper = pace.cpu_s_per_image < rival.cpu_s_per_image or name == _ON_THE_GPU
    return is_cheaper and _pace_rates(pace).clearly_beats(_pace_rates(rival), _NOISE_FACTOR)


def _pace_rates(pace: Pace) -> Rates:
    return Rates(pace.images_per_s, pace.slowest_images_per_s, pace.fastest_images_per_s)


def decoder_outcome(race: DecoderRace) -> str:
    if not race.fastest:
        return "No decoder finished the race."
    title = title_of(race.fastest)
    if sum(bool(each.same_pixels) for each in race.contenders) == 1:
        return f"Only {title} could be ranked, so no decoders were compared."
    gain = (
        f", {race.speedup_over_pillow:.1f}x as fast as Pillow" if race.speedup_over_pillow else ""
    )
    tied = " and ".join(map(title_of, race.within_noise))
    return f"{title} decoded fastest{gain}{f', but within noise of {tied}' if tied else ''}."


def decoder_advice(race: DecoderRace) -> Iterator[PlanItem]:
    paces = {each.name: each.pace for each in race.contenders if each.pace and each.same_pixels}
    if (usual := paces.pop(_PILLOW, None)) and paces:
        better = [name for name, pace in paces.items() if _clearly_beats(pace, usual, name)]
        # The race cannot tell whether the GPU has time to spare, so a CPU's decoder comes first.
        if on_the_cpu := next((name for name in better if name != _ON_THE_GPU), None):
            yield _switch_decoder(race, on_the_cpu, paces[on_the_cpu], usual)
        if better[:1] == [_ON_THE_GPU] and race.codecs.get("png", 0) < race.images / 2:
            yield _switch_decoder(race, _ON_THE_GPU, paces[_ON_THE_GPU], usual)
        elif not on_the_cpu:
            yield PlanItem(
                action="Keep Pillow, if the job uses it: no decoder on the CPU with the same "
                "pixels was clearly faster on these images.",
                basis="measured",
                guides=["slow-transforms"],
            )
    pngs = race.codecs.get("png", 0)
    on_png = f" The GPU does not decode PNG, which {pngs:,} of these {race.images:,} images are."
    yield PlanItem(
        action="A faster decoder helps only a job that waits on decoding: `stoker run -- COMMAND` "
        f"shows whether yours does.{on_png if pngs else ''}",
        guides=["slow-transforms", "gpu-preprocessing"],
    )


def _switch_decoder(race: DecoderRace, name: str, pace: Pace, usual: Pace) -> PlanItem:
    before_ms, after_ms = 1000 * usual.cpu_s_per_image, 1000 * pace.cpu_s_per_image
    spare = " and its GPU has time and memory to spare" if name == _ON_THE_GPU else ""
    # No `speedup`, which would read as the job's.
    return PlanItem(
        action=f"If the job waits on decoding with Pillow{spare}, "
        f"{_CALLS[name].format(size=race.image_size)}. An image then takes "
        f"{number(after_ms)} ms of CPU, not {number(before_ms)} ms.",
        basis="measured",
        risk=" ".join(filter(None, ["Pixels change slightly: check accuracy.", _RISKS.get(name)])),
        guides=["dali"] if name.startswith("dali") else ["slow-transforms"],
        needs=[] if name == "pillow_draft" else [Need.LIBRARIES],
    )


def decoder_gaps(race: DecoderRace) -> Iterator[str]:
    if race.left_out:
        named = " ".join(f"{each.image}: {each.reason}." for each in race.left_out[:_NAMED_IMAGES])
        yield f"{counted(len(race.left_out), 'file')} had no part in the race. {named}"
    if race.images < _FEW_IMAGES:
        yield f"The race had only {counted(race.images, 'image')}, which may not be typical."
    if race.enlarged_images > race.images / 2:
        yield (
            f"Most of the images are smaller than {race.image_size} pixels, so enlarging them is "
            "in the times. If the job does not, give its size with --image-size."
        )
    paces = [each.pace for each in race.contenders if each.pace and each.name != _ON_THE_GPU]
    # However many threads share Python's lock, one of them can run.
    core_share = min((each.images_per_s * each.cpu_s_per_image for each in paces), default=1)
    if core_share < _UNDISTURBED_SHARE:
        yield (
            f"Other load left a decoder only {core_share:.0%} of a core, so images a second are "
            "too low and the ranking is unsure. Go by the CPU time, or race again."
        )
    if any(each.pace and each.name == _ON_THE_GPU for each in race.contenders):
        yield (
            f"{title_of(_ON_THE_GPU)} had a whole GPU, and the others "
            f"{counted(race.threads, 'thread')}: a job's workers add up. Its CPU time may include "
            "spinning while it waited for the GPU."
        )
    if race.threads > 1:
        yield (
            "Python's threads share a lock that DataLoader workers and DALI's threads do not. "
            "For small images, go by the CPU time."
        )
