"""The short report: what a user has to know, fitted to one screen.

Each thing to say is a slot with several forms, shortest first. All slots start in their shortest
forms, which fit together whatever the report holds. Then they grow, the most needed first.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import takewhile

from msgspec.structs import replace

from stoker.advisor.report.schema import Finding, Report
from stoker.advisor.report.text import printable, shortened
from stoker.advisor.units import counted
from stoker.advisor.views import job, readings, tuning
from stoker.advisor.views.blocks import Block, Code, Field, Fields, Headline, Notes, Table, Together
from stoker.advisor.views.terminal import line_count

MOST_LINES = 25
COLUMNS = 80
_LABEL_CHARS = 6
# What a slot may take before the other needed ones have had their turn.
_FAIR_LINES = 4
_LATER_FIX_CHARS = 68
_CUT_LINES = (1, 2, 3, 4, 6, 10)
_CHANGED_LINE = re.compile(r"(?!--- a/)[-+]")


class _Turn(IntEnum):
    """The order in which slots grow."""

    NEEDED = 0
    GAPS = 1
    SPARE = 2


@dataclass
class _Slot:
    """One thing to say, in several forms, shortest first."""

    forms: Sequence[Sequence[Block]]
    turn: _Turn = _Turn.NEEDED
    # What it lists, if anything. A form then has a block for each one that it shows.
    noun: str = ""
    # How many of its last forms must wait until the gaps have had their turn.
    spare_forms: int = 0
    chosen: int = 0

    @property
    def blocks(self) -> Sequence[Block]:
        return self.forms[self.chosen]

    @cached_property
    def heights(self) -> list[int]:
        """The number of lines of each form, up to the first that could never fit."""
        first, longer = _lines(self.forms[0]), map(_lines, self.forms[1:])
        return [first, *takewhile(lambda lines: lines < MOST_LINES, longer)]


def report_in_short(report: Report, whole: Sequence[Block]) -> Together:
    """Returns at most MOST_LINES, of which the last says what they leave out of `whole`."""
    slots = list(_slots(report, most_fixes=1))
    if command := job.tune_command(report):
        row = Field("Next", f"To have a fix written and proven: {command}")
        slots.append(_list([row], 0, turn=_Turn.SPARE))
    slots = _fitted(slots, MOST_LINES - 1)
    last = Notes("", [_left_out(report, slots, whole)], tone="faint")
    return Together([*(block for slot in slots for block in slot.blocks), last])


def card(report: Report, most_lines: int, most_fixes: int) -> Together:
    """Returns the short report for the chat, which has keys for the gaps and the diff."""
    plan = [replace(item, diff=None) for item in report.plan]
    slots = list(_slots(replace(report, plan=plan, gaps=[]), most_fixes))
    return Together([block for slot in _fitted(slots, most_lines) for block in slot.blocks])


def _lines(blocks: Sequence[Block]) -> int:
    return line_count([Together(blocks)], COLUMNS)


def _fitted(slots: list[_Slot], most_lines: int) -> list[_Slot]:
    """Chooses each slot's form, so that together they take at most `most_lines`."""
    room = most_lines - sum(slot.heights[0] for slot in slots)
    for turn, limit in [(_Turn.NEEDED, _FAIR_LINES), *((turn, most_lines) for turn in _Turn)]:
        for slot in sorted((each for each in slots if each.turn <= turn), key=lambda s: s.turn):
            taken = slot.heights[slot.chosen]
            offered = len(slot.forms) - (0 if turn == _Turn.SPARE else slot.spare_forms)
            for number, lines in enumerate(slot.heights[:offered]):
                if number > slot.chosen and lines <= min(limit, taken + room):
                    slot.chosen = number
            room -= slot.heights[slot.chosen] - taken
    return slots


