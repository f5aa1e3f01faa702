"""`stepwell.associative_scan`, and PyTorch's own in both of its modes."""

import pytest
import stepwell
import torch
from harness import DEVICE, check, forcing, on_device
from stepwell import StepwellError, associative_scan
from torch._higher_order_ops.associative_scan import associative_scan as pytorch_scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

SPLIT = forcing("split", (1, 32), warps=1, window=4)
both_ways = pytest.mark.parametrize("reverse", [False, True])


def affine(earlier, later):
    """Composes the maps h -> gate * h + token. It does not commute, and on integers it is exact."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def gates_and_tokens(*shape):
    return torch.randint(-3, 4, shape) | 1, torch.randint(-(2**40), 2**40, shape)


def step_by_step(combine, xs, dim, reverse=False):
    steps, states = range(tree_leaves(xs)[0].shape[dim]), []
    for step in reversed(steps) if reverse else steps:
        item = tree_map(lambda x, step=step: x.select(dim, step), xs)
        states.append(combine(states[-1], item) if states else item)
    return tree_map(lambda *parts: torch.stack(parts, dim), *(states[::-1] if reverse else states))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_ways
@pytest.mark.parametrize(("shape", "dim"), [((1,), 0), ((2, 3), 0), ((3, 129), -1), ((2, 18, 3), 1)])
def test_eager_keeps_operand_order(shape, dim, reverse):
    xs = tuple(on_device(gates_and_tokens(*shape)))
    assert_same(associative_scan(affine, xs, dim, reverse), step_by_step(affine, xs, dim, reverse))


def test_eager_has_gradients():
    xs = tuple(torch.rand(2, 7, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda *xs: associative_scan(affine, xs, 1), xs)


@both_ways
@pytest.mark.parametrize("pipeline", [None, SPLIT], ids=["block", "split"])
@pytest.mark.parametrize("dim", [0, 1])
def test_one_kernel(dim, pipeline, reverse):
    xs = gates_and_tokens(*((129, 3), (3, 129))[dim])
    check(lambda a, b: associative_scan(affine, (a, b), dim, reverse), *xs, pipeline=pipeline, kernels=1)


@pytest.mark.parametrize("pipeline", [None, SPLIT], ids=["block", "split"])
def test_tree_of_mixed_dtypes(pipeline):
    def segmented(earlier, later):
        (count, total), (more, extra) = earlier["sums"], later["sums"]
        sums = [torch.where(later["starts"], more, count + more), torch.where(later["starts"], extra, total + extra)]
        return {
            "peak": earlier["peak"].maximum(later["peak"]),
            "sums": sums,
            "starts": earlier["starts"] | later["starts"],
        }

    def program(starts, counts, values, peaks):
        return associative_scan(segmented, {"starts": starts, "sums": [counts, values], "peak": peaks}, 1)

    shape = (2, 150)
    starts, counts, values = torch.rand(shape) < 0.1, torch.randint(2**50, shape), torch.randn(shape).double()
    peaks = torch.randn(shape).bfloat16()
    check(program, starts, counts, values, peaks, pipeline=pipeline, kernels=1)
    expected = step_by_step(segmented, {"peak": peaks, "sums": [counts, values], "starts": starts}, 1)
    torch.testing.assert_close(program(starts, counts, values, peaks), expected)


def test_combine_that_returns_an_operand():
    check(lambda x: associative_scan(lambda earlier, later: earlier, x, 0), torch.randn(9, 2), kernels=1)


class SaturatingSum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.limit = torch.nn.Parameter(torch.tensor([40.0, 90.0, 1000.0]))

    def forward(self, x, scale):
        doubled = scale * 2
        return associative_scan(lambda a, b: (a + b).minimum(self.limit * doubled), x, 0)


@pytest.mark.parametrize("pipeline", [None, SPLIT], ids=["block", "split"])
def test_captured_tensors(pipeline):
    x, also = torch.randint(5, (100, 3)).float(), torch.tensor(0.25)
    compiled = check(SaturatingSum(), x, torch.tensor(0.5), also=[(x, also)], pipeline=pipeline, kernels=1)
    assert compiled(*on_device([x, also]))[-1].tolist() == [20, 45, x[:, 2].sum()]


def test_captured_constant():
    (modulus,) = on_device([torch.tensor([7, 11])])
    check(lambda x: associative_scan(lambda a, b: (a + b) % modulus, x, 0), torch.randint(7, (50, 2)), kernels=1)


@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 5)])
def test_degenerate_shapes(shape):
    check(lambda a, b: associative_scan(affine, (a, b), 1, reverse=True), *gates_and_tokens(*shape))


@both_ways
def test_dynamic_sizes(reverse):
    sizes = {0: Dim("rows"), 1: Dim("length")}
    also = [gates_and_tokens(*shape) for shape in [(2, 0), (1, 1), (2, 300)]]
    check(
        lambda a, b: associative_scan(affine, (a, b), 1, reverse),
        *gates_and_tokens(3, 40),
        also=also,
        dynamic_shapes=(sizes, sizes),
    )


@pytest.mark.parametrize("strict", [False, True])
def test_exports_as_one_op_and_survives_a_file(tmp_path, strict):
    model, inputs = SaturatingSum(), (torch.randint(5, (100, 3)).float(), torch.tensor(0.5))
    with torch.set_grad_enabled(not strict):  # PyTorch's op has no gradient for a captured tensor, and Dynamo asks
        exported = torch.export.export(model, inputs, strict=strict)
    assert [str(node.target) for node in exported.graph.nodes].count("associative_scan") == 1
    torch.export.save(exported, tmp_path / "scan.pt2")
    compiled = stepwell.compile(tmp_path / "scan.pt2", strict=True)
    assert len(compiled.report.kernels) == 1
    assert_same(compiled(*on_device(inputs)).cpu(), model(*inputs).detach())


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_combine_that_is_not_pointwise_is_a_named_fallback(mode):
    def compose(earlier, later):  # of permutations; on a stack of slices it would gather along the wrong dimension
        return earlier.gather(0, later)

    def program(x):
        return associative_scan(compose, x, 0, combine_mode=mode)

    x = torch.rand(11, 5).argsort()
    assert_same(program(x), step_by_step(compose, x, 0))
    compiled = stepwell.compile(program, on_device([x]))
    assert "higher_order.associative_scan" in compiled.report.fallbacks
    assert_same(compiled(x.to(DEVICE)).cpu(), program(x))
    with pytest.raises(StepwellError, match="associative_scan has no lowering"):
        stepwell.compile(program, (x,), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: associative_scan(None, x, 0), "must be a function"),
        (lambda x: associative_scan(torch.add, x, 2), "dim 2 is out of range"),
        (lambda x: associative_scan(torch.add, x, 0.0), "must be an int"),
        (lambda x: associative_scan(torch.add, x, 0, combine_mode="fast"), "not 'fast'"),
        (lambda x: associative_scan(torch.add, (), 0), "one or more dense tensors"),
        (lambda x: associative_scan(affine, (x, x[1:]), 0), "differ in length"),
        (lambda x: associative_scan(lambda a, b: a[0] + b[0], (x, x), 0), "nested as xs is"),
        (lambda x: associative_scan(lambda a, b: 1, x, 0), "must return 1 tensor"),
        (lambda x: associative_scan(torch.lt, x, 0), "keep each dtype and shape"),
        (lambda x: associative_scan(lambda a, b: (a + b).sum(), x, 0), "keep each dtype and shape"),
    ],
)
def test_misuse_is_named_eagerly_and_when_compiling(call, message):
    for run in (call, lambda x: stepwell.compile(call, (x,))):
        with pytest.raises(StepwellError, match=message):
            run(torch.ones(4, 3))


@both_ways
def test_pytorchs_generic_mode(reverse):
    def program(a, b):
        return pytorch_scan(affine, (a, b), 1, reverse, combine_mode="generic")[1]

    xs = on_device(gates_and_tokens(2, 5))
    assert_same(stepwell.compile(program, xs)(*xs), step_by_step(affine, tuple(xs), 1, reverse)[1])


def test_vmap_keeps_weights_live():
    class Batched(torch.nn.Linear):
        def forward(self, x):
            return torch.vmap(lambda row: row * self.bias)(x)

    model, (x,) = Batched(3, 3, device=DEVICE), on_device([torch.randn(4, 3)])
    compiled = check(model, x)
    model.bias.data.fill_(2)
    assert_same(compiled(x), x * 2)


@both_ways
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="PyTorch's pointwise mode takes only CUDA tensors")
def test_pytorchs_pointwise_mode_is_one_kernel(reverse):
    def program(a, b):
        return pytorch_scan(affine, (a, b), 1, reverse, combine_mode="pointwise")[1]

    xs = tuple(on_device(gates_and_tokens(3, 129)))
    with FakeTensorMode():
        examples = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in xs]
    compiled = stepwell.compile(stepwell.import_program(program, examples), strict=True)
    assert len(compiled.report.kernels) == 1
    assert_same(compiled(*xs), step_by_step(affine, xs, 1, reverse)[1])


def test_a_table_lookup_is_told_how_to_index():
    table, states = torch.randint(3, (3, 3)), torch.randint(3, (8,))
    with pytest.raises(stepwell.StepwellError, match=r"index by `i\[None\]`"):
        stepwell.compile(lambda x, t: stepwell.associative_scan(lambda p, q: t[p, q], x, 0), (states, table))
