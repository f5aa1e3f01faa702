"""Products that are merged because they are small, or padded because their sizes are odd."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check
from stepwell.dialects import prim
from stepwell.ir.types import type_of
from stepwell.lowering import align_products
from torch import nn
from torch.export import Dim


def calls_of(compiled, name):
    ops = compiled.compiled.prim.module.walk()
    return [op for op in ops if isinstance(op, prim.PrimCallOp) and name in op.callee]


def remarks_of(compiled, origin):
    return [remark.message for remark in compiled.report.remarks if remark.origin == origin]


class Attention(nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(3))

    def forward(self, x):
        heads = [project(x).unflatten(-1, (-1, 64)).transpose(1, 2) for project in self.projections]
        return F.scaled_dot_product_attention(*heads)


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, True), (torch.float32, False)])
def test_attention_reads_its_parts_of_one_product_in_place(dtype, bias):
    inputs = [(torch.randn(batch, length, 128).to(dtype),) for batch, length in ((2, 8), (3, 13))]
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    compiled = check(Attention(128, bias).to(dtype), *inputs[0], also=inputs[1:], dynamic_shapes=shapes)
    (product,) = calls_of(compiled, "mm")
    windows = [use.operation for use in product.results[0].uses if use.operation.name == "host.view"]
    assert sorted(window.offset for window in windows) == [0, 128, 256]


def test_merged_results_are_apart_and_unlike_products_stay_apart():
    def program(x, first, second, third, bias):
        chained = x @ second
        return chained, (x @ first).relu(), x @ third[:, 8:], x @ third[:, :5], x @ first.t(), x @ second + bias

    inputs = [torch.randn(shape) for shape in [(5, 16), (16, 16), (16, 8), (16, 32), (8,)]]
    assert remarks_of(check(program, *inputs), "merge-products") == ["3 products of one input became one"]


@pytest.mark.parametrize(("rows", "freeze", "is_merged"), [(4, False, False), (4, True, True), (4096, True, False)])
def test_large_weights_are_joined_only_when_frozen_and_large_products_never(rows, freeze, is_merged):
    model, x = Attention(1024, True).to(DEVICE), torch.randn(1, rows, 1024, device=DEVICE)
    compiled = stepwell.compile(model, (x,), freeze=freeze)
    assert len(calls_of(compiled, "mm")) == (1 if is_merged else 3)
    if is_merged:
        assert len(compiled.weights.tensors) == 2
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


def gradients(scores, x, weight):
    gradient = scores.softmax(-1)
    return gradient.t() @ x, gradient @ weight


@pytest.mark.parametrize(
    ("program", "shapes", "copies"),
    [
        (lambda x, weight, bias: F.linear(x, weight, bias).log_softmax(-1), [(3, 6, 16), (21, 16), (21,)], 1),
        (lambda x, y: x.exp() @ (1 / y), [(2, 5, 11), (2, 11, 13)], 2),
        (gradients, [(16, 21), (16, 8), (21, 8)], 2),
    ],
)
def test_odd_sizes_are_padded_with_zeros(program, shapes, copies, monkeypatch):
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    assert not remarks_of(stepwell.compile(program, inputs), "align-products")
    monkeypatch.setattr(align_products, "_LOST_A_MICROSECOND", 1)
    calls = calls_of(check(program, *inputs), "mm")
    strides = [stride for op in calls for value in (*op.operands, *op.results) for stride in type_of(value).strides]
    assert calls and all(stride == 1 or stride % 8 == 0 for stride in strides)
    module = stepwell.run_passes(stepwell.import_program(program, inputs), "decompose,simplify,align-products")
    assert sum(isinstance(op, prim.PadOp) and type_of(op.result).rank > 1 for op in module.walk()) == copies


def test_a_vocabulary_is_padded():
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in [(4096, 768), (50257, 768)]]
    assert "to [4096, 768, 50264]" in str(stepwell.compile(F.linear, inputs).report.remarks)
