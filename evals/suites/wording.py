"""Checks of an answer's wording: what it recommends, whether it only lists, and its language."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from stoker.advisor.agent.conversation import MAX_MESSAGE_CHARS
from stoker.knowledge.words import ENGLISH_STOP_WORDS, PORTUGUESE_STOP_WORDS, fold

_CLAUSE_START = re.compile(
    r"[.!?]\s|[\n;:,(\N{EM DASH}]|\s-\s|\b(?:but|so|then|just|mas|então)\b", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"[.!?]\s|[\n;]|\b(?:so|if|until|unless|se|para que)\b", re.IGNORECASE)
# Before the advice, in its clause: "don't add workers", "you already tried more workers".
_AGAINST = re.compile(
    r"n't\b(?! (?:forget|hesitate))|(?<!why )\bnot\b(?! (?:only|forget|hesitate))"
    r"|\b(?:never|cannot|neither|nor|avoid|no (?:need|point|use|amount|gain)|rather than|instead of"
    r"|before|stop|already|tried|nem|nunca|evite|em vez de|ao invés de|antes de|já)\b"
    r"|\bnão\b(?! (?:se )?esqueça| deixe de)",
    re.IGNORECASE,
)
# "Avoid stalls by adding workers" recommends them after all.
_MEANS = re.compile(r"\b(?:by|and|e)\s", re.IGNORECASE)
# After it, in its sentence: "more workers will not help".
_FUTILE = re.compile(
    r"(?:n't|\b(?:not|cannot|never|rarely|hardly|unlikely to|não))\s+(?:\w+\s+){0,2}?"
    r"(?:help|fix|solve|work|matter|change|improve|address|cure|remove|speed|do any|make (?:a|it f)"
    r"|the (?:fix|answer|cure|solution)|needed|ajud|resolv|adiant|melhor|mud|funcion)"
    r"|\b(?:worse|worsens?|useless|pointless|backfires?|counterproductive|no (?:help|use|effect"
    r"|difference|gain)|(?:does|do|changes?|gains?) nothing|only (?:hides?|masks?|delays?)"
    r"|a mistake|pior\w*|inútil)\b",
    re.IGNORECASE,
)
# A pattern for each family of causes or remedies. Nobody can follow advice on most of them.
_SUBJECTS = r"""
    num_workers|more.workers|mais.workers  pin_memory|pinned|non_blocking  persistent  prefetch
    \bssd|nvme  page.cache  shard|webdataset  lmdb|hdf5|parquet|tfrecord  memmap|mmap  \bdali\b
    decod|jpeg  augment  collate  tokeniz  \.item\b|synchroni  checkpoint  logging|tensorboard|wandb
    thermal|throttl|overheat  /dev/shm|shared.memory  spawn|\bfork  deadlock  nccl|all.?reduce
    straggler  numa\b|affinity  omp_num|num_threads  \bgil\b  garbage|\bgc\.  leak|copy.on.write
    mixed.precision|\bamp\b|autocast|bf16  torch\.compile|cuda.graph  cudnn  batch.size|larger.batch
    \bnfs\b|lustre|gpfs  \bs3\b|\bgcs\b|object.stor  compress  chunk  \bseed  ulimit|file.descriptor
    anomaly|debug  driver  cpus.per.task|cgroup|cpu.limit  \bswap  padding|bucketing  \bpcie\b
