"""Offsets past 2³¹ and 2³², on the kernel interpreter, whose 32-bit arithmetic wraps as a GPU's does.

The memory is mapped but never reserved, so only the pages that a test touches exist.
"""

import dataclasses
import math
import mmap
from contextlib import suppress

import pytest
import torch
from stepwell import default_pipeline
from stepwell.compiler import Options, compile_program
from stepwell.lowering.importer import read_program
from stepwell.lowering.scatter.choose import STRATEGIES
from stepwell.runtime.cutedsl import cutedsl_version
from stepwell.runtime.interpreter import buffers, grid, host_ops
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

BF16 = torch.bfloat16
FUSED = default_pipeline().replace("choose-matmul", "choose-matmul{strategy=fused}")
BACKENDS = ["triton", *["cutedsl"] * bool(cutedsl_version())]
_NO_RESERVE = 0x4000


def untouched(*shape, dtype=BF16):
    """Zeros."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with suppress(OSError):  # where there are no huge pages to refuse
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def far_apart(*shape, dim=0, dtype=BF16):
    """Small integers, whose last slice along `dim` lies 2³² elements after the first."""
    dense = torch.randint(-2, 3, shape).to(dtype)
    strides = list(dense.stride())
    strides[dim] = math.ceil(2**32 / (shape[dim] - 1) / 64) * 64
    return untouched(2**32 + 64 * shape[dim] + dense.numel(), dtype=dtype).as_strided(shape, strides).copy_(dense)


def compiled(function, inputs, dynamic_shapes=None, **options):
    program = dataclasses.replace(read_program(function, inputs, dynamic_shapes), example_inputs=None)
    return compile_program(program, Options(engine="kernel", strict=True, arch=90, **options))


def check(strategy, function, *inputs, tolerance=0.0, **options):
    program = compiled(function, inputs, **options)
    assert strategy in [kernel.strategy for kernel in program.report.kernels]
    assert_close(program(*inputs), function(*(each.contiguous() for each in inputs)), atol=tolerance, rtol=tolerance)
    program.build(90)


@pytest.mark.parametrize("backend", BACKENDS)
def test_maps_and_reductions_reach_far_rows(backend):
    x = far_apart(70, 64)
    check("flat", lambda x, at: x[at] + x[-1, -1], x, torch.tensor([69, 35, -1, 0]), backend=backend)
    check("grid", lambda x, y: (y + x.t()).contiguous(), x, torch.ones(64, 70, dtype=BF16), backend=backend)
    check("block", lambda x: x.amax(1), x, backend=backend)
    check("loop", lambda x: x.amax(0), far_apart(200, 8), backend=backend)


def test_scans_reach_far_rows():
    check("split", lambda x: x.cumsum(1), far_apart(3, 9001, dtype=torch.int8))
    check("split", lambda x: x.flip(0).cumsum(0), far_apart(700, 8, dtype=torch.int8))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_scatters_read_far_rows(strategy):
    inputs = torch.zeros(5, 16), torch.randint(5, (70,)), far_apart(70, 16)
    program = compiled(lambda x, at, rows: x.index_add(0, at, rows.float()), inputs, scatter=strategy)
    assert_close(program(*inputs), inputs[0].index_add(0, inputs[1], inputs[2].float()))


@pytest.mark.parametrize("dim", [0, 1])
def test_products_reach_far_rows_and_columns(dim):
    inputs = far_apart(40, 64, dim=dim), far_apart(64, 48, dim=dim, dtype=torch.int8)
    check("product", lambda x, w: x @ w.to(BF16), *inputs, pipeline=FUSED)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim", [0, 2])
def test_attention_reaches_far_batches_and_keys(backend, dim):
    def attend(x, bias):
        return flex_attention(x, x, x, lambda score, b, h, query, key: score + bias[query, key])

    bias = untouched(80, 2**26).detach()  # torch.export cannot capture a view
    bias[:, :80] = torch.randn(80, 80)
    strategy = "template" if backend == "cutedsl" else "tiles"
    check(strategy, attend, far_apart(2, 1, 80, 16, dim=dim), bias, tolerance=0.03, backend=backend)


@pytest.fixture
def last_blocks(monkeypatch):
    """Launches run only their last few clusters, as if all the earlier ones had found zeros."""
    run_blocks, launch, count = grid._run_blocks, host_ops.launch, 4

    def launch_late(function, tensors, sizes, blocks, order):
        if function.strategy == "split":
            tensors[-1][0] = blocks - count  # the next ticket
        launch(function, tensors, sizes, blocks, order)

    def look_back(buffer, offset, mask, dtypes, wait=buffers.Buffer.look_back):
        places = offset.masked_select(mask).long()
        buffer.elements[places] |= 1 << 32
        return wait(buffer, offset, mask, dtypes)

    def run_last(start, clusters, order):
        run_blocks(lambda number: start(clusters - count + number), count, None)

    monkeypatch.setattr(grid, "_run_blocks", run_last)
    monkeypatch.setattr(host_ops, "launch", launch_late)
    monkeypatch.setattr(host_ops, "poison", lambda shape, dtype, device: untouched(*shape, dtype=dtype))
    monkeypatch.setattr(buffers.Buffer, "look_back", look_back)


_WEIGHTS = torch.randint(-2, 3, (32, 32)).to(torch.int8)
_MANY = {  # for each strategy: a function that keeps the last dimension, and that one's size
    "flat": (lambda x: x + 1, 3),
    "block": (lambda x: x - x.amax(1, keepdim=True), 100),
    "loop": (lambda x: x.cummax(1).values, 20_001),
    "cluster": (lambda x: x - x.amax(1, keepdim=True), 40_000),
    "split": (lambda x: x.flatten().cumsum(0).view(x.shape), 3),
    "product": (lambda x: x @ _WEIGHTS.to(BF16), 32),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("strategy", _MANY)
def test_the_last_of_many_elements_are_computed(strategy, is_dynamic, last_blocks):
    if strategy == "cluster" and not cutedsl_version():
        pytest.skip("needs CuteDSL")
    function, width = _MANY[strategy]
    x = untouched(2**32 // width + 7, width)
    x[-1] = torch.randint(-2, 3, (width,))
    example, shapes = (x[:5000], [{0: Dim.DYNAMIC}]) if is_dynamic else (x, None)
    program = compiled(function, (example,), shapes, pipeline=FUSED)
    assert strategy in [kernel.strategy for kernel in program.report.kernels]
    assert_close(program(x)[-1:], function(x[-1:]), atol=0, rtol=0)
    program.build(90)
