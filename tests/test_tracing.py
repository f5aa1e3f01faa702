"""What a trace would lose: Python state, calls that leave no node, and checks on sizes below 2."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check, on_device
from stepwell import StepwellError
from torch.export import Dim


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.plains = step, torch.zeros(2, device=DEVICE), [torch.zeros(2, device=DEVICE)]
        self.register_buffer("first", torch.zeros(2, device=DEVICE))
        self.register_buffer("second", torch.ones(2, device=DEVICE))

    def forward(self, x):
        return self.step(self, x)


def add_to_attribute(self, x):
    self.plain = self.plain + x
    return self.plain * 1


def add_to_list(self, x):
    self.plains[0] = self.plains[0] + x
    return self.plains[0] * 1


@pytest.mark.parametrize("step", [add_to_attribute, add_to_list])
def test_state_in_a_plain_attribute_is_refused(step):
    with pytest.raises(StepwellError, match=r"plain attribute 'plains?'; use register_buffer"):
        stepwell.compile(Stateful(step), torch.ones(2, device=DEVICE))


def test_an_attribute_that_is_only_set_gets_a_warning():
    def step(self, x):
        self.plain = x * 2
        return self.plain + 1

    x = torch.ones(2, device=DEVICE)
    with pytest.warns(UserWarning, match="will not set the attribute 'plain'"):
        assert stepwell.compile(Stateful(step), x)(x).tolist() == [3, 3]


def return_old(self, x):
    old, self.first = self.first, self.first + x
    return old


def shift(self, x):
    old = self.second[1:]
    self.first, self.second = self.second + x, self.first * 2
    return old


def add_in_place(self, x):
    old = self.first
    self.first += x
    return old


@pytest.mark.parametrize("step", [return_old, shift, add_in_place])
def test_assigning_to_a_buffer_leaves_its_old_tensor_as_in_eager(step):
    ours, theirs, x = Stateful(step), Stateful(step), torch.ones(2, device=DEVICE)
    compiled = stepwell.compile(ours, x)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_assigning_to_data_is_refused():
    def program(x):
        x.data = x * 2
        return x + 1

    with pytest.raises(StepwellError, match=r"\.data cannot be traced"):
        stepwell.compile(program, torch.ones(2))


def change_contiguous_input(x):
    return x.contiguous().add_(1) * 2, x * 3


def change_contiguous_temporary(x):
    doubled = x * 2
    doubled.contiguous().add_(1)
    return doubled


@pytest.mark.parametrize("program", [change_contiguous_input, change_contiguous_temporary])
def test_contiguous_copies_inputs_of_other_strides(program):
    with pytest.warns(UserWarning, match="strides"):
        check(program, torch.randn(3, 3), also=[(torch.randn(3, 3).t(),)], kernels=1)


def test_contiguous_gives_the_very_tensor():
    def program(x):
        doubled = x * 2
        doubled.contiguous().contiguous().t_()
        return doubled + 1

    check(program, torch.randn(2, 3))


ROWS = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE)
TOO_SHORT = {  # a program on a matrix, and the greatest width that eager refuses
    "reflect": (lambda x: F.pad(x, (1, 1), "reflect"), 1),
    "replicate": (lambda x: F.pad(x, (1, 1), "replicate"), 0),
    "circular": (lambda x: F.pad(x, (2, 1), "circular"), 1),
    "amax": (lambda x: x.amax(1), 0),
    "argmin": (lambda x: x.argmin(1), 0),
    "aminmax": (lambda x: x.aminmax(), 0),
    "norm": (lambda x: x.norm(torch.inf, 1), 0),
    "pool": (lambda x: F.adaptive_max_pool1d(x, 1), 0),
    "interpolate": (lambda x: F.interpolate(x[None], 4), 0),
    "gather": (lambda x: x.gather(0, ROWS[:, :2]), 1),
    "scatter": (lambda x: x.scatter_reduce(0, ROWS[:, :2], x.new_ones(2, 2), "amax", include_self=False), 1),
    "product": (lambda x: x.scatter_reduce(1, ROWS, x.new_full((2, 3), 2), "prod"), 0),
}


@pytest.mark.parametrize("name", TOO_SHORT)
def test_a_dynamic_size_that_is_too_small_is_refused(name):
    program, width = TOO_SHORT[name]
    shortest = [(torch.randn(2, width + 1),)]
    compiled = check(program, torch.randn(2, 9), also=shortest, dynamic_shapes=({1: Dim("width")},))
    with pytest.raises((RuntimeError, IndexError)):
        program(*on_device([torch.randn(2, width)]))
    with pytest.raises(StepwellError, match=r"too short|too small|empty dimension"):
        compiled(*on_device([torch.randn(2, width)]))


def test_a_diagonal_that_was_traced_with_one_element_is_not_read_from_nothing():
    compiled = check(lambda x: x.diag(-1), torch.randn(2, 9), dynamic_shapes=({1: Dim("width")},))
    with pytest.raises(StepwellError, match="too small"):
        compiled(torch.randn(2, 0, device=DEVICE))


def test_an_unused_result_may_have_another_shape_than_was_traced():
    inputs = torch.randn(5, 5).bfloat16(), torch.tensor([0, 1, 2, 3]), torch.tensor([0, 2])
    bags = lambda table, rows, starts: F.embedding_bag(rows, table, starts, mode="sum")  # noqa: E731
    check(bags, *inputs, fallbacks=["aten.embedding_bag.padding_idx"])


def test_the_maximum_of_an_empty_selection_is_refused():
    compiled = check(lambda x: x[x > 0].max(), torch.tensor([1.0, -2.0, 3.0]))
    with pytest.raises(StepwellError, match="no maximum"):
        compiled(-torch.ones(3, device=DEVICE))