def _slots(report: Report, most_fixes: int) -> Iterator[_Slot]:
    summary = report.summary or ""
    yield _Slot([[each] for each in _cuts(lambda text: Headline(report.verdict, text), summary)])
    yield _list([Field("Failed", each, "bad") for each in report.failures], 2, "failure")
    if report.job and (status := report.job.exit_status):
        yield _list([Field("Job", f"The job exited with status {status}.", "bad")])
        yield _list([Field("Output", line) for line in job.last_output(report)[-1:]])
    if report.breakdown:
        yield _Slot([[], [job.step(report)._replace(slices=[])]], _Turn.SPARE)
    if report.trace and not report.verdict:
        yield _trace_tables(list(readings.trace_blocks(report.trace)))
    yield from _finding_slots(report)
    yield from _fix_slots(report, most_fixes)
    if report.request:
        rows = list(map(_row, job.request_rows(report.request)))
        yield _Slot([[], rows[1:2], rows[1:], rows], _Turn.GAPS, spare_forms=1)
    if report.proof:
        turn = _Turn.SPARE if report.tuning else _Turn.NEEDED
        yield _list(list(tuning.proof_fields(report.proof)), int(not report.tuning), turn=turn)
    taken = map(readings.columns_taken, report.readings.columns if report.readings else [])
    yield _list([Field("Log", f"Columns of {each}") for each in taken])
    yield _list([Field("Gap", gap) for gap in job.gaps(report)], 1, "gap", _Turn.GAPS)


def _finding_slots(report: Report) -> Iterator[_Slot]:
    def row(label: str, finding: Finding) -> Field:
        entry = job.finding_entry(finding, None)
        # The verdict of a hang has said it already.
        text = "" if entry.text == report.summary else entry.text
        return Field(label, text, entry.tone, entry.remark)

    if not report.findings:
        return
    first = report.findings[0]
    located = [each for each in report.findings if each.location]
    # Where a change of code outranks more workers, its line is shown in place of the loader's.
    if first.cause == "too_few_workers" and report.plan and not report.plan[0].settings:
        located.sort(key=lambda each: each.location == first.location)
    guilty = next(iter(located), first)
    if guilty is not first:
        yield _list([row("Cause", first)], noun="finding")
    yield _list([row("Cause" if guilty is first else "Also", guilty)], noun="finding")
    entry = job.finding_entry(guilty, job.folder_of(report))
    if entry.place:
        # It is cut at its start, as the end of a path says the most.
        ends = _cuts(lambda text: _row(Field("", text[::-1], "mark")), entry.place[::-1])
        yield _Slot([[each] for each in ends[:2]])
    yield _list([Field("", f"  {entry.source}")] if entry.source else [])
    if not entry.place:
        yield _list([Field("", note, "faint") for note in entry.notes], 0, turn=_Turn.SPARE)
    others = [each for each in report.findings[1:] if each is not guilty]
    yield _list([row("Also", f) for f in others if f.is_urgent], 2, "finding")
    if guilty.is_urgent:
        slow = [row("Also", each) for each in others if not each.is_urgent]
        yield _list(slow[:1], 0, "finding", _Turn.SPARE)


def _fix_slots(report: Report, most_fixes: int) -> Iterator[_Slot]:
    if not report.plan:
        return
    item, fixes = report.plan[0], list(map(job.fix_entry, report.plan))
    rows = [
        Field(f"Fix {number}" if number > 1 else "Fix", fix.text, fix.tone, fix.remark)
        for number, fix in enumerate(fixes, 1)
    ]
    yield _list(rows[:1], noun="fix")
    if item.command:
        yield _Slot(
            [[Code("", "shell", item.command[: 2 * COLUMNS])], [Code("", "shell", item.command)]]
        )
    if item.diff:
        yield _diff(item.diff)
    elif item.code:
        yield _list([Field("", "The full report has code to start from.", "faint")])
    yield _list([Field("Risk", item.risk)] if item.risk else [])
    yield _list([Field("Apply", command)] if (command := job.apply_command(report)) else [])
    # Such an item warns of a change that gave other data.
    yield _list([row for row in rows[1:] if row.tone == "bad"], noun="fix")
    later = [row for row in rows[1:most_fixes] if row.tone != "bad"]
    yield _list(
        [row._replace(text=shortened(row.text, _LATER_FIX_CHARS)) for row in later],
        0,
        "fix",
        _Turn.SPARE,
    )


