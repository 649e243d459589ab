"""Reads the tables of totals that torch.profiler, Lightning and `nsys stats` print."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from stoker.tools.evidence.job import VERDICT_SHARE, JobEvidence
from stoker.tools.evidence.readings import Cost, Profile, Readings, StepTimes
from stoker.tools.readers.content import NUMBER, Document, csv_cells, number, whole_number
from stoker.tools.readers.formats import (
    costliest,
    doubt_about_rest,
    evidence_of,
    reads,
    timed_steps,
)
from stoker.tools.readers.logs.fields import UNITS_S

_TIME = re.compile(rf"({NUMBER}) ?(us|µs|ms|s)")
# Old versions' "CUDA time total", without "Self", counts nested operators many times over.
_FOOTER = re.compile(r"Self (CPU|CUDA|XPU|HIP) time total: *(\S+)")
# Every version starts with these four: own share, own time, total share and total time.
_ROW = re.compile(rf"(\S.*?)\s+\S+%\s+\S+s\s+\S+\s+({NUMBER}(?:us|µs|ms|s))\s(.*)")
_CALLS = re.compile(r"\s(\d+)(?:\s+\[.*|\s+\S*\.py.*)?$")
_BUSY_SHARE = 0.85

# The name has changed twice.
LIGHTNING_FETCH = re.compile(r"(train_dataloader_next|get_train_batch|fetch_next_train_batch)$")
_LIGHTNING_STEP = re.compile(r"run_training_batch$")
_VALIDATION_FETCH = r"(val_next|val_dataloader_idx_\d+_next)$"
_VALIDATION_STEP = r"(validation_step|evaluation_step_and_end)$"

MAX_TABLES = 40

_NSYS_TITLE = re.compile(r"\*\* .* \((\w+)\):|(\w[\w ()]+ Statistics[\w ()]*):$|.*[/\\](\w+)\.py\]")
_NSYS_TOTAL = re.compile(r"Total(?: Time)? ?\((ns|us|µs|ms|s|sec|MB|MiB|KiB|B)\)")
_UNITS_BYTES = {"MB": 1e6, "MiB": 2**20, "KiB": 1024, "B": 1}
_NSYS_COUNTS = ("Instances", "Num Calls", "Count", "Operations")


@reads("key_averages", strength=45)
def read_key_averages(document: Document) -> JobEvidence | None:
    """Reads the table of torch.profiler's `key_averages()`."""
    if not re.search(r"Name\s+Self CPU", document.text):
        return None
    costs, totals_s, ends_with_calls = _last_table(document)
    if not costs or "CPU" not in totals_s:
        raise document.fault(
            "is a key_averages table that is cut off: it must run to `Self CPU time total`"
        )
    host_s = totals_s.pop("CPU")
    device_s = max(totals_s.values(), default=None)
    profile = Profile(
        source=document.name,
        title="key_averages, CPU time",
        total_s=host_s,
        device_s=device_s,
        costs=costliest(costs),
    )
    readings = Readings(profiles=[profile])
    loaders = [cost for cost in costs if cost.name.startswith("enumerate(DataL")]
    steps = [cost for cost in costs if cost.name.startswith("ProfilerStep")]
    wait_s = sum(cost.total_s or 0 for cost in loaders)
    total_s = max(sum(cost.total_s or 0 for cost in steps) or host_s, wait_s)
    if not loaders or not total_s:
        gap = f"{document.name} has no DataLoader row, so it does not show the wait for input."
        return evidence_of(readings, [gap])
    gaps = [f"{document.name} has no ProfilerStep row, so time outside operators is left out."]
    busy = None if device_s is None else min(device_s / total_s, 1)
    doubt = f"the GPU is busy only {busy:.0%} of the time" if busy and busy < _BUSY_SHARE else None
    if (device_s or 0) > 1.05 * total_s and wait_s > VERDICT_SHARE * total_s:
        doubt = (
            f"the host is in the loader {wait_s / total_s:.0%} of the time, and the GPU's total "
            "exceeds the steps', so it does not show whether the GPU idled meanwhile"
        )
    names = " ".join(cost.name for cost in loaders)
    times = StepTimes(
        source=document.name,
        without_workers=False if "_Multi" in names else "_Single" in names or None,
        device_busy_share=busy,
        includes_first_batch=not steps,
        doubt=doubt,
    )
    count = sum(cost.calls or 0 for cost in steps or loaders) if ends_with_calls else None
    # A wait costs nothing while the GPU works.
    phases_s = {"wait": min(wait_s, total_s * (1 - (busy or 0)))}
    return timed_steps(times, count, total_s, phases_s, readings, [] if steps else gaps)


