"""Where tracing assumes more of a size than holds, a call is either right or refused."""

from types import FunctionType

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check, on_device
from test_dynamic import COLUMNS, ROWS, matrices
from torch._higher_order_ops import while_loop
from torch.export import Dim

TRACED_AS_ONE = {
    "pointwise": lambda x: x[:, ::8] - x,
    "offset": lambda x: x - x[:, ::3][:, 1:],
    "pooled": lambda x: F.avg_pool1d(x, 4) * x,
    "expanded": lambda x: x[:, ::8].expand(2, 5) * 2,
    "copied": lambda x: x.copy_(x[:, ::8] * 2),
    "selected": lambda x: torch.where(x[:, ::8] > 0, x, x[:, ::8]),
    "squeezed": lambda x: x[:, ::8].squeeze(1) * 2,
}


@pytest.mark.parametrize("program", TRACED_AS_ONE.values(), ids=TRACED_AS_ONE)
def test_a_derived_size_that_was_traced_as_one_broadcasts(program):
    compiled = check(program, torch.randn(2, 6), also=matrices((2, 5)), dynamic_shapes=({1: Dim.AUTO},))
    with pytest.raises(stepwell.StepwellError):
        compiled(*on_device([torch.randn(2, 20)]))


@pytest.mark.parametrize("program", [lambda x: x[::8] - x, lambda x: x[::3][1:] - x, lambda x: x[::8].squeeze(0) * x])
def test_a_derived_size_that_was_traced_as_less_than_two_broadcasts(program):
    check(program, torch.randn(6), also=matrices(5), dynamic_shapes=({0: Dim.AUTO},))


INDICES = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE)
TOO_SHORT = {  # a program on a matrix, and the greatest width that eager refuses
    "reflect": (lambda x: F.pad(x, (1, 1), "reflect"), 1),
    "replicate": (lambda x: F.pad(x, (1, 1), "replicate"), 0),
    "cropping": (lambda x: F.pad(x, (-2, 2)), 1),
    "circular": (lambda x: F.pad(x, (2, 1), "circular"), 1),
    "amax": (lambda x: x.amax(1), 0),
    "argmin": (lambda x: x.argmin(1), 0),
    "aminmax": (lambda x: x.aminmax(), 0),
    "norm": (lambda x: x.norm(torch.inf, 1), 0),
    "pool": (lambda x: F.adaptive_max_pool1d(x, 1), 0),
    "interpolate": (lambda x: F.interpolate(x[None], 4), 0),
    "gather": (lambda x: x.gather(0, INDICES[:, :2]), 1),
    "scatter": (lambda x: x.scatter_reduce(0, INDICES[:, :2], x.new_ones(2, 2), "amax", include_self=False), 1),
    "product": (lambda x: x.scatter_reduce(1, INDICES, x.new_full((2, 3), 2), "prod"), 0),
}


@pytest.mark.parametrize("name", TOO_SHORT)
def test_a_dynamic_size_that_is_too_small_is_refused(name):
    program, width = TOO_SHORT[name]
    shortest = [(torch.randn(2, width + 1),)]
    compiled = check(program, torch.randn(2, 9), also=shortest, dynamic_shapes=({1: Dim("width")},))
    with pytest.raises((RuntimeError, IndexError)):
        program(*on_device([torch.randn(2, width)]))
    with pytest.raises(stepwell.StepwellError, match=r"too short|too small|empty dimension"):
        compiled(*on_device([torch.randn(2, width)]))


