"""Ops that only move elements: views, their copies, joining, padding, pooling and resampling."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check

ON_A_BLOCK = {
    "splits": lambda x: (*x.hsplit([1, -1]), *x.vsplit(3), *x.dsplit([4, 2]), x.mH, *torch.atleast_3d(x[0], x[0, 0])),
    "copies": lambda x: (
        torch.narrow_copy(x, 1, -3, 2),
        torch.diagonal_copy(x, 1, 2, 0),
        torch.expand_copy(x[0], (2, 4, 5)),
        *torch.unbind_copy(x[:2]),
    ),
    "overwrites": lambda x: (
        x.slice_scatter(x[..., :2] * 2, 2, 1, None, 2),
        x.select_scatter(x[0] * 2, 0, -1),
        x.diagonal_scatter(x[:, 0, :4], 1, 1, 2),
        (x + 1).as_strided_scatter(x[0, :2, :2], (2, 2), (7, 2), 3),
    ),
    "joins": lambda x: (
        torch.cat([x, x.new_empty(0), x[:, 1:] > 50, x[:, :0], x * 0.5], -2),
        torch.stack([x, -x], -1),
        torch.column_stack([x[0], x[1, :, 0]]),
        torch.block_diag(x[0], x[1, 0], x[2, 0, 0]),
        x.diff(2, 1, x[:, :1]),
    ),
    "pads": lambda x: (
        F.pad(x, (2, -1, 0, 3), value=7),
        *(F.pad(x, (3, -1, -1, 2), mode) for mode in ("reflect", "replicate", "circular")),
    ),
    "repeats": lambda x: (x.repeat(2, 1, 2, 3), x.tile(2), x.repeat_interleave(3, -2), x.repeat_interleave(2)),
    "turns": lambda x: (x.roll((1, -7), (0, 2)), x.roll(9), x.rot90(1, (2, 0)), x.rot90(-1), x.fliplr()),
    "matrices": lambda x: (x.tril(-1), x.triu(2**40), x[0].trace(), x.diag_embed(-1, 3, 0), x[0].kron(x[1, :2])),
}


@pytest.mark.parametrize("program", ON_A_BLOCK.values(), ids=ON_A_BLOCK)
def test_rearranging(program):
    check(program, torch.randint(100, (3, 4, 5)))


def test_a_concatenation_fuses_with_what_is_around_it():
    check(lambda x, y: torch.cat([x.sin(), y.t() * 2], 1).softmax(1), torch.randn(4, 5), torch.randn(3, 4), kernels=1)


def test_a_long_concatenation_is_joined_in_stages():
    compiled = check(lambda x: torch.cat([x[row, : row % 3 + 1] for row in range(40)]), torch.randn(40, 3))
    assert len(compiled.report.kernels) <= 4


def test_factories():
    def program(x):
        ends = [torch.linspace(0.1, 7, count, device=x.device) for count in (1, 8)]
        return *ends, torch.logspace(-2, 3, 5, 2, device=x.device), torch.eye(3, 4, device=x.device) + x

    check(program, torch.randn(4))


def test_max_pooling_breaks_ties_and_finds_nans_as_eager_does():
    x = torch.randint(3, (2, 7, 9)).float()
    x[0, :3, :3], x[1, 2, 2:4] = -math.inf, math.nan

    def program(x):
        small = F.max_pool2d(x, (2, 3), 2, 1, (2, 1), ceil_mode=True, return_indices=True)
        return small, F.max_pool2d(x, 5, 1, 2, return_indices=True), F.adaptive_max_pool2d(x, (3, 4), True)

    check(program, x)


def test_average_pooling_counts_as_eager_does():
    def program(x):
        edges = [F.avg_pool2d(x, 3, 2, 1, True, counts_padding) for counts_padding in (True, False)]
        return *edges, F.avg_pool2d(x, (5, 4), divisor_override=3), F.adaptive_avg_pool2d(x, (4, 11))

    check(program, torch.randn(2, 3, 6, 8).contiguous(memory_format=torch.channels_last))


def test_patches_and_shuffles():
    def program(x):
        return (
            F.unfold(x, (2, 3), (2, 1), 1, 2),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.channel_shuffle(x, 2),
        )

    check(program, torch.randn(2, 8, 4, 6))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation(mode):
    corners = {} if "nearest" in mode else {"align_corners": True}

    def program(x):
        return F.interpolate(x, scale_factor=(1.7, 3), mode=mode), F.interpolate(x, (3, 11), mode=mode, **corners)

    check(program, torch.randn(1, 2, 5, 7))


@pytest.mark.parametrize("between", [lambda x: x, torch.relu])
def test_a_long_chain_of_reshaped_transposes_is_cut(between):
    def shuffle(x):
        for shape in [(6, 35), (10, 21), (14, 15), (7, 30), (5, 42)] * 4:
            x = between(x.t().reshape(shape))
        return x

    kernels = check(shuffle, torch.randn(2, 105)).report.kernels
    assert len(kernels) > 1 and all(len(kernel.source) < 4000 for kernel in kernels)
