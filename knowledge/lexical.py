"""Search by words, with no model and no files: for guides, and for statements within a guide."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt

from stoker.knowledge.environment import variables_set
from stoker.knowledge.library import Guide, load_guides
from stoker.knowledge.words import fits, name_parts, signs, terms, to_english

with variables_set(DISABLE_TQDM="1"):
    import bm25s

# A question reads like the symptoms; the rest of a guide only supports a match.
BODY_WEIGHT = 0.5
# For two words side by side, as in "shared memory".
PAIR_WEIGHT = 0.4
# These are about other guides, or about no problem.
UNSEARCHED_SECTIONS = ("Symptoms", "When this is wrong", "Holds for", "Sources")
# So many known words, or so many from one guide's symptoms, are no chance.
LONG_QUERY_TERMS = 6
ONE_GUIDE_TERMS = 4
# One of these puts a query on topic, however many of its other words are unknown.
TRADE_TERMS = frozenset(
    terms(
        "gpu cuda cudnn nvidia vram torch pytorch tensorflow keras jax tpu tensor dataloader "
        "dataset epoch checkpoint collate prefetch nccl ddp fsdp deepspeed slurm sbatch srun "
        "webdataset lmdb tfrecord parquet hdf5 lustre gpfs nfs gcsfuse litdata tokenizer "
        "getitem iterabledataset shard shuffle batch augmentation spectrogram resample profiler "
        "kafka s3 gcs nvme infiniband numpy npy memmap a100 h100 h100s v100 dgx cpu "
        "albumentations wsl monai nifti dicom rasterio geotiff xarray zarr dask gnn librdkafka"
    )
)
TRADE_NAMES = re.compile(r"num_workers|pin_memory|persistent_workers|\bit/s|tf\.data")
# A clause such as "/dev/shm is fine" names what the problem is not.
CLEARED_CLAUSE = re.compile(
    r"\b(?:is|are|was|were|looks?|seems?) (?:all |both |already )?"
    r"(?:fine|ok|okay|healthy|ruled out|(?:switched|turned) off|not the (?:cause|problem|issue))\b",
    re.IGNORECASE,
)
CLAUSE_END = re.compile(r"[.,;:?!]\s|\n|\b(?:but|yet|though|although|until|while)\b")
# What such a clause keeps of its score: it still says what the job is made of.
CLEARED_SHARE = 0.3
_MARKDOWN = MarkdownIt().enable("table").disable("inline")
_SENTENCE_END = re.compile(r"(?<=[.?!])(?<!\be\.g\.)(?<!\bi\.e\.)\s+(?=[A-ZÀ-Ú`\"\d])")
# A sentence that opens so leans on the one before.
_LEANS = re.compile(
    r"(?:That|This|These|Those|It|Its|They|Then|Otherwise|Or|Here|Without that|Common ones"
    r"|Failing that|Beyond that|Until then|If it does not|In Docker, those"
    r"|Isso|Ess[ea]s?|El[ea]s?|Depois(?=,)|Senão|Ou|Aqui|Sem isso|Até lá"
    r"|Se não (?:bastar|couber))\b"
)


class _Field:
    """A BM25 index over one list of terms for each guide."""

    def __init__(self, documents: list[list[str]]) -> None:
        self._index = bm25s.BM25()
        # bm25s cannot index a corpus without a single word.
        self._index.index([document or [""] for document in documents], show_progress=False)

    def scores(self, query: list[str]) -> list[float]:
        found = self._index.get_scores_from_ids(self._index.get_tokens_ids(sorted(set(query))))
        return [float(score) for score in found]


class WordIndex:
    """Scores guides by the words that they share with an English query."""

    def __init__(self, guides: Sequence[Guide]) -> None:
        self._ids = [guide.id for guide in guides]
        symptoms = [terms(_symptoms(guide)) for guide in guides]
        bodies = [terms(_body(guide)) for guide in guides]
        self._symptoms, self._bodies = _Field(symptoms), _Field(bodies)
        self._pairs = _Field(list(map(_pairs, symptoms)))
        self._symptom_sets = list(map(set, symptoms))
        self._only_for = {guide.id: guide.only_for for guide in guides}
        self._known = set().union(*symptoms, *bodies)

    def scores(self, query: str) -> dict[str, float]:
        clauses = [each for each in CLAUSE_END.split(query) if not CLEARED_CLAUSE.search(each)]
        suspected = self._scores(" ".join(clauses))
        return {
            guide_id: CLEARED_SHARE * score + (1 - CLEARED_SHARE) * suspected[guide_id]
            for guide_id, score in self._scores(query).items()
        }

    def _scores(self, query: str) -> dict[str, float]:
        words = self._terms(query)
        columns = zip(
            self._ids,
            self._symptoms.scores(words),
            self._bodies.scores(words),
            self._pairs.scores(_pairs(words)),
            strict=True,
        )
        return {
            guide_id: symptom + BODY_WEIGHT * body + PAIR_WEIGHT * pair
            for guide_id, symptom, body, pair in columns
        }

    def inapplicable(self, query: str) -> set[str]:
        """Returns the IDs of guides that are only for something the query shows no sign of."""
        words = signs(query).union(self._terms(query))
        return {guide_id for guide_id, lists in self._only_for.items() if not fits(lists, words)}

    def is_on_topic(self, query: str) -> bool:
        """Returns whether the query has a term of the trade, or resembles the guides enough."""
        words = set(self._terms(query))
        if words & TRADE_TERMS or TRADE_NAMES.search(query):
            return True
        known, unknown = len(words & self._known), len(words - self._known)
        if known >= LONG_QUERY_TERMS and known > unknown:
            return True
        in_one_guide = max(len(words & symptoms) for symptoms in self._symptom_sets)
        if in_one_guide >= ONE_GUIDE_TERMS:
            return True
        return in_one_guide > 2 * unknown and in_one_guide >= min(2, len(words))

    def _terms(self, query: str) -> list[str]:
        """Returns the query's terms. A CamelCase name that no guide has is split into words."""

        def known_or_split(name: re.Match[str]) -> str:
            return name[0] if self._known.issuperset(terms(name[0])) else name_parts(name[0])

        return terms(re.sub(r"\b\w*[a-z][A-Z]\w*", known_or_split, query))


