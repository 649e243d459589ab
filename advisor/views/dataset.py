"""The `dataset` section, as blocks."""

from collections.abc import Iterator

from stoker.advisor.report.dataset import Dataset, DecoderRace, Race, Recipe, shuffled_lap, title_of
from stoker.advisor.units import amount, counted, duration, number, rate
from stoker.advisor.views.blocks import Bar, Bars, Block, Notes, Table
from stoker.tools.evidence.dataset import Contender, DeltaTable, Entrant, Growth

_PERIODS = ((86400, "a day"), (3600, "an hour"), (60, "a minute"), (1, "a second"))


def blocks(dataset: Dataset) -> Iterator[Block]:
    yield Notes("Layout", [f" {label:<12}{text}" for label, text in _facts(dataset)])
    if dataset.race:
        yield from _race(dataset.race)
    if dataset.recipe and dataset.convert_to:
        yield _scripts(dataset.recipe, dataset.convert_to)
    if dataset.decoder_race:
        yield from decoder_blocks(dataset.decoder_race)


def _facts(dataset: Dataset) -> Iterator[tuple[str, str]]:
    yield "Path", dataset.path
    if dataset.delta:
        yield from _delta_facts(dataset.delta)
    elif dataset.median_file_bytes is not None:
        yield "Median file", amount(dataset.median_file_bytes)
    if dataset.pieces is not None and dataset.chunking:
        about = "about " * ("pieces" in dataset.estimated)
        yield "Split into", about + counted(dataset.pieces, dataset.chunking.unit)
    if (chunking := dataset.chunking) and not dataset.delta:
        reading = f"{amount(chunking.read_bytes)} for {amount(chunking.sample_bytes)}"
        yield "One sample", f"{reading} in whole {chunking.unit}s ({chunking.read_factor:,.0f}x)"
    if packing := dataset.compression:
        speed = packing.decoded_bytes_per_s
        ratio = f", {packing.ratio:.2f} to 1" if packing.ratio else ""
        yield "Compression", packing.codec + ratio + (f", {rate(speed)} a core" if speed else "")
    if images := dataset.images:
        cost = f", {duration(images.decode_ms / 1000)} to decode" if images.decode_ms else ""
        yield "Images", f"{images.width}x{images.height} {images.codec}{cost}"
    if videos := dataset.videos:
        spacing = f"a keyframe every {counted(round(videos.keyframe_spacing_frames), 'frame')}"
        yield "Videos", f"{videos.width}x{videos.height} {videos.codec}, {spacing}"
    if audio := dataset.audio:
        length = f", {duration(audio.seconds)}" if audio.seconds else ""
        channels = counted(audio.channels, "channel")
        yield "Audio", f"{audio.codec}, {audio.sample_rate_hz / 1000:g} kHz, {channels}{length}"


def _race(race: Race) -> Iterator[Block]:
    state = "first read" if race.judged_by == "unknown" else race.judged_by
    yield Bars(
        f"Shuffled, {state}: {counted(race.samples, 'sample')} "
        f"({amount(race.sample_bytes)}), {counted(race.workers, 'worker')}",
        [
            Bar(
                title_of(entrant.format),
                lap.samples_per_s,
                f"{lap.samples_per_s:,.0f} samples/s",
                highlighted=entrant.format == race.winner,
            )
            for entrant in race.entrants
            if (lap := shuffled_lap(entrant, race.judged_by))
        ],
    )
    yield Table(
        "Samples a second, cold / warm",
        ["Format", "Sequential", "Shuffled", "Size", "Mixing", "Samples"],
        [
            [
                title_of(entrant.format),
                _rates(entrant, "sequential"),
                _rates(entrant, "shuffled"),
                "n/a" if entrant.stored_bytes is None else amount(entrant.stored_bytes),
                "n/a" if entrant.shuffle_quality is None else f"{entrant.shuffle_quality:.0%}",
                {"verified": "same", "failed": "DIFFER"}.get(entrant.same_data, "unknown"),
            ]
            for entrant in race.entrants
        ],
    )
    if (recipe := race.recipe) and race.fastest_format:
        yield _scripts(recipe, race.fastest_format)


