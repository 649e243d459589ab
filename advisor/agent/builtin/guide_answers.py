"""The built-in advisor's answer to a symptom: possible causes, their checks and their fixes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

from stoker.advisor.agent import patterns, phrases
from stoker.advisor.agent.builtin import ruled_out_advice
from stoker.advisor.agent.builtin.answers import (
    MAX_WORDS,
    ReplyOptions,
    guide_heading,
    guides_by_id,
)
from stoker.advisor.agent.constraints import ruling_out
from stoker.knowledge.lexical import relevance, statements
from stoker.knowledge.library import Guide
from stoker.knowledge.words import fits, signs, terms, to_english

_WHY, _CHECK, _FIX, _CAVEAT = "Why it happens", "Confirm it", "Fix", "When this is wrong"
_LABELS = {_CHECK: phrases.CHECK, _FIX: phrases.FIX, _CAVEAT: phrases.CAVEAT}
# What a statement is worth before the question's words count: one rare word adds about 4.
_WORTH = {_WHY: 3.0, _CHECK: 0.0, _FIX: 5.0, _CAVEAT: -3.0}
_LEADING_WORTH = 3.0
# What each later guide's statements keep of their worth.
_RANK_SHARE = 0.5
# A team's guide may have no full stops.
_MAX_STATEMENT_WORDS = 55
# A question of these words alone fits nearly every guide.
_VAGUE_TERMS = frozenset(
    terms(
        "gpu dataloader data load dataset pytorch torch model job code script run train training "
        "slow fast speed performance problem issue trouble wrong bad work help please fix make "
        "really super extremely way take long get improve know tried already set change difference"
    )
)
# These guides have nothing to offer once one kind of advice is ruled out.
_RESTS_ON = {
    "num-workers": "workers",
    "persistent-workers": "persistent workers",
    "compute-bound": "faster model",
    "launch-overhead": "fewer launches",
    **dict.fromkeys(
        (
            *("gpu-starvation", "prefetch", "slow-transforms", "gpu-preprocessing"),
            *("local-cache", "storage-latency", "storage-bandwidth", "small-files"),
            *("audio", "image-size", "video-decoding", "tokenization"),
        ),
        "faster input",
    ),
}
_ABOUT_RUNNING = frozenset(
    terms(
        "slow fast speed pause idle wait utilization throughput bottleneck seconds minutes hours "
        "longer memory oom timeout worker dataloader shuffle shard stream seed duplicate repeat "
        "resume sampler cache nccl rank iterabledataset performance expensive ms takes "
        "hang kill leak"
    )
)
_ABOUT_FAILING = frozenset(terms("crash die"))
# What a long question must share with a guide's symptoms: about one rare word.
_MIN_RESEMBLANCE = 4.5
_FULL_RUN = re.compile(r"`stoker (run|tune) (?:--s\w+ \d+ )?-- [^`]*train\.py`")


@dataclass(frozen=True, order=True)
class _Quote:
    rank: int
    heading: str
    position: int
    text: str
    worth: float


def from_guides(
    question: str, guides: Sequence[Guide], options: ReplyOptions, opening: str = ""
) -> str:
    """Returns possible causes of a symptom: the guides' most useful statements that fit a reply."""
    language, english = options.language, to_english(question)
    asked = signs(english)
    if not guides or (patterns.ABOUT_LEARNING.search(english) and asked.isdisjoint(_ABOUT_RUNNING)):
        return phrases.DONT_KNOW(language)
    ruled_out = [*options.constraints, *options.attempts, *ruled_out_advice.hazards(question)]
    options = replace(options, constraints=ruled_out)
    if asked and _VAGUE_TERMS.issuperset(terms(to_english(ruled_out_advice.symptoms_of(question)))):
        guides = [guides_by_id()["gpu-starvation"]]
        opening = f"{opening} {phrases.TOO_VAGUE(language)}"
    elif asked.isdisjoint(_ABOUT_RUNNING | _ABOUT_FAILING) and not _resembles(question, guides[0]):
        opening = f"{opening} {phrases.NO_CLOSE_GUIDE(language)}"
    guides = [guide.quoted_in(language) for guide in _fitting(guides, asked, options)]
    titles = [guide_heading(guide, language, f"{n}. ") for n, guide in enumerate(guides, 1)]
    offered = [q for rank, guide in enumerate(guides) for q in _quotes(question, rank, guide)]
    barred = [q for q in offered if q.heading == _FIX and ruling_out(q.text, options.constraints)]
    offered = sorted((q for q in offered if q not in barred), key=lambda quote: -quote.worth)
    closing = [
        *options.left_out([quote.text for quote in barred]),
        f"{phrases.WHOLE_GUIDE(language, id=guides[0].id)} {phrases.OFFER(language)}",
    ]

    def written(quotes: list[_Quote]) -> str:
        entries = [_entry(rank, title, quotes, options) for rank, title in enumerate(titles)]
        return "\n\n".join([opening, phrases.POSSIBLE_CAUSES(language), *entries, *closing])

    chosen: list[_Quote] = []
    for quote in dict.fromkeys([*_essentials(offered), *offered]):
        if quote.worth >= 0 and len(written([*chosen, quote]).split()) <= MAX_WORDS:
            chosen.append(quote)
    return written(chosen).strip()


