import math

import pytest
import stepwell
import torch
from harness import DEVICE, ENGINES, check, forcing, on_device
from stepwell.runtime.interpreter import interpret
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

SCHEDULES = {
    "block": forcing("block", (1, 512)),
    "block-rows": forcing("block", (2, 512)),
    "loop": forcing("loop", (1, 64), warps=1),
    "loop-rows": forcing("loop", (4, 32)),
    "split": forcing("split", (1, 32), warps=1, window=4),
    "split-rows": forcing("split", (2, 16), window=2),
}
each_schedule = pytest.mark.parametrize("pipeline", SCHEDULES.values(), ids=SCHEDULES)


def running_magnitude(x):
    return x.abs().cumsum(-1)


def recurrence(gate, token, reverse=False):
    """h[t] = gate[t] * h[t - 1] + token[t], along the last dimension."""
    moved = [x.movedim(-1, 0).flip(0) if reverse else x.movedim(-1, 0) for x in (gate, token)]
    state = associative_scan_op(lambda a, b, c, d: (a * c, b * c + d), moved, ())[1]
    return (state.flip(0) if reverse else state).movedim(0, -1).contiguous()


@each_schedule
@pytest.mark.parametrize("length", [256, 301])
def test_cumsum(pipeline, length):
    check(lambda x: x.cumsum(-1), torch.randn(3, length), pipeline=pipeline, kernels=1, magnitude=running_magnitude)


