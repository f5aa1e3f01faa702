"""Autocast, around `stepwell.compile` or inside the program, becomes casts."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close


def autocast(**settings):
    return torch.autocast(DEVICE.type, torch.bfloat16, **settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding="same"), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.norm, self.project, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 5)
        self.angles = nn.Parameter(torch.randn(16, 16) * 9)

    def forward(self, images):
        x = self.stem(images).flatten(2).mT
        with torch.autocast(DEVICE.type, enabled=False):
            phases = (self.angles @ self.angles).cos()
        x = x + F.scaled_dot_product_attention(*self.project(self.norm(x * phases)).chunk(3, -1))
        scores = self.out(F.gelu(x)).mean(1)
        return scores, scores.softmax(-1), F.cross_entropy(scores, scores[:, 0].long() * 0), phases


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_autocast_around_compiling_holds_for_every_call(freeze):
    model, images = Block().to(DEVICE).eval(), torch.randn(3, 3, 8, 8, device=DEVICE)
    with autocast():
        compiled = stepwell.compile(model, (images[:2],), dynamic_shapes=({0: Dim.AUTO},), strict=True, freeze=freeze)
        expected = model(images)
    assert_close(compiled(images)[:3], expected[:3], atol=0.03, rtol=0.03, check_stride=True)
    assert_close(compiled(images)[3], expected[3], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).relu() + x,
        lambda x, w: torch.einsum("ij,jk->ki", x @ w, w),
        lambda x, w: torch.cat([x.t() @ w, x]).square(),
        lambda x, w: F.mse_loss(x @ w, x),
        lambda x, w: torch.linalg.multi_dot([x, w, x[0].expand(8, 8)]),
        lambda x, w: (x.double() @ w.double(), (x @ w).argsort(stable=True)),
        lambda x, w: F.normalize(x @ w) * x[0, 0],
        lambda x, w: (x @ w).softmax(0, dtype=torch.float32),
    ],
)
def test_a_region_is_compiled(function):
    check(autocast()(function), *torch.randint(-4, 5, (2, 8, 8)).float())


def test_scans_and_branches_are_compiled_under_it():
    def program(x, w):
        y = stepwell.associative_scan(torch.maximum, x @ w, 0)
        return torch.cond(y.sum() > 0, lambda y, w: y @ w, lambda y, w: -(w @ y), (y, w))

    x, w = torch.randint(0, 3, (2, 8, 8), device=DEVICE).float()
    with autocast():
        compiled, expected = stepwell.compile(program, (x, w), strict=True), (x @ w).cummax(0).values @ w
    assert_close(compiled(x, w), expected)


def test_it_is_refused_inside_a_branch_where_tracing_would_ignore_it():
    def branch(x):
        with autocast():
            return (x @ x).float()

    def program(x):
        return torch.cond(x.sum() > 0, branch, lambda x: x @ x, (x,))

    with pytest.raises(stepwell.StepwellError, match="ignores autocast inside a branch"):
        stepwell.compile(program, (torch.ones(8, 8, device=DEVICE),))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_compiled_under_it():
    def attend(x):
        return flex_attention(x, x.sin(), x.cos(), lambda score, b, h, m, n: score + (m - n) / 8)

    x = torch.randn(1, 2, 32, 16, device=DEVICE)
    with autocast():
        compiled, expected = stepwell.compile(attend, (x,), strict=True), attend(x)
    assert_close(compiled(x), expected, atol=0.02, rtol=0.02)


def test_an_op_that_may_cast_inside_runs_under_autocast():
    program = autocast()(lambda x: torch.linalg.matrix_power(x.sin(), 3).cos())
    check(program, torch.randn(4, 4), fallbacks=["aten.linalg_matrix_power.default", "higher_order.wrap_with_autocast"])


def test_mutation_and_views_inside_a_region():
    def program(x, weight):
        y = x * 2
        with torch.autocast(x.device.type, torch.bfloat16):
            product = y @ weight
            y.add_(1)
            row = y[0]
            with torch.autocast(x.device.type, enabled=False):
                exact = y.sin() @ weight
        row.zero_()
        return y, product, exact

    check(program, torch.randn(3, 4), torch.randn(4, 4))
