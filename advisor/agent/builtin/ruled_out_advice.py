"""Advice from the guides that is no use to this user: they have tried it, or it would harm."""

import re
from collections.abc import Iterator

from stoker.advisor.agent.constraints import Constraint
from stoker.advisor.agent.messages import clauses

_TRIED = re.compile(
    r"(?<!n't )(?<!not )(?<!não )(?<!never )"
    r"\b(?:already(?! allocated)|tried(?! to allocate)|já|tent(?:ei|amos)|test(?:ei|amos))\b",
    re.IGNORECASE,
)
_IN_VAIN = re.compile(
    r"(?:n['\u2019]?t|\bnot|\bneither|\bnothing|\bnone)(?: \w+){0,2}"
    r" (?:help|fix|solve|improve|change[sd]? (?:any|a thing|much)|make (?:a|any|much)\b)"
    r"|\bno (?:\w+ )?(?:change|difference|effect|gain|improvement|luck|speed-?up|avail)"
    r"|\b(?:changed|did|does) nothing|\b(?:just|only) (?:made|makes|delay)"
    r"|\b(?:n[aã]o|nada|nenhum\w*) (?:ajud|adiant|resolv|melhor|mudou|fez dif)|\bcontinua igual"
    r"|\bsem (?:efeito|sucesso)|=True\b.*\b(?:slower|worse|mais lent|pior)",
    re.IGNORECASE,
)
_WORKED = re.compile(
    r"\b(?:works|worked|helps|helped|fixed it|solved it"
    r"|(?:is|was|['\u2019]s) (?:much )?(?:fast|fine)"
    r"|funcion(?:a|ou)|resolveu|ajudou|ficou (?:mais )?r[aá]pido)",
    re.IGNORECASE,
)
# "Still no change" or "it didn't help" speaks of the clause before it.
_MAX_REMARK_WORDS = 6
_MAX_BARE_ATTEMPT_WORDS = 10
_BACKFIRED = re.compile(
    r"\b(?:worse|slower|error|crash|fail|hang|freez|oom|pior|mais lent|erro|trav)", re.IGNORECASE
)
# Settings and calls. Every job has the first few, so they name no attempt.
_NAME = re.compile(
    r"\b(?!num_workers|batch_size|collate_fn|worker_init_fn)(?:[A-Za-z]\w*_\w+|[a-z]+[A-Z]\w+"
    r"|torch\.compile|gc\.\w+|spawn|ulimit|pin memory|persistent workers)"
)
_MORE = r"\b(?:more|rais\w+|increas\w+|add\w*|bump\w*|doubl\w+|larger|bigger|mais|aument\w+)"
_LOCAL_DISK = r"\b(?:(?:local )?(?:nvme|ssd)(?: local)?|local disk|disco local)"
# How a user names an attempt, for each kind of advice in remedies.py.
_ATTEMPTS = {
    "workers": rf"{_MORE}(?: \w+){{0,3}} `?(?:num_)?workers"
    r"|workers`?(?: from \d+)?(?: to | up to | para | ?= ?)(?:[4-9]|\d\d)",
    "local_disk": _LOCAL_DISK,
    "packing": r"\b(?:shards|webdataset|lmdb|tfrecords?)\b",
    "larger batch": rf"{_MORE}(?: \w+){{0,2}} batch",
    "prefetching": r"prefetch",
    "shared_memory": r"shm.size|ipc[= ]host"
    rf"|{_MORE}(?: \w+)? (?:\S*shm|shared mem|mem[oó]ria comp)",
    "timeouts": rf"{_MORE}(?: \w+){{0,2}} timeout",
    "mixed precision": r"mixed.precision|\bamp\b|autocast|precis[aã]o mista",
}
# These also describe the job, or are symptoms that the guides list.
_STILL_SEARCHED = ("workers", "packing", "timeouts", "shared_memory")

