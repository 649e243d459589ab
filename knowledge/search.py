"""Finds the guides for a question: by words and by meaning, or by words alone where it must."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stoker.knowledge.library import Guide, load_guides
from stoker.knowledge.model import ModelUnavailable, ensure_model

if TYPE_CHECKING:
    from stoker.knowledge.index import Embedder

MODEL_FOLDER = "search-model"
INDEX_FOLDER = "search-index"
MEANING_PACKAGES = "chromadb huggingface-hub onnxruntime tokenizers"
# A cosine runs from 0 to 1, and a good BM25 score is near 8.
COSINE_WEIGHT = 15
# A query this close to a passage is on topic, whatever its words.
ON_TOPIC_COSINE = 0.56
# A guide that scores under this share of the best one is noise.
RUNNER_UP_SHARE = 0.6
# Scores spread wider without the cosine, which gives every guide something.
WORDS_RUNNER_UP_SHARE = 0.4
# What a guide to Kafka, say, keeps of its score for a query with no sign of Kafka.
INAPPLICABLE_SHARE = 0.7
MAX_QUERY_CHARS = 10_000

# Stoker searches by both words and meaning. Each half alone is there to be measured.
Method = Literal["hybrid", "dense", "lexical"]


@dataclass(frozen=True)
class SearchHit:
    guide: Guide
    # Orders the hits of one search; not comparable between searches.
    score: float


@dataclass(frozen=True)
class SearchResult:
    hits: list[SearchHit]
    # Set when only words were matched: why, and how to get the full search.
    notice: str | None


def search(
    query: str,
    *,
    cache_folder: Path,
    limit: int = 3,
    progress: Callable[[str], None] = lambda _: None,
    guides: Sequence[Guide] | None = None,
) -> SearchResult:
    """Returns the guides for a question, best first, and none if it is off topic.

    To cancel, raise from `progress` a BaseException that is not an Exception.
    """
    guides = load_guides() if guides is None else guides
    [result] = search_each([query], guides, cache_folder, limit=limit, progress=progress)
    return result


def search_each(
    queries: Sequence[str],
    guides: Sequence[Guide],
    cache_folder: Path,
    *,
    limit: int = 3,
    progress: Callable[[str], None] = lambda _: None,
    method: Method = "hybrid",
) -> list[SearchResult]:
    """Runs `search` for each query, opening the indexes only once."""
    from stoker.knowledge.lexical import word_index
    from stoker.knowledge.words import to_english

    if not guides:
        return [SearchResult([], None) for _ in queries]
    words = word_index(tuple(guides))
    english = [to_english(query[:MAX_QUERY_CHARS]) for query in queries]
    meanings, problem = (
        ([], None)
        if method == "lexical"
        else _match_meaning(english, guides, cache_folder, progress)
    )
    notice = problem and f"Guides were matched lexically, by their words alone: {problem}"
    results = []
    for query, text, cosines in zip(queries, english, meanings or [{}] * len(queries), strict=True):
        on_topic = words.is_on_topic(text) or max(cosines.values(), default=0) >= ON_TOPIC_COSINE
        if not on_topic:
            hits = []
        elif method == "dense" and cosines:
            hits = _rank(guides, {}, cosines, set())
        else:
            hits = _rank(guides, words.scores(text), cosines, words.inapplicable(text))
        results.append(SearchResult(_named_first(query, guides, hits)[:limit], notice))
    return results


def _rank(
    guides: Sequence[Guide],
    word_scores: dict[str, float],
    cosines: dict[str, float],
    inapplicable: set[str],
) -> list[SearchHit]:
    hits = []
    for guide in guides:
        score = word_scores.get(guide.id, 0) + COSINE_WEIGHT * cosines.get(guide.id, 0)
        hits.append(
            SearchHit(guide, score * (INAPPLICABLE_SHARE if guide.id in inapplicable else 1))
        )
    hits.sort(key=lambda hit: -hit.score)
    share = RUNNER_UP_SHARE if cosines else WORDS_RUNNER_UP_SHARE
    return [hit for hit in hits if hit.score > share * hits[0].score]


def _named_first(query: str, guides: Sequence[Guide], hits: list[SearchHit]) -> list[SearchHit]:
    """Returns the hits, led by the guide whose ID the query is. Plans cite guides by ID."""
    name = query.strip(" `").casefold()
    named = [SearchHit(guide, math.inf) for guide in guides if guide.id.casefold() == name]
    return named + [hit for hit in hits if hit.guide.id.casefold() != name]


def _match_meaning(
    queries: list[str], guides: Sequence[Guide], cache_folder: Path, progress: Callable[[str], None]
) -> tuple[list[dict[str, float]], str | None]:
    """Returns each guide's cosine for each query, or else the problem and its remedy."""
    model_folder = cache_folder / MODEL_FOLDER
    try:
        # Looked for, not imported: that takes a second, wasted if there is no model.
        if not importlib.util.find_spec("chromadb"):
            raise ModuleNotFoundError("No module named 'chromadb'")
        ensure_model(model_folder, progress)
        progress("Searching the guides")
        embedder = _load_embedder(model_folder)

        from stoker.knowledge.index import similarities

        return similarities(queries, guides, embedder, cache_folder / INDEX_FOLDER, progress), None
    except ModelUnavailable as error:
        return [], (
            f"the embedding model is not here ({error}). Run `stoker guides workers` on a machine "
            f"with a network, and copy its {MODEL_FOLDER} folder to {model_folder}."
        )
    except ImportError as error:
        return [], f"{error}. Run `pip install {MEANING_PACKAGES}` where Stoker is installed."
    except TimeoutError as error:
        return [], f"{error}. Try again once it has finished."
    except OSError as error:
        return [], f"the cache cannot be used ({error}). XDG_CACHE_HOME moves it."
    except Exception as error:
        # These libraries raise plain Exceptions, and words alone still give an answer.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return [], f"{reason}. If the model is damaged, delete {model_folder} to get it anew."


@functools.lru_cache(maxsize=1)
def _load_embedder(folder: Path) -> "Embedder":
    from stoker.knowledge.index import Embedder

    return Embedder(folder)
