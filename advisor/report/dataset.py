"""The report's `dataset` section."""

from msgspec import Struct

from stoker.tools.evidence.dataset import (
    Cache,
    DecoderRaceEvidence,
    Entrant,
    Lap,
    Layout,
    RaceEvidence,
)


class Recipe(Struct, frozen=True, kw_only=True):
    """The conversion script and reader of a race's `fastest_format`."""

    # Each file's text, by its name.
    files: dict[str, str]
    written_to: str | None = None


class Race(RaceEvidence, frozen=True, kw_only=True):
    # Entrants are ranked by their shuffled passes in this state of the cache.
    judged_by: Cache
    # "original" unless a format was clearly faster; None if no entrant's samples were verified.
    winner: str | None
    # The winner's samples a second over the original's.
    speedup: float | None
    # Of those that the sample was written to, whether or not it beat the original.
    fastest_format: str | None
    recipe: Recipe | None = None


class DecoderRace(DecoderRaceEvidence, frozen=True, kw_only=True):
    """Contenders are ranked, fastest first."""

    # Of those that gave near-equal pixels.
    fastest: str | None
    # Those that it did not clearly beat.
    within_noise: list[str]
    # In decoding alone, and only where it is beyond noise.
    speedup_over_pillow: float | None


class Dataset(Layout, frozen=True, kw_only=True):
    # The job that the layout was judged for. None was not given.
    ranks: int | None = None
    workers: int | None = None
    image_size: int | None = None
    race: Race | None = None
    decoder_race: DecoderRace | None = None


def shuffled_lap(entrant: Entrant, cache: Cache) -> Lap | None:
    """The warm lap, or else the one before it, which is cold where that could be checked."""
    laps = [lap for lap in entrant.laps if lap.order == "shuffled"]
    return min(laps, key=lambda lap: (lap.cache == "warm") != (cache == "warm"), default=None)
