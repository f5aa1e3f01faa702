"""Gathers, and the index arithmetic of kernels."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, ENGINES, check, on_device
from stepwell.dialects import kernel
from stepwell.ir.types import dtype_of
from stepwell.lowering.importer import read_program
from stepwell.lowering.pipeline import default_pipeline
from torch.export import Dim


def test_advanced_indexing_places_its_dimensions_as_eager_does():
    def program(x, rows, columns):
        return x[rows], x[:, rows, columns], x[rows, :, columns], x[..., columns.int()], x[columns[:1], None, :, rows]

    check(program, torch.randn(3, 4, 5), torch.tensor([[-3], [2]]), torch.tensor([-1, 0, 2]))


def test_gathers():
    def program(x, at):
        along = x.gather(1, at), x.take_along_dim(at[:1], 1), x.index_select(-1, at[0]), x[0, 0].gather(0, at[0, 0] * 0)
        return *along, x.take(at - 9), F.embedding(at, x.t()), F.one_hot(at, 6)

    check(program, torch.randn(3, 5), torch.tensor([[4, 0, 0, 1], [2, 3, 1, 4]]))


def test_an_embedding_fuses_with_its_producer_and_its_user():
    def program(table, tokens):
        return F.layer_norm(F.embedding(tokens % 7, table) + 1, (16,))

    check(program, torch.randn(7, 16), torch.randint(99, (2, 5)), kernels=1)


def test_binary_search():
    def program(rows, values):
        return torch.searchsorted(rows, values), torch.bucketize(values, rows[0], right=True, out_int32=True)

    values = torch.tensor([[-9, 0, 1, 2.5, 9, torch.nan]]).repeat(2, 1)
    check(program, torch.tensor([[0.0, 1, 1, 1, 3], [-1, 0, 2, torch.nan, torch.nan]]), values)


OUT_OF_RANGE = {
    "index": (lambda x, at: x[at], -4),
    "gather": (lambda x, at: x.gather(0, at[:, None]), -1),
    "embedding": (lambda x, at: F.embedding(at, x), 2**32),
    "index_select": (lambda x, at: x.index_select(1, at), 5),  # which is still inside the tensor's memory
    "one_hot": (lambda x, at: F.one_hot(at, 3), 3),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("program", "wrong"), OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_an_index_out_of_range_raises(program, wrong, engine):
    x, good, bad = on_device([torch.randn(3, 5), torch.tensor([0, 2]), torch.tensor([0, wrong])])
    compiled = stepwell.compile(program, (x, good), engine=engine)
    with pytest.raises(stepwell.StepwellError, match="out of range") as raised:
        compiled(x, bad)
        compiled.check()
    assert str(raised.value).count("test_indexing.py") == 1
    torch.testing.assert_close(compiled(x, good), program(x, good))
    compiled.check()


def test_padding_around_a_gather_reports_nothing():
    check(lambda x, at: F.pad(x[at - 5], (2, 2)), torch.randn(3), torch.tensor([5, 7, 4]))


def test_division_rounds_down_and_fmod_towards_zero():
    def program(x, y):
        positions = torch.arange(-7, 1, device=x.device)
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), positions // 3, positions % 3, x.roll(-7)

    check(program, torch.tensor([-7, 7, -7, 7, -6]), torch.tensor([3, -3, -3, 3, 3]))


def far_apart(device):
    """Three bytes that lie 2³⁰ + 1 apart."""
    return torch.empty(2**31 + 3, dtype=torch.int8, device=device)[:: 2**30 + 1]


def offset_bits(x, size=None):
    """The width of the offsets at which a kernel that doubles `x` loads it."""
    module = read_program(lambda x: x * 2, (x,), size and ({0: size},)).module
    stepwell.run_passes(module, default_pipeline())
    return max(dtype_of(op.operands[1]).bits for op in module.walk() if isinstance(op, kernel.LoadOp))


def test_offsets_have_64_bits_only_where_they_need_them():
    small = torch.zeros(8, dtype=torch.int8)
    assert offset_bits(small) == offset_bits(small, Dim("size", max=2**30)) == 32
    assert offset_bits(small, Dim("size")) == offset_bits(far_apart("cpu")) == 64
    assert offset_bits(torch.empty(2**31 + 1, dtype=torch.int8)) == 64


def test_strides_beyond_32_bits():
    def program(x, at):
        return x + 1, x.flip(0), x[at], x.cumsum(0)

    x, at = far_apart(DEVICE), torch.tensor([2, -1, 1], dtype=torch.int32, device=DEVICE)
    x.copy_(torch.tensor([3, 5, 7]))  # the pages between them are never touched
    torch.testing.assert_close(stepwell.compile(program, (x, at), engine=ENGINES[-1])(x, at), program(x, at))


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    def program(x, at):
        return x.flip(0) + 1, x.view(-1, 64).amax(1), x.view(-1, 64)[at], x.argmax()

    x, at = torch.zeros(2**31 + 2**12, dtype=torch.int8, device=DEVICE), torch.tensor([-1, 0], device=DEVICE).int()
    x[-70:] = torch.arange(70)
    for ours, eagers in zip(stepwell.compile(program, (x, at))(x, at), program(x, at)):
        assert torch.equal(ours, eagers)
