"""The report's `dataset` section, and what it calls each format and decoder."""

from msgspec import Struct

from stoker.advisor.units import amount, counted
from stoker.tools.evidence.dataset import (
    Cache,
    DecoderRaceEvidence,
    Entrant,
    Lap,
    Layout,
    RaceEvidence,
)

_TITLES = {
    "files": "Loose files",
    "hdf5": "HDF5",
    "jsonl": "JSONL",
    "lmdb": "LMDB",
    "tfrecord": "TFRecord",
    "webdataset": "WebDataset",
    "pillow": "Pillow",
    "torchvision": "torchvision",
    "pillow_draft": "Pillow draft",
    "opencv": "OpenCV",
    "dali_cpu": "DALI CPU",
    "dali_mixed": "DALI mixed",
}


class Recipe(Struct, frozen=True, kw_only=True):
    """The conversion script and reader of one format."""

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
    """A race of image decoders, with its contenders ranked fastest first."""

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
    # The format that the user named, and its scripts.
    convert_to: str | None = None
    recipe: Recipe | None = None


def shuffled_lap(entrant: Entrant, cache: Cache) -> Lap | None:
    """Returns the shuffled lap in that cache state. One of unknown state counts as cold."""
    laps = [lap for lap in entrant.laps if lap.order == "shuffled"]
    return min(laps, key=lambda lap: (lap.cache == "warm") != (cache == "warm"), default=None)


def title_of(name: str) -> str:
    """Returns the usual spelling of a format or a decoder."""
    return _TITLES.get(name, name.capitalize())


def contents_of(layout: Layout) -> str:
    """Returns a data set's counts of files, samples and bytes, as a phrase."""
    if layout.listed_files is None:
        return "its files are not known"
    about = {name: "about " * (name in layout.estimated) for name in ("samples", "total_bytes")}
    files = counted(layout.listed_files, "live file" if layout.delta else "file")
    parts = [files if layout.all_files_known else f"{files} listed"]
    if layout.samples is not None and layout.format != "files":
        parts.append(
            about["samples"] + counted(layout.samples, "row" if layout.delta else "sample")
        )
    if layout.total_bytes is not None:
        parts.append(about["total_bytes"] + amount(layout.total_bytes))
    return ", ".join(parts)
