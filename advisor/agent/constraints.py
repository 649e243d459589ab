"""What the user said cannot change, and which of a guide's advice that rules out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stoker.advisor.agent.events import Event, UserSaid
from stoker.advisor.agent.messages import clauses
from stoker.advisor.judging.fixes import Need

MAX_CONSTRAINTS = 12
_MAX_CLAUSE_CHARS = 300
_MAX_BARE_WORDS = 25

# "I can't get it above 30%" is a symptom, so the verb must be one of choice.
_FORBIDS = re.compile(
    r"\b(?:can['\u2019]?t|can ?not|mustn['\u2019]?t|must not|won['\u2019]t|unable to"
    r"|(?:no|(?:not|n['\u2019]t) have(?: the)?) (?:permissions?|rights?|way) to"
    r"|(?:not|n['\u2019]t) (?:allowed|able|want|going) to|^(?:please )?(?:don['\u2019]t|do not)"
    r"|without(?= \w+ing\b))"
    r" (?:really |be |easily )?(?:chang|conver|modif|touch|add|buy|install|us(?:e|ing)\b|mov"
    r"|cop[yi]|increas|rais|upgrad|switch|re-?(?:writ|pack|encod|format|shard)|edit|afford"
    r"|suggest|set\b|(?:re)?mount|enlarg|resiz|get(?:ting)? more)"
    r"|\b(?:must|has to|have to|needs? to) (?:stay|remain|keep)\b|\b(?:is|are) not an option"
    r"|\bis fixed at\b|\b(?:format|size) is fixed\b|\bstuck with\b|\bno budget\b"
    r"|\b(?:have|has|there is|there['\u2019]s|are) no (?:local|spare|root|sudo|admin)\b"
    r"|(?:^no|n['\u2019]t have(?: an?y?)?) (?:local|root|sudo|admin)\b|\bdiskless\b"
    r"|\b(?:is|are) (?:capped|locked|fixed) by\b|\bno control over\b"
    r"|\b(?:n[aã]o (?:pode(?:mos|m)?|posso|d[aá] (?:para|pra)|quer(?:o|emos)|[eé] poss[ií]vel"
    r"|(?:tenho|temos) (?:como|permiss[aã]o (?:para|pra|de)))|sem)"
    r" (?:ser )?(?:mud|troc|alter|convert|mex|adicion|compr|instal|us|mov|copi|aument|reescrev)"
    r"(?:[aei]r|[ai]d[oa])\b"
    r"|\bn[aã]o (?:temos|tenho|h[aá]) (?:disco|ssd|nvme|or[cç]amento|verba|(?:acesso )?root|sudo)"
    r"|\b(?:tem|temos|tenho) (?:que|de) (?:manter|ficar|continuar)\b",
    re.IGNORECASE,
)
# As in "I can't add workers without a crash".
_SYMPTOM = re.compile(
    r"\b(?:crash|erro|hang(?:s|ing)?\b|fail|oom\b|kill|freez|slow|trav|lent)", re.IGNORECASE
)
_CONJUNCTION = re.compile(r",? (?:and|as|because|e|porque) |, ", re.IGNORECASE)
_ALLOWS = re.compile(
    r"\b(?:we|i|you) (?:can|may) (?:now |actually )?(?:change|convert|add|buy|install|copy|raise)\b"
    r"|(?<!n[aã]o )\b(?:podemos|posso) (?:sim )?(?:mudar|trocar|converter|comprar|instalar|copiar)",
    re.IGNORECASE,
)
# How a user names each thing that cannot change.
_SUBJECTS = {
    Need.FORMAT: r"format|conver|re-?(?:pack|encod|shard)|layout|jpe?g|png|hdf5|parquet|csv"
    r"|\b(?:chang|modif|touch|rewrit|mud|alter|mex|reescrev)\w+ \w+ "
    r"(?:data(?:set)?|files|dados|arquivos)\b(?! ?loader)",
    Need.HARDWARE: r"hardware|\bbuy|compr|budget|afford|or[cç]amento|verba"
    r"|\b(?:cpus?|cores|n[uú]cleos|ram)\b|machine|m[aá]quina|instance",
    Need.LOCAL_DISK: r"local|nvme|ssd|diskless|\bcop[yi]"
    r"|\bmov\w+ \w+ (?:data|files|dados|arquivos)",
    Need.BATCH_SIZE: r"batch|\blote",
    Need.WORKERS: r"workers",
    Need.FEWER_WORKERS: r"^(?=.*workers)(?!.*\b(?:add|more|rais|increas|mais|adicion|aument))",
    Need.LIBRARIES: r"instal|dependenc|librar|bibliotec|dali",
    Need.SHARED_MEMORY: r"shm|shared memory|mem[oó]ria compartilhada|\bpod\b|docker|\bipc",
    Need.OPEN_FILES: r"ulimit|(?:file|descriptor) limit",
    Need.MOUNTS: r"mount|montagem|\b(?:root|sudo|admin)\b",
}
_WORDING = {
    "format": r"\b(?:convert(?: once| (?:the |them|it))|(?:re-?)?pack"
    r"|re-?(?:write|encode|chunk|shard|save)|transcode|h5repack"
    r"|write (?:equal|groups|at least))\b"
    r"|(?<!before )\b(?:resiz|downscal|decod|resampl)(?:e|ed|ing)\b[^.]{0,40}"
    r"\b(?:once|offline|ahead|beforehand)"
    r"|(?<!the )\b(?:store|write|save|cut) [^.]{0,40}"
    r"\b(?:shards|format|chunks|row groups|tiled|(?<!, )as \w+)"
    r"|\b(?:converta(?: uma vez|-| [oa]s? )|(?:re)?empacot(?:e|ar)\b|regrave|recodifique"
    r"|grave (?:grupos|pelo menos))"
    r"|\b(?:redimensione|decodifique|reamostre)\b[^.]{0,40}\b(?:uma (?:só )?vez|offline)"
    r"|\b(?:guarde|grave|salve|armazene)\b[^.]{0,40}"
    r"\b(?:shards|formato|chunks|row groups|como \w+)",
    "packing": r"\b(?:pack|empacot(?:e|ar))\b",
    "hardware": r"\b(?:more|faster|add|request|ask for|buy) (?:\w+ )?"
    r"(?:cpus?|cores|ram|storage|disks?)\b"
    r"|cpus-per-task|\b(?:larger|bigger) (?:machine|instance|node)"
    r"|\b(?:mais|(?:adicione|peça|compre)(?: \w+){0,2}) (?:cpus?|núcleos|ram|discos?)\b"
    r"|\b(?:máquina|instância|nó) maior|\b(?:discos?|armazenamento) mais rápido",
    "local_disk": r"\b(?:copy|stage|move|cache|put|unpack|keep|write|save)\b[^.]{0,60}"
    r"\b(?:local|nvme|ssd)"
    r"|\b(?:copie|mova|leve|ponha|coloque|extraia|mantenha|guarde|grave|salve)\b[^.]{0,60}"
    r"\b(?:local|nvme|ssd)",
    "batch_size": r"\b(?:larger|bigger|smaller|raise|lower|increase|reduce) (?:the )?`?batch"
    r"|\b(?:aumente|diminua|reduza) o (?:tamanho do )?`?(?:batch|lote)"
    r"|(?<!-)\b(?:batch|lote) (?:maior|menor)",
    "larger batch": r"\b(?:larger|bigger|raise|increase) (?:the )?`?batch"
    r"|\baumente o (?:tamanho do )?`?(?:batch|lote)|(?<!-)\b(?:batch|lote) maior",
    "workers": r"\b(?:more|add|raise|increase) `?(?:num_)?workers|num_workers ?(?:=|to|para) ?[1-9]"
    r"|too few workers|\b(?:mais|adicione|aumente|faltam) (?:os? )?`?(?:num_)?workers",
    "fewer_workers": r"\b(?:use fewer|lower|reduce|use menos|reduza|diminua) (?:os? )?`?\w*workers",
    "prefetching": r"\b(?:make|raise|increase|faça|aumente) [^.]{0,20}prefetch_factor",
    "more requests": r"(?:reads|requests) in flight|mais leituras em paralelo"
    r"|overlap reads|sobrepor leituras",
    "persistent workers": r"persistent_workers=True|(?:give|with) [^.]{0,30}persistent workers"
    r"|(?:dê|com) [^.]{0,30}workers persistentes",
    "partitions": r"add partitions|adicione partições",
    "autotuning": r"cudnn\.benchmark = True",
    "libraries": r"\b(?:install|instale|dali|pillow-simd|turbojpeg|torchcodec|kornia|ffcv)\b",
    "shared_memory": r"shm-size|emptyDir|\b(?:enlarge|aumente o|reserve no) `?/dev/shm"
    r"|\ballow ranks",
    "open_files": r"(?:higher|raise|aumente o) `ulimit",
    "mounts": r"nconnect|actimeo|read_ahead_kb",
    "timeouts": r"(?:longer|aumentar o) `timeout",
    "faster input": r"fix the slowest stage|corrija a etapa mais lenta",
    "faster model": r"leave the loader alone|deixe o loader como está",
    "fewer launches": r"launch fewer|lance menos",
    "mixed precision": r"mixed precision|precisão mista",
}
# "Remove `empty_cache()`" is no advice to call it.
_UNDOES = re.compile(r"\b(?:remove|lower|take|never|tire|remova|reduza|nunca)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Constraint:
    # The user's own.
    words: str
    # Empty where only a language model could tell what it rules out.
    subjects: frozenset[str]
    # Settings and calls, as code spells them.
    names: frozenset[str] = frozenset()

    def rules_out(self, advice: str) -> bool:
        """Returns whether a guide's sentence breaks it. A plan's item has its `needs` instead."""
        return any(is_of_kind(advice, kind) for kind in self.subjects) or any(
            turns_on(advice, name) for name in self.names
        )


@dataclass
class Limits:
    """What one message says of constraints."""

    set: list[Constraint]
    lifted: list[Constraint]
    # Its other clauses, and those that ask something too.
    rest: str


def read_limits(text: str) -> Limits:
    limits = Limits([], [], "")
    for clause in _statements(text):
        stated = len(clause) <= _MAX_CLAUSE_CHARS and not _SYMPTOM.search(clause)
        if stated and _FORBIDS.search(clause):
            limits.set.append(Constraint(clause, _subjects(clause)))
        elif stated and "?" not in clause and _ALLOWS.search(clause):
            limits.lifted.append(Constraint(clause, _subjects(clause)))
        else:
            stated = False
        if not stated or "?" in clause or len(clause.split()) > _MAX_BARE_WORDS:
            limits.rest += f" {clause}"
    return limits


def constraints_of(events: Iterable[Event]) -> list[Constraint]:
    """Read from the messages each time, so that they last as long as the transcript."""
    kept: list[Constraint] = []
    for event in events:
        if isinstance(event, UserSaid) and not event.text.startswith("/"):
            limits = read_limits(event.text)
            freed = {subject for each in limits.lifted for subject in each.subjects}
            kept = [old for old in kept if not old.subjects & freed] + limits.set
    return list(dict.fromkeys(kept))[-MAX_CONSTRAINTS:]


def ruling_out(advice: str, constraints: Sequence[Constraint]) -> Constraint | None:
    return next((each for each in constraints if each.rules_out(advice)), None)


def _statements(text: str) -> Iterator[str]:
    """The clauses, with "we have no local disk and S3 is slow" as a limit and a symptom."""
    for clause in clauses(text):
        has_both = _FORBIDS.search(clause) and _SYMPTOM.search(clause)
        yield from _CONJUNCTION.split(clause) if has_both else [clause]


def _subjects(clause: str) -> frozenset[str]:
    return frozenset(
        need.value for need, named in _SUBJECTS.items() if re.search(named, clause, re.IGNORECASE)
    )


def is_of_kind(advice: str, kind: str) -> bool:
    return re.search(_WORDING[kind], " ".join(advice.split()), re.IGNORECASE) is not None


def turns_on(advice: str, name: str) -> bool:
    """Whether the advice is to use that setting or call."""
    match = re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-]|=False)", advice)
    return match is not None and not _UNDOES.search(advice[: match.start()])
