"""The `scores` and `comparison` sections, as blocks."""

from collections.abc import Iterator, Mapping, Sequence

from stoker.advisor.report.schema import Comparison, ScoreChange
from stoker.advisor.report.scores import CaseScore, Confusion, Mean, Scores, Standing
from stoker.advisor.report.text import first_few
from stoker.advisor.units import duration, size
from stoker.advisor.views.blocks import Appendix, Bar, Bars, Block, ByMedium, Notes, Table

_SPLIT_NAMES = {"tuning": "Tuning", "held_out": "Held out", "all": "All"}
_SPELLINGS = {"english": "English", "portuguese": "Portuguese", "mrr": "MRR"}
_LISTED_CASES = 8
# More do not fit in 80 columns.
_MATRIX_COLUMNS = 6
_FIELD_NAMES = {
    "steps.mean_ms": "step",
    "steps.p99_ms": "step, 99th percentile",
    "resources.other_programs_cores": "cores that other programs used",
}


def blocks(scores: Scores) -> Iterator[Block]:
    splits = [name for name in _SPLIT_NAMES if any(s.split == name for s in scores.standings)]
    apart = [name for name in splits if name != "all"]
    if splits:
        yield _passes(scores, splits if len(apart) > 1 else apart)
    for split in apart:
        yield _checks(split, [each for each in scores.standings if each.split == split])
    overall = [each for each in scores.standings if each.split == "all"]
    for standing in overall:
        if standing.contender == scores.contender and standing.confusion:
            yield _confusion(standing.confusion)
    if any(each.judge_grade for each in overall):
        yield _grades(scores, apart)
    yield from _failures([case for case in scores.cases if not case.passed])
    yield Notes("Notes", [*absences(scores.absent), *scores.notes])


