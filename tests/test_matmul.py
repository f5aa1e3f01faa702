import pytest
import sass
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check, on_device
from stepwell.lowering.pipeline import default_pipeline
from stepwell.runtime.build import build
from torch.export import Dim

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def choosing(options):
    return default_pipeline().replace("choose-matmul", f"choose-matmul{{{options}}}")


FUSED, LIBRARY = choosing("strategy=fused"), choosing("strategy=library")
both_ways = pytest.mark.parametrize("pipeline", [FUSED, LIBRARY], ids=["fused", "library"])


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def integers(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def strategies(compiled):
    return [kernel.strategy for kernel in compiled.report.kernels]


def remarks(compiled, origin="choose-matmul"):
    return " ".join(remark.message for remark in compiled.report.remarks if remark.origin == origin)


def lowered(function, *inputs, **options):
    return stepwell.compile(function, tuple(on_device(inputs)), **options)


def int8_linear(x, weight, scale):
    return F.linear(x, weight.to(x.dtype)) * scale


def int4_linear(x, packed, scale):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), scale.shape[1], -1)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scale[..., None]).flatten(1))


def int4_inputs(rows, columns, depth, group, dtype=BF16):
    scale = torch.rand(columns, depth // group).to(dtype) / 8
    return randn(rows, depth, dtype=dtype), integers(columns, depth // 2, dtype=torch.uint8), scale


FORMS = {
    "mm": (torch.mm, (33, 37), (37, 19)),
    "transposed": (lambda a, b: a.t() @ b.t(), (37, 70), (19, 37)),
    "strided": (lambda a, b: a[::2, 1:] @ b[:, ::3], (40, 38), (37, 60)),
    "flipped": (lambda a, b: a.flip(1) @ b, (20, 24), (24, 8)),
    "bmm": (torch.bmm, (3, 20, 16), (3, 16, 40)),
    "broadcast batch": (torch.matmul, (2, 1, 17, 8), (3, 8, 5)),
    "batch by matrix": (torch.matmul, (2, 5, 24), (24, 20)),
    "matrix by batch": (torch.matmul, (5, 24), (2, 24, 20)),
    "vector by batch": (torch.matmul, (24,), (2, 24, 20)),
    "mv": (torch.mv, (70, 24), (24,)),
    "linear": (F.linear, (2, 5, 24), (20, 24), (20,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (9, 1), (9, 24), (24, 20)),
    "part of a bias": (lambda c, a, b: torch.addmm(c[:20], a, b), (30,), (9, 24), (24, 20)),
    "addmv": (torch.addmv, (9,), (9, 24), (24,)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c / 0, a, b, beta=0, alpha=0.25), (1,), (2, 9, 24), (2, 24, 20)),
    "in place": (lambda c, a, b: c.addmm_(a, b), (9, 20), (9, 24), (24, 20)),
    "einsum": (lambda a, b: torch.einsum("bhqd,bkhd->bkqh", a, b), (2, 3, 5, 8), (2, 7, 3, 8)),
    "ellipsis": (lambda a, b: torch.einsum("...ij,jik", a, b), (2, 3, 4, 5), (5, 4, 6)),
    "one row and one column": (torch.mm, (1, 2), (2, 1)),
}


@both_ways
@pytest.mark.parametrize("name", FORMS)
def test_forms(name, pipeline):
    function, *shapes = FORMS[name]
    compiled = check(function, *(randn(*shape) for shape in shapes), pipeline=pipeline)
    assert ("product" in strategies(compiled)) == (pipeline is FUSED)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in ("flipped", "baddbmm", "in place")])
def test_the_library_needs_no_copy_that_eager_does_not(name):
    function, *shapes = FORMS[name]
    compiled = lowered(function, *(randn(*shape) for shape in shapes), pipeline=LIBRARY)
    assert len(compiled.report.kernels) <= (name == "ellipsis")


@both_ways
@pytest.mark.parametrize("dtype", [F16, F32, torch.float64], ids=str)
def test_dtypes(dtype, pipeline):
    inputs = randn(40, 50, dtype=dtype), randn(70, 50, dtype=dtype), randn(70, dtype=dtype)
    check(lambda x, w, b: F.linear(x.relu(), w, b).sigmoid(), *inputs, pipeline=pipeline)


