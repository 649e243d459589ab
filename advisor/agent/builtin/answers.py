"""The built-in advisor's replies about a report.

A report's sentences are English, so a reply in Portuguese is made from its typed fields alone.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stoker.advisor.agent import phrases
from stoker.advisor.agent.builtin.intent import has_fix
from stoker.advisor.agent.constraints import Constraint, ruling_out
from stoker.advisor.config import team_guides_folder
from stoker.advisor.judging.causes import CAUSES
from stoker.advisor.report.schema import Finding, PlanItem, Report, Verdict
from stoker.advisor.report.tuning import Result
from stoker.advisor.units import rate
from stoker.knowledge.library import Guide
from stoker.knowledge.team import load_library

MAX_WORDS = 350
_MAX_QUOTED_CHARS = 300
_MAX_STEPS = 3
_MAX_CONSTRAINT_WORDS = 15
_DALI_GUIDE = "gpu-preprocessing"
_DALI = re.compile(r"\bdali\b(?![./]\w)", re.IGNORECASE)
VERDICTS: dict[Verdict, str] = {
    "input": "O treino passa boa parte do tempo esperando pelos dados.",
    "communication": "O treino perde tempo na comunicação entre os ranks.",
    "host": "O treino perde tempo no próprio processo, com Python, logs ou checkpoints.",
    "compute": "O limite é o cálculo do modelo, e não o carregamento dos dados.",
    "hang": "O treino travou.",
    "unknown": "O que foi medido não basta para dar um veredito.",
}
TUNING_RESULTS: dict[Result, str] = {
    "improved": "O ajuste comprovou um ganho.",
    "at_ceiling": "O treino já está perto do que faria sem esperar pelos dados.",
    "no_gain": "Nenhum ajuste testado trouxe ganho comprovado.",
    "inconclusive": "O ajuste foi inconclusivo.",
}
_SAME_DATA = {"verified": " Os dados são os mesmos.", "failed": " **Os dados NÃO são os mesmos.**"}
_MAX_FINDINGS = 6


@dataclass(frozen=True)
class ReplyOptions:
    """What is known of the user."""

    language: str = "en"
    constraints: Sequence[Constraint] = ()
    # What they have tried. It rules out a guide's advice, but never a measurement's.
    attempts: Sequence[Constraint] = ()
    # Whether a report is drawn right above the reply about it.
    sees_reports: bool = False

    def left_out(self, advice: Iterable[str] = (), items: Sequence[PlanItem] = ()) -> list[str]:
        """Returns one sentence, if a constraint rules out any of a guide's advice or the items."""
        needs = {need for item in items for need in item.needs}
        found = [ruling_out(each, self.constraints) for each in advice]
        found += [each for each in self.constraints if each.subjects & needs]
        broken = dict.fromkeys(filter(None, found))
        words = "; ".join(each.words for each in broken).split()
        quoted = " ".join(words[:_MAX_CONSTRAINT_WORDS]) + "…" * (
            len(words) > _MAX_CONSTRAINT_WORDS
        )
        return [phrases.LEFT_OUT(self.language, words=plain(quoted))] if words else []


def guides_by_id() -> dict[str, Guide]:
    return {guide.id: guide for guide in load_library(team_guides_folder()).guides}


def after_measurement(report: Report, options: ReplyOptions, question: str = "") -> str:
    """It does not say again what a report on screen says, unless in another language."""
    steps = _next_steps(report, options, question)
    if options.language == "pt":
        return _fit([*overview_pt(report), *steps], phrases.SEE_REPORT.pt)
    overview = [] if options.sees_reports else _overview(report)
    return _fit([*overview, *steps]) or _without_a_plan(report)


def what_to_do(report: Report, options: ReplyOptions, opening: str = "") -> str:
    language, plan = options.language, report.plan
    in_portuguese = language == "pt"
    overview = overview_pt(report) if in_portuguese else _overview(report)
    if not plan:
        parts = [opening, *overview, *_next_steps(report, options)]
        return _fit(parts) or phrases.SEE_REPORT(language)
    steps = [
        f"{number}. {_step(item, report, language)}"
        + (f" Risk: {plain(item.risk)}" if item.risk and not in_portuguese else "")
        for number, item in enumerate(plan[:_MAX_STEPS], 1)
    ]
    # A guide's rule of thumb could contradict what was worked out for this job.
    cited, guides = plan[0].guides[:1] if plan[0].basis == "guide" else [], guides_by_id()
    closing = [phrases.MEASURE_AGAIN(language)] if report.job else []
    return _fit(
        [
            opening,
            *overview,
            "\n".join(steps),
            *options.left_out(items=report.ruled_out),
            *(_advice(guides[name], options) for name in cited if name in guides),
        ],
        closing=" ".join([*closing, phrases.EXPORT(language)]),
    )


