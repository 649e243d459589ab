"""Turns a data set's evidence into its report."""

from collections.abc import Iterator

from msgspec.structs import asdict

from stoker.advisor.datasets import delta_rules, encoding_rules, file_rules, ranking
from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.judging import judge as judging
from stoker.advisor.judging.causes import Cause
from stoker.advisor.report.dataset import Dataset, contents_of, title_of
from stoker.advisor.report.schema import PlanItem, Report, Source
from stoker.advisor.units import counted
from stoker.tools.evidence.dataset import DatasetEvidence, Layout

# Without a job no cost is measured, so findings keep this order: what tends to cost most is first.
_RULES = (
    file_rules.damage,
    encoding_rules.oversized_chunks,
    file_rules.too_few_shards,
    delta_rules.small_files,
    file_rules.small_files,
    delta_rules.long_log,
    encoding_rules.undersized_chunks,
    encoding_rules.costly_compression,
    delta_rules.skewed_partitions,
    encoding_rules.oversized_images,
    encoding_rules.sparse_keyframes,
    file_rules.uneven_shards,
)
# With one of these, a copy in the original's own format is faster for more than its reader.
_CURED_BY_REWRITING = (
    Cause.OVERSIZED_CHUNKS,
    Cause.UNDERSIZED_CHUNKS,
    Cause.COSTLY_COMPRESSION,
    Cause.SMALL_FILES,
)
# No fresh copy in these formats is raced, to show how much of a gain is only the reader's.
_WITHOUT_A_RECIPE = ("arrow", "jsonl")
_UNFAIR_RACE = "The original went through a slow general reader, so that is no reason to convert."


def judge(evidence: DatasetEvidence, training: Training) -> Report:
    layout = evidence.layout
    diagnoses = [each for rule in _RULES for each in rule(evidence, training)]
    race = None
    if evidence.race:
        is_reshaped = any(each.finding.cause in _CURED_BY_REWRITING for each in diagnoses)
        has_twin = (evidence.race.same_storage or evidence.race.fits_in_memory) and not is_reshaped
        race = ranking.rank_entrants(evidence.race, layout.format if has_twin else None)
    gaps = [*evidence.gaps, *_assumptions(layout, training)]
    decoder_race = None
    from_races: list[PlanItem] = []
    if evidence.decoder_race:
        decoder_race = ranking.rank_contenders(evidence.decoder_race)
        from_races += ranking.decoder_advice(decoder_race)
        gaps += ranking.decoder_gaps(decoder_race)
    is_fair = layout.format not in _WITHOUT_A_RECIPE
    if race and is_fair and (advice := ranking.format_advice(race)):
        from_races.append(advice)
    table = None if layout.damage else layout.delta
    pinning = delta_rules.pinning(table, bool(diagnoses)) if table else ()
    findings, plan = judging.judge(diagnoses, leading=from_races, closing=pinning)
    title = title_of(layout.format)
    sentences = [
        f"{f'{layout.table} table, in {title}' if layout.table else title}: {contents_of(layout)}.",
        f"{counted(len(diagnoses), 'finding')}." if diagnoses else _all_clear(layout),
        *([ranking.format_outcome(race)] if race else []),
        *([_UNFAIR_RACE] if race and not is_fair else []),
        *([ranking.decoder_outcome(decoder_race)] if decoder_race else []),
    ]
    return Report(
        command="dataset",
        summary=" ".join(sentences),
        findings=findings,
        plan=plan,
        dataset=Dataset(
            **asdict(layout),
            ranks=training.ranks,
            workers=training.workers,
            image_size=training.image_size,
            race=race,
            decoder_race=decoder_race,
        ),
        sources=[Source(path=layout.path, kind=layout.format)],
        gaps=gaps,
        failures=list(_failures(evidence)),
    )


def _all_clear(layout: Layout) -> str:
    if layout.delta and (layout.delta.problem or not layout.delta.files):
        return "It could be judged only in part."
    if layout.samples == 0:
        return "It is empty."
    undecoded = layout.format == "files" and not (layout.images or layout.videos or layout.audio)
    if layout.samples is None or undecoded:
        return "It could be judged only in part: see the gaps."
    return "Nothing that was seen of its layout should slow training."


def _assumptions(layout: Layout, training: Training) -> Iterator[str]:
    is_unjudged = layout.delta is not None and training.is_unknown
    if layout.pieces is not None and is_unjudged:
        yield "Give --ranks and --workers, to check that every reader gets a part of the table."
    elif layout.pieces is not None and training.is_assumed:
        yield f"Shards were judged for {training}. Give yours with --ranks and --workers."
    if not is_unjudged and (layout.listed_files or 0) < training.readers <= (layout.pieces or 0):
        yield "With fewer files than readers, the reader must share out row groups, not files."
    if layout.images and not training.image_size:
        yield "The training size is unknown, so only very large images count. Give --image-size."


def _failures(evidence: DatasetEvidence) -> Iterator[str]:
    if (table := evidence.layout.delta) and table.problem:
        yield table.problem
    # A loose file costs one sample; a shard leaves the counts unknown.
    if (damage := evidence.layout.damage) and evidence.layout.format != "files":
        more = f", as are {len(damage) - 1} more" if len(damage) > 1 else ""
        yield f"{damage[0].file} is damaged{more}."
    for entrant in evidence.race.entrants if evidence.race else ():
        if entrant.same_data == "failed":
            yield f"{title_of(entrant.format)} did not return the samples that were drawn."
