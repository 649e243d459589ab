"""The interval arithmetic, against plain sets of integers."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.tools.readers.timelines.roles import Role
from stoker.tools.readers.timelines.spans import Intervals, SpanTable, innermost

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PAIRS = st.lists(st.tuples(st.integers(-20, 40), st.integers(-20, 40)), max_size=10)


def intervals(pairs, bridge_ns=0):
    return Intervals.of([start for start, _ in pairs], [end for _, end in pairs], bridge_ns)


def moments(pairs):
    return {moment for start, end in pairs for moment in range(start, end)}


def members(result):
    edges = [int(edge) for pair in zip(result.starts, result.ends, strict=True) for edge in pair]
    assert edges == sorted(set(edges))
    return moments(zip(edges[::2], edges[1::2], strict=True))


def spans_of(pairs):
    table = SpanTable()
    starts, ends = np.array(pairs, np.int64).reshape(-1, 2).T
    labels = np.full(len(pairs), table.number(Role.OPERATOR, "op", 0), np.int32)
    table.add(labels, starts, ends, np.zeros_like(starts))
    return table.finish().in_order()


@seeded
@given(PAIRS, PAIRS)
def test_set_operations(mine, theirs):
    a, b = intervals(mine), intervals(theirs)
    assert members(a | b) == moments(mine) | moments(theirs)
    assert members(a & b) == moments(mine) & moments(theirs)
    assert members(a - b) == moments(mine) - moments(theirs)
    assert a.seconds == len(moments(mine)) / 1e9


@seeded
@given(PAIRS, PAIRS)
def test_overlap_counts_shared_moments(mine, asked):
    asked = [sorted(pair) for pair in asked]
    starts, ends = np.array(asked, np.int64).reshape(-1, 2).T
    expected = [len(moments(mine) & moments([pair])) for pair in asked]
    assert intervals(mine).overlap_ns(starts, ends).tolist() == expected
    assert intervals(mine).holds(starts).tolist() == [start in moments(mine) for start, _ in asked]


@seeded
@given(PAIRS, st.integers(0, 8))
def test_bridging_fills_only_short_holes(pairs, bridge_ns):
    held = sorted(moments(pairs))
    holes = [(a, b) for a, b in pairwise(held) if b - a - 1 <= bridge_ns]
    assert members(intervals(pairs, bridge_ns)) == set(held) | moments(holes)


@seeded
@given(PAIRS)
def test_innermost_span_is_the_shortest_that_holds_the_moment(pairs):
    nested = []
    for pair in pairs:
        mine = moments([pair])
        others = [moments([other]) for other in nested]
        if mine and all(not mine & other or mine < other or other < mine for other in others):
            nested.append(pair)
    spans = spans_of(nested)
    _, edges, rows = innermost(spans)
    for start, end, row in zip(edges[:-1], edges[1:], rows, strict=True):
        for moment in range(start, end):
            holding = np.flatnonzero((spans.starts <= moment) & (moment < spans.ends))
            assert row == min(holding, key=spans.durations.__getitem__, default=-1)
    assert members(spans.outermost().covered()) == moments(nested)


@seeded
@given(PAIRS)
def test_spans_that_cross_still_give_ordered_edges(pairs):
    parents, edges, _ = innermost(spans_of(pairs))
    assert (np.diff(edges) >= 0).all()
    assert (parents < np.arange(len(parents))).all()