def _resembles(question: str, guide: Guide) -> bool:
    symptoms = " ".join([guide.id, guide.title, *guide.symptoms, *guide.phrasings])
    asked = set(terms(to_english(question)))
    has_most_words = 2 * len(asked.intersection(terms(symptoms))) > len(asked)
    resemblance = max(relevance(question, [symptoms, guide.portuguese_symptoms]))
    return has_most_words or resemblance >= _MIN_RESEMBLANCE


def _fitting(guides: Sequence[Guide], asked: set[str], options: ReplyOptions) -> list[Guide]:
    """Returns the guides without those ruled out, or a runner-up that nothing asked points to."""
    ruled_out = {kind for each in options.constraints for kind in each.subjects}
    kept = [
        guide
        for rank, guide in enumerate(guides)
        if not rank or fits(guide.only_for, asked)
        if _RESTS_ON.get(guide.id) not in ruled_out
    ]
    if "faster input" not in ruled_out:
        return kept or [guides_by_id()["gpu-starvation"]]
    if guides[0] in kept:
        return kept
    # The input keeps up, which leaves the model, or the host where the GPU rests all the same.
    other = "launch-overhead" if "faster model" in ruled_out else "compute-bound"
    return [guides_by_id()[other], *(guide for guide in kept if guide.id != other)]


def _quotes(question: str, rank: int, guide: Guide) -> list[_Quote]:
    quotes = []
    for heading, worth in _WORTH.items():
        texts = [_clipped(text) for text in statements(guide, heading)]
        if rank:
            texts = [_FULL_RUN.sub(r"`stoker \1`", text) for text in texts]
        for position, score in enumerate(relevance(question, texts)):
            total = worth + score + (0 if position or heading == _CAVEAT else _LEADING_WORTH)
            quotes.append(
                _Quote(rank, heading, position, texts[position], total * _RANK_SHARE**rank)
            )
    return quotes


def _clipped(text: str) -> str:
    words = text.split()
    return text if len(words) <= _MAX_STATEMENT_WORDS else " ".join(words[:50]) + "…"


def _essentials(quotes: list[_Quote]) -> list[_Quote]:
    """Returns each guide's first fix, first check and first reason, then its fix of most worth."""
    firsts = [each[0] for heading in (_FIX, _CHECK, _WHY) for each in _by_guide(quotes, heading)]
    return firsts + [max(each, key=attrgetter("worth")) for each in _by_guide(quotes, _FIX)]


def _by_guide(quotes: list[_Quote], heading: str) -> list[list[_Quote]]:
    section = sorted(quote for quote in quotes if quote.heading == heading)
    return [list(group) for _, group in groupby(section, attrgetter("rank"))]


def _entry(rank: int, title: str, quotes: list[_Quote], options: ReplyOptions) -> str:
    texts = dict.fromkeys(_WORTH, "")
    for quote in sorted(quotes):
        if quote.rank == rank:
            texts[quote.heading] += f" {quote.text}"
    lines = [
        f"- **{label(options.language)}**{texts[heading]}"
        for heading, label in _LABELS.items()
        if texts[heading]
    ]
    return "\n".join([title + texts[_WHY], "", *lines]).strip()