def _scripts(recipe: Recipe, format: str) -> Notes:
    where = recipe.written_to or "the JSON report; --write-to FOLDER writes them out"
    lines = [f"{', '.join(recipe.files)}: in {where}", "Run: python convert.py SOURCE TARGET"]
    return Notes(f"Scripts for {title_of(format)}", lines)


def _rates(entrant: Entrant, order: str) -> str:
    rates = {lap.cache: f"{lap.samples_per_s:,.0f}" for lap in entrant.laps if lap.order == order}
    cold = f"{rates['unknown']}?" if "unknown" in rates else rates.get("cold", "n/a")
    return f"{cold} / {rates.get('warm', 'n/a')}"


def decoder_blocks(race: DecoderRace) -> Iterator[Block]:
    codecs = ", ".join(f"{count} {codec}" for codec, count in race.codecs.items())
    rows = [
        [
            title_of(each.name),
            number(pace.images_per_s),
            f"{number(pace.slowest_images_per_s)} to {number(pace.fastest_images_per_s)}",
            number(pace.cpu_s_per_image),
            _pixels(each, race),
        ]
        for each in race.contenders
        if (pace := each.pace)
    ]
    if rows:
        yield Table(
            f"Decode, crop and resize to {race.image_size}: {codecs}; "
            f"{counted(race.threads, 'thread')}",
            ["Decoder", "Images/s", f"{race.rounds} rounds", "CPU-s/image", "Pixels (of 255)"],
            rows,
        )
    if absent := [f" {title_of(c.name)}: {c.reason}" for c in race.contenders if c.reason]:
        yield Notes("Not raced", absent)


def _pixels(contender: Contender, race: DecoderRace) -> str:
    if contender.name == race.reference:
        return "reference"
    return f"{'near' if contender.same_pixels else 'DIFFER'}, {contender.pixel_difference:.1f} off"


def _delta_facts(table: DeltaTable) -> Iterator[tuple[str, str]]:
    if table.version is not None:
        yield "Version", str(table.version)
    if (commits := table.commits_since_checkpoint) is not None:
        since = f" since the checkpoint at version {table.checkpoint_version}"
        if table.checkpoint_version is None:
            since = ", and no checkpoint"
        yield "Log", counted(commits, "commit") + since
    if table.open_s is not None:
        yield "Opens in", "about " * table.open_is_estimated + duration(table.open_s)
    if (files := table.files) and files.count:
        least, most = amount(files.smallest_bytes), amount(files.largest_bytes)
        spread = f"{least} to {most}, median {amount(files.median_bytes)}"
        yield "Live files", f"{files.count:,} of {least}" if least == most else spread
    if split := table.partitions:
        yield "Partitions", f"{split.count:,}, by {', '.join(split.columns)}"
        if split.skew_factor:
            factor = f"{number(split.skew_factor)}x the others' mean"
            yield "Largest", f"{split.largest}: {split.largest_share:.0%}, {factor}"
    if scan := table.scan:
        rates = f"{number(scan.rows_per_s)} rows/s, {rate(scan.bytes_per_s)}"
        yield "Scan", f"{rates} (one reader, {counted(scan.files, 'file')})"
    if growth := table.growth:
        yield "Growth", _growth_rates(growth)
        ending = f"the last {_span(growth.idle_s)} ago"
        yield "", f"from {growth.commits:,} commits in {_span(growth.span_s)}, {ending}"


def _growth_rates(growth: Growth) -> str:
    """Returns a table's growth, for a period no longer than the span that was seen."""
    period_s, period = next((each for each in _PERIODS if each[0] <= growth.span_s), _PERIODS[-1])
    parts = [
        f"{'-' if per_s < 0 else '+'}{words(abs(per_s) * period_s)}{noun}"
        for per_s, words, noun in (
            (growth.bytes_per_s, amount, ""),
            (growth.rows_per_s, number, " rows"),
            (growth.files_per_s, number, " files"),
        )
        if per_s is not None
    ]
    return f"{', '.join(parts)} {period}"


def _span(seconds: float) -> str:
    return duration(seconds) if seconds < 2 * 86400 else f"{seconds / 86400:,.0f} days"