@both_ways
def test_cross_attention_slices_its_bias(pipeline):
    layer, inputs = torch.nn.MultiheadAttention(16, 2).eval().to(DEVICE), torch.randn(2, 5, 2, 16)
    torch.nn.init.normal_(layer.in_proj_bias)
    check(lambda q, k: layer(q, k, k)[0], *inputs.clone().unbind(), pipeline=pipeline)


@both_ways
def test_a_factor_that_f32_cannot_hold(pipeline):
    check(
        lambda a, w, b: a @ w * 1e39 + b,
        torch.tensor([[2.0, -1]] * 4),
        torch.ones(2, 3),
        torch.ones(3),
        pipeline=pipeline,
    )


def test_einsum_sums_before_it_multiplies_by_an_operand_that_broadcasts():
    inputs = torch.tensor([[2.0, 0, -1]] * 2), torch.tensor([[torch.inf], [3]])
    check(lambda a, b: torch.einsum("ij,kj->ik", a, b), *inputs)


@both_ways
def test_an_empty_sum_is_zero(pipeline):
    check(F.linear, randn(3, 0), randn(5, 0), randn(5), pipeline=pipeline)


@both_ways
def test_alpha_is_applied_before_a_sum_can_overflow(pipeline):
    a = torch.full((1, 16, 64), 100.0, dtype=F16)
    compiled = lowered(lambda a: torch.baddbmm(a[..., :1], a, a.mT, beta=0, alpha=2**-10), a, pipeline=pipeline)
    assert compiled(a.to(DEVICE)).unique().tolist() == [625]


def test_integer_products_stay_library_calls():
    compiled = stepwell.compile(torch.mm, (torch.ones(3, 3, dtype=torch.int64),) * 2, pipeline=FUSED)
    assert not compiled.report.kernels and not compiled.report.fallbacks


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_follows_torch(precision):
    a, b = randn(64, 256, dtype=F32), randn(256, 64, dtype=F32)
    torch.set_float32_matmul_precision(precision)
    try:
        compiled = lowered(torch.mm, a, b, pipeline=FUSED)
    finally:
        torch.set_float32_matmul_precision("highest")
    compiled.build(90)
    assert ("tf32" in compiled.report.kernels[0].source) == (precision == "high")
    error = compiled(*on_device([a.abs(), b.abs()])).cpu() / (a.abs().double() @ b.abs().double()) - 1
    assert error.abs().max() < (2e-4 if precision == "high" else 2e-6)  # cutting digits off would give 7e-4


def written_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + cubic * x.pow(3))))


@pytest.mark.parametrize("activation", [F.relu, lambda x: F.gelu(x, approximate="tanh"), written_gelu])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_cublas_takes_a_bias_and_an_activation(activation, dtype):
    x, weight, bias = randn(2, 8, 16, dtype=dtype), randn(24, 16, dtype=dtype) / 4, randn(24, dtype=dtype)
    bias[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    compiled = check(lambda *inputs: activation(F.linear(*inputs)), x, weight, bias, kernels=0)
    assert "_addmm_activation" in remarks(compiled)


@pytest.mark.parametrize(
    "activation",
    [F.gelu, lambda x: written_gelu(x, 0.0447), lambda x: written_gelu(x) + x * 2.0**-12, lambda x: x.clamp(min=0.1)],
)
def test_cublas_takes_no_other_activation(activation):
    compiled = check(
        lambda *inputs: activation(F.linear(*inputs)), randn(8, 16), randn(24, 16), randn(24), pipeline=LIBRARY
    )
    assert compiled.report.kernels


def test_cublas_takes_no_activation_whose_input_is_needed_or_rounded():
    inputs = randn(8, 16), randn(24, 16), randn(24)
    both = check(lambda *inputs: (h := F.linear(*inputs), h.relu()), *inputs, pipeline=LIBRARY)
    added = check(lambda *inputs: (h := F.linear(*inputs)) + h.relu(), *inputs, pipeline=LIBRARY)
    assert strategies(added) == ["flat"]
    eager = check(lambda *inputs: F.gelu(F.linear(*inputs), approximate="tanh"), *inputs, numerics="eager")
    assert "_addmm_activation" not in remarks(both) + remarks(eager)


EPILOGUES = {
    "residual": lambda y, z: (y + z).relu(),
    "two results": lambda y, z: (y, F.silu(y) * z),
    "transposed": lambda y, z: (y * z).t().contiguous(),
    "heads": lambda y, z: y.view(2, 20, 3, 8).permute(0, 2, 1, 3).contiguous(),
    "in place": lambda y, z: z.add_(y),
    "positions": lambda y, z: y.tril().float(),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_share_the_kernel(name):
    inputs = randn(40, 32), randn(32, 24), randn(40, 24)
    check(lambda a, b, z: EPILOGUES[name](a @ b, z), *inputs, pipeline=FUSED, kernels=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b).softmax(-1),
        lambda a, b: (a @ b) @ (b @ a),
        lambda a, b: a @ b + b @ a,
        lambda a, b: (y := a @ b) + y.t(),
        lambda a, b: (y := a @ b)[:, :12] * y[:, 12:],
        lambda a, b: ((x := a.exp()) @ b) * x,
        lambda a, b: ((x := a * 2) @ b, x),
        lambda a, b: ((x := a.float()) @ b.float(), x.sort().values),
        lambda a, b: (x := a.softmax(-1)) @ x,
        lambda a, b: ((y := a @ b), y.clone(), y.t()),
    ],
)
@both_ways
def test_products_among_other_ops(function, pipeline):
    check(function, randn(24, 24) / 4, randn(24, 24) / 4, pipeline=pipeline)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("rows", [1, 40, 130])
