"""A platform team's questions: the call that answers each, and the reply about its report."""

import re
from collections.abc import Iterator, Mapping, Sequence

from stoker.advisor.agent import patterns, phrases
from stoker.advisor.agent import platform_patterns as asks
from stoker.advisor.capabilities.catalog.data import SIZE
from stoker.advisor.capabilities.catalog.platform import FLEET, LIVE
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import place, shortened
from stoker.advisor.storage.costs import pinning_matters, shared_totals
from stoker.advisor.units import money, number

_MAX_READ_CHARS = 2000
_PERIOD_HOURS = {"h": 1, "d": 24, "w": 168, "s": 168, "m": 720}
_OPTIONS_PT = {
    "object storage": "armazenamento de objetos",
    "parallel file system": "sistema de arquivos paralelo",
    "local NVMe cache": "cache NVMe local",
}


def is_about_recordings(words: str) -> bool:
    """Returns whether a folder in the message is for `fleet` or `live`, and not for `analyze`."""
    return any(each.search(words[:_MAX_READ_CHARS]) for each in (asks.FLEET, asks.LIVE))


def recordings_call(words: str, paths: Sequence[str]) -> Call:
    if not asks.FLEET.search(words[:_MAX_READ_CHARS]):
        return Call.parse(LIVE, {"path": next(iter(paths), None)})
    values = {"paths": list(paths) or None, **_figures(words, {"gpu_price": asks.GPU_PRICE})}
    if period := asks.PERIOD.search(words):
        values["since"] = f"{int(period[1] or 1) * _PERIOD_HOURS[period[2][0].lower()]}h"
    return Call.parse(FLEET, values)


def run_options(words: str) -> dict[str, object]:
    """Returns the gate and the tracker that a message asks for, as arguments of `run`."""
    words, options = words[:_MAX_READ_CHARS], dict[str, object]()
    if asks.GATE.match(words) and (limits := asks.PERCENT.findall(words)):
        options["max_input_wait"] = float(limits[0].replace(",", ".")) if len(limits) == 1 else None
    if tracker := asks.TRACK.match(words):
        options["track"] = tracker[1].lower().replace("w&b", "wandb")
    return options


def dataset_options(words: str) -> dict[str, object]:
    """Returns the readers and the target format that a message names, as arguments of `dataset`."""
    wanted = {"ranks": asks.RANKS, "workers": asks.WORKERS, "convert_to": asks.CONVERT}
    found = {name: each.search(words[:_MAX_READ_CHARS]) for name, each in wanted.items()}
    options: dict[str, object] = {name: each[1].lower() for name, each in found.items() if each}
    if (readers := asks.READERS.search(words)) and not (found["ranks"] or found["workers"]):
        options |= {"ranks": readers[1], "workers": 1}
    return options


def size_call(words: str, job: str | None) -> Call | None:
    """Returns the call for "what would 64 GPUs need?", from a run or the message's figures."""
    words = words[:_MAX_READ_CHARS]
    gpus, costs = patterns.GPUS.search(words), _figures(words, asks.COST_FIGURES)
    is_choice = asks.STORAGE_CHOICE.search(words) or (asks.WORTH_IT.match(words) and costs)
    if not ((gpus and patterns.ABOUT_SCALING.search(words)) or is_choice):
        return None
    if saving := asks.CHECKPOINTS.search(_with_decimal_points(words)):
        every_s = float(saving[3]) * {"s": 1, "m": 60, "h": 3600}[saving[4].lower()]
        costs |= {"checkpoint_bytes": saving[1] or saving[2], "checkpoint_every": every_s}
    given = _figures(words, patterns.SIZING_FIGURES)
    if "step_ms" not in given and (rate := _figures(words, {"batch": asks.GPU_RATE})):
        given |= {**rate, "step_ms": 1000}  # only their ratio counts
    values = {"gpus": gpus and gpus[1], **given, **costs}
    if gpus and len(given) == len(patterns.SIZING_FIGURES):
        return Call.parse(SIZE, values)
    return Call.parse(SIZE, {**values, "job": job}) if job and (gpus or costs) else None


def _with_decimal_points(words: str) -> str:
    """Returns the text with 1,000 as 1000, and 2,50 as 2.50."""
    words = re.sub(r"(?<=\d)(?<!\b0),(?=\d{3}\b)|(?<=R\$ \d)\.(?=\d{3}\b)", "", words)
    return re.sub(r"(?<=\d),(?=\d)", ".", words)


