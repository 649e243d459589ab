"""Ranks the decoders, and says whether changing to the fastest is worth it."""

from collections.abc import Iterator

from msgspec.structs import asdict

from stoker.advisor.datasets.ranking import Rates
from stoker.advisor.judging.fixes import Need
from stoker.advisor.report.dataset import DecoderRace
from stoker.advisor.report.names import title_of
from stoker.advisor.report.schema import PlanItem
from stoker.advisor.units import counted, number
from stoker.tools.evidence.dataset import DecoderRaceEvidence, Pace

_USUAL = "pillow"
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


def rank_contenders(evidence: DecoderRaceEvidence) -> DecoderRace:
    ranked = sorted(evidence.contenders, key=lambda c: -c.pace.images_per_s if c.pace else 0)
    paces = {each.name: each.pace for each in ranked if each.pace and each.same_pixels}
    fastest = next(iter(paces), None)
    tied, speedup = [], None
    if fastest:
        best = paces.pop(fastest)
        tied = [name for name, pace in paces.items() if not _clearly_beats(best, pace, fastest)]
        if _USUAL in paces and _USUAL not in tied:
            speedup = best.images_per_s / paces[_USUAL].images_per_s
    return DecoderRace(
        **{**asdict(evidence), "contenders": ranked},
        fastest=fastest,
        within_noise=tied,
        speedup_over_pillow=speedup,
    )


def _clearly_beats(pace: Pace, rival: Pace, name: str) -> bool:
    # Other load can slow every round of one contender, but it adds no CPU time.
    is_cheaper = pace.cpu_s_per_image < rival.cpu_s_per_image or name == _ON_THE_GPU
    return is_cheaper and _rates(pace).clearly_beats(_rates(rival), _NOISE_FACTOR)


def _rates(pace: Pace) -> Rates:
    return Rates(pace.images_per_s, pace.slowest_images_per_s, pace.fastest_images_per_s)


def outcome(race: DecoderRace) -> str:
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


def advice(race: DecoderRace) -> Iterator[PlanItem]:
    paces = {each.name: each.pace for each in race.contenders if each.pace and each.same_pixels}
    if (usual := paces.pop(_USUAL, None)) and paces:
        better = [name for name, pace in paces.items() if _clearly_beats(pace, usual, name)]
        # The race cannot tell whether the GPU has time to spare, so a CPU's decoder comes first.
        if on_the_cpu := next((name for name in better if name != _ON_THE_GPU), None):
            yield _change(race, on_the_cpu, paces[on_the_cpu], usual)
        if better[:1] == [_ON_THE_GPU] and race.codecs.get("png", 0) < race.images / 2:
            yield _change(race, _ON_THE_GPU, paces[_ON_THE_GPU], usual)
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


def _change(race: DecoderRace, name: str, pace: Pace, usual: Pace) -> PlanItem:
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


def gaps(race: DecoderRace) -> Iterator[str]:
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
