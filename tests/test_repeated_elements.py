"""Writes to tensors whose elements share memory: a write to one element shows in all of its repeats."""

import pytest
import stepwell
import torch
from harness import DEVICE, ENGINES, on_device
from torch.export import Dim
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")

REPEATING = {  # 3 × 4 views of a vector
    "rows": lambda x: x[:4].expand(3, 4),
    "columns": lambda x: x[:3, None].expand(3, 4),
    "everything": lambda x: x[2].expand(3, 4),
    "windows": lambda x: x[:6].unfold(0, 4, 1),
}
WRITES = {  # `one` is a tensor, so the views that it picks are taken at run time
    "a row from data": lambda view, one: view.select(0, one.item()).fill_(-1),
    "a column from data": lambda view, one: view.select(1, one.item()).zero_(),
    "an element from data": lambda view, one: view.select(0, one.item())[1].add_(100),
    "fill": lambda view, one: view.fill_(-1),
    "masked_fill": lambda view, one: view.masked_fill_(torch.arange(12, device=DEVICE).view(3, 4) == 5, -1),
    "index_fill": lambda view, one: view.index_fill_(0, one[None], -1),
    "index_put": lambda view, one: view.index_put_((one[None], one[None]), view.new_full((1,), -1)),
}


def inputs(length=8):
    return on_device([torch.arange(1.0, length + 1), torch.tensor(1)])


def writing(view, write):
    def program(x, one):
        WRITES[write](REPEATING[view](x), one)
        return x * 2

    return program


@pytest.mark.parametrize("view", REPEATING)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_memory(view, write):
    program = writing(view, write)
    for engine in ENGINES:
        ours, theirs = inputs(), inputs()
        compiled = stepwell.compile(program, tuple(inputs()), engine=engine)
        assert_close((compiled(*ours), ours), (program(*theirs), theirs))


@pytest.mark.parametrize("view", ["rows", "windows"])
@pytest.mark.parametrize("write", ["an element from data", "masked_fill"])
def test_an_input_may_repeat(view, write):
    def repeated():
        x, one = inputs()
        return x, (REPEATING[view](x), one)

    (ours, given), (theirs, eagers) = repeated(), repeated()
    compiled = stepwell.compile(lambda view, one: WRITES[write](view, one) + 0, repeated()[1])
    assert_close((compiled(*given), ours), (WRITES[write](*eagers), theirs))


def test_a_write_at_dynamic_sizes():
    def program(x, one):
        return x.select(0, one.item()).expand_as(x).select(0, -one.item()).neg_()

    compiled = stepwell.compile(program, tuple(inputs()), dynamic_shapes=({0: Dim("length")}, None))
    x, one = inputs(3)
    assert compiled(x, one) == -2 and x.tolist() == [1, -2, 3]


def test_a_write_that_eager_refuses_is_refused():
    compiled = stepwell.compile(lambda x, one: REPEATING["rows"](x).add_(1) + 0, tuple(inputs()))
    with pytest.raises(stepwell.StepwellError, match="single memory location"):
        compiled(*inputs())


def test_dynamic_steps_are_not_taken_for_repeats():
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    compiled = stepwell.compile(lambda x: x[:, ::2].add_(1), (torch.ones(5, 8, device=DEVICE),), dynamic_shapes=shapes)
    assert not compiled.report.fallbacks


def test_a_scatter_through_a_repeating_window_is_refused_as_in_eager():
    given = on_device([torch.ones(4), torch.arange(8.0).view(2, 4)])
    with pytest.raises(stepwell.StepwellError, match="single memory location"):  # by export, or else by the call
        stepwell.compile(lambda x, rows: torch.as_strided_scatter(x + 1, rows, (2, 4), (0, 1)), tuple(given))(*given)
