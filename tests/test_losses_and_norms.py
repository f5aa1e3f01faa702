"""Cross entropy and the normalisations: what they fuse into, and the cases that OpInfo's small samples miss."""

import math

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, ENGINES, check
from stepwell import StepwellError
from torch.export import Dim


def labelled(rows, classes, dtype=torch.float32):
    target = torch.randint(classes, (rows,))
    target[::3] = -100
    return torch.randn(rows, classes).to(dtype), target


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_is_one_kernel(dtype):
    check(lambda x, y: F.cross_entropy(x.float(), y, reduction="none"), *labelled(40, 100, dtype), kernels=1)


def test_cross_entropy_of_few_long_rows():
    check(lambda x, y: F.cross_entropy(x, y), *labelled(8, 20000))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_options(reduction, smoothing):
    def losses(x, target, probabilities, weight):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        return [F.cross_entropy(x, y, w, **options) for y in (target, probabilities) for w in (None, weight)]

    target = torch.randint(-1, 7, (5, 3))
    target[target < 0] = -100
    check(losses, torch.randn(5, 7, 3), target, torch.randn(5, 7, 3).softmax(1), torch.rand(7))


def test_ignored_rows_may_hold_anything():
    x, target = labelled(6, 10)
    x[0], x[3, 0] = math.nan, math.inf
    all_ignored = (x, torch.full_like(target, -100))
    check(lambda x, y: (F.cross_entropy(x, y), F.nll_loss(x, y)), x, target, also=[all_ignored])


@pytest.mark.parametrize("label", [-1, 10])
def test_a_label_out_of_range_is_an_error(label):
    x, target = labelled(6, 10)
    compiled = check(lambda x, y: F.cross_entropy(x, y), x, target)
    target[1] = label
    with pytest.raises(StepwellError, match="out of range"):
        compiled(x.to(DEVICE), target.to(DEVICE))
        compiled.check()


def test_cross_entropy_of_any_size():
    rows, classes = Dim("rows"), Dim("classes")
    check(
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        *labelled(6, 10),
        dynamic_shapes=({0: rows, 1: classes}, {0: rows}),
        also=[labelled(35, 300)],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_is_one_kernel_with_its_neighbours(dtype):
    x, residual, weight, bias = (torch.randn(shape).to(dtype) for shape in [(4, 6, 96), (4, 6, 96), 96, 96])
    check(lambda x, r, w, b: F.gelu(F.layer_norm(x + r, [96], w, b)), x, residual, weight, bias, kernels=1)
    check(lambda x, r, w: F.silu(F.rms_norm(x + r, [96], w)), x, residual, weight, kernels=1)
    check(lambda x, w, b: F.silu(F.group_norm(x, 3, w[:6], b[:6])), x, weight, bias, kernels=1)


@pytest.mark.parametrize("length", [512, 20000])
def test_layer_norm_keeps_its_digits_far_from_zero(length):
    check(lambda x: F.layer_norm(x, [length]), torch.randn(3, length) + 1000)


@pytest.mark.parametrize(("shape", "dim"), [((8, 20000), 1), ((2, 70001), 1), ((1000, 40), 0)])
def test_a_running_mean_that_centres_the_data_is_rounded_only_once(shape, dim):
    def normalize(x):
        return torch.native_layer_norm(x.movedim(dim, -1), [shape[dim]], None, None, 1e-5)[1].squeeze(-1)

    x = torch.randn(shape, device=DEVICE) + 1000
    mean = stepwell.compile(normalize, (x,), engine=ENGINES[-1])(x)
    assert (mean - x.double().mean(dim)).abs().max() <= 0.51 * 2**-14
    check(lambda x: torch.var_mean(x, dim), x)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_for_inference_is_pointwise(memory_format):
    norm = torch.nn.BatchNorm2d(8).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=memory_format)
    check(torch.nn.Sequential(norm, torch.nn.ReLU()), x, kernels=1)


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_training_updates_the_running_statistics(norm):
    def step(x, mean, variance):
        return norm(x, mean, variance, None, None, True, 0.3) + mean.sum()

    check(step, torch.randn(4, 3, 10), torch.randn(3), torch.rand(3))


@pytest.mark.parametrize("value", [1000.1, -1e9])
def test_a_constant_row_has_no_spread(value):
    x = torch.full((2, 768), value, device=DEVICE)
    for result in stepwell.compile(lambda x: (torch.layer_norm(x, [768]), x.std(1)), (x,))(x):
        assert not result.any()