def action(item: PlanItem) -> str:
    notes = [f"{item.speedup:.1f}x as fast, {phrases.BASES[item.basis].en}"] if item.speedup else []
    notes += ["NOT the same data"] if item.same_data == "failed" else []
    notes += [phrases.GUIDE("en", id=guide) for guide in item.guides]
    return plain(item.action).rstrip(".") + (f" ({'; '.join(notes)})." if notes else ".")


def guide_heading(guide: Guide, language: str, number: str = "") -> str:
    """Warns a reader of Portuguese where English follows. A team may write in either."""
    from stoker.knowledge import portuguese

    heading = f"**{number}{guide.title}** ({phrases.GUIDE(language, id=guide.id)})."
    if language == "pt" and portuguese.language(guide.prose("Fix")) == "en":
        return f"{heading} {phrases.UNTRANSLATED_PT}"
    return heading


def plain(text: str) -> str:
    """Keeps `__getitem__` and `<lambda>` from being read as Markdown. Code spans stay."""
    return re.sub(
        r"(`[^`]*`)|[*<\[\\]|(?<![^\W_])_|_(?![^\W_])",
        lambda match: match[1] or "\\" + match[0],
        text,
    )


def _next_steps(report: Report, options: ReplyOptions, question: str = "") -> list[str]:
    language, plan = options.language, report.plan
    parts = []
    if report.job and report.job.exit_status and report.job.output_tail:
        last_line = report.job.output_tail.strip().rpartition("\n")[2]
        parts.append(phrases.LAST_OUTPUT(language, line=plain(last_line[:_MAX_QUOTED_CHARS])))
    parts += _on_dali(question, report, language)
    if plan:
        parts.append(phrases.START_HERE(language, action=_step(plan[0], report, language)))
    parts += options.left_out(items=report.ruled_out)
    if report.command == "run" and report.verdict == "input":
        parts.append(phrases.OFFER_TUNING(language))
    if has_fix(report) and any(item.diff for item in plan):
        parts.append(phrases.OFFER_APPLYING(language))
    return parts


def _without_a_plan(report: Report) -> str:
    """A card folds the gaps away, and with no verdict the first one says what to do."""
    lacks_result = report.verdict == "unknown" or not report.summary
    return plain(report.gaps[0]) if lacks_result and report.gaps else phrases.SEE_REPORT.en


def _step(item: PlanItem, report: Report, language: str) -> str:
    if language != "pt":
        return action(item)
    known, subject = guides_by_id(), ""
    if guide := next((known[name] for name in item.guides if name in known), None):
        subject = f"“{guide.quoted_in('pt').title}” ({phrases.GUIDE('pt', id=guide.id)})"
    return _step_pt(item, report.plan.index(item) + 1, subject)


def _on_dali(question: str, report: Report, language: str) -> list[str]:
    """For a user who asked of it, unless the plan opens with the answer."""
    uses_it = any(loader.library == "dali" for loader in report.loaders)
    if uses_it or not report.breakdown or not _DALI.search(question):
        return []
    item = next((item for item in report.plan if _DALI_GUIDE in item.guides), None)
    if against := [each.reason for each in report.not_advised if each.guide == _DALI_GUIDE]:
        return [phrases.DALI_NOT_ADVISED_PT if language == "pt" else plain(against[0])]
    if any(_DALI_GUIDE in each.guides for each in report.ruled_out):
        return []
    if item is None:
        return [phrases.NOTHING_FOR_DALI(language)]
    if item is report.plan[0]:
        return []
    number = report.plan.index(item) + 1
    return [f"Sobre o DALI, leia o item {number} do plano." if language == "pt" else action(item)]


def _advice(guide: Guide, options: ReplyOptions) -> str:
    from stoker.knowledge.excerpts import statements

    guide = guide.quoted_in(options.language)
    allowed = [fix for fix in statements(guide, "Fix") if not ruling_out(fix, options.constraints)]
    return f"{guide_heading(guide, options.language)} {' '.join(allowed)}" if allowed else ""


