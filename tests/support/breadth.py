"""Leaving cases to `make test-slow`. Each kind of check keeps at least one case in the quick suite."""

from itertools import product

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cases(*axes, quick):
    """Every combination. Those that are not in `quick` are slow."""
    return [case if case in quick else slow(*case) for case in product(*axes)]
