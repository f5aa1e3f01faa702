import random
import re

import pytest
import stepwell
import torch
from harness import DEVICE, check, forcing, on_device
from stepwell.compiler import Options, compile_program
from stepwell.dialects import prim
from stepwell.lowering.importer import read_program
from stepwell.lowering.pipeline import default_pipeline

BF16, F16 = torch.bfloat16, torch.float16
FUSED = default_pipeline().replace("choose-matmul", "choose-matmul{strategy=fused}")
UNANALYSED = FUSED.replace("analyze-prologues,", "").replace("pack-conversions,", "")
DEPTH = 37


def operands(dtype=BF16):
    """Positive x and y, bytes, a factor for each row, and the other operand."""
    x, y = (torch.rand(2, 20, DEPTH) + 0.5).to(dtype)
    byte = torch.randint(-128, 128, (20, DEPTH), dtype=torch.int8)
    return x.clone(), y.clone(), byte, torch.randn(20, 1).to(dtype), torch.randn(DEPTH, 24).to(dtype)


def as_function(text):
    return eval(f"lambda x, y, byte, row: {text}", {"torch": torch, "F": torch.nn.functional})


def before_a_product(text):
    prologue = as_function(text)
    return lambda x, y, byte, row, w: prologue(x, y, byte, row).expand_as(x).to(w.dtype) @ w


def analysed(function, inputs, options=""):
    module = stepwell.import_program(function, inputs)
    stepwell.run_passes(module, FUSED.partition("analyze-prologues")[0] + f"analyze-prologues{{{options}}}")
    return next(op for op in module.walk() if isinstance(op, prim.MatmulOp | prim.ReduceOp | prim.ScanOp))


@pytest.mark.parametrize(
    ("text", "keeps_zero"),
    [
        ("x * torch.log(y)", False),
        ("x * torch.rsqrt(y)", False),
        ("x / y", False),
        ("(x.float() + 0.1).half().float() - 0.1", False),
        ("torch.maximum(x, torch.full_like(x, torch.nan))", False),
        ("x * row", False),  # which may be infinite
        ("x.exp()", False),
        ("x.tril() + torch.ones_like(x).triu()", False),
        ("torch.tanh(x)", True),
        ("(x.float() + 0.5).half().float() - 0.5", True),
        ("x * torch.rsqrt(y + 0.01)", True),
        ("F.silu(x) * y", True),
        ("F.gelu(x)", True),
        ("x.exp() - 1", True),
        ("torch.where(row > 0, x, byte * 2)", True),
        ("torch.cat([x[:, :5], -y[:, 5:].abs() * -2], 1)", True),
    ],
)
def test_zero_preservation(text, keeps_zero):
    function = before_a_product(text)
    assert analysed(function, operands()).keeps_zero == [keeps_zero, True]
    check(function, *operands(), pipeline=FUSED, kernels=1)


def test_the_second_mask_follows_the_finding():
    def source(text):
        return stepwell.compile(before_a_product(text), operands(), pipeline=FUSED).report.kernels[0].source

    assert "tl.where" in source("x.exp()") and "tl.where" not in source("x.tanh()")


@pytest.mark.parametrize("function", [before_a_product("x.tanh()"), lambda x, *_: x.tanh().sum(1)])
def test_a_finding_is_not_trusted_after_an_edit(function, tmp_path):
    inputs = operands(torch.float32)
    module = stepwell.run_passes(stepwell.import_program(function, inputs), FUSED.partition(",outline")[0])
    (tmp_path / "edited.mlir").write_text(str(module).replace("scalar.tanh", "scalar.exp"))
    edited = stepwell.compile(tmp_path / "edited.mlir", pipeline="tile", engine="kernel")
    expected = stepwell.compile(tmp_path / "edited.mlir", engine="prim")
    torch.testing.assert_close(edited(*inputs), expected(*inputs))


def test_an_expanded_input_is_loaded_without_a_mask():
    x, *others = operands()
    assert analysed(before_a_product("x"), (x[:, :1].expand_as(x), *others)).keeps_zero == [False, True]


