"""Shares a test's cases between CI and `make test-thorough`."""

import pytest


def first_of_each(cases, every=1):
    """Keeps one case of every so many workloads, and leaves the rest to `make test-thorough`."""
    firsts = {}
    for case in cases:
        firsts.setdefault(case.workload, case.name)
    kept = list(firsts.values())[::every]
    return [
        pytest.param(case, id=case.name, marks=() if case.name in kept else pytest.mark.thorough)
        for case in cases
    ]
