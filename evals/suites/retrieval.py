"""The retrieval suite: whether search finds the right guide, by words, meaning and both."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Literal, get_args

import msgspec

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.config import team_guides_folder
from stoker.advisor.folders import cache_folder
from stoker.evals.suite import (
    DATA,
    Case,
    CaseLine,
    Options,
    Outcome,
    Split,
    Suite,
    check_count,
    explain_error,
    fingerprint,
    read_lines,
    read_text,
)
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


class Query(CaseLine, frozen=True, kw_only=True):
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
        Case(q.id, q.split, fingerprint(q.query, q.guides, q.language), number % _QUICK_EVERY == 0)
        for number, q in enumerate(queries.values())
    ]
    notice = search_notice(guides, options.context)
    methods: Sequence[Method] = ["lexical"] if notice else get_args(Method)

    @cache
    def found(method: Method, split: Split, quick: bool) -> dict[str, list[str]]:
        """Searches for all cases that run together, as opening the indexes costs the most."""
        ids = [case.id for case in cases if (case.split, case.quick) == (split, quick)]
        texts = [queries[each].query for each in ids]
        results = search_each(texts, guides, cache_folder(), limit=RANKED, method=method)
        if problem := results[0].notice:
            raise StokerError(problem)
        return {name: [h.guide.id for h in r.hits] for name, r in zip(ids, results, strict=True)}

    def answer(method: Method, case: Case, scratch: Path, context: Context) -> Outcome:
        return grade(queries[case.id], found(method, case.split, case.quick)[case.id])

    return Suite(
        cases=cases,
        contenders={method: partial(answer, method) for method in methods},
        absent=dict.fromkeys(["hybrid", "dense"], notice) if notice else {},
        notes=[_NOTE],
    )


def search_notice(guides: Sequence[Guide], context: Context) -> str | None:
    """Returns why search goes by words alone here, if it does."""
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
        raise StokerError(f"{path}: {explain_error(error)}") from error
    check_count(path, len(queries))
    return queries


def _flatten(file: _ByGuide) -> Iterator[Query]:
    mark = "h" if file.split == "held_out" else ""
    languages: dict[Literal["en", "pt"], dict[str, list[str]]]
    languages = {"en": file.english, "pt": file.portuguese}
    for code, by_guide in languages.items():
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
    asked_in = _LANGUAGES[query.language or language(query.query) or "en"]
    return Outcome(
        checks={f"{asked_in}_in_top_{TOP}": recalled},
        figures={f"recall_at_{TOP}": recalled, "mrr": reciprocal, f"{asked_in}_mrr": reciprocal},
        transcript=transcript,
    )