def _last_table(document: Document) -> tuple[list[Cost], dict[str, float], bool]:
    """Returns the last table's rows and totals, as it is past warm-up, and if it counts calls."""
    costs: list[Cost] = []
    totals_s: dict[str, float] = {}
    ends_with_calls = in_table = False
    for line in document.lines:
        if re.search(r"Name\s+Self CPU", line):
            if totals_s:
                costs, totals_s = [], {}
            in_table, ends_with_calls = True, "of Calls" in line and "FLOP" not in line
        elif footer := _FOOTER.search(line):
            in_table = False
            if (total_s := _seconds(footer[2])) is not None:
                totals_s[footer[1]] = total_s
        # A range appears again for the GPU's track, with no CPU time.
        elif in_table and (row := _ROW.match(" ".join(line.split()))) and _seconds(row[2]):
            calls = _CALLS.search(row[3]) if ends_with_calls else None
            count = whole_number(calls[1]) if calls else None
            costs.append(Cost(name=row[1], total_s=_seconds(row[2]), calls=count))
    return costs, totals_s, ends_with_calls


def _seconds(text: str) -> float | None:
    time = _TIME.fullmatch(text)
    return round((number(time[1]) or 0) * UNITS_S[time[2]], 12) if time else None


def _longest(actions: Sequence[Cost], name: re.Pattern[str]) -> Cost | None:
    """Returns the longest action of a name. They nest, as a strategy's around a module's."""
    named = [action for action in actions if name.search(action.name)]
    return max(named, key=lambda action: action.total_s or 0, default=None)


def lightning_evidence(
    title: str,
    actions: Sequence[Cost],
    steps: int | None,
    times: StepTimes,
    total_s: float | None = None,
) -> JobEvidence:
    def seconds(name: re.Pattern[str] | str) -> float:
        action = _longest(actions, re.compile(name))
        return (action and action.total_s) or 0

    profile = Profile(source=times.source, title=title, total_s=total_s, costs=costliest(actions))
    readings = Readings(profiles=[profile])
    if not _longest(actions, LIGHTNING_FETCH) or not _longest(actions, _LIGHTNING_STEP):
        gap = f"{times.source} does not time both fetching a training batch and training on it."
        return evidence_of(readings, [gap])
    model_s = max(seconds(_LIGHTNING_STEP), seconds("optimizer_step"))
    passes_s = seconds(r"training_step$") + seconds(r"(^|\.)backward$")
    # In most versions the advanced profiler pauses an action while another runs inside it.
    if model_s < 0.9 * passes_s:
        model_s = seconds(_LIGHTNING_STEP) + seconds("optimizer_step") + passes_s
    phases_s = {
        "wait": seconds(LIGHTNING_FETCH),
        # A blocking copy mostly waits for the GPU to finish the step before.
        "model": model_s + seconds(r"batch_to_device$"),
        "saving": seconds(r"^save_checkpoint$"),
    }
    validation_wait_s = seconds(_VALIDATION_FETCH)
    validation_s = validation_wait_s + seconds(_VALIDATION_STEP)
    epochs_s = seconds("run_training_epoch$") - validation_s
    loop_s = max(epochs_s if total_s else 0, sum(phases_s.values()))
    if not loop_s:
        return evidence_of(readings)
    doubt = doubt_about_rest(loop_s, phases_s)
    if (share := validation_wait_s / (loop_s + validation_s)) >= VERDICT_SHARE:
        doubt = f"waiting for validation's batches takes {share:.0%} of the time"
    times = replace(times, doubt=doubt)
    gap = "Lightning's totals include the first batch, which waits for the workers to start."
    return timed_steps(times, steps, loop_s, phases_s, readings, [gap])


