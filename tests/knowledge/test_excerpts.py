from stoker.knowledge.lexical import relevance, statements
from stoker.knowledge.library import parse_guide

FIX = """# Slow

## Fix

Use `a.b`, e.g. Twice. That helps. Run this:

```sh
ls
```

Then choose:

| Need | Use |
|---|---|
| Speed | shards |
| Edits | files |
"""


def test_statements_stand_alone():
    assert statements(parse_guide("slow", FIX), "Fix") == [
        "Use `a.b`, e.g. Twice. That helps.",
        "Run this. Then choose: Speed: shards.",
        "Edits: files.",
    ]


def test_rare_words_count_most():
    rare, common, none = relevance("jemalloc workers", ["Try jemalloc.", "Add workers.", "Wait."])
    assert rare > common > none == 0


def test_a_two_sentence_summary_serves_as_a_companion():
    guide = parse_guide("slow", f"{FIX}\n<!-- Resumo: O disco é lento. Leia do espelho. -->")

    assert statements(guide.quoted_in("pt"), "Fix") == ["Leia do espelho."]