@pytest.mark.parametrize(
    ("text", "needs_upcast", "without_fp32"),
    [
        ("byte", False, False),
        ("torch.where(byte > 0, x, 0.5).flip(1)", False, False),
        ("x.float()", False, False),
        ("(-x).relu()", False, False),
        ("x * y", False, False),  # one op, rounded at once
        ("((byte & 15).to(x.dtype) - 8) * row * 0 + 1", True, True),
        ("((byte & 15).to(x.dtype) - 8) * y", False, False),
        ("(byte.to(x.dtype) + 200) * y", True, True),  # bf16 has no 327
        ("x * y + x", True, True),
        ("x * 0.1", True, True),
        ("x.exp()", True, True),
        ("x.float().exp()", False, True),
        ("x.double() * 2", False, True),
    ],
)
def test_upcasts(text, needs_upcast, without_fp32):
    function = before_a_product(text)
    assert analysed(function, operands()).needs_upcast == [needs_upcast, False]
    assert analysed(function, operands(), "disallow_fp32_ops=true").needs_upcast == [without_fp32, False]
    (kernel,) = check(function, *operands(), pipeline=FUSED).report.kernels
    loop = re.search(r"    for .*tl\.dot", kernel.source, re.DOTALL)[0]
    assert ("tl.float32" in loop or "tl.float64" in loop) == without_fp32


@pytest.mark.parametrize(
    ("text", "keeps_identity"),
    [
        ("(x * y).sum(1)", True),
        ("x.cumsum(1)", True),
        ("x.abs().amax(1)", False),
        ("(x * row).sum(1)", False),
        ("(-x).sum(1)", False),
        ("(byte > 0).any(1)", True),
        ("x.exp().prod(1)", True),
        ("(x + 1).sum(1)", False),
    ],
)
def test_sweeps_whose_input_keeps_their_identity(text, keeps_identity):
    function, inputs = as_function(text), operands(torch.float32)[:4]
    assert analysed(function, inputs).keeps_identity == keeps_identity
    check(function, *inputs)
    check(function, *inputs, pipeline=forcing("loop", (1, 32), warps=1))


UNARY = ["(-{})", "{}.abs()", "{}.relu()", "{}.tanh()", "{}.exp()", "{}.log()", "{}.sqrt()", "{}.floor()", "F.silu({})"]
UNARY += ["{}.half().to(x.dtype)", "{}.flip(1)", "({} + 0.1)", "({} - 8)", "({} * 3)", "({}.float() * 0.3).to(x.dtype)"]
BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / {})", "torch.minimum({}, {})"]
BINARY += ["torch.where(byte > 3, {}, {})"]
LEAVES = ["x", "y", "row.expand_as(x)", "byte.to(x.dtype)", "(byte & 15).to(x.dtype)", "(byte >> 4).to(x.dtype)"]


def random_prologue(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES)
    form = rng.choice(rng.choice([UNARY, BINARY]))
    return form.format(*(random_prologue(rng, depth - 1) for _ in range(form.count("{}"))))


def bits_of(function, inputs, pipeline, numerics):
    """The kernel interpreter fills the lanes that a load leaves unspecified with poison."""
    engine = "gpu" if DEVICE.type == "cuda" else "kernel"
    options = Options(pipeline=pipeline, engine=engine, numerics=numerics)
    results = compile_program(read_program(function, inputs), options)(*inputs)
    return [result.nan_to_num(7.0, torch.inf, -torch.inf).view(torch.int16) for result in results]


