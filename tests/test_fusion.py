import pytest
import torch
from harness import check
from torch.export import Dim


def test_broadcasts_promotion_and_views_are_one_kernel():
    inputs = torch.randn(4, 1, 6), torch.randint(9, (6, 5), dtype=torch.int8), torch.tensor(2.0, dtype=torch.float64)
    check(lambda x, y, z: ((x + y.t()).flatten(1)[:, 1::2] * z).sigmoid(), *inputs, kernels=1)


def test_results_of_one_input_share_a_kernel():
    check(lambda x: (x + 1, x.sin(), x > 0), torch.randn(9, 7), kernels=1)


def test_equal_results_are_still_separate_tensors():
    check(lambda x: (x + 1, x + 1, x.clone()), torch.randn(9), kernels=1)


def test_a_table_lies_as_its_reader_walks_it():
    compiled = check(
        lambda x, angles: x * angles.t().sin().cos(), torch.randn(5, 48, 32), torch.randn(32, 48), kernels=2
    )
    assert "empty((48, 32), (32, 1)" in compiled.compiled.host_source


@pytest.mark.parametrize("shapes", [((3, 9, 1), (1, 7)), ((1, 1), (1, 1))])
def test_an_outer_product_is_pointwise(shapes):
    compiled = check(lambda x, y: (x @ y).cos(), *map(torch.randn, shapes), kernels=1)
    assert "aten." not in compiled.compiled.host_source


def test_the_lanes_that_pad_a_row_are_read_only_inside_the_tensor():
    def padded(x, scale):
        return torch.nn.functional.pad(x[:, :69] * scale, (0, 3))

    for width, masks in ((72, 0), (70, 1)):
        (kernel,) = check(padded, torch.randn(256, width), torch.randn(256, 1)).report.kernels
        assert sum("tl.load" in line and "mask" in line for line in kernel.source.splitlines()) == masks


def test_equal_kernels_are_built_once():
    def layers(x, weight):
        for _ in range(4):
            x = (x @ weight).tanh() + 1
        return x

    check(layers, torch.randn(5, 8), torch.randn(8, 8), kernels=1)


def test_fusion_forms_no_cycle_around_a_call():
    def around(x, y):
        shared = (x * y).exp()
        return shared + shared @ y

    compiled = check(around, torch.randn(6, 6), torch.randn(6, 6), kernels=2)
    assert any("must run between" in remark.message for remark in compiled.report.remarks)


@pytest.mark.parametrize("layout", ["transposed", "channels_last"])
def test_operands_in_another_layout_are_tiled(layout):
    x = torch.randn(2, 70, 5, 9)
    y = x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else x.mT.contiguous().mT
    compiled = check(lambda x, y: x + y, x, y, kernels=1)
    assert compiled.report.kernels[0].strategy == "grid"


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for step in range(500):
            x = (x ^ step) + x * 3
        return x

    compiled = check(chain, torch.randint(99, (5,)))
    assert 1 < len(compiled.report.kernels) < 30


@pytest.mark.parametrize("size", [5003, 8192])
def test_masks_at_the_end_of_a_long_vector(size):
    also = [(torch.randn(other),) for other in (0, 1, 1024, 4097)]
    check(lambda x: x * 2, torch.randn(size), also=also, dynamic_shapes=({0: Dim("n")},), kernels=1)


def test_floor_and_truncation_are_not_mixed():
    def divide(x, y):
        return x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y)

    compiled = check(divide, x := torch.tensor([-7, 7, -7, 7, 6]), y := torch.tensor([3, 3, -3, -3, -3]))
    assert [result[0].item() for result in compiled(x.to(compiled.device), y.to(compiled.device))] == [-3, 2, -2, -1]


def test_a_scatter_after_a_stored_one_leaves_its_target_alone():
    def program(x, y, index):
        first = x.index_add(0, index, y[:2])
        return first @ first, y.index_add(0, index, x[:2])

    check(program, torch.randn(4, 4), torch.randn(4, 4), torch.tensor([1, 1]), scatter="atomics")