def _figures(words: str, table: Mapping[str, str]) -> dict[str, object]:
    text = _with_decimal_points(words[:_MAX_READ_CHARS])
    found = {name: re.search(each, text, re.IGNORECASE) for name, each in table.items()}
    return {name: match[match.lastindex or 0] for name, match in found.items() if match}


def how_to(words: str, measured: Report | None, language: str) -> str | None:
    """Returns the answer to a question that names nothing to run, if it is one of these."""
    words = words[:_MAX_READ_CHARS]
    options = run_options(words)
    if asks.GATE.match(words):
        return phrases.HOW_TO_GATE(language, percent=options.get("max_input_wait") or 10)
    if "track" in options:
        return phrases.HOW_TO_TRACK(language, tracker=options["track"])
    if asks.STORAGE_CHOICE.search(words):
        return phrases.HOW_TO_PRICE(language)
    if not asks.REQUEST.search(words):
        return None
    if not (measured and measured.steps):
        return phrases.HOW_TO_REQUEST(language)
    return what_to_request(measured, language) or phrases.NOTHING_TO_REQUEST(language)


def what_to_request(report: Report, language: str) -> str:
    if not (request := report.request):
        return ""
    text = phrases.REQUEST_CORES(language, cores=request.cores_per_gpu)
    if memory := request.memory_bytes_per_gpu:
        phrase = phrases.MEMORY_AT_MOST if request.memory_is_upper_bound else phrases.MEMORY
        text += phrase(language, gib=memory // 2**30)
    pod = phrases.FOR_A_POD(language, gpus=request.gpus_per_node)
    return f"{text}\n\n- Slurm: `{request.slurm}`\n- {pod}: `{request.kubernetes}`"


def outcome_pt(report: Report) -> Iterator[str]:
    """Yields in Portuguese what the summary of a fleet, a live job or a costing says."""
    if report.fleet:
        yield from _fleet_pt(report)
    if report.command == LIVE.name:
        yield phrases.JOB_STATES[report.state or "starting"]
        for now in report.pace[-1:]:
            yield f"No passo {now.step}, cada passo leva {_pt(number(now.step_ms))} ms."
    for option in report.sizing.options if report.sizing else ():
        if (cost := option.cost) and cost.pays is not None:
            back = f", e se paga na época {cost.payback_epochs}" if cost.payback_epochs else ""
            yield (
                f"O {_OPTIONS_PT[option.name]} {'compensa' if cost.pays else 'não compensa'} "
                f"nessas épocas: custa {_pt(money(cost.storage_cost or 0))} e economiza "
                f"{_pt(money(cost.gpu_saving or 0))} em GPUs{back}."
            )
            if option.fit == "strained":
                yield "Essa opção está no limite, e pode não atingir a taxa suposta."
    if report.sizing and pinning_matters(report.sizing):
        yield "A economia do cache exige que cada nó leia sempre a sua parte dos dados."
    for name, total in shared_totals(report.sizing) if report.sizing else ():
        yield f"Contando as GPUs ociosas, o {_OPTIONS_PT[name]} custa {_pt(money(total))}."
    if report.dataset and report.dataset.convert_to:
        yield (
            f"Para gravar os scripts de conversão, use `/dataset` com "
            f"`--convert-to {report.dataset.convert_to} --write-to PASTA`."
        )


def _fleet_pt(report: Report) -> Iterator[str]:
    fleet = report.fleet
    if not (fleet and fleet.gpu_hours):
        yield "Não encontrei nenhum treino com a espera pelos dados medida."
        return
    unit, worst = "horas de GPU" if fleet.has_gpus else "horas de rank", fleet.jobs[0]
    cost = "" if fleet.money_lost is None else f", ao custo de {_pt(money(fleet.money_lost))}"
    yield (
        f"Os treinos perderam {_pt(number(fleet.gpu_hours_lost))} de "
        f"{_pt(number(fleet.gpu_hours))} {unit} esperando pelos dados{cost}. "
        f"O que mais perde é {_code(worst.name or worst.command)}."
    )
    for line in fleet.by_line[:1]:
        yield f"A linha que mais custa é {_code(place(line.location))}."


def _code(text: str) -> str:
    """Returns a user's text as a code span, in which nothing is Markdown."""
    return f"`{shortened(' '.join(text.replace('`', ' ').split()), 80)}`"


def _pt(figure: str) -> str:
    return figure.translate(str.maketrans(",.", ".,"))
