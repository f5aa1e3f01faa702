"""Every op that scatters, and the programs that compilers have got wrong, under every strategy."""

import os
import subprocess
import sys

import pytest
import stepwell
import torch
import triton
from harness import DEVICE, ENGINES, check
from stepwell.lowering.scatter.choose import STRATEGIES
from stepwell.lowering.triton.helpers import HELPERS
from stepwell.runtime.cutedsl import cutedsl_version
from torch.export import Dim

every_strategy = pytest.mark.parametrize("scatter", STRATEGIES)
aten = torch.ops.aten


def keys(rows, *shape, dtype=torch.int64):
    return torch.randint(rows, shape, dtype=dtype)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def accumulate(x, index, values):
    return x.index_put((index,), values, accumulate=True)


def run_everywhere(program, *inputs, **options):
    inputs = tuple(value.to(DEVICE) for value in inputs)
    for engine in ENGINES:
        compiled = stepwell.compile(program, inputs, engine=engine, strict=True, **options)
        result = compiled(*inputs)
        compiled.check()
        yield result.cpu()


PROGRAMS = {
    "two indices": lambda x, i, v: x.index_put((i, i % 3), v[:, 0], accumulate=True),
    "indices apart": lambda x, i, v: aten.index_put(x.view(7, 2, 3), [i, None, i % 3], v[:, :2], True),
    "none first": lambda x, i, v: aten.index_put(x.t(), [None, i], v.t(), True),
    "mask and index": lambda x, i, v: x.index_put((x[:, 0] > 0, i[:1] % 6), v[0, 0], accumulate=True),
    "index_add": lambda x, i, v: x.index_add(0, i.int(), v, alpha=2),
    "index_reduce": lambda x, i, v: x.index_reduce(0, i, v, "amin", include_self=False),
    "mean": lambda x, i, v: x.scatter_reduce(0, i[:, None].expand_as(v), v, "mean", include_self=False),
    "prod": lambda x, i, v: x.scatter_reduce(0, i[:, None].expand_as(v), v.sign() + 0.5, "prod"),
    "a part of the source": lambda x, i, v: x.scatter_add(1, i[:20].view(5, 4) % 6, v),
    "put": lambda x, i, v: x.put(i - 3, v[:, 0], accumulate=True),
    "embedding backward": lambda x, i, v: aten.embedding_dense_backward(v, i, 7, 2, True),
    "bincount": lambda x, i, v: i.bincount(minlength=3),
    "scatter, then more": lambda x, i, v: accumulate(x * 2, i, v.abs()).relu().sum(1) + x[:, 0],
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("scatter", ["auto", "deterministic"])
def test_ops(name, scatter):
    check(PROGRAMS[name], whole(7, 6), keys(7, 37), whole(37, 6), scatter=scatter)


def test_plain_writes():
    def program(x, i, v):
        return (
            x.index_copy(0, i, v),
            x.index_fill(1, i[:2] - 7, 9),
            x.scatter(0, i[:, None], 2.0),
            x.index_put((i,), v[0]),
        )

    check(program, whole(7, 9), torch.randperm(7)[:4], whole(4, 9))


@every_strategy
@pytest.mark.parametrize("width", [1, 5, 24, 130])
def test_rows_of_any_width(scatter, width):
    check(accumulate, whole(9, width), keys(9, 150) - 4, whole(150, width), scatter=scatter)


@every_strategy
def test_sizes_may_vary(scatter):
    rows, count, width = Dim("rows"), Dim("count"), Dim("width")
    sizes = [(5, 70, 20), (2, 3, 2), (300, 33, 37), (4, 0, 4)]
    first, *others = [(whole(r, w), keys(r, n), whole(n, w)) for r, n, w in sizes]
    shapes = {0: rows, 1: width}, {0: count}, {0: count, 1: width}
    check(accumulate, *first, also=others, dynamic_shapes=shapes, scatter=scatter)


@every_strategy
def test_extremes_keep_nan_and_infinities(scatter):
    special = torch.tensor([float("nan"), -float("nan"), float("inf"), -float("inf"), -1e-40, 1e-40, -3.0, 2.0])
    x, index = special.repeat_interleave(8), torch.arange(64)

    def program(x, index, values):
        return x.scatter_reduce(0, index, values, "amax"), x.double().scatter_reduce(0, index, values.double(), "amin")

    check(program, x, index, special.repeat(8), scatter=scatter)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64])