def _overview(report: Report) -> list[str]:
    """In English, for a reader who does not have the report in view."""
    parts = [plain(report.summary)] if report.summary else []
    for finding in report.findings[:1]:
        # Under any other verdict, a finding is a small loss or only a suspicion.
        explains = report.verdict in ("input", "communication", "host", "hang")
        label = "The main cause" if explains else "The first finding"
        where = ""
        if place := finding.location:
            where = f", {plain(os.path.basename(place.file))}, line {place.line}"
        parts.append(f"**{label}** (`{finding.cause}`{where}): {plain(finding.summary)}")
    return parts + [f"**Failed:** {plain(failure)}" for failure in report.failures[:2]]


def _fit(parts: Iterable[str], closing: str = "") -> str:
    """Joins the paragraphs that fit in MAX_WORDS, earlier ones first."""
    kept: list[str] = []
    room = MAX_WORDS - len(closing.split())
    for part in filter(None, parts):
        if (words := len(part.split())) <= room:
            kept.append(part)
            room -= words
    return "\n\n".join([*kept, closing]).strip()


def overview_pt(report: Report) -> list[str]:
    """Returns the verdict and the findings, as paragraphs."""
    findings = [f"- {_finding_pt(each)}" for each in report.findings[:_MAX_FINDINGS]]
    if len(report.findings) > _MAX_FINDINGS:
        findings.append("- Os demais estão no relatório.")
    listing = "\n".join(["**O relatório aponta:**", "", *findings]) if findings else ""
    return list(filter(None, [" ".join(_outcome_pt(report)), listing]))


def _step_pt(item: PlanItem, number: int, subject: str) -> str:
    """Describes the plan's item of that number. `subject` names its guide, if it has one."""
    settings = " ".join(f"`{name}={value}`" for name, value in item.settings.items())
    says = [f"usa {settings}"] if settings else []
    says += [f"remete a {subject}"] if subject else []
    text = f"O item {number} do plano {' e '.join(says) or 'está descrito no relatório'}."
    if item.speedup:
        basis = phrases.BASES[item.basis].pt
        text += f" O ganho {basis} é de {_times_pt(item.speedup)} na velocidade."
    text += _SAME_DATA.get(item.same_data, "")
    return text + (" Leia antes o risco que o relatório descreve." if item.risk else "")


def _outcome_pt(report: Report) -> Iterator[str]:
    if report.verdict:
        yield VERDICTS[report.verdict]
    if report.steps and report.steps.input_wait_share is not None:
        yield f"A espera pelos dados toma {report.steps.input_wait_share:.0%} do tempo."
    if report.job and report.job.exit_status:
        yield f"O treino terminou com o status {report.job.exit_status}."
    if report.tuning:
        yield TUNING_RESULTS[report.tuning.result]
    if report.sizing:
        demand = rate(report.sizing.read_bytes_per_s).replace(".", ",")
        yield f"O cluster inteiro precisa ler {demand}, sem contar folga."
    if comparison := report.comparison:
        if comparison.speedup:
            times = _times_pt(comparison.speedup)
            yield f"A segunda execução teve {times} a velocidade da primeira."
        if comparison.causes_gone:
            yield f"Não aparece mais: {'; '.join(map(_cause_pt, comparison.causes_gone))}."
        if comparison.causes_new:
            yield f"Passou a aparecer: {'; '.join(map(_cause_pt, comparison.causes_new))}."
    if report.failures:
        yield "**Houve falha:** o motivo está no relatório."


def _finding_pt(finding: Finding) -> str:
    text = _cause_pt(finding.cause)
    if place := finding.location:
        text += f" (na linha {place.line} de `{os.path.basename(place.file)}`)"
    if finding.rank is not None:
        text += f" no rank {finding.rank}"
    if finding.suspected:
        text += ". É uma suspeita que veio da leitura do script e não foi medida"
    return f"{text[0].upper()}{text[1:]}."


def _cause_pt(name: str) -> str:
    """Returns the cause's title, or its ID if it comes from a newer Stoker."""
    return CAUSES[name].portuguese if name in CAUSES else f"`{name}`"


def _times_pt(speedup: float) -> str:
    return f"{speedup:.1f}x".replace(".", ",")
