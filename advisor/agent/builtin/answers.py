"""The built-in advisor's replies about a report.

A report's sentences are English, so a reply in Portuguese is made from its typed fields alone.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stoker.advisor.agent import patterns, phrases, platform_patterns
from stoker.advisor.agent.builtin import platform
from stoker.advisor.agent.builtin.intent import has_fix
from stoker.advisor.agent.constraints import Constraint, ruling_out
from stoker.advisor.config import team_guides_folder
from stoker.advisor.judging.causes import CAUSES
from stoker.advisor.report.schema import Finding, PlanItem, Report, Verdict
from stoker.advisor.report.tuning import ProofResult, Result
from stoker.advisor.units import rate
from stoker.knowledge.library import Guide, load_library

MAX_WORDS = 350
_MAX_QUOTED_CHARS = 300
_MAX_STEPS = 3
_MAX_CONSTRAINT_WORDS = 15
VERDICTS: dict[Verdict, str] = {
    "input": "O treino passa boa parte do tempo esperando pelos dados.",
    "communication": "O treino perde tempo na comunicação entre os ranks.",
    "host": "O treino perde tempo no próprio processo, com Python, logs ou checkpoints.",
    "compute": "O limite é o cálculo do modelo, e não o carregamento dos dados.",
    "hang": "O treino travou.",
    "unknown": "O que foi medido não basta para dar um veredito.",
}
PROOF_RESULTS: dict[ProofResult, str] = {
    "improved": "A mudança acelera o treino, e o modelo recebe os mesmos dados.",
    "no_gain": "A mudança mantém os dados, mas não acelera o treino.",
    "slower": "A mudança deixa o treino mais lento.",
    "changes_data": "A mudança altera os dados que o modelo recebe.",
    "failed": "Não foi possível testar a mudança.",
    "inconclusive": "A prova foi inconclusiva.",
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
    """What shapes a reply: the user's language, constraints, attempts and screen."""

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
        return [phrases.LEFT_OUT(self.language, words=escaped(quoted))] if words else []


def guides_by_id() -> dict[str, Guide]:
    return {guide.id: guide for guide in load_library(team_guides_folder()).guides}


def after_measurement(report: Report, options: ReplyOptions, question: str = "") -> str:
    """Returns the reply to a new report. It repeats what is on screen only to translate it."""
    steps = _next_steps(report, options, question)
    if options.language == "pt":
        return _fit([*overview_pt(report), *steps], phrases.SEE_REPORT.pt)
    overview = [] if options.sees_reports else _overview(report)
    return _fit([*overview, *steps]) or _without_a_plan(report)