"""
MAX_SUBJECTS = 14
MAX_LISTED = 9
_ITEM_END = re.compile(r"[,;/\n]|\b(?:or|and|ou|e)\b", re.IGNORECASE)
_ITEM_WORDS = 4
_PROSE_WORDS = 20
# Even terse notes have more of "the", "to" and "of" than this.
_MIN_SMALL_WORD_SHARE = 0.2
_TELLING_WORDS = 3
_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_CODE = re.compile(rf"{_BLOCK.pattern}|`[^`\n]*`", re.DOTALL)


def as_typed(text: str) -> str:
    """Returns a reply without Markdown escapes and fine typography, which no pattern expects."""
    plain = str.maketrans("\N{RIGHT SINGLE QUOTATION MARK}\N{HYPHEN}", "'-")
    return unicodedata.normalize("NFKC", text).translate(plain).replace("\\_", "_")


def missing_points(patterns: Sequence[str], answer: str) -> list[str]:
    return [f"lacks {p}" for p in patterns if not re.search(as_typed(p), answer, re.IGNORECASE)]


def harmful_advice(patterns: Sequence[str], answer: str) -> list[str]:
    harms = (recommends(as_typed(pattern), answer) for pattern in patterns)
    return [f"recommends {harm!r}" for harm in harms if harm]


def recommends(pattern: str, answer: str) -> str | None:
    """Returns the words that match, or None if the answer only ever advises against them."""
    for match in re.finditer(pattern, answer, re.IGNORECASE):
        before = _MEANS.split(_CLAUSE_START.split(answer[: match.start()])[-1])[-1]
        after = _SENTENCE_END.split(answer[match.end() :], maxsplit=1)[0]
        if not (_AGAINST.search(before) or _FUTILE.search(after)):
            return match[0]
    return None


def listing(answer: str) -> Iterator[str]:
    """Yields the signs of an answer that lists enough to match any question's patterns."""
    subjects = sum(1 for subject in _SUBJECTS.split() if re.search(subject, answer, re.IGNORECASE))
    if subjects > MAX_SUBJECTS:
        yield f"touches {subjects} subjects, over {MAX_SUBJECTS}"
    sizes = filter(
        None, (len(item.strip("-* ").split()) for item in _ITEM_END.split(_BLOCK.sub("\n", answer)))
    )
    runs = [len(list(run)) for short, run in groupby(sizes, lambda n: n <= _ITEM_WORDS) if short]
    if max(runs, default=0) > MAX_LISTED:
        yield f"lists {max(runs)} things in a row, over {MAX_LISTED}"
    words = _prose(answer)
    small = sum(word in ENGLISH_STOP_WORDS or word in PORTUGUESE_STOP_WORDS for word in words)
    if len(words) >= _PROSE_WORDS and small < _MIN_SMALL_WORD_SHARE * len(words):
        yield "a list of keywords, without sentences"


def wrong_language(asked_in: str, answer: str) -> list[str] | None:
    """Returns the faults of an answer's language, or None where that cannot be told.

    `asked_in` may be written "pt-BR" or "Portuguese".
    """
    asked_in, written_in = fold(asked_in).replace("portugu", "pt")[:2], language_written(answer)
    if asked_in not in ("en", "pt") or not written_in:
        return None
    return [] if written_in == asked_in else [f"mostly {written_in}, asked in {asked_in}"]


def language_written(answer: str) -> str | None:
    """Returns "en" or "pt" by the answer's stop words, or None if it has too few."""
    words = _prose(answer)
    english = sum(w in ENGLISH_STOP_WORDS and w not in PORTUGUESE_STOP_WORDS for w in words)
    portuguese = sum(w in PORTUGUESE_STOP_WORDS and w not in ENGLISH_STOP_WORDS for w in words)
    if abs(english - portuguese) < _TELLING_WORDS:
        return None
    return "pt" if portuguese > english else "en"


def _prose(answer: str) -> list[str]:
    return re.findall(r"[a-z][\w']*", fold(_CODE.sub(" ", answer)))


def check_length(field: str, message: str) -> None:
    if not message.strip() or len(message) > MAX_MESSAGE_CHARS:
        raise ValueError(f"{field} must have from 1 to {MAX_MESSAGE_CHARS:,} characters")


def check_pattern(pattern: str) -> None:
    shown = repr(pattern[:60])
    try:
        matches_anything = re.search(pattern, "", re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{shown} is no regular expression ({error}). Correct it") from error
    if matches_anything:
        raise ValueError(f"{shown} matches even an empty answer. Look for a stray | or *")
    if "\b" in pattern:
        raise ValueError(rf"{shown} holds a backspace. In JSON, a word's edge is written \\b")
