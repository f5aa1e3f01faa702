"""Building kernels on several threads."""

import ast
import gc
import time

import pytest
from stepwell.runtime.parallel import build_each


def test_threads_may_parse_while_finalizers_give_way_to_each_other():
    def give_way(phase, info):
        time.sleep(1e-4)

    def parse(depth):
        return parse(depth - 1) if depth else len(ast.parse("y = f(x + 1)\n" * 500).body)

    thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python's default, so that each parse meets several collections
    gc.callbacks.append(give_way)
    try:
        assert build_each(parse, range(16)) == [500] * 16
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*thresholds)


def test_a_failed_build_leaves_garbage_collection_on():
    with pytest.raises(ZeroDivisionError):
        build_each(lambda divisor: 1 / divisor, [1, 0])
    assert gc.isenabled()