def what_to_do(report: Report, options: ReplyOptions, opening: str = "") -> str:
    """Returns the first steps of a report's plan, for a user who asks what to do."""
    language, plan = options.language, report.plan
    overview = overview_pt(report) if language == "pt" else _overview(report)
    if not plan:
        parts = [opening, *overview, *_next_steps(report, options)]
        return _fit(parts) or phrases.SEE_REPORT(language)
    steps = [
        f"{number}. {_step(item, report, language)}"
        + (phrases.RISK(language, risk=escaped(item.risk)) if item.risk else "")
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


def described(item: PlanItem) -> str:
    """Returns a plan's item as an English sentence, with its gain and its guides."""
    notes = [f"{item.speedup:.1f}x as fast, {phrases.BASES[item.basis].en}"] if item.speedup else []
    notes += ["NOT the same data"] if item.same_data == "failed" else []
    notes += [phrases.GUIDE("en", id=guide) for guide in item.guides]
    return escaped(item.action).rstrip(".") + (f" ({'; '.join(notes)})." if notes else ".")


def guide_heading(guide: Guide, language: str, number: str = "") -> str:
    """Returns a guide's title and ID, warning a reader of Portuguese where English follows."""
    from stoker.knowledge.words import language as language_of

    heading = f"**{number}{guide.title}** ({phrases.GUIDE(language, id=guide.id)})."
    is_english = language_of(guide.prose("Fix")) == "en"
    return heading + (phrases.IN_ENGLISH(language) if is_english else "")


def escaped(text: str) -> str:
    """Returns text in which `__getitem__` or `<lambda>` is no Markdown. Code spans stay."""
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
        parts.append(phrases.LAST_OUTPUT(language, line=escaped(last_line[:_MAX_QUOTED_CHARS])))
    parts += _on_library(question, report, language)
    if platform_patterns.REQUEST.search(question) and report.steps:
        parts.append(platform.what_to_request(report, language))
    if report.state:
        parts.append(phrases.FOLLOW_LIVE(language))
    if plan:
        risk = phrases.RISK.pt if language == "pt" and plan[0].risk else ""
        parts.append(phrases.START_HERE(language, action=_step(plan[0], report, language) + risk))
    parts += options.left_out(items=report.ruled_out)
    if report.command == "run" and report.verdict == "input":
        parts.append(phrases.OFFER_TUNING(language))
    if has_fix(report) and any(item.diff for item in plan):
        parts.append(phrases.OFFER_APPLYING(language))
    return parts


def _without_a_plan(report: Report) -> str:
    """Returns the first gap, which a card hides, if there is no result; else a pointer to it."""
    lacks_result = report.verdict == "unknown" or not report.summary
    return escaped(report.gaps[0]) if lacks_result and report.gaps else phrases.SEE_REPORT.en


def _step(item: PlanItem, report: Report, language: str) -> str:
    if language != "pt":
        return described(item)
    known, subject = guides_by_id(), ""
    if guide := next((known[name] for name in item.guides if name in known), None):
        subject = f"“{guide.quoted_in('pt').title}” ({phrases.GUIDE('pt', id=guide.id)})"
    return _step_pt(item, report.plan.index(item) + 1, subject)


def _on_library(question: str, report: Report, language: str) -> list[str]:
    """Says whether a library that the user named would help, unless the plan opens with it."""
    asked = patterns.LIBRARY.search(question)
    if not asked or not report.breakdown:
        return []
    name = asked[0].upper()
    if any(loader.library == name.lower() for loader in report.loaders):
        return []
    guides = {guide.id for guide in guides_by_id().values() if name in guide.title}
    if against := [each.reason for each in report.not_advised if each.guide in guides]:
        return [phrases.LIBRARY_NOT_ADVISED(language, library=name, reason=escaped(against[0]))]
    if any(guides.intersection(item.guides) for item in report.ruled_out):
        return []
    for number, item in enumerate(report.plan, 1):
        if guides.intersection(item.guides):
            said = phrases.LIBRARY_IN_PLAN(language, library=name, n=number, action=described(item))
            return [said] if number > 1 else []
    return [phrases.NOTHING_FOR_LIBRARY(language, library=name)]


def _advice(guide: Guide, options: ReplyOptions) -> str:
    from stoker.knowledge.lexical import statements

    guide = guide.quoted_in(options.language)
    allowed = [fix for fix in statements(guide, "Fix") if not ruling_out(fix, options.constraints)]
    return f"{guide_heading(guide, options.language)} {' '.join(allowed)}" if allowed else ""


def _overview(report: Report) -> list[str]:
    """Returns the verdict and the first finding in English, for a user without the report."""
    parts = [escaped(report.summary)] if report.summary else []
    for finding in report.findings[:1]:
        # Under any other verdict, a finding is a small loss or only a suspicion.
        explains = report.verdict in ("input", "communication", "host", "hang")
        label = "The main cause" if explains else "The first finding"
        where = ""
        if place := finding.location:
            where = f", {escaped(os.path.basename(place.file))}, line {place.line}"
        parts.append(f"**{label}** (`{finding.cause}`{where}): {escaped(finding.summary)}")
    return parts + [f"**Failed:** {escaped(failure)}" for failure in report.failures[:2]]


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
    return text + _SAME_DATA.get(item.same_data, "")


def _outcome_pt(report: Report) -> Iterator[str]:
    yield from platform.outcome_pt(report)
    if report.verdict:
        yield VERDICTS[report.verdict]
    if report.steps and report.steps.input_wait_share is not None:
        yield f"A espera pelos dados toma {report.steps.input_wait_share:.0%} do tempo."
    if report.job and report.job.exit_status:
        yield f"O treino terminou com o status {report.job.exit_status}."
    if report.tuning:
        yield TUNING_RESULTS[report.tuning.result]
    elif report.proof:
        yield PROOF_RESULTS[report.proof.result]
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
