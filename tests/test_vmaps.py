"""The importer traces each `vmap` by itself, and leaves the rest of the program as it was."""

import pytest
import stepwell
import torch
from harness import DEVICE, check
from torch.testing import assert_close


def test_a_function_may_capture_a_module():
    layer = torch.nn.Linear(4, 3).to(DEVICE)
    check(lambda x: torch.vmap(layer)(x), torch.randn(2, 4))


def test_a_captured_tensor_and_a_size_inside():
    scales = torch.tensor([1.0, 2.0], device=DEVICE)

    def row(x, y):
        return x * scales + y.shape[0]

    def program(x, y):
        return torch.vmap(torch.vmap(row, (0, None)), (1, None))(x, y) * y.shape[0]

    sizes, other = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}, {0: torch.export.Dim.AUTO}), torch.ones(7)
    check(program, torch.randn(3, 4, 2), torch.ones(5), dynamic_shapes=sizes, also=[(torch.randn(6, 5, 2), other)])


def test_a_view_of_a_changed_input_stays_one():
    check(lambda x, y: (x.add_(torch.vmap(torch.sin)(y))[1:],), torch.randn(4, 3), torch.randn(4, 3))


def test_a_write_inside_reaches_the_caller():
    check(torch.vmap(lambda matrix: matrix.fill_diagonal_(0)[0].mul_(2).sum()), torch.randn(4, 3, 3)[1:])


def test_the_guard_of_a_reshape_beside_it_stays():
    def program(x):
        y = x + 1
        y[:, :2].contiguous().add_(10)
        return torch.vmap(torch.neg)(y)

    x = torch.zeros(3, 4, device=DEVICE)
    compiled = stepwell.compile(program, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_close(compiled(x[:2]), program(x[:2]))
    with pytest.raises(stepwell.StepwellError, match="a reshape shares memory that the program changes"):
        compiled(x[:1])


@pytest.mark.parametrize("where", ["around the trace", "around the vmap", "inside"])
def test_under_autocast(where):
    def casting(place):
        return torch.autocast(DEVICE.type, torch.bfloat16) if place == where else torch.no_grad()

    def product(a, b):
        with casting("inside"):
            return (a @ b).sum(0)

    def program(a, b):
        with casting("around the vmap"):
            return torch.vmap(product)(a, b) + 1

    inputs = tuple(torch.randint(-3, 4, (2, 3, 4, 4), device=DEVICE).float())
    with casting("around the trace"):
        assert_close(stepwell.compile(program, inputs)(*inputs), program(*inputs))


def test_a_vmap_that_fails_is_switched_off():
    module = type("Program", (torch.nn.Module,), {"forward": lambda self, x: torch.vmap(torch.sin)(x)})()
    exported = torch.export.export(module, (torch.ones(3, 2),))
    (sine,) = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    sine.target = torch.ops.aten.nonzero.default
    with pytest.raises(stepwell.StepwellError, match="cannot trace through the program's vmap"):
        stepwell.compile(exported)
    assert not torch._C._are_functorch_transforms_active()