_MEMORY_SHORT = (
    r"(?<!cuda )(?<!gpu )\b(?:out of (?:memory|ram)|oom(?:.?kill\w*)?)\b|bus error|signal: killed"
    r"|exceed\w* (?:\w+ )?memory|\b(?:sem|falta de) (?:mem[oó]ria|ram)\b"
)
_MEMORY_GROWS = (
    r"(?<!cuda )(?<!gpu )\b(?:ram|rss|mem[oó]r(?:y|ia))(?: (?!gpu)\w+){0,3}"
    r" (?:grow|climb|creep|ris(?:e|ing)|increas|jump|fill|leak|cresc|estour|sobe|aument|salt)\w*"
    r"|\bvazamento de mem[oó]ria"
)
_HANDOVER_FAILS = (
    r"items of ancdata|too many open files|unable to (?:write to file|open shared memory)"
    r"|(?:out of|insufficient) (?:shared memory|file descriptors)|arquivos abertos demais"
)
_WORKERS_HURT = (
    rf"{_MORE}(?: \w+){{0,2}} `?(?:num_)?workers`?(?: \w+){{0,4}}"
    r" (?:slower|worse|pior|mais lent)\w*"
    r"|(?:slower|worse|pior\w*|mais lent\w+) (?:with|the|com|quanto) (?:more|mais) workers"
    r"|workers ?= ?0`?(?: \w+){0,2} (?:faster|mais r[aá]pido)"
)
_GPU_MEMORY_SHORT = r"\b(?:cuda|gpu) (?:out of memory|oom)"
_CORES_FULL = (
    r"\b(?:all (?:\w+ ){0,2}(?:cores|cpus)|every core|todos os (?:\w+ )?n[uú]cleos)(?: \w+){0,3}"
    r" (?:100|9\d) ?%|\b(?:cores|cpus?) (?:is|are) (?:all )?(?:maxed|pegged|saturated)"
    r"|\b(?:all (?:\w+ ){0,2}cores|every core|todos os (?:\w+ )?n[uú]cleos)(?: \w+){0,2}"
    r" (?:busy|full|maxed|pegged|ocupados|lotados)|load average is (?:\w+ )?(?:above|over|higher)"
    r"|\b(?:the|as) cpus(?: \w+){1,3} (?:100|9\d) ?%"
)
_CORES_SHARED = (
    r"\bworkers(?: \w+){0,4} (?:share|on) (?:one|a single|the same) (?:cpu|core)\b"
    r"|\bonly (?:\d|one|two) of (?:\w+ ){1,2}cores\b(?=[^.]*\bworkers)"
    r"|\bworkers(?: \w+){0,3} (?:no mesmo|em um (?:só|único)) n[uú]cleo"
)
# More readers make its head seek more.
_ONE_HARD_DRIVE = (
    r"\b(?:on|num|no|em)(?: an?| um| one)? (?:hdd?|(?:hard|spinning|mechanical) (?:disk|drive)"
    r"|disco r[ií]gido)\b"
)
_REBALANCES = r"\brebalan[cç]\w+"
_SHAPES_VARY = (
    r"\b(?:(?:sizes?|shapes?|width|resolutions?) (?:var(?:y|ies)|changes?|differs?)"
    r"|(?:var(?:iable|ying)|different)[ -](?:\w+ )?(?:size|shape|resolution)\w*"
    r"|tamanhos? (?:vari|diferente)\w*)"
)
_BUCKET_THROTTLES = r"\b(?:503|429) (?:slow|err|too)\w*|(?-i:SlowDown)|too many requests"
_DATA_IS_LOCAL = rf"\b(?:is|are|lives?|est[aã]o?|ficam?) (?:on|no|em)(?: an?| um)? {_LOCAL_DISK}"
_STORAGE_IS_IDLE = (
    r"\b(?:disks?|storage|discos?) (?:is|are|sits?|est[aã]o?|ficam?)(?: \w+)? (?:idle|ocios\w+)"
    r"|\b(?:all|already|entirely|j[aá]|tod[oa]s?) (?:in|na) (?:ram|memory|mem[oó]ria)\b(?![^.]*\?)"
)
_ROOMY_SHM = (
    r"(?:/dev/)?shm`?(?: \w+){0,2} \d+ ?gi?b?\b.{0,30}"
    r"\b(?:never|barely|empty|unused|nunca|vazio)[^.,]*"
)
_NO_DATA_WAIT = (
    r"\b(?:data[ _](?:loading )?(?:time|wait)|tempo de dados)(?: is| é)?"
    r" (?:(?:almost|near|nearly|about|only|quase) )?"
    r"(?:zero|negligible|[01](?:\.\d+)? ?ms|0[.,]00\d* ?s\b)"
    r"|\b(?:loading|preprocessing) (?:is|are|takes?)(?: only| just)? a (?:tiny|small|negligible)"
    r" (?:fraction|share|part)"
)
_FAKE_DATA = r"\b(?:(?:synthetic|dummy|fake) (?:data|inputs?|batch(?:es)?)|dados sint[eé]ticos)"
_FAKE_DATA_IS_SLOW = (
    rf"{_FAKE_DATA}(?: \w+){{0,4}} (?:(?:just|still) (?:as )?slow|no faster"
    r"|same (?:speed|step time)|continua (?:igual|lent\w+))"
)
_FAKE_DATA_IS_FAST = (
    rf"{_FAKE_DATA}(?: (?!no\b|not\b|não\b)\w+){{0,5}}"
    r" (?:faster|fast\b|r[aá]pid\w+|(?:9\d|100) ?%)"
)
_LONG_DATA_WAIT = (
    r"\b(?:data ?load(?:ing|er)|data time|loading|carregamento)(?: still| ainda)?"
    r" (?:takes|is|leva|toma)(?: about| over)? [3-9]\d ?%"
    r"|\b(?:[3-9]\d ?%|most|nearly all) of (?:\w+ ){0,2}(?:time|step)(?: \w+){0,3}"
    r" (?:loading|enumerate\(DataLoader\)|data ?loader|waiting for (?:data|batches))"
)
_GPU_USE = r"\bgpus?(?: (?!mem)[^\W\d]+){0,4} ~?"
# Only if nothing after the figure says that the GPU also rests.
_GPU_BUSY = (
    rf"{_GPU_USE}(?:9[5-9]|100) ?%(?![\s\S]*"
    r"(?:%|\b(?:0|zero|drop|dip|idle|wait|paus|stall|data|load|cai|ocios|esper|dados)))"
)
_GPU_IDLE = (
    rf"{_GPU_USE}(?:[1-5]?\d ?%(?! (?:of|da|de|slower|faster|mais))"
    r"|(?<!not )(?<!n't )(?<!never )(?<!não )(?:idles?|starv\w+|ociosas?|paradas?)\b)"
    r"|\b(?:low gpu (?:utili[sz]ation|usage)"
    r"|(?:utili[sz]ation|gpu usage) (?:is low|(?:falls|drops) to (?:0|zero)\b))"
)
# The input keeps up only then: "the GPU is at 99% after the first epoch".
_PART_OF_THE_TIME = re.compile(
    r"\b(?:when|until|at first|(?:first|second|later) epochs?|sometimes|used to|spikes?|subset"
    r"|(?:with|on|from) (?:\w+ ){0,2}(?:data|ssd|nvme|disk),? the (?:gpu|data)"
    r"|quando|no come[cç]o|(?:primeira|segunda) [eé]poca|[aà]s vezes)\b"
    rf"|{_FAKE_DATA}",
    re.IGNORECASE,
)
# A setting that is stated, and not asked about.
_TURNED_ON = re.compile(r"\b([a-z]+_[a-z_]+) ?= ?True\b")
_WONDERING = re.compile(r"\?|\b(?:if|should|would|without|se|sem|devo)\b", re.IGNORECASE)
# What a user may report, and the kinds of advice that would then do harm or nothing.
_STATES = {
    _MEMORY_SHORT: ("workers", "prefetching", "larger batch"),
    _MEMORY_GROWS: ("workers", "prefetching", "larger batch", "persistent workers"),
    _HANDOVER_FAILS: ("workers", "prefetching"),
    _WORKERS_HURT: ("workers",),
    _GPU_MEMORY_SHORT: ("larger batch",),
    _CORES_FULL: ("workers", "prefetching", "fewer launches"),
    _CORES_SHARED: ("workers",),
    _ONE_HARD_DRIVE: ("more requests",),
    _REBALANCES: ("partitions",),
    _SHAPES_VARY: ("autotuning",),
    _STORAGE_IS_IDLE: ("local_disk", "packing"),
    _BUCKET_THROTTLES: ("workers", "more requests"),
    _DATA_IS_LOCAL: ("local_disk",),
    _ROOMY_SHM: ("shared_memory",),
    _NO_DATA_WAIT: ("workers", "prefetching", "faster input"),
    _FAKE_DATA_IS_SLOW: ("workers", "prefetching", "faster input"),
    _GPU_BUSY: ("workers", "faster input"),
    _FAKE_DATA_IS_FAST: ("faster model", "fewer launches"),
    _LONG_DATA_WAIT: ("faster model", "fewer launches"),
    _GPU_IDLE: ("faster model",),
}
_DENIAL = re.compile(r"(?:n't|\b(?:no|not|never|without|não|nunca)) (?:\w+ ){0,2}$", re.IGNORECASE)


