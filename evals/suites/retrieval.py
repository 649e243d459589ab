"""Whether search finds the right guide: by words and meaning, and by each alone."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import msgspec

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.config import team_guides_folder
from stoker.advisor.folders import cache_folder
from stoker.evals.case_files import DATA, Line, check_count, explained, read_lines, read_text
from stoker.evals.suite import Case, Options, Outcome, Split, Suite, fingerprint
from stoker.knowledge.library import Guide, load_library
from stoker.knowledge.search import Method, search, search_each
from stoker.knowledge.words import language
from stoker.tools.errors import StokerError

BUNDLED = (DATA / "questions.toml", DATA / "held_out.toml")
# An answer draws on this many guides.
TOP = 3
RANKED = 10
_QUICK_EVERY = 10
_LANGUAGES = {"en": "english", "pt": "portuguese"}
_NOTE = (
    f"A query passes if a right guide is in the top {TOP}, or if it is off topic and finds none. "
    f"MRR looks at the top {RANKED}."
)


class Query(Line, frozen=True, kw_only=True):
    query: str
    # Any of these is right. Empty for a query that is off topic.
    guides: list[str]
    language: Literal["en", "pt"] | None = None
    split: Split = "tuning"


class _ByGuide(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    split: Split = "tuning"
    off_topic: list[str] = []
    english: dict[str, list[str]] = {}
    portuguese: dict[str, list[str]] = {}


def load(options: Options) -> Suite:
    guides = load_library(team_guides_folder()).guides
    paths = [options.cases] if options.cases else BUNDLED
    queries = {each.id: each for path in paths for each in read_queries(path, guides)}
    cases = [
        Case(
            each.id,
            each.split,
            fingerprint(each.query, each.guides, each.language),
            quick=number % _QUICK_EVERY == 0,
        )
        for number, each in enumerate(queries.values())
    ]
    notice = search_notice(guides, options.context)
    methods: Sequence[Method] = ["lexical"] if notice else get_args(Method)
    searcher = _Searcher(queries, cases, guides)
    return Suite(
        cases=cases,
        contenders={method: partial(searcher.answer, method) for method in methods},
        absent=dict.fromkeys(["hybrid", "dense"], notice) if notice else {},
        notes=[_NOTE],
    )


def search_notice(guides: Sequence[Guide], context: Context) -> str | None:
    """Why search goes by words alone here, if it does."""
    return search(
        "the GPU waits",
        cache_folder=cache_folder(),
        guides=guides,
        progress=lambda text: context.progress(Progress(text)),
    ).notice


def read_queries(path: Path, guides: Sequence[Guide]) -> list[Query]:
    known = {guide.id for guide in guides}

    def check(query: Query) -> None:
        if not query.query.strip():
            raise ValueError(f"the query of {query.id} is empty. Fill it in")
        if unknown := [name for name in query.guides if name not in known]:
            raise ValueError(
                f"there is no guide {unknown[0]!r}. Correct it, or name its folder in STOKER_GUIDES"
            )

    if path.suffix.lower() != ".toml":
        return read_lines(path, Query, check)
    try:
        queries = list(_flatten(msgspec.toml.decode(read_text(path), type=_ByGuide)))
        for query in queries:
            check(query)
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{path}: {explained(error)}") from error
    check_count(path, len(queries))
    return queries


def _flatten(file: _ByGuide) -> Iterator[Query]:
    mark = "h" if file.split == "held_out" else ""
    tongues: dict[Literal["en", "pt"], dict[str, list[str]]]
    tongues = {"en": file.english, "pt": file.portuguese}
    for code, by_guide in tongues.items():
        for guide, texts in by_guide.items():
            for number, text in enumerate(texts, 1):
                name = f"{guide}-{code}-{mark}{number}"
                yield Query(id=name, query=text, guides=[guide], language=code, split=file.split)
    for number, text in enumerate(file.off_topic, 1):
        yield Query(id=f"off-topic-{mark}{number}", query=text, guides=[], split=file.split)


def grade(query: Query, found: Sequence[str]) -> Outcome:
    transcript = (
        f"Query: {query.query}\nRight: {' or '.join(query.guides) or 'nothing'}\n"
        f"Found: {', '.join(found) or 'nothing'}"
    )
    if not query.guides:
        return Outcome(checks={"nothing_if_off_topic": not found}, transcript=transcript)
    rank = next((n for n, name in enumerate(found, 1) if name in query.guides), None)
    recalled, reciprocal = bool(rank and rank <= TOP), 1 / rank if rank else 0
    tongue = _LANGUAGES[query.language or language(query.query) or "en"]
    return Outcome(
        checks={f"{tongue}_in_top_{TOP}": recalled},
        figures={f"recall_at_{TOP}": recalled, "mrr": reciprocal, f"{tongue}_mrr": reciprocal},
        transcript=transcript,
    )


class _Searcher:
    def __init__(
        self, queries: Mapping[str, Query], cases: Sequence[Case], guides: Sequence[Guide]
    ) -> None:
        self._queries, self._cases, self._guides = queries, cases, guides
        self._found: dict[tuple[Method, str], list[str]] = {}

    def answer(self, method: Method, case: Case, scratch: Path, context: Context) -> Outcome:
        if (method, case.id) not in self._found:
            # Opening the indexes costs far more than a query, so cases that run together share it.
            alike = [c.id for c in self._cases if (c.split, c.quick) == (case.split, case.quick)]
            self._search(method, alike)
        return grade(self._queries[case.id], self._found[method, case.id])

    def _search(self, method: Method, ids: Sequence[str]) -> None:
        texts = [self._queries[each].query for each in ids]
        results = search_each(texts, self._guides, cache_folder(), limit=RANKED, method=method)
        if notice := results[0].notice:
            raise StokerError(notice)
        for each, result in zip(ids, results, strict=True):
            self._found[method, each] = [hit.guide.id for hit in result.hits]