def _diff(diff: str) -> _Slot:
    """Returns a slot with ever more of a diff's changed lines, and at last the whole patch."""
    changed = list(filter(_CHANGED_LINE.match, diff.splitlines()))
    first = shortened(printable("".join(changed[:1])).expandtabs(), COLUMNS - 2)
    some = ["\n".join([*changed[:count], "…"]) for count in range(2, len(changed))[:MOST_LINES]]
    texts = [f"{first} …", *some, "\n".join(changed[:MOST_LINES]), diff]
    # What cannot fit need not be highlighted to be measured.
    forms = [[Code("", "diff", text[: MOST_LINES * (COLUMNS + 2)])] for text in texts]
    return _Slot(forms, spare_forms=1)


def _trace_tables(blocks: Sequence[Block]) -> _Slot:
    """Returns a slot with a trace's tables, and ever more rows in each."""
    forms = [
        [b._replace(rows=b.rows[:count]) if isinstance(b, Table) else b for b in blocks]
        for count in range(1, MOST_LINES // 2)
    ]
    # The last tables, of operators and kernels, are the ones that only this command has.
    fewer = [[*forms[0][:1], *forms[0][start:]] for start in range(len(blocks), 1, -1)]
    return _Slot([[], *fewer, *forms], _Turn.SPARE)


def _list(
    rows: Sequence[Field], least: int = 1, noun: str = "", turn: _Turn = _Turn.NEEDED
) -> _Slot:
    """Returns a slot with the first `least` rows, ever less cut, and then ever more whole rows."""
    cuts = [_cut_rows(row) for row in rows[:least]]
    steps = range(max(map(len, cuts), default=1))
    forms = [[own[min(step, len(own) - 1)] for own in cuts] for step in steps]
    for row in rows[least:MOST_LINES]:
        forms.append([*forms[-1], _row(row)])
    return _Slot(forms, turn, noun)


def _row(row: Field) -> Block:
    return Fields("", [row._replace(label=row.label.ljust(_LABEL_CHARS))])


def _cut_rows(row: Field) -> list[Block]:
    return _cuts(lambda text: _row(row._replace(text=text)), row.text)


def _cuts(block_of: Callable[[str], Block], text: str) -> list[Block]:
    """Returns the text cut to one line, to two and so on, and at last whole."""
    text = shortened(text, MOST_LINES * COLUMNS)
    whole_lines, forms = _lines([block_of(text)]), []
    for most_lines in (count for count in _CUT_LINES if count < whole_lines):
        cut = shortened(text.replace("\n", " "), most_lines * COLUMNS)
        while len(cut) > 1 and _lines([block_of(cut)]) > most_lines:
            cut = shortened(cut, len(cut) * 9 // 10)
        forms.append(block_of(cut))
    return [*forms, block_of(text)]


def _left_out(report: Report, slots: Sequence[_Slot], whole: Sequence[Block]) -> str:
    """Returns the last line, which counts what is not shown and says how to see it."""
    counts = {
        "failure": len(report.failures),
        "finding": len(report.findings),
        "fix": len(report.plan),
        "gap": len(job.gaps(report)),
    }
    for slot in slots:
        if slot.noun:
            counts[slot.noun] -= len(slot.blocks)
    # A report that was read from a file may have been saved on another machine.
    is_saved = report.id and all(source.kind != "stoker_report" for source in report.sources)
    way = f"stoker show {report.id} --full" if is_saved else "Add --full to see it all."
    named = {noun: counted(count, noun) for noun, count in counts.items() if count}
    urgent = [named[noun] for noun in ("failure", "gap") if noun in named]
    for parts in (list(named.values()), [*urgent, "more"] if urgent else []):
        if parts and len(line := f"Left out: {', '.join(parts)}. {way}") <= COLUMNS:
            return line
    more_lines = line_count(whole, COLUMNS) - sum(slot.heights[slot.chosen] for slot in slots)
    return f"Left out: {counted(max(more_lines, 1), 'line')}. {way}"
