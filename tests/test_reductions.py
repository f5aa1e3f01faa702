import math

import pytest
import torch
from harness import check, forcing
from torch.export import Dim

SCHEDULES = {"default": None, "loop": forcing("loop", (1, 32), warps=1), "loop-rows": forcing("loop", (4, 16))}
each_schedule = pytest.mark.parametrize("pipeline", SCHEDULES.values(), ids=SCHEDULES)


@each_schedule
@pytest.mark.parametrize("axes", [0, 2, (0, 2), None])
def test_siblings_share_one_kernel(pipeline, axes):
    x = torch.randint(-99, 99, (5, 6, 37))
    check(
        lambda x: (x.sum(axes), x.amax(axes or ()) if axes != 0 else x.amax(0), (x > 97).any(axes)),
        x,
        pipeline=pipeline,
        kernels=1,
    )


@each_schedule
def test_positions_of_extremes_are_the_first_and_nan_wins(pipeline):
    x = torch.randint(4, (5, 101)).float()
    x[1, 40], x[1, 90], x[2], x[3] = math.nan, math.nan, -math.inf, math.inf
    check(lambda x: (*x.max(1), x.argmin(1)), x, pipeline=pipeline, kernels=1)


@pytest.mark.parametrize("length", [101, 20_011])
def test_softmax_and_logsumexp_on_special_rows(length):
    x = torch.randn(5, length) * 20
    x[0, :50], x[1], x[2, 7], x[3, 9] = -math.inf, -math.inf, math.inf, math.nan
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


@pytest.mark.parametrize(("shape", "dim"), [((7, 100), 1), ((700, 9), 0), ((2, 40_001), 1), ((9001, 12), 0)])
def test_variance_is_stable_far_from_zero(shape, dim):
    check(lambda x: torch.var_mean(x, dim), torch.randn(shape, dtype=torch.float64) + 1e7)


@pytest.mark.parametrize("length", [5, 300])
def test_variance_of_special_values(length):
    x = torch.randn(length, 3)
    x[2, 0], x[1, 1] = math.inf, math.nan
    check(lambda x: x.var(0), x)


@pytest.mark.parametrize(("shape", "dim"), [((150_001,), 0), ((3, 70_000), 1), ((9001, 12), 0)])
def test_few_rows_are_split_in_two_kernels(shape, dim):
    check(lambda x: (x.sum(dim), x.argmax(dim)), torch.randint(-999, 999, shape), kernels=2)


def test_cross_entropy_picks_its_targets_in_the_kernel_that_reads_the_rows():
    logits, targets = torch.randn(3, 20_011).bfloat16(), torch.tensor([5, -100, 20_010])
    compiled = check(lambda x, y: torch.nn.functional.cross_entropy(x.float(), y), logits, targets, kernels=2)
    assert ["x_ptr" in kernel.signature for kernel in compiled.report.kernels] == [True, False]


def test_empty_reductions():
    check(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.sum(0), (x > 0).all(1), x.logsumexp(1)), torch.randn(3, 0))


@each_schedule
def test_a_norm_reads_and_writes_in_one_kernel(pipeline):
    def add_rmsnorm(x, residual, weight):
        h = x + residual
        return h, (h.float() * torch.rsqrt(h.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight

    inputs = [torch.randn(shape).bfloat16() for shape in ((3, 5, 70), (3, 5, 70), (70,))]
    check(add_rmsnorm, *inputs, pipeline=pipeline, kernels=1)


def test_a_reshape_between_a_reduction_and_its_user_does_not_split_the_kernel():
    def centred(x, scale):
        groups = x.view(2, 3, -1)
        return (groups - groups.amax(2, keepdim=True)).view(x.shape) * scale[:, None, None]

    check(centred, torch.randn(2, 6, 4, 5), torch.randn(6), kernels=1)


def test_users_that_cross_the_rows_get_a_kernel_of_their_own():
    check(lambda x: (x - x.amax(0), x.amax(1) + x, x.cumsum(1).t() + x), torch.randint(99, (8, 8)))


def test_one_build_serves_short_and_long_rows():
    also = [(torch.randn(shape),) for shape in ((1, 1), (2, 0), (3, 129), (2, 5001))]
    sizes = ({0: Dim("rows"), 1: Dim("length")},)
    check(lambda x: (x.softmax(1), (x > 0).sum(1)), torch.randn(4, 100), also=also, dynamic_shapes=sizes)


def test_a_split_reduction_serves_other_sizes():
    also = [(torch.randint(99, (size,)),) for size in (0, 1, 1000)]
    check(lambda x: x.sum(), torch.randint(99, (100_000,)), also=also, dynamic_shapes=({0: Dim("n")},))


def test_a_norm_does_not_link_libdevice():
    """Triton holds the GIL while it links, so a model's many norms would be built one after another."""
    compiled = check(lambda x: torch.nn.functional.layer_norm(x, (40,)), torch.randn(5, 40), backend="triton")
    (kernel,) = compiled.report.kernels
    assert "rsqrt(" in kernel.source and "import libdevice" not in kernel.source