def test_dtypes(dtype):
    def program(x, index, values):
        return x.index_add(0, index, values), x.scatter_reduce(0, index, values, "amax")

    scale = 1 if dtype.is_floating_point else 25  # so that narrow sums wrap around
    check(program, whole(3, dtype=dtype), keys(3, 50), whole(50, dtype=dtype).abs() * scale, scatter="runs")


@every_strategy
@pytest.mark.parametrize("bad", [-1, 10, 13, 2**32 + 1])
def test_an_index_out_of_range_is_an_error_and_touches_nothing(scatter, bad):
    index = keys(10, 40)
    good, values = (torch.zeros(10, device=DEVICE), index.to(DEVICE)), torch.ones(40, device=DEVICE)
    for engine in ENGINES:
        compiled = stepwell.compile(
            lambda x, i, v: x.index_add(0, i, v), (*good, values), engine=engine, scatter=scatter
        )
        with pytest.raises(stepwell.StepwellError, match=r"test_scatters.py:\d+: .*out of range"):
            result = compiled(good[0], good[1].index_fill(0, torch.tensor(7, device=DEVICE), bad), values)
            assert result.sum() == 39
            compiled.check()
        assert compiled(*good, values).tolist() == index.bincount(minlength=10).tolist()


@every_strategy
def test_an_index_out_of_range_in_one_of_two_dimensions_is_an_error(scatter):
    with pytest.raises(stepwell.StepwellError, match="out of range"):
        inputs = torch.zeros(4, 3), torch.tensor([0, 1]), torch.tensor([2, 3])
        list(run_everywhere(lambda x, i, j: x.index_put((i, j), x[0, 0], accumulate=True), *inputs, scatter=scatter))


@every_strategy
def test_a_scalar_value_is_broadcast(scatter):
    def program(x, y, index, value):
        return accumulate(x, index, value), aten.index_put(y, [None, index], value, True)

    check(program, whole(10), whole(2, 10), keys(10, 8, 16), torch.tensor(2.0), scatter=scatter)


@every_strategy
def test_a_scatter_into_an_input_changes_it(scatter):
    def program(x, index, values):
        x.index_put_((index,), values, accumulate=True)
        return x[0] + 1

    check(program, whole(6, 3), keys(6, 40), whole(40, 3), scatter=scatter)


def test_a_scatter_into_an_input_copies_nothing():
    check(lambda x, i, v: x.index_copy_(1, i, v), whole(2, 90, 8), torch.tensor([70, 3]), whole(2, 2, 8), kernels=1)
    check(lambda x, i: x.index_add_(0, i, x.flip(0) * 1), whole(90), keys(90, 90))


@every_strategy
@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_masks_are_not_positions_and_targets_may_be_bool(scatter):
    def program(x, mask, flags, index):
        ones = torch.ones_like(index, dtype=torch.bool)
        return accumulate(x, mask, x[0]), accumulate(x, mask.byte(), x[1]), accumulate(flags, index, ones)

    check(program, whole(6, 3), whole(6) > 0, whole(9) > 2, keys(5, 256), scatter=scatter)


@every_strategy
def test_many_bf16_ones_add_up(scatter):
    inputs = torch.zeros(3).bfloat16(), torch.ones(8192, dtype=torch.int64), torch.ones(8192).bfloat16()
    for result in run_everywhere(accumulate, *inputs, scatter=scatter):
        assert result.tolist() == [0, 8192, 0]


@every_strategy
def test_rows_that_nothing_hits_keep_negative_zero(scatter):
    inputs = torch.full((4, 2), -0.0), torch.tensor([1, 3] * 20), torch.tensor([[1.0], [0.0]] * 20).expand(40, 2)
    for result in run_everywhere(accumulate, *inputs, scatter=scatter):
        assert result.tolist() == [[0, 0], [20, 20], [0, 0], [0, 0]]
        assert result.signbit()[:, 0].tolist() == [True, False, True, False]


