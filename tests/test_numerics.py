"""The comparison behind `--verify`, the benchmarks and the other tests must catch each kind of wrong result."""

import math

import pytest
import torch
from stepwell.tools import numerics
from stepwell.tools.numerics import compare

X = torch.arange(6.0).view(2, 3)


def floats(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("actual", "eager", "complaint"),
    [
        ([X], (X,), "nested as [_], but eager's as (_,)"),
        (X.view(3, 2), X, "shape"),
        (X.double(), X, "dtype"),
        (X.t().contiguous().t(), X, "strides"),
        (X + 1e-3, X, "6 of 6 elements"),
        (torch.tensor([2**60 + 1]), torch.tensor([2**60]), "differ from eager's"),
        (X > 1, X > 2, "the first is at [0, 2]"),
        (floats(math.nan), floats(1), "got nan"),
        (floats(1), floats(math.nan), "eager nan"),
        (floats(1), floats(math.inf), "eager inf"),
        (floats(-math.inf), floats(math.inf), "got -inf"),
        (torch.tensor([1 + 2j]), torch.tensor([1 + 3j]), "1 of 2 elements"),
        (3, 4, "it is 3"),
    ],
)
def test_wrong_results_are_named(actual, eager, complaint):
    (problem,) = compare(actual, eager, eager)
    assert complaint in problem


def test_equal_results_pass():
    results = {"a": floats(math.nan, -math.inf, 1), "b": (None, 3, X[:0], X.sum(), X.long())}
    assert compare(results, results, results) == []


def test_the_stride_of_a_dimension_of_size_one_is_free():
    assert compare(X.as_strided((1, 3), (7, 1)), X[:1], X[:1]) == []


def test_the_error_may_be_twice_eagers_and_no_more():
    eager, reference = floats(1.01, 2), floats(1, 2).double()
    assert compare(floats(1, 2.019), eager, reference) == []
    assert compare(floats(1, 2.021), eager, reference) != []


def test_a_sum_may_meet_its_bound_instead():
    exact, magnitude = floats(0), floats(1e6)
    bound = numerics.SUM_EPSILONS * 2**-23 * 1e6
    assert compare(floats(0.9 * bound), exact, exact) != []
    assert compare(floats(0.9 * bound), exact, exact, magnitude) == []
    assert compare(floats(1.1 * bound), exact, exact, magnitude) != []


def test_only_a_16_bit_value_may_stay_finite_where_eager_overflows():
    right, overflowed = floats(300), floats(math.inf)
    assert compare(right.half(), overflowed.half(), right) == []
    assert compare(right.half() + 8, overflowed.half(), right) != []
    assert compare(right, overflowed, right) != []


def test_a_fault_is_located_across_pieces(monkeypatch):
    monkeypatch.setattr(numerics, "_PIECE", 4)
    assert "the first is at [1, 2]" in compare(X.clamp(max=4), X, X)[0]