def test_int8_weights(rows, dtype):
    inputs = randn(rows, 272, dtype=dtype), integers(72, 272), torch.rand(72).to(dtype) / 128
    compiled = check(int8_linear, *inputs, pipeline=FUSED, kernels=1)
    assert "8-bit integers" in remarks(compiled, "pack-conversions")


@pytest.mark.parametrize(
    ("rows", "depth", "group", "dtype"),
    [(3, 1024, 128, BF16), (40, 384, 32, F16), (130, 256, 128, BF16), (16, 240, 48, BF16), (130, 96, 96, F16)],
)
def test_int4_weights(rows, depth, group, dtype):
    compiled = check(
        int4_linear, *int4_inputs(rows, 72, depth, group, dtype), pipeline=choosing("strategy=fused parts=1")
    )
    assert strategies(compiled) == ["product"]
    assert remarks(compiled, "pack-conversions").endswith("4-bit integers in pairs")


def test_int4_in_words_with_zero_points():
    def linear(x, words, zero, scale):
        shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
        nibbles = (words[:, None] >> shifts[:, None] & 15).view(len(scale), 64, -1)
        return x @ ((nibbles - zero[:, None]).to(x.dtype) * scale[:, None]).flatten(0, 1)

    zero = torch.randint(16, (4, 48), dtype=torch.int32)
    inputs = randn(5, 256), integers(32, 48, dtype=torch.int32), zero, randn(4, 48) / 8
    check(linear, *inputs, pipeline=FUSED, kernels=1)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("format_", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_weights(format_, dtype):
    inputs = randn(16, 128, dtype=dtype), randn(40, 128, dtype=format_), randn(40, dtype=dtype)
    compiled = check(int8_linear, *inputs, pipeline=FUSED, kernels=1)
    assert "floats in pairs" in remarks(compiled, "pack-conversions")


def test_a_gather_of_rows():
    inputs = randn(50, 64), torch.randint(-50, 50, (70,)), randn(64, 24)
    compiled = check(lambda table, index, w: (table[index] @ w).relu(), *inputs, pipeline=FUSED, kernels=1)
    inputs[1][3] = 50
    with pytest.raises(stepwell.StepwellError, match="out of range"):
        compiled(*on_device(inputs))
        compiled.check()


def test_a_gather_along_the_sum():
    inputs = randn(16), torch.randint(16, (37, 24), dtype=torch.uint8), randn(9, 37)
    check(lambda codebook, codes, x: x @ codebook[codes.long()], *inputs, pipeline=FUSED, kernels=1)


def test_inline_asm_in_a_prologue():
    def linear(x, w):
        asm = {"asm_str": "add.rn.f16x2 $0, $1, $1;", "constraints": "=r,r", "dtype": F16, "pack": 2}
        return x @ stepwell.inline_asm_elementwise(w, **asm)

    check(linear, randn(9, 37, dtype=F16), randn(37, 24, dtype=F16), pipeline=FUSED, kernels=1)


@pytest.mark.parametrize("numerics", ["fused", "eager"])
def test_a_scale_moves_after_the_sum_where_numerics_allow(numerics):
    def linear(x, weight, scale):
        return F.linear(x, weight.to(x.dtype) * scale[:, None])

    inputs = randn(9, 64), integers(24, 64), randn(24) / 128
    compiled = check(linear, *inputs, pipeline=FUSED, numerics=numerics, kernels=1)
    assert ("moves after the sum" in remarks(compiled)) == (numerics == "fused")


def test_a_scale_stays_if_it_varies_along_the_sum_or_keeps_it_finite():
    along = check(
        lambda x, w, s: F.linear(x, w.to(x.dtype) * s), randn(9, 64), integers(24, 64), randn(64), pipeline=FUSED
    )
    huge, tiny = randn(24, 64) * 2.0**125, torch.full((24, 1), 2.0**-125, dtype=BF16)
    finite = check(lambda x, w, s: F.linear(x, w * s), randn(9, 64) * 8, huge, tiny, pipeline=FUSED)
    assert "moves" not in remarks(along) + remarks(finite)


def test_a_split_sum():
    compiled = check(int4_linear, *int4_inputs(2, 40, 1024, 128), pipeline=choosing("strategy=fused parts=4"))
    assert strategies(compiled) == ["product", "flat"]


def test_dynamic_rows_pick_a_tile_at_run_time():
    def inputs(rows):
        return int4_inputs(rows, 40, 256, 64)

    shapes = ({0: Dim("rows", min=0)}, None, None)
    others = [inputs(rows) for rows in (0, 1, 16, 17, 65)]
    compiled = check(int4_linear, *inputs(5), also=others, dynamic_shapes=shapes, pipeline=FUSED)
    assert strategies(compiled) == ["product"] * 3


@both_ways
def test_every_size_dynamic(pipeline):
    def inputs(batch, rows, depth, columns):
        return randn(batch, rows, depth), randn(batch, columns, depth)

    batch, rows, depth, columns = (Dim(name, min=0) for name in ("batch", "rows", "depth", "columns"))
    shapes = ({0: batch, 1: rows, 2: depth}, {0: batch, 1: columns, 2: depth})
    others = [inputs(1, 70, 130, 1), inputs(2, 3, 0, 5), inputs(3, 1, 1, 40)]
    check(
        lambda a, b: (a.exp() @ b.mT).tanh(), *inputs(2, 5, 7, 9), also=others, dynamic_shapes=shapes, pipeline=pipeline
    )


def chosen_for(function, *shapes_and_dtypes):
    inputs = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes_and_dtypes]
    return strategies(stepwell.compile(function, tuple(inputs)))