def test_partitions_of_a_large_target_are_indexed_in_64_bits():
    rows, pipeline = 2**26, "decompose,partition-scatter{partitions=64 memory_budget=0.5}"
    index = torch.full((128,), rows - 1, dtype=torch.int32, device=DEVICE)
    inputs = torch.zeros(rows, device=DEVICE), index, torch.ones(128, device=DEVICE)
    compiled = stepwell.compile(accumulate, inputs, pipeline=pipeline)
    (source,) = (kernel.source for kernel in compiled.report.kernels if "atomic_add" in kernel.source)
    assert f"(tl.int64) * {rows}" in source
    if DEVICE.type == "cuda":
        result = compiled(*inputs)
        assert result[-1] == 128 and result.sum() == 128


def test_a_target_larger_than_shared_memory_overflows_into_memory():
    compiled = check(accumulate, whole(60_000), keys(60_000, 3000), whole(3000), scatter="bins")
    assert ("bins" in [kernel.strategy for kernel in compiled.report.kernels]) == (cutedsl_version() is not None)


def test_deterministic_writes_keep_their_order():
    index, values = keys(5, 300), torch.randn(300, 3)
    last = torch.stack([values[index == row][-1] for row in range(5)])
    for result in run_everywhere(
        lambda x, i, v: x.index_put((i,), v), torch.zeros(5, 3), index, values, deterministic=True
    ):
        assert torch.equal(result, last)


@pytest.mark.parametrize("pipeline", [None, "decompose,partition-scatter{partitions=4}"])
def test_deterministic_sums_use_no_atomics_and_give_the_same_bits(pipeline):
    count = 2**20 if DEVICE.type == "cuda" else 2000
    inputs = torch.zeros(5, 3, device=DEVICE), keys(5, count).to(DEVICE), torch.randn(count, 3, device=DEVICE)
    compiled = stepwell.compile(accumulate, inputs, deterministic=True, pipeline=pipeline)
    assert not any("atomic_add(index_put" in kernel.source for kernel in compiled.report.kernels)
    assert "strategy is deterministic" in str(compiled.report.remarks)
    first = compiled(*inputs)
    assert all(torch.equal(first, compiled(*inputs)) for _ in range(20 if DEVICE.type == "cuda" else 1))
    torch.testing.assert_close(
        first.double(), accumulate(inputs[0].double(), inputs[1], inputs[2].double()), rtol=0, atol=count * 1e-8 + 1e-4
    )


@pytest.mark.parametrize("width", [1, 20])
def test_deterministic_runs_may_span_many_chunks(width):
    index = torch.cat([keys(30, 200), torch.full((2100,), 7)])[torch.randperm(2300)]
    check(accumulate, whole(30, width), index, whole(2300, width), deterministic=True)


def test_narrow_keys_survive_the_assembler(tmp_path, monkeypatch):
    """`ptxas` lost the constant of a packed 16-bit sum in this very kernel, which then wrote outside its target."""
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    index = keys(4, 2**18).to(DEVICE)
    inputs = torch.zeros(4, 128, device=DEVICE), index, torch.ones(2**18, 128, device=DEVICE)
    compiled = stepwell.compile(lambda x, i, v: x.index_add(0, i, v), inputs, scatter="sort")
    ptx_of, original = {}, triton.compile

    def compile_and_note(*args, **kwargs):
        built = original(*args, **kwargs)
        ptx_of[built.asm["cubin"]] = built.asm["ptx"]
        return built

    monkeypatch.setattr(triton, "compile", compile_and_note)
    used = "".join(ptx_of.get(binary.cubin, "") for binary in compiled.build(90))
    assert "16x2" not in used and "add.s16 a_high, a_high, b_high;" in used
    if DEVICE.type == "cuda":
        assert compiled(*inputs)[:, 5].tolist() == index.bincount().tolist()


