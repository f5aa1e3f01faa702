import pytest
import torch
from harness import check, forcing
from torch.export import Dim


@pytest.mark.parametrize("shape", [(), (0,), (37,), (5, 0), (6, 7), (3, 1, 5)])
def test_nonzero(shape):
    x = torch.randint(2, shape)
    check(lambda x: x.nonzero().contiguous() + 1, x, also=[(torch.zeros_like(x),), (torch.ones_like(x),)])


@pytest.mark.parametrize("pipeline", [None, forcing("split", (1, 32), window=4), forcing("loop", (1, 32))])
def test_mask_indexing_is_a_count_then_one_kernel_that_scans_and_scatters(pipeline):
    check(lambda x: (x * 2)[x > 0], torch.randn(301), kernels=2, pipeline=pipeline)


def test_masks_over_some_dimensions():
    x, rows, cells = torch.randn(4, 5, 3), torch.rand(4) > 0.5, torch.rand(5, 3) > 0.5
    check(lambda x, rows, cells: (x[rows] * 2, x[:, cells].sum(0), x.masked_select(cells)), x, rows, cells)


def test_code_after_a_revealed_size_is_compiled():
    also = [(torch.randint(-9, 9, (size,)),) for size in (2, 9001)]
    check(lambda x: x[x > 0].cumsum(0), torch.randint(-9, 9, (50,)), also=also, dynamic_shapes=({0: Dim("n", min=2)},))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch traces such a slice as long, and a guard says so")
@pytest.mark.parametrize("part", [slice(1, None), slice(1, -3)], ids=str)
def test_a_slice_of_a_revealed_size_may_be_empty_inside_a_result(part):
    def program(x):
        kept = x[x > 0]
        sums = x[:3, None] + kept[part]
        return sums, sums[:, :1], kept.diag_embed()[:, part] * 2

    check(program, torch.arange(9.0), also=[(torch.arange(9.0) - 8 + count,) for count in range(6)])