@functools.lru_cache(maxsize=2)
def word_index(guides: tuple[Guide, ...]) -> WordIndex:
    """Returns the index of these very guides, which is built once for all searches."""
    return WordIndex(guides)


def _in_english(*texts: str) -> str:
    return " ".join(map(to_english, texts))


def _symptoms(guide: Guide) -> str:
    return _in_english(
        guide.id, guide.title, *guide.symptoms, guide.portuguese_symptoms, *guide.phrasings
    )


def _body(guide: Guide) -> str:
    texts = [text for name, text in guide.sections.items() if name not in UNSEARCHED_SECTIONS]
    # A guide with a Portuguese line is in English, and finding that out would slow every search.
    return " ".join(texts) if guide.portuguese_symptoms else _in_english(*texts)


def _pairs(words: list[str]) -> list[str]:
    return [" ".join(pair) for pair in itertools.pairwise(words)]


def statements(guide: Guide, heading: str) -> list[str]:
    """Returns a section's sentences and table rows, each quotable alone, without its code."""
    found: list[str] = []
    for block in _blocks(guide.sections.get(heading, "")):
        for sentence in _SENTENCE_END.split(block):
            if found and (found[-1].endswith(":") or _LEANS.match(sentence)):
                found[-1] += f" {sentence}"
            else:
                found.append(sentence)
    return found


def relevance(question: str, texts: Sequence[str]) -> list[float]:
    """Scores each text by how rare in the guides the words it shares with the question are."""
    asked, rarity = set(terms(to_english(question))), _rarity()
    shared = (asked.intersection(terms(to_english(text))) for text in texts)
    return [sum(rarity.get(word, 0) for word in words) for words in shared]


def _blocks(section: str) -> Iterator[str]:
    """Yields paragraphs, items and rows. One ends in a colon only if an item or a row follows."""
    tokens = _MARKDOWN.parse(section)
    cells: list[str] = []
    for index, token in enumerate(tokens):
        text = " ".join(token.content.split())
        if token.type == "tr_close" and cells:
            yield f"{cells[0]}: {'; '.join(filter(None, cells[1:]))}."
            cells = []
        elif token.type == "inline" and tokens[index - 1].type == "td_open":
            cells.append(text)
        elif token.type == "inline" and tokens[index - 1].type == "paragraph_open":
            listing = any(t.tag in ("ul", "ol", "table") for t in tokens[index + 2 : index + 3])
            yield text if listing else re.sub(r":$", ".", text)


@functools.cache
def _rarity() -> dict[str, float]:
    guides = load_guides()
    english = Counter(word for guide in guides for word in set(terms(guide.text)))
    # A word that the glossary lacks stays Portuguese, in the question and in the statement.
    portuguese = Counter(word for guide in guides for word in set(terms(guide.companion_text)))
    counts = {**portuguese, **english}
    return {word: math.log(len(guides) / count) for word, count in counts.items()}
