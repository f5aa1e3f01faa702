import itertools
import random

import pytest
from stepwell.ir.layout import flatten, unflatten
from stepwell.ir.ranges import Ranges, SizeRange
from stepwell.ir.symbolic import dims, evaluate, floordiv, maximum, minimum, mod, multiply, product, symbol

S0, S1, X = symbol("s0"), symbol("s1"), symbol("x")
SIZES = Ranges(((S0, SizeRange(1, None, 1, 8)), (S1, SizeRange(2, None, 1, 8))))


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (S0, 4, S1, 6), (S0, S1 - 1, S0)])
def test_taking_a_position_apart_and_joining_it_again_cancels(shape):
    ranges = SIZES.with_variables({X: product(shape)})
    assert ranges.simplify(flatten(ranges.simplify_all(unflatten(X, shape)), shape)) == X
    index = dims(len(shape))
    assert SIZES.over(shape).simplify_all(unflatten(flatten(index, shape), shape)) == index


def random_expression(chance, depth):
    if depth == 0:
        return chance.choice([*dims(2), *dims(2), S0, S1, chance.randint(-7, 7)])
    left, right = random_expression(chance, depth - 1), random_expression(chance, depth - 1)
    divisor = chance.choice([2, 3, 4, 6, 12, S0, S1, 2 * S0, -2, -12, -2 * S0])
    scaled = multiply(left, chance.choice([-1, 2, 3, 6, S0, S1]))
    digits = multiply(floordiv(left, divisor), divisor) + mod(chance.choice([left, right]), divisor)
    options = [left + right, scaled + right, floordiv(left, divisor), mod(left, divisor), digits]
    return chance.choice([*options, *options, minimum(left, right), maximum(left, right)])


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_bounds_hold_at_every_position(seed):
    chance, ranges = random.Random(seed), SIZES.over((6, S0))
    for _ in range(100):
        expression = random_expression(chance, 3)
        simple, (low, high) = ranges.simplify(expression), ranges.bounds(expression)
        is_nonnegative = ranges.proves_le(0, expression)
        for s0, s1, d0 in itertools.product((1, 2, 5), (2, 3), range(6)):
            for d1 in range(s0):
                point = {"s0": s0, "s1": s1, "d0": d0, "d1": d1}
                value = evaluate(expression, point)
                assert evaluate(simple, point) == value, (expression, simple, point)
                assert low <= value <= high and (value >= 0 or not is_nonnegative), (expression, point)


def test_a_remainder_by_a_negative_number_is_no_digit():
    simple = SIZES.simplify(floordiv(mod(S0, -6), 2))
    assert [evaluate(simple, {"s0": size}) for size in range(1, 13)] == [size % -6 // 2 for size in range(1, 13)]


def test_a_multiple_keeps_its_own_range():
    sizes = Ranges(((S0, SizeRange(16, None, 8, 256)),))
    assert sizes.is_multiple(S0, 8) and sizes.is_multiple(minimum(S0, 16), 16)
    assert not sizes.is_multiple(minimum(S0, 128), 128)
