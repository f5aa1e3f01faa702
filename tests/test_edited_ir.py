"""A slip in IR that was edited by hand is an error, not a kernel that reads beyond its tensors."""

import pytest
import stepwell
import torch
from harness import ENGINES, on_device
from stepwell.dialects.text import parse_module, print_module


def program(x, weight, rows):
    return (x * weight).cumsum(1)[rows].flip(0)


def inputs():
    return on_device([torch.randn(5, 7), torch.randn(7), torch.tensor([1, 0, 2])])


def edited(old, new, pipeline=None):
    module = stepwell.import_program(program, inputs())
    text = print_module(stepwell.run_passes(module, pipeline) if pipeline else module)
    assert old in text
    return parse_module(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 - d0", "3 - d0", "reaches 3"),
        ("2 - d0", "1 - d0", "reaches -1"),
        ("[g0, d1]", "[g0, d1 + 1]", "reaches 7"),
        ("2 - d0", "floordiv(d0, 0)", "divides by zero"),
    ],
)
def test_an_index_that_strays(old, new, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        edited(old, new, "decompose")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(%mul, 1)", "(%mul, 5)", "cumsum"),
        ("(%mul, 1)", "(%mul)", "cumsum"),
        ("(%x, %weight)", "(%x, %rows)", "aten.mul"),
        ("(%index, [0])", "(%x, [0])", r"expected a tensor of shape \[3, 7\]"),
    ],
)
def test_a_call_that_does_not_fit_its_arguments(old, new, message, engine):
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.compile(edited(old, new), engine=engine)(*inputs())