@pytest.mark.parametrize("batch", range(4))
def test_a_finding_never_changes_the_bits(batch):
    rng, yeses = random.Random(batch), [0, 0]
    for _ in range(12):
        text, dtype = random_prologue(rng, rng.randint(1, 3)), rng.choice([BF16, F16])
        x, y, byte, row, w = operands(dtype)
        x[:8] *= torch.randn(8, DEPTH) * 2.0 ** torch.randint(-20, 12, (8, DEPTH))
        row[:3, 0] = torch.tensor([torch.inf, torch.nan, 0])
        w = torch.cat([w, torch.eye(DEPTH, dtype=dtype)], 1)  # which shows each element of the prologue
        product, prologue = before_a_product(text), as_function(text)
        found = analysed(product, (x, y, byte, row, w))
        yeses = [yeses[0] + found.keeps_zero[0], yeses[1] + (not found.needs_upcast[0])]

        def function(x, y, byte, row, w, product=product, prologue=prologue):
            return product(x, y, byte, row, w), prologue(y, x, byte.flip(0), -row).sum(1)

        inputs, numerics = tuple(on_device([x, y, byte, row, w])), rng.choice(["fused", "fused", "eager"])
        with_findings, without = (bits_of(function, inputs, each, numerics) for each in (FUSED, UNANALYSED))
        assert all(map(torch.equal, with_findings, without)), (text, dtype, numerics)
    assert min(yeses) > 0


DECODINGS = {
    "int8": lambda byte, dtype: byte.view(torch.int8).to(dtype),
    "uint8": lambda byte, dtype: byte.to(dtype),
    "offset": lambda byte, dtype: byte.to(dtype) - 100,
    "signed nibble": lambda byte, dtype: (byte.view(torch.int8) << 4 >> 4).to(dtype),
    "two bits": lambda byte, dtype: (byte >> 2 & 3).to(dtype) - 1,
    "in a word": lambda byte, dtype: (byte.int() * 16 >> 4 & 127).to(dtype),
}


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", DECODINGS)
def test_packed_conversions_are_exact_for_every_byte(name, dtype):
    for rows in (16, 64):  # which are converted four and two at a time
        byte = torch.arange(rows * 64, device=DEVICE).to(torch.uint8).view(rows, 64)
        eye, engine = torch.eye(64, dtype=dtype, device=DEVICE), "gpu" if DEVICE.type == "cuda" else "kernel"
        compiled = stepwell.compile(
            lambda b, w: DECODINGS[name](b, dtype) @ w, (byte, eye), pipeline=FUSED, engine=engine
        )
        assert "lop3" in compiled.report.kernels[0].source
        assert torch.equal(compiled(byte, eye), DECODINGS[name](byte, dtype))


@pytest.mark.parametrize("format_", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_fp8_value_converts(format_):
    every = torch.arange(256, dtype=torch.uint8).view(format_).view(256, 1)
    check(lambda w: (w.float(), w.t().to(BF16), w[1::2].half()), every)
    check(lambda w, x: w.to(BF16) @ x, every, torch.ones(1, 16, dtype=BF16), pipeline=FUSED, kernels=1)


@pytest.mark.parametrize("arch", [80, 89, 100])
def test_quantised_products_assemble_for_other_gpus(arch):
    def function(x, fp8, int8):
        return (x @ fp8.to(BF16)) @ (int8.to(BF16) * x[0, :, None])

    inputs = torch.ones(64, 64, dtype=BF16), torch.ones(64, 64).to(torch.float8_e4m3fn), torch.ones(64, 64).char()
    compiled = compile_program(read_program(function, inputs), Options(pipeline=FUSED, arch=arch))
    compiled.build(arch)
    assert ("e4m3x2" in compiled.report.kernels[0].source) == (arch >= 89)


@pytest.mark.parametrize(
    "packed", [torch.randint(256, (33, 64)), torch.randint(256, (64, 33)).t()], ids=["rows", "columns"]
)
def test_a_packed_operand_can_be_the_second_of_each_dot(packed):
    def product(packed, x):
        nibbles = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
        return nibbles.to(BF16) @ (x.abs().exp2().log2().round() - 1).to(BF16).t()

    inputs = packed.to(torch.uint8), torch.randint(-2, 3, (40, 128)).float()
    assert re.search(r"= interleave\(.*, 0\)", check(product, *inputs, pipeline=FUSED).report.kernels[0].source)
