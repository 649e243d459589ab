"""Ranks a race's entrants, and says whether converting to the winning format is worth it."""

from typing import NamedTuple

from msgspec.structs import asdict

from stoker.advisor.judging.fixes import Need
from stoker.advisor.report.dataset import Race, shuffled_lap, title_of
from stoker.advisor.report.schema import PlanItem
from stoker.tools.evidence.dataset import ORIGINAL, Cache, Lap, RaceEvidence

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
            rates = _rates(laps[fastest])
            least = _WORTHWHILE_WARM_SPEEDUP if cache == "warm" else _WORTHWHILE_SPEEDUP
            if all(rates.clearly_beats(_rates(rival), least) for rival in rivals):
                best = max(rival.samples_per_s for rival in rivals)
                winner, speedup = fastest, laps[fastest].samples_per_s / best
    return Race(
        **{**asdict(evidence), "entrants": entrants},
        judged_by=cache,
        winner=winner,
        speedup=speedup,
        fastest_format=fastest,
    )


def _rates(lap: Lap) -> Rates:
    return Rates(lap.samples_per_s, lap.slowest_samples_per_s, lap.fastest_samples_per_s)


def outcome(race: Race) -> str:
    if race.winner is None:
        return "No format returned the same samples, so the race has no winner."
    when = " with the data in memory" * (race.judged_by == "warm")
    if race.winner == ORIGINAL:
        return f"No other format was clearly faster on the sample{when}."
    gain = f", {race.speedup:.1f}x as fast as the original" if race.speedup else ""
    where = when if race.same_storage else " (which lies on other storage)"
    return f"{title_of(race.winner)} won the race{gain}{where if gain else ''}."


def advice(race: Race) -> PlanItem | None:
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
