"""One build for many sizes, sizes that depend on data, and control flow."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import check, forcing, on_device
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

ROWS, COLUMNS = Dim("rows"), Dim("columns")


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def test_sizes_down_to_zero():
    def program(x):
        return x.t() * 2, x.sum(0), x.flip(1), torch.cat([x, x + 1]), F.pad(x, (1, 2)), x.repeat(2, 3), x.tril()

    also = matrices((1, 1), (0, 3), (3, 0), (1, 7), (33, 70))
    check(program, torch.randn(4, 5), also=also, dynamic_shapes=({0: ROWS, 1: COLUMNS},))


def test_writes_through_views():
    def program(x):
        x[1:, ::2] *= 2
        x[-1] = x.shape[1]
        y = x + 1
        y.view(-1)[::3].zero_()
        return y, x[:, -2]

    automatic = ({0: Dim.AUTO, 1: Dim.AUTO},)
    check(program, torch.randn(4, 5), also=matrices((3, 3), (9, 40)), dynamic_shapes=automatic)


def test_sizes_that_turn_a_copy_into_a_view_are_noticed_if_it_matters():
    def program(x):
        return x.t().reshape(-1).add_(1)

    shapes = ({0: ROWS, 1: COLUMNS},)
    check(lambda x: program(x * 2), torch.randn(3, 4), also=matrices((1, 5)), dynamic_shapes=shapes)
    compiled = check(program, torch.randn(3, 4), also=matrices((2, 5)), dynamic_shapes=shapes)
    with pytest.raises(stepwell.StepwellError, match="reshape shares memory"):
        compiled(*on_device([torch.randn(1, 5)]))


def test_a_view_aliases_even_where_that_cannot_be_proved():
    def program(x):
        x.unfold(1, 2, 2).view(-1, 4).add_(1)
        return x * 2

    eagerly = ["aten.add_.Tensor", "aten.clone.default", "aten.as_strided.default"]
    check(program, torch.randn(4, 6), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},), fallbacks=eagerly)


def test_indexing_and_rolling():
    def program(x, rows):
        return x[rows], x.roll(3, 1), x.roll(-1), F.pad(x, (2, 1), "replicate"), x.diff(dim=1)

    shapes = ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO})
    also = [(torch.randn(9, 3), torch.tensor([-9, 8])), (torch.randn(2, 40), torch.tensor([1, 0, -1, -2, 0]))]
    check(program, torch.randn(4, 5), torch.tensor([3, -1, 0]), also=also, dynamic_shapes=shapes)


def test_pooling_and_resampling():
    def program(x):
        pools = F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)
        return *pools, F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 4), mode="bilinear")

    shapes = ({2: Dim.AUTO, 3: Dim.AUTO},)
    check(program, torch.randn(2, 2, 8, 9), also=matrices((2, 2, 12, 7)), dynamic_shapes=shapes)


def test_a_number_from_a_tensor_is_an_operand_of_kernels():
    def program(x):
        mean = x.mean().item()
        return (x - mean).masked_fill(x > mean, mean), x.bfloat16() * mean

    check(program, torch.randn(3, 4), also=matrices((3, 4)))


def test_a_float_from_a_tensor_may_be_tested_for_nan():
    def program(x, scale):
        number = scale.item()
        return x + (number != number), x + (abs(number) >= 0)

    check(program, torch.randn(5), torch.tensor(2.0), also=[(torch.randn(5), torch.tensor(torch.nan))])


def test_a_size_from_a_tensor():
    def program(x, count):
        length = count.item()
        torch._check(length >= 0)
        torch._check(length <= 8)
        return x[:length] * 2 + torch.arange(length, device=x.device), x + length

    x = torch.randn(8)
    compiled = check(program, x, torch.tensor(3), also=[(x, torch.tensor(count)) for count in (0, 1, 8)])
    with pytest.raises(stepwell.StepwellError):
        compiled(*on_device([x, torch.tensor(9)]))


def test_both_branches_are_compiled():
    def bump(x):
        y = x.cumsum(1)
        y[0] += 1
        return y.contiguous()

    def program(x):
        return torch.cond(x.sum() > 0, bump, lambda x: (x * 2).contiguous(), (x.t(),)) + 1

    x = torch.rand(4, 5)
    also = [(-x,), (torch.rand(7, 3),)]
    compiled = check(program, x, also=also, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert len(compiled.report.kernels) >= 4


def test_a_loop_is_compiled():
    def program(x, steps):
        start = torch.zeros_like(steps)
        count, y = while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, y * 0.5 + x.t()), (start, x.t() + 1))
        return count, y.mul_(2)

    x = torch.randn(3, 4)
    compiled = check(program, x, torch.tensor(3), also=[(x, torch.tensor(0)), (x, torch.tensor(1))])
    assert len(compiled.report.kernels) >= 4


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_sweeps_over_a_size_that_is_no_polynomial(dim):
    def program(x):
        part = x[::2][1:]
        return part - part.amax(dim, keepdim=True), part.cumsum(dim)

    x, other = (torch.randint(9, shape).permute(2, 1, 0) for shape in ((9, 4, 6), (3, 5, 11)))
    check(program, x, also=[(other,)], dynamic_shapes=([Dim.AUTO] * 3,))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch gives the length a symbol of its own")
@pytest.mark.parametrize(
    ("use", "fallbacks"),
    [
        (lambda x: x.add_(x.clone()), []),
        (lambda x: torch.add(x.clone(), 1, out=x), []),
        (lambda x: x.polygamma_(2), ["aten.polygamma_.default"]),
        (lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,)), []),
    ],
)
def test_a_narrowed_length_may_be_traced_as_a_formula(use, fallbacks):
    def program(x):
        rows = x.nonzero().flatten()[:, None] + 0.5
        return use(rows.narrow(0, 1, 2)), rows  # traced with 3 - min(1, 2 * u0) rows

    check(program, torch.ones(3, 3), also=[(torch.eye(3),)], fallbacks=fallbacks)


def test_a_collection_of_shapes_may_name_a_view():
    x, shapes = torch.randn(3, 6)[1], torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("n")}
    compiled = stepwell.compile(lambda x: x * 2, (x,), dynamic_shapes=shapes)
    assert compiled(torch.ones(9)).tolist() == [2] * 9


def repeated(length):
    """With no columns, it has no memory."""
    return torch.empty_strided((3, length), (1, 0)).fill_(2)


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
@pytest.mark.parametrize(
    "pipeline",
    [forcing("loop", (1, 8)), stepwell.default_pipeline().replace("choose-matmul", "choose-matmul{strategy=fused}")],
    ids=["loop", "fused"],
)
def test_an_empty_row_reads_nothing_that_its_elements_share(pipeline, backend):
    """Such a load does not move along the row, so the mask at the row's end does not cover it."""
    if backend == "cutedsl":
        pytest.importorskip("cutlass")

    def program(x, weight):
        return (x + 1).sum(1) + weight.sum(), (x * 2 @ weight).relu(), x.cumsum(1)

    inputs, empty = ((repeated(length), torch.ones(length, 4)) for length in (5, 0))
    check(
        program, *inputs, also=[empty], dynamic_shapes=({1: COLUMNS}, {0: COLUMNS}), pipeline=pipeline, backend=backend
    )