def test_the_sort_of_a_block(tmp_path):
    """Only Triton's own interpreter can run this helper without a GPU."""
    script = tmp_path / "sort.py"
    script.write_text(f"""
import torch, triton, triton.language as tl
{HELPERS["sort_row"]}
@triton.jit
def kernel(pointer, BITS: tl.constexpr):
    places = pointer + tl.arange(0, 2**BITS)
    tl.store(places, sort_row(tl.load(places), BITS, 32))

for bits, dtype in (1, torch.int32), (5, torch.int64), (9, torch.int32):
    x = torch.randint(-(2**31), 2**31, (2**bits,)).to(dtype)
    expected = x.sort().values
    kernel[(1,)](x, bits)
    assert torch.equal(x, expected)
""")
    assert subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}).returncode == 0


@every_strategy
def test_a_scatter_may_read_the_result_of_another(scatter):
    def two_layers(x, sources, targets):
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, targets, x[sources]).relu()
        return x

    check(two_layers, whole(9, 3), keys(9, 32), keys(9, 32), scatter=scatter)


def test_a_sorted_read_is_masked_where_its_tile_overhangs():
    check(accumulate, whole(7, 3), keys(7, 256), whole(256, 3), scatter="local_sort")


def test_bins_leave_the_gaps_of_a_target_alone():
    check(lambda x, i, v: x.index_add_(0, i, v), whole(16, 8)[:, :4], keys(16, 90), whole(90, 4), scatter="bins")


def test_a_cache_that_a_library_call_reads_is_updated_in_place():
    def step(cache, place, new, query):
        cache[:, place] = new
        return query @ cache.mT

    compiled = check(step, whole(2, 90, 8), torch.tensor([7]), whole(2, 1, 8), whole(2, 1, 8), kernels=1)
    assert "fill(" not in compiled.compiled.host_source
    check(lambda x, i: x.index_fill_(0, i, 3).clone()[1:], whole(90), keys(90, 2))


def test_histc():
    x = torch.cat([torch.randn(300), torch.tensor([-2, 1, float("nan"), float("inf")])])
    check(lambda x: x.histc(7, -2, 1), x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: x.index_add(0, i.float(), x[:5]),
        lambda x, i: x.index_reduce(0, i, x[:8], "amax"),
        lambda x, i: i.bincount(x[:8, 0]),
    ],
)
def test_what_eager_refuses_gives_no_result(program):
    inputs = whole(30, 4).to(DEVICE), torch.arange(5, device=DEVICE)
    with pytest.raises(stepwell.StepwellError):
        stepwell.compile(program, inputs)(*inputs)


def test_options_apply_to_lowered_ir_or_are_refused():
    def program(x, index, values):
        return x.index_put((index, index % 3), values, accumulate=True)

    inputs = [value.to(DEVICE) for value in (whole(5, 3), keys(5, 64), whole(64))]
    module = stepwell.import_program(program, inputs)
    stepwell.run_passes(module, "decompose,choose-scatter{strategy=runs},lower-scatter")
    for options, said in ({"deterministic": True}, "is deterministic"), ({"scatter": "sort"}, "is sort"):
        compiled = stepwell.compile(module, **options)
        assert said in str(compiled.report.remarks) and torch.equal(compiled(*inputs), program(*inputs))
    for pipeline in "fuse", "outline,schedule,tile":
        stepwell.run_passes(module, pipeline)
        with pytest.raises(stepwell.StepwellError, match="'deterministic' comes too late"):
            stepwell.compile(module, deterministic=True)


def test_a_target_that_folds_to_a_strided_input():
    def program(x, at):
        return (x * 1).index_add(0, at, x).index_add(0, at, x)

    check(program, torch.arange(12.0).view(3, 4).t(), torch.tensor([0, 0, 3, 1]))


@pytest.mark.parametrize("strides", [(1, 0), (0, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("target", [lambda x: x, lambda x: x.flip(0).flip(0)], ids=["as given", "folded"])
def test_a_target_whose_elements_share_memory_gives_a_result_whose_elements_do_not(strides, target):
    def program(x, at, values):
        return target(x).scatter_add(0, at, values).sum(0), target(x).index_add(0, at[:, 0], values)[at]

    check(program, whole(20).as_strided((7, 3), strides), keys(7, 9, 3), whole(9, 3))