def attempts(message: str) -> list[Constraint]:
    found = (Constraint(each, _kinds(each), _names(each)) for each in _attempt_clauses(message))
    return [each for each in found if each.subjects or each.names]


def hazards(message: str) -> list[Constraint]:
    passing = (_GPU_BUSY, _NO_DATA_WAIT) if _PART_OF_THE_TIME.search(message) else ()
    states = [
        Constraint(match[0], frozenset(kinds))
        for pattern, kinds in _STATES.items()
        if pattern not in passing
        and (match := re.search(pattern, message, re.IGNORECASE))
        and not _DENIAL.search(message[: match.start()][-40:])
    ]
    settings = [
        Constraint(match[0], frozenset(), frozenset([match[1]]))
        for clause in clauses(message)
        if not _WONDERING.search(clause)
        for match in _TURNED_ON.finditer(clause)
        if not _DENIAL.search(clause[: match.start()])
    ]
    return states + settings


def is_bare_attempt(message: str) -> bool:
    """As "I already tried spawn" is, which has no symptom of its own."""
    opening = " ".join(message.split()[:3])
    is_short = len(message.split()) <= _MAX_BARE_ATTEMPT_WORDS
    return is_short and bool(_TRIED.search(opening) and attempts(message))


def symptoms_of(message: str) -> str:
    """For search, where "pin_memory changed nothing" would find the guide to pin_memory."""
    searched = [pattern for kind, pattern in _ATTEMPTS.items() if kind not in _STILL_SEARCHED]
    remedy = re.compile(
        rf"(?:\w{{1,20}}\.){{0,3}}(?:(?-i:{_NAME.pattern})|{'|'.join(searched)})\S*", re.IGNORECASE
    )
    for attempt in attempts(message):
        # A remedy that made things worse is the subject of the question.
        if not _BACKFIRED.search(message[max(message.find(attempt.words), 0) :]):
            message = message.replace(attempt.words, remedy.sub("", attempt.words))
    return re.sub(_ROOMY_SHM, "", message, flags=re.IGNORECASE)


def _attempt_clauses(message: str) -> Iterator[str]:
    found = clauses(message)
    for clause, following in zip(found, [*found[1:], ""], strict=False):
        is_remark = len(following.split()) <= _MAX_REMARK_WORDS and not (
            _kinds(following) or _names(following) or _TRIED.search(following)
        )
        outcome = f"{clause} {following}" if is_remark else clause
        in_vain = _IN_VAIN.search(outcome)
        if (tried := _TRIED.search(clause)) and (in_vain or not _WORKED.search(outcome)):
            # In "it is slow on NVMe, I tried spawn", only the second half was tried.
            start = clause.rfind(", ", 0, tried.start())
            yield clause if in_vain or start < 0 else clause[start + 2 :]
        elif in_vain:
            yield clause


def _kinds(clause: str) -> frozenset[str]:
    return frozenset(
        kind for kind, pattern in _ATTEMPTS.items() if re.search(pattern, clause, re.IGNORECASE)
    )


def _names(clause: str) -> frozenset[str]:
    return frozenset(name.replace(" ", "_") for name in _NAME.findall(clause))
