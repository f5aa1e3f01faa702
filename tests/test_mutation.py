"""In-place ops and aliasing. `check` also compares the inputs afterwards, and which tensors share memory."""

import warnings

import pytest
import stepwell
import torch
from harness import DEVICE, check, on_device

VIEWS = {
    "slices": lambda x: [x[1:3], x[:, 1::2], x[-1], x[..., -2], x[1, 2, 3], x[2:2], x[1:, :3][::2, 1]],
    "transposes": lambda x: [x.mT, x.permute(2, 0, 1)[1], x.movedim(0, 2)[:, :, 1:], x[0].t()[2:]],
    "reshapes": lambda x: [x.view(-1)[5:77:3], x.view(8, 15)[2:, 4:9], x.unsqueeze(1)[2], x.flatten(1)[:, 7]],
    "diagonals": lambda x: [x.diagonal(1, 1, 2), x[1].diagonal(-2), torch.einsum("iij->ji", x[:, :4])],
    "splits": lambda x: [x.split([1, 3])[1], x.chunk(2, 2)[1], x.unbind(1)[3], x.tensor_split([2, 5], 2)[1]],
    "windows": lambda x: [x.unfold(2, 2, 3), x.as_strided((3, 4), (31, 2)), x[1].as_strided((2, 2), (1, 7))],
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("target", ["input", "intermediate"])
def test_writes_through_views(views, target):
    def program(x):
        x = x if target == "input" else x + 1
        windows = views(x)
        for count, window in enumerate(windows):
            window.mul_(2).add_(count)
        return windows

    check(program, torch.randint(100, (4, 5, 6)))


def test_a_view_sees_later_writes_and_a_copy_does_not():
    def program(x):
        y = x * 2
        row, copy, flat, reordered = y[1], y[1].clone(), y.reshape(-1), y.t().reshape(-1)
        y[:, 1:].neg_()
        return row + 0, copy, flat + 0, reordered

    check(program, torch.randn(3, 4))


def test_assignments_broadcast_and_convert():
    def program(x, row):
        x[0] = 7
        x[1:, 1:] = row
        x[2] += x[0]
        x[:, 0].copy_(x[:, 3] * 1.5)
        x[None, 3].expand(2, 4).fill_(-1)
        return x

    compiled = check(program, torch.randint(9, (4, 4)), torch.randn(3) * 9)
    names = [kernel.name for kernel in compiled.report.kernels]
    assert len(set(names)) == len(names)


def test_inputs_swap():
    def program(x, y):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)
        return kept

    check(program, torch.randn(3, 4), torch.randn(4, 3).t())


def test_every_write_rounds_to_the_targets_dtype():
    check(lambda x, y: x.add_(y).mul_(100) + 1, torch.randint(-99, 99, (9,), dtype=torch.int8), torch.arange(9) * 99)


def test_results_alias_as_in_eager():
    def program(x):
        y = x + 1
        return x, x[1:], x.t(), y, y, y[0], y.t(), y.clone(), x.clone(), x + 1, x.contiguous(), x.t().contiguous()

    check(program, torch.randn(9, 4)[2:5])


def test_a_write_to_part_of_an_input_leaves_the_memory_around_it():
    compiled = check(lambda x: x[1:].add_(1), torch.zeros(6, 8)[1:5, 2:6])
    whole = torch.zeros(6, 8, device=DEVICE)
    compiled(whole[1:5, 2:6])
    assert whole.sum() == whole[2:5, 2:6].sum() == 12


def test_a_write_to_an_expanded_input_reaches_every_repeat():
    def program(x):
        x[0].add_(1)
        return x * 2

    check(program, torch.randn(9)[3:7].expand(3, 4), fallbacks=["aten.clone.default", "aten.as_strided.default"])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_updates_its_buffers_in_training(training):
    ours, theirs = (torch.nn.BatchNorm1d(4).train(training).to(DEVICE) for _ in range(2))
    x = torch.randn(8, 4, device=DEVICE)
    compiled = stepwell.compile(ours, (x,))
    for _ in range(2):
        torch.testing.assert_close(compiled(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_out_arguments():
    def program(x, out):
        torch.add(x, 1, out=out[0])
        torch.mul(out[0], out[0], out=out[0])
        torch.cumsum(x, 0, out=out[1])
        values, places, grown = x.new_empty(5), x.new_empty(5, dtype=torch.long), x.new_empty(0)
        torch.max(out, 0, out=(values, places))
        torch.cat([x, values], out=grown)
        return places, grown, torch.mm(out, out.t(), out=x.new_empty(0))

    check(program, torch.randn(5), torch.randn(3, 5))


def test_shapes_change_in_place():
    def program(x):
        y = x + 1
        row = y[0]
        y.t_().unsqueeze_(0)
        y[0, 1].zero_()
        return y.squeeze_(0).transpose_(0, 1), row, x.clone().resize_(2, 5), x.clone().as_strided_((2, 2), (1, 3))

    check(program, torch.randn(3, 4))


def test_changing_the_shape_of_an_input_is_refused():
    with pytest.raises(stepwell.StepwellError, match="shape or strides of the input"):
        stepwell.compile(lambda x: x.t_() + 1, (torch.randn(3, 4),))


def test_bit_casts_are_views():
    def program(x):
        y = x * 2
        bits = y.view(torch.int32)
        bits[1:] &= 0x7FFF0000
        y[0] += 1
        x.view(torch.int32).bitwise_xor_(1)
        return y, bits, x.view(torch.int32)

    check(program, torch.randn(3, 4))


def test_overlapping_inputs_are_noticed():
    def program(x, y):
        x.mul_(2)
        return x + y

    whole = torch.randn(12)
    with pytest.warns(UserWarning, match="shares memory"):
        check(program, torch.randn(8), torch.randn(8), also=[(whole[:8], whole[4:]), (whole[:8], whole[:8])])


def test_strides_that_turn_a_view_into_a_copy_are_noticed():
    def program(x):
        y = x * 2
        flat = y.reshape(-1)
        y.add_(1)
        return flat + 0

    compiled = check(program, torch.randn(3, 4))
    (x,) = on_device([torch.randn(4, 3).t()])
    with pytest.warns(UserWarning, match="eager"):
        torch.testing.assert_close(compiled(x), program(x))


def test_other_strides_are_fine_where_they_cannot_matter():
    compiled = check(lambda x: x.double().relu_().flatten().sum(), torch.randn(3, 4))
    (x,) = on_device([torch.randn(4, 3).t()])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(compiled(x), x.double().relu().sum())