DIVIDING = {
    "an operand": (lambda x, y: x * (30 // y.size(0)), "divides by a size that is 0"),
    "a remainder": (lambda x, y: x * (x.size(0) % y.size(0)), "divides by a size that is 0"),
    "an index in a kernel": (lambda x, y: x.roll(30 // y.size(0)), "divides by a size that is 0"),
    "a returned number": (lambda x, y: (x + 1, x.size(0) // y.size(0)), "divides by a size that is 0"),
    "a step": (
        lambda x, y: torch.arange(0, 99, y.size(0), device=x.device).sum(),
        "traced for other|traced assuming",
    ),
}


@pytest.mark.parametrize("name", DIVIDING)
def test_a_division_by_a_size_of_zero_is_refused(name):
    program, message = DIVIDING[name]
    also, shapes = [(torch.randn(13), torch.randn(5))], ({0: ROWS}, {0: Dim("divisor", max=16)})
    compiled = check(program, torch.randn(12), torch.randn(4), also=also, dynamic_shapes=shapes)
    empty = on_device([torch.randn(12), torch.randn(0)])
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        program(*empty)
    with pytest.raises(stepwell.StepwellError, match=message):
        compiled(*empty)


def test_a_guard_that_would_divide_by_zero_does_not_hold():
    def program(x, y):
        return (y[:, None] * x).reshape(x.size(0), y.size(0)) + 1

    compiled = check(program, torch.randn(12), torch.randn(4), dynamic_shapes=({0: ROWS}, {0: COLUMNS}))
    with pytest.raises(stepwell.StepwellError, match="traced assuming"):
        compiled(*on_device([torch.randn(0), torch.randn(4)]))


def test_a_divisor_that_cannot_be_zero_is_not_guarded():
    shapes = {0: ROWS}, {0: Dim("columns", min=1)}
    compiled = check(DIVIDING["an operand"][0], torch.randn(12), torch.randn(4), dynamic_shapes=shapes)
    assert "divides by" not in compiled.compiled.host_source


SLICING = {  # a program, and the greatest length of `y` at which its traced result is not eager's
    "an end from the end": (lambda x, y: x[: -y.size(0)] + 1, 0),
    "a step": (lambda x, y: x[1 : -y.size(0) : 2] + 1, 0),
    "only its length": (lambda x, y: x + x[: -y.size(0)].size(0), 0),
    "a write": (lambda x, y: x[: -y.size(0)].zero_(), 0),
    "an end past the end": (lambda x, y: x[: 20 * y.size(0)] + 1, 0),
    "an empty copy": (lambda x, y: torch.slice_copy(y[:, None][:, :0], 0, 0, 2), 1),
}


@pytest.mark.parametrize("name", SLICING)
def test_a_slice_whose_traced_length_is_not_eagers_is_refused(name):
    program, length = SLICING[name]
    also, shapes = [(torch.randn(20), torch.randn(length + 1))], (None, {0: Dim("length", max=8)})
    compiled = check(program, torch.randn(20), torch.randn(4), also=also, dynamic_shapes=shapes)
    with pytest.raises(stepwell.StepwellError, match="traced for other"):
        compiled(*on_device([torch.randn(20), torch.randn(length)]))


TESTING = {  # a number from a size, and the greatest size at which tracing has it wrong
    "max": (lambda n: max(n, 1), 0),
    "max of a list": (lambda n: max([1, n]), 0),
    "abs": (lambda n: abs(1 - n), 0),
    "a comparison": (lambda n: n > 0, 0),
    "a comparison as an integer": (lambda n: int(n > 1), 1),
    "a comparison in a product": (lambda n: (n > 1) * 0.5, 1),
    "a comparison in a difference": (lambda n: 1 - (n == 1), 1),
    "joined comparisons": (lambda n: sum([(n > 1) & (n >= 0), torch.sym_not(n == 1) | (n < 0)]), 1),
    "a check": (lambda n: torch._check(n >= 2) or 3, 1),
    "a branch": (lambda n: 5 if n == 1 else 7, 1),
    "truth": (lambda n: n or 9, 0),
    "floats": (lambda n: 5 if n / 2 > 0.7 else 7, 1),
    "a conversion": (lambda n: int(min(n, 2)), 1),
    "a count of steps": (lambda n: sum(range(min(n, 2))), 1),
    "an index into a list": (lambda n: [5, 6, 7][min(n, 2)], 1),
    "a conversion of a float": (lambda n: float(min(n, 2) / 4), 1),
    "a count of pieces": (lambda n: len(torch.ones(min(n, 2)).unbind()), 1),
    "an argument that is never traced": (lambda n: torch.ones(4, 4).diagonal(min(n, 2)).numel(), 1),
}


@pytest.mark.parametrize("name", TESTING)
def test_a_size_that_would_answer_a_test_otherwise_is_refused(name):
    number, size = TESTING[name]
    compiled = check(
        lambda x: x.sum() + number(x.size(0)), torch.randn(6), also=matrices(size + 1), dynamic_shapes=({0: ROWS},)
    )
    with pytest.raises(stepwell.StepwellError, match="tests a size"):
        compiled(*on_device([torch.randn(size)]))


def test_a_size_of_at_most_two_is_not_taken_to_be_two():
    compiled = check(lambda x: x * len(x), torch.randn(2), dynamic_shapes=({0: Dim("rows", max=2)},))
    with pytest.raises(stepwell.StepwellError, match="needs its value"):
        compiled(*on_device([torch.randn(1)]))


@pytest.mark.parametrize("name", ["abs", "a comparison"])
def test_arithmetic_that_an_export_has_simplified_is_guarded(name):
    module = torch.nn.Module()
    module.forward = lambda x: x.sum() + TESTING[name][0](x.size(0))
    compiled = stepwell.compile(torch.export.export(module, (torch.ones(6),), dynamic_shapes=({0: ROWS},)))
    assert compiled(torch.ones(1)) == module(torch.ones(1))
    with pytest.raises(stepwell.StepwellError, match="tests a size"):
        compiled(torch.ones(0))


def test_a_test_that_is_left_to_run_time_is_not_guarded():
    def program(x):
        return torch.cond(x.size(0) == 1, lambda x: x + 1, lambda x: x - 1, (x,)), x + min(x.size(0), 2)

    check(program, torch.randn(6), also=matrices(0, 1), dynamic_shapes=({0: ROWS},))


def test_a_size_may_be_compared_with_data_or_a_float():
    def program(x, count):
        length, size = count.item(), x.size(0)
        torch._check(length >= 0)
        torch._check(length <= size)
        return x[:length] * 2, x + min(length, size), x / max(size, 1.0), x + (size < torch.inf)

    also = [(torch.randn(size), torch.tensor(size)) for size in (0, 1)]
    check(program, torch.randn(6), torch.tensor(3), also=also, dynamic_shapes=({0: ROWS}, None))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch exports such a check as a call of Python")
def test_a_check_of_a_boolean_from_a_tensor_stays():
    def program(x):
        is_positive = (x.sum() > 0).item()
        torch._check(is_positive)
        return x + is_positive

    compiled = check(program, torch.ones(3))
    with pytest.raises(stepwell.StepwellError, match="not what the program checks for"):
        compiled(*on_device([-torch.ones(3)]))


def test_an_empty_input_may_have_a_branch_of_its_own():
    def program(x):
        return torch.cond(torch.full((), x.size(0)) > 0, lambda x: x.mean(), lambda x: x.sum(), (x,))

    check(program, torch.randn(6), also=matrices(0, 1), dynamic_shapes=({0: ROWS},))


def _mean_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sum() / max(x.size(0), 1), lambda x: x.sum() / min(x.size(0), 3), (x,))


def _count_in_a_loop(x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda count: count < max(x.size(0), 1), lambda count: (count + 1,), (start,))[0]


@pytest.mark.parametrize(("program", "right"), [(_mean_in_a_branch, [1, -7 / 3]), (_count_in_a_loop, [7, 7])])
@pytest.mark.parametrize("shapes", [None, ({0: Dim.AUTO},)])
def test_max_of_a_size_in_a_body_is_not_traced_as_min(program, right, shapes):
    (x,) = on_device([torch.ones(7)])
    compiled = stepwell.compile(program, (x,), dynamic_shapes=shapes)
    assert [compiled(x).item(), compiled(-x).item()] == pytest.approx(right)


@pytest.mark.parametrize(
    ("program", "advice"), [(lambda x: x[-4:] + 1, "use Dim.AUTO"), (lambda x: x[: int(x.sum().long())], r"i\.item")]
)
def test_a_size_that_export_refuses_gets_advice(program, advice):
    with pytest.raises(stepwell.StepwellError, match=advice):
        stepwell.compile(program, (torch.ones(7),), dynamic_shapes=({0: ROWS},))


def test_a_librarys_shortcut_for_a_batch_of_one_is_not_guarded():
    def library(x):
        return x * 2 if x.size(0) == 1 else x + x

    installed = FunctionType(library.__code__, {"__name__": "numpy"})
    check(lambda x: installed(x), torch.randn(6), also=matrices(1), dynamic_shapes=({0: ROWS},))


TAKEN_AS_THREE = {  # a vector that has three elements for a count of 3, and one for a count of 1
    "a slice": lambda x, count: x[: count.item()],
    "a slice from the end": lambda x, count: x[: count.item() - 9],
    "a range of floats": lambda x, count: torch.arange(0, count.item(), 1.0, device=x.device),
}


@pytest.mark.parametrize("name", TAKEN_AS_THREE)
@pytest.mark.parametrize("count", [1, 5])
def test_a_length_from_data_that_tracing_took_to_be_anothers_is_checked(name, count):
    def program(x, y, count):
        return TAKEN_AS_THREE[name](x, count) + y

    x, y, three, other = on_device([torch.randn(9), torch.randn(3), torch.tensor(3), torch.tensor(count)])
    compiled = stepwell.compile(program, (x, y, three))
    assert torch.equal(compiled(x, y, three), program(x, y, three))
    with pytest.raises(stepwell.StepwellError, match=r"depends on data is not|too small"):
        compiled(x, y, other)


OVERWRITING = {
    "slice": lambda square, part: square[0].slice_scatter(part),
    "select": lambda square, part: square.select_scatter(part, 0, 1),
    "diagonal": lambda square, part: F.pad(square, (1, 0)).diagonal_scatter(part, 1),
}


@pytest.mark.parametrize("name", OVERWRITING)
def test_a_part_from_data_must_fit_the_view_that_it_overwrites(name):
    def program(square, x, count):
        return OVERWRITING[name](square, x[: count.item()])

    if name == "diagonal" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot export it")
    square, x, three, five = on_device([torch.randn(3, 3), torch.randn(9), torch.tensor(3), torch.tensor(5)])
    compiled = stepwell.compile(program, (square, x, three))
    assert torch.equal(compiled(square, x, three), program(square, x, three))
    with pytest.raises(stepwell.StepwellError, match=r"depends on data is not|too small"):
        compiled(square, x, five)


def _put(x, index, values):
    return x.index_put(index, values.to(x.dtype))


def _counting(x):
    return torch.arange(x.size(0), device=x.device)


AGREEING = {  # programs that tracing accepts for any two lengths
    "two indices": lambda a, b: _put(a.new_zeros(9, 9), (_counting(a), _counting(b)), a.new_ones(())),
    "an index and values": lambda a, b: _put(a.new_zeros(9), (_counting(a),), b),
    "a mask": lambda a, b: _put(b, (_counting(a) < 2,), a.new_ones(2)),
    "a slice": lambda a, b: b.slice_scatter(a),
    "a row": lambda a, b: b[None].select_scatter(a, 0, 0),
    "an embedding's gradient": lambda a, b: torch.ops.aten.embedding_dense_backward(
        b[:, None], _counting(a), 9, -1, False
    ),
}


@pytest.mark.parametrize("name", AGREEING)
@pytest.mark.parametrize(("sizes", "shorter"), [((Dim("a", max=9), Dim("b", max=9)), 1), ((Dim.AUTO, Dim.AUTO), 2)])
def test_sizes_that_tracing_does_not_compare_are_held_equal(name, sizes, shorter):
    also, shapes = [(torch.randn(5), torch.randn(5))], tuple({0: size} for size in sizes)
    compiled = check(AGREEING[name], torch.randn(3), torch.randn(3), also=also, dynamic_shapes=shapes)
    with pytest.raises(stepwell.StepwellError, match=r"traced for|too small"):
        compiled(*on_device([torch.randn(shorter), torch.randn(4)]))


@pytest.mark.parametrize("op", ["upsample_nearest2d", "upsample_bilinear2d"])
def test_a_scale_factor_that_eager_ignores_at_one_size_is_refused_there(op):
    def program(x):
        return getattr(torch.ops.aten, op)(x, [4, 4], *[False] * ("linear" in op), 1.5, 1.5)

    compiled = check(program, torch.randn(1, 1, 3, 3), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    with pytest.raises(stepwell.StepwellError, match="disagree on this scale factor"):
        compiled(*on_device([torch.randn(1, 1, 4, 4)]))


def test_a_batch_of_one_leaves_the_running_statistics_alone():
    def program(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    statistics = on_device([torch.zeros(3), torch.ones(3)])
    compiled = stepwell.compile(
        program, (*on_device([torch.randn(5, 3)]), *statistics), dynamic_shapes=({0: ROWS}, None, None)
    )
    with pytest.raises(stepwell.StepwellError, match="batch_norm was traced for other sizes"):
        compiled(*on_device([torch.randn(1, 3)]), *statistics)
    assert [each.tolist() for each in statistics] == [[0] * 3, [1] * 3]


def test_a_diagonal_that_was_traced_with_one_element_is_not_read_from_nothing():
    compiled = check(lambda x: x.diag(-1), torch.randn(2, 9), dynamic_shapes=({1: Dim("width")},))
    with pytest.raises(stepwell.StepwellError, match="too small"):
        compiled(torch.randn(2, 0, device=DEVICE))


def test_the_maximum_of_an_empty_selection_is_refused():
    compiled = check(lambda x: x[x > 0].max(), torch.tensor([1.0, -2.0, 3.0]))
    with pytest.raises(stepwell.StepwellError, match="no maximum"):
        compiled(-torch.ones(3, device=DEVICE))


def test_a_traced_size_that_would_be_negative_is_refused():
    """With 2 rows as its example and its most, tracing has no need to guard the size of the difference."""
    compiled = stepwell.compile(lambda x: x.diff(dim=0), (torch.ones(2, 3),), dynamic_shapes=({0: Dim("n", max=2)},))
    assert compiled(torch.ones(1, 3)).shape == (0, 3)
    with pytest.raises(stepwell.StepwellError, match="diff was traced for other sizes"):
        compiled(torch.ones(0, 3))


@pytest.mark.parametrize("cut", [lambda x: x.chunk(2), lambda x: x.split(1)], ids=["chunk", "split"])
def test_a_size_that_gives_fewer_pieces_than_were_traced_is_refused(cut):
    module = torch.nn.Module()
    module.forward = lambda x: cut(x)[-1] + 1
    inputs, shapes = (torch.ones(2),), ({0: Dim("n", max=2)},)
    refusals = {
        "needs its value": stepwell.compile(module, inputs, dynamic_shapes=shapes),
        "traced for other sizes": stepwell.compile(torch.export.export(module, inputs, dynamic_shapes=shapes)),
    }
    for message, compiled in refusals.items():
        assert compiled(torch.arange(2.0)).tolist() == [2]
        with pytest.raises(stepwell.StepwellError, match=message):
            compiled(torch.ones(1))