@reads("lightning_simple", strength=55)
def read_lightning_simple(document: Document) -> JobEvidence | None:
    """Reads the table of Lightning's simple profiler."""
    if "Mean duration (s)" not in document.text:
        return None
    headings: list[str] = []
    tables: list[dict[str, Cost]] = [{}]
    for line in document.lines:
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if "Mean duration (s)" in cells:
            headings = cells
        elif headings and len(cells) == len(headings):
            row = dict(zip(headings, cells, strict=True))
            if (total_s := number(row.get("Total time (s)", ""))) is None:
                continue
            if cells[0] in tables[-1]:  # another rank's table, or another stage's
                tables.append({})
            mean_s = number(row["Mean duration (s)"])
            calls = whole_number(row.get("Num calls", "")) or (mean_s and round(total_s / mean_s))
            tables[-1][cells[0]] = Cost(
                name=cells[0], total_s=total_s, calls=int(calls or 0) or None
            )
    if not headings:
        return None
    table = max(tables, key=lambda each: (each.keys() != {"Total"}, _fetch_s(each)))
    total = table.pop("Total", None)
    if not (actions := list(table.values())):
        raise document.fault("has the heading of Lightning's profiler but no row: it is cut off")
    step, epochs = (
        _longest(actions, _LIGHTNING_STEP),
        _longest(actions, re.compile("run_training_epoch")),
    )
    whole = total or epochs
    return lightning_evidence(
        "Lightning's simple profiler",
        actions,
        step.calls if step else None,
        StepTimes(source=document.name),
        whole.total_s if whole else None,
    )


def _fetch_s(table: dict[str, Cost]) -> float:
    fetch = _longest(list(table.values()), LIGHTNING_FETCH)
    return (fetch and fetch.total_s) or 0


@reads("nsys", strength=35)
def read_nsys(document: Document) -> JobEvidence | None:
    """Reads the summaries that `nsys stats` prints, as columns, a table or CSV."""
    if not re.search(r"Time ?\(%\)\W+Total Time \(", document.text):
        return None
    title, headings = "summary", [""]
    tables: dict[str, list[Cost]] = {}
    for line in document.lines:
        cells = _nsys_cells(line)
        if any(map(_NSYS_TOTAL.fullmatch, cells)):
            headings = cells
        elif named := _NSYS_TITLE.match(line):
            title, headings = named[1] or named[2] or named[3], [""]
        elif len(cells) >= len(headings) > 1 and (cost := _nsys_cost(headings, cells)):
            tables.setdefault(title, []).append(cost)
    if not tables:
        raise document.fault("has the heading of `nsys stats` but no whole row: it is cut off")
    profiles = [
        Profile(source=document.name, title=f"nsys {title}", costs=costliest(costs))
        for title, costs in list(tables.items())[:MAX_TABLES]
    ]
    gap = (
        f"{document.name} has totals, which do not show when the GPU was idle. For that, run "
        "`nsys export --type sqlite REPORT.nsys-rep`, and analyze the .sqlite file."
    )
    return evidence_of(Readings(profiles=profiles), [gap])


def _nsys_cells(line: str) -> list[str]:
    if line.startswith("|"):
        return [cell.strip() for cell in line.strip("|").split("|")]
    if re.search(r"\s\s|\t", line):
        return re.split(r"\s{2,}|\t", line)
    delimiter = ";" if line.count(";") > 3 else ","
    return csv_cells(line.rstrip(delimiter), delimiter)


def _nsys_cost(headings: list[str], cells: list[str]) -> Cost | None:
    row = dict(zip(headings, cells, strict=False))
    total = next(total for heading in headings if (total := _NSYS_TOTAL.fullmatch(heading)))
    cell, unit = row[total[0]], total[1]
    amount = whole_number(cell) if unit in ("ns", "B") else None
    value = number(re.sub(r",(?=.*\.)", "", cell)) if amount is None else amount
    if value is None:
        return None
    return Cost(
        name=" ".join(cells[len(headings) - 1 :]),
        calls=next((whole_number(row[name]) for name in _NSYS_COUNTS if name in row), None),
        total_s=round(value * UNITS_S[unit], 9) if unit in UNITS_S else None,
        total_bytes=int(min(value * _UNITS_BYTES[unit], 1e18)) if unit in _UNITS_BYTES else None,
    )