@pytest.mark.parametrize("strategy", ["block", "split"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers(dtype, strategy):
    low, high = (0, 2) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    x = torch.randint(low, high, (2, 203), dtype=dtype)
    own = torch.int8 if dtype is torch.bool else dtype
    check(
        lambda x: (x.cumsum(1), x.cumsum(1, dtype=own), (x | ~x if own != dtype else x | 1).cumprod(1)),
        x,
        pipeline=SCHEDULES[strategy],
    )


@pytest.mark.parametrize("strategy", ["block", "loop", "split"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_floats(dtype, strategy):
    x = (1 + torch.randn(2, 203) / 32).to(dtype)
    check(lambda x: (x.cumsum(1), x.cumprod(1)), x, pipeline=SCHEDULES[strategy], kernels=1)


@each_schedule
def test_infinities_and_nans_spread_as_in_eager(pipeline):
    x = torch.randn(3, 200)
    x[0, 70], x[1, 50], x[1, 150], x[2, 199] = math.inf, -math.inf, math.inf, math.nan
    check(lambda x: x.cumsum(1), x, pipeline=pipeline, magnitude=running_magnitude)


@each_schedule
def test_producers_and_consumers_share_the_kernel(pipeline):
    def offsets(x):
        keep = x > 0.5
        return torch.where(keep, keep.cumsum(0, dtype=torch.int32) - 1, -1)

    check(offsets, torch.rand(500), pipeline=pipeline, kernels=1)


@each_schedule
def test_outer_dimension_with_a_broadcast(pipeline):
    x, bias = torch.randint(9, (1, 129, 6)), torch.randint(9, (6,))
    check(lambda x, bias: (x + bias).cumsum(1), x, bias, pipeline=pipeline, kernels=1)


def test_broadcast_into_a_middle_dimension():
    check(lambda x, bias: (x + bias).cumsum(1), torch.randn(1, 129, 64), torch.randn(64), kernels=1)


@each_schedule
@pytest.mark.parametrize("length", [129, 256])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrence_keeps_operand_order(pipeline, length, reverse):
    gate, token = torch.randint(-3, 4, (3, length)) | 1, torch.randint(-99, 99, (3, length))
    check(lambda a, b: recurrence(a, b, reverse), gate, token, pipeline=pipeline, kernels=1)


@each_schedule
def test_flip_scan_flip_is_one_reversed_scan(pipeline):
    x = torch.randint(99, (3, 131))
    compiled = check(lambda x: ((x.flip(1) * 2).cumsum(1) + 1).flip(1), x, pipeline=pipeline, kernels=1)
    assert "reverse=True" in compiled.report.kernels[0].source


@each_schedule
def test_running_extremes_break_ties_and_keep_nans_as_eager(pipeline):
    x = torch.randint(-4, 4, (3, 203)).float().cumsum(1)
    x[1, 90], x[1, 150], x[2, :40] = math.nan, math.nan, -math.inf
    check(lambda x: (*x.cummax(1), *x.cummin(1)), x, pipeline=pipeline, kernels=1)


@each_schedule
def test_logcumsumexp(pipeline):
    x = torch.randn(4, 203) * 30
    x[1, :70], x[2, 100], x[2, 150], x[3, 120] = -math.inf, math.inf, math.inf, math.nan
    check(lambda x: x.logcumsumexp(1), x, pipeline=pipeline, kernels=1)


@each_schedule
def test_scan_of_a_scan(pipeline):
    check(lambda x: (x.cumsum(1) % 7).cumsum(1), torch.randint(99, (2, 203)), pipeline=pipeline, kernels=1)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0), (0, 3)])
def test_degenerate_shapes(shape):
    check(lambda x: (x.cumsum(-1), x.cumprod(0), x.logcumsumexp(0), *x.cummax(-1)), torch.randn(shape))


def test_bools_summed_as_bfloat16():
    check(lambda x: x.cumsum(0, dtype=torch.bfloat16), torch.rand(200) > 0.5, kernels=1)


@pytest.mark.parametrize(("shape", "strategy"), [((7, 100), "block"), ((2, 20_001), "split")])
def test_default_schedule(shape, strategy):
    compiled = check(lambda x: x.cumsum(1), torch.randint(99, shape), kernels=1)
    assert compiled.report.kernels[0].strategy == strategy


def test_many_long_rows_are_walked_by_a_loop():
    compiled = stepwell.compile(lambda x: x.cumsum(1), (torch.zeros(1).expand(5000, 20_000),))
    assert [kernel.strategy for kernel in compiled.report.kernels] == ["loop"]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("length, is_prefetched", [(9001, True), (9008, False)])
def test_unaligned_rows_of_a_split_scan_are_prefetched(dtype, length, is_prefetched):
    compiled = check(lambda x: x.flip(2).cumsum(2).flip(2), torch.randint(-9, 9, (2, 2, length), dtype=dtype))
    (kernel,) = compiled.report.kernels
    assert (kernel.strategy, "prefetch(" in kernel.source) == ("split", is_prefetched)


def test_prefetched_rows_of_dynamic_sizes():
    x, fewer, longer = (torch.randint(9, shape, dtype=torch.int32) for shape in ((3, 9001), (2, 8000), (5, 9004)))
    sizes = [{0: Dim("rows", max=8), 1: Dim("length", max=10**6)}]
    compiled = check(lambda x: x.cumsum(1), x, also=[(fewer,), (longer,)], dynamic_shapes=sizes)
    assert any("prefetch(" in kernel.source for kernel in compiled.report.kernels if kernel.strategy == "split")


def test_more_rows_than_a_second_grid_axis_holds():
    check(lambda x: x.cumsum(1), torch.randint(9, (70_000, 3), dtype=torch.int8), kernels=1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="make_fx itself takes many minutes over this gradient")
def test_gradient_of_a_long_product():
    x = 1 + torch.randn(2, 8193, dtype=torch.float64) / 1000
    # Not torch.func.grad, whose trace has ten nodes for each element.
    gradient = make_fx(lambda x: torch.autograd.grad(x.cumprod(1).sum(), x)[0])(x.to(DEVICE).clone().requires_grad_())
    compiled = stepwell.compile(gradient, (x.to(DEVICE),), engine=ENGINES[-1])
    assert "split" in {kernel.strategy for kernel in compiled.report.kernels}
    torch.testing.assert_close(compiled(x.to(DEVICE)), gradient(x.to(DEVICE)))


def test_reduction_of_a_split_scan():
    x = 1 + torch.randn(2, 8193) / 1000
    check(lambda x: (x.cumprod(1).sum(), x.cumprod(1).flip(1).cumsum(1).flip(1) / x), x.double())


@pytest.mark.parametrize("strategy", ["block", "loop"])
def test_scan_and_reduction_in_one_kernel(strategy):
    def normalised(x):
        running = x.cumsum(1)
        return running - running.amax(1, keepdim=True)

    check(normalised, torch.randint(-9, 9, (3, 203)), pipeline=SCHEDULES[strategy], kernels=1)


def test_dynamic_length_picks_its_schedule_at_run_time():
    def case(rows, length):
        return (torch.randint(99, (rows, length)),)

    sizes = ({0: Dim("rows"), 1: Dim("length")},)
    also = [case(1, 1), case(2, 0), case(0, 5), case(2, 129), case(3, 9001)]
    compiled = check(lambda x: x.cumsum(1), *case(3, 100), also=also, dynamic_shapes=sizes)
    assert {kernel.strategy for kernel in compiled.report.kernels} == {"block", "loop", "split"}


def test_dynamic_split_scan_far_beyond_its_hint():
    def case(length):
        return torch.randint(-3, 4, (2, length)) | 1, torch.randint(99, (2, length))

    length = Dim("length", min=2)
    sizes = ({1: length}, {1: length})
    check(
        lambda a, b: recurrence(a, b), *case(40), also=[case(1501)], dynamic_shapes=sizes, pipeline=SCHEDULES["split"]
    )


@pytest.mark.parametrize("schedule", ["split", "split-rows"])
def test_bits_do_not_depend_on_the_order_of_blocks(schedule):
    inputs = [torch.rand(2, 403), torch.randn(2, 403)]
    compiled = stepwell.compile(
        lambda a, b: (b.cumsum(1), recurrence(a, b)), tuple(inputs), pipeline=SCHEDULES[schedule]
    )
    module, cpu = compiled.compiled.final.module, torch.device("cpu")
    in_order = interpret(module, inputs, cpu)
    for seed in range(5):
        assert all(map(torch.equal, interpret(module, inputs, cpu, block_order_seed=seed), in_order))


@pytest.mark.parametrize("tile", [256, 1024, 4096, 8192, 16384])
def test_workspace_follows_the_tile(tile):
    x = torch.randint(99, (40_003,), dtype=torch.int32)
    check(lambda x: x.cumsum(0, dtype=torch.int32), x, pipeline=forcing("split", (1, tile), window=16))


def test_combine_that_is_not_pointwise_is_a_named_fallback():
    def products(matrices):
        return associative_scan_op(lambda a, b: (b @ a,), [matrices], ())[0]

    compiled = stepwell.compile(products, (x := torch.randint(3, (5, 2, 2)),))
    assert "higher_order.associative_scan" in compiled.report.fallbacks
    assert any("not pointwise" in remark.message for remark in compiled.report.remarks)
    assert torch.equal(compiled(x)[-1], x[4] @ x[3] @ x[2] @ x[1] @ x[0])


@pytest.mark.gpu
def test_same_bits_on_every_run_beside_a_busy_stream_and_in_graphs():
    (x,) = on_device([torch.randn(1_000_003)])
    compiled = stepwell.compile(lambda x: x.cumsum(0), (x,))
    first, matrix, busy = compiled(x), torch.randn(2048, 2048, device=DEVICE), torch.cuda.Stream()
    torch.cuda.synchronize()
    differences = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for _ in range(1000):
        with torch.cuda.stream(busy):
            matrix @ matrix
            beside = compiled(x)
        differences += (compiled(x) != first).sum()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = compiled(x)
    for _ in range(100):
        replayed.zero_()
        graph.replay()
        differences += (replayed != first).sum()
    torch.cuda.synchronize()
    assert differences.item() == 0
    assert torch.equal(beside, first)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5_000_011,), (7, 300_001), (70_001, 48), (1200, 20_001), (9, 3000, 40)])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_scans_with_default_schedules(shape, reverse):
    dim = max(range(len(shape)), key=shape.__getitem__)

    def scans(x):
        x = x.flip(dim) if reverse else x
        return [result.flip(dim) if reverse else result for result in (x.cumsum(dim), *x.cummax(dim))]

    check(scans, torch.randint(-(2**20), 2**20, shape, dtype=torch.int32))


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_more_than_2_to_the_31_elements(is_dynamic):
    x = torch.ones(2**31 + 1001, dtype=torch.int8, device=DEVICE)
    example, sizes = (x[:100_000], ({0: Dim("n")},)) if is_dynamic else (x, None)
    result = stepwell.compile(lambda x: x.cumsum(0, dtype=torch.uint8), (example,), dynamic_shapes=sizes)(x)
    assert torch.equal(
        result[:-1001].view(-1, 256), (torch.arange(256, device=DEVICE) + 1).to(torch.uint8).expand(2**23, -1)
    )
    assert result[-1].item() == 1001 % 256