@pytest.mark.parametrize(("rows", "expected"), [(1, ["product"]), (256, ["product"]), (8192, ["flat", "flat"])])
def test_dequantising_is_fused_until_the_product_dwarfs_it(rows, expected):
    shapes = ((rows, 8192), BF16), ((16384, 8192), torch.int8), ((16384,), BF16)
    assert chosen_for(int8_linear, *shapes) == expected


def test_a_prologue_that_every_tile_would_repeat_is_stored():
    shapes = ((64, 4096), BF16), ((16384, 4096), torch.int8), ((16384,), BF16)
    assert chosen_for(lambda x, w, s: int8_linear(F.silu(x), w, s), *shapes) == ["flat", "product"]


@pytest.mark.parametrize("options", ["strategy=fast", "parts=3"])
def test_bad_options(options):
    with pytest.raises(stepwell.StepwellError, match="choose from"):
        stepwell.compile(torch.mm, (randn(2, 2),) * 2, pipeline=choosing(options))


def test_no_register_changes_under_a_running_product():
    inputs = torch.empty(256, 1024, dtype=BF16), torch.empty(16384, 1024, dtype=torch.int8), randn(16384)
    (kernel,) = stepwell.compile(int8_linear, inputs).report.kernels
    loop = sass.main_loop(build(kernel, 90).cubin)
    assert any(text.startswith("HGMMA") and "gdesc" in text.split(",")[2] for text in loop)
    assert not sass.overwritten_operands(loop)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 64, 128, 256])
def test_large_quantised_products_repeat_their_bits(rows):
    int8 = randn(rows, 4096), integers(16384, 4096), randn(16384) / 128
    for function, inputs in ((int8_linear, int8), (int4_linear, int4_inputs(rows, 16384, 4096, 128))):
        compiled, inputs = lowered(function, *inputs, pipeline=FUSED), on_device(inputs)
        first, expected = compiled(*inputs), function(*inputs)
        assert (first - expected).abs().max() <= expected.abs().max() / 64
        assert all(torch.equal(compiled(*inputs), first) for _ in range(200))
