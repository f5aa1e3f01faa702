"""What a trace would lose: Python state, and calls that leave no node."""

import warnings

import pytest
import stepwell
import torch
from harness import DEVICE, check
from stepwell import StepwellError
from torch.nn.attention.flex_attention import flex_attention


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


def test_a_changed_input_is_returned_as_itself_beside_a_vmap():
    check(lambda x, y: (x.add_(torch.vmap(torch.sin)(y)), y * 2), torch.randn(4, 3), torch.randn(4, 3))


def test_an_export_that_leaves_torch_function_off_spoils_nothing():
    """As one can that fails inside Dynamo, whether it is ours or the user's own."""
    switch = torch._C.DisableTorchFunction()

    def fail(x):
        switch.__enter__()
        raise ValueError("inside Dynamo")

    with pytest.raises(StepwellError, match="export failed"):
        stepwell.compile(fail, (torch.ones(2),))
    assert torch._C._is_torch_function_enabled()
    with torch._C.DisableTorchFunction():
        assert "contiguous" in str(stepwell.import_program(lambda x: x.contiguous() + 1, (torch.ones(2),)))


def test_attention_that_repeats_an_operand_is_traced_after_one_that_captures_a_tensor():
    def biased(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, m, n: score + bias[m])

    def shared(q, k):
        return flex_attention(q, k, k, lambda score, b, h, m, n: score + 1)

    torch.compiler.reset()
    q, k, v = (torch.randn(1, 1, 16, 16) for _ in range(3))
    stepwell.import_program(biased, (q, k, v, torch.ones(16)))
    assert "flex_attention" in str(stepwell.import_program(shared, (q, k)))


def test_an_export_that_merged_two_inputs_gives_a_warning(tmp_path):
    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - 2 * b

    x = torch.ones(2)
    torch.export.save(exported := torch.export.export(Difference(), (x, x)), tmp_path / "merged.pt2")
    for program in (exported, tmp_path / "merged.pt2"):
        with pytest.warns(UserWarning, match="were one tensor when this program was exported"):
            stepwell.import_program(program)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert stepwell.compile(Difference(), (x, x))(x, x * 0).tolist() == [1, 1]
