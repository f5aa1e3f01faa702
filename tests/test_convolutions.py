"""Convolutions run in channels-last, and give eager's values and strides."""

import pytest
import torch
import torch.nn.functional as F
from harness import check
from stepwell.dialects import prim
from stepwell.ir.types import type_of
from torch.export import Dim

pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def convolutions(compiled):
    ops = compiled.compiled.prim.module.walk()
    return [op for op in ops if isinstance(op, prim.PrimCallOp) and "conv" in op.callee]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_block_stays_in_channels_last(dtype):
    def block(x, first, second, bias):
        y = F.conv2d(x, first, bias, padding=1).relu()
        return (F.conv2d(y, second, padding="same", groups=2) + y).relu()

    inputs = [torch.randn(shape).to(dtype) for shape in [(2, 3, 6, 5), (8, 3, 3, 3), (8, 4, 3, 3), (8,)]]
    calls = convolutions(check(block, *inputs))
    assert [type_of(value).strides[1] for op in calls for value in (*op.operands, *op.results)] == [1] * 6


def test_results_and_other_calls_get_eagers_layout():
    def program(x, kernel, bias):
        y = F.conv2d(x, kernel, bias, stride=2)
        z = torch.convolution(y, kernel, bias, [1, 1], [1, 1], [1, 1], True, [0, 0], 1)
        return y, y[:, 1:], z.flatten(1).sort().values, F.conv2d(x[0], kernel), F.conv2d(y.double(), kernel.double())

    inputs = torch.randn(2, 4, 9, 8), torch.randn(4, 4, 3, 3), torch.randn(4)
    larger = (torch.randn(3, 4, 9, 8), *inputs[1:])
    check(program, *inputs, also=[larger], dynamic_shapes=({0: Dim.DYNAMIC}, None, None))


def test_what_is_in_channels_last_is_not_copied():
    x, kernel = (torch.randn(4, 4, 3, 3).contiguous(memory_format=torch.channels_last) for _ in range(2))
    check(lambda x, kernel: F.conv2d(F.conv2d(x, kernel, padding=1), kernel, padding=1), x, kernel, kernels=0)
