"""Dropout and other random ops under `torch.compile(backend="stepwell")`."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, ENGINES, check
from stepwell.dropout import random_bits
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="stepwell", dynamic=dynamic, options={"strict": True} | options)


def ones(*shape, **options):
    return torch.ones(shape, device=DEVICE, requires_grad=True, **options)


def assert_rate(events, rate):
    assert abs(events.double().mean() - rate) < 4.5 * (rate * (1 - rate) / events.numel()) ** 0.5


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_the_bits_are_those_that_random123_publishes(backend):
    if backend == "cutedsl":
        pytest.importorskip("cutlass")
    keys = torch.tensor([0, -1, 0x13198A2E], dtype=torch.int32)
    counters = torch.tensor([0, -1, 0x85A308D3_243F6A88 - 2**64])
    bits = check(random_bits, keys, counters, kernels=1, backend=backend)(keys.to(DEVICE), counters.to(DEVICE))
    assert [word % 2**32 for word in bits.tolist()] == [0xFF1DAE59, 0x2C3F628B, 0xDD7CE038]


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.97])
def test_elements_dropouts_and_calls_are_independent(rate):
    twice, x = compiled(lambda x: (F.dropout(x, rate), F.dropout(x, rate))), ones(400, 256)
    (first, second), (later, _) = twice(x), twice(x)
    assert_close(first.max().item(), 1 / (1 - rate))
    dropped = first == 0
    assert_rate(dropped, rate)
    for other in (second == 0, later == 0, dropped.roll(1, 0), dropped.roll(1, 1)):
        assert_rate(dropped != other, 2 * rate * (1 - rate))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_seed_decides_the_mask_and_the_gradient_has_it_too(engine):
    dropout = compiled(lambda x: F.dropout(x * 2, 0.25), dynamic=True, engine=engine)
    for rows in (30, 41):
        x = ones(rows, 50, dtype=torch.bfloat16)
        results = [(torch.manual_seed(seed), dropout(x))[1] for seed in (1, 1, 2)]
        results[0].sum().backward()
        assert torch.equal(x.grad, results[0]) and torch.equal(*results[:2]) and not torch.equal(*results[1:])


def test_dropout_fuses_with_its_neighbours_and_keeps_the_layout(tmp_path):
    x = ones(4, 8, 6, 6).to(memory_format=torch.channels_last)
    assert compiled(lambda x: F.dropout(x, 0.1))(x).stride() == x.stride()
    compiled(lambda x: F.layer_norm(x + F.dropout(x.sin(), 0.1), [64]), dump_ir=tmp_path)(ones(32, 64))
    (file,) = tmp_path.glob("*-forward.mlir")
    assert len(stepwell.compile(file, strict=True).report.kernels) == 1


def test_eager_numerics_draws_what_eager_draws():
    def program(x):
        return torch.native_dropout(x, 0.3, True)[0]

    functions = program, compiled(program, numerics="eager", strict=False)
    assert torch.equal(*[(torch.manual_seed(1), function(ones(1000)))[1] for function in functions])


@pytest.mark.parametrize("numerics", ["fused", "eager"])
@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: F.dropout(x, 0.25),
        lambda x: x * torch.rand_like(x),
        lambda x: F.scaled_dot_product_attention(x.detach(), x.detach(), x, dropout_p=0.25),
        lambda x: F.scaled_dot_product_attention(x.detach(), x.detach(), x),
    ],
)
def test_a_checkpoint_recomputes_with_the_same_random_numbers(noisy, numerics):
    """The result is quadratic in `x`, so it is half of `x` times its gradient only if both passes drew alike."""

    def loss(x):
        return checkpoint(lambda x: noisy(x * 2).square(), x, use_reentrant=False).sum()

    x = torch.randn(2, 2, 16, 32, device=DEVICE, requires_grad=True)
    result = compiled(loss, numerics=numerics, strict=False)(x)
    result.backward()
    assert_close((x * x.grad).sum() / 2, result, rtol=1e-4, atol=0)


def test_a_checkpoint_keeps_the_seed_of_dropout_and_not_its_mask():
    program = compiled(lambda x: checkpoint(lambda x: F.dropout(x, 0.1).sin(), x, use_reentrant=False))
    saved, x = [], ones(1000)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()) or tensor, lambda y: y):
        program(x)
    assert sorted(saved) == [2, 1000]
