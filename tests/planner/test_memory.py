"""The planner's memory formula, against a trace of the real code."""

import pytest

from benchmarks.memory import llama, measure
from benchmarks.memory_trace import trace
from benchmarks.planner import CASES
from ringspan.options import Options
from tests.support.breadth import slow


@pytest.mark.parametrize("case", [CASES[0], *map(slow, CASES[1:])], ids=str)
def test_memory_is_within_a_tenth_of_the_trace(case):
    for traced, planned in case.traced_and_planned().values():
        assert planned == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
def test_the_trace_is_within_15_percent_of_a_real_run(fresh_ranks):
    config = llama(8192, 256, 1024, 2, 4, 2)
    real, _ = fresh_ranks(2, measure, config, 4096, Options())
    assert trace(config, 4096, 2, 2, Options(), dtype=None).device == pytest.approx(real["all"], rel=0.15)
