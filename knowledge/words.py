"""Splits text into the terms that search compares, putting Portuguese into rough English first."""

import functools
import re
import unicodedata
from pathlib import Path

import Stemmer

from stoker.knowledge.environment import variables_set

# Even a hidden progress bar starts a thread and makes a lock for child processes.
with variables_set(DISABLE_TQDM="1"):
    from bm25s.stopwords import STOPWORDS_EN_PLUS, STOPWORDS_PORTUGUESE
_LONGEST_PHRASE_WORDS = 3
# Shorter words share stems with English ones: "pod" with "poder".
_SHORTEST_STEMMED_CHARS = 5
# This many mark a question as Portuguese, however long the English log pasted under it.
_SURE_WORD_COUNT = 4
# English shares many stems with Portuguese, but few of these.
_PORTUGUESE_ENDINGS = ("a", "o", "as", "os", "ou", "ei", "am", "ar")
# From a word's ending to its entry's. The stemmer misses these in short or unaccented words.
_INFLECTIONS = (
    *(("s", ""), ("a", "ar"), ("e", "er"), ("a", "o"), ("as", "o"), ("ais", "al"), ("eis", "el")),
    *(("ens", "em"), ("o", "ar")),
    *(("ndo", "r"), ("quei", "car"), ("quem", "car"), ("guei", "gar"), ("guem", "gar")),
)
# A name in code, such as self.cache or num_workers, is one word.
_WORD = re.compile(r"\w+(?:[.=/]\w+)*%?")


def fold(text: str) -> str:
    """Returns the text in lower case and without accents, which people often leave out."""
    return unicodedata.normalize("NFKD", text.lower()).encode("ascii", "ignore").decode()


ENGLISH_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)
# "num" is also half of num_workers.
PORTUGUESE_STOP_WORDS = frozenset(map(fold, STOPWORDS_PORTUGUESE)) - {"num"}
# Small words that do tell symptoms apart, as in "the same order" and "before the first step".
_TELLING_WORDS = {"same", "before", "between", "out"}
_IGNORED = (ENGLISH_STOP_WORDS | PORTUGUESE_STOP_WORDS | {"time"}) - _TELLING_WORDS
# Each line's words count as its first one.
_SYNONYM_LINES = """
    slow slower slowly slowness slowdown sluggish crawl
    fast faster quick quicker quickly
    hang hung freeze froze frozen stuck
    pause stall hiccup stutter
    grow grew growth climb rise creep
    large larger big bigger huge giant enormous massive
    small smaller tiny
    same identical
    step iteration iter
    sample example item
    folder directory
    image photo picture
    gpu gpus card
    cpu cpus vcpu vcpus
    tpu tpus
    memory ram
    dataloader loader
    utilization utilisation util
    validation evaluation eval
    kubernetes k8s
    hdf5 h5 h5py
    hugging hf huggingface
    mosaic mosaicml
    delta deltalake
    weka wekafs
    macos mac macbook
    tensorflow tf tf2
    netcdf netcdf4
    wsl wsl2
    process subprocess
    resume requeue
    normalize normalise
    neighbor neighbour
    tokenize tokenise
    synchronize synchronise
"""
# Stems lose plurals and numbers, and with them the sign that a job is distributed.
_SEVERAL_GPUS = re.compile(
    r"\b(?:[2-8]|16|32|64|128|256|two|three|four|eight|both|several|multi(?:ple)?|more)"
    r"(?: ?x)?[ -]?(?:gpu|card|node|[ahv][12]00)s?\b|\b(?:gpus|cards)\b"
)


def _english_stems(words: list[str]) -> list[str]:
    stems: list[str] = Stemmer.Stemmer("english").stemWords(words)
    return stems


_SYNONYMS = {
    stem: line[0]
    for line in map(_english_stems, map(str.split, _SYNONYM_LINES.splitlines()))
    for stem in line
}


def terms(english: str) -> list[str]:
    """Returns the stems of the words that say something, in order."""
    # An X-ray has nothing to do with Ray.
    text = fold(english).replace("x-ray", "xray")
    words = [word for word in re.findall(r"[a-z][a-z0-9]+", text) if word not in _IGNORED]
    return [_SYNONYMS.get(stem, stem) for stem in _english_stems(words)]


def signs(english: str) -> set[str]:
    """Returns a question's terms, with "multigpu" where it counts several GPUs or nodes."""
    return set(terms(_SEVERAL_GPUS.sub(r"multigpu \g<0>", fold(english))))


def fits(only_for: str, asked: set[str]) -> bool:
    """Returns whether a question's signs hold a word from each of a guide's "Only for" lists."""
    return all(asked.intersection(terms(each)) for each in only_for.split(";") if each.strip())


def name_parts(name: str) -> str:
    """Splits a name such as ModelCheckpoint into its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def to_english(text: str) -> str:
    """Translates Portuguese word by word. English, and words not in the glossary, are kept."""
    if language(text) != "pt":
        return text
    words, english = _WORD.findall(unicodedata.normalize("NFC", text)), []
    while words:
        count, translation = _first_phrase(words[:_LONGEST_PHRASE_WORDS])
        english.append(translation)
        del words[:count]
    return " ".join(filter(None, english))


def language(text: str) -> str | None:
    """Returns "pt" or "en", or None where the words show neither."""
    folded = set(map(fold, _WORD.findall(unicodedata.normalize("NFC", text))))
    portuguese = {
        word
        for word in folded
        if word in PORTUGUESE_STOP_WORDS
        or word in _glossary()
        or (word.endswith(_PORTUGUESE_ENDINGS) and _inflected(word))
    }
    english = folded & ENGLISH_STOP_WORDS
    count = len(portuguese - english)
    if count >= _SURE_WORD_COUNT or count > len(english - portuguese):
        return "pt"
    return "en" if english - portuguese else None


def _first_phrase(words: list[str]) -> tuple[int, str]:
    """Returns how many words the longest known opening phrase takes, and its translation."""
    for count in range(len(words), 0, -1):
        phrase = " ".join(words[:count]).lower()
        if translation := _glossary().get(phrase) or _glossary().get(fold(phrase)):
            return count, translation
    word = fold(words[0])
    return 1, "" if word in PORTUGUESE_STOP_WORDS else _inflected(word) or words[0]


def _inflected(word: str) -> str | None:
    """Returns the translation of a glossary entry's plural, feminine or conjugated form."""
    for ending, replacement in _INFLECTIONS:
        entry = word.removesuffix(ending) + replacement
        if word.endswith(ending) and entry in _glossary():
            return _glossary()[entry]
    return _by_stem().get(_portuguese_stem(word)) if len(word) >= _SHORTEST_STEMMED_CHARS else None


@functools.cache
def _glossary() -> dict[str, str]:
    text = Path(__file__).with_name("glossary.md").read_text(encoding="utf-8")
    return dict(re.findall(r"(\w[\w ]*)=([^;]+);", text))


@functools.cache
def _by_stem() -> dict[str, str]:
    # Where words share a stem, the verb wins: it has the most forms that the glossary lacks.
    entries = sorted(_glossary().items(), key=lambda entry: entry[0].endswith("r"))
    return {_portuguese_stem(word): english for word, english in entries}


def _portuguese_stem(folded: str) -> str:
    # The stemmer knows this common ending only with its accents.
    stem: str = Stemmer.Stemmer("portuguese").stemWord(re.sub(r"c(ao|oes)$", "ção", folded))
    return stem
