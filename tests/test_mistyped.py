"""Results whose types PyTorch's tracing gets wrong still come out as in eager."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close


class Counts(torch.nn.Module):
    def forward(self, x, bins):
        values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
        runs = torch.unique_consecutive(x, return_counts=True)[1]
        weighted = torch.bincount(bins, x), torch.bincount(bins, bins), torch.bincount(bins.int())
        return values[inverse.long()], counts * 2**40 + 1, runs.float() / 2, *(total * 3 for total in weighted)


def _mistyped_export(inputs):
    """As PyTorch 2.11 exports it, whichever release this is."""
    exported = torch.export.export(Counts(), inputs)
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.bincount.default):
        with node.meta["val"].fake_mode:
            node.meta["val"] = node.meta["val"].long()
    return exported


def _saved(inputs, folder):
    torch.export.save(_mistyped_export(inputs), folder / "counts.pt2")
    return folder / "counts.pt2"


PROGRAMS = {
    "module": lambda inputs, folder: Counts(),
    "export": lambda inputs, folder: _mistyped_export(inputs),
    "file": _saved,
}


@pytest.mark.parametrize("form", PROGRAMS)
def test_counts_have_eagers_dtypes(form, tmp_path):
    inputs = torch.tensor([0.5, 0.5, 2.25, 0.5], device=DEVICE), torch.tensor([0, 3, 3, 1], device=DEVICE)
    compiled = stepwell.compile(PROGRAMS[form](inputs, tmp_path), inputs)
    assert_close(compiled(*inputs), Counts()(*inputs))


def test_a_graph_with_wrong_dtypes_is_traced_again():
    inputs = torch.tensor([0, 3, 3], device=DEVICE), torch.tensor([0.5, 0.25, 2.0], device=DEVICE)
    graph = make_fx(lambda bins, weights: torch.bincount(bins, weights) * 2, tracing_mode="symbolic")(*inputs)
    assert stepwell.compile(graph, inputs)(*inputs).tolist() == [1, 0, 0, 4.5]


def _unpool(x):
    pooled, positions = F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2, return_indices=True)
    return F.max_unpool2d(pooled, positions, 2)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.unique(x, dim=2, return_inverse=True),
        lambda x: torch.unique_consecutive(x, dim=-1, return_counts=True),
        lambda x: torch.unique_consecutive(x.flatten(), dim=0, return_inverse=True),
        lambda x: x[0, 0, 0].masked_select(x > 0),
        lambda x: F.one_hot(x.long().mT, 4),
        _unpool,
    ],
)
def test_shapes_and_strides_are_eagers(program):
    x = torch.randint(3, (2, 3, 4, 4), device=DEVICE).float()
    assert_close(stepwell.compile(program, (x,))(x), program(x), check_stride=True)


class Overwriting(torch.nn.Module):
    def forward(self, x, row):
        parts = x.select_scatter(row, 0, 1), x.slice_scatter(row[None], 0, 1, 2), x.diagonal_scatter(row)
        return *parts, x.as_strided_scatter(row, (3,), (1,)), parts[0].t() * 2


@pytest.mark.parametrize("strides", [(1, 0), (0, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_copy_is_overwritten_as_in_eager_when_its_elements_shared_memory(strides, is_exported):
    inputs = torch.arange(9.0, device=DEVICE).as_strided((3, 3), strides), torch.full((3,), -1.0, device=DEVICE)
    program = torch.export.export(Overwriting(), inputs) if is_exported else Overwriting()
    assert_close(stepwell.compile(program, inputs)(*inputs), Overwriting()(*inputs), check_stride=True)


def test_a_scan_of_2_to_the_31_floats_can_be_traced():
    module = stepwell.import_program(lambda x: x.cumsum(0), (torch.zeros(1).expand(2**31),))
    assert "-> !prim.tensor<[2147483648], f32>" in str(module)
