"""Shares a test's cases between CI and `make test-thorough`."""

import pytest


def first_of_each(cases):
    """Leaves all but the first case of each workload to `make test-thorough`."""
    firsts = {case.workload: case for case in reversed(cases)}
    return [
        pytest.param(
            case, id=case.name, marks=() if firsts[case.workload] is case else pytest.mark.thorough
        )
        for case in cases
    ]