def absences(absent: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(absent.values()):
        yield f"Absent: {', '.join(name for name in absent if absent[name] == reason)}. {reason}"


def _by_contender(scores: Scores) -> dict[str, dict[str, Standing]]:
    found: dict[str, dict[str, Standing]] = {}
    for each in scores.standings:
        found.setdefault(each.contender, {})[each.split] = each
    return found


def _passes(scores: Scores, splits: Sequence[str]) -> Table:
    rows = [
        [name, *(_rate(own[split]) if split in own else "-" for split in splits)]
        for name, own in _by_contender(scores).items()
    ]
    title = "Cases passed, with the rate and its 95% interval"
    if scores.repeats > 1:
        tries = f"all {scores.repeats} tries" if scores.finished else "each try made"
        title = f"Cases passed in {tries}, with a try's rate and 95% interval"
    return Table(title, ["", *(_SPLIT_NAMES[split] for split in splits)], rows)


def _rate(standing: Standing) -> str:
    low, high = (f"{100 * share:.0f}" for share in standing.interval)
    return f"{standing.passed}/{standing.total} {_percent(standing.pass_share)} ({low}-{high})"


def _checks(split: str, standings: Sequence[Standing]) -> Table:
    rows = [
        [_words(name), *(_share(each.checks.get(name)) for each in standings)]
        for name in {name: None for each in standings for name in each.checks}
    ]
    rows += [
        [f"{_words(name)}, mean", *(_mean(each.figures.get(name)) for each in standings)]
        for name in {name: None for each in standings for name in each.figures}
    ]
    header = ["", *(each.contender for each in standings)]
    return Table(
        f"{_SPLIT_NAMES[split]}: each check, of the cases that it applies to", header, rows
    )


def _percent(share: float) -> str:
    """Returns a share as a percentage that never rounds to 0% or 100%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def _share(check: Mean | None) -> str:
    return f"{_percent(check.mean)} of {check.cases}" if check else "-"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _mean(found: Mean | None) -> str:
    return _figure(found.mean) if found else "-"


def _words(name: str) -> str:
    return " ".join(_SPELLINGS.get(word, word) for word in name.split("_"))


def _confusion(cells: Sequence[Confusion]) -> Table:
    counts = {(cell.expected, cell.given): cell.tries for cell in cells}
    labels = sorted({label for pair in counts for label in pair})
    if len(labels) > _MATRIX_COLUMNS:
        pairs = [[*pair, str(count)] for pair, count in sorted(counts.items())]
        return Table("Confusion matrix, cell by cell", ["Right", "Given", "Tries"], pairs)
    rows = [
        [right, *(str(counts.get((right, given), ".")) for given in labels)]
        for right in labels
        if any(cell.expected == right for cell in cells)
    ]
    return Table(
        "Confusion matrix: the right label down, the given one across", ["", *labels], rows
    )


def _grades(scores: Scores, splits: Sequence[str]) -> Table:
    rows = []
    for name, own in _by_contender(scores).items():
        grades = [own[split].judge_grade if split in own else None for split in splits]
        rows.append([name, *(f"{g.mean:.1f} ({g.cases} graded)" if g else "-" for g in grades)])
    header = ["", *(_SPLIT_NAMES[split] for split in splits)]
    return Table("The model judge's grade, from 1 to 5; it passes or fails nothing", header, rows)


def _failures(failed: Sequence[CaseScore]) -> Iterator[Block]:
    """Yields the failing cases. A terminal names no held-out ones, lest they be tuned on."""
    if not failed:
        return
    tuning = [case for case in failed if case.split == "tuning"]
    held_out = [case for case in failed if case.split == "held_out"]
    lines = [_fault(case) for case in tuning[:_LISTED_CASES]]
    rest = {"more": len(tuning) - len(lines), "held out": len(held_out)}
    if unlisted := " and ".join(f"{count} {what}" for what, count in rest.items() if count):
        lines.append(f"Not listed: {unlisted}.")
    hint = "For each transcript: stoker show ID --html page.html, with the ID below."
    yield ByMedium(None, Notes("Failing cases", [*lines, hint]))
    for title, cases in (
        ("Failing transcripts", tuning),
        ("Failing transcripts, held out: tune nothing on these", held_out),
    ):
        if cases:
            yield Appendix(title, [(_fault(case), case.transcript) for case in cases])


def _fault(case: CaseScore) -> str:
    checks = ", ".join(_words(name) for name, held in case.checks.items() if not held)
    often = f" ({case.tries - case.passed_tries} of {case.tries} tries)" if case.tries > 1 else ""
    return f"{case.id} failed on: {checks}{often}"


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    rows = [
        [
            _field_name(each.field),
            _field_value(each.field, each.before),
            _field_value(each.field, each.after),
        ]
        for each in comparison.changes
    ]
    yield Table(f"{comparison.before} against {comparison.after}", ["", "Before", "After"], rows)
    if comparison.scores:
        yield from _score_change_blocks(comparison.scores)
    for each in comparison.changes:
        if each.field == "steps.mean_ms" and each.before and each.after:
            sides = {"before": float(each.before), "after": float(each.after)}
            yield Bars("Step", [Bar(side, ms, duration(ms / 1000)) for side, ms in sides.items()])
    lines = [
        f"{title}: {', '.join(causes)}"
        for title, causes in (("Gone", comparison.causes_gone), ("New", comparison.causes_new))
        if causes
    ]
    if lines:
        yield Notes("Findings", lines)


def _score_change_blocks(changes: list[ScoreChange]) -> Iterator[Block]:
    rows = [
        [
            _SPLIT_NAMES.get(each.split, each.split),
            str(each.paired),
            f"{each.before_share:.0%}",
            f"{each.after_share:.0%}",
            str(len(each.better)),
            str(len(each.worse)),
            f"{each.p_value:.2g}",
        ]
        # The last is of all cases, which with one split says the same again.
        for each in (changes if len(changes) > 2 else changes[:1])
    ]
    yield Table("Case by case", ["", "Cases", "Before", "After", "Better", "Worse", "p"], rows)
    moved = [
        (each.split, way, ids)
        for each in changes[:-1]
        for way, ids in (("better", each.better), ("worse", each.worse))
        if ids
    ]
    lines = [
        f"{way.capitalize()}: {first_few(ids, _LISTED_CASES)}"
        for split, way, ids in moved
        if split == "tuning"
    ]
    if lines:
        yield Notes("Tuning cases that changed", lines)
    if moved:
        texts = [
            (f"{_SPLIT_NAMES.get(split, split)}, {way}", "\n".join(ids))
            for split, way, ids in moved
        ]
        yield Appendix("All cases that changed", texts)


def _field_name(field: str) -> str:
    section, _, name = field.rpartition(".")
    if section == "loader":
        return name
    bare = name.removesuffix("_ms").removesuffix("_share").removesuffix("_bytes")
    return _FIELD_NAMES.get(field, bare.replace("_", " "))


def _field_value(field: str, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if field.endswith("_ms"):
        return duration(value / 1000)
    if field.endswith("_bytes"):
        return size(value)
    if field.startswith("figures.") and not field.endswith("_share"):
        return _figure(value)
    return f"{value:.0%}" if field.endswith("_share") else f"{round(value, 1):g}"