def test_a_sorted_scatter_of_no_writes_reads_no_first_or_last_key():
    def program(x):
        kept = x[x > 3].cumsum(0)
        return kept.scatter_reduce(0, kept % kept.shape[0], x, "prod")

    check(program, torch.tensor([4]), also=[(torch.tensor([0]),)], deterministic=True)


def test_an_index_is_not_checked_in_lanes_that_did_not_load_it():
    """The last column's indices do not vary along the row, but are loaded only for that column."""

    def program(x, at):
        taken = x.index_select(1, at)
        taken[:, -1] -= taken[:, 0]
        return taken

    inputs = [(torch.randn(13, 5), torch.randint(5, (count,))) for count in (40, 1)]
    check(program, *inputs[0], also=inputs[1:], dynamic_shapes=(None, {0: Dim("count", min=0, max=99)}))


def test_arithmetic_on_a_dynamic_integer_may_pass_64_bits():
    def program(x, seed):
        return x + (seed * 6364136223846793005 + 1) % 1000, x + seed * seed // 2**40

    x = torch.zeros(3, dtype=torch.int64)
    check(program, x, 7, also=[(x, 2**33 + 5)], dynamic_shapes=(None, torch.export.Dim.DYNAMIC))


def test_a_dynamic_size_may_be_an_ops_number():
    def program(x, at):
        count = x.shape[0]
        falling = torch.arange(count, 0, -1, device=x.device)
        return falling, x.scatter(0, at, count), x.index_fill(0, at, count), torch.histc(x * 4, 5, 0, count)

    at, sizes = torch.tensor([1]), ({0: torch.export.Dim.DYNAMIC}, None)
    check(
        program, torch.rand(9), at, also=[(torch.rand(5), at)], dynamic_shapes=sizes, fallbacks=["aten.histc.default"]
    )


def test_a_dynamic_size_may_start_a_range_with_a_float_step():
    def falling(x):
        return torch.arange(x.shape[0], 0, -1.0, dtype=torch.long, device=x.device)

    # PyTorch 2.16 traces the length as a quotient of floats. The IR's sizes are integer arithmetic, so eager finds it.
    traced = make_fx(falling, tracing_mode="symbolic")(torch.rand(9)).print_readable(print_output=False)
    fallbacks = ["aten.arange.start_step"] if "FloatTrueDiv" in traced else []
    check(falling, torch.rand(9), also=[(torch.rand(5),)], dynamic_shapes=({0: Dim.DYNAMIC},), fallbacks=fallbacks)
