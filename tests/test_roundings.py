"""Fused 16-bit ops keep f32 between them, except where the rounding can be observed."""

import pytest
import stepwell
import torch
from harness import DEVICE, ENGINES

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def run(function, engine, dtype=torch.bfloat16, **options):
    x, y = (torch.randn(4099, device=DEVICE).to(dtype) for _ in range(2))
    return stepwell.compile(function, (x, y), engine=engine, **options)(x, y), function(x, y), x, y


def test_fused_ops_keep_f32(engine):
    actual, eager, x, y = run(lambda x, y: (x + y) - y, engine)
    assert torch.equal(actual, ((x.float() + y.float()) - y.float()).bfloat16())
    assert not torch.equal(actual, eager)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_eager_numerics_round_after_every_op(engine, dtype):
    actual, eager, *_ = run(lambda x, y: (x * y + x) / y - x, engine, dtype, numerics="eager")
    assert torch.equal(actual, eager)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y) - y == x,
        lambda x, y: (((x + y) - y) * 64).floor(),
        lambda x, y: (((x + y) - y) * 64).long(),
        lambda x, y: (x.float() + y.float()).bfloat16().float() - y.float(),
        lambda x, y: (x + y).float().bfloat16() - y,
    ],
    ids=["comparison", "floor", "integer", "cast", "cast and back"],
)
def test_observed_roundings_are_kept(engine, function):
    actual, eager, *_ = run(function, engine)
    assert torch.equal(actual, eager)


def test_a_stored_value_is_the_one_that_is_used(engine):
    def both(x, y):
        total = x + y
        return total, total - y

    actual, eager, *_ = run(both, engine)
    assert torch.equal(actual[1], eager[1])


def test_no_fma_ahead_of_a_comparison(engine):
    actual, eager, *_ = run(lambda x, y: x * y - (x * y).clone() * 1.0000001 + x * y > x * y, engine, torch.float32)
    assert torch.equal(actual, eager)
